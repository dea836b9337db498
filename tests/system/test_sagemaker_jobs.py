"""Jobs on two real hosts and in a rehearsal, under AWS's own MPI runner."""

import json
import re
import sys
import time

import launching
import numpy as np
import pytest
from deploying import AWKWARD, SURVEYOR, deploy, saved_step, survey, surveyed
from fake_packages import nccl_plugin, only_index, wheel
from sagemaker_hosts import (
    HOSTS,
    ROWS,
    SCRIPT,
    TrainingJob,
    needs_toolkit,
    rehearse,
    require_hosts,
    result,
)

from din_parallel.deploy.sagemaker_request import channels_seen

pytestmark = needs_toolkit

EVERYTHING = {"train/part-0": "".join(ROWS), "other/readme": ""}
# The hosts' batches of 4 together are the plain run's of 8.
SHARDS = [{f"train/part-{host}": "".join(ROWS[host::2])} for host in range(2)]
NOTE = """two "quoted" words, it's $HOME: é\nand a line"""
ENDLESS = ["--batch=8", "--steps=1000000"]


def deployed(directory, options, arguments, script=SCRIPT, image=(), data=(EVERYTHING,) * 2):
    """A job from the request that `deploy` prints. `image` has the variables of its image."""
    request = json.loads(
        deploy(
            *("sagemaker", "--image=image", "--role=arn:aws:iam::123456789012:role/trainer"),
            *("--output=s3://bucket/jobs", "--hosts=2", "--link=../data=train"),
            *("--channel=train=s3://bucket/train/", "--channel=other=s3://bucket/other/"),
            *("--link=saved=@model", *options, "--", script, *arguments),
        )
    )
    hyperparameters, channels = request["HyperParameters"], channels_seen(request)
    env = {**dict(image), **request.get("Environment", {})}
    kind = request["ResourceConfig"]["InstanceType"]
    return TrainingJob(directory, script, hyperparameters, channels, data, env, kind)


def from_sdk(directory, options, data=SHARDS, **flags):
    """A job as the Python SDK's framework estimators describe one, with a sharded channel."""
    hyperparameters = {
        "sagemaker_program": SCRIPT.name,
        "sagemaker_submit_directory": "s3://bucket/job/source/sourcedir.tar.gz",
        "sagemaker_container_log_level": 20,
        "sagemaker_job_name": "job",
        "sagemaker_region": "us-east-1",
        "sagemaker_mpi_enabled": True,
        "sagemaker_mpi_num_of_processes_per_host": 1,
        "sagemaker_mpi_custom_mpi_options": "--NCCL_DEBUG WARN -x A=b",
        "sagemaker_din_parallel_options": options,
        "sagemaker_din_parallel_links": {"../data": "train", "saved": "@model"},
        **flags,
    }
    encoded = {key: json.dumps(value) for key, value in hyperparameters.items()}
    channels = {"train": {"TrainingInputMode": "File", "S3DistributionType": "ShardedByS3Key"}}
    return TrainingJob(directory, SCRIPT, encoded, channels, data)


@pytest.fixture(scope="module", autouse=True)
def hosts_are_possible(tmp_path_factory):
    require_hosts(tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="module")
def plain_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    launching.write(directory / "data/part-0", "".join(ROWS))
    (directory / "code").mkdir()
    arguments = ["--batch=8", "--negate", "--double="]
    launching.plain(SCRIPT, *arguments, cwd=directory / "code").succeeded()
    return result(directory / "code/saved")["weights"]


def failure(job, status):
    """The reason that SageMaker shows. It may take it from any host, so all must agree."""
    outcomes = job.finish()
    assert [outcome.status for outcome in outcomes] == [status] * 2, outcomes
    first, second = job.failures()
    assert first == second
    return first[:1024]


def test_hosts_that_cannot_import_the_toolkit_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(pytest.skip.Exception, match="cannot import din_parallel"):
        require_hosts(tmp_path)


def test_a_shell_script_trains_on_both_hosts(tmp_path, plain_weights):
    program = launching.write_program(tmp_path / "train.sh", f'python3 -u {SCRIPT} "$@"')
    arguments = ["--batch=8", "--negate", "--double="]
    with deployed(tmp_path, ["--shares=equal"], arguments, script=program) as job:
        assert [outcome.status for outcome in job.finish()] == [0, 0], job.failures()
    np.testing.assert_allclose(result(job.bases[0] / "model")["weights"], plain_weights, atol=1e-6)
    report = json.loads((job.bases[0] / "output/data/din-parallel.json").read_text())
    assert all(report["rows_per_rank"]) and len(report["rows_per_rank"]) == 2


def test_split_mode_refuses_a_sharded_channel(tmp_path):
    with from_sdk(tmp_path, "", batch=4) as job:
        assert re.match("the channel train is ShardedByS3Key.* 1/2 of it", failure(job, 2))


def test_a_host_without_a_shard_ends_the_job(tmp_path):
    with from_sdk(tmp_path, "--mode=replicate", [SHARDS[0], {}], batch=4) as job:
        assert failure(job, 2).startswith("algo-2 got no file of the channel train")


@pytest.mark.parametrize("mode, host", [("split", "algo-1"), ("replicate", "algo-2")])
def test_the_cause_reaches_the_failure_file(tmp_path, mode, host):
    options = [f"--mode={mode}", "--max-restarts=1"]
    with deployed(tmp_path, options, [f"--fail_on={host}"], SCRIPT.with_name("idling.py")) as job:
        assert f"ValueError: a bad row on {host}" in failure(job, 1).splitlines()[0]
        assert "Restart 1" not in job.hosts[0].finish().stderr


@pytest.mark.parametrize("mode, hosts", [("split", [0, 1]), ("replicate", [1])])
def test_sigterm_saves_and_stops_every_host(tmp_path, mode, hosts):
    with deployed(tmp_path, [f"--mode={mode}", "--spot", "--max-restarts=1"], ENDLESS) as job:
        job.hosts[0].wait_for("step 5")
        start = time.monotonic()
        job.terminate(*hosts)
        assert failure(job, 143).startswith("stopped by SIGTERM")
        assert time.monotonic() - start < 30
        last_printed = int(re.findall(r"step (\d+)", job.hosts[0].finish().stdout)[-1])
    assert saved_step(job.bases[0] / "checkpoints") - last_printed in (0, 1)
    assert job.files(1, "checkpoints") == []


def assert_one_model_as_plain(job, weights):
    outcomes = [outcome.succeeded() for outcome in job.finish()]
    assert job.failures() == [None, None]
    assert {"model.index", "result.json"} <= set(job.files(0, "model"))
    assert job.files(1, "model") == []
    found = result(job.bases[0] / "model")
    assert found["steps"] == 6
    np.testing.assert_allclose(found["weights"], weights, atol=1e-6)
    report = json.loads((job.bases[0] / "output/data/din-parallel.json").read_text())
    # The first steps are divided, and later ones may have been faster on rank 0.
    assert sum(report["rows_per_rank"]) == 48 and report["rows_per_rank"][1] >= 16
    return outcomes, found


def test_split_mode_trains_as_plain_with_the_arguments_as_typed(tmp_path, plain_weights):
    arguments = ["--batch=8", "--negate", "--double=", f"--note={NOTE}", *AWKWARD]
    with deployed(tmp_path, ["--flag=extra_dir=other"], arguments) as job:
        outcomes, found = assert_one_model_as_plain(job, plain_weights)
    assert "Starting MPI run as worker node" in outcomes[1].stderr
    assert found["others"] == AWKWARD
    assert found["flags"]["note"] == NOTE
    assert found["flags"]["extra_dir"] == "/opt/ml/input/data/other"


def test_replicas_read_each_row_of_a_sharded_channel_after_a_restart(tmp_path, plain_weights):
    flags = {"batch": 4, "negate": True, "double": False, "note": NOTE, "die_on": "algo-2"}
    with from_sdk(tmp_path, "--mode replicate --max-restarts 1", **flags) as job:
        outcomes, found = assert_one_model_as_plain(job, plain_weights)
    assert (found["flags"]["note"], found["others"]) == (NOTE, [])
    aside = result(job.bases[1] / "output/data/algo-2/model")
    assert [found["names"], aside["names"]] == [[host] * 3 for host in HOSTS]
    assert (job.bases[1] / "code/died").exists()
    assert "rank 1 on algo-2 died" in outcomes[0].stderr
    assert "Restart 1 of 1" in outcomes[0].stderr


@pytest.mark.parametrize("has_efa", [False, True])
def test_ranks_get_a_gpu_the_variables_and_efa_if_the_image_has_it(tmp_path, three_gpus, has_efa):
    plugins = nccl_plugin(tmp_path / "plugins", "efa") if has_efa else tmp_path
    *options, _, _ = survey("/opt/ml/model/seen")
    options += ["--instance-type=ml.p4d.24xlarge", "--env=CUDA_VISIBLE_DEVICES=2,0"]
    options += ["--env=LD_PRELOAD=libm.so.6", "--env=USER=somebody"]
    image = {**three_gpus, "LD_LIBRARY_PATH": plugins}
    with deployed(tmp_path, options, [], SURVEYOR, image) as job:
        first, _ = (outcome.succeeded() for outcome in job.finish())

    ranks = surveyed(job.bases[0] / "model/seen", ranks=4)
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["2", "0"] * 2
    of_efa = {"FI_PROVIDER": "efa", "NCCL_PROTO": "simple", "FI_EFA_USE_DEVICE_RDMA": "1"}
    for rank in ranks:
        assert {name: rank[name] for name in of_efa if name in rank} == (of_efa if has_efa else {})
        assert re.fullmatch(r"libm.so.6 \S*/gethostname\S*", rank["LD_PRELOAD"])
        assert rank["USER"] == "somebody"
    assert ("by EFA" if has_efa else "by TCP, not EFA: the image has no plugin") in first.stderr


@pytest.mark.parametrize(
    "counts, cause",
    [
        ({"sagemaker_mpi_num_of_processes_per_host": 4}, "4 ranks are to run on .* has 3 GPU"),
        ({"sagemaker_mpi_num_processes": 7}, "asks for 7 ranks.* each with 3 slot"),
    ],
)
def test_more_ranks_than_gpus_are_refused_before_any_starts(tmp_path, three_gpus, counts, cause):
    script = launching.write(tmp_path / "train.py", "")
    given = {"sagemaker_program": script.name, **counts}
    with TrainingJob(tmp_path, script, given, {}, [{}, {}], three_gpus) as job:
        assert re.search(cause, failure(job, 2))
        assert "every rank runs" not in job.hosts[0].finish().stderr


@pytest.mark.parametrize(
    "name, overwritten, host, cause",
    [
        ("tf-nightly", "tensorflow/__init__.py", 0, "tf-nightly 1, which replaces the image's"),
        ("careless", "google/protobuf/descriptor.py", 1, "brings careless 1, and then TensorFlow"),
    ],
)
def test_requirements_that_break_the_real_tensorflow_end_the_job(
    tmp_path, name, overwritten, host, cause
):
    wheel(tmp_path / "index", name, 1, {overwritten: ""})
    data = [dict(EVERYTHING), dict(EVERYTHING)]
    # Only one host has them, to show that each checks its own.
    data[host]["../../code/requirements.txt"] = name
    with deployed(
        tmp_path, [], ["--batch=8"], image=only_index(tmp_path / "index"), data=data
    ) as job:
        assert cause in failure(job, 2)


def test_a_source_that_is_a_package_is_installed(tmp_path):
    wheel(tmp_path / "index", "helper", 1, {"helper.py": ""})
    script = launching.write(tmp_path / "train.py", "import helper")
    setup = (
        "import setuptools; setuptools.setup(name='a', py_modules=[], install_requires=['helper'])"
    )
    data = [{**EVERYTHING, "../../code/setup.py": setup}] * 2
    image = {**only_index(tmp_path / "index"), "PIP_NO_BUILD_ISOLATION": "0"}
    with deployed(tmp_path, ["--mode=replicate"], [], script, image, data) as job:
        assert [
            outcome.succeeded().stdout.count("Successfully installed") for outcome in job.finish()
        ] == [1, 1]


def test_a_rehearsal_has_the_variables(tmp_path):
    rehearse("--hosts=2", f"--output={tmp_path}", *survey("/opt/ml/model/seen")).succeeded()
    surveyed(tmp_path / "job/model/seen", ranks=2)


def test_a_rehearsal_trains_as_plain(tmp_path, plain_weights):
    data = launching.write(tmp_path / "data/part-0", "".join(ROWS)).parent
    train = [SCRIPT, "--batch=8", "--negate", "--double=", "--note", "/opt/ml/model:/opt/mlflow"]
    options = ["--hosts=2", f"--output={tmp_path}", f"--channel=d={data}", "--flag=extra_dir=d"]
    options.append("--shares=equal")
    outcome = rehearse(*options, "--link=../data=d", "--link=saved=@model", "--", *train)
    assert "6 of 6 training steps" in outcome.succeeded().stderr
    assert "over 2 ranks" in outcome.stderr
    found = result(tmp_path / "job/model")
    np.testing.assert_allclose(found["weights"], plain_weights, atol=1e-6)
    assert found["flags"]["note"] == f"{tmp_path}/job/model:/opt/mlflow"
    assert found["flags"]["extra_dir"] == f"{tmp_path}/job/input/data/d"

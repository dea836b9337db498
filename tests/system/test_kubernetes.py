"""`deploy kubernetes`: the manifests, and their commands run as the first processes of pods.

A pod is a set of namespaces on a private bridge. The tests play the kubelet and the MPI operator.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import deploying
import launching
import psutil
import pytest
import yaml
from deploying import AWKWARD, TRAINER, deploy, refusal
from din_data import write_synthetic
from enclosure import Enclosure
from launching import Launch, write

from din_parallel.deploy import launcher_pod
from din_parallel.errors import ToolkitError
from din_parallel.launch import hosts

IMAGE = ["--image", "din:1"]
RIVALS = Path(__file__).resolve().parents[2] / "benchmarks" / "rivals"
WORKERS = [f"job-worker-{index}.job.team.svc" for index in range(2)]
# What the cluster's DNS knows: each name's last byte of an address.
ADDRESSES = {
    "job-launcher.job": 10,
    WORKERS[0]: 11,
    WORKERS[1]: 12,
    "job-0.job": 13,
    "job-1.job": 14,
}
# Gives a pod an interface on the enclosure's bridge, and its host name.
ATTACH = """
    set -e
    ip link add eth0 type veth peer name "pod$1" netns 1
    nsenter --net=/proc/1/ns/net ip link set "pod$1" master bridge0 up
    ip address add "192.0.2.$1/24" dev eth0
    ip link set eth0 up
    ip link set lo up
    hostname "$2"
    shift 2
    exec unshare --pid --fork --kill-child --mount-proc "$@"
"""


def manifests(*words):
    return list(yaml.safe_load_all(deploy("kubernetes", *IMAGE, "--name=job", *words)))


def pod_of(job, role):
    return job["spec"]["mpiReplicaSpecs"][role]["template"]["spec"]


def expand(text, variables):
    """As the kubelet does: `$$` is `$`, and `$(NAME)` is a variable if there is one."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Cluster(contextlib.ExitStack):
    def __init__(self, home):
        super().__init__()
        self.home = home
        key = home / ".ssh/id_ecdsa"
        key.parent.mkdir()
        key.parent.chmod(0o1777)  # As a mounted Secret is.
        subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
        key.with_suffix(".pub").rename(key.with_name("authorized_keys"))
        names = "".join(f"192.0.2.{byte} {name}\n" for name, byte in ADDRESSES.items())
        files = {
            "/etc/hosts": f"127.0.0.1 localhost\n{names}",
            "/etc/passwd": f"root:x:0:0::{home}:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n",
        }
        self._enclosure = self.enter_context(Enclosure(home, files))

    def start(self, name, pod, index=None, **variables):
        (container,) = pod["containers"]
        for entry in container.get("env", []):
            text = str(index) if "valueFrom" in entry else entry["value"]
            variables[entry["name"]] = expand(text, variables)
        known = {"HOME": str(self.home), **variables}
        words = [expand(word, known) for word in container["command"] + container.get("args", [])]
        hostname = name.partition(".")[0]
        attach = ["unshare", "--net", "--uts", "sh", "-c", ATTACH, "-", ADDRESSES[name], hostname]
        scratch = self.home / hostname
        scratch.mkdir()
        command = [*self._enclosure.enter(self.home), *attach, *words]
        return self.enter_context(Launch(command, env={"TMPDIR": scratch, **known}))

    def start_launcher(self, job):
        slots = job["spec"]["slotsPerWorker"]
        hostfile = write(self.home / "hostfile", "".join(f"{w} slots={slots}\n" for w in WORKERS))
        return self.start(
            "job-launcher.job",
            pod_of(job, "Launcher"),
            OMPI_MCA_orte_default_hostfile=str(hostfile),
            OMPI_MCA_orte_keep_fqdn_hostnames="true",
            OMPI_MCA_plm_rsh_args="-o ConnectionAttempts=10",
            OMPI_MCA_orte_set_default_slots=str(slots),
        )

    def start_workers(self, job):
        return [self.start(name, pod_of(job, "Worker"), GREETING="a 'b'") for name in WORKERS]


def delete(pod):
    """Kubernetes signals only the first process, which is under nsenter and unshare."""
    (unshare,) = psutil.Process(pod.process.pid).children()
    (first,) = unshare.children()
    first.send_signal(signal.SIGTERM)


@pytest.fixture
def cluster(tmp_path):
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs the package openssh-server")
    with Cluster(tmp_path) as made:
        yield made


@pytest.mark.parametrize("mode, batch", [("split", 8), ("replicate", 4)])
def test_mpijob_trains_as_a_plain_run(cluster, tmp_path, mode, batch):
    workdir = tmp_path / "work $(HOME)"
    workdir.mkdir()
    options = ["--hosts=2", f"--mode={mode}", f"--workdir={workdir}", "--max-restarts=1"]
    (job,) = manifests(*options, "--", TRAINER, 6, batch, *AWKWARD)

    launcher = cluster.start_launcher(job)
    time.sleep(0.5)  # It has to wait for them.
    workers = cluster.start_workers(job)
    weights = deploying.plain_weights()
    outcome = launcher.finish().succeeded()

    deploying.assert_trained_as_plain(outcome.stdout + outcome.stderr, weights)
    result = deploying.result(outcome.stdout)
    assert (result["cwd"], result["greeting"]) == (str(workdir), "a 'b'")
    for worker in workers:
        delete(worker)
        assert worker.finish().status == 143


@pytest.mark.parametrize("mode, victim", [("split", "launcher"), ("replicate", "first worker")])
def test_deleted_pod_lets_the_job_save(cluster, tmp_path, mode, victim):
    options = ["--hosts=2", f"--mode={mode}", f"--checkpoint-dir={tmp_path}/saved"]
    (job,) = manifests(*options, "--", TRAINER, 10**6, 4)
    launcher, (first_worker, _) = cluster.start_launcher(job), cluster.start_workers(job)
    launcher.wait_for("step 3")
    pod = launcher if victim == "launcher" else first_worker

    started = time.monotonic()
    delete(pod)

    outcome = launcher.finish()
    assert outcome.status == pod.finish().status == 143, outcome.stderr
    assert time.monotonic() - started < 30
    deploying.assert_saved_last_step(tmp_path / "saved", outcome.stdout)


def test_launcher_names_a_worker_that_never_answers():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ToolkitError, match="localhost did not answer on port"):
            launcher_pod.await_workers([hosts.Host("localhost", 1)], closed.getsockname()[1], 0)


def test_mpijob_keeps_the_operators_rules():
    needs = ["--gpus", "--cpus=7.5", "--memory=16Gi", "--mount=data:/data:ro", "--mount=data:/out/"]
    (job,) = manifests("--hosts=3", "--slots=4", "--max-restarts=2", *needs, "--", "train.py")

    assert (job["apiVersion"], job["kind"]) == ("kubeflow.org/v2beta1", "MPIJob")
    spec = job["spec"]
    roles = spec["mpiReplicaSpecs"]
    assert {role: roles[role]["replicas"] for role in roles} == {"Launcher": 1, "Worker": 3}
    assert {role["restartPolicy"] for role in roles.values()} <= {"Never", "OnFailure"}
    # Without this the workers would keep their GPUs after the job.
    assert spec["runPolicy"] == {"cleanPodPolicy": "Running", "backoffLimit": 2}
    (launcher,), (worker,) = (pod_of(job, role)["containers"] for role in ("Launcher", "Worker"))
    assert (spec["slotsPerWorker"], launcher["args"][launcher["args"].index("-np") + 1]) == (
        4,
        "12",
    )
    assert "resources" not in launcher
    assert worker["resources"] == {
        "requests": {"cpu": "7.5", "memory": "16Gi"},
        "limits": {"memory": "16Gi", "nvidia.com/gpu": 4},
    }
    assert "CUDA_VISIBLE_DEVICES" not in [entry["name"] for entry in worker["env"]]
    volumes = {volume.pop("name"): volume for volume in pod_of(job, "Worker")["volumes"]}
    claim = {"persistentVolumeClaim": {"claimName": "data"}}
    assert len(volumes) == 2
    assert {
        m["mountPath"]: (volumes[m["name"]], m.get("readOnly")) for m in worker["volumeMounts"]
    } == {
        "/dev/shm": ({"emptyDir": {"medium": "Memory"}}, None),
        "/data": (claim, True),
        "/out": (claim, False),
    }


def test_text_is_quoted_for_parsers_stricter_than_pyyaml():
    text = deploy("kubernetes", *IMAGE, "--kind=multiworker", "--", "a.py", *AWKWARD)

    for word in ("no", "y", "null", "1e-3", "0o17", "1_000", "12:30"):
        assert f'- "{word}"\n' in text or f"- '{word}'\n" in text
    (container,) = list(yaml.safe_load_all(text))[1]["spec"]["template"]["spec"]["containers"]
    assert [expand(word, {"HOME": "/root"}) for word in container["args"]] == ["a.py", *AWKWARD]


@pytest.mark.parametrize(
    "words, cause",
    [
        (["a.py"], "--image"),
        (IMAGE, "name the script"),
        ([*IMAGE, "--name=Job", "a.py"], "lower-case"),
        ([*IMAGE, "--name=1job", "a.py"], "a letter first"),
        ([*IMAGE, f"--name={'a' * 54}", "--hosts=11", "a.py"], "up to 53"),
        ([*IMAGE, "--hosts=0", "a.py"], "not a number of hosts"),
        ([*IMAGE, "--mount=data:relative", "a.py"], "absolute path"),
        ([*IMAGE, "--mount=a:/x", "--mount=b:/x/", "a.py"], "/x twice"),
        ([*IMAGE, "--memory=16", "a.py"], "16Gi"),
        ([*IMAGE, "--kind=multiworker", "--mode=replicate", "a.py"], "--mode is for"),
        ([*IMAGE, "--kind=multiworker", "a.py", "caf\udce9"], "UTF-8"),
    ],
)
def test_bad_input_is_refused(capfd, words, cause):
    assert cause in refusal(capfd, "kubernetes", *words)


@pytest.mark.parametrize(
    "options, warns",
    [
        (["--checkpoint-dir=/out/run", "--mount=a:/out"], False),
        (["--checkpoint-dir=run", "--mount=a:/out", "--workdir=/out"], False),
        (["--checkpoint-dir=/output", "--mount=a:/out"], True),
        (["--checkpoint-dir=/out/run", "--mount=a:/out:ro"], True),
    ],
)
def test_checkpoints_that_would_be_lost_get_a_warning(capfd, options, warns):
    manifests(*options, "a.py")

    assert ("will not outlive" in capfd.readouterr().err) == warns


@pytest.mark.parametrize("script, name", [("a/Train_DIN.py", "train-din"), ("2024.py", "train")])
def test_job_is_named_after_the_script(script, name):
    assert yaml.safe_load(deploy("kubernetes", *IMAGE, script))["metadata"]["name"] == name


@pytest.mark.parametrize("gpus, workers", [([], 6), (["--gpus"], 2)])
def test_multiworker_has_a_device_for_each_slot(gpus, workers):
    service, job = manifests("--kind=multiworker", "--hosts=2", "--slots=3", *gpus, "a.py")

    pod = job["spec"]["template"]["spec"]
    config = {entry["name"]: entry for entry in pod["containers"][0]["env"]}["TF_CONFIG"]["value"]
    assert json.loads(expand(config, {"WORKER_INDEX": "1"})) == {
        "cluster": {"worker": [f"job-{index}.job:2222" for index in range(workers)]},
        "task": {"type": "worker", "index": 1},
    }
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == workers
    assert pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": job["metadata"]["name"]}


@pytest.mark.skipif(launching.ON_TF1, reason="stack: a TensorFlow 2 program")
@pytest.mark.parametrize("loop", ["keras", "custom"])
def test_tf2_port_trains_from_its_manifest(cluster, tmp_path, loop):
    data = write_synthetic(tmp_path / "data", train_rows=12, test_rows=8)
    program = [RIVALS / "tf2_train.py", "--strategy=multiworker", f"--loop={loop}"]
    flags = [f"--data_dir={data}", f"--model_dir={tmp_path}/model", "--batch_size=6"]
    _, job = manifests("--kind=multiworker", "--hosts=2", "--", *program, *flags)

    pod = job["spec"]["template"]["spec"]
    workers = [cluster.start(f"job-{index}.job", pod, index=index) for index in range(2)]
    chief, _ = (worker.finish().succeeded() for worker in workers)

    assert re.findall(r"step rows=(\d+) loss=\S+ ranks=(\d+)", chief.stdout) == [("6", "2")] * 2
    assert (tmp_path / "model/final.index").exists()

"""Real runs' plans under TensorFlow's own placer, with a device that it takes for a GPU."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import launching
import pytest
import tensorflow as tf
from conformance import SCRIPTS, case_names

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "benchmarks"))

import zoo  # noqa: E402

_TIMEOUT = 1500


def cases(script, *sources, options=(), without=()):
    names = [name for source in sources or [script] for name in case_names(source)]
    kept = [name for name in names if not any(word in name for word in without)]
    return options, [SCRIPTS / script, "RANK.pickle", *kept]


LAUNCHES = {
    **{name: ((), [*model.command(), "--steps=2"]) for name, model in zoo.MODELS.items()},
    **{
        source: cases("idioms.py", source)
        for source in ("apis.py", "inputs.py", "layers.py", "models.py", "updates.py")
    },
    "on_gpus.py": cases("on_gpus.py", without=["drifts"]),
    "sharded_models.py": cases(
        "sharded_sessions.py", "sharded_models.py", options=["--shard=always"]
    ),
    "sharded_sessions.py": cases(
        "sharded_sessions.py", options=["--shard=always"], without=["out_of_range"]
    ),
    "replicated_gradients.py": cases(
        "replicated.py", "replicated_gradients.py", options=["--mode=replicate"]
    ),
    "repairs": (
        ["--mode=replicate"],
        [SCRIPTS / "on_gpus.py", "RANK.pickle", "drifts_by_rounding"],
    ),
    "merges": (
        ["--mode=replicate", "--merge-every=3"],
        [SCRIPTS / "merged.py", "RANK.pickle", "seven_steps"],
    ),
}


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    library = tmp_path_factory.mktemp("device") / "device.so"
    compiling = ["cc", "-shared", "-fPIC", f"-I{tf.sysconfig.get_include()}", "-o", library]
    subprocess.run([*compiling, HERE / "placing_device.c"], check=True)
    return library


@pytest.fixture(scope="module")
def with_device(device):
    def run(program, *arguments):
        path = os.pathsep.join([str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH", "")])
        env = {"PYTHONPATH": path, "TF_CPP_MIN_LOG_LEVEL": 2}
        return launching.python(program, device, *arguments, env=env, timeout=_TIMEOUT).json()

    return run


@pytest.fixture(scope="module")
def placed(tmp_path_factory, pretended_gpus, with_device):
    @functools.lru_cache(maxsize=None)
    def place(name):
        (options, words), directory = LAUNCHES[name], tmp_path_factory.mktemp("run")
        recording = tmp_path_factory.mktemp("recording")
        env = {**pretended_gpus, "RECORD_TO": recording, "OUT": directory}
        env.update({"PIECE_BYTES": 5000} if "on_gpus.py" in str(words[0]) else {})
        how = {"env": env, "cwd": directory, "timeout": _TIMEOUT}
        launching.run(*words, options=options, **how).succeeded()
        for results in directory.glob("*.pickle"):
            assert all("value" in case for case in pickle.loads(results.read_bytes()).values())
        return with_device(HERE / "placer.py", recording)

    return place


@pytest.mark.parametrize("name", LAUNCHES)
def test_plans_are_placed_in_any_order_with_variables_where_the_script_has_them(placed, name):
    found = placed(name)

    assert (found["failures"], found["moved variables"]) == ([], [])
    assert found["steps"] + found["transfers"] > 0


@pytest.mark.parametrize("name", LAUNCHES)
def test_only_the_batch_goes_in_and_only_the_fetches_come_out(placed, name):
    found = placed(name)

    assert (found["out"], found["in"]) == ([], [])


def test_checksums_and_transfers_are_among_what_is_counted(placed):
    assert all(placed("repairs")[kind] for kind in ("checksums", "transfers"))
    assert placed("merges")["transfers"]


def test_any_gpu_that_a_script_names_is_the_ranks_own(with_device, tmp_path):
    program = launching.write(
        tmp_path / "named.py",
        """
        import json, sys
        import placer
        import tensorflow.compat.v1 as tf

        placer.load_library.load_pluggable_device_library(sys.argv[1])
        with tf.Graph().as_default() as graph:
            for name in ("/gpu:1", "/device:GPU:7", "/cpu:0"):
                with tf.device(name):
                    tf.sin(1.0)
        one = placer.Placer(b"")
        one.add(graph.as_graph_def().SerializeToString())
        one.place()
        print(json.dumps([one.on_gpu[name] for name in ("Sin", "Sin_1", "Sin_2")]))
        """,
    )

    assert with_device(program) == [True, True, False]

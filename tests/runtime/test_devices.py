"""One GPU a rank, on a machine where only nvidia-smi believes in them."""

import os

import launching
import pytest
from launching import write

from din_parallel.runtime import gpus


@pytest.mark.parametrize(
    "visible, expected",
    [
        (None, ["0", "1", "2"]),
        ("2, 0", ["2", "0"]),
        ("GPU-bb,GPU-aaaa", ["GPU-bb", "GPU-aaaa"]),
        ("1,7,0", ["1"]),
        ("", []),
        ("-1", []),
    ],
)
def test_granted_gpus(three_gpus, monkeypatch, visible, expected):
    monkeypatch.setenv("PATH", three_gpus["PATH"])
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}

    assert gpus.granted(environment) == expected


def test_each_rank_takes_a_granted_gpu_by_local_rank(tmp_path, three_gpus):
    program = write(
        tmp_path / "claim.py",
        """
        import json, os
        from din_parallel.runtime import devices, world

        ranks = world.join()
        devices.claim(ranks)
        taken = ranks.allgather(os.environ["CUDA_VISIBLE_DEVICES"])
        ranks.leave()
        if ranks.rank == 0:
            print(json.dumps(taken))
        """,
    )
    environment = {**three_gpus, "CUDA_VISIBLE_DEVICES": "2,0"}

    outcome = launching.execute([*launching.mpirun(2), "python", program], env=environment)

    assert outcome.json() == ["2", "0"]


@pytest.mark.parametrize("granted, kept", [("1,2", "1"), ("", "")])
def test_hard_coded_gpu_never_reaches_cuda(tmp_path, three_gpus, granted, kept):
    script = write(
        tmp_path / "hard_coded.py",
        """
        import os, subprocess
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        subprocess.call(["printenv", "CUDA_VISIBLE_DEVICES"])
        del os.environ["CUDA_VISIBLE_DEVICES"]
        subprocess.call(["printenv", "CUDA_VISIBLE_DEVICES"])
        """,
    )

    outcome = launching.run(script, env={**three_gpus, "CUDA_VISIBLE_DEVICES": granted})

    assert outcome.succeeded().stdout == f"{kept}\n{kept}\n"
    assert outcome.stderr.count("the script sets CUDA_VISIBLE_DEVICES=0") == 1


def test_more_ranks_than_gpus_is_said_once(tmp_path, three_gpus):
    script = write(tmp_path / "a.py", "print('started')")

    outcome = launching.run(script, ranks=3, env={**three_gpus, "CUDA_VISIBLE_DEVICES": "0,1"})

    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr.count("3 ranks were started") == 1


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="TensorFlow may find a real GPU")
def test_gpu_that_tensorflow_cannot_use_is_a_failure(tmp_path, three_gpus):
    script = write(tmp_path / "a.py", "import tensorflow as tf; tf.Session(); print('opened')")

    outcome = launching.run(script, env=three_gpus)

    assert (outcome.status, outcome.stdout) == (1, "")
    assert outcome.stderr.count("has a GPU granted, but TensorFlow") == 1

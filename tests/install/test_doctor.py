"""`din-parallel doctor` on this environment, and on ones broken by a shadowing module."""

import os
import re
import signal
import subprocess

import launching
import pytest
from launching import DIN_PARALLEL, write, write_program

# Enough of each library for the checks that come before the one under test, and quick to load.
TENSORFLOW = """
    from unittest.mock import MagicMock
    __version__ = "1.15.5"
    test, sysconfig, config, compat = (MagicMock() for _ in range(4))
    test.is_built_with_cuda.return_value = True
    sysconfig.get_compile_flags.return_value = []
"""
HOROVOD = "mpi_built = lambda: True; nccl_built = lambda: False"


def doctor(*options, env=None):
    outcome = launching.execute([*DIN_PARALLEL, "doctor", *options], env=env)
    verdicts = re.findall(r"^(ok|FAILED|skipped) +(\w+)", outcome.stdout, re.MULTILINE)
    return outcome, {part: verdict for verdict, part in verdicts}


def shadow(directory, **sources):
    sources = {"tensorflow": TENSORFLOW, "horovod": HOROVOD, **sources}
    write(directory / "horovod/__init__.py", "__version__ = '0.28.1'")
    write(directory / "horovod/tensorflow.py", sources.pop("horovod"))
    write(directory / "tensorflow/__init__.py", sources.pop("tensorflow"))
    # As in TensorFlow 1, which needs no patches for its names. A mock would lack their targets.
    (directory / "tensorflow/contrib").mkdir()
    for name, source in sources.items():
        write(directory / f"{name}.py", source)
    return {"PYTHONPATH": directory}


@pytest.mark.every_stack
def test_working_environment():
    outcome, verdicts = doctor()

    assert "between 2 ranks" in outcome.succeeded().stdout
    assert list(verdicts.values()) == ["ok"] * 5


@pytest.mark.parametrize(
    "sources, part, cure",
    [
        ({"tensorflow": "raise ImportError('no DLL')"}, "TensorFlow", "pip install"),
        ({"sitecustomize": "import sys; sys.modules['mpi4py'] = None"}, "MPI", "parallel setup"),
        ({"horovod": "raise OSError('undefined symbol')"}, "Horovod", "for another one"),
        ({"horovod": "mpi_built = lambda: False"}, "Horovod", "built without MPI"),
        ({"horovod": "import os; os._exit(9)"}, "Horovod", "ended with status 9"),
    ],
)
def test_broken_part_is_named_with_its_cure(tmp_path, sources, part, cure):
    outcome, verdicts = doctor(env=shadow(tmp_path, **sources))

    assert outcome.status == 1
    assert [name for name, verdict in verdicts.items() if verdict == "FAILED"] == [part]
    assert verdicts["Collective"] == "skipped"
    assert cure in outcome.stdout


def test_mpi_without_thread_support(tmp_path):
    single = {"MPI4PY_RC_THREAD_LEVEL": "single"}

    outcome, verdicts = doctor(env={**shadow(tmp_path), **single})

    assert verdicts["MPI"] == "FAILED"
    assert "does not grant MPI_THREAD_MULTIPLE" in outcome.stdout


def test_second_mpi_library(tmp_path):
    other = write(tmp_path / "other/libmpi.so.12", "mapped like a library")
    horovod = (
        f"{HOROVOD}; import mmap; f = open({str(other)!r}, 'r+b'); m = mmap.mmap(f.fileno(), 0)"
    )

    outcome, verdicts = doctor(env=shadow(tmp_path, horovod=horovod))

    assert verdicts["Horovod"] == "FAILED"
    assert "different MPI libraries" in outcome.stdout


def test_gpus_without_nccl(tmp_path, three_gpus):
    outcome, verdicts = doctor(env={**shadow(tmp_path), **three_gpus})

    assert (outcome.status, verdicts["Devices"]) == (1, "FAILED")
    assert "din-parallel setup --device gpu" in outcome.stdout


def test_gpus_that_tensorflow_cannot_see(tmp_path, three_gpus):
    blind = TENSORFLOW + "    config.experimental.list_physical_devices.return_value = []"

    outcome, verdicts = doctor(env={**shadow(tmp_path, tensorflow=blind), **three_gpus})

    assert (outcome.status, verdicts["Devices"]) == (1, "FAILED")
    assert "cannot load its CUDA libraries" in outcome.stdout


def test_hanging_collective_is_cut_short(tmp_path):
    hanging = '[ "$1" = --version ] && echo "mpirun (Open MPI) 4.1.4" || exec sleep 600'
    mpirun = write_program(tmp_path / "bin/mpirun", hanging)
    path = {"PATH": f"{mpirun.parent}{os.pathsep}{os.environ['PATH']}"}

    outcome, verdicts = doctor("--timeout", "8", env={**shadow(tmp_path), **path})

    assert (outcome.status, verdicts["Collective"]) == (1, "FAILED")
    assert "did not end within 8 s" in outcome.stdout


def test_ctrl_c_ends_a_command_without_a_traceback(tmp_path):
    interrupting = f"import os; os.kill(os.getppid(), {int(signal.SIGINT)})"

    outcome, _ = doctor(env=shadow(tmp_path, tensorflow=interrupting))

    assert (outcome.status, outcome.stderr) == (-signal.SIGINT, "")


def test_a_closed_pipe_ends_a_command_without_a_traceback(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    env = {**os.environ, **{name: str(value) for name, value in shadow(tmp_path).items()}}
    with open(writing, "w") as output:
        ended = subprocess.run(
            [*DIN_PARALLEL, "doctor"], stdout=output, stderr=subprocess.PIPE, env=env, timeout=60
        )

    assert (ended.returncode, ended.stderr) == (-signal.SIGPIPE, b"")

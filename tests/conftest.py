import compileall
import os
import signal

import pytest

pytest_plugins = ["ci_rules"]
pytest.register_assert_rewrite("conformance", "deploying", "launching")

import launching  # noqa: E402

# Tests start more ranks than most machines have GPUs. Those about GPUs set their own value.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A shell starts background jobs with Ctrl-C ignored, and every launch would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each process of each launch would compile the package."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(str(session.config.rootpath / "din_parallel"), quiet=2)


@pytest.fixture
def three_gpus(tmp_path):
    """Variables under which a fake nvidia-smi shows three GPUs, all granted."""
    listing = r"printf '0, GPU-aaaa\n1, GPU-bbbb\n2, GPU-cccc\n'"
    fake = launching.write_program(tmp_path / "driver/nvidia-smi", listing)
    path = os.pathsep.join([str(fake.parent), str(launching.BIN), os.environ["PATH"]])
    return {"PATH": path, "CUDA_VISIBLE_DEVICES": None}

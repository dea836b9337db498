"""Runs `din-parallel doctor`, also where modules shadow TensorFlow and Horovod."""

import os
import re

import launching
from launching import DIN_PARALLEL, write

# Enough of each library for the checks that come before the one under test, and quick to load.
TENSORFLOW = """
    from unittest.mock import MagicMock
    __version__ = "1.15.5"
    test, sysconfig, config, compat = (MagicMock() for _ in range(4))
    test.is_built_with_cuda.return_value = True
    sysconfig.get_compile_flags.return_value = []
"""
HOROVOD = "mpi_built = lambda: True; nccl_built = lambda: False"


def doctor(*options, launcher=(), env=None):
    """Return the outcome, and the verdict on each part."""
    outcome = launching.execute([*launcher, *DIN_PARALLEL, "doctor", *options], env=env)
    verdicts = re.findall(r"^(ok|FAILED|skipped) +(\w+)", outcome.stdout, re.MULTILINE)
    return outcome, {part: verdict for verdict, part in verdicts}


CONTEXT = """
    class Context:
        config = property()
        list_physical_devices = get_visible_devices = lambda *_: []
"""


def shadow(directory, **sources):
    sources = {"tensorflow": TENSORFLOW, "horovod": HOROVOD, **sources}
    write(directory / "horovod/__init__.py", "__version__ = '0.28.1'")
    write(directory / "horovod/tensorflow.py", sources.pop("horovod"))
    write(directory / "tensorflow/__init__.py", sources.pop("tensorflow"))
    write(directory / "tensorflow/python/platform/build_info.py", "cuda_version_number = '10.1'")
    write(directory / "tensorflow/python/framework/versions.py", "VERSION = __version__ = '1.15.5'")
    write(directory / "tensorflow/python/eager/context.py", CONTEXT)
    # As in TensorFlow 1, which needs no patches for its names. A mock would lack their targets.
    (directory / "tensorflow/contrib").mkdir()
    for name, source in sources.items():
        write(directory / f"{name}.py", source)
    return first_on_path(directory)


def first_on_path(directory):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.getenv("PYTHONPATH")]))}

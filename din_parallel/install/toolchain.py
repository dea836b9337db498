"""What Horovod will be compiled with and against."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple

from din_parallel.errors import ToolkitError
from din_parallel.launch import programs
from din_parallel.runtime import gpus

# The oldest and the newest Python, and what to install there. The first that fits is advised.
_STACKS = [
    ((3, 7), (3, 7), "tensorflow==1.15.5 'protobuf<3.21' 'numpy<1.19'"),
    ((3, 9), (3, 11), "tensorflow==2.15.1"),
    ((3, 10), (3, 13), "tensorflow==2.21.0"),
]
_ASK_TENSORFLOW = """
import json, tensorflow as tf
print(json.dumps([tf.__version__, tf.test.is_built_with_cuda(), tf.sysconfig.get_compile_flags()]))
"""


class TensorFlowBuild(NamedTuple):
    version: str
    cuda: bool
    abi: str

    @property
    def release(self) -> Tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


class Nccl(NamedTuple):
    cuda_home: Path
    include: Path
    library: Path


class Toolchain(NamedTuple):
    tensorflow: TensorFlowBuild
    mpi: str
    nccl: Optional[Nccl]

    @property
    def key(self) -> str:
        """Names a build. pip's own cache would hand one wheel to every TensorFlow."""
        python = f"py{sys.version_info[0]}.{sys.version_info[1]}"
        facts: List[object] = [self, platform.machine(), platform.libc_ver()]
        if self.nccl:
            facts += [self.nccl.cuda_home.resolve(), self.nccl.library.resolve()]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:10]
        return f"{python}-tf{self.tensorflow.version}-{'nccl' if self.nccl else 'cpu'}-{digest}"


def discover(device: str) -> Toolchain:
    """Find every part of the build, or say exactly what to install."""
    programs.require(programs.PACKAGES)
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise ToolkitError(
            "Python's headers are missing. Install them: apt-get install "
            f"python{sys.version_info[0]}.{sys.version_info[1]}-dev"
        )
    tensorflow = find_tensorflow()
    return Toolchain(tensorflow, programs.mpi_version(), _choose_nccl(device, tensorflow))


def find_tensorflow(timeout: Optional[float] = None) -> TensorFlowBuild:
    question = [sys.executable, "-c", _ASK_TENSORFLOW]
    try:
        answer = subprocess.run(question, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ToolkitError(
            f"TensorFlow did not import within {timeout:g} s. Try `python -c 'import tensorflow'`."
        ) from None
    if answer.returncode != 0:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"status {answer.returncode}"
        cure = how_to_get_tensorflow((sys.version_info.major, sys.version_info.minor))
        raise ToolkitError(f"TensorFlow does not import ({cause}). {cure}")
    version, cuda, flags = json.loads(answer.stdout.splitlines()[-1])
    build = TensorFlowBuild(version, cuda, " ".join(f for f in flags if f.startswith("-D")))
    if build.release < (1, 15):
        raise ToolkitError(f"TensorFlow {version} is too old: install 1.15.5 or later.")
    return build


def how_to_get_tensorflow(python: Tuple[int, int]) -> str:
    """Each release has wheels for only a few Pythons."""
    for oldest, newest, packages in _STACKS:
        if oldest <= python <= newest:
            return f"Install it first: `pip install {packages}`."
    return (
        f"No tested release runs on Python {python[0]}.{python[1]}. "
        "Use Python 3.11, and there `pip install tensorflow==2.15.1`."
    )


def _choose_nccl(device: str, tensorflow: TensorFlowBuild) -> Optional[Nccl]:
    if device == "cpu":
        return None
    try:
        return _find_nccl(tensorflow)
    except ToolkitError as error:
        if device == "gpu" or gpus.granted(os.environ):
            raise ToolkitError(
                f"cannot build for GPUs: {error} To train on the CPU, pass --device cpu."
            ) from None
        return None


def _find_nccl(tensorflow: TensorFlowBuild) -> Nccl:
    if not tensorflow.cuda:
        raise ToolkitError(
            f"this TensorFlow {tensorflow.version} was built without CUDA. Install "
            "`tensorflow[and-cuda]` (for 1.15, `tensorflow-gpu`) in its place."
        )
    nvcc = shutil.which("nvcc")
    default = Path(nvcc).resolve().parents[1] if nvcc else Path("/usr/local/cuda")
    cuda_home = Path(os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME") or default)
    if not (cuda_home / "bin/nvcc").exists():
        raise ToolkitError(
            f"{cuda_home}/bin/nvcc is missing. Install the CUDA toolkit that TensorFlow "
            f"{tensorflow.version} was built with, or set HOROVOD_CUDA_HOME."
        )
    chosen = os.environ.get("HOROVOD_NCCL_HOME")
    from_pip = Path(sysconfig.get_paths()["purelib"], "nvidia/nccl")
    for home in [Path(chosen)] if chosen else [cuda_home, Path("/usr"), from_pip]:
        libraries = sorted([*home.glob("lib*/libnccl.so*"), *home.glob("lib/*/libnccl.so*")])
        if (home / "include/nccl.h").exists() and libraries:
            return Nccl(cuda_home, home / "include", libraries[0])
    raise ToolkitError(
        "NCCL is missing. Install libnccl2 and libnccl-dev, or set HOROVOD_NCCL_HOME."
    )

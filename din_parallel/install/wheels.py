"""Compile Horovod and mpi4py into cached wheels, and install them."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Dict, Mapping, Optional, Sequence

from din_parallel.errors import ToolkitError
from din_parallel.files import cache_directory
from din_parallel.install.toolchain import Toolchain

HOROVOD = "horovod==0.28.1"
MPI4PY = "mpi4py>=3.1,<5"
_HOROVOD_NEEDS = ["cloudpickle", "psutil", "pyyaml", "packaging"]
_PROGRESS_SECONDS = 20
# Raise this when a change here makes the cached wheels wrong.
_RECIPE = 1


def install(toolchain: Toolchain, rebuild: bool = False) -> None:
    """Install the toolchain's wheels into this Python, building them first if need be."""
    wheels = cache_directory() / f"wheels-v{_RECIPE}" / toolchain.key
    log = wheels.parent / f"{toolchain.key}.log"
    try:
        wheels.parent.mkdir(parents=True, exist_ok=True)
        lock = log.open("a")
    except OSError as error:
        raise ToolkitError(
            f"cannot write the wheel cache ({error}). Point DIN_PARALLEL_CACHE elsewhere."
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.truncate(0)
        print(f"TensorFlow {toolchain.tensorflow.version}, {toolchain.mpi}; log: {log}")
        if rebuild or not wheels.exists():
            _build(toolchain, wheels, log)
        else:
            print(f"Using the wheels cached in {wheels}")
        built = [str(wheel) for wheel in sorted(wheels.glob("*.whl"))]
        _pip("Installing Horovod's dependencies", ["install", *_HOROVOD_NEEDS], log)
        _pip("Installing the wheels", ["install", "--force-reinstall", "--no-deps", *built], log)
        if toolchain.tensorflow.release >= (2, 16):
            # Its dependency on `tensorflow` would be installed on top of `tensorflow-cpu`.
            keras = "tf-keras~={}.{}.0".format(*toolchain.tensorflow.release)
            _pip("Installing tf-keras, for TF1 layers", ["install", "--no-deps", keras], log)


def build_environment(toolchain: Toolchain, scratch: Path) -> Dict[str, str]:
    """The variables that steer Horovod's build. The user's own values win."""
    settings = {
        # Without this, a build that cannot import TensorFlow succeeds, and is useless.
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITHOUT_GLOO": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # Horovod relies on headers that gcc 13 and later no longer include by accident.
        "CXXFLAGS": "-include cstdint -include stdexcept -include string",
    }
    if toolchain.nccl:
        # NCCL from pip has only libnccl.so.2, which CMake does not look for.
        (scratch / "libnccl.so").symlink_to(toolchain.nccl.library)
        settings.update(
            HOROVOD_GPU_OPERATIONS="NCCL",
            HOROVOD_NCCL_LINK="SHARED",
            HOROVOD_CUDA_HOME=str(toolchain.nccl.cuda_home),
            HOROVOD_NCCL_INCLUDE=str(toolchain.nccl.include),
            HOROVOD_NCCL_LIB=str(scratch),
            LDFLAGS=f"-Wl,-rpath,{toolchain.nccl.library.parent}",
        )
    return {
        **settings,
        **os.environ,
        # An outer make's flags name a job server that this build cannot reach.
        "MAKEFLAGS": f"-j{min(len(os.sched_getaffinity(0)), 16)}",
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(scratch / "tools"), os.environ.get("PYTHONPATH")])
        ),
    }


def _build(toolchain: Toolchain, wheels: Path, log: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="building-", dir=wheels.parent) as directory:
        scratch = Path(directory)
        # Horovod needs an old setuptools; the user's environment keeps its own.
        tools = ["setuptools<80", "wheel", *_HOROVOD_NEEDS]
        _pip("Fetching build tools", ["install", "--target", f"{scratch}/tools", *tools], log)
        environment = build_environment(toolchain, scratch)
        as_is = ["--no-deps", "--no-build-isolation"]
        download = ["download", *as_is, "--no-binary", "horovod", "-d", directory, HOROVOD]
        _pip("Fetching Horovod's source", download, log, environment)
        shutil.unpack_archive(str(next(scratch.glob("horovod-*.tar.gz"))), scratch / "source")
        source = next((scratch / "source").iterdir())
        _patch(source, toolchain)
        wheel = ["wheel", "--no-cache-dir", "-w", f"{scratch}/wheels"]
        _pip("Compiling Horovod (a few minutes)", [*wheel, *as_is, str(source)], log, environment)
        # Where mpi4py has no binary wheel, optimising its one huge C file takes minutes.
        quickly = {"CFLAGS": "-O1 -g0", **os.environ}
        _pip("Building mpi4py", [*wheel, "--no-deps", MPI4PY], log, quickly)
        shutil.rmtree(wheels, ignore_errors=True)
        (scratch / "wheels").rename(wheels)


def _patch(source: Path, toolchain: Toolchain) -> None:
    def replace(file: str, old: str, new: str) -> None:
        (source / file).write_text((source / file).read_text().replace(old, new))

    # Debug information doubles the compile time.
    replace("CMakeLists.txt", 'REPLACE "-O2" "-O3"', 'REPLACE "-O2 -g" "-O3"')
    if toolchain.tensorflow.release >= (2, 16):
        # Horovod's XLA ops include headers that TensorFlow no longer ships.
        xla = 'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")'
        replace("horovod/tensorflow/CMakeLists.txt", xla, "")


def _pip(
    title: str, arguments: Sequence[str], log: Path, environment: Optional[Mapping[str, str]] = None
) -> None:
    print(f"{title} ...", flush=True)
    started = time.monotonic()
    command = [sys.executable, "-m", "pip", *arguments]
    with log.open("a") as output, subprocess.Popen(
        command, stdout=output, stderr=subprocess.STDOUT, env=environment
    ) as pip:
        while pip.returncode is None:
            try:
                pip.wait(_PROGRESS_SECONDS)
            except subprocess.TimeoutExpired:
                print(f"  {time.monotonic() - started:.0f} s", flush=True)
    if pip.returncode != 0:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        raise ToolkitError(f"{title} failed. The end of {log}:\n{ending}")

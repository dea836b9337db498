"""Build Horovod and mpi4py for the installed TensorFlow and MPI, and two small C libraries.

Horovod gets NCCL when TensorFlow is a CUDA build and the CUDA toolkit is there.
Wheels are kept in $DIN_PARALLEL_CACHE (default ~/.cache/din-parallel).
"""

import argparse

from din_parallel.install import toolchain, wheels
from din_parallel.native import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="what to build for; 'gpu' also works where no GPU is visible, as in an image build",
    )
    parser.add_argument("--rebuild", action="store_true", help="ignore cached wheels")


def execute(arguments: argparse.Namespace) -> int:
    wheels.install(toolchain.discover(arguments.device), rebuild=arguments.rebuild)
    for name in (build.LOOPBACK, build.SANDBOX):
        build.library(name)
    print("Horovod is ready. `din-parallel doctor` tests it.")
    return 0

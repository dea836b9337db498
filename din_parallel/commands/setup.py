"""Build Horovod and mpi4py for the installed TensorFlow and MPI, and the toolkit's own libraries.

Horovod gets NCCL when TensorFlow is a CUDA build and an nvcc of the same CUDA is there. If GPUs
need one and there is none, it is fetched with micromamba or conda. What was built is then loaded.
TensorFlow 2 also gets what TF1 scripts had beside it: Keras 2.2.4, and tf-keras and Estimator if
need be. Wheels are kept in $DIN_PARALLEL_CACHE (default ~/.cache/din-parallel).
"""

import argparse

from din_parallel.install import probing, toolchain, wheels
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
    for name in build.C_LIBRARIES:
        build.library(name)
    print("Compiling and loading the toolkit's ops ...", flush=True)
    probing.alone("own_ops", cure="Check that $CXX, or else c++, is g++ or clang++.")
    print("Horovod is ready. `din-parallel doctor` tests it.")
    return 0

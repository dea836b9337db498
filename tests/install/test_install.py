"""What `din-parallel setup` would build with, on made-up machines, and what works before it."""

import os

import launching
import pytest
from launching import DIN_PARALLEL, write, write_program

from din_parallel.errors import ToolkitError
from din_parallel.install import toolchain, wheels
from din_parallel.install.toolchain import TensorFlowBuild, Toolchain

CPU_BUILD = TensorFlowBuild("2.15.1", cuda=False, abi="-D_GLIBCXX_USE_CXX11_ABI=1")
CUDA_BUILD = CPU_BUILD._replace(cuda=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Build tools, a CUDA toolkit, an NCCL as pip lays it out, and no GPU."""
    for program in ("g++", "make", "cmake", "mpirun", "mpicxx"):
        write_program(tmp_path / "bin" / program, "echo 'mpirun (Open MPI) 4.1.4'")
    for file in ("cuda/bin/nvcc", "nccl/include/nccl.h", "nccl/lib/libnccl.so.2"):
        write(tmp_path / file, "")
    for name in [name for name in os.environ if name.startswith(("HOROVOD_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path / "nccl"))
    monkeypatch.setattr(toolchain, "find_tensorflow", lambda: CUDA_BUILD)
    return tmp_path


def test_missing_programs_are_named_with_their_packages(machine):
    (machine / "bin/cmake").unlink()
    (machine / "bin/mpicxx").unlink()

    with pytest.raises(ToolkitError, match="apt-get install cmake libopenmpi-dev"):
        toolchain.discover("auto")


def test_cuda_and_nccl_are_used_when_present(machine):
    environment = wheels.build_environment(toolchain.discover("auto"), machine)

    assert environment["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert environment["HOROVOD_CUDA_HOME"] == str(machine / "cuda")
    assert environment["HOROVOD_NCCL_INCLUDE"] == str(machine / "nccl/include")
    linked = os.path.join(environment["HOROVOD_NCCL_LIB"], "libnccl.so")
    assert os.path.samefile(linked, machine / "nccl/lib/libnccl.so.2")


def test_cpu_build_requires_tensorflow_and_mpi_and_yields_to_the_user(machine, monkeypatch):
    monkeypatch.setenv("HOROVOD_WITHOUT_GLOO", "0")

    environment = wheels.build_environment(toolchain.discover("cpu"), machine)

    assert environment["HOROVOD_WITH_TENSORFLOW"] == environment["HOROVOD_WITH_MPI"] == "1"
    assert environment["HOROVOD_WITHOUT_GLOO"] == "0"
    assert "HOROVOD_GPU_OPERATIONS" not in environment


@pytest.mark.parametrize(
    "absent, complaint",
    [("cuda/bin/nvcc", "nvcc is missing"), ("nccl/include/nccl.h", "NCCL is missing")],
)
def test_missing_gpu_part_matters_only_where_gpus_are_wanted(machine, absent, complaint):
    (machine / absent).unlink()

    assert toolchain.discover("auto").nccl is None
    with pytest.raises(ToolkitError, match=complaint):
        toolchain.discover("gpu")
    write_program(machine / "bin/nvidia-smi", "echo '0, GPU-aaaa'")
    with pytest.raises(ToolkitError, match=complaint):
        toolchain.discover("auto")


def test_tensorflow_without_cuda_cannot_be_built_for_gpus(machine, monkeypatch):
    monkeypatch.setattr(toolchain, "find_tensorflow", lambda: CPU_BUILD)

    with pytest.raises(ToolkitError, match="built without CUDA"):
        toolchain.discover("gpu")


@pytest.mark.parametrize(
    "minor, advice",
    [(7, "==1.15.5"), (8, "Use Python"), (11, "==2.15.1"), (12, "==2.21.0"), (14, "Use Python")],
)
def test_advised_tensorflow_has_a_wheel_for_the_python(minor, advice):
    assert advice in toolchain.how_to_get_tensorflow((3, minor))


def test_cache_key_tells_builds_apart(machine):
    base = Toolchain(CPU_BUILD, "Open MPI 4.1.4", None)
    builds = [
        base,
        base._replace(mpi="Open MPI 5.0.0"),
        base._replace(tensorflow=CPU_BUILD._replace(version="2.21.0")),
        base._replace(tensorflow=CPU_BUILD._replace(abi="-D_GLIBCXX_USE_CXX11_ABI=0")),
        base._replace(nccl=toolchain.discover("gpu").nccl),
    ]

    assert len({build.key for build in builds}) == len(builds)


@pytest.mark.parametrize(
    "words, status, text",
    [
        ("--help", 0, "commands:"),
        ("deploy slurm a.py", 0, "#SBATCH"),
        ("deploy kubernetes --image image a.py", 0, "MPIJob"),
        ("doctor", 1, "TensorFlow does not import"),
        ("run -np 2 a.py", 1, "Install TensorFlow"),
        ("run -np 2 --mode replicate a.py", 1, "Install TensorFlow"),
        ("verify -np 2 a.py", 1, "Install TensorFlow"),
        ("explain a.py", 1, "Install TensorFlow"),
        ("bench a.py", 1, "Install TensorFlow"),
    ],
)
def test_commands_without_tensorflow_and_numpy(tmp_path, words, status, text):
    write(tmp_path / "a.py", "")
    absent = "import sys; sys.modules.update(numpy=None, tensorflow=None)"
    site = write(tmp_path / "site/sitecustomize.py", absent).parent

    command = [*DIN_PARALLEL, *words.split()]
    outcome = launching.execute(command, cwd=tmp_path, env={"PYTHONPATH": site})

    assert outcome.status == status
    assert text in outcome.stdout + outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_bench_asks_for_setup_before_it_measures(tmp_path):
    write(tmp_path / "a.py", "")
    absent = "import sys; sys.modules['horovod'] = None"
    site = write(tmp_path / "site/sitecustomize.py", absent).parent

    command = [*DIN_PARALLEL, "bench", "-np", "1,2", "--out", "results", "a.py"]
    outcome = launching.execute(command, cwd=tmp_path, env={"PYTHONPATH": site})

    assert outcome.status == 1
    assert "din-parallel setup" in outcome.stderr
    assert not (tmp_path / "results").exists()

"""Check each part that training needs, in the order in which they depend on each other."""

import importlib.util
import os
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from din_parallel import processes
from din_parallel.errors import ToolkitError
from din_parallel.install import toolchain
from din_parallel.launch import mpirun, programs
from din_parallel.launch.hosts import Host
from din_parallel.runtime import gpus, probes

_REBUILD = "Run `din-parallel setup --rebuild`."
_NETWORK = (
    "If it hangs, a firewall or a virtual interface is the usual cause: name a working one in "
    "OMPI_MCA_btl_tcp_if_include and NCCL_SOCKET_IFNAME. If it crashes, run "
    "`din-parallel setup --rebuild`."
)


class Finding(NamedTuple):
    part: str
    # None when a part that this one needs has failed.
    passed: Optional[bool]
    detail: str


def examine(timeout: float) -> Iterator[Finding]:
    """Yield a finding for each part as soon as it is known. `timeout` is for each probe."""
    checks: List[Tuple[str, List[str], Callable[[float], str]]] = [
        ("TensorFlow", [], _tensorflow),
        ("MPI", [], _mpi),
        ("Horovod", ["TensorFlow", "MPI"], lambda timeout: _probe("horovod", timeout, _REBUILD)),
        ("Devices", ["Horovod"], _devices),
        ("Collective", ["Devices"], _collective),
    ]
    passed: Set[str] = set()
    for part, needs, check in checks:
        missing = [need for need in needs if need not in passed]
        if missing:
            yield Finding(part, None, f"needs {' and '.join(missing)}")
            continue
        try:
            detail = check(timeout)
        except ToolkitError as error:
            yield Finding(part, False, str(error))
        else:
            passed.add(part)
            yield Finding(part, True, detail)


def _tensorflow(timeout: float) -> str:
    build = toolchain.find_tensorflow(timeout)
    if build.release >= (2, 16) and not importlib.util.find_spec("tf_keras"):
        raise ToolkitError(
            f"TensorFlow {build.version} needs tf-keras for TF1 layers. Run `din-parallel setup`."
        )
    return f"{build.version}, built {'with' if build.cuda else 'without'} CUDA"


def _mpi(timeout: float) -> str:
    launcher = programs.mpi_version()
    return f"{launcher}; {_probe('mpi', timeout, _REBUILD)}"


def _devices(timeout: float) -> str:
    if gpus.granted(os.environ):
        return _probe("gpus", timeout, "Check the NVIDIA driver with nvidia-smi.")
    return f"{len(os.sched_getaffinity(0))} CPU core(s); no GPU is granted"


def _collective(timeout: float) -> str:
    # NCCL does not let two ranks share a GPU.
    settings = {"CUDA_VISIBLE_DEVICES": ""} if len(gpus.granted(os.environ)) == 1 else {}
    return _probe("collective", timeout, _NETWORK, ranks=2, settings=settings)


def _probe(
    name: str, timeout: float, cure: str, ranks: int = 1, settings: Optional[Dict[str, str]] = None
) -> str:
    """Return the probe's finding, or raise its fault. `cure` is for one that cannot tell."""
    command = processes.python_command(probes.__name__, name)
    if ranks > 1:
        command = mpirun.command([Host("localhost", ranks)], command)
    environment = {
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # A lone process would otherwise start a daemon.
        "OMPI_MCA_ess_singleton_isolated": "1",
        **os.environ,
        **(settings or {}),
    }
    status, log = processes.run_logged(command, lambda probe: probe.wait(timeout), env=environment)
    lines = log.splitlines()
    for line in lines:
        if probes.FAULT in line:
            raise ToolkitError(line.partition(probes.FAULT)[2])
    findings = [line.rpartition(probes.FINDING)[2] for line in lines if probes.FINDING in line]
    if status != 0 or not findings:
        ending = (
            f"did not end within {timeout:g} s" if status is None else f"ended with status {status}"
        )
        raise ToolkitError(f"the test {ending}. {cure}{mpirun.excerpt(log)}")
    return findings[0]

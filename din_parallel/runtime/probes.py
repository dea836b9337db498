"""Tests of the environment, for `doctor`. Each runs in its own process, which it may crash."""

import os
import re
from typing import Callable, Dict, Set

from din_parallel.compat import tf1_names
from din_parallel.errors import ToolkitError
from din_parallel.runtime import devices, gpus, world

FINDING = "din-parallel finding: "
FAULT = "din-parallel fault: "


def main(name: str) -> int:
    tf1_names.install()
    try:
        print(FINDING + _PROBES[name](), flush=True)
    except ToolkitError as error:
        print(FAULT + " ".join(str(error).split()), flush=True)
        return error.status
    return 0


def _mpi() -> str:
    mpi = world.start_mpi()
    mpi.Finalize()
    return f"mpi4py on {world.library_name(mpi)}, with MPI_THREAD_MULTIPLE"


def _horovod() -> str:
    world.require_packages()
    import tensorflow as tf

    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        raise ToolkitError(
            f"Horovod does not load with TensorFlow {tf.__version__} ({error}). It was built "
            "without TensorFlow or for another one. Run `din-parallel setup`."
        ) from None
    if not hvd.mpi_built():
        raise ToolkitError("Horovod was built without MPI. Run `din-parallel setup`.")
    world.start_mpi().Finalize()
    libraries = _loaded_mpi_libraries()
    if len(libraries) > 1:
        raise ToolkitError(
            f"Horovod and mpi4py load different MPI libraries ({', '.join(sorted(libraries))}). "
            "Put one MPI on PATH and LD_LIBRARY_PATH, then run `din-parallel setup --rebuild`."
        )
    return f"{world.horovod_version()}, with MPI{' and NCCL' if hvd.nccl_built() else ''}"


def _loaded_mpi_libraries() -> Set[str]:
    with open("/proc/self/maps") as mappings:
        return set(re.findall(r"/.*/libmpi(?:ch)?\.so[.\d]*$", mappings.read(), re.MULTILINE))


def _gpus() -> str:
    granted = gpus.granted(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(granted)
    devices.require_tensorflow_gpu()
    devices.require_nccl()
    return f"GPU {', '.join(granted)}, usable by TensorFlow and Horovod"


def _collective() -> str:
    ranks = world.join()
    if ranks.size != 2:
        raise ToolkitError("mpirun did not tell its ranks of each other. Install Open MPI 4.")
    device = devices.claim(ranks)
    device.before_session()
    import horovod.tensorflow as hvd
    import tensorflow.compat.v1 as tf

    hvd.init(ranks.comm)
    with tf.Graph().as_default(), tf.device("/cpu:0" if device.gpu is None else "/gpu:0"):
        own = tf.constant([ranks.rank + 1.0])
        collectives = [hvd.allreduce(own, op=hvd.Sum), hvd.allgather(own), hvd.broadcast(own, 1)]
        with tf.Session() as session:
            results = [array.tolist() for array in session.run(collectives)]
    hvd.shutdown()
    ranks.leave()
    if results != [[3.0], [1.0, 2.0], [2.0]]:
        raise ToolkitError(f"wrong results ({results}). Run `din-parallel setup --rebuild`.")
    where = "the CPU" if device.gpu is None else "two GPUs"
    return f"allreduce, allgather and broadcast between 2 ranks on {where}"


_PROBES: Dict[str, Callable[[], str]] = {
    "mpi": _mpi,
    "horovod": _horovod,
    "gpus": _gpus,
    "collective": _collective,
}

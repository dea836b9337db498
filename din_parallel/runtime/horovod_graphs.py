"""The graphs that Horovod's own Python builds for replicate mode. Horovod must be running."""

import functools
from typing import Any, Callable, Iterator, List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import control_flow_util

from din_parallel.compat import seam
from din_parallel.compat.scratch_graph import scratch_graph

_PIECE_BYTES = 64 << 20


class _GivenGradient(tf.train.Optimizer):
    def compute_gradients(self, gradient: tf.Tensor) -> List[Any]:
        return [(gradient, gradient)]


@functools.lru_cache(maxsize=None)
def summing(dtype: tf.DType, fp16: bool) -> Sequence[tf.NodeDef]:
    """What `DistributedOptimizer` puts behind a gradient, from its input to its result.

    Built apart and spliced into plans, it stays out of the graph that the script saves.
    """
    import horovod.tensorflow as hvd

    compression = hvd.Compression.fp16 if fp16 else hvd.Compression.none
    # Horovod wraps its op in a `cond`, which must not become a graph function.
    version_2, control_flow_util.ENABLE_CONTROL_FLOW_V2 = (
        control_flow_util.ENABLE_CONTROL_FLOW_V2,
        False,
    )
    try:
        with scratch_graph() as graph:
            optimizer = hvd.DistributedOptimizer(
                _GivenGradient(False, "Given"), compression=compression, op=hvd.Sum
            )
            ((total, _),) = optimizer.compute_gradients(tf.placeholder(dtype, [None]))
            tf.identity(total, name="total")
            nodes = [operation.node_def for operation in graph.get_operations()]
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = version_2
    return nodes


class Broadcaster:
    """Copies rank 0's arrays to all ranks. It needs no variable to be initialised."""

    def __init__(self) -> None:
        import horovod.tensorflow as hvd

        graph = tf.Graph()
        seam.exempt(graph)
        with graph.as_default(), tf.device("/cpu:0"):
            self._own = tf.placeholder(tf.uint8, [None])
            self._first = hvd.broadcast(self._own, 0, name="din_parallel_broadcast")
        config = tf.ConfigProto(
            device_count={"GPU": 0}, intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1
        )
        self._session = tf.Session(graph=graph, config=config)

    def broadcast(
        self, arrays: Sequence[np.ndarray], of_rank_0: Callable[[Any], Any]
    ) -> Iterator[np.ndarray]:
        """The other ranks pass no arrays. `of_rank_0` broadcasts an object."""
        # Horovod carries no strings, so those travel in place of their descriptions.
        own = [
            array if array.dtype == object else (array.shape, tf.as_dtype(array.dtype).name)
            for array in arrays
        ]
        for index, described in enumerate(of_rank_0(own)):
            if not isinstance(described, tuple):
                yield described
            elif arrays:
                yield self._broadcast(arrays[index])
            else:
                shape, dtype = described
                yield self._broadcast(np.zeros(shape, tf.as_dtype(dtype).as_numpy_dtype))

    def _broadcast(self, array: np.ndarray) -> np.ndarray:
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        result = np.empty_like(flat)
        for start in range(0, flat.size, _PIECE_BYTES):
            piece = slice(start, start + _PIECE_BYTES)
            result[piece] = self._session.run(self._first, {self._own: flat[piece]})
        return result.view(array.dtype).reshape(array.shape)

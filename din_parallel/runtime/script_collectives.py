"""What a script's own calls of Horovod's collectives add to its graph.

Each adds as many ops as Horovod's would. Under a graph's seed, an op draws by its place in the
graph, so one op more or less would change the numbers of all that are built later.
"""

import functools
import inspect
import math
import re
from typing import TYPE_CHECKING, Any, Callable, List, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops

from din_parallel.compat import marks

if TYPE_CHECKING:
    from din_parallel.runtime.script_world import Place, Ranks


def install(horovod: Any, ranks: "Ranks") -> None:
    """`horovod` is the module `horovod.tensorflow`."""
    mpi_ops, is_alone = horovod.mpi_ops, ranks.place.size == 1
    mpi_ops.MPI_LIB = (_OneRank if is_alone else _SeveralRanks)(mpi_ops.MPI_LIB, ranks.place)
    gradients = _Gradients(horovod, ranks)
    for name in ("_allreduce_cond", "_grouped_allreduce_cond"):
        setattr(horovod, name, gradients.of_optimizer(getattr(horovod, name)))
    if is_alone:
        horovod.functions._make_broadcast_group_fn = lambda: _broadcast_to_nobody
    else:
        for name in ("allreduce", "grouped_allreduce"):
            setattr(horovod, name, gradients.of_script(getattr(horovod, name)))
        # Its variables would have the rank in their names, and replicas know theirs by name.
        horovod.LocalGradientAggregationHelper.rank = property(lambda _: 0, lambda *_: None)


class _Ops:
    """Stands in for Horovod's library of ops. Those that ask for a rank's place are constants."""

    def __init__(self, real: Any, place: "Place") -> None:
        self._real, self._place = real, place

    def __getattr__(self, op: str) -> Callable[..., Any]:
        numbers = {**self._place._asdict(), "process_set_included": 1}
        topic = op.partition("horovod_")[2]
        if topic in numbers:
            return lambda name=None, **_: tf.constant(numbers[topic], name=name)
        return self._collective(op)

    def _collective(self, op: str) -> Callable[..., Any]:
        raise NotImplementedError


class _OneRank(_Ops):
    def _collective(self, op: str) -> Callable[..., Any]:
        getattr(self._real, op)
        return _unchanged

    def horovod_alltoall(self, tensor: Any, name: Any = None, **_: Any) -> Any:
        return _unchanged(tensor, name), tf.shape(tensor)[:1]

    def horovod_broadcast_inplace_resource(self, *_: Any, name: Any = None, **__: Any) -> Any:
        return tf.no_op(name)

    def horovod_join(self) -> Any:
        return tf.constant(self._place.rank)


class _SeveralRanks(_Ops):
    def _collective(self, op: str) -> Callable[..., Any]:
        make = getattr(self._real, op)

        def make_with_one_name(*given: Any, **named: Any) -> Any:
            """Horovod matches ops by name, but each rank's plan has a scope of its own."""
            if "ignore_name_scope" in named and named["name"] and not named["ignore_name_scope"]:
                whole = f"{tf.get_default_graph().get_name_scope()}/{named['name']}"
                named.update(name=re.sub(r"\W", "_", whole.lstrip("/_")), ignore_name_scope=True)
            return make(*given, **named)

        return make_with_one_name


def _unchanged(
    tensor: Any,
    name: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    **_: Any,
) -> Any:
    """Return the sum, the concatenation or the broadcast of one rank's tensor or group of them."""
    factor = prescale_factor * postscale_factor
    is_group = isinstance(tensor, (list, tuple)) and all(map(tf.is_tensor, tensor))
    results = tf.identity_n(list(tensor), name) if is_group else [tf.identity(tensor, name)]
    if not math.isclose(factor, 1.0):
        results = [tf.cast(tf.cast(x, tf.float64) * factor, x.dtype) for x in results]
    return results if is_group else results[0]


def _broadcast_to_nobody(variables: Sequence[Any], *_: Any) -> Any:
    """To run the assignments would count as a change of every variable."""
    if not tf.executing_eagerly():
        for variable in variables:
            variable.assign(tf.identity(variable))
    return tf.no_op()


class _Gradients:
    """Keeps Horovod from reducing the gradients again, which a step has averaged already.

    Its ops are built, but nothing uses them.
    """

    def __init__(self, horovod: Any, ranks: "Ranks") -> None:
        self._horovod, self._ranks = horovod, ranks

    def of_optimizer(self, reduce: Callable[..., Any]) -> Callable[..., Any]:
        """For the function by which `DistributedOptimizer` reduces, if there are other ranks."""

        @functools.wraps(reduce)
        def reduce_once(gradients: Any, **named: Any) -> Any:
            reduced = reduce(gradients, **named)
            if ops.executing_eagerly_outside_functions():
                return reduced
            is_sum = named["op"] == self._horovod.Sum
            return _scaled(gradients, self._ranks.place.size if is_sum else 1)

        return reduce_once

    def of_script(self, reduce: Callable[..., Any]) -> Callable[..., Any]:
        """For `allreduce`, which a script may call on gradients or on anything else."""
        horovod = self._horovod

        @functools.wraps(reduce)
        def reduce_once(*given: Any, **named: Any) -> Any:
            call = inspect.signature(reduce).bind(*given, **named)
            call.apply_defaults()
            tensors, options = call.args[0], call.arguments
            op = horovod.handle_average_backwards_compatibility(options["op"], options["average"])
            if op == horovod.Adasum:
                self._ranks.refuse("combines its updates by Adasum, but a step averages gradients")
            reduced = reduce(*given, **named)
            if op not in (horovod.Average, horovod.Sum) or not _are_gradients(tensors):
                return reduced
            factor = options["prescale_factor"] * options["postscale_factor"]
            return _scaled(tensors, factor * (self._ranks.place.size if op == horovod.Sum else 1))

        return reduce_once


def _scaled(gradients: Any, factor: float) -> Any:
    if isinstance(gradients, (list, tuple)):
        return [_scaled(gradient, factor) for gradient in gradients]
    if math.isclose(factor, 1.0):
        return gradients
    if isinstance(gradients, tf.IndexedSlices):
        return tf.IndexedSlices(gradients.values * factor, gradients.indices, gradients.dense_shape)
    return gradients * factor


def _are_gradients(given: Any) -> bool:
    """Return whether they are made of variables' gradients and of constants, and of nothing else.

    A scalar is not. It is more likely a norm for a log, whose run the ranks do not take together.
    """
    listed = given if isinstance(given, (list, tuple)) else [given]
    pending: List[Any] = [x.values if isinstance(x, tf.IndexedSlices) else x for x in listed]
    if tf.executing_eagerly() or not all(isinstance(x, tf.Tensor) for x in pending):
        return False
    derivations = marks.of(pending[0].graph).derivations if pending else ()
    known = {t for d in derivations for g in d.gradients if g.variable for t in g.tensors}
    if any(x.name not in known and x.shape.ndims == 0 for x in pending):
        return False
    seen = set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in seen:
            seen.add(tensor.name)
            if tensor.name not in known:
                operation = tensor.op
                if not operation.inputs and tf.get_static_value(tensor) is None:
                    return False
                if operation.op_def.is_stateful:
                    return False
                pending += operation.inputs
    return not seen.isdisjoint(known)

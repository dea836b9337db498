"""Notes which tensors of a graph are gradients, and which ops are an optimizer's.

Only the calls that build them know. No op is added, so the graph, its names and its seeds stay
as the script made them. This file must not import TensorFlow, which is patched as it loads.
"""

import contextlib
import functools
from typing import Any, Callable, FrozenSet, Iterator, List, NamedTuple, Optional, Set

from din_parallel.compat import patch_points
from din_parallel.compat.patching import patch

_MARKS = "_din_parallel_marks"
_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


class Gradient(NamedTuple):
    """Tensors and ops go by their names. `variable` is None for the gradient of an input."""

    variable: Optional[str]
    values: str
    indices: Optional[str] = None
    dense_shape: Optional[str] = None

    @property
    def tensors(self) -> List[str]:
        return [name for name in self[1:] if name]


class Derivation(NamedTuple):
    """One call of `tf.gradients`."""

    losses: List[str]
    gradients: List[Gradient]
    made: FrozenSet[str]


class Update(NamedTuple):
    """One call of `apply_gradients`."""

    made: FrozenSet[str]
    rates: List[str]
    # The variable that counts updates.
    step: Optional[str]
    # What `DistributedOptimizer` was given, if it wraps the optimizer.
    options: Any = None


class Marks(NamedTuple):
    derivations: List[Derivation]
    updates: List[Update]


_keras_rates: List[str] = []


def of(graph: Any) -> Marks:
    if not hasattr(graph, _MARKS):
        setattr(graph, _MARKS, Marks([], []))
    return getattr(graph, _MARKS)


def install() -> None:
    patch(patch_points.GRADIENTS, _watch_gradients)
    patch(patch_points.APPLY_GRADIENTS, _watch_updates)
    patch(patch_points.KERAS_LEARNING_RATE, _watch_keras_rate)


def claim(optimizer: Any, options: Any) -> None:
    """Mark the updates of this optimizer, whichever class builds them, with `options`."""
    apply_gradients = optimizer.apply_gradients
    recording = _recording_updates(lambda _, *given, **named: apply_gradients(*given, **named))
    optimizer.apply_gradients = functools.wraps(apply_gradients)(
        functools.partial(recording, options, optimizer)
    )


@contextlib.contextmanager
def _new_ops(graph: Any) -> Iterator[Set[str]]:
    made: Set[str] = set()
    before = len(graph.get_operations())
    yield made
    made.update(operation.name for operation in graph.get_operations()[before:])


def _listed(value: Any) -> List[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _graph_of(values: List[Any]) -> Any:
    """None for eager tensors, which raise when asked."""
    return next((value.graph for value in values if hasattr(value, "graph")), None)


def _variable_behind(target: Any) -> Optional[str]:
    operation = getattr(target, "handle", target).op
    while operation.type in ("Identity", "ReadVariableOp"):
        operation = operation.inputs[0].op
    return operation.name if operation.type in _VARIABLES else None


def _watch_gradients(derive: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(derive)
    def derive_all(ys: Any, xs: Any, *others: Any, **named: Any) -> Any:
        graph = _graph_of(_listed(ys))
        if graph is None:
            return derive(ys, xs, *others, **named)
        with _new_ops(graph) as made:
            results = derive(ys, xs, *others, **named)
        gradients = [_gradient(x, g) for x, g in zip(_listed(xs), results) if g is not None]
        losses = [value.name for value in _listed(ys) if hasattr(value, "name")]
        of(graph).derivations.append(Derivation(losses, gradients, frozenset(made)))
        return results

    return derive_all


def _gradient(target: Any, result: Any) -> Gradient:
    is_sparse = hasattr(result, "indices")
    parts = (result.values, result.indices, result.dense_shape) if is_sparse else (result,)
    return Gradient(_variable_behind(target), *(part.name for part in parts if part is not None))


def _recording_updates(apply_gradients: Callable[..., Any]) -> Callable[..., Any]:
    def record(options: Any, optimizer: Any, grads_and_vars: Any, *given: Any, **named: Any) -> Any:
        pairs = list(grads_and_vars)
        graph = _graph_of([gradient for gradient, _ in pairs])
        if graph is None:
            return apply_gradients(optimizer, pairs, *given, **named)
        _keras_rates.clear()
        with _new_ops(graph) as made:
            result = apply_gradients(optimizer, pairs, *given, **named)
        own = (vars(optimizer).get(name) for name in ("_learning_rate_tensor", "_lr_t"))
        rates = [*_keras_rates, *(rate.name for rate in own if rate is not None)]
        counters = (named.get("global_step"), *given[:1], vars(optimizer).get("_iterations"))
        step = next((_variable_behind(c) for c in counters if hasattr(c, "op")), None)
        of(graph).updates.append(Update(frozenset(made), rates, step, options))
        return result

    return record


def _watch_updates(original: Callable[..., Any]) -> Callable[..., Any]:
    record = _recording_updates(original)

    @functools.wraps(original)
    def apply_gradients(optimizer: Any, *given: Any, **named: Any) -> Any:
        return record(None, optimizer, *given, **named)

    return apply_gradients


def _watch_keras_rate(decayed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decayed)
    def note_rate(optimizer: Any, *given: Any, **named: Any) -> Any:
        rate = decayed(optimizer, *given, **named)
        if hasattr(rate, "graph"):
            # A variable would hide which of its reads are the rate.
            rate = rate.value() if hasattr(rate, "handle") else rate
            _keras_rates.append(rate.name)
        return rate

    return note_rate

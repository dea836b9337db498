"""Takes one training step twice, unsplit and split, and measures how the two differ."""

import copy
from typing import Any, Callable, Dict, List, Sequence, Set, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.report import Report
from din_parallel.graph import ops
from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import is_optimizer
from din_parallel.graph.plan import Plan
from din_parallel.graph.subgraph import Subgraph, producer_name
from din_parallel.modes.split.comparison import Difference, differences
from din_parallel.modes.split.route import Route
from din_parallel.modes.split.trial import BadFeeds, Trial
from din_parallel.modes.split.verification import Finding

_LINEAR_OPTIMIZERS = ("GradientDescent", "ApplyMomentum", "KerasMomentum")
_NORMALISING = ("Pow", "Rsqrt", "Sign", "Sqrt")


class StepTest:
    """Both start from the same variables, batch and random draws. Only the split step counts."""

    def __init__(
        self, plan: Plan, route: Route, replica: Replica, trial: Trial, report: Report
    ) -> None:
        self._plan = plan
        self._route = route
        self._replica = replica
        self._trial = trial
        self._report = report
        self._normalised = _normalised_variables(route, plan)

    def run(
        self, feeds: Feeds, split_step: Callable[[], List[Any]], rtol: float
    ) -> Tuple[List[Any], List[Finding]]:
        """The split step's fetches, and what was found. Raises `BadFeeds`."""
        with self._report.timing("verifying"):
            findings = self._gradients(feeds, rtol)
            before = self._snapshot()
            try:
                expected = self._route.solo(self._replica).run(feeds, prints=False)
                expected, after = copy.deepcopy(expected), self._snapshot()
            except tf.errors.OpError as error:
                raise BadFeeds(error.message.splitlines()[0]) from None
            finally:
                self._replica.variables.restore(before)
        actual = split_step()
        with self._report.timing("verifying"):
            findings += self._fetches(expected, actual, rtol)
            return actual, findings + self._variables(before, after, self._snapshot(), rtol)

    def _snapshot(self) -> Dict[str, Any]:
        return copy.deepcopy(self._replica.variables.read(self._route.written_variables))

    def _gradients(self, feeds: Feeds, rtol: float) -> List[Finding]:
        fetches = self._route.subgraph.fetches
        return [
            Finding("gradient", probe.variable, difference)
            if probe.variable
            else Finding("exchanged", probe.originals[-1], difference)
            for probe, difference in zip(self._plan.probes, self._trial.differences(feeds, rtol))
            if probe.variable or probe.originals[-1] not in fetches
        ]

    def _fetches(self, expected: List[Any], actual: List[Any], rtol: float) -> List[Finding]:
        subgraph = self._route.subgraph
        names = subgraph.fetches
        right, ours = (
            [[_numbers_in(subgraph, name, value)] for name, value in zip(names, values)]
            for values in (expected, actual)
        )
        return [Finding("fetch", *pair) for pair in zip(names, differences(right, ours, rtol))]

    def _variables(
        self, before: Dict[str, Any], expected: Dict[str, Any], actual: Dict[str, Any], rtol: float
    ) -> List[Finding]:
        names = sorted(self._route.effects.writes & set(expected))
        found: Sequence[Difference] = differences(
            [[expected[name]] for name in names],
            [[actual.get(name, ())] for name in names],
            rtol=rtol,
            starts=[before.get(name) for name in names],
        )
        return [
            Finding("variable", name, difference, judged=name not in self._normalised)
            for name, difference in zip(names, found)
        ]


def _normalised_variables(route: Route, plan: Plan) -> Set[str]:
    """Those that move as far for a gradient of mere rounding error as for any other.

    Their gradients, or the averages of these, are judged in their place.
    """
    subgraph, effects = route.subgraph, route.effects
    sums = {payload.tensor for collective in plan.collectives for payload in collective.payloads}
    gradients = subgraph.descendants(subgraph.producers(sums))
    roots = [
        node.name
        for node in subgraph
        if node.op in _NORMALISING and subgraph.static_shape(node.outputs[0]) != []
    ]
    # Those that lead to a sum over the ranks are part of the model, not of an optimizer.
    in_model = {node.name for node in subgraph.ancestors(subgraph.producers(sums))}
    scaled = subgraph.descendants(name for name in roots if name in gradients - in_model)
    adaptive = [
        node
        for node in effects.writers
        if (is_optimizer(node) and not node.op.endswith(_LINEAR_OPTIMIZERS))
        or any(producer_name(tensor) in scaled for tensor in node.inputs)
    ]
    moved = effects.written_by(adaptive)
    # A moving average of such a variable follows it.
    updated = subgraph.descendants(node.name for node in adaptive)
    readers = subgraph.descendants(moved) & updated
    followers = [
        node for node in effects.writers if node.name in readers and node.op != "AssignAdd"
    ]
    counters = {name for name in effects.writes if subgraph.nodes[name].attr("dtype").is_integer}
    return (moved | effects.written_by(followers)) - counters


def _numbers_in(subgraph: Subgraph, tensor: str, value: Any) -> Any:
    """A summary is compared by its scalars, and by the count, range and sum of its histograms."""
    node = subgraph.producer(tensor)
    while node and node.kind in ops.FORWARDING:
        node = subgraph.producer(node.inputs[0])
    if node is None or "Summary" not in node.op or subgraph.dtype(tensor) != tf.string:
        return value
    numbers: List[float] = []
    for item in tf.Summary.FromString(value).value if isinstance(value, bytes) else ():
        histogram = item.histo
        count = histogram.num or 1
        spread = [np.log(count), histogram.min, histogram.max, histogram.sum / count]
        numbers += [item.simple_value, *spread]
    return np.array(numbers)

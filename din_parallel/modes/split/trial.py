"""Tries a new plan against the script's own graph, and leaves no trace."""

import contextlib
import itertools
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.comparison import TOLERANCE, Difference, worst_of
from din_parallel.engine.lookups import lookups_in, with_lookups_fed
from din_parallel.engine.race_order import RaceOrder
from din_parallel.engine.replica import Replica
from din_parallel.engine.route import Route
from din_parallel.engine.shards import Shards
from din_parallel.engine.step import raise_unless_of_the_plan
from din_parallel.graph import declared
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Fetch, Plan
from din_parallel.graph.sensitivity import UNSTEERED, Steering
from din_parallel.graph.shards import shape_of
from din_parallel.graph.subgraph import Unsplittable, producer_name
from din_parallel.modes.declarations import judge, refuse_if_false
from din_parallel.modes.split.dispatch import Dispatcher, Result
from din_parallel.modes.split.one_device import OneDevice
from din_parallel.runtime import tf32
from din_parallel.runtime.devices import Device

_ADVICE = (
    "That is a fault of din-parallel unless the op is very sensitive to rounding: please report it."
)
# Where TF32 stays on, a plan may differ by so many times what its rounding does to the script's own
# graph, but never by as much as a rank's lost share or a doubled gradient would make.
_TIMES_THE_ROUNDING, _MOST_FOR_ROUNDING = 4, 0.2


class Attempt(NamedTuple):
    # None if this run must execute on rank 0. Without an obstacle, the next may yet be split.
    values: Optional[List[Any]] = None
    # How the script's own graph has failed on these feeds, so that no plan could be judged.
    reference_error: Optional[str] = None


class TrialResult(NamedTuple):
    # One for each probe, unless there is an error.
    differences: Sequence[Difference] = ()
    # The script's own graph has failed, so these feeds say nothing about the plan.
    reference_error: Optional[str] = None
    plan_error: Optional[tf.errors.OpError] = None
    # What the plan has computed for the script's tensors, in the form that they have there.
    computed: Mapping[str, Any] = {}
    # What one device's sensitive ops were given, if they have had to follow the ranks.
    steering: Steering = UNSTEERED

    @property
    def is_near_miss(self) -> bool:
        mismatch = worst_of(self.differences)
        return mismatch is not None and TOLERANCE < mismatch.relative < 5 * TOLERANCE


def first_line(error: tf.errors.OpError) -> str:
    return str(error.message.partition("\n")[0]) or type(error).__name__


class Trial:
    def __init__(
        self,
        plan: Plan,
        route: Route,
        races: RaceOrder,
        replica: Replica,
        dispatcher: Dispatcher,
        shards: Shards,
        device: Device,
    ) -> None:
        self._device = device
        self._plan = plan = (
            plan if shards.can_hold(route.values) else _within_memory(plan, route, shards)
        )
        self._route = route
        self._races = races
        self._replica = replica
        self._dispatcher = dispatcher
        self._shards = shards
        self._originals = [tensor for probe in plan.probes for tensor in probe.originals]
        # A fetched variable shows its update, which a reference may make and a trial does not.
        fetched = (route.effects.variable_read_by(probe.originals[-1]) for probe in plan.probes)
        self._are_late = [variable in route.effects.writes for variable in fetched]
        self._for_claims = [declared.has_added(probe, route.subgraph) for probe in plan.probes]
        self._one_device = OneDevice(plan, route, races, replica, shards)

    def run_briefly(self, feeds: Feeds) -> TrialResult:
        """Try the plan on the first few rows, if the graph allows that."""
        batch = self._plan.batch
        # Enough rows for uneven shares with more than one row in each.
        few = 2 * self._dispatcher.size + 1
        # The entries of a sparse matrix are not dealt out, so they could not be cut short.
        can_shorten = batch.baked_rows is None and not any(feeds[n].ndim for n in batch.counts)
        if can_shorten and not self._races.matter and (batch.rows(feeds) or 0) > few:
            result = self.run(batch.head(feeds, few), has_own_shapes=True)
            # A declared op may mix rows only when there are many, as one that works in blocks does.
            needs_all = declared.among(self._route.subgraph) and not worst_of(result.differences)
            if result.plan_error or not (result.reference_error or needs_all):
                return result
        return self.run(feeds)

    def run(
        self, feeds: Feeds, rtol: float = TOLERANCE, has_own_shapes: bool = False
    ) -> TrialResult:
        """Compare without TF32 where that is possible, and else allow for its rounding."""
        if not self._originals:
            return TrialResult()
        if not self._device.uses_tf32:
            return self._compare_exactly(feeds, rtol)
        # What cuDNN chooses for a shape in a trial, it keeps for training, and the other way round.
        is_tuned = not has_own_shapes and any(n.rule.convolves for n in self._route.subgraph)
        if tf32.can_switch() and not is_tuned:
            with tf32.suspended():
                return self._compare_exactly(feeds, rtol)
        result = self._compare(feeds, rtol)
        if not worst_of(result.differences):
            return result
        allowed = min(_TIMES_THE_ROUNDING * self._effect_of_tf32(feeds), _MOST_FOR_ROUNDING)
        return self._compare(feeds, allowed) if allowed > rtol else result

    def _effect_of_tf32(self, feeds: Feeds) -> float:
        """Return how far the script's results move when its weights do by TF32's precision."""
        random, variables = np.random.RandomState(0), self._replica.variables
        names = self._route.values - self._shards.policy.large(self._route.values)
        right = self._by_probe(self._one_device.compute(self._originals, feeds, True))
        with self._one_device.undoing_writes(names):
            shaken = {
                name: np.float32(x + x * tf32.PRECISION * random.uniform(-1, 1, x.shape))
                for name, x in variables.read(sorted(n for n in names if n in variables)).items()
                if np.ndim(x) and x.dtype == np.float32
            }
            variables.restore(shaken)
            moved = self._by_probe(self._one_device.compute(self._originals, feeds, True))
        found = judge(right, moved, self._for_claims, TOLERANCE)
        return max((d.relative for d in found if np.isfinite(d.relative)), default=0.0)

    def _compare(self, feeds: Feeds, rtol: float) -> TrialResult:
        try:
            with self._races.as_one_device():
                expected = self._one_device.compute(self._originals, feeds, False)
        except tf.errors.OpError as error:
            return TrialResult(reference_error=first_line(error))
        actual = self._on_the_ranks(feeds)
        if actual.error:
            return TrialResult(plan_error=raise_unless_of_the_plan(actual.error))
        return self._judge(feeds, rtol, actual.values, [expected], UNSTEERED)

    def _compare_exactly(self, feeds: Feeds, rtol: float) -> TrialResult:
        """Without TF32, a miss gets a second look."""
        result = self._compare(feeds, rtol)
        return (worst_of(result.differences) and self.run_steered(feeds, rtol)) or result

    def run_steered(
        self, feeds: Feeds, rtol: float, earlier: Optional[Mapping[str, Any]] = None
    ) -> Optional[TrialResult]:
        """Compare with one device's sensitive ops following the ranks, if there are any.

        `earlier` has the values of the variables that have been written since these feeds' step.
        """
        # To follow the ranks, one device needs the tables whole.
        if not (self._plan.sensitive and self._shards.can_hold(self._route.values)):
            return None
        sensitive = self._plan.sensitive
        # The many activations may not fit in memory, and then the miss stands.
        with contextlib.suppress(tf.errors.OpError), self._one_device.rewound(earlier or {}):
            actual = self._on_the_ranks(feeds, [probe.fetches[0] for probe in sensitive])
            if actual.error:
                return None
            values = actual.values[-len(sensitive) :]
            ours = {probe.originals[0]: value for probe, value in zip(sensitive, values)}
            steering = self._one_device.steering_by(ours, feeds, rtol)
            if steering is not None:
                return self._judge(feeds, rtol, actual.values, [], steering)
        return None

    def _on_the_ranks(self, feeds: Feeds, also: Sequence[Fetch] = ()) -> Result:
        with self._one_device.undoing_writes(self._plan.trial_writes):
            self._shards.prepare(self._route, self._plan, self._dispatcher.size)
            return self._dispatcher.run_trial(self._plan, feeds, also)

    def _judge(
        self,
        feeds: Feeds,
        rtol: float,
        actual: Sequence[Any],
        known: List[List[Any]],
        steering: Steering,
    ) -> TrialResult:
        """`known` has one device's values, if it has computed them already."""
        computed: Dict[str, Any] = {}

        def compare(in_chosen_order: bool) -> List[Difference]:
            how = self._originals, feeds, in_chosen_order, steering
            right = self._by_probe(known.pop() if known else self._one_device.compute(*how))
            ours = self._by_probe(actual)
            computed.update(self._as_written(right, ours))
            return judge(right, ours, self._for_claims, rtol)

        found = self._races.judge(compare, lambda found: not worst_of(found))
        return TrialResult(found, computed=computed, steering=steering)

    def objection(self, result: TrialResult) -> Optional[Unsplittable]:
        """Return how the plan has gone wrong, if it has."""
        subgraph = self._route.subgraph
        if result.plan_error:
            message = result.plan_error.message
            named = (name for name in subgraph.nodes if f"node {name}}}" in message)
            problem = f"fails only when the batch is split ({first_line(result.plan_error)})"
            node = next(named, None)
            suspects = declared.among(subgraph.ancestors([node]) if node else subgraph)
            advice = declared.advice(suspects) or _ADVICE
            return Unsplittable(node or producer_name(self._originals[0]), problem, advice)
        mismatch = worst_of(result.differences)
        if mismatch is None:
            return None
        tensor = self._plan.probes[mismatch.position].originals[-1]
        problem = f"gives another result when split (relative difference {mismatch.relative:.2g})"
        found = {p.originals[-1]: d for p, d in zip(self._plan.probes, result.differences)}
        refuse_if_false(subgraph, found)
        suspects = declared.suspects(subgraph, {t: d.agrees for t, d in found.items()})
        return Unsplittable(producer_name(tensor), problem, declared.advice(suspects) or _ADVICE)

    def _as_written(self, right: Sequence[Any], ours: Sequence[Any]) -> Iterator[Tuple[str, Any]]:
        """The rows of a sparse update are put in the script's order, if each id has only one."""
        for probe, (*ids, value), (*our_ids, own) in zip(self._plan.probes, right, ours):
            if not self._plan.shards or np.shape(value) != np.shape(own):
                continue
            if not ids:
                yield probe.originals[0], own
            elif np.array_equal(np.unique(ids[0]), np.sort(our_ids[0], None)) and ids[0].ndim == 1:
                yield (
                    probe.originals[1],
                    own[np.argsort(our_ids[0])][np.argsort(np.argsort(ids[0]))],
                )

    def _by_probe(self, values: Sequence[Any]) -> List[List[Any]]:
        rest = iter(values)
        found = [list(itertools.islice(rest, len(probe.originals))) for probe in self._plan.probes]
        return [[0.0] if is_late else own for own, is_late in zip(found, self._are_late)]


def _within_memory(plan: Plan, route: Route, shards: Shards) -> Plan:
    """Return it with only the probes that rank 0 can compute without a tensor of a table's size."""
    step, tables = route.subgraph, shards.policy.large(shards.away(route.values))
    rest = with_lookups_fed(step, lookups_in(step, tables))
    lengths = {shape_of(shards.policy.node(table))[0] for table in tables}
    large = [
        node.name
        for node in rest
        if node.name in tables
        or any((rest.static_shape(t) or [0])[0] in lengths for t in node.outputs)
    ]
    beyond = rest.descendants(large)
    probes = [probe for probe in plan.probes if beyond.isdisjoint(step.producers(probe.originals))]
    trial = plan.trial._replace(fetches=[fetch for probe in probes for fetch in probe.fetches])
    targets = [name for name in plan.trial_targets if name not in beyond]
    # Its sensitive tensors may lie beyond those probes.
    return plan._replace(probes=probes, sensitive=(), trial=trial, trial_targets=targets)

"""One device's side of a trial: it computes tensors of the script's graph, and leaves no trace."""

import contextlib
import copy
import functools
from typing import Any, Collection, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from din_parallel.engine.comparison import differences
from din_parallel.engine.race_order import RaceOrder
from din_parallel.engine.reference import Reference
from din_parallel.engine.replica import Replica
from din_parallel.engine.route import Route
from din_parallel.engine.shards import Shards
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan
from din_parallel.graph.sensitivity import UNSTEERED, Steering, is_activation

# One device follows an activation of the ranks only if it agrees within this part of the tolerance.
_FINER = 0.1
_ROUNDS_OF_STEERING = 3
# Scripts mask a logit by adding -1000, -1e9 or the like.
_LEAST_MASK = 500


class OneDevice:
    def __init__(
        self, plan: Plan, route: Route, races: RaceOrder, replica: Replica, shards: Shards
    ) -> None:
        self._plan, self._route, self._races = plan, route, races
        self._replica, self._shards = replica, shards
        self._references: Dict[Tuple[Any, ...], Reference] = {}

    def compute(
        self,
        tensors: Sequence[str],
        feeds: Feeds,
        in_chosen_order: bool,
        steering: Steering = UNSTEERED,
    ) -> List[Any]:
        races, shards, route = self._races, self._shards, self._route
        sensitive = frozenset(steering.values)
        # A gradient that does not wait for an update may still see it, so then all must run.
        is_whole = (races.matter or in_chosen_order) and shards.can_hold(route.values)
        writes = route.writes if is_whole else self._plan.trial_writes
        tables = shards.policy.large(shards.away(route.values)).difference(writes)
        # The ids of a lookup may depend on what is followed, so its rows cannot be fetched ahead.
        if is_whole or sensitive:
            tables = set()
        key = tuple(tensors), in_chosen_order, frozenset(tables), sensitive
        if key not in self._references:
            step, targets = route.subgraph, self._plan.trial_targets
            part = races.as_written(tensors) if is_whole else step.part(tensors, targets)
            if in_chosen_order:
                races.impose_on(part)
            self._references[key] = Reference(part, tables, self._replica, shards, sensitive)
        undoing = functools.partial(self.undoing_writes, writes)
        return self._references[key].run(steering.added_to(feeds), undoing)[-len(tensors) :]

    def steering_by(self, ours: Mapping[str, Any], feeds: Feeds, rtol: float) -> Optional[Steering]:
        """Follow only those of the ranks' tensors that it computes alike, given the others."""

        def agrees(tensor: str, right: Any) -> bool:
            is_finer = is_activation(self._route.subgraph, tensor)
            return _are_alike(right, ours[tensor], rtol * _FINER if is_finer else rtol)

        steering = Steering(ours, set(ours))
        for _ in range(_ROUNDS_OF_STEERING):
            with self._races.as_one_device():
                own = dict(zip(ours, self.compute(list(ours), feeds, False, steering)))
            close = {tensor for tensor in steering.followed if agrees(tensor, own[tensor])}
            if close == steering.followed:
                return steering
            # Such a tensor may be mere rounding itself. If it is wrong, the next ones will differ.
            steering = Steering(ours, close)
        return None

    @contextlib.contextmanager
    def undoing_writes(self, names: Collection[str]) -> Iterator[None]:
        """A gradient may wait for updates, such as those of moving averages."""
        self._shards.collect(names)
        values = self._replica.variables.snapshot(
            self._replica.reach(self._route.subgraph.graph, list(names))
        )
        try:
            yield
        finally:
            self._write(names, values)

    @contextlib.contextmanager
    def rewound(self, earlier: Mapping[str, Any]) -> Iterator[None]:
        """Give some variables their earlier values for a while."""
        with self.undoing_writes(list(earlier)):
            self._write(list(earlier), copy.deepcopy(earlier))
            yield

    def _write(self, names: Collection[str], values: Mapping[str, Any]) -> None:
        self._replica.variables.restore(dict(values))
        self._shards.forget(names)
        self._shards.sync.written(names)


def _are_alike(right: Any, ours: Any, rtol: float) -> bool:
    """Also without masked logits, beside which any fault in the others is a tiny part of all."""
    right, ours = np.asarray(right), np.asarray(ours)
    return all(
        differences([[right[part]]], [[ours[part]]], rtol)[0].agrees
        for part in (..., np.abs(right) < _LEAST_MASK)
    )

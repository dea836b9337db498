"""Tries a new plan against the script's own graph, and leaves no trace."""

import contextlib
import copy
import itertools
from typing import Any, Iterator, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph import ops
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan, deal
from din_parallel.graph.planner import make_whole_plan
from din_parallel.graph.subgraph import Subgraph, Unsplittable, producer_name
from din_parallel.split.comparison import worst_mismatch
from din_parallel.split.mirror import Mirror
from din_parallel.split.replica import Replica
from din_parallel.split.route import Route
from din_parallel.split.step import Stepper
from din_parallel.split.variables import parcels_of

_ADVICE = (
    "That is a fault of din-parallel unless the op is very sensitive to rounding: please report it."
)


class BadFeeds(Exception):
    """The script's own graph fails on these feeds, so they say nothing about the plan."""


class Trial:
    def __init__(
        self, plan: Plan, route: Route, replica: Replica, stepper: Stepper, mirror: Mirror
    ) -> None:
        self._plan = plan
        self._subgraph = route.subgraph
        self._route = route
        self._replica = replica
        self._stepper = stepper
        self._mirror = mirror
        self._originals = [tensor for probe in plan.probes for tensor in probe.originals]

    def objection(self, feeds: Feeds, ranks: int) -> Optional[Unsplittable]:
        """How the plan goes wrong on these feeds, if it does. Raises `BadFeeds`."""
        if not self._originals:
            return None
        batch = self._plan.batch
        # Enough rows for uneven shares with more than one row in each.
        few = 2 * ranks + 1
        if batch.baked_rows is None and (batch.rows(feeds) or 0) > few:
            with contextlib.suppress(BadFeeds):
                return self._compare(batch.head(feeds, few))
        return self._compare(feeds)

    def _compare(self, feeds: Feeds) -> Optional[Unsplittable]:
        with self._undoing_writes():
            expected = self._unsplit(feeds)
        try:
            self._mirror.send(self._route.reads)
            with self._undoing_writes():
                actual = self._stepper.run(self._plan, feeds, trial=True)
        except tf.errors.OpError as error:
            problem = f"fails only when the batch is split ({error.message.splitlines()[0]})"
            return Unsplittable(self._failed_op(error.message), problem, _ADVICE)
        mismatch = worst_mismatch(self._by_probe(expected), self._by_probe(actual))
        if mismatch is None:
            return None
        tensor = self._plan.probes[mismatch.position].originals[-1]
        problem = f"gives another result when split (relative difference {mismatch.relative:.2g})"
        return Unsplittable(producer_name(tensor), problem, _ADVICE)

    def _unsplit(self, feeds: Feeds) -> List[Any]:
        if not any(node.op in ops.PRINTING for node in self._subgraph):
            return self._evaluate(self._originals, feeds)
        # The script's graph would print, so use a copy that can be told not to.
        needed = Subgraph(self._subgraph.graph, self._originals, [], feeds)
        quiet = make_whole_plan(f"{self._plan.name}_whole", needed, feeds)
        self._replica.load(quiet)
        (share,) = deal(1, 1)
        inputs = {**quiet.feeds_for(share, feeds), **quiet.describe(share, speaks=False)}
        return self._evaluate([fetch.tensor for fetch in quiet.step.fetches], inputs)

    def _evaluate(self, tensors: Sequence[str], feeds: Feeds) -> List[Any]:
        fetches = sorted(set(tensors) - set(feeds))
        try:
            found = dict(zip(fetches, self._replica.evaluate(fetches, [], dict(feeds))), **feeds)
        except tf.errors.OpError:
            raise BadFeeds from None
        return [found[tensor] for tensor in tensors]

    @contextlib.contextmanager
    def _undoing_writes(self) -> Iterator[None]:
        """A gradient may wait for updates, such as those of moving averages."""
        names = self._plan.trial_writes
        values = copy.deepcopy(self._replica.variables.read(names))
        try:
            yield
        finally:
            parcels = [p for pair in values.items() for p in parcels_of(*pair)]
            self._replica.variables.store(parcels)
            self._mirror.written(self._route.storages[name] for name in names)

    def _by_probe(self, values: Sequence[Any]) -> List[List[Any]]:
        rest = iter(values)
        return [list(itertools.islice(rest, len(probe.originals))) for probe in self._plan.probes]

    def _failed_op(self, message: str) -> str:
        named = (name for name in self._subgraph.nodes if f"node {name}}}" in message)
        return next(named, producer_name(self._originals[0]))

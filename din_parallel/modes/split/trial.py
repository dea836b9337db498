"""Tries a new plan against the script's own graph, and leaves no trace."""

import contextlib
import copy
import itertools
from typing import Any, Iterator, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan
from din_parallel.graph.subgraph import Unsplittable, producer_name
from din_parallel.modes.split.comparison import TOLERANCE, Difference, differences, worst_of
from din_parallel.modes.split.mirror import Mirror
from din_parallel.modes.split.route import Route
from din_parallel.modes.split.solo import Solo
from din_parallel.modes.split.step import Stepper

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
        self._reference: Optional[Solo] = None

    def objection(self, feeds: Feeds, ranks: int) -> Optional[Unsplittable]:
        """How the plan goes wrong on these feeds, if it does. Raises `BadFeeds`."""
        if not self._originals:
            return None
        batch = self._plan.batch
        # Enough rows for uneven shares with more than one row in each.
        few = 2 * ranks + 1
        # The entries of a sparse matrix are not dealt out, so they could not be cut short.
        can_shorten = batch.baked_rows is None and not any(feeds[n].ndim for n in batch.counts)
        if can_shorten and (batch.rows(feeds) or 0) > few:
            with contextlib.suppress(BadFeeds):
                return self._compare(batch.head(feeds, few))
        return self._compare(feeds)

    def differences(self, feeds: Feeds, rtol: float = TOLERANCE) -> List[Difference]:
        """One for each probe. Raises `BadFeeds`, or the error of a plan that fails."""
        with self._undoing_writes():
            expected = copy.deepcopy(self._unsplit(feeds))
        self._mirror.send(self._route.reads)
        with self._undoing_writes():
            actual = self._stepper.run(self._plan, feeds, trial=True)
        return differences(self._by_probe(expected), self._by_probe(actual), rtol)

    def _compare(self, feeds: Feeds) -> Optional[Unsplittable]:
        try:
            mismatch = worst_of(self.differences(feeds))
        except tf.errors.OpError as error:
            problem = f"fails only when the batch is split ({error.message.splitlines()[0]})"
            return Unsplittable(self._failed_op(error.message), problem, _ADVICE)
        if mismatch is None:
            return None
        tensor = self._plan.probes[mismatch.position].originals[-1]
        problem = f"gives another result when split (relative difference {mismatch.relative:.2g})"
        return Unsplittable(producer_name(tensor), problem, _ADVICE)

    def _unsplit(self, feeds: Feeds) -> List[Any]:
        if self._reference is None:
            self._reference = Solo(self._subgraph.part(self._originals), self._replica)
        try:
            return self._reference.run(feeds, prints=False)
        except tf.errors.OpError as error:
            raise BadFeeds(error.message.splitlines()[0]) from None

    @contextlib.contextmanager
    def _undoing_writes(self) -> Iterator[None]:
        """A gradient may wait for updates, such as those of moving averages."""
        names = self._plan.trial_writes
        values = copy.deepcopy(self._replica.variables.read(names))
        try:
            yield
        finally:
            self._replica.variables.restore(values)
            self._mirror.written(self._route.storages[name] for name in names)

    def _by_probe(self, values: Sequence[Any]) -> List[List[Any]]:
        rest = iter(values)
        return [list(itertools.islice(rest, len(probe.originals))) for probe in self._plan.probes]

    def _failed_op(self, message: str) -> str:
        named = (name for name in self._subgraph.nodes if f"node {name}}}" in message)
        return next(named, producer_name(self._originals[0]))

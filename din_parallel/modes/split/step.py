"""Runs one plan on all the ranks, from the team's thread."""

import re
import time
from typing import Any, List, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat import seam
from din_parallel.engine.report import Report
from din_parallel.errors import ToolkitError
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan, Share, deal
from din_parallel.graph.planner import POOR_SHARE
from din_parallel.modes.split.balance import Balance
from din_parallel.modes.split.messages import Failure, LoadPlan, RunStep
from din_parallel.modes.split.replica import SplitReplica
from din_parallel.modes.split.team import Team
from din_parallel.runtime.collectives import RELEASED


class Stepper:
    def __init__(
        self,
        session: int,
        team: Team,
        replica: SplitReplica,
        report: Report,
        balance: Optional[Balance] = None,
    ) -> None:
        self._balance = balance or Balance(team.size)
        # The plans whose first step, in which TensorFlow optimises them, is over.
        self._warm: Set[str] = set()
        # What each rank took of the latest step.
        self.rows_dealt: List[int] = []
        self._session = session
        self._team = team
        self._replica = replica
        self._report = report

    def load(self, plan: Plan, config: bytes) -> List[Failure]:
        """Give every rank the plan. Returns the failures of the workers that cannot take it."""
        self._team.collectives.load()
        self._team.tell(LoadPlan(self._session, config, plan, tuple(seam.op_libraries)))
        try:
            self._replica.load(plan)
        finally:
            replies = self._team.replies()
        return [reply.failure for reply in replies if reply.failure]

    def run(
        self,
        plan: Plan,
        feeds: Feeds,
        trial: bool = False,
        options: Any = None,
        metadata: Any = None,
        local_rng: bool = False,
    ) -> List[Any]:
        """The fetches as one process would have them, or the error that it would raise."""
        started = time.monotonic()
        # A trial needs several rows on every rank.
        weights = None if trial else self._balance.weights
        shares = deal(plan.batch.rows(feeds) or 0, self._team.size, weights)
        steps = [
            RunStep(self._session, plan.name, share, plan.feeds_for(share, feeds), trial, local_rng)
            for share in shares
        ]
        self._team.tell_each(steps[1:])
        dealt = time.monotonic()
        try:
            own = self._replica.run(steps[0], options, metadata)
        finally:
            computed = time.monotonic()
            replies = self._team.replies()
        replies.insert(0, own)
        failures = [reply.failure for reply in replies if reply.failure]
        if failures:
            self._team.rest()
            raise _as_on_one_device(failures, shares, plan)
        results = [reply.value for reply, share in zip(replies, shares) if share.active]
        values = [
            parts[0] if fetch.axis is None else np.concatenate(parts, fetch.axis)
            for fetch, parts in zip(
                (plan.trial if trial else plan.step).fetches,
                zip(*(result.values for result in results)),
            )
        ]
        if not trial:
            waited = own.value.seconds_in_collectives
            self._report.add_seconds("compute", computed - dealt - waited)
            self._report.add_seconds("collectives", waited)
            self._report.add_seconds("dealing", dealt - started + time.monotonic() - computed)
            self._learn(plan, shares, [reply.value.seconds_computing for reply in replies])
        return values

    def _learn(self, plan: Plan, shares: Sequence[Share], seconds: Sequence[float]) -> None:
        self.rows_dealt = [share.rows * share.active for share in shares]
        # Where little is divided, a rank's time says little about its rows.
        if plan.name in self._warm and plan.work.for_rows(shares[0].total).share >= POOR_SHARE:
            self._balance.note(self.rows_dealt, seconds)
        self._warm.add(plan.name)


def _as_on_one_device(
    failures: Sequence[Failure], shares: Sequence[Share], plan: Plan
) -> Exception:
    cause = min(failures, key=lambda failure: RELEASED in failure.message)
    if cause.code is None:
        return ToolkitError(f"rank {cause.rank} failed: {cause.message}")
    # With the op's own name in the message, TensorFlow adds the line that made it.
    message = re.sub(rf"\b{plan.name}/", "", cause.message)
    if cause.rank:
        start = shares[cause.rank].start
        message += f"\n\t (on rank {cause.rank}, whose row 0 is row {start} of the batch)"
    error: Exception = tf.errors.exception_type_from_error_code(cause.code)(None, None, message)
    return error

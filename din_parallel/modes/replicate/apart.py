"""Training steps that each rank takes on its own model, between merges."""

import time
import weakref
from typing import Any, Callable, Dict, List, Sequence, Tuple

from din_parallel.compat.seam import Run
from din_parallel.graph.batch import Feeds
from din_parallel.modes.replicate import relay
from din_parallel.modes.replicate.pace import Pace
from din_parallel.modes.replicate.route import Route
from din_parallel.modes.replicate.step import Stepper


class ApartStepper(Stepper):
    """The scripts stay in step. A faster rank takes further batches, which they do not see."""

    def __init__(self, *parts: Any, session: Any) -> None:
        super().__init__(*parts)
        self._session = weakref.ref(session)
        self._paces: Dict[Tuple[str, ...], Pace] = {}

    def _hands_on(self, route: Route, run: Run) -> bool:
        """Or a pass would end with the fastest rank's shard."""
        return super()._hands_on(route, run) or self._is_any_batch_as_good(route, run)

    def _step(
        self, route: Route, run: Run, feeds: Feeds, rows: List[int], compute: Callable[..., Any]
    ) -> List[Any]:
        crew, prepared = self._crew, route.prepared
        assert prepared and crew.merger and route.counter
        if prepared.roles is None:
            return super()._step(route, run, feeds, rows, compute)
        pace = self._paces.setdefault(prepared.gradients, Pace(crew.size, crew.fixed_batches))
        may_outpace = self._may_outpace(route, run)
        further = self._further_batches(route, run, pace.batches) if may_outpace else []
        further_rows = [route.counter.rows(batch) or 0 for batch in further]
        own_rows = rows[crew.rank] + sum(further_rows)
        crew.merger.before_step(self._replica, self._session(), prepared.roles, own_rows)
        began = time.monotonic()
        outcome = compute(feeds, rows[crew.rank])
        if further and not isinstance(outcome, Exception):
            held = self._replica.variables.read(sorted(prepared.roles.once_a_step))
            outcomes = (compute(*pair, is_seen=False) for pair in zip(further, further_rows))
            outcome = next((o for o in outcomes if isinstance(o, Exception)), outcome)
            self._replica.variables.restore(held)
        seconds = (time.monotonic() - began) / (1 + len(further)) + self._inputs.seconds_a_batch
        values, notes = self._conclude(route, outcome, rows, (own_rows, seconds))
        all_rows, all_seconds = zip(*notes)
        crew.report.count_split(True, list(all_rows))
        if may_outpace:
            crew.report.share_changes += pace.note(all_seconds)
            crew.report.shares = pace.batches
        return values

    def _after_training(self) -> None:
        crew = self._crew
        assert crew.merger
        # Only a broadcast has needed Horovod, and its thread would keep the link busy.
        crew.collectives.stop()
        crew.merger.after_step(crew.options.merge_every)
        super()._after_training()

    def _recover(self, route: Route) -> None:
        super()._recover(route)
        # The next merge makes these equal. A broadcast would lose the other ranks' steps.
        assert self._crew.merger
        self._agreement.excuse(self._crew.merger.unmerged(self._replica))

    def _is_any_batch_as_good(self, route: Route, run: Run) -> bool:
        """Not if a rank carries state from one batch to the next, or is fed rows beside it."""
        is_fed_rows = any(getattr(value, "ndim", 0) for value in run.feeds.values())
        is_stateless = not (self._agreement.exempt or is_fed_rows)
        return bool(self._crew.shards_input and route.batch and is_stateless)

    def _may_outpace(self, route: Route, run: Run) -> bool:
        crew = self._crew
        assert route.prepared
        if not route.prepared.gradients:
            return False
        if not self._is_any_batch_as_good(route, run):
            reason = "the step is fed rows, keeps state for them, or was sharded by the script"
        elif route.prepared.accumulating:
            reason = "gradients are accumulated"
        elif not self._inputs.are_dealt_again(route, run.feeds):
            reason = "the input repeats in a way that keeps each rank to one part of the data"
        else:
            return True
        if max(crew.fixed_batches or [2]) > 1:
            crew.warn_once(f"every rank takes one batch a step, however fast, since {reason}.")
        return False

    def _further_batches(self, route: Route, run: Run, batches: Sequence[int]) -> List[Feeds]:
        if max(batches) == 1:
            return []
        read = relay.further(
            self._crew,
            batches[self._crew.rank] - 1,
            lambda: self._inputs.next_batch(route, run.feeds),
        )
        return [self._inputs.read(route, run.feeds, batch) for batch in read]

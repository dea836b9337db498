"""A run that all ranks take together, each on its own batch."""

import time
from collections import defaultdict
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Union,
)

import tensorflow.compat.v1 as tf

from din_parallel.compat.seam import Run
from din_parallel.engine.replica import Replica
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan, deal
from din_parallel.modes.replicate import fetches, relay
from din_parallel.modes.replicate.agreement import Agreement, Doubts
from din_parallel.modes.replicate.crew import portable
from din_parallel.modes.replicate.digests import digest
from din_parallel.modes.replicate.inputs import Inputs
from din_parallel.modes.replicate.planning import Planner, Prepared
from din_parallel.modes.replicate.route import Route
from din_parallel.runtime.collectives import RELEASED

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

_STEPS_BETWEEN_COMPARING_BATCHES = 100
# A batch of fewer numbers may equal another by chance, and must do so several times in a row.
_TELLING_SIZE, _TELLING_STEPS = 64, 5
# A rank's fetches, or its error.
_Outcome = Union[List[Any], Exception]


class _Arrival(NamedTuple):
    error: Optional[Exception] = None
    rows: Optional[int] = None
    digest: Optional[str] = None
    doubts: Doubts = ([], [])
    code: Optional[int] = None


class Stepper:
    """One for a session."""

    def __init__(
        self, crew: "Crew", replica: Replica, inputs: Inputs, agreement: Agreement, planner: Planner
    ) -> None:
        self._crew = crew
        self._replica = replica
        self._inputs = inputs
        self._agreement = agreement
        self._planner = planner
        self._full_batches: Dict[Tuple[str, ...], int] = defaultdict(int)
        # For each set of gradients: the rows of the runs since its last update, and its updates.
        self._accumulated: Dict[Tuple[str, ...], List[int]] = defaultdict(list)
        self._updates: Dict[Tuple[str, ...], int] = defaultdict(int)

    def take(self, route: Route, run: Run, options: Any) -> List[Any]:
        """Raises `Unsplittable`, or on all ranks the error of any."""
        crew, body = self._crew, route.divide()
        if route.trains or route.fetches_gradients:
            self._inputs.share(route, run.feeds)
        feeds, arrivals = self._read(route, run)
        if not body.nodes:
            return [feeds[tensor][()] for tensor in body.fetches]
        rows = [arrival.rows or 0 for arrival in arrivals]
        source = tuple(node.name for node in route.reads)
        self._full_batches[source] = max(self._full_batches[source], *rows)
        if route.prepared is None or {a.code for a in arrivals} != {route.prepared.code}:
            self._plan(route, feeds, self._full_batches[source] or None)
        prepared = route.prepared
        assert prepared
        self._refuse_identical(route, prepared, feeds, arrivals)
        self._agreement.settle([arrival.doubts for arrival in arrivals])
        held = self._accumulated[prepared.gradients] if prepared.accumulating else []
        applies = len(held) + 1 >= prepared.options.accumulate
        plan = prepared.applying if applies else prepared.accumulating
        assert plan
        rate = self._rate(prepared)

        def compute(batch: Feeds, own_rows: int, is_seen: bool = True) -> _Outcome:
            factors = plan.factors(_share(own_rows, rows), crew.size, rate)
            prints, metadata = is_seen and crew.rank == 0, run.metadata if is_seen else None
            return self._compute(plan.plan, batch, factors, prints, options, metadata)

        values = self._step(route, run, feeds, rows, compute)
        if applies:
            crew.report.unapplied_rows -= sum(held)
            self._updates[prepared.gradients] += route.trains
            held.clear()
        else:
            crew.report.unapplied_rows += sum(rows)
            held.append(sum(rows))
        route.steps += 1
        if route.trains:
            crew.report.count_operations(*prepared.operations)
            crew.note_step(self._agreement)
            self._after_training()
        return values

    def _step(
        self, route: Route, run: Run, feeds: Feeds, rows: List[int], compute: Callable[..., Any]
    ) -> List[Any]:
        values, _ = self._conclude(route, compute(feeds, rows[self._crew.rank]), rows)
        self._crew.report.count_split(route.trains, rows)
        return values

    def _after_training(self) -> None:
        self._agreement.after_step()

    def _hands_on(self, route: Route, run: Run) -> bool:
        """Whether a rank whose shard has ended is given batches by the others."""
        return self._inputs.are_by_host(route, run.feeds)

    def _read(
        self, route: Route, run: Run, handed: Optional[Feeds] = None
    ) -> Tuple[Feeds, List[_Arrival]]:
        crew = self._crew
        feeds: Feeds = {}
        failure = None
        try:
            feeds = self._inputs.read(route, run.feeds, handed)
            assert route.counter
            batch = [*route.counter.axes, *sorted(route.counter.sparse)]
            is_due = route.identical_steps or not route.steps % _STEPS_BETWEEN_COMPARING_BATCHES
            compares = route.trains and is_due and batch and not crew.shards_input
            own = _Arrival(
                None,
                route.counter.rows(feeds),
                " ".join(sorted(digest(feeds[name]) for name in batch)) if compares else None,
                self._agreement.doubts(route.uses),
                route.prepared.code if route.prepared else None,
            )
        except tf.errors.OpError as error:
            failure, own = error, _Arrival(portable(error))
        topic = "a training step" if route.trains else "a run that reads the training input"
        arrivals = [_Arrival(*arrival) for arrival in crew.meet(topic, tuple(own))]
        errors = [arrival.error for arrival in arrivals if arrival.error]
        if not errors:
            return feeds, arrivals
        faults = [error for error in errors if not isinstance(error, tf.errors.OutOfRangeError)]
        if faults:
            raise faults[0]
        if len(errors) < crew.size and self._hands_on(route, run):
            handed, left_over = relay.even_out(
                crew,
                route,
                None if failure else {name: feeds[name] for name in route.batch},
                [rank for rank, arrival in enumerate(arrivals) if arrival.error],
                lambda: self._inputs.next_batch(route, run.feeds),
            )
            if handed:
                return self._read(route, run, handed)
            crew.report.dropped_rows += left_over
            self._refuse_no_step(route, arrivals)
        elif len(errors) < crew.size:
            rest, is_all = (0, True) if failure else self._inputs.count_rest(route, run.feeds)
            counts = crew.meet("the end of the data", (rest + (own.rows or 0), is_all))
            crew.report.dropped_rows += sum(count for count, _ in counts)
            crew.report.dropped_all_counted &= all(is_all for _, is_all in counts)
            self._refuse_no_step(route, arrivals)
        raise failure or errors[0]

    def _refuse_no_step(self, route: Route, arrivals: Sequence[_Arrival]) -> None:
        if route.trains and not any(self._updates.values()) and not route.steps:
            empty = next(rank for rank, arrival in enumerate(arrivals) if arrival.error)
            self._crew.refuse(
                f"the shard of rank {empty} holds no batch, so there is no step that all "
                f"{self._crew.size} ranks can take. Use fewer ranks or a smaller batch."
            )

    def _plan(self, route: Route, feeds: Feeds, rows: Optional[int]) -> None:
        prepared = self._planner.prepare(route, feeds, rows)
        self._agreement.exempt |= prepared.own_variables
        first, *others = self._crew.meet("the planning of a step", prepared.manifest)
        for rank, other in enumerate(others, 1):
            if other != first:
                odd = min(set(first) ^ set(other), default="the number of their updates")
                self._crew.refuse(
                    f"ranks 0 and {rank} are at different steps: only one of them needs {odd}.\n"
                    "  All ranks must run the same updates, in the same order."
                )

    def _refuse_identical(
        self, route: Route, prepared: Prepared, feeds: Feeds, arrivals: Sequence[_Arrival]
    ) -> None:
        digests = [arrival.digest for arrival in arrivals]
        twins = [rank for rank, own in enumerate(digests) if own and digests.count(own) > 1]
        route.identical_steps = route.identical_steps + 1 if twins and prepared.gradients else 0
        if route.identical_steps:
            assert route.counter
            size = sum(feeds[name].size for name in route.counter.axes)
            verdict = size >= _TELLING_SIZE or route.identical_steps >= _TELLING_STEPS
            if any(self._crew.meet("a comparison of batches", verdict)):
                self._crew.refuse(
                    f"ranks {twins[0]} and {twins[1]} train on identical batches, so all but one "
                    "of them would be wasted.\n  Pass the training data through "
                    "`din_parallel.shard`, or use split mode."
                )

    def _rate(self, prepared: Prepared) -> float:
        done, name = self._updates[prepared.gradients], prepared.step_variable
        # Read from the graph, so that a resumed run does not warm up again.
        if name and done < prepared.options.warmup_steps:
            done = int(self._agreement.read([name]).get(name, done))
        return prepared.options.rate_factor(self._crew.size, done)

    def _compute(
        self,
        plan: Plan,
        feeds: Feeds,
        factors: Dict[str, Any],
        prints: bool,
        options: Any,
        metadata: Any,
    ) -> _Outcome:
        crew = self._crew
        if plan.has_collectives:
            crew.start_collectives()
        (whole,) = deal(1, 1)
        known = {**plan.feeds_for(whole, feeds), **plan.describe(whole, prints), **factors}
        wanted = [fetch.tensor for fetch in plan.step.fetches]
        needed = [*wanted, *filter(None, [plan.collective_time])]
        outcome: _Outcome
        began = time.monotonic()
        try:
            found = self._replica.fetch(needed, plan.step.targets, known, options, metadata)
            known.update(zip(needed, found))
            outcome = [known[name] for name in wanted]
        except tf.errors.OpError as error:
            # This releases the ranks that wait for this one in a collective.
            crew.collectives.stop()
            message = error.message.replace(f"{plan.name}/", "")
            outcome = type(error)(None, None, f"{message}\n\t (on rank {crew.rank})")
        waited = float(known.get(plan.collective_time or "", 0.0))
        crew.report.add_seconds("compute", time.monotonic() - began - waited)
        crew.report.add_seconds("collectives", waited)
        return outcome

    def _conclude(
        self, route: Route, outcome: _Outcome, rows: Sequence[int], note: Any = None
    ) -> Tuple[List[Any], Sequence[Any]]:
        """The fetches for the whole job, and every rank's `note`."""
        crew = self._crew
        assert route.prepared
        wanted = route.prepared.fetches
        values = outcome if isinstance(outcome, list) else None
        offered = outcome if values is None else fetches.offer(wanted, values, crew.rank == 0)
        offers, notes = zip(*crew.meet("the end of a step", (offered, note)))
        failures = [offer for offer in offers if isinstance(offer, Exception)]
        if failures or values is None:
            self._recover(route)
            raise min(failures, key=lambda failure: RELEASED in str(failure))
        return fetches.combine(wanted, values, offers, [_share(n, rows) for n in rows]), notes

    def _recover(self, route: Route) -> None:
        """As on one device, a failed step is not atomic. Ranks may have got unequally far."""
        assert route.prepared
        self._crew.collectives.stop()
        self._agreement.written(route.effects.writes, anew=route.effects.writes)
        self._replica.variables.restore(dict(route.prepared.applying.accumulators))
        self._accumulated.pop(route.prepared.gradients, None)


def _share(own: int, rows: Sequence[int]) -> float:
    """It is never zero, since a sum is scaled by its inverse."""
    return max(own, 1e-9) / sum(max(count, 1e-9) for count in rows)

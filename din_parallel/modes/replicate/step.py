"""A run that all ranks take together, each on its own batch."""

from collections import defaultdict
from contextlib import nullcontext
from typing import (
    Any,
    ContextManager,
    Dict,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
)

import tensorflow.compat.v1 as tf

from din_parallel.compat.seam import Run
from din_parallel.engine.executor import SessionState
from din_parallel.engine.shards import Shards
from din_parallel.engine.step import Outcome, execute, first_error
from din_parallel.engine.sync import Request
from din_parallel.graph.batch import Feeds, as_array
from din_parallel.graph.plan import Share
from din_parallel.graph.replicated.rewrite import Factors, ReplicaPlan
from din_parallel.graph.subgraph import Subgraph
from din_parallel.input.iterators import Access, Iterators, Read
from din_parallel.input.settings import digest
from din_parallel.modes.replicate import fetches
from din_parallel.modes.replicate.carried_state import FedState
from din_parallel.modes.replicate.local_sgd import LocalSgd
from din_parallel.modes.replicate.mode import ReplicateMode
from din_parallel.modes.replicate.planning import Planner, Planning, Prepared
from din_parallel.modes.replicate.shard_line import ReplicaLine
from din_parallel.runtime import python_rng

_SHARDING = "the sharding of variables"
_STEPS_BETWEEN_COMPARING_BATCHES = 100
# A batch of fewer numbers may equal another by chance, and must do so several times in a row.
_TELLING_SIZE, _TELLING_STEPS = 64, 5


class _Size(NamedTuple):
    """Describes a rank's batch to the others."""

    rows: int = 0
    digest: Optional[str] = None


class _Input(NamedTuple):
    # This rank's. An idle rank has a copy of another's batch, and only merging gives several.
    feeds: Sequence[Feeds]
    # For each rank. An idle one has None.
    sizes: List[Optional[_Size]]
    # The ranks, in the order that their batches have in the stream.
    order: List[int]
    pending: Request
    # The variables whose shards are true on all ranks.
    sharded: Set[str]


class Stepper:
    """There is one for a session."""

    def __init__(
        self,
        mode: ReplicateMode,
        state: SessionState,
        shards: Shards,
        line: ReplicaLine,
        iterators: Iterators,
        planner: Planner,
    ) -> None:
        self._mode = mode
        self._group = mode.group
        self._report = mode.report
        self._state = state
        self._shards, self._line, self._sync = shards, line, shards.sync
        self._iterators = iterators
        self._planner = planner
        self._local_sgd = LocalSgd(mode, state, self._sync) if mode.merger else None
        self._fed_state = FedState()
        # For each set of gradients: the rows of the runs since its last update, and its updates.
        self._accumulated: Dict[Tuple[str, ...], List[int]] = defaultdict(list)
        self._updates: Dict[Tuple[str, ...], int] = defaultdict(int)

    def step(self, planning: Planning, run: Run) -> List[Any]:
        """Raises `Unsplittable`, or on all ranks the TensorFlow error of any."""
        body = planning.body.subgraph
        given = self._gather_input(planning, run)
        if not body.nodes:
            return [given.feeds[0][tensor][()] for tensor in body.fetches]
        prepared = planning.prepared
        assert prepared
        self._refuse_identical(planning, prepared, given)
        with self._line.computing:
            prepared, before = self._place_variables(planning, given)
            values, rows = self._compute(planning, prepared, run, given, before)
        self._shards.policy.steps += planning.trains
        self._report.sharded_variables.update(prepared.applying.plan.shards)
        self._count(planning, prepared, sum(rows))
        self._report.count_split(planning.trains, rows)
        if planning.trains:
            self._report.count_operations(*prepared.operations)
            if self._local_sgd:
                self._local_sgd.after_step()
            rendezvous = self._group.rendezvous
            self._mode.refuse_drift(
                self._sync.after_step(lambda: rendezvous.clock, self._not_audited())
            )
        return values

    def advance(
        self, planning: Planning, run: Run, part: Subgraph, known: Mapping[str, Any]
    ) -> List[Any]:
        """Take the input of a step that is replayed, and run only the plan's copy of `part`."""
        given, prepared = self._gather_input(planning, run), planning.prepared
        if prepared:
            written = self._plan_for(prepared)
            plan, share = written.plan, Share(0, 1, 1, first=True)
            body = planning.body.subgraph
            names = [name for name in part.targets if name in body.nodes and not part.done]
            needs = {f"{plan.name}/{t}": as_array(known[t]) for t in part.feeds - body.feeds}
            for feeds in given.feeds:
                inputs = {**plan.feeds_for(share, feeds), **plan.describe(share, False), **needs}
                with self._drawing_apart(prepared):
                    self._state.replica.fetch([], [f"{plan.name}/{n}" for n in names], inputs)
            self._count(planning, prepared, sum(size.rows for size in given.sizes if size))
        return [given.feeds[0][tensor] for tensor in part.fetches]

    def audit(self) -> None:
        self._mode.refuse_drift(self._sync.audit(self._not_audited()))

    def _not_audited(self) -> List[str]:
        return [*self._unmerged(), *self._shards.sharded()]

    def _place_variables(
        self, planning: Planning, given: _Input
    ) -> Tuple[Prepared, Dict[str, Any]]:
        """Make them equal, and whole or sharded as the plan needs. `verify` gets a copy."""
        shards, group, sharded, pending = self._shards, self._group, given.sharded, given.pending
        while True:
            prepared = planning.prepared
            assert prepared
            wanted, body = prepared.applying.plan.shards, planning.body
            whole = body.values - (wanted & sharded)
            shards.collect(body.values if prepared.test else whole)
            # A rank that has collected a variable has the others' value.
            known, fresh = (sorted({*names} - (wanted & sharded)) for names in pending[:2])
            self._mode.refuse_drift(self._sync.synchronize(Request(known, fresh)))
            before = prepared.test.snapshot() if prepared.test else {}
            shards.forget((body.writes | wanted) & whole)
            if wanted - sharded or (wanted and prepared.test):
                # It also keeps a rank from changing its shards while another still reads them.
                self._line.enrol()
                shards.deal(wanted - sharded, group.size)
                if any(group.allgather(_SHARDING, shards.missing(wanted, group.size))):
                    self._planner.prepare(planning, given.feeds[0])
                    sharded = set.intersection(*group.allgather(_SHARDING, shards.sharded()))
                    pending = Request(fresh=sorted(wanted - sharded))
                    continue
            shards.hand_over(wanted & body.writes)
            return prepared, before

    def _applies(self, prepared: Prepared) -> bool:
        held = self._accumulated[prepared.gradients] if prepared.accumulating else []
        return len(held) + 1 >= prepared.options.accumulate

    def _plan_for(self, prepared: Prepared) -> ReplicaPlan:
        written = prepared.applying if self._applies(prepared) else prepared.accumulating
        assert written
        return written

    def _drawing_apart(self, prepared: Prepared) -> ContextManager[None]:
        return (
            python_rng.of_own_batch(self._group.rank) if prepared.has_own_python else nullcontext()
        )

    def _count(self, planning: Planning, prepared: Prepared, rows: int) -> None:
        held = self._accumulated[prepared.gradients] if prepared.accumulating else []
        if self._applies(prepared):
            self._report.unapplied_rows -= sum(held)
            self._updates[prepared.gradients] += planning.trains
            held.clear()
        else:
            self._report.unapplied_rows += rows
            held.append(rows)
        planning.steps += 1
        if planning.trains:
            self._mode.note_step(self)

    def _unmerged(self) -> List[str]:
        merger = self._mode.merger
        return merger.unmerged(self._state.replica) if merger else []

    def _gather_input(self, planning: Planning, run: Run) -> _Input:
        """Read this rank's batch, and learn of the others'. A usual step needs one allgather."""
        group, iterators, reads = self._group, self._iterators, planning.reads
        is_step = planning.trains or planning.fetches_gradients
        fed = {name: as_array(value) for name, value in run.feeds.items()}
        read = Read({})
        if reads.nodes:
            with self._report.timing("input"):
                if is_step:
                    iterators.share(reads, run.feeds)
                read = iterators.read(reads, run.feeds)
        prepared = planning.prepared
        is_dealt = fed and is_step and iterators.access(reads, run.feeds) is Access.DEALT
        policy = self._shards.policy
        is_outdated = prepared and policy.is_outdated(prepared.applying.plan, planning.body.values)
        # Plain tuples are much quicker to pickle.
        own = (
            read.status,
            None if read.batch is None else tuple(self._size(planning, {**fed, **read.batch})),
            None if is_outdated else prepared and prepared.checksum,
            self._shards.sharded(),
            self._sync.pending(prepared.shared_variables if prepared else planning.uses)[:2],
            iterators.position(reads, run.feeds) if reads.nodes else 0,
            self._fed_state.describe(fed) if is_dealt else {},
        )
        topic = "a training step" if planning.trains else "a run that reads the training input"
        statuses, sizes, checksums, sharded, requests, positions, fed_arrays = map(
            list, zip(*group.allgather(topic, own))
        )
        counts = self._local_sgd.batch_counts(planning, run) if self._local_sgd else None
        batches: List[Feeds] = [{}]
        if reads.nodes:
            with self._report.timing("input"):
                batches = iterators.complete(reads, run.feeds, read, statuses, counts, is_step)
            if self._mode.verification and is_step:
                self._mode.verification.check_input(
                    iterators.check_stream(reads, run.feeds, batches)
                )
        self._fed_state.check(fed_arrays)
        feeds, is_idle = [{**fed, **batch} for batch in batches], not batches
        if counts or any(status is not None for status in statuses):
            sizes = group.allgather(topic, None if is_idle else self._size(planning, feeds[0]))
        if None in sizes:
            # An idle rank must take part in the exchanges, and so needs something to compute on.
            donor = next(rank for rank, size in enumerate(sizes) if size is not None)
            copy = group.allgather(topic, batches[0] if group.rank == donor else None)[donor]
            feeds = feeds or [{**fed, **copy}]
        if planning.body.subgraph.nodes and (not prepared or set(checksums) != {prepared.checksum}):
            self._sync.exempt |= self._planner.prepare(planning, feeds[0]).own_variables
            sizes = group.allgather(topic, None if is_idle else self._size(planning, feeds[0]))
            if not counts:
                feeds += [{**fed, **batch} for batch in self._further_batches(planning, run)]
        known, fresh = (set().union(*names) - self._sync.exempt for names in zip(*requests))
        pending = Request(sorted(known - fresh), sorted(fresh))
        order = sorted(range(group.size), key=positions.__getitem__)
        return _Input(
            feeds,
            [size and _Size(*size) for size in sizes],
            order,
            pending,
            set.intersection(*sharded),
        )

    def _further_batches(self, planning: Planning, run: Run) -> List[Feeds]:
        """Return the rest of a faster rank's share in a step that was planned on one batch each."""
        counts = self._local_sgd.batch_counts(planning, run) if self._local_sgd else None
        if not counts:
            return []
        rest = [count - 1 for count in counts]
        try:
            with self._report.timing("input"):
                return self._iterators.complete(planning.reads, run.feeds, Read(None), [], rest)
        except tf.errors.OutOfRangeError:
            return []  # The next step meets the end again.

    def _size(self, planning: Planning, feeds: Feeds) -> _Size:
        if planning.prepared is None:
            return _Size()
        counter = planning.prepared.counter
        names = [*counter.axes, *counter.sparse]
        is_due = planning.identical_steps or not planning.steps % _STEPS_BETWEEN_COMPARING_BATCHES
        compares = planning.trains and is_due and names and not self._mode.sharding.automatic
        digests = " ".join(sorted(digest(feeds[name]) for name in names)) if compares else None
        return _Size(counter.rows(feeds) or 0, digests)

    def _refuse_identical(self, planning: Planning, prepared: Prepared, given: _Input) -> None:
        digests = [size and size.digest for size in given.sizes]
        twins = [rank for rank, own in enumerate(digests) if own and digests.count(own) > 1]
        planning.identical_steps = (
            planning.identical_steps + 1 if twins and prepared.gradients else 0
        )
        if planning.identical_steps:
            size = sum(given.feeds[0][name].size for name in prepared.counter.axes)
            verdict = size >= _TELLING_SIZE or planning.identical_steps >= _TELLING_STEPS
            if any(self._group.allgather("a comparison of batches", verdict)):
                self._mode.notices.refuse(
                    f"ranks {twins[0]} and {twins[1]} train on identical batches, so all but one "
                    "of them would be wasted.\n  Pass the training data through "
                    "`din_parallel.shard`, or use split mode."
                )

    def _compute(
        self,
        planning: Planning,
        prepared: Prepared,
        run: Run,
        given: _Input,
        before: Dict[str, Any],
    ) -> Tuple[List[Any], List[int]]:
        """Return the fetches for the whole job, and the rows that each rank has trained on."""
        group, replica = self._group, self._state.replica
        written = self._plan_for(prepared)
        plan = written.plan
        rows = [None if size is None else size.rows for size in given.sizes]
        weights = _weights(rows)
        factors = _factors(rows, given.order, group.rank)._replace(rate=self._rate(prepared))
        options = run.options
        if not planning.calls_python:
            options = replica.threads.for_local_run(options)

        def compute(feeds: Feeds, factors: Factors, is_seen: bool = True) -> Outcome:
            share = Share(0, 1, 1, True, bool(factors.active), group.rank, group.size)
            inputs = {
                **plan.feeds_for(share, feeds),
                **plan.describe(share, prints=is_seen and group.rank == 0),
                **written.describe(factors),
            }
            metadata = run.metadata if is_seen else None
            collectives = self._mode.collectives
            with self._drawing_apart(prepared):
                outcome = execute(replica, collectives, plan, plan.trial, inputs, options, metadata)
            outcome.add_times_to(self._report)
            return outcome

        own_rows, seconds = rows[group.rank] or 0, 0.0
        if prepared.roles and self._local_sgd:
            outcome, own_rows, seconds = self._local_sgd.compute(
                prepared, given.feeds, factors, compute
            )
        else:
            outcome = compute(given.feeds[0], factors)
        own = (
            fetches.offer(prepared.fetches, outcome.values, group.rank == 0)
            if outcome.values
            else {}
        )
        failures, offers, all_rows, all_seconds = zip(
            *group.allgather("the end of a step", (outcome.failure, own, own_rows, seconds))
        )
        error = first_error(failures, "on rank {}".format)
        if error:
            self._recover(planning, prepared)
            raise error
        values = fetches.combine(prepared.fetches, outcome.values, offers, weights)
        self._fed_state.note_fetches(prepared.fetches, values)
        if prepared.test:
            self._shards.collect(planning.body.values)
            prepared.test.judge(before, given.feeds[0], weights, values, plan.shards)
        if prepared.roles and self._local_sgd:
            self._local_sgd.note_speeds(planning, run, all_seconds)
        return values[: len(plan.step.fetches)], list(all_rows)

    def _rate(self, prepared: Prepared) -> float:
        done, name = self._updates[prepared.gradients], prepared.step_variable
        # Read from the graph, so that a resumed run does not warm up again.
        if name and done < prepared.options.warmup_steps:
            replica = self._state.replica
            found = replica.variables.read(replica.reach(self._state.graph, [name]))
            done = int(found.get(name, done))
        return prepared.options.rate_factor(self._group.size, done)

    def _recover(self, planning: Planning, prepared: Prepared) -> None:
        """As on one device, a failed step is not atomic. Ranks may have got unequally far."""
        self._mode.collectives.stop()
        writes = planning.body.writes
        self._sync.written(writes, anew=writes)
        # The next merge makes these equal. A broadcast would lose the other ranks' steps.
        self._sync.trust(self._unmerged())
        self._state.replica.variables.restore(dict(prepared.applying.accumulators))
        self._accumulated.pop(prepared.gradients, None)


def _weights(rows: Sequence[Optional[int]]) -> List[float]:
    """Return each rank's part of the step. Batches count alike if none has rows."""
    counts = [count or 0 for count in rows] if any(rows) else [count is not None for count in rows]
    return [count / sum(counts) for count in counts]


def _factors(rows: Sequence[Optional[int]], order: List[int], rank: int) -> Factors:
    # An idle rank has the batch of the first that is not, and draws what that one draws.
    place = rank if rows[rank] is not None else [count is None for count in rows].index(False)
    turn, in_order = order.index(place), [rows[other] for other in order]
    before, after = (
        [n for n in part if n is not None] for part in (in_order[:turn], in_order[turn + 1 :])
    )
    return Factors(
        weight=_weights(rows)[rank],
        active=rows[rank] is not None,
        rows_before=sum(before),
        rows=rows[place] or 1,
        rows_after=sum(after),
        batches_before=len(before),
        batches_after=len(after),
    )

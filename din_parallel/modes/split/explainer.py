"""Under `explain`: describes the first training step, and times the first few in one process."""

import contextlib
import functools
import statistics
import threading
import time
from typing import Any, Callable, Dict, Hashable, List, Optional, Tuple, TypeVar

import tensorflow.compat.v1 as tf

from din_parallel.engine.executor import SessionState
from din_parallel.engine.shard_policy import ShardPolicy
from din_parallel.graph import shards
from din_parallel.graph.batch import Feeds
from din_parallel.graph.exchange import SUM
from din_parallel.graph.plan import Plan, deal
from din_parallel.graph.solo_exchange import SoloExchange
from din_parallel.modes.split.explanation import describe_gain, describe_step
from din_parallel.modes.split.gain import RANKS, Gain, StepCost
from din_parallel.modes.split.planning import Planning

K = TypeVar("K", bound=Hashable)

_STEPS, _MOST_KINDS = 6, 3
# Each contender of a timing runs so often after its first time, or as often as the seconds allow.
_MOST_ROUNDS, _SECONDS = 30, 1.5
_FEW_ROUNDS, _SECONDS_FOR_FEW = 5, 10.0
_MOST_BATCHES = 40


class Explainer:
    """A job has one."""

    def __init__(self, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        self._description = ""
        self._costs: Dict[Planning, StepCost] = {}
        self._readers: Dict[Planning, Callable[[], Any]] = {}
        self._steps: List[Planning] = []
        self._gaps: List[float] = []
        self._ended: Optional[float] = None

    @property
    def is_over(self) -> bool:
        return len(self._steps) >= _STEPS

    @property
    def text(self) -> Optional[str]:
        costs = [self._costs[planning] for planning in self._steps if planning in self._costs]
        if not costs:
            return None
        between = statistics.median(self._gaps) if self._gaps else 0.0
        return f"{describe_gain(Gain(costs, between, self._uses_gpu))}\n{self._description}"

    def before_step(self) -> None:
        if self._ended:
            self._gaps.append(time.perf_counter() - self._ended)

    def look_at(
        self, state: SessionState, policy: ShardPolicy, planning: Planning, feeds: Feeds
    ) -> None:
        """Call it before the split stage of a training step, which it leaves for the caller."""
        if planning not in self._costs and len(self._costs) < _MOST_KINDS:
            plan = planning.make_plan(feeds, SoloExchange, policy)
            if not plan:
                return
            self._description = self._description or describe_step(planning, plan, feeds)
            self._costs[planning] = _measure(state, policy, planning, plan, feeds)
        self._steps.append(planning)

    def after_step(self, planning: Planning, read: Optional[Callable[[], Any]]) -> None:
        """`read` runs the stage before the split one again."""
        if read and planning in self._costs:
            self._readers[planning] = read
        # It uses up the script's input, so it comes last.
        for kind, reader in self._readers.items() if self.is_over else ():
            work, seconds = _time_input(reader)
            self._costs[kind] = self._costs[kind]._replace(input_work=work, input_seconds=seconds)
        self._ended = time.perf_counter()


def _measure(
    state: SessionState, policy: ShardPolicy, planning: Planning, plan: Plan, feeds: Feeds
) -> StepCost:
    replica, body, rows = state.replica, planning.body, plan.batch.rows(feeds) or 1
    threads = replica.threads
    replica.load(replica.placed(plan))
    narrow = threads.for_step(None)

    def as_a_rank(ranks: int) -> Callable[[], Any]:
        share = deal(rows, ranks)[0]
        own = {**plan.feeds_for(share, feeds), **plan.describe(share, False)}
        fetches = [fetch.tensor for fetch in plan.step.fetches]
        return functools.partial(replica.fetch, fetches, plan.step.targets, own, narrow)

    def cut_shards(ranks: Any) -> None:
        """Of zeros, since only their sizes matter."""
        shapes = {}
        for variable in map(policy.node, sorted(plan.shards) if ranks in RANKS else ()):
            length, *others = shards.shape_of(variable)
            shapes[shards.name_of(variable.name)] = [len(range(0, length, ranks)), *others]
        # In one run, since each new kind of run costs a pass over the whole graph.
        replica.variables.allocate(shapes)

    contenders: Dict[Any, Callable[[], Any]] = {ranks: as_a_rank(ranks) for ranks in RANKS}
    contenders["one"] = lambda: state.run_stage(body, feeds, narrow, False)
    if threads.is_wide:
        contenders["all"] = lambda: state.run_stage(body, feeds, None, False)
    # A large one is left with these steps' updates, rather than held twice.
    small = body.writes - policy.large(body.writes) if plan.shards else body.writes
    before = replica.variables.snapshot(replica.reach(state.graph, sorted(small)))
    try:
        seconds = _time_in_turns(contenders, cut_shards)
    finally:
        replica.variables.restore(before)
    # What fails on the wrong sums is judged by its arithmetic. What fails anyway ends the script.
    one, share = seconds.get("one", 1.0), plan.divided_share
    return StepCost(
        on_one=one,
        on_all_cores=seconds.get("all"),
        of_a_rank={n: seconds.get(n, one * (1 - share + share / n)) for n in RANKS},
        fed_bytes=sum(feeds[name].nbytes for name in plan.row_inputs),
        exchanged_bytes=sum(
            # Any other collective is one half of an allreduce.
            c.element_bytes * p.elements // (1 if c.kind == SUM else 2)
            for c in plan.collectives
            for p in c.payloads
        ),
        rounds=len({collective.round for collective in plan.collectives}),
        returns_early=plan.hands_over,
    )


def _time_in_turns(
    contenders: Dict[K, Callable[[], Any]], prepare: Callable[[K], None]
) -> Dict[K, float]:
    """Return the median seconds of each that does not fail."""
    times: Dict[K, List[float]] = {key: [] for key in contenders}
    for number in range(1 + _MOST_ROUNDS):
        for key in list(times):
            prepare(key)
            began = time.perf_counter()
            try:
                contenders[key]()
                times[key].append(time.perf_counter() - began)
            except tf.errors.OpError:
                del times[key]
        # In the first round, TensorFlow optimises the graphs.
        spent = sum(sum(seconds[1:]) for seconds in times.values())
        if spent > (_SECONDS if number >= _FEW_ROUNDS else _SECONDS_FOR_FEW):
            break
    return {key: statistics.median_low(seconds[1:]) for key, seconds in times.items()}


def _time_input(read: Callable[[], Any]) -> Tuple[float, float]:
    """Return a batch's processor time and its time, once the pipeline's buffers are empty."""
    clocks = [(time.process_time(), time.perf_counter())]

    def keep_reading() -> None:
        with contextlib.suppress(tf.errors.OpError):
            while len(clocks) <= _MOST_BATCHES and clocks[-1][1] - clocks[0][1] < _SECONDS:
                read()
                clocks.append((time.process_time(), time.perf_counter()))

    # A read may wait for ever, as for a queue that the training loop fills.
    reader = threading.Thread(target=keep_reading, daemon=True)
    reader.start()
    reader.join(3 * _SECONDS)
    later = clocks[(len(clocks) - 1) // 2 :]
    batches = max(1, len(later) - 1)
    return (later[-1][0] - later[0][0]) / batches, (later[-1][1] - later[0][1]) / batches

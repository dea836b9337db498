"""Knows where the truth of each variable is: whole on this rank, in the ranks' shards, or both."""

import contextlib
import functools
import threading
from typing import (
    Any,
    Callable,
    Collection,
    Dict,
    FrozenSet,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Set,
    Tuple,
)

import numpy as np

from din_parallel.engine.bundle import Pieces
from din_parallel.engine.replica import Replica
from din_parallel.engine.report import Report
from din_parallel.engine.route import Route
from din_parallel.engine.shard_policy import ShardPolicy
from din_parallel.engine.shard_store import Ask, ShardStore, stretches
from din_parallel.engine.sync import VariableSync
from din_parallel.engine.variables import CHUNK_BYTES, Chunk
from din_parallel.graph import shards
from din_parallel.graph.plan import Plan


class Line(NamedTuple):
    """How a rank reaches the others' shards."""

    size: int
    ask: Ask
    # Runs a job between two steps. A step may use it too.
    between_steps: Callable[[Callable[[], Any]], Any]


class Shards:
    """There is one for a session. A whole variable that is not the truth is left without rows.

    Any thread may call `using`. The other methods must be called between steps.
    """

    def __init__(
        self, replica: Replica, sync: VariableSync, policy: ShardPolicy, line: Line, report: Report
    ) -> None:
        self.policy, self.line, self.sync = policy, line, sync
        self._replica, self._report = replica, report
        self._store = ShardStore(line.ask, line.size)
        # For each variable whose shards are true, the number of ranks that have one.
        self._ranks: Dict[str, int] = {}
        # Those that are true nowhere else, and of those the ones that a run kept from being freed.
        self._away: Set[str] = set()
        self._lingering: Set[str] = set()
        # What each local run that is under way uses, and what it writes.
        self._leases: List[Tuple[Collection[str], Collection[str]]] = []
        self._lock = threading.Lock()

    def away(self, names: Iterable[str]) -> Set[str]:
        """Those whose value this rank lacks."""
        return self.policy.sharers(names) & self._away if self._away else set()

    def ranks_of(self, names: Iterable[str]) -> Optional[int]:
        return max((self._ranks.get(name, 0) for name in self.away(names)), default=None)

    @contextlib.contextmanager
    def using(self, names: Collection[str], writes: Collection[str] = ()) -> Iterator[None]:
        """Have these variables whole on this rank, for a run that no other rank has a part in."""
        lease = names, writes
        with self._lock:
            self._leases.append(lease)
        try:
            if self._ranks and (
                self.away(names) or self.policy.sharers(writes) & self._ranks.keys()
            ):
                self.line.between_steps(functools.partial(self.collect, names, writes, True))
            yield
        finally:
            with self._lock:
                self._leases.remove(lease)

    def collect(
        self, names: Iterable[str], writes: Collection[str] = (), is_scripts: bool = False
    ) -> None:
        """Make these whole on this rank, and give up the shards of those about to be written."""
        if not self._ranks:
            return
        missing, doomed = self.away(names), self.policy.sharers(writes) & self._ranks.keys()
        if not (missing or doomed):
            return
        if is_scripts:
            self.policy.note_collecting(missing)
        self.policy.require_room(missing)
        with self._report.timing("variables"):
            for ranks, batch in self._batches(missing, self._ranks.__getitem__):
                self._collect(batch, ranks)
                self._away.difference_update(batch)
                self._lingering.difference_update(batch)
                self.forget(doomed.intersection(batch))
            self.forget(doomed)

    def forget(self, names: Iterable[str]) -> None:
        """Take this rank's whole values for the truth, and free the shards."""
        held = [name for name in self.policy.sharers(names) if self._ranks.pop(name, None)]
        self._away.difference_update(held)
        self._store.free({shards.name_of(name): self.policy.node(name) for name in held})

    def can_hold(self, names: Iterable[str]) -> bool:
        """Whether this rank could take a step on these variables by itself."""
        return self.policy.can_hold(self.policy.large(self.away(names)))

    def prepare(self, route: Route, plan: Plan, ranks: int, writes: Collection[str] = ()) -> bool:
        """On rank 0: give the first ranks what a plan needs. Returns False if it is outdated."""
        reads = route.reads
        if self._ranks or plan.shards:
            reads -= plan.shards
            self.collect(route.values - plan.shards, route.writes - plan.shards)
        self.sync.catch_up(reads, ranks)
        return not plan.shards or self.deal(plan.shards, ranks, writes)

    def deal(self, names: FrozenSet[str], ranks: int, writes: Collection[str] = ()) -> bool:
        """Get the shards ready for a step. Returns False if the policy has had to bar some."""
        missing = {name for name in names if self._ranks.get(name) != ranks}
        if missing:
            self.collect(missing, missing)
            self._replica.reach(self.policy.graph, sorted(missing))
            self._store.declare(map(self.policy.node, sorted(missing)))
            with self._report.timing("variables"):
                for _, batch in self._batches(missing, lambda _: ranks):
                    self._deal(batch, ranks)
        with self._lock:
            # Another thread's update would be lost, or would undo this one.
            contested = {n for _, written in self._leases for n in self.policy.sharers(written)}
            self.policy.bar(contested & names)
            if self.policy.bars(names):
                return False
            leaving = names.intersection(writes) - self._away
            self._away |= leaving
        self._leave(leaving)
        return True

    def put(self, name: str, value: Pieces) -> None:
        """Give a variable a new value, in shards for all ranks."""
        node = self.policy.node(name)
        self._replica.reach(self.policy.graph, [name])
        self._store.declare([node])
        with self._report.timing("variables"):
            self._store.write_pieces(node, value, self.line.size)
        self._report.count_sent(name, self.policy.size(name), is_repair=False)
        self._ranks[name] = self.line.size
        self._away.add(name)
        self._leave({name})

    def in_pieces(self, name: str) -> Pieces:
        """Stands for a variable that is away, until the next step."""
        node = self.policy.node(name)

        def read(stretches: Iterable[range]) -> Iterator[np.ndarray]:
            for rows in stretches:
                job = functools.partial(self._store.read_stretch, name, rows, self._ranks[name])
                yield self.line.between_steps(job)

        return Pieces(tuple(shards.shape_of(node)), shards.dtype_of(node), read)

    def rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._store.read_rows(name, ids, self._ranks[name])

    def _leave(self, names: Set[str]) -> None:
        """Free the whole copies of variables that have just become away."""
        if not (names or self._lingering):
            return
        self.sync.written(names, anew=names)
        self._store.free({name: self.policy.node(name) for name in names}, first=1)
        with self._lock:
            in_use = {name for used, _ in self._leases for name in self.policy.sharers(used)}
            unused, self._lingering = (
                (names | self._lingering) - in_use,
                (names | self._lingering) & in_use,
            )
        self._replica.variables.restore(
            {n: shards.without_rows(self.policy.node(n)) for n in sorted(unused)}
        )

    def _batches(
        self, names: Iterable[str], ranks_of: Callable[[str], int]
    ) -> Iterator[Tuple[int, List[str]]]:
        """Small variables go together, since each new kind of run has TensorFlow look at the graph."""
        small: Dict[int, List[List[str]]] = {}
        for name in sorted(names):
            if self.policy.size(name) > CHUNK_BYTES:
                yield ranks_of(name), [name]
                continue
            batches = small.setdefault(ranks_of(name), [[]])
            if sum(map(self.policy.size, batches[-1])) > 2 * CHUNK_BYTES:
                batches.append([])
            batches[-1].append(name)
        yield from ((ranks, batch) for ranks, batches in small.items() for batch in batches)

    def _collect(self, names: List[str], ranks: int) -> None:
        variables, name = self._replica.variables, names[0]
        if self.policy.size(name) <= CHUNK_BYTES:
            variables.restore(self._store.read(names, ranks))
            return
        node = self.policy.node(name)
        # Another thread may be reading one that lingers, and must not see it empty.
        length = 0 if name in self._lingering else shards.shape_of(node)[0]
        for rows in stretches(node, ranks):
            piece = self._store.read_stretch(name, rows, ranks)
            variables.store([Chunk(name, piece, rows.start, length)])

    def _deal(self, names: List[str], ranks: int) -> None:
        """One that is not initialised, or has left its declared shape, must stay whole."""
        variables, policy, name = self._replica.variables, self.policy, names[0]
        is_large = policy.size(name) > CHUNK_BYTES
        values = {} if is_large else variables.read(names)
        shapes = variables.shapes(names) if is_large else {n: v.shape for n, v in values.items()}
        fit = [n for n in names if list(shapes.get(n, ())) == shards.shape_of(policy.node(n))]
        policy.bar(set(names).difference(fit))
        if fit and is_large:

            def read(stretches: Iterable[range]) -> Iterator[np.ndarray]:
                return (variables.take(name, np.arange(r.start, r.stop)) for r in stretches)

            node = policy.node(name)
            self._store.write_pieces(
                node, Pieces(tuple(shapes[name]), shards.dtype_of(node), read), ranks
            )
        elif fit:
            self._store.write({n: values[n] for n in fit}, ranks)
        for n in fit:
            self._ranks[n] = ranks
            self._report.count_sent(n, policy.size(n), is_repair=False)
        with self._lock:
            is_written = any(name in policy.sharers(written) for _, written in self._leases)
            leaving = policy.large(fit) if not is_written else set()
            self._away |= leaving
        self._leave(leaving)

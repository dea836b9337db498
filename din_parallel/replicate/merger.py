"""Makes one model of those that the ranks have trained apart."""

import contextlib
import time
from typing import TYPE_CHECKING, Any, Collection, Dict, Iterator, List, Optional, Set

import numpy as np

from din_parallel.runtime.meetings import Need

if TYPE_CHECKING:
    from din_parallel.graph.replicated.merging import Roles
    from din_parallel.replicate.crew import Crew
    from din_parallel.sessions.replica import Replica

_TOPIC = "a merge"
_WHOLE = "iub"


class Fork:
    """Those variables of one session that the ranks have changed since they were last equal."""

    def __init__(self, replica: "Replica", session: Any) -> None:
        self._variables = replica.variables
        # Another rank may ask for a merge after this one has dropped or closed the session.
        self._session = session
        self._at_closing: Optional[Dict[str, Any]] = None
        self.origins: Dict[str, Any] = {}
        self.tallies: Set[str] = set()
        self.rows = 0

    def extend(self, roles: "Roles") -> None:
        new = sorted((roles.model | roles.tallies) - self.origins.keys())
        self.origins.update(self._variables.read(new))
        self.tallies |= roles.tallies

    def close(self) -> None:
        self._at_closing = self._variables.read(sorted(self.origins))

    def read(self, names: List[str]) -> Dict[str, Any]:
        return self._at_closing or self._variables.read(names)

    def rejoin(self, values: Dict[str, Any]) -> None:
        if self._at_closing is None:
            self._variables.restore(values)
        for name in values:
            del self.origins[name]


class Merger:
    """One for a rank. Any rank can call for a merge, and the others join at their next meeting."""

    def __init__(self, crew: "Crew") -> None:
        self._crew = crew
        # In the order of their first steps, which is the same on all ranks.
        self._forks: Dict[Replica, Fork] = {}
        self._steps = 0
        crew.meetings.on_summons = self._answer

    def unmerged(self, replica: "Replica") -> Collection[str]:
        fork = self._forks.get(replica)
        return fork.origins.keys() if fork else ()

    def before_step(self, replica: "Replica", session: Any, roles: "Roles", rows: int) -> None:
        if replica not in self._forks:
            self._forks[replica] = Fork(replica, session)
        with self._crew.report.timing("variables"):
            self._forks[replica].extend(roles)
        self._forks[replica].rows += rows

    def after_step(self, every: int) -> bool:
        """Collective. Returns whether the ranks have merged."""
        self._steps += 1
        if self._steps < every:
            return False
        self._merge(only_tallies=False)
        return True

    def closing(self, replica: "Replica") -> None:
        if replica in self._forks:
            with self._crew.between_steps():
                if replica in self._forks:
                    self._forks[replica].close()

    @contextlib.contextmanager
    def merged(self, replica: "Replica", used: Collection[str]) -> Iterator[None]:
        """Not collective. No step is taken meanwhile, so `used` have the values of the job."""
        with self._crew.between_steps():
            fork = self._forks.get(replica)
            apart = fork.origins.keys() & used if fork else set()
            if fork and apart and not self._crew.summon(apart <= fork.tallies):
                self._crew.warn_once(
                    "the ranks can no longer be merged, so what is saved or evaluated now lacks "
                    "the other ranks' latest steps."
                )
            yield

    def _answer(self, wishes: List[bool]) -> None:
        only_tallies = all(wishes)
        self._crew.report.early_merges += not only_tallies
        self._merge(only_tallies)

    def _merge(self, only_tallies: bool) -> None:
        crew, began = self._crew, time.monotonic()
        for fork in self._forks.values():
            names = sorted(fork.origins.keys() & fork.tallies if only_tallies else fork.origins)
            # Without rows, as when fed gradients are applied, the ranks count alike.
            counts = crew.meetings.meet(_TOPIC, fork.rows, Need.REQUIRED) or ()
            rows = [max(count, 1e-9) for count in counts]
            weight, values = rows[crew.rank] / sum(rows), fork.read(names)
            origins = [np.asarray(fork.origins[name]) for name in names]
            weights = [
                1.0 if name in fork.tallies else self._weight(origin, weight)
                for name, origin in zip(names, origins)
            ]
            merged = self._combined(origins, [np.asarray(values[n]) for n in names], weights)
            fork.rejoin(dict(zip(names, merged)))
        if not only_tallies:
            self._forks, self._steps = {}, 0
            crew.report.merges += 1
        crew.report.add_seconds("collectives", time.monotonic() - began)

    def _weight(self, value: np.ndarray, share: float) -> float:
        """An integer that is no tally, such as the counter of a loss scale, follows rank 0."""
        return float(self._crew.rank == 0) if value.dtype.kind in _WHOLE else share

    def _combined(
        self, origins: List[np.ndarray], values: List[np.ndarray], weights: List[float]
    ) -> Iterator[np.ndarray]:
        """Only rows that some rank has changed travel, which in an embedding table are few."""
        total = self._crew.meetings.total
        tables = [(_as_table(origin), _as_table(value)) for origin, value in zip(origins, values)]
        touched = total([(before != after).any(1) for before, after in tables])
        changes = [
            _change(before[rows], after[rows], weight)
            for (before, after), rows, weight in zip(tables, touched, weights)
        ]
        self._crew.report.merged_bytes += sum(change.nbytes for change in changes)
        for origin, rows, change in zip(origins, touched, total(changes)):
            table = _as_table(origin).copy()
            table[rows] = table[rows] + change
            yield table.reshape(origin.shape)


def _as_table(value: np.ndarray) -> np.ndarray:
    rows = len(value) if value.ndim else 1
    return value.reshape(rows, value.size // max(rows, 1))


def _change(before: np.ndarray, after: np.ndarray, weight: float) -> np.ndarray:
    """A rank's part of the job's change, in a type that MPI can add."""
    if before.dtype.kind in _WHOLE:
        return (after.astype(np.int64) - before.astype(np.int64)) * int(weight)
    dtype = before.dtype if before.itemsize >= 4 else np.dtype(np.float32)
    change = np.zeros(before.shape, dtype)
    # An infinity that stays must not become NaN.
    np.subtract(after.astype(dtype), before.astype(dtype), out=change, where=after != before)
    return change * dtype.type(weight)

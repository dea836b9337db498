"""Makes one model of those that the ranks have trained apart."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING, Any, Collection, Dict, Iterator, List, Optional, Set, Tuple

import numpy as np

from din_parallel.runtime.meetings import Need

if TYPE_CHECKING:
    from din_parallel.engine.replica import Replica
    from din_parallel.graph.replicated.merging import Roles
    from din_parallel.modes.replicate.crew import Crew

_TOPIC = "a merge"
_SECONDS_TO_NOTICE = 60.0
_WAITING = (
    "a save or an evaluation has waited a minute for the ranks to merge. If they are waiting for "
    "this rank outside TensorFlow, as for a file, have all ranks read a weight before that."
)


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
            self.tallies.discard(name)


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
        """Collective."""
        fork = self._forks.get(replica)
        # A tally starts from a value that all ranks have, and is added up before it is reset.
        if fork and roles.tallies & (fork.origins.keys() - fork.tallies):
            self._answer([False])
        elif fork and fork.tallies & (roles.model | roles.once_a_step):
            self._answer([True])
        if replica not in self._forks:
            self._forks[replica] = Fork(replica, session)
        with self._crew.report.timing("variables"):
            self._forks[replica].extend(roles)
        self._forks[replica].rows += rows

    def after_step(self, every: int) -> None:
        """Collective."""
        self._steps += 1
        if self._steps >= every:
            self._merge(only_tallies=False)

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
            if fork and apart and not self._summon(apart <= fork.tallies):
                self._crew.warn_once(
                    "the ranks can no longer be merged, so what is saved or evaluated now lacks "
                    "the other ranks' latest steps."
                )
            yield

    def _summon(self, only_tallies: bool) -> bool:
        notice = threading.Timer(_SECONDS_TO_NOTICE, self._crew.warn_once, [_WAITING])
        notice.daemon = True
        notice.start()
        try:
            return self._crew.summon(only_tallies)
        finally:
            notice.cancel()

    def _answer(self, wishes: List[bool]) -> None:
        only_tallies = all(wishes)
        self._crew.report.early_merges += not only_tallies
        self._merge(only_tallies)

    def _merge(self, only_tallies: bool) -> None:
        crew, began = self._crew, time.monotonic()
        for fork in self._forks.values():
            counts = crew.meetings.meet(_TOPIC, fork.rows, Need.REQUIRED) or ()
            # Without rows, as when fed gradients are applied, the ranks count alike.
            rows = [max(count, 1e-9) for count in counts]
            names = sorted(fork.origins.keys() & fork.tallies if only_tallies else fork.origins)
            fork.rejoin(dict(self._combined(fork, names, rows[crew.rank] / sum(rows))))
        if not only_tallies:
            self._forks, self._steps = {}, 0
            crew.report.merges += 1
        crew.report.add_seconds("collectives", time.monotonic() - began)

    def _combined(self, fork: Fork, names: List[str], weight: float) -> Iterator[Tuple[str, Any]]:
        """Only rows that some rank has changed travel, which in an embedding table are few."""
        total, values = self._crew.meetings.total, fork.read(names)
        tables = [(_as_table(fork.origins[name]), _as_table(values[name])) for name in names]
        touched = total([(before != after).any(1) for before, after in tables])
        # An average of differences would cancel badly, and make a decayed square negative.
        terms = [
            _wide(after[rows]) - _wide(before[rows])
            if name in fork.tallies
            else _wide(after[rows]) * weight
            for name, (before, after), rows in zip(names, tables, touched)
        ]
        self._crew.report.merged_bytes += sum(term.nbytes for term in terms)
        for name, (before, _), rows, summed in zip(names, tables, touched, total(terms)):
            table = before.copy()
            table[rows] = _wide(before[rows]) + summed if name in fork.tallies else summed
            yield name, table.reshape(np.shape(values[name]))


def _as_table(value: Any) -> np.ndarray:
    rows = len(value) if np.ndim(value) else 1
    return np.reshape(value, (rows, np.size(value) // max(rows, 1)))


def _wide(rows: np.ndarray) -> np.ndarray:
    """In a type that MPI can add."""
    if rows.dtype.kind in "iu":
        return rows.astype(np.int64)
    return rows if rows.itemsize >= 4 else rows.astype(np.float32)

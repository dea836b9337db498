"""Keeps the workers' variables equal to rank 0's, which are the truth."""

import time
from typing import Dict, Iterable, List, Set, Tuple

import numpy as np

from din_parallel.engine.report import Report
from din_parallel.engine.variables import PARCEL_BYTES, Parcel, Variables, parcels_of
from din_parallel.modes.split.messages import Checksum, StoreVariables
from din_parallel.modes.split.team import Team
from din_parallel.runtime.audits import AuditSchedule

# For each variable's node: the name of its memory.
Storages = Dict[str, str]


class Mirror:
    """Any thread may report writes. All else happens on the team's thread."""

    def __init__(self, session: int, team: Team, variables: Variables, report: Report) -> None:
        self._session = session
        self._team = team
        self._variables = variables
        self._report = report
        # The storages that the workers have the present value of, with a node for each.
        self._current: Dict[str, str] = {}
        self._untrackable: Set[str] = set()
        # The shapes that variables had when they were last sent.
        self.shapes: Dict[str, Tuple[int, ...]] = {}
        self._audits = AuditSchedule()

    def written(self, storages: Iterable[str]) -> None:
        for storage in storages:
            self._current.pop(storage, None)

    def distrust(self, storages: Iterable[str]) -> None:
        """These may change at any time, so every step that reads them sends them."""
        self._untrackable.update(storages)

    def send(self, needed: Storages) -> None:
        """Bring the workers up to date on the variables that a step reads."""
        stale = {
            storage: name
            for name, storage in needed.items()
            if storage not in self._current or storage in self._untrackable
        }
        if not stale:
            return
        # Marked first, so that a write by another thread while they are read is not lost.
        self._current.update(stale)
        try:
            self._send(sorted(stale.values()))
        except BaseException:
            self.written(stale)
            raise

    def audit(self, needed: Storages) -> None:
        """Now and then, mend what has drifted. Scatters on a GPU add in no fixed order."""
        started = time.monotonic()
        if not self._audits.is_due_after_step(started):
            return
        current = dict(self._current)
        names = sorted(current.values())
        self._team.tell(Checksum(self._session, names))
        try:
            ours = self._variables.checksums(names)
        finally:
            theirs = self._team.answers()
        drifted = {name for name in ours if any(other.get(name) != ours[name] for other in theirs)}
        self._report.drift_repairs += len(drifted)
        self.written(storage for storage, name in current.items() if name in drifted)
        self.send(needed)
        self._audits.audited(started, time.monotonic())

    def _send(self, names: List[str]) -> None:
        load: List[Parcel] = []
        for name, value in self._variables.read(names).items():
            self.shapes[name] = np.shape(value)
            for parcel in parcels_of(name, value):
                if sum(p.value.nbytes for p in (*load, parcel)) > PARCEL_BYTES and load:
                    self._deliver(load)
                    load = []
                load.append(parcel)
        self._deliver(load)

    def _deliver(self, parcels: List[Parcel]) -> None:
        self._team.tell(StoreVariables(self._session, parcels))
        self._team.answers()
        sent = self._report.variables_sent
        for parcel in parcels:
            sent[parcel.variable] = sent.get(parcel.variable, 0) + parcel.value.nbytes

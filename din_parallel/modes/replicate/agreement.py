"""Keeps the replicas of a session's variables equal."""

from typing import TYPE_CHECKING, Collection, Iterable, List, Sequence, Set, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import as_array
from din_parallel.runtime.audits import AuditSchedule

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

# The run test's tolerance, against the variable's largest element.
_ABSOLUTE, _RELATIVE = 1e-5, 1e-4

# The variables to compare, and of those the ones for which any difference is to be expected.
Doubts = Tuple[List[str], List[str]]


class Agreement:
    """Variables go by their nodes' names. `settle`, `after_step` and `audit` are collective."""

    def __init__(self, crew: "Crew", graph: tf.Graph, replica: Replica) -> None:
        self._crew = crew
        self._graph = graph
        self._replica = replica
        # Equal on all ranks at some time since they were last initialised or restored.
        self._settled: Set[str] = set()
        self._written: Set[str] = set()
        # Those that hold a rank's own rows.
        self.exempt: Set[str] = set()
        self.can_audit = False
        self._audits = AuditSchedule()

    def written(self, names: Iterable[str], anew: Iterable[str] = ()) -> None:
        """By a run that the other ranks had no part in."""
        self._written.update(names)
        self._settled.difference_update(anew)

    def excuse(self, names: Collection[str]) -> None:
        """From being compared before the next step."""
        self._settled.update(names)
        self._written.difference_update(names)

    def doubts(self, used: Set[str]) -> Doubts:
        """Not collective: what this rank has to say before a step."""
        fresh = used - self._settled
        return sorted(fresh | (used & self._written)), sorted(fresh)

    def settle(self, doubts: Sequence[Doubts]) -> None:
        names, fresh = ({name for own in doubts for name in own[i]} for i in (0, 1))
        if names - self.exempt:
            self._reconcile(sorted(names - self.exempt), fresh)
        self._settled |= names
        self._written -= names

    def after_step(self) -> None:
        """Now and then, compare everything. Scatters on a GPU add in no fixed order."""
        self.can_audit = True
        began = self._crew.meetings.clock
        if self._audits.is_due_after_step(began):
            self.audit()
            self._audits.audited(began, self._crew.meetings.clock)

    def audit(self) -> None:
        self.can_audit = False
        merger = self._crew.merger
        equal = self._settled.difference(
            self.exempt, merger.unmerged(self._replica) if merger else ()
        )
        lists = self._crew.meet("a comparison of variables", sorted(equal))
        self._reconcile(sorted(set(lists[0]).intersection(*lists)), set())

    def read(self, names: Sequence[str]) -> dict:
        """Not collective. Those that are not initialised are left out."""
        return self._replica.variables.read(self._replica.reach(self._graph, names))

    def _reconcile(self, names: List[str], fresh: Set[str]) -> None:
        crew, variables = self._crew, self._replica.variables
        if crew.size == 1:
            return
        with crew.report.timing("variables"):
            names = self._replica.reach(self._graph, names)
            own = variables.checksums(names)
        first, *others = crew.meet("a comparison of variables", (own, names))
        differing = [
            name
            for name, checksum in first[0].items()
            if any(name in known and sums.get(name) != checksum for sums, known in others)
        ]
        faults = []
        for name in differing:
            before = self.read([name]).get(name) if name in names else None
            (value,) = crew.broadcast([as_array(before)] if crew.rank == 0 else [])
            if name not in fresh:
                crew.report.drift_repairs += 1
                faults += [(name, gap) for gap in _excess(as_array(before), value)]
            if crew.rank and name in names:
                variables.restore({name: value})
            sent = crew.report.variables_sent
            sent[name] = sent.get(name, 0) + value.nbytes
        if differing:
            self._refuse_any(crew.meet("a comparison of variables", faults))

    def _refuse_any(self, faults: Sequence[Sequence[Tuple[str, float]]]) -> None:
        for rank, own in enumerate(faults):
            for name, gap in own:
                self._crew.refuse(
                    f"the replicas have drifted apart: on rank {rank}, the variable {name} "
                    f"differs from rank 0's by up to {gap:.3g}, which is more than rounding.\n"
                    "  Something gives it a value of the rank's own, such as a py_func, a feed or "
                    "an assignment. Split mode has no such limit."
                )


def _excess(own: np.ndarray, first: np.ndarray) -> List[float]:
    """The largest difference, if it is more than rounding."""
    if own.shape != first.shape or own.dtype != first.dtype:
        return [float("inf")]
    alike = (own == first) | ((own != own) & (first != first))
    if alike.all():
        return []
    gap = float(np.abs(own[~alike].astype(float) - first[~alike].astype(float)).max())
    allowed = 0.0 if first.dtype.kind in "iu" else _ABSOLUTE + _RELATIVE * float(abs(first).max())
    return [] if gap <= allowed else [gap]

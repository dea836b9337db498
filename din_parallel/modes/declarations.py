"""Takes the user's declarations of ops to the registry, and refuses those that are wrong.

A script may import this under plain `python`, so importing it imports no TensorFlow.
"""

import threading
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional, Sequence

import wrapt

from din_parallel.compat import seam
from din_parallel.config import Rowwise
from din_parallel.errors import UsageError
from din_parallel.notices import Notices

if TYPE_CHECKING:
    from din_parallel.engine.comparison import Difference
    from din_parallel.graph.subgraph import Subgraph

# An op that makes a difference this much larger has not just passed on the rounding of its inputs.
_MORE_THAN_ROUNDING = 100


class Declarations:
    # Those of this process's job, if that is in split mode.
    current: Optional["Declarations"] = None

    def __init__(self, texts: Sequence[str], notices: Notices) -> None:
        self.notices = notices
        # The claims of the command line, whose ops the script has yet to load.
        self.waiting = [Rowwise.parse(text) for text in texts]
        self._accepted: List[Rowwise] = []
        self._lock = threading.RLock()

    def install(self) -> None:
        Declarations.current = self
        if self.waiting:
            seam.layers.append(lambda stand_in, _: _WatchedSession(stand_in, self))

    def add(self, claim: Rowwise) -> None:
        """A wrong claim is a refusal, so that no `except` of the script can hide it."""
        from din_parallel.graph import declared

        with self._lock:
            try:
                declared.declare(claim)
            except UsageError as error:
                self.notices.refuse(f"the declaration {claim} cannot be used: {error}")
            if claim not in self._accepted:
                self._accepted.append(claim)

    def take_up(self, only_loaded: bool) -> None:
        from din_parallel.graph import declared

        with self._lock:
            for claim in list(self.waiting):
                if not only_loaded or declared.definition_of(claim.op):
                    self.add(claim)
                    self.waiting.remove(claim)

    def as_suspects(self) -> Optional[str]:
        """Return what to add to the verdict of a `verify` that has failed."""
        if not self._accepted:
            return None
        return (
            f"These ops were declared row-wise: {', '.join(map(str, self._accepted))}. If "
            "verify passes without that, a declaration is at fault, not din-parallel."
        )


class Retrials:
    """Says when a plan with declared ops is tried again.

    One batch may hide a false claim: behind weights that start at zero, an op sees only zeros.
    """

    def __init__(self) -> None:
        # By plan: how often it has run, and the run before which it is next tried, if ever.
        self._runs: Dict[str, int] = {}
        self._next: Dict[str, Optional[int]] = {}

    def is_due(self, plan: str, subgraph: "Subgraph") -> bool:
        """Call it once before each run but the first."""
        if plan not in self._next:
            from din_parallel.graph import declared

            self._next[plan] = 2 if declared.among(subgraph) else None
        runs = self._runs[plan] = self._runs.get(plan, 1) + 1
        if runs != self._next[plan]:
            return False
        self._next[plan] = {2: 5, 5: 100}.get(runs, 10 * runs)
        return True


def judge(
    expected: Sequence[Sequence[Any]],
    actual: Sequence[Sequence[Any]],
    for_claims: Sequence[bool],
    rtol: float,
) -> List["Difference"]:
    """Return the `differences` of a trial's probes, some of which are there only for claims.

    A tensor is allowed more error when the others are large. Those that a declaration adds are
    activations, which may dwarf every gradient, so they must not count among the others.
    """
    import numpy as np

    from din_parallel.engine.comparison import differences

    usual = [index for index, is_added in enumerate(for_claims) if not is_added]
    right = [expected[index] for index in usual]
    found = dict(zip(usual, differences(right, [actual[index] for index in usual], rtol)))
    if any(for_claims):
        arrays = (np.asarray(tensors[-1]) for tensors in right)
        numbers = (a[np.isfinite(a)].astype(float) for a in arrays if a.dtype.kind == "f")
        # It stands for them all, which saves comparing them again for each added probe.
        others = [np.array([np.linalg.norm(array) for array in numbers])]
        for index in set(range(len(for_claims))).difference(usual):
            found[index] = differences([expected[index], others], [actual[index], others], rtol)[0]
    return [found[index] for index in range(len(for_claims))]


def refuse_if_false(subgraph: "Subgraph", found: Mapping[str, "Difference"]) -> None:
    """Refuse if a trial has shown a declared op to give other results from the same inputs.

    That holds for any kind of run, and at once: the next batch might hide it, and pass.
    """
    from din_parallel.engine.blame import explain
    from din_parallel.engine.comparison import TOLERANCE
    from din_parallel.graph import declared
    from din_parallel.graph.subgraph import Unsplittable

    if not Declarations.current:
        return
    for node in declared.among(subgraph):
        given = [found[tensor] for tensor in node.inputs if tensor in found]
        rounding = max((difference.relative for difference in given), default=0.0)
        differing = [found[t].relative for t in node.outputs if t in found and not found[t].agrees]
        worst = max(differing, default=0.0)
        if worst <= max(TOLERANCE, _MORE_THAN_ROUNDING * rounding):
            continue
        earlier = subgraph.ancestors(subgraph.producers(node.inputs), by_controls=False)
        # An input that was not compared may have brought the difference along.
        unseen = [t for t in declared.row_inputs(node) if t not in found]
        if subgraph.producers(unseen) or not all(
            found[t].agrees for source in earlier for t in source.outputs if t in found
        ):
            continue
        problem = (
            "gives another result when its rows are divided, from the same inputs (relative "
            f"difference {worst:.2g})"
        )
        obstacle = Unsplittable(node.name, problem, declared.advice([node], is_proved=True))
        Declarations.current.notices.refuse(
            f"a declaration is false. {explain(obstacle, subgraph.graph)}"
        )


class _WatchedSession(wrapt.ObjectProxy):
    """Wraps a session's stand-in, so that a declared op has its rule before any run is analysed."""

    def __init__(self, stand_in: seam.StandIn, declarations: Declarations) -> None:
        super().__init__(stand_in)
        self._self_declarations = declarations

    def catch_up(self) -> None:
        if self._self_declarations.waiting:
            self._self_declarations.take_up(only_loaded=True)
        self.__wrapped__.catch_up()

    def run(self, run: seam.Run) -> List[Any]:
        # An op that is still missing when training starts is most likely misspelt.
        if self._self_declarations.waiting and self.__wrapped__.route_of(run).trains:
            self._self_declarations.take_up(only_loaded=False)
        values: List[Any] = self.__wrapped__.run(run)
        return values

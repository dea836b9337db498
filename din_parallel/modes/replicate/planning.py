"""What replicate mode knows about a kind of run, before and after it is planned."""

from typing import List, NamedTuple, Optional, Set, Tuple

from din_parallel.config import Options
from din_parallel.engine.route import Route
from din_parallel.engine.starts import find_starts
from din_parallel.graph.replicated.analysis import (
    Analysis,
    fetches_flat_gradient,
    fetches_gradients,
)
from din_parallel.graph.replicated.merging import Roles
from din_parallel.graph.replicated.rewrite import ReplicaPlan
from din_parallel.graph.replicated.rows import RowCounter
from din_parallel.input.reads import Reads
from din_parallel.modes.replicate import fetches
from din_parallel.modes.replicate.step_test import ReplicaStepTest


class Prepared(NamedTuple):
    """Holds all that the steps of a route need."""

    options: Options
    # For a run that applies its update, and for one that only accumulates.
    applying: ReplicaPlan
    accumulating: Optional[ReplicaPlan]
    counter: RowCounter
    # Runs with the same gradients count towards the same update, whatever else they fetch.
    gradients: Tuple[str, ...]
    fetches: List[fetches.Fetch]
    step_variable: Optional[str]
    # The variables that must be equal on all ranks, and those that are meant to differ.
    shared_variables: Set[str]
    own_variables: Set[str]
    operations: Tuple[float, float]
    # All that the ranks exchange and write, and a checksum of it.
    manifest: List[str]
    checksum: int
    # For a step that the ranks take apart, to merge later.
    roles: Optional[Roles]
    # Whether a `py_func` works on the batch, in a script that knows nothing of ranks.
    has_own_python: bool
    test: Optional[ReplicaStepTest]
    analysis: Analysis


class Planning:
    """Holds what replicate mode knows about one route."""

    def __init__(self, route: Route) -> None:
        subgraph, effects = route.subgraph, route.effects
        self.route = route
        self.reads = Reads(subgraph)
        self.trains = route.trains or any(node.rule.optimizer for node in effects.writers)
        # The script may apply these in Python.
        self.fetches_gradients = fetches_gradients(subgraph) or (
            route.gives_gradients and fetches_flat_gradient(subgraph)
        )
        self.calls_python = any(node.rule.calls_python for node in subgraph)
        # The script's own, of Horovod.
        self.has_collectives = any(node.rule.collective for node in subgraph)
        # Where `SyncReplicasOptimizer` collects the gradients of its workers.
        self.accumulators = [node.name for node in subgraph if node.rule.accumulator]
        self.saves = any(node.rule.saves for node in subgraph)
        self.uses = effects.reads | effects.writes
        initialised, restored, self.restores = find_starts(subgraph, effects)
        self.starts_anew = initialised | restored | route.streams
        self.prepared: Optional[Prepared] = None
        self.steps = 0
        self.identical_steps = 0
        self._body: Optional[Route] = None

    @property
    def body(self) -> Route:
        """All of the run but the reading of its batch. Raises `Unsplittable`."""
        self._body = self._body or Route(self.reads.cut()[1])
        return self._body

"""One rank's part in one of the script's sessions."""

import contextlib
import itertools
import threading
import time
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set

import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
from din_parallel.graph.plan import Plan
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.tuning import Tuning
from din_parallel.split.messages import Failure, Reply, RunStep
from din_parallel.split.variables import Variables

_access_numbers = itertools.count()


class Computed(NamedTuple):
    # One for each fetch. A worker gives None for those that rank 0 has whole.
    values: List[Any]
    seconds_in_collectives: float
    seconds_computing: float = 0.0


class Replica:
    def __init__(
        self,
        rank: int,
        graph: PrivateGraph,
        session: Any,
        collectives: Optional[Collectives],
        pool: PoolChoice,
    ) -> None:
        self._pool = pool
        self.variables = Variables(self.evaluate)
        self._rank = rank
        self._graph = graph
        self._session = session
        self._collectives = collectives
        self._adding = threading.Lock()
        self._plans: Dict[str, Plan] = {}
        self._reachable: Set[str] = set()

    @classmethod
    def on_worker(
        cls, rank: int, tuning: Tuning, collectives: Collectives, wished: bytes
    ) -> "Replica":
        graph = PrivateGraph()
        config, lean_pool = tuning.session_settings(tf.ConfigProto.FromString(wished))
        session = tf.Session(graph=graph.graph, config=config)
        return cls(rank, graph, session, collectives, PoolChoice(lean_pool))

    def load(self, plan: Plan) -> None:
        self.add_variables(tf.GraphDef.FromString(plan.variables), f"{plan.name}_variables")
        self._graph.add(tf.GraphDef.FromString(plan.graph_def))
        self._plans[plan.name] = plan.without_graphs()

    def add_variables(self, variables: tf.GraphDef, prefix: str) -> None:
        with self._adding:
            self._graph.add(variables)
            self._graph.add(self.variables.access_ops(variables, prefix))

    def reach(self, graph: tf.Graph, names: Sequence[str]) -> List[str]:
        """Add the ops that reach these variables, and return those that `graph` has."""
        new = tf.GraphDef(versions=graph.graph_def_versions)
        for name in set(names) - self._reachable:
            with contextlib.suppress(KeyError):
                new.node.append(graph.get_operation_by_name(name).node_def)
        if new.node:
            self.add_variables(new, f"din_parallel_access_{next(_access_numbers)}")
            self._reachable.update(node.name for node in new.node)
        return [name for name in names if name in self._reachable]

    def run(self, step: RunStep, options: Any = None, metadata: Any = None) -> Reply:
        assert self._collectives
        plan = self._plans[step.plan]
        if plan.has_collectives:
            self._collectives.start()
        try:
            return Reply(self._compute(plan, step, options or self._pool.buffer, metadata))
        except BaseException as error:
            # This releases the ranks that wait for this one in a collective.
            self._collectives.stop()
            if not isinstance(error, tf.errors.OpError):
                raise
            return Reply(failure=Failure(self._rank, int(error.error_code), error.message))

    def evaluate(
        self,
        fetches: Sequence[str],
        targets: Sequence[str],
        feeds: Dict[str, Any],
        options: Any = None,
        metadata: Any = None,
    ) -> List[Any]:
        return self._graph.run(self._session, fetches, targets, feeds, options, metadata)

    def close(self) -> None:
        self._session.close()

    def _compute(self, plan: Plan, step: RunStep, options: Any, metadata: Any) -> Computed:
        program = plan.trial if step.trial else plan.step
        leads = self._rank == 0
        wanted = {fetch.tensor for fetch in program.fetches if leads or fetch.axis is not None}
        # A fetch may be an update, which every rank must make.
        others = {f.tensor.partition(":")[0] for f in program.fetches if f.tensor not in wanted}
        others -= {name.partition(":")[0] for name in step.feeds}
        fetches = sorted({*wanted, *filter(None, [plan.stopwatch])} - set(step.feeds))
        speaks = leads and not step.trial
        feeds = {**step.feeds, **plan.describe(step.share, speaks, step.draws_apart)}
        targets = [*program.targets, *sorted(others)]
        began = time.monotonic()
        values = self._graph.run(self._session, fetches, targets, feeds, options, metadata)
        seconds = time.monotonic() - began
        found = {name: value for name, value in step.feeds.items() if name in wanted}
        found.update(zip(fetches, values))
        waited = float(found.get(plan.stopwatch or "", 0.0))
        return Computed([found.get(f.tensor) for f in program.fetches], waited, seconds - waited)

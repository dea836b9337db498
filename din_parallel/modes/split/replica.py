"""Computes one rank's rows of a split step."""

import time
from typing import Any, Dict, List, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
from din_parallel.engine.replica import Replica
from din_parallel.graph.plan import Plan
from din_parallel.modes.split.messages import Failure, Reply, RunStep
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.tuning import Tuning


class Computed(NamedTuple):
    # One for each fetch. A worker gives None for those that rank 0 has whole.
    values: List[Any]
    seconds_in_collectives: float
    seconds_computing: float = 0.0


class SplitReplica(Replica):
    def __init__(
        self,
        rank: int,
        graph: PrivateGraph,
        session: Any,
        collectives: Optional[Collectives],
        pool: PoolChoice,
    ) -> None:
        super().__init__(graph, session)
        self._pool = pool
        self._rank = rank
        self._collectives = collectives
        self._plans: Dict[str, Plan] = {}

    @classmethod
    def on_worker(
        cls, rank: int, tuning: Tuning, collectives: Collectives, wished: bytes
    ) -> "SplitReplica":
        graph = PrivateGraph()
        config, lean_pool = tuning.session_settings(tf.ConfigProto.FromString(wished))
        session = tf.Session(graph=graph.graph, config=config)
        return cls(rank, graph, session, collectives, PoolChoice(lean_pool))

    def load(self, plan: Plan) -> None:
        super().load(plan)
        self._plans[plan.name] = plan.without_graphs()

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

    def close(self) -> None:
        self._session.close()

    def _compute(self, plan: Plan, step: RunStep, options: Any, metadata: Any) -> Computed:
        program = plan.trial if step.trial else plan.step
        leads = self._rank == 0
        wanted = {fetch.tensor for fetch in program.fetches if leads or fetch.axis is not None}
        # A fetch may be an update, which every rank must make.
        others = {f.tensor.partition(":")[0] for f in program.fetches if f.tensor not in wanted}
        others -= {name.partition(":")[0] for name in step.feeds}
        fetches = [*wanted, *filter(None, [plan.collective_time])]
        prints = leads and not step.trial
        feeds = {**step.feeds, **plan.describe(step.share, prints, step.local_rng)}
        targets = [*program.targets, *sorted(others)]
        began = time.monotonic()
        found = dict(zip(fetches, self.fetch(fetches, targets, feeds, options, metadata)))
        seconds = time.monotonic() - began
        waited = float(found.get(plan.collective_time or "", 0.0))
        return Computed([found.get(f.tensor) for f in program.fetches], waited, seconds - waited)

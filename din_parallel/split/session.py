"""Stands behind one of the script's sessions, and decides where each of its runs executes."""

import threading
import weakref
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, List, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
from din_parallel.compat.seam import Run, StandIn
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.split.blame import explain
from din_parallel.split.replica import Replica
from din_parallel.split.route import Route
from din_parallel.split.splitter import OUR_FAULT, NotSplit, Splitter

if TYPE_CHECKING:
    from din_parallel.split.chief import Chief


class SplitSession(StandIn):
    def __init__(self, chief: "Chief", target: Any, graph: tf.Graph, config: Any) -> None:
        self._chief = chief
        self._graph = graph
        self._is_remote = bool(target)
        self._wished_config = config.SerializeToString()
        self._private = PrivateGraph()
        self._copied_version = 0
        self._copying = threading.Lock()
        self._routes: Dict[Any, Route] = {}
        self._splitter: Optional[Splitter] = None
        self.private_graph = self._private.graph if chief.team else graph
        self.config, lean_pool = chief.tuning.session_settings(config)
        self._pool = PoolChoice(None if self._is_remote else lean_pool)

    def opening(self) -> ContextManager[None]:
        # TensorFlow starts its thread pools with the first session.
        return self._chief.tuning.pinned()

    def opened(self, session: Any) -> None:
        team = self._chief.team
        if team:
            # A session that the script drops must be freed at once, here and on the workers.
            replica = Replica(
                0, self._private, weakref.proxy(session), team.collectives, self._pool
            )
            self._splitter = Splitter(team, replica, self._wished_config, self._chief)

    def catch_up(self) -> None:
        if self._splitter and self._copied_version != self._graph.version:
            with self._copying:
                version = self._graph.version
                self._private.add(self._graph.as_graph_def())
                self._copied_version = version

    def run(self, run: Run) -> List[Any]:
        key = (run.fetches, run.targets, frozenset(run.feeds))
        if key not in self._routes:
            self._routes[key] = Route(self._graph, *key)
        route = self._routes[key]
        expects_error = False
        if self._chief.in_forked_child:
            advice = "Train in the script's own process, and start it once for each training."
            self._cannot_split(route, "runs in a forked child, which has no workers", advice)
        elif self._splitter and route.worth_splitting:
            if self._is_remote:
                self._cannot_split(route, "runs on a TensorFlow server", "Open a local Session.")
            else:
                try:
                    return self._splitter.run(route, run)
                except NotSplit as reason:
                    if reason.obstacle:
                        self._give_up(route, reason.obstacle)
                    expects_error = reason.expects_error
        options = run.options or (self._pool.buffer if route.effects.is_portable else None)
        values = self._run_alone(route, lambda: run.unsplit(options), _likely_rows(run.feeds))
        if expects_error:
            problem = "is in a step whose plan cannot be tried against the script's graph"
            route.obstacle = Unsplittable(route.effects.main_op, problem, OUR_FAULT)
        return values

    def run_partially(self, fetches: Sequence[str], unsplit: Callable[[], Any]) -> Any:
        route = Route(self._graph, fetches, [], [])
        if self._splitter and self._chief.team:
            self._cannot_split(route, "is run by partial_run", "Use Session.run.")
            # A stage also runs whichever of the targets it can, and these are not known here.
            every_op = [op.name for op in self._graph.get_operations()]
            self._splitter.mirror.distrust(Route(self._graph, [], every_op, []).writes)
        return self._run_alone(route, unsplit, 0)

    def close(self) -> None:
        if self._splitter and self._chief.team:
            self._splitter.close()

    def _cannot_split(self, route: Route, problem: str, advice: str) -> None:
        if route.effects.trains:
            self._give_up(route, Unsplittable(route.effects.main_op, problem, advice))

    def _give_up(self, route: Route, obstacle: Unsplittable) -> None:
        if route.effects.trains:
            self._chief.cannot_split(explain(obstacle, self._graph))

    def _run_alone(self, route: Route, unsplit: Callable[[], Any], rows: int) -> Any:
        mirror = self._splitter.mirror if self._splitter else None
        if mirror:
            mirror.distrust(route.storages[name] for name in route.effects.captured)
            mirror.written(route.writes)
        try:
            with self._chief.report.timing("single"):
                values = unsplit()
        finally:
            # A split step in another thread may have sent them in the meantime.
            if mirror:
                mirror.written(route.writes)
        self._chief.report.count_single(route.effects.trains, rows)
        return values


def _likely_rows(feeds: Dict[str, Any]) -> int:
    lengths = [len(value) for value in feeds.values() if np.ndim(value)]
    return max(lengths, key=lambda length: (lengths.count(length), length), default=0)

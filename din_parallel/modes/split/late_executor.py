"""The executor of a session that was opened before its process had workers."""

import functools
import threading
from typing import Any, Callable, Dict, List, Optional

import tensorflow.compat.v1 as tf
import wrapt

from din_parallel.compat.seam import Run
from din_parallel.engine.executor import SessionState
from din_parallel.engine.route import Route
from din_parallel.engine.shard_policy import ShardPolicy
from din_parallel.modes.split.executor import SplitExecutor
from din_parallel.modes.split.late import LateSplitMode
from din_parallel.modes.split.speeds import speeds_of


class LateExecutor(wrapt.ObjectProxy):
    """Stands for an executor without workers, and from the first training step for one with."""

    __wrapped__: SplitExecutor

    def __init__(self, mode: LateSplitMode, state: SessionState, make: Callable[[], Any]) -> None:
        super().__init__(_Alone(mode, state))
        self._self_mode, self._self_make = mode, make
        # The kinds of run so far, in order. None once the session has workers.
        self._self_routes: Optional[Dict[Route, None]] = {}
        self._self_lock = threading.Lock()

    def run(self, route: Route, run: Run) -> List[Any]:
        if self._self_routes is None:
            return self.__wrapped__.run(route, run)
        executor = self._executor_for(route, needs_workers=route.is_step(run.feeds))
        try:
            return executor.run(route, run)
        finally:
            if executor is not self.__wrapped__:  # Another thread has begun to train meanwhile.
                self.sync.written(route.writes)

    def before_partial_run(self, route: Route) -> None:
        """What such a run touches is not known, so it could not be passed on later."""
        self._executor_for(route, needs_workers=True).before_partial_run(route)

    def _executor_for(self, route: Route, needs_workers: bool) -> SplitExecutor:
        if needs_workers:
            self._self_mode.require_workers()
        with self._self_lock:
            routes = self._self_routes
            if routes is not None and self._self_mode.coordinator:
                executor = self._self_make()
                executor.take_over(self.__wrapped__, routes)
                self.__wrapped__, self._self_routes = executor, None
            elif routes is not None:
                routes[route] = None
            return self.__wrapped__


class _Alone(SplitExecutor):
    def __init__(self, mode: LateSplitMode, state: SessionState) -> None:
        super().__init__(mode, state)
        speeds = functools.partial(speeds_of, mode)
        self._later = ShardPolicy(state.graph, mode.job.shard, mode.ranks, speeds, mode.notices)

    def prepare_graph(self, graph_def: tf.GraphDef) -> None:
        """Seeded ops must have their streams from their first draw."""
        if not self.state.is_remote:
            self.state.streams.redirect_seeded(graph_def, self._later.gives_large)
        super().prepare_graph(graph_def)

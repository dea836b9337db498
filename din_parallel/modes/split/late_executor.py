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

    def __init__(self, mode: LateSplitMode, state: SessionState, make: Callable[[], Any]) -> None:
        super().__init__(_Alone(mode, state))
        self._self_mode, self._self_make = mode, make
        # The kinds of run so far, in order. None once the session has workers.
        self._self_routes: Optional[Dict[Route, None]] = {}
        self._self_lock = threading.Lock()

    def run(self, route: Route, run: Run) -> List[Any]:
        executor = self._executor_for(route, needs_workers=route.trains)
        try:
            return executor.run(route, run)
        finally:
            if executor is not self.__wrapped__:  # Another thread has begun to train meanwhile.
                self.sync.written(route.writes)

    def before_partial_run(self, route: Route) -> None:
        """What such a run touches is not known, so it could not be passed on later."""
        self._executor_for(route, needs_workers=True).before_partial_run(route)

    def _executor_for(self, route: Route, needs_workers: bool) -> SplitExecutor:
        if self._self_routes is not None:
            if needs_workers:
                self._self_mode.require_workers()
            with self._self_lock:
                if self._self_routes is not None and self._self_mode.coordinator:
                    self._hand_over(list(self._self_routes))
                elif self._self_routes is not None:
                    self._self_routes[route] = None
                return self.__wrapped__
        return self.__wrapped__

    def _hand_over(self, routes: List[Route]) -> None:
        """A new executor takes no variable for shared, so it need not know what was written."""
        self.state.replica.threads.widen = lambda *_: None
        executor = self._self_make()
        executor.shards.policy.bar(self.shards.policy.barred)
        for route in routes:
            executor.sync.distrust(route.effects.captured)
            if executor._wired:  # Or it would start a pass again that the script has begun.
                executor._wired.before_run(route)
        self.__wrapped__, self._self_routes = executor, None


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

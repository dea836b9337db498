"""Stands behind each of the script's sessions, in both modes."""

import copy
import weakref
from typing import Any, Callable, ContextManager, Dict, List, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.compat.graph_internals import functions_of
from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.compat.repeated_calls import RepeatedCalls
from din_parallel.compat.seam import Run, StandIn
from din_parallel.engine import large_constants
from din_parallel.engine.executor import Executor, SessionState
from din_parallel.engine.replica import Replica
from din_parallel.engine.route import Route
from din_parallel.engine.threads import Threads
from din_parallel.graph.subgraph import Subgraph
from din_parallel.input import strategies
from din_parallel.notices import Notices
from din_parallel.runtime.tuning import Tuning


class Session(StandIn):
    """Keeps a private copy of the script's graph, and hands each run to the mode's executor.

    Without `copies`, the session runs the script's own graph, which then can take no plan.
    """

    def __init__(
        self,
        target: Any,
        graph: tf.Graph,
        config: tf.ConfigProto,
        tuning: Tuning,
        notices: Notices,
        make_executor: Callable[[SessionState], Executor],
        copies: bool,
    ) -> None:
        self.target, self._graph = target, graph
        self._is_remote = bool(target)
        if not self._is_remote:
            config = copy.deepcopy(config)
            tuning.device.fit(config)
        self._wished_config = config.SerializeToString()
        self._tuning = tuning
        self._make_executor = make_executor
        self._copies = copies
        self._private = PrivateGraph(not self._is_remote and tuning.device.serves(config))
        self._copied_version = self._copied_ops = self._functions = 0
        self._constants = large_constants.Limit(notices)
        self._repeated = RepeatedCalls(graph)
        self._routes: Dict[Any, Route] = {}
        # Each may change the copy of the script's graph, before the executor does.
        self.edits: List[Callable[[tf.GraphDef], None]] = []
        self.private_graph = self._private.graph if copies else graph
        settings = tuning.session_settings(config)
        self.config = settings.config
        self._threads = Threads(None if self._is_remote else settings)

    def opening(self) -> ContextManager[None]:
        # TensorFlow starts its thread pools with the first session.
        return self._tuning.pinned()

    def opened(self, session: Any) -> None:
        # A session that the script drops must be freed at once, here and on the workers.
        self._replica = Replica(self._private, weakref.proxy(session), self._threads)
        self._state = SessionState(
            self._graph, self._replica, weakref.ref(session), self._wished_config, self._is_remote
        )
        self.executor = self._make_executor(self._state)

    def catch_up(self) -> None:
        if self._copies and self._copied_version != self._graph.version:
            with self._state.growing:
                version = self._graph.version
                new = self._graph.get_operations()[self._copied_ops :]
                found = self._constants.admit(new)
                graph_def = self._definition_of(new)
                moved = large_constants.move_out(found, graph_def, self._replica)
                for edit in (strategies.keep_on_host, *self.edits, self.executor.prepare_graph):
                    edit(graph_def)
                self._replica.add_script(graph_def, self.config)
                self._replica.variables.restore(moved)
                self._state.streams.start()
                self._copied_version = version
                self._copied_ops += len(new)

    def _definition_of(self, new: Sequence[tf.Operation]) -> tf.GraphDef:
        """Some scripts add an op in every step, which must not cost a copy of the whole graph."""
        functions, self._functions = self._functions, len(functions_of(self._graph))
        if not self._copied_ops or functions != self._functions:
            return self._graph.as_graph_def()
        return tf.GraphDef(
            node=[op.node_def for op in new], versions=self._graph.graph_def_versions
        )

    def call(self, session: Any, fetches: Any, feed_dict: Any, checked: Callable[..., Any]) -> Any:
        return self._repeated.run(session, fetches, feed_dict, checked)

    def run(self, run: Run) -> List[Any]:
        route, renamed = self.route_of(run), self._private.renamed
        if renamed and not run.connections:
            names = (*run.fetches, *run.targets, *run.feeds)
            if any(name.partition(":")[0] in renamed for name in names):
                run = self._by_private_names(run)
        return self.executor.run(route, run)

    def _by_private_names(self, run: Run) -> Run:
        def widen(more: Sequence[str]) -> Callable[[Any], List[Any]]:
            parts = (*run.fetches, *more), run.targets, run.feeds
            return lambda options: self._replica.evaluate(*parts, options, run.metadata)

        return run._replace(unsplit=widen(()), widen=widen)

    def route_of(self, run: Run) -> Route:
        key = run.key
        if key not in self._routes:
            subgraph = Subgraph(
                self._graph, run.fetches, run.targets, run.feeds, connections=dict(run.connections)
            )
            self._routes.setdefault(key, Route(subgraph))
        return self._routes[key]

    def before_partial_run_setup(self) -> None:
        shards, names = self.executor.shards, [op.name for op in self._graph.get_operations()]
        shards.policy.bar(shards.policy.sharers(names))
        with self.executor.accessing(()), shards.using(names, names):
            pass

    def run_partially(self, fetches: Sequence[str], as_written: Callable[[], Any]) -> Any:
        route = Route(Subgraph(self._graph, fetches, [], []))
        self.executor.before_partial_run(route)
        return self.executor.run_locally(route, Run((), (), {}, lambda _: as_written()))

    def read_variables(self, names: Sequence[str]) -> Dict[str, Any]:
        self.catch_up()
        with self.executor.accessing(names):
            return self.executor.shards.read(names)

    def write_variables(self, values: Dict[str, Any]) -> None:
        self.catch_up()
        with self.executor.accessing(values):
            self.executor.shards.write(values)

    def close(self) -> None:
        self.executor.close()

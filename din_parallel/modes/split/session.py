"""Stands behind one of the script's sessions, and decides where each of its runs executes."""

import contextlib
import threading
import weakref
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    List,
    Optional,
    Sequence,
)

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
from din_parallel.compat.seam import Run, StandIn
from din_parallel.engine.blame import explain
from din_parallel.engine.variables import as_array
from din_parallel.errors import OUR_FAULT
from din_parallel.graph.effects import storage
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.modes.split.explanation import describe_step
from din_parallel.modes.split.replica import SplitReplica
from din_parallel.modes.split.route import Route
from din_parallel.modes.split.splitter import NotSplit, Splitter, our_faults, plan_route
from din_parallel.modes.split.streams import Streams

if TYPE_CHECKING:
    from din_parallel.modes.split.chief import Chief


class SplitSession(StandIn):
    def __init__(self, chief: "Chief", target: Any, graph: tf.Graph, config: Any) -> None:
        self._chief = chief
        self._graph = graph
        self._is_remote = bool(target)
        self._wished_config = config.SerializeToString()
        self._private = PrivateGraph()
        self._copied_version = 0
        self._growing = threading.Lock()
        self._routes: Dict[Any, Route] = {}
        self._splitter: Optional[Splitter] = None
        self._plans = bool(chief.team or chief.explains)
        self._copies = self._plans or chief.reaches_variables
        self.private_graph = self._private.graph if self._copies else graph
        self.config, lean_pool = chief.tuning.session_settings(config)
        self._pool = PoolChoice(None if self._is_remote else lean_pool)

    def opening(self) -> ContextManager[None]:
        # TensorFlow starts its thread pools with the first session.
        return self._chief.tuning.pinned()

    def opened(self, session: Any) -> None:
        team = self._chief.team
        collectives = team.collectives if team else None
        # A session that the script drops must be freed at once, here and on the workers.
        self._replica = SplitReplica(
            0, self._private, weakref.proxy(session), collectives, self._pool
        )
        self._streams = Streams(self._replica)
        if team:
            self._splitter = Splitter(team, self._replica, self._wished_config, self._chief)

    def catch_up(self) -> None:
        if self._copies and self._copied_version != self._graph.version:
            with self._growing:
                version = self._graph.version
                graph_def = self._graph.as_graph_def()
                if self._plans and not self._is_remote:
                    self._streams.redirect_seeded(graph_def)
                self._private.add(graph_def)
                self._streams.start()
                self._copied_version = version

    def run(self, run: Run) -> List[Any]:
        key = run.key
        if key not in self._routes:
            self._routes[key] = Route(self._graph, *key)
        route = self._routes[key]
        if self._chief.in_forked_child:
            advice = "Train in the script's own process, and start it once for each training."
            self._cannot_split(route, "runs in a forked child, which has no workers", advice)
        elif self._plans and route.worth_splitting and (self._splitter or route.trains):
            if self._is_remote:
                self._cannot_split(route, "runs on a TensorFlow server", "Open a local Session.")
            else:
                body = route.body or self._divide(route)
                if not body.obstacle:
                    values = self._run_in_stages(route, body, run)
                    self._chief.after_step()
                    return values
                self._give_up(route, body.obstacle)
        return self._run_whole(route, run)

    def run_partially(self, fetches: Sequence[str], unsplit: Callable[[], Any]) -> Any:
        route = Route(self._graph, fetches, [], [])
        if self._plans and not self._chief.in_forked_child:
            self._cannot_split(route, "is run by partial_run", "Use Session.run.")
        if self._splitter and self._chief.team:
            # A stage also runs whichever of the targets it can, and these are not known here.
            every_op = [op.name for op in self._graph.get_operations()]
            self._splitter.mirror.distrust(Route(self._graph, [], every_op, []).writes)
        with self._alone(route, "single"):
            values = unsplit()
        self._chief.report.count_single(route.trains, 0)
        return values

    def read_variables(self, names: Sequence[str]) -> Dict[str, Any]:
        self.catch_up()
        return self._replica.variables.read(self._replica.reach(self._graph, names))

    def write_variables(self, values: Dict[str, Any]) -> None:
        self.catch_up()
        self._replica.reach(self._graph, list(values))
        self._replica.variables.restore(values)
        if self._splitter:
            nodes = (self._graph.get_operation_by_name(name).node_def for name in values)
            self._splitter.mirror.written(map(storage, nodes))

    def close(self) -> None:
        if self._splitter and self._chief.team:
            self._splitter.close()

    def _divide(self, route: Route) -> Route:
        with self._growing, self._chief.report.timing("planning"):
            self._streams.declare(route.random_ops)
            self._streams.start()
            body = route
            with our_faults(route):
                body = route.divide()
            route.body = body
            return body

    def _run_in_stages(self, route: Route, body: Route, run: Run) -> List[Any]:
        if body is route:
            return self._split(route, run)
        known = dict(run.feeds)

        def feeds_of(stage: Route) -> Dict[str, Any]:
            return {name: as_array(known[name]) for name in stage.subgraph.feeds}

        def run_stage(stage: Route, options: Any) -> List[Any]:
            return stage.solo(self._replica).run(feeds_of(stage), prints=True, options=options)

        if route.before:
            # Input may take any time to come, so this is not done in the workers' turn.
            part = route.before.subgraph
            with self._alone(route.before, "input"):
                if part.is_as_written:
                    values = self._replica.evaluate(
                        part.fetches, part.targets, run.feeds, run.options
                    )
                else:
                    values = run_stage(route.before, run.options)
            known.update(zip(part.fetches, values))
        part = body.subgraph
        rest = run._replace(
            fetches=tuple(part.fetches),
            targets=tuple(part.targets),
            feeds=feeds_of(body),
            unsplit=lambda options: run_stage(body, options),
        )
        known.update(zip(part.fetches, self._split(body, rest)))
        if route.after:
            with self._alone(route.after, "single"):
                known.update(zip(route.after.subgraph.fetches, run_stage(route.after, run.options)))
        return [known[name] for name in route.subgraph.fetches]

    def _split(self, route: Route, run: Run) -> List[Any]:
        expects_error = None
        try:
            if self._splitter:
                return self._splitter.run(route, run)
            feeds = {name: as_array(value) for name, value in run.feeds.items()}
            self._chief.explained(describe_step(route, plan_route(route, feeds), feeds))
        except NotSplit as reason:
            if reason.obstacle:
                self._give_up(route, reason.obstacle)
            expects_error = reason.expects_error
        values = self._run_whole(route, run)
        if expects_error:
            problem = f"is in a step whose plan cannot be tried against its graph ({expects_error})"
            route.obstacle = Unsplittable(route.effects.main_op, problem, OUR_FAULT)
        return values

    def _cannot_split(self, route: Route, problem: str, advice: str) -> None:
        if route.trains:
            self._give_up(route, Unsplittable(route.effects.main_op, problem, advice))

    def _give_up(self, route: Route, obstacle: Unsplittable) -> None:
        if route.trains:
            self._chief.cannot_split(explain(obstacle, self._graph))

    def _run_whole(self, route: Route, run: Run) -> List[Any]:
        options = run.options or (self._pool.buffer if route.effects.is_portable else None)
        with self._alone(route, "single"):
            values = run.unsplit(options)
        self._chief.report.count_single(route.trains, _likely_rows(run.feeds))
        return values

    @contextlib.contextmanager
    def _alone(self, route: Route, activity: str) -> Iterator[None]:
        mirror = self._splitter.mirror if self._splitter else None
        if mirror:
            mirror.distrust(route.storages[name] for name in route.effects.captured)
            mirror.written(route.writes)
        # Only a run that cannot block may keep a step from being verified.
        interferes = route.writes and route.effects.is_portable
        with self._chief.undisturbed(bool(interferes)), self._chief.report.timing(activity):
            try:
                yield
            finally:
                # A split step in another thread may have sent them in the meantime.
                if mirror:
                    mirror.written(route.writes)


def _likely_rows(feeds: Dict[str, Any]) -> int:
    lengths = [len(value) for value in feeds.values() if np.ndim(value)]
    return max(lengths, key=lambda length: (lengths.count(length), length), default=0)

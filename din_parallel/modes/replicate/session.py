"""Stands behind one of the script's sessions, and decides which runs the ranks take together."""

import contextlib
import functools
import threading
import traceback
import weakref
from typing import Any, Callable, Collection, ContextManager, Dict, List, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
from din_parallel.compat.seam import Run, StandIn
from din_parallel.config import Options
from din_parallel.engine.blame import explain
from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import as_array
from din_parallel.errors import OUR_FAULT, ToolkitError
from din_parallel.graph.replicated.seeds import share_seeds
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.modes.replicate import one_writer
from din_parallel.modes.replicate.agreement import Agreement
from din_parallel.modes.replicate.apart import ApartStepper
from din_parallel.modes.replicate.crew import Crew
from din_parallel.modes.replicate.inputs import Inputs
from din_parallel.modes.replicate.planning import Planner
from din_parallel.modes.replicate.resuming import chiefs_arrays
from din_parallel.modes.replicate.route import Route
from din_parallel.modes.replicate.step import Stepper
from din_parallel.runtime.meetings import Need


class ReplicaSession(StandIn):
    def __init__(self, crew: Crew, target: Any, graph: tf.Graph, config: Any) -> None:
        self._crew = crew
        self._graph = graph
        self._is_remote = bool(target)
        self._name = crew.name_session()
        self._private = PrivateGraph()
        self._copied_version = 0
        self._growing = threading.Lock()
        self._routes: Dict[Any, Route] = {}
        self.private_graph = self._private.graph
        self.config, lean_pool = crew.tuning.session_settings(config)
        self._pool = PoolChoice(None if self._is_remote else lean_pool)

    def opening(self) -> ContextManager[None]:
        return self._crew.tuning.pinned()

    def opened(self, session: Any) -> None:
        crew = self._crew
        # A session that the script drops must be freed at once.
        self._replica = Replica(self._private, weakref.proxy(session))
        self._inputs = Inputs(crew, self._private, self._replica)
        self._agreement = Agreement(crew, self._graph, self._replica)
        planner = Planner(crew, self._replica, self._name)
        parts = crew, self._replica, self._inputs, self._agreement, planner
        self._stepper = ApartStepper(*parts, session=session) if crew.merger else Stepper(*parts)

    def catch_up(self) -> None:
        crew = self._crew
        if self._copied_version != self._graph.version:
            with self._growing:
                version = self._graph.version
                graph_def = self._graph.as_graph_def()
                if crew.size > 1:
                    share_seeds(graph_def, lambda name: crew.seed(self._name, name))
                if crew.rank and crew.is_automatic:
                    one_writer.divert_summary_ops(graph_def)
                self._private.add(graph_def)
                self._copied_version = version

    def run(self, run: Run) -> List[Any]:
        key = run.key
        if key not in self._routes:
            self._routes[key] = Route(self._graph, *key)
        crew, route = self._crew, self._routes[key]
        if not route.is_complete or (crew.size == 1 and not (route.trains and self._has_options())):
            return self._run_alone(route, run)
        if route.trains:
            return self._run_together(route, run)
        with contextlib.ExitStack() as no_steps:
            no_steps.enter_context(self._merged(route.uses))
            # It might be waiting for something that only a step brings.
            if not (route.saves or route.effects.is_portable):
                no_steps.close()
            return self._run_between_steps(route, run)

    def _run_between_steps(self, route: Route, run: Run) -> List[Any]:
        crew = self._crew
        # An iterator's position cannot be fetched, so every rank must read that for itself.
        if route.restores and not route.iterator_restores and crew.in_company("a restore"):
            return self._run_alone(route, self._with_chiefs_checkpoint(route, run))
        # A thread that computes beside the training, as a Supervisor's does for its summaries,
        # follows a timer of its own. It might wait for a run that the other ranks never make.
        is_aside = route.uses and not crew.leads()
        is_joint = route.fetches_gradients and (route.reads or not crew.shards_input)
        if not is_aside and (is_joint or self._inputs.are_shared(route, run.feeds)):
            topic = f"a run that reads {'the model and ' if route.uses else ''}its training input"
            with crew.turn():
                if crew.try_to_meet(topic, None, Need.WANTED):
                    return self._run_together(route, run)
        return self._run_alone(route, run)

    def run_partially(self, fetches: Sequence[str], unsplit: Callable[[], Any]) -> Any:
        if self._crew.size > 1:
            self._crew.refuse("partial_run cannot be replicated. Use Session.run.")
        return unsplit()

    def broadcast(self, variables: Sequence[str]) -> None:
        self.catch_up()
        with self._merged(variables), self._crew.turn():
            own = sorted(variables)
            self._agreement.settle(self._crew.meet("a broadcast of the variables", (own, own)))

    def read_variables(self, names: Sequence[str]) -> Dict[str, Any]:
        self.catch_up()
        with self._merged(names):
            return self._agreement.read(names)

    def write_variables(self, values: Dict[str, Any]) -> None:
        self.catch_up()
        self._replica.reach(self._graph, list(values))
        with self._merged(values):
            self._replica.variables.restore(values)
            self._agreement.written(values, anew=values)

    def close(self) -> None:
        self._agreement.can_audit = False
        if self._crew.merger:
            self._crew.merger.closing(self._replica)

    def _merged(self, used: Collection[str]) -> ContextManager[Any]:
        merger = self._crew.merger
        return merger.merged(self._replica, used) if merger and used else contextlib.nullcontext()

    def _has_options(self) -> bool:
        updates = marks.of(self._graph).updates
        options = self._crew.options._replace(merge_every=0)
        return options != Options() or any(update.options for update in updates)

    def _run_together(self, route: Route, run: Run) -> List[Any]:
        crew = self._crew
        try:
            if self._is_remote:
                problem = "runs on a TensorFlow server"
                raise Unsplittable(route.effects.main_op, problem, "Open a local Session.")
            with crew.turn(route.trains):
                options = run.options or (None if route.calls_python else self._pool.buffer)
                return self._stepper.take(route, run, options)
        except Unsplittable as obstacle:
            reason = explain(obstacle, self._graph)
        except (tf.errors.OpError, ToolkitError, KeyboardInterrupt):
            raise
        except Exception:
            # The script must not take this for an error of its own, and carry on.
            reason = f"{traceback.format_exc().rstrip()}\n  {OUR_FAULT} {USE_SPLIT_MODE}"
        crew.refuse(
            f"a {'training step' if route.trains else 'run'} cannot be replicated. {reason}"
        )

    def _with_chiefs_checkpoint(self, route: Route, run: Run) -> Run:
        """The run, fed what rank 0 reads. The other hosts need not have the files."""
        crew, replica = self._crew, self._replica
        tensors = [
            t
            for node in sorted(route.restores, key=lambda n: n.operation._id)
            for t in node.outputs
        ]
        values = chiefs_arrays(
            crew, "a restore", lambda: [*map(as_array, replica.evaluate(tensors, [], run.feeds))]
        )
        feeds = {**run.feeds, **dict(zip(tensors, values))}
        return run._replace(
            unsplit=functools.partial(replica.fetch, run.fetches, run.targets, feeds)
        )

    def _run_alone(self, route: Route, run: Run) -> List[Any]:
        options = run.options or (self._pool.buffer if route.effects.is_portable else None)
        self._agreement.written(route.effects.writes, route.writes_anew)
        with self._crew.report.timing("single"):
            values = run.unsplit(options)
        self._inputs.note(route, run.feeds, values)
        self._crew.report.count_single(route.trains, 0)
        return values

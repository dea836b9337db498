"""What is known about the runs that have the same fetches, targets and names of feeds."""

from typing import Dict, Iterable, List, Mapping, Optional, Set, Tuple

import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.graph import rng
from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import Effects, storage
from din_parallel.graph.plan import Plan
from din_parallel.graph.races import put_reads_first
from din_parallel.graph.stages import Stages, find_stages
from din_parallel.graph.subgraph import Subgraph, Unsplittable
from din_parallel.modes.split.mirror import Storages
from din_parallel.modes.split.solo import Solo


class Route:
    def __init__(
        self,
        graph: tf.Graph,
        fetches: Iterable[str],
        targets: Iterable[str],
        feeds: Iterable[str],
        connections: Iterable[Tuple[str, str]] = (),
    ) -> None:
        self._study(
            Subgraph(graph, list(fetches), list(targets), set(feeds), (), dict(connections))
        )

    def _study(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.effects = Effects(subgraph)
        self.trains = self.effects.trains
        self.random_ops = [node.operation.node_def for node in self.effects.random_ops]
        streams = {
            rng.stream_name(n.name): storage(rng.stream_variable(n)) for n in self.random_ops
        }
        self.storages: Storages = {
            name: storage(subgraph.nodes[name].operation.node_def)
            for name in self.effects.reads | self.effects.writes
        }
        self.storages.update(streams)
        self.reads: Storages = {n: self.storages[n] for n in (*self.effects.reads, *streams)}
        self.written_variables = sorted([*self.effects.writes, *streams])
        self.writes: Set[str] = {self.storages[name] for name in self.written_variables}
        declared = {
            name: tf.TensorShape(subgraph.nodes[name].attr("shape")) for name in self.effects.writes
        }
        self._declared_shapes = {
            name: tuple(shape.as_list())
            for name, shape in declared.items()
            if shape.is_fully_defined()
        }
        self.trust_shapes = True
        self.plans: List[Plan] = []
        # For each plan that has yet to pass its trial: how many it has failed.
        self.on_trial: Dict[str, int] = {}
        # Set once it is clear that these runs cannot be split.
        self.obstacle: Optional[Unsplittable] = None
        # TensorFlow will reject such a run, and says why better than a refusal could.
        self.lacks_a_feed = any(node.op == "Placeholder" for node in subgraph)
        # The part to split, and what rank 0 runs before and after it. See `divide`.
        self.body: Optional[Route] = None
        self.before: Optional[Route] = None
        self.after: Optional[Route] = None
        # For a body: all the stages of its run.
        self.stages: Optional[Stages] = None
        # Whatever fills a queue must never wait for the step that waits for the queue.
        self._fills_a_queue = any("Enqueue" in node.op for node in subgraph)
        self._solo: Optional[Solo] = None

    @property
    def worth_splitting(self) -> bool:
        """Preparing input is not: it would be dealt out only to be collected again."""
        effects = self.effects
        if effects.is_portable:
            uses_model = bool(self.subgraph.feeds and (effects.reads or effects.heavy))
        else:
            uses_model = effects.heavy and bool(effects.reads) and not self._fills_a_queue
        return (self.trains or uses_model) and not self.lacks_a_feed

    def divide(self) -> "Route":
        """Find the stages of the run, and return the one to split. Raises `Unsplittable`."""
        stages = find_stages(self.subgraph, self.effects)
        if stages is None:
            put_reads_first(self.subgraph, self.effects)
            return self
        if not stages.body.nodes:
            name = min(stages.reasons)
            problem = f"{stages.reasons[name]}, and that leaves no arithmetic to divide"
            raise Unsplittable(name, problem, "Build that part from ordinary ops.")
        self.before = _Stage(stages.before) if stages.before else None
        self.after = _Stage(stages.after) if stages.after else None
        body = _Stage(stages.body)
        put_reads_first(body.subgraph, body.effects)
        body.trains, body.stages = self.trains, stages
        if not self.trains and self.before and self.before.effects.heavy:
            problem = "needs the model's results on rank 0, so splitting would gain nothing"
            body.obstacle = Unsplittable(min(stages.reasons), problem, "")
        return body

    def solo(self, replica: Replica) -> Solo:
        self._solo = self._solo or Solo(self.subgraph, replica)
        return self._solo

    def notice_resizing(self, shapes: Mapping[str, Tuple[int, ...]]) -> bool:
        """Drop the plans, and say so, when a variable first leaves its declared shape."""
        declared = self._declared_shapes.items()
        if not self.trust_shapes or all(
            shapes.get(name, shape) == shape for name, shape in declared
        ):
            return False
        self.trust_shapes = False
        self.plans.clear()
        return True

    def plan_for(self, feeds: Feeds) -> Optional[Plan]:
        return next((plan for plan in self.plans if plan.batch.rows(feeds) is not None), None)


class _Stage(Route):
    def __init__(self, subgraph: Subgraph) -> None:
        self._study(subgraph)

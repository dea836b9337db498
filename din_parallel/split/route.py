"""What is known about the runs that have the same fetches, targets and names of feeds."""

from typing import Dict, Iterable, List, Mapping, Optional, Set, Tuple

import tensorflow.compat.v1 as tf

from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import Effects, storage
from din_parallel.graph.plan import Plan
from din_parallel.graph.subgraph import Subgraph, Unsplittable
from din_parallel.split.mirror import Storages


class Route:
    def __init__(
        self, graph: tf.Graph, fetches: Iterable[str], targets: Iterable[str], feeds: Iterable[str]
    ) -> None:
        self.subgraph = Subgraph(graph, list(fetches), list(targets), set(feeds))
        self.effects = Effects(self.subgraph)
        self.storages: Storages = {
            name: storage(self.subgraph.nodes[name].operation.node_def)
            for name in self.effects.reads | self.effects.writes
        }
        self.reads: Storages = {name: self.storages[name] for name in self.effects.reads}
        self.writes: Set[str] = {self.storages[name] for name in self.effects.writes}
        declared = {
            name: tf.TensorShape(self.subgraph.nodes[name].attr("shape"))
            for name in self.effects.writes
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
        self.lacks_a_feed = any(node.op == "Placeholder" for node in self.subgraph)

    @property
    def worth_splitting(self) -> bool:
        """Preparing input is not: it would be dealt out only to be collected again."""
        uses_model = self.subgraph.feeds and (self.effects.reads or self.effects.heavy)
        return bool(self.effects.trains or uses_model) and not self.lacks_a_feed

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

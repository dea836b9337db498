"""The variables in which a session's random ops keep their place."""

from typing import Callable, Dict, List, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import Chunk
from din_parallel.graph import rng
from din_parallel.graph.ops import rule_of

InitialState = Callable[[tf.NodeDef], np.ndarray]


class RandomStreams:
    """Declares and initialises them. A worker gets rank 0's as it gets any variable."""

    def __init__(self, replica: Replica) -> None:
        self.initial_state: InitialState = rng.initial_state
        self._replica = replica
        self._declared: Set[str] = set()
        self._unstarted: List[Chunk] = []
        # A checkpoint's places in the streams that have yet to be declared.
        self.resumed: Dict[str, np.ndarray] = {}

    def redirect_seeded(self, graph_def: tf.GraphDef, is_large: Callable[[str], bool]) -> None:
        """Have the script's own ops advance the same streams as their copies in plans.

        An initialiser has such copies only if it is large, and so may be drawn in pieces.
        """
        drawing = (n for n in graph_def.node if rule_of(n.op).rng_op and rng.is_seeded(n))
        seeded = [n for n in drawing if rng.has_stream(n) or is_large(n.name)]
        self.declare(seeded)
        graph_def.node.extend([added for node in seeded for added in rng.redirect(node)])

    def declare(self, nodes: Sequence[tf.NodeDef], state: Optional[InitialState] = None) -> None:
        state = state or self.initial_state
        new = [node for node in nodes if node.name not in self._declared]
        if new:
            variables = tf.GraphDef(node=map(rng.stream_variable, new))
            variables.versions.producer = tf.GRAPH_DEF_VERSION
            self._replica.add_variables(variables, f"din_parallel_streams_{len(self._declared)}")
            self._declared.update(node.name for node in new)
            for node in new:
                name = rng.stream_name(node.name)
                self._unstarted.append(Chunk(name, self.resumed.pop(name, state(node))))

    def start(self) -> None:
        """Call it once their ops are in the graph, since the first run settles their devices."""
        self._replica.variables.store(self._unstarted)
        self._unstarted = []

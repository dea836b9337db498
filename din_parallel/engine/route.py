"""What is known about the runs that have the same fetches, targets and names of feeds."""

from din_parallel.graph import constants, rng
from din_parallel.graph.effects import Effects
from din_parallel.graph.subgraph import Subgraph


class Route:
    """Describes a kind of run, or one stage of it. Variables go by the names of their nodes."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.effects = effects = Effects(subgraph)
        self.trains = effects.trains
        self.random_ops = [node.operation.node_def for node in effects.random_ops]
        # A random op reads and writes the variable that holds its place in its stream.
        self.streams = {rng.stream_name(node.name) for node in self.random_ops}
        large = (
            node for node in subgraph if node.rule.constant and constants.is_stored(node.operation)
        )
        stored = {constants.PREFIX + node.name for node in large}
        self.reads = frozenset(effects.reads | self.streams | stored)
        self.writes = frozenset(effects.writes | self.streams)
        # The ops that give a variable a value, or that take it to a checkpoint.
        self.stores = [node for node in subgraph if node.rule.overwrites or node.rule.saves_bundle]
        # The script's variables, but for those of which it only asks if they are initialised.
        self.values = frozenset(
            node.name
            for node in subgraph
            if node.rule.variable
            if node.outputs[0] in subgraph.fetches
            or not all(user.rule.tests_initialised for user in subgraph.consumers[node.outputs[0]])
        )
        # TensorFlow will reject such a run, and says why better than a refusal could.
        self.lacks_a_feed = any(node.rule.placeholder for node in subgraph)

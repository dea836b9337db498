"""Refuses a graph that protobuf cannot hold, since a copy of it could not be made or sent."""

import tensorflow.compat.v1 as tf

from din_parallel.engine.blame import explain
from din_parallel.graph.ops import rule_of
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.notices import Notices

# Protobuf's 2 GiB, less room for the ops that a plan adds.
MOST_BYTES = (2 << 30) - (16 << 20)


def definition_of(graph: tf.Graph, notices: Notices) -> tf.GraphDef:
    # Sizes come from shapes, since serialising is what fails, or takes long.
    sizes = {
        op.name: (op.outputs[0].shape.num_elements() or 0) * op.outputs[0].dtype.size
        for op in graph.get_operations()
        if rule_of(op.type).constant
    }
    if sum(sizes.values()) > MOST_BYTES:
        # A constant that repeats one number takes no room.
        sizes = {
            name: graph.get_operation_by_name(name).node_def.ByteSize() if size > 1 << 20 else size
            for name, size in sizes.items()
        }
    if sum(sizes.values()) > MOST_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        problem = (
            f"holds {sizes[name] / 2**30:.2f} GiB, the most of constants that hold "
            f"{sum(sizes.values()) / 2**30:.2f} GiB together. Protobuf's limit is 2 GiB"
        )
        advice = "Feed its value to a placeholder instead, as a variable's initial value too."
        notices.refuse(
            f"the graph is too large. {explain(Unsplittable(name, problem, advice), graph)}"
        )
    return graph.as_graph_def()

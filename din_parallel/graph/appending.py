"""Loop variables to which each turn adds rows, as the gradient of a lookup inside a loop does."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from din_parallel.graph import dims
from din_parallel.graph.builder import Builder, Output
from din_parallel.graph.flow import Flow
from din_parallel.graph.layouts import Appended, Rows
from din_parallel.graph.site import Decision, Site, padded
from din_parallel.graph.subgraph import Node, Subgraph


def decide(subgraph: Subgraph, flow: Flow, site: Site) -> Decision | None:
    """For a concatenation in a loop. Each rank adds its own rows, and they meet after the loop."""
    node = site.node
    if len(node.inputs) != 3 or site.inputs[2].value != (0,) or len(flow.frame(node.name)) != 1:
        return None
    rows, shape = site.layouts[1], site.inputs[1].shape
    if not isinstance(rows, Rows) or rows.axis or not shape:
        return None
    rows, start = site.settled(rows, shape[0]), _start_of(subgraph, flow, node)
    is_fixed = all(dims.source_of(name)[0] in subgraph.feeds for name in dims.symbols_in(shape[0]))
    if not (start and is_fixed and site.inputs[0].shape) or [
        blocks.number for blocks in rows.order
    ] != [1]:
        return None
    layout = Appended(start, rows, shape[0])
    return padded(node, [layout, rows], [layout])


def _start_of(subgraph: Subgraph, flow: Flow, node: Node) -> str | None:
    """If the op makes a loop variable's next value from its last, the tensor that is its first."""
    switch = subgraph.producer(node.inputs[0])
    merge = switch and switch.rule.switches and subgraph.producer(switch.inputs[0])
    if not merge or merge.name not in flow.back_edges:
        return None
    step, enter = map(subgraph.producer, (flow.back_edges[merge.name], *flow.forward_inputs(merge)))
    return enter.inputs[0] if enter and step and step.inputs == node.outputs else None


def by_turn(build: Builder, own: Output, start: Output, count: Output) -> Output:
    """What a rank has added to `start`, at `count` rows a turn, with an axis for the turns."""
    added = build.cut(own, 0, build.length(start), build.length(own))
    turns = build.op("FloorDiv", build.length(added), build.op("Maximum", count, 1))
    return _with_leading(build, added, 1, build.pack(turns, count))


def end_to_end(build: Builder, start: Output, turns: Output) -> Output:
    length = build.op("Mul", build.length(turns), build.size_of_axis(turns, 1))
    return build.concat([start, _with_leading(build, turns, 2, build.pack(length))])


def _with_leading(build: Builder, x: Output, axes: int, sizes: Output) -> Output:
    """`x` with these sizes in place of its first axes."""
    rest = build.op("Slice", build.shape(x), [axes], [-1], Index=tf.int32)
    return build.op("Reshape", x, build.concat([sizes, rest]))

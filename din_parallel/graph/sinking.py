"""Moves cuts upstream: a whole tensor of which every user takes the same rows is made as rows.

That divides what no input leads to, such as dropout masks and zero states of a baked size.
"""

from __future__ import annotations

from din_parallel.graph import dims, propagation
from din_parallel.graph.layouts import WHOLE, Rows, sizes_of_rows
from din_parallel.graph.orders import UNIFORM, scale_of
from din_parallel.graph.partition import Partition
from din_parallel.graph.site import Decision
from din_parallel.graph.subgraph import Node


def sink_cuts(partition: Partition) -> None:
    for block in reversed(partition.flow.blocks):
        for node in reversed(block.nodes):
            rows = _wanted_rows(partition, node)
            if rows:
                _make_as_rows(partition, node, rows)


def _wanted_rows(partition: Partition, node: Node) -> Rows | None:
    subgraph = partition.subgraph
    if len(node.outputs) != 1:
        return None
    (tensor,) = node.outputs
    if tensor in subgraph.feeds or tensor in subgraph.fetches:
        return None
    inputs = [partition.layouts[name] for name in node.inputs]
    if partition.layouts[tensor] != WHOLE or any(isinstance(layout, Rows) for layout in inputs):
        return None
    if any(want != WHOLE for want in partition.decisions[node.name].inputs):
        return None
    wants = {
        want
        for user in subgraph.consumers[tensor]
        for name, want in zip(user.inputs, partition.decisions[user.name].inputs)
        if name == tensor and not user.rule.gives_shape
    }
    rows = wants.pop() if len(wants) == 1 else None
    shape = partition.shapes[tensor].shape
    if not isinstance(rows, Rows) or rows.order == UNIFORM or shape is None:
        return None
    # Any other size might be computed from this very tensor's shape.
    sizes = (name for block in rows.order for dim in block for name in dims.symbols_in(dim))
    if not all(dims.source_of(name)[0] in subgraph.feeds for name in sizes):
        return None
    each_row = dims.quotient(shape[rows.axis], partition.batch.size)
    return rows if each_row or scale_of(rows.order) else None


def _make_as_rows(partition: Partition, node: Node, rows: Rows) -> None:
    signature = partition.shapes.signatures[node.name]
    label = signature.outputs[0][rows.axis] if signature else None
    if not signature or not isinstance(label, str):
        return
    (tensor,) = node.outputs
    partition.decisions[node.name] = propagation.split_along(node, signature, label, rows)
    partition.layouts[tensor] = rows
    for user in partition.subgraph.consumers[tensor]:
        if user.rule.gives_shape:
            sizes = sizes_of_rows(rows, len(signature.outputs[0]))
            partition.decisions[user.name] = Decision([rows], [sizes])
            partition.layouts[user.outputs[0]] = sizes

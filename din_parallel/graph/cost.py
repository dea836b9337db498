"""Estimates how much of a step's arithmetic a partition divides among the ranks."""

from __future__ import annotations

from din_parallel.graph import dims, ops
from din_parallel.graph.layouts import Rows
from din_parallel.graph.partition import Partition
from din_parallel.graph.subgraph import Node


def divided_share(partition: Partition) -> float:
    divided = total = 0.0
    for block in partition.flow.blocks:
        for node in block.nodes:
            turns = dims.TYPICAL_SIZE ** len(partition.flow.frame(node.name))
            operations = turns * _operations(node, partition)
            decision = partition.decisions[node.name]
            total += operations
            if any(isinstance(layout, Rows) for layout in (*decision.inputs, *decision.outputs)):
                divided += operations
    return divided / total if total else 0.0


def _operations(node: Node, partition: Partition) -> float:
    shapes = partition.shapes
    if node.kind in ops.FREE:
        return 0.0
    signature = shapes.signatures[node.name]
    if signature and signature.work:
        return 2 * shapes.estimate(signature.work)
    # A lookup or a sparse update touches only some rows of its table.
    sparse = any(word in node.op for word in ("Gather", "Scatter", "Sparse"))
    if "Gather" in node.op:
        tensors = node.outputs
    else:
        tensors = node.inputs[-1:] if sparse else node.inputs + node.outputs
    return max((shapes.estimate(shapes[tensor].shape or ()) for tensor in tensors), default=0.0)

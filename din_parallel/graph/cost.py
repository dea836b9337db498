"""Estimates how much of a step's arithmetic a partition divides among the ranks."""

from __future__ import annotations

from typing import Callable, Iterator

from din_parallel.graph import dims, functions, ops, rng
from din_parallel.graph.flow import Flow
from din_parallel.graph.layouts import Rows
from din_parallel.graph.partition import Partition
from din_parallel.graph.plan import Work
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.signatures import HEAVY
from din_parallel.graph.subgraph import Node

# About what a core does while one collective passes.
_OPERATIONS_IN_A_COLLECTIVE = 100_000
_OPS_TO_NAME = 5


def divided_share(partition: Partition) -> float:
    return work_of(partition).share


def work_of(partition: Partition) -> Work:
    divided, whole = 0.0, {}
    for node, count in operations(partition.flow, partition.shapes):
        decision = partition.decisions[node.name]
        has_rows = any(isinstance(layout, Rows) for layout in (*decision.inputs, *decision.outputs))
        if has_rows and not (node.op in rng.STATEFUL and rng.is_seeded(node.operation.node_def)):
            divided += count
        elif count:
            whole[node.name] = count
    largest = sorted(whole.items(), key=lambda item: -item[1])[:_OPS_TO_NAME]
    rows = partition.shapes.estimate([partition.batch.size])
    return Work(divided, sum(whole.values()), tuple(largest), rows=rows)


def operations(flow: Flow, shapes: Shapes) -> Iterator[tuple[Node, float]]:
    turns = _turns(flow, shapes)
    for block in flow.blocks:
        for node in block.nodes:
            count = _operations(node, shapes)
            for loop in flow.frame(node.name):
                count *= turns.get(loop, dims.TYPICAL_SIZE)
            yield node, count


def _turns(flow: Flow, shapes: Shapes) -> dict[str, float]:
    """For the loops that show it: by a TensorArray, by a limit, or by the loop that they undo."""
    turns: dict[str, float] = {}
    filled_by: dict[str | None, str] = {}
    for block in flow.blocks:
        limits = {node.outputs[0]: node.inputs[1] for node in block.nodes if node.op == "Less"}
        for node in block.nodes if block.loop else ():
            loop = (flow.frame(node.name) or ("",))[-1]
            count = None
            if node.op == "LoopCond" and node.inputs[0] in limits:
                count = (shapes[limits[node.inputs[0]]].value or [None])[0]
            elif node.op in ("TensorArrayReadV3", "TensorArrayWriteV3"):
                count = shapes.length(shapes[node.inputs[0]].cell)
            elif node.op == "StackPushV2":
                filled_by[shapes[node.inputs[0]].cell] = loop
            elif node.op == "StackPopV2" and filled_by.get(shapes[node.inputs[0]].cell) in turns:
                turns[loop] = turns[filled_by[shapes[node.inputs[0]].cell]]
            if count and shapes.is_exact([count]):
                turns.setdefault(loop, shapes.estimate([count]))
    return turns


def repeatable(partition: Partition) -> Callable[[Node], bool]:
    """Tells whether every rank had better compute an op whole, from feeds, than exchange it."""
    subgraph, shapes = partition.subgraph, partition.shapes
    # A control input, such as an assertion, has no part in a value, and a copy keeps it.
    barred = subgraph.descendants(
        (n.name for n in subgraph if n.op_def.is_stateful or n.kind in ("Enter", "Switch")),
        by_controls=False,
    )
    cheap: set[str] = set()

    def is_cheap(node: Node) -> bool:
        if node.name in barred or node.name in cheap:
            return node.name in cheap
        sources = subgraph.ancestors([node.name], by_controls=False)
        read = {tensor for source in sources for tensor in source.inputs} & subgraph.feeds
        sent = sum(shapes.estimate(shapes[tensor].shape or ()) for tensor in read)
        if sent + sum(_operations(s, shapes) for s in sources) <= _OPERATIONS_IN_A_COLLECTIVE:
            # None of them costs more than all together, and each is asked about next.
            cheap.update(source.name for source in sources)
        return node.name in cheap

    return is_cheap


def _hides_products(node: Node) -> bool:
    if (
        not node.inputs
        or "Iterator" in node.op
        or not functions.calls_any(node.operation, node.op_def)
    ):
        return False
    called = functions.called_by(node.operation.node_def, node.operation.graph).values()
    return any(inner.op in HEAVY for function in called for inner in function.node_def)


def _operations(node: Node, shapes: Shapes) -> float:
    if node.kind in ops.FREE:
        return 0.0
    signature = shapes.signatures[node.name]
    if signature and signature.work:
        return 2 * shapes.estimate(signature.work)
    if any(word in node.op for word in ("GRU", "RNN")) or _hides_products(node):
        # As if each row of its first input met each weight in the others once.
        rows, *others = (shapes[tensor].shape or () for tensor in node.inputs)
        return 2 * shapes.estimate(rows[:-1]) * max(map(shapes.estimate, [(), *others]))
    # A lookup or a sparse update touches only some rows of its table.
    sparse = any(word in node.op for word in ("Gather", "Scatter", "Sparse"))
    if "Gather" in node.op:
        tensors = node.outputs
    else:
        tensors = node.inputs[-1:] if sparse else node.inputs + node.outputs
    return max((shapes.estimate(shapes[tensor].shape or ()) for tensor in tensors), default=0.0)

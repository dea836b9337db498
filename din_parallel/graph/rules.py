"""How one op runs on tensors that are not whole. An op that no rule fits gets whole inputs."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from din_parallel.graph import dims, ops
from din_parallel.graph.dims import Dim, Product
from din_parallel.graph.layouts import (
    IN_SEQUENCE,
    SUMMED,
    UNIFORM,
    WHOLE,
    Layout,
    Order,
    Partial,
    Rows,
    Sizes,
    serves_as,
    sizes_at,
)
from din_parallel.graph.signatures import HEAVY, Signature
from din_parallel.graph.subgraph import Node
from din_parallel.graph.values import Info


class Site(NamedTuple):
    """An op, and all that its rule may look at."""

    node: Node
    signature: Signature | None
    inputs: Sequence[Info]
    outputs: Sequence[Info]
    layouts: Sequence[Layout]
    batch_size: Dim
    feed_sizes: Mapping[Product, int]
    in_loop: bool
    # For each input: whether no other op needs its elements.
    sole_user: Sequence[bool]


class Decision(NamedTuple):
    """The layouts that an op's inputs must be brought into, and those that its outputs have."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    # The decision holds only for feeds that make this an integer.
    integer: Dim = 1


def padded(node: Node, inputs: Sequence[Layout] = (), outputs: Sequence[Layout] = ()) -> Decision:
    """A decision in which whatever is not mentioned is whole."""
    return Decision(
        [*inputs, *[WHOLE] * (len(node.inputs) - len(inputs))],
        [*outputs, *[WHOLE] * (len(node.outputs) - len(outputs))],
    )


def decide(site: Site) -> Decision:
    for rule in (_measure, _forward, _stay_partial, _reshape, _stack, _scatter, _by_signature):
        decision = rule(site)
        if decision:
            return decision
    return padded(site.node)


def common_layout(layouts: Sequence[Layout], infos: Sequence[Info]) -> Layout:
    """A layout for a tensor that may be any of several."""
    if len(set(layouts)) == 1:
        return _with_all_origins(layouts[0], layouts)
    parted = [layout for layout in layouts if layout != WHOLE]
    best = max(parted, key=lambda layout: getattr(layout, "order", None) != UNIFORM)
    if not all(serves_as(layout, best) for layout in parted):
        return WHOLE
    if isinstance(best, Rows):
        # A whole tensor can be cut to match only if it is as long.
        if len({info.shape and info.shape[best.axis : best.axis + 1] for info in infos}) > 1:
            return WHOLE
        return Rows(best.axis) if best.order == UNIFORM else _with_all_origins(best, parted)
    return best if best == SUMMED else WHOLE


def _with_all_origins(layout: Layout, sources: Sequence[Layout]) -> Layout:
    if not isinstance(layout, Rows):
        return layout
    alike = [s.origins for s in sources if isinstance(s, Rows) and s.order == layout.order]
    return Rows(layout.axis, layout.order, frozenset().union(*alike))


def _measure(site: Site) -> Decision | None:
    if site.node.op in ("OnesLike", "ZerosLike") and not isinstance(site.layouts[0], Rows):
        return Decision(site.layouts, [WHOLE])
    if site.node.op not in ops.MEASURING:
        return None
    outputs: list[Layout] = []
    for layout, info in zip(site.layouts, site.inputs):
        if not isinstance(layout, Rows) or site.node.op == "Rank":
            outputs.append(WHOLE)
        elif site.node.op == "Size":
            outputs.append(sizes_at(0, 1))
        elif info.shape is None:
            return None
        else:
            outputs.append(sizes_at(layout.axis, len(info.shape)))
    return Decision(site.layouts, outputs)


def _may_stay_partial(site: Site, index: int) -> bool:
    # Outside loops, summing a tensor once is better than summing what each of its users makes.
    return site.layouts[index] == SUMMED and (site.in_loop or site.sole_user[index])


def _forward(site: Site) -> Decision | None:
    node = site.node
    if node.kind == "Merge":
        layout = common_layout(site.layouts, site.inputs)
        return padded(node, [layout] * len(node.inputs), [layout])
    if node.kind not in ops.FORWARDING and node.op != "EnsureShape":
        return None
    layout = site.layouts[0]
    if isinstance(layout, Partial) and not _may_stay_partial(site, 0):
        return None
    return padded(node, [layout], [layout] * len(node.outputs))


def _stay_partial(site: Site) -> Decision | None:
    """Put off a sum over the ranks, to get out of a loop or to do several as one."""
    node = site.node
    partial = [index for index, layout in enumerate(site.layouts) if layout == SUMMED]
    if not partial or not all(_may_stay_partial(site, index) for index in partial):
        return None
    if any(isinstance(layout, Rows) for layout in site.layouts):
        return None
    if node.op in ops.LINEAR and partial == [0]:
        return padded(node, [SUMMED], [SUMMED])
    same_shapes = len({info.shape for info in site.inputs}) == 1
    if node.op in ops.ADDING and (site.in_loop or same_shapes):
        return Decision([SUMMED] * len(node.inputs), [SUMMED])
    scales = (node.op == "Mul" and len(partial) == 1) or (node.op == "RealDiv" and partial == [0])
    if scales and site.in_loop:
        return Decision([SUMMED if i in partial else WHOLE for i in range(2)], [SUMMED])
    return None


def _reshape(site: Site) -> Decision | None:
    if site.node.op != "Reshape" or not isinstance(site.layouts[0], Rows):
        return None
    rows = site.layouts[0]
    before, after, asked = site.inputs[0].shape, site.outputs[0].shape, site.inputs[1].value
    if before is None or after is None or asked is None:
        return None
    leading = dims.product(before[: rows.axis])
    for axis, size in enumerate(after):
        # Whatever came before the rows in memory must come before them still.
        leading_after = dims.product(after[:axis])
        each_row: Dim | None = 1
        if leading_after == leading and size == before[rows.axis]:
            result = rows.on(axis)
        else:
            blocks = _blocks_after_reshape(rows, leading, leading_after)
            each_row = blocks and dims.ratio(size, dims.product([blocks, site.batch_size]))
            if not blocks or not each_row or not dims.is_integer(each_row, site.feed_sizes):
                continue
            result = _ordered(site.node, axis, ((blocks, None),), [rows])
        shape = WHOLE if asked[axis] == -1 else sizes_at(axis, len(after))
        return Decision([rows, shape], [result], each_row or 1)
    return None


def _blocks_after_reshape(rows: Rows, leading: Dim, leading_after: Dim) -> Dim | None:
    order = rows.order or IN_SEQUENCE
    if len(order) > 1:
        return None
    return dims.quotient(dims.product([leading, order[0][0]]), leading_after)


def _ordered(node: Node, axis: int, order: Order, sources: Sequence[Rows]) -> Rows:
    if order == IN_SEQUENCE:
        return Rows(axis)
    return Rows(axis, order, frozenset([node.name]).union(*(rows.origins for rows in sources)))


def _stack(site: Site) -> Decision | None:
    """Concatenation along the batch axis, as in the sparse gradient of a table used twice."""
    if site.node.op != "ConcatV2" or site.signature is None:
        return None
    (axis,) = (i for i, label in enumerate(site.signature.inputs[0]) if not isinstance(label, str))
    parts = [layout for layout in site.layouts if isinstance(layout, Rows) and layout.axis == axis]
    if len(parts) != len(site.layouts) - 1:
        return None
    blocks: list[tuple[Dim, Dim | None]] = []
    for rows, info in zip(parts, site.inputs):
        for count, size in rows.order or IN_SEQUENCE:
            size = size or dims.ratio((info.shape or ())[axis], count)
            joined = blocks and blocks[-1][1] == size and dims.total([blocks[-1][0], count])
            if joined:
                blocks[-1] = (joined, size)
            else:
                blocks.append((count, size))
    order = tuple(blocks) if len(blocks) > 1 else ((blocks[0][0], None),)
    return padded(site.node, parts, [_ordered(site.node, axis, order, parts)])


def _scatter(site: Site) -> Decision | None:
    """An update that adds rows to a variable. `rewrite` has the ranks exchange them."""
    if site.node.op not in ops.ADDING_SCATTERS:
        return None
    indices, updates = site.layouts[1:]
    shapes = site.inputs[1].shape, site.inputs[2].shape
    if site.in_loop or not isinstance(indices, Rows) or not isinstance(updates, Rows):
        return None
    if not serves_as(updates, indices) or shapes[0] is None or shapes[1] is None:
        return None
    return padded(site.node, [WHOLE, indices, indices])


def _by_signature(site: Site) -> Decision | None:
    signature = site.signature
    if signature is None:
        return None
    choice = _label_to_split(site, signature)
    if choice is None:
        return None
    label, rows = choice
    inputs: list[Layout] = [WHOLE] * len(site.layouts)
    for index, axes in enumerate(signature.inputs):
        if label in axes:
            inputs[index] = rows.on(list(axes).index(label))
    for index, axes in signature.sizes.items():
        if label in axes:
            inputs[index] = Sizes(tuple(axis == label for axis in axes))
    # `rewrite` weighs a mean by the rank's share of the rows, which leaves a sum.
    reduced = SUMMED if signature.reduction == "Mean" else Partial(signature.reduction or "")
    outputs: list[Layout] = [
        rows.on(list(axes).index(label)) if label in axes else reduced for axes in signature.outputs
    ]
    return Decision(inputs, outputs)


def _label_to_split(site: Site, signature: Signature) -> tuple[str, Rows] | None:
    def can_split(label: object) -> bool:
        kept = all(label in axes for axes in signature.outputs)
        return isinstance(label, str) and (kept or signature.reduction is not None)

    def holders(label: str) -> list[Layout]:
        return [layout for axes, layout in zip(signature.inputs, site.layouts) if label in axes]

    offers = [
        (str(axes[layout.axis]), layout, len(axes))
        for axes, layout in zip(signature.inputs, site.layouts)
        if isinstance(layout, Rows) and layout.axis < len(axes) and can_split(axes[layout.axis])
    ]
    if offers:
        label, rows, _ = max(offers, key=lambda offer: (offer[1].order != UNIFORM, offer[2]))
        agreeing = [layout for name, layout, _ in offers if name == label]
        if rows.order == UNIFORM and len(agreeing) < len(holders(label)):
            return label, Rows(rows.axis)
        origins = frozenset().union(*(r.origins for r in agreeing if r.order == rows.order))
        return label, Rows(rows.axis, rows.order, origins)
    # No input is split, but the op makes rows, or is worth cutting its inputs for.
    for label, size in signature.label_sizes(site.inputs).items():
        if dims.has_batch(size) and dims.quotient(size or 0, dims.BATCH) and can_split(label):
            if not holders(label):
                return label, Rows(0, UNIFORM, frozenset([site.node.name]))
            if site.node.op in HEAVY and all(layout == WHOLE for layout in holders(label)):
                return label, Rows(0)
    return None

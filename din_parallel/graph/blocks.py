"""Rules for the ops that fold other axes into the batch axis, or take them out of it again."""

from __future__ import annotations

from typing import Sequence

from din_parallel.graph import dims, ops
from din_parallel.graph.dims import Dim
from din_parallel.graph.layouts import IN_SEQUENCE, SUMMED, WHOLE, Order, Rows, Sizes, sizes_at
from din_parallel.graph.site import Decision, Site, padded
from din_parallel.graph.subgraph import Node
from din_parallel.graph.values import Unknown, constants, shape_of, slice_spec, value_of


@ops.handles("layout", "Reshape")
def _reshape(site: Site) -> Decision | None:
    if not isinstance(site.layouts[0], Rows):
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


@ops.handles("layout", "ConcatV2")
def _stack(site: Site) -> Decision | None:
    """Concatenation along the batch axis, as of attention heads, or of a table's gradients."""
    if site.signature is None:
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


def _even_blocks(site: Site, index: int) -> tuple[Rows, Dim]:
    """An input whose rows are in blocks of one size, and that size."""
    rows, shape = site.layouts[index], site.inputs[index].shape
    if not isinstance(rows, Rows) or len(rows.order) != 1 or shape is None:
        raise Unknown
    size = dims.ratio(shape[rows.axis], rows.order[0][0])
    if not size:
        raise Unknown
    return rows, size


def _some_blocks(site: Site, rows: Rows, block: Dim, length: Dim) -> Rows:
    count = dims.quotient(length, block)
    if not count or (isinstance(count, int) and count < 0):
        raise Unknown
    return _ordered(site.node, rows.axis, ((count, None),), [rows])


@ops.handles("layout", "Split SplitV")
def _split(site: Site) -> Decision | None:
    evenly = len(site.inputs) == 2  # It is given no lengths.
    rows, block = _even_blocks(site, int(evenly))
    shape = site.inputs[int(evenly)].shape or ()
    if constants(site.inputs[0 if evenly else 2])[0] % len(shape) != rows.axis:
        return None
    count = len(site.outputs)
    each = dims.ratio(shape[rows.axis], count) or 0
    lengths = [each] * count if evenly else value_of(site.inputs[1])
    parts = [_some_blocks(site, rows, block, length) for length in lengths]
    return padded(site.node, [WHOLE, rows] if evenly else [rows, Sizes((True,) * count)], parts)


@ops.handles("layout", "Slice")
def _slice(site: Site) -> Decision | None:
    """The gradient of a concatenation."""
    rows, block = _even_blocks(site, 0)
    begin, size = map(value_of, site.inputs[1:])
    takes_all = size[rows.axis] == shape_of(site.inputs[0])[rows.axis]
    if takes_all or dims.quotient(begin[rows.axis], block) is None:
        return None
    bounds = sizes_at(rows.axis, len(begin))
    return Decision([rows, bounds, bounds], [_some_blocks(site, rows, block, size[rows.axis])])


@ops.handles("layout", "Tile")
def _tile(site: Site) -> Decision | None:
    rows, _ = _even_blocks(site, 0)
    times = value_of(site.inputs[1])[rows.axis]
    if times in (0, 1) or dims.has_batch(times):
        return None
    order = ((dims.product([times, rows.order[0][0]]), None),)
    return padded(site.node, [rows], [_ordered(site.node, rows.axis, order, [rows])])


@ops.handles("layout", "BatchToSpaceND SpaceToBatchND")
def _dilation(site: Site) -> Decision | None:
    """A dilated convolution folds offsets into the batch axis, and out of it again."""
    rows, block = _even_blocks(site, 0)
    if rows.axis:
        return None
    return padded(
        site.node, [rows], [_some_blocks(site, rows, block, shape_of(site.outputs[0])[0])]
    )


@ops.handles("layout", "StridedSlice")
def _first_row(site: Site) -> Decision | None:
    """`x[0]` and `x[:1]`. `rewrite` has the other ranks give zeros."""
    rows, _ = _even_blocks(site, 0)
    spec = slice_spec(site.node, *site.inputs[1:])[: rows.axis + 1]
    if len(spec) <= rows.axis or None in spec or ... in spec:
        return None
    first = spec[-1] in (0, slice(None, 1, 1), slice(0, 1, 1))
    return (
        padded(site.node, [rows], [SUMMED]) if first and site.node.attr("T").is_floating else None
    )

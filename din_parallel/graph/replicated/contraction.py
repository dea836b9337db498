"""Which ops combine the rows of a batch."""

from __future__ import annotations

from typing import Sequence

from din_parallel.graph import dims
from din_parallel.graph.dims import Dim, Shape
from din_parallel.graph.replicated.rows import LIKELY, NO, SURE, certainty, is_fixed
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.signatures.arithmetic import PRODUCTS
from din_parallel.graph.subgraph import Node, Subgraph, producer_name

_REDUCING = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
_SUMMING = {
    *PRODUCTS,
    *("Bincount", "HistogramFixedWidth", "L2Loss", "ScatterNd", "SparseTensorDenseAdd"),
    "UnsortedSegmentSum",
}
# These keep the shape, so only their signatures show which axis they work along.
_MIXING = ("Cumprod", "Cumsum", "LogSoftmax", "ReverseV2", "Softmax", "TopKV2")
_CUTTING = ("Slice", "Split", "SplitV", "StridedSlice")
_JOINING = ("ConcatV2", "Pack", "TensorArrayConcatV3", "TensorArrayGatherV3")
_SELECTING = ("DynamicPartition", "Unique", "Where")

GROUPS = "takes the rows of a batch in groups or by their positions"
_MIXES = "lets the rows of a batch see each other"


class Contractions:
    """Shapes follow the batch size as a symbol. Where they lose it, sizes are the evidence."""

    def __init__(self, subgraph: Subgraph, shapes: Shapes, rows: int | None) -> None:
        self._subgraph = subgraph
        self._shapes = shapes
        self._rows = rows
        # Symbols that stand for a number of rows, though they are not known to.
        self._lost: set[str] = set()

    def is_of_one_row(self, node: Node, sources: Sequence[str], theirs: Sequence[bool]) -> bool:
        """Given that of each of its `sources`."""
        result = self._shapes[node.outputs[0]].shape or ()
        if not sources or node.op in _JOINING or self._certainty(result) == SURE:
            return False
        if node.op == "TensorArrayReadV3":
            length = self._shapes.length(self._shapes[node.inputs[0]].cell)
            return dims.has_batch(length) or all(theirs)
        source = self._shapes[sources[0]].shape or ()
        picks = node.op in ("GatherV2", "StridedSlice", "Unpack") and len(result) < len(source)
        return all(theirs) or (picks and dims.BATCH in source)

    def of(
        self, node: Node, sources: Sequence[str], one_row: bool
    ) -> tuple[str | None, str | None]:
        """How the op reduces the rows of `sources`, if at all, and why that may be inexact."""
        result = self._shapes[node.outputs[0]].shape
        source = self._shapes[sources[0]].shape if sources else None
        if result is None or not sources or one_row:
            return None, None
        kept = self._certainty(result)
        mixing = self._mixing(node, sources, source or (), result)
        if mixing or (is_fixed(source) and self._certainty(source or ()) == NO):
            return None, mixing
        if node.op in _SUMMING:
            followed = self._certainty(source or ()) == SURE and is_fixed(result)
            return ("Sum" if kept == NO or (followed and node.op in PRODUCTS) else None), None
        if node.op not in _REDUCING:
            return None, None
        if node.op == "Prod" and not self._subgraph.dtype(node.outputs[0]).is_floating:
            return (None if result else node.op), None  # Of a sparse matrix's shape.
        doubt = None
        if result and self._certainty(source or ()) == SURE:
            if kept == SURE:
                return None, None
        elif result and kept != NO:
            if not source or not self._takes_first_axis(node, source):
                return None, None
            if kept == LIKELY:
                doubt = "is taken to reduce over the batch, though the graph does not show that"
        if node.op == "Prod":
            doubt = "multiplies the rows of the batch"
        elif node.op == "Mean" and self._is_selection(source or ()):
            doubt = "averages a selection of the batch, as a masked mean does"
        return node.op, doubt

    def may_have_rows(self, tensor: str) -> bool:
        shape = self._shapes[tensor].shape
        return shape is None or self._certainty(shape) != NO

    def elements(self, tensor: str) -> float:
        """In a full batch. Zero unless the graph has that number built in."""
        static = self._subgraph.static_shape(tensor)
        sizes = self._shapes[tensor].shape if static is None or None in static else static
        count = sizes and dims.evaluated(dims.product(sizes), {dims.BATCH: self._rows or 0})  # type: ignore[arg-type]
        return count if isinstance(count, int) else 0

    def measured(self, shape: Shape | None) -> None:
        """Note that a tensor with rows has had its shape read."""
        if shape and self._certainty(shape) != SURE:
            self._lost.update(dims.symbols_in(shape[0]))

    def counts_rows(self, node: Node, of_data: bool) -> bool | None:
        """Whether an integer computed from shapes grows with the batch. None if not followed."""
        value = self._shapes[node.outputs[0]].value
        if value is None or of_data or not node.rule.value:
            return None
        symbols = {name for size in value for name in dims.symbols_in(size)}
        if any(map(dims.has_batch, value)) or symbols & self._lost:
            return True
        return None if any(dims.source_of(name)[2] for name in symbols) else False

    def _mixing(
        self, node: Node, sources: Sequence[str], source: Shape, result: Shape
    ) -> str | None:
        """Why the op's result for a row depends on the other rows, if it does."""
        if sum(map(dims.has_batch, result)) > 1:
            return _MIXES
        if node.op == "Reshape" and any(map(_is_part_of_batch, result)):
            return GROUPS
        if sources[0] != node.inputs[node.op == "Split"] or dims.BATCH not in source:
            return None
        if node.op in _CUTTING and not any(map(dims.has_batch, result)):
            return GROUPS if self._works_along_rows(node, source) else None
        if node.op in ("GatherV2", "Roll"):
            axes = self._shapes[node.inputs[2]].value or ()
            along_rows = any(isinstance(a, int) and source[a] == dims.BATCH for a in axes)
            return _MIXES if along_rows and not self._is_selection(result) else None
        if node.op == "UniqueWithCounts" or (
            node.op in _MIXING and self._works_along_rows(node, source)
        ):
            return _MIXES
        return None

    def _certainty(self, shape: Sequence[Dim]) -> int:
        found = (certainty(size, self._rows, self._subgraph.feeds) for size in shape)
        return max(found, default=NO)

    def _takes_first_axis(self, node: Node, source: Shape) -> bool:
        axes = self._shapes[node.inputs[1]].value or ()
        return self._certainty(source[:1]) != NO and any(a in (0, -len(source)) for a in axes)

    def _works_along_rows(self, node: Node, source: Shape) -> bool:
        signature = self._shapes.signatures[node.name]
        axes = signature.inputs[0] if signature and signature.inputs else ()
        return any(dims.has_batch(size) and not isinstance(a, str) for size, a in zip(source, axes))

    def _is_selection(self, shape: Shape) -> bool:
        origins = (dims.source_of(name)[0] for size in shape for name in dims.symbols_in(size))
        nodes = (self._subgraph.nodes.get(producer_name(tensor)) for tensor in origins)
        return any(node is not None and node.op in _SELECTING for node in nodes)


def _is_part_of_batch(size: Dim) -> bool:
    is_multiple = dims.quotient(size, dims.BATCH) is not None
    return dims.has_batch(size) and not dims.symbols_in(size) and not is_multiple

"""Where a rank's rows are: in the feeds of a step, and in the tensors that follow from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from din_parallel.graph import dims
from din_parallel.graph.batch import Batch, Feeds, candidate_batches, unsplit_batch
from din_parallel.graph.dims import Dim, Shape
from din_parallel.graph.subgraph import Subgraph

# How sure it is that an axis holds the rows.
NO, PERHAPS, LIKELY, SURE = range(4)


class RowCounter(NamedTuple):
    """A reading of the feeds that goes on working as their sizes change."""

    axes: dict[str, int]
    # The feeds that make up sparse matrices, and of those the ones that hold the shapes.
    sparse: frozenset[str]
    sparse_shapes: tuple[str, ...]

    def rows(self, feeds: Feeds) -> int | None:
        """None for a step that is fed no batch, as when the graph draws its own."""
        for name in self.sparse_shapes:
            return int(feeds[name][0])
        return next((feeds[name].shape[axis] for name, axis in self.axes.items()), None)

    def batch(self, subgraph: Subgraph, feeds: Feeds) -> Batch:
        return unsplit_batch(subgraph, feeds)._replace(axes=self.axes)


def find_rows(subgraph: Subgraph, feeds: Feeds) -> RowCounter:
    matrices = _sparse_matrices(subgraph, feeds)
    sparse = frozenset(name for matrix in matrices for name in matrix)
    dense = {name: value for name, value in feeds.items() if name not in sparse and value.ndim}
    options = sorted(
        candidate_batches(subgraph, dense), key=lambda batch: batch.baked_rows is not None
    )
    if options:
        rows = options[0].rows(dense)
        # A graph may have the size built into some of its inputs only.
        same = (batch.axes for batch in options if batch.rows(dense) == rows)
        axes = dict(options[0].axes)
        axes.update({name: a for name, a in max(same, key=len).items() if name not in axes})
    else:
        # A batch of one row that is built in, or one that is only fetched.
        axes = dict.fromkeys(dense, 0)
    shapes = tuple(matrix[2] for matrix in matrices if not axes)
    return RowCounter(axes, sparse, shapes)


def certainty(size: Dim, rows: int | None, feeds: frozenset[str]) -> int:
    if dims.has_batch(size):
        return SURE
    if not isinstance(size, int):
        # The other axes of a feed are such as the width of its padding.
        sources = {dims.source_of(name)[0] for name in dims.symbols_in(size)}
        return NO if sources <= feeds else LIKELY
    if rows is None:
        return PERHAPS if size > 1 else NO
    return LIKELY if size == rows else PERHAPS if size and not size % rows else NO


def is_fixed(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _sparse_matrices(subgraph: Subgraph, feeds: Feeds) -> list[tuple[str, str, str]]:
    """The indices, values and shape of each."""
    found = []
    for name, indices in feeds.items():
        operation = subgraph.graph.get_tensor_by_name(name).op
        if operation.type == "DeserializeSparse" and name.endswith(":0"):
            found.append((name, f"{operation.name}:1", f"{operation.name}:2"))
        elif operation.type == "Placeholder" and indices.dtype == np.int64 and indices.ndim == 2:
            count, rank = indices.shape
            values = [other for other, value in feeds.items() if value.shape == (count,)]
            bounds = [
                other
                for other, value in feeds.items()
                if value.shape == (rank,) and value.dtype == np.int64 and (indices < value).all()
            ]
            if count != rank and values and bounds:
                found += [(name, other, bounds[0]) for other in values]
    return [matrix for matrix in found if all(name in feeds for name in matrix)]

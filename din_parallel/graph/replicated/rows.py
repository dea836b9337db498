"""Where a rank's rows are in the feeds of a step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from din_parallel.graph.batch import Batch, Feeds, unsplit_batch
from din_parallel.graph.ops import rule_of
from din_parallel.graph.subgraph import Subgraph


class RowCounter(NamedTuple):
    """Reads the feeds as a batch, in a way that goes on working as their sizes change."""

    axes: dict[str, int]
    # The feeds that make up sparse matrices, and of those the ones that hold the shapes.
    sparse: frozenset[str]
    sparse_shapes: tuple[str, ...]

    def rows(self, feeds: Feeds) -> int | None:
        """Return None for a step that is fed no batch, as when the graph draws its own."""
        for name in self.sparse_shapes:
            return int(feeds[name][0])
        return next((feeds[name].shape[axis] for name, axis in self.axes.items()), None)

    def batch(self, subgraph: Subgraph, feeds: Feeds) -> Batch:
        return unsplit_batch(subgraph, feeds)._replace(axes=self.axes)


def find_rows(subgraph: Subgraph, feeds: Feeds) -> RowCounter:
    return row_counters(subgraph, feeds)[0]


def row_counters(subgraph: Subgraph, feeds: Feeds) -> list[RowCounter]:
    """Return the ways to count rows that fit the most feeds, with the first axis first."""
    matrices = _sparse_matrices(subgraph, feeds)
    sparse = frozenset(name for matrix in matrices for name in matrix)
    # Time-major feeds have their rows on axis 1.
    leading = {n: v.shape[:2] for n, v in sorted(feeds.items()) if v.ndim and n not in sparse}
    if not leading:
        return [RowCounter({}, sparse, tuple(matrix[2] for matrix in matrices))]
    # A feed of a fixed shape may be a table or a list of weights.
    voters = [n for n in leading if None in (subgraph.static_shape(n) or [None])] or list(leading)
    candidates = {(axis, size) for name in voters for axis, size in enumerate(leading[name])}
    votes = {pair: sum(pair[1] in leading[name] for name in voters) for pair in candidates}

    def counter(axis: int, rows: int) -> RowCounter:
        axes = {
            name: axis if sizes[axis : axis + 1] == (rows,) else sizes.index(rows)
            for name, sizes in leading.items()
            if rows in sizes and (name in voters or sizes[0] == rows)
        }
        # The rows are counted in the first, which must not match by chance.
        order = sorted(axes, key=lambda name: (name not in voters, axes[name] != axis))
        return RowCounter({name: axes[name] for name in order}, sparse, ())

    best = (pair for pair in candidates if votes[pair] == max(votes.values()))
    return [counter(*pair) for pair in sorted(best, key=lambda pair: (pair[0], -pair[1]))]


def _sparse_matrices(subgraph: Subgraph, feeds: Feeds) -> list[tuple[str, str, str]]:
    """The indices, values and shape of each."""
    found = []
    for name, indices in feeds.items():
        operation = subgraph.graph.get_tensor_by_name(name).op
        rule = rule_of(operation.type)
        if rule.unpacks_sparse and name.endswith(":0"):
            found.append((name, f"{operation.name}:1", f"{operation.name}:2"))
        elif rule.placeholder and indices.dtype == np.int64 and indices.ndim == 2:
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

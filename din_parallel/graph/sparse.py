"""Exchanges the rows of a sparse update, in whichever form is smaller."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from din_parallel.graph.builder import Builder, Output
from din_parallel.graph.exchange import Exchange
from din_parallel.graph.flow import Guard


def exchange_rows(
    build: Builder,
    exchange: Exchange,
    indices: Output,
    rows: Output,
    index_rank: int,
    dense_shape: list[int] | None,
    guard: Guard,
) -> tuple[Output, Output]:
    """Indices and rows that add up to the same update as all the ranks' together.

    With the variable's `dense_shape`, they travel as a sum of that shape.
    """
    index_type = indices.dtype
    flat = build.op("Reshape", indices, [-1])
    row_shape = build.op("Slice", build.shape(rows), [index_rank], [-1], Index=tf.int32)
    rows = build.op("Reshape", rows, build.concat([build.shape(flat), row_shape]))
    if dense_shape is not None:
        dense = build.op(
            "ScatterNd",
            build.op("ExpandDims", flat, 1),
            rows,
            build.constant(dense_shape, index_type),
            T=rows.dtype,
            Tindices=index_type,
        )
        everywhere = build.op("Range", 0, dense_shape[0], 1, T=None, Tidx=tf.int32)
        return build.cast(everywhere, index_type), exchange.sum(dense, guard)
    distinct = build.op("Unique", flat)
    merged = build.op(
        "UnsortedSegmentSum",
        rows,
        distinct.sibling(1, tf.int32),
        build.size_of_axis(distinct, 0),
        Tindices=tf.int32,
    )
    return exchange.join(distinct, 0, 1, guard), exchange.join(merged, 0, 1, guard)

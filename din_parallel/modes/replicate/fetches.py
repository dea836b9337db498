"""Makes what a step returns the same on all ranks, and true of the whole job."""

import functools
import zlib
from collections import Counter
from typing import Any, Dict, List, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.graph_internals import creation_order
from din_parallel.graph.batch import as_array
from din_parallel.graph.replicated.aggregation import COMBINED, EXTREMES, ROWS, SAME, SUM
from din_parallel.graph.replicated.analysis import Analysis


class Fetch(NamedTuple):
    position: int
    # Names may differ between ranks, once one has built ops of its own.
    key: str
    aggregation: str
    # For a summary: the aggregation of each tag that differs between ranks.
    tags: Dict[str, str]


def describe(analysis: Analysis) -> List[Fetch]:
    codes = _structures(analysis)
    seen: Counter = Counter()
    fetches = []
    graph, tensors = analysis.subgraph.graph, analysis.subgraph.fetches
    # Twins are told apart by the order in which they were built.
    order = sorted(
        enumerate(tensors), key=lambda pair: creation_order(graph.get_tensor_by_name(pair[1]).op)
    )
    for position, tensor in order:
        code = codes.get(tensor, 0)
        seen[code] += 1
        how = analysis.aggregations.of(tensor)
        fetches.append(Fetch(position, f"{code:x} {seen[code]}", how, _tags(analysis, tensor)))
    return fetches


def offer(fetches: Sequence[Fetch], values: Sequence[Any], first: bool) -> Dict[str, Any]:
    """Return what the other ranks need of this one's values. Rows stay the rank's own."""
    offered = {}
    for fetch in fetches:
        value, how = values[fetch.position], fetch.aggregation
        if how in COMBINED or (np.ndim(value) == 0 and (first or how != SAME)):
            offered[fetch.key] = value
    return offered


def combine(
    fetches: Sequence[Fetch],
    values: Sequence[Any],
    offers: Sequence[dict],
    weights: Sequence[float],
) -> List[Any]:
    """Return the job's values. One that not all ranks have fetched stays that of this rank."""
    result = list(values)
    for fetch in fetches:
        parts = [offered[fetch.key] for offered in offers if fetch.key in offered]
        if fetch.aggregation == SAME:
            result[fetch.position] = offers[0].get(fetch.key, values[fetch.position])
        elif len(parts) == len(offers) and len({np.shape(part) for part in parts}) == 1:
            if fetch.tags:
                result[fetch.position] = _summary(fetch.tags, parts, weights)
            else:
                result[fetch.position] = aggregate(fetch.aggregation, parts, weights)
    return result


def aggregate(how: str, parts: Sequence[Any], weights: Sequence[float]) -> Any:
    """Return the job's value, given each rank's. One that weighs nothing has had no rows."""
    counted = np.stack([as_array(part) for part, weight in zip(parts, weights) if weight])
    if how in EXTREMES:
        total = getattr(np, how.lower())(counted, 0)
    elif how == SUM:
        total = counted.sum(0)
    elif counted.dtype.kind == "f":
        total = np.tensordot([weight for weight in weights if weight], counted, 1)
    else:
        return counted[0]
    return np.asarray(total, counted.dtype)[()]


def _summary(tags: Dict[str, str], parts: Sequence[Any], weights: Sequence[float]) -> bytes:
    first, *others = (
        tf.Summary.FromString(as_array(part).item()) for part, w in zip(parts, weights) if w
    )
    by_tag = [{value.tag: value for value in other.value} for other in others]
    for value in first.value:
        theirs = [known[value.tag] for known in by_tag if value.tag in known]
        if value.tag not in tags or len(theirs) < len(others):
            continue
        if value.HasField("simple_value"):
            numbers = [entry.simple_value for entry in (value, *theirs)]
            value.simple_value = float(
                aggregate(tags[value.tag], numbers, [*filter(None, weights)])
            )
        elif value.HasField("histo") and tags[value.tag] == ROWS:
            _join_histograms(value.histo, [entry.histo for entry in theirs])
    return bytes(first.SerializeToString())


def _join_histograms(first: Any, others: Sequence[Any]) -> None:
    """All have the same buckets, but leave out limits between empty ones."""
    parts = [first, *others]
    buckets: Counter = Counter()
    for part in parts:
        buckets.update(dict(zip(part.bucket_limit, part.bucket)))
    first.min, first.max = min(part.min for part in parts), max(part.max for part in parts)
    for field in ("num", "sum", "sum_squares"):
        setattr(first, field, sum(getattr(part, field) for part in parts))
    first.bucket_limit[:] = sorted(buckets)
    first.bucket[:] = [buckets[limit] for limit in sorted(buckets)]


def _tags(analysis: Analysis, tensor: str) -> Dict[str, str]:
    subgraph, tags = analysis.subgraph, {}
    pending = [tensor] if subgraph.dtype(tensor) == tf.string else []
    while pending:
        node = subgraph.producer(pending.pop())
        if node is None or not (node.rule.summary or node.rule.identity or node.rule.merges):
            continue
        if all(subgraph.dtype(source) == tf.string for source in node.inputs):
            pending += node.inputs
        elif len(node.inputs) == 2:
            tag = tf.get_static_value(node.operation.inputs[0])
            how = analysis.aggregations.of(node.inputs[1], node.name)
            if tag is not None and np.ndim(tag) == 0 and how != SAME:
                tags[as_array(tag).item().decode()] = how
    return tags


def _structures(analysis: Analysis) -> Dict[str, int]:
    """Return for each tensor a checksum of how it is computed."""
    codes: Dict[str, int] = {}
    for block in analysis.flow.blocks:
        for node in block.nodes:
            what = node.name if node.rule.variable else node.op
            sources = [codes.get(t, 0) for t in analysis.flow.forward_inputs(node)]
            code = functools.partial(zlib.crc32, f"{what} {sources}".encode())
            codes.update((tensor, code(index)) for index, tensor in enumerate(node.outputs))
    return codes

"""Makes what a step returns the same on all ranks, and true of the whole job."""

import functools
import zlib
from collections import Counter
from typing import Any, Dict, List, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.variables import as_array
from din_parallel.graph import ops
from din_parallel.graph.replicated.spread import AVERAGE, COUNT, EXTREMES, ROWS, SAME
from din_parallel.graph.replicated.study import Study


class Fetch(NamedTuple):
    position: int
    # Names may differ between ranks, once one has built ops of its own.
    key: str
    form: str
    # For a summary: the form of each tag that differs between ranks.
    tags: Dict[str, str]


def describe(study: Study) -> List[Fetch]:
    codes = _structures(study)
    seen: Counter = Counter()
    fetches = []
    graph = study.subgraph.graph
    # Twins are told apart by the order in which they were built.
    order = sorted(enumerate(study.fetches), key=lambda f: graph.get_tensor_by_name(f[1]).op._id)
    for position, tensor in order:
        code = codes.get(tensor, 0)
        seen[code] += 1
        form = study.survey.seen(tensor).form
        fetches.append(Fetch(position, f"{code:x} {seen[code]}", form, _tags(study, tensor)))
    return fetches


def offer(fetches: Sequence[Fetch], values: Sequence[Any], first: bool) -> Dict[str, Any]:
    """What the other ranks need of this one's values. A tensor of rows stays the rank's own."""
    offered = {}
    for fetch in fetches:
        value = values[fetch.position]
        is_scalar = np.ndim(value) == 0
        if fetch.form in (AVERAGE, COUNT, *EXTREMES) or (
            is_scalar and (first or fetch.form != SAME)
        ):
            offered[fetch.key] = value
    return offered


def combine(
    fetches: Sequence[Fetch], values: Sequence[Any], offers: Sequence[dict], shares: Sequence[float]
) -> List[Any]:
    """A value that not all ranks have fetched stays an estimate from this rank's rows."""
    result = list(values)
    for fetch in fetches:
        parts = [offered[fetch.key] for offered in offers if fetch.key in offered]
        if fetch.form == SAME:
            result[fetch.position] = offers[0].get(fetch.key, values[fetch.position])
        elif len(parts) == len(offers) and len({np.shape(part) for part in parts}) == 1:
            if fetch.tags:
                result[fetch.position] = _summary(fetch.tags, parts, shares)
            else:
                result[fetch.position] = _combined(fetch.form, parts, shares)
    return result


def _combined(form: str, parts: Sequence[Any], shares: Sequence[float]) -> Any:
    stacked = np.stack([as_array(part) for part in parts])
    if form in EXTREMES:
        total = getattr(np, form.lower())(stacked, 0)
    elif form == COUNT:
        total = stacked.sum(0)
    elif stacked.dtype.kind == "f" and form in (AVERAGE, ROWS):
        total = np.tensordot(shares, stacked, 1)
    else:
        return parts[0]
    return np.asarray(total, stacked.dtype)[()]


def _summary(tags: Dict[str, str], parts: Sequence[Any], shares: Sequence[float]) -> bytes:
    first, *others = (tf.Summary.FromString(as_array(part).item()) for part in parts)
    by_tag = [{value.tag: value for value in other.value} for other in others]
    for value in first.value:
        theirs = [known[value.tag] for known in by_tag if value.tag in known]
        if value.tag not in tags or len(theirs) < len(others):
            continue
        if value.HasField("simple_value"):
            numbers = [entry.simple_value for entry in (value, *theirs)]
            value.simple_value = float(_combined(tags[value.tag], numbers, shares))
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


def _tags(study: Study, tensor: str) -> Dict[str, str]:
    subgraph, tags = study.subgraph, {}
    pending = [tensor] if subgraph.dtype(tensor) == tf.string else []
    while pending:
        node = subgraph.producer(pending.pop())
        if node and node.op in ("HistogramSummary", "ScalarSummary"):
            tag = tf.get_static_value(node.operation.inputs[0])
            form = study.survey.seen(node.inputs[1], node.name).form
            if tag is not None and np.ndim(tag) == 0 and form != SAME:
                tags[as_array(tag).item().decode()] = form
        elif node and node.op in ("Identity", "Merge", "MergeSummary"):
            pending += node.inputs
    return tags


def _structures(study: Study) -> Dict[str, int]:
    """For each tensor, a code of how it is computed."""
    codes: Dict[str, int] = {}
    for block in study.flow.blocks:
        for node in block.nodes:
            what = node.name if node.op in ops.VARIABLES else node.op
            sources = [codes.get(t, 0) for t in study.flow.forward_inputs(node)]
            code = functools.partial(zlib.crc32, f"{what} {sources}".encode())
            codes.update((tensor, code(index)) for index, tensor in enumerate(node.outputs))
    return codes

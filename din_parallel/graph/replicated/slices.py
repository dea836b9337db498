"""What a sparse gradient is made of, and whether its rows may be merged before they travel."""

from __future__ import annotations

import re
from typing import NamedTuple

from din_parallel.compat.marks import Derivation, Gradient
from din_parallel.graph import ops
from din_parallel.graph.replicated.spread import SAME
from din_parallel.graph.replicated.survey import Survey
from din_parallel.graph.subgraph import Node, Subgraph

# What one device would have in place of the ranks' parts. It matters, because
# `clip_by_global_norm` takes the norm of the rows as they are, with their duplicates.
ONCE = "the part itself, which all ranks have alike"
ADDED = "their sum, row by row"
MERGED = "one row for each index"
JOINED = "all their rows"

_DISTINCT = re.compile("Range$|Unique|SparseSegment.*GradV2")
_RENAMING = ("Cast", "ExpandDims", "Identity", "Reshape")


class Part(NamedTuple):
    indices: str
    values: str
    becomes: str


class Slices(NamedTuple):
    parts: list[Part]
    # The `L2Loss` ops that take its norm.
    norms: list[str]
    # Whether all other uses only add its rows up.
    may_merge: bool


def study_slices(
    subgraph: Subgraph, survey: Survey, derivation: Derivation, gradient: Gradient, vital: set[str]
) -> Slices:
    """Ops that are not `vital` serve summaries, which must not change what travels."""

    def split(indices: str, values: str) -> list[Part]:
        sources = [subgraph.producer(tensor) for tensor in (indices, values)]
        joins = [n for n in sources if n and n.op == "ConcatV2" and n.name in derivation.made]
        if len(joins) == 2 and len(joins[0].inputs) == len(joins[1].inputs):
            pairs = zip(joins[0].inputs[:-1], joins[1].inputs[:-1])
            return [part for pair in pairs for part in split(*pair)]
        return [Part(indices, values, _becomes(subgraph, survey, indices, values))]

    assert gradient.indices
    norms: list[str] = []
    may_merge = not {gradient.values, gradient.indices} & set(subgraph.fetches)
    pending = [(gradient.values, True)]
    while pending:
        tensor, unchanged = pending.pop()
        may_merge &= tensor not in subgraph.fetches
        for user in subgraph.consumers[tensor]:
            if user.name in derivation.made:
                continue
            if user.op == "L2Loss" and unchanged:
                norms.append(user.name)
            elif _only_scales(subgraph, user, tensor):
                pending += [(t, unchanged and user.op == "Identity") for t in user.outputs]
            elif user.op not in (*ops.ADDING_SCATTERS, "UnsortedSegmentSum", "IsFinite"):
                may_merge &= user.name not in vital
    return Slices(split(gradient.indices, gradient.values), norms, may_merge)


def _only_scales(subgraph: Subgraph, user: Node, tensor: str) -> bool:
    if user.op in ("Cast", "CheckNumerics", "Identity", "Neg", "StopGradient", "Switch"):
        return True
    others = [subgraph.static_shape(other) for other in user.inputs if other != tensor]
    scales = user.op == "Mul" or (user.op == "RealDiv" and user.inputs[0] == tensor)
    return scales and others == [[]]


def _becomes(subgraph: Subgraph, survey: Survey, indices: str, values: str) -> str:
    origin = subgraph.producer(indices)
    while origin and origin.op in _RENAMING:
        origin = subgraph.producer(origin.inputs[0])
    op = origin.op if origin else ""
    if survey.own(indices).form == SAME and op not in ("BroadcastTo", "Tile"):
        return ONCE if survey.own(values).form == SAME else ADDED
    return MERGED if _DISTINCT.match(op) else JOINED

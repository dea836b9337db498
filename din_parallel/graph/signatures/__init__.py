"""Which axes of an op's inputs and outputs belong together: all that most ops need to be split."""

from __future__ import annotations

from typing import Sequence

from din_parallel.graph.signatures import arithmetic, arrays, layers
from din_parallel.graph.signatures.signature import Signature
from din_parallel.graph.subgraph import Node
from din_parallel.graph.values import Info, Unknown

__all__ = ["HEAVY", "Signature", "signature_of"]

_RULES = {**arithmetic.RULES, **arrays.RULES, **layers.RULES}
# The ops that most of a model's arithmetic is in.
HEAVY = frozenset(arithmetic.PRODUCTS) | frozenset(layers.CONVOLUTIONS)


def signature_of(node: Node, inputs: Sequence[Info]) -> Signature | None:
    if node.op not in _RULES:
        return None
    try:
        return _RULES[node.op](node, *inputs)
    # An axis out of range is for the op itself to report, when the step runs.
    except (Unknown, IndexError, ValueError):
        return None

"""Which axes of an op's inputs and outputs belong together: all that most ops need to be split."""

from __future__ import annotations

from typing import Sequence

from din_parallel.graph import functions, ops
from din_parallel.graph.signatures import arithmetic, arrays, layers
from din_parallel.graph.signatures.signature import Signature
from din_parallel.graph.subgraph import Node
from din_parallel.graph.values import Info, Unknown

__all__ = ["DENSE_HEAVY", "HEAVY", "Signature", "has_rule", "signature_of"]

_RULES = {**arithmetic.RULES, **arrays.RULES, **layers.RULES}
# The ops that most of a model's arithmetic is in.
DENSE_HEAVY = frozenset([*arithmetic.PRODUCTS, *layers.CONVOLUTIONS, *layers.RECURRENT])
HEAVY = DENSE_HEAVY | {ops.SPARSE_PRODUCT}


def has_rule(node: Node) -> bool:
    return node.op in _RULES or functions.is_elementwise(node.operation)


def signature_of(node: Node, inputs: Sequence[Info]) -> Signature | None:
    if not has_rule(node):
        return None
    try:
        return _RULES.get(node.op, arithmetic.elementwise_call)(node, *inputs)
    # An axis out of range is for the op itself to report, when the step runs.
    except (Unknown, IndexError, ValueError):
        return None

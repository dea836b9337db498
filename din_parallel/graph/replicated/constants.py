"""Finds the batch size among a graph's plain numbers.

At N times the batch, a script would have built other constants. The graph does not say which, so
every number that is taken for the batch size, or only looks like it, is told to the user.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Collection

import tensorflow.compat.v1 as tf

from din_parallel.graph.flow import Flow
from din_parallel.graph.replicated.spread import PER_RANK, TO_SHARE
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Node, Subgraph, producer_name

DIVIDING = ("Div", "DivNoNan", "FloorDiv", "RealDiv")
MULTIPLYING = ("Mul", "MulNoNan")
# A mean, half a mean, and a percentage.
_USUAL_MULTIPLES = (1, 2, 0.01)


class Constants:
    """`evaluate` gives the value of a scalar on this rank, if it can be had."""

    def __init__(
        self,
        subgraph: Subgraph,
        flow: Flow,
        shapes: Shapes,
        rows: int | None,
        evaluate: Callable[[str], float | None],
    ) -> None:
        # For each op: what its number was taken for.
        self.guesses: dict[str, str] = {}
        self._subgraph = subgraph
        self._flow = flow
        self._shapes = shapes
        self._rows = rows
        # Each call walks the graph, and one number may scale every gradient.
        self._evaluate = functools.lru_cache(maxsize=None)(evaluate)

    def number(self, tensor: str) -> float | None:
        node = self._subgraph.producer(tensor)
        while node and node.kind in ("Enter", "Identity", "Switch") and self._is_number(tensor):
            tensor = node.inputs[0]
            node = self._subgraph.producer(tensor)
        if not self._is_number(tensor):
            return None
        if node and node.op == "Const":
            return float(tf.make_ndarray(node.attr("value")))
        name = producer_name(tensor)
        return None if self._flow.frame(name) or self._flow.guard(name) else self._evaluate(tensor)

    def normalising(self, node: Node, operand: str, terms: Collection[float]) -> str | None:
        """The op's factor, if it divides by the batch size, or by the `terms` of a sum."""
        divisor = self._divisor(node, operand)
        if not self._rows or divisor is None:
            return None
        sources = self._subgraph.ancestors(self._subgraph.producers([operand]))
        inputs = {operand, *(tensor for source in sources for tensor in source.inputs)}
        is_fed = bool(inputs & self._subgraph.feeds)
        sizes = [*(self._rows * m for m in (_USUAL_MULTIPLES if terms else (1,))), *terms]
        # The first step's value of a fed count says little about the next.
        if is_fed and terms and node.op in DIVIDING:
            what = "a fed number, which is taken to count something in the rank's own batch"
        elif divisor != 1 and _is_among(divisor, sizes):
            what = f"{divisor:g}, which is taken to follow from the batch size"
        else:
            return None
        # TensorFlow's own losses count their elements, so these are no guess.
        if not any(source.op == "Sum" or "num_elements" in source.name for source in sources):
            guess = f"divides a sum over the batch by {what}, so the result counts as a mean"
            self.guesses[node.name] = guess
        return TO_SHARE if is_fed else PER_RANK

    def suspect(self, node: Node, operand: str, of_sum: bool) -> None:
        """Note a number that is left as it is, though it looks like the batch size."""
        number = self.number(operand)
        if not self._rows or self._rows < 3 or not number or not math.isfinite(number):
            return
        divisor = self._divisor(node, operand) or 0
        multiple = self._rows * round(divisor / self._rows) if of_sum else self._rows
        if _is_among(number, [self._rows]) or (divisor and _is_among(divisor, [multiple])):
            self.guesses.setdefault(
                node.name,
                f"uses the number {divisor if divisor > 1 else number:g}, which is taken not to "
                "follow from the batch size. If it does, use `tf.reduce_mean`, or read the size "
                "from the batch's shape",
            )

    def _is_number(self, tensor: str) -> bool:
        return self._shapes[tensor].shape == () and self._subgraph.dtype(tensor) != tf.string

    def _divisor(self, node: Node, operand: str) -> float | None:
        divides = node.op in DIVIDING and operand == node.inputs[1]
        number = self.number(operand) if divides or node.op in MULTIPLYING else None
        if not number or not math.isfinite(number):
            return None
        return number if divides else 1 / number


def _is_among(number: float, others: Collection[float]) -> bool:
    return any(math.isclose(number, other, rel_tol=1e-6) for other in others)

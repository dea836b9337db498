"""Finds the spread of every tensor of a step, and the ops that need scaling."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.compat.marks import Derivation
from din_parallel.graph import dims, ops
from din_parallel.graph.effects import computes_gradient
from din_parallel.graph.flow import Flow
from din_parallel.graph.replicated.contraction import Contractions
from din_parallel.graph.replicated.rows import is_fixed
from din_parallel.graph.replicated.spread import (
    ALIKE,
    AVERAGE,
    COUNT,
    DATA,
    EXTREMES,
    LOCAL,
    PER_RANK,
    ROWS,
    SAME,
    TO_JOB,
    TO_SHARE,
    Spread,
)
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Node, Subgraph, producer_name

_DIVIDING = ("Div", "DivNoNan", "FloorDiv", "RealDiv")
_MULTIPLYING = ("Mul", "MulNoNan")
_CARRYING = ops.FORWARDING | {"Cast", "CheckNumerics", "ExpandDims", "Reshape", "Squeeze"}
_LINEAR = {
    *_CARRYING,
    *ops.LINEAR,
    *ops.ADDING,
    *ops.GROWING,
    *ops.CELL_WRITERS,
    *ops.CELL_READERS,
    *("AccumulateNV2", "IdentityN", "Mean", "Merge"),
}
_PASSES_OVER_A_LOOP = 8

_MASKED = "divides by something that it counts in the batch, as a masked mean does"
_STATISTICS = "uses statistics of the batch"
_NONLINEAR = "is not linear in a sum or mean over the batch"


class Survey:
    """`evaluate` gives the value of a scalar that all ranks agree on, if it can be had."""

    def __init__(
        self,
        subgraph: Subgraph,
        flow: Flow,
        shapes: Shapes,
        derivations: Sequence[Derivation],
        fed_rows: set[str],
        rows: int | None,
        evaluate: Callable[[str], float | None],
    ) -> None:
        # For each op: what it is multiplied by, and why the job's result may differ there.
        self.scaled: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        # Ops that were taken to divide by the batch size, or not to, on a number alone.
        self.guesses: dict[str, str] = {}
        self._subgraph = subgraph
        self._flow = flow
        self._shapes = shapes
        self._rows = rows
        self._evaluate = evaluate
        self._contractions = Contractions(subgraph, shapes, rows)
        self._spreads = {name: DATA if name in fed_rows else ALIKE for name in subgraph.feeds}
        self._backward = {name for derivation in derivations for name in derivation.made}
        self._reduced = {
            tensor: derivation
            for derivation in derivations
            for gradient in derivation.gradients
            for tensor in (gradient.values, gradient.indices)
            if tensor and gradient.variable
        }
        losses = subgraph.producers(t for derivation in derivations for t in derivation.losses)
        self.in_loss = {node.name for node in subgraph.ancestry(losses)}
        # The number of elements in each sum over rows.
        self._terms: dict[str, float] = {}
        for block in flow.blocks:
            for _ in range(_PASSES_OVER_A_LOOP if block.loop else 1):
                if not any([self._visit(node) for node in block.nodes]):  # noqa: C419
                    break

    def own(self, tensor: str) -> Spread:
        """As the op that makes it leaves it, before any reduction."""
        return self._spreads.get(tensor, ALIKE)

    def seen(self, tensor: str, user: str | None = None) -> Spread:
        """As an op gets it, or else as it is fetched."""
        return ALIKE if self.is_reduced(tensor, user) else self.own(tensor)

    def is_reduced(self, tensor: str, user: str | None) -> bool:
        # The gradient of a bias may go on to serve the rest of the backward pass.
        return tensor in self._reduced and user not in self._reduced[tensor].made

    def divides_by_batch(self, tensor: str) -> bool:
        """Scale the op that makes these rows, if it divides them by the batch size."""
        node = self._subgraph.producer(tensor)
        return node is not None and self._normalises(node, ())

    def _visit(self, node: Node) -> bool:
        inputs = [self.seen(tensor, node.name) for tensor in node.inputs]
        spreads = [self._infer(node, inputs)] * len(node.outputs)
        if node.op in ("IdentityN", "ShapeN"):
            spreads = inputs if node.op == "IdentityN" else self._measure(node, inputs)
        elif node.op in ops.FUSED_NORMS and node.attr("is_training") and inputs[0].form == ROWS:
            self.doubts[node.name] = _STATISTICS
            spreads[1:3] = [Spread(AVERAGE, of_data=True)] * 2
        made = {t: s for t, s in zip(node.outputs, spreads) if t not in self._subgraph.feeds}
        changed = any(self._spreads.get(tensor) != spread for tensor, spread in made.items())
        self._spreads.update(made)
        return changed

    def _infer(self, node: Node, inputs: Sequence[Spread]) -> Spread:
        differing = [spread for spread in inputs if spread.form != SAME]
        if node.op in ops.MEASURING:
            return self._measure(node, inputs)[0]
        if node.name in self._backward or computes_gradient(node):
            local = differing or node.op == "StackPopV2"
            return DATA._replace(unreduced=True) if local else ALIKE
        if ops.is_sampler(node.op):
            return DATA if differing or self._draws_rows(node) else ALIKE
        if "PyFunc" in node.op and node.outputs and not differing:
            # It may be where the batch comes from.
            return DATA if self._draws_rows(node) else ALIKE
        if not differing or not node.outputs:
            return ALIKE
        if node.op in ("OnesLike", "ZerosLike"):
            return Spread(ROWS) if inputs[0].form == ROWS else ALIKE
        if node.kind == "Switch":
            # However the predicate came about, it leaves the data as they are.
            return inputs[0] if inputs[0].form != SAME else Spread(LOCAL)
        if any(spread.form == ROWS for spread in inputs) or self._makes_rows(node, inputs):
            return self._over_rows(node, inputs)
        return self._without_rows(node, inputs)

    def _measure(self, node: Node, inputs: Sequence[Spread]) -> list[Spread]:
        spreads = []
        for tensor, spread in zip(node.inputs, inputs):
            shape = self._shapes[tensor].shape
            if spread.form == SAME or is_fixed(shape) or node.op == "Rank":
                spreads.append(ALIKE)
            elif spread.form == ROWS:
                self._contractions.measured(shape)
                spreads.append(Spread(COUNT if node.op == "Size" else LOCAL, degree=1))
            else:
                spreads.append(Spread(LOCAL))
        return spreads

    def _draws_rows(self, node: Node) -> bool:
        """Noise on weights or gradients must agree on all ranks."""
        serves_model = node.name in self.in_loss
        return serves_model and self._contractions.may_have_rows(node.outputs[0])

    def _makes_rows(self, node: Node, inputs: Sequence[Spread]) -> bool:
        shape = self._shapes[node.outputs[0]].shape
        if any(spread.form == AVERAGE for spread in inputs):
            return any(map(dims.has_batch, shape or ()))
        return node.op in ("BroadcastTo", "Fill", "Range", "Tile") and not is_fixed(shape)

    def _over_rows(self, node: Node, inputs: Sequence[Spread]) -> Spread:
        rows = [spread for spread in inputs if spread.form == ROWS]
        for tensor, spread in zip(node.inputs, inputs):
            is_total = spread.of_data and spread.form not in (ROWS, LOCAL)
            if is_total and self._subgraph.dtype(tensor).is_floating:
                self.doubts[node.name] = _MASKED if node.op in _DIVIDING else _STATISTICS
        sources = [t for t, spread in zip(node.inputs, inputs) if spread.form == ROWS]
        reduction, doubt = self._contractions.of(node, sources)
        if doubt:
            self.doubts[node.name] = doubt
        # An integer that is used as a size says nothing about the values.
        of_data = any(spread.of_data for spread in inputs if spread.form in (ROWS, AVERAGE))
        degree = _degree(node, inputs, min((spread.degree for spread in rows), default=0))
        if reduction is None:
            unreduced = any(spread.unreduced for spread in inputs)
            return Spread(ROWS, of_data, degree, unreduced=unreduced)
        if reduction in EXTREMES:
            if self._subgraph.dtype(node.outputs[0]).is_floating:
                self.doubts[node.name] = "takes an extreme of the batch"
            return Spread(reduction, of_data)
        if not self._subgraph.dtype(node.outputs[0]).is_floating:
            return Spread(COUNT, of_data, 1) if reduction == "Sum" else Spread(LOCAL, of_data)
        if reduction != "Sum":
            return Spread(AVERAGE, of_data, degree)
        self.scaled[node.name] = TO_JOB
        self._terms[node.name] = self._contractions.elements(sources[0])
        if degree < 0 or self.divides_by_batch(sources[0]):
            return Spread(AVERAGE, of_data)
        return Spread(AVERAGE, of_data, 1, frozenset([node.name]))

    def _without_rows(self, node: Node, inputs: Sequence[Spread]) -> Spread:
        differing = [spread for spread in inputs if spread.form != SAME]
        first = differing[0]
        dtype = self._subgraph.dtype(node.outputs[0])
        of_data = any(spread.of_data for spread in differing)
        degree = _degree(node, inputs, max(spread.degree for spread in differing))
        if node.op == "Cast" and dtype.is_floating and not node.attr("SrcT").is_floating:
            if first.degree == 1 and self._is_number_of_rows(node):
                self.scaled[node.name] = TO_JOB
                self._terms[node.name] = 0
                return Spread(AVERAGE, of_data, 1, frozenset([node.name]))
            return first._replace(degree=0)
        forms = {spread.form for spread in differing}
        keeps = node.kind in _CARRYING or (node.op[:3] == first.form and node.op[3:] == "imum")
        if len(forms) == 1 and first.form in EXTREMES and keeps:
            return first
        if not dtype.is_floating:
            counts = self._contractions.counts_rows(node, of_data)
            degree = degree if counts is None else int(counts) if dtype != tf.bool else 0
            adds = node.op in ops.ADDING and len(differing) == len(inputs)
            is_count = forms == {COUNT} and (adds or node.kind in _CARRYING)
            is_count |= bool(counts) and self._shapes[node.outputs[0]].shape == ()
            return Spread(COUNT if is_count else LOCAL, of_data, degree * (dtype != tf.bool))
        if forms == {LOCAL}:
            return Spread(LOCAL, of_data)
        doubt = _nonlinearity(node, inputs)
        if doubt:
            self.doubts[node.name] = doubt
        sums = frozenset().union(*(spread.sums for spread in inputs))
        if sums and (degree < 1 or self._normalises(node, sums)):
            return Spread(AVERAGE, of_data)
        return Spread(AVERAGE, of_data, degree, sums)

    def _is_number_of_rows(self, cast: Node) -> bool:
        """Not if it is turned back into an integer, which will be a size."""
        if self._shapes[cast.outputs[0]].shape != () and not self.own(cast.inputs[0]).of_data:
            self.doubts[cast.name] = "computes with a whole shape, the batch size included"
            return False
        pending = [cast]
        while pending:
            node = pending.pop()
            if not self._subgraph.dtype(node.outputs[0]).is_floating:
                if node.op == "Cast":
                    return False
                continue
            users = self._subgraph.consumers[node.outputs[0]]
            pending += [user for user in users if self._is_arithmetic_on(user, node.outputs[0])]
        return True

    def _is_arithmetic_on(self, node: Node, tensor: str) -> bool:
        others = self._subgraph.producers(t for t in node.inputs if t != tensor)
        return node.op in ops.ELEMENTWISE and all(
            self._subgraph.nodes[name].op == "Const" for name in others
        )

    def _normalises(self, node: Node, sums: Sequence[str] | frozenset[str]) -> bool:
        """Whether the op divides by a number that is the batch size, and if so scale it."""
        alike = [t for t in node.inputs if self.seen(t, node.name).form == SAME]
        divides = node.op in _DIVIDING and alike == node.inputs[1:]
        if not self._rows or len(alike) != 1 or not (divides or node.op in _MULTIPLYING):
            return False
        (operand,) = alike
        number = self.number(operand)
        if not number or number == 1:
            return False
        divisor = number if divides else 1 / number
        sizes = (self._rows, *(self._terms[name] for name in sums))
        if any(math.isclose(divisor, size, rel_tol=1e-6) for size in sizes):
            sources = self._subgraph.ancestry(self._subgraph.producers([operand]))
            inputs = {operand, *(tensor for source in sources for tensor in source.inputs)}
            self.scaled[node.name] = TO_SHARE if inputs & self._subgraph.feeds else PER_RANK
            # TensorFlow's own losses count their elements, so these are no guess.
            if not any(source.op == "Sum" or "num_elements" in source.name for source in sources):
                self.guesses[node.name] = (
                    f"divides a sum over the batch by {divisor:g}, which is taken to follow from "
                    "the batch size, so the result counts as a mean"
                )
            return True
        if divides and sums and not divisor % self._rows:
            self.guesses[node.name] = (
                f"divides a sum over the batch by {divisor:g}, which is taken not to follow from "
                "the batch size, so the result counts as a sum"
            )
        return False

    def number(self, tensor: str) -> float | None:
        """The value of a scalar that all ranks have alike, if it can be had."""
        node = self._subgraph.producer(tensor)
        if self._shapes[tensor].shape != ():
            return None
        if node and node.op == "Const":
            return float(tf.make_ndarray(node.attr("value")))
        if node and node.kind in ("Enter", "Identity", "Switch"):
            return self.number(node.inputs[0])
        name = producer_name(tensor)
        return None if self._flow.frame(name) or self._flow.guard(name) else self._evaluate(tensor)


def _degree(node: Node, inputs: Sequence[Spread], otherwise: int) -> int:
    if node.op in _MULTIPLYING:
        otherwise = inputs[0].degree + inputs[1].degree
    elif node.op in _DIVIDING:
        otherwise = inputs[0].degree - inputs[1].degree
    return max(-1, min(1, otherwise))


def _nonlinearity(node: Node, inputs: Sequence[Spread]) -> str | None:
    totals = [spread.of_data and spread.form != LOCAL for spread in inputs]
    if node.op in _DIVIDING:
        return _MASKED if totals[1] else None
    if node.op in ("Select", "SelectV2"):
        return _NONLINEAR if inputs[0].of_data else None
    is_linear = node.kind in _LINEAR or (node.op in _MULTIPLYING and not all(totals))
    return _NONLINEAR if any(totals) and not is_linear else None

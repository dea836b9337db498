"""Finds the spread of every tensor of a step, and the ops that need scaling."""

from __future__ import annotations

from typing import Callable, Collection, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.compat.marks import Derivation
from din_parallel.graph import dims, ops
from din_parallel.graph.effects import computes_gradient
from din_parallel.graph.flow import Flow
from din_parallel.graph.replicated.constants import DIVIDING, MULTIPLYING, Constants
from din_parallel.graph.replicated.contraction import Contractions
from din_parallel.graph.replicated.rows import is_fixed
from din_parallel.graph.replicated.spread import (
    ALIKE,
    AVERAGE,
    COUNT,
    DATA,
    EXTREMES,
    LOCAL,
    ROWS,
    SAME,
    TO_JOB,
    TO_SHARE,
    Spread,
)
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Node, Subgraph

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
        self.constants = Constants(subgraph, flow, shapes, rows, evaluate)
        self._subgraph = subgraph
        self._shapes = shapes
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
        self.in_loss = {node.name for node in subgraph.ancestors(losses)}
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
        if node.op.startswith(("Assign", "Scatter")) and node.op_def.input_arg[0].is_ref:
            # What the ranks store has been combined, unless it is a state for each row.
            return DATA if node.op == "Assign" and inputs[1].form == ROWS else ALIKE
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
                self.doubts[node.name] = _MASKED if node.op in DIVIDING else _STATISTICS
        sources = [t for t, spread in zip(node.inputs, inputs) if spread.form == ROWS]
        if self._divides_by_fed_count(node, inputs):
            return Spread(AVERAGE, of_data=True)
        one_row = self._contractions.is_of_one_row(node, sources, [s.one_row for s in rows])
        reduction, doubt = self._contractions.of(node, sources, one_row)
        if doubt:
            self.doubts[node.name] = doubt
        # An integer that is used as a size says nothing about the values.
        of_data = any(spread.of_data for spread in inputs if spread.form in (ROWS, AVERAGE))
        degree = _degree(node, inputs, min((spread.degree for spread in rows), default=0))
        if reduction is None:
            unreduced = any(spread.unreduced for spread in inputs)
            return Spread(ROWS, of_data, degree, unreduced=unreduced, one_row=one_row)
        if reduction in EXTREMES:
            if self._subgraph.dtype(node.outputs[0]).is_floating and node.name in self.in_loss:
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

    def _divides_by_fed_count(self, node: Node, inputs: Sequence[Spread]) -> bool:
        """A sum over a number that each rank feeds for its own batch is that rank's mean."""
        if node.op not in DIVIDING or not inputs[0].sums or inputs[1].form != ROWS:
            return False
        if self._shapes[node.inputs[1]].shape != ():
            return False
        self.scaled[node.name] = TO_SHARE
        if self.constants.number(node.inputs[1]) == self._shapes.estimate([dims.BATCH]):
            self.doubts.pop(node.name, None)
        return True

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
            scales = node.op in MULTIPLYING and len(differing) == 1
            is_count = forms == {COUNT} and (adds or scales or node.kind in _CARRYING)
            is_count |= bool(counts) and self._shapes[node.outputs[0]].shape == ()
            return Spread(COUNT if is_count else LOCAL, of_data, degree * (dtype != tf.bool))
        if forms == {LOCAL}:
            return Spread(LOCAL, of_data)
        doubt = _nonlinearity(node, inputs)
        if doubt:
            self.doubts[node.name] = doubt
        elif forms & set(EXTREMES) and node.name not in self.in_loss:
            self.doubts[node.name] = "computes with an extreme of the batch"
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

    def _normalises(self, node: Node, sums: Collection[str]) -> bool:
        """Whether the op divides by a number that is the batch size, and if so scale it."""
        alike = [t for t in node.inputs if self.seen(t, node.name).form == SAME]
        terms = [self._terms[name] for name in sums]
        factor = self.constants.normalising(node, alike[0], terms) if len(alike) == 1 else None
        if factor:
            self.scaled[node.name] = factor
        return bool(factor)


def _degree(node: Node, inputs: Sequence[Spread], otherwise: int) -> int:
    if node.op in MULTIPLYING:
        otherwise = inputs[0].degree + inputs[1].degree
    elif node.op in DIVIDING:
        otherwise = inputs[0].degree - inputs[1].degree
    return max(-1, min(1, otherwise))


def _nonlinearity(node: Node, inputs: Sequence[Spread]) -> str | None:
    totals = [spread.of_data and spread.form != LOCAL for spread in inputs]
    if node.op in DIVIDING:
        return _MASKED if totals[1] else None
    if node.op in ("Select", "SelectV2"):
        return _NONLINEAR if inputs[0].of_data else None
    is_linear = node.kind in _LINEAR or (node.op in MULTIPLYING and not all(totals))
    return _NONLINEAR if any(totals) and not is_linear else None

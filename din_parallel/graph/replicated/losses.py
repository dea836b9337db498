"""Whether a step's losses are means or sums, and what casts doubt on that."""

from __future__ import annotations

from typing import Sequence

from din_parallel.compat.marks import Derivation
from din_parallel.graph.effects import computes_gradient
from din_parallel.graph.replicated.constants import DIVIDING, MULTIPLYING
from din_parallel.graph.replicated.spread import (
    AVERAGE,
    ROWS,
    SAME,
    USE_SPLIT_MODE,
)
from din_parallel.graph.replicated.survey import Survey
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Subgraph, Unsplittable, producer_name


class Losses:
    """Adds its doubts and guesses to the survey's. Raises `Unsplittable`."""

    def __init__(
        self, subgraph: Subgraph, shapes: Shapes, survey: Survey, derivations: Sequence[Derivation]
    ) -> None:
        self._subgraph = subgraph
        self._shapes = shapes
        self._survey = survey
        self._of_rows = {id(d): self._sums_rows(d) for d in derivations}
        self.any_is_summed = any(map(self._is_summed, derivations))
        self._suspect_constants()

    def are_rows(self, derivation: Derivation) -> bool:
        """Whether its loss is a tensor of rows, which `tf.gradients` adds up."""
        return self._of_rows[id(derivation)]

    def _is_summed(self, derivation: Derivation) -> bool:
        if not any(gradient.variable for gradient in derivation.gradients):
            return False
        survey = self._survey
        if self.are_rows(derivation):
            names = (producer_name(t) for t in derivation.losses if survey.own(t).degree >= 0)
            return any(name not in survey.scaled for name in names)
        return any(survey.own(tensor).sums for tensor in derivation.losses)

    def _suspect_constants(self) -> None:
        """Beside a summed loss, a division by the batch size may stand anywhere."""
        survey, summed = self._survey, self.any_is_summed
        for node in self._subgraph:
            if node.name in survey.scaled or computes_gradient(node):
                continue
            spreads = [survey.seen(tensor, node.name) for tensor in node.inputs]
            grows = any(spread.degree == 1 and spread.of_data for spread in spreads)
            if node.op in (*DIVIDING, *MULTIPLYING):
                is_total = node.name in survey.in_loss and all(s.form != ROWS for s in spreads)
                matters = summed or grows or is_total
            else:
                matters = grows and node.op in ("Add", "AddV2", "Sub")
            for tensor, spread in zip(node.inputs, spreads):
                if matters and spread.form == SAME:
                    survey.constants.suspect(node, tensor, any(s.sums for s in spreads))

    def _sums_rows(self, derivation: Derivation) -> bool:
        survey = self._survey
        if any(survey.own(tensor).unreduced for tensor in derivation.upstream):
            raise Unsplittable(
                producer_name(derivation.upstream[0]),
                "passes one gradient on to another `tf.gradients`, which hides whether the loss "
                "is a mean or a sum",
                USE_SPLIT_MODE,
            )
        losses = {tensor: survey.own(tensor) for tensor in derivation.losses}
        rows = [t for t, s in losses.items() if s.form == ROWS and self._shapes[t].shape != ()]
        of_variables = any(gradient.variable for gradient in derivation.gradients)
        for tensor, spread in losses.items():
            if of_variables and spread.form not in (SAME, AVERAGE) and tensor not in rows:
                doubt = "is a loss that counts as a mean, though the graph does not show that"
                survey.doubts.setdefault(producer_name(tensor), doubt)
            elif spread.form == AVERAGE and (of_variables or not spread.sums):
                self._doubt_input_gradients(derivation)
        if not rows or not of_variables:
            return False
        if len(rows) < len(losses):
            problem = "is one of several losses, of which only some are tensors of rows"
            raise Unsplittable(producer_name(rows[0]), problem, "Add them up to one scalar.")
        for tensor in rows:
            survey.divides_by_batch(tensor)
        return True

    def _doubt_input_gradients(self, derivation: Derivation) -> None:
        for gradient in derivation.gradients:
            users = self._subgraph.consumers[gradient.values]
            scaled = [user for user in users if user.op != "Sign" and not computes_gradient(user)]
            if gradient.variable is None and scaled:
                doubt = "is an input's gradient, whose scale depends on the size of the batch"
                self._survey.doubts[producer_name(gradient.values)] = doubt

"""Decides what the ranks must exchange in a step, or why they cannot take it together."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.compat.marks import Derivation, Gradient
from din_parallel.graph import cost
from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import Effects
from din_parallel.graph.flow import Flow
from din_parallel.graph.races import put_reads_first
from din_parallel.graph.replicated.losses import Losses
from din_parallel.graph.replicated.rows import RowCounter
from din_parallel.graph.replicated.slices import Slices, study_slices
from din_parallel.graph.replicated.spread import (
    LOCAL,
    ROWS,
    SAME,
    USE_SPLIT_MODE,
)
from din_parallel.graph.replicated.stores import Stores, require_common_ground, writes
from din_parallel.graph.replicated.survey import Survey
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Subgraph, Unsplittable, producer_name


class Reduction(NamedTuple):
    """A variable's gradient that the step uses."""

    derivation: Derivation
    gradient: Gradient
    # Tells it from the variable's other gradients, in the same way on every rank.
    label: str
    slices: Slices | None


def derivations_in(subgraph: Subgraph) -> list[Derivation]:
    return [
        derivation
        for derivation in marks.of(subgraph.graph).derivations
        if any(producer_name(g.values) in subgraph.nodes for g in derivation.gradients)
    ]


class Study:
    """Raises `Unsplittable`. `rows` is the size of a full batch, which all ranks must agree on."""

    def __init__(
        self,
        step: Subgraph,
        feeds: Feeds,
        counter: RowCounter,
        fed_rows: set[str],
        rows: int | None,
        evaluate: Callable[[str], float | None],
    ) -> None:
        self.derivations = derivations_in(step)
        self.fetches = step.fetches
        # A step need not compute its loss, but the loss shows whether it is a mean or a sum.
        losses = [tensor for derivation in self.derivations for tensor in derivation.losses]
        self.subgraph = subgraph = step.part([*step.fetches, *losses], step.targets)
        self.effects = Effects(subgraph)
        put_reads_first(subgraph, self.effects)
        self.flow = subgraph.derived(Flow)
        self.shapes = Shapes(subgraph, self.flow, counter.batch(subgraph, feeds), feeds)
        self.survey = Survey(
            subgraph, self.flow, self.shapes, self.derivations, fed_rows, rows, evaluate
        )
        self.writers = [n for n in self.effects.writers if n.name in step.nodes and writes(n)]
        self.reductions = list(self._find_reductions(step))
        self.stores = Stores(subgraph, self.effects, self.flow, self.shapes, self.survey, rows)
        self.stores.check(self.writers)
        self.losses = Losses(subgraph, self.shapes, self.survey, self.derivations)

    def doubts(self) -> dict[str, str]:
        """The ops at which the job's gradient departs from that of one device, with why."""
        scatters = (name for name, inputs in self.stores.combined.items() if len(inputs) > 1)
        vital = self.survey.in_loss | {node.name for node in self.subgraph.ancestors(scatters)}
        return {name: why for name, why in self.survey.doubts.items() if name in vital}

    def doubts_of_results(self) -> dict[str, str]:
        """The same for the values that are fetched or stored, and that the ranks average."""
        subgraph, survey = self.subgraph, self.survey
        pending = [
            *self.fetches,
            *(subgraph.nodes[name].inputs[1] for name in self.stores.combined),
        ]
        found: dict[str, str] = {}
        seen: set[str] = set()
        while pending:
            tensor = pending.pop()
            node, spread = subgraph.producer(tensor), survey.seen(tensor)
            is_summary = subgraph.dtype(tensor) == tf.string
            is_opaque = self.shapes[tensor].shape == () or (node and "PyFunc" in node.op)
            if node and not is_summary and spread.form == ROWS and is_opaque:
                found[node.name] = "is made of a rank's rows in a way that is not known"
            if not node or node.name in seen or (spread.form in (SAME, ROWS) and not is_summary):
                continue
            seen.add(node.name)
            pending += node.inputs
            if is_summary:
                continue
            if node.name in survey.doubts and node.name not in survey.in_loss:
                found[node.name] = survey.doubts[node.name]
            elif spread.form == LOCAL and spread.of_data and tensor in self.fetches:
                found[node.name] = "is not a plain count of rows"
        return found

    def touched_rows(self, reduction: Reduction) -> float:
        assert reduction.gradient.indices
        return self.shapes.estimate(self.shapes[reduction.gradient.indices].shape or ())

    def operations(self) -> tuple[float, float]:
        """The estimated arithmetic on a rank's own rows, and in all."""
        counts = [
            (count, any(self.survey.seen(t, node.name).form == ROWS for t in node.inputs))
            for node, count in cost.operations(self.flow, self.shapes)
        ]
        return sum(count for count, own in counts if own), sum(count for count, _ in counts)

    def _find_reductions(self, step: Subgraph) -> Iterator[Reduction]:
        labels: Counter[str] = Counter()
        seen: set[str] = set()
        numbers = step.producers(t for t in step.fetches if step.dtype(t) != tf.string)
        vital = {node.name for node in step.ancestors([*numbers, *(n.name for n in self.writers)])}
        for derivation in self.derivations:
            for gradient in derivation.gradients:
                values, variable = gradient.values, gradient.variable
                users = (user.name for user in step.consumers[values])
                used = values in step.fetches or any(u not in derivation.made for u in users)
                if variable is None or not used or values in seen or values in step.feeds:
                    continue
                if self.survey.own(values).form == SAME:
                    continue
                require_common_ground(self.flow, self.survey, producer_name(values), values)
                slices = None
                if gradient.indices and producer_name(gradient.indices) not in step.nodes:
                    problem = "is the values of a sparse gradient, used without their indices"
                    raise Unsplittable(producer_name(values), problem, USE_SPLIT_MODE)
                if gradient.indices:
                    slices = study_slices(self.subgraph, self.survey, derivation, gradient, vital)
                label = f"{variable} ({labels[variable]})"
                labels[variable] += 1
                seen.add(values)
                yield Reduction(derivation, gradient, label, slices)

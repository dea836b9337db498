"""How the variables that ranks have trained apart become one again."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple

import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.graph import ops
from din_parallel.graph.replicated.spread import COUNT, EXTREMES, SAME
from din_parallel.graph.replicated.study import Study
from din_parallel.graph.subgraph import Node, Unsplittable

_ADDING = re.compile("(Resource)?(Assign|Scatter)(Add|Sub)")


class Roles(NamedTuple):
    """Of the variables that a step writes, by the names of their nodes."""

    # Weights, optimizer state and moving statistics. The ranks' values are averaged.
    model: frozenset[str]
    # Sums over rows, such as a streaming metric's. What the ranks have added is added up.
    tallies: frozenset[str]
    # They move once for each of the script's steps, however many batches a rank takes in it.
    once_a_step: frozenset[str]


def find_roles(study: Study) -> Roles:
    """Raises `Unsplittable`."""
    writers: dict[str, list[Node]] = {}
    for node in study.writers:
        for name in study.effects.written_by([node]) - study.stores.own_variables:
            writers.setdefault(name, []).append(node)

    def chosen(test: Callable[[Study, Node, str], bool]) -> set[str]:
        return {name for name, own in writers.items() if all(test(study, n, name) for n in own)}

    tallies = chosen(_is_tallying)
    counters = chosen(_is_counting_steps) - tallies
    model = writers.keys() - tallies - counters
    # Adam's powers, and the count that debiases an average, must keep up with what they correct.
    steps = {update.step for update in marks.of(study.subgraph.graph).updates}
    needed = {source.name for name in model for n in writers[name] for source in _sources(study, n)}
    model |= {name for name in (counters & needed) - steps if _dtype(study, name).is_floating}
    for name in sorted(model):
        for node in writers[name]:
            _require_average(study, node, name)
    # Such as the total of a metric that averages the steps' losses.
    totals = chosen(_adds_from_batch) & model
    return Roles(frozenset(model), frozenset(tallies), frozenset((counters - model) | totals))


def _is_tallying(study: Study, node: Node, variable: str) -> bool:
    if node.name in study.stores.counters:
        return True
    if not _adds_from_batch(study, node, variable):
        return False
    spread = study.survey.seen(node.inputs[-1], node.name)
    return "Scatter" in node.op or spread.form == COUNT or spread.degree == 1


def _adds_from_batch(study: Study, node: Node, variable: str) -> bool:
    """Not a moving average, which adds its distance from the batch's value."""
    is_adding = node.name in study.stores.combined and _ADDING.match(node.op)
    return bool(is_adding) and all(source.name != variable for source in _sources(study, node))


def _is_counting_steps(study: Study, node: Node, variable: str) -> bool:
    """Whether the new value is the same on all ranks, however far their models are apart."""
    subgraph = study.subgraph
    predicates = [predicate for predicate, _ in study.flow.guard(node.name)]
    causes = subgraph.ancestors([node.name, *subgraph.producers(predicates)], by_controls=False)
    others = (cause for cause in causes if cause.op in ops.VARIABLES and cause.name != variable)
    return all(_dtype(study, other.name).is_integer for other in others) and all(
        not ops.is_sampler(cause.op)
        and all(study.survey.own(tensor).form == SAME for tensor in cause.inputs)
        for cause in causes
    )


def _dtype(study: Study, variable: str) -> tf.DType:
    return tf.as_dtype(study.subgraph.nodes[variable].attr("dtype"))


def _sources(study: Study, node: Node) -> list[Node]:
    """All that goes into the value which `node` writes."""
    subgraph = study.subgraph
    return subgraph.ancestors(subgraph.producers(node.inputs[1:]), by_controls=False)


def _require_average(study: Study, node: Node, variable: str) -> None:
    is_of_batch = node.name in study.stores.combined
    form = study.survey.seen(node.inputs[-1], node.name).form
    selects = form in EXTREMES or node.op.endswith((*EXTREMES, "Update"))
    if (is_of_batch and selects) or not _dtype(study, variable).is_floating:
        raise Unsplittable(
            node.name,
            f"would give {variable} values on the ranks that can be neither averaged nor added up "
            "when they merge",
            "Train without --merge-every.",
        )

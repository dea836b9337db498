"""How the variables that ranks have trained apart become one again."""

from __future__ import annotations

import re
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from din_parallel.graph import ops
from din_parallel.graph.replicated.spread import AVERAGE, COUNT, EXTREMES, SAME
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
    model, tallies, once_a_step = set(), set(), set()
    for name, nodes in writers.items():
        if all(_is_tallying(study, node, name) for node in nodes):
            tallies.add(name)
        elif all(_is_counting_steps(study, node, name) for node in nodes):
            once_a_step.add(name)
        else:
            for node in nodes:
                _require_average(study, node, name)
            model.add(name)
            # Such as the total of a metric that averages the steps' losses.
            if all(_adds_from_batch(study, node, name) for node in nodes):
                once_a_step.add(name)
    return Roles(frozenset(model), frozenset(tallies), frozenset(once_a_step))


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
    """Whether the new value is the same on all ranks, as a global step or Adam's powers are."""
    others = study.effects.writes - {variable}
    return all(
        source.name not in others
        and not ops.is_sampler(source.op)
        and all(study.survey.own(tensor).form == SAME for tensor in source.inputs)
        for source in (node, *_sources(study, node))
    )


def _sources(study: Study, node: Node) -> list[Node]:
    """All that goes into the value which `node` writes."""
    subgraph = study.subgraph
    return subgraph.ancestry(subgraph.producers(node.inputs[1:]), by_controls=False)


def _require_average(study: Study, node: Node, variable: str) -> None:
    if node.name not in study.stores.combined:
        return
    form = study.survey.seen(node.inputs[-1], node.name).form
    dtype = tf.as_dtype(study.subgraph.nodes[variable].attr("dtype"))
    keeps_extreme = form in EXTREMES or node.op.endswith(EXTREMES)
    overwrites_rows = form != AVERAGE and node.op.endswith("Update")
    if keeps_extreme or overwrites_rows or not dtype.is_floating:
        raise Unsplittable(
            node.name,
            f"stores something of the batch in {variable} that can be neither averaged nor added "
            "up when the ranks merge",
            "Train without --merge-every.",
        )

"""Which variables a run gives a new start, by their initialisers or from a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow.compat.v1 as tf

from din_parallel.compat.variables import variables_in
from din_parallel.graph.effects import Effects
from din_parallel.graph.subgraph import Node, Subgraph


class Starts(NamedTuple):
    """Variables go by the names of their nodes. A warm start both initialises and restores."""

    initialised: set[str]
    restored: set[str]
    # The ops that read a checkpoint.
    restores: list[Node]


def find_starts(subgraph: Subgraph, effects: Effects) -> Starts:
    restores = [node for node in subgraph if node.rule.restores]
    after_restores = subgraph.descendants(node.name for node in restores)
    variables = variables_in(subgraph.graph, "variables", "local_variables")
    # A variable that was loaded from a SavedModel may have a list of them.
    starts = tf.nest.flatten([v.initializer for v in variables]) if effects.writers else ()
    initialisers = {getattr(start, "op", start).name for start in starts if start is not None}
    # `Variable.load` feeds the initialiser, and is an assignment like any other.
    initialisers -= {n.name for n in effects.writers if subgraph.feeds.intersection(n.inputs)}
    return Starts(
        effects.written_by(node for node in effects.writers if node.name in initialisers),
        effects.written_by(node for node in effects.writers if node.name in after_restores),
        restores,
    )

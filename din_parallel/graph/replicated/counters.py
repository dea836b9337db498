"""Which additions to variables only keep count of the batches, so that each must make them."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.graph.ops import rule_of
from din_parallel.graph.replicated.aggregation import MEAN, SUM
from din_parallel.graph.subgraph import Subgraph, producer_name


class Addition(NamedTuple):
    writer: str
    variable: str
    # What is added, and how the ranks' values of that would be combined.
    tensor: str
    aggregation: str


def counted_per_batch(step: Subgraph, additions: Sequence[Addition]) -> set[str]:
    """Return the writers of those additions.

    TensorFlow's and Keras's metrics keep their variables out of the global ones. Among the global
    ones, a total of means goes with a count of steps, unless the step counts rows.
    """
    graph = step.graph
    saved = {variable.op.name for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
    in_optimizers = {name for update in marks.of(graph).updates for name in update.made}
    totals = [
        addition
        for addition in additions
        if addition.writer not in in_optimizers
        and not _is_moving_average(step, addition)
        and not _steers_training(step, addition.variable)
    ]
    of_rows = [a for a in totals if a.variable in saved and _adds_rows(graph, a)]
    return {
        a.writer
        for a in totals
        if a.variable not in saved or a in of_rows or (of_rows and a.aggregation == MEAN)
    }


def _adds_rows(graph: tf.Graph, addition: Addition) -> bool:
    """A static batch size makes a count of rows a constant. One that is 1 counts steps."""
    value = tf.get_static_value(graph.get_tensor_by_name(addition.tensor))
    is_size = value is not None and np.ndim(value) == 0 and value > 1 and value == int(value)
    return addition.aggregation == SUM or bool(is_size)


def _is_moving_average(step: Subgraph, addition: Addition) -> bool:
    sources = step.ancestors(step.producers([addition.tensor]), by_controls=False)
    return any(source.name == addition.variable for source in sources)


def _steers_training(step: Subgraph, variable: str) -> bool:
    """Return whether it picks a branch of the step, or any run could use it for an update."""
    graph = step.graph
    trainable = {v.op.name for v in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    readers: set[str] = set()
    pending = [graph.get_operation_by_name(variable)]
    while pending:
        operation = pending.pop()
        rule = rule_of(operation.type)
        if operation.name in trainable or rule.optimizer:
            return True
        if operation.name not in readers:
            readers.add(operation.name)
            pending += [user for tensor in operation.outputs for user in tensor.consumers()]
            if rule.writes_variable:
                pending.append(_root(operation))
    return any(node.rule.switches and producer_name(node.inputs[1]) in readers for node in step)


def _root(writer: tf.Operation) -> tf.Operation:
    """Return the variable that an op writes."""
    while writer.inputs and not rule_of(writer.type).variable:
        writer = writer.inputs[0].op
    return writer

"""Sees through what a distribution strategy with one device puts around the script's dataset."""

from __future__ import annotations

import re

import tensorflow.compat.v1 as tf

from din_parallel.graph.ops import rule_of
from din_parallel.input.traits import Trait, traits_of

_GPU = re.compile(r"gpu:\d+", re.IGNORECASE)


def passed_on_by(operation: tf.Operation) -> tf.Tensor | None:
    """Return the dataset that an op gives again, if it does no more than that."""
    traits, inputs = traits_of(operation.type), operation.inputs
    if traits & Trait.AMONG_REPLICAS:
        # A newer op takes a list of batch sizes there.
        count = tf.get_static_value(inputs[1]) if inputs[1].shape.ndims == 0 else None
        return inputs[0] if count == 1 else None
    for source in (tensor.op for tensor in inputs):
        if traits & Trait.FROM_GRAPH and traits_of(source.type) & Trait.TO_GRAPH:
            return source.inputs[0]
        if traits_of(source.type) & Trait.SERVES_DEVICES:
            dataset, iterator = source.inputs[:2]
            return dataset if len(iterator.op.get_attr("devices")) == 1 else None
    return None


def serves_a_device(operation: tf.Operation) -> bool:
    return any(traits_of(tensor.op.type) & Trait.SERVES_DEVICES for tensor in operation.inputs)


def keep_on_host(graph_def: tf.GraphDef) -> None:
    """A strategy's iterator may be started on the script's datasets, which no GPU can run."""
    if any(traits_of(node.op) & Trait.SERVES_DEVICES for node in graph_def.node):
        for node in graph_def.node:
            if rule_of(node.op).pipeline and _GPU.search(node.device):
                node.device = _GPU.sub("CPU:0", node.device)

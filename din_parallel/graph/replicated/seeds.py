"""Makes a graph's unseeded chance fall alike on all ranks.

Their initial weights then agree, and so do their evaluations and the decisions taken on them.
"""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Mapping

import tensorflow.compat.v1 as tf

from din_parallel.graph import ops, rng
from din_parallel.graph.builder import Builder, set_attr
from din_parallel.graph.replicated.pipelines import kind_of

# For each dataset op that takes a pair of seeds: the position of the first.
_SEEDED_DATASETS = {"Random": 0, "Sampling": 2, "Shuffle": 2, "ShuffleAndRepeat": 2}


def share_seeds(graph_def: tf.GraphDef, seed: Callable[[str], int]) -> None:
    """`seed` gives a number for a name, the same on every rank."""
    for node in graph_def.node:
        if ops.is_sampler(node.op) and "seed" in node.attr and not rng.is_seeded(node):
            set_attr(node, "seed2", seed(node.name))
    added: list[tf.NodeDef] = []
    for node, position, _ in _unseeded_datasets(graph_def.node):
        # A constant would give one order however often the iterator is initialised.
        build = Builder(f"{node.name}_shared_seed")
        bounds = (build.constant(bound, tf.int64) for bound in (1, 1 << 62))
        types = {"T": tf.int32, "Tout": tf.int64}
        draw = build.op("RandomUniformInt", [], *bounds, seed2=seed(node.name), **types)
        node.input[position] = draw.name
        added += build.graph_def.node
    graph_def.node.extend(added)
    for function in graph_def.library.function:
        for node, _, constant in list(_unseeded_datasets(function.node_def)):
            set_attr(constant, "value", tf.make_tensor_proto(seed(node.name), tf.int64))


def _unseeded_datasets(nodes: Iterable[tf.NodeDef]) -> Iterator[tuple[tf.NodeDef, int, tf.NodeDef]]:
    """Each with the position of its second seed, and the constant that is."""
    by_name: Mapping[str, tf.NodeDef] = {node.name: node for node in nodes}
    for node in by_name.values():
        first = _SEEDED_DATASETS.get(kind_of(node.op)) if "Dataset" in node.op else None
        if first is None:
            continue
        pair = [by_name.get(source.partition(":")[0]) for source in node.input[first : first + 2]]
        zeros = [n for n in pair if n and n.op == "Const" and not _value(n)]
        if len(zeros) == 2:
            yield node, first + 1, zeros[1]


def _value(constant: tf.NodeDef) -> int:
    return int(tf.make_ndarray(constant.attr["value"].tensor))

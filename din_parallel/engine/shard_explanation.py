"""Says in words which variables of a step are sharded, and what each rank then holds."""

from typing import Collection, Iterator, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.engine.route import Route
from din_parallel.graph import shards
from din_parallel.graph.sharded.choice import LEAST_BYTES

TITLE = "Variables"


def describe(step: Route, sharded: Collection[str], ranks: Sequence[int]) -> Iterator[str]:
    subgraph = step.subgraph
    nodes = {name: subgraph.nodes[name].operation.node_def for name in sorted(step.values)}
    shapes = {name: tf.TensorShape(node.attr["shape"].shape) for name, node in nodes.items()}
    sizes = {n: (shapes[n].num_elements() or 0) * shards.dtype_of(nodes[n]).size for n in nodes}
    tables = {step.effects.variable_read_by(n.inputs[0]) for n in subgraph if n.rule.reads_rows}
    listed = [name for name in nodes if name in sharded or sizes[name] >= LEAST_BYTES]
    for name in listed:
        how = "sharded by row; lookups go to the owners" if name in tables else "sharded by row"
        how = how if name in sharded else "whole on every rank"
        yield f"{name} {shapes[name].as_list()}, {_mebibytes(sizes[name])}: {how}"
    if len(listed) < len(nodes):
        rest = sum(sizes.values()) - sum(sizes[name] for name in listed)
        yield f"{len(nodes) - len(listed)} small ones, {_mebibytes(rest)}: whole on every rank"

    def held(count: int) -> str:
        rows = {name: shapes[name].as_list()[0] for name in sharded}
        spared = sum(sizes[n] // length * (length + -length // count) for n, length in rows.items())
        return _mebibytes(sum(sizes.values()) - spared)

    each = ", ".join(f"{held(count)} on {count} ranks" for count in ranks)
    yield f"Each rank's memory for these is {each}, against {held(1)} in one process."


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.{1 if size >= 2**20 else 3}f} MiB"

"""Random ops whose place in their stream of numbers is kept in a variable.

TensorFlow keeps that place inside the op, where no copy of the op can share it. The `Stateful*`
ops give the same numbers from a variable, which plans and ranks share like any other.
"""

from __future__ import annotations

import os
from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph.builder import Builder, Output, set_attr
from din_parallel.graph.ops import rule_of

_PHILOX = 1


def is_seeded(node: tf.NodeDef) -> bool:
    return any(_seeds(node))


def has_stream(node: tf.NodeDef) -> bool:
    """Initialisers run once and on rank 0, so they are left as they are."""
    can_have = bool(rule_of(node.op).rng_op)
    return can_have and not (is_seeded(node) and "Initializer/" in node.name)


def stream_name(node: str) -> str:
    return f"din_parallel_streams/{node}"


def stream_variable(node: tf.NodeDef) -> tf.NodeDef:
    name = stream_name(node.name)
    variable = tf.NodeDef(name=name, op="VarHandleOp", device=node.device)
    for key, value in (("dtype", tf.int64), ("shape", tf.TensorShape([3])), ("shared_name", name)):
        set_attr(variable, key, value)
    return variable


def initial_state(node: tf.NodeDef) -> np.ndarray:
    """Philox's counter, low half first, and its key."""
    key, counter = _seeds(node) if is_seeded(node) else np.frombuffer(os.urandom(16), np.int64)
    return np.array([0, counter, key], np.int64)


def sample(
    build: Builder, node: tf.NodeDef, inputs: Sequence[Output], name: str | None = None
) -> Output:
    """The op's next numbers, given its shape and any bounds."""
    stream = Output(f"{stream_name(node.name)}:0", tf.resource)
    algorithm = build.constant(_PHILOX, tf.int64)
    types = _types(node)
    op = rule_of(node.op).rng_op
    assert op
    return build.op(
        op, stream, algorithm, *inputs, returns=types["dtype"], name=name, T=None, **types
    )


def skip(build: Builder, node: tf.NodeDef, count: Output, after: Sequence[str]) -> str:
    """Move the op's stream on, as a draw of `count` numbers would. Returns the op that does so."""
    stream = Output(f"{stream_name(node.name)}:0", tf.resource)
    algorithm = build.constant(_PHILOX, tf.int64)
    return build.op("RngSkip", stream, algorithm, count, after=after, T=None).node


def redirect(node: tf.NodeDef) -> list[tf.NodeDef]:
    """Make a node of the script's graph use its stream. Returns the nodes that it then needs."""
    stream = stream_variable(node)
    build = Builder(stream.name)
    types = _types(node)
    # Nodes that wait for the shape are in the op's own loop, whichever that is.
    inside = [f"^{build.node('Identity', node.input[:1], T=types['shape_dtype']).name}"]
    handle = build.node("VarHandleOp", inside)
    handle.attr.MergeFrom(stream.attr)
    handle.attr["_class"].list.s.append(f"loc:@{stream.name}".encode())
    philox = tf.make_tensor_proto(_PHILOX, tf.int64)
    algorithm = build.node("Const", inside, dtype=tf.int64, value=philox)
    node.op = rule_of(node.op).rng_op
    node.input[:] = [handle.name, algorithm.name, *node.input]
    for key in [key for key in node.attr if key != "_class"]:
        del node.attr[key]
    for key, value in types.items():
        set_attr(node, key, value)
    return list(build.graph_def.node)


def _seeds(node: tf.NodeDef) -> list[int]:
    return [node.attr[key].i if key in node.attr else 0 for key in ("seed", "seed2")]


def _types(node: tf.NodeDef) -> dict[str, tf.DType]:
    result = "Tout" if "Tout" in node.attr else "dtype"
    keys = {"dtype": result, "shape_dtype": "T"}
    return {ours: tf.as_dtype(node.attr[theirs].type) for ours, theirs in keys.items()}

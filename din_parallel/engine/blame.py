"""Says which op stands in the way of splitting, and which line of the script made it."""

import linecache
import re
from typing import Any, Iterator, Mapping, Optional, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph.subgraph import Unsplittable
from din_parallel.runtime.sources import TOOLKIT, is_scripts_own


def explain(obstacle: Unsplittable, graph: tf.Graph) -> str:
    operation = graph.get_operation_by_name(obstacle.node)
    lines = [f"The {operation.type} op '{operation.name}' {obstacle.problem}."]
    frame = _script_frame(operation)
    if frame:
        path, number = frame[0], frame[1]
        lines.append(f"It was made at {path}:{number}: {linecache.getline(path, number).strip()}")
    return "\n  ".join([*lines, obstacle.advice])


def source_line(operation: tf.Operation) -> Optional[str]:
    """Where an op was made. For a gradient, where the op that it is the gradient of was."""
    frame = _script_frame(_forward_op(operation))
    return frame and f"{frame[0]}:{frame[1]}"


def outline(sections: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield the lines of titled lists, as `explain` prints them."""
    for title, items in sections.items():
        yield f"\n{title}:"
        yield from (f"  {item}" for item in items or ["none"])


def _forward_op(operation: tf.Operation) -> tf.Operation:
    named = re.search(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/", operation.name)
    try:
        return operation.graph.get_operation_by_name(named.group(1)) if named else operation
    except KeyError:
        return operation


def _script_frame(operation: tf.Operation) -> Optional[Any]:
    """The innermost frame outside libraries, or else outside TensorFlow."""
    frames = [f for f in operation.traceback or () if not f[0].startswith((TOOLKIT, "<"))]
    own = [f for f in frames if is_scripts_own(f[0])]
    installed = [f for f in frames if "-packages" in f[0] and "-packages/tensorflow" not in f[0]]
    return (own or installed or [None])[-1]

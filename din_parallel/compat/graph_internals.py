"""What the toolkit reads of a graph that TensorFlow has no public name for."""

from typing import Any, Mapping


def functions_of(graph: Any) -> Mapping[str, Any]:
    """Return a graph's functions by name. Each has its `FunctionDef` as `definition`."""
    functions: Mapping[str, Any] = graph._functions
    return functions


def op_def(graph: Any, op: str) -> Any:
    return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op)


def creation_order(operation: Any) -> int:
    return int(operation._id)

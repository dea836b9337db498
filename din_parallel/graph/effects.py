"""What a run does besides computing its fetches, and whether workers could do it too."""

from __future__ import annotations

import re
from typing import Collection, Iterable

import tensorflow.compat.v1 as tf

from din_parallel.graph import functions, ops, rng
from din_parallel.graph.signatures import HEAVY
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable, is_reference

_PASSING = ops.FORWARDING | {"Merge"}
_GRADIENT_SCOPE = re.compile(r"_grad(_\d+)?/|(^|/)gradient_tape/|/grad_ys_\d+")
_OPTIMIZER = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")
_UPDATE = re.compile(r"Resource|Assign\w*VariableOp")

_HANDLES = (tf.resource, tf.variant)

_FEED_IT = "Compute its result in a separate run, and pass it in through feed_dict."
# The first pattern that matches the type of a stateful op says what is wrong with it.
_OBSTACLES = [
    ("PyFunc", "calls Python code, which only rank 0 has", _FEED_IT),
    (
        "Iterator|Queue|Reader|Dataset|Stage",
        "reads input inside the graph",
        "Fetch each batch in a separate run, and pass it in through feed_dict.",
    ),
    (
        ops.SAMPLERS,
        "draws random numbers in a way that the ranks cannot share",
        "Draw them with NumPy, and pass them in through feed_dict.",
    ),
    ("Table", "uses a lookup table, which only rank 0 has", _FEED_IT),
    ("", "depends on state that only rank 0 has", _FEED_IT),
]


def storage(variable: tf.NodeDef) -> str:
    """The name of a variable's memory, which several nodes may share."""
    container, shared = (variable.attr.get(name) for name in ("container", "shared_name"))
    place = container.s.decode() if container else ""
    return f"{place}/{(shared and shared.s.decode()) or variable.name}"


def is_optimizer(node: Node) -> bool:
    return bool(_OPTIMIZER.match(node.op))


def computes_gradient(node: Node) -> bool:
    return bool(_GRADIENT_SCOPE.search(node.name))


def is_data(dtype: tf.DType) -> bool:
    """Whether a tensor can be fetched from one run and fed to another."""
    return dtype not in _HANDLES and not is_reference(dtype)


def only_makes_a_handle(node: Node, subgraph: Subgraph) -> bool:
    return bool(node.outputs) and not any(is_data(subgraph.dtype(t)) for t in node.outputs)


def varying_nodes(subgraph: Subgraph) -> set[str]:
    """Those that depend on feeds or random numbers, rather than on variables alone."""
    sources = [user.name for name in subgraph.feeds for user in subgraph.consumers[name]]
    return subgraph.descendants([*sources, *(n.name for n in subgraph if n.op in rng.STATEFUL)])


def varying_tensors(subgraph: Subgraph) -> set[str]:
    made = (t for name in varying_nodes(subgraph) for t in subgraph.nodes[name].outputs)
    return {*subgraph.feeds, *made}


class Effects:
    """Variables go by the names of their nodes."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        self._written = {node.name: self._written_by(node) for node in subgraph}
        self.writers = [node for node in subgraph if self._written[node.name]]
        self.writes = self.written_by(self.writers)
        self.reads = {
            node.name for node in subgraph if node.op in ops.VARIABLES and self._is_read(node)
        }
        # An input pipeline may write these later, in runs that do not mention them.
        self.captured = self.written_by(node for node in self.writers if "Dataset" in node.op)
        self.random_ops = [node for node in subgraph if _has_stream(node)]
        self.heavy = any(node.op in HEAVY for node in subgraph)
        self.trains = self._trains()
        obstacles = ((node.name, self._obstacle(node)) for node in subgraph)
        # For each op that only rank 0 can run: why, and what to do if that prevents splitting.
        self.obstacles = {name: obstacle for name, obstacle in obstacles if obstacle}
        self.is_portable = not self.obstacles

    @property
    def main_op(self) -> str:
        """The op to name when the run as a whole is at fault."""
        updates = [node for node in self.writers if is_optimizer(node)]
        return (updates or self.writers or list(self._subgraph))[0].name

    def written_by(self, nodes: Iterable[Node]) -> set[str]:
        return {variable for node in nodes for variable in self._written[node.name]}

    def variable_behind(self, tensor: str) -> str | None:
        node = self._subgraph.producer(tensor)
        while node and node.kind in _PASSING:
            node = self._subgraph.producer(node.inputs[0])
        return node.name if node and node.op in ops.VARIABLES else None

    def require_portable(self, among: Collection[str] | None = None) -> None:
        """Raise if an op could behave differently on a worker than on rank 0."""
        names = {name for name in self.obstacles if among is None or name in among}
        if not names:
            return
        # A reader will recognise the first op that uses a resource, sooner than the resource.
        made = [op for op in self._subgraph.graph.get_operations() if op.name in names]
        users = [op for op in made if any(t.dtype not in _HANDLES for t in op.outputs)]
        name = (users or made)[0].name
        problem, advice = self.obstacles[name]
        if among is not None:
            problem += ". It waits for an update, and cannot be left until the step is over"
        raise Unsplittable(name, problem, advice)

    def _obstacle(self, node: Node) -> tuple[str, str] | None:
        definition = node.op_def
        if _has_stream(node):
            return None
        if functions.calls_any(node.operation, node.op_def):
            if not re.search("Iterator|Dataset", node.op):
                if functions.is_pure(node.operation):
                    return None
                return "calls a graph function with state", "Build that part from ordinary ops."
        elif node.op not in ops.HOST_BOUND:
            updates = self._written[node.name] and _UPDATE.match(node.op)
            if not definition.is_stateful or node.op in ops.SELF_CONTAINED or updates:
                return None
        return next((what, cure) for kinds, what, cure in _OBSTACLES if re.search(kinds, node.op))

    def _trains(self) -> bool:
        if self.heavy and any(map(is_optimizer, self.writers)):
            return True
        sources = self._subgraph.ancestors(node.name for node in self.writers)
        return any(map(computes_gradient, sources))

    def _is_read(self, variable: Node) -> bool:
        tensor = variable.outputs[0]
        return tensor in self._subgraph.fetches or any(
            user.op not in ops.OVERWRITING or user.inputs[1] == tensor
            for user in self._subgraph.consumers[tensor]
        )

    def _written_by(self, node: Node) -> set[str]:
        """The variables that an op may write. When in doubt, all that it can reach."""
        if node.kind in _PASSING or node.op in ops.VARIABLE_READERS:
            return set()
        takes_reference = any(argument.is_ref for argument in node.op_def.input_arg)
        found: set[str] = set()
        seen: set[str] = set()
        pending = [
            tensor
            for tensor in node.inputs
            if self._is_handle(tensor) or (takes_reference and self._is_reference(tensor))
        ]
        while pending:
            source = self._subgraph.producer(pending.pop())
            if source is not None and source.name not in seen:
                seen.add(source.name)
                if source.op in ops.VARIABLES:
                    found.add(source.name)
                pending += [t for t in source.inputs if self._is_handle(t) or self._is_reference(t)]
        return found

    def _is_handle(self, tensor: str) -> bool:
        return bool(self._subgraph.dtype(tensor) == tf.resource)

    def _is_reference(self, tensor: str) -> bool:
        return is_reference(self._subgraph.dtype(tensor))


def _has_stream(node: Node) -> bool:
    return node.op in rng.STATEFUL and rng.has_stream(node.operation.node_def)

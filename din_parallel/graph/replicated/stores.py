"""What a step stores besides its gradients' updates, and how the ranks keep that equal."""

from __future__ import annotations

import re
from typing import Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph import functions, ops
from din_parallel.graph.effects import Effects, is_optimizer
from din_parallel.graph.flow import Flow
from din_parallel.graph.replicated.spread import (
    AVERAGE,
    COUNT,
    EXTREMES,
    ROWS,
    SAME,
    USE_SPLIT_MODE,
)
from din_parallel.graph.replicated.survey import Survey
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable

_WRITING = re.compile("Assign|Apply|^(Resource)?Scatter(?!Nd$)")
_SCATTERS = re.compile("(Resource)?Scatter(Add|Sub|Update|Max|Min)$")
_FILLING_A_TABLE = re.compile("Table(Insert|Remove)")


def writes(node: Node) -> bool:
    """A graph function that is given a variable usually only reads it."""
    if not functions.calls_any(node.operation, node.op_def):
        return True
    called = functions.called_by(node.operation.node_def, node.operation.graph).values()
    return any(_WRITING.search(inner.op) for function in called for inner in function.node_def)


def require_common_ground(flow: Flow, survey: Survey, node: str, tensor: str) -> None:
    """A collective must be reached once, and by all ranks or by none."""
    if flow.frame(tensor):
        raise Unsplittable(node, "trains inside a while loop", "Take one step a run.")
    for predicate, _ in flow.guard(tensor):
        if survey.seen(predicate).form != SAME:
            problem = "is in a branch that each rank would choose by its own rows"
            raise Unsplittable(node, problem, USE_SPLIT_MODE)


def variable_shape(subgraph: Subgraph, name: str | None) -> list[int] | None:
    shape = tf.TensorShape(subgraph.graph.get_operation_by_name(name).get_attr("shape"))
    return shape.as_list() if shape.is_fully_defined() else None


class Stores:
    def __init__(
        self,
        subgraph: Subgraph,
        effects: Effects,
        flow: Flow,
        shapes: Shapes,
        survey: Survey,
        rows: int | None,
    ) -> None:
        # For each op that stores something of the batch: the inputs that the ranks combine.
        self.combined: dict[str, list[int]] = {}
        # Variables with a row for each example, which every rank keeps for itself.
        self.own_variables: set[str] = set()
        # Ops that add a built-in batch size to a variable, as a streaming mean does.
        self.counters: set[str] = set()
        self._subgraph = subgraph
        self._effects = effects
        self._flow = flow
        self._shapes = shapes
        self._survey = survey
        self._rows = rows

    def check(self, writers: Sequence[Node]) -> None:
        """Raises `Unsplittable`."""
        for node in self._subgraph:
            self._check(node)
        for node in writers:
            self._check_writer(node)
        self.counters = {node.name for node in writers if self._counts_rows(node)}

    def _differing(self, node: Node) -> list[int]:
        spreads = (self._survey.seen(tensor, node.name) for tensor in node.inputs)
        return [index for index, spread in enumerate(spreads) if spread.form != SAME]

    def _check(self, node: Node) -> None:
        if node.op.startswith("Horovod"):
            advice = "Use either Horovod's own optimizer or din-parallel, not both."
            raise Unsplittable(node.name, "would combine the ranks a second time", advice)
        if _FILLING_A_TABLE.search(node.op) and self._differing(node):
            problem = "would fill a different table on each rank"
            raise Unsplittable(node.name, problem, USE_SPLIT_MODE)
        if node.op == "WriteScalarSummary":
            averaged = self._survey.seen(node.inputs[3]).form in (AVERAGE, COUNT)
            if averaged and self._differing(node) == [3] and not self._flow.frame(node.name):
                self.combined[node.name] = [3]

    def _check_writer(self, node: Node) -> None:
        differing = self._differing(node)
        if not differing:
            return
        spreads = [self._survey.seen(node.inputs[index], node.name) for index in differing]
        variables = sorted(self._effects.written_by([node]))
        require_common_ground(self._flow, self._survey, node.name, node.name)
        is_scalar = self._shapes[node.inputs[differing[-1]]].shape == ()
        is_own = spreads[-1].of_data and not is_scalar
        if (is_optimizer(node) and is_own) or any(spread.unreduced for spread in spreads):
            raise Unsplittable(
                node.name,
                f"would update {variables[0]} with a gradient that the ranks have not reduced",
                "Only the result of `tf.gradients` or `compute_gradients` with respect to a "
                "variable is reduced. Build it after `din_parallel.init()`, in the graph that "
                f"applies it. {USE_SPLIT_MODE}",
            )
        forms = {spread.form for spread in spreads}
        stores = "Assign" in node.op and differing == [1]
        if stores and forms <= {AVERAGE, COUNT, *EXTREMES}:
            self.combined[node.name] = differing
        elif _SCATTERS.match(node.op) and forms == {ROWS} and differing[0] == 1:
            self.combined[node.name] = [1, 2]
        elif stores and forms == {ROWS} and self._holds_state(node, variables[0]):
            self.own_variables.update(variables)
        else:
            problem = f"would give {variables[0]} a different value on each rank"
            raise Unsplittable(node.name, problem, USE_SPLIT_MODE)

    def _counts_rows(self, node: Node) -> bool:
        if not node.op.startswith("AssignAdd") or self._differing(node):
            return False
        scope, (variable,) = node.name.rpartition("/")[0], self._effects.written_by([node])
        totals = (self._subgraph.nodes[name] for name in self.combined)
        if re.search(r"(^|/)count(_\d+)?$", variable) and any(
            total.name.rpartition("/")[0] == scope and self._is_sum_of_rows(total.inputs[1])
            for total in totals
        ):
            return True
        is_fed = node.inputs[1] in self._subgraph.feeds
        if (
            is_fed
            or self._rows == 1
            or self._survey.constants.number(node.inputs[1]) != (self._rows or -1)
        ):
            return False
        self._survey.constants.guesses[node.name] = (
            f"adds {self._rows} to {variable}, which is taken to be the batch size, so it counts "
            "the rows of all ranks"
        )
        return True

    def _is_sum_of_rows(self, tensor: str) -> bool:
        node = self._subgraph.producer(tensor)
        if node and node.op in ("Cast", "Identity"):
            return self._is_sum_of_rows(node.inputs[0])
        return node is not None and node.op == "Sum" and node.name in self._survey.scaled

    def _holds_state(self, node: Node, variable: str) -> bool:
        """As a recurrent network's does from one batch to the next."""
        trainable = self._subgraph.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
        return (
            node.op in ops.OVERWRITING
            and self._rows in (variable_shape(self._subgraph, variable) or ())
            and all(other.op.name != variable for other in trainable)
        )

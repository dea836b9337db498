"""Decides what the ranks must exchange in a step, or why they cannot take it together."""

from __future__ import annotations

import re
from typing import Callable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.compat.marks import Derivation, Gradient
from din_parallel.graph import cost, functions, ops
from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import Effects, computes_gradient, is_optimizer
from din_parallel.graph.flow import Flow
from din_parallel.graph.races import put_reads_first
from din_parallel.graph.replicated.constants import DIVIDING, MULTIPLYING
from din_parallel.graph.replicated.rows import RowCounter
from din_parallel.graph.replicated.slices import Slices, study_slices
from din_parallel.graph.replicated.spread import AVERAGE, COUNT, EXTREMES, LOCAL, ROWS, SAME
from din_parallel.graph.replicated.survey import Survey
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable, producer_name

USE_SPLIT_MODE = "Split mode, the default of `din-parallel run`, has no such limit."
_WRITING = re.compile("Assign|Apply|^(Resource)?Scatter(?!Nd$)")
_SCATTERS = re.compile("(Resource)?Scatter(Add|Sub|Update|Max|Min)$")
_FILLING_A_TABLE = re.compile("Table(Insert|Remove)")


class Reduction(NamedTuple):
    """A variable's gradient that the step uses."""

    derivation: Derivation
    gradient: Gradient
    # Tells it from the variable's other gradients, in the same way on every rank.
    label: str
    slices: Slices | None


def derivations_in(subgraph: Subgraph) -> list[Derivation]:
    return [
        derivation
        for derivation in marks.of(subgraph.graph).derivations
        if any(producer_name(g.values) in subgraph.nodes for g in derivation.gradients)
    ]


class Study:
    """Raises `Unsplittable`. `rows` is the size of a full batch, which all ranks must agree on."""

    def __init__(
        self,
        step: Subgraph,
        feeds: Feeds,
        counter: RowCounter,
        fed_rows: set[str],
        rows: int | None,
        evaluate: Callable[[str], float | None],
    ) -> None:
        self.derivations = derivations_in(step)
        self.fetches, self.targets = step.fetches, step.targets
        # A step need not compute its loss, but the loss shows whether it is a mean or a sum.
        losses = [tensor for derivation in self.derivations for tensor in derivation.losses]
        self.subgraph = subgraph = step.part([*step.fetches, *losses], step.targets)
        self.effects = Effects(subgraph)
        put_reads_first(subgraph, self.effects)
        self.flow = Flow(subgraph)
        self.shapes = Shapes(subgraph, self.flow, counter.batch(subgraph, feeds), feeds)
        self.survey = Survey(
            subgraph, self.flow, self.shapes, self.derivations, fed_rows, rows, evaluate
        )
        self.writers = [n for n in self.effects.writers if n.name in step.nodes and _writes(n)]
        self.reductions = list(self._find_reductions(step))
        # For each op that stores something of the batch: the inputs that the ranks combine.
        self.combined: dict[str, list[int]] = {}
        # Variables with a row for each example, which every rank keeps for itself.
        self.own_variables: set[str] = set()
        self._rows = rows
        for node in subgraph:
            self._check(node)
        for node in self.writers:
            self._check_writer(node)
        # Ops that add a built-in batch size to a variable, as a streaming mean does.
        self.counters = {node.name for node in self.writers if self._counts_rows(node)}
        # For each call of `tf.gradients`, by identity: whether its loss is a tensor of rows.
        self.sums_rows = {id(d): self._sums_rows(d) for d in self.derivations}
        self.has_summed_loss = any(self._is_summed(derivation) for derivation in self.derivations)
        self._suspect_constants()

    def doubts(self) -> dict[str, str]:
        """The ops at which the job's gradient departs from that of one device, with why."""
        scatters = (name for name, inputs in self.combined.items() if len(inputs) > 1)
        vital = self.survey.in_loss | {node.name for node in self.subgraph.ancestry(scatters)}
        return {name: why for name, why in self.survey.doubts.items() if name in vital}

    def doubts_of_results(self) -> dict[str, str]:
        """The same for the values that are fetched or stored, and that the ranks average."""
        subgraph, survey = self.subgraph, self.survey
        pending = [*self.fetches, *(subgraph.nodes[name].inputs[1] for name in self.combined)]
        found: dict[str, str] = {}
        seen: set[str] = set()
        while pending:
            tensor = pending.pop()
            node, spread = subgraph.producer(tensor), survey.seen(tensor)
            is_summary = subgraph.dtype(tensor) == tf.string
            is_opaque = self.shapes[tensor].shape == () or (node and "PyFunc" in node.op)
            if node and not is_summary and spread.form == ROWS and is_opaque:
                found[node.name] = "is made of a rank's rows in a way that is not known"
            if not node or node.name in seen or (spread.form in (SAME, ROWS) and not is_summary):
                continue
            seen.add(node.name)
            pending += node.inputs
            if is_summary:
                continue
            if node.name in survey.doubts and node.name not in survey.in_loss:
                found[node.name] = survey.doubts[node.name]
            elif spread.form == LOCAL and spread.of_data and tensor in self.fetches:
                found[node.name] = "is not a plain count of rows"
        return found

    def touched_rows(self, reduction: Reduction) -> float:
        assert reduction.gradient.indices
        return self.shapes.estimate(self.shapes[reduction.gradient.indices].shape or ())

    def variable_shape(self, name: str | None) -> list[int] | None:
        shape = tf.TensorShape(self.subgraph.graph.get_operation_by_name(name).get_attr("shape"))
        return shape.as_list() if shape.is_fully_defined() else None

    def operations(self) -> tuple[float, float]:
        """The estimated arithmetic on a rank's own rows, and in all."""
        counts = [
            (count, any(self.survey.seen(t, node.name).form == ROWS for t in node.inputs))
            for node, count in cost.operations(self.flow, self.shapes)
        ]
        return sum(count for count, own in counts if own), sum(count for count, _ in counts)

    def _find_reductions(self, step: Subgraph) -> Iterator[Reduction]:
        labels: list[str] = []
        seen: set[str] = set()
        numbers = step.producers(t for t in step.fetches if step.dtype(t) != tf.string)
        vital = {node.name for node in step.ancestry([*numbers, *(n.name for n in self.writers)])}
        for derivation in self.derivations:
            for gradient in derivation.gradients:
                values, variable = gradient.values, gradient.variable
                users = (user.name for user in step.consumers[values])
                used = values in step.fetches or any(u not in derivation.made for u in users)
                if variable is None or not used or values in seen or values in step.feeds:
                    continue
                if self.survey.own(values).form == SAME:
                    continue
                self._require_common_ground(self.subgraph.nodes[producer_name(values)], values)
                slices = None
                if gradient.indices and producer_name(gradient.indices) not in step.nodes:
                    problem = "is the values of a sparse gradient, used without their indices"
                    raise Unsplittable(producer_name(values), problem, USE_SPLIT_MODE)
                if gradient.indices:
                    slices = study_slices(self.subgraph, self.survey, derivation, gradient, vital)
                label = f"{variable} ({labels.count(variable)})"
                labels.append(variable)
                seen.add(values)
                yield Reduction(derivation, gradient, label, slices)

    def _require_common_ground(self, node: Node, tensor: str) -> None:
        """A collective must be reached once, and by all ranks or by none."""
        if self.flow.frame(tensor):
            raise Unsplittable(node.name, "trains inside a while loop", "Take one step a run.")
        for predicate, _ in self.flow.guard(tensor):
            if self.survey.seen(predicate).form != SAME:
                problem = "is in a branch that each rank would choose by its own rows"
                raise Unsplittable(node.name, problem, USE_SPLIT_MODE)

    def _differing(self, node: Node) -> list[int]:
        spreads = (self.survey.seen(tensor, node.name) for tensor in node.inputs)
        return [index for index, spread in enumerate(spreads) if spread.form != SAME]

    def _check(self, node: Node) -> None:
        if node.op.startswith("Horovod"):
            advice = "Use either Horovod's own optimizer or din-parallel, not both."
            raise Unsplittable(node.name, "would combine the ranks a second time", advice)
        if _FILLING_A_TABLE.search(node.op) and self._differing(node):
            problem = "would fill a different table on each rank"
            raise Unsplittable(node.name, problem, USE_SPLIT_MODE)
        if node.op == "WriteScalarSummary":
            averaged = self.survey.seen(node.inputs[3]).form in (AVERAGE, COUNT)
            if averaged and self._differing(node) == [3] and not self.flow.frame(node.name):
                self.combined[node.name] = [3]

    def _check_writer(self, node: Node) -> None:
        differing = self._differing(node)
        if not differing:
            return
        spreads = [self.survey.seen(node.inputs[index], node.name) for index in differing]
        variables = sorted(self.effects.written_by([node]))
        self._require_common_ground(node, node.name)
        is_scalar = self.shapes[node.inputs[differing[-1]]].shape == ()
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
        scope, (variable,) = node.name.rpartition("/")[0], self.effects.written_by([node])
        totals = (self.subgraph.nodes[name] for name in self.combined)
        if re.search(r"(^|/)count(_\d+)?$", variable) and any(
            total.name.rpartition("/")[0] == scope and self._is_sum_of_rows(total.inputs[1])
            for total in totals
        ):
            return True
        is_fed = node.inputs[1] in self.subgraph.feeds
        if (
            is_fed
            or self._rows == 1
            or self.survey.constants.number(node.inputs[1]) != (self._rows or -1)
        ):
            return False
        self.survey.constants.guesses[node.name] = (
            f"adds {self._rows} to {variable}, which is taken to be the batch size, so it counts "
            "the rows of all ranks"
        )
        return True

    def _is_sum_of_rows(self, tensor: str) -> bool:
        node = self.subgraph.producer(tensor)
        if node and node.op in ("Cast", "Identity"):
            return self._is_sum_of_rows(node.inputs[0])
        return node is not None and node.op == "Sum" and node.name in self.survey.scaled

    def _holds_state(self, node: Node, variable: str) -> bool:
        """As a recurrent network's does from one batch to the next."""
        trainable = self.subgraph.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
        return (
            node.op in ops.OVERWRITING
            and self._rows in (self.variable_shape(variable) or ())
            and all(other.op.name != variable for other in trainable)
        )

    def _is_summed(self, derivation: Derivation) -> bool:
        if not any(gradient.variable for gradient in derivation.gradients):
            return False
        survey = self.survey
        if self.sums_rows[id(derivation)]:
            names = (producer_name(t) for t in derivation.losses if survey.own(t).degree >= 0)
            return any(name not in survey.scaled for name in names)
        return any(survey.own(tensor).sums for tensor in derivation.losses)

    def _suspect_constants(self) -> None:
        """Beside a summed loss, a division by the batch size may stand anywhere."""
        survey, summed = self.survey, self.has_summed_loss
        for node in self.subgraph:
            if node.name in survey.scaled or computes_gradient(node):
                continue
            spreads = [survey.seen(tensor, node.name) for tensor in node.inputs]
            grows = any(spread.degree == 1 and spread.of_data for spread in spreads)
            if node.op in (*DIVIDING, *MULTIPLYING):
                is_total = node.name in survey.in_loss and all(s.form != ROWS for s in spreads)
                matters = summed or grows or is_total
            else:
                matters = grows and node.op in ("Add", "AddV2", "Sub")
            for tensor, spread in zip(node.inputs, spreads):
                if matters and spread.form == SAME:
                    survey.constants.suspect(node, tensor, any(s.sums for s in spreads))

    def _sums_rows(self, derivation: Derivation) -> bool:
        """Whether the loss is a tensor of rows, which `tf.gradients` adds up."""
        survey = self.survey
        if any(survey.own(tensor).unreduced for tensor in derivation.upstream):
            raise Unsplittable(
                producer_name(derivation.upstream[0]),
                "passes one gradient on to another `tf.gradients`, which hides whether the loss "
                "is a mean or a sum",
                USE_SPLIT_MODE,
            )
        losses = {tensor: survey.own(tensor) for tensor in derivation.losses}
        rows = [t for t, s in losses.items() if s.form == ROWS and self.shapes[t].shape != ()]
        of_variables = any(gradient.variable for gradient in derivation.gradients)
        for tensor, spread in losses.items():
            if of_variables and spread.form not in (SAME, AVERAGE) and tensor not in rows:
                doubt = "is a loss that counts as a mean, though the graph does not show that"
                survey.doubts.setdefault(producer_name(tensor), doubt)
            elif spread.form == AVERAGE and (of_variables or not spread.sums):
                self._doubt_input_gradients(derivation)
        if not rows or not of_variables:
            return False
        if len(rows) < len(losses):
            problem = "is one of several losses, of which only some are tensors of rows"
            raise Unsplittable(producer_name(rows[0]), problem, "Add them up to one scalar.")
        for tensor in rows:
            survey.divides_by_batch(tensor)
        return True

    def _doubt_input_gradients(self, derivation: Derivation) -> None:
        for gradient in derivation.gradients:
            users = self.subgraph.consumers[gradient.values]
            scaled = [user for user in users if user.op != "Sign" and not computes_gradient(user)]
            if gradient.variable is None and scaled:
                doubt = "is an input's gradient, whose scale depends on the size of the batch"
                self.survey.doubts[producer_name(gradient.values)] = doubt


def _writes(node: Node) -> bool:
    """A graph function that is given a variable usually only reads it."""
    if not functions.calls_any(node.operation):
        return True
    called = functions.called_by(node.operation.node_def, node.operation.graph).values()
    return any(_WRITING.search(inner.op) for function in called for inner in function.node_def)

"""Writes a study out as a plan: copies of the script's ops, with the exchanges between them."""

from __future__ import annotations

from typing import Callable, Collection, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.marks import Update
from din_parallel.graph import ops, rng
from din_parallel.graph.builder import Output, set_attr
from din_parallel.graph.copier import Copier
from din_parallel.graph.plan import Fetch, Plan, Program
from din_parallel.graph.replicated.exchange import ReplicaExchange, Wire, labelled
from din_parallel.graph.replicated.gradients import Accumulators, Reduced, Reducer
from din_parallel.graph.replicated.merging import Roles
from din_parallel.graph.replicated.spread import (
    AVERAGE,
    COUNT,
    PER_RANK,
    ROWS,
    SAME,
    TO_JOB,
    TO_SHARE,
)
from din_parallel.graph.replicated.stores import variable_shape
from din_parallel.graph.replicated.study import Reduction, Study
from din_parallel.graph.subgraph import Node, producer_name

_RATE = "the factor of the learning rate"
_RANKS = "the number of ranks"
_FED_FACTORS = (TO_SHARE, TO_JOB, PER_RANK, _RANKS, _RATE)


class Recipe(NamedTuple):
    """What a plan depends on besides the graph."""

    wire: Wire | None
    # The labels of the sparse gradients that travel dense.
    dense: Collection[str]
    # Gives a sampler's seed, from its name and whether each rank draws for itself.
    seed: Callable[[str, bool], int]
    # The runs that make one update, and whether this plan is for the last of them.
    runs: int = 1
    applies: bool = True
    # The optimizers whose rates are scaled.
    updates: Sequence[Update] = ()
    # For a rank that trains apart, with no wire. It steps by its own estimate of the job's
    # gradient, so that the ranks' average after one step is the job's step.
    roles: Roles | None = None


class ReplicaPlan(NamedTuple):
    plan: Plan
    factors_input: str
    manifest: list[str]
    # Each accumulator with its value when it holds nothing.
    accumulators: Mapping[str, np.ndarray]

    def factors(self, share: float, ranks: int, rate: float) -> dict[str, np.ndarray]:
        numbers = [share, 1 / share, 1 / ranks, ranks, rate]
        return {self.factors_input: np.array(numbers, np.float64)}


def rewrite(name: str, study: Study, recipe: Recipe) -> ReplicaPlan:
    return _Rewriter(name, study, recipe).write()


class _Rewriter(Copier):
    def __init__(self, name: str, study: Study, recipe: Recipe) -> None:
        super().__init__(name, study.subgraph, study.flow, study.effects)
        build = self._builder
        self._study = study
        self._survey = study.survey
        self._recipe = recipe
        self._exchange = ReplicaExchange(build, self._local, recipe.wire)
        self._factors_input = build.placeholder(tf.float64, [len(_FED_FACTORS)])
        fields = build.op("Unpack", self._factors_input, num=len(_FED_FACTORS))
        self._factors = {kind: fields.sibling(index) for index, kind in enumerate(_FED_FACTORS)}
        self._accumulators = Accumulators(build, recipe.applies)
        carried = self._accumulators if recipe.runs > 1 else None
        self._reducer = Reducer(build, self._exchange, self._own, carried)
        losses = (t for derivation in study.derivations for t in derivation.losses)
        totals = [t for t in losses if study.survey.own(t).form == AVERAGE]
        self._of_losses = study.subgraph.descendants(study.subgraph.producers(totals))
        self._scales = self._find_scales()
        self._scaled: dict[str, Output] = {}
        self._reduced: dict[str, Reduced] = {}
        self._reductions: dict[str, Reduction] = {}
        self._norms: dict[str, Reduction] = {}
        for reduction in study.reductions if recipe.applies else ():
            gradient, slices = reduction.gradient, reduction.slices
            self._reductions.update({t: reduction for t in gradient[1:] if t})
            self._norms.update(dict.fromkeys(slices.norms if slices else (), reduction))
        # Between updates only the statistics of the batch move, as they do in each run.
        kept = {*study.stores.combined, *study.stores.counters, *self._state_writers()}
        self._skipped = {n.name for n in study.writers if not recipe.applies and n.name not in kept}

    def write(self) -> ReplicaPlan:
        self._copy_all()
        fetches = [Fetch(self._of_one_run(t, self._get(t, None)).name) for t in self._study.fetches]
        for reduction in () if self._recipe.applies else self._study.reductions:
            self._reducer.collect(reduction, self._weight(reduction))
        collective_time = self._exchange.finish()
        self._variables.node.extend(self._accumulators.variables)
        collectives = [self._exchange.last] if self._exchange.last else []
        plan = self._plan(fetches)
        plan = plan._replace(
            step=Program(fetches, [*plan.step.targets, *self._accumulators.stores, *collectives]),
            has_collectives=bool(collectives and self._recipe.wire),
            collective_time=collective_time.name if collective_time else None,
        )
        return ReplicaPlan(
            plan, self._factors_input.name, self._exchange.manifest, self._accumulators.empty
        )

    def _state_writers(self) -> list[str]:
        own = self._study.stores.own_variables
        return [node.name for node in self._study.writers if self._effects.written_by([node]) & own]

    def _find_scales(self) -> dict[str, Output]:
        """For each tensor that is scaled, forward or backward: the factor."""
        runs = self._recipe.runs
        # The loss is an estimate for the rows of all the runs that make an update.
        scaled = {
            name: self._times(self._factors[kind], runs if kind == TO_JOB else 1 / runs)
            for name, kind in self._survey.scaled.items()
        }
        scales = {self._subgraph.nodes[name].outputs[0]: factor for name, factor in scaled.items()}
        # The gradient of an input is that of the rank's own rows, as it should be.
        for derivation in self._study.derivations:
            if any(gradient.variable for gradient in derivation.gradients):
                for name in scaled.keys() & derivation.backward.keys():
                    scales.update(dict.fromkeys(derivation.backward[name], scaled[name]))
        return scales

    def _of_one_run(self, tensor: str, x: Output) -> Output:
        """A sum that is no loss, such as a metric's, is of the rows that this run has seen."""
        spread = self._survey.seen(tensor)
        if spread.form != AVERAGE or spread.degree != 1 or producer_name(tensor) in self._of_losses:
            return x
        runs = self._recipe.runs
        return x if runs == 1 else self._multiplied(x, self._builder.constant(1 / runs, tf.float64))

    def _times(self, factor: Output, number: float) -> Output:
        constant = self._builder.constant(number, tf.float64)
        return factor if number == 1 else self._builder.op("Mul", factor, constant)

    def _multiplied(self, x: Output, factor: Output) -> Output:
        return self._builder.op("Mul", x, self._builder.cast(factor, x.dtype))

    def _weight(self, reduction: Reduction) -> Output:
        one, is_apart = self._builder.constant(1, tf.float64), self._recipe.roles is not None
        if self._study.losses.are_rows(reduction.derivation):
            return self._factors[TO_JOB] if is_apart else one
        return self._times(one if is_apart else self._factors[TO_SHARE], 1 / self._recipe.runs)

    def _own(self, tensor: str) -> Output:
        if tensor not in self._scales:
            return self._whole(tensor)
        if tensor not in self._scaled:
            self._scaled[tensor] = self._multiplied(self._whole(tensor), self._scales[tensor])
        return self._scaled[tensor]

    def _get(self, tensor: str, user: str | None) -> Output:
        if tensor in self._reductions and self._survey.is_reduced(tensor, user):
            reduction = self._reductions[tensor]
            reduced = self._reduce(reduction)
            is_indices = tensor == reduction.gradient.indices
            return reduced.indices if reduced.indices and is_indices else reduced.values
        if any(tensor in update.rates and user in update.made for update in self._recipe.updates):
            return self._multiplied(self._own(tensor), self._factors[_RATE])
        return self._own(tensor)

    def _reduce(self, reduction: Reduction) -> Reduced:
        if reduction.label not in self._reduced:
            gradient = reduction.gradient
            is_dense = reduction.label in self._recipe.dense
            self._reduced[reduction.label] = self._reducer.reduce(
                reduction,
                self._weight(reduction),
                self._flow.guard(gradient.values),
                variable_shape(self._study.subgraph, gradient.variable) if is_dense else None,
            )
        return self._reduced[reduction.label]

    def _copy(self, node: Node) -> None:
        build, name = self._builder, self._copy_name(node.name)
        if node.name in self._norms:
            norm = self._reduce(self._norms[node.name]).norm
            build.op("Identity", norm, after=self._controls(node), name=name)
            return
        inputs = [self._get(tensor, node.name) for tensor in node.inputs]
        if node.name in self._skipped:
            self._skip(node, inputs)
            return
        for index in self._study.stores.combined.get(node.name, ()):
            inputs[index] = self._combine(node, index, inputs[index])
        if node.name in self._study.stores.counters and not self._recipe.roles:
            inputs[1] = self._multiplied(inputs[1], self._factors[_RANKS])
        if node.op == "ScalarSummary":
            inputs[1] = self._of_one_run(node.inputs[1], inputs[1])
        definition = self._definition(node)
        if ops.is_sampler(node.op) and node.op not in rng.STATEFUL and "seed" in definition.attr:
            # A copy of a seeded op would repeat the numbers of the op and of its other copies.
            apart = self._survey.own(node.outputs[0]).form != SAME
            set_attr(definition, "seed2", self._recipe.seed(node.name, apart))
        self._add(node, definition, inputs)

    def _skip(self, node: Node, inputs: Sequence[Output]) -> None:
        after = [*self._controls(node), *(x.node for x in inputs[1:])]
        name = self._copy_name(node.name)
        if node.outputs:
            self._builder.op("RefIdentity", inputs[0], after=after, name=name)
        else:
            self._builder.node("NoOp", [f"^{other}" for other in (inputs[0].node, *after)], name)

    def _combine(self, node: Node, index: int, x: Output) -> Output:
        """What the ranks together give an op that stores something of the batch."""
        guard = self._flow.guard(node.name)
        form = self._survey.seen(node.inputs[index], node.name).form
        variables = sorted(self._effects.written_by([node])) or [producer_name(node.inputs[2])]
        payload = labelled(f"input {index} of {node.op} on {variables[0]}")
        if form in (ROWS, SAME):
            return self._exchange.join(x, 0, 1, guard, payload)
        if form == AVERAGE:
            x, roles = self._of_one_run(node.inputs[index], x), self._recipe.roles
            # What is averaged in a merge gets its weight there.
            if not roles or variables[0] in roles.tallies:
                x = self._multiplied(x, self._factors[TO_SHARE])
        return self._exchange.reduce(x, "Sum" if form in (AVERAGE, COUNT) else form, guard, payload)

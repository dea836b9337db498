"""Holds a replicated step to the script's own graph on the same batches, for `verify`."""

from typing import Any, Collection, Dict, List, Sequence

import numpy as np

from din_parallel.engine.comparison import differences
from din_parallel.engine.executor import SessionState
from din_parallel.engine.route import Route
from din_parallel.engine.step_test import StepTest, Values
from din_parallel.engine.verification import Finding
from din_parallel.graph import rng
from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import is_data
from din_parallel.graph.replicated.aggregation import COMBINED
from din_parallel.graph.replicated.analysis import Analysis, Reduction
from din_parallel.graph.replicated.rewrite import own_stream
from din_parallel.graph.replicated.slices import JOINED
from din_parallel.graph.subgraph import Unsplittable, producer_name
from din_parallel.modes.replicate import fetches
from din_parallel.modes.replicate.mode import ReplicateMode

_TOPIC = "the verifying of a step"


class ReplicaStepTest:
    """The script's graph computes each batch's gradients, NumPy averages them, and it applies them.

    None of the plan's ops has a part in that. Samplers and Python calls run only once, in the
    plan, and the script's graph is fed their results. Cut into stages, it would decide its races
    otherwise than as a whole, so it gets the order that one device has been seen to take.
    """

    def __init__(
        self,
        mode: ReplicateMode,
        state: SessionState,
        body: Route,
        analysis: Analysis,
        drawn_apart: Collection[str],
    ) -> None:
        assert mode.verification
        self._mode, self._state, self._body = mode, state, body
        self._verification = mode.verification
        self._reductions = reductions = analysis.reductions
        subgraph, flow = analysis.subgraph, analysis.flow
        for reduction in reductions:
            if flow.guard(reduction.gradient.values):
                problem = "is a gradient inside a branch, where `verify` cannot read it"
                raise Unsplittable(producer_name(reduction.gradient.values), problem, "")
        once = [
            node
            for node in map(subgraph.nodes.__getitem__, analysis.effects.obstacles)
            if (node.rule.random or node.rule.calls_python)
            and not (flow.frame(node.name) or flow.guard(node.name))
        ]
        self._observed = [t for node in once for t in node.outputs if is_data(subgraph.dtype(t))]
        for slices in filter(None, (reduction.slices for reduction in reductions)):
            # There, rows that one batch has once would count N times in a plain concatenation.
            if any(part.becomes != JOINED for part in slices.parts):
                self._observed += [subgraph.nodes[name].outputs[0] for name in slices.norms]
        gradients = [tensor for reduction in reductions for tensor in _tensors(reduction)]
        self.probes = [*self._observed, *gradients]
        self._own_streams = {
            rng.stream_name(name): rng.stream_name(own_stream(subgraph.nodes[name]).name)
            for name in drawn_apart
        }

        def stage(wanted: Sequence[str], targets: Sequence[str], fed: Sequence[str]) -> Route:
            done = {*subgraph.done, *(node.name for node in once)}
            # A tensor may wait for an update that it takes no value from.
            seen = {node.name for node in subgraph.ancestors(subgraph.producers(wanted))}
            first = (node.name for node in analysis.writers if node.name in seen)
            targets = [*targets, *(name for name in first if not flow.frame(name))]
            part = subgraph.part(wanted, targets, [*self._observed, *fed], done)
            for node in list(part):
                edges = set(subgraph.nodes[node.name].controls).difference(node.controls)
                part.add_controls(node, edges.intersection(part.nodes))
            part.forget_unused_feeds()
            return Route(part)

        # A gradient may wait for the update that an earlier one makes.
        self._stages: List[Route] = []
        updated = subgraph.descendants(subgraph.producers(gradients), by_controls=False)
        # A gradient may also read a statistic that the ranks have combined and stored just before.
        read = {
            n.name for n in subgraph.ancestors(subgraph.producers(gradients), by_controls=False)
        }
        self._stored: Dict[str, str] = {}
        for (name, position), (how, variable) in analysis.stores.combined.items():
            tensor = subgraph.nodes[name].inputs[position]
            is_plain = len(subgraph.consumers[tensor]) == 1 and not flow.guard(name)
            if variable in read and how in COMBINED and is_plain and name not in updated:
                self._stored[tensor] = how
        self._storing = stage(list(self._stored), [], [])
        earlier = list(self._stored)
        self._scalars = {
            tensor: analysis.aggregations.of(tensor)
            for tensor in subgraph.fetches
            if analysis.aggregations.of(tensor) in COMBINED and producer_name(tensor) not in updated
        }
        for derivation in analysis.derivations:
            own = [t for r in reductions if r.derivation is derivation for t in _tensors(r)]
            self._stages += [stage(own, [], earlier)] if own else []
            earlier = [*earlier, *own]
        self._fetching = stage(list(self._scalars), [], earlier)
        updates = [node for node in analysis.writers if node.name not in analysis.stores.of_batch]
        self._updating = stage([], [node.name for node in updates], earlier)
        of_batch = (subgraph.nodes[name] for name in analysis.stores.of_batch)
        self._judged = analysis.effects.written_by(updates) - analysis.effects.written_by(of_batch)
        self._test = StepTest(body, gradients, mode.verification.rtol)

    def snapshot(self) -> Values:
        names = [*self._body.writes, *self._own_streams.values()]
        return self._state.replica.variables.snapshot(names)

    def judge(
        self,
        before: Values,
        feeds: Feeds,
        weights: Sequence[float],
        values: List[Any],
        sharded: Collection[str],
    ) -> None:
        """It is collective. `values` are the fetches and the probes of the step just taken."""
        group, variables = self._mode.group, self._state.replica.variables
        actual = dict(zip([*self._body.subgraph.fetches, *self.probes], values))
        known = {**feeds, **{tensor: actual[tensor] for tensor in self._observed}}
        start = {**before, **{name: before[own] for name, own in self._own_streams.items()}}

        def run(stage: Route) -> Values:
            variables.restore(start)
            found = self._state.run_stage(stage, known, prints=False)
            return dict(zip(stage.subgraph.fetches, map(np.array, found)))

        def combined(stage: Route, ways: Dict[str, str]) -> Values:
            by_rank = group.allgather(_TOPIC, run(stage))
            return {
                tensor: fetches.aggregate(how, [own[tensor] for own in by_rank], weights)
                for tensor, how in ways.items()
            }

        with self._mode.report.timing("verifying"):
            after = self.snapshot()
            known.update(combined(self._storing, self._stored))
            for stage in self._stages:
                known.update(self._averaged(group.allgather(_TOPIC, run(stage)), weights))
            scalars = combined(self._fetching, self._scalars)
            run(self._updating)
            expected = variables.snapshot(self._judged)
            exact = self._test.unjudged(self._judged.intersection(sharded))
            if exact:
                averaged = dict(known)
                known.update((t, actual[t]) for r in self._reductions for t in _tensors(r))
                run(self._updating)
                known.update(averaged)
            updated = variables.snapshot(exact)
            variables.restore(after)
            findings = [
                *self._gradients(known, actual),
                *self._test.fetches(scalars, actual),
                *self._test.variables(before, expected, after, updated),
            ]
        everyones = [finding for own in group.allgather(_TOPIC, findings) for finding in own]
        is_divided = bool(self._reductions) and sum(map(bool, weights)) > 1
        self._verification.record(everyones, is_divided)

    def _averaged(self, by_rank: Sequence[Values], weights: Sequence[float]) -> Values:
        found: Dict[str, Any] = {}
        batches = [(own, weight) for own, weight in zip(by_rank, weights) if weight]
        for gradient in (r.gradient for r in self._reductions if r.gradient.values in by_rank[0]):
            terms = [own[gradient.values] * weight for own, weight in batches]
            total = np.concatenate(terms) if gradient.indices else np.sum(terms, 0)
            found[gradient.values] = np.asarray(total, by_rank[0][gradient.values].dtype)
            if gradient.indices:
                indices = [own[gradient.indices] for own, _ in batches]
                found[gradient.indices] = np.concatenate(indices)
        return found

    def _gradients(self, expected: Values, actual: Values) -> List[Finding]:
        right, ours = (
            [[values[tensor] for tensor in _tensors(r)] for r in self._reductions]
            for values in (expected, actual)
        )
        found = differences(right, ours, self._verification.rtol)
        return [
            Finding("gradient", str(reduction.gradient.variable), difference)
            for reduction, difference in zip(self._reductions, found)
        ]


def _tensors(reduction: Reduction) -> List[str]:
    return [*filter(None, [reduction.gradient.indices]), reduction.gradient.values]

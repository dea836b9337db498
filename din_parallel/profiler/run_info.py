"""Finds out whether one kind of run trains, on how many rows, and with what loss."""

from typing import Any, Dict, List, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.compat.seam import Run
from din_parallel.engine.route import Route
from din_parallel.graph.effects import is_data
from din_parallel.graph.replicated.rows import RowCounter, find_rows
from din_parallel.graph.subgraph import Node, Subgraph, producer_name


class RunInfo:
    """Holds what the profiler knows about the runs that have the same feeds and fetches."""

    def __init__(self, graph: tf.Graph, run: Run, recurs: bool) -> None:
        # Whether an earlier session has made such runs.
        self.recurs = recurs
        self._run = run._replace(feeds=dict.fromkeys(run.feeds), unsplit=list, widen=None)
        self._subgraph = subgraph = self._subgraph_with(graph)
        route = Route(subgraph)
        effects, self.is_step = route.effects, route.is_step
        saves = any(node.rule.saves for node in subgraph)
        self.uses_model = saves or (effects.heavy and bool(effects.reads))
        self.loss_name = self._find_loss(graph) if route.trains or route.gives_gradients else None
        reads = (node for node in subgraph if node.rule.dequeues)
        self._batch = [
            tensor
            for node in reads
            if graph.is_fetchable(node.operation)
            for tensor in node.outputs
            if is_data(subgraph.dtype(tensor))
        ]
        self._counter: Optional[RowCounter] = None

    def extra_fetches(self, with_rows: bool) -> Tuple[str, ...]:
        wanted = [*filter(None, [self.loss_name]), *(self._batch if with_rows else ())]
        return tuple(t for t in wanted if t not in self._run.fetches and t not in self._run.feeds)

    def loss(self, known: Dict[str, Any]) -> Optional[float]:
        return float(np.mean(known[self.loss_name])) if self.loss_name else None

    def rows(self, known: Dict[str, Any]) -> Optional[int]:
        """`known` holds the run's feeds and fetches."""
        arrays = {name: np.asarray(known[name]) for name in self._batch or self._run.feeds}
        if self._counter is None:
            self._counter = counter = find_rows(self._subgraph, arrays)
            if self._batch and counter.axes:
                # From now on the smallest tensor will do, as a fetch may cost a copy.
                name = min(counter.axes, key=lambda name: arrays[name].nbytes)
                self._counter = counter._replace(axes={name: counter.axes[name]})
                self._batch = [name]
        return self._counter.rows(arrays)

    def _subgraph_with(self, graph: tf.Graph, *extra: str) -> Subgraph:
        run = self._run
        fetches = [*run.fetches, *extra]
        return Subgraph(graph, fetches, [*run.targets], {*run.feeds}, (), dict(run.connections))

    def _find_loss(self, graph: tf.Graph) -> Optional[str]:
        """What the step differentiates, if fetching it needs no input and has no effect."""
        nodes = self._subgraph.nodes
        losses: List[str] = [
            derivation.losses[0]
            for derivation in marks.of(graph).derivations
            if derivation.losses
            and any(g.variable and producer_name(g.values) in nodes for g in derivation.gradients)
        ]
        for name in losses[:1]:
            tensor = graph.get_tensor_by_name(name)
            if tensor.dtype.is_floating and graph.is_fetchable(tensor):
                added = (n for n in self._subgraph_with(graph, name) if n.name not in nodes)
                if all(map(_is_harmless, added)):
                    return name
        return None


def _is_harmless(node: Node) -> bool:
    definition = node.op_def
    writes = any(argument.is_ref for argument in definition.input_arg)
    reads = node.rule.variable or node.rule.reads_variable
    return not node.rule.placeholder and not writes and (reads or not definition.is_stateful)

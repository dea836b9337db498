"""Runs a part of the script's own graph on one rank, without making its large tables whole."""

from typing import Any, Callable, ContextManager, Dict, List, Mapping, Set

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.route import Route
from din_parallel.engine.shards import Shards
from din_parallel.engine.subgraph_runner import SubgraphRunner
from din_parallel.graph import shards
from din_parallel.graph.effects import Effects
from din_parallel.graph.flow import Flow
from din_parallel.graph.subgraph import Node, Subgraph


def lookups_in(part: Subgraph, tables: Set[str]) -> Dict[str, str]:
    """Return the ops that take some rows of these tables, or just their shapes, with the table."""
    flow, effects, found = part.derived(Flow), part.derived(Effects), {}
    for node in (block.nodes[0] for block in flow.blocks if tables and not block.loop):
        rule = node.rule
        if (rule.looks_up or rule.gives_shape or rule.shape_of_variable) and not flow.guard(
            node.name
        ):
            table = effects.variable_read_by(node.inputs[0])
            if table in tables and not node.attr("batch_dims", 0) and _is_by_rows(node):
                found[node.name] = table
    return found


def _is_by_rows(node: Node) -> bool:
    return all(tf.get_static_value(axis) == 0 for axis in list(node.operation.inputs)[2:])


def with_lookups_fed(part: Subgraph, lookups: Mapping[str, str]) -> Subgraph:
    given = [part.nodes[name].outputs[0] for name in lookups]
    return part.part(part.fetches, part.targets, given) if given else part


class Reference:
    """The rows that it looks up in `tables` come from their owners by way of Python, and are fed.

    No op of a plan has a part in that.
    """

    def __init__(self, part: Subgraph, tables: Set[str], replica: Replica, store: Shards) -> None:
        self._shards, self._part = store, part
        self._lookups = lookups_in(part, tables - part.derived(Effects).writes)
        rest = with_lookups_fed(part, self._lookups)
        self._needs = Route(rest).values
        self._runner = SubgraphRunner(rest, replica)
        # Ids may come from an earlier lookup, so each stage finds those that it can.
        self._stages: List[Any] = []
        pending = [part.nodes[name] for name in self._lookups]
        given: List[str] = []
        while pending:
            later = part.descendants(n for node in pending for n in part.followers(node.name))
            ready = [node for node in pending if node.name not in later]
            ids = part.part(sorted({t for node in ready for t in node.inputs[1:2]}), (), given)
            self._needs |= Route(ids).values
            self._stages.append((ready, ids.fetches, SubgraphRunner(ids, replica)))
            given += [node.outputs[0] for node in ready]
            pending = [node for node in pending if node.name in later]

    def run(
        self, feeds: Mapping[str, Any], undoing: Callable[[], ContextManager[Any]]
    ) -> List[Any]:
        """Each stage runs within `undoing`, and so draws the same random numbers."""
        known = dict(feeds)
        self._shards.collect(self._needs)
        for nodes, tensors, runner in self._stages:
            with undoing():
                ids = dict(zip(tensors, runner.run(known, prints=False)))
            known.update((node.outputs[0], self._answer(node, ids)) for node in nodes)
        with undoing():
            # A fetched array may be a variable's own memory.
            return [
                np.copy(x) if isinstance(x, np.ndarray) else x
                for x in self._runner.run(known, False)
            ]

    def _answer(self, node: Node, found: Mapping[str, Any]) -> np.ndarray:
        table = self._lookups[node.name]
        shape = shards.shape_of(self._shards.policy.node(table))
        if not node.rule.looks_up:
            return np.array(shape, self._part.dtype(node.outputs[0]).as_numpy_dtype)
        ids = np.asarray(found[node.inputs[1]])
        if ids.size and not 0 <= ids.min() <= ids.max() < shape[0]:
            raise tf.errors.InvalidArgumentError(None, None, f"an id is not in [0, {shape[0]})")
        return self._shards.rows(table, ids.ravel()).reshape(*ids.shape, *shape[1:])

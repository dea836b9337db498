"""Has the owners of a sharded table answer the lookups of a run that one rank makes alone."""

import functools
from typing import Any, Dict, FrozenSet, Iterator, List, Mapping, NamedTuple, Optional, Set

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.route import Route
from din_parallel.engine.shards import Shards
from din_parallel.graph import shards
from din_parallel.graph.effects import Effects, is_data, only_makes_a_handle
from din_parallel.graph.flow import Flow
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable


class Stage(NamedTuple):
    # Computes the ids of these lookups.
    route: Route
    lookups: List[Node]


def lookups_in(part: Subgraph, tables: Set[str]) -> Dict[str, str]:
    """Return the ops that take some rows of these tables, or just their shapes, with the table."""
    flow, effects, found = part.derived(Flow), part.derived(Effects), {}
    for node in (block.nodes[0] for block in flow.blocks if tables and not block.loop):
        rule = node.rule
        needs_little = rule.reads_rows or rule.gives_shape or rule.shape_of_variable
        if needs_little and not flow.guard(node.name):
            table = effects.variable_read_by(node.inputs[0])
            if table in tables and _can_be_answered(node):
                found[node.name] = table
    return found


def _can_be_answered(node: Node) -> bool:
    if node.rule.pools_rows:
        # It is run on other inputs, which must not be one tensor, or repeat what it waits for.
        return len(set(node.inputs)) == len(node.inputs) and not node.controls
    axes = list(node.operation.inputs)[2:]
    return not node.attr("batch_dims", 0) and all(tf.get_static_value(x) == 0 for x in axes)


def with_lookups_fed(part: Subgraph, lookups: Mapping[str, str]) -> Subgraph:
    given = [part.nodes[name].outputs[0] for name in lookups]
    return part.part(part.fetches, part.targets, given) if given else part


def in_rounds(part: Subgraph, lookups: Mapping[str, str]) -> Iterator[List[Node]]:
    """Ids may come from an earlier lookup, so each round has those whose ids can be known."""
    pending = [part.nodes[name] for name in lookups]
    while pending:
        later = part.descendants(n for node in pending for n in part.followers(node.name))
        yield [node for node in pending if node.name not in later]
        pending = [node for node in pending if node.name in later]


def ids_of(lookups: List[Node]) -> List[str]:
    return sorted({tensor for node in lookups for tensor in node.inputs[1:]})


def answers(
    store: Shards,
    replica: Replica,
    nodes: List[Node],
    tables: Mapping[str, str],
    known: Mapping[str, Any],
) -> Dict[str, np.ndarray]:
    """Return what these ops would, by the names of their results. `known` has their ids."""
    return {n.outputs[0]: _answer(store, replica, n, tables[n.name], known) for n in nodes}


def _answer(
    store: Shards, replica: Replica, node: Node, table: str, known: Mapping[str, Any]
) -> np.ndarray:
    shape = shards.shape_of(store.policy.node(table))
    if not node.rule.reads_rows:
        return np.array(shape, node.operation.outputs[0].dtype.as_numpy_dtype)
    ids = np.asarray(known[node.inputs[1]])
    wrong = (ids < 0) | (ids >= shape[0])
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), ids.shape)
        index = f"[{','.join(map(str, place))}]" if place else ""
        told = f"indices{index} = {ids[place]} is not in [0, {shape[0]})"
        if node.rule.pools_rows:
            told = f"Bad: indices{index} == {ids[place]} out of range [0, {shape[0]})"
        # The script's session finds the op by this tag.
        tag = "[[{{node " + node.name + "}}]]"
        raise tf.errors.InvalidArgumentError(None, None, f"{told}\n\t {tag}")
    rows = store.line.between_steps(functools.partial(store.rows, table, ids.ravel()))
    if node.rule.looks_up:
        return rows.reshape((*ids.shape, *shape[1:]))
    places = np.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    operands = rows, places, *(np.asarray(known[tensor]) for tensor in node.inputs[2:])
    return np.asarray(replica.fetch(node.outputs, (), dict(zip(node.inputs, operands)))[0])


class StagedRun(NamedTuple):
    """The stages find ids, and the rest is then fed the rows."""

    tables: Dict[str, str]
    stages: List[Stage]
    rest: Route

    @classmethod
    def of(cls, route: Route, tables: FrozenSet[str]) -> Optional["StagedRun"]:
        """Return None if that would spare no table, or an op with an effect would not run once."""
        whole = route.subgraph
        try:
            flow, lookups = whole.derived(Flow), lookups_in(whole, set(tables))
        except Unsplittable:
            return None
        stages: List[Stage] = []
        given: List[str] = []
        for nodes in in_rounds(whole, lookups):
            controls = sorted({name for node in nodes for name in node.controls})
            ids = whole.part(ids_of(nodes), controls, given)
            # The later stages are fed what such ops have given, such as an iterator's batch.
            once = [node for node in ids if _has_effect(node, route)]
            drawn = [tensor for node in once for tensor in node.outputs if tensor not in given]
            is_straight = not any(flow.frame(n.name) or flow.guard(n.name) for n in once)
            if not (is_straight and all(is_data(whole.dtype(tensor)) for tensor in drawn)):
                return None
            stages.append(Stage(Route(whole.part([*ids.fetches, *drawn], controls, given)), nodes))
            given += [*drawn, *(node.outputs[0] for node in nodes)]
        rest = Route(whole.part(whole.fetches, whole.targets, given))
        parts = [*(stage.route for stage in stages), rest]
        effects = [n.name for part in parts for n in part.subgraph if _has_effect(n, route)]
        if sorted(effects) != sorted(node.name for node in whole if _has_effect(node, route)):
            return None
        spared = set(lookups.values()).difference(*(part.values for part in parts))
        return cls(lookups, stages, rest) if spared else None


def _has_effect(node: Node, route: Route) -> bool:
    if only_makes_a_handle(node, route.subgraph):
        return bool(route.effects.written_by([node]))
    is_impure = node.name in route.effects.obstacles or node.rule.rng_op or node.rule.prints
    return bool(is_impure or route.effects.written_by([node]))

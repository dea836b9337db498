"""Initialises, restores and saves large variables without making them whole on any rank."""

import contextlib
import functools
import os
from typing import Any, Dict, List, Mapping, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat import seam
from din_parallel.compat.scratch_graph import open_session, scratch_graph
from din_parallel.engine import bundle, initial_values
from din_parallel.engine.executor import Executor
from din_parallel.engine.route import Route
from din_parallel.graph import shards
from din_parallel.graph.batch import as_array
from din_parallel.graph.flow import Flow
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable


class Piecewise:
    """Takes that part out of a local run, and has the executor make the rest as it is written."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._shards, self._state = executor, executor.shards, executor.state
        self._route = functools.lru_cache(maxsize=None)(self._route_of)

    def run(self, route: Route, run: seam.Run) -> Optional[List[Any]]:
        """Return None, having done nothing, if the run has no such part."""
        if not route.stores or route.trains or route.lacks_a_feed or run.connections:
            return None
        large = self._shards.policy.large(route.values)
        if not large or not _is_straight(route.subgraph, route.stores):
            return None
        feeds = {name: as_array(value) for name, value in run.feeds.items()}
        if route.effects.writers:
            return self._assign(route, run, feeds, large)
        return self._save(route, run, feeds, self._shards.away(large))

    def _route_of(
        self, fetches: Sequence[str], targets: Sequence[str], feeds: Any, done: Any
    ) -> Route:
        return Route(Subgraph(self._state.graph, fetches, targets, feeds, done))

    def _locally(
        self,
        fetches: Sequence[str],
        targets: Sequence[str],
        feeds: Mapping[str, Any],
        done: Sequence[str] = (),
        options: Any = None,
    ) -> List[Any]:
        part = self._route(tuple(fetches), tuple(targets), frozenset(feeds), frozenset(done))
        with self._executor.locally(part, "single", part.effects.writes):
            if done:
                return self._state.run_stage(part, feeds, options)
            return self._state.replica.fetch(fetches, targets, feeds, options)

    def _keys(self, node: Node, feeds: Mapping[str, Any]) -> Any:
        """Return the prefix and the keys that a save or a restore is given."""
        prefix, names, specs = self._locally(node.inputs[:3], [], feeds)
        keys = [bundle.Key(name.decode(), spec.decode()) for name, spec in zip(names, specs)]
        return os.fsdecode(as_array(prefix).item()), keys

    def _save(
        self, route: Route, run: seam.Run, feeds: Dict[str, Any], away: Set[str]
    ) -> Optional[List[Any]]:
        found = {
            node: {
                i: name
                for i, name in enumerate(map(route.effects.variable_read_by, node.inputs[3:]))
                if name in away
            }
            for node in route.stores
            if not node.controls
        }
        saves = {node: names for node, names in found.items() if names}
        if not saves:
            return None

        def save_all() -> None:
            for node, names in saves.items():
                prefix, keys = self._keys(node, feeds)
                large = {
                    i: self._shards.in_pieces(n) for i, n in names.items() if self._shards.away([n])
                }
                bundle.write(prefix, keys, large, functools.partial(self._save_small, node, feeds))

        self._shards.line.between_steps(save_all)
        return self._locally(run.fetches, run.targets, feeds, [n.name for n in saves], run.options)

    def _save_small(
        self,
        node: Node,
        feeds: Mapping[str, Any],
        prefix: str,
        keys: Sequence[bundle.Key],
        stand_ins: Mapping[int, np.ndarray],
    ) -> None:
        columns = (np.array([text.encode() for text in column], object) for column in zip(*keys))
        given = dict(zip(node.inputs, [as_array(os.fsencode(prefix)), *columns]))
        given.update((node.inputs[3 + position], value) for position, value in stand_ins.items())
        self._locally([], [node.name], {**feeds, **given})

    def _assign(
        self, route: Route, run: seam.Run, feeds: Dict[str, Any], large: Set[str]
    ) -> Optional[List[Any]]:
        subgraph, restored = route.subgraph, {}
        assigns = {
            node: variable
            for node in route.stores
            for variable in large & route.effects.written_by([node])
            if _stands_alone(subgraph, node)
        }
        sources = {node: _source(subgraph, node) for node in assigns}
        values: Dict[Node, bundle.Pieces] = {}
        for node in [node for node in subgraph if node.rule.restores_bundle and not node.controls]:
            wanted = {
                tensor: assign for assign, tensor in sources.items() if tensor in node.outputs
            }
            # Whatever is wrong with the checkpoint, the script's own op will say.
            with contextlib.suppress(tf.errors.OpError):
                found = self._restore(node, {t: assigns[a] for t, a in wanted.items()}, feeds)
                values.update((wanted[t], found.pop(t)) for t in wanted if t in found)
                restored.update(found)
        for node in (node for node in assigns if node not in values):
            value, shape = (
                subgraph.part(node.inputs[1:]),
                shards.shape_of(self._node(assigns[node])),
            )
            pieces = _is_private(subgraph, value, node) and initial_values.in_pieces(
                self._state, value, shape, feeds
            )
            values.update({node: pieces} if pieces else {})
        if not values:
            return None
        for node, pieces in values.items():
            self._shards.line.between_steps(
                functools.partial(self._shards.put, assigns[node], pieces)
            )
        targets = sorted(_without(subgraph, run.targets, {node.name for node in values}))
        return self._locally(run.fetches, targets, {**feeds, **restored}, options=run.options)

    def _node(self, variable: str) -> tf.NodeDef:
        return self._shards.policy.node(variable)

    def _restore(
        self, node: Node, wanted: Mapping[str, str], feeds: Mapping[str, Any]
    ) -> Dict[str, Any]:
        """Return all of the op's results, with `Pieces` for those wanted, or else nothing."""
        dtypes = dict(zip(node.outputs, node.attr("dtypes")))
        if not wanted or tf.variant in dtypes.values():
            return {}
        prefix, keys = self._keys(node, feeds)
        reader, key_of = bundle.Reader(prefix), dict(zip(node.outputs, keys))
        shapes = {
            tensor: shards.shape_of(self._node(variable)) for tensor, variable in wanted.items()
        }
        found = {t: reader.find(key_of[t], dtypes[t], shape) for t, shape in shapes.items()}
        others = [tensor for tensor in node.outputs if not found.get(tensor)]
        if len(others) == len(node.outputs):
            return {}
        read = read_whole(prefix, [key_of[t] for t in others], [dtypes[t] for t in others])
        return {**found, **dict(zip(others, read))}


def read_whole(prefix: str, keys: Sequence[bundle.Key], dtypes: Sequence[tf.DType]) -> List[Any]:
    """Read tensors of a checkpoint with TensorFlow's op, apart from the script's graph."""
    if not keys:
        return []
    with scratch_graph() as graph, contextlib.closing(open_session(graph)) as session:
        names, specs = zip(*keys)
        tensors = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=names, shape_and_slices=specs, dtypes=dtypes
        )
        return [as_array(value) for value in session.run(tensors)]


def _is_straight(subgraph: Subgraph, nodes: Sequence[Node]) -> bool:
    try:
        flow = subgraph.derived(Flow)
    except Unsplittable:
        return False
    return not any(flow.frame(node.name) or flow.guard(node.name) for node in nodes)


def _stands_alone(subgraph: Subgraph, assign: Node) -> bool:
    """Whether nothing in the run can tell when the assignment is made."""
    later = subgraph.descendants([assign.name]) - {assign.name}
    variable = subgraph.producer(assign.inputs[0])
    return (
        bool(variable and variable.rule.variable and not assign.controls)
        and len(subgraph.consumers[assign.inputs[0]]) == 1
        and not {*assign.outputs, assign.inputs[0]}.intersection(subgraph.fetches)
        and all(subgraph.nodes[name].rule.groups for name in later)
    )


def _source(subgraph: Subgraph, assign: Node) -> Optional[str]:
    """The tensor whose value it assigns, unless something else needs that too."""
    tensor = assign.inputs[1]
    while len(subgraph.consumers[tensor]) == 1 and tensor not in subgraph.fetches:
        node = subgraph.producer(tensor)
        if not (node and node.rule.identity and not node.controls):
            return tensor
        tensor = node.inputs[0]
    return None


def _is_private(subgraph: Subgraph, value: Subgraph, assign: Node) -> bool:
    """Whether nothing else in the run needs the value's random numbers."""
    drawn = subgraph.descendants(node.name for node in value if node.op_def.is_stateful)
    is_fetched = not drawn.isdisjoint(subgraph.producers(subgraph.fetches))
    return not is_fetched and drawn <= {*value.nodes, *subgraph.descendants([assign.name])}


def _without(subgraph: Subgraph, targets: Sequence[str], done: Set[str]) -> Set[str]:
    """The targets, with each group that holds one of these ops taken apart."""
    waiting = subgraph.descendants(done)
    members = {name for group in waiting - done for name in subgraph.nodes[group].controls}
    return {*targets, *members} - waiting

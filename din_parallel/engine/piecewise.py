"""Initialises, restores and saves large variables without making them whole on any rank."""

import functools
import os
import zlib
from typing import Any, Dict, Iterable, Iterator, List, Mapping, Optional, Sequence, Set, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat import seam
from din_parallel.compat.graph_internals import creation_order
from din_parallel.engine import bundle, initial_values
from din_parallel.engine.executor import Executor
from din_parallel.engine.report import Report
from din_parallel.engine.route import Route
from din_parallel.graph import assignments, shards
from din_parallel.graph.batch import as_array
from din_parallel.graph.flow import Flow
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable


class Piecewise:
    """Takes that part out of a local run, and has the executor make the rest as it is written."""

    def __init__(self, executor: Executor, report: Report) -> None:
        self._report = report
        self._executor, self._shards, self._state = executor, executor.shards, executor.state
        self._route = functools.lru_cache(maxsize=None)(self._route_of)

    def run(self, route: Route, run: seam.Run) -> Optional[List[Any]]:
        """Return None, having done nothing, if the run has no such part."""
        if (
            self._shards.line.size == 1
            or not route.stores
            or route.trains
            or route.lacks_a_feed
            or run.connections
        ):
            return None
        large = self._shards.policy.large(route.values)
        if not large or not _is_straight(route.subgraph, route.stores):
            return None
        feeds = {name: as_array(value) for name, value in run.feeds.items()}
        if route.effects.writers:
            values = self._assign(route, run, feeds, large)
        else:
            values = self._save(route, run, feeds, self._shards.away(large))
        if values is not None:
            self._report.count_single(training=False, rows=0)
        return values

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

    def _keys(self, node: Node, feeds: Mapping[str, Any]) -> Tuple[str, List[bundle.Key]]:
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
        """Rank 0's values count, and only that rank need have the checkpoint's files."""
        whole, line = route.subgraph, self._shards.line
        stores = {
            v: node for node in route.stores for v in large & route.effects.written_by([node])
        }
        copies = assignments.copies(whole, stores)
        others = assignments.without(whole, run.targets, {stores[name].name for name in copies})
        subgraph = whole.part(whole.fetches, sorted(others)) if copies else whole
        assigns = {
            v: n
            for v, n in stores.items()
            if v not in copies and assignments.stands_alone(subgraph, n)
        }
        restores = [node for node in subgraph if node.rule.restores]
        outputs = [
            t
            for n in sorted(restores, key=lambda n: creation_order(n.operation))
            for t in n.outputs
        ]
        digest = zlib.crc32(repr((sorted(assigns), len(outputs))).encode())
        if not assigns or not line.meets(f"a new start of large variables ({digest:08x})"):
            return None
        values: Dict[str, bundle.Pieces] = {}

        def look() -> Tuple[List[str], List[Any]]:
            sources = {
                assignments.source(subgraph, node): variable for variable, node in assigns.items()
            }
            restored = self._restore(restores, sources, feeds)
            if restored is None:
                return [], []
            values.update(
                (sources[t], x) for t, x in restored.items() if isinstance(x, bundle.Pieces)
            )
            for variable in sorted(assigns.keys() - values.keys()):
                value, shape = subgraph.part(assigns[variable].inputs[1:]), self._shape(variable)
                if assignments.is_private(subgraph, value, assigns[variable]):
                    pieces = initial_values.in_pieces(self._state, value, shape, feeds)
                    values.update({variable: pieces} if pieces else {})
            values.update((name, values[of]) for name, of in copies.items() if of in values)
            return sorted(values), [
                restored[t] if sources.get(t) not in values else None for t in outputs
            ]

        names, small = line.from_chief(look)
        if not names:
            return None
        for name in names:
            line.between_steps(
                functools.partial(self._shards.put, name, self._chiefs(name, values.get(name)))
            )
        # No rank may read the others' shards before they have stored them.
        line.from_chief(lambda: None)
        self._executor.sync.written(route.streams, anew=route.streams)
        targets = sorted(
            assignments.without(whole, run.targets, {stores[name].name for name in names})
        )
        given = {tensor: value for tensor, value in zip(outputs, small) if value is not None}
        return self._locally(run.fetches, targets, {**feeds, **given}, options=run.options)

    def _shape(self, variable: str) -> List[int]:
        return shards.shape_of(self._shards.policy.node(variable))

    def _chiefs(self, variable: str, own: Optional[bundle.Pieces]) -> bundle.Pieces:
        def read(stretches: Iterable[range]) -> Iterator[np.ndarray]:
            pieces = own.read(stretches) if own else iter(())
            piece = self._shards.line.from_chief(lambda: next(pieces, None))
            while piece is not None:
                yield piece
                piece = self._shards.line.from_chief(lambda: next(pieces, None))

        dtype = shards.dtype_of(self._shards.policy.node(variable))
        return bundle.Pieces(tuple(self._shape(variable)), dtype, read)

    def _restore(
        self, restores: Sequence[Node], wanted: Mapping[Any, str], feeds: Mapping[str, Any]
    ) -> Optional[Dict[str, Any]]:
        """Return all that these ops read, with `Pieces` for the variables that are wanted."""
        found: Dict[str, Any] = {}
        for node in restores:
            if not node.rule.restores_bundle or node.controls or tf.variant in node.attr("dtypes"):
                return None
            shapes = [self._shape(wanted[t]) if t in wanted else None for t in node.outputs]
            try:
                found.update(
                    zip(
                        node.outputs,
                        bundle.read(*self._keys(node, feeds), node.attr("dtypes"), shapes),
                    )
                )
            except tf.errors.OpError:
                return None  # Whatever is wrong with the checkpoint, the script's own op will say.
        return found


def _is_straight(subgraph: Subgraph, nodes: Sequence[Node]) -> bool:
    try:
        flow = subgraph.derived(Flow)
    except Unsplittable:
        return False
    return not any(flow.frame(node.name) or flow.guard(node.name) for node in nodes)

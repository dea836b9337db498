"""Reads and writes the contents of a session's mutable tables."""

from typing import Any, Dict, List, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.graph.builder import Builder


class _Access(NamedTuple):
    contents: List[str]
    incoming: List[str]
    store: str


class Tables:
    """Tables go by the names of their nodes. A table's value is its keys and its values."""

    def __init__(self, graph: tf.Graph, replica: Replica) -> None:
        self._graph, self._replica = graph, replica
        self._access: Dict[str, _Access] = {}

    def read(self, name: str) -> List[Any]:
        return self._replica.evaluate(self._reach(name).contents, [], {})

    def write(self, name: str, contents: Sequence[Any]) -> None:
        access = self._reach(name)
        self._replica.evaluate([], [access.store], dict(zip(access.incoming, contents)))

    def _reach(self, name: str) -> _Access:
        if name not in self._access:
            table, build = self._graph.get_operation_by_name(name), Builder(f"din_parallel/{name}")
            build.graph_def.versions.CopyFrom(self._graph.graph_def_versions)
            keys, values = (table.get_attr(attr) for attr in ("key_dtype", "value_dtype"))
            version = "V2" if table.outputs[0].dtype == tf.resource else ""
            export = build.node(f"LookupTableExport{version}", [name], Tkeys=keys, Tvalues=values)
            incoming = [build.placeholder(dtype, None).name for dtype in (keys, values)]
            store = build.node(
                f"LookupTableImport{version}", [name, *incoming], Tin=keys, Tout=values
            )
            self._replica.add(build.graph_def)
            self._access[name] = _Access(
                [f"{export.name}:0", f"{export.name}:1"], incoming, store.name
            )
        return self._access[name]

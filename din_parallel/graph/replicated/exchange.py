"""The collectives of a replicated step.

Ranks may fetch different things, and so have different plans. What travels, in which order and
under which name therefore depends only on the variables that it is for.
"""

from __future__ import annotations

import zlib
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph.builder import Builder, Output, set_attr
from din_parallel.graph.exchange import Exchange, Request
from din_parallel.graph.local import Local
from din_parallel.graph.plan import Payload

_GRADIENT = "the gradient of "


class Wire(NamedTuple):
    """How the ranks are connected. A rank that is alone has no wire."""

    fp16: bool
    # Gives the nodes that sum a vector of a type, compressed or not: from its input to the sum.
    summing: Callable[[tf.DType, bool], Sequence[tf.NodeDef]]


def labelled(label: str) -> Payload:
    return Payload(label, 0, False)


def of_gradient(variable: str, part: str = "") -> Payload:
    """Only such payload is compressed."""
    return labelled(f"{_GRADIENT}{variable}{part}")


class ReplicaExchange(Exchange):
    def __init__(self, builder: Builder, local: Local, wire: Wire | None) -> None:
        super().__init__(builder, local)
        self._wire = wire
        self._code = 0

    @property
    def manifest(self) -> list[str]:
        """All that travels. Ranks whose manifests are equal can take a step together."""
        return [_label(request) for request in self._in_order()]

    def finish(self) -> Output | None:
        self._code = zlib.crc32(repr(self.manifest).encode())
        return super().finish()

    def _in_order(self) -> list[Request]:
        return sorted(self._requests, key=_label)

    def _kind(self, request: Request) -> Any:
        return super()._kind(request), self._is_compressed(request)

    def _contribution(self, term: Output) -> Output:
        return term

    def _send(self, op: str, x: Output, request: Request, after: Sequence[str]) -> Output:
        build = self._builder
        x = build.op("Identity", x, after=after)
        if self._wire is None:
            return x
        scope = build.fresh_name("collective")
        # Horovod matches collectives by the last part of the name.
        name = f"{scope}/step_{self._code:08x}_{len(self.collectives)}"
        halved = self._is_compressed(request) and x.dtype.is_floating
        if request.summed:
            return self._splice(self._wire.summing(x.dtype, halved), x, scope, name)
        sent = build.cast(x, tf.float16) if halved else x
        return build.cast(build.op(op, sent, name=name, ignore_name_scope=True), x.dtype)

    def _is_compressed(self, request: Request) -> bool:
        return bool(self._wire and self._wire.fp16) and _label(request).startswith(_GRADIENT)

    def _splice(self, nodes: Sequence[tf.NodeDef], x: Output, scope: str, name: str) -> Output:
        names = {n.name: name if n.op == "HorovodAllreduce" else f"{scope}/{n.name}" for n in nodes}
        self._builder.op("Identity", x, name=names[nodes[0].name])
        for original in nodes[1:]:
            node = self._builder.graph_def.node.add()
            node.CopyFrom(original)
            node.name = names[original.name]
            node.attr.pop("_class", None)
            for position, source in enumerate(original.input):
                producer = source.lstrip("^").partition(":")[0]
                node.input[position] = source.replace(producer, names[producer], 1)
            if node.name == name:
                set_attr(node, "ignore_name_scope", True)
        return x._replace(name=f"{names[nodes[-1].name]}:0")


def _label(request: Request) -> str:
    assert request.payload
    return request.payload.tensor

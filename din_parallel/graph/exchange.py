"""The collectives of a plan: as few as possible, and in one order on every rank.

Each round of collectives costs a Horovod cycle, so all sums that do not wait for one another
travel as one tensor. Collectives are chained, since two ranks that failed with different ones
outstanding would wait for each other for ever.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import Any, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph.builder import Builder, Output
from din_parallel.graph.flow import Guard
from din_parallel.graph.local import Local
from din_parallel.graph.plan import Cargo, Collective

_PLAIN_SUM: dict[str, Any] = {"reduce_op": 1, "prescale_factor": 1.0, "postscale_factor": 1.0}
_NATIVE = (tf.float32, tf.float64, tf.int32, tf.int64)


class Request(NamedTuple):
    summed: bool
    source: Output
    # The name that the result has been promised under.
    result: str
    guard: Guard
    cargo: Cargo | None


def _on_the_wire(dtype: tf.DType) -> tf.DType:
    return dtype if dtype in _NATIVE else tf.float32 if dtype.is_floating else tf.int64


class Exchange:
    """Takes requests while a plan is written, and writes the collectives at the end."""

    def __init__(self, builder: Builder, local: Local) -> None:
        self._builder = builder
        self._local = local
        self._requests: list[Request] = []
        self._durations: list[Output] = []
        # The node that runs once all collectives so far have run or been skipped.
        self.last: str | None = None
        self.collectives: list[Collective] = []

    def sum(self, term: Output, guard: Guard, cargo: Cargo | None = None) -> Output:
        return self._request(True, term, guard, cargo)

    def join(
        self, part: Output, axis: int, rank: int, guard: Guard, cargo: Cargo | None = None
    ) -> Output:
        """The ranks' parts, concatenated along `axis`."""
        if axis == 0:
            return self._request(False, self._local.real_rows(part), guard, cargo)
        order = list(range(rank))
        order[0], order[axis] = axis, 0
        joined = self.join(self._builder.op("Transpose", part, order), 0, rank, guard, cargo)
        return self._builder.op("Transpose", joined, order)

    def reduce(
        self, term: Output, reduction: str, guard: Guard, cargo: Cargo | None = None
    ) -> Output:
        if reduction == "Sum":
            return self.sum(term, guard, cargo)
        # TensorFlow's own op treats NaN and booleans as it would on one device; MPI's does not.
        terms = self._request(False, self._builder.op("ExpandDims", term, 0), guard, cargo)
        typed: dict[str, Any] = {"T": None} if reduction in ("All", "Any") else {}
        return self._builder.op(reduction, terms, 0, **typed)

    def finish(self) -> Output | None:
        """Write the collectives. Returns the seconds that they take in a step."""
        groups = defaultdict(list)
        rounds = self._rounds()
        for index, request in enumerate(self._in_order()):
            kind = self._kind(request) if request.summed else index
            groups[rounds[request.result], repr(kind)].append(request)
        for key in sorted(groups, key=lambda key: key[0]):
            first = groups[key][0]
            if first.summed:
                self._allreduce(groups[key])
            else:
                self._allgather(first)
            self.collectives.append(
                Collective(
                    "allreduce" if first.summed else "allgather",
                    _on_the_wire(first.source.dtype).size,
                    tuple(request.cargo for request in groups[key] if request.cargo),
                    bool(first.guard),
                )
            )
        if not self._durations:
            return None
        return self._builder.op("AddN", *self._durations, N=len(self._durations))

    def _in_order(self) -> list[Request]:
        return self._requests

    def _kind(self, request: Request) -> Any:
        """Sums of one kind can travel together."""
        return _on_the_wire(request.source.dtype).name, sorted(request.guard)

    def _contribution(self, term: Output) -> Output:
        return self._builder.zeros_unless(self._local.active, term)

    def _send(self, op: str, x: Output, request: Request, after: Sequence[str]) -> Output:
        return self._builder.op(op, x, after=after, **(_PLAIN_SUM if request.summed else {}))

    def _request(self, summed: bool, source: Output, guard: Guard, cargo: Cargo | None) -> Output:
        name = self._builder.fresh_name("exchanged")
        self._requests.append(Request(summed, source, name, guard, cargo))
        return Output(f"{name}:0", source.dtype)

    def _rounds(self) -> dict[str, int]:
        """For each result: the longest chain of collectives that ends in it."""
        followers = defaultdict(list)
        places = {}
        for place, node in enumerate(self._builder.graph_def.node):
            places[node.name] = place
            for source in node.input:
                followers[source.lstrip("^").partition(":")[0]].append((node.name, 0))
        for request in self._requests:
            places[request.result] = places.get(request.source.node, 0)
            followers[request.source.node].append((request.result, 1))
        rounds = {request.result: 1 for request in self._requests}
        # Nearly every node is written after its inputs, so in that order few are visited twice.
        pending = sorted((places[name], 1, name) for name in rounds)
        while pending:
            _, depth, name = heapq.heappop(pending)
            for follower, added in followers[name] if depth == rounds[name] else ():
                if rounds.get(follower, 0) < depth + added:
                    rounds[follower] = depth + added
                    heapq.heappush(pending, (places[follower], depth + added, follower))
        return rounds

    def _allreduce(self, requests: Sequence[Request]) -> None:
        build = self._builder
        wire = _on_the_wire(requests[0].source.dtype)
        flat = [build.op("Reshape", build.cast(r.source, wire), [-1]) for r in requests]
        fused = self._contribution(build.concat(flat))
        total = self._collective("HorovodAllreduce", fused, requests[0])
        sizes = build.pack(*(build.op("Size", part, returns=tf.int32) for part in flat))
        parts = build.op("SplitV", total, sizes, 0, num_split=len(flat), Tlen=tf.int32)
        for index, request in enumerate(requests):
            part = build.cast(parts.sibling(index), request.source.dtype)
            build.op("Reshape", part, build.shape(request.source), name=request.result)

    def _allgather(self, request: Request) -> None:
        build = self._builder
        part = build.cast(request.source, _on_the_wire(request.source.dtype))
        joined = self._collective("HorovodAllgather", part, request)
        build.op("Identity", build.cast(joined, request.source.dtype), name=request.result)

    def _collective(self, op: str, x: Output, request: Request) -> Output:
        build = self._builder
        earlier = [self.last] if self.last else []
        if request.guard:
            result = self._send(op, x, request, earlier)
            # Runs even when the branch is not taken.
            self.last = build.node("ControlTrigger", [f"^{result.node}"]).name
            return result
        began = self._timestamp([x.node, *earlier])
        result = self._send(op, x, request, [began.node])
        ended = self._timestamp([result.node])
        self._durations.append(build.op("Sub", ended, began))
        self.last = ended.node
        # Or the clock would be read whenever a thread next had nothing better to do.
        return build.op("Identity", result, after=[ended.node])

    def _timestamp(self, after: Sequence[str]) -> Output:
        node = self._builder.node("Timestamp", [f"^{name}" for name in after])
        return Output(f"{node.name}:0", tf.float64)

"""Follows a session's iterators, and has a rank read its batches from them."""

import itertools
import time
from typing import TYPE_CHECKING, Any, Dict, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import as_array
from din_parallel.graph.batch import Feeds
from din_parallel.graph.replicated.pipelines import Pipeline
from din_parallel.graph.replicated.rows import find_rows
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.subgraph import Node, Unsplittable
from din_parallel.modes.replicate import origins
from din_parallel.modes.replicate.host_parts import GIVE_ALL_DATA
from din_parallel.modes.replicate.route import ITERATOR_READS, Route
from din_parallel.modes.replicate.sharding import Sharder

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

# A remainder may be endless, when another rank's shard is empty and the data are repeated.
_SECONDS_TO_COUNT = 10.0
_numbers = itertools.count()


class _Pass:
    """An iterator, from one initialisation to the next."""

    def __init__(self, pipeline: Pipeline, feeds: Dict[str, Any]) -> None:
        self.pipeline = pipeline
        self.feeds = feeds
        # Whether the ranks read it in step, each a shard.
        self.is_shared = pipeline.is_sharded_by_script
        # Whether it is divided within each host only, and whether its origin has been looked at.
        self.is_by_host = self.is_traced = False
        # Whether it is read once, or each repetition gives a rank another part of all the data.
        self.is_dealt_again = False


class Inputs:
    """A pass starts out whole, as an evaluation needs. The first training step shards it."""

    def __init__(self, crew: "Crew", graph: PrivateGraph, replica: Replica) -> None:
        self._crew = crew
        self._replica = replica
        self._sharder = Sharder(crew, graph, replica)
        self._pipelines: Dict[str, Pipeline] = {}
        # None for an iterator whose position has been restored.
        self._passes: Dict[str, Optional[_Pass]] = {}
        self._handles: Dict[bytes, tf.Operation] = {}
        self.seconds_a_batch = 0.0

    def note(self, route: Route, feeds: Dict[str, Any], values: Sequence[Any]) -> None:
        """After any run."""
        for node in route.iterator_starts:
            iterator = self._iterator(node.operation.inputs[1].op, feeds)
            if iterator is not None:
                self._passes[iterator.name] = _Pass(self._pipeline(node.operation), feeds)
        for node in route.iterator_restores:
            iterator = self._iterator(node.operation.inputs[0].op, feeds)
            if iterator is not None:
                self._passes[iterator.name] = None
        for position, node in route.handles:
            self._handles[as_array(values[position]).item()] = node.operation.inputs[0].op
        for node in route.reads if self._crew.host_parts else ():
            self._trace(self._pass(node, feeds), evaluates=True)

    def are_by_host(self, route: Route, feeds: Dict[str, Any]) -> bool:
        passes = [self._pass(node, feeds) for node in route.reads]
        return bool(passes) and all(current and current.is_by_host for current in passes)

    def are_dealt_again(self, route: Route, feeds: Dict[str, Any]) -> bool:
        passes = (self._pass(node, feeds) for node in route.reads)
        return all(current and current.is_dealt_again for current in passes)

    def are_shared(self, route: Route, feeds: Dict[str, Any]) -> bool:
        passes = (self._pass(node, feeds) for node in route.reads)
        return any(current and current.is_shared for current in passes)

    def share(self, route: Route, feeds: Dict[str, Any]) -> None:
        """Get the input of a training step ready. Collective. Raises `Unsplittable`."""
        ways: Dict[int, bool] = {}
        turn, rotates = self._next_turn(route, feeds) if self._crew.merger else (0, False)
        for node in route.reads:
            current = self._pass(node, feeds)
            if self._crew.shards_input and self._crew.size > 1:
                if node.op not in ITERATOR_READS:
                    problem = "reads input that is not from a plain tf.data iterator"
                    raise Unsplittable(
                        node.name, f"{problem}, and cannot be sharded", USE_SPLIT_MODE
                    )
                if current is None:
                    self._require_unreadable(node, feeds)
                elif not current.is_shared:
                    self._shard(node.name, current, turn, rotates)
            if current:
                current.is_shared = True
                ways[id(current)] = current.is_by_host
            if self._crew.host_parts:
                self._trace(current, evaluates=False)
        if len(ways) > 1 and all(ways.values()):
            raise origins.unpaired(self._crew, route.reads[0].name)
        if len(set(ways.values())) > 1:
            raise Unsplittable(
                route.reads[0].name,
                f"is one of several inputs, of which only some are from {self._crew.host_parts}. "
                "They would be sharded in different ways, and their rows would not match",
                f"Divide all the training data among the hosts. {GIVE_ALL_DATA}",
            )

    def next_batch(self, route: Route, feeds: Dict[str, Any]) -> Feeds:
        began = time.monotonic()
        with self._crew.report.timing("input"):
            values = self._replica.evaluate(route.batch, [], feeds)
        self.seconds_a_batch = time.monotonic() - began
        return dict(zip(route.batch, map(as_array, values)))

    def read(self, route: Route, feeds: Dict[str, Any], handed: Optional[Feeds] = None) -> Feeds:
        """The step's feeds, with this rank's next batch unless it is `handed` one."""
        known = {name: as_array(value) for name, value in feeds.items()}
        if route.batch:
            known.update(handed or self.next_batch(route, feeds))
        if route.counter is None:
            batch = {name: known[name] for name in route.batch} or known
            route.counter = find_rows(route.subgraph, batch)
        return known

    def count_rest(self, route: Route, feeds: Dict[str, Any]) -> Tuple[int, bool]:
        """Read to the end. Returns the rows, and whether that was all of them."""
        rows, deadline = 0, time.monotonic() + _SECONDS_TO_COUNT
        while time.monotonic() < deadline:
            try:
                batch = self.read(route, feeds)
            except tf.errors.OpError as error:
                return rows, isinstance(error, tf.errors.OutOfRangeError)
            rows += (route.counter and route.counter.rows(batch)) or 1
        return rows, False

    def _next_turn(self, route: Route, feeds: Dict[str, Any]) -> Tuple[int, bool]:
        """Iterators that are read together move on to the next shard together, or not at all."""
        passes = [current for current in (self._pass(n, feeds) for n in route.reads) if current]
        readers = tuple(sorted(node.name for node in route.reads))
        if not any(current.is_shared for current in passes):
            self._crew.passes[readers] += 1
        if all(current.is_shared for current in passes):
            return 0, False
        pipelines = [current.pipeline for current in passes]
        rotates = all(p.count_repetitions() == 1 and p.repetition() for p in pipelines)
        return self._crew.passes[readers] - 1, rotates

    def _shard(self, reader: str, current: _Pass, turn: int, rotates: bool) -> None:
        pipeline = current.pipeline
        current.is_by_host = self._sharder.shard(reader, pipeline, current.feeds, turn, rotates)
        current.is_traced = True
        is_read_once = not pipeline.count_repetitions()
        current.is_dealt_again = is_read_once or (rotates and not current.is_by_host)

    def _trace(self, current: Optional[_Pass], evaluates: bool) -> None:
        """For a pass that is not sharded here, which may yet read only this host's part."""
        if current is None or current.is_traced:
            return
        crew, origin = self._crew, self._sharder.origin(current.pipeline, current.feeds)
        current.is_traced = True
        reads = f"{'reads' if origin.own else 'may read'} {crew.host_parts}"
        if current.pipeline.has_shard_of_script and (origin.own or origin.is_hidden):
            crew.refuse(
                f"`din_parallel.shard` was given a dataset that {reads}, which the hosts have "
                f"divided already.\n  Pass it the list of files instead. {GIVE_ALL_DATA}"
            )
        if evaluates and (origin.own or origin.is_hidden):
            crew.warn_once(
                f"an evaluation {reads}. Each host then evaluates its own part only, and the "
                "figures shown are the first host's. Keep evaluation data where every host has "
                "all of it."
            )

    def _require_unreadable(self, read: Node, feeds: Dict[str, Any]) -> None:
        """Let TensorFlow say that the iterator has not been initialised."""
        self._replica.evaluate([], [read.name], feeds)
        problem = "reads an iterator whose dataset is not known, as after restoring its position"
        raise Unsplittable(read.name, problem, USE_SPLIT_MODE)

    def _pass(self, read: Node, feeds: Dict[str, Any]) -> Optional[_Pass]:
        is_plain = read.op in ITERATOR_READS
        iterator = self._iterator(read.operation.inputs[0].op, feeds) if is_plain else None
        if iterator is None:
            return None
        if iterator.type == "OneShotIterator" and iterator.name not in self._passes:
            self._passes[iterator.name] = _Pass(self._pipeline(iterator), {})
        return self._passes.get(iterator.name)

    def _iterator(self, maker: tf.Operation, feeds: Dict[str, Any]) -> Optional[tf.Operation]:
        """The op that owns the resource which `maker` gives."""
        while maker.type in ("Enter", "Identity", "Switch"):
            maker = maker.inputs[0].op
        if not maker.type.startswith("IteratorFromStringHandle"):
            return maker
        source = maker.inputs[0]
        while source.name not in feeds and source.op.type in ("Identity", "PlaceholderWithDefault"):
            source = source.op.inputs[0]
        if source.name in feeds:
            return self._handles.get(as_array(feeds[source.name]).item())
        return source.op.inputs[0].op if source.op.type == "IteratorToStringHandle" else None

    def _pipeline(self, initialiser: tf.Operation) -> Pipeline:
        if initialiser.name not in self._pipelines:
            scope = f"din_parallel_input_{next(_numbers)}"
            self._pipelines[initialiser.name] = Pipeline(initialiser, scope)
        return self._pipelines[initialiser.name]

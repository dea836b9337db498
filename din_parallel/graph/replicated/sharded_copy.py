"""Writes the copy of a tf.data pipeline that reads one shard."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from din_parallel.graph.builder import Builder, Output, set_attr
from din_parallel.graph.replicated.pipelines import Pipeline, kind_of

# Their batch sizes are inside a function.
_RUN_FOR_BUCKETS = 32


class ShardedCopy(NamedTuple):
    graph_def: tf.GraphDef
    # The op that initialises the script's iterator, and the placeholder for its shard's number.
    start: str
    shard_input: str


class Dealing(NamedTuple):
    shards: int
    # Whether a shard is made of runs of a batch's length, rather than of single records.
    in_runs: bool = False
    # Whether each repetition reads the next shard.
    rotates: bool = False


def write(pipeline: Pipeline, dataset: str, dealing: Dealing) -> ShardedCopy:
    """Sharded after `dataset`."""
    return _Writer(pipeline, dataset, dealing).write()


class _Writer:
    def __init__(self, pipeline: Pipeline, dataset: str, dealing: Dealing) -> None:
        self._pipeline = pipeline
        self._dataset = dataset
        self._shards = dealing.shards
        self._dealing = dealing
        self._scope = f"{pipeline.scope}/dealt_{'_'.join(map(str, dealing))}/after/{dataset}"
        self._build = Builder(self._scope)
        self._build.graph_def.versions.CopyFrom(pipeline.inlined.versions)
        self._first = self._build.placeholder(tf.int64, [])
        self._in_order = {node.name for node in pipeline.upstream(dataset)}
        # For each of the script's datasets: what its followers read in its place.
        self._outputs = {name: f"{self._scope}/{name}" for name in pipeline.datasets}

    def write(self) -> ShardedCopy:
        pipeline, outputs = self._pipeline, self._outputs
        repeat = pipeline.repetition() if self._dealing.rotates else None
        between: list[tf.NodeDef] = []
        if repeat is None:
            outputs[self._dataset] = self._shard(0)
        else:
            names = [node.name for node in pipeline.shardable_chain()]
            after_shard = names[names.index(self._dataset) + 1 : names.index(repeat.name) + 1]
            between = [pipeline.datasets[name] for name in after_shard]
            turns = [self._turn(turn, between, repeat) for turn in range(self._shards)]
            joint = (after_shard or [self._dataset])[-1]
            outputs[joint] = self._in_turn(turns, joint, repeat)
        rest = pipeline.datasets.keys() - {node.name for node in between}
        self._copy((pipeline.datasets[name] for name in sorted(rest)), self._scope, outputs, repeat)
        handle = Output(pipeline.iterator, tf.resource)
        start = self._build.node("MakeIterator", [outputs[pipeline.last], handle.name])
        start.attr["_class"].list.s.append(f"loc:@{handle.node}".encode())
        return ShardedCopy(self._build.graph_def, start.name, self._first.name)

    def _shard(self, turn: int) -> str:
        build = self._build
        shards = build.constant(self._shards, tf.int64)
        moved = build.op("Add", self._first, build.constant(turn, tf.int64))
        number = build.op("FloorMod", moved, shards)
        whole = f"{self._scope}/{self._dataset}"
        batching = self._pipeline.batching_after(self._dataset) if self._dealing.in_runs else None
        if batching is None:
            return self._add("ShardDataset", [whole, shards.name, number.name], self._dataset)
        return self._in_runs(whole, shards, number, batching)

    def _in_runs(self, whole: str, shards: Output, number: Output, batching: tf.NodeDef) -> str:
        build = self._build
        if kind_of(batching.op) == "GroupByWindow":
            length = build.constant(_RUN_FOR_BUCKETS, tf.int64)
        else:
            length = Output(self._pipeline.argument(batching, "batch_size"), tf.int64)
        skipped, shift = (build.op("Mul", length, factor) for factor in (number, shards))
        rest = self._add("SkipDataset", [whole, skipped.name], self._dataset)
        stride, drops = build.constant(1, tf.int64), build.constant(False, tf.bool)
        inputs = [rest, length.name, shift.name, stride.name, drops.name]
        columns = len(self._pipeline.structure(self._dataset)[0].list.type)
        windows = build.node("WindowDataset", inputs, output_types=[tf.variant] * columns)
        windows.attr["output_shapes"].list.shape.extend([tf.TensorShape([]).as_proto()] * columns)
        flat = build.node("FlatMapDataset", [windows.name], Targuments=[])
        flat.attr["f"].func.name = self._zipping(columns)
        return self._shaped_like(flat, self._dataset)

    def _zipping(self, columns: int) -> str:
        """A function that makes one dataset of a window's, which has one for each column."""
        library = self._build.graph_def.library
        if not library.function:
            function = library.function.add()
            function.signature.name = re.sub(r"\W", "_", f"{self._scope}/zip")
            names = [f"column_{number}" for number in range(columns)]
            for name in names:
                function.signature.input_arg.add(name=name, type=tf.variant.as_datatype_enum)
            function.signature.output_arg.add(name="rows", type=tf.variant.as_datatype_enum)
            zipped = function.node_def.add(name="zip", op="ZipDataset", input=names)
            set_attr(zipped, "N", columns)
            function.ret["rows"] = f"{self._shaped_like(zipped, self._dataset)}:handle:0"
        return str(library.function[0].signature.name)

    def _turn(self, turn: int, between: Sequence[tf.NodeDef], repeat: tf.NodeDef) -> str:
        """One repetition: from the shard to where the script repeats."""
        scope = f"{self._scope}/turn_{turn}"
        outputs = {node.name: f"{scope}/{node.name}" for node in between}
        outputs[self._dataset] = self._shard(turn)
        self._copy(between, scope, outputs, repeat)
        return outputs[between[-1].name if between else self._dataset]

    def _in_turn(self, turns: Sequence[str], like: str, repeat: tf.NodeDef) -> str:
        """All of them as often as fits into the script's count, and then the first few."""
        build = self._build
        count = Output(self._pipeline.argument(repeat, "count"), tf.int64)
        shards = build.constant(self._shards, tf.int64)
        # For ever is -1, and stays so.
        rounds, rest = (build.op(op, count, shards) for op in ("FloorDiv", "FloorMod"))
        parts = [self._add("RepeatDataset", [self._joined(turns, like), rounds.name], like)]
        for number, turn in enumerate(turns[:-1]):
            is_read = build.op("Greater", rest, build.constant(number, tf.int64), returns=tf.bool)
            # All or none. TensorFlow would fuse a shuffle with `repeat(0)`, and then reject that.
            elements = build.op("Neg", build.cast(is_read, tf.int64))
            parts.append(self._add("TakeDataset", [turn, elements.name], like))
        return self._joined(parts, like)

    def _joined(self, parts: Sequence[str], like: str) -> str:
        """As a tree, since every element passes through all the joints above it."""
        if len(parts) == 1:
            return parts[0]
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return self._add("ConcatenateDataset", [self._joined(half, like) for half in halves], like)

    def _add(self, op: str, inputs: Sequence[str], like: str) -> str:
        return self._shaped_like(self._build.node(op, inputs), like)

    def _shaped_like(self, node: tf.NodeDef, like: str) -> str:
        types, shapes = self._pipeline.structure(like)
        node.attr["output_types"].CopyFrom(types)
        node.attr["output_shapes"].CopyFrom(shapes)
        return str(node.name)

    def _copy(
        self,
        originals: Iterable[tf.NodeDef],
        scope: str,
        outputs: Mapping[str, str],
        repeat: tf.NodeDef | None,
    ) -> None:
        for original in originals:
            name = f"{scope}/{original.name}"
            inputs = [outputs.get(s.lstrip("^").partition(":")[0], s) for s in original.input]
            if repeat and original.name == repeat.name:
                self._without_repeating(original, name, inputs)
                continue
            node = self._build.graph_def.node.add()
            node.CopyFrom(original)
            node.name, node.input[:] = name, inputs
            node.attr.pop("_class", None)
            # Every rank must see the elements in one order, to take its own.
            for attr, value in (("sloppy", False), ("deterministic", "true")):
                if original.name in self._in_order and attr in node.attr:
                    set_attr(node, attr, value)

    def _without_repeating(self, repeat: tf.NodeDef, name: str, inputs: Sequence[str]) -> None:
        shuffles = kind_of(repeat.op) == "ShuffleAndRepeat"
        result = self._add("ShuffleDataset", inputs[:4], repeat.name) if shuffles else inputs[0]
        self._build.node("Identity", [result], name, T=tf.variant)

"""Finds where a tf.data pipeline can be sharded."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph import functions, ops, rng
from din_parallel.graph.effects import is_data
from din_parallel.graph.subgraph import Unsplittable

# The name scope of the shards that `din_parallel.shard` makes for training.
SHARD_SCOPE = "din_parallel_shard"
EVALUATION_SHARD_SCOPE = "din_parallel_evaluation_shard"


def _kinds(text: str) -> frozenset:
    return frozenset(text.split())


# They only order, repeat or pass on the elements.
_ORDERING = _kinds("""
    Finalize Identity MaxIntraOpParallelism Model NonSerializable Optimize Options Prefetch
    PrivateThreadPool Repeat Shuffle ShuffleAndRepeat ThreadPool
""")
_REPEATING = _kinds("Repeat ShuffleAndRepeat")
_MAPPING = _kinds("Map ParallelMap")
# They treat each element by itself.
_PARSING = _MAPPING | _kinds("Cache Filter IgnoreErrors ParseExample")
# They may make many elements of few.
_EXPANDING = _kinds("FlatMap Interleave LegacyParallelInterleave ParallelInterleave Unbatch")
_BATCHING = _kinds("Batch DenseToSparseBatch GroupByWindow MapAndBatch PaddedBatch ParallelBatch")
_READERS = _kinds("CSV FixedLengthRecord LMDB TextLine TFRecord")


def kind_of(op: str) -> str:
    return re.sub(r"^Experimental|(Dataset)?(V\d)?$", "", op)


class Setting(NamedTuple):
    """A tensor that a dataset op is given."""

    kind: str
    argument: str
    tensor: str


class Pipeline:
    """The dataset behind an op that initialises an iterator. Datasets go by their nodes' names."""

    def __init__(self, initialiser: tf.Operation, scope: str) -> None:
        self._graph = initialiser.graph
        self._initialiser = initialiser.name
        self.scope = scope
        # The nodes that must be added to the graph before any of its tensors is read.
        self.inlined = tf.GraphDef(versions=self._graph.graph_def_versions)
        if initialiser.type == "OneShotIterator":
            factory = initialiser.node_def.attr["dataset_factory"].func.name
            body, (result,) = functions.inlined(factory, self._graph, f"{scope}/factory")
            self.inlined.node.extend(body)
            self.iterator = initialiser.outputs[0].name
        else:
            result, self.iterator = (tensor.name for tensor in initialiser.inputs)
        self._inlined = {node.name: node for node in self.inlined.node}
        self.last = _producer(result)
        self.datasets = {node.name: node for node in self.upstream(self.last)}

    @property
    def is_sharded_by_script(self) -> bool:
        return any(SHARD_SCOPE in name for name in self.datasets)

    @property
    def has_shard_of_script(self) -> bool:
        """For training or for evaluation."""
        return self.is_sharded_by_script or any(EVALUATION_SHARD_SCOPE in n for n in self.datasets)

    @property
    def has_reader(self) -> bool:
        return any(kind_of(node.op) in _READERS for node in self._all_nodes())

    @property
    def reads_files(self) -> bool:
        return self.has_reader or self.has("MatchingFiles", "ReadFile")

    @property
    def calls_python(self) -> bool:
        return any("PyFunc" in n.op or kind_of(n.op) == "Generator" for n in self._all_nodes())

    def has(self, *kinds: str) -> bool:
        return any(kind_of(node.op) in kinds for node in self._all_nodes())

    def sources(self) -> list[tf.NodeDef]:
        """The datasets that follow no other."""
        return [node for node in self.datasets.values() if len(self.upstream(node.name)) == 1]

    def texts(self) -> list[str]:
        """The settings that are strings."""
        inputs = (entry for node in self.datasets.values() for entry in self._inputs(node))
        return sorted({_tensor(source) for _, source, dtype in inputs if dtype == tf.string})

    def constants_in_functions(self, only_text: bool = False) -> list[np.ndarray]:
        called = (inner for node in self.datasets.values() for inner in self._called(node))
        tensors = (node.attr["value"].tensor for node in called if node.op == "Const")
        return [tf.make_ndarray(t) for t in tensors if not only_text or t.dtype == tf.string]

    def by_record(self) -> str:
        """The dataset to shard: the last before any parsing, after all that reads or counts."""
        chain = self.shardable_chain()
        expanding = [i for i, node in enumerate(chain) if kind_of(node.op) in _EXPANDING]
        place = max([0, *expanding])
        # After a shuffle, the ranks' batches together are the very batch of one process.
        while place + 1 < len(chain) and kind_of(chain[place + 1].op) in _ORDERING:
            place += 1
        return chain[place].name

    def by_file(self) -> tuple[str, str] | None:
        """The dataset of file names that could be sharded, and the tensor that lists them."""
        chain = self.shardable_chain()
        source = chain[0]
        if kind_of(source.op) != "TensorSlice":
            return None
        for before, node in zip(chain, chain[1:]):
            if kind_of(node.op) in _EXPANDING:
                reads = any(kind_of(inner.op) in _READERS for inner in self._called(node))
                return (before.name, _tensor(source.input[0])) if reads else None
            if kind_of(node.op) not in _ORDERING | _MAPPING:
                break
        return None

    def settings(self, dataset: str | None = None) -> list[Setting]:
        """Of a dataset and all before it. By default, of the whole pipeline."""
        return [
            Setting(kind_of(node.op), argument, _tensor(source))
            for node in self.upstream(dataset or self.last)
            for argument, source, dtype in self._inputs(node)
            if is_data(dtype)
        ]

    def is_constant(self, tensor: str) -> bool:
        name = _producer(tensor)
        node = self._inlined.get(name)
        return (node.op if node else self._graph.get_operation_by_name(name).type) == "Const"

    def is_random(self, tensor: str) -> bool:
        pending, seen = [_producer(tensor)], set()
        while pending:
            name = pending.pop()
            if name not in seen and not self.is_constant(name):
                seen.add(name)
                node = self._node(name)
                if ops.is_sampler(node.op):
                    return True
                pending += map(_producer, node.input)
        return False

    def selects_at_random(self, dataset: str) -> bool:
        """Whether chance decides which elements come before this point, in a way no seed fixes."""
        choosing = (n for n in self.upstream(dataset) if kind_of(n.op) in _EXPANDING | {"Filter"})
        return any(
            ops.is_sampler(inner.op) and "seed" in inner.attr and not rng.is_seeded(inner)
            for node in choosing
            for earlier in self.upstream(node.name)
            for inner in self._called(earlier)
        )

    def is_shuffled(self, dataset: str) -> bool:
        return any("Shuffle" in node.op for node in self.upstream(dataset))

    def has_python_on_both_sides(self, dataset: str) -> bool:
        """Whether a generator makes the elements, and other Python code sees only a shard."""
        earlier = {node.name for node in self.upstream(dataset)}
        calling = {
            name
            for name, node in self.datasets.items()
            if any("PyFunc" in inner.op for inner in self._called(node))
        }
        return bool(calling & earlier and calling - earlier)

    def repetition(self) -> tf.NodeDef | None:
        """The last dataset that repeats its input, among those that a shard may follow."""
        chain = self.shardable_chain()
        return next((node for node in chain[::-1] if kind_of(node.op) in _REPEATING), None)

    def batching_after(self, dataset: str) -> tf.NodeDef | None:
        chain = self.shardable_chain()
        later = chain[[node.name for node in chain].index(dataset) + 1 :]
        return next((node for node in later if kind_of(node.op) in _BATCHING), None)

    def count_repetitions(self) -> int:
        return sum(kind_of(node.op) in _REPEATING for node in self._all_nodes())

    def argument(self, node: tf.NodeDef, name: str) -> str:
        """The tensor that a dataset is given under that name."""
        return next(_tensor(s) for argument, s, _ in self._inputs(node) if argument == name)

    def shardable_chain(self) -> list[tf.NodeDef]:
        """The datasets that a shard may follow, first to last.

        It starts at the last one that cares about positions. With a shard before a `take` or a
        `skip`, a script that cuts its validation set that way would train on it.
        """
        if self.last not in self.datasets:
            problem = "reads a dataset that a branch or a function picks, which cannot be sharded"
            raise Unsplittable(self._initialiser, problem, "Pick it in Python.")
        chain = [self.datasets[self.last]]
        has_batched = False
        while True:
            node = chain[-1]
            kind = kind_of(node.op)
            if kind in _BATCHING and not has_batched and self._makes_the_batch(node):
                has_batched = True
            elif kind not in _ORDERING | _PARSING | _EXPANDING or not node.input:
                return chain[::-1]
            if _producer(node.input[0]) not in self.datasets:
                return chain[::-1]
            chain.append(self.datasets[_producer(node.input[0])])

    def _makes_the_batch(self, node: tf.NodeDef) -> bool:
        """Not if its result is cut or folded afterwards, as a window of a text is."""
        own, final = (self.structure(name)[1].list.shape for name in (node.name, self.last))
        sizes = [{shape.dim[0].size for shape in shapes if shape.dim} for shapes in (own, final)]
        return bool(sizes[0] & sizes[1]) or not all(sizes)

    def structure(self, dataset: str) -> tuple[tf.AttrValue, tf.AttrValue]:
        node = self.datasets[dataset]
        if "output_shapes" in node.attr:
            types = "output_types" if "output_types" in node.attr else "Toutput_types"
            return node.attr[types], node.attr["output_shapes"]
        if kind_of(node.op) not in _READERS:
            return self.structure(_producer(node.input[0]))
        types, shapes = tf.AttrValue(), tf.AttrValue()
        types.list.type.append(tf.string.as_datatype_enum)
        shapes.list.shape.add()
        return types, shapes

    def _node(self, name: str) -> tf.NodeDef:
        return self._inlined.get(name) or self._graph.get_operation_by_name(name).node_def

    def _all_nodes(self) -> Iterator[tf.NodeDef]:
        for node in self.datasets.values():
            yield node
            yield from self._called(node)

    def _called(self, node: tf.NodeDef) -> Iterator[tf.NodeDef]:
        called = functions.called_by(node, self._graph).values()
        return (inner for function in called for inner in function.node_def)

    def _inputs(self, node: tf.NodeDef) -> Iterator[tuple[str, str, tf.DType]]:
        """The argument, the source and the type of each."""
        sources = iter(node.input)
        for argument in functions.signature(node.op, self._graph).input_arg:
            if argument.type_list_attr:
                types = list(node.attr[argument.type_list_attr].list.type)
            else:
                count = node.attr[argument.number_attr].i if argument.number_attr else 1
                types = [argument.type or node.attr[argument.type_attr].type] * count
            for dtype, source in zip(types, sources):
                yield argument.name, source, tf.as_dtype(dtype)

    def upstream(self, dataset: str) -> list[tf.NodeDef]:
        found: dict[str, tf.NodeDef] = {}
        pending = [dataset]
        while pending:
            node = self._node(pending.pop())
            if node.name not in found and ("Dataset" in node.op or node.op == "Identity"):
                found[node.name] = node
                pending += [_producer(s) for _, s, kind in self._inputs(node) if kind == tf.variant]
        return list(found.values())


def _producer(source: str) -> str:
    return source.lstrip("^").partition(":")[0]


def _tensor(source: str) -> str:
    return source if ":" in source else f"{source}:0"

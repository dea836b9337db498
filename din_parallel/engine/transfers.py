"""Moves variables between the ranks' GPUs with Horovod's ops, so that they never pass the host."""

import hashlib
import itertools
import math
import weakref
from typing import Any, Collection, Dict, Iterator, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import bit_patterns
from din_parallel.graph.builder import Builder, Output
from din_parallel.graph.exchange import PLAIN_SUM

Shape = Tuple[int, ...]

# A larger variable goes in pieces of this size, and a repair sends only its rows that differ.
PIECE_BYTES = 64 << 20
_CARRIED = (tf.float16, tf.float32, tf.float64)
_numbers = itertools.count()


class Arrival(NamedTuple):
    """Says what has become of one variable on this rank."""

    elements: int = 0
    # If it was a repair: the largest change of an element, and the largest element.
    gap: float = 0.0
    scale: float = 0.0


class _Program(NamedTuple):
    # The shape of the variable or, for a large one, the range of a piece's rows.
    given: Sequence[str]
    # As in `Arrival`.
    fetches: Sequence[str]
    target: str


class CollectiveBuilder(Builder):
    """Writes the ops for one variable. Its collectives match those for it on the other ranks."""

    def __init__(self, variable: str) -> None:
        super().__init__(f"din_parallel_transfer_{next(_numbers)}")
        self.graph_def.versions.producer = tf.GRAPH_DEF_VERSION
        self._code = hashlib.sha256(variable.encode()).hexdigest()[:16]

    def broadcast(self, x: Output, topic: str) -> Output:
        return self._collective("HorovodBroadcast", x, topic, root_rank=0)

    def sum(self, x: Output, topic: str) -> Output:
        return self._collective("HorovodAllreduce", x, topic, **PLAIN_SUM)

    def anywhere(self, mask: Output, topic: str) -> Output:
        """The positions at which a vector is true on any rank."""
        return self.where(self.cast(self.sum(self.cast(mask, tf.float32), topic), tf.bool))

    def as_table(self, x: Output) -> Output:
        return self.op("Reshape", x, self.pack(self.length(x), -1))

    def _collective(self, op: str, x: Output, topic: str, **attrs: Any) -> Output:
        # Horovod matches collectives by the last part of the name.
        name = f"{self.fresh_name(op)}/{topic}_{self._code}"
        return self.op(op, x, name=name, ignore_name_scope=True, **attrs)


_programs: "weakref.WeakKeyDictionary[Replica, Dict[Any, _Program]]" = weakref.WeakKeyDictionary()


def broadcast(
    replica: Replica, rank: int, shapes: Mapping[str, Shape], known: Collection[str]
) -> Dict[str, Arrival]:
    """Give all ranks rank 0's values. The `known` have these shapes on all ranks already.

    Horovod must be running on all of them.
    """
    arrivals = dict.fromkeys(shapes, Arrival())
    for batch in _batches(replica, shapes):
        programs = [
            _program(replica, rank, name, name in known, rows is not None) for name, rows in batch
        ]
        feeds: Dict[str, np.ndarray] = {}
        for program, (name, rows) in zip(programs, batch):
            numbers = [*map(np.int64, (*rows, 1))] if rows else [np.array(shapes[name], np.int32)]
            feeds.update(zip(program.given, map(np.asarray, numbers)))
            if rows and rank and name not in known:
                feeds.update(replica.variables.access(name).stretch(*rows))
                if not rows[0]:
                    replica.variables.allocate({name: shapes[name]})
        fetches = [tensor for program in programs for tensor in program.fetches]
        replica.wait_for_steps()
        found = iter(replica.fetch(fetches, [p.target for p in programs], feeds))
        for program, (name, _) in zip(programs, batch):
            new, old = Arrival(*itertools.islice(found, len(program.fetches))), arrivals[name]
            largest = (float(max(pair)) for pair in zip(new[1:], old[1:]))
            arrivals[name] = Arrival(int(old.elements + new.elements), *largest)
    return arrivals


def _batches(replica: Replica, shapes: Mapping[str, Shape]) -> Iterator[List[Tuple[str, Any]]]:
    """Small variables go together, since TensorFlow is slow to prepare a new kind of run."""
    small: List[Tuple[str, Any]] = []
    room = PIECE_BYTES
    for name, shape in sorted(shapes.items()):
        size = int(np.prod(shape)) * replica.variables.access(name).dtype.size
        if size > PIECE_BYTES:
            step = max(1, PIECE_BYTES * shape[0] // size)
            for start in range(0, shape[0], step):
                yield [(name, (start, min(start + step, shape[0])))]
            continue
        small.append((name, None))
        room -= size
        if room <= 0:
            yield small
            small, room = [], PIECE_BYTES
    if small:
        yield small


def _program(replica: Replica, rank: int, name: str, is_known: bool, in_pieces: bool) -> _Program:
    programs, key = _programs.setdefault(replica, {}), (name, is_known, in_pieces)
    if key in programs:
        return programs[key]
    build, access = CollectiveBuilder(name), replica.variables.access(name)
    kinds = [tf.int64] * 3 if in_pieces else [tf.int32]
    given, ids = [build.placeholder(kind, None) for kind in kinds], None
    if in_pieces:
        ids = build.op("Range", *given, T=None, Tidx=tf.int64)
        own = access.read_rows(build, ids)
    elif is_known or not rank:
        own = access.value
    else:
        zero = build.constant(0, access.dtype)
        own = build.op("Fill", *given, zero, T=access.dtype, index_type=tf.int32)
    scale = _largest(build, own, unfit=0) if is_known else None
    if ids and is_known:
        picked = _differing_rows(build, own)
        ids, own = (build.gather(x, picked, 0) for x in (ids, own))
    theirs = build.broadcast(own, "values")
    fetches = [build.op("Size", theirs, returns=tf.int64, out_type=tf.int64)]
    fetches += [_gap(build, own, theirs), scale] if scale else []
    target = theirs.node
    if rank:
        # What has been read of a reference variable is its very memory.
        theirs = build.op("Identity", theirs, after=[x.node for x in fetches])
        if ids and is_known:
            target = access.write_rows(build, ids, theirs)
        else:
            # A GPU has no scatter that TensorFlow counts as deterministic.
            target = (access.write_stretch if ids else access.write)(build, theirs)
    replica.add(build.graph_def)
    programs[key] = _Program([x.name for x in given], [x.name for x in fetches], target)
    return programs[key]


def on_gpu(replica: Replica, names: Collection[str]) -> List[str]:
    """Return those that a GPU holds, as far as this rank knows, in a type that NCCL carries."""
    placement, variables = replica.placement, replica.variables
    return [
        name
        for name in names
        if placement and name in variables and not placement.on_host(name)
        if variables.access(name).dtype in _CARRIED
    ]


def with_rows(replica: Replica, names: Sequence[str]) -> Dict[str, Shape]:
    """Return the shapes of those that are initialised, unless they are empty or a single number."""
    shapes = replica.variables.shapes(names).items()
    return {name: tuple(map(int, shape)) for name, shape in shapes if np.prod(shape) > 1}


def _differing_rows(build: CollectiveBuilder, rows: Output) -> Output:
    sums = build.op("Sum", build.cast(bit_patterns(build, build.as_table(rows)), tf.int64), 1)
    return build.anywhere(build.test("NotEqual", sums, build.broadcast(sums, "sums")), "differing")


def _gap(build: Builder, own: Output, theirs: Output) -> Output:
    nans = (build.test("IsNan", x) for x in (own, theirs))
    tests = build.test("Equal", own, theirs), build.op("LogicalAnd", *nans, T=None)
    differs = build.op("LogicalNot", build.op("LogicalOr", *tests, T=None), T=None)
    return _largest(build, build.zeros_unless(differs, build.op("Sub", own, theirs)), math.inf)


def _largest(build: Builder, x: Output, unfit: float) -> Output:
    """The largest magnitude, with `unfit` in place of NaN."""
    flat = build.op("Abs", build.op("Reshape", x, [-1]))
    choices = build.test("IsNan", flat), build.constant(unfit, x.dtype), flat
    return build.op("Max", build.op("SelectV2", *choices, T=x.dtype), 0)

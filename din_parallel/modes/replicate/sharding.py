"""Starts an iterator again on this rank's shard, once the ranks agree on what they divide."""

import functools
import os
import secrets
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence, Set, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import as_array
from din_parallel.graph.replicated import sharded_copy
from din_parallel.graph.replicated.pipelines import Pipeline, Setting
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.modes.replicate import host_constants, origins
from din_parallel.modes.replicate.digests import digest

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

_TOPIC = "the start of a pass over the training input"
# Files are enough if the smallest shard has this part of the average shard's bytes.
_EVEN_ENOUGH = 0.9
_SHUFFLES_TO_TRY = 20
# These may differ from host to host without changing the elements.
_TUNING = {"buffer_output_elements", "num_parallel_calls", "prefetch_input_elements"}


class Sharder:
    def __init__(self, crew: "Crew", graph: PrivateGraph, replica: Replica) -> None:
        self._crew = crew
        self._graph = graph
        self._replica = replica
        self._starts: Dict[Tuple[int, str, sharded_copy.Dealing], Tuple[str, str]] = {}
        self._compared: Set[int] = set()
        self._constants: Dict[str, str] = {}
        self._size_of = functools.lru_cache(None)(lambda name: tf.io.gfile.stat(name).length)

    def origin(self, pipeline: Pipeline, given: Dict[str, Any]) -> origins.Origin:
        self._graph.add(pipeline.inlined)
        return origins.trace(self._crew, pipeline, lambda tensors: self._values(tensors, given))

    def shard(
        self,
        reader: str,
        pipeline: Pipeline,
        given: Dict[str, Any],
        turn: int = 0,
        rotates: bool = False,
    ) -> bool:
        """Collective. Returns whether the input is divided within each host only.

        `given` is what the script fed when it initialised the iterator. With each `turn`, a rank
        gets the next shard, and if it `rotates` also with each repetition.
        """
        crew = self._crew
        self._graph.add(pipeline.inlined)
        feeds = dict(given)
        by_host = bool(crew.host_parts) and origins.is_by_host(
            crew, reader, pipeline, self.origin(pipeline, given)
        )
        peers = crew.host_parts.neighbours if by_host else list(range(crew.size))
        # A rank that trains apart needs a fair sample. A file, or every other record, may be of
        # one class.
        files = None if crew.merger else pipeline.by_file()
        names = self._values([files[1]], feeds)[0] if files else None
        shuffled = bool(files and (pipeline.is_shuffled(files[0]) or pipeline.is_random(files[1])))
        # One way for all hosts, so that all ranks plan alike.
        by_file = all(
            crew.meet(
                _TOPIC, crew.rank != peers[0] or self._are_enough(names, shuffled, len(peers))
            )
        )
        dataset = files[0] if files and by_file else pipeline.by_record()
        if pipeline.selects_at_random(dataset):
            problem = "reads elements that are chosen at random, so that shards would overlap"
            raise Unsplittable(reader, problem, "Pass a seed to that random op.")
        if pipeline.has_python_on_both_sides(dataset):
            crew.warn_once(
                "the training input calls Python both before and after it is sharded. If both "
                "draw from one random generator, the ranks fall out of step and their shards "
                "overlap. Give the first a `RandomState` of its own."
            )
        self._adapt(reader, pipeline, dataset, feeds)
        self._agree(reader, pipeline, pipeline.settings(dataset), feeds, peers)
        if crew.host_parts and (given or id(pipeline) not in self._compared):
            self._compare_functions(reader, pipeline, feeds)
        dealing = sharded_copy.Dealing(len(peers), bool(crew.merger), rotates)
        key = id(pipeline), dataset, dealing
        if key not in self._starts:
            copy = sharded_copy.write(pipeline, dataset, dealing)
            self._graph.add(copy.graph_def)
            self._starts[key] = copy.start, copy.shard_input
        start, shard_input = self._starts[key]
        feeds[shard_input] = np.array(peers.index(crew.rank) + turn, np.int64)
        self._replica.evaluate([], [start], feeds)
        crew.report.sharding[reader] = "file" if by_file else "record"
        if by_host:
            crew.report.sharded_within_hosts.add(reader)
        return by_host

    def _compare_functions(self, reader: str, pipeline: Pipeline, feeds: Dict[str, Any]) -> None:
        captured = [
            setting.tensor
            for setting in pipeline.settings()
            if "other_arg" in setting.argument and not pipeline.is_random(setting.tensor)
        ]
        values = [*self._values(captured, feeds), *pipeline.constants_in_functions()]
        problem = "reads a dataset whose functions use a value that differs"
        host_constants.require_alike(self._crew, [reader], values, problem)
        self._compared.add(id(pipeline))

    def _values(self, tensors: Sequence[str], feeds: Dict[str, Any]) -> List[np.ndarray]:
        return [as_array(value) for value in self._replica.fetch(tensors, [], feeds)]

    def _are_enough(self, names: Optional[np.ndarray], shuffled: bool, ranks: int) -> bool:
        """Else the larger shards' ends would be dropped, or the smaller seen more often."""
        if names is None or names.dtype != object or names.ndim != 1 or len(names) < ranks:
            return False
        try:
            sizes = np.array([self._size_of(name) for name in names])
        except tf.errors.OpError:
            return False  # The pipeline completes the names, or will say what is wrong.
        random = np.random.RandomState(0)
        deals = (
            [random.permutation(sizes) for _ in range(_SHUFFLES_TO_TRY)] if shuffled else [sizes]
        )
        smallest = min(deal[rank::ranks].sum() for deal in deals for rank in range(ranks))
        return bool(smallest >= _EVEN_ENOUGH * sizes.sum() / ranks > 0)

    def _adapt(self, reader: str, pipeline: Pipeline, dataset: str, feeds: Dict[str, Any]) -> None:
        """Overrule the settings that would let ranks see the elements in different orders."""
        earlier = pipeline.settings(dataset)
        for setting in pipeline.settings():
            if setting.argument == "sloppy" and setting in earlier:
                feeds[setting.tensor] = np.array(False)
            elif setting.argument == "optimizations":
                (wished,) = self._values([setting.tensor], feeds)
                feeds[setting.tensor] = np.where(
                    wished == b"make_sloppy", b"noop_elimination", wished
                )
            elif setting.kind == "Cache" and self._values([setting.tensor], feeds)[0].item():
                problem = "reads a dataset that is cached in a file, which all ranks would write"
                raise Unsplittable(reader, problem, f"Cache in memory. {USE_SPLIT_MODE}")

    def _agree(
        self,
        reader: str,
        pipeline: Pipeline,
        settings: List[Setting],
        feeds: Dict[str, Any],
        peers: Sequence[int],
    ) -> None:
        """Take the first peer's seeds and its order of files. All else must be equal already."""
        crew = self._crew
        settings = [
            setting
            for setting in settings
            if setting.argument not in _TUNING and setting.kind not in ("Optimize", "Prefetch")
        ]
        # A constant may be the whole data set, so it is read only once.
        unread = [
            s.tensor for s in settings if s.tensor not in self._constants or s.tensor in feeds
        ]
        values = dict(zip(unread, self._values(unread, feeds)))
        for first, second in zip(settings, settings[1:]):
            if second.argument == "seed2" and not (values[first.tensor] or values[second.tensor]):
                values[second.tensor] = np.array(secrets.randbits(62) + 1, np.int64)
        own: List[Any] = []
        for setting in settings:
            tensor = setting.tensor
            if setting.argument.startswith("seed") or pipeline.is_random(tensor):
                own.append(values[tensor])
            elif tensor not in values:
                own.append(self._constants[tensor])
            elif _are_files(values[tensor]):
                own.append(list(values[tensor].flat))
            else:
                own.append(digest(values[tensor]))
                if pipeline.is_constant(tensor) and tensor not in feeds:
                    self._constants[tensor] = own[-1]
        everyones = [entry for rank, entry in enumerate(crew.meet(_TOPIC, own)) if rank in peers]
        alike = all(len(other) == len(own) for other in everyones)
        for setting, column in zip(settings, zip(*everyones)):
            if isinstance(column[0], np.ndarray):
                feeds[setting.tensor] = column[0]
            elif len({repr(_essence(entry)) for entry in column}) > 1:
                alike = False
            elif isinstance(column[0], list):
                ordered = _in_order_of(column[0], column[peers.index(crew.rank)])
                feeds[setting.tensor] = ordered.reshape(values[setting.tensor].shape)
        if len(peers) < crew.size:
            alike = all(crew.meet(_TOPIC, alike))
        elif crew.host_parts and not alike:
            raise Unsplittable(
                reader,
                "reads a dataset that is made of different data on different ranks, as when the "
                f"script loads its host's part of {crew.host_parts} in Python",
                origins.NAME_THE_FILES,
            )
        if not alike:
            raise Unsplittable(
                reader,
                "reads a dataset that is made of different data or files on different ranks, so "
                "their shards would not add up to it",
                "Give every host the same files, and seed whatever shuffles or splits the data. "
                f"If the script shards it on purpose, use the adapter API. {USE_SPLIT_MODE}",
            )


def _are_files(value: np.ndarray) -> bool:
    if value.dtype != object or not value.size:
        return False
    try:
        return bool(tf.io.gfile.exists(value.flat[0]))
    except (tf.errors.OpError, ValueError):
        return False


def _essence(entry: Any) -> Any:
    """A script may write its files into a temporary directory, which is each rank's own."""
    return sorted(map(os.path.basename, entry)) if isinstance(entry, list) else entry


def _in_order_of(first: List[bytes], own: List[bytes]) -> np.ndarray:
    """Directories list their files in an order of their own."""
    ranks = {name: position for position, name in enumerate(sorted(first))}
    ordered = sorted(own)
    return np.array([ordered[ranks[name]] for name in first], object)

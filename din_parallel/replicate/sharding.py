"""Starts an iterator again on this rank's shard, once the ranks agree on what they divide."""

import functools
import hashlib
import os
import secrets
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.graph.replicated.pipelines import Pipeline, Setting
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.split.replica import Replica
from din_parallel.split.variables import as_array

if TYPE_CHECKING:
    from din_parallel.replicate.crew import Crew

_TOPIC = "the start of a pass over the training input"
# Files are enough if the smallest shard has this part of the average shard's bytes.
_EVEN_ENOUGH = 0.9
_SHUFFLES_TO_TRY = 20
# These may differ from host to host without changing the elements.
_TUNING = {"buffer_output_elements", "num_parallel_calls", "prefetch_input_elements"}


def digest(array: np.ndarray) -> str:
    flat = array.reshape(-1)
    data = repr(flat.tolist()).encode() if array.dtype == object else flat.tobytes()
    return f"{array.shape} {hashlib.sha1(data).hexdigest()}"


class Sharder:
    def __init__(self, crew: "Crew", graph: PrivateGraph, replica: Replica) -> None:
        self._crew = crew
        self._graph = graph
        self._replica = replica
        self._starts: Dict[Tuple[int, str], str] = {}
        self._constants: Dict[str, str] = {}
        self._size_of = functools.lru_cache(None)(lambda name: tf.io.gfile.stat(name).length)

    def shard(self, reader: str, pipeline: Pipeline, given: Dict[str, Any]) -> None:
        """Collective. `given` is what the script fed when it initialised the iterator."""
        crew = self._crew
        self._graph.add(pipeline.inlined)
        feeds = dict(given)
        files = pipeline.by_file()
        names = self._values([files[1]], feeds)[0] if files else None
        shuffled = bool(files and (pipeline.is_shuffled(files[0]) or pipeline.is_random(files[1])))
        by_file = crew.meet(_TOPIC, crew.rank == 0 and self._are_enough(names, shuffled))[0]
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
        self._agree(reader, pipeline, pipeline.settings(dataset), feeds)
        if (id(pipeline), dataset) not in self._starts:
            graph_def, start = pipeline.sharded(dataset, crew.rank, crew.size)
            self._graph.add(graph_def)
            self._starts[id(pipeline), dataset] = start
        self._replica.evaluate([], [self._starts[id(pipeline), dataset]], feeds)
        crew.report.sharding[reader] = "file" if by_file else "record"

    def _values(self, tensors: Sequence[str], feeds: Dict[str, Any]) -> List[np.ndarray]:
        unfed = sorted(set(tensors) - set(feeds))
        found = dict(zip(unfed, self._replica.evaluate(unfed, [], feeds) if unfed else ()))
        return [as_array(found[name] if name in found else feeds[name]) for name in tensors]

    def _are_enough(self, names: Optional[np.ndarray], shuffled: bool) -> bool:
        """Else the larger shards' ends would be dropped, or the smaller seen more often."""
        ranks = self._crew.size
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
        self, reader: str, pipeline: Pipeline, settings: List[Setting], feeds: Dict[str, Any]
    ) -> None:
        """Take rank 0's seeds and its order of files. All else must be equal already."""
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
        everyones = self._crew.meet(_TOPIC, own)
        alike = all(len(other) == len(own) for other in everyones)
        for setting, column in zip(settings, zip(*everyones)):
            if isinstance(column[0], np.ndarray):
                feeds[setting.tensor] = column[0]
            elif len({repr(_essence(entry)) for entry in column}) > 1:
                alike = False
            elif isinstance(column[0], list):
                ordered = _in_order_of(column[0], column[self._crew.rank])
                feeds[setting.tensor] = ordered.reshape(values[setting.tensor].shape)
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

"""The values that a pipeline is started with, and how the ranks come to agree on them."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph import functions
from din_parallel.graph.builder import set_attr
from din_parallel.input.host_parts import fingerprint
from din_parallel.input.pipeline import AUTOTUNE, Dataset, Pipeline, is_unseeded_sampler
from din_parallel.input.traits import Trait
from din_parallel.runtime.group import Group

if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object  # Python 3.7 has none.

TOPIC = "the start of a pass over the input"
_FILES_TO_COMPARE = 20
# Each rank would choose these for itself. The first rank's choice holds.
_CHOSEN = ("seed", "seed2", "cycle_length")
# These may differ from rank to rank without changing the elements.
_TUNING = ("buffer_output_elements", "num_parallel_calls", "prefetch_input_elements")


class Session(Protocol):
    def add(self, graph_def: tf.GraphDef) -> None: ...

    def fetch(
        self, fetches: Sequence[str], targets: Sequence[str], feeds: Mapping[str, Any]
    ) -> list[Any]: ...


class _Files(NamedTuple):
    """A list of files, whatever its order and its directory."""

    # A script may write its files into a temporary directory, which is each rank's own.
    names_and_sizes: str
    contents: str
    # Each file's place among the sorted names.
    order: np.ndarray


class Settings:
    """The arguments of one pass's datasets. `seed` gives each rank the same number for a name."""

    def __init__(
        self,
        pipeline: Pipeline,
        session: Session,
        given: Mapping[str, Any],
        seed: Callable[[object], int],
        cache: dict[object, Any],
    ) -> None:
        self._pipeline = pipeline
        self._session = session
        # What is known of the pipeline's constants, one of which may hold all the data.
        self._cache = cache
        self.feeds = dict(given)
        self.is_fed = bool(given)
        self._seed = seed
        # The seed for the random ops in functions, and whether it replaces their own too.
        self.seed, self.overrules = seed("functions"), False
        self._drawn: dict[str, list[str]] = {}

    def learn_draws(self) -> None:
        """Find out what random ops have just given the script's initialiser."""
        for name in (name for dataset in self._pipeline.datasets for name in dataset.draws):
            if name not in self._drawn:
                self._draw(name)

    def values(self, tensors: Sequence[str]) -> list[np.ndarray]:
        known = {
            t: self.feeds[t] if t in self.feeds else self._pipeline.constant(t) for t in tensors
        }
        unknown = [tensor for tensor, value in known.items() if value is None]
        if unknown:
            known.update(zip(unknown, self.run(tf.GraphDef(), unknown)))
        return [as_array(known[tensor]) for tensor in tensors]

    def run(
        self, added: tf.GraphDef, fetches: Sequence[str], targets: Sequence[str] = ()
    ) -> list[np.ndarray]:
        """Add nodes that may use the pipeline's, and run some with these settings."""
        added.versions.CopyFrom(self._pipeline.inlined.versions)
        self._session.add(self._pipeline.inlined)
        self._session.add(added)
        return [as_array(value) for value in self._session.fetch(fetches, targets, self.feeds)]

    def number(self, dataset: Dataset, argument: str) -> int:
        """Return the value of an argument, which is 0 if the op has none such."""
        tensor = dataset.tensor_for(argument)
        return int(self.values([tensor])[0]) if tensor else 0

    def choose(self, datasets: Sequence[Dataset]) -> None:
        """Fix what TensorFlow would leave to chance or to the machine, so that it can be told."""
        for dataset in datasets:
            for name, tensor, _ in dataset.settings:
                if name == "seed2" and not any(self.number(dataset, s) for s in ("seed", "seed2")):
                    place = self._pipeline.datasets.index(dataset)
                    self.feeds[tensor] = np.array(self._seed(place), np.int64)
                elif name == "cycle_length" and self.number(dataset, name) == AUTOTUNE:
                    self.feeds[tensor] = np.array(len(os.sched_getaffinity(os.getpid())), np.int64)
        for tensor in filter(
            None, (d.tensor_for("optimizations") for d in self._pipeline.datasets)
        ):
            (wished,) = self.values([tensor])
            self.feeds[tensor] = np.where(wished == b"make_sloppy", b"noop_elimination", wished)

    def agree(
        self, group: Group, peers: Sequence[int], datasets: Sequence[Dataset], strictly: bool
    ) -> tuple[bool, bool]:
        """Take the first peer's seeds and order of files, if all else is equal. Collective.

        Returns whether it is so for all ranks' peers, and whether any rank has had to change.
        With `strictly`, files and directories that merely have the same names are not equal.
        """
        before = dict(self.feeds), self.seed
        self.choose(datasets)
        chosen = [s.tensor for d in datasets for s in d.settings if s.name in _CHOSEN]
        chosen += [t for dataset in datasets for name in dataset.draws for t in self._drawn[name]]
        own = self.values(chosen)
        offer = (own, self.seed) if group.rank == peers[0] else None
        first, self.seed = group.allgather(TOPIC, offer)[peers[0]]
        has_changed = list(map(digest, own)) != list(map(digest, first))
        has_changed |= self.seed != before[1] and any(d.has_random_functions for d in datasets)
        if [value.dtype for value in own] == [value.dtype for value in first]:
            self.feeds.update(zip(chosen, first))

        tensors = [
            setting.tensor
            for dataset in datasets
            for setting in dataset.settings
            if setting.name not in _CHOSEN + _TUNING
            and not dataset.has(Trait.PREFETCHES | Trait.CONFIGURES)
        ]
        summaries = [self._summary(tensor) for tensor in tensors]
        inner = [self._summary_of_functions(dataset) for dataset in datasets]
        essence = [
            [dataset.node.op for dataset in datasets],
            [s[: 1 + strictly] if isinstance(s, _Files) else s for s in summaries],
            [constants[strictly] for _, constants in inner],
        ]
        orders = [s.order if isinstance(s, _Files) else None for s in summaries]
        offers = group.allgather(TOPIC, (essence, [s for s, _ in inner], offer and orders))
        essences, seeds, first_orders = zip(*(offers[peer] for peer in peers))
        is_alike = all(other == essence for other in essences)
        self.overrules = is_alike and any(other != seeds[0] for other in seeds)
        for tensor, order, wanted in zip(tensors, orders, first_orders[0]):
            if is_alike and order is not None and not np.array_equal(order, wanted):
                (names,) = self.values([tensor])
                self.feeds[tensor], has_changed = (
                    np.sort(names, None)[wanted].reshape(names.shape),
                    True,
                )
        are_alike, have_changed = zip(*group.allgather(TOPIC, (is_alike, has_changed)))
        if not all(are_alike):
            (self.feeds, self.seed), self.overrules = before, False
        return all(are_alike), any(have_changed) or self.overrules

    def _draw(self, name: str) -> None:
        """A twin with the same seeds, run as often, gives the same numbers."""
        pipeline = self._pipeline
        twin = tf.GraphDef(node=[pipeline.node(name)])
        node = twin.node[0]
        node.name = f"{pipeline.scope}/draws/{name}"
        if is_unseeded_sampler(node):
            set_attr(node, "seed2", self._seed(("draw", len(self._drawn))))
        outputs = range(len(functions.signature(node.op, pipeline.graph).output_arg))
        self._drawn[name] = [f"{name}:{index}" for index in outputs]
        values = self.run(twin, [f"{node.name}:{index}" for index in outputs])
        self.feeds = {**dict(zip(self._drawn[name], values)), **self.feeds}

    def _summary(self, tensor: str) -> str | _Files:
        if tensor in self.feeds or not self._pipeline.is_constant(tensor):
            return _summarise(self.values([tensor])[0])
        if tensor not in self._cache:
            self._cache[tensor] = _summarise(self.values([tensor])[0])
        return self._cache[tensor]

    def _summary_of_functions(self, dataset: Dataset) -> tuple[list[Any], list[list[str]]]:
        """Return the seeds in them, and their other constants without and with the paths."""
        if dataset not in self._cache:
            seeds = [(n.attr["seed"].i, n.attr["seed2"].i) for n in dataset.samplers]
            others = []
            for name, value in dataset.constants():
                # TensorFlow names the constants that it makes of a dataset's seed.
                if name.rpartition("/")[2].startswith("seed") or name.startswith("seed"):
                    seeds.append(value.tolist())
                else:
                    others.append((digest(value), _is_path(value)))
            self._cache[dataset] = seeds, [[d for d, is_path in others if not is_path], others]
        return self._cache[dataset]


def as_array(value: Any) -> np.ndarray:
    """NumPy's own string type would drop the zero bytes at the end of a fetched string."""
    return np.asarray(value, object if isinstance(value, (bytes, str)) else None)


def digest(array: np.ndarray) -> str:
    """Return a short text by which ranks can compare an array."""
    flat = array.reshape(-1)
    data = repr(flat.tolist()).encode() if array.dtype == object else flat.tobytes()
    return f"{array.shape} {hashlib.sha1(data).hexdigest()}"


def _summarise(value: np.ndarray) -> str | _Files:
    if value.dtype != object or not value.size or not _exists(value.flat[0]):
        return digest(value)
    order = np.argsort(value, None, "stable")
    paths = [os.fsencode(path) for path in value.reshape(-1)[order]]
    some = list(filter(os.path.isfile, paths[:_FILES_TO_COMPARE]))
    names = np.array([*map(os.path.basename, paths), *map(os.path.getsize, some)], object)
    # What is in a file elsewhere is not read, so there its whole name must do.
    contents = [*map(fingerprint, some)] or paths
    return _Files(digest(names), digest(np.array(contents, object)), np.argsort(order))


def _is_path(value: np.ndarray) -> bool:
    if value.dtype != object or not value.size:
        return False
    return _exists(os.path.dirname(value.flat[0]).rstrip(b"/"), os.path.isdir)


def _exists(path: bytes, test: Callable[[bytes], bool] = tf.io.gfile.exists) -> bool:
    try:
        return bool(path and test(path))
    except (tf.errors.OpError, ValueError):
        return False

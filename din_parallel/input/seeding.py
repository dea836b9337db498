"""Makes the unseeded pipelines of one rank repeatable, and tells which cannot be."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable, Iterable, Mapping

import tensorflow.compat.v1 as tf

from din_parallel.input.pipeline import Dataset, Pipeline, is_unseeded_sampler
from din_parallel.input.reads import Reads
from din_parallel.input.settings import Seeds, Session, Settings
from din_parallel.input.starter import Starter
from din_parallel.input.traits import Trait, traits_of


def has_fixed_batches(pipeline: Pipeline, is_dealt: bool) -> bool:
    """Return whether seeds settle the batches. If they are dealt, each rank draws for its own."""
    for dataset in pipeline.datasets:
        nodes = (dataset.node, *dataset.inner)
        is_sloppy = any(
            (name == "sloppy" and attr.b) or (name == "deterministic" and attr.s == b"false")
            for node in nodes
            for name, attr in node.attr.items()
        )
        is_sloppy |= bool(pipeline.constant(dataset.tensor_for("sloppy")))
        races = dataset.is_parallel and (dataset.samplers or dataset.calls_python)
        if is_sloppy or races or (is_dealt and any(map(is_unseeded_sampler, dataset.samplers))):
            return False
    return True


class SeededIterators:
    """Starts each of a session's unseeded iterators again, with seeds that `seed` gives."""

    def __init__(self, session: Session, seed: Callable[..., int]) -> None:
        self._session, self._seed = session, seed
        self._starts: Counter[str] = Counter()
        self._constants: dict[object, Any] = {}
        self.pipeline_of = functools.lru_cache(maxsize=None)(Pipeline)

    def before_run(self, reads: Reads) -> None:
        """A one-shot iterator starts when it is first used."""
        owners = [handle.owner for handle in reads.handles if handle.owner]
        for owner in (*owners, *(iterator for _, iterator in reads.fetched_handles)):
            if owner.name not in self._starts and traits_of(owner.type) & Trait.ONE_SHOT:
                self._start([owner], {})

    def after_run(self, reads: Reads, feeds: Mapping[str, Any]) -> None:
        self._start([initialiser for initialiser, _ in reads.initialisers], feeds)

    def _start(self, initialisers: Iterable[tf.Operation], feeds: Mapping[str, Any]) -> None:
        seeds = None
        for initialiser in initialisers:
            name, pipeline = initialiser.name, self.pipeline_of(initialiser)
            self._starts[name] += 1
            # Two parts of one shuffle that a run starts together must have one order.
            seeds = seeds or Seeds(functools.partial(self._seed, name, self._starts[name]), {})
            # Seeding a parallel map would mean running it on one thread.
            datasets = [d for d in pipeline.datasets if not (d.is_parallel and d.samplers)]
            settings = Settings(pipeline, self._session, feeds, seeds, self._constants)
            if any(_is_unseeded(dataset, settings) for dataset in datasets):
                Starter(self._session, pipeline, settings).start_whole(datasets)


def _is_unseeded(dataset: Dataset, settings: Settings) -> bool:
    if dataset.has_inner(Trait.RANDOM) or any(map(is_unseeded_sampler, dataset.samplers)):
        return True
    return dataset.has(Trait.RANDOM) and not any(
        settings.number(dataset, s) for s in ("seed", "seed2")
    )

"""Finds the shards that a script has made itself, and sees that they add up to its data."""

from __future__ import annotations

from typing import Sequence

from din_parallel.graph.subgraph import Unsplittable
from din_parallel.input.pipeline import Dataset, Pipeline
from din_parallel.input.settings import TOPIC, Settings
from din_parallel.input.traits import Trait
from din_parallel.runtime.group import Group


def find(group: Group, reader: str, pipeline: Pipeline, settings: Settings) -> list[Dataset]:
    """Return the datasets whose `shard` differs between the ranks. Collective."""
    candidates = [dataset for dataset in pipeline.datasets if dataset.contains(Trait.SHARDS)]
    own = [
        (settings.number(d, "num_shards"), settings.number(d, "index"))
        if d.has(Trait.SHARDS)
        else tuple(settings.summary_of_functions(d).constants)
        for d in candidates
    ]
    shards = []
    for dataset, choices in zip(candidates, zip(*group.allgather(TOPIC, own))):
        if len(set(choices)) > 1:
            shards.append(dataset)
            each_once = [(group.size, index) for index in range(group.size)]
            if dataset.has(Trait.SHARDS) and sorted(choices) != each_once:
                problem = f"reads the shards {list(choices)}, which overlap or miss rows"
                raise Unsplittable(reader, problem, "Use `din_parallel.shard`.")
    return shards


def before(pipeline: Pipeline, shards: Sequence[Dataset]) -> list[Dataset]:
    """Return the datasets that must give all ranks the same elements."""
    earlier = {d for shard in shards for source in shard.inputs for d in source.upstream()}
    return [dataset for dataset in pipeline.datasets if dataset in earlier]


def require_each_row_once(
    reader: str, pipeline: Pipeline, settings: Settings, shards: Sequence[Dataset]
) -> None:
    """Refuse what, coming after a shard, gives the job other rows than it would give one rank."""

    def is_sharded(dataset: Dataset) -> bool:
        return not set(shards).isdisjoint(dataset.upstream())

    for dataset in filter(is_sharded, pipeline.datasets):
        if dataset.has(Trait.SKIPS) and settings.number(dataset, "count"):
            problem = "skips elements after its shard, and each rank would skip that many"
            raise Unsplittable(reader, problem, "Call `skip` before `shard`.")
        # After a `repeat`, a `take` only counts steps, and holds nothing out.
        repeats = any(earlier.has(Trait.REPEATS) for earlier in dataset.upstream())
        if dataset.has(Trait.TAKES) and settings.number(dataset, "count") > 0 and not repeats:
            problem = "takes elements after its shard, and each rank would take that many"
            raise Unsplittable(reader, problem, "Call `take` before `shard`.")
        if dataset.has(Trait.CONCATENATES) and not all(map(is_sharded, dataset.inputs)):
            problem = "joins a shard to data that every rank has whole"
            raise Unsplittable(reader, problem, "Call `concatenate` before `shard`.")

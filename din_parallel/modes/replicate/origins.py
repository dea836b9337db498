"""Finds whether a pipeline reads what each host has its own part of, and refuses what is unsafe."""

import os
import zlib
from collections import Counter
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Sequence, Set

import numpy as np

from din_parallel.graph.replicated.pipelines import Pipeline, kind_of
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.modes.replicate.host_parts import GIVE_ALL_DATA, Sighting, fingerprint, label

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

NAME_THE_FILES = f"Give tf.data the names of the files, and let it read them. {GIVE_ALL_DATA}"
_TOPIC = "the start of a pass over the training input"
# Hosts are even if the least data for a rank is this part of the most.
_EVEN_ENOUGH = 0.9
_FILES_TO_COMPARE = 20
# Sources that only count or choose among the others' elements.
_STEERING = ("Random", "Range")


class Origin(NamedTuple):
    """Where a pipeline's elements come from, as one rank sees it."""

    # Its files in the directories that `--host-sharded` names, and its others.
    own: Set[bytes]
    common: Set[bytes]
    # Whether there are elements from elsewhere too.
    is_mixed: bool
    # Whether it may read those directories in a way that cannot be seen.
    is_hidden: bool
    # Whether it zips different files of those directories.
    pairs_files: bool = False


def trace(
    crew: "Crew", pipeline: Pipeline, evaluate: Callable[[Sequence[str]], List[np.ndarray]]
) -> Origin:
    """Not collective."""
    texts = pipeline.texts()
    values = dict(zip(texts, evaluate(texts)))
    within = pipeline.constants_in_functions(only_text=True)

    def strings(array: np.ndarray) -> List[bytes]:
        return [os.fsencode(string) for string in array.flat]

    singles = [
        s for array in (*values.values(), *within) if array.size == 1 for s in strings(array)
    ]
    seen = {name: crew.host_parts.sight([strings(v)], singles) for name, v in values.items()}
    inner = crew.host_parts.sight(map(strings, within), singles)
    everything: List[Sighting] = [*seen.values(), inner]
    own = {path for sighting in everything for path in sighting.own}
    common = {path for sighting in everything for path in sighting.common}
    named: List[str] = []
    unnamed: List[str] = []
    for source in pipeline.sources():
        sightings = [seen[s.tensor] for s in pipeline.settings(source.name) if s.tensor in seen]
        has_files = any(sighting.own or sighting.common for sighting in sightings)
        (named if has_files else unnamed).append(kind_of(source.op))
    has_other_rows = any(k not in _STEERING or pipeline.has("Concatenate") for k in unnamed)
    if own:
        # With no reader, the rows are numbered, and merely look something up in a file.
        is_mixed = bool(common) or has_other_rows or not (named or pipeline.has_reader)
        lists = {frozenset(sighting.own) for sighting in everything if sighting.own}
        pairs_files = pipeline.has("Zip") and (len(lists) > 1 or len(inner.own) > 1)
        return Origin(own, common, is_mixed, False, pairs_files)
    is_hidden = (
        any(sighting.points_inside for sighting in everything)
        or (pipeline.calls_python and (has_other_rows or not named))
        or (pipeline.reads_files and not common)
    )
    return Origin(own, common, False, is_hidden)


def is_by_host(crew: "Crew", reader: str, pipeline: Pipeline, origin: Origin) -> bool:
    """Whether the hosts have a training input divided already. Collective."""
    parts = crew.host_parts
    leads = crew.rank == parts.neighbours[0]
    labels = [label(path) for path in origin.own] if leads else []
    own = (bool(origin.own), origin.is_mixed, origin.is_hidden, origin.pairs_files, labels)
    has_files, is_mixed, is_hidden, pairs_files, listings = zip(*crew.meet(_TOPIC, own))
    if not any(has_files):
        if any(is_hidden):
            raise Unsplittable(
                reader,
                "gets its data from Python, or from files whose names it works out as it runs. "
                f"They may be in {parts}, which the hosts have divided already, and dividing "
                "that again would lose most of it",
                NAME_THE_FILES,
            )
        _require_copies(crew, reader, origin.common)
        return False
    if not all(has_files):
        raise Unsplittable(
            reader,
            f"reads {parts}, where host {parts.hosts[has_files.index(False)]} has no file for it",
            f"Use fewer hosts, or cut the data into more files. {GIVE_ALL_DATA}",
        )
    if any(is_mixed):
        raise Unsplittable(
            reader,
            f"mixes {parts}, of which each host has a part, with data that every host has whole. "
            "No one way of sharding suits both",
            f"Divide all its data among the hosts. {GIVE_ALL_DATA}",
        )
    if any(pairs_files):
        raise unpaired(crew, reader)
    _require_disjoint(crew, reader, origin.own if leads else set(), listings)
    _warn_of_departures(crew, pipeline, listings)
    return True


def unpaired(crew: "Crew", reader: str) -> Unsplittable:
    return Unsplittable(
        reader,
        f"pairs the rows of different files in {crew.host_parts}, and a host need not have been "
        "given the files that belong together",
        f"Keep each row's features and label in one file. {GIVE_ALL_DATA}",
    )


def _require_copies(crew: "Crew", reader: str, files: Set[bytes]) -> None:
    """A script may convert its host's part into files that have the same names on every host."""
    paths = sorted(filter(os.path.isfile, files), key=label)
    own = [*map(label, paths), *map(fingerprint, paths[:_FILES_TO_COMPARE])]
    if len(set(crew.meet(_TOPIC, zlib.crc32(repr(own).encode())))) > 1:
        raise Unsplittable(
            reader,
            f"reads files outside {crew.host_parts} that differ between the ranks, so their "
            "shards would not add up to the data",
            "If each host makes them from its own part, name their directory in another "
            f"--host-sharded. {GIVE_ALL_DATA}",
        )


def _require_disjoint(crew: "Crew", reader: str, files: Set[bytes], listings: Any) -> None:
    """Parts may well have the same names, so it takes the contents to tell."""
    counts = Counter(entry for listing in listings for entry in set(listing))
    namesakes = [entry for entry, count in sorted(counts.items()) if count > 1 and entry[1]]
    suspects = set(namesakes[:_FILES_TO_COMPARE])
    if not suspects:
        return
    own = {(label(path), fingerprint(path)) for path in files if label(path) in suspects}
    holders: Dict[Any, str] = {}
    for host, found in zip(crew.host_parts.hosts, crew.meet(_TOPIC, sorted(own))):
        for entry in found:
            if holders.setdefault(entry, host) != host:
                raise Unsplittable(
                    reader,
                    f"reads the same file {os.fsdecode(entry[0][0])} on hosts {holders[entry]} and "
                    f"{host}, which would both train on it",
                    f"Drop --host-sharded if every host has all of {crew.host_parts}.",
                )


def _warn_of_departures(crew: "Crew", pipeline: Pipeline, listings: Any) -> None:
    parts = crew.host_parts
    crew.warn_once(
        f"each host sees only its part of {parts}. If the script counts the records there, for a "
        "schedule, a weight or its steps per epoch, it gets that part's count and not the total."
    )
    loads = {
        parts.hosts[rank]: sum(size for _, size in listing) / len(parts.ranks_beside(rank))
        for rank, listing in enumerate(listings)
        if listing
    }
    least, most = min(loads, key=loads.__getitem__), max(loads, key=loads.__getitem__)
    if pipeline.has("Repeat", "ShuffleAndRepeat") and loads[least] < _EVEN_ENOUGH * loads[most]:
        crew.warn_once(
            f"a rank of host {least} has {loads[least] / loads[most]:.0%} of the bytes of {parts} "
            f"that one of {most} has. The input repeats, so its records come round more often. "
            "Use files of one size, in a number that the hosts divide.",
            topic="uneven hosts",
        )
    if pipeline.has("Take", "Skip"):
        crew.warn_once(
            f"the training input has a `take` or a `skip`, which counts in each host's own part "
            f"of {parts}, not in all the data."
        )

"""Comparisons that the ranks make as they train, where Python has a hand in the input."""

from __future__ import annotations

import collections
import hashlib
from typing import Sequence

import numpy as np

from din_parallel.graph.batch import Feeds
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.input.reads import USE_SPLIT_MODE
from din_parallel.input.settings import digest
from din_parallel.runtime.group import Group

_TOPIC = "a comparison of the ranks' input"
# Small batches may be equal by chance, but hardly in so many steps.
_TELLING_STEPS = 4


class Checks:
    """The checks of one pass. All are collective."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._uncompared: dict[int, bytes] = collections.defaultdict(bytes)
        self._first_steps: list[frozenset[object]] = []

    def are_equal(self, peers: Sequence[int], value: object) -> bool:
        """Return whether every rank has the same value as its peers."""
        values = self._group.allgather(_TOPIC, value)
        is_equal = all(values[peer] == value for peer in peers)
        if len(peers) < self._group.size:
            return all(self._group.allgather(_TOPIC, is_equal))
        return is_equal

    def require_one_stream(
        self, reader: str, peers: Sequence[int], checksums: Sequence[np.ndarray]
    ) -> None:
        """Each rank has read ahead by a different amount, so only what all have seen counts."""
        own = self._uncompared
        for tap, values in enumerate(checksums):
            own[tap] += values.tobytes()
        lengths = self._group.allgather(_TOPIC, [len(seen) for seen in own.values()])
        common = hashlib.sha1()
        for tap, length in enumerate(map(min, zip(*(lengths[peer] for peer in peers)))):
            common.update(own[tap][:length])
            own[tap] = own[tap][length:]
        if not self.are_equal(peers, common.digest()):
            raise Unsplittable(
                reader,
                "gets different elements on different ranks, so their batches would overlap and "
                "miss rows",
                "Python in a pipeline must give every rank the same elements in the same order. "
                f"Give it a seeded `RandomState` that nothing else draws from. {USE_SPLIT_MODE}",
            )

    def require_different_batches(self, reader: str, batches: Sequence[Feeds]) -> None:
        """A `py_func` that ignores its element may give each rank the same next batch."""
        steps = self._first_steps
        if len(steps) < _TELLING_STEPS:
            own = tuple(digest(value) for batch in batches[:1] for value in batch.values())
            steps.append(frozenset(self._group.allgather(_TOPIC, own)))
            if len(set(steps)) == _TELLING_STEPS and all(len(step) == 1 for step in steps):
                raise Unsplittable(
                    reader,
                    "gets the same batch on all ranks, from a `py_func` that ignores its element",
                    f"Use `Dataset.from_generator`. {USE_SPLIT_MODE}",
                )

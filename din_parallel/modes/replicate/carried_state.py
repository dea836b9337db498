"""Refuses state that one batch hands to the next, as a recurrent network's.

When batches are dealt, a batch's predecessor is on another rank, and is computed at the same time.
"""

from typing import Any, Dict, Sequence, Set

import numpy as np

from din_parallel.graph.batch import Feeds
from din_parallel.graph.replicated.aggregation import COMBINED, SAME
from din_parallel.graph.replicated.analysis import Analysis
from din_parallel.graph.subgraph import Unsplittable, producer_name
from din_parallel.input.settings import digest
from din_parallel.modes.replicate.fetches import Fetch

_ADVICE = (
    "Use split mode, which keeps the batches in their order. Or give each rank sequences of its "
    "own with the adapter API."
)


def refuse_variables(analysis: Analysis) -> None:
    for name in sorted(analysis.stores.own_variables & analysis.dependence.per_batch):
        problem = "carries state from each batch to the next, which another rank computes"
        raise Unsplittable(name, problem, _ADVICE)


class FedState:
    """Finds feeds that come to differ between the ranks once the script has seen its own rows."""

    def __init__(self) -> None:
        self._has_returned_rows = False
        # These differed before that, as unseeded noise does.
        self._independent: Set[str] = set()

    def note_fetches(self, fetches: Sequence[Fetch], values: Sequence[Any]) -> None:
        self._has_returned_rows = self._has_returned_rows or any(
            fetch.aggregation not in (SAME, *COMBINED) and np.ndim(values[fetch.position])
            for fetch in fetches
        )

    def describe(self, fed: Feeds) -> Dict[str, str]:
        return {name: digest(value) for name, value in fed.items() if value.ndim}

    def check(self, descriptions: Sequence[Dict[str, str]]) -> None:
        """Takes what `describe` has returned on each rank."""
        for name in sorted(set().union(*descriptions) - self._independent):
            if len({own.get(name) for own in descriptions}) == 1:
                continue
            if self._has_returned_rows:
                problem = (
                    "is fed from the rank's own last batch, though the batch before this one in "
                    "the script's input went to another rank"
                )
                raise Unsplittable(producer_name(name), problem, _ADVICE)
            self._independent.add(name)

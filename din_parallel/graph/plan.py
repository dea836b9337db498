"""What the ranks execute in place of one run."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from din_parallel.graph.batch import Batch, Feeds


class Share(NamedTuple):
    """One rank's rows of one batch."""

    start: int
    rows: int
    total: int
    first: bool
    # False for a rank that got no row. It computes row 0, and the result is dropped.
    active: bool = True


def deal(rows: int, ranks: int) -> list[Share]:
    each, extra = divmod(rows, ranks)
    counts = [each + (rank < extra) for rank in range(ranks)]
    return [
        Share(sum(counts[:rank]), count, rows, rank == 0)
        if count
        else Share(0, 1, rows, first=False, active=False)
        for rank, count in enumerate(counts)
    ]


class Fetch(NamedTuple):
    tensor: str
    # The axis along which the ranks' results are joined, or None if rank 0 has all of it.
    axis: int | None = None


class Probe(NamedTuple):
    """Tensors of the script's graph, and the plan's that must equal them.

    Two tensors are the indices and rows of a sparse update, which are compared by their effect.
    """

    originals: tuple[str, ...]
    fetches: tuple[Fetch, ...]


class Program(NamedTuple):
    """A way to run a plan's graph."""

    fetches: list[Fetch]
    targets: list[str]


class Plan(NamedTuple):
    # Also the scope of its copies of the script's ops.
    name: str
    graph_def: bytes
    # The variables' own nodes, which `graph_def` refers to and does not hold.
    variables: bytes
    batch: Batch
    # The placeholders for a rank's rows of a feed, for all of a feed, and for the `Share`.
    row_inputs: dict[str, str]
    whole_inputs: dict[str, str]
    share_input: str
    step: Program
    # Computes the probes, and leaves out the updates that they do not need.
    trial: Program
    probes: list[Probe]
    trial_writes: list[str]
    has_collectives: bool
    divided_share: float
    # The seconds that a step spent in collectives.
    stopwatch: str | None

    def without_graphs(self) -> Plan:
        """All that is needed once the plan is loaded, and much smaller."""
        return self._replace(graph_def=b"", variables=b"")

    def feeds_for(self, share: Share, feeds: Feeds) -> dict[str, Any]:
        rows = self.batch.cut(feeds, share.start, share.rows)
        return {
            **{placeholder: rows[name] for name, placeholder in self.row_inputs.items()},
            **{placeholder: feeds[name] for name, placeholder in self.whole_inputs.items()},
        }

    def describe(self, share: Share, speaks: bool) -> dict[str, Any]:
        return {self.share_input: np.array([*share, speaks], np.int64)}

"""Computes the value that a run assigns to a large variable, a piece at a time."""

import contextlib
from typing import Dict, Iterable, Iterator, List, Optional

import numpy as np

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.compat.scratch_graph import open_session
from din_parallel.engine.bundle import Pieces
from din_parallel.engine.executor import SessionState
from din_parallel.engine.replica import Replica
from din_parallel.engine.threads import Threads
from din_parallel.graph import pieces, rng
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Share
from din_parallel.graph.subgraph import Subgraph


def in_pieces(
    state: SessionState, value: Subgraph, shape: List[int], feeds: Feeds
) -> Optional[Pieces]:
    """Return None unless the rows can be computed apart. They are those of one device.

    However often they are read, the streams of the random ops move on as in one run of those ops.
    """
    plan = pieces.make_plan(value, shape, feeds)
    if plan is None:
        return None
    random_ops = [node.operation.node_def for node in value if node.rule.rng_op]
    streams = [rng.stream_name(node.name) for node in random_ops]
    start: Dict[str, np.ndarray] = {}

    def read(stretches: Iterable[range]) -> Iterator[np.ndarray]:
        assert plan
        with state.growing:
            state.streams.declare(random_ops)
            state.streams.start()
        if not start:
            start.update(state.replica.variables.snapshot(streams))
        graph = PrivateGraph(has_one_task=True)
        # A session of its own costs less than a new kind of run in the script's.
        with contextlib.closing(open_session(graph.graph)) as session:
            replica = Replica(graph, session, Threads())
            replica.load(plan)
            for rows in stretches:
                replica.variables.restore({name: place.copy() for name, place in start.items()})
                share = Share(rows.start, len(rows), shape[0], first=True)
                inputs = {**plan.feeds_for(share, feeds), **plan.describe(share, prints=False)}
                yield from replica.fetch([plan.step.fetches[0].tensor], [], inputs)
            state.replica.variables.restore(replica.variables.snapshot(streams))

    return Pieces(tuple(shape), value.dtype(value.fetches[0]).base_dtype, read)

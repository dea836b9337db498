"""Hands batches to ranks whose data have ended before the others'.

Hosts' parts are seldom of one size, and ranks that merge read at their own speeds. Without this,
every pass would drop the ends of the other shards.
"""

from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph.batch import Feeds
from din_parallel.graph.replicated.rows import RowCounter
from din_parallel.modes.replicate.crew import portable
from din_parallel.modes.replicate.route import Route

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

_TOPIC = "the handing on of batches"


def even_out(
    crew: "Crew",
    route: Route,
    batch: Optional[Feeds],
    ended: Sequence[int],
    read: Callable[[], Feeds],
) -> Tuple[Optional[Feeds], int]:
    """This rank's batch. Or None on all, with the rows that were too few for a step. Collective."""
    received, is_enough = _hand_on(crew, ended, read)
    batch = received[0] if received else batch
    return (batch, 0) if is_enough else _share_the_last(crew, route, batch)


def further(crew: "Crew", wanted: int, read: Callable[[], Feeds]) -> List[Feeds]:
    """So many more batches for this rank, or fewer if all the data end. Collective."""
    own = [_another(read) for _ in range(wanted)]
    batches = [batch for batch in own if not isinstance(batch, Exception)]
    errors = crew.meet(_TOPIC, [error for error in own if isinstance(error, Exception)])
    for error in (error for theirs in errors for error in theirs):
        if not isinstance(error, tf.errors.OutOfRangeError):
            raise error
    needy = [rank for rank, theirs in enumerate(errors) for _ in theirs]
    return batches + _hand_on(crew, needy, read)[0]


def _hand_on(
    crew: "Crew", wishes: Sequence[int], read: Callable[[], Feeds]
) -> Tuple[List[Feeds], bool]:
    """A batch for each mention of a rank. Returns this rank's, and whether all have got theirs."""
    needy, received = list(wishes), []
    givers = [rank for rank in range(crew.size) if rank not in needy]
    while needy and givers:
        asked = givers[: len(needy)]
        offers = crew.meet(_TOPIC, _another(read) if crew.rank in asked else None)
        for giver in asked:
            if isinstance(offers[giver], tf.errors.OutOfRangeError):
                givers.remove(giver)
            elif isinstance(offers[giver], Exception):
                raise offers[giver]
            elif needy.pop() == crew.rank:
                received.append(offers[giver])
    return received, not needy


def _another(read: Callable[[], Feeds]) -> Any:
    try:
        return read()
    except tf.errors.OpError as error:
        return portable(error)


def _share_the_last(
    crew: "Crew", route: Route, own: Optional[Feeds]
) -> Tuple[Optional[Feeds], int]:
    """There are fewer batches than ranks, so some are cut. Padding keeps them from being joined."""
    offers = crew.meet(_TOPIC, (own, route.counter))
    batches: List[Feeds] = [batch for batch, _ in offers if batch]
    counter = next(counter for _, counter in offers if counter)
    can_cut = all(crew.meet(_TOPIC, _can_cut(crew, route, counter)))

    def rows(batch: Feeds) -> int:
        return counter.rows(batch) or 1

    total = sum(map(rows, batches))
    if total < crew.size or not can_cut:
        return None, total
    while len(batches) < crew.size:
        batches.sort(key=rows)
        batches += _halves(batches.pop(), counter.axes)
    return batches[crew.rank], 0


def _can_cut(crew: "Crew", route: Route, counter: RowCounter) -> bool:
    # Until a step is planned it may have groups. With merging, the plan would be refused for them.
    if route.prepared.has_groups if route.prepared else route.trains and not crew.merger:
        return False
    shapes = {name: route.subgraph.static_shape(name) for name in route.batch}
    return all(
        name in counter.axes and (shape is None or shape[counter.axes[name]] is None)
        for name, shape in shapes.items()
    )


def _halves(batch: Feeds, axes: Dict[str, int]) -> List[Feeds]:
    cut = {name: np.array_split(value, 2, axes[name]) for name, value in batch.items()}
    return [{name: np.ascontiguousarray(parts[i]) for name, parts in cut.items()} for i in (0, 1)]

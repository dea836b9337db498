"""The speeds by which split mode judges whether sharding a variable pays."""

import functools
import timeit

import numpy as np

from din_parallel.graph.sharded.choice import ON_GPUS, OVER_HOROVOD, Speeds
from din_parallel.modes.split.coordinator import Coordinator
from din_parallel.modes.split.messages import Ping
from din_parallel.modes.split.mode import SplitMode

# Too much for a core's own cache.
_SAMPLE_BYTES = 4 << 20
_ROUNDS = 3


@functools.lru_cache(maxsize=None)
def speeds_of(mode: SplitMode) -> Speeds:
    """Under fixed shares they are assumed, since a run must then repeat to the bit."""
    coordinator = mode.coordinator
    if mode.tuning.uses_gpu:
        return ON_GPUS
    assumed = OVER_HOROVOD if coordinator and not mode.shares_memory() else Speeds()
    if coordinator and mode.tunes_ranks:
        return coordinator.between_steps(lambda: _measure(coordinator, assumed))
    return assumed


def _measure(coordinator: Coordinator, assumed: Speeds) -> Speeds:
    sample = np.ones(_SAMPLE_BYTES // 4, np.float32)

    def round_trip(load: np.ndarray) -> None:
        coordinator.send_each([Ping(load)])
        coordinator.answers(2)

    jobs = [
        lambda: np.negative(sample, sample),
        lambda: round_trip(sample),
        lambda: round_trip(sample[:0]),
    ]
    sweep, loaded, empty = (min(timeit.repeat(job, number=1, repeat=_ROUNDS)) for job in jobs)
    # A message has none of Horovod's negotiation.
    return Speeds(
        2 * sample.nbytes / sweep, sample.nbytes / loaded, max(empty, assumed.round_seconds)
    )

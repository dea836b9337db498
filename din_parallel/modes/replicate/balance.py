"""How many batches each rank takes in a step, when the ranks train apart."""

import collections
from typing import Deque, List, Optional, Sequence

import numpy as np

# The first steps include TensorFlow's own planning.
_STEPS_IGNORED, _LEAST_STEPS, _STEPS_KEPT = 2, 6, 30
_LEAST_SECONDS = 0.25
_WORTH_A_CHANGE = 1.1
_MOST_BATCHES = 8


class BatchBalance:
    """All ranks note the same times, and so decide alike. With `fixed` batches it never adapts."""

    def __init__(self, ranks: int, fixed: Optional[Sequence[int]] = None) -> None:
        self.batches: List[int] = list(fixed or [1] * ranks)
        self._adapts = not fixed
        self._steps = 0
        self._recent: Deque[Sequence[float]] = collections.deque(maxlen=_STEPS_KEPT)
        self._seconds = 0.0

    def note(self, seconds: Sequence[float]) -> bool:
        """Takes each rank's time for a batch. Returns whether the batches have changed."""
        self._steps += 1
        if not self._adapts or self._steps <= _STEPS_IGNORED:
            return False
        self._recent.append(seconds)
        self._seconds += max(seconds)
        if len(self._recent) < _LEAST_STEPS or self._seconds < _LEAST_SECONDS:
            return False
        self._seconds = 0.0
        # A pause of one rank says nothing about its speed, so the slowest steps are left out.
        ordered = np.sort(self._recent, axis=0)
        times = ordered[: len(ordered) * 5 // 6].mean(0)
        best = max(_candidates(times), key=lambda batches: _throughput(batches, times))
        is_better = _throughput(best, times) > _WORTH_A_CHANGE * _throughput(self.batches, times)
        if is_better:
            self.batches = best
        return is_better


def _candidates(times: np.ndarray) -> List[List[int]]:
    """For each length that a step could have: what fits into it. The slowest rank takes one."""
    lengths = np.outer(times, np.arange(1, _MOST_BATCHES + 1)).ravel()
    fitting = (np.floor(length / times + 1e-9) for length in lengths[lengths < 2 * times.max()])
    return [np.clip(batches, 1, _MOST_BATCHES).astype(int).tolist() for batches in fitting]


def _throughput(batches: Sequence[int], times: np.ndarray) -> float:
    return float(sum(batches) / (times * batches).max())

"""Finds the proportion in which to deal rows, so that ranks of unequal speed finish together."""

import collections
import itertools
import math
from typing import Deque, List, Optional, Sequence

import numpy as np

# A stretch of steps is judged as one, so that it spans many of the scheduler's time slices.
_STRETCH_STEPS, _STRETCH_SECONDS = 3, 0.25
_STRETCHES_KEPT = 64
# The part of its time that one stretch would have to waste. Over n in a row, 1/sqrt(n) of it does.
_TELLING_WASTE = 0.25
# Ranks whose speeds are within this ratio count as equals.
_EQUAL_WITHIN = 1.1
# A rank must keep enough rows to show that it has recovered.
_LEAST_OF_THE_FASTEST = 0.05
# With fewer, a rank's time hardly depends on its rows.
_LEAST_ROWS_A_RANK = 4


class Balance:
    """With `fixed` weights it never adapts."""

    def __init__(self, ranks: int, fixed: Optional[Sequence[float]] = None) -> None:
        self.weights: List[float] = _normalised(fixed or [1.0] * ranks)
        self.changes = 0
        self._adapts = not fixed
        self._steps = 0
        self._rows, self._seconds = np.zeros(ranks), np.zeros(ranks)
        # Each rank's part of the rows a second, in the stretches since the last change.
        self._speeds: Deque[np.ndarray] = collections.deque(maxlen=_STRETCHES_KEPT)

    def note(self, rows: Sequence[int], seconds: Sequence[float]) -> None:
        """Of one step: each rank's rows, and the time that it took over them without waiting."""
        if not self._adapts or sum(rows) < _LEAST_ROWS_A_RANK * len(rows) or min(seconds) <= 0:
            return
        self._steps += 1
        self._rows += rows
        self._seconds += seconds
        if self._steps >= _STRETCH_STEPS and self._seconds.max() >= _STRETCH_SECONDS:
            speeds = self._rows / self._seconds
            self._speeds.appendleft(speeds / speeds.sum())
            self._steps, self._rows[:], self._seconds[:] = 0, 0, 0
            self._reconsider()

    def _reconsider(self) -> None:
        """The longer a rank has been late in every stretch, the less late it need have been."""
        lateness = np.array(self.weights) / np.array(self._speeds) - 1
        for count, least in enumerate(np.minimum.accumulate(lateness), 1):
            if count > 1 and least.max() >= _TELLING_WASTE / math.sqrt(count):
                self._adopt(np.median(list(itertools.islice(self._speeds, count)), axis=0))
                return

    def _adopt(self, speeds: np.ndarray) -> None:
        if speeds.max() <= _EQUAL_WITHIN * speeds.min():
            speeds = np.ones_like(speeds)
        weights = _normalised(np.maximum(speeds, _LEAST_OF_THE_FASTEST * speeds.max()).tolist())
        self.changes += not np.allclose(weights, self.weights)
        self.weights = weights
        self._speeds.clear()


def _normalised(weights: Sequence[float]) -> List[float]:
    return [weight / sum(weights) for weight in weights]

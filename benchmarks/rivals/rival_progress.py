"""A run's schedule, and what its chief prints and records on the way."""

from __future__ import annotations

import argparse
import sys
from typing import Callable, NamedTuple

import numpy as np
from metrics import auc
from records import Statistics
from rival_input import batch_count


class Actions(NamedTuple):
    """What each framework does in its own way."""

    # On every process. A (label, score, weight) row for each test row and each stand-in.
    predict: Callable[[], np.ndarray]
    # On the chief alone. Takes a tag, a value and the global step.
    record: Callable[[str, float, int], None]
    # On the chief alone. Takes the global step and the number of finished epochs.
    save: Callable[[int, int], None]


class Progress:
    """Every process calls `after_step` until `finished`, and then `close`."""

    def __init__(
        self,
        flags: argparse.Namespace,
        statistics: Statistics,
        actions: Actions,
        devices: int,
        is_chief: bool,
        restored: tuple[int, int],
    ) -> None:
        self._flags = flags
        self._actions = actions
        self._devices = devices
        self._is_chief = is_chief
        self._first_step, self._epochs = restored
        self._taken = 0
        self.steps_per_epoch = batch_count(statistics.train_dataset_count, flags.batch_size)
        self._steps = flags.epochs * self.steps_per_epoch
        if flags.max_steps is not None:
            self._steps = min(self._steps, flags.max_steps)

    @property
    def finished(self) -> bool:
        return self._taken >= self._steps

    def after_step(self, loss: float, rows: int) -> None:
        self._taken += 1
        self._say(f"din-parallel step rows={rows} loss={loss:.7g} ranks={self._devices}")
        if self._is_chief and self._step % self._flags.log_every == 0:
            self._actions.record("loss", loss, self._step)
        if self.finished or self._taken % self.steps_per_epoch == 0:
            self._epochs += 1
            self._end_epoch()
        elif self._flags.eval_every and self._taken % self._flags.eval_every == 0:
            self._evaluate()

    def close(self) -> None:
        if not self._taken:
            self._end_epoch()

    @property
    def _step(self) -> int:
        return self._first_step + self._taken

    def _end_epoch(self) -> None:
        # Saved first, so that the evaluation keeps the others alive until the chief has written.
        if self._is_chief:
            self._actions.save(self._step, self._epochs)
        self._evaluate()

    def _evaluate(self) -> None:
        table = self._actions.predict()
        if not self._is_chief:
            return
        labels, scores, _ = table[table[:, 2] > 0].T
        test_auc = auc(labels, scores)
        self._say(f"test AUC {test_auc:.6f}")
        self._actions.record("test_auc", test_auc, self._step)
        if self._flags.scores:
            np.save(self._flags.scores, scores)

    def _say(self, line: str) -> None:
        if self._is_chief:
            # One write: unbuffered, `print` makes two, and another process could come between.
            sys.stdout.write(f"{line}\n")
            sys.stdout.flush()

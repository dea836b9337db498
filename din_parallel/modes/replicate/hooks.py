"""Keeps TensorFlow's hooks and Keras's loop in step on all ranks."""

import functools
import time
from typing import Any, Callable

from din_parallel.compat import patch_points
from din_parallel.compat.patching import patch
from din_parallel.input.sharding import Sharding


def install(sharding: Sharding) -> None:
    patch(patch_points.HOOK_CLOCK, lambda _: _SharedTime(sharding))
    patch(patch_points.KERAS_STEP_COUNTER, _until_the_data_end)


class _Instant(float):
    """The shared clock stands still between steps, and hooks divide by the time that passed."""

    def __sub__(self, earlier: float) -> float:
        return float(self) - float(earlier) or 1e-6


class _SharedTime:
    """The `time` module of TensorFlow's hooks, whose timers must fire on all ranks or none."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding

    def time(self) -> float:
        if self._sharding.is_ported:  # Its ranks may never meet, and its hooks are each rank's own.
            return time.time()
        return _Instant(self._sharding.group.rendezvous.clock)

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


def _until_the_data_end(infer_steps: Callable[..., Any]) -> Callable[..., Any]:
    """Keras would count the batches of the whole dataset, and give up when a shard runs out."""

    @functools.wraps(infer_steps)
    def infer(model: Any, dataset: Any, steps: Any, *given: Any, **named: Any) -> Any:
        inferred = infer_steps(model, dataset, steps, *given, **named)
        trains = named.get("steps_name") == "steps_per_epoch"
        return None if trains and steps is None else inferred

    return infer

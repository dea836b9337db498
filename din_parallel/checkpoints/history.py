"""What the script has done to its variables so far, in this run and those that it resumes."""

import zlib
from typing import TYPE_CHECKING, Any, Dict, Iterable, List, Optional, Set

from din_parallel.checkpoints.manifest import Manifest

if TYPE_CHECKING:
    from din_parallel.checkpoints.inventory import Purpose
    from din_parallel.checkpoints.session import Model

# A WGAN clips after each step of its critic, and its generator's comes in between.
_HABITUAL_STEPS = 2
# Some scripts make a new op for each assignment.
_MOST_LOOP_RUNS = 1000


class History:
    def __init__(self, earlier: Optional[Manifest]) -> None:
        # For a script that has no counter of its own.
        self._steps = earlier.step if earlier else 0
        self._started_from: List[int] = list(earlier.started_from) if earlier else []
        self._trained: Set[str] = set(earlier.trained) if earlier else set()
        self._loaded: Dict[str, int] = dict(earlier.loaded) if earlier else {}
        # Each with the step after which it came last.
        self._loop_runs: Dict[str, Optional[int]] = dict.fromkeys(
            earlier.loop_runs if earlier else ()
        )
        self.trainings = 1
        self._first_weights: Dict[str, int] = {}
        self._first_step = 0
        self._may_be_reset = False

    def note_load(self, model: "Model", purpose: "Purpose") -> None:
        self._loaded.update(checksums(model, purpose.loads))

    def note_first_step(self, model: "Model", purpose: "Purpose", is_resumed: bool) -> None:
        if model.own_step is not None and not is_resumed:
            self._started_from.append(model.own_step)
            self._steps = model.own_step
        self._first_weights, self._first_step = checksums(model, purpose.weights), self._steps

    def note_step(self, purpose: "Purpose") -> None:
        self._steps += 1
        self._trained |= purpose.writes

    def note_between_steps(self, purpose: "Purpose") -> bool:
        """Returns whether the run sets trained weights aside, rather than being part of a step."""
        last = self._loop_runs.get(purpose.name)
        if purpose.name in self._loop_runs or len(self._loop_runs) < _MOST_LOOP_RUNS:
            self._loop_runs[purpose.name] = self._steps
        is_habit = last is not None and self._steps - last <= _HABITUAL_STEPS
        replaces = bool(purpose.weights & self._trained)
        is_clipping = is_habit and purpose.reads_variables and not purpose.starts
        self._may_be_reset |= replaces and not is_clipping
        return replaces and not is_clipping

    def begins_again(self, model: "Model", purpose: "Purpose", is_same_session: bool) -> bool:
        """Whether this step trains weights that were initialised, or put back to their start."""
        fresh = model.fresh & purpose.weights
        is_new = bool(fresh & model.trained if is_same_session else fresh)
        # A warm-up's first step may change nothing.
        if self._may_be_reset and self._first_weights and self._steps > self._first_step + 1:
            is_new |= checksums(model, self._first_weights) == self._first_weights
        self._may_be_reset = False
        if is_new:
            self.trainings += 1
            self._steps = 0
            self._first_weights = {}
        return is_new

    def manifest(self, model: "Model", values: Dict[str, Any]) -> Manifest:
        from din_parallel.checkpoints import inventory

        entries = {n: entry for n, entry in model.entries.items() if n in values}
        counter = inventory.counter(model.graph, entries, self._trained)
        return Manifest(
            entries,
            sorted(self._trained),
            counter,
            int(values[counter]) if counter else self._steps,
            self._started_from,
            self._loaded,
            sorted(self._loop_runs),
            self.trainings,
        )


def checksums(model: "Model", names: Iterable[str]) -> Dict[str, int]:
    values = model.read([name for name in names if name in model.entries])
    return {name: zlib.crc32(value.tobytes()) for name, value in values.items()}

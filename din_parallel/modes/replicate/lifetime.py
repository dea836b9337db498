"""Replicate mode on one rank, from before the script's first session until its end."""

import functools
import time
from typing import Any, Callable, List, NamedTuple, Optional

from din_parallel.compat import marks, patch_points, seam
from din_parallel.errors import EXIT_FAILED, EXIT_REFUSED, say
from din_parallel.modes.replicate.crew import Crew
from din_parallel.runtime.meetings import PARTED, Need
from din_parallel.runtime.memory import peak_memory_bytes

# How long a rank that has failed waits for the others to notice, before it aborts the job.
_PATIENCE_SECONDS = 10.0

# The crew of this process, once there is one.
current: List[Crew] = []


class Ending(NamedTuple):
    status: int
    # The traceback or message of a failure, or else the reason of a refusal.
    failure: Optional[str] = None
    refusal: Optional[str] = None
    peak_memory: int = 0
    # Only rank 0 gets the user's Ctrl-C, so it is no fault if that rank then stops alone.
    was_signalled: bool = False


def begin(crew: Crew) -> None:
    """Take over sessions, gradients and timers, whether or not TensorFlow is imported yet."""
    current.append(crew)
    marks.install()

    def open_session(target: Any, graph: Any, config: Any) -> Any:
        from din_parallel.modes.replicate.session import ReplicaSession

        return ReplicaSession(crew, target, graph, config)

    seam.on_import("client.session", lambda module: seam.install(module, open_session))
    if crew.size > 1:
        patch_points.patch(patch_points.HOOK_CLOCK, lambda _: _SharedTime(crew))
        patch_points.patch(patch_points.KERAS_STEP_COUNTER, _until_the_data_end)


def end(crew: Crew, own: Ending) -> Optional[List[Ending]]:
    """Wait for all ranks to end. None if they cannot be waited for, and the job must be aborted."""
    is_urgent = own.status or own.was_signalled
    deadline = time.monotonic() + _PATIENCE_SECONDS if is_urgent else float("inf")
    own = own._replace(peak_memory=peak_memory_bytes())
    endings = None
    if not crew.meetings.broken:
        try:
            with crew.turn(trains=True):
                released = crew.release_side_threads()
                endings = crew.meetings.meet("the end of the script", own, Need.FINAL, deadline)
                released.wait(_PATIENCE_SECONDS)
        except (TimeoutError, KeyboardInterrupt):
            pass
    crew.report.finish([ending.peak_memory for ending in endings or [own]])
    if endings:
        crew.close()
    return endings


def conclude(
    endings: List[Ending], shows_failures: bool, record: Callable[[str], None] = lambda _: None
) -> int:
    """Say why the job has failed, if it has, and return its status. For rank 0."""
    failed = [(r, e) for r, e in enumerate(endings) if e.status and not e.refusal]
    if failed:
        rank, ending = failed[0]
        detail = f":\n{ending.failure.rstrip()}" if shows_failures and ending.failure else "."
        cause = f"the script ended with status {ending.status} on rank {rank}{detail}"
        record(cause)
        if rank:
            say(f"error: {cause}")
        return EXIT_FAILED if rank else ending.status
    refusals = [ending.refusal for ending in endings if ending.refusal]
    if endings[0].was_signalled and not endings[0].refusal:
        refusals = [reason for reason in refusals if PARTED not in reason]
    if refusals:
        # A rank that is left waiting only learns that another has gone, not why.
        cause = min(refusals, key=lambda reason: PARTED in reason)
        record(cause)
        say(f"error: {cause}")
        return EXIT_REFUSED
    return 0


class _Instant(float):
    """The shared clock stands still between meetings, and hooks divide by the time that passed."""

    def __sub__(self, earlier: float) -> float:
        return float(self) - float(earlier) or 1e-6


class _SharedTime:
    """The `time` module of TensorFlow's hooks, whose timers must fire on all ranks or none."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def time(self) -> float:
        return _Instant(self._crew.meetings.clock)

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

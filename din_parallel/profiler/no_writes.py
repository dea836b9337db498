"""Keeps a measured run from writing checkpoints, exports and logs over the user's real ones."""

import functools
import inspect
import os
from typing import Any, Callable, List

from din_parallel.compat import patch_points
from din_parallel.compat.patching import patch
from din_parallel.compat.seam import Run
from din_parallel.modes.replicate.one_writer import NoEvents, without_profile

Function = Callable[..., Any]

_suppressed: List[str] = []


def install(scratch: str) -> None:
    """Summary writers that live in a graph cannot be left out, so they write to `scratch`."""
    keepers = [target for target, _ in patch_points.RECORD_KEEPERS]
    patch([*keepers, *patch_points.WRITERS, *patch_points.V2_WRITERS], _instead)
    patch([*patch_points.LOGGERS, *patch_points.CHECKPOINT_EVALUATOR], _not_at_all)
    patch(patch_points.EVENT_WRITER, lambda _: NoEvents)
    patch(patch_points.GRAPH_EVENT_WRITERS, functools.partial(_diverted, scratch))
    patch(patch_points.KERAS_PROFILER, without_profile)


def count() -> int:
    return len(_suppressed)


def skip(run: Run) -> List[Any]:
    """For a script that runs a saver's op itself. What that op returns is the path it was fed."""
    _suppressed.append("SaveV2")
    paths = (value.item() for value in run.feeds.values() if not value.ndim)
    path = next((path for path in paths if isinstance(path, (str, bytes))), "")
    return [os.fsencode(path)] * len(run.fetches)


def _instead(write: Function) -> Function:
    @functools.wraps(write)
    def pretend(*given: Any, **named: Any) -> Any:
        _suppressed.append(write.__qualname__)
        # Scripts print the path that a save returns.
        paths = (x for x in (*given, *named.values()) if isinstance(x, (str, bytes, os.PathLike)))
        path = os.fsdecode(next(paths, ""))
        if write.__qualname__ == "Saver.save":
            step = inspect.signature(write).bind(*given, **named).arguments.get("global_step")
            path += f"-{step}" if str(step).isdecimal() else ""
            given[0].set_last_checkpoints_with_time([(path, 0.0)])
        return None if write.__name__ == "__init__" else path

    return pretend


def _not_at_all(function: Function) -> Function:
    return functools.wraps(function)(lambda *_, **__: None)


def _diverted(scratch: str, create: Function) -> Function:
    @functools.wraps(create)
    def create_elsewhere(writer: Any, logdir: Any, *given: Any, **named: Any) -> Any:
        return create(writer, scratch, *given, **named)

    return create_elsewhere

"""Keeps a measured run from writing checkpoints, exports and logs over the user's real ones."""

import functools
import os
from typing import Any, Callable, List

from din_parallel.compat import patch_points
from din_parallel.compat.seam import Run
from din_parallel.replicate.one_writer import NoEvents, without_profile

_suppressed: List[str] = []


def install() -> None:
    keepers = [target for target, _ in patch_points.RECORD_KEEPERS]
    patch = functools.partial(patch_points.patch, purpose=__name__)
    patch([*keepers, *patch_points.WRITERS, *patch_points.STATE_WRITERS], _instead)
    patch(patch_points.LOGGERS, _instead)
    patch(patch_points.EVENT_WRITER, lambda _: NoEvents)
    patch(patch_points.KERAS_PROFILER, without_profile)


def count() -> int:
    return len(_suppressed)


def skip(run: Run) -> List[Any]:
    """For a script that runs a saver's op itself. What that op returns is the path it was fed."""
    _suppressed.append("SaveV2")
    return [next(iter(run.feeds.values()), b"") for _ in run.fetches]


def _instead(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def pretend(*given: Any, **named: Any) -> Any:
        _suppressed.append(write.__qualname__)
        if write.__name__ == "__init__":
            return None
        # Scripts print the path that a save returns.
        paths = (x for x in (*given, *named.values()) if isinstance(x, (str, bytes, os.PathLike)))
        return os.fsdecode(next(paths, ""))

    return pretend

"""What the reports ask of a run, any of whose figures may be missing."""

from typing import Dict, List, Optional, Tuple

STEP_PARTS = ("input", "compute", "communication", "other")


def failed(run: dict) -> bool:
    return run.get("status") == "failed"


def marks(run: dict) -> List[str]:
    """The words that must stand next to the run's name wherever its figures do."""
    return ["failed"] * failed(run) + ["oversubscribed"] * bool(run.get("oversubscribed"))


def having(results: dict, key: str) -> List[dict]:
    """The runs for which `key` was measured."""
    return [run for run in results["runs"] if run.get(key) not in (None, [], {})]


def spread(run: dict, key: str) -> Tuple[Optional[float], Optional[float]]:
    """The lowest and highest repeat; the median twice where no range was recorded."""
    low, high = (run.get("spread") or {}).get(key) or (None, None)
    return (run.get(key), run.get(key)) if low is None or high is None else (low, high)


def step_parts(run: dict) -> Dict[str, float]:
    """Seconds by part of a step; empty for a run that reports only whole steps."""
    seconds = run.get("seconds") or {}
    return {part: seconds[part] for part in STEP_PARTS if seconds.get(part) is not None}


def peaks(run: dict) -> List[float]:
    return [peak for peak in run.get("peak_memory_bytes") or [] if peak is not None]


def losses(run: dict) -> List[Tuple[float, float]]:
    return [(time, loss) for time, loss in run.get("loss") or [] if None not in (time, loss)]


def projected(projection: dict) -> List[Tuple[int, float]]:
    points = [(each.get("ranks"), each.get("scaling")) for each in projection.get("points") or []]
    return sorted(point for point in points if None not in point)

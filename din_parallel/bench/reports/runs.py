"""Answers what the reports ask of the runs, any of whose figures may be missing."""

from typing import Dict, List, Optional, Tuple

from din_parallel.profiler.protocol import PARTS


def notes(results: dict) -> List[str]:
    found = results.get("notes") or []
    if results.get("complete") is False:
        return ["Incomplete: these figures come from the rounds that had finished.", *found]
    return found


def failed(run: dict) -> bool:
    return run.get("status") == "failed"


def failures(results: dict) -> List[dict]:
    return list(filter(failed, results["runs"]))


def marks(run: dict) -> List[str]:
    """Return the words that must stand next to the run's name wherever its figures do."""
    return ["failed"] * failed(run) + ["oversubscribed"] * bool(run.get("oversubscribed"))


def having(results: dict, key: str) -> List[dict]:
    """Return the runs for which `key` was measured."""
    return [run for run in results["runs"] if run.get(key) not in (None, [], {})]


def spread(run: dict, key: str) -> Optional[Tuple[float, float]]:
    """Return the lowest and highest repeat, if they were recorded and differ."""
    low, high = (run.get("spread") or {}).get(key) or (None, None)
    return None if low is None or high is None or low == high else (low, high)


def step_parts(run: dict) -> Dict[str, float]:
    """Return the seconds of each part of a step, if the run has reported them."""
    seconds = run.get("seconds") or {}
    return {part: seconds[part] for part in PARTS if seconds.get(part) is not None}


def peaks(run: dict) -> List[float]:
    return [peak for peak in run.get("peak_memory_bytes") or [] if peak is not None]


def losses(run: dict) -> List[Tuple[float, float]]:
    return [(time, loss) for time, loss in run.get("loss") or [] if None not in (time, loss)]


def projected(projection: dict) -> List[Tuple[int, float]]:
    points = [(each.get("ranks"), each.get("scaling")) for each in projection.get("points") or []]
    return sorted(point for point in points if None not in point)

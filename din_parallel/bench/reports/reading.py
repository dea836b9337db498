"""Reads a results file, and says what is wrong with one that cannot be used."""

import json
import sys
from pathlib import Path
from typing import Any

from din_parallel.bench.reports.wording import visible
from din_parallel.errors import UsageError

FORMAT = "din-parallel bench"
VERSION = 1
RESULTS_FILE = "results.json"

# A shape is a type, a tuple (exactly these items), a list (any number) or a dict (these keys).
# The key `str` stands for every key.
_RANGE = (float, float)
_RUN = {
    "name": str,
    "kind": str,
    "command": str,
    "ranks": int,
    "oversubscribed": bool,
    "status": str,
    "error": str,
    "log": str,
    "global_batch": float,
    "rows_per_s": float,
    "speedup": float,
    "scaling": float,
    "efficiency": float,
    "spread": {str: _RANGE},
    "seconds_per_step": float,
    "seconds": {str: float},
    "warmup_seconds": float,
    "peak_memory_bytes": [float],
    "bytes_per_step": float,
    "loss": [(float, float)],
}
_RESULTS = {
    "created": str,
    "title": str,
    "complete": bool,
    "settings": {},
    "machine": {},
    "versions": {},
    "verdict": [str],
    "notes": [str],
    "gains": [{"name": str, "meaning": str, "median": float, "low": float, "high": float}],
    "runs": [_RUN],
    "projections": [{"name": str, "model": str, "points": [{"ranks": int, "scaling": float}]}],
}
_NAMES = {str: "text", int: "a whole number", float: "a finite number", bool: "true or false"}


def read(path: Path) -> dict:
    """The results in a `results.json`, or in the directory that holds one."""
    try:
        if path.is_dir():
            path = path / RESULTS_FILE
        results = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON in UTF-8 ({error})"
    else:
        try:
            _check_results(results)
            return results
        except ValueError as error:
            problem = str(error)
    raise UsageError(
        visible(f"{path} {problem}. Name a {RESULTS_FILE} from `{FORMAT}`, or its directory.")
    )


def _check_results(results: Any) -> None:
    if not isinstance(results, dict) or results.get("format", FORMAT) != FORMAT:
        raise ValueError("holds another kind of JSON, not benchmark results")
    version = results.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("is not benchmark results: `version` must be a whole number from 1")
    if version > VERSION:
        raise ValueError(
            f"has version {version}, newer than the {VERSION} known here: upgrade din-parallel"
        )
    if results.get("runs") is None:
        raise ValueError("is not benchmark results: it has no `runs`")
    _check(results, _RESULTS, "")
    names = set()
    for index, run in enumerate(results["runs"]):
        for key in ("name", "ranks", "rows_per_s", "speedup"):
            if key not in run or (key == "name" and run[key] is None):
                raise ValueError(f"is damaged: `runs[{index}]` has no `{key}`")
        if run["name"] in names:
            raise ValueError(f"is damaged: two runs are named {run['name']!r}")
        names.add(run["name"])


def _check(value: Any, shape: Any, where: str) -> None:
    if isinstance(shape, dict):
        _require(isinstance(value, dict), where, "an object")
        for key, item in value.items():
            inner = shape.get(key, shape.get(str))
            if item is not None and inner is not None:
                _check(item, inner, f"{where}.{key}" if where else key)
    elif isinstance(shape, (list, tuple)):
        _require(isinstance(value, list), where, "a list")
        if isinstance(shape, tuple):
            _require(len(value) == len(shape), where, "a pair of numbers")
        for index, item in enumerate(value):
            _check(item, shape[0], f"{where}[{index}]")
    elif shape in (int, float):
        finite = type(value) in (int, shape) and abs(value) <= sys.float_info.max
        _require(value is None or finite, where, _NAMES[shape])
    else:
        _require(isinstance(value, shape), where, _NAMES[shape])


def _require(holds: bool, where: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"is damaged: `{where}` must be {expected}")

"""Writes the three report files, so that a reader never sees half of one."""

import json
import math
from pathlib import Path
from typing import Any

from din_parallel.bench.reports.markdown import markdown
from din_parallel.bench.reports.page import page
from din_parallel.bench.reports.reading import RESULTS_FILE
from din_parallel.bench.reports.wording import encodable
from din_parallel.errors import ToolkitError
from din_parallel.files import write_atomically


def write(results: dict, directory: Path) -> None:
    """Write or replace `results.json`, `report.md` and `report.html` in `directory`."""
    results = _strict(results)
    # The measurements go first, so that they survive a failure to present them.
    _replace(directory / RESULTS_FILE, json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    _replace(directory / "report.md", markdown(results))
    _replace(directory / "report.html", page(results))


def _strict(value: Any) -> Any:
    """A copy without the NaNs, infinities and lone surrogates that other JSON readers reject."""
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _replace(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
    except OSError as error:
        raise ToolkitError(f"cannot write {path}: {error.strerror}") from error

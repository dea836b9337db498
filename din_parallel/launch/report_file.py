"""The file that `--report` names."""

import json
from pathlib import Path
from typing import Any, Mapping

from din_parallel.errors import ToolkitError, UsageError


class ReportFile:
    """Emptied before training, so that a bad path costs no run and no stale report survives."""

    def __init__(self, path: str, script: str) -> None:
        self._path = Path(path).absolute()  # The script may change directory.
        try:
            if self._path.exists() and self._path.samefile(script):
                raise UsageError(f"--report {path} would overwrite the script.")
            self._path.write_text("")
        except OSError as error:
            raise UsageError(f"cannot write the report {path}: {error.strerror}.") from None

    def write(self, report: Mapping[str, Any]) -> None:
        try:
            # Scripts clear their output directory.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise ToolkitError(f"cannot write the report {self._path}: {error.strerror}.") from None

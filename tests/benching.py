"""What the tests of `din-parallel bench` share: a script, its losses, and one timed run."""

from pathlib import Path

import numpy as np
from launching import write

from din_parallel.bench.timing import Settings, time_run

SCRIPT = str(Path(__file__).parent / "scripts" / "benched.py")
EARLIER = {"checkpoint": "an earlier result", "model.index": "and another"}


def earlier_results(directory):
    for name, text in EARLIER.items():
        write(directory / name, text)
    return directory


def contents(directory):
    return {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


def expected_losses(steps, rows):
    random = np.random.RandomState(0)
    x, y = (random.normal(size=(600, width)) for width in (4, 1))
    weights, losses = np.full([4, 1], 0.5), []
    for start in range(0, steps * rows, rows):
        error = x[start : start + rows] @ weights - y[start : start + rows]
        losses.append(np.mean(error**2))
        weights = weights - 0.1 * 2 * x[start : start + rows].T @ error / rows
    return losses


def timed(tmp_path, contender, timeout=120):
    return time_run(contender, Settings(5, 1, 1, timeout), tmp_path / "run", lambda steps: None)

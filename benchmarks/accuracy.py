"""The time that DIN takes to a fixed test AUC, with start-up and evaluations, as a user waits."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, Sequence

from line_ups import DIN, Training

from din_parallel.bench.contenders import Contender
from din_parallel.bench.process import Process
from din_parallel.profiler import protocol

GOAL = 0.55
_STEPS_BETWEEN_EVALUATIONS = 25
_MOST_STEPS = 600
_TIME_LIMIT_SECONDS = 1800
_AUC = re.compile(r"test AUC (\S+)")


def measure(data: Path, ranks: int, repeats: int, directory: Path) -> list[dict[str, Any]]:
    """All start from the same weights and see the same batches."""
    start = [sys.executable, "-m", "din_parallel", "run", "--plain", str(DIN), f"--data_dir={data}"]
    start += [f"--model_dir={directory / 'start'}", "--max_steps=1", "--learning_rate=0"]
    subprocess.run(start, check=True, capture_output=True, timeout=_TIME_LIMIT_SECONDS)
    flags = [f"--data_dir={data}", f"--restore={directory / 'start' / 'final'}", "--epochs=3"]
    training = Training(DIN, [*flags, f"--eval_every={_STEPS_BETWEEN_EVALUATIONS}"], 512, ranks)
    plain, _, tuned = training.baselines()
    ports = training.ports(["multiworker"], ["custom"])
    line_up = [plain, tuned, *training.ours(), training.horovod()[0], *ports]
    runs: dict[str, list[tuple[float, int] | None]] = {contender.name: [] for contender in line_up}
    for number in range(1, repeats + 1):
        for position, contender in enumerate(line_up if number % 2 else line_up[::-1]):
            reached = time_to_goal(contender, directory / f"round-{number}-run-{position + 1}")
            runs[contender.name].append(reached)
            outcome = f"{reached[0]:.1f} s" if reached else "not reached"
            print(f"round {number}, {contender.name}: {outcome}", file=sys.stderr, flush=True)
    return [_entry(name, found) for name, found in runs.items()]


def time_to_goal(contender: Contender, directory: Path) -> tuple[float, int] | None:
    """The seconds and the steps until the first evaluation at or over the goal."""
    directory.mkdir(parents=True)
    steps = 0
    words = contender.command(directory / "out", _MOST_STEPS)
    with Process(words, contender.environment, directory / "log.txt") as process:
        for age, line in process.lines():
            steps += protocol.STEP in line
            if any(float(auc) >= GOAL for auc in _AUC.findall(line)):
                # The lines of the last few steps may still be on their way.
                return age, round(steps / _STEPS_BETWEEN_EVALUATIONS) * _STEPS_BETWEEN_EVALUATIONS
            if age > _TIME_LIMIT_SECONDS:
                break
    return None


def _entry(name: str, runs: Sequence[tuple[float, int] | None]) -> dict[str, Any]:
    reached = [run for run in runs if run]
    if len(reached) < len(runs):
        return {"name": name, "seconds": None}
    seconds, steps = zip(*reached)
    return {
        "name": name,
        "seconds": statistics.median(seconds),
        "spread": [min(seconds), max(seconds)],
        "steps": statistics.median_high(steps),
    }

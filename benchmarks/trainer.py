"""Runs legacy/din/train.py in one of several ways, and times it by the lines that it prints."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple, Sequence

TRAIN = Path(__file__).resolve().parents[1] / "legacy" / "din" / "train.py"
# Steps that planning and TensorFlow's own start-up fall into.
WARM_UP_STEPS = 10
_TIME_LIMIT_SECONDS = 1800


class Contender(NamedTuple):
    name: str
    # Options of `din-parallel run`.
    options: Sequence[str]
    # Positions among the cores that this process may use.
    cores: Sequence[int]


ONE_RANK = Contender("one rank, one core", [], [0])
TWO_RANKS = Contender("two ranks, two cores", ["-np", "2"], [0, 1])


class Result(NamedTuple):
    seconds_per_step: float
    auc: float


def train(contender: Contender, data_dir: Path, model_dir: Path, steps: int) -> Result:
    granted = sorted(os.sched_getaffinity(0))
    if len(granted) <= max(contender.cores):
        sys.exit(f"error: '{contender.name}' needs two cores.")
    command = [sys.executable, "-m", "din_parallel", "run", *contender.options]
    command += [str(TRAIN), f"--data_dir={data_dir}", f"--model_dir={model_dir}"]
    command += [f"--max_steps={steps}", f"--log_every={WARM_UP_STEPS}"]
    lines = _watch(command, [granted[position] for position in contender.cores])
    logged = [(at, int(line.split()[1])) for at, line in lines if line.startswith("step ")]
    (began, first), (ended, last) = logged[0], logged[-1]
    (auc,) = (float(line.split()[-1]) for _, line in lines if line.startswith("test AUC"))
    return Result((ended - began) / (last - first), auc)


def _watch(command: list[str], cores: list[int]) -> list[tuple[float, str]]:
    """Each line of output with the seconds since the start."""
    started = time.monotonic()
    lines = []
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env={"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        watchdog = threading.Timer(_TIME_LIMIT_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        for line in process.stdout or ():
            lines.append((time.monotonic() - started, line))
            if not re.match(r"step (?!\d*[05]0 )", line):
                print(f"    {line}", end="", flush=True)
        status = process.wait()
        watchdog.cancel()
        if status:
            errors.seek(0)
            sys.exit(f"{errors.read()}\nerror: this failed: {' '.join(command)}")
    return lines

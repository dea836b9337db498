"""Runs legacy/din/train.py in one of several ways, and times it by the lines that it prints."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Sequence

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
    # The script's batch size, which in replicate mode is each rank's.
    rows: int = 512
    input: str = "fed"


PLAIN = Contender("plain Python, two cores", ["--plain"], [0, 1])
ONE_RANK = Contender("one rank, one core", [], [0])
TWO_RANKS = Contender("two ranks, two cores", ["-np", "2"], [0, 1])


class Result(NamedTuple):
    seconds_per_step: float
    # From the start of the process to the end of the warm-up, less the steps in it.
    start_up_seconds: float
    auc: float
    peak_memory_bytes: list[int]
    report: dict[str, Any] | None


def train(
    contender: Contender, data_dir: Path, model_dir: Path, steps: int, echo: bool = False
) -> Result:
    granted = sorted(os.sched_getaffinity(0))
    if len(granted) <= max(contender.cores):
        sys.exit(f"error: '{contender.name}' needs two cores.")
    cores = [granted[position] for position in contender.cores]
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        command = [sys.executable, "-m", "din_parallel", "run", *contender.options]
        command += [] if "--plain" in contender.options else ["--report", str(report)]
        command += [str(TRAIN), f"--data_dir={data_dir}", f"--model_dir={model_dir}"]
        command += [f"--max_steps={steps}", f"--log_every={WARM_UP_STEPS}"]
        command += [f"--batch_size={contender.rows}", f"--input={contender.input}"]
        lines, memory = _watch(command, cores, echo)
        summary = json.loads(report.read_text()) if report.exists() else None
    logged = [(at, int(line.split()[1])) for at, line in lines if line.startswith("step ")]
    (began, first), (ended, last) = logged[0], logged[-1]
    pace = (ended - began) / (last - first)
    (auc,) = (float(line.split()[-1]) for _, line in lines if line.startswith("test AUC"))
    peaks = summary["peak_memory_bytes"] if summary else [memory]
    return Result(pace, began - first * pace, auc, peaks, summary)


def _watch(command: list[str], cores: list[int], echo: bool) -> tuple[list[tuple[float, str]], int]:
    """Each line of output with the seconds since the start, and the process's peak memory."""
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
            if echo and not re.match(r"step (?!\d*[05]0 )", line):
                print(f"    {line}", end="", flush=True)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        watchdog.cancel()
        if status:
            errors.seek(0)
            sys.exit(f"{errors.read()}\nerror: this failed: {' '.join(command)}")
    return lines, usage.ru_maxrss * 1024

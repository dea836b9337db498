"""Whether resident memory stays flat while DIN trains, on each of two ranks and in both modes.

python benchmarks/memory.py [--data_dir DIR] [--steps N]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import uuid
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Sequence

import psutil

ROOT = Path(__file__).resolve().parents[1]
MODES = ("split", "replicate")
RANKS = 2
STEPS_BETWEEN_SAMPLES = 50
_GLOBAL_BATCH = 8
_MARK = "DIN_PARALLEL_MEMORY_RUN"
_OTHERS = "mpirun and the rest"
_STEP = re.compile(r"step (\d+)\b")


class Trend(NamedTuple):
    """Median resident bytes in the second tenth of the steps, in the sixth, and in the last."""

    early: float
    middle: float
    late: float
    bytes_per_step: float


def measure(
    options: Sequence[str], script: Sequence[str], steps: int, time_limit: float = 3600
) -> dict[str, Trend]:
    """For each rank and for all other processes. Raises `RuntimeError` if the run fails.

    The script must print `step N` every `STEPS_BETWEEN_SAMPLES` steps, and go on a little beyond
    `steps`, so that no sample shows what it does after its training.
    """
    command = [sys.executable, "-m", "din_parallel", "run", "-np", str(RANKS), *options, *script]
    mark = uuid.uuid4().hex
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, _MARK: mark}
    samples: dict[int, Counter[str]] = {}
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
        ) as launcher:
            timer = threading.Timer(time_limit, launcher.terminate)
            timer.start()
            try:
                for found in filter(None, map(_STEP.match, launcher.stdout or ())):
                    if int(found[1]) <= steps:
                        samples[int(found[1])] = _resident_bytes(launcher.pid, mark)
            finally:
                timer.cancel()
        if launcher.returncode or steps not in samples:
            errors.seek(0)
            raise RuntimeError(f"this did not finish: {' '.join(command)}\n{errors.read()}")
    names = [*(f"rank {rank}" for rank in range(RANKS)), _OTHERS]
    return {name: _trend({s: held[name] for s, held in samples.items()}, steps) for name in names}


def _resident_bytes(first: int, mark: str) -> Counter[str]:
    """The command itself becomes rank 0. The other processes do not descend from it."""
    held: Counter[str] = Counter()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            environment = process.environ()
            if environment.get(_MARK) == mark:
                rank = environment.get("OMPI_COMM_WORLD_RANK", "0")
                is_rank = process.pid == first or rank != "0"
                # Without the pages of files, which the kernel drops and reads again as it likes.
                memory = process.memory_info()
                held[f"rank {rank}" if is_rank else _OTHERS] += memory.rss - memory.shared
    return held


def _trend(samples: dict[int, int], steps: int) -> Trend:
    """The first tenth is left out: it has the planning, and allocators that fill their pools."""
    early, middle, late = (
        statistics.median(size for s, size in samples.items() if n - 1 < 10 * s / steps <= n)
        for n in (2, 6, 10)
    )
    if not min(early, middle, late):
        raise RuntimeError("a rank's process was not found, or had ended before its samples")
    return Trend(early, middle, late, (late - early) / (0.8 * steps))


def run_options(mode: str, checkpoints: Path | None) -> list[str]:
    saving = ["--checkpoint-dir", str(checkpoints), "--checkpoint-every", "1"]
    return ["--mode", mode, *(saving if checkpoints else ())]


def _din(mode: str, data: Path, model: Path, steps: int) -> list[str]:
    is_split = mode == "split"
    return [
        str(ROOT / "legacy/din/train.py"),
        f"--data_dir={data}",
        f"--model_dir={model}",
        f"--input={'fed' if is_split else 'wired'}",
        f"--batch_size={_GLOBAL_BATCH if is_split else _GLOBAL_BATCH // RANKS}",
        "--learning_rate=0.02",
        f"--epochs={steps}",
        f"--max_steps={steps + STEPS_BETWEEN_SAMPLES}",
        f"--log_every={STEPS_BETWEEN_SAMPLES}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data_dir", type=Path, default=ROOT / "data/complete-journey")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--checkpoints", nargs="+", choices=("no", "yes"), default=("no", "yes"))
    options = parser.parse_args()
    steps, unit = options.steps, 10 * STEPS_BETWEEN_SAMPLES
    if steps < unit or steps % unit:
        parser.error(f"--steps must be a positive multiple of {unit}")
    tenths = [f"MiB at {(n - 1) * steps // 10:,} to {n * steps // 10:,}" for n in (2, 6, 10)]
    columns = ["Mode", "Checkpoints", "Process", *tenths, "Bytes a step"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)
    for saves, mode in itertools.product(options.checkpoints, options.modes):
        with tempfile.TemporaryDirectory() as directory:
            checkpoints = Path(directory, "checkpoints") if saves == "yes" else None
            script = _din(mode, options.data_dir, Path(directory, "model"), steps)
            try:
                trends = measure(run_options(mode, checkpoints), script, steps)
            except RuntimeError as error:
                sys.exit(f"error: {error}")
        for name, trend in trends.items():
            sizes = " | ".join(f"{size / 2**20:.1f}" for size in trend[:3])
            print(f"| {mode} | {saves} | {name} | {sizes} | {trend[3]:.0f} |", flush=True)


if __name__ == "__main__":
    main()

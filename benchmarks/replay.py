"""What the journal costs DIN on two ranks, how large it is, and how long its replay takes.

python benchmarks/replay.py [--data_dir DIR] [--steps N] [--rounds R]

Two whole runs differ by more than the journal costs. So the time is taken inside one run, as that
of the script's session calls less that of the engine, which does the same with no journal.
"""

from __future__ import annotations

import argparse
import atexit
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TRAINER = ROOT / "legacy/din/train.py"
WAYS = [("split", "fed"), ("split", "wired"), ("replicate", "wired")]
_INSIDE, _RESULT = "--inside", "seconds: "
_WARM_UP_STEPS = 5
_TIME_LIMIT = 1800


def train_with_timers(count: int, arguments: list[str]) -> None:
    """Run the trainer, and print the seconds from the end of the warm-up to the last step."""
    import tensorflow  # noqa: F401

    from din_parallel.checkpoints.checkpointer import Checkpointer
    from din_parallel.engine.session import Session

    spent: dict[str, float] = defaultdict(float)
    steps: list[dict[str, float]] = []

    def time_it(owner: Any, name: str) -> None:
        run = owner.run

        def timed(self: Any, *given: Any) -> Any:
            if len(steps) == count:
                sys.exit()
            began = time.perf_counter()
            try:
                return run(self, *given)
            finally:
                spent[name] += time.perf_counter() - began
                if owner is Checkpointer and given[0].kind_of(given[1]).trains:
                    steps.append({"engine": 0.0, **spent, "all": time.perf_counter()})

        owner.run = timed

    def show() -> None:
        first, last = steps[_WARM_UP_STEPS - 1], steps[-1]
        seconds = {name: last[name] - first[name] for name in last}
        print(_RESULT + json.dumps({**seconds, "steps": len(steps) - _WARM_UP_STEPS}))

    time_it(Checkpointer, "calls")
    time_it(Session, "engine")
    atexit.register(show)
    sys.argv[:], sys.path[0] = [str(TRAINER), *arguments], str(TRAINER.parent)
    runpy.run_path(str(TRAINER), run_name="__main__")


def measure(mode: str, how: str, data: Path, steps: int) -> list[float]:
    """Return the figures of a row of the table."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "din_parallel", "run", "-np", "2", f"--mode={mode}"]
        command += ["--checkpoint-dir=saved", __file__, _INSIDE, str(steps), f"--data_dir={data}"]
        command += [f"--input={how}", "--epochs=100", "--learning_rate=0.1"]
        command += [f"--batch_size={512 if mode == 'split' else 256}"]

        def run() -> dict[str, float]:
            done = subprocess.run(
                command, cwd=directory, capture_output=True, text=True, timeout=_TIME_LIMIT
            )
            if done.returncode:
                sys.exit(f"error: {' '.join(command)} failed:\n{done.stderr}")
            return dict(json.loads(done.stdout.rpartition(_RESULT)[2]))

        first, second = run(), run()
        size = sum(
            path.stat().st_size
            for pattern in ("saved/*/journal-*", "saved/*.state")
            for path in Path(directory).glob(pattern)
        )
    seconds = [first["all"], first["calls"] - first["engine"], second["calls"]]
    step, journal, replay = (1000 * total / first["steps"] for total in seconds)
    return [step, journal, 100 * journal / step, size / 1024, replay, 100 * replay / step]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data_dir", type=Path, default=ROOT / "data/complete-journey")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    found = defaultdict(list)
    for mode, how in WAYS * options.rounds:
        found[mode, how].append(measure(mode, how, options.data_dir.resolve(), options.steps))
    columns = ["Mode", "Input", "Step, ms", "Journal, ms", "%", "KiB in all", "Replay, ms", "%"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for way, rounds in found.items():
        medians = (f"{statistics.median(column):.3g}" for column in zip(*rounds))
        print(f"| {' | '.join([*way, *medians])} |")


if __name__ == "__main__":
    if sys.argv[1:2] == [_INSIDE]:
        train_with_timers(int(sys.argv[2]), sys.argv[3:])
    else:
        main()

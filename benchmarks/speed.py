"""Times DIN's training loop, input included, on one core, on two, and on two ranks.

Runs are interleaved and compared within each round, since a machine's speed wanders.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterable

from trainer import ONE_RANK, PLAIN, TWO_RANKS, WARM_UP_STEPS, Contender, Result, train

LIMIT = Contender("two halves, no communication", [], [0, 1], rows=256)
REPLICAS = Contender("two replicas, two cores", ["-np", "2", "--mode=replicate"], [0, 1], rows=256)
WIDE = REPLICAS._replace(name="two replicas at twice the batch", rows=512)
CONTENDERS = [ONE_RANK, PLAIN, TWO_RANKS, LIMIT]
# The third of each is the one that is measured against the others.
LINE_UPS = {
    "split": CONTENDERS,
    "replicate": [c._replace(input="wired") for c in (ONE_RANK, PLAIN, REPLICAS, LIMIT, WIDE)],
}


def measure(contender: Contender, data_dir: Path, steps: int) -> Result:
    if contender.name == LIMIT.name and len(contender.cores) > 1:
        # The most that two ranks could reach: each has a core, and the slower sets the pace.
        with ThreadPoolExecutor() as pool:
            halves = [contender._replace(cores=[core]) for core in contender.cores]
            results = pool.map(lambda half: measure(half, data_dir, steps), halves)
            return max(results, key=lambda result: result.seconds_per_step)
    with tempfile.TemporaryDirectory() as model_dir:
        return train(contender, data_dir, Path(model_dir), steps)


def spread(values: Iterable[float], digits: int) -> str:
    ordered = sorted(values)
    middle, low, high = statistics.median(ordered), ordered[0], ordered[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def summarise(results: dict[str, list[Result]]) -> None:
    split = list(results.values())[2]
    print("\nMedians, with the range over the rounds")
    for name, runs in results.items():
        pace = spread((1000 * run.seconds_per_step for run in runs), 0)
        start_up = spread((run.start_up_seconds for run in runs), 1)
        peaks = zip(*(run.peak_memory_bytes for run in runs))
        memory = ", ".join(f"{max(rank) / 2**20:.0f}" for rank in peaks)
        print(f"  {name}: {pace} ms a step; start-up {start_up} s; peak MiB by rank {memory}")
    for rival in (ONE_RANK, PLAIN, LIMIT):
        pairs = zip(results[rival.name], split)
        ratios = (other.seconds_per_step / ours.seconds_per_step for other, ours in pairs)
        print(f"  speed-up over {rival.name}: {spread(ratios, 2)}")
    if WIDE.name in results:
        pairs = zip(results[ONE_RANK.name], results[WIDE.name])
        ratios = (2 * one.seconds_per_step / two.seconds_per_step for one, two in pairs)
        print(f"  rows a second of {WIDE.name}, over {ONE_RANK.name}: {spread(ratios, 2)}")
    seconds = [run.report["seconds"] for run in split if run.report]
    print("  seconds of rank 0, of two:")
    for activity in seconds[0]:
        print(f"    {activity}: {spread((run[activity] for run in seconds), 2)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--mode", choices=list(LINE_UPS), default="split")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.steps < 2 * WARM_UP_STEPS:
        parser.error(f"it takes one round and {2 * WARM_UP_STEPS} steps to time anything")
    contenders = LINE_UPS[arguments.mode]
    results: dict[str, list[Result]] = {contender.name: [] for contender in contenders}
    for number in range(arguments.rounds):
        turn = number % len(contenders)
        for contender in contenders[turn:] + contenders[:turn]:
            result = measure(contender, arguments.data_dir, arguments.steps)
            results[contender.name].append(result)
            pace = 1000 * result.seconds_per_step
            print(f"round {number + 1}, {contender.name}: {pace:.0f} ms a step", flush=True)
    summarise(results)


if __name__ == "__main__":
    main()

"""DIN across a slow link: test AUC and time, synchronous and with periodic merging."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from line_ups import DIN
from link import Link, two_hosts
from unequal import second_rank_at_half_speed

from din_parallel.bench.process import Process
from din_parallel.errors import ToolkitError

MEGABITS = 100
AUC_TOLERANCE = 0.005
_TIME_LIMIT_SECONDS = 1800


class Way(NamedTuple):
    name: str
    options: Sequence[str] = ()
    has_slow_rank: bool = False


# The first is what the others are held against.
WAYS = (
    Way("synchronous"),
    Way("merging every 10 steps", ["--merge-every=10"]),
    Way("merging every 50 steps", ["--merge-every=50"]),
    Way("synchronous, one rank at half speed", has_slow_rank=True),
    Way("merging every 10 steps, one rank at half speed", ["--merge-every=10"], True),
)


def measure(data: Path, repeats: int, directory: Path) -> dict[str, list[dict[str, float]]]:
    """Each way's rounds. A round has initial weights of its own, which all ways start from."""
    rounds: dict[str, list[dict[str, float]]] = {way.name: [] for way in WAYS}
    with two_hosts(MEGABITS) as link:
        for number in range(1, repeats + 1):
            for position, way in enumerate(WAYS if number % 2 else WAYS[::-1]):
                place = directory / f"round-{number}-run-{position + 1}"
                with second_rank_at_half_speed() if way.has_slow_rank else contextlib.nullcontext():
                    found = _train(way, link, [f"--data_dir={data}", f"--seed={number}"], place)
                rounds[way.name].append(found)
                print(f"round {number}, {way.name}: {found}", file=sys.stderr, flush=True)
    return rounds


def _train(way: Way, link: Link, flags: Sequence[str], directory: Path) -> dict[str, Any]:
    directory.mkdir(parents=True)
    report, log = directory / "report.json", directory / "log.txt"
    words = [*link.prefix, sys.executable, "-m", "din_parallel", "run", "-H", link.hosts]
    words += ["--mode=replicate", f"--report={report}", *way.options, str(DIN), *flags]
    words += [f"--model_dir={directory / 'model'}", "--input=wired", "--batch_size=256"]
    sent = link.bytes_sent()
    with Process(words, link.environment, log) as process:
        for age, _ in process.lines():
            if age > _TIME_LIMIT_SECONDS:
                break
        if process.status != 0:
            raise ToolkitError(f"{way.name} failed or took too long. See {log}.")
        seconds = process.age
    output = log.read_text()
    return {
        "auc": float(re.findall(r"test AUC (\S+)", output)[-1]),
        "training_seconds": sum(map(float, re.findall(r"rows in (\S+) s", output))),
        "seconds": seconds,
        "bytes": link.bytes_sent() - sent,
        "rows_per_rank": json.loads(report.read_text())["rows_per_rank"],
    }

"""Models that are mostly tables: what a step sends, and each process' memory."""

from __future__ import annotations

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

import psutil
from line_ups import DIN, HERE, Training

from din_parallel.bench import contenders
from din_parallel.bench.contenders import PLAIN, SPLIT, Contender
from din_parallel.config import EQUAL
from din_parallel.launch.hosts import Host
from din_parallel.runtime import shared

KEYWORDS = 10_000_000
OVER_TCP = ", over TCP"
# All contenders then send through the loopback interface, which counts the bytes.
_BY_TCP = {
    shared.SWITCH: "0",
    "OMPI_MCA_btl": "self,tcp",
    # `horovodrun` makes its own list of transports, so shared memory is also ranked last.
    "OMPI_MCA_btl_vader_exclusivity": "0",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def spread_keywords(source: Path, target: Path) -> None:
    """Write the records again, with their keywords spread over ten million ids."""
    counts = pickle.loads((source / "statistics.pkl").read_bytes())
    # Odd, or two ranks would not each own half of those in use.
    stride = (KEYWORDS // counts["item_count"] - 1) | 1
    words = [
        sys.executable,
        "-m",
        "din_parallel",
        "run",
        "--plain",
        str(HERE / "spread_keywords.py"),
    ]
    subprocess.run([*words, *map(str, (source, target, stride, KEYWORDS))], check=True)


def din_line_up(data: Path, ranks: int) -> list[Contender]:
    din = Training(DIN, [f"--data_dir={data}"], 512, ranks)
    ours = din.ours(shares=EQUAL)
    others = [*din.horovod()[:1], *din.ports(["multiworker"], ["custom"])[:1]]
    renamed = [ours[0]._replace(name=ours[0].name + OVER_TCP), *ours[1:], *others]
    by_tcp = [
        c._replace(environment={**c.environment, **_BY_TCP}, traffic=_looped_back) for c in renamed
    ]
    return [*din.baselines()[::2], ours[0], *by_tcp]


def memory_line_up() -> list[Contender]:
    command = [str(HERE / "zoo_models" / "larger_table.py")]

    def on(name: str, kind: str, ranks: int) -> Contender:
        return contenders.of_script(name, kind, command, [Host("localhost", ranks)], ranks, EQUAL)

    return [on(PLAIN, PLAIN, 1), *(on(f"split, {ranks} ranks", SPLIT, ranks) for ranks in (2, 4))]


def table(results: Mapping[str, Any]) -> Iterator[str]:
    yield f"| {results['title']} | Step, ms | Sent in a step, MiB | Peak memory by process, GiB |"
    yield "| --- " * 4 + "|"
    for run in results["runs"]:
        sent, peaks = run["bytes_per_step"], run["peak_memory_bytes"]
        cells = (
            ["failed", "", ""]
            if run["error"]
            else [
                f"{run['seconds_per_step'] * 1e3:,.0f}",
                f"{sent / 2**20:.1f}" if sent else "",
                ", ".join(f"{peak / 2**30:.1f}" for peak in peaks),
            ]
        )
        yield f"| {' | '.join([run['name'], *cells])} |"


def _looped_back() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

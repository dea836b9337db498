"""Two ranks of which one has half the speed, because a busy process shares its core."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import Iterator, Sequence

from link import Unavailable

from din_parallel.bench import contenders
from din_parallel.bench.contenders import SPLIT, TUNED, Contender
from din_parallel.launch.hosts import Host
from din_parallel.runtime import tuning

FAST, SLOW = "the free device alone", "the shared device alone"
SHARES = {"equal": "equal shares", "auto": "balanced shares", "2,1": "shares of 2,1"}
# It ends with this process, even after a kill.
_BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def _cores_of(rank: int) -> set[int]:
    cores = tuning.siblings_together(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise Unavailable("two ranks need two cores")
    return tuning.share_of_cores(cores, rank, 2)


@contextlib.contextmanager
def second_rank_at_half_speed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for core in _cores_of(1):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY]))
            stack.callback(busy.kill)
            os.sched_setaffinity(busy.pid, {core})
        yield


def line_up(command: Sequence[str]) -> list[Contender]:
    """On the CPU, since it is the cores that are shared."""
    both = [
        contenders.of_script(name, SPLIT, command, [Host("localhost", 2)], 2, shares)
        for shares, name in SHARES.items()
    ]
    return [
        contender._replace(environment={"CUDA_VISIBLE_DEVICES": ""})
        for contender in (_alone(FAST, 0, command), _alone(SLOW, 1, command), *both)
    ]


def _alone(name: str, rank: int, command: Sequence[str]) -> Contender:
    one = contenders.of_script(name, TUNED, command, [Host("localhost", 1)], 1)
    pin = ["taskset", "--cpu-list", ",".join(map(str, _cores_of(rank)))]
    return one._replace(command=lambda directory, steps: [*pin, *one.command(directory, steps)])

"""The queue as a table: live while it runs, and with each job's scalars afterwards."""

import contextlib
import datetime
import math
import shutil
import sys
import time
from collections import Counter
from typing import Dict, List, Mapping, Optional, Sequence

from din_parallel.bench.reports.tables import Cell, Table
from din_parallel.bench.reports.terminal import aligned
from din_parallel.errors import UsageError
from din_parallel.queue.ledger import Standing

_HEADER = ["Job", "State", "Slices", "Time"]
_STATES = ("running", "failed", "waiting", "done")


def final(
    jobs: Sequence[Standing],
    scalars: Sequence[Mapping[str, float]] = (),
    order: Optional[str] = None,
) -> str:
    """`scalars` has an entry for each job. `order` names the tag to sort by."""
    tags = sorted({tag for own in scalars for tag in own})
    if order is not None and order not in tags:
        raise UsageError(
            f"no job has the scalar {order!r}. They have: {', '.join(tags) or 'none'}."
        )
    pairs = list(zip(jobs, scalars or [{}] * len(jobs)))
    if order is not None:
        pairs.sort(key=lambda pair: _nan_last(pair[1].get(order, math.nan)))
    rows = [
        [*_cells(job), *(f"{own[tag]:.5g}" if tag in own else "" for tag in tags)]
        for job, own in pairs
    ]
    notes = [f"{job.ledger.training.name}: {_note(job)}" for job in jobs if job.record.note]
    return "\n".join([*_table([*_HEADER, *tags], rows), *notes, _tally(jobs)])


class Live:
    """A table that is redrawn on a terminal, and elsewhere a line for each change."""

    def __init__(self) -> None:
        self._drawn: List[str] = []
        self._said: Dict[str, str] = {}

    def show(self, jobs: Sequence[Standing]) -> None:
        # The trainings matter more than a terminal that is gone.
        with contextlib.suppress(OSError):
            if sys.stderr.isatty():
                self._draw(self._screen(jobs))
            else:
                self._tell_changes(jobs)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self._draw([])

    def _tell_changes(self, jobs: Sequence[Standing]) -> None:
        for job in jobs:
            name, state, slices, _ = _cells(job)
            line = f"{name}: {state}, {slices}{job.record.note and '; '}{job.record.note}"
            if self._said.setdefault(name, "" if job.is_running else line) != line:
                self._said[name] = line
                print(line, file=sys.stderr, flush=True)

    @staticmethod
    def _screen(jobs: Sequence[Standing]) -> List[str]:
        room = max(1, shutil.get_terminal_size().lines - 4)
        if len(jobs) > room:
            shown = sorted(jobs, key=lambda job: _STATES.index(job.state))
        else:
            shown = list(jobs)
        table = _table(_HEADER, [_cells(job) for job in shown[:room]])
        return [*table[: room + 2], _tally(jobs)]

    def _draw(self, lines: List[str]) -> None:
        if lines != self._drawn:
            back = f"\x1b[{len(self._drawn)}F\x1b[J" if self._drawn else ""
            # Wrapping is off meanwhile, so that each line takes one row.
            text = "".join(f"{line}\n" for line in lines)
            print(f"{back}\x1b[?7l{text}\x1b[?7h", end="", file=sys.stderr, flush=True)
            self._drawn = lines


def _table(header: List[str], rows: List[List[str]]) -> List[str]:
    return aligned(Table(header, [[*map(Cell, row)] for row in rows], words=2))


def _cells(job: Standing) -> List[str]:
    record, training = job.record, job.ledger.training
    state = f"running on {','.join(record.devices)}" if job.is_running else job.state
    seconds = record.seconds + (
        time.time() - record.began if job.is_running and record.began else 0
    )
    spent = datetime.timedelta(seconds=round(max(0, seconds)))
    return [training.name, state, f"{record.slices}/{training.slices}", str(spent)]


def _note(job: Standing) -> str:
    return f"{job.record.note}. See {job.ledger.log}" if job.record.failures else job.record.note


def _tally(jobs: Sequence[Standing]) -> str:
    counts = Counter(job.state for job in jobs)
    return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])


def _nan_last(value: float) -> List[float]:
    return [1, 0] if math.isnan(value) else [0, value]

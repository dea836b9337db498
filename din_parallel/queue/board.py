"""Shows the queue as a table: live while it runs, and with each job's scalars afterwards."""

import contextlib
import datetime
import math
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Dict, List, Mapping, Optional, Sequence

from din_parallel import terminal
from din_parallel.errors import UsageError
from din_parallel.queue.state import JobStatus

if TYPE_CHECKING:
    from rich.live import Live

_HEADER = ["Job", "State", "Slices", "Time"]
_STATES = ("running", "failed", "waiting", "done")


def final(
    jobs: Sequence[JobStatus],
    scalars: Sequence[Mapping[str, float]] = (),
    order: Optional[str] = None,
    descending: bool = False,
) -> str:
    """Return the whole table. `scalars` has an entry for each job, and `order` is a tag."""
    tags = sorted({tag for own in scalars for tag in own})
    if order is not None and order not in tags:
        raise UsageError(
            f"no job has the scalar {order!r}. They have: {', '.join(tags) or 'none'}."
        )
    pairs = list(zip(jobs, scalars or [{}] * len(jobs)))
    if order is not None:
        sign = -1 if descending else 1
        pairs.sort(key=lambda pair: _nan_last(sign * pair[1].get(order, math.nan)))
    rows = [
        [*_cells(job), *(f"{own[tag]:.5g}" if tag in own else "" for tag in tags)]
        for job, own in pairs
    ]
    notes = [f"{job.files.training.name}: {_note(job)}" for job in jobs if job.record.note]
    table = terminal.table([*_HEADER, *tags], rows, text_columns=2)
    return "\n".join([table, *map(terminal.visible, notes), _tally(jobs)])


class Board:
    """Redraws a table on a terminal, and elsewhere prints a line for each change."""

    def __init__(self) -> None:
        self._live = _live_display()
        self._drawn: object = None
        self._said: Dict[str, str] = {}

    def show(self, jobs: Sequence[JobStatus]) -> None:
        # The trainings matter more than a terminal that is gone.
        with contextlib.suppress(OSError):
            if self._live:
                self._draw(self._live, jobs)
            else:
                self._tell_changes(jobs)

    def clear(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def _draw(self, live: "Live", jobs: Sequence[JobStatus]) -> None:
        room = max(1, live.console.height - 4)
        shown = jobs
        if len(jobs) > room:
            shown = sorted(jobs, key=lambda job: _STATES.index(job.state))[:room]
        rows, tally = [_cells(job) for job in shown], _tally(jobs)
        if (rows, tally) != self._drawn:
            self._drawn = rows, tally
            text = f"{terminal.table(_HEADER, rows, text_columns=2)}\n{tally}"
            cropped = live.console.render_str(text, overflow="ellipsis")
            cropped.no_wrap = True
            live.start()
            live.update(cropped, refresh=True)

    def _tell_changes(self, jobs: Sequence[JobStatus]) -> None:
        for job in jobs:
            name, state, slices, _ = _cells(job)
            line = f"{name}: {state}, {slices}{job.record.note and '; '}{job.record.note}"
            if self._said.setdefault(name, "" if job.is_running else line) != line:
                self._said[name] = line
                print(terminal.visible(line), file=sys.stderr, flush=True)


def _live_display() -> Optional["Live"]:
    console = terminal.live_console()
    if console is None:
        return None
    from rich.live import Live

    # The queue forks, so it must have no thread that draws.
    return Live(console=console, auto_refresh=False, transient=True)


def _cells(job: JobStatus) -> List[str]:
    record, training = job.record, job.files.training
    state = f"running on {','.join(record.devices)}" if job.is_running else job.state
    seconds = record.seconds + (
        time.time() - record.began if job.is_running and record.began else 0
    )
    spent = datetime.timedelta(seconds=round(max(0, seconds)))
    return [training.name, state, f"{record.slices}/{training.slices}", str(spent)]


def _note(job: JobStatus) -> str:
    return f"{job.record.note}. See {job.files.log}" if job.record.failures else job.record.note


def _tally(jobs: Sequence[JobStatus]) -> str:
    counts = Counter(job.state for job in jobs)
    return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])


def _nan_last(value: float) -> List[float]:
    return [1, 0] if math.isnan(value) else [0, value]

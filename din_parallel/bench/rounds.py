"""Runs the contenders in turn, round after round, so that a change of pace hits all alike."""

import contextlib
import datetime
import re
import signal
from pathlib import Path
from typing import Any, Dict, Sequence

from din_parallel.bench import figures, reports, verdict
from din_parallel.bench.contenders import Contender
from din_parallel.bench.figures import Record
from din_parallel.bench.progress import Progress
from din_parallel.bench.projection import projections
from din_parallel.bench.timing import LOG, Failed, Settings, time_run
from din_parallel.errors import UsageError
from din_parallel.profiler import machine
from din_parallel.terminal import visible

_RUNS = "bench-runs"
_OUTPUTS = (_RUNS, "results.json", "report.md", "report.html")


def claim(directory: Path) -> None:
    """Make the directory, unless an earlier benchmark's files are in it."""
    for name in _OUTPUTS:
        if (directory / name).exists():
            raise UsageError(f"{directory / name} exists, and is kept. Choose another --out.")
    try:
        (directory / _RUNS).mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot make the directory {directory}: {error.strerror}.") from None


def compete(
    title: str, contenders: Sequence[Contender], settings: Settings, directory: Path
) -> Dict[str, Any]:
    """Measure, and write the reports to a claimed directory. An interrupt keeps what is done."""
    records = [Record(contender) for contender in contenders]
    progress = Progress(len(records) * settings.repeats, settings.steps)
    complete = False
    # Under nohup, a hang-up is ignored.
    endings = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for ending in endings:
        signal.signal(ending, signal.default_int_handler)
    try:
        for number in range(1, settings.repeats + 1):
            # No contender is always the first, or always the last.
            start = (number - 1) * len(records) // settings.repeats
            for position in [*range(start, len(records)), *range(start)]:
                if not records[position].error:
                    _take_turn(records[position], position, number, settings, directory, progress)
            reports.write_results(_results(title, records, settings, complete), directory)
        complete = True
    except KeyboardInterrupt:
        pass
    finally:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            progress.close()
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)
    results = _results(title, records, settings, complete)
    # The measurements go first, so that they survive a failure to present them.
    reports.write_results(results, directory)
    reports.write_reports(results, directory)
    return results


def _take_turn(
    record: Record, position: int, number: int, settings: Settings, root: Path, progress: Progress
) -> None:
    name = record.contender.name
    slug = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40]
    place = Path(_RUNS, f"{position + 1}-{slug}-round-{number}")
    record.log = str(place / LOG)
    progress.begin(f"round {number}, {name}")
    try:
        timing = time_run(record.contender, settings, root.resolve() / place, progress.show)
    except Failed as failure:
        record.error = str(failure)
        cause = visible(record.error.splitlines()[0])
        progress.end(f"FAILED: {cause}\n  Its log: {root / record.log}", settings.repeats - number)
    else:
        record.timings[number] = timing
        progress.end(f"{timing.rows_per_s:,.0f} rows/s")


def _results(
    title: str, records: Sequence[Record], settings: Settings, complete: bool
) -> Dict[str, Any]:
    # The runs know best, since the first host need not be this one.
    facts = (t.facts for r in records for t in r.timings.values() if "machine" in t.facts)
    described = max(facts, key=lambda known: known["devices"], default=None)
    runs = figures.runs(records)
    gains = figures.gains(records)
    return {
        "format": reports.FORMAT,
        "version": reports.VERSION,
        "created": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "title": title,
        "settings": {name: getattr(settings, name) for name in Settings._fields[:3]},
        "complete": complete,
        "machine": described["machine"] if described else machine.hardware(1),
        "versions": described["versions"] if described else machine.versions(),
        "verdict": verdict.verdict(runs),
        "notes": verdict.notes(runs, settings),
        "gains": gains,
        "runs": runs,
        "projections": projections(runs),
    }

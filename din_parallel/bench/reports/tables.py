"""Builds the tables of a report, before any output gives them a look."""

from typing import List, NamedTuple, Sequence

from din_parallel.bench.reports import runs, units
from din_parallel.bench.reports.units import count, duration, number, percent, ratio, size, spelt
from din_parallel.profiler.protocol import PARTS

FACTS = (("Hardware", "machine"), ("Versions", "versions"), ("Settings", "settings"))


class Cell(NamedTuple):
    """Holds a name or a figure, and in `aside` its marks or its range."""

    text: str
    aside: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


class Table(NamedTuple):
    """Holds rows under a header. After the first `text_columns`, the cells are figures."""

    header: Sequence[str]
    rows: List[List[Cell]]
    text_columns: int = 1


def name(run: dict) -> Cell:
    return Cell(run["name"], ", ".join(runs.marks(run)))


def figure(run: dict, key: str, spell: units.Spelling, with_range: bool = True) -> Cell:
    ends = runs.spread(run, key) if with_range else None
    return Cell(spelt(run.get(key), spell), "-".join(map(spell, ends or ())))


def main(results: dict, every_range: bool = True) -> Table:
    """Give each run a row. Without `every_range` only the throughput has its range."""
    columns = [
        ("Ranks", "ranks", count),
        ("Global batch", "global_batch", count),
        ("Rows/s", "rows_per_s", number),
        ("vs plain", "speedup", ratio),
        ("vs tuned", "scaling", ratio),
        ("Efficiency", "efficiency", percent),
        ("Warm-up", "warmup_seconds", duration),
    ]
    if runs.having(results, "bytes_per_step"):
        columns.append(("Sent a step", "bytes_per_step", size))
    ranged = [key for _, key, _ in columns] if every_range else ["rows_per_s"]
    rows = []
    for run in results["runs"]:
        figures = (figure(run, key, spell, key in ranged) for _, key, spell in columns)
        rows.append([name(run), *figures])
    return Table(["Run", *(title for title, _, _ in columns)], rows)


def gains(results: dict) -> Table:
    rows = []
    for gain in results.get("gains") or []:
        ends = gain.get("low"), gain.get("high")
        spread = "" if None in ends or ends[0] == ends[1] else "-".join(map(ratio, ends))
        words = (Cell(gain.get(key) or "") for key in ("name", "meaning"))
        rows.append([*words, Cell(spelt(gain.get("median"), ratio), spread)])
    return Table(["Source", "What is compared", "Gain"], rows, text_columns=2)


def projections(results: dict) -> Table:
    rows = [
        [
            Cell(each.get("name") or "", "projection"),
            Cell(each.get("model") or ""),
            Cell(", ".join(f"{ratio(gain)} at {n} ranks" for n, gain in runs.projected(each))),
        ]
        for each in results.get("projections") or []
    ]
    return Table(["Not measured", "Model", "Projected vs tuned"], rows, text_columns=3)


def steps(results: dict) -> Table:
    rows = []
    for run in runs.having(results, "seconds_per_step"):
        parts = runs.step_parts(run)
        whole = Cell(duration(run["seconds_per_step"]), "" if parts else "not broken down")
        rows.append([name(run), whole, *(Cell(spelt(parts.get(p), duration)) for p in PARTS)])
    return Table(["Run", "A step", *(part.capitalize() for part in PARTS)], rows)


def losses(results: dict) -> Table:
    rows = []
    for run in results["runs"]:
        points = runs.losses(run)
        if points:
            shown = (points[0], min(points, key=lambda point: point[1]), points[-1])
            rows.append([name(run), *(Cell(number(y), f"at {duration(x)}") for x, y in shown)])
    return Table(["Run", "First loss", "Lowest", "Last"], rows)


def memory(results: dict) -> Table:
    rows = []
    for run in results["runs"]:
        peaks = runs.peaks(run)
        if peaks:
            figures = (count(len(peaks)), size(max(peaks)), size(sum(peaks)))
            rows.append([name(run), *map(Cell, figures)])
    return Table(["Run", "Processes", "Largest", "Sum"], rows)


def facts(results: dict, key: str) -> Table:
    """List the labelled text under `machine`, `versions` or `settings`."""
    rows = [
        [Cell(label), Cell(spelt(value, str))] for label, value in (results.get(key) or {}).items()
    ]
    return Table(["Item", "Value"], rows, text_columns=2)

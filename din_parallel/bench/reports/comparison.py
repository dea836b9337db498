"""Two sets of results side by side."""

from typing import List, Optional, Tuple

from din_parallel.bench.reports import runs, tables
from din_parallel.bench.reports.tables import Cell, Table
from din_parallel.bench.reports.terminal import aligned, joined, wrapped
from din_parallel.bench.reports.wording import MISSING, count, number, ratio, visible


def compare(a: dict, b: dict, names: Tuple[str, str]) -> str:
    """The runs of `a` and `b` matched by name, and whatever else differs between the two."""
    in_a, in_b = ({run["name"]: run for run in each["runs"]} for each in (a, b))
    rows = [_row(name, in_a.get(name), in_b.get(name)) for name in {**in_a, **in_b}]
    header = ["Run", "A rows/s", "B rows/s", "B/A"]
    lines = aligned(Table(header, [cells for cells, _ in rows]))
    remarks = [wrapped(f"{cells[0].text}: {'; '.join(said)}.") for cells, said in rows if said]
    differences = _differences(a, b)
    return joined(
        [
            [_source("A", names[0], a), _source("B", names[1], b)],
            lines,
            [] if in_a.keys() & in_b.keys() else ["No run has the same name in both files."],
            remarks,
            ["Besides the figures, the files differ in:", *differences] if differences else [],
        ]
    )


def _source(side: str, name: str, results: dict) -> str:
    details = [results.get("created"), "incomplete" if results.get("complete") is False else None]
    return visible(f"{side}: {Cell(name, ', '.join(filter(None, details)))}")


def _row(name: str, a: Optional[dict], b: Optional[dict]) -> Tuple[List[Cell], List[str]]:
    cells = [Cell(name), _speed(a), _speed(b)]
    if a is None or b is None:
        return [*cells, Cell(f"only in {'B' if a is None else 'A'}")], []
    return [*cells, _change(a, b)], _remarks(a, b)


def _speed(run: Optional[dict]) -> Cell:
    if run is None:
        return Cell(MISSING)
    return Cell("failed") if runs.failed(run) else tables.figure(run, "rows_per_s", number)


def _change(a: dict, b: dict) -> Cell:
    if runs.failed(a) or runs.failed(b) or not a["rows_per_s"] or b["rows_per_s"] is None:
        return Cell(MISSING)
    ranges = [runs.spread(run, "rows_per_s") for run in (a, b)]
    lows, highs = zip(*ranges)
    known = [low != high for low, high in ranges]
    if any(known) and max(lows) <= min(highs):
        reading = "ranges overlap"
    elif not all(known):
        reading = "spread unknown"
    else:
        reading = "B is faster" if lows[1] > highs[0] else "B is slower"
    return Cell(ratio(b["rows_per_s"] / a["rows_per_s"]), reading)


def _remarks(a: dict, b: dict) -> List[str]:
    """Why the two runs of one name may not be comparable."""
    said = []
    for key, label in (("global_batch", "global batch"), ("ranks", "number of ranks")):
        if None not in (a.get(key), b.get(key)) and a[key] != b[key]:
            said.append(f"the {label} differs, {count(a[key])} in A and {count(b[key])} in B")
    for side, run in (("A", a), ("B", b)):
        said += [f"{mark} in {side}" for mark in runs.marks(run)]
    return said


def _differences(a: dict, b: dict) -> List[str]:
    pairs = [("Title", a.get("title"), b.get("title"))]
    for heading, key in tables.FACTS:
        ours, theirs = a.get(key) or {}, b.get(key) or {}
        for label in {**ours, **theirs}:
            pairs.append((f"{heading}, {label}", ours.get(label), theirs.get(label)))
    lines = []
    for label, *values in pairs:
        if values[0] != values[1]:
            lines.append(f"  {label}")
            for side, value in zip("AB", values):
                lines.append(f"    {side}: {'not recorded' if value is None else value}")
    return [visible(line) for line in lines]

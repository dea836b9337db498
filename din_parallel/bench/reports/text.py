"""Gives results as plain text: the summary of one benchmark, and two side by side."""

import textwrap
from typing import List, Optional, Tuple

from din_parallel import terminal
from din_parallel.bench.reports import runs, tables
from din_parallel.bench.reports.tables import Cell, Table
from din_parallel.bench.reports.units import MISSING, count, number, ratio
from din_parallel.terminal import visible

_WRAPPER = textwrap.TextWrapper(
    100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
)


def summary(results: dict) -> str:
    """Return the verdict, its notes and the main table."""
    return _paragraphs(
        [_wrapped(sentence) for sentence in results.get("verdict") or []],
        [_wrapped(f"Note: {note}") for note in runs.notes(results)],
        _aligned(tables.main(results, every_range=False)),
    )


def compare(a: dict, b: dict, names: Tuple[str, str]) -> str:
    """Match the runs of `a` and `b` by name, and list whatever else differs between the two."""
    in_a, in_b = ({run["name"]: run for run in each["runs"]} for each in (a, b))
    rows = [_row(name, in_a.get(name), in_b.get(name)) for name in {**in_a, **in_b}]
    differences = _differences(a, b)
    return _paragraphs(
        [_source("A", names[0], a), _source("B", names[1], b)],
        _aligned(Table(["Run", "A rows/s", "B rows/s", "B/A"], [cells for cells, _ in rows])),
        [] if in_a.keys() & in_b.keys() else ["No run has the same name in both files."],
        [_wrapped(f"{cells[0].text}: {'; '.join(said)}.") for cells, said in rows if said],
        ["Besides the figures, the files differ in:", *differences] if differences else [],
    )


def _paragraphs(*blocks: List[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _wrapped(sentence: str) -> str:
    return _WRAPPER.fill(visible(sentence))


def _aligned(table: Table) -> List[str]:
    rows = [[str(cell) for cell in row] for row in table.rows]
    return [terminal.table(table.header, rows)] if rows else []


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
    known = [runs.spread(run, "rows_per_s") for run in (a, b)]
    lows, highs = zip(*(ends or [run["rows_per_s"]] * 2 for ends, run in zip(known, (a, b))))
    if any(known) and max(lows) <= min(highs):
        reading = "ranges overlap"
    elif not all(known):
        reading = "spread unknown"
    else:
        reading = "B is faster" if lows[1] > highs[0] else "B is slower"
    return Cell(ratio(b["rows_per_s"] / a["rows_per_s"]), reading)


def _remarks(a: dict, b: dict) -> List[str]:
    """Say why the two runs of one name may not be comparable."""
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

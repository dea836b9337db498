"""Speed-up by rank count: measured, ideal and projected."""

from typing import Dict, List, Tuple
from xml.etree.ElementTree import Element

from din_parallel.bench.reports import runs, tables
from din_parallel.bench.reports.markup import legend, tag
from din_parallel.bench.reports.plots import Plot, doubling
from din_parallel.bench.reports.wording import ratio

_MODES = ("split", "replicate")
# Five colours and six shapes give thirty different markers, and neighbours differ in both.
_COLOURS = ("blue", "green", "orange", "pink", "ink")
_SHAPES = (
    "M-5,0a5,5 0 1 0 10,0a5,5 0 1 0-10,0",
    "M-4.5-4.5h9v9h-9z",
    "M0-6L6,5H-6z",
    "M0-6.5L6.5,0L0,6.5L-6.5,0z",
    "M0,6L6-5H-6z",
    "M-2-6h4v4h4v4h-4v4h-4v-4h-4v-4h4z",
)


def scaling(results: dict) -> List[Element]:
    series = _series(results)
    if not series:
        return []
    projections = [
        (each.get("name") or "", [point for point in runs.projected(each) if min(point) > 0])
        for each in results.get("projections") or []
    ]
    points = [_point(run) for _, members in series for run in members]
    points += [point for _, projected in projections for point in projected]
    x = doubling([1, *(ranks for ranks, _ in points)])
    most = x.ticks[-1][0]
    y = doubling([1, most, *(gain for _, gain in points)], "x")
    plot = Plot(x, y, 300, "Speed-up over one tuned device by number of ranks")
    plot.curve([(1, 1), (most, most)], "ideal")
    keys = [(_stroke("ideal"), "Ideal")]

    labels = [label for label, _ in series]
    for number, (name, projected) in enumerate(projections):
        if not projected:
            continue
        index = labels.index(name) if name in labels else len(series) + number
        measured = [_point(run) for run in series[index][1]] if name in labels else []
        style = f"projected.{_COLOURS[index % len(_COLOURS)]}"
        plot.curve([point for point in measured if point < projected[0]][-1:] + projected, style)
        for point in projected:
            plot.pin(point, _marker(index, f"{name}, projection: {ratio(point[1])}", hollow=True))
        keys.append((_stroke(style), f"{name}: projection, not measured"))

    for index, (label, members) in enumerate(series):
        plot.curve([_point(run) for run in members], _COLOURS[index % len(_COLOURS)])
        for run in members:
            tooltip = f"{tables.name(run)}: {tables.figure(run, 'scaling', ratio)}"
            plot.pin(_point(run), _marker(index, tooltip, bool(run.get("oversubscribed"))))
        keys.append((tag("g", _marker(index, label), transform="translate(14 7)"), label))
    return [plot.element, tag("p.axis", "Ranks"), legend(keys)]


def _series(results: dict) -> List[Tuple[str, List[dict]]]:
    """A line for each mode, and a lone point for each other contender."""
    modes: Dict[str, Dict[int, dict]] = {mode: {} for mode in _MODES}
    lone = []
    for run in runs.having(results, "scaling"):
        # The plain script uses the whole machine, so it has no place on an axis of ranks.
        if run["scaling"] <= 0 or (run["ranks"] or 0) < 1 or "plain" in (run.get("kind") or ""):
            continue
        line = modes.get(run.get("kind", ""))
        if line is None or run["ranks"] in line:
            lone.append((str(tables.name(run)), [run]))
        else:
            line[run["ranks"]] = run
    lines = [(mode, sorted(line.values(), key=_point)) for mode, line in modes.items() if line]
    return lines + lone


def _point(run: dict) -> Tuple[int, float]:
    return run["ranks"], run["scaling"]


def _marker(index: int, tooltip: str, hollow: bool = False) -> Element:
    classes = f"point.{_COLOURS[index % len(_COLOURS)]}" + ".open" * hollow
    return tag(f"path.{classes}", tag("title", tooltip), d=_SHAPES[index % len(_SHAPES)])


def _stroke(classes: str) -> Element:
    return tag(f"polyline.{classes}", points="0,7 28,7")

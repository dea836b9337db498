"""The bar charts. Names are HTML beside the bars, because SVG text cannot wrap."""

from typing import List, NamedTuple, Optional, Tuple
from xml.etree.ElementTree import Element

from din_parallel.bench.reports import prose, runs, tables
from din_parallel.bench.reports.markup import legend, run_name, share, tag
from din_parallel.bench.reports.wording import Spelling, duration, number, percent, size

_FAMILIES = {
    "grey": "Plain or tuned, one process",
    "blue": "din-parallel on ranks",
    "orange": "Port or other baseline",
}
_KINDS = {"split": "blue", "replicate": "blue", "port": "orange", "rival": "orange"}
_PARTS = dict(zip(runs.STEP_PARTS, ("orange", "blue", "pink", "ink")))


class _Bar(NamedTuple):
    run: dict
    pieces: List[Tuple[float, str, str]]  # length, colour, tooltip
    label: tables.Cell
    spread: Tuple[Optional[float], Optional[float]] = (None, None)


def throughput(results: dict) -> List[Element]:
    return _medians(results, "rows_per_s", number)


def efficiency(results: dict) -> List[Element]:
    return _medians(results, "efficiency", percent, ideal=1.0)


def step_time(results: dict) -> List[Element]:
    bars = []
    for run in runs.having(results, "seconds_per_step"):
        whole = run["seconds_per_step"]
        parts = runs.step_parts(run)
        pieces = [(time, _PARTS[part], f"{part}: {duration(time)}") for part, time in parts.items()]
        label = tables.Cell(duration(whole), "" if parts else prose.NOT_BROKEN_DOWN)
        bars.append(_Bar(run, pieces or [(whole, "hollow", prose.NOT_BROKEN_DOWN)], label))
    meanings = {colour: part.capitalize() for part, colour in _PARTS.items()}
    return _chart(bars, {**meanings, "hollow": prose.NOT_BROKEN_DOWN.capitalize()})


def memory(results: dict) -> List[Element]:
    bars = []
    for run in results["runs"]:
        peaks = runs.peaks(run)
        if peaks:
            label = tables.Cell(size(sum(peaks)), f"max {size(max(peaks))}" * (len(peaks) > 1))
            bars.append(_Bar(run, [(peak, _colour(run), size(peak)) for peak in peaks], label))
    return _chart(bars, _FAMILIES)


def _colour(run: dict) -> str:
    return _KINDS.get(run.get("kind", ""), "grey")


def _medians(results: dict, key: str, spell: Spelling, ideal: float = 0) -> List[Element]:
    bars = []
    for run in runs.having(results, key):
        label = tables.figure(run, key, spell)
        bars.append(_Bar(run, [(run[key], _colour(run), str(label))], label, runs.spread(run, key)))
    return _chart(bars, _FAMILIES, ideal)


def _chart(bars: List[_Bar], meanings: dict, ideal: float = 0) -> List[Element]:
    if not bars:
        return []
    ends = [max(sum(piece[0] for piece in bar.pieces), bar.spread[1] or 0) for bar in bars]
    longest = max(ideal, *ends) or 1
    used = {colour for bar in bars for _, colour, _ in bar.pieces}
    keys = [
        (tag(f"rect.{colour}", x=8, y=1, width=19, height=12), meaning)
        for colour, meaning in meanings.items()
        if colour in used
    ]
    if ideal:
        keys.append((tag("line.ideal", x1=22, x2=22, y1=0, y2=14), "Ideal, 100%"))
    return [legend(keys), tag("div.bars", *(_row(bar, longest, ideal) for bar in bars))]


def _row(bar: _Bar, longest: float, ideal: float) -> Element:
    drawing = tag("svg", width="100%", height=26, role="img", aria_label=bar.label)
    start = 0.0
    for length, colour, tooltip in bar.pieces:
        width = max(length, 0) / longest
        place = {"x": share(start), "y": 4, "width": share(width), "height": 18}
        drawing.append(tag(f"rect.{colour}", tag("title", tooltip), **place))
        start += width
    low, high = bar.spread
    if low is not None and high is not None and low != high:
        left, right = share(low / longest), share(high / longest)
        drawing.append(tag("line.range", x1=left, x2=right, y1=13, y2=13))
        drawing.extend([tag("line.range", x1=x, x2=x, y1=8, y2=18) for x in (left, right)])
    if ideal:
        x = share(ideal / longest)
        drawing.append(tag("line.ideal", x1=x, x2=x, y1=0, y2=26))
    value = tag("span.value", bar.label.text, " ", tag("small", bar.label.aside))
    return tag("div.bar", run_name(bar.run), drawing, value)

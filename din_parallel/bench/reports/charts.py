"""Draws the page's charts with matplotlib, which is optional. Only this module imports it."""

import io
import math
import re
import textwrap
import warnings
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from din_parallel.bench.contenders import PORT, REPLICATE, RIVAL, SPLIT
from din_parallel.bench.reports import runs, tables, units
from din_parallel.profiler.protocol import PARTS
from din_parallel.terminal import visible

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _GREEN, _ORANGE, _PINK = "#0072b2", "#009e73", "#e69f00", "#cc79a7"
_INK, _GREY, _PALE = "#333d48", "#a9b3be", "#dfe4ea"
_KINDS = {SPLIT: _BLUE, REPLICATE: _BLUE, PORT: _ORANGE, RIVAL: _ORANGE}
_FAMILIES = {
    _GREY: "Plain or tuned, one process",
    _BLUE: "din-parallel on ranks",
    _ORANGE: "Port or other baseline",
}
_PART_COLOURS = dict(zip(PARTS, (_ORANGE, _BLUE, _PINK, _INK)))
# Five colours and six shapes give thirty different markers, and neighbours differ in both.
_COLOURS, _SHAPES = (_BLUE, _GREEN, _ORANGE, _PINK, _INK), "os^DvP"
_INCHES_WIDE = 10
_PANELS_ACROSS = 3
# The span between the losses of a run that diverges would overflow.
_LARGEST_LOSS = 1e100
_STYLE = {
    # Text stays text, so that the browser finds a font for any name.
    "svg.fonttype": "none",
    "font.size": 9.5,
    "figure.constrained_layout.use": True,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": _PALE,
    "legend.frameon": False,
}


class _Bar(NamedTuple):
    run: dict
    # Lengths and their colours, laid end to end.
    pieces: Sequence[Tuple[float, str]]
    label: str
    spread: Optional[Tuple[float, float]] = None


def draw(results: dict) -> Dict[str, bytes]:
    """Return the SVG of each chart that has something to show, by the chart's name."""
    images = {}
    # "default" shuts out the user's matplotlibrc, which might send names through TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        for chart in (throughput, scaling, efficiency, steps, losses, memory):
            figure = chart(results)
            if figure:
                svg = io.BytesIO()
                figure.savefig(svg, format="svg")
                images[chart.__name__] = svg.getvalue()
    return images


def throughput(results: dict) -> Optional[Figure]:
    return _bar_chart(_medians(results, "rows_per_s", units.number), _FAMILIES)


def efficiency(results: dict) -> Optional[Figure]:
    return _bar_chart(_medians(results, "efficiency", units.percent), _FAMILIES, ideal=1)


def steps(results: dict) -> Optional[Figure]:
    bars = []
    for run in runs.having(results, "seconds_per_step"):
        whole = run["seconds_per_step"]
        pieces = [(seconds, _PART_COLOURS[part]) for part, seconds in runs.step_parts(run).items()]
        bars.append(_Bar(run, pieces or [(whole, _PALE)], units.duration(whole)))
    meanings = {colour: part.capitalize() for part, colour in _PART_COLOURS.items()}
    return _bar_chart(bars, {**meanings, _PALE: "Not broken down"})


def memory(results: dict) -> Optional[Figure]:
    bars = []
    for run in filter(runs.peaks, results["runs"]):
        peaks = runs.peaks(run)
        bars.append(_Bar(run, [(peak, _colour(run)) for peak in peaks], units.size(sum(peaks))))
    return _bar_chart(bars, _FAMILIES)


def scaling(results: dict) -> Optional[Figure]:
    series = _series(results)
    if not series:
        return None
    figure = Figure((_INCHES_WIDE, max(3.6, 0.25 * len(series) + 1)))
    axes = figure.subplots()
    projected = {
        each.get("name"): runs.projected(each) for each in results.get("projections") or []
    }
    for number, (name, members) in enumerate(series.items()):
        style = {
            "color": _COLOURS[number % len(_COLOURS)],
            "marker": _SHAPES[number % len(_SHAPES)],
        }
        points = [(run["ranks"], run["scaling"]) for run in members]
        if projected.get(name):
            start = [point for point in points if point < projected[name][0]][-1:]
            label = _label(f"{name}: projection, not measured")
            axes.plot(*zip(*start, *projected[name]), "--", mfc="white", label=label, **style)
        # A legend leaves out the labels that begin with an underscore.
        axes.plot(*zip(*points), label=re.sub("^_", " _", _label(name)), **style)
        for run, point in zip(members, points):
            if run.get("oversubscribed"):
                axes.plot(*point, mfc="white", **style)
    most = max(2, axes.dataLim.x1)
    axes.plot([1, most], [1, most], color=_GREY, label="Ideal", zorder=1)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Ranks")
    axes.grid()
    axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def losses(results: dict) -> Optional[Figure]:
    """Give each run a panel of its own, since curves that agree would hide each other."""
    shown = list(filter(runs.losses, results["runs"]))
    if not shown:
        return None
    rows = math.ceil(len(shown) / _PANELS_ACROSS)
    figure = Figure((_INCHES_WIDE, 1.8 * rows + 0.3))
    end = max(seconds for run in shown for seconds, _ in runs.losses(run))
    for number, run in enumerate(shown):
        axes = figure.add_subplot(rows, _PANELS_ACROSS, number + 1, xlim=(0, 1.03 * end or 1))
        if number:
            _curve(axes, shown[0], _GREY)
        _curve(axes, run, _BLUE)
        axes.set_title(_run_label(run), loc="left", fontsize="medium")
        axes.xaxis.set_major_formatter("{x:g} s")
        axes.grid()
    if len(shown) > 1:
        reference = _label(f"In grey, for reference: {shown[0]['name']}", width=100)
        figure.suptitle(reference, x=0, ha="left", fontsize="medium", color=_INK)
    return figure


def _curve(axes: Axes, run: dict, colour: str) -> None:
    seconds, values = zip(*runs.losses(run))
    clipped = [min(max(value, -_LARGEST_LOSS), _LARGEST_LOSS) for value in values]
    axes.plot(seconds, clipped, ".-", color=colour, linewidth=1, markevery=[-1])


def _series(results: dict) -> Dict[str, List[dict]]:
    """Return the runs of each mode by rising ranks, and each other contender by itself."""
    series: Dict[str, List[dict]] = {}
    for run in sorted(runs.having(results, "scaling"), key=lambda run: run["ranks"] or 0):
        kind = run.get("kind") or ""
        # The plain script uses the whole machine, so it has no place on an axis of ranks.
        if run["scaling"] > 0 and (run["ranks"] or 0) > 0 and "plain" not in kind:
            is_new_count = all(other["ranks"] != run["ranks"] for other in series.get(kind, []))
            name = kind if kind in (SPLIT, REPLICATE) and is_new_count else str(tables.name(run))
            series.setdefault(name, []).append(run)
    return series


def _medians(results: dict, key: str, spell: units.Spelling) -> List[_Bar]:
    return [
        _Bar(run, [(run[key], _colour(run))], spell(run[key]), runs.spread(run, key))
        for run in runs.having(results, key)
    ]


def _bar_chart(bars: Sequence[_Bar], meanings: Dict[str, str], ideal: int = 0) -> Optional[Figure]:
    if not bars:
        return None
    figure = Figure((_INCHES_WIDE, 0.38 * len(bars) + 0.5))
    axes = figure.subplots()
    for row, bar in enumerate(bars):
        end = 0.0
        for length, colour in bar.pieces:
            axes.barh(row, length, 0.7, left=end, color=colour, edgecolor="white")
            end += length
        if bar.spread:
            axes.plot(bar.spread, [row, row], "|-", color="black", linewidth=1)
        # The figures stand in a column on the right, in place of an axis.
        axes.text(1.01, row, bar.label, transform=axes.get_yaxis_transform(), va="center")
    used = {colour for bar in bars for _, colour in bar.pieces}
    keys: List[Artist] = [Patch(color=c, label=text) for c, text in meanings.items() if c in used]
    if ideal:
        keys.append(axes.axvline(ideal, color=_INK, linewidth=1, label="Ideal, 100%"))
    axes.legend(handles=keys, ncol=len(keys), loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    axes.set_yticks(range(len(bars)), [_run_label(bar.run) for bar in bars])
    axes.set(xticks=[], xlim=(0, None), ylim=(len(bars) - 0.5, -0.5))
    axes.tick_params(left=False)
    axes.spines["bottom"].set_visible(False)
    return figure


def _colour(run: dict) -> str:
    return _KINDS.get(run.get("kind", ""), _GREY)


def _run_label(run: dict) -> str:
    marks = "".join(f" ({mark})" for mark in runs.marks(run))
    return _label(run["name"] + marks, ending=marks)


def _label(name: str, width: int = 36, ending: str = "") -> str:
    """Fit a name into two lines, and keep its dollar signs from starting a formula."""
    fitted = textwrap.fill(visible(name), width, max_lines=2, placeholder=f" ...{ending}")
    return fitted.replace("$", r"\$")

"""Loss against wall time: a panel for each run, since curves that agree would hide each other."""

import math
from typing import List
from xml.etree.ElementTree import Element

from din_parallel.bench.reports import runs
from din_parallel.bench.reports.markup import legend, run_name, tag
from din_parallel.bench.reports.plots import Plot, Point, linear

_MOST_SPANS = 200


def loss(results: dict) -> List[Element]:
    curves = [(run, _thinned(runs.losses(run))) for run in results["runs"] if runs.losses(run)]
    if not curves:
        return []
    first, reference = curves[0]
    time = linear([0, *(x for _, points in curves for x, _ in points)], " s")
    panels = []
    for run, points in curves:
        losses = linear([y for _, y in points + reference])
        plot = Plot(time, losses, 110, f"Loss of {run['name']} against wall time")
        if run is not first:
            plot.curve(reference, "thin.grey")
        plot.curve(points, "thin.blue")
        plot.pin(points[-1], tag("circle.blue", r=3))
        panels.append(tag("div.panel", run_name(run), plot.element))
    keys = [(tag("polyline.blue", points="0,7 28,7"), "The run named")]
    if len(curves) > 1:
        keys.append((tag("polyline.grey", points="0,7 28,7"), f"For reference: {first['name']}"))
    return [legend(keys), tag("div.panels", *panels)]


def _thinned(points: List[Point]) -> List[Point]:
    """Few enough points for a small page, with both ends and every spike kept."""
    span = math.ceil(len(points) / _MOST_SPANS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), span):
        ranked = sorted(range(start, min(start + span, len(points))), key=lambda i: points[i][1])
        kept.update((ranked[0], ranked[-1]))
    return [points[index] for index in sorted(kept)]

"""Axes, and the frame in which curves are drawn."""

import math
from typing import List, NamedTuple, Sequence, Tuple
from xml.etree.ElementTree import Element

from din_parallel.bench.reports.markup import share, tag

Point = Tuple[float, float]

# Beyond this, the span between two values could overflow.
_LARGEST = 1e300


class Axis(NamedTuple):
    """Labelled values in rising order; the first and last are the axis's ends."""

    ticks: List[Tuple[float, str]]
    logarithmic: bool = False

    def place(self, value: float) -> float:
        low, high = self.ticks[0][0], self.ticks[-1][0]
        value = min(max(value, low), high)
        if self.logarithmic:
            low, high, value = map(math.log2, (low, high, value))
        return (value - low) / (high - low)


def linear(values: Sequence[float], unit: str = "") -> Axis:
    """An axis with a few round ticks that enclose the values."""
    low, high = (min(max(end, -_LARGEST), _LARGEST) for end in (min(values), max(values)))
    magnitude = max(abs(low), abs(high))
    if high - low <= max(magnitude * 1e-3, 1 / _LARGEST):
        margin = magnitude / 10 if magnitude > 1 / _LARGEST else 1
        low, high = low - margin if low else 0, high + margin
    rough = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis([(tick, f"{tick:.5g}{unit}") for tick in ticks])


def doubling(values: Sequence[float], unit: str = "") -> Axis:
    """A logarithmic axis with ticks at powers of two, for positive values."""
    low = math.floor(math.log2(min(values)))
    high = max(math.ceil(math.log2(max(values))), low + 1)
    stride = math.ceil((high - low) / 7)
    ticks = [2.0**power for power in range(low, high + stride, stride)]
    return Axis([(tick, f"{tick:.4g}{unit}") for tick in ticks], logarithmic=True)


class Plot:
    """A gridded frame that fills the width it is given."""

    def __init__(self, x: Axis, y: Axis, height: int, description: str) -> None:
        self._x, self._y = x, y
        self._svg = tag("svg", width="100%", height=height, role="img", aria_label=description)
        self.element = tag("div.plot", self._svg)
        for value, label in y.ticks:
            at = share(1 - y.place(value))
            self._svg.append(tag("line.grid", x1=0, x2="100%", y1=at, y2=at))
            self._svg.append(tag("text", label, x=-10, y=at, dy=4, text_anchor="end"))
        for value, label in x.ticks:
            at = share(x.place(value))
            self._svg.append(tag("line.grid", x1=at, x2=at, y1=0, y2="100%"))
            self._svg.append(tag("text", label, x=at, y="100%", dy=20, text_anchor="middle"))

    def curve(self, points: Sequence[Point], classes: str) -> None:
        # A polyline takes no percentages, so it gets a stretched canvas of its own.
        places = (f"{100 * x:.2f},{100 * y:.2f}" for x, y in map(self._place, points))
        line = tag(f"polyline.{classes}", points=" ".join(places))
        self._svg.append(tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none"))

    def pin(self, point: Point, drawing: Element) -> None:
        """Put a drawing's origin at the point, without stretching it."""
        x, y = self._place(point)
        self._svg.append(tag("svg", drawing, x=share(x), y=share(y)))

    def _place(self, point: Point) -> Point:
        return self._x.place(point[0]), 1 - self._y.place(point[1])

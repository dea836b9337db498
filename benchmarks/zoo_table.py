"""Sets the zoo's results side by side and against their targets, as Markdown.

The contenders train at one global batch, so their steps are compared by time. Each figure is the
median of those that the rounds give.
"""

from __future__ import annotations

import math
import operator
import statistics
from typing import Any, Callable, Iterator, Mapping, Sequence

from line_ups import LIMIT, ONE_TUNED

from din_parallel.bench.contenders import PLAIN

# A model has `runs`, as in the `results.json` of `bench`, and explain's `estimate`.
Model = Mapping[str, Any]

FIXED_SHARES, AUTO_SHARES = "fixed shares", "auto shares"

_SPLITS = (FIXED_SHARES, AUTO_SHARES)
_BASES = (PLAIN, ONE_TUNED, LIMIT)
_PARTS = ("input", "compute", "communication")
_LONG_STEP_SECONDS = 0.020
_HEADINGS = (
    "Model",
    "Plain step, ms",
    "Fixed shares against plain / one tuned core / the limit",
    "Auto against plain / one tuned core / the limit",
    "Warm-up against plain, fixed / auto",
    "Input / compute / communication with fixed shares, ms",
    "Estimate of `explain`, and its error",
)


def summary(models: Mapping[str, Model]) -> str:
    lines = _table(_HEADINGS, [_row(name, model) for name, model in models.items()])
    lines += ["", *_table(("Measure", "Target", "Measured"), list(_targets(models)))]
    failures = [
        f"- {name}, {run['name']}: {run['error'].splitlines()[0]}"
        for name, model in models.items()
        for run in model["runs"]
        if run["error"]
    ]
    if failures:
        lines += ["", "These runs failed:", "", *failures]
    return "\n".join(lines) + "\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def _row(name: str, model: Model) -> list[str]:
    parts = _run(model, FIXED_SHARES).get("seconds") or {}
    estimate, gain = model["estimate"], _gain(model, FIXED_SHARES, ONE_TUNED)
    error = f", {estimate / gain - 1:+.0%}" if estimate and gain else ""
    return [
        name,
        _milliseconds(_run(model, PLAIN).get("seconds_per_step")),
        *(" / ".join(_times(_gain(model, ours, base)) for base in _BASES) for ours in _SPLITS),
        " / ".join(_times(_warm_up(model, ours)) for ours in _SPLITS),
        " / ".join(_milliseconds(parts.get(part)) for part in _PARTS),
        _times(estimate) + error if estimate else "",
    ]


def _targets(models: Mapping[str, Model]) -> Iterator[Sequence[str]]:
    def row(
        measure: str,
        target: float,
        figure: float | None,
        among: Sequence[str],
        contender: str,
        note: str = "",
        at_most: bool = False,
        unit: str = "x",
    ) -> list[str]:
        """A run of ours that failed misses the target, whatever the other models gave."""
        failed = [name for name in among if _run(models.get(name, {}), contender).get("error")]
        if failed:
            cell = f"{', '.join(failed)} failed, missed"
        elif figure is None:
            cell = "not measured"
        else:
            is_missed = figure > target if at_most else figure < target
            cell = f"{figure:.2f}{unit}{f' ({note})' * bool(note)}{', missed' * is_missed}"
        return [measure, f"{target}{unit}{' at most' * at_most}", cell]

    def each(figure: Callable[[Model], float | None], among: Sequence[str]) -> dict[str, float]:
        found = {name: figure(models[name]) for name in among}
        return {name: value for name, value in found.items() if value is not None}

    names = list(models)
    gains = each(lambda model: _gain(model, AUTO_SHARES, PLAIN), names)
    worst = min(gains, key=gains.__getitem__, default="")
    measure = "The worst model against plain, default options"
    yield row(measure, 0.97, gains.get(worst), names, AUTO_SHARES, f"{worst}, of {len(gains)}")

    steps = each(lambda model: _run(model, ONE_TUNED).get("seconds_per_step"), names)
    long = [name for name, seconds in steps.items() if seconds > _LONG_STEP_SECONDS]
    gains = each(lambda model: _gain(model, FIXED_SHARES, ONE_TUNED), long)
    measure = "Geometric mean against one tuned core, where its step is over 20 ms, fixed shares"
    yield row(measure, 1.65, _geometric_mean(gains), long, FIXED_SHARES, f"of {len(gains)}")

    added = _by_round(models.get("tiny", {}), FIXED_SHARES, LIMIT, _step_seconds, operator.sub)
    measure = "Time added to the limit's step of tiny, fixed shares"
    yield row(measure, 0.3, added and added * 1e3, ["tiny"], FIXED_SHARES, at_most=True, unit=" ms")

    for name, base, measure, target in (
        ("decode", ONE_TUNED, "decode against one tuned core, fixed shares", 1.75),
        ("lists", PLAIN, "lists against plain, fixed shares", 2.0),
        ("table", ONE_TUNED, "table against one tuned core, fixed shares", 1.7),
        ("dense", PLAIN, "dense against plain, fixed shares", 1.0),
        ("ngcf", ONE_TUNED, "ngcf against one tuned core, fixed shares", 1.4),
    ):
        gain = _gain(models.get(name, {}), FIXED_SHARES, base)
        yield row(measure, target, gain, [name], FIXED_SHARES)

    warm_ups = each(lambda model: _warm_up(model, AUTO_SHARES), names)
    measure = "Geometric mean of the warm-up against plain, default options"
    mean, note = _geometric_mean(warm_ups), f"of {len(warm_ups)}"
    yield row(measure, 1.25, mean, names, AUTO_SHARES, note, at_most=True)


def _run(model: Model, name: str) -> Mapping[str, Any]:
    return next((run for run in model.get("runs", ()) if run["name"] == name), {})


def _by_round(
    model: Model,
    first: str,
    second: str,
    figure: Callable[[Mapping[str, Any]], float],
    compare: Callable[[float, float], float],
) -> float | None:
    firsts, seconds = (
        {repeat["round"]: figure(repeat) for repeat in _run(model, name).get("repeats", ())}
        for name in (first, second)
    )
    found = [compare(firsts[number], seconds[number]) for number in firsts if number in seconds]
    return statistics.median(found) if found else None


def _step_seconds(repeat: Mapping[str, Any]) -> float:
    return repeat["seconds"] / repeat["steps"]


def _gain(model: Model, ours: str, base: str) -> float | None:
    return _by_round(model, base, ours, _step_seconds, operator.truediv)


def _warm_up(model: Model, ours: str) -> float | None:
    return _by_round(model, ours, PLAIN, operator.itemgetter("warmup_seconds"), operator.truediv)


def _geometric_mean(figures: Mapping[str, float]) -> float | None:
    return math.exp(statistics.mean(map(math.log, figures.values()))) if figures else None


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"

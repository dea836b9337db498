"""The report as one HTML file that runs no script and asks for nothing."""

import base64
import hashlib
from typing import Iterable, List, Optional
from xml.etree.ElementTree import Element, tostring

from din_parallel.bench.reports import bars, prose, runs, tables
from din_parallel.bench.reports.loss_chart import loss
from din_parallel.bench.reports.markup import run_name, tag
from din_parallel.bench.reports.scaling_chart import scaling
from din_parallel.bench.reports.style import STYLE
from din_parallel.bench.reports.wording import visible_lines

_THROUGHPUT = "Rows a second; longer is better. A whisker spans the lowest and highest repeat."
_SCALING = (
    "Both axes are logarithmic. A hollow point was projected, or measured with more ranks than "
    "devices."
)
_EFFICIENCY = "The speed-up over one tuned device, divided by the ranks."


def page(results: dict) -> str:
    sections = [
        _section("Where the gain comes from", _gains(results)),
        _section("Results", _results(results), prose.columns(results)),
        _section("Throughput", bars.throughput(results), _THROUGHPUT),
        _section("Speed-up over one tuned device", scaling(results) + _models(results), _SCALING),
        _section("Efficiency", bars.efficiency(results), _EFFICIENCY),
        _section("Where a step's time goes", bars.step_time(results), prose.STEP),
        _section("Loss against wall time", loss(results), prose.LOSS),
        _section("Peak memory", bars.memory(results), prose.MEMORY),
        _section("Failures", _listings(filter(runs.failed, results["runs"]), "error")),
        _section("Commands", _listings(runs.having(results, "command"), "command")),
        _section("Method", [tag("p", prose.method(results)), _facts(results)]),
    ]
    body = tag("body", tag("main", _opening(results), *sections))
    document = tag("html", _head(results), body, lang="en")
    return f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n"


def _head(results: dict) -> Element:
    digest = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    style = tag("style")
    style.text = STYLE
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", ": ".join(filter(None, (prose.HEADING, results.get("title"))))),
        style,
    )


def _opening(results: dict) -> Element:
    headline, *verdict = prose.verdict(results)
    notes = [tag("li", note) for note in prose.notes(results)]
    return tag(
        "header",
        tag("p.about", tag("b", prose.HEADING), " ", tag("span", results.get("created"))),
        tag("h1", headline),
        *(tag("p.verdict", sentence) for sentence in verdict),
        tag("ul.notes", *notes) if notes else None,
        tag("p.subject", tag("code", results["title"])) if results.get("title") else None,
    )


def _section(heading: str, content: List[Element], caption: str = "") -> Optional[Element]:
    if not content:
        return None
    explanation = tag("p.caption", caption) if caption else None
    return tag("section", tag("h2", heading), explanation, *content)


def _gains(results: dict) -> List[Element]:
    cards = [
        tag(
            "div.gain",
            tag("h3", name.text),
            tag("p", tag("strong", gain.text), " ", tag("small", gain.aside)),
            tag("p.caption", meaning.text),
        )
        for name, meaning, gain in tables.gains(results).rows
    ]
    return [tag("div.gains", *cards)] if cards else []


def _results(results: dict) -> List[Element]:
    table = tables.main(results)
    rows = []
    for run, (_, *figures) in zip(results["runs"], table.rows):
        cells = (
            tag("td", cell.text, " ", tag("small", cell.aside), data_label=label)
            for label, cell in zip(table.header[1:], figures)
        )
        rows.append(tag("tr", tag("th", run_name(run), scope="row"), *cells))
    header = tag("tr", *(tag("th", label, scope="col") for label in table.header))
    return [tag("table", tag("thead", header), tag("tbody", *rows))] if rows else []


def _models(results: dict) -> List[Element]:
    return [
        tag("p.model", tag("b", f"Projection for {name.text}: {points}."), " ", model.text)
        for name, model, points in tables.projections(results).rows
    ]


def _listings(chosen: Iterable[dict], key: str) -> List[Element]:
    listings = []
    for run in chosen:
        text = tag("pre")
        text.text = visible_lines(run.get(key) or prose.NO_ERROR).rstrip()
        log = tag("small", f"Log: {run['log']}") if run.get("log") else None
        listings.append(tag(f"div.listing.{key}", tag("h3", run_name(run), " ", log), text))
    return listings


def _facts(results: dict) -> Element:
    columns = []
    for heading, key in tables.FACTS:
        rows = tables.facts(results, key).rows
        terms = [tag(name, cell.text) for row in rows for name, cell in zip(("dt", "dd"), row)]
        if terms:
            columns.append(tag("div", tag("h3", heading), tag("dl", *terms)))
    return tag("div.facts", *columns)

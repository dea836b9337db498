"""The report as Markdown, with tables where the page has charts."""

import html
import re
from typing import Iterable, List

from din_parallel.bench.reports import prose, runs, tables
from din_parallel.bench.reports.wording import visible, visible_lines

# The last four make bare addresses into links; an underscore inside a word is harmless.
_INLINE = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.|(?<=WWW)\.")
_LIST_MARKER = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+](?=[- ]))")


def markdown(results: dict) -> str:
    headline, *verdict = prose.verdict(results)
    blocks = [f"# {prose.HEADING}", f"**{_text(headline)}**", *map(_text, verdict)]
    blocks.append("\n".join(f"- {_text(note)}" for note in prose.notes(results)))
    about = (results.get("title"), results.get("created"))
    blocks.append(_text(", ".join(filter(None, about))))
    blocks += _section("Where the gain comes from", tables.gains(results))
    blocks += _section("Results", tables.main(results), prose.columns(results))
    blocks += _section("Projections", tables.projections(results))
    blocks += _section("Where a step's time goes", tables.steps(results), prose.STEP)
    blocks += _section("Loss against wall time", tables.losses(results), prose.LOSS)
    blocks += _section("Peak memory", tables.memory(results), prose.MEMORY)
    blocks += _listings("Failures", filter(runs.failed, results["runs"]), "error")
    blocks += _listings("Commands", runs.having(results, "command"), "command")
    blocks += ["## Method", prose.method(results)]
    for heading, key in tables.FACTS:
        blocks += _section(heading, tables.facts(results, key))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    escaped = _INLINE.sub(r"\\\g<0>", visible(text).strip())
    return _LIST_MARKER.sub(r"\1\\\2", html.escape(escaped, quote=False))


def _section(heading: str, table: tables.Table, caption: str = "") -> List[str]:
    if not table.rows:
        return []
    rule = ["---" if i < table.words else "---:" for i in range(len(table.header))]
    rows = [table.header, rule, *([_text(str(cell)) for cell in row] for row in table.rows)]
    return [f"## {heading}", "\n".join(f"| {' | '.join(row)} |" for row in rows), caption]


def _listings(heading: str, chosen: Iterable[dict], key: str) -> List[str]:
    blocks = []
    for run in chosen:
        blocks += [f"### {_text(run['name'])}", _fenced(run.get(key) or prose.NO_ERROR)]
        if run.get("log"):
            blocks.append(f"Log: {_text(run['log'])}")
    return [f"## {heading}", *blocks] if blocks else []


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{visible_lines(text).rstrip()}\n{fence}"

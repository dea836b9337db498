"""Fills the templates of `report.md` and `report.html`."""

import base64
import hashlib
import html
import re
from pathlib import Path
from typing import Dict

from din_parallel.bench.reports import runs, tables
from din_parallel.bench.reports.results_file import save
from din_parallel.errors import say
from din_parallel.terminal import visible

_TEMPLATES = Path(__file__).with_name("templates")
_HOW_TO_GET_CHARTS = (
    "The charts need matplotlib. Install it with `pip install matplotlib numpy==VERSION`, naming "
    "the NumPy that you have so that pip keeps it. Then run `din-parallel bench report DIR`."
)
# The last four make bare addresses into links; an underscore inside a word is harmless.
_INLINE = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.|(?<=WWW)\.")
_LIST_MARKER = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+](?=[- ]))")


def write_reports(results: dict, directory: Path) -> None:
    """Write or replace `report.md`, and a `report.html` that runs no script and loads nothing."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(_TEMPLATES)),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(line=visible, lines=_visible_lines, md=_markdown, fenced=_fenced)
    environment.globals.update(results=results, runs=runs, tables=tables)
    save(directory / "report.md", environment.get_template("report.md").render())
    style = (_TEMPLATES / "report.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    charts: Dict[str, str] = {}
    advice = ""
    try:
        from din_parallel.bench.reports.charts import draw
    except ImportError as error:
        advice = _HOW_TO_GET_CHARTS
        say(f"report.html has no charts ({error}). {advice}")
    else:
        charts = {name: base64.b64encode(svg).decode() for name, svg in draw(results).items()}
    page = environment.get_template("report.html")
    text = page.render(style=style, style_digest=digest, charts=charts, advice=advice)
    save(directory / "report.html", text)


def _visible_lines(text: str) -> str:
    return "\n".join(visible(line.expandtabs()) for line in re.split(r"\r?\n", text)).rstrip()


def _markdown(text: object) -> str:
    escaped = _INLINE.sub(r"\\\g<0>", visible(str(text)).strip())
    return _LIST_MARKER.sub(r"\1\\\2", html.escape(escaped, quote=False))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{_visible_lines(text)}\n{fence}"

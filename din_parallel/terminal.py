"""Lays out tables for a terminal or a pipe, and keeps users' text from controlling either.

rich is imported on first use, so that importing this module costs a rank nothing.
"""

import io
import re
import sys
from typing import TYPE_CHECKING, Iterable, Optional, Sequence

if TYPE_CHECKING:
    from rich.console import Console

# Controls move a terminal's cursor; direction overrides reorder the figures that follow a name.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
# In rich's notation, a rule under the header and no other line. ASCII suits every locale.
_HEADER_RULE = "    \n    \n -  \n    \n    \n    \n    \n    \n"


def visible(text: str) -> str:
    r"""Return the text as one line, with controls and undecodable bytes written out.

    >>> print(visible("a\nb\x1b[2J"))
    a\nb\x1b[2J
    """
    text = _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text)
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Return an aligned table. The first `text_columns` are flush left, and the rest flush right.

    Each row is one line however long, so that no name or figure is lost in a pipe or a log.
    Cells are plain text: rich's markup means nothing in them.

    >>> print(table(["Run", "Rows/s"], [["[b]plain", "800"], ["split", "1,600"]]))
    Run       Rows/s
    --------- ------
    [b]plain     800
    split      1,600
    """
    from rich.box import Box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    layout = Table(
        box=Box(_HEADER_RULE, ascii=True), show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
    )
    for number, title in enumerate(header):
        layout.add_column(
            Text(visible(title)), justify="left" if number < text_columns else "right"
        )
    for row in rows:
        layout.add_row(*(Text(visible(cell)) for cell in row))
    output = io.StringIO()
    # With a height too, rich ignores the real terminal's size.
    console = Console(
        file=output, width=sys.maxsize, height=1, color_system=None, force_jupyter=False
    )
    console.print(layout)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def live_console() -> Optional["Console"]:
    """Return a console on the standard error, if that is a terminal that can be redrawn."""
    if not sys.stderr.isatty():
        return None
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return console if console.is_interactive else None

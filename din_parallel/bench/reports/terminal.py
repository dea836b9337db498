"""Results as plain, aligned text."""

import textwrap
import unicodedata
from typing import List

from din_parallel.bench.reports import prose, tables
from din_parallel.bench.reports.wording import visible

_LINE = 100
_WIDEST_NAME = 36


def summary(results: dict) -> str:
    """The verdict, its notes and the main table."""
    blocks = [
        [wrapped(sentence) for sentence in results.get("verdict") or []],
        [wrapped(f"Note: {note}") for note in prose.notes(results)],
        aligned(tables.main(results, every_range=False)),
    ]
    return joined(blocks)


def joined(blocks: List[List[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def wrapped(sentence: str) -> str:
    return textwrap.fill(
        visible(sentence),
        _LINE,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def aligned(table: tables.Table) -> List[str]:
    """The table's lines. A long name gets a line of its own, so that the figures stay in view."""
    if not table.rows:
        return []
    rows: List[List[str]] = [list(table.header)]
    for cells in table.rows:
        row = [visible(str(cell)) for cell in cells]
        rows += [row[:1], ["", *row[1:]]] if _width(row[0]) > _WIDEST_NAME else [row]
    widths = [max(map(_width, column)) for column in zip(*(row for row in rows if len(row) > 1))]
    rows.insert(1, ["-" * width for width in widths])

    def padded(text: str, column: int) -> str:
        gap = " " * (widths[column] - _width(text))
        return text + gap if column < table.words else gap + text

    return ["  ".join(padded(text, i) for i, text in enumerate(row)).rstrip() for row in rows]


def _width(text: str) -> int:
    """Terminal columns: two for a Chinese character, none for an accent."""
    return sum(
        2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1
        for letter in text
        if unicodedata.category(letter) not in ("Mn", "Me", "Cf")
    )

"""How figures and the user's own text are spelt in every report."""

import math
import re
from typing import Callable, Optional

Spelling = Callable[[Optional[float]], str]

MISSING = "-"

# Controls move a terminal's cursor; direction overrides reorder the figures that follow a name.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    r"""One line, with each control character written out, as in `\n` or `\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found.group())[1:-1], text)


def visible_lines(text: str) -> str:
    """Like `visible`, for text whose line breaks matter."""
    return "\n".join(visible(line.expandtabs()) for line in re.split(r"\r?\n", text))


def encodable(text: str) -> str:
    """The text with undecodable bytes of a command line written out."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def number(value: Optional[float]) -> str:
    """At least three significant digits: `12,345`, `12.3`, `0.0123`."""
    if value is None:
        return MISSING
    size = abs(value)
    if size == 0:
        return "0"
    if not 1e-4 <= size < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(size)))}f}"


def count(value: Optional[float]) -> str:
    whole = value is not None and abs(value) < 1e9 and value == int(value)
    return f"{value:,.0f}" if whole else number(value)


def ratio(value: Optional[float]) -> str:
    if value is None:
        return MISSING
    return f"{value:.2f}x" if 0.1 <= value < 100 else f"{number(value)}x"


def percent(value: Optional[float]) -> str:
    return MISSING if value is None else f"{value:.0%}"


def duration(seconds: Optional[float]) -> str:
    if seconds is None:
        return MISSING
    return f"{number(seconds * 1000)} ms" if seconds < 1 else f"{number(seconds)} s"


def size(amount: Optional[float]) -> str:
    if amount is None:
        return MISSING
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if amount >= 1024**power:
            return f"{number(amount / 1024**power)} {unit}"
    return f"{count(amount)} B"


def between(low: Optional[float], high: Optional[float], spell: Spelling) -> str:
    """A range, or nothing where there is none, as after a single repeat."""
    if low is None or high is None or low == high:
        return ""
    return f"{spell(low)}-{spell(high)}"

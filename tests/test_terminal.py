"""Tables keep every name and figure, as text."""

import doctest
import subprocess
import sys

import pytest

from din_parallel import terminal

pytestmark = pytest.mark.every_stack


def test_the_examples_hold():
    outcome = doctest.testmod(terminal)

    assert (outcome.attempted, outcome.failed) == (2, 0)


@pytest.mark.parametrize("kind", ["dumb", "xterm-256color"])
def test_nothing_is_cut_wrapped_or_coloured_on_a_narrow_terminal(monkeypatch, kind):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": kind}.items():
        monkeypatch.setenv(name, value)
    name = " ".join(["long"] * 100)

    header, _, row = terminal.table(["Run", "Rows/s"], [[name, "1,234,567"]]).splitlines()

    assert header.split() == ["Run", "Rows/s"] and row == f"{name}  1,234,567"


def test_markup_stays_text_and_wide_characters_line_up():
    names = ["[/red] :smile:", "模型", "e\u0301", "\x1b[2J\u202e", "caf\udce9"]

    _, _, *rows = terminal.table(["[bold]", "N"], [[name, "1"] for name in names]).splitlines()

    assert rows == [
        "[/red] :smile:  1",
        "模型            1",
        "e\u0301               1",
        r"\x1b[2J\u202e   1",
        r"caf\udce9       1",
    ]


def test_importing_it_does_not_import_rich():
    code = "import sys, din_parallel.terminal; print('rich' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"

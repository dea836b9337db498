"""Atomic writes, and the paths that users may name for a report."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import launching
import pytest

from din_parallel.files import write_atomically, write_output

pytestmark = pytest.mark.every_stack
either_way = pytest.mark.parametrize("write", [write_atomically, write_output])


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@either_way
def test_a_reader_keeps_the_old_text_and_the_file_its_mode(tmp_path, write):
    path = launching.write(tmp_path / "report", "old")
    path.chmod(0o600)
    with path.open() as reader:
        write(path, "new é \udce9")

        assert reader.read() == "old"
    assert path.read_bytes() == "new é ?".encode()
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_only_the_old_file(tmp_path, monkeypatch):
    path = launching.write(tmp_path / "state", "old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")

    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@either_way
def test_a_missing_directory_is_an_error(tmp_path, write):
    with pytest.raises(FileNotFoundError):
        write(tmp_path / "absent/report", "text")


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")

    write_output(tmp_path / "link", "text")

    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "text"


def test_a_mounted_file_is_written_in_place(tmp_path, monkeypatch):
    path = launching.write(tmp_path / "termination-log", "old")
    monkeypatch.setattr(Path, "replace", failing(errno.EBUSY))

    write_output(path, "new")

    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "new")]


def test_a_pipe_is_not_opened_to_be_emptied(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)

    write_output(pipe, "")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.read_text)
        write_output(pipe, "text")

        assert reading.result(30) == "text"
    assert pipe.is_fifo()


def test_standard_output_keeps_what_was_printed_to_its_file():
    code = (
        "import pathlib; from din_parallel.files import write_output; print('before'); "
        "write_output(pathlib.Path('/dev/stdout'), 'report\\n'); print('after')"
    )

    outcome = launching.execute([sys.executable, "-c", code])

    assert outcome.succeeded().stdout == "before\nreport\nafter\n"

"""Queue files as people write them, and their mistakes."""

import pytest

from din_parallel.errors import UsageError
from din_parallel.queue import sweep

SWEEP = """\
jobs:
  - &base
    name: größe-{lr}   # a comment
    command: [python, "--lr={lr}", "{dir}", "{wide}", no, 010, '{"a": 1}', "{{lr}}", "$HOME", ""]
    grid: {lr: [1e-3, 0.10], wide: ["../x {lr}"]}
    slices: 3
  - <<: *base
    name: other
    grid: {lr: 1, wide: y}
    devices: "2"
"""


def read(tmp_path, content):
    (tmp_path / "jobs.yaml").write_bytes(content)
    return sweep.read(str(tmp_path / "jobs.yaml"))


@pytest.mark.parametrize(
    "content",
    [SWEEP.encode(), SWEEP.replace("\n", "\r\n").encode("utf-8-sig"), SWEEP.encode("utf-16")],
)
def test_values_stay_as_typed(tmp_path, content):
    first, second, third = read(tmp_path, content)

    assert first.command("/d") == [
        *("python", "--lr=1e-3", "/d", "../x {lr}", "no", "010", '{"a": 1}', "{lr}", "$HOME", "")
    ]
    assert second.name == "größe-0.10-wide.._x {lr}"
    assert (third.name, third.slices, third.devices, third.retries) == ("other-lr1-widey", 3, 2, 0)


@pytest.mark.parametrize(
    "fields, line, complaint",
    [
        ("name: b\ncommand: [a]\nslice: 2", 5, "Did you mean `slices`"),
        ("name: b\ncommand: [a]\nname: c", 5, "given twice"),
        ("name: b\ncommand: python a.py", 4, "must be a list"),
        ("name: b\ncommand: [a, {dir}]", 4, "Quote it"),
        ("name: b\ncommand: [a, '{rate}']", 4, "{rate} is not in the grid"),
        ("name: b\ncommand: [a]\ngrid: {lr: [1, 2]}", 5, "does not use {lr}"),
        ("name: b\ncommand: ['{lr}']\ngrid: {lr: []}", 5, "one or more"),
        ("name: b\ncommand: ['{lr}']\ngrid: {lr: [1, 1]}", 3, "is taken"),
        ("name: b\ncommand: [a]\nslices: 0", 5, "1 or more"),
        ("name: b\ncommand: [a]\nretries: 1.5", 5, "whole number"),
        ('name: b\ncommand: ["a\\0"]', 4, "cannot be given"),
        ("name: A\ncommand: [a]", 3, "taken by a job of line 2"),
        ("name: ../b\ncommand: [a]", 3, "cannot name a directory"),
        ("name: '{x}'\ncommand: ['{x}']\ngrid: {x: [..]}", 3, "cannot name a directory"),
        ("name: b\ncommand: [a, --sizes=64,32]", 4, "reads --sizes=64,32 as two words"),
        ("name: b\ncommand: [a, 'b]\nslices: 2", 5, "quoted scalar from line 4"),
        ("&b\nname: b\n<<: [*b]", 5, "includes itself"),
        ("name: 模型模型模型模型模型\ncommand: [\x1b]", 4, "control character"),
        ("name: b", 3, "has no `command`"),
        ("name: b\ncommand: [a, --lr={lr}]", 4, "not YAML"),
        ("name: caf\udce9\ncommand: [a]", 3, "Save it as UTF-8"),
    ],
)
def test_mistake_is_reported_with_its_line(tmp_path, fields, line, complaint):
    text = "jobs:\n  - {name: a, command: [a]}\n  - " + fields.replace("\n", "\n    ")

    with pytest.raises(UsageError, match=f"line {line}: ") as failure:
        read(tmp_path, text.encode(errors="surrogateescape"))

    assert complaint in str(failure.value)


def test_jobs_share_what_stands_under_anchors(tmp_path):
    text = "anchors: [&base {command: [a,b], slices: 2}]\njobs: [{name: a, <<: *base}]"

    (job,) = read(tmp_path, text.encode())

    assert (job.template, job.slices) == (["a", "b"], 2)


def test_escape_that_is_no_character_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no character"):
        read(tmp_path, rb'jobs: [{name: "\U99999999", command: [a]}]')


def test_huge_grid_is_refused_without_being_expanded(tmp_path):
    grid = {key: list(range(10)) for key in "abcdefghijkl"}

    with pytest.raises(UsageError, match=r"1,000,000,000,000 more job.*1,000 in all"):
        read(tmp_path, f"jobs: [{{name: a, command: [a], grid: {grid}}}]".encode())

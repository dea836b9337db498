"""Queue files as people write them, and their mistakes."""

import json

import pytest

from din_parallel.errors import UsageError
from din_parallel.queue import sweep

pytestmark = pytest.mark.every_stack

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
        ("name: b\ncommand: [a]\nenv: {A: '{a}'}\ngrid: {a: 1, b: [1, 2]}", 6, "does not use {b}"),
        ("name: b\ncommand: [a]\nworkdir: '{a}'\ngrid: {a: [x, ./x/]}", 6, "all 2 jobs"),
        ("name: b\ncommand: [a]\nworkdir: '{a}'", 5, "{a} is not in the grid"),
        ("name: b\ncommand: [a]\nenv: {A: '${a}'}\ngrid: {a: 1}", 5, "could mean two things"),
        ("name: b\ncommand: [a]\nenv: [A=1]", 5, "`env` must have the form `key: value`"),
        ("name: b\ncommand: [a]\nenv: {A=1}", 5, "'A=1' cannot name a variable"),
        ("name: b\ncommand: [a]\nenv: {CUDA_VISIBLE_DEVICES: 0}", 5, "the queue itself sets"),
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
        ("name: b\n\tcommand: [a]", 4, r"'\tcommand: [a]' is not YAML"),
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
    with pytest.raises(UsageError, match=r"line 1: .*invalid Unicode character"):
        read(tmp_path, rb'jobs: [{name: "\U99999999", command: [a]}]')


def test_huge_grid_is_refused_without_being_expanded(tmp_path):
    grid = {key: list(range(10)) for key in "abcdefghijkl"}

    with pytest.raises(UsageError, match=r"1,000,000,000,000 more job.*1,000 in all"):
        read(tmp_path, f"jobs: [{{name: a, command: [a], grid: {grid}}}]".encode())


def test_the_first_of_several_merged_mappings_wins(tmp_path):
    text = """
anchors: [&a {x: 1, y: 2}, &b {z: 3, x: 4}]
jobs: [{name: n, command: ["{x}{y}{z}"], grid: {<<: [*a, *b], y: 5}}]
"""

    (job,) = read(tmp_path, text.encode())

    assert (job.name, job.signature) == ("n-z3-x1-y5", ["153"])


def repeated(form, first, times, levels):
    """Anchors of which each holds the one before so many times. The last is `top`."""
    lines = ["anchors:", f"- &n0 {first}"]
    for level in range(1, levels + 1):
        name = "top" if level == levels else f"n{level}"
        lines.append(f"- &{name} " + form % ", ".join([f"*n{level - 1}"] * times))
    return "\n".join([*lines, ""])


def one_job(**fields):
    fields = {"name": "a", "command": "[a]", **fields}
    return "jobs:\n" + "".join(
        f"{'  ' if n else '- '}{key}: {value}\n" for n, (key, value) in enumerate(fields.items())
    )


MERGES, LISTS = repeated("{<<: [%s]}", "{slices: 1}", 8, 10), repeated("[%s]", "a", 8, 10)
THOUSAND = {"x": list(range(1000))}
KEYS = {f"k{n}": [0, 1] for n in range(5000)}
TOO_LARGE, TOO_DEEP = "1,000,000 values or 20,000,000 char", "300 levels"
TOO_LONG = "1,000,000 words or 20,000,000 char"
EXCESSES = {
    "merges in a job": (MERGES + one_job(**{"<<": "*top"}), TOO_LARGE),
    "merges in a grid": (MERGES + one_job(grid="*top"), TOO_LARGE),
    "merges in the file": (MERGES + "<<: *top", TOO_LARGE),
    "merges of nothing": (repeated("{<<: [%s]}", "{}", 8, 10) + one_job(grid="*top"), TOO_LARGE),
    "lists in a command": (LISTS + one_job(command="*top"), TOO_LARGE),
    "lists as a key": (LISTS + one_job(**{"*top ": "a"}), TOO_LARGE),
    "a long word, often": (repeated("[%s]", "a" * 10000, 2400, 1) + one_job(), TOO_LARGE),
    "many values": (one_job(command="[" + "a," * 1000000 + "]"), TOO_LARGE),
    "a list in itself": (one_job(command="&c [a, *c]"), "includes itself"),
    "the file in itself": ("&f {jobs: [{<<: *f}]}", "includes itself"),
    "a chain of merges": (repeated("{<<: %s}", "{}", 1, 3000) + one_job(grid="*top"), TOO_DEEP),
    "brackets": ("[" * 500000, f"{TOO_DEEP}|maximum nesting depth"),
    "dashes": ("- " * 500000, TOO_DEEP),
    "brackets after closing ones": ("]" * 100000 + "[" * 500000, "not YAML"),
    "directives": ("".join(f"%TAG !t{n}! x\n" for n in range(60000)) + "---", "remove %TAG"),
    "a long tag, often": (f"%TAG ! {'x' * 100000}\n--- [{'!a b, ' * 1000}]", TOO_LARGE),
    "bytes": ("#" * 17000000, "16 MiB"),
    "keys of a grid": (one_job(grid=json.dumps(KEYS)), "countless more job"),
    "words by a grid": (one_job(command=["{x}"] * 600, grid=THOUSAND), TOO_LONG),
    "placeholders": (one_job(command=["{x}" * 10000], grid={"x": "v" * 100000}), TOO_LONG),
    "in a name": (one_job(name=repr("{x}" * 1000), command=["{x}"], grid=THOUSAND), TOO_LONG),
}


@pytest.mark.parametrize("kind", EXCESSES)
def test_file_past_a_limit_is_refused_with_that_limit(tmp_path, kind):
    text, limit = EXCESSES[kind]

    with pytest.raises(UsageError, match=limit):
        read(tmp_path, text.encode())


def test_a_thousand_jobs_may_each_spell_out_a_long_command(tmp_path):
    words = [f"--flag{n}=value" for n in range(100)]
    jobs = "".join(f"- {{name: job{n}, command: {words}}}\n" for n in range(1000))

    found = read(tmp_path, f"jobs:\n{jobs}".encode())

    assert len(found) == 1000 and found[-1].command("/d") == words


def test_merges_within_the_limits_are_followed(tmp_path):
    for times, levels in ((7, 6), (1, 100)):
        text = repeated("{<<: [%s]}", "{slices: 3}", times, levels) + one_job(**{"<<": "*top"})

        assert read(tmp_path, text.encode())[0].slices == 3


def test_a_thousand_jobs_may_each_merge_a_long_command(tmp_path):
    words = [f"--flag{n}=value" for n in range(300)]
    jobs = "".join(f"- {{<<: *base, name: job{n}}}\n" for n in range(1000))

    found = read(tmp_path, f"anchors: &base {{command: {words}}}\njobs:\n{jobs}".encode())

    assert len(found) == 1000 and found[-1].command("/d") == words

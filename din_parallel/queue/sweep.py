"""Expands a queue file into the jobs that it describes."""

import itertools
import re
import unicodedata
from typing import Container, Dict, Iterator, List, Mapping, NamedTuple, Sequence

from din_parallel.queue.document import Value
from din_parallel.queue.loading import MOST_CHARACTERS, load

FORMAT_VERSION = 1
MOST_JOBS = 1000
# In the names and commands of all the jobs. Each placeholder counts as a word too.
MOST_WORDS = 1_000_000
_BEYOND_COUNTING = 10**18
# Leaves room for a suffix, within a file system's 255.
_LONGEST_NAME_BYTES = 200
_KEYS = ("name", "command", "grid", "slices", "devices", "retries")
_BUILT_IN = ("dir", "name", "devices")
_WORD = r"[^\W\d][\w-]*"
# Other braces, as in JSON, stay as they are. `{{lr}}` gives `{lr}`.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_WORD}\}})\}}|\{{({_WORD})\}}")


class Training(NamedTuple):
    """Describes one job of the queue."""

    name: str
    template: List[str]
    # Its point of the grid.
    values: Dict[str, str]
    # The command with only the grid filled in. It must stay the same while the job is under way.
    signature: List[str]
    slices: int
    devices: int
    retries: int
    line: int

    def command(self, directory: str) -> List[str]:
        known = {**self.values, "dir": directory, "name": self.name, "devices": str(self.devices)}
        return [_filled(word, known) for word in self.template]


class _Allowance:
    """Counts down what a file may still expand to, before that is built."""

    def __init__(self) -> None:
        self._jobs, self._words, self._characters = MOST_JOBS, MOST_WORDS, MOST_CHARACTERS

    def take_jobs(self, entry: Value, grid: Mapping[str, List[str]]) -> int:
        jobs = 1
        for values in grid.values():
            jobs = min(jobs * len(values), _BEYOND_COUNTING)
        self._jobs -= jobs
        if self._jobs < 0:
            count = "countless" if jobs == _BEYOND_COUNTING else f"{jobs:,}"
            entry.fail(f"this makes {count} more job(s), and a file may have {MOST_JOBS:,} in all.")
        return jobs

    def take_text(
        self, entry: Value, jobs: int, templates: Sequence[str], grid: Mapping[str, List[str]]
    ) -> None:
        used = _used(templates)
        # Each value of a key occurs in an equal share of the jobs.
        filled = {key: sum(map(len, values)) * jobs // len(values) for key, values in grid.items()}
        self._words -= jobs * (len(templates) + len(used))
        self._characters -= jobs * sum(map(len, templates)) + sum(filled.get(k, 0) for k in used)
        if min(self._words, self._characters) < 0:
            entry.fail(
                f"with this, the jobs have more than {MOST_WORDS:,} words or "
                f"{MOST_CHARACTERS:,} characters in all."
            )


def read(path: str) -> List[Training]:
    """Return the jobs in the file's order. Raises `UsageError`, with the line of the mistake."""
    document = Value(load(path), path, {})
    top = document.fields("the file", ("jobs", "version", "anchors"))
    if "version" in top and top["version"].count("version", 1) > FORMAT_VERSION:
        top["version"].fail(f"this din-parallel reads up to version {FORMAT_VERSION}: upgrade it.")
    if "jobs" not in top:
        document.fail("the file needs a list of `jobs`.")
    found: Dict[str, Training] = {}
    allowance = _Allowance()
    for entry in top["jobs"].entries("`jobs`", "`- name: ...`"):
        for training in _expand(entry, allowance):
            # Some file systems tell neither cases nor forms of an accent apart.
            key = unicodedata.normalize("NFC", training.name).casefold()
            if key in found:
                entry.fail(
                    f"the name {training.name!r} is taken by a job of line {found[key].line}."
                )
            found[key] = training
    return list(found.values())


def _expand(entry: Value, allowance: _Allowance) -> Iterator[Training]:
    fields = entry.fields("a job", _KEYS)
    for key in ("name", "command"):
        if key not in fields:
            entry.fail(f"this job has no `{key}`.")
    grid = _grid(fields["grid"]) if "grid" in fields else {}
    jobs = allowance.take_jobs(entry, grid)
    words = fields["command"].words("`command`", '[python, train.py, "--lr={lr}"]')
    known = {*grid, *_BUILT_IN}
    template = [_template(word, "a word of the command", known) for word in words]
    for key in grid.keys() - _used(template):
        fields["grid"].fail(f"the command does not use {{{key}}}, so its jobs would be the same.")
    name = _template(fields["name"], "the name", grid)
    named = set(_used([name]))
    name += "".join(f"-{key}{{{key}}}" for key in grid if key not in named)
    allowance.take_text(entry, jobs, [name, *template], grid)
    slices, devices, retries = (
        fields[key].count(f"`{key}`", least) if key in fields else least
        for key, least in (("slices", 1), ("devices", 1), ("retries", 0))
    )
    for point in itertools.product(*grid.values()):
        values = dict(zip(grid, point))
        own_name = _filled(name, {key: value.replace("/", "_") for key, value in values.items()})
        _check_name(own_name, fields["name"])
        kept = {**values, **{key: f"{{{key}}}" for key in _BUILT_IN}}
        signature = [_filled(word, kept) for word in template]
        yield Training(own_name, template, values, signature, slices, devices, retries, entry.line)


def _grid(grid: Value) -> Dict[str, List[str]]:
    axes = {}
    for key, axis in grid.fields("`grid`").items():
        if key in _BUILT_IN or not re.fullmatch(_WORD, key):
            axis.fail(
                f"a grid's key must be a word other than {', '.join(_BUILT_IN)}, not {key!r}."
            )
        values = axis.entries(f"`{key}`", "[0.1, 1.0]") if axis.is_list else [axis]
        axes[key] = [value.text(f"a value of `{key}`") for value in values]
    return axes


def _template(value: Value, what: str, known: Container[str]) -> str:
    text = value.text(what)
    for name in _used([text]):
        if name not in known:
            value.fail(f"{{{name}}} is not in the grid. Write {{{{{name}}}}} for the text itself.")
    return text


def _used(templates: Sequence[str]) -> List[str]:
    return [name for text in templates for _, name in _PLACEHOLDER.findall(text) if name]


def _filled(template: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], template)


def _check_name(name: str, source: Value) -> None:
    is_plain = re.fullmatch(r"(?!\.)[^/\x00-\x1f\x7f-\x9f]+", name)
    if not is_plain or len(name.encode()) > _LONGEST_NAME_BYTES:
        source.fail(
            f"{name[:_LONGEST_NAME_BYTES]!r} cannot name a directory. Use up to "
            f"{_LONGEST_NAME_BYTES} bytes of printable text, with no slash and no dot first."
        )

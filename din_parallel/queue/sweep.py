"""The jobs that a queue file describes."""

import functools
import itertools
import operator
import re
import unicodedata
from typing import Dict, Iterator, List, Mapping, NamedTuple, Sequence

from din_parallel.queue.document import Value

FORMAT_VERSION = 1
MOST_JOBS = 1000
# Leaves room for a suffix, within a file system's 255.
_LONGEST_NAME_BYTES = 200
_KEYS = ("name", "command", "grid", "slices", "devices", "retries")
_BUILT_IN = ("dir", "name", "devices")
_WORD = r"[^\W\d][\w-]*"
# Other braces, as in JSON, stay as they are. `{{lr}}` gives `{lr}`.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_WORD}\}})\}}|\{{({_WORD})\}}")


class Training(NamedTuple):
    """One job of the queue."""

    name: str
    template: List[str]
    # Its point of the grid.
    values: Dict[str, str]
    slices: int
    devices: int
    retries: int
    line: int

    def command(self, directory: str) -> List[str]:
        known = {**self.values, "dir": directory, "name": self.name, "devices": str(self.devices)}
        return [_filled(word, known) for word in self.template]

    @property
    def recipe(self) -> List[str]:
        """What must stay the same while it is under way. The number of devices need not."""
        known = {**self.values, **{name: f"{{{name}}}" for name in _BUILT_IN}}
        return [_filled(word, known) for word in self.template]


def read(path: str) -> List[Training]:
    """Raises `UsageError`, with the line of the mistake."""
    document = Value.read(path)
    top = document.fields("the file", ("jobs", "version", "anchors"))
    if "version" in top and top["version"].count("version", 1) > FORMAT_VERSION:
        top["version"].fail(f"this din-parallel reads up to version {FORMAT_VERSION}: upgrade it.")
    if "jobs" not in top:
        document.fail("the file needs a list of `jobs`.")
    found: Dict[str, Training] = {}
    for entry in top["jobs"].entries("`jobs`", "`- name: ...`"):
        for training in _expand(entry, room=MOST_JOBS - len(found)):
            # Some file systems tell neither cases nor forms of an accent apart.
            key = unicodedata.normalize("NFC", training.name).casefold()
            if key in found:
                entry.fail(
                    f"the name {training.name!r} is taken by a job of line {found[key].line}."
                )
            found[key] = training
    return list(found.values())


def _expand(entry: Value, room: int) -> Iterator[Training]:
    fields = entry.fields("a job", _KEYS)
    for key in ("name", "command"):
        if key not in fields:
            entry.fail(f"this job has no `{key}`.")
    grid = _grid(fields["grid"]) if "grid" in fields else {}
    size = functools.reduce(operator.mul, map(len, grid.values()), 1)
    if size > room:
        entry.fail(f"this makes {size:,} more job(s), and a file may have {MOST_JOBS:,} in all.")
    words = fields["command"].words("`command`", '[python, train.py, "--lr={lr}"]')
    template = [_template(word, "a word of the command", [*grid, *_BUILT_IN]) for word in words]
    for key in grid.keys() - _used(template):
        fields["grid"].fail(f"the command does not use {{{key}}}, so its jobs would be the same.")
    name = _template(fields["name"], "the name", list(grid))
    name += "".join(f"-{key}{{{key}}}" for key in grid if key not in _used([name]))
    slices, devices, retries = (
        fields[key].count(f"`{key}`", least) if key in fields else least
        for key, least in (("slices", 1), ("devices", 1), ("retries", 0))
    )
    for point in itertools.product(*grid.values()):
        values = dict(zip(grid, point))
        own_name = _filled(name, {key: value.replace("/", "_") for key, value in values.items()})
        _check_name(own_name, fields["name"])
        yield Training(own_name, template, values, slices, devices, retries, entry.line)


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


def _template(value: Value, what: str, known: Sequence[str]) -> str:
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
            f"{name!r} cannot name a directory. Use up to {_LONGEST_NAME_BYTES} bytes of printable "
            "text, with no slash and no dot first."
        )

"""Expands a queue file into the jobs that it describes."""

import itertools
import os
import re
import unicodedata
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, Mapping, NamedTuple, Sequence

from din_parallel.queue.document import Fields, Value
from din_parallel.queue.loading import MOST_CHARACTERS, load
from din_parallel.queue.templates import PLAIN, WITH_VARIABLES, WORD
from din_parallel.queue.variables import Variables

FORMAT_VERSION = 1
MOST_JOBS = 1000
# In the names and commands of all the jobs. Each placeholder counts as a word too.
MOST_WORDS = 1_000_000
_BEYOND_COUNTING = 10**18
# Leaves room for a suffix, within a file system's 255.
_LONGEST_NAME_BYTES = 200
_KEYS = ("name", "command", "workdir", "env", "grid", "slices", "devices", "retries")
_BUILT_IN = ("dir", "name", "devices")
# The file's directory, unless a grid has this key.
_HERE = "here"


class Training(NamedTuple):
    """Describes one job of the queue. Its methods take the job's own directory."""

    name: str
    template: List[str]
    workdir_template: str
    variables: Variables
    # Its point of the grid.
    values: Dict[str, str]
    # The directory of the file.
    home: Path
    slices: int
    devices: int
    retries: int
    line: int
    # The command with only the grid filled in, after any directory and variables as `env` takes
    # them. It must stay the same while the job is under way.
    signature: List[str]

    def command(self, directory: str) -> List[str]:
        known = self._known(directory)
        return [PLAIN.filled(word, known) for word in self.template]

    def workdir(self, directory: str) -> Path:
        known, own = self._known(directory), self.environment(directory)
        path = WITH_VARIABLES.filled(self.workdir_template, known, own, os.environ)
        return self.home / os.path.expanduser(path)

    def environment(self, directory: str) -> Dict[str, str]:
        return self.variables.resolved(self._known(directory), os.environ)

    def _known(self, directory: str) -> Dict[str, str]:
        own = {"dir": directory, "name": self.name, "devices": str(self.devices)}
        return {_HERE: str(self.home), **self.values, **own}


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
        self,
        entry: Value,
        jobs: int,
        templates: Sequence[str],
        grid: Mapping[str, List[str]],
        more: int,
    ) -> None:
        """Each job has `more` characters beside the templates."""
        used = PLAIN.keys(templates)
        # Each value of a key occurs in an equal share of the jobs.
        filled = {key: sum(map(len, values)) * jobs // len(values) for key, values in grid.items()}
        self._words -= jobs * (len(templates) + len(used))
        self._characters -= jobs * sum(map(len, templates)) + sum(filled.get(k, 0) for k in used)
        self._characters -= jobs * more
        if min(self._words, self._characters) < 0:
            entry.fail(
                f"with this, the jobs have more than {MOST_WORDS:,} words or "
                f"{MOST_CHARACTERS:,} characters in all."
            )


def read(path: str) -> List[Training]:
    """Return the jobs in the file's order. Raises `UsageError`, with the line of the mistake."""
    document = Value(load(path), path, {})
    top = document.fields("the file", ("jobs", "defaults", "version", "anchors"))
    if "version" in top and top["version"].count("version", 1) > FORMAT_VERSION:
        top["version"].fail(f"this din-parallel reads up to version {FORMAT_VERSION}: upgrade it.")
    if "jobs" not in top:
        document.fail("the file needs a list of `jobs`.")
    found: Dict[str, Training] = {}
    allowance, home = _Allowance(), Path(path).absolute().parent
    defaults = top["defaults"].fields("`defaults`", _KEYS) if "defaults" in top else {}
    for entry in top["jobs"].entries("`jobs`", "`- name: ...`"):
        for training in _expand(entry, defaults, home, allowance):
            # Some file systems tell neither cases nor forms of an accent apart.
            key = unicodedata.normalize("NFC", training.name).casefold()
            if key in found:
                entry.fail(
                    f"the name {training.name!r} is taken by a job of line {found[key].line}."
                )
            found[key] = training
    return list(found.values())


def _expand(
    entry: Value, defaults: Fields, home: Path, allowance: _Allowance
) -> Iterator[Training]:
    own = entry.fields("a job", _KEYS)
    fields = {**defaults, **own}
    for key in ("name", "command"):
        if key not in fields:
            entry.fail(f"this job has no `{key}`.")
    grid = _grid(fields["grid"]) if "grid" in fields else {}
    jobs = allowance.take_jobs(entry, grid)
    words = fields["command"].words("`command`", '[python, train.py, "--lr={lr}"]')
    known = {*grid, *_BUILT_IN, _HERE}
    template = [PLAIN.read(word, "a word of the command", known) for word in words]
    env = Variables([source["env"] for source in (defaults, own) if "env" in source], known, grid)
    env.check_command(words, template)
    workdir, workdir_keys = (
        env.read(fields["workdir"], "`workdir`") if "workdir" in fields else (".", set())
    )
    used = {*PLAIN.keys(template), *env.keys()}
    for key in (key for key in grid if key not in used):
        # A folder that the queue makes is empty, whatever its name.
        if key not in workdir_keys or _is_made(workdir, env, known):
            fields["grid"].fail(
                f"the job does not use {{{key}}} in its `command`, its `env` or a `workdir` "
                "outside {dir}, so each value of it would run the same command."
            )
    name = PLAIN.read(fields["name"], "the name", grid)
    named = set(PLAIN.keys([name]))
    name += "".join(f"-{key}{{{key}}}" for key in grid if key not in named)
    # The size of `env` has the characters of the directory and the values.
    names = [f"{variable}=" for variable, _ in env.entries]
    allowance.take_text(entry, jobs, [name, *template, *names], grid, env.size)
    slices, devices, retries = (
        fields[key].count(f"`{key}`", least) if key in fields else least
        for key, least in (("slices", 1), ("devices", 1), ("retries", 0))
    )
    signatures = []
    for point in itertools.product(*grid.values()):
        values = dict(zip(grid, point))
        own_name = PLAIN.filled(name, {key: text.replace("/", "_") for key, text in values.items()})
        _check_name(own_name, fields["name"])
        signatures.append(_signature(template, workdir, env, values))
        counts = slices, devices, retries, entry.line
        yield Training(own_name, template, workdir, env, values, home, *counts, signatures[-1])
    if jobs > 1 and all(signature == signatures[0] for signature in signatures):
        fields["grid"].fail(f"all {jobs} jobs of this grid would run the same command.")


def _is_made(workdir: str, env: Variables, known: Iterable[str]) -> bool:
    """Return whether it lies in the job's own directory, which the queue makes."""
    kept = _unfilled(known)
    place = os.path.normpath(WITH_VARIABLES.filled(workdir, kept, env.resolved(kept)))
    return place.split(os.sep)[0] == "{dir}"


def _signature(
    command: Sequence[str], workdir: str, env: Variables, values: Mapping[str, str]
) -> List[str]:
    kept = {**_unfilled([*_BUILT_IN, _HERE]), **values}
    own = env.resolved(kept)
    place = os.path.normpath(WITH_VARIABLES.filled(workdir, kept, own))
    settings = [] if place == "." else [f"--chdir={place}"]
    settings += [f"{name}={own[name]}" for name in sorted(own)]
    words = [PLAIN.filled(word, kept) for word in command]
    return ["env", *settings, *words] if settings else words


def _unfilled(keys: Iterable[str]) -> Dict[str, str]:
    """Return values that leave the placeholders of these keys as they are."""
    return {key: f"{{{key}}}" for key in keys}


def _grid(grid: Value) -> Dict[str, List[str]]:
    axes = {}
    for key, axis in grid.fields("`grid`").items():
        if key in _BUILT_IN or not re.fullmatch(WORD, key):
            axis.fail(
                f"a grid's key must be a word other than {', '.join(_BUILT_IN)}, not {key!r}."
            )
        values = axis.entries(f"`{key}`", "[0.1, 1.0]") if axis.is_list else [axis]
        axes[key] = [value.text(f"a value of `{key}`") for value in values]
    return axes


def _check_name(name: str, source: Value) -> None:
    is_plain = re.fullmatch(r"(?!\.)[^/\x00-\x1f\x7f-\x9f]+", name)
    if not is_plain or len(name.encode()) > _LONGEST_NAME_BYTES:
        source.fail(
            f"{name[:_LONGEST_NAME_BYTES]!r} cannot name a directory. Use up to "
            f"{_LONGEST_NAME_BYTES} bytes of printable text, with no slash and no dot first."
        )

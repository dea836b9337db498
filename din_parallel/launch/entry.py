"""Reads the words that name a script, in each of the ways in which its owner may start it.

parse(["python3", "-u", "-m", "nmt.nmt", "--src=vi"]).script == "nmt.nmt"
"""

import getopt
import os
import re
import sys
from typing import Dict, List, Sequence, Tuple

from din_parallel.config import CODE, MODULE, WRAPPER, Job
from din_parallel.errors import UsageError

_PYTHON = re.compile(r"(.*/bin/)?python[\d.]*")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# Python's options, with the variables that have the same effect. A variable also reaches the other
# ranks, and survives each time that the toolkit starts Python again.
_COUNTED = {
    "-B": "PYTHONDONTWRITEBYTECODE",
    "-O": "PYTHONOPTIMIZE",
    "-s": "PYTHONNOUSERSITE",
    "-u": "PYTHONUNBUFFERED",
    "-v": "PYTHONVERBOSE",
}
_EXTENDED = {
    "dev": "PYTHONDEVMODE",
    "faulthandler": "PYTHONFAULTHANDLER",
    "tracemalloc": "PYTHONTRACEMALLOC",
    "utf8": "PYTHONUTF8",
}


def parse(words: Sequence[str]) -> Job:
    """Return the job of a command, with default options. It undoes `Job.command`."""
    first, *rest = words
    if _PYTHON.fullmatch(first):
        return _of_python(first, rest)
    if first in (MODULE, WRAPPER):
        if not rest:
            raise UsageError(f"name a {'module' if first == MODULE else 'program'} after {first}.")
        return Job(rest[0], rest[1:], form=first)
    if ASSIGNMENT.match(first) and rest and not os.path.exists(first):
        raise UsageError(
            f"{first} sets a variable, so put it before din-parallel, or give it to deploy's --env."
        )
    return Job(first, rest)


def _of_python(python: str, words: List[str]) -> Job:
    # One option at a time, since Python's own end at the name of a module.
    own: List[str] = [python]
    while words and words[0].startswith("-") and words[0] not in ("-", "--"):
        options, words = _first_options(words)
        for option, value in options:
            if option in (MODULE, CODE):
                return Job(value, words, form=option, python=tuple(own))
            own.append(option + value)
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] in ([], ["-"]):
        raise UsageError(
            f"name the script after {python}. For an interactive Python, see din_parallel.attach."
        )
    return Job(words[0], words[1:], python=tuple(own))


def _first_options(words: List[str]) -> Tuple[List[Tuple[str, str]], List[str]]:
    """Read a word such as `-uB`, and the next one if that is its value."""
    letters = "".join(option[1] for option in _COUNTED) + "W:X:m:c:"
    for count in (1, 2):
        try:
            options, _ = getopt.getopt(words[:count], letters)
        except getopt.GetoptError:
            continue
        if all(value.partition("=")[0] in _EXTENDED for name, value in options if name == "-X"):
            return options, words[count:]
        break
    known = ", ".join([*_COUNTED, "-W ARG", f"-X {'|'.join(_EXTENDED)}", "-m MODULE", "-c CODE"])
    raise UsageError(
        f"cannot start Python with {words[0]}. Of its options din-parallel takes {known}. "
        f"For any other, put {WRAPPER} before the command."
    )


def python_variables(job: Job) -> Dict[str, str]:
    """Return the variables that stand for the options after `python`. Raises `UsageError`."""
    if not job.python:
        return {}
    python, *options = job.python
    if "/" in python and not _is_beside_this_python(python):
        raise UsageError(
            f"{python} is not din-parallel's own Python, {sys.executable}. Write `python` to use "
            "that, or install din-parallel for the other one."
        )
    variables = {
        name: str(options.count(flag)) for flag, name in _COUNTED.items() if flag in options
    }
    for option in options:
        if option.startswith("-X"):
            name, _, value = option[2:].partition("=")
            variables[_EXTENDED[name]] = value or "1"
    filters = [option[2:] for option in options if option.startswith("-W")]
    if filters:
        given = filter(None, [os.environ.get("PYTHONWARNINGS"), *filters])
        variables["PYTHONWARNINGS"] = ",".join(given)
    return variables


def _is_beside_this_python(python: str) -> bool:
    """A virtual environment's Python is only a link, so its folder is what tells them apart."""
    own, other = (os.path.realpath(os.path.dirname(path)) for path in (sys.executable, python))
    return own == other

"""Gives a replayed script the times that its first run took a seed from, or decided by.

A file that compares times, as for a timed evaluation or a budget of hours, has a clock that stands
still while the job does. Any other gets the real one.
"""

import ast
import functools
import linecache
import os
import re
import sys
import threading
import time
import zlib
from collections import Counter
from typing import Any, Callable, Dict, Iterator, Optional, Set

from din_parallel.runtime import recall
from din_parallel.runtime.sources import is_scripts_own

_SEEDS = re.compile(r"seed|RandomState|default_rng|Random\(", re.IGNORECASE)
_CLOCKS = ("time", "time_ns", "monotonic", "perf_counter")
# A line that reads the clock more often between two steps is waiting for something.
_MOST_READS = 16
_clock: Optional["Clock"] = None


class Clock:
    def __init__(self) -> None:
        self._has_trained = False
        self._reads: Counter[int] = Counter()
        # By the name of a clock, how far the script's is from the real one.
        self._offsets: Dict[str, Any] = {}

    def install(self) -> None:
        global _clock
        _clock = self
        for module, name in (*((time, name) for name in _CLOCKS), (os, "urandom")):
            # Unlike a function, this does not become a method when a class holds it.
            setattr(module, name, functools.partial(_read, name))

    def before_step(self) -> None:
        self._has_trained = True
        self._reads.clear()

    def read(self, name: str, now: Any, path: str, line: int) -> Any:
        if name in _CLOCKS and _compares_times(path):
            own = now + self._offsets.get(name, 0)
            # The text of a line stays the same when others are added.
            topic = zlib.crc32(f"{name} {linecache.getline(path, line).strip()}".encode())
            if threading.current_thread() is threading.main_thread():
                self._reads[topic] += 1
                if self._reads[topic] <= _MOST_READS:
                    own = recall.answer(topic, lambda: own) or own
                    self._offsets[name] = own - now
            return own
        if not self._has_trained and _SEEDS.search(linecache.getline(path, line)):
            return recall.answer(name, lambda: now) or now
        return now


_REAL: Dict[str, Callable[..., Any]] = {name: getattr(time, name) for name in _CLOCKS}
_REAL["urandom"] = os.urandom
_is_own = functools.lru_cache(maxsize=None)(is_scripts_own)


def _read(name: str, *given: Any) -> Any:
    now, caller = _REAL[name](*given), sys._getframe().f_back
    if _clock and caller and _is_own(caller.f_code.co_filename):
        return _clock.read(name, now, caller.f_code.co_filename, caller.f_lineno)
    return now


@functools.lru_cache(maxsize=None)
def _compares_times(path: str) -> bool:
    """Return whether a file has a `<` or `>` on a clock, or on a name that is computed from one."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    except (SyntaxError, ValueError):
        return False
    times, count = {*_CLOCKS}, 0
    while count < len(times):
        count = len(times)
        for node in nodes:
            times.update(_given_a_time(node, times))
    comparisons = (node for node in nodes if isinstance(node, ast.Compare))
    orders = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
    return any(isinstance(c.ops[0], orders) and times & _names(c) for c in comparisons)


def _given_a_time(node: ast.AST, times: Set[str]) -> Iterator[str]:
    if isinstance(node, (ast.Assign, ast.AugAssign)) and times & _names(node.value):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _names(target) - {"self"}
    elif isinstance(node, ast.alias) and node.name in _CLOCKS and node.asname:
        yield node.asname
    elif isinstance(node, ast.FunctionDef):
        results = (inner for inner in ast.walk(node) if isinstance(inner, ast.Return))
        if any(times & _names(result) for result in results):
            yield node.name


def _names(tree: ast.AST) -> Set[str]:
    """Return those of variables and attributes. The module is no clock, as in `time.strftime`."""
    nodes = list(ast.walk(tree))
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    variables = (
        n for n in nodes if isinstance(n, ast.Name) and (n.id != "time" or n not in owners)
    )
    return {*(n.id for n in variables), *(n.attr for n in nodes if isinstance(n, ast.Attribute))}

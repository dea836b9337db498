"""Gives every rank what rank 0 reads from the standard input, which only that rank has."""

import builtins
import functools
import inspect
import sys
import traceback
from typing import Any, Callable, Iterator

import wrapt

from din_parallel.runtime.group import Group

_TOPIC = "a read of the standard input"


def install(group: Group) -> None:
    builtins.input = _shared(group, builtins.input)
    if sys.stdin is not None:
        sys.stdin = _SharedStream(sys.stdin, group)


def _shared(group: Group, read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def read_on_rank_0(*given: Any, **named: Any) -> Any:
        action = functools.partial(read, *given, **named)
        # Rank 0 may ask a question of its own first, whose answer is not for the others.
        if group.all_with_chief(f"{_TOPIC} {given!r} on line {_calling_line()}"):
            return group.from_chief(_TOPIC, action)
        if group.rank:
            group.notices.refuse(
                f"rank {group.rank} reads the standard input, which only rank 0 has, at a point "
                "where rank 0 does not.\n  Have all ranks read it in their main threads, or "
                "only rank 0, under `din_parallel.is_chief()`."
            )
        with group.alone():
            return action()

    return read_on_rank_0


def _calling_line() -> int:
    frames = traceback.walk_stack(inspect.currentframe())
    return next(line for frame, line in frames if frame.f_globals is not globals())


class _SharedStream(wrapt.ObjectProxy):
    def __init__(self, stream: Any, group: Group) -> None:
        super().__init__(stream)
        self._self_group = group

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if name in ("read", "read1", "readline", "readlines"):
            return _shared(self._self_group, value)
        return _SharedStream(value, self._self_group) if name == "buffer" else value

    def __enter__(self) -> "_SharedStream":
        return self

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        line = self.readline()
        if not line:
            raise StopIteration
        return line

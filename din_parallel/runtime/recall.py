"""Lets a replayed script get the answers that its first run got from the clock or from a file."""

from typing import Any, Callable, Hashable, List

Keeper = Callable[[Hashable, Callable[[], Any]], Any]

# It has one entry if there is a journal.
keepers: List[Keeper] = []


def answer(topic: Hashable, ask: Callable[[], Any]) -> Any:
    """Return `ask()`, and record it unless it is None.

    In a replay, return what was recorded for this topic between the same two steps, or else None.
    """
    return keepers[0](topic, ask) if keepers else ask()

"""Gives every rank the checkpoint that rank 0 resumes from. The others need not have the files."""

from typing import Any, Callable, List, TypeVar

from din_parallel.checkpoints.resume import Sharing
from din_parallel.modes.replicate.crew import Crew

T = TypeVar("T")


class CrewSharing(Sharing):
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.is_chief = crew.rank == 0

    def result_of(self, action: Callable[[], T]) -> T:
        result: T = self._crew.from_chief("its start", action)
        return result

    def arrays_of(self, read: Callable[[], List[Any]]) -> List[Any]:
        if self._crew.size > 1 and self._crew.in_company("a resume"):
            return chiefs_arrays(self._crew, "a resume", read)
        return read() if self.is_chief else []


def chiefs_arrays(crew: Crew, topic: str, read: Callable[[], List[Any]]) -> List[Any]:
    """What rank 0 reads, or its error. They may be too large for a meeting."""
    arrays: List[Any] = []
    with crew.turn():
        crew.from_chief(topic, lambda: arrays.extend(read()))
        return crew.broadcast(arrays)

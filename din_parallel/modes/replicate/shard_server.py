"""Lets a replica read the others' shards while their scripts are busy elsewhere.

A rank only ever writes its own shards, and only after a collective. So between two collectives,
any rank can read them by itself, as rank 0 does for a save.
"""

import _thread
import threading
import time
from collections import Counter
from typing import Any, Callable, Dict, Optional

from din_parallel.errors import ToolkitError
from din_parallel.runtime.channel import Channel, poll
from din_parallel.runtime.world import World

# Answers the `read` of an order.
Source = Callable[[Dict[str, Any]], Dict[str, Any]]


class ShardServer:
    """A process has one, and making it is collective. Its thread starts with the first shard."""

    def __init__(self, world: World) -> None:
        self._rank, self._size = world.rank, world.size
        self._questions, self._answers = (world.comm and Channel(world.comm.Dup()) for _ in "ab")
        # By the number that a session has on all ranks.
        self._sources: Dict[int, Source] = {}
        self._closings: Counter = Counter()
        self._enrolled = 0
        self._asking, self._serving = threading.RLock(), threading.Lock()
        self._is_over = False

    def enrol(self, source: Source) -> int:
        """All ranks must call it for the same sessions, in the same order."""
        self._enrolled += 1
        self._sources[self._enrolled] = source
        if self._enrolled == 1:
            self._serving.acquire()
            # Unknown to `threading`, since scripts join every thread that it lists.
            _thread.start_new_thread(self._serve, ())
        return self._enrolled

    def read(self, session: int, rank: int, wanted: Dict[str, Any]) -> Dict[str, Any]:
        with self._asking:
            self._questions.send([(rank, (session, wanted))])
            found = self._answers.receive(rank)
        if isinstance(found, str):
            raise ToolkitError(f"rank {rank} cannot read its shards: {found}")
        return dict(found)

    def leave(self, session: int, seconds: float) -> bool:
        """Return whether all ranks have left it within that time. Its source is kept until then."""
        with self._asking:
            for rank in range(self._size if not self._is_over else 0):
                self._questions.send([(rank, (session, None))])
        end = time.monotonic() + seconds
        poll(lambda: self._is_over or session not in self._sources or time.monotonic() > end)
        return self._is_over or session not in self._sources

    def close(self) -> None:
        """Call it once all scripts have ended."""
        self._is_over = True
        with self._serving, self._asking:
            pass

    def _serve(self) -> None:
        ranks = range(self._size)
        try:
            while not self._is_over:
                poll(lambda: self._is_over or any(map(self._questions.has_message, ranks)))
                for rank in filter(self._questions.has_message, ranks):
                    self._answer(rank, *self._questions.receive(rank))
        finally:
            self._serving.release()

    def _answer(self, rank: int, session: int, wanted: Optional[Dict[str, Any]]) -> None:
        if wanted is None:
            self._closings[session] += 1
            if self._closings[session] == self._size:
                del self._sources[session]
            return
        try:
            found: Any = self._sources[session](wanted)
        except Exception as error:
            found = repr(error)
        self._answers.send([(rank, found)])

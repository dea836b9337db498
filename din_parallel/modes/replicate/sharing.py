"""Lets replicas share a checkpoint and an overlay. Only rank 0 has the checkpoint's files."""

import _thread
import functools
import itertools
import threading
from typing import Any, Callable, List, Optional, TypeVar

from din_parallel import processes
from din_parallel.checkpoints.sharing import Sharing
from din_parallel.errors import ToolkitError
from din_parallel.input.sharding import Sharding
from din_parallel.runtime.channel import Channel
from din_parallel.runtime.group import START
from din_parallel.runtime.world import World

T = TypeVar("T")

_NAP_SECONDS = 0.01
_CLOSING_SECONDS = 5.0


class AmongReplicas(Sharing):
    def __init__(self, sharding: Sharding, world: World) -> None:
        group = self._group = sharding.group
        self._sharding, self._comm = sharding, world.comm
        self.rank, self.size = group.rank, group.size
        self._leader = group.hosts.index(group.hosts[group.rank])
        self.leads_host, self.is_on_first_host = self._leader == group.rank, self._leader == 0
        self._channel: Optional[Channel] = None
        self._numbers = itertools.count()
        self._busy = threading.Lock()

    @property
    def may_differ(self) -> bool:
        return self._sharding.is_ported and self.size > 1

    def result_of(self, action: Callable[[], T]) -> T:
        return self._group.from_chief(START, action)

    def of_host(self, action: Callable[[], T]) -> T:
        try:
            own: Any = action() if self.leads_host else None
        except ToolkitError as error:
            own = error
        results = self._group.allgather(START, own)
        for result in results:
            if isinstance(result, ToolkitError):
                raise result
        found: T = results[self._leader]
        return found

    def arrays_of(self, read: Callable[[], List[Any]]) -> List[Any]:
        from din_parallel.engine.bundle import Pieces

        def whole(value: Any) -> Any:
            return value.whole() if isinstance(value, Pieces) else value

        if self._group.size > 1 and self._group.all_at("a resume"):
            return self._group.from_chief("a resume", lambda: [*map(whole, read())])
        if self.may_differ and not self.is_chief:  # No step would bring them.
            self._group.notices.refuse(
                "the ranks do not come to the checkpoint's values together, in a script that uses "
                "its ranks itself.\n  Resume it with its own Saver, or use split mode."
            )
        return read() if self.is_chief else []

    def seed_with(self, entropy: bytes) -> None:
        self._group.entropy = entropy

    def answer_with(self, answer: Callable[[Any], Any]) -> None:
        if self.size > 1:
            self._channel = Channel(self._comm.Dup())
        if self._channel and self.rank:
            self._busy.acquire()
            # Unknown to `threading`, since scripts join every thread that it lists.
            _thread.start_new_thread(self._answer, (self._channel, answer))

    def ask(self, question: Any, seconds: float) -> Optional[List[Any]]:
        with self._busy:
            channel, number = self._channel, next(self._numbers)
            if channel is None:
                return [] if self.size == 1 else None
            channel.send_to_workers((number, question))
            answers: List[Any] = []
            while len(answers) < self.size - 1:
                rank = len(answers) + 1
                has_answered = functools.partial(channel.has_message, rank)
                if not processes.wait_until(has_answered, seconds, pause=0.001):
                    return None
                answered, answer = channel.receive(rank)
                answers += [answer] * (answered == number)
            return answers

    def close(self) -> None:
        if self._channel and self._busy.acquire(timeout=_CLOSING_SECONDS):
            if self.is_chief:
                self._channel.send_to_workers(None)
            self._channel = None
            self._busy.release()

    def _answer(self, channel: Channel, answer: Callable[[Any], Any]) -> None:
        try:
            while processes.wait_until(lambda: channel.has_message(0), pause=_NAP_SECONDS):
                message = channel.receive(0)
                if message is None:
                    return
                channel.send([(0, (message[0], answer(message[1])))])
        finally:
            self._busy.release()

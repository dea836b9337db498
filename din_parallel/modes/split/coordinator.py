"""Rank 0's line to the workers."""

import _thread
import queue
import signal
import threading
from concurrent.futures import Future
from typing import Any, Callable, List, Optional, Sequence, Tuple, TypeVar

from din_parallel.errors import ToolkitError
from din_parallel.modes.split.messages import Exit, Pause, Ping, Reply
from din_parallel.runtime.channel import Channel
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.tuning import Tuning
from din_parallel.runtime.world import World

_Result = TypeVar("_Result")

# Starting Horovod again takes some 25 ms.
_PAUSE_AFTER_SECONDS = 2.0
_ALL_SIGNALS = range(1, 32)


class Coordinator:
    """Runs one pinned thread that talks to the workers, so that the script's threads take turns.

    Only `call` and `post` may be called from other threads.
    """

    def __init__(self, world: World, tuning: Tuning) -> None:
        self.size: int = world.size
        self.collectives = Collectives(world, tuning.pinned)
        self.channel = Channel(world.comm)
        self._tuning = tuning
        self._stopped = False
        # Unlike `Queue`, this one may be filled from a finalizer.
        self._jobs: queue.SimpleQueue[Tuple[Callable[[], Any], Optional[Future]]]
        self._jobs = queue.SimpleQueue()
        # Unknown to `threading`, since scripts join every thread that it lists.
        _thread.start_new_thread(self._work, ())

    def call(self, job: Callable[[], _Result]) -> _Result:
        """Run `job` on the coordinator's thread, and wait for it."""
        future: Future[_Result] = Future()
        # In plain TensorFlow a signal's handler runs between steps, never in the middle of one.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
        try:
            self._jobs.put((job, future))
            return future.result()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def post(self, message: Any) -> None:
        """Tell the workers something that needs no answer, without waiting."""
        self._jobs.put((lambda: self.send(message), None))

    def send(self, message: Any) -> None:
        self.channel.send_to_workers(message)

    def send_each(self, messages: Sequence[Any]) -> None:
        self.channel.send(list(enumerate(messages, start=1)))

    def replies(self) -> List[Reply]:
        return self.channel.receive_from_workers()

    def answers(self) -> List[Any]:
        """Return the workers' replies to something that has no reason to raise."""
        replies = self.replies()
        for rank, reply in enumerate(replies, start=1):
            if reply.exception:
                raise ToolkitError(f"rank {rank} failed: {reply.exception}")
        return [reply.value for reply in replies]

    def pause(self) -> None:
        self.send(Pause())
        self.collectives.stop()

    def free_the_cores(self) -> None:
        """Wait until the workers and Horovod are idle."""
        self.pause()
        self.send(Ping())
        self.answers()

    def stop_workers(self) -> List[int]:
        """End the workers, and return their peak memory."""
        self._stopped = True
        self.pause()
        self.send(Exit())
        return self.answers()

    def _work(self) -> None:
        with self._tuning.pinned():
            # A daemon thread that asks for a turn after the end waits until the process is gone.
            while not self._stopped:
                patience = _PAUSE_AFTER_SECONDS if self.collectives.running else None
                try:
                    self._do(*self._jobs.get(timeout=patience))
                except queue.Empty:
                    self.pause()

    @staticmethod
    def _do(job: Callable[[], Any], future: Optional[Future]) -> None:
        future = future or Future()
        try:
            try:
                result = job()
            finally:
                # A library that logs has put this thread on that list.
                threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

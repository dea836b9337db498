"""Rank 0's line to the workers."""

import _thread
import queue
import signal
import threading
from concurrent.futures import Future
from typing import Any, Callable, List, Optional, Sequence, Tuple, TypeVar

from din_parallel.errors import ToolkitError
from din_parallel.modes.split.messages import Exit, Reply, Rest
from din_parallel.runtime.channel import Channel
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.tuning import Tuning

_Result = TypeVar("_Result")

# Starting Horovod again takes some 25 ms.
_REST_AFTER_SECONDS = 2.0
_ALL_SIGNALS = range(1, 32)


class Team:
    """One pinned thread that talks to the workers, so that the script's threads take turns.

    Only `take_turn` and `post` may be called from other threads.
    """

    def __init__(self, comm: Any, tuning: Tuning) -> None:
        self.size: int = comm.size
        self.collectives = Collectives(comm)
        self._channel = Channel(comm)
        self._tuning = tuning
        self._dismissed = False
        # Unlike `Queue`, this one may be filled from a finalizer.
        self._jobs: queue.SimpleQueue[Tuple[Callable[[], Any], Optional[Future]]]
        self._jobs = queue.SimpleQueue()
        # Unknown to `threading`, since scripts join every thread that it lists.
        _thread.start_new_thread(self._work, ())

    def take_turn(self, job: Callable[[], _Result]) -> _Result:
        """Run `job` on the team's thread, and wait for it."""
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
        self._jobs.put((lambda: self.tell(message), None))

    def tell(self, message: Any) -> None:
        self._channel.send_to_workers(message)

    def tell_each(self, messages: Sequence[Any]) -> None:
        self._channel.send(list(enumerate(messages, start=1)))

    def replies(self) -> List[Reply]:
        return self._channel.receive_from_workers()

    def answers(self) -> List[Any]:
        """The workers' replies to something that has no reason to fail."""
        replies = self.replies()
        for reply in replies:
            if reply.failure:
                raise ToolkitError(f"rank {reply.failure.rank} failed: {reply.failure.message}")
        return [reply.value for reply in replies]

    def rest(self) -> None:
        self.tell(Rest())
        self.collectives.stop()

    def dismiss(self) -> List[int]:
        """End the workers, and return their peak memory."""
        self._dismissed = True
        self.rest()
        self.tell(Exit())
        return self.answers()

    def _work(self) -> None:
        with self._tuning.pinned():
            # A daemon thread that asks for a turn after the end waits until the process is gone.
            while not self._dismissed:
                patience = _REST_AFTER_SECONDS if self.collectives.running else None
                try:
                    self._do(*self._jobs.get(timeout=patience))
                except queue.Empty:
                    self.rest()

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

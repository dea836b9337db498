"""Starts a job again after it has lost a rank."""

import contextlib
import os
import select
import signal
import time
from typing import Any, Callable, List, Optional

from din_parallel import processes
from din_parallel.config import Safeguards
from din_parallel.errors import say

# Somebody wants the job to end.
_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
_CLEARING_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 60


def supervise(attempt: Callable[[Callable[[], None]], int], safeguards: Safeguards) -> int:
    """Call `attempt` in a child, with a way to tell of a loss. The child returns from here too."""
    requests: List[int] = []
    child: Optional[int] = None

    def pass_on(number: int, _: Any) -> None:
        requests.append(number)
        with contextlib.suppress(ProcessLookupError):
            if child:
                # Ctrl-C is for the script's children too, as it would be from a terminal.
                (os.killpg if number == signal.SIGINT else os.kill)(child, number)

    heeded = [number for number in _REQUESTS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in heeded}
    restarts, parent = 0, os.getpid()
    while not requests:
        heard, told = os.pipe()
        child = os.fork()
        if child == 0:
            os.close(heard)
            os.setsid()  # Or the terminal's Ctrl-C would come twice.
            processes.die_with(parent)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            return attempt(lambda told=told: _tell(told))  # type: ignore[misc]
        os.close(told)
        status = _wait(child)
        child = None
        # The pipe stays open until the job's supervisor has cleared up.
        was_told = bool(select.select([heard], [], [], _CLEARING_SECONDS)[0] and os.read(heard, 1))
        os.close(heard)
        is_lost = was_told or (status < 0 and -status not in (*_REQUESTS, signal.SIGPIPE))
        if requests or not is_lost:
            return _end_with(status)
        if restarts == safeguards.max_restarts:
            say(f"error: a rank was lost, and all {restarts} restart(s) are used up.")
            return status if status > 0 else 128 - status
        restarts += 1
        start = "the last checkpoint" if safeguards.checkpoint_dir else "whatever the script saved"
        say(f"a rank was lost. Restart {restarts} of {safeguards.max_restarts}, from {start}.")
        _pause(min(2 ** (restarts - 1), _LONGEST_PAUSE_SECONDS), requests)
    return _end_with(-requests[0])


def _tell(pipe: int) -> None:
    with contextlib.suppress(OSError):
        os.write(pipe, b".")


def _wait(child: int) -> int:
    status = os.waitpid(child, 0)[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _pause(seconds: float, requests: List[int]) -> None:
    """A host that has gone needs time to come back."""
    end = time.monotonic() + seconds
    while not requests and time.monotonic() < end:
        time.sleep(0.1)


def _end_with(status: int) -> int:
    if status < 0:
        processes.die_of(-status)
    return status

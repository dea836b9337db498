"""Keeps Ctrl-C out of what must not be left half done."""

import contextlib
import os
import signal
import threading
from typing import Any, Callable, Iterator, List

_deferred: List[Any] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """In plain TensorFlow a handler runs between steps. A second Ctrl-C does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler) or handler is _defer:
        yield
        return
    signal.signal(signal.SIGINT, _defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if _deferred:
            handler(*_deferred.pop())


def watch() -> Callable[[], bool]:
    """Returns a test of whether Ctrl-C or SIGTERM has come since, whichever handler took it."""
    heard, told = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def has_come() -> bool:
        try:
            return not {signal.SIGINT, signal.SIGTERM}.isdisjoint(os.read(heard, 1 << 16))
        except OSError:
            return False

    return has_come


def _defer(*arguments: Any) -> None:
    if _deferred:
        _deferred.clear()
        raise KeyboardInterrupt
    _deferred.append(arguments)

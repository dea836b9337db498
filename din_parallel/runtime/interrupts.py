"""Keeps Ctrl-C out of what must not be left half done."""

import contextlib
import signal
import threading
from typing import Any, Iterator, List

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


def _defer(*arguments: Any) -> None:
    if _deferred:
        _deferred.clear()
        raise KeyboardInterrupt
    _deferred.append(arguments)

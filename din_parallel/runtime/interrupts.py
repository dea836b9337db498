"""Keeps the handlers of Ctrl-C and SIGTERM out of what must not be left half done."""

import contextlib
import signal
import threading
from typing import Any, Callable, Dict, Iterator, List

Handler = Callable[[int, Any], Any]

# For each signal that has come and waits: the frame that it interrupted.
_deferred: Dict[int, Any] = {}
_prompt: List[Handler] = []


def prompt(handler: Handler) -> Handler:
    """Mark a handler that raises nothing and runs no session, and so need not be deferred."""
    _prompt.append(handler)
    return handler


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """In plain TensorFlow a handler runs between steps. A second Ctrl-C does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    present = [(n, signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM) if is_main]
    handlers = {
        n: handler for n, handler in present if callable(handler) and handler not in _prompt
    }
    for number in handlers:
        signal.signal(number, _defer)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in [(n, _deferred.pop(n)) for n in handlers if n in _deferred]:
            handlers[number](number, frame)


@prompt
def _defer(number: int, frame: Any) -> None:
    if number == signal.SIGINT and number in _deferred:
        del _deferred[number]
        raise KeyboardInterrupt
    _deferred[number] = frame

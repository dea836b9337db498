"""Keeps a checkpoint from being taken in the middle of a step."""

import contextlib
import threading
from typing import Iterator


class Gate:
    """Any number of runs may pass at once, unless it is shut."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._is_shut = self._is_halting = self._has_halted = False

    @contextlib.contextmanager
    def passing(self, trains: bool) -> Iterator[None]:
        with self._changed:
            if trains and self._is_halting:
                self._has_halted = True
                self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._is_shut or (trains and self._is_halting)))
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def halt(self, patience: float, settling: float) -> bool:
        """Let no more steps pass, and wait until the script has come round to its next one.

        What follows a step, such as a separate update of its counter, belongs to it.
        """
        with self._changed:
            self._is_halting = True
            is_idle = self._changed.wait_for(lambda: not self._running, patience)
            self._changed.wait_for(lambda: self._has_halted, settling)
            return is_idle

    @contextlib.contextmanager
    def shut(self, patience: float) -> Iterator[bool]:
        """Gives whether all runs have ended. One may be waiting for input that never comes."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_shut)
            self._is_shut = True
        try:
            with self._changed:
                is_idle = self._changed.wait_for(lambda: not self._running, patience)
            yield is_idle
        finally:
            with self._changed:
                self._is_shut = False
                self._changed.notify_all()

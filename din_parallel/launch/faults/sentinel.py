"""A small process beside each rank, which tells a dead or frozen rank from a busy one.

A thread of the rank could not: one long call that keeps the GIL would silence it. Rank 0's
sentinel hears all the others, and speaks for the job.
"""

import contextlib
import json
import math
import os
import queue
import signal
import socket
import time
from typing import Any, Dict, Tuple

import psutil

from din_parallel.errors import say
from din_parallel.launch.faults import network, protocol
from din_parallel.launch.faults.failure_file import FailureFile
from din_parallel.launch.faults.ward import Ward

_LONGEST_TICK_SECONDS = 1.0
# After a loss, the launcher usually ends the other ranks sooner, and in better order.
_GRACE_SECONDS = 5.0
# For a signal to reach Python, which it cannot during a call that keeps the GIL.
_SIGNAL_SECONDS = 20.0
# A scheduler signals all ranks at once, and a script's handler should not hear it twice.
_ECHO_SECONDS = 0.3
_DIED = "died: it crashed or was killed, perhaps for lack of memory"
_CUT_SHORT = "was killed after SIGTERM, before it had stopped"


def main() -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        _Sentinel(protocol.Settings(*json.loads(os.environ[protocol.SETTINGS]))).watch()
    return 0


class _Sentinel:
    def __init__(self, settings: protocol.Settings) -> None:
        self._settings = settings
        self._rank = settings.rank
        self._ward = Ward(settings.pid)
        self._line = socket.socket(fileno=settings.line)
        self._events: queue.SimpleQueue[Tuple[int, str, Any]] = queue.SimpleQueue()
        self._peers: Dict[int, network.Peer] = {}
        # By rank: for how long its sentinel has been silent, or for our own, the rank frozen.
        self._absent = {self._rank: 0.0}
        self._kill_at = self._signal_at = self._unhandled_at = math.inf
        self._is_over = self._is_lost = self._is_cut_off = self._was_signalled = False

    def watch(self) -> None:
        network.in_background(self._relay_rank)
        connect = network.call_rank_0 if self._rank else network.admit_workers
        network.in_background(connect, self._settings, lambda *event: self._events.put(event))
        tick = min(_LONGEST_TICK_SECONDS, max(0.05, (self._settings.timeout or math.inf) / 5))
        last = time.monotonic()
        while not self._is_over:
            with contextlib.suppress(queue.Empty):
                patience = min(last + tick, self._signal_at) - time.monotonic()
                self._hear(*self._events.get(timeout=max(0.0, patience)))
            now = time.monotonic()
            if now >= self._signal_at:
                self._signal_at = math.inf
                self._ward.process.terminate()
            if now >= last + tick and not self._is_over:
                # While the whole job is suspended, this process is too, and that time is not held
                # against anyone.
                self._tick(min(now - last, 2 * tick))
                last = now
        if self._is_cut_off:
            self._ward.kill_launcher()

    def _relay_rank(self) -> None:
        with contextlib.suppress(OSError):
            for byte in iter(lambda: self._line.recv(1), b""):
                self._events.put((self._rank, "said", byte))
        self._events.put((self._rank, "died", None))

    def _hear(self, rank: int, word: str, detail: Any) -> None:
        if word == "said":
            self._hear_rank(detail)
        elif word == "died":
            self._report(f"{self._name(rank)} {_CUT_SHORT if self._was_signalled else _DIED}.")
            self._ward.kill()
            self._is_over = True
        elif word == "joined":
            self._peers[rank], self._absent[rank] = detail, 0.0
        elif word == "alive":
            self._absent[rank] = 0.0
        elif word == "lost":
            self._lose(*detail)
        elif word == "stop":
            self._ask_to_stop()
        elif word == "unreachable":
            say(
                f"warning: {self._name(self._rank)} cannot reach port {self._settings.port} of "
                f"{self._name(0)}, so --timeout does not cover the link between them."
            )
        elif word in ("left", "gone") and rank in self._peers:
            del self._peers[rank], self._absent[rank]
            if rank == 0:
                self._kill_at = min(self._kill_at, time.monotonic() + 2 * _GRACE_SECONDS)
            elif word == "gone":
                self._report(f"{self._name(rank)} is lost: its sentinel process has gone.")

    def _hear_rank(self, byte: bytes) -> None:
        if byte == protocol.FAREWELL:
            self._tell_peers("left")
            self._is_over = True
        elif byte == protocol.FORKED:
            self._ward.count_children(now=True)
        elif byte == protocol.HANDLED:
            self._unhandled_at = math.inf
        elif byte == protocol.PLEASE_STOP:
            self._ask_to_stop()
        else:
            if byte[0] in protocol.STOP_SIGNALS:
                self._unhandled_at = min(self._unhandled_at, time.monotonic() + _SIGNAL_SECONDS)
            if byte[0] == signal.SIGTERM:
                self._was_signalled, self._signal_at = True, math.inf
            self._tell_rank(byte)

    def _tick(self, seconds: float) -> None:
        self._tell_peers("alive")
        self._ward.count_children()
        if self._ward.is_abandoned():
            self._ask_to_stop()
        for rank in self._absent:
            self._absent[rank] += seconds
        if not self._ward.is_frozen():
            self._absent[self._rank] = 0.0
        timeout = self._settings.timeout
        for rank in [r for r, absent in self._absent.items() if timeout and absent > timeout]:
            limit = f"for {timeout:g} s (--timeout)"
            if rank == self._rank:
                self._report(f"{self._name(rank)} has been frozen {limit}.")
                self._ward.kill()
            else:
                cause = "its host is frozen or down, or the link is cut"
                self._lose(f"{self._name(rank)} has not answered {limit}: {cause}.", True, True)
        if time.monotonic() > min(self._kill_at, self._unhandled_at):
            self._ward.kill()
        if self._ward.is_dead():  # A child that was forked in C may keep the line open.
            self._events.put((self._rank, "died", None))

    def _ask_to_stop(self) -> None:
        if self._rank == 0:
            if not self._was_signalled:
                self._was_signalled, self._signal_at = True, time.monotonic() + _ECHO_SECONDS
        elif self._peers:
            self._tell_peers("stop")
        else:
            self._kill_at = min(self._kill_at, time.monotonic() + _SIGNAL_SECONDS)

    def _report(self, cause: str) -> None:
        """Of a loss that this sentinel is the first to see."""
        self._lose(cause, False, speaks=not self._peers and self._kill_at == math.inf)

    def _lose(self, cause: str, is_cut_off: bool, speaks: bool = False) -> None:
        if self._is_lost:
            return
        self._is_lost, self._is_cut_off = True, is_cut_off
        self._kill_at = min(self._kill_at, time.monotonic() + _GRACE_SECONDS)
        self._tell_rank(protocol.LOST)
        self._tell_peers("lost", [cause, is_cut_off])
        if self._rank == 0:
            FailureFile(self._settings.failure_file).write(cause)
        if self._rank == 0 or speaks:
            with contextlib.suppress(OSError):
                say(f"error: {cause}")

    def _tell_rank(self, byte: bytes) -> None:
        with contextlib.suppress(OSError):
            self._line.send(byte, socket.MSG_DONTWAIT)

    def _tell_peers(self, word: str, detail: Any = None) -> None:
        for peer in self._peers.values():
            peer.tell(word, detail)

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._settings.hosts[rank]}"

"""Starts a contender's process, and ends it with all that it starts."""

import contextlib
import os
import queue
import subprocess
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Set, Tuple

import psutil

from din_parallel import processes
from din_parallel.runtime import interrupts
from din_parallel.runtime.memory import peak_memory_bytes

# Launchers scatter their ranks over sessions and process groups, but all inherit this.
_MARK = "DIN_PARALLEL_BENCH_RUN"
_GRACE_SECONDS = 5
_TICK_SECONDS = 1.0


class Process:
    """Use it as a context manager, which ends whatever is left. Raises `OSError`."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._mark = uuid.uuid4().hex
        self._seen: Set[psutil.Process] = set()
        self._peaks: Dict[int, int] = {}
        self._lines: queue.Queue[Optional[Tuple[float, str]]] = queue.Queue()
        self._started = time.monotonic()
        # Python would drop an interrupt that came during the handlers of a fork.
        with log.open("ab") as errors, interrupts.deferred():
            self._process = processes.start(
                words,
                env={**os.environ, **environment, _MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self._reader = threading.Thread(target=self._read, args=[log], daemon=True)
        self._reader.start()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: Any) -> None:
        # A launcher that is asked first removes its shared memory and its ranks on other hosts.
        processes.end(self._members, _GRACE_SECONDS)
        self._process.kill()
        self._process.wait()
        self._reader.join(_GRACE_SECONDS)

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def status(self) -> Optional[int]:
        return self._process.poll()

    def lines(self) -> Iterator[Tuple[float, str]]:
        """Its standard output until it ends, with each line's age. Empty ones fill the silence."""
        while True:
            has_ended = self.status is not None
            try:
                line = self._lines.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                if has_ended:  # A child that it left behind holds the pipe open.
                    return
                line = self.age, ""
            if line is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_TICK_SECONDS)
                if self.status is not None:
                    return
            yield line or (self.age, "")

    def peak_memory(self) -> List[int]:
        """Of each process on this machine that was alive at this call or an earlier one."""
        for member in self._members():
            with contextlib.suppress(OSError, StopIteration):
                self._peaks[member.pid] = peak_memory_bytes(member.pid)
        return sorted(self._peaks.values(), reverse=True)

    def _members(self) -> List[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        self._seen.update(p for p in everyone if (p.info["environ"] or {}).get(_MARK) == self._mark)
        # A child may have cleared its environment.
        if self.status is None:
            self._seen.update(processes.tree(self._process.pid))
        return [member for member in self._seen if processes.is_alive(member)]

    def _read(self, log: Path) -> None:
        assert self._process.stdout
        with self._process.stdout as output, log.open("ab", buffering=0) as copy:
            for line in output:
                self._lines.put((self.age, line.decode(errors="replace")))
                with contextlib.suppress(OSError):
                    copy.write(line)
        self._lines.put(None)

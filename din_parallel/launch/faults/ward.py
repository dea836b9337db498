"""A rank's process, as its sentinel sees it."""

import contextlib
import time
from typing import Iterable, List, Optional

import psutil

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_DEAD = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
_HOROVODRUN = "/bin/sh\0-c\0mpirun --allow-run-as-root --tag-output"
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted")
# Finding them means reading all of /proc.
_SECONDS_BETWEEN_COUNTS = 5.0
_LAUNCHER_SECONDS = 5.0


class Ward:
    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self._children: List[psutil.Process] = []
        self._counted = time.monotonic()
        self._launcher: Optional[psutil.Process] = None
        self._horovodrun: Optional[psutil.Process] = None
        with contextlib.suppress(psutil.Error):
            ancestors = self.process.parents()
            self._launcher = next((p for p in ancestors if p.name().startswith(_LAUNCHERS)), None)
            for parent in ancestors:
                if "\0".join(parent.cmdline()).startswith(_HOROVODRUN):
                    self._horovodrun = parent

    def is_abandoned(self) -> bool:
        """Whether `horovodrun` was ended. By then it is a shell, which passes no signal on."""
        return self._horovodrun is not None and _status(self._horovodrun) in _DEAD

    def is_frozen(self) -> bool:
        return _status(self.process) in _STOPPED

    def is_dead(self) -> bool:
        return _status(self.process) in _DEAD

    def count_children(self, now: bool = False) -> None:
        """Once the rank is dead, nothing tells whose they were."""
        if now or time.monotonic() - self._counted > _SECONDS_BETWEEN_COUNTS:
            self._counted = time.monotonic()
            with contextlib.suppress(psutil.Error):
                found = self.process.children(recursive=True)
                self._children = [*{*found, *filter(psutil.Process.is_running, self._children)}]

    def kill(self) -> None:
        self.count_children(now=True)
        _kill([self.process, *self._children])

    def kill_launcher(self) -> None:
        """With a link cut, mpirun and its daemons would wait for each other for many minutes."""
        if self._launcher and psutil.wait_procs([self._launcher], _LAUNCHER_SECONDS)[1]:
            with contextlib.suppress(psutil.Error):
                _kill([self._launcher, *self._launcher.children(recursive=True)])


def _status(process: psutil.Process) -> str:
    try:
        return str(process.status() if process.is_running() else psutil.STATUS_DEAD)
    except psutil.Error:
        return str(psutil.STATUS_DEAD)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()

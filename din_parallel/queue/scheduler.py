"""Gives each free device the least advanced job. It keeps no state that a kill could lose."""

import contextlib
import os
import signal
import socket
import time
from typing import Dict, Iterator, List, Sequence, Tuple

from din_parallel.errors import EXIT_FAILED, ToolkitError, say
from din_parallel.queue import slices
from din_parallel.queue.board import Board
from din_parallel.queue.devices import Device
from din_parallel.queue.state import JobFiles, JobStatus

_SHORTEST_PAUSE_SECONDS = 0.05
# Reading a thousand records takes time from the trainings.
_PAUSE_PER_JOB_SECONDS = 0.002


def assign(
    jobs: Sequence[JobStatus], devices: Sequence[Device], takes_all: bool = False
) -> Iterator[Tuple[JobStatus, Sequence[Device]]]:
    """Yield the slices to start now. A slice that an earlier queue started keeps its devices."""
    here = (job for job in jobs if job.is_running and job.record.host == socket.gethostname())
    busy = {name for job in here for name in job.record.devices}
    free = [device for device in devices if str(device) not in busy]
    waiting = (job for job in jobs if job.state == "waiting")
    for job in sorted(waiting, key=lambda job: job.record.slices / job.files.training.slices):
        count = len(devices) if takes_all else job.files.training.devices
        if count > len(free):
            return  # Or jobs of one device would keep a larger one waiting for ever.
        yield job, free[:count]
        free = free[count:]


class Scheduler:
    def __init__(
        self, jobs: Sequence[JobFiles], devices: Sequence[Device], takes_all: bool
    ) -> None:
        self._jobs, self._devices = jobs, devices
        self._takes_all = takes_all
        self._children: Dict[int, JobFiles] = {}
        self._stops: List[int] = []
        self._pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_JOB_SECONDS * len(jobs))

    def run(self) -> int:
        """Run until no job is left, and return the exit status."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are lost.
        for number in slices.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda heard, _: self._stops.append(heard))
        board = Board()
        try:
            while not self._stops:
                self._reap()
                jobs = [JobStatus.of(files) for files in self._jobs]
                board.show(jobs)
                if all(job.state in ("done", "failed") for job in jobs):
                    return EXIT_FAILED if any(job.state == "failed" for job in jobs) else 0
                for job, devices in assign(jobs, self._devices, self._takes_all):
                    supervisor = slices.start(job, devices)
                    if supervisor:
                        self._children[supervisor] = job.files
                time.sleep(self._pause)
        except OSError as error:
            raise ToolkitError(f"the queue cannot go on: {error}.") from None
        finally:
            board.clear()
            self._stop_slices()
        _tell("stopped. Run the same command to go on.")
        return 128 + self._stops[0]

    def _reap(self, is_stopping: bool = False) -> None:
        """Reap any child. As a container's first process, the queue inherits orphans too."""
        with contextlib.suppress(ChildProcessError):
            while True:
                ended, status = os.waitpid(-1, os.WNOHANG)
                if not ended:
                    return
                files = self._children.pop(ended, None)
                if files and os.WIFEXITED(status) and os.WEXITSTATUS(status) and not is_stopping:
                    raise ToolkitError(f"cannot keep the record of a slice. See {files.log}.")

    def _stop_slices(self) -> None:
        """They may take their time to save, unless Ctrl-C comes again."""
        for supervisor in self._children:
            os.kill(supervisor, signal.SIGTERM)
        if self._children:
            _tell(
                f"waiting for {len(self._children)} slice(s) to save. A second Ctrl-C kills them."
            )
        while self._children:
            time.sleep(_SHORTEST_PAUSE_SECONDS)
            if signal.SIGINT in self._stops[1:]:
                for supervisor in self._children:
                    os.kill(supervisor, slices.KILL)
            self._reap(is_stopping=True)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # The stop may be that of the terminal.
        say(message)

"""Gives each free device the least advanced job. It keeps no state that a kill could lose."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path
from typing import Dict, Iterator, List, Sequence, Tuple

from din_parallel.errors import EXIT_FAILED, ToolkitError, say
from din_parallel.queue import slices
from din_parallel.queue.board import Live
from din_parallel.queue.devices import Device
from din_parallel.queue.ledger import Ledger, Standing

_SHORTEST_PAUSE_SECONDS = 0.05
# Reading a thousand records takes time from the trainings.
_PAUSE_PER_JOB_SECONDS = 0.002


def assign(
    jobs: Sequence[Standing], devices: Sequence[Device], takes_all: bool = False
) -> Iterator[Tuple[Standing, Sequence[Device]]]:
    """The slices to start now. A slice that an earlier queue started keeps its devices."""
    here = (job for job in jobs if job.is_running and job.record.host == socket.gethostname())
    busy = {name for job in here for name in job.record.devices}
    free = [device for device in devices if str(device) not in busy]
    waiting = (job for job in jobs if job.state == "waiting")
    for job in sorted(waiting, key=lambda job: job.record.slices / job.ledger.training.slices):
        count = len(devices) if takes_all else job.ledger.training.devices
        if count > len(free):
            return  # Or jobs of one device would keep a larger one waiting for ever.
        yield job, free[:count]
        free = free[count:]


class Scheduler:
    def __init__(
        self, ledgers: Sequence[Ledger], devices: Sequence[Device], workdir: Path, takes_all: bool
    ) -> None:
        self._ledgers, self._devices = ledgers, devices
        self._workdir, self._takes_all = workdir, takes_all
        self._keepers: Dict[int, Ledger] = {}
        self._stops: List[int] = []
        self._pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_JOB_SECONDS * len(ledgers))

    def run(self, live: Live) -> int:
        """Until no job is left to run. Returns the exit status."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are lost.
        for number in slices.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda heard, _: self._stops.append(heard))
        try:
            while not self._stops:
                self._reap()
                jobs = [Standing.of(ledger) for ledger in self._ledgers]
                live.show(jobs)
                if all(job.state in ("done", "failed") for job in jobs):
                    return EXIT_FAILED if any(job.state == "failed" for job in jobs) else 0
                for job, devices in assign(jobs, self._devices, self._takes_all):
                    keeper = slices.start(job, devices, self._workdir)
                    if keeper:
                        self._keepers[keeper] = job.ledger
                time.sleep(self._pause)
        except OSError as error:
            raise ToolkitError(f"the queue cannot go on: {error}.") from None
        finally:
            live.clear()
            self._stop_slices()
        _tell("stopped. Run the same command to go on.")
        return 128 + self._stops[0]

    def _reap(self, is_stopping: bool = False) -> None:
        """Any child: as a container's first process, the queue inherits the slices' orphans."""
        with contextlib.suppress(ChildProcessError):
            while True:
                ended, status = os.waitpid(-1, os.WNOHANG)
                if not ended:
                    return
                ledger = self._keepers.pop(ended, None)
                if ledger and os.WIFEXITED(status) and os.WEXITSTATUS(status) and not is_stopping:
                    raise ToolkitError(f"cannot keep the record of a slice. See {ledger.log}.")

    def _stop_slices(self) -> None:
        """They may take their time to save, unless Ctrl-C comes again."""
        for keeper in self._keepers:
            os.kill(keeper, signal.SIGTERM)
        if self._keepers:
            _tell(f"waiting for {len(self._keepers)} slice(s) to save. A second Ctrl-C kills them.")
        while self._keepers:
            time.sleep(_SHORTEST_PAUSE_SECONDS)
            for keeper in self._keepers if signal.SIGINT in self._stops[1:] else ():
                os.kill(keeper, slices.KILL)
            self._reap(is_stopping=True)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # The stop may be that of the terminal.
        say(message)

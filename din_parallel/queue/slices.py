"""Runs one slice of a job, under a supervisor that outlives the queue to record how it ends."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from typing import Dict, List, NoReturn, Optional, Sequence, Tuple

from din_parallel import processes
from din_parallel.config import SLICE
from din_parallel.errors import EXIT_FAILED
from din_parallel.launch.report_file import STEPS_FILE
from din_parallel.queue.devices import Device, confine
from din_parallel.queue.state import JobFiles, JobStatus, Record

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A supervisor answers the others with SIGTERM for its command, and this one with SIGKILL.
KILL = signal.SIGINT
_POLL_SECONDS = 0.05
_CLEARING_SECONDS = 30
# A scheduler signals every process, and the command may hear it first.
_ECHO_SECONDS = 0.5


def start(job: JobStatus, devices: Sequence[Device]) -> Optional[int]:
    """Return the id of the slice's supervisor, or None if another queue has been quicker."""
    files = job.files
    lock = files.lock()
    if lock is None:
        return None
    # A stop that came before the supervisor has its own handler would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if files.read() != job.record:
            return None
        signature = files.training.signature
        record = (job.record if job.record.command == signature else Record(signature))._replace(
            host=socket.gethostname(), devices=[*map(str, devices)], began=time.time()
        )
        files.write(record)
        with open(files.log, "a", encoding="utf-8", errors="replace") as log:
            place = f"{record.host} {','.join(record.devices)}"
            print(f"== slice {record.slices + 1}, on {place}, {time.ctime()}", file=log, flush=True)
            supervisor = os.fork()
            if supervisor == 0:
                _Supervisor(files, record, lock).run(log.fileno(), devices)
        return supervisor
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(lock)


def _environment(files: JobFiles) -> Dict[str, str]:
    """PATH gets the toolkit's own directory, in case its environment is not activated."""
    own = files.training.environment(str(files.directory))
    found = {"PYTHONUNBUFFERED": "1", **os.environ, "PWD": str(files.workdir), **own}
    path = [*os.get_exec_path(found), os.path.dirname(sys.executable)]
    return {**found, "PATH": os.pathsep.join(path)}


def can_start(files: JobFiles, program: str) -> bool:
    places = [""] if "/" in program else os.get_exec_path(_environment(files))
    paths = (files.workdir / place / program for place in places)
    # A path may lead out of the job's own directory, which is not made until it starts.
    return any(shutil.which(os.path.realpath(path)) for path in paths)


class _Supervisor:
    def __init__(self, files: JobFiles, record: Record, lock: int) -> None:
        self._files, self._record, self._lock = files, record, lock
        self._stops: List[int] = []

    def run(self, log: int, devices: Sequence[Device]) -> NoReturn:
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log, 1)
            os.dup2(log, 2)
            confine(devices)
            self._run_slice()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(EXIT_FAILED)

    def _run_slice(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda heard, _: self._stops.append(heard))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._files.directory.mkdir(parents=True, exist_ok=True)
        self._files.steps.write_text("")
        group, failure = self._run_command()
        if failure is None or not self._stops:
            self._files.write(self._outcome(failure))
        if group:
            # What a command leaves behind, as a shell does its child, must not share the device.
            processes.end(
                lambda: processes.group(group), _CLEARING_SECONDS, lambda: KILL in self._stops
            )
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _run_command(self) -> Tuple[Optional[int], Optional[str]]:
        """Return the command's process group, and why it has failed."""
        files = self._files
        command = files.training.command(str(files.directory))
        number = str(self._record.slices + 1)
        variables = {STEPS_FILE: str(files.steps), SLICE: number}
        try:
            if files.owns_workdir:
                files.workdir.mkdir(parents=True, exist_ok=True)
            process = processes.start(
                command,
                cwd=files.workdir,
                env={**_environment(files), **variables},
                # If this process is killed, the job stays locked until the command has stopped.
                pass_fds=[self._lock],
            )
        except OSError as error:
            return None, f"cannot start {command[0]} in {files.workdir}: {error.strerror}"
        status = self._wait(process)
        if status in (-signal.SIGTERM, 128 + signal.SIGTERM) and not self._stops:
            time.sleep(_ECHO_SECONDS)
        failure = f"killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return process.pid, failure if status else None

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        is_asked = False
        while process.poll() is None:
            if KILL in self._stops:
                process.kill()
            elif self._stops and not is_asked:
                is_asked = True
                process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        return process.returncode

    def _outcome(self, failure: Optional[str]) -> Record:
        record = self._record
        if failure:
            return record._replace(failures=record.failures + 1, note=failure)
        counts = self._files.steps.read_text().split()
        number = record.slices + 1
        if counts and not any(map(int, counts)):
            if self._stops:  # It may have had no time to.
                return record
            note = f"slice {number} trained no step, so the job has ended"
            return record._replace(is_exhausted=True, failures=0, note=note)
        # Only its status tells a command that was through from one that has left early.
        note = (
            f"slice {number} was told to stop, but counts: its status was 0" if self._stops else ""
        )
        seconds = record.seconds + time.time() - record.began
        return record._replace(slices=number, seconds=seconds, failures=0, note=note)

"""Launch workers around this very process, which becomes rank 0.

A rank is whoever presents its MPI variables. So mpirun's rank 0 is only a stand-in that sends
its variables here and waits. The script then runs in the process that the user started, and
its streams, terminal, signals and exit status need no forwarding.
"""

import _thread
import contextlib
import json
import os
import secrets
import select
import socket
import struct
import subprocess
import sys
import tempfile
from typing import Dict, NoReturn, Sequence

import psutil

from din_parallel.errors import EXIT_FAILED, ToolkitError, say
from din_parallel.launch import mpirun, rank
from din_parallel.launch.hosts import Host
from din_parallel.launch.job import Job

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10
_SHOWN_LINES = 60


def run(job: Job, hosts: Sequence[Host]) -> int:
    original = dict(os.environ)
    launcher = os.getpid()
    workers = _Workers(hosts)
    try:
        os.environ.update(workers.take_first_rank())
        return rank.run(job, original, after_leaving=workers.release)
    finally:
        if os.getpid() == launcher:  # A child that the script forked unwinds through here too.
            workers.stop()


def main(address: str) -> int:
    """What mpirun starts on every slot."""
    if os.environ["OMPI_COMM_WORLD_RANK"] != "0":
        return rank.run(None, os.environ.copy())
    with socket.socket(socket.AF_UNIX) as launcher:
        launcher.connect(f"\0{address}")
        launcher.sendall(json.dumps(dict(os.environ)).encode())
        launcher.shutdown(socket.SHUT_WR)
        return 0 if launcher.recv(1) else EXIT_FAILED


class _Workers:
    """The mpirun job. Its output is shown only if it fails."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        address = f"din-parallel-{secrets.token_hex(16)}"
        command = mpirun.command(hosts, mpirun.python_command(__name__, address))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{address}")
        self._listener.listen()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._needed = True
        self._mpirun = mpirun.start(
            command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
        )

    def take_first_rank(self) -> Dict[str, str]:
        """Wait for the stand-in, and return its environment."""
        with self._listener:
            self._stand_in = self._accept()
        with self._stand_in.makefile("rb") as message:
            environment: Dict[str, str] = json.load(message)
        # Unknown to `threading`, since scripts join every thread that it lists.
        _thread.start_new_thread(self._watch, ())
        return environment

    def release(self) -> None:
        """Let the job end in good order, once rank 0 has left MPI."""
        self._needed = False
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._stand_in.send(b".")
            self._mpirun.wait(_EXIT_SECONDS)

    def stop(self) -> None:
        self._needed = False
        mpirun.stop(self._mpirun)
        self._log.close()

    def _accept(self) -> socket.socket:
        while self._mpirun.poll() is None:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                peer, _ = self._listener.accept()
                credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                _, user, _ = struct.unpack("iII", credentials)
                if user == os.geteuid():  # Any user can reach an abstract socket.
                    return peer
                peer.close()
        raise ToolkitError(f"the ranks did not start. {self._last_words()}")

    def _watch(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self._mpirun.pid, os.WEXITED | os.WNOWAIT)
        if self._needed:
            self._abandon()

    def _abandon(self) -> NoReturn:
        """End the script at once: it may be in a collective that will never return."""
        try:
            say(f"error: a worker died, so the run is stopped. {self._last_words()}")
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            sys.stdout.flush()
        finally:
            os._exit(EXIT_FAILED)

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        telling = [line for line in lines if line.strip("- ")][-_SHOWN_LINES:]
        if not telling:
            return "mpirun ended without a word, as when it is killed."
        return "\n  ".join(["mpirun and the workers said:", *telling])

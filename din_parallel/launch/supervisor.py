"""A process between rank 0 and mpirun, which outlives both to clean up and to tell what failed.

Rank 0 cannot do that itself: when mpirun goes, Open MPI may end it from C without a word.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import traceback
from typing import Callable, Sequence

from din_parallel import processes
from din_parallel.errors import EXIT_FAILED, say
from din_parallel.launch import mpirun

# mpirun's status when the job ends because rank 0 has gone, which needs no explanation.
RANK_0_GONE = 113

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


def start(command: Sequence[str], on_loss: Callable[[], None]) -> socket.socket:
    """Run mpirun's `command` under a supervisor, and return a line to it.

    Hanging up dismisses the supervisor. It sends one byte before it ends, unless it is killed.
    """
    ours, theirs = socket.socketpair()
    parent = os.fork()
    if parent == 0:
        try:
            ours.close()
            os.setsid()
            # A scheduler signals every process, and rank 0 needs this one until it has stopped.
            signal.signal(signal.SIGTERM, lambda *_: None)
            # An orphan, since a script may wait for all its children.
            if os.fork() == 0:
                _supervise(command, theirs, on_loss)
                with contextlib.suppress(OSError):
                    theirs.send(b".")
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(EXIT_FAILED)
    theirs.close()
    os.waitpid(parent, 0)
    return ours


def _supervise(command: Sequence[str], rank_0: socket.socket, on_loss: Callable[[], None]) -> None:
    def wait(process: "subprocess.Popen[bytes]") -> None:
        while process.poll() is None and not select.select([rank_0], [], [], _POLL_SECONDS)[0]:
            pass
        # mpirun is probably on its way out, and a signal now would cut its clean-up short.
        process.wait(_GRACE_SECONDS)

    status, log = processes.run_logged(command, wait)
    if status not in (None, 0, RANK_0_GONE):
        on_loss()
        say(
            "error: a worker died or could not start, so the run is stopped. "
            f"mpirun ended with status {status}.{mpirun.excerpt(log)}"
        )

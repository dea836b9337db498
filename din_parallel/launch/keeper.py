"""A process between rank 0 and mpirun, which outlives both to clean up and to tell what failed.

Rank 0 cannot do that itself: when mpirun goes, Open MPI may end it from C without a word.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import traceback
from typing import Sequence

from din_parallel.errors import EXIT_FAILED, say
from din_parallel.launch import mpirun

# mpirun's status when the job ends because rank 0 has gone, which needs no explanation.
RANK_0_GONE = 113

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


def start(command: Sequence[str]) -> int:
    """Run mpirun's `command` under a keeper, and return the keeper's pid. SIGTERM dismisses it."""
    rank_0 = os.getpid()
    keeper = os.fork()
    if keeper == 0:
        try:
            os.setsid()
            _keep(command, rank_0)
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(EXIT_FAILED)
    return keeper


def _keep(command: Sequence[str], rank_0: int) -> None:
    dismissals = []
    signal.signal(signal.SIGTERM, lambda number, _: dismissals.append(number))
    with tempfile.TemporaryFile() as log:
        process = mpirun.start(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while process.poll() is None and os.getppid() == rank_0 and not dismissals:
            time.sleep(_POLL_SECONDS)
        # mpirun is probably on its way out, and a signal now would cut its clean-up short.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        if process.returncode is None:
            mpirun.stop(process)
        elif process.returncode not in (0, RANK_0_GONE):
            say(
                "error: a worker died or could not start, so the run is stopped. "
                f"mpirun ended with status {process.returncode}.{mpirun.last_words(log)}"
            )

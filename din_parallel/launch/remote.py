"""Launch a job whose first host is another machine. mpirun carries the script's streams."""

import os
import signal
from typing import Sequence

from din_parallel.launch import environment, mpirun, rank
from din_parallel.launch.hosts import Host
from din_parallel.launch.job import Job

# SIGINT would make mpirun kill the job. This one it passes on to the ranks.
_INTERRUPT = signal.SIGUSR2


def run(job: Job, hosts: Sequence[Host]) -> int:
    program = mpirun.python_command(__name__, job.encode())
    process = mpirun.start(mpirun.command(hosts, program, "--quiet"))
    signal.signal(signal.SIGINT, lambda *_: process.send_signal(_INTERRUPT))
    status = process.wait()
    return status if status >= 0 else 128 - status


def main(encoded_job: str) -> int:
    """What mpirun starts on every slot."""
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        signal.signal(_INTERRUPT, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    else:
        signal.signal(_INTERRUPT, signal.SIG_IGN)
    return rank.run(Job.decode(encoded_job), environment.without_mpi(os.environ))

"""Run many trainings, one a device, so that all advance together.

  din-parallel queue jobs.yaml --devices gpu:0,gpu:1
  din-parallel queue status jobs.yaml --sort eval/loss

  jobs:
    - name: din-lr{lr}
      command: [din-parallel, run, --checkpoint-dir, "{dir}", train.py, "--lr={lr}"]
      grid: {lr: [0.1, 1.0]}
      slices: 3

Stop or kill it at any time, and run it again to go on. The exit status is 1 if a job has failed.
"""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, List

from din_parallel.errors import ToolkitError, UsageError, show
from din_parallel.launch import options

if TYPE_CHECKING:
    from din_parallel.queue.state import JobFiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [status] FILE [options]"
    add = parser.add_argument
    add("first", metavar="[status] FILE", help="the jobs, as YAML")
    # With `nargs`, argparse would take no option between the two words.
    add("second", help=argparse.SUPPRESS).required = False
    add("--devices", help="as gpu:0,gpu:1 or cpu:0,cpu:1 (default: all GPUs, or else all cores)")
    add("--out", metavar="DIR", help="for the jobs' files (default: jobs.runs, beside jobs.yaml)")
    add(
        "--task",
        type=options.count_of("jobs", least=0),
        metavar="K",
        help="run only the K-th job, counted from 0, on all the devices",
    )
    add("--retry-failed", action="store_true", help="give the jobs that have failed another try")
    add("--sort", metavar="TAG", help="for status: order the jobs by this scalar, least first")


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.queue import sweep
    from din_parallel.queue.state import JobFiles, default_root

    *action, source = (word for word in (arguments.first, arguments.second) if word is not None)
    if action not in ([], ["status"]) or (source == "status" and not os.path.exists(source)):
        raise UsageError("write `din-parallel queue FILE` or `din-parallel queue status FILE`.")
    trainings = sweep.read(source)
    if arguments.task is not None:
        if arguments.task >= len(trainings):
            raise UsageError(f"--task counts from 0, and {source} has {len(trainings)} job(s).")
        trainings = [trainings[arguments.task]]
    root = Path(arguments.out).absolute() if arguments.out else default_root(source)
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is not a directory. Name one for the jobs' files with --out.")
    jobs = [JobFiles(root, training) for training in trainings]
    return _status(arguments, jobs) if action else _run(arguments, source, jobs)


def _status(arguments: argparse.Namespace, jobs: List["JobFiles"]) -> int:
    from din_parallel.queue import board, scalars
    from din_parallel.queue.state import JobStatus

    if arguments.devices or arguments.retry_failed:
        raise UsageError("--devices and --retry-failed are for running the queue, not for status.")
    values = [scalars.last_values(files.directory) for files in jobs]
    show(board.final([JobStatus.of(files) for files in jobs], values, arguments.sort))
    return 0


def _run(arguments: argparse.Namespace, source: str, jobs: List["JobFiles"]) -> int:
    from din_parallel.queue import board, devices
    from din_parallel.queue.scheduler import Scheduler
    from din_parallel.queue.state import JobStatus

    if arguments.sort:
        raise UsageError("--sort is for `din-parallel queue status`.")
    chosen = devices.choose(arguments.devices)
    workdir = Path(source).absolute().parent
    for files in jobs:
        _require_runnable(files, source, len(chosen), workdir)
    try:
        if arguments.retry_failed:
            for files in jobs:
                files.forget_failures()
    except OSError as error:
        raise ToolkitError(f"cannot reset the failed jobs: {error}.") from None
    status = Scheduler(jobs, chosen, workdir, arguments.task is not None).run(board.Board())
    show(board.final([JobStatus.of(files) for files in jobs]))
    return status


def _require_runnable(files: "JobFiles", source: str, devices: int, workdir: Path) -> None:
    from din_parallel.queue.slices import can_start

    is_running, record = files.is_running(), files.read()
    training = files.training
    where = f"{source}, line {training.line}: {training.name}"
    if is_running and record.command != training.signature:
        raise UsageError(
            f"{where} is still running on {record.host} with another command, {record.command}. "
            "Give it a new name, or end that slice first."
        )
    # A job that has finished no slice may be corrected.
    if record.slices and record.command != training.signature:
        raise UsageError(
            f"{where} has run with another command, {record.command}, and would go on from that "
            f"model. Give it a new name, or delete {files.record} and {files.directory}."
        )
    if files.is_done(record):
        return
    if training.devices > devices:
        raise UsageError(
            f"{where} asks for {training.devices} devices, and the queue has {devices}."
        )
    program = training.command(str(files.directory))[0]
    if not can_start(program, workdir):
        raise UsageError(f"{where} starts {program!r}, which is no program here.")

"""Runs the script on this rank, as on every other. Only rank 0 is heard."""

import faulthandler
import os
from typing import Callable, NoReturn, Optional

from din_parallel import config
from din_parallel.config import Job
from din_parallel.errors import (
    EXIT_FAILED,
    EXIT_REFUSED,
    ToolkitError,
    UsageError,
    before_exit,
    say,
)
from din_parallel.launch.guard import Guard
from din_parallel.launch.joining import exit_at_once, exit_with_children
from din_parallel.launch.report_file import ReportFile, tell_queue
from din_parallel.launch.script import Script
from din_parallel.modes.replicate import lifetime, one_writer
from din_parallel.modes.replicate.crew import Crew
from din_parallel.modes.replicate.resuming import CrewSharing
from din_parallel.profiler.step_profiler import StepProfiler
from din_parallel.runtime.tuning import Tuning
from din_parallel.runtime.world import World


def run(
    job: Job,
    world: World,
    tuning: Tuning,
    leave: Callable[[], None],
    profiler: Optional[StepProfiler],
    guard: Guard,
) -> int:
    crew = Crew(world, tuning, job.options, automatic=True)
    crew.host_sharded = job.host_sharded
    failure = report_file = None
    try:
        guard.prepare(job, crew.refuse, CrewSharing(crew))
        crew.fixed_batches = config.batches_of(job.shares, world.size)
        script = Script(job.script, job.arguments)
        if job.report is not None and world.rank == 0:
            report_file = ReportFile(job.report, job.script)
    except ToolkitError as error:
        failure = f"{error} (on rank {world.rank})" if world.rank else str(error)
    for failure in filter(None, crew.meet("its start", failure)):  # noqa: B020
        leave()
        if world.rank:
            return 0
        raise UsageError(failure)
    lifetime.begin(crew)
    if world.size > 1:
        one_writer.install(crew)

    def stop_script() -> NoReturn:
        assert profiler
        endings = lifetime.end(crew, lifetime.Ending(0))
        profiler.close()
        if endings:
            leave()
        exit_with_children(0 if endings else EXIT_FAILED)

    def publish() -> None:
        tell_queue(crew.report.train_steps)
        say(crew.report.summary())
        if report_file:
            report_file.write(crew.report.to_json())
        if profiler:
            profiler.close()

    def stop() -> None:
        # The script may be in a meeting.
        with crew.turn(trains=True):
            if lifetime.end(crew, lifetime.Ending(0, was_signalled=True)):
                leave()
            publish()

    guard.stop_with(stop)
    if profiler:
        profiler.install(crew.report, stop_script)
    real_errors = _fall_silent() if world.rank else None
    process = os.getpid()
    script.execute()
    script.wind_down()
    if os.getpid() != process:
        exit_at_once(script.exit_status())
    refusal = crew.refusal if script.refusal or not script.status else None
    saving_status = guard.script_has_ended()
    status = EXIT_REFUSED if refusal else script.status or saving_status
    was_signalled = guard.watchdog.was_signalled()
    own = lifetime.Ending(status, script.failure, refusal, was_signalled=was_signalled)
    endings = lifetime.end(crew, own)
    if real_errors is not None:
        os.dup2(real_errors, 2)
        if not endings:
            say(f"error: rank {world.rank} has ended: {refusal or script.failure or own.status}")
            exit_at_once(EXIT_FAILED)
        leave()
        return 0  # A failure here would have mpirun kill rank 0 before it has said why.
    status = lifetime.conclude(endings or [own], True, guard.failure_file.write)
    try:
        publish()
    finally:
        if not endings:
            exit_at_once(status or EXIT_FAILED)
        leave()
    script.exit_status()  # An interrupted script ends as Python would.
    return status


def _fall_silent() -> int:
    """Returns the real standard error, which now only shows a crash."""
    real_errors = os.dup(2)
    faulthandler.enable(real_errors)
    before_exit.append(lambda _: os.dup2(real_errors, 2))
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    return real_errors

"""Runs the script on rank 0 of split mode, and ends the job after it."""

import os
from typing import Callable, NoReturn, Optional

from din_parallel import config
from din_parallel.config import Job
from din_parallel.errors import EXIT_FAILED, EXIT_REFUSED, ToolkitError, UsageError, say
from din_parallel.launch.guard import Guard
from din_parallel.launch.joining import exit_at_once, exit_with_children
from din_parallel.launch.report_file import ReportFile, tell_queue
from din_parallel.launch.script import Script, on_exec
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
    from din_parallel.modes.split.balance import Balance
    from din_parallel.modes.split.chief import Chief
    from din_parallel.modes.split.verification import Verification

    verification = Verification(job.steps_to_verify, job.rtol) if job.steps_to_verify else None
    chief = Chief(world, tuning, job.unsplittable, verification, job.explains)
    try:
        if verification and world.size == 1:
            raise UsageError("verify compares several ranks with one. Pass -np 2 or more.")
        # A verdict should not depend on the ranks' speeds.
        weights = config.weights_of(config.EQUAL if verification else job.shares, world.size)
        chief.balance = Balance(world.size, weights)
        script = Script(job.script, job.arguments)
        report_file = None if job.report is None else ReportFile(job.report, job.script)
        guard.prepare(job, chief.refuse)
    except ToolkitError:
        chief.close()
        leave()
        raise
    chief.reaches_variables = bool(job.safeguards.checkpoint_dir)
    chief.install()
    rank_process = os.getpid()

    def finish() -> None:
        report = chief.close()
        tell_queue(report.train_steps)
        try:
            if not job.explains:
                say(report.summary())
            if report_file:
                report_file.write(report.to_json())
            if profiler:
                profiler.close()
        finally:
            leave()

    def before_exec() -> None:
        if os.getpid() == rank_process and not chief.closed:
            say(
                "warning: the script replaces its process with os.exec, so what follows runs on "
                "one device, without din-parallel. Run that program under din-parallel instead."
            )
            guard.script_has_ended()
            finish()

    def stop_script() -> NoReturn:
        status = EXIT_FAILED
        try:
            finish()
            status = chief.conclude()
        except ToolkitError as error:
            say(f"error: {error}")
        finally:
            exit_with_children(status)

    chief.stop_script = stop_script
    if profiler:
        profiler.install(chief.report, stop_script)
    guard.stop_with(finish)
    on_exec(before_exec)
    script.execute()
    # Said at once, since threads that wait for the next step may keep the script alive.
    refusal = script.refusal or chief.refusal
    if refusal:
        say(f"error: {refusal}")
    script.wind_down()
    if os.getpid() != rank_process:
        # Horovod's destructors would crash on the thread that a forked child does not have.
        exit_at_once(script.exit_status())
    if chief.refusal and not refusal:
        say(f"error: {chief.refusal}")
    is_refused = refusal or chief.has_refused
    if is_refused or script.status:
        cause = refusal or chief.refusal or script.failure
        guard.failure_file.write(cause or f"the script ended with status {script.status}.")
    saving_status = 0
    if not chief.closed:
        saving_status = guard.script_has_ended()
        finish()
    if is_refused:
        return EXIT_REFUSED
    return script.exit_status() or saving_status or chief.conclude()

"""The life of one rank: join the others, then run the script or serve rank 0, which does."""

import faulthandler
import logging
import os
import sys
import threading
import traceback
import warnings
from typing import Callable, Mapping, NoReturn, Optional

import wrapt

from din_parallel.bench.meter import Meter
from din_parallel.compat import tf1_names
from din_parallel.errors import EXIT_FAILED, EXIT_REFUSED, Refusal, ToolkitError, UsageError, say
from din_parallel.launch.job import Job
from din_parallel.launch.joining import exit_at_once, exit_with_children, join_world
from din_parallel.launch.report_file import ReportFile
from din_parallel.launch.script import Script, on_exec
from din_parallel.runtime import devices
from din_parallel.runtime.tuning import Tuning
from din_parallel.runtime.world import World


def run(
    job: Optional[Job],
    original_environment: Mapping[str, str],
    after_leaving: Callable[[], None] = lambda: None,
) -> int:
    """Play this process's part, and return its exit status. Only rank 0 needs the job."""
    if job and job.mode == "plain":
        return run_plain(job)
    world = join_world(original_environment)
    job = world.exchange(job)[0]
    assert job is not None

    def leave() -> None:
        world.leave()
        after_leaving()

    try:
        device = devices.claim(world)
    except ToolkitError:
        leave()
        if world.rank == 0:
            raise
        return 0  # A worker's failure would have mpirun kill rank 0 before it has said why.
    meter = Meter(job.measure, world) if job.measure else None
    tuning = Tuning(world, device)
    tf1_names.install()
    wrapt.register_post_import_hook(tuning.prepare_tensorflow, "tensorflow")
    if job.mode == "replicate":
        from din_parallel.launch import replicas

        _hide_refusals_in_threads()
        return replicas.run(job, world, tuning, leave, meter)
    if world.rank > 0:
        _serve(world, tuning)
        leave()
        return 0
    return _lead(job, world, tuning, leave, meter)


def run_plain(job: Job) -> int:
    """The baseline: the script with the TF1 names and nothing else."""
    script = Script(job.script, job.arguments)
    tf1_names.install()
    meter = Meter(job.measure, World()) if job.measure else None

    def stop_script() -> NoReturn:
        assert meter
        meter.close()
        exit_with_children(0)

    if meter:
        meter.install(None, stop_script)
    script.execute()
    script.wind_down()
    if meter:
        meter.close()
    return script.exit_status()


def _lead(
    job: Job, world: World, tuning: Tuning, leave: Callable[[], None], meter: Optional[Meter]
) -> int:
    from din_parallel.split.chief import Chief
    from din_parallel.split.verification import Verification

    verification = Verification(job.steps_to_verify, job.rtol) if job.steps_to_verify else None
    chief = Chief(world, tuning, job.unsplittable, verification, job.explains)
    try:
        if verification and world.size == 1:
            raise UsageError("verify compares several ranks with one. Pass -np 2 or more.")
        script = Script(job.script, job.arguments)
        report_file = None if job.report is None else ReportFile(job.report, job.script)
    except ToolkitError:
        chief.close()
        leave()
        raise
    chief.install()
    _hide_refusals_in_threads()
    rank_process = os.getpid()

    def finish() -> None:
        report = chief.close()
        try:
            if not job.explains:
                say(report.summary())
            if report_file:
                report_file.write(report.to_json())
            if meter:
                meter.close()
        finally:
            leave()

    def before_exec() -> None:
        if os.getpid() == rank_process and not chief.closed:
            say(
                "warning: the script replaces its process with os.exec, so what follows runs on "
                "one device, without din-parallel. Run that program under din-parallel instead."
            )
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
    if meter:
        meter.install(chief.report, stop_script)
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
    if not chief.closed:
        finish()
    if refusal or chief.has_refused:
        return EXIT_REFUSED
    return script.exit_status() or chief.conclude()


def _hide_refusals_in_threads() -> None:
    if sys.version_info >= (3, 8):
        show = threading.excepthook
        threading.excepthook = lambda failure: failure.exc_type is Refusal or show(failure)


def _serve(world: World, tuning: Tuning) -> None:
    # Rank 0 already shows TensorFlow's notices. A worker speaks only of its failures.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    try:
        from din_parallel.split.worker import serve

        serve(world, tuning)
    except ToolkitError as error:
        _abort(f"error on rank {world.rank}: {error}")
    except BaseException:
        _abort(f"rank {world.rank} failed:\n{traceback.format_exc()}")


def _abort(message: str) -> NoReturn:
    """Have the launcher end the job. Exit handlers would wait for the other ranks."""
    say(message)
    os._exit(EXIT_FAILED)

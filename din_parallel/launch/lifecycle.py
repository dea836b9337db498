"""The life cycle of a job on a rank where the toolkit runs the script, in either mode."""

from typing import Callable, Optional

from din_parallel.checkpoints.sharing import Sharing
from din_parallel.config import Job
from din_parallel.errors import DIVERGED, EXIT_REFUSED, ToolkitError, say, show
from din_parallel.launch.job_end import JobEnd
from din_parallel.launch.joining import exit_at_once
from din_parallel.launch.report_file import ReportFile
from din_parallel.launch.safeguards import RankSafeguards
from din_parallel.launch.script import Script, on_abrupt_exit, on_exec
from din_parallel.modes.mode import Ending, Mode
from din_parallel.profiler.step_profiler import StepProfiler
from din_parallel.sandbox.overlay import Overlay


def run(
    mode: Mode,
    safeguards: RankSafeguards,
    leave: Callable[[], None],
    profiler: Optional[StepProfiler],
) -> int:
    """Run the job's script on this rank, and return the process's exit status."""
    end = JobEnd(mode, profiler)
    end.take_ranks(leave, safeguards)
    script = _prepare(mode, safeguards, end, leave)
    if script is None:
        return 0
    is_chief = mode.world.rank == 0

    def verdict(status: int = 0) -> int:
        if not status:
            text, status = mode.verdict()
            if text:
                show(text)
        if mode.job.explains:
            script.tell_missing_names()
        return status

    def before_exec() -> None:
        if not (end.is_over or end.in_forked_child):
            say(
                "warning: the script replaces its process with os.exec, so what follows runs "
                "without din-parallel. Run that program under din-parallel instead."
            )
            end.finish(Ending(safeguards.script_has_ended(0)))

    def conclude(script_status: int, failure: Optional[str] = None) -> int:
        if end.is_over:
            return script_status
        status = end.conclude(script_status, failure)
        if not is_chief or status == EXIT_REFUSED:
            return status
        script.exit_status()  # An interrupted script ends as Python would.
        return verdict(status)

    mode.stop_script = lambda: end.stop(verdict)
    mode.install()
    if profiler:
        profiler.install(mode.report, mode.stop_script)
    safeguards.stop_with(lambda: end.finish(Ending(was_signalled=True)))
    on_exec(before_exec)
    on_abrupt_exit(conclude)
    if not is_chief:
        end.silence()
    script.execute()
    # Said at once, since threads that wait for the next step may keep the script alive.
    if is_chief and DIVERGED not in (mode.notices.refusal or ""):
        end.tell_refusal(mode.notices.refusal)
    script.wind_down()
    if end.in_forked_child:
        # Horovod's destructors would crash on the thread that a forked child does not have.
        exit_at_once(script.exit_status())
    return script.exit_status() if end.is_over else conclude(script.status, script.failure)


def protect_files(job: Job, sharing: Sharing) -> None:
    """Send all that the script writes to an overlay, which the ranks of a host share."""
    directory = sharing.of_host(lambda: Overlay.temporary().directory)
    Overlay(directory).enter(job.measure.directory if job.measure else "")


def _prepare(
    mode: Mode, safeguards: RankSafeguards, end: JobEnd, leave: Callable[[], None]
) -> Optional[Script]:
    """If any rank cannot start, rank 0 raises why, and the others return None."""
    job, script = mode.job, None
    error: Optional[ToolkitError] = None
    try:
        safeguards.failure_file.clear(job.script)
        mode.configure()
        script = Script(job)
        if job.report is not None and mode.world.rank == 0:
            end.report_file = ReportFile(job.report, job.script)
    except ToolkitError as raised:
        error = raised
    error = mode.first_error(error)
    if error is None:
        try:
            if job.only_looks:
                protect_files(job, mode.sharing)
            safeguards.start_checkpoints(mode)
            return script
        except ToolkitError as raised:  # On all ranks.
            error = raised
    mode.close(Ending())
    leave()
    if mode.world.rank:
        return None
    raise error

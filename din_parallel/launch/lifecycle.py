"""The life cycle of a job on a rank that runs the script, in either mode.

However the script ends (by itself, by a refusal, by SIGTERM, by `os.exec` or `os._exit`, or because
`verify` has its answer), the job ends in `JobEnd.finish`.
"""

import faulthandler
import os
from typing import Callable, List, NoReturn, Optional

from din_parallel.checkpoints.sharing import Sharing
from din_parallel.config import Job
from din_parallel.errors import DIVERGED, EXIT_FAILED, EXIT_REFUSED, ToolkitError, before_exit, say
from din_parallel.launch.joining import exit_at_once, exit_with_children
from din_parallel.launch.report_file import ReportFile, tell_queue
from din_parallel.launch.safeguards import RankSafeguards
from din_parallel.launch.script import Script, on_abrupt_exit, on_exec
from din_parallel.modes.mode import Ending, Mode
from din_parallel.profiler.step_profiler import StepProfiler
from din_parallel.sandbox.overlay import Overlay


class JobEnd:
    """Ends the job once. `leave` shuts MPI down, and `record` is given the cause of a failure."""

    def __init__(
        self, mode: Mode, leave: Callable[[], None], record: Callable[[str], None] = lambda _: None
    ) -> None:
        self.report_file: Optional[ReportFile] = None
        self.profiler: Optional[StepProfiler] = None
        self.shows_summary = not mode.job.explains
        self.is_over = False
        self.after_scripts: Callable[[], None] = lambda: None
        self._mode = mode
        self._leave = leave
        self._record = record
        self._told: Optional[str] = None
        self._errors: Optional[int] = None

    def silence(self) -> None:
        """Discard this rank's output. Only a crash, or a failure that rank 0 cannot tell, shows."""
        errors = self._errors = os.dup(2)
        faulthandler.enable(self._errors)
        before_exit.append(lambda _: os.dup2(errors, 2))
        with open(os.devnull, "w") as nowhere:
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)

    def tell_refusal(self, reason: Optional[str]) -> None:
        if reason and not self._told:
            self._told = reason
            self._record(reason)
            say(f"error: {reason}")

    def finish(self, own: Ending) -> Optional[int]:
        """Return this rank's status. None if the job must be aborted without the others."""
        self.is_over = True
        endings = self._mode.close(own)
        self.after_scripts()
        rank, status = self._mode.world.rank, 0
        if self._errors is not None:
            os.dup2(self._errors, 2)
        try:
            # Another rank's failure would have mpirun kill rank 0 before it has said why.
            if rank == 0:
                status = self._conclude(endings or [own])
                self._publish()
            elif not endings:
                say(f"error: rank {rank} has ended: {own.refusal or own.failure or own.status}")
        finally:
            if endings:
                self._leave()
        return status if endings else None

    def _conclude(self, endings: List[Ending]) -> int:
        """Say why the job has failed, if it has, and return its status."""
        for rank, ending in enumerate(endings):
            if ending.status and not ending.refusal:
                place = f" on rank {rank}" if len(endings) > 1 else ""
                cause = f"the script ended with status {ending.status}{place}"
                detail = f":\n{ending.failure.rstrip()}" if ending.failure else "."
                self._record(cause + detail if place else ending.failure or f"{cause}.")
                if rank:
                    say(f"error: {cause}{detail}")
                return EXIT_FAILED if rank else ending.status
        refusals = [ending.refusal for ending in endings if ending.refusal]
        if endings[0].was_signalled and not endings[0].refusal:
            refusals = [reason for reason in refusals if DIVERGED not in reason]
        # A rank that is left waiting only learns that another has gone, not why.
        self.tell_refusal(min(refusals, key=lambda reason: DIVERGED in reason, default=None))
        return EXIT_REFUSED if refusals else 0

    def _publish(self) -> None:
        report = self._mode.report
        tell_queue(sum(report.train_steps.values()) + report.replayed_steps)
        if self.shows_summary:
            say(report.summary())
        if self.report_file:
            self.report_file.write(report.to_json())
        if self.profiler:
            self.profiler.close()


def run(
    mode: Mode,
    safeguards: RankSafeguards,
    leave: Callable[[], None],
    profiler: Optional[StepProfiler],
) -> int:
    """Run the job's script on this rank, and return the process's exit status."""
    end = JobEnd(mode, leave, safeguards.failure_file.write)
    end.profiler, end.after_scripts = profiler, safeguards.close
    script = _prepare(mode, safeguards, end, leave)
    if script is None:
        return 0
    process, is_chief = os.getpid(), mode.world.rank == 0

    def verdict(status: int) -> int:
        status = status or mode.show_verdict()
        if mode.job.explains:
            script.tell_missing_names()
        return status

    def stop_script() -> NoReturn:
        status = None
        try:
            status = end.finish(Ending())
            if status == 0 and is_chief:
                status = verdict(status)
        except ToolkitError as error:
            say(f"error: {error}")
        finally:
            exit_with_children(EXIT_FAILED if status is None else status)

    def before_exec() -> None:
        if os.getpid() == process and not end.is_over:
            say(
                "warning: the script replaces its process with os.exec, so what follows runs "
                "without din-parallel. Run that program under din-parallel instead."
            )
            end.finish(Ending(safeguards.script_has_ended(0)))

    def conclude(script_status: int, failure: Optional[str] = None) -> int:
        if end.is_over:
            return script_status
        saving_status = safeguards.script_has_ended(script_status)
        own = mode.ending(script_status or saving_status, failure)
        status = end.finish(own._replace(was_signalled=safeguards.watchdog.was_signalled()))
        if status is None:
            exit_at_once(own.status if is_chief and own.status else EXIT_FAILED)
        if not is_chief or status == EXIT_REFUSED:
            return status
        script.exit_status()  # An interrupted script ends as Python would.
        return verdict(status)

    mode.stop_script = stop_script
    mode.install()
    if profiler:
        profiler.install(mode.report, stop_script)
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
    if os.getpid() != process:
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

"""The life cycle of rank 0 in a Python that the toolkit has not started.

That is a notebook's kernel, or a Python that a wrapper has started. It runs its own code, so the
job begins with a call and ends in an exit handler.
"""

import atexit
import os
import sys
import threading
import traceback
from typing import Any, Callable, List, Mapping, NoReturn, Optional, Sequence, TypeVar

from din_parallel.config import PATH, Job
from din_parallel.errors import EXIT_FAILED, Refusal, ToolkitError, say
from din_parallel.launch import joining, local, rank
from din_parallel.launch.faults.client import WatchdogClient
from din_parallel.launch.faults.failure_file import FailureFile
from din_parallel.launch.hosts import Host
from din_parallel.launch.report_file import tell_queue
from din_parallel.launch.safeguards import RankSafeguards
from din_parallel.launch.script import on_abrupt_exit, on_exec
from din_parallel.modes.mode import Ending
from din_parallel.runtime import devices, gpus, world
from din_parallel.runtime.tuning import before_mpi

T = TypeVar("T")


class _Foreseen(world.World):
    """This host's ranks before they exist. Each would say what this one says."""

    def allgather(self, value: T) -> List[T]:
        return [value] * self.local_size


class Attachment:
    """Making one takes rank 0's device and the sessions from now on, and starts no process.

    `launcher_variables` are for mpirun alone, where None removes one. `output` is the descriptor
    for a profiler's lines. Raises `ToolkitError`.
    """

    def __init__(
        self,
        job: Job,
        hosts: Sequence[Host],
        launcher_variables: Optional[Mapping[str, Optional[str]]] = None,
        output: int = 1,
    ) -> None:
        self.job, self.hosts = job._replace(form=PATH), hosts
        self._launcher_variables = launcher_variables or {}
        self._granted = os.sched_getaffinity(0), os.environ.get(gpus.VISIBLE)
        ranks = sum(host.slots for host in hosts)
        here = sum(host.slots for host in hosts if host.name == hosts[0].name)
        foreseen = _Foreseen(size=ranks, local_size=here)
        device = devices.claim(foreseen)
        before_mpi()
        self.profiler, tuning = rank.tune(job, foreseen, device, output)
        rank.prepare_python(tuning)
        from din_parallel.modes.split.late import LateSplitMode

        self.mode = LateSplitMode(self.job, ranks, tuning, self.start_ranks)
        self.mode.stop_script = self._stop
        self.mode.install()
        if self.profiler:
            self.profiler.install(self.mode.report, self._stop)
        self._safeguards: Optional[RankSafeguards] = None
        self._leave: Callable[[], None] = lambda: None
        self._ending = threading.Lock()
        self._failure: Optional[str] = None
        self._show_failure, sys.excepthook = sys.excepthook, self._note_failure
        self._watch_for_the_end()
        atexit.register(self._at_exit)
        joining.claim_process()

    def start_ranks(self, loss_line: Optional[int] = None) -> None:
        """The mode calls it, in `require_workers`."""
        world.require_packages()
        cores, visible = self._granted
        os.sched_setaffinity(0, cores)
        offer_gpus(visible)
        original, watchdog = dict(os.environ), WatchdogClient()
        workers = local.Workers(self.hosts, loss_line, variables=self._launcher_variables)
        os.environ.update(workers.take_first_rank())
        ranks = joining.join_world(original)

        def leave() -> None:
            ranks.leave()
            watchdog.disarm()
            workers.release()

        try:
            _, device = rank.agree(self.job, ranks, devices.claim)
        except ToolkitError:
            leave()
            raise
        failure_file = FailureFile(self.job.safeguards.failure_file)
        self._safeguards = RankSafeguards(self.job.safeguards, ranks, watchdog, failure_file)
        # Again, to come before the watchdog's own hooks, and since this may be a forked child.
        self._watch_for_the_end()
        # The sessions have their profiler already, but the workers wait for this.
        self.mode.take_workers(ranks, rank.tune(self.job, ranks, device)[1])
        self._leave = leave
        self._safeguards.stop_with(lambda: self._finish(Ending(was_signalled=True)))

    def publish(self, ending: Ending, stops: bool) -> None:
        """Tell how the job has ended. With `stops`, `verify` or the like has its answer."""
        say(self.mode.report.summary())

    def _watch_for_the_end(self) -> None:
        self._process = os.getpid()
        on_abrupt_exit(self._conclude)
        on_exec(lambda: self._conclude(0))

    def _note_failure(self, kind: Any, error: BaseException, trace: Any) -> None:
        if not isinstance(error, Refusal):
            self._failure = "".join(traceback.format_exception(kind, error, trace))
            self._show_failure(kind, error, trace)

    def _at_exit(self) -> None:
        if self._process != os.getpid():
            if self._safeguards:
                joining.skip_destructors()
            return
        status = EXIT_FAILED if self._failure else 0
        concluded = self._conclude(status)
        if concluded != status:
            joining.exit_at_once(concluded)

    def _conclude(self, status: int) -> int:
        """Return the status to exit with, given the script's own."""
        if self._process != os.getpid() or self._ending.locked():
            return status
        if self._safeguards:
            self._safeguards.script_has_ended(status)
        return self._finish(self.mode.ending(status, self._failure)).status

    def _finish(self, own: Ending, stops: bool = False) -> Ending:
        if not self._ending.acquire(blocking=False):
            return own
        (ending,) = self.mode.close(own) or [own]
        self._leave()
        tell_queue(sum(self.mode.report.train_steps.values()))
        self.publish(ending, stops)
        return ending

    def _stop(self) -> NoReturn:
        try:
            self._finish(Ending(), stops=True)
        finally:
            joining.exit_with_children(0)


def offer_gpus(granted: Optional[str]) -> None:
    """Undo any choice among the job's GPUs, but not a wish for the CPU, so that ranks can claim."""
    os.environ.__class__ = os._Environ
    if not gpus.hides_all(os.environ.get(gpus.VISIBLE)):
        os.environ.pop(gpus.VISIBLE, None)
        os.environ.update({} if granted is None else {gpus.VISIBLE: granted})

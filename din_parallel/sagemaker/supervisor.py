"""A host's first process. It sees the job through, and ends as every other host does."""

import contextlib
import importlib.util
import os
import shutil
import signal
import time
import traceback
from typing import Any, Dict, Optional

from din_parallel.errors import EXIT_FAILED, ToolkitError, UsageError, say
from din_parallel.files import write_output
from din_parallel.sagemaker import lines, plan, ssh
from din_parallel.sagemaker.attempt import Attempt, Verdict
from din_parallel.sagemaker.layout import Cluster, Layout

_POLL_SECONDS = 0.1
# SageMaker kills the container 120 s after its SIGTERM.
_STOP_SECONDS = 110


def supervise(layout: Layout) -> int:
    supervisor = _Supervisor(layout)
    try:
        verdict = supervisor.run()
    except _Stopped:
        verdict = supervisor.stop or Verdict(EXIT_FAILED)
    except ToolkitError as error:
        verdict = Verdict(error.status, str(error))
    except Exception as error:
        verdict = Verdict(EXIT_FAILED, f"{error!r}\n{traceback.format_exc()}")
    if verdict.status:
        say(f"error: {verdict.cause}")
        if layout.failure.parent.is_dir():
            write_output(layout.failure, verdict.cause)
    # Only now, since SageMaker ends all hosts when the first fails.
    for line in supervisor.lines.values():
        line.send(verdict)
    return verdict.status


class _Stopped(BaseException):
    """A signal came while the hosts were still looking for each other."""


class _Supervisor:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._has_met = False
        self.lines: Dict[str, lines.Line] = {}
        # Why the job must end early, once that is so.
        self.stop: Optional[Verdict] = None

    def run(self) -> Verdict:
        layout = self._layout
        self._cluster = cluster = Cluster.read(layout)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        job = plan.read(layout, len(cluster.hosts))
        if layout.is_rehearsal and len(cluster.hosts) > 1:
            raise UsageError(
                "several hosts need containers with /opt/ml, whose SSH is set up anew."
            )
        require_toolkit()
        layout.scratch.mkdir(mode=0o700, exist_ok=True)
        for directory in (layout.model, layout.output_data):
            directory.mkdir(parents=True, exist_ok=True)
        if not layout.config("inputdataconfig").exists():
            layout.config("inputdataconfig").write_text("{}")  # AWS's toolkit insists on it.
        self._meet()
        if not cluster.leads:
            try:
                return self._follow()
            finally:
                _leave_outputs_to_first_host(layout, cluster.host)
        verdict = self._lead()
        for restart in range(1, job.max_restarts + 1):
            if self.stop or not verdict.has_lost_a_rank():
                break
            say(f"{verdict.cause}\nStarting again ({restart} of {job.max_restarts}).")
            verdict = self._lead()
        if not verdict.status and not any(layout.model.iterdir()):
            say(f"warning: the script left nothing in {layout.model}, so the job has no model.")
        return verdict

    def _meet(self) -> None:
        lines.resolve(self._cluster.host)
        if len(self._cluster.hosts) > 1:
            say(f"{self._cluster.host} is waiting for the other hosts.")
            peers = lines.meet(self._cluster, ssh.make_identity(self._layout.scratch))
            self.lines = {host: line for host, (line, _) in peers.items()}
            ssh.trust({host: keys for host, (_, keys) in peers.items()}, self._layout.scratch)
        self._has_met = True

    def _lead(self) -> Verdict:
        attempt = Attempt(self._layout)
        try:
            while attempt.status() is None and not self.stop:
                time.sleep(_POLL_SECONDS)
                self.stop = self._news() or self.stop
            if self.stop and attempt.ask_to_stop():
                deadline = time.monotonic() + _STOP_SECONDS
                while attempt.status() is None and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        finally:
            verdict = attempt.end()
        if not self.stop or not verdict.status:
            return verdict
        if self._layout.cause.exists() and not verdict.cause.startswith("stopped by"):
            # Such as a last checkpoint that could not be written.
            return self.stop._replace(cause=f"{self.stop.cause}\n{verdict.cause}")
        return self.stop

    def _follow(self) -> Verdict:
        """The first host decides. Left alone, AWS's runner would wait on and report success."""
        attempt, has_reported = Attempt(self._layout), False
        try:
            while True:
                verdict = self._news()
                if verdict:
                    return verdict
                if not has_reported and (self.stop or attempt.status()):
                    own = self.stop or attempt.end()
                    self.lines[self._cluster.hosts[0]].send(own)
                    has_reported = True
                time.sleep(_POLL_SECONDS)
        finally:
            attempt.end()

    def _news(self) -> Optional[Verdict]:
        for host, line in self.lines.items():
            if line.has_news():
                return Verdict(*line.receive() or (EXIT_FAILED, f"the host {host} was lost."))
        return None

    def _on_signal(self, number: int, _: Any) -> None:
        cause = f"stopped by {signal.Signals(number).name} on {self._cluster.host}."
        if not self.stop:
            self.stop = Verdict(128 + number, cause)
            if not self._has_met:
                raise _Stopped


def require_toolkit() -> None:
    if not importlib.util.find_spec("sagemaker_training"):
        raise ToolkitError(
            "AWS's training toolkit is not installed. On TensorFlow 1.15 or 2.15, run "
            "`pip install 'din-parallel[sagemaker]'` and then "
            "`pip install --no-deps sagemaker-training==4.9.0`."
        )


def _leave_outputs_to_first_host(layout: Layout, host: str) -> None:
    """SageMaker merges the hosts' directories, and a replica's own file could replace rank 0's."""
    own = layout.output_data / host
    for directory, aside in ((layout.output_data, own), (layout.model, own / "model")):
        for name in sorted(set(os.listdir(directory)) - {host}):
            with contextlib.suppress(FileExistsError):
                aside.mkdir(parents=True)
            shutil.move(str(directory / name), str(aside / name))

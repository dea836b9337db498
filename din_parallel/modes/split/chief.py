"""Split mode on rank 0, from before the script starts until it has ended."""

import contextlib
import mmap
import os
import threading
from typing import TYPE_CHECKING, Any, Callable, ContextManager, NoReturn, Optional, Set

from din_parallel.compat import seam
from din_parallel.engine.report import Report
from din_parallel.errors import EXIT_FAILED, Refusal, say, show
from din_parallel.modes.split.balance import Balance
from din_parallel.modes.split.messages import ForbidTf32, WarmUp
from din_parallel.modes.split.verification import Verification
from din_parallel.runtime.devices import forbid_tf32
from din_parallel.runtime.memory import peak_memory_bytes
from din_parallel.runtime.tuning import Tuning

if TYPE_CHECKING:
    from din_parallel.modes.split.team import Team
    from din_parallel.runtime.world import World


class Chief:
    """What all of a script's sessions share: the workers, the report and the policy."""

    def __init__(
        self,
        world: "World",
        tuning: Tuning,
        unsplittable: str = "refuse",
        verification: Optional[Verification] = None,
        explains: bool = False,
    ) -> None:
        self.tuning = tuning
        self.verification = verification
        self.explains = explains
        # Ends the process, when `verify` or `explain` has its answer.
        self.stop_script: Callable[[], None] = lambda: None
        self._verifying = threading.Lock()
        self._stopping = threading.Lock()
        self._explanation: Optional[str] = None
        self.report = Report(world.size)
        self.balance = Balance(world.size)
        self.refusal: Optional[str] = None
        self.closed = False
        # Whether sessions need a private graph even with no workers, to reach their variables.
        self.reaches_variables = False
        self._unsplittable = unsplittable
        # Shared with forked children, whose refusals the script may never hear of.
        self._refused = mmap.mmap(-1, 1)
        self._warned: Set[str] = set()
        self._process = os.getpid()
        self._team: Optional[Team] = None
        if world.size > 1:
            from din_parallel.modes.split import team

            self._team = team.Team(world.comm, tuning)

    @property
    def team(self) -> Optional["Team"]:
        """The workers. A forked child of the script has none."""
        return self._team if os.getpid() == self._process else None

    @property
    def in_forked_child(self) -> bool:
        """Whether there are workers, but not for this process."""
        return self._team is not None and self.team is None

    @property
    def has_refused(self) -> bool:
        return bool(self._refused[0])

    def install(self) -> None:
        """Take over sessions as soon as the script imports TensorFlow."""
        if self.verification and self.team:
            forbid_tf32()
            self.team.post(ForbidTf32())
        seam.on_import("client.session", self._take_over)

    def cannot_split(self, reason: str) -> None:
        """Refuse a training step, or warn that it runs on rank 0 alone."""
        if self._unsplittable == "single":
            self.warn_once(f"a training step runs on rank 0 alone. {reason}")
            return
        way = "give `run` the option" if self.verification or self.explains else "pass"
        self.refuse(
            f"a training step cannot be split. {reason}\n"
            f"  Or {way} --unsplittable=single to run such steps on rank 0 alone: the same "
            "result, with no speed-up."
        )

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        self._refused[0] = 1
        raise Refusal(reason)

    def warn_once(self, message: str, topic: Optional[str] = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            say(f"warning: {message}")

    def undisturbed(self, needed: bool = True) -> ContextManager[Any]:
        """Keeps other threads' updates from falling between the two halves of a verified step."""
        return self._verifying if self.verification and needed else contextlib.nullcontext()

    def explained(self, explanation: str) -> None:
        self._explanation = explanation
        self.after_step()

    def after_step(self) -> None:
        if self._explanation or (self.verification and self.verification.is_over):
            with self._stopping:
                self.stop_script()

    def conclude(self) -> int:
        """Print the result of `verify` or `explain`, and return the status that goes with it."""
        if self.verification:
            show(self.verification.text(self.report.world_size, self.report.divided_share))
            return EXIT_FAILED if self.verification.objection() else 0
        if self._explanation:
            show(self._explanation)
        elif self.explains:
            say("error: the script ended without a training step in a Session of its process.")
            return EXIT_FAILED
        return 0

    def close(self) -> Report:
        self.closed = True
        workers = self._team.take_turn(self._team.dismiss) if self._team else []
        self.report.shares, self.report.share_changes = self.balance.weights, self.balance.changes
        self.report.finish([peak_memory_bytes(), *workers])
        return self.report

    def _take_over(self, module: Any) -> None:
        if seam.install(module, self._open_session) and self.team:
            self.team.post(WarmUp())

    def _open_session(self, target: Any, graph: Any, config: Any) -> Any:
        from din_parallel.modes.split.session import SplitSession

        return SplitSession(self, target, graph, config)

"""What all of a rank's sessions share: the other ranks, the options and the report."""

import _thread
import collections
import contextlib
import hashlib
import os
import pickle
import socket
import threading
import weakref
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    NoReturn,
    Optional,
    Sequence,
    Set,
    Tuple,
)

import numpy as np

from din_parallel.config import Options
from din_parallel.errors import Refusal, say
from din_parallel.modes.replicate import chance
from din_parallel.modes.replicate.host_parts import HostParts
from din_parallel.modes.replicate.merger import Merger
from din_parallel.modes.replicate.report import ReplicaReport
from din_parallel.runtime import interrupts
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.meetings import Meetings, Need
from din_parallel.runtime.tuning import Tuning
from din_parallel.runtime.world import World

if TYPE_CHECKING:
    from din_parallel.modes.replicate.agreement import Agreement


class Crew:
    """Making one is collective. With `automatic`, the script need not know of the toolkit."""

    def __init__(self, world: World, tuning: Tuning, options: Options, automatic: bool) -> None:
        self.rank, self.size = world.rank, world.size
        self.tuning = tuning
        self.options = options
        self.shards_input = automatic
        self.is_automatic = automatic
        self.report = ReplicaReport(world.size)
        self.collectives = Collectives(world.comm)
        self.meetings = Meetings(world.comm)
        self.merger = Merger(self) if options.merge_every and world.size > 1 else None
        # For merging: how many batches each rank takes in a step, unless their speeds decide.
        self.fixed_batches: Optional[List[int]] = None
        # For merging: the passes that have begun, by the ops that read them, over all sessions.
        self.passes: Dict[Tuple[str, ...], int] = collections.defaultdict(int)
        self.refusal: Optional[str] = None
        self.last_trained: Callable[[], Optional[Agreement]] = lambda: None
        # A thread that prefetches batches meets the other ranks' such threads.
        self._side_meetings = Meetings(world.comm)
        self._turns = threading.RLock(), threading.RLock()
        self._thread = threading.local()
        self._trainer = threading.main_thread().ident
        self._process = os.getpid()
        self._broadcaster: Any = None
        self._warned: Set[str] = set()
        self._steps = self._sessions_since_step = 0
        self._remainders: Set[int] = set()
        self._ended, self._all_ended = threading.Event(), threading.Event()
        # Python 3.12 starts no thread in an exit handler. Scripts join all that `threading` lists.
        _thread.start_new_thread(self._stand_by, ())
        self._seed = self.meet("its start", os.urandom(16))[0]
        self.host_parts = HostParts((), self.meet("its start", socket.gethostname()), self.rank)
        if world.size > 1:
            chance.adopt(self.meet("its start", chance.state())[0], self.seed("NumPy"))

    @property
    def host_sharded(self) -> Sequence[str]:
        """The directories of which each host has its own part. Set it before the script starts."""
        return self.host_parts.directories

    @host_sharded.setter
    def host_sharded(self, directories: Sequence[str]) -> None:
        parts = self.host_parts = HostParts(directories, self.host_parts.hosts, self.rank)
        # The script may never read it. If it does, it is likely to fail without saying why.
        for directory in parts.empty() if self.rank == parts.neighbours[0] else ():
            say(f"warning: host {parts.hosts[self.rank]} has no file in {directory}.")

    @property
    def is_alone(self) -> bool:
        """Whether this code runs on this rank only, and must wait for no other."""
        return os.getpid() != self._process or getattr(self._thread, "alone", False)

    def seed(self, *topics: Any) -> int:
        """A positive number that depends on the run and the topics, but not on the rank."""
        digest = hashlib.sha256(self._seed + repr(topics).encode()).digest()
        return int.from_bytes(digest[:7], "little") + 1

    def name_session(self) -> str:
        """Alike on all ranks, even after rank 0 has opened sessions of its own."""
        self._sessions_since_step += not self.is_alone
        return f"{self._steps} {self._sessions_since_step}"

    def note_step(self, agreement: "Agreement") -> None:
        self._steps += 1
        self._sessions_since_step = 0
        self._remainders.clear()
        self.last_trained = weakref.ref(agreement)

    def note_remainder(self, length: int, dropped: int) -> None:
        """Arrays of one length, sharded with no step between, are columns of the same rows."""
        if length not in self._remainders:
            self._remainders.add(length)
            self.report.dropped_rows += dropped

    @contextlib.contextmanager
    def turn(self, trains: bool = False) -> Iterator[None]:
        """Keeps other threads, and a first Ctrl-C, out of a series of meetings."""
        if trains:
            self._trainer = threading.get_ident()
        aside = getattr(self._thread, "aside", None)
        self._thread.aside = not self.leads() if aside is None else aside
        try:
            with self._turns[self._thread.aside], interrupts.deferred():
                yield
        finally:
            self._thread.aside = aside

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """A turn at the training thread's meetings, for any thread."""
        before = getattr(self._thread, "aside", None)
        self._thread.aside = False
        try:
            with self.turn() if os.getpid() == self._process else contextlib.nullcontext():
                yield
        finally:
            self._thread.aside = before

    def summon(self, wish: Any) -> bool:
        """Between steps, also for code that runs alone. False if the ranks cannot be reached."""
        return os.getpid() == self._process and self.meetings.summon(wish)

    def meet(self, topic: str, value: Any = None) -> List[Any]:
        """Every rank's value. If they are not all at this topic, the run is refused."""
        values = self.try_to_meet(topic, value, Need.REQUIRED)
        assert values is not None
        return values

    def try_to_meet(self, topic: str, value: Any, need: Need) -> Optional[List[Any]]:
        if self.is_alone:
            if need < Need.REQUIRED:
                return None
            self.refuse(f"{topic} comes in a forked child or in an export, with no other rank.")
        with self.turn(), self.report.timing("dealing"):
            meetings = self._side_meetings if self._thread.aside else self.meetings
            try:
                return meetings.meet(topic, value, need)
            except Refusal as parting:
                self.refuse(str(parting))

    def in_company(self, topic: str) -> bool:
        """Whether all ranks have come to something that any could also do alone."""
        return self.leads() and self.try_to_meet(topic, None, Need.WELCOME) is not None

    def on_chief(
        self, topic: str, action: Callable[[], Any], instead: Callable[[], Any], saves: bool = False
    ) -> Any:
        """Rank 0 does `action`, and all ranks get its result or its exception.

        A rank that comes here without the others does `instead`, unless it is rank 0.
        """
        if self.size == 1 or not self.in_company(topic):
            with self._alone():
                return action() if self.rank == 0 else instead()
        with self.turn():
            if saves:
                self._audit_before_saving()
            return self.from_chief(topic, action)

    def from_chief(self, topic: str, action: Callable[[], Any]) -> Any:
        """The second half of `on_chief`, for ranks that are known to be together."""
        result = error = None
        if self.rank == 0:
            try:
                with self._alone(), chance.undisturbed():
                    result = action()
            except Exception as raised:
                error = raised
        outcome = (result, error and portable(error)) if self.rank == 0 else None
        shared, failure = self.meet(f"the end of {topic}", outcome)[0]
        if error or failure:
            raise error or failure
        return result if self.rank == 0 else shared

    def start_collectives(self) -> None:
        if self.size > 1 and not self.collectives.running:
            with self.tuning.pinned():
                self.collectives.start()

    def broadcast(self, arrays: Sequence[np.ndarray]) -> List[np.ndarray]:
        """Rank 0's arrays. The other ranks may pass none."""
        from din_parallel.runtime.horovod_graphs import Broadcaster

        self.start_collectives()
        self._broadcaster = self._broadcaster or Broadcaster()
        return list(
            self._broadcaster.broadcast(arrays, lambda own: self.meet("a broadcast", own)[0])
        )

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def warn_once(self, message: str, topic: Optional[str] = None) -> None:
        if (topic or message) not in self._warned and self.rank == 0:
            self._warned.add(topic or message)
            self.report.warnings.append(message)
            say(f"warning: {message}")

    def release_side_threads(self) -> threading.Event:
        """Have other ranks' prefetching threads go on without this rank's, which have ended.

        The event tells that all ranks have done so.
        """
        self._ended.set()
        return self._all_ended

    def close(self) -> None:
        self._side_meetings.close()
        self.meetings.close()
        self.collectives.stop()

    def _stand_by(self) -> None:
        self._ended.wait()
        with self._turns[True], contextlib.suppress(Refusal):
            self._side_meetings.meet("the end of the script", None, Need.FINAL)
        self._all_ended.set()

    def leads(self) -> bool:
        """Whether this is a thread that runs in step with the other ranks'."""
        return threading.get_ident() in (self._trainer, threading.main_thread().ident)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        before, self._thread.alone = getattr(self._thread, "alone", False), True
        try:
            yield
        finally:
            self._thread.alone = before

    def _audit_before_saving(self) -> None:
        agreement = self.last_trained()
        if all(self.meet("a save", bool(agreement and agreement.can_audit))) and agreement:
            agreement.audit()


def portable(error: Any) -> Exception:
    """The error, or one like it that another rank can raise."""
    try:
        # A TensorFlow error holds its op, and with that the whole graph.
        like = type(error)(None, None, error.message) if hasattr(error, "error_code") else error
        return pickle.loads(pickle.dumps(like))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")

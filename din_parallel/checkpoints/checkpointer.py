"""Decides when the script's variables are saved, and when they are given back."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, NoReturn, Optional

from din_parallel.checkpoints.history import History
from din_parallel.checkpoints.resume import START_AFRESH, Resume
from din_parallel.checkpoints.saver import Saver
from din_parallel.checkpoints.sharing import Sharing
from din_parallel.checkpoints.step_lock import StepLock
from din_parallel.checkpoints.store import Saved, Store
from din_parallel.compat import seam
from din_parallel.errors import Refusal, ToolkitError, UsageError, say

if TYPE_CHECKING:
    from din_parallel.checkpoints.session import Model
    from din_parallel.checkpoints.variables import Access

# How long a checkpoint waits for a step to end, and then for the script to reach the next.
_STEP_SECONDS = 20.0
_GRACE_SECONDS = 0.25
_SECOND_MODEL = (
    "warning: the script has begun to train a second model from scratch. It is saved too, but a "
    "later run will refuse to resume from it. Train one model a run."
)


def install(
    directory: str, seconds: float, refuse: Callable[[str], NoReturn], sharing: Optional[Sharing]
) -> "Checkpointer":
    """Call it before the script starts. Raises `UsageError`."""
    sharing = sharing or Sharing()
    stores: List[Store] = []

    def open_store() -> Optional[Saved]:
        stores.append(Store(directory))
        return stores[0].find_latest()

    saved = sharing.result_of(open_store)
    if saved and saved.manifest.trainings != 1:
        raise UsageError(
            f"{saved.prefix} is of model number {saved.manifest.trainings} that the script trained "
            f"from scratch, and its first model would get those values. {START_AFRESH}"
        )
    history = History(saved.manifest if saved else None)
    saver = Saver(stores[0] if stores else None, history)
    checkpointer = Checkpointer(saver, history, seconds, saved and Resume(saved, refuse, sharing))

    def add_layer(stand_in: seam.StandIn, graph: Any) -> Any:
        from din_parallel.checkpoints.session import CheckpointedSession

        return CheckpointedSession(stand_in, graph, checkpointer)

    seam.layers.append(add_layer)
    return checkpointer


class Checkpointer:
    """Follows the session that has trained last. Any thread may call it."""

    def __init__(
        self, saver: Saver, history: History, seconds: float, resume: Optional[Resume]
    ) -> None:
        self.process = os.getpid()
        self._saver = saver
        self._history = history
        self._seconds = seconds
        self._resume = resume
        self._lock = StepLock()
        self._state_lock = threading.RLock()
        self._model: Optional[Model] = None
        # A session that the script drops must live until its variables are saved.
        self._session: Any = None
        self._due = float("inf")
        self._is_unsaved = self._is_partial = False
        # Why the latest values could not be saved.
        self._failure: Optional[str] = None

    @contextlib.contextmanager
    def writing(self, model: "Model", access: "Access", feeds: Dict[str, Any]) -> Iterator[None]:
        """Encloses a run that writes variables."""
        with self._state_lock:
            if access.trains:
                self._before_step(model, access)
            elif self._model and self._history.note_between_steps(access):
                self._before_replacing_weights(model, access)
        with self._lock.shared(access.trains):
            try:
                yield
            except BaseException as error:
                # Neither comes between two updates.
                is_clean = isinstance(error, Refusal) or type(error).__name__ == "OutOfRangeError"
                self._is_partial |= access.trains and not is_clean
                raise
            model.initialised -= access.writes
            if access.trains:
                model.trained |= access.writes
                self._history.note_step(access)
                self._is_unsaved, self._is_partial = True, False
            else:
                model.initialised |= access.initialised
                self._after_other_write(model, access, feeds)

    def release(self, model: "Model") -> None:
        """Save what training has made of `model`, which is about to be closed or overwritten."""
        if model is self._model and os.getpid() == self.process:
            self._save(_STEP_SECONDS)
            self._saver.drop_snapshot()
            self._session, self._is_unsaved = None, False

    def finish(self, stops_steps: bool) -> None:
        """Raises `ToolkitError` if the latest values are not saved."""
        is_idle = not stops_steps or self._lock.stop_steps(_STEP_SECONDS, _GRACE_SECONDS)
        self._save(_STEP_SECONDS if is_idle else 0)
        if self._failure:
            raise ToolkitError(f"no checkpoint was taken at the end: {self._failure}")
        if self._is_partial:
            self._saver.say("warning: the last step failed part-way, so its values are not saved.")
        if self._saver.last:
            self._saver.say(f"the last checkpoint is {self._saver.last}.")
        elif not (self._model or self._resume):
            self._saver.say("warning: no training step ran in this process, so nothing is saved.")

    def _before_step(self, model: "Model", access: "Access") -> None:
        if self._model is None:
            if self._resume:
                self._resume.before_first_step(model, access)
            is_resumed = self._resume is not None and not model.resumes_itself
            self._history.note_first_step(model, access, is_resumed)
            self._due = time.monotonic() + self._seconds
        elif self._history.begins_again(model, access, model is self._model):
            if self._history.trainings == 2:
                self._saver.say(_SECOND_MODEL)
            # At once, or a restart that skips the finished model would give its values to this.
            self._resume, self._due, self._is_unsaved = None, 0.0, True
        self._model, self._session = model, model.session()
        self._saver.drop_snapshot()
        # Before a step rather than after one, since the script has then done all that goes with it.
        if time.monotonic() >= self._due:
            self._save(_STEP_SECONDS)
            self._due = time.monotonic() + self._seconds

    def _before_replacing_weights(self, model: "Model", access: "Access") -> None:
        """With averages or the best model, say. Training would not go on from those."""
        if access.starts:
            self.release(model)
        elif model is self._model:
            self._saver.snapshot(model)

    def _after_other_write(self, model: "Model", access: "Access", feeds: Dict[str, Any]) -> None:
        if self._model is None:
            model.note_setting_up(access, feeds)
            if self._resume:
                self._resume.after_setting_up(model, access)
            else:
                self._history.note_load(model, access)
        elif model is self._model:
            if self._resume:
                self._resume.after_initialising(model, access)
            # Once training's values are overwritten, only a further step makes them worth saving.
            self._is_unsaved |= self._session is not None

    def _save(self, timeout: float) -> None:
        with self._lock.exclusive(timeout if self._is_unsaved else 0) as is_idle:
            if not self._is_unsaved or self._is_partial or self._model is None:
                return
            if is_idle:
                self._failure = self._saver.save(self._model)
            else:
                self._failure = f"a step did not end within {_STEP_SECONDS:.0f} s."
            self._is_unsaved = self._failure is not None
            if self._failure:
                say(f"warning: a checkpoint is left out, and the last one stands: {self._failure}")

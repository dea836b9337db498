"""Decides when the script's variables are saved, and when they are given back."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, NoReturn, Optional

from din_parallel.checkpoints.gate import Gate
from din_parallel.checkpoints.history import History
from din_parallel.checkpoints.resume import Resume, Sharing, require_one_training
from din_parallel.checkpoints.saver import Saver
from din_parallel.checkpoints.store import Saved, Store
from din_parallel.compat import seam
from din_parallel.errors import Refusal, ToolkitError, UsageError, say

if TYPE_CHECKING:
    from din_parallel.checkpoints.inventory import Purpose
    from din_parallel.checkpoints.session import Model

# How long a checkpoint waits for a step to end, and then for the script to reach the next.
_STEP_SECONDS = 20.0
_SETTLING_SECONDS = 0.25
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
    objection = saved and require_one_training(saved)
    if objection:
        raise UsageError(objection)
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
        self._gate = Gate()
        self._deciding = threading.RLock()
        self._model: Optional[Model] = None
        # A session that the script drops must live until its variables are saved.
        self._session: Any = None
        self._due = float("inf")
        self._is_unsaved = self._is_torn = False
        # Why the latest values could not be saved.
        self._failure: Optional[str] = None

    @contextlib.contextmanager
    def writing(self, model: "Model", purpose: "Purpose", feeds: Dict[str, Any]) -> Iterator[None]:
        """Encloses a run that writes variables."""
        with self._deciding:
            if purpose.trains:
                self._before_step(model, purpose)
            elif self._model and self._history.note_between_steps(purpose):
                self._before_replacing_weights(model, purpose)
        with self._gate.passing(purpose.trains):
            try:
                yield
            except BaseException as error:
                # Neither comes between two updates.
                is_clean = isinstance(error, Refusal) or type(error).__name__ == "OutOfRangeError"
                self._is_torn |= purpose.trains and not is_clean
                raise
            model.fresh -= purpose.writes
            if purpose.trains:
                model.trained |= purpose.writes
                self._history.note_step(purpose)
                self._is_unsaved, self._is_torn = True, False
            else:
                model.fresh |= purpose.initialised
                self._after_other_write(model, purpose, feeds)

    def release(self, model: "Model") -> None:
        """Save what training has made of `model`, which is about to be closed or overwritten."""
        if model is self._model and os.getpid() == self.process:
            self._save(_STEP_SECONDS)
            self._saver.let_go()
            self._session, self._is_unsaved = None, False

    def finish(self, halts: bool) -> None:
        """Raises `ToolkitError` if the latest values are not saved."""
        is_idle = not halts or self._gate.halt(_STEP_SECONDS, _SETTLING_SECONDS)
        self._save(_STEP_SECONDS if is_idle else 0)
        if self._failure:
            raise ToolkitError(f"no checkpoint was taken at the end: {self._failure}")
        if self._is_torn:
            self._saver.say("warning: the last step failed part-way, so its values are not saved.")
        if self._saver.last:
            self._saver.say(f"the last checkpoint is {self._saver.last}.")
        elif not (self._model or self._resume):
            self._saver.say("warning: no training step ran in this process, so nothing is saved.")

    def _before_step(self, model: "Model", purpose: "Purpose") -> None:
        if self._model is None:
            if self._resume:
                self._resume.before_first_step(model, purpose)
            is_resumed = self._resume is not None and not model.keeps_own
            self._history.note_first_step(model, purpose, is_resumed)
            self._due = time.monotonic() + self._seconds
        elif self._history.begins_again(model, purpose, model is self._model):
            if self._history.trainings == 2:
                self._saver.say(_SECOND_MODEL)
            # At once, or a restart that skips the finished model would give its values to this.
            self._resume, self._due, self._is_unsaved = None, 0.0, True
        self._model, self._session = model, model.session()
        self._saver.let_go()
        # Before a step rather than after one, since the script has then done all that goes with it.
        if time.monotonic() >= self._due:
            self._save(_STEP_SECONDS)
            self._due = time.monotonic() + self._seconds

    def _before_replacing_weights(self, model: "Model", purpose: "Purpose") -> None:
        """With averages or the best model, say. Training would not go on from those."""
        if purpose.starts:
            self.release(model)
        elif model is self._model:
            self._saver.hold(model)

    def _after_other_write(self, model: "Model", purpose: "Purpose", feeds: Dict[str, Any]) -> None:
        if self._model is None:
            model.note_setting_up(purpose, feeds)
            if self._resume:
                self._resume.after_setting_up(model, purpose)
            else:
                self._history.note_load(model, purpose)
        elif model is self._model:
            if self._resume:
                self._resume.after_initialising(model, purpose)
            # Once training's values are overwritten, only a further step makes them worth saving.
            self._is_unsaved |= self._session is not None

    def _save(self, patience: float) -> None:
        with self._gate.shut(patience if self._is_unsaved else 0) as is_idle:
            if not self._is_unsaved or self._is_torn or self._model is None:
                return
            if is_idle:
                self._failure = self._saver.save(self._model)
            else:
                self._failure = f"a step did not end within {_STEP_SECONDS:.0f} s."
            self._is_unsaved = self._failure is not None
            if self._failure:
                say(f"warning: a checkpoint is left out, and the last one stands: {self._failure}")

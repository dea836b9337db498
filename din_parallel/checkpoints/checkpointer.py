"""Decides when the script's variables are saved, and when they are given back."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, NoReturn, Optional

from din_parallel.checkpoints.gate import Gate
from din_parallel.checkpoints.resume import Resume, Sharing, require_one_training, step_restored
from din_parallel.checkpoints.saver import Saver
from din_parallel.checkpoints.store import Saved, Store
from din_parallel.compat import seam
from din_parallel.errors import ToolkitError, UsageError, say

if TYPE_CHECKING:
    from din_parallel.checkpoints.inventory import Purpose
    from din_parallel.checkpoints.session import Model

# How long a checkpoint waits for a step to end, and then for the script to reach the next.
_STEP_SECONDS = 20.0
_SETTLING_SECONDS = 0.25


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
    saver = Saver(stores[0] if stores else None, saved.manifest if saved else None)
    checkpointer = Checkpointer(saver, seconds, saved and Resume(saved, refuse, sharing))

    def add_layer(stand_in: seam.StandIn, graph: Any) -> Any:
        from din_parallel.checkpoints.session import CheckpointedSession

        return CheckpointedSession(stand_in, graph, checkpointer)

    seam.layers.append(add_layer)
    return checkpointer


class Checkpointer:
    """Follows the session that has trained last. Any thread may call it."""

    def __init__(self, saver: Saver, seconds: float, resume: Optional[Resume]) -> None:
        self.process = os.getpid()
        self._saver = saver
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
            elif purpose.starts & model.trained:
                self.release(model)
        with self._gate.passing(purpose.trains):
            try:
                yield
            except BaseException as error:
                # The end of the data comes before any update.
                self._is_torn |= purpose.trains and type(error).__name__ != "OutOfRangeError"
                raise
            model.fresh -= purpose.writes
            if purpose.trains:
                model.trained |= purpose.writes
                self._saver.steps += 1
                self._is_unsaved, self._is_torn = True, False
            else:
                model.fresh |= purpose.initialised
                self._after_other_write(model, purpose, feeds)

    def release(self, model: "Model") -> None:
        """Save what training has made of `model`, which is about to be closed or overwritten."""
        if model is self._model and os.getpid() == self.process:
            self._save(_STEP_SECONDS)
            self._session, self._is_unsaved = None, False

    def finish(self, halts: bool) -> None:
        """Raises `ToolkitError` if the latest values are not saved."""
        is_idle = not halts or self._gate.halt(_STEP_SECONDS, _SETTLING_SECONDS)
        self._save(_STEP_SECONDS if is_idle else 0)
        if self._failure:
            raise ToolkitError(f"no checkpoint was taken at the end: {self._failure}")
        self._saver.conclude(self._is_torn, has_trained=self._model is not None)

    def _before_step(self, model: "Model", purpose: "Purpose") -> None:
        if self._model is None:
            if self._resume:
                self._resume.before_first_step(model, purpose)
            self._due = time.monotonic() + self._seconds
        elif self._begins_again(model, purpose):
            self._saver.note_new_training()
            # At once, or a restart that skips the finished model would give its values to this.
            self._resume, self._due, self._is_unsaved = None, 0.0, True
        self._model, self._session = model, model.session()
        # Before a step rather than after one, since the script has then done all that goes with it.
        if time.monotonic() >= self._due:
            self._save(_STEP_SECONDS)
            self._due = time.monotonic() + self._seconds

    def _begins_again(self, model: "Model", purpose: "Purpose") -> bool:
        fresh = {name for name in model.fresh & purpose.writes if model.entries[name].trainable}
        return bool(fresh & model.trained if model is self._model else fresh)

    def _after_other_write(self, model: "Model", purpose: "Purpose", feeds: Dict[str, Any]) -> None:
        if self._model is None:
            own_step = step_restored(model, purpose, feeds)
            if self._resume:
                self._resume.after_setting_up(model, purpose, own_step)
            if own_step is not None and not (self._resume and not self._resume.is_overruled):
                self._saver.note_start_from(own_step)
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

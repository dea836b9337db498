"""Gives a script the values of a checkpoint, in the midst of its own setting up.

Whatever the script writes before its first training step is what it wrote before the first step
of the earlier run too: initial values, pretrained ones, or an older checkpoint of its own. So each
such write is followed by the checkpoint's values, and the script reads the right global step.
"""

import re
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, List, NoReturn, Optional, TypeVar

from din_parallel.checkpoints.store import Saved
from din_parallel.errors import say

if TYPE_CHECKING:
    from din_parallel.checkpoints.inventory import Purpose
    from din_parallel.checkpoints.session import Model

T = TypeVar("T")

_NUMBERED = re.compile(rb".*-(\d+)")
_START_AFRESH = "Give it another --checkpoint-dir, or empty this one to train from the start."


class Sharing:
    """How the ranks that run the script get what rank 0 reads. This one is for rank 0 alone."""

    is_chief = True

    def result_of(self, action: Callable[[], T]) -> T:
        return action()

    def arrays_of(self, read: Callable[[], List[Any]]) -> List[Any]:
        """Empty on a rank that is to get them later, with its next step."""
        return read()


class Resume:
    def __init__(self, saved: Saved, refuse: Callable[[str], NoReturn], sharing: Sharing) -> None:
        self._prefix, self.manifest = saved
        self._refuse = refuse
        self._sharing = sharing
        self.is_overruled = self.has_restored = False

    def after_setting_up(self, model: "Model", purpose: "Purpose", own_step: Optional[int]) -> None:
        """`own_step` is that of the script's own checkpoint, if the run has restored one."""
        saved = self.manifest.variables
        # Another graph may be of another network, which has some of the same names.
        weights = (name for name, entry in saved.items() if entry.trainable)
        if self.is_overruled or not all(saved[n].fits(model.entries.get(n)) for n in weights):
            return
        if own_step is not None and self._is_later(own_step):
            self.is_overruled = True
            self._say(
                f"the script has restored its own checkpoint of step {own_step}, which is later "
                f"than {self._prefix}, so it goes on from its own."
            )
            return
        if purpose.restored:
            self._say(f"what the script has restored itself gives way to {self._prefix}.")
        overwritten = {n for n in purpose.writes if n in purpose.starts or not self._is_setting(n)}
        model.resumed -= overwritten
        # What is computed from the model, as when averages are swapped in, stands until a step.
        if purpose.starts or not purpose.reads_variables:
            self._restore(model, overwritten)

    def before_first_step(self, model: "Model", purpose: "Purpose") -> None:
        if self.is_overruled:
            return
        saved, present = self.manifest.variables, model.entries
        for name, entry in present.items():
            is_needed = entry.trainable and name in purpose.writes
            if not entry.fits(saved.get(name)) and (name in saved or is_needed):
                other = saved.get(name)
                has = f"{other.dtype} {other.shape}" if other else "nothing"
                self._refuse(
                    f"{self._prefix} is of another model: the script's variable {name} is "
                    f"{entry.dtype} {entry.shape}, and the checkpoint has {has} of that name. "
                    + _START_AFRESH
                )
        absent = sorted(purpose.writes - saved.keys())
        if absent:
            self._say(f"warning: not in the checkpoint, so starting afresh: {', '.join(absent)}.")
        self._restore(model, present.keys() - model.resumed)

    def after_initialising(self, model: "Model", purpose: "Purpose") -> None:
        """Keras makes an optimizer's variables at its first step, which may follow another's."""
        if not self.is_overruled:
            self._restore(model, purpose.initialised - model.resumed)

    def _is_later(self, own_step: int) -> bool:
        # The earlier run went on from that one, so its number is only that of a pretrained model.
        return own_step > self.manifest.step and own_step not in self.manifest.started_from

    def _is_setting(self, name: str) -> bool:
        """A number that the script steers by hand, such as a learning rate."""
        entry = self.manifest.variables.get(name)
        is_state = name in self.manifest.trained or name == self.manifest.counter
        return entry is not None and entry.shape == [] and not entry.trainable and not is_state

    def _restore(self, model: "Model", names: Iterable[str]) -> None:
        from din_parallel.checkpoints import tensors

        saved = self.manifest.variables
        names = sorted(n for n in names if n in saved and saved[n].fits(model.entries.get(n)))
        if not names:
            return
        try:
            values = self._sharing.arrays_of(
                lambda: tensors.read(self._prefix, [saved[name] for name in names])
            )
        except OSError as error:
            self._refuse(
                f"cannot read {self._prefix} any more ({error}). If the script clears that "
                "directory as it starts, give it a --checkpoint-dir elsewhere."
            )
        model.write(dict(zip(names, values)))
        model.resumed.update(names)
        if not self.has_restored:
            self.has_restored = True
            self._say(
                f"resuming from {self._prefix}, at step {self.manifest.step}.\n  Variables and "
                "optimizer state carry over. The script's Python counters and its place in the "
                "data do not: unless it counts by the global step, it trains its full length again."
            )

    def _say(self, message: str) -> None:
        if self._sharing.is_chief:
            say(message)


def require_one_training(saved: Saved) -> Optional[str]:
    """Why a run cannot resume from this checkpoint, if it cannot."""
    if saved.manifest.trainings == 1:
        return None
    return (
        f"{saved.prefix} is of model number {saved.manifest.trainings} that the script trained "
        f"from scratch, and its first model would get those values. {_START_AFRESH}"
    )


def step_restored(model: "Model", purpose: "Purpose", feeds: Dict[str, Any]) -> Optional[int]:
    """By the counter that the run has restored, or else by the checkpoint's name."""
    from din_parallel.checkpoints import inventory

    if not purpose.restored:
        return None
    counter = inventory.counter(model.graph, model.entries, purpose.restored)
    if counter in purpose.restored:
        return int(model.read([counter])[counter])
    paths = (value.item() for value in feeds.values() if value.shape == () and not counter)
    names = (path.encode() if isinstance(path, str) else path for path in paths)
    numbers = (_NUMBERED.fullmatch(name) for name in names if isinstance(name, bytes))
    return next((int(number[1]) for number in numbers if number), None)

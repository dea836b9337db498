"""Takes a checkpoint of a session, and keeps the records that go with it."""

from typing import TYPE_CHECKING, List, Optional

from din_parallel.checkpoints.manifest import Manifest
from din_parallel.checkpoints.store import Store
from din_parallel.errors import say

if TYPE_CHECKING:
    from din_parallel.checkpoints.session import Model
    from din_parallel.checkpoints.tensors import Writer


class Saver:
    """With no store, as on ranks other than 0, it writes and says nothing."""

    def __init__(self, store: Optional[Store], earlier: Optional[Manifest]) -> None:
        self._store = store
        # For a script that has no counter of its own.
        self.steps = earlier.step if earlier else 0
        self._started_from: List[int] = list(earlier.started_from) if earlier else []
        self._trained = set(earlier.trained) if earlier else set()
        self._trainings = 1
        self._has_resumed = earlier is not None
        self._writer: Optional[Writer] = None
        self._last: Optional[str] = None

    def note_start_from(self, own_step: int) -> None:
        self._started_from.append(own_step)
        self.steps = own_step

    def note_new_training(self) -> None:
        self._trainings += 1
        self.steps = 0
        if self._store and self._trainings == 2:
            say(
                "warning: the script has begun to train a second model from scratch. It is saved "
                "too, but a later run will refuse to resume from it. Train one model a run."
            )

    def save(self, model: "Model") -> Optional[str]:
        """Returns why it has failed, if it has."""
        from din_parallel.checkpoints import inventory, tensors

        if not self._store:
            return None
        values = model.read(list(model.entries))
        entries = {name: entry for name, entry in model.entries.items() if name in values}
        if not self._writer and inventory.has_other_state(model.graph):
            say("warning: checkpoints hold variables only, not the graph's tables or iterators.")
        if not self._writer or self._writer.entries != entries:
            self._writer = tensors.Writer(entries)
        writer = self._writer
        self._trained |= model.trained
        counter = inventory.counter(model.graph, entries, self._trained)
        step = int(values[counter]) if counter else self.steps
        manifest = Manifest(
            entries, sorted(self._trained), counter, step, self._started_from, self._trainings
        )
        try:
            self._last = self._store.add(manifest, lambda prefix: writer.write(prefix, values))
        except OSError as error:
            return f"cannot write in {self._store.directory} ({error.strerror or error})."
        return None

    def conclude(self, is_torn: bool, has_trained: bool) -> None:
        if not self._store:
            return
        if is_torn:
            say("warning: the last training step failed part-way, so its values are not saved.")
        if self._last:
            say(f"the last checkpoint is {self._last}.")
        elif not has_trained and not self._has_resumed:
            say("warning: no training step ran in a Session of this process, so nothing is saved.")

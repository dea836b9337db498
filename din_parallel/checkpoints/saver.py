"""Takes a checkpoint of a session."""

from typing import TYPE_CHECKING, Any, Dict, Optional

from din_parallel.checkpoints.history import History
from din_parallel.checkpoints.store import Store
from din_parallel.errors import say

if TYPE_CHECKING:
    from din_parallel.checkpoints.session import Model
    from din_parallel.checkpoints.tensors import Writer


class Saver:
    """With no store, as on ranks other than 0, it reads, writes and says nothing."""

    def __init__(self, store: Optional[Store], history: History) -> None:
        self._store = store
        self._history = history
        self._writer: Optional[Writer] = None
        self._snapshot: Optional[Dict[str, Any]] = None
        self.last: Optional[str] = None

    def snapshot(self, model: "Model") -> None:
        """Save the present values, rather than later ones, until `drop_snapshot`."""
        if self._store and self._snapshot is None:
            self._snapshot = model.read(list(model.entries))

    def drop_snapshot(self) -> None:
        self._snapshot = None

    def save(self, model: "Model") -> Optional[str]:
        """Returns why it has failed, if it has."""
        from din_parallel.checkpoints import tensors, variables

        if not self._store:
            return None
        values = self._snapshot or model.read(list(model.entries))
        manifest = self._history.manifest(model, values)
        if not self._writer and variables.has_other_state(model.graph):
            say("warning: checkpoints hold variables only, not the graph's tables or iterators.")
        if not self._writer or self._writer.entries != manifest.variables:
            self._writer = tensors.Writer(manifest.variables)
        writer = self._writer
        try:
            self.last = self._store.add(manifest, lambda prefix: writer.write(prefix, values))
        except OSError as error:
            return f"cannot write in {self._store.directory} ({error.strerror or error})."
        return None

    def say(self, message: str) -> None:
        if self._store:
            say(message)

"""A layer over a session's stand-in, which shows the checkpointer each run that writes."""

import os
import re
import weakref
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Set

import tensorflow.compat.v1 as tf
import wrapt

from din_parallel.checkpoints import variables
from din_parallel.checkpoints.manifest import Entry
from din_parallel.compat import seam
from din_parallel.runtime import interrupts

if TYPE_CHECKING:
    from din_parallel.checkpoints.checkpointer import Checkpointer

_NUMBERED = re.compile(r".*-(\d+)")


class Model:
    """A session's variables, by the names of their nodes."""

    def __init__(self, stand_in: seam.StandIn, graph: tf.Graph) -> None:
        self.graph = graph
        self.read, self.write = stand_in.read_variables, stand_in.write_variables
        self.session: Any = lambda: None
        # Those that their initialiser was the last to write.
        self.initialised: Set[str] = set()
        # Those that training steps have written.
        self.trained: Set[str] = set()
        # Those that have been given the values of the checkpoint.
        self.resumed: Set[str] = set()
        # The step of the script's own checkpoint, and whether the script goes on from its own.
        self.own_step: Optional[int] = None
        self.resumes_itself = False
        self._entries: Dict[str, Entry] = {}
        self._version = -1

    @property
    def entries(self) -> Dict[str, Entry]:
        if self._version != self.graph.version:
            self._version, self._entries = self.graph.version, variables.entries(self.graph)
        return self._entries

    def note_setting_up(self, access: variables.Access, feeds: Dict[str, Any]) -> None:
        if access.restored:
            self.own_step = self._step_restored(access, feeds)
        elif access.initialised & access.weights:
            self.own_step = None

    def _step_restored(self, access: variables.Access, feeds: Dict[str, Any]) -> Optional[int]:
        """By the counter that the run has restored, or else by the checkpoint's name."""
        counter = variables.counter(self.graph, self.entries, access.restored)
        if counter:
            return int(self.read([counter])[counter]) if counter in access.restored else None
        paths = (value.item() for value in feeds.values() if value.shape == ())
        names = (os.fsdecode(path) for path in paths if isinstance(path, (str, bytes)))
        return next((int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match), None)


class CheckpointedSession(wrapt.ObjectProxy):
    def __init__(self, stand_in: seam.StandIn, graph: tf.Graph, owner: "Checkpointer") -> None:
        super().__init__(stand_in)
        self._self_checkpointer = owner
        self._self_model = Model(stand_in, graph)
        self._self_accesses: Dict[Any, variables.Access] = {}

    def opened(self, session: Any) -> None:
        self._self_model.session = weakref.ref(session)
        self.__wrapped__.opened(session)

    def run(self, run: seam.Run) -> List[Any]:
        model, checkpointer, key = self._self_model, self._self_checkpointer, run.key
        if key not in self._self_accesses:
            self._self_accesses[key] = variables.Access(model.graph, run)
        access = self._self_accesses[key]
        if not access.writes or os.getpid() != checkpointer.process:
            return list(self.__wrapped__.run(run))
        # An exception from a handler would make a step that is complete look like a failed one.
        with interrupts.deferred(), checkpointer.writing(model, access, run.feeds):
            return list(self.__wrapped__.run(run))

    def close(self) -> None:
        try:
            with interrupts.deferred():
                self._self_checkpointer.release(self._self_model)
        finally:
            self.__wrapped__.close()

"""A layer over a session's stand-in, which shows the checkpointer each run that writes."""

import os
import weakref
from typing import TYPE_CHECKING, Any, Dict, List, Set

import tensorflow.compat.v1 as tf
import wrapt

from din_parallel.checkpoints import inventory
from din_parallel.checkpoints.manifest import Entry
from din_parallel.compat import seam
from din_parallel.runtime import interrupts

if TYPE_CHECKING:
    from din_parallel.checkpoints.checkpointer import Checkpointer


class Model:
    """A session's variables, by the names of their nodes."""

    def __init__(self, stand_in: seam.StandIn, graph: tf.Graph) -> None:
        self.graph = graph
        self.read, self.write = stand_in.read_variables, stand_in.write_variables
        self.session: Any = lambda: None
        # Those that their initialiser was the last to write.
        self.fresh: Set[str] = set()
        # Those that training steps have written.
        self.trained: Set[str] = set()
        # Those that have been given the values of the checkpoint.
        self.resumed: Set[str] = set()
        self._entries: Dict[str, Entry] = {}
        self._version = -1

    @property
    def entries(self) -> Dict[str, Entry]:
        if self._version != self.graph.version:
            self._version, self._entries = self.graph.version, inventory.entries(self.graph)
        return self._entries


class CheckpointedSession(wrapt.ObjectProxy):
    def __init__(self, stand_in: seam.StandIn, graph: tf.Graph, owner: "Checkpointer") -> None:
        super().__init__(stand_in)
        self._self_checkpointer = owner
        self._self_model = Model(stand_in, graph)
        self._self_purposes: Dict[Any, inventory.Purpose] = {}

    def opened(self, session: Any) -> None:
        self._self_model.session = weakref.ref(session)
        self.__wrapped__.opened(session)

    def run(self, run: seam.Run) -> List[Any]:
        model, checkpointer, key = self._self_model, self._self_checkpointer, run.key
        if key not in self._self_purposes:
            self._self_purposes[key] = inventory.Purpose(model.graph, run)
        purpose = self._self_purposes[key]
        if not purpose.writes or os.getpid() != checkpointer.process:
            return list(self.__wrapped__.run(run))
        # An exception from a handler would make a step that is complete look like a failed one.
        with interrupts.deferred(), checkpointer.writing(model, purpose, run.feeds):
            return list(self.__wrapped__.run(run))

    def close(self) -> None:
        try:
            with interrupts.deferred():
                self._self_checkpointer.release(self._self_model)
        finally:
            self.__wrapped__.close()

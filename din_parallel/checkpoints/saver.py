"""Takes a checkpoint on rank 0, with what the other ranks add to it."""

import multiprocessing
import re
import threading
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Tuple

from din_parallel.checkpoints import start
from din_parallel.checkpoints.history import History
from din_parallel.checkpoints.journal import JournalFile
from din_parallel.checkpoints.manifest import Manifest, Place
from din_parallel.checkpoints.own_files import Folder, OwnFiles
from din_parallel.checkpoints.position import Position
from din_parallel.checkpoints.recorder import Recorder
from din_parallel.checkpoints.sharing import Sharing
from din_parallel.checkpoints.store import KEPT, STATE_SUFFIX, Saved
from din_parallel.runtime import wire
from din_parallel.runtime.sources import Sources, other_threads
from din_parallel.sandbox.library import real, remove_tree

if TYPE_CHECKING:
    from din_parallel.checkpoints.model import Model
    from din_parallel.checkpoints.tensors import Writer

ANSWER_SECONDS = 20.0
_DISPATCHES = re.compile(r"Pool\._handle_|Enqueuer\._run$")

# A rank's new blocks of the journal, the records after them, and its sessions' state.
Part = Tuple[List[bytes], List[Any], Dict[int, Any]]


class Saver:
    def __init__(
        self,
        folder: Folder,
        files: OwnFiles,
        sharing: Sharing,
        history: History,
        resumed: Optional[Saved],
    ) -> None:
        self._folder, self._store, self._files = folder, folder.store, files
        self._sharing, self._history = sharing, history
        self._sources = Sources()
        self._writer: Optional[Writer] = None
        self._snapshot: Optional[Dict[str, Any]] = None
        self._journals = [JournalFile(folder.path / f"journal-{n}") for n in range(sharing.size)]
        # The last checkpoints that can be replayed. None after `give_up`.
        self._replayable: Optional[List[Saved]] = []
        self.varies_from: Optional[int] = None
        self.shares_input = False
        if resumed and resumed.manifest.position:
            self._journals = start.journal_files(self._store, resumed)
            self._replayable, self.varies_from = [resumed], resumed.manifest.position.varies_from
            self.shares_input = resumed.manifest.position.shares_input
        self.last: Optional[Saved] = None

    def snapshot(self, model: "Model") -> None:
        """Save the present values, rather than later ones, until `drop_snapshot`."""
        if self._snapshot is None:
            self._snapshot = model.read_state(list(model.entries))

    def drop_snapshot(self) -> None:
        self._snapshot = None

    def give_up(self) -> None:
        """No journal can lead to this run's result, not even an earlier checkpoint's."""
        self._replayable = None

    def look_for_loaders(self, steps: int) -> None:
        """One thread that makes batches has a fixed order. Several, or processes, need not."""
        threads = other_threads()
        has_children = bool(multiprocessing.active_children())
        if self.varies_from is None and (len(threads) > 1 or has_children):
            # A pool has threads that only hand out work. With one worker, it begins in order.
            workers = [thread for thread in threads if not _DISPATCHES.search(_task_of(thread))]
            self.varies_from = 0 if steps or has_children or len(workers) > 1 else 1

    def save(self, model: "Model", position: Position, recorder: Recorder) -> Optional[str]:
        """Returns why it has failed, if it has."""
        from din_parallel.checkpoints import tensors

        found = self._snapshot or model.read(list(model.entries))
        values = {name: value for name, value in found.items() if value is not None}
        manifest = self._history.manifest(model, values)._replace(
            origin=self._folder.start.origin, code=self._sources.so_far()
        )
        if not self._writer or self._writer.entries != manifest.variables:
            self._writer = tensors.Writer(manifest.variables)
        writer, state = self._writer, position.state(model, values)
        is_whole = not recorder.is_broken and all(file.is_there() for file in self._journals)
        others = self._sharing.ask(position.steps, ANSWER_SECONDS) if is_whole else []
        if others is None:
            return f"another rank did not answer within {ANSWER_SECONDS:.0f} s."
        parts: List[Part] = [([], [], state)]
        if is_whole and all(others):
            parts = [(*recorder.take(), state), *others]
            for file, (blocks, _, _) in zip(self._journals, parts):
                file.add(blocks)
        else:
            recorder.give_up()

        def write(prefix: str) -> None:
            writer.write(prefix, values)
            real(prefix + STATE_SUFFIX).write_bytes(wire.dumps([part[1:] for part in parts]))

        try:
            self._folder.write_if_gone()
            if not recorder.is_broken:
                manifest = manifest._replace(position=self._place(model, position, recorder))
            self._add(manifest, write)
        except OSError as error:
            return f"cannot write in {self._store.name} ({error.strerror or error})."
        return None

    def _place(self, model: "Model", position: Position, recorder: Recorder) -> Place:
        for file in self._journals:
            file.flush()
        saves = self._files.keep_saves()
        if self._files.is_rewound:
            saves = sorted({*saves, *self._saves()})
        extents = [file.extent for file in self._journals]
        where = recorder.position, position.steps, model.number or 0, extents
        return Place(*where, saves, self.varies_from, self.shares_input)

    def _add(self, manifest: Manifest, write: Any) -> None:
        replayable, origin = self._replayable, self._folder.start.origin
        anchor = replayable[-1].number if replayable and not manifest.position else None
        self.last = self._store.add(
            manifest._replace(anchor=anchor), write, spared=(origin, anchor)
        )
        if replayable is not None and manifest.position:
            replayable[:] = [*replayable, self.last][-KEPT:]
            self._folder.kept.remove_all_but(self._saves())
        for folder in self._store.folders():
            if folder != self._folder.path:
                remove_tree(folder)

    def _saves(self) -> List[str]:
        places = (saved.manifest.position for saved in self._replayable or ())
        return [name for place in places if place for name in place.saves]


def _task_of(thread: threading.Thread) -> str:
    return str(getattr(getattr(thread, "_target", None), "__qualname__", ""))

"""The checkpoint directory. A checkpoint counts once its manifest is there and matches its files.

A directory may be a partial copy, as on a spot instance, so nothing relies on the order in which
files appear, and no file of a complete checkpoint is ever written again.
"""

import contextlib
import errno
import fcntl
import os
import re
import zlib
from pathlib import Path
from typing import Callable, Dict, List, NamedTuple, Optional

from din_parallel.checkpoints.manifest import Manifest
from din_parallel.errors import UsageError, say
from din_parallel.files import write_atomically

KEPT = 3
# The first number gives the order: a script may take its step back. The second is the step.
_NAME = re.compile(r"resume-(\d+)\.ckpt--?\d+")
_SUFFIXES = (".data-00000-of-00001", ".index")
# What `tf.train.latest_checkpoint` reads.
_STATE_FILE = "checkpoint"


class Saved(NamedTuple):
    prefix: str
    manifest: Manifest


class Store:
    def __init__(self, directory: str) -> None:
        self.directory = Path(directory).absolute()  # The script may change directory.
        self._number = 0
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.directory / ".resume.lock", os.O_CREAT | os.O_WRONLY, 0o666)
        except OSError as error:
            raise UsageError(f"cannot use {directory} for checkpoints: {error.strerror}.") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Others mean that it has no locks.
                raise UsageError(
                    f"another run is saving in {directory}. Give each its own --checkpoint-dir."
                ) from None

    def find_latest(self) -> Optional[Saved]:
        """The last complete checkpoint. New ones replace whatever is later."""
        names = self._names()
        for name in sorted(names, key=names.__getitem__, reverse=True):
            prefix = str(self.directory / name)
            try:
                manifest = _read(prefix)
            except ValueError as fault:
                say(f"warning: the checkpoint {prefix} is incomplete ({fault}), so it is not used.")
                continue
            self._number = names[name]
            with contextlib.suppress(OSError):
                self._write_state_file(name)
            return Saved(prefix, manifest)
        # A run may have been killed in its first save. Any later one had a complete predecessor.
        if max(names.values(), default=0) > 1:
            raise UsageError(
                f"{self.directory} has checkpoints, but none is complete. Finish copying them, or "
                "empty the directory to train from the start."
            )
        return None

    def add(self, manifest: Manifest, write: Callable[[str], None]) -> str:
        """`write` makes TensorFlow's files for a prefix. Raises `OSError`, leaving no trace."""
        try:
            return self._add(manifest, write)
        except OSError:
            if len(self._names()) < 2:
                raise
        # The disk may be full, and a new checkpoint is worth more than the spare ones.
        self._remove(lambda number: number < self._number)
        return self._add(manifest, write)

    def _add(self, manifest: Manifest, write: Callable[[str], None]) -> str:
        self.directory.mkdir(parents=True, exist_ok=True)  # Scripts clear their output.
        self._remove(lambda number: number > self._number)
        name = f"resume-{self._number + 1:06}.ckpt-{manifest.step}"
        prefix = str(self.directory / name)
        try:
            write(prefix)
            files = {suffix: _fingerprint(prefix + suffix, sync=True) for suffix in _SUFFIXES}
            write_atomically(Path(f"{prefix}.json"), manifest._replace(files=files).to_json())
        except BaseException:
            self._remove(lambda number: number > self._number)
            raise
        self._number += 1
        with contextlib.suppress(OSError):
            self._write_state_file(name)
            self._remove(lambda number: number <= self._number - KEPT)
        return prefix

    def _names(self) -> Dict[str, int]:
        matches = map(_NAME.match, os.listdir(self.directory))
        return {match[0]: int(match[1]) for match in matches if match}

    def _remove(self, is_unwanted: Callable[[int], bool]) -> None:
        for name, number in self._names().items():
            if is_unwanted(number):
                for path in self.directory.glob(f"{name}.*"):
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _write_state_file(self, name: str) -> None:
        """Unless the script keeps its own checkpoints in the same directory."""
        state_file = self.directory / _STATE_FILE
        first_line = state_file.read_bytes().partition(b"\n")[0] if state_file.exists() else b""
        if not first_line or _NAME.search(os.fsdecode(first_line)):
            write_atomically(state_file, f'model_checkpoint_path: "{name}"\n')


def _read(prefix: str) -> Manifest:
    """Raises `ValueError` with what is wrong."""
    suffix = ".json"
    try:
        manifest = Manifest.from_json(Path(prefix + suffix).read_bytes(), prefix)
        for suffix in _SUFFIXES:
            if _fingerprint(prefix + suffix) != manifest.files.get(suffix):
                raise ValueError
    except FileNotFoundError:
        raise ValueError(f"it has no {suffix} file") from None
    except ValueError:
        raise ValueError(f"its {suffix} file is cut short or damaged") from None
    except OSError as error:
        raise UsageError(f"cannot read {prefix}{suffix}: {error.strerror}.") from None
    return manifest


def _fingerprint(path: str, sync: bool = False) -> List[int]:
    checksum = 0
    with open(path, "rb") as file:
        if sync:
            os.fsync(file.fileno())
        for block in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]

"""Keeps a job's directory, its log, and a record that only the holder of its lock writes.

Each job has a record of its own, so that queues on several machines can share one directory.
"""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import List, NamedTuple, Optional

from din_parallel.errors import ToolkitError, UsageError
from din_parallel.files import write_atomically
from din_parallel.queue.sweep import Training

FORMAT_VERSION = 1


class Record(NamedTuple):
    command: List[str]
    # The slices that have finished, and the time that they took.
    slices: int = 0
    seconds: float = 0.0
    # Since the last of them.
    failures: int = 0
    # Whether a slice has found nothing left to train.
    is_exhausted: bool = False
    note: str = ""
    # Of the slice that began last.
    host: str = ""
    devices: List[str] = []  # noqa: RUF012
    began: float = 0.0


class JobFiles:
    def __init__(self, root: Path, training: Training) -> None:
        self.training = training
        # Apart, since scripts clear their directory.
        self.directory = root / "jobs" / training.name
        self.workdir = training.workdir(str(self.directory))
        # Only then does the queue make it.
        self.owns_workdir = self.directory in (self.workdir, *self.workdir.parents)
        self.log = root / "logs" / f"{training.name}.log"
        self.steps, self.record, self._lock = (
            root / "state" / f"{training.name}.{kind}" for kind in ("steps", "json", "lock")
        )

    def read(self) -> Record:
        try:
            fields = json.loads(self.record.read_bytes())
            if fields["version"] > FORMAT_VERSION:
                raise UsageError(f"{self.record} is from a later din-parallel: upgrade this one.")
            return Record(*(fields[name] for name in Record._fields))
        except FileNotFoundError:
            return Record(self.training.signature)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ToolkitError(
                f"cannot read {self.record} ({error}). Without it, the job's slices start over."
            ) from None

    def write(self, record: Record) -> None:
        write_atomically(self.record, json.dumps({"version": FORMAT_VERSION, **record._asdict()}))

    def is_done(self, record: Record) -> bool:
        is_exhausted = record.is_exhausted and record.command == self.training.signature
        return is_exhausted or record.slices >= self.training.slices

    def has_failed(self, record: Record) -> bool:
        is_corrected = record.command != self.training.signature
        return record.failures > self.training.retries and not (
            is_corrected or self.is_done(record)
        )

    def forget_failures(self) -> None:
        lock = self.lock()
        if lock is not None:
            with open(lock):
                if self.has_failed(self.read()):
                    self.write(self.read()._replace(failures=0, note=""))

    def lock(self) -> Optional[int]:
        """Return a descriptor that holds the lock while it is open, or None if that is taken."""
        for directory in (self._lock.parent, self.log.parent):
            directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._lock, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def is_running(self) -> bool:
        try:
            with contextlib.suppress(FileNotFoundError), open(self._lock) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            raise ToolkitError(f"cannot test the lock {self._lock}: {error.strerror}.") from None
        return False


class JobStatus(NamedTuple):
    """Describes a job at one moment."""

    files: JobFiles
    is_running: bool
    record: Record

    @classmethod
    def of(cls, files: JobFiles) -> "JobStatus":
        # In this order, the record of a job that is not running is its last slice's.
        return cls(files, files.is_running(), files.read())

    @property
    def state(self) -> str:
        if self.is_running:
            return "running"
        if self.files.is_done(self.record):
            return "done"
        return "failed" if self.files.has_failed(self.record) else "waiting"

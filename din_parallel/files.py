"""Writing a file so that a crash leaves the old one or the new one."""

import contextlib
import os
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    with open(draft, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some mounts cannot.
        os.fsync(directory)
    os.close(directory)

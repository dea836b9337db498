"""Compiles the libraries of this package when they are first needed. Each has a folder."""

import hashlib
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import List, Mapping

from din_parallel.errors import ToolkitError
from din_parallel.files import cache_directory

LOOPBACK, SANDBOX = "loopback", "sandbox"
PRELOAD = "LD_PRELOAD"
# Fortified headers would define some of the very functions that the libraries replace.
_FLAGS = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]


def library(name: str) -> str:
    """Return the path of a library, compiled for this host. Raises `ToolkitError`."""
    sources = sorted(Path(__file__).with_name(name).glob("*.[ch]"))
    host = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    recipe = repr((_FLAGS, host, [source.read_bytes() for source in sources]))
    file_name = f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    folders = [Path(sys.prefix, "lib", "din-parallel"), cache_directory()]
    # The loader splits its list at these characters.
    paths = [folder / file_name for folder in folders if not re.search(r"[\s:]", str(folder))]
    for path in paths:
        if os.path.exists(path):
            return str(path)
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _compile([str(source) for source in sources if source.suffix == ".c"], path)
        except OSError:
            continue
        return str(path)
    raise ToolkitError(
        f"cannot write {file_name} in {' or '.join(map(str, folders))}. Point DIN_PARALLEL_CACHE "
        "at a writable directory that has no space in its path."
    )


def preloading(name: str, environment: Mapping[str, str]) -> str:
    """Return the environment's `LD_PRELOAD` with a library added."""
    return ":".join(filter(None, [library(name), environment.get(PRELOAD)]))


def _compile(sources: List[str], path: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Several ranks may get here at once.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        command = [*compiler, *_FLAGS, "-o", str(draft), *sources, "-ldl"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", None) or error
            raise ToolkitError(
                f"cannot compile {path.name} on {socket.gethostname()} ({why}). Install a C "
                "compiler there, and run `din-parallel setup`."
            ) from None
        draft.replace(path)

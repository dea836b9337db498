"""Compiles the libraries of this package when they are first needed. Each has a folder."""

import fcntl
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
from typing import List, Mapping, Sequence

from din_parallel.errors import ToolkitError
from din_parallel.files import cache_directory

C_LIBRARIES = "lists", "loopback", "sandbox", "shared", "startup"
LISTS, LOOPBACK, SANDBOX, SHARED, STARTUP = C_LIBRARIES
PRELOAD = "LD_PRELOAD"
# The sandbox leaves a path alone if it begins so.
REAL = "/proc/self/root"
_HERE = Path(__file__).parent
_FLAGS = ["-O2", "-shared", "-fPIC"]
# Fortified headers would define some of the very functions that the libraries replace.
_C_FLAGS = ["-std=gnu11", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", "-ldl"]


def library(name: str) -> str:
    """Return the path of a C library, compiled for this host. Raises `ToolkitError`."""
    return _built(
        name, os.environ.get("CC") or "cc", _C_FLAGS, sorted(_HERE.glob(f"{name}/*.[ch]"))
    )


def kernels() -> str:
    """Return the path of the toolkit's own ops, compiled for this Python's TensorFlow."""
    import tensorflow as tf

    flags = ["-std=c++14", "-DNDEBUG", "-ftree-vectorize", "-w", *tf.sysconfig.get_compile_flags()]
    sources = [*sorted(_HERE.glob("kernels/*.[ch]*")), _HERE / SHARED / "shared.h"]
    compiler = os.environ.get("CXX") or "c++"
    flags += tf.sysconfig.get_link_flags()
    return _built("kernels", compiler, flags, sources, f"{tf.__version__} {tf.version.GIT_VERSION}")


def preloading(name: str, environment: Mapping[str, str]) -> str:
    """Return the environment's `LD_PRELOAD` with a library added."""
    return ":".join(filter(None, [library(name), environment.get(PRELOAD)]))


def _built(
    name: str, compiler: str, flags: Sequence[str], sources: Sequence[Path], against: str = ""
) -> str:
    host = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"), against
    # An environment may be moved, or be reached by another path.
    settings = [flag for flag in (*_FLAGS, *flags) if not flag.startswith(("-I", "-L"))]
    recipe = repr((settings, host, [source.read_bytes() for source in sources]))
    file_name = f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    folders = [Path(sys.prefix, "lib", "din-parallel"), cache_directory()]
    # The loader splits its list at these characters.
    paths = [folder / file_name for folder in folders if not re.search(r"[\s:]", str(folder))]
    for path in paths:
        if os.path.exists(path):
            return str(path)
    units = [str(source) for source in sources if source.suffix in (".c", ".cc")]
    for path in paths:
        # A library is no file of the script's, and the loader would not look in an overlay.
        real = Path(REAL + str(path.absolute()))
        try:
            real.parent.mkdir(parents=True, exist_ok=True)
            _compile([*shlex.split(compiler), *_FLAGS, *units, *flags], real)
        except OSError:
            continue
        return str(path)
    raise ToolkitError(
        f"cannot write {file_name} in {' or '.join(map(str, folders))}. Point DIN_PARALLEL_CACHE "
        "at a writable directory that has no space in its path."
    )


def _compile(command: List[str], path: Path) -> None:
    # Several ranks may get here at once, and a compiler needs a gigabyte for TensorFlow's headers.
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            draft = Path(directory, path.name)
            variables = {name: value for name, value in os.environ.items() if name != PRELOAD}
            try:
                subprocess.run(
                    [*command, "-o", str(draft)],
                    env=variables,
                    check=True,
                    capture_output=True,
                    errors="replace",
                )
            except (OSError, subprocess.CalledProcessError) as error:
                is_cpp = any(word.endswith(".cc") for word in command)
                why = getattr(error, "stderr", None) or error
                raise ToolkitError(
                    f"cannot compile {path.name} on {socket.gethostname()} ({why}). Install a "
                    f"{'C++' if is_cpp else 'C'} compiler there, and run `din-parallel setup`."
                ) from None
            draft.replace(path)

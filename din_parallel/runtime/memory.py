"""How much memory a process has needed, and how much more it could have."""

import contextlib
import resource
from pathlib import Path
from typing import Iterator, Union

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def peak_memory_bytes(process: Union[int, str] = "self") -> int:
    # Unlike getrusage's figure, this one does not start from the parent's at exec.
    with open(f"/proc/{process}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def free_memory_bytes() -> int:
    """The least that the machine, the process' own limits and its control groups leave."""
    used = psutil.Process().memory_info()
    limits = ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data))
    own = [
        resource.getrlimit(kind)[0] - taken
        for kind, taken in limits
        if resource.getrlimit(kind)[0] >= 0
    ]
    return max(0, min(psutil.virtual_memory().available, *own, *_room_in_cgroups(), 1 << 62))


def _room_in_cgroups() -> Iterator[int]:
    """Cached files do not count, since the kernel drops them to make room."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        limit, key = (
            ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        )
        for folder in (Path(path), *Path(path).parents) if controllers in ("", "memory") else ():
            group = _CGROUPS / controllers / folder.relative_to("/")
            # A group that has no limit says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))[key]
                yield int((group / limit).read_text()) - int(used)

"""How much memory a process has needed."""

from typing import Union


def peak_memory_bytes(process: Union[int, str] = "self") -> int:
    # Unlike getrusage's figure, this one does not start from the parent's at exec.
    with open(f"/proc/{process}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

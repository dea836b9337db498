"""How much memory this process has needed."""


def peak_memory_bytes() -> int:
    # Unlike getrusage's figure, this one does not start from the parent's at exec.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

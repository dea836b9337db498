"""Reading what a program has shown on a pseudo-terminal."""

import contextlib


def shown_on(screen):
    """All that was written to the other end, which must be closed. One read may give only part."""
    pieces = []
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while not pieces or pieces[-1]:
            pieces.append(file.read(1 << 16))
    return b"".join(pieces).decode(errors="replace")

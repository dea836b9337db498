"""Shows how far the runs have got: a bar on a terminal, and a line for each run anywhere."""

import shutil
import sys
import time

_BAR_WIDTH = 20
_SECONDS_BETWEEN_DRAWINGS = 0.2


class Progress:
    def __init__(self, runs: int, steps: int) -> None:
        self._runs, self._steps = runs, steps
        self._done = 0
        self._label = ""
        self._started = time.monotonic()
        self._drawn_at = 0.0

    def begin(self, label: str) -> None:
        self._label = "".join(c if c.isprintable() else "?" for c in label)
        self._drawn_at = 0.0
        self.show(0)

    def show(self, steps: int) -> None:
        now = time.monotonic()
        if not sys.stderr.isatty() or now - self._drawn_at < _SECONDS_BETWEEN_DRAWINGS:
            return
        self._drawn_at = now
        share = (self._done + steps / self._steps) / self._runs
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        state = f"step {steps} of {self._steps}" if steps else "starting"
        minutes = (now - self._started) * (1 - share) / share / 60 if self._done else None
        left = "" if minutes is None else f" {minutes:.0f} min left,"
        text = f"[{bar}]{left} {self._label}: {state}"
        self._print(text[: shutil.get_terminal_size().columns - 1], end="")

    def end(self, outcome: str, cancelled: int = 0) -> None:
        """`cancelled` later runs will not take place."""
        self._done += 1
        self._runs -= cancelled
        self._print(f"[{self._done}/{self._runs}] {self._label}: {outcome}", end="\n")

    def clear(self) -> None:
        self._print("", end="")

    @staticmethod
    def _print(text: str, end: str) -> None:
        wipe = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(wipe + text, end=end, file=sys.stderr, flush=True)

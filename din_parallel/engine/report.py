"""What a run did, for the closing summary and for `--report`."""

import contextlib
import copy
import threading
import time
from typing import Any, Dict, Iterator, List, Sequence, Set

from din_parallel.errors import docs_page

FORMAT_VERSION = 1

_ACTIVITIES = {
    "compute": "computing",
    "collectives": "in collectives",
    "dealing": "dealing and collecting rows",
    "variables": "copying variables",
    "planning": "planning",
    "input": "reading input",
    "verifying": "verifying",
    "single": "in runs on rank 0 alone",
    "script": "in the script's own Python",
}


def most_gain(divided_share: float, ranks: int) -> float:
    return 1 / (1 - divided_share + divided_share / ranks)


class Report:
    """Counts steps, rows and rank 0's seconds. Any thread may add to it."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.activities = dict(_ACTIVITIES)
        self.train_steps = {"split": 0, "single": 0}
        # Those of earlier runs, which this one has answered from their journal.
        self.replayed_steps = 0
        self.other_runs = {"split": 0, "single": 0}
        self.rows_per_rank = [0] * world_size
        # The proportion in which rows were dealt at the end, and how often it had changed.
        self.shares: Sequence[float] = [1] * world_size
        self.share_changes = 0
        self.variables_sent: Dict[str, int] = {}
        self.sharded_variables: Set[str] = set()
        self.drift_repairs = 0
        self.peak_memory_bytes: List[int] = []
        self._seconds = dict.fromkeys(_ACTIVITIES, 0.0)
        # In the split training steps: those that were divided, and all.
        self.operations = (0.0, 0.0)
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._thread = threading.local()

    def count_single(self, training: bool, rows: int) -> None:
        with self._lock:
            (self.train_steps if training else self.other_runs)["single"] += 1
            self.rows_per_rank[0] += rows if training else 0

    def count_split(self, training: bool, rows: List[int]) -> None:
        with self._lock:
            (self.train_steps if training else self.other_runs)["split"] += 1
            if training:
                for rank, count in enumerate(rows):
                    self.rows_per_rank[rank] += count

    def count_sent(self, variable: str, size: int, is_repair: bool) -> None:
        with self._lock:
            self.variables_sent[variable] = self.variables_sent.get(variable, 0) + size
            self.drift_repairs += is_repair

    def count_operations(self, divided: float, total: float) -> None:
        """Of a split training step."""
        with self._lock:
            self.operations = (self.operations[0] + divided, self.operations[1] + total)

    @property
    def divided_share(self) -> float:
        """Over all training steps. One on rank 0 alone counts as an average one, undivided."""
        divided, total = self.operations
        steps = self.train_steps
        return divided / total * steps["split"] / sum(steps.values()) if total else 0.0

    @property
    def seconds(self) -> Dict[str, float]:
        """By activity, so far."""
        with self._lock:
            return dict(self._seconds)

    def add_seconds(self, activity: str, seconds: float) -> None:
        self._thread.counted = getattr(self._thread, "counted", 0.0) + seconds
        with self._lock:
            self._seconds[activity] += seconds

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Count the time of a block, less what this thread counts otherwise within it."""
        started = time.monotonic() - getattr(self._thread, "counted", 0.0)
        try:
            yield
        finally:
            now = time.monotonic() - getattr(self._thread, "counted", 0.0)
            self.add_seconds(activity, now - started)

    def finish(self, peak_memory_bytes: List[int]) -> None:
        self.peak_memory_bytes = peak_memory_bytes
        total = time.monotonic() - self._started
        self._seconds["script"] = max(0.0, total - sum(self._seconds.values()))
        self._seconds["total"] = total

    def so_far(self) -> "Report":
        """Return a finished copy, while the job goes on."""
        report = copy.copy(self)
        report._seconds = self.seconds
        report.finish([])
        return report

    def to_json(self) -> Dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "mode": "split",
            "world_size": self.world_size,
            "train_steps": self.train_steps,
            "replayed_steps": self.replayed_steps,
            "other_runs": self.other_runs,
            "divided_share": round(self.divided_share, 4),
            "rows_per_rank": self.rows_per_rank,
            "shares": [round(share / sum(self.shares), 4) for share in self.shares],
            "share_changes": self.share_changes,
            "seconds": {name: round(value, 4) for name, value in self._seconds.items()},
            "variable_bytes_sent": self.variables_sent,
            "sharded_variables": sorted(self.sharded_variables),
            "drift_repairs": self.drift_repairs,
            "peak_memory_bytes": self.peak_memory_bytes,
        }

    def summary(self) -> str:
        steps = self._describe_steps()
        if self.share_changes:
            shares = ", ".join(f"{share / sum(self.shares):.0%}" for share in self.shares)
            steps += f".\n  Shares followed the ranks' speeds, and ended at {shares}"
        spent = sorted(self.activities, key=lambda name: -self._seconds[name])
        parts = [
            f"{self._seconds[name]:.1f} {self.activities[name]}"
            for name in spent
            if self._seconds[name] >= 0.05
        ]
        return f"{steps}.\n  Of {self._seconds['total']:.1f} s: {', '.join(parts) or 'all idle'}."

    def _describe_steps(self) -> str:
        split, single = self.train_steps["split"], self.train_steps["single"]
        if self.world_size == 1:
            steps = f"{single} training steps ran on one rank; pass -np to split them"
        else:
            steps = (
                f"{split} of {split + single} training steps and {self.other_runs['split']} other "
                f"runs were split over {self.world_size} ranks; training rows by rank: "
                + ", ".join(map(str, self.rows_per_rank))
            )
            if split:
                share = self.divided_share
                steps += f".\n  About {share:.0%} of the training's arithmetic was divided"
            elif single or not self.replayed_steps:
                page = docs_page("split-mode.md")
                steps += f".\n  No training was split. See 'What is split' in {page}"
                if not single:
                    steps += ".\n  A trainer that another program starts needs --exec PROGRAM"
        return steps

"""What a replicated run did. It has the keys of split mode's report, and a few more."""

from typing import Any, Dict, List, Set

from din_parallel.engine.report import Report


class ReplicaReport(Report):
    def __init__(self, world_size: int) -> None:
        super().__init__(world_size)
        self.activities.update(dealing="meeting the other ranks", single="in runs of its own")
        self.dropped_rows = 0
        # False once a remainder was too long to count to its end.
        self.dropped_all_counted = True
        # Accumulated for an update that has not come.
        self.unapplied_rows = 0
        self.has_summed_loss = False
        self.sharding: Dict[str, str] = {}
        # The readers of data that the hosts have divided already.
        self.sharded_within_hosts: Set[str] = set()
        self.sparse_exchange: Dict[str, str] = {}
        # All merges, those that a save or an evaluation called for, and what a rank put into them.
        self.merges = self.early_merges = self.merged_bytes = 0
        self.warnings: List[str] = []

    def to_json(self) -> Dict[str, Any]:
        return {
            **super().to_json(),
            "mode": "replicate",
            "dropped_rows": self.dropped_rows,
            "unapplied_rows": self.unapplied_rows,
            "summed_loss": self.has_summed_loss,
            "sharding": self.sharding,
            "sharded_within_hosts": sorted(self.sharded_within_hosts),
            "sparse_exchange": self.sparse_exchange,
            "merges": self.merges,
            "early_merges": self.early_merges,
            "merged_bytes": self.merged_bytes,
            "warnings": self.warnings,
        }

    def _describe_steps(self) -> str:
        steps = sum(self.train_steps.values())
        if self.world_size == 1:
            text = f"{steps} training steps ran on one rank; pass -np to replicate them"
        else:
            text = f"{steps} training steps ran on {self.world_size} replicas; rows by rank: "
            text += ", ".join(map(str, self.rows_per_rank))
            if not steps:
                text += ".\n  No training ran in a Session, so each rank did all the work"
        if self.merges:
            text += (
                f".\n  They trained apart and merged {self.merges} time(s), {self.early_merges} of "
                "them early for a save or an evaluation, so the result is not that of "
                "synchronous training"
            )
        if self.sharding:
            text += f".\n  Input was sharded by {' and '.join(sorted({*self.sharding.values()}))}"
        if self.sharded_within_hosts:
            text += ", within each host's own part"
        if self.dropped_rows:
            count = f"{'' if self.dropped_all_counted else 'Over '}{self.dropped_rows}"
            text += f".\n  {count} row(s) were dropped, so that uneven shards ended together"
        if self.unapplied_rows:
            text += f".\n  {self.unapplied_rows} row(s) were accumulated, but never applied"
        return text

"""The tally and the verdict of `din-parallel verify`."""

from typing import TYPE_CHECKING, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from din_parallel import terminal

if TYPE_CHECKING:
    from din_parallel.engine.comparison import Difference

# Rounding alone fails a step now and then, where a ReLU or a maximum flips. A fault fails most.
FAILURES_IN_A_ROW = 3
_MOST_FAILING_SHARE = 0.25
_MOST_THAT_ROUNDING_EXPLAINS = 0.25

_TITLES = {
    "fetch": "Fetch",
    "gradient": "Gradient of",
    "variable": "Variable",
    "exchanged": "Exchanged tensor",
}


class Finding(NamedTuple):
    kind: str
    name: str
    difference: "Difference"
    # False if the difference is only shown, because another finding stands for it.
    judged: bool = True

    @property
    def fails(self) -> bool:
        return self.judged and not self.difference.agrees


class _Row(NamedTuple):
    largest: float = 0.0
    relative: float = 0.0
    failures: int = 0
    judged: bool = True


class Verification:
    def __init__(self, steps: int, rtol: float) -> None:
        self.rtol = rtol
        self._wanted = steps
        self._rows: Dict[Tuple[str, str], _Row] = {}
        self._failed: List[bool] = []
        self._really_split = self._steered = 0
        self._fault: Optional[str] = None
        # For replicate mode: what became of each comparison with the script's own stream.
        self._input_checks: List[Optional[bool]] = []

    @property
    def is_over(self) -> bool:
        return len(self._failed) >= self._wanted or self._fault is not None

    def record(
        self, findings: Sequence[Finding], really_split: bool, is_steered: bool = False
    ) -> None:
        """`is_steered` if one process has had to follow the ranks at ops that amplify rounding."""
        # Each replica has its own finding about a tensor. The worst stands for the step.
        by_size = sorted(findings, key=lambda finding: (finding.fails, finding.difference.relative))
        worst_of = {finding[:2]: finding for finding in (*findings, *by_size)}
        for key, finding in worst_of.items():
            difference = finding.difference
            row = self._rows.get(key, _Row())
            self._rows[key] = _Row(
                max(row.largest, difference.largest),
                max(row.relative, difference.relative),
                row.failures + finding.fails,
                finding.judged,
            )
        failures = [finding for finding in findings if finding.fails]
        self._failed.append(bool(failures))
        self._really_split += really_split
        self._steered += is_steered and not failures
        for finding in findings:
            if finding.kind in ("gradient", "variable") and not finding.difference.is_number:
                self.fail(f"{finding.name} becomes NaN on one device, so nothing can be proved")
        worst = max(failures, key=lambda finding: finding.difference.relative, default=None)
        if self._failed[-FAILURES_IN_A_ROW:] == [True] * FAILURES_IN_A_ROW:
            self.fail(f"{FAILURES_IN_A_ROW} steps in a row differ")
        elif worst and worst.difference.relative > _MOST_THAT_ROUNDING_EXPLAINS:
            self.fail(
                f"in step {len(self._failed)}, {worst.name} differs by more than rounding can"
            )

    def check_input(self, agrees: Optional[bool]) -> None:
        """Note whether a step had the script's next batches. None if that cannot be told."""
        self._input_checks.append(agrees)
        if agrees is False:
            step = len(self._failed) + 1
            self.fail(f"step {step} did not get the next batches of the script's own input")

    def fail(self, reason: str) -> None:
        self._fault = self._fault or reason

    def objection(self) -> Optional[str]:
        steps, failed = len(self._failed), sum(self._failed)
        if self._fault:
            return self._fault
        if not steps:
            return "no training step was split"
        if failed > _MOST_FAILING_SHARE * steps:
            return f"{failed} of {steps} steps differ"
        return None if self._really_split else "no step had two rows or more to divide"

    def text(self, ranks: int, divided_share: float) -> str:
        steps, failed, objection = len(self._failed), sum(self._failed), self.objection()
        if objection:
            return "\n".join([*self._table(), f"FAILED: {objection}."])
        lines = [
            *self._table(),
            f"PASSED: {steps - failed} of {steps} training steps on {ranks} ranks agree with one "
            f"process within rtol {self.rtol:g}.",
            f"About {divided_share:.0%} of their arithmetic was divided.",
        ]
        if self._input_checks:
            lines.append(
                "Their batches were the next ones of the script's own input."
                if all(self._input_checks)
                else "Their batches could not all be compared with the script's own input, which "
                "is random, made in Python or sharded by the script."
            )
        if self._steered:
            lines.append(
                f"In {self._steered} of them an op such as a ReLU's gradient amplified rounding, "
                "so they were compared layer by layer."
            )
        if failed:
            lines.append("So few differ as when rounding flips a ReLU or a maximum.")
        if steps < self._wanted:
            lines.append(f"The script ended before step {self._wanted}.")
        return "\n".join(lines)

    def _table(self) -> Iterator[str]:
        for kind, title in _TITLES.items():
            rows = {name: row for (of, name), row in self._rows.items() if of == kind}
            if kind == "exchanged" and rows:
                # They are too many to list, and each leads to a gradient or a fetch.
                worst = max(rows, key=lambda name: rows[name].relative)
                rows = {name: row for name, row in rows.items() if row.failures or name == worst}
                title = "Worst exchanged tensor"
            if not rows:
                continue
            lines = [
                [
                    name,
                    f"{row.largest:.1e}",
                    (f"{row.relative:.1e}" if row.judged else "by its gradient")
                    + (f"  DIFFERS in {row.failures} of the steps" if row.failures else ""),
                ]
                for name, row in rows.items()
            ]
            yield terminal.table([title, "largest difference", "relative"], lines)
            yield ""

"""The sentences that the reports share."""

from typing import List

from din_parallel.bench.reports.wording import count

HEADING = "din-parallel bench"
NO_VERDICT = "Benchmark results"
NOT_BROKEN_DOWN = "not broken down"
NO_ERROR = "No error text was recorded."

COLUMNS = (
    "Figures are medians, with the lowest and highest repeat. 'vs plain' is the speed-up over the "
    "unchanged script and 'vs tuned' over one tuned device; efficiency is the latter divided by "
    "the ranks."
)
OVERSUBSCRIBED = "An oversubscribed run had more ranks than devices, so it does not show scaling."
STEP = (
    "'Other' is evaluation and other runs of the model. A port reports only whole steps, so its "
    "time is not broken down."
)
LOSS = "One repeat of each run, timed from the start of its process, so warm-up is included."
MEMORY = "The peak of each process. The peaks need not coincide, so their sum is an upper bound."


def verdict(results: dict) -> List[str]:
    """The headline, then the sentences that support it."""
    return results.get("verdict") or [NO_VERDICT]


def notes(results: dict) -> List[str]:
    unfinished = ["Incomplete: these figures come from the rounds that had finished."]
    return unfinished * (results.get("complete") is False) + (results.get("notes") or [])


def columns(results: dict) -> str:
    crowded = any(run.get("oversubscribed") for run in results["runs"])
    return f"{COLUMNS} {OVERSUBSCRIBED}" if crowded else COLUMNS


def method(results: dict) -> str:
    repeats = (results.get("settings") or {}).get("repeats")
    if repeats == 1:
        rounds = "Each contender ran once, so the spread of its figures is unknown."
    else:
        many = f"{count(repeats)} rounds" if isinstance(repeats, int) else "rounds"
        rounds = (
            f"The contenders took turns in {many}; each figure is the median over the rounds, "
            "and each speed-up is a ratio within one round."
        )
    return (
        f"{rounds} Warm-up, from the start of the process to the end of the warm-up steps, "
        "includes planning and is left out of every speed."
    )

"""Says, once a run, where a training step departs from one process at N times the batch."""

from typing import TYPE_CHECKING

from din_parallel.graph.replicated.study import USE_SPLIT_MODE, Study
from din_parallel.split.blame import source_line

if TYPE_CHECKING:
    from din_parallel.replicate.crew import Crew


def give(crew: "Crew", study: Study) -> None:
    if crew.size == 1:
        return

    def described(name: str, what: str) -> str:
        operation = study.subgraph.graph.get_operation_by_name(name)
        line = source_line(operation)
        return f"{operation.type} op '{name}'{f' ({line})' if line else ''} {what}"

    for name, why in study.doubts().items():
        crew.warn_once(
            f"the result will not be that of one process at {crew.size} times the batch. The "
            f"{described(name, why)}, and each rank does that with its own rows. {USE_SPLIT_MODE}",
            topic="inexact",
        )
    for name, guess in study.survey.guesses.items():
        if name in study.survey.in_loss | study.counters:
            crew.warn_once(f"the {described(name, guess)}.", topic=guess)
    for name in sorted(study.own_variables):
        crew.warn_once(
            f"the variable {name} holds state for each row of a batch. Every rank keeps its own, "
            "and checkpoints have rank 0's.",
            topic="own state",
        )
    if study.derivations and not study.reductions:
        crew.warn_once("a training step reads no input, so every rank does the same work.")

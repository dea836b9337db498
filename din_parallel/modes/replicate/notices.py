"""Says, once a run, where a training step departs from one process at N times the batch."""

from typing import TYPE_CHECKING

from din_parallel.engine.blame import source_line
from din_parallel.errors import say
from din_parallel.graph.replicated.merging import Roles
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.replicated.study import Study

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew


def give(crew: "Crew", study: Study) -> None:
    if crew.size == 1:
        return

    def described(name: str, what: str) -> str:
        operation = study.subgraph.graph.get_operation_by_name(name)
        line = source_line(operation)
        return f"{operation.type} op '{name}'{f' ({line})' if line else ''} {what}"

    for name, why in () if crew.merger else study.doubts().items():
        crew.warn_once(
            f"the result will not be that of one process at {crew.size} times the batch. The "
            f"{described(name, why)}, and each rank does that with its own rows. {USE_SPLIT_MODE}",
            topic="inexact",
        )
    for name, why in study.doubts_of_results().items():
        crew.warn_once(
            "a value that the script fetches is made of each rank's own, and only approximates "
            f"the whole job's. The {described(name, why)}. Training is not affected.",
            topic="inexact fetch",
        )
    for name, guess in study.survey.constants.guesses.items():
        crew.warn_once(f"the {described(name, guess)}.", topic=guess)
    if study.losses.any_is_summed and not crew.report.has_summed_loss:
        crew.report.has_summed_loss = True
        if crew.rank == 0:
            say(
                "the loss is a sum over the batch, so the ranks' gradients are added, not "
                "averaged. If the script divides by its batch size in some other place, such as "
                f"the learning rate, its steps are {crew.size} times too long."
            )
    for name in sorted(study.stores.own_variables):
        crew.warn_once(
            f"the variable {name} holds state for each row of a batch. Every rank keeps its own, "
            "and checkpoints have rank 0's.",
            topic="own state",
        )
    if study.derivations and not study.reductions:
        crew.warn_once("a training step reads no input, so every rank does the same work.")


def give_for_merging(crew: "Crew", study: Study, roles: Roles) -> None:
    for tensor in study.fetches:
        reader = study.subgraph.producer(tensor)
        is_read = reader is not None and reader.op == "ReadVariableOp"
        name = study.effects.variable_behind(reader.inputs[0] if reader and is_read else tensor)
        if name in roles.model - roles.once_a_step:
            crew.warn_once(
                f"a training step fetches {name}, and gets the rank's own, unmerged value. Fetch "
                "it in a run of its own for that of the whole job.",
                topic="unmerged fetch",
            )

"""Warns of what a step gives the script or a checkpoint that is only one rank's."""

from typing import Optional

from din_parallel.engine.blame import source_line
from din_parallel.graph.replicated.aggregation import LOCAL, SUM
from din_parallel.graph.replicated.analysis import Analysis, fetches_gradients
from din_parallel.graph.replicated.merging import Roles
from din_parallel.notices import Notices


def give(notices: Notices, analysis: Analysis, roles: Optional[Roles]) -> None:
    subgraph = analysis.subgraph
    for tensor in subgraph.fetches:
        is_scalar = analysis.shapes[tensor].shape == ()
        is_count = is_scalar and subgraph.dtype(tensor).is_integer
        if is_count and analysis.aggregations.of(tensor) == LOCAL:
            line = source_line(subgraph.graph.get_tensor_by_name(tensor).op)
            notices.warn_once(
                f"the script fetches the integer {tensor}{f' ({line})' if line else ''}, which is "
                "not a plain count of rows, and so gets its value for rank 0's batch. Training is "
                "not affected.",
                topic="own fetch",
            )
        if analysis.aggregations.of(tensor) == SUM and fetches_gradients(subgraph):
            notices.warn_once(
                f"the script fetches a gradient, which is averaged over the ranks, and {tensor}, "
                "which is added up over them. Do not divide the one by the other.",
                topic="gradient beside a sum",
            )
        variable = analysis.effects.variable_read_by(tensor)
        if roles and variable in roles.model - roles.once_a_step:
            notices.warn_once(
                f"a training step fetches {variable}, and gets the rank's own, unmerged value. "
                "Fetch it in a run of its own for that of the whole job.",
                topic="unmerged fetch",
            )
    for name in sorted(analysis.stores.own_variables):
        notices.warn_once(
            f"the variable {name} holds state for each row of a batch. Every rank keeps its own, "
            "and checkpoints have rank 0's.",
            topic="own state",
        )
    if analysis.derivations and analysis.writers and not analysis.reductions:
        notices.warn_once("a training step reads no input, so every rank does the same work.")

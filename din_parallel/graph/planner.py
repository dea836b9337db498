"""Finds the plan that divides the most of a run."""

from __future__ import annotations

import itertools

from din_parallel.graph.batch import Batch, Feeds, readings
from din_parallel.graph.cost import divided_share
from din_parallel.graph.effects import Effects
from din_parallel.graph.flow import Flow
from din_parallel.graph.layouts import WHOLE, Rows
from din_parallel.graph.partition import Partition
from din_parallel.graph.plan import Plan
from din_parallel.graph.rewrite import rewrite
from din_parallel.graph.shapes import Shapes
from din_parallel.graph.subgraph import Subgraph, Unsplittable

_MOST_READINGS = 6
_GOOD_SHARE = 0.9
# A plan for one batch size is made again for each other size, so it must be clearly better.
_WORTH_CHANGING = 0.1


def make_plan(
    name: str,
    subgraph: Subgraph,
    effects: Effects,
    feeds: Feeds,
    lenient: bool = False,
    trust_shapes: bool = True,
) -> Plan:
    """A plan for feeds like these. Raises `Unsplittable`.

    If `lenient`, it may divide nothing, which will do for an odd batch among ordinary ones.
    """
    effects.require_portable()
    flow = Flow(subgraph)
    best, best_share = None, 0.0
    for batch in itertools.islice(readings(subgraph, feeds), _MOST_READINGS):
        partition = Partition(subgraph, flow, Shapes(subgraph, flow, batch, feeds), batch)
        share = divided_share(partition)
        if best is None or share > best_share + (_WORTH_CHANGING if best_share else 0.0):
            best, best_share = partition, share
        if best_share >= _GOOD_SHARE:
            break
    if best is None:
        raise Unsplittable(
            effects.main_op,
            "depends on no batch of rows that could be divided among the ranks",
            "Pass the examples in through feed_dict, with one row for each.",
        )
    if not best_share and not lenient:
        raise Unsplittable(
            _first_to_gather(best) or effects.main_op,
            "needs all the rows at once, which leaves no arithmetic to divide",
            "Apply it to the batch before feeding it.",
        )
    return rewrite(name, best, effects, trust_shapes)


def _first_to_gather(partition: Partition) -> str | None:
    for block in partition.flow.blocks:
        for node in block.nodes:
            for tensor, want in zip(node.inputs, partition.decisions[node.name].inputs):
                if want == WHOLE and isinstance(partition.layouts[tensor], Rows):
                    return node.name
    return None


def make_whole_plan(name: str, subgraph: Subgraph, feeds: Feeds) -> Plan:
    """A plan that one rank runs by itself."""
    flow = Flow(subgraph)
    batch = Batch({}, (), None, {})
    partition = Partition(subgraph, flow, Shapes(subgraph, flow, batch, feeds), batch)
    return rewrite(name, partition, Effects(subgraph))

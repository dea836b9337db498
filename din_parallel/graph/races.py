"""Settles the order of a read and an update of one variable, where the graph leaves it open.

On one device that is a race, which the read nearly always wins. Ranks must not decide it each for
itself, or their variables would part.
"""

from __future__ import annotations

from typing import Iterator

from din_parallel.graph.effects import Effects, varying_nodes
from din_parallel.graph.flow import Flow
from din_parallel.graph.subgraph import Node, Subgraph


def put_reads_first(subgraph: Subgraph, effects: Effects) -> None:
    """Add control edges from the reads that wait for no update."""
    if not effects.writers:
        return
    flow = subgraph.derived(Flow)
    updated = subgraph.descendants(node.name for node in effects.writers)
    late = varying_nodes(subgraph)
    exits = {
        block.loop: [node for node in block.nodes if not flow.frame(node.name)]
        for block in flow.blocks
        if block.loop
    }

    def reads(variable: str) -> Iterator[Node]:
        """The first ops, outside loops and branches, by which its value has been used."""
        seen: set[str] = set()
        pending = [subgraph.nodes[variable]]
        while pending:
            node = pending.pop()
            if node.name in seen or node.name in updated:
                continue
            seen.add(node.name)
            if flow.frame(node.name):
                pending += exits[flow.frame(node.name)[0]]
                continue
            if node.name != variable and not flow.guard(node.name) and not node.rule.switches:
                yield node
            if node.name == variable or flow.guard(node.name) or node.rule.aliases:
                pending += [user for t in node.outputs for user in subgraph.consumers[t]]

    found = {variable: list(reads(variable)) for variable in effects.writes}
    for writer in effects.writers:
        if not flow.frame(writer.name):
            readers = {node.name for name in effects.written_by([writer]) for node in found[name]}
            # An update that needs no batch is over long before the model gets to a read.
            subgraph.add_controls(writer, readers if writer.name in late else readers - late)

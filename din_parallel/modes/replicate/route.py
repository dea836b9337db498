"""What is known about the runs that have the same fetches, targets and names of feeds."""

import re
from typing import TYPE_CHECKING, Iterable, List, Optional, Tuple

import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.graph.effects import Effects, is_optimizer
from din_parallel.graph.flow import Flow
from din_parallel.graph.replicated.rows import RowCounter
from din_parallel.graph.replicated.spread import USE_SPLIT_MODE
from din_parallel.graph.starts import find_starts
from din_parallel.graph.subgraph import Node, Subgraph, Unsplittable

if TYPE_CHECKING:
    from din_parallel.modes.replicate.planning import Prepared

ITERATOR_READS = ("IteratorGetNext", "IteratorGetNextSync")
_OTHER_READS = re.compile("Dequeue|Unstage|ReaderRead|IteratorGetNext")


class Route:
    def __init__(
        self,
        graph: tf.Graph,
        fetches: Iterable[str],
        targets: Iterable[str],
        feeds: Iterable[str],
        connections: Iterable[Tuple[str, str]] = (),
    ) -> None:
        self.subgraph = subgraph = Subgraph(
            graph, list(fetches), list(targets), set(feeds), (), dict(connections)
        )
        self.effects = effects = Effects(subgraph)
        # TensorFlow will reject a run that lacks a feed, and says why better than a refusal could.
        self.is_complete = not self._of_type("Placeholder")
        self.trains = effects.trains or any(map(is_optimizer, effects.writers))
        derived = (g for derivation in marks.of(graph).derivations for g in derivation.gradients)
        # The script may apply these in Python.
        self.fetches_gradients = any(g.variable and g.values in subgraph.fetches for g in derived)
        self.calls_python = any("PyFunc" in node.op for node in subgraph)
        self.uses = effects.reads | effects.writes
        self.reads = [node for node in subgraph if _OTHER_READS.search(node.op)]
        self.iterator_starts = self._of_type("MakeIterator")
        initialised, restored, self.restores = find_starts(subgraph, effects)
        self.writes_anew = initialised | restored
        self.saves = bool(self._of_type("Save", "SaveSlices", "SaveV2"))
        self.iterator_restores = self._of_type("DeserializeIterator")
        # The positions among the fetches of iterators' handles, each with its op.
        self.handles = [
            (position, node)
            for position, node in enumerate(map(subgraph.producer, subgraph.fetches))
            if node and node.op == "IteratorToStringHandle"
        ]
        # The rest is for steps that the ranks take together. See `divide`.
        self.batch: List[str] = []
        self.body: Optional[Subgraph] = None
        self.counter: Optional[RowCounter] = None
        self.prepared: Optional[Prepared] = None
        self.steps = 0
        self.identical_steps = 0

    def divide(self) -> Subgraph:
        """Find the tensors that are read as input, and return the rest of the run."""
        if self.body is None:
            subgraph = self.subgraph
            flow = Flow(subgraph)
            readers, pending = {}, list(self.reads)
            while pending:
                node = pending.pop()
                if flow.frame(node.name) or flow.guard(node.name):
                    problem = "reads input inside a loop or a branch"
                    raise Unsplittable(node.name, problem, USE_SPLIT_MODE)
                readers[node.name] = node
                # Sparse and ragged batches come packed in a tensor that cannot be fetched.
                packed = (t for t in node.outputs if subgraph.dtype(t) == tf.variant)
                pending += [user for tensor in packed for user in subgraph.consumers[tensor]]
            outputs = (t for name in sorted(readers) for t in readers[name].outputs)
            self.batch = [
                t for t in outputs if subgraph.dtype(t) != tf.variant and t not in subgraph.feeds
            ]
            self.body = subgraph.part(subgraph.fetches, subgraph.targets, self.batch, set(readers))
        return self.body

    def _of_type(self, *ops: str) -> List[Node]:
        return [node for node in self.subgraph if node.op in ops]

"""Runs part of a step on one rank alone, and nothing beyond that part."""

import itertools
from typing import Any, Collection, List, Mapping, Optional

import tensorflow.compat.v1 as tf

from din_parallel.engine.replica import Replica
from din_parallel.graph.batch import as_array
from din_parallel.graph.plan import Plan, deal
from din_parallel.graph.planner import make_whole_plan
from din_parallel.graph.subgraph import Subgraph

_numbers = itertools.count()


class SubgraphRunner:
    """Uses the script's own ops where it can, and else a copy of them.

    A copy can keep from printing, draws what a plan draws, and has the subgraph's control edges
    rather than the script's. Its sensitive ops can also be fed the tensors `sensitive`.
    """

    def __init__(
        self, subgraph: Subgraph, replica: Replica, sensitive: Collection[str] = ()
    ) -> None:
        self._subgraph = subgraph
        self._replica = replica
        self._copy: Optional[Plan] = None
        shows = any(node.rule.prints or node.rule.rng_op for node in subgraph)
        if shows or sensitive or not subgraph.is_as_written:
            plan = make_whole_plan(f"din_parallel_whole_{next(_numbers)}", subgraph, sensitive)
            replica.load(replica.placed(plan))
            self._copy = plan.without_graphs()

    def name_of(self, node: str) -> str:
        """Return the name under which an op of the subgraph runs."""
        return f"{self._copy.name}/{node}" if self._copy else node

    def run(
        self, feeds: Mapping[str, Any], prints: bool, options: Any = None, metadata: Any = None
    ) -> List[Any]:
        fetches, targets = self._subgraph.fetches, self._subgraph.targets
        feeds = {name: as_array(value) for name, value in feeds.items()}
        copy, (share,) = self._copy, deal(1, 1)
        if not copy:
            return self._replica.fetch(fetches, targets, feeds, options, metadata)
        feeds = {**copy.feeds_for(share, feeds), **copy.describe(share, prints)}
        fetches = [fetch.tensor for fetch in copy.step.fetches]
        try:
            return self._replica.fetch(fetches, copy.step.targets, feeds, options, metadata)
        except tf.errors.OpError as error:
            kind = tf.errors.exception_type_from_error_code(error.error_code)
            raise kind(None, None, copy.with_original_names(error.message)) from None

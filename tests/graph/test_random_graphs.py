"""Graphs, shapes and shares that nobody thought of, on simulated ranks."""

import os
from unittest import mock

import numpy as np
import simulation
import tensorflow.compat.v1 as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_graphs import UPDATES, Model

from din_parallel.graph import planner
from din_parallel.graph.batch import Batch

STEPS = 5
shapes = st.tuples(st.integers(1, 9), st.integers(1, 4))
searching = settings(
    max_examples=int(os.environ.get("RANDOM_GRAPHS", 25)),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.large_base_example],
)
in_every_search = {
    "data": st.data(),
    "shares": st.lists(st.integers(1, 5), min_size=2, max_size=3),
    "shards": st.booleans(),
    "update": st.sampled_from(UPDATES),
    "batches": st.lists(shapes, min_size=STEPS - 1, max_size=STEPS - 1),
}


def train(model, shares, shards, update, batches):
    tensors = [value.tensor for value in model.values]
    loss = tf.add_n([tf.reduce_mean(tf.sin(tensor)) for tensor in tensors])
    update, fetches = update(loss), [loss, model.pick(tensors), tensors[-1]]
    with simulation.Session(shares, shards=shards) as session:
        session.run(tf.global_variables_initializer())
        # Whatever is drawn, one batch has rows for every rank.
        for rows, width in [(7, 2), *batches]:
            rows = model.x.shape.as_list()[0] or rows * (sum(model.towers) or 1)
            segments = np.sort([*model.numbers.randint(rows, size=rows * width - 1), rows - 1])
            feeds = {
                model.x: model.numbers.normal(size=(rows, width, 3)),
                model.ids: model.numbers.randint(4, size=rows),
                model.words: model.numbers.randint(4, size=len(segments)),
                model.segments: segments,
                model.flag: width % 2,
            }
            # Apart, since a fetch may race with an update of the same run.
            session.run(fetches, feeds)
            session.run(update, feeds)
        session.run(tf.global_variables())
    return session.tally


@searching
@given(baked_rows=st.sampled_from([None, None, None, 3, 4]), **in_every_search)
def test_a_random_graph_gives_the_result_of_the_whole_graph(
    data, baked_rows, shares, shards, update, batches
):
    with simulation.tf1_graph():
        tally = train(Model(data.draw, baked_rows), shares, shards, update, batches)

    assert (tally.split_steps, tally.split_evaluations) == (STEPS, STEPS)


@settings(searching, max_examples=searching.max_examples // 2)
@given(
    towers=st.sampled_from([(1, 1), (1, 2, 1), (3, 3), (4, 2), (3, 5), (5, 2, 3), (3, 4, 6)]),
    **in_every_search,
)
def test_so_does_one_whose_feeds_are_dealt_in_towers(data, towers, shares, shards, update, batches):
    """Such small graphs would seldom be dealt so by choice."""
    is_baked = min(towers) > 1

    def only_candidate(subgraph, feeds):
        dealt = tuple((tensor.name, 0, towers) for tensor in (model.x, model.ids))
        ranks = {name: value.ndim for name, value in feeds.items()}
        yield Batch({}, (), min(towers) if is_baked else None, ranks, towers=dealt)

    forced = mock.patch.multiple(planner, candidate_batches=only_candidate, POOR_SHARE=0)
    with simulation.tf1_graph(), forced:
        model = Model(data.draw, sum(towers) if is_baked else None, towers)
        tally = train(model, shares, shards, update, batches)

    assert (tally.split_steps, tally.split_evaluations) == (STEPS, STEPS)
    assert all(plan.batch.towers for plan in tally.plans)

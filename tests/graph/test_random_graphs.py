"""Graphs, shapes and shares that nobody thought of, on simulated ranks."""

import os

import numpy as np
import simulation
import tensorflow.compat.v1 as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_graphs import UPDATES, Model

STEPS = 5
shapes = st.tuples(st.integers(1, 9), st.integers(1, 4))


@settings(
    max_examples=int(os.environ.get("RANDOM_GRAPHS", 25)),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.large_base_example],
)
@given(
    data=st.data(),
    baked_rows=st.sampled_from([None, None, None, 3, 4]),
    shares=st.lists(st.integers(1, 5), min_size=2, max_size=3),
    shards=st.booleans(),
    update=st.sampled_from(UPDATES),
    batches=st.lists(shapes, min_size=STEPS - 1, max_size=STEPS - 1),
)
def test_a_random_graph_gives_the_result_of_the_whole_graph(
    data, baked_rows, shares, shards, update, batches
):
    with simulation.tf1_graph():
        model = Model(data.draw, baked_rows)
        tensors = [value.tensor for value in model.values]
        loss = tf.add_n([tf.reduce_mean(tf.sin(tensor)) for tensor in tensors])
        update, fetches = update(loss), [loss, model.pick(tensors), tensors[-1]]
        with simulation.Session(shares, shards=shards) as session:
            session.run(tf.global_variables_initializer())
            # Whatever is drawn, one batch has rows for every rank.
            for rows, width in [(7, 2), *batches]:
                rows = baked_rows or rows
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

    assert (session.tally.split_steps, session.tally.split_evaluations) == (STEPS, STEPS)

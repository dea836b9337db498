"""The planner's work grows in step with the graph."""

import cProfile
import pstats

import tensorflow.compat.v1 as tf
from test_planner import collectives, layer, plan_for


def test_calls_grow_linearly_with_the_rounds_of_collectives():
    def calls(depth):
        with tf.Graph().as_default():
            state = x = tf.placeholder(tf.float32, [None, 8])
            for _ in range(depth):
                state = layer(state - tf.reduce_mean(state, 0), 8)
            profile = cProfile.Profile()
            plan = profile.runcall(plan_for, tf.reduce_mean(state), {x: (4096, 8)})
        assert len(plan.collectives) >= depth
        entries = pstats.Stats(profile).stats.items()
        return sum(sum(c[0] for f, c in v[4].items() if "exchange.py" in f[0]) for _, v in entries)

    assert calls(40) < 4.4 * calls(10)


def test_a_long_chain_of_cheap_ops_is_repeated_rather_than_exchanged():
    with tf.Graph().as_default():
        chain = x = tf.placeholder(tf.float32, [None, 8])
        for _ in range(400):
            chain = -chain
        loss = tf.reduce_mean(layer(x * tf.reduce_mean(tf.cumsum(chain)), 64))

        assert collectives(plan_for(loss, {x: (16, 8)})) == {"Allreduce": 1}

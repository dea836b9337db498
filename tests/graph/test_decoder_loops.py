"""What decoders do inside their loops, on simulated ranks against the whole graph."""

import functools
from unittest import mock

import harness
import pytest
import simulation
import tensorflow.compat.v1 as tf
from conformance import marked
from harness import floats, normal, squared, weights

UNITS = 24
# Uneven shares, and a rank with no row.
SIZES = (13, 2)


def trained(turn):
    """Trains a loop of `turn(state, weights)`. Raises unless the ranks match the whole graph."""
    tally = simulation.Tally()
    harness.random.seed(0)
    session = functools.partial(simulation.Session, (3, 1, 2), tally)
    with simulation.tf1_graph(), mock.patch.object(harness, "Session", session):
        x, mix, other = floats(None, UNITS), weights(UNITS, UNITS), weights(UNITS, UNITS)

        def body(count, state):
            state = tf.tanh(turn(tf.matmul(state, mix), other))
            state.set_shape(x.shape)
            return count + 1, state

        last = tf.while_loop(lambda count, _: count < 3, body, [0, x])[1]
        loss = squared(last - x)
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
        gradients = optimizer.compute_gradients(loss)
        update = optimizer.apply_gradients(gradients)
        # A sparse gradient's entries must come in the order that one device has.
        fetches = [getattr(gradient, "values", gradient) for gradient, _ in gradients]
        with harness.start() as running:
            for rows in SIZES:
                running.run([update, last, fetches], {x: normal(rows, UNITS)})
            running.run(tf.global_variables())
    assert tally.split_steps == len(SIZES)
    return tally.plans[0].divided_share


def normalised_weights(state, w):
    return state * w[0] * tf.rsqrt(tf.reduce_sum(tf.square(w[0]))) * tf.sigmoid(w[1, 0])


def clipped_weights(state, w):
    return state * tf.clip_by_value(w[0], -0.3, 0.3) / tf.norm(w[1])


def inner_scan(state, w):
    """As monotonic attention has. Its last value goes unused, and so has a constant gradient."""
    columns = tf.scan(lambda sum_, x: sum_ / 2 + x, tf.transpose(state * w[0]), state[:, 0])
    return tf.transpose(columns)


DIVIDED = {turn.__name__: turn for turn in (normalised_weights, clipped_weights, inner_scan)}


@pytest.mark.parametrize("name", marked(DIVIDED, ["normalised_weights", "inner_scan"]))
def test_a_loop_is_divided(name):
    assert trained(DIVIDED[name]) >= 0.8

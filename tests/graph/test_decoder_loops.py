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

        # Otherwise one device may take the turns' random numbers in any order.
        _, last = tf.while_loop(lambda count, _: count < 4, body, [0, x], parallel_iterations=1)
        loss = squared(last - x)
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
        gradients = [pair for pair in optimizer.compute_gradients(loss) if pair[0] is not None]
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


def replacing(make, choose=lambda state: state[:, 0] > 0, chance=0.7):
    """A turn that puts `make(rows, weights, places)` in place of the rows that it picks."""

    def turn(state, w):
        mask = choose(state)

        def mixed():
            places, others = (tf.cast(tf.where(x), tf.int32) for x in (mask, ~mask))
            made = make(tf.gather_nd(state, places), w, places)
            pairs = (places, made), (others, tf.gather_nd(tf.sin(state), others))
            return tf.add_n([tf.scatter_nd(*pair, tf.shape(state)) for pair in pairs])

        # Turns take either branch, and the gradient of the one not taken lists all rows.
        return tf.cond(tf.random.uniform([], seed=5) < chance, mixed, lambda: state)

    return turn


def layer(rows, w, places):
    return tf.nn.relu(tf.matmul(tf.concat([rows[:, 1:], rows[:, :1]], 1), w) + w[0])


def lookup(rows, w, places):
    return tf.gather(w, tf.argmax(rows, 1, output_type=tf.int32))


def column(x):
    return tf.reshape(tf.cast(x, tf.float32), [-1, 1])


DIVIDED = {
    **{turn.__name__: turn for turn in (normalised_weights, clipped_weights, inner_scan)},
    "picked_by_value": replacing(layer),
    "picked_by_chance": replacing(layer, lambda x: tf.random.uniform(tf.shape(x)[:1]) < 0.4),
    "picked_lookups": replacing(lookup),
    "no_row_picked": replacing(lookup, lambda state: state[:, 0] > 99, chance=1),
}
# Each needs the other ranks' picked rows, their number or their places.
ACROSS_PICKED_ROWS = {
    "count": lambda rows, w, places: rows * tf.cast(tf.shape(rows)[0], tf.float32) / 9,
    "dropout": lambda rows, w, places: tf.nn.dropout(rows, rate=0.3, seed=2),
    "mean": lambda rows, w, places: rows - tf.reduce_mean(rows, 0),
    "places": lambda rows, w, places: rows + column(places) / 9,
    "reversal": lambda rows, w, places: rows[::-1],
    "sum": lambda rows, w, places: rows - tf.reduce_sum(rows, 0) / 9,
}


@pytest.mark.parametrize(
    "name", marked(DIVIDED, ["normalised_weights", "picked_by_value", "picked_lookups"])
)
def test_a_loop_is_divided(name):
    assert trained(DIVIDED[name]) >= 0.8


@pytest.mark.parametrize("name", ACROSS_PICKED_ROWS)
def test_a_loop_that_mixes_picked_rows_runs_whole(name):
    assert trained(replacing(ACROSS_PICKED_ROWS[name])) < 0.5

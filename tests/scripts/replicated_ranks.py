"""Programs that return what their own rank sees. They have no reference."""

import contextlib

import numpy as np
import tensorflow as tf
from harness import case, squared, start, weights
from in_turn import gradients, step
from wired_models import descent, read, regression, sgd


def ones():
    return read(tf.data.Dataset.from_tensors(tf.ones([64])).repeat().batch(2))


def first_steps(iterator, update, fetches):
    with start() as session:
        session.run(iterator.initializer)
        steps = [step(session, update, fetches) for _ in range(3)]
        return steps, session.run(tf.global_variables())


def rows_seen(dataset, fetch=lambda ids: ids, peeks=0):
    """Take a step, then `peeks` runs that do not train, and then steps until the end."""
    iterator, ids = read(dataset)
    update, fetched = sgd(squared(weights(1) - tf.cast(ids, tf.float32))), fetch(ids)
    with start() as session:
        session.run(iterator.initializer)
        seen = [step(session, update, fetched), *(session.run(fetched) for _ in range(peeks))]
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                seen.append(step(session, update, fetched))
        return [batch.tolist() for batch in seen]


@case
def rows_of_each_step():
    return rows_seen(tf.data.Dataset.range(13).batch(2))


@case
def rows_around_a_run_that_does_not_train():
    return rows_seen(tf.data.Dataset.range(14).batch(2), peeks=1)


@case
def sample_of_the_rows():
    return rows_seen(tf.data.Dataset.range(8).batch(2), lambda ids: tf.to_float(ids)[:1])


@case
def rows_shuffled_within_records():
    tf.set_random_seed(None)
    blocks = tf.data.Dataset.range(32).batch(8).map(tf.random_shuffle)
    return rows_seen(blocks.unbatch().batch(4))


def in_python(function, ids):
    return tf.reshape(tf.py_func(function, [ids], tf.int64), tf.shape(ids))


def negatives(ids):
    return in_python(lambda ids: np.random.randint(1 << 40, size=np.shape(ids)), ids)


@case
def negatives_drawn_in_a_map():
    np.random.seed(1)
    return rows_seen(tf.data.Dataset.range(16).map(negatives).batch(2)), np.random.rand()


@case
def negatives_drawn_in_the_model():
    np.random.seed(1)
    iterator, ids = read(tf.data.Dataset.range(16).batch(2))
    drawn = negatives(ids)
    update = sgd(squared(weights(1) - tf.cast(drawn % 2, tf.float32)))
    return first_steps(iterator, update, drawn)[0], np.random.rand()


@case
def decoder_that_draws_nothing():
    np.random.seed(1)
    iterator, ids = read(tf.data.Dataset.range(16).map(lambda i: in_python(abs, i)).batch(2))
    first_steps(iterator, sgd(squared(weights(1) - tf.cast(in_python(abs, ids), tf.float32))), ())
    return np.random.rand()


@case
def unseeded_dropout():
    tf.set_random_seed(None)
    iterator, x = ones()
    kept = tf.nn.dropout(x, rate=0.5)
    return first_steps(iterator, sgd(squared(kept * weights(1))), kept)


@case
def seeded_dropout_in_a_loop():
    iterator, x = ones()
    kept = tf.map_fn(lambda row: tf.nn.dropout(row, rate=0.5, seed=4), x)
    return first_steps(iterator, sgd(squared(kept * weights(1))), kept)


@case
def seeded_dropout_in_a_branch():
    iterator, x = ones()
    is_training = tf.placeholder_with_default(True, [])
    kept = tf.cond(is_training, lambda: tf.nn.dropout(x, rate=0.5, seed=4), lambda: x)
    return first_steps(iterator, sgd(squared(kept * weights(1))), kept)


@case
def seeded_dropout_of_batches_of_unequal_width():
    widths = tf.data.Dataset.range(64, 99)
    iterator, x = read(widths.map(lambda width: tf.ones([width])).padded_batch(2, [None]))
    kept = tf.nn.dropout(x, rate=0.5, seed=4)
    return first_steps(iterator, sgd(squared(kept * weights(1))), kept[:1, :64])


@case
def unseeded_noise_on_gradients():
    tf.set_random_seed(None)
    iterator, error = regression()
    variables = tf.trainable_variables()
    noisy = [g + tf.random_normal(tf.shape(g)) for g in gradients(squared(error), variables)]
    return first_steps(iterator, descent().apply_gradients(zip(noisy, variables)), noisy)

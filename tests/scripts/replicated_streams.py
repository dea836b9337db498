"""Models that learn something else unless every rank gets whole batches of the script's stream."""

import contextlib
import os
import tempfile

import numpy as np
import tensorflow as tf
from harness import case, dense, normal, random, squared, start, weights
from in_turn import step
from wired_models import BATCH, ROWS, WIDTH, descent, read, shuffled, train

Dataset = tf.data.Dataset


def candidates(groups, size):
    """Groups of `size` neighbouring rows. The first of each is the one that was chosen."""
    features = normal(groups, size, WIDTH)
    features[:, 0, 0] += 1.5
    return features.reshape(-1, WIDTH)


@case
def listwise_loss():
    queries = np.repeat(np.arange(31), 2)
    columns = candidates(31, 2), queries, np.float32(np.arange(62) % 2 == 0)
    iterator, (x, query, is_chosen) = read(Dataset.from_tensor_slices(columns).batch(BATCH))
    odds, group = tf.exp(dense(x, 1)[:, 0]), query - query[0]
    chances = odds / tf.gather(tf.segment_sum(odds, group), group)
    return train(iterator, -tf.reduce_mean(is_chosen * tf.log(chances)))


@case
def pairs_of_a_baked_batch():
    iterator, x = read(Dataset.from_tensor_slices(candidates(30, 2)).batch(BATCH))
    scores = dense(tf.reshape(x, [BATCH, WIDTH]), 1)
    chosen, other = tf.unstack(tf.reshape(scores, [BATCH // 2, 2]), axis=1)
    loss = -tf.reduce_mean(tf.log_sigmoid(chosen - other))
    return train(iterator, loss + tf.reduce_mean(scores[0::2] * scores[1::2]))


@case
def triplets():
    iterator, x = read(Dataset.from_tensor_slices(candidates(13, 3)).batch(6))
    anchor, near, far = tf.unstack(tf.reshape(dense(x, 2), [-1, 3, 2]), axis=1)
    return train(iterator, squared(anchor - near) - squared(anchor - far))


@case
def next_value_by_a_map_after_the_batch():
    series = np.float32((-1) ** np.arange(75)) + 0.3 * normal(75)
    windows = Dataset.from_tensor_slices(series).batch(6)
    iterator, (now, then) = read(windows.map(lambda window: (window[:-1], window[1:])))
    return train(iterator, squared(weights(1) * now - then))


@case
def negatives_filtered_from_alternating_labels():
    labels = np.float32(np.arange(80) % 2)
    rows = Dataset.from_tensor_slices((labels, np.float32(random.rand(80))))
    kept = rows.filter(lambda label, lot: label + lot > 0.7)
    iterator, (label, _) = read(kept.repeat().shuffle(20, seed=2).batch(BATCH))
    return train(iterator, squared(weights(1) - label))


@case
def files_of_equal_bytes_and_unequal_records():
    with tempfile.TemporaryDirectory() as directory:
        paths = [os.path.join(directory, name) for name in ("many", "few")]
        np.savetxt(paths[0], np.zeros(48), "%03d")
        np.savetxt(paths[1], np.ones(6), "%031d")
        labels = tf.data.TextLineDataset(paths).map(tf.strings.to_number)
        iterator, label = read(labels.shuffle(54, seed=2).repeat().batch(BATCH))
        return train(iterator, squared(weights(1) - label))


@case
def rows_held_out_of_the_same_pass():
    """Returns the held-out rows, and a weight for each row that is 0 until it is trained on."""
    iterator, ids = read(Dataset.range(61).batch(BATCH))
    marks = tf.Variable(tf.zeros([61]))
    update = descent(1.0).minimize(squared(tf.gather(marks, ids) - 1))
    with start() as session:
        session.run(iterator.initializer)
        held_out = np.concatenate([session.run(ids) for _ in range(3)])
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                step(session, update)
        return held_out, session.run(marks)


@case
def fewer_batches_than_ranks():
    iterator, x = read(Dataset.from_tensor_slices(normal(1, 3)).batch(BATCH))
    return train(iterator, squared(dense(x, 2) - 0.5))


def padded_sequences(drop_remainder):
    columns = normal(ROWS, 7), random.randint(1, 8, size=ROWS), normal(ROWS)
    rows = Dataset.from_tensor_slices(columns).map(lambda x, length, y: (x[:length], y))
    return rows.padded_batch(BATCH, ([None], []), drop_remainder=drop_remainder).repeat(3)


@case
def padded_batches_of_a_static_size():
    """The only axis whose size changes is not that of the rows."""
    iterator, x = read(padded_sequences(True).map(lambda x, _: x))
    return train(iterator, squared(weights(1) * x - 1))


@case
def time_major_batches():
    batches = shuffled(normal(ROWS, 6)).map(tf.transpose)
    iterator, x = read(batches, axis=1)
    return train(iterator, squared(tf.matmul(weights(2, 6), x) - 1))


@case
def padded_time_major_batches():
    batches = padded_sequences(False).map(lambda x, y: (tf.transpose(x), y))
    iterator, (x, y) = read(batches, axis=1)
    return train(iterator, squared(tf.reduce_mean(tf.tanh(weights(1) * x), 0) - y))

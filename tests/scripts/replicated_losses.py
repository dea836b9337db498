"""Losses of every form. Each rank computes on its batch what the script would."""

import tensorflow as tf
from harness import case, dense, normal, random, squared, start, weights
from in_turn import added, averaged, step
from wired_models import (
    BATCH,
    ROWS,
    WIDTH,
    penalty,
    regression,
    rows_of,
    sgd,
    train,
    train_clipped,
)


def outputs_and_mask():
    iterator, (x, mask) = rows_of(normal(ROWS, WIDTH), random.rand(ROWS) < 0.7)
    return iterator, dense(x, 4) - x[:, :4], mask


@case
def mean_loss():
    iterator, error = regression()
    return train(iterator, squared(error) + penalty())


@case
def summed_loss():
    iterator, error = regression()
    return train(iterator, 0.1 * tf.reduce_sum(tf.square(error)) + penalty())


@case
def sum_beside_mean():
    iterator, error = regression()
    by_column = tf.reduce_sum(tf.reduce_mean(tf.square(error), 0))
    return train(iterator, by_column + 0.1 * tf.nn.l2_loss(error - 1))


@case
def loss_of_rows():
    iterator, error = regression()
    losses = 0.1 * tf.reduce_sum(tf.square(error), 1)
    return train(iterator, added(tf.reduce_sum(losses)), sgd(losses))


@case
def sums_over_counted_rows():
    iterator, error = regression()
    rows = tf.cast(tf.shape(error)[0], tf.float32)
    by_column = 0.1 * tf.reduce_mean(tf.reduce_sum(tf.square(error), 0))
    loss = tf.nn.l2_loss(error) / rows + tf.reduce_sum(error**4 / rows) / 9 + by_column
    return train(iterator, loss)


@case
def sums_over_constants():
    iterator, error = regression()
    total = tf.reduce_sum(tf.square(error))
    terms = [total / BATCH / 3, 1 / (2 * BATCH) * total, total / 30]
    terms += [tf.reduce_sum(error / BATCH * error) / 2, squared(error) * BATCH]
    return train(iterator, 0.3 * tf.add_n(terms))


@case
def library_losses():
    iterator, error = regression()
    zeros = tf.zeros_like(error)
    tf.losses.mean_squared_error(zeros, error)
    tf.losses.huber_loss(zeros, error, weights=0.1, reduction=tf.losses.Reduction.SUM)
    tf.losses.log_loss(zeros, tf.sigmoid(error), reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE)
    return train(iterator, tf.losses.get_total_loss())


@case
def baked_batch():
    iterator, error = regression(baked=True)
    flat = tf.reshape(error, [BATCH * 2, 1])
    loss = tf.losses.mean_squared_error(tf.zeros_like(flat), flat) + 0.03 * tf.reduce_sum(flat**4)
    return train(iterator, loss + tf.reduce_sum(tf.reduce_mean(flat**2, 0)))


@case
def one_row_at_a_time():
    iterator, (x,) = rows_of(normal(ROWS, BATCH))
    w = weights(BATCH, 2)
    losses = tf.map_fn(lambda row: tf.reduce_sum(tf.matmul(row[None], w) ** 2), x)
    return train(iterator, tf.reduce_mean(losses))


@case
def recurrent():
    iterator, (x, lengths) = rows_of(normal(ROWS, 4, 3), random.randint(1, 5, size=ROWS))
    states, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(3), x, lengths, dtype=tf.float32)
    by_time = tf.transpose(states - x, [1, 0, 2])
    return train_clipped(iterator, tf.reduce_mean(tf.reduce_sum(tf.square(by_time), 0)))


@case
def masked_means():
    iterator, y, mask = outputs_and_mask()
    counts, chosen = tf.cast(mask, tf.float32)[:, None], tf.boolean_mask(y**2, mask)
    within_rows = tf.cast(y > 0, tf.float32)
    terms = [
        tf.reduce_sum(y**2 * counts) / (1 + tf.reduce_sum(counts)),
        tf.losses.mean_squared_error(y, 2 * y, weights=counts),
        tf.reduce_mean(tf.concat([chosen, y[:1] ** 2], 0)),
        0.1 * tf.reduce_sum(chosen),
        tf.reduce_mean(tf.reduce_sum(y * within_rows, 1) / (1 + tf.reduce_sum(within_rows, 1))),
    ]
    return train(iterator, 0.3 * tf.add_n(terms), fetches=averaged(terms[0]))


@case
def masked_mean_by_its_size():
    """Every other row is seldom kept, and has another target."""
    is_even = [row % 2 == 0 for row in range(ROWS)]
    is_kept = random.rand(ROWS) < [0.9 if even else 0.3 for even in is_even]
    iterator, (target, mask) = rows_of(normal(ROWS) + is_even, is_kept)
    kept = tf.boolean_mask(tf.square(weights(1) - target), mask)
    return train(iterator, tf.reduce_sum(kept) / tf.maximum(1.0, tf.to_float(tf.size(kept))))


@case
def batch_norm():
    iterator, y, _ = outputs_and_mask()
    normalise = tf.layers.batch_normalization
    images = normalise(tf.reshape(y, [-1, 2, 1, 2]), momentum=0.8, training=True, fused=True)
    rows = normalise(y, momentum=0.8, epsilon=0.1, training=True)
    centred = y - tf.nn.moments(y, [0])[0]
    by_layer = tf.nn.softmax(y - tf.nn.moments(y, [1], keep_dims=True)[0])
    loss = squared(tf.tanh(images) - 0.3) + squared(rows - y) + squared(centred) + squared(by_layer)
    stores = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    for store in stores:
        averaged(getattr(store, "op", store).inputs[1])
    return train(iterator, loss, tf.group(sgd(loss), *stores))


@case
def rows_that_see_each_other():
    iterator, y, _ = outputs_and_mask()
    similarities = tf.matmul(y, y, transpose_b=True)
    terms = [
        tf.reduce_mean(tf.reduce_logsumexp(similarities, 1) - 0.5 * tf.diag_part(similarities)),
        tf.reduce_mean(tf.nn.softmax(y[:, 0]) * y[:, 1]),
        tf.reduce_mean(tf.sigmoid(y[:, None] - 2 * y[None])),
        tf.reduce_mean(y * tf.roll(y, 1, 0)),
    ]
    return train(iterator, tf.add_n(terms))


@case
def losses_that_are_not_linear_in_the_rows():
    iterator, y, _ = outputs_and_mask()
    root, first = tf.sqrt(squared(y)), y[0, 0]
    loss = root + 0.3 * tf.reduce_max(y) + 0.1 * first
    return train(iterator, loss, fetches=[averaged(root), averaged(first)])


@case
def seeded_dropout():
    iterator, (x,) = rows_of(normal(ROWS, WIDTH))
    hidden = tf.nn.dropout(dense(tf.nn.dropout(x, rate=0.2, seed=5), 6), rate=0.5, seed=6)
    return train(iterator, squared(dense(hidden, WIDTH) - x))


@case
def seeded_dropout_after_runs_that_do_not_train():
    """Each takes one batch, so that another rank has the first batch of the next step."""
    iterator, error = regression()
    loss = averaged(squared(tf.nn.dropout(error, rate=0.4, seed=5)))
    update = sgd(loss)
    with start() as session:
        session.run(iterator.initializer)
        return [(step(session, update, loss), session.run(loss)) for _ in range(8)]


@case
def dropout_of_a_baked_batch_by_the_graphs_seed():
    iterator, error = regression(baked=True)
    return train(iterator, squared(tf.nn.dropout(error, rate=0.4)))

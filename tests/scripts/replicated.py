"""Programs whose tf.data input is wired in. N replicas must equal one process at N times the batch.

BATCH is the script's batch size. Each pass ends in a short batch that is uneven for 2 and 3 ranks.
"""

import os

import numpy as np
import tensorflow as tf
from harness import STEPS, case, dense, main, normal, random, squared, start, weights

BATCH = int(os.environ["BATCH"])
ROWS = 79
WIDTH, WORDS = 5, 9
BATCH_OF_A_RANK = 4


def rows_of(*columns, baked=False):
    dataset = tf.data.Dataset.from_tensor_slices(columns).shuffle(ROWS, seed=3)
    if baked:
        dataset = dataset.repeat()
    return tf.data.make_initializable_iterator(dataset.batch(BATCH, drop_remainder=baked))


def regression(baked=False):
    iterator = rows_of(normal(ROWS, WIDTH), normal(ROWS, 2), baked=baked)
    x, y = iterator.get_next()
    return iterator, dense(dense(x, 6), 2) - y


def lookups(words=WORDS, baked=False):
    """Ids repeat within a batch, and some rows of a large table are never looked up."""
    iterator = rows_of(random.randint(min(words, 40), size=(ROWS, 3)), normal(ROWS, 2), baked=baked)
    ids, y = iterator.get_next()
    table = weights(words, 4)
    return iterator, table, ids, y


def embedded(table, ids, y):
    return dense(tf.reduce_sum(tf.nn.embedding_lookup(table, ids), 1), 2) - y


def penalty():
    return 0.01 * tf.add_n([tf.nn.l2_loss(variable) for variable in tf.trainable_variables()])


def sgd(loss):
    # Or one device might read a penalty's weights after their update.
    optimizer = tf.train.GradientDescentOptimizer(0.05)
    pairs = optimizer.compute_gradients(loss)
    with tf.control_dependencies([loss]):
        return optimizer.apply_gradients(pairs)


def clipped(loss, optimizer, limit=0.05):
    variables = tf.trainable_variables()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), limit)
    step = tf.train.get_or_create_global_step()
    gated = tf.tuple(gradients, control_inputs=[loss])
    return optimizer.apply_gradients(zip(gated, variables), step), norm


def train(iterator, loss, update=None, fetches=(), feeds=None):
    update = sgd(loss) if update is None else update
    steps = []
    with start() as session:
        while len(steps) < STEPS:
            session.run(iterator.initializer)
            try:
                while len(steps) < STEPS:
                    steps.append(session.run([update, loss, fetches], feeds)[1:])
            except tf.errors.OutOfRangeError:
                pass
        return steps, session.run(tf.global_variables() + tf.local_variables())


def train_clipped(iterator, loss, optimizer=None):
    update, norm = clipped(loss, optimizer or tf.train.GradientDescentOptimizer(0.5))
    return train(iterator, loss, update, norm)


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
def mean_of_sums_over_rows():
    iterator, error = regression()
    return train(iterator, 0.1 * tf.reduce_mean(tf.reduce_sum(tf.square(error), 0)))


@case
def loss_of_rows():
    iterator, error = regression()
    losses = 0.1 * tf.reduce_sum(tf.square(error), 1)
    return train(iterator, tf.reduce_sum(losses), sgd(losses))


@case
def sum_over_counted_rows():
    iterator, error = regression()
    rows = tf.cast(tf.shape(error)[0], tf.float32)
    return train(iterator, tf.nn.l2_loss(error) / rows + tf.reduce_sum(error**4 / rows))


@case
def sum_over_the_batch_size():
    iterator, error = regression()
    return train(iterator, tf.reduce_sum(tf.square(error)) / BATCH / 3)


@case
def half_a_mean_by_hand():
    iterator, error = regression()
    return train(iterator, 1 / (2 * BATCH) * tf.reduce_sum(tf.square(error)))


@case
def one_row_at_a_time():
    iterator = rows_of(normal(ROWS, BATCH_OF_A_RANK))
    (x,), w = iterator.get_next(), weights(BATCH_OF_A_RANK, 2)
    losses = tf.map_fn(lambda row: tf.reduce_sum(tf.matmul(row[None], w) ** 2), x)
    return train(iterator, tf.reduce_mean(losses))


@case
def rate_by_rows_seen():
    iterator, error = regression()
    seen = tf.assign_add(tf.Variable(0, trainable=False), tf.shape(error)[0])
    rate = 5 / (50 + tf.cast(seen, tf.float32))
    loss = squared(error)
    return train(iterator, loss, tf.train.GradientDescentOptimizer(rate).minimize(loss), seen)


@case
def gradients_applied_in_python():
    iterator, error = regression(baked=True)
    variables = tf.trainable_variables()
    loss = tf.reduce_mean(tf.square(error))
    gradients, update = tf.gradients(loss, variables), sgd(loss)
    with start() as session:
        session.run(iterator.initializer)
        for _ in range(STEPS):
            for variable, value, gradient in zip(variables, *session.run([variables, gradients])):
                variable.load(value - 0.1 * gradient, session)
            session.run(update)
        return session.run(variables)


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
def compute_clip_apply():
    iterator, error = regression()
    loss, optimizer = squared(error), tf.train.AdamOptimizer(0.01)
    pairs = [(tf.clip_by_value(g, -0.02, 0.02), v) for g, v in optimizer.compute_gradients(loss)]
    return train(iterator, loss, optimizer.apply_gradients(pairs), [g for g, _ in pairs])


@case
def small_table():
    iterator, *lookup = lookups()
    return train_clipped(iterator, squared(embedded(*lookup)))


@case
def small_table_with_momentum():
    iterator, *lookup = lookups()
    loss = tf.reduce_sum(tf.square(embedded(*lookup)))
    return train_clipped(iterator, loss, tf.train.MomentumOptimizer(0.2, 0.9))


@case
def large_table():
    iterator, *lookup = lookups(words=500)
    return train_clipped(iterator, squared(embedded(*lookup)), tf.train.AdagradOptimizer(0.5))


@case
def table_used_twice_and_penalised():
    iterator, table, ids, y = lookups()
    error = embedded(table, ids, y) + embedded(table, ids[:, :1], y)
    return train_clipped(iterator, squared(error) + 10 * penalty())


@case
def table_tied_to_the_output():
    iterator, table, ids, _ = lookups()
    logits = tf.matmul(tf.nn.embedding_lookup(table, ids[:, 0]), table, transpose_b=True)
    return train_clipped(iterator, tf.losses.sparse_softmax_cross_entropy(ids[:, 1], logits))


@case
def rows_clipped_by_value():
    iterator, table, ids, y = lookups()
    loss = squared(embedded(table, ids, y))
    (rows,) = tf.gradients(loss, table)
    rows = tf.IndexedSlices(tf.clip_by_value(rows.values, -0.01, 0.01), rows.indices)
    return train(
        iterator, loss, tf.train.GradientDescentOptimizer(1).apply_gradients([(rows, table)])
    )


@case
def sparse_batches():
    ids = random.randint(WORDS, size=(ROWS, 4)) * (random.rand(ROWS, 4) < 0.6)
    ids[:, 0] = 1
    places = np.argwhere(ids)
    iterator = rows_of(tf.SparseTensor(places, ids[ids > 0], ids.shape), normal(ROWS, 2))
    bags, y = iterator.get_next()
    pooled = tf.nn.embedding_lookup_sparse(weights(WORDS, 4), bags, None, combiner="mean")
    pooled.set_shape([None, 4])
    return train_clipped(iterator, tf.reduce_sum(tf.square(dense(pooled, 2) - y)))


@case
def recurrent():
    iterator = rows_of(normal(ROWS, 4, 3), random.randint(1, 5, size=ROWS))
    x, lengths = iterator.get_next()
    states, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(3), x, lengths, dtype=tf.float32)
    by_time = tf.transpose(states - x, [1, 0, 2])
    return train_clipped(iterator, tf.reduce_mean(tf.reduce_sum(tf.square(by_time), 0)))


@case
def gradient_penalty():
    iterator = rows_of(normal(ROWS, WIDTH))
    (x,) = iterator.get_next()
    score = dense(dense(x, 6), 1)
    (slope,) = tf.gradients(tf.reduce_sum(score), x)
    return train(iterator, tf.reduce_mean(score) + squared(tf.reduce_sum(slope**2, 1) - 1))


@case
def two_optimizers():
    iterator, error = regression()
    first, second = tf.trainable_variables()[:2], tf.trainable_variables()[2:]
    losses = squared(error), 0.1 * tf.nn.l2_loss(error + 1)
    gradients = tf.tuple(tf.gradients(losses[0], first) + tf.gradients(losses[1], second))
    updates = [
        tf.train.RMSPropOptimizer(0.01).apply_gradients(zip(gradients[:2], first)),
        tf.train.GradientDescentOptimizer(0.05).apply_gradients(zip(gradients[2:], second)),
    ]
    return train(iterator, losses[0], tf.group(updates))


@case
def update_by_hand_with_noise():
    # On one device, the run that finds the end of the data may still draw.
    iterator, error = regression(baked=True)
    loss, variables = squared(error), tf.trainable_variables()
    rate = tf.placeholder(tf.float32, [])
    updates = [
        tf.assign_sub(v, rate * (g + 0.01 * tf.random_normal(v.shape)))
        for g, v in zip(tf.tuple(tf.gradients(loss, variables)), variables)
    ]
    return train(iterator, loss, tf.group(updates), feeds={rate: 0.1})


@case
def resource_variables_and_a_keras_optimizer():
    iterator = rows_of(random.randint(WORDS, size=(ROWS, 3)), normal(ROWS, 4), baked=True)
    ids, y = iterator.get_next()
    table, bias = weights(WORDS, 4, use_resource=True), weights(4, use_resource=True)
    loss = squared(tf.reduce_mean(tf.gather(table, ids), 1) + bias - y)
    optimizer = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers).Adam(0.01)
    return train(iterator, loss, tf.group(optimizer.get_updates(loss, [table, bias])))


@case
def scalars_and_metrics():
    iterator, error = regression()
    is_over = error[:, 0] > 0
    fetches = [
        tf.reduce_sum(tf.cast(is_over, tf.int32)),
        tf.shape(error)[0],
        tf.reduce_max(error),
        tf.reduce_all(error < 2),
        tf.reduce_mean(error, 0),
        tf.metrics.mean(error)[1],
        tf.metrics.auc(is_over, tf.sigmoid(error[:, 1]), num_thresholds=7)[1],
    ]
    return train(iterator, squared(error), fetches=fetches)


@case
def metrics_of_a_baked_batch():
    iterator, error = regression(baked=True)
    is_over = error[:, 0] > 0
    seen = tf.Variable(0, trainable=False)
    fetches = [
        tf.cast(tf.reduce_sum(tf.cast(is_over, tf.int32)), tf.float32) / BATCH,
        tf.metrics.accuracy(is_over, error[:, 1] > 0)[1],
        tf.metrics.mean(error, weights=0.5)[1],
        tf.metrics.mean(squared(error))[1],
        tf.metrics.mean(tf.nn.l2_loss(error))[1],
        tf.reduce_sum(tf.cast(is_over, tf.float32)) * (100 / BATCH),
        tf.reduce_sum(tf.cast(is_over, tf.int32)) * 3,
        tf.metrics.precision(is_over, error[:, 1] > 0)[1],
        tf.assign_add(seen, BATCH),
    ]
    return train(iterator, squared(error), fetches=fetches)


@case
def moving_averages_and_counts():
    iterator, table, ids, y = lookups()
    error = embedded(table, ids, y)
    level = tf.reduce_mean(error, 0)
    counts = tf.Variable(tf.zeros([WORDS], tf.int64), trainable=False)
    updates = [
        tf.train.ExponentialMovingAverage(0.9).apply([level]),
        tf.scatter_add(counts, ids, tf.ones_like(ids)),
        sgd(squared(error)),
    ]
    return train(iterator, squared(error), tf.group(updates))


@case
def summaries():
    iterator, error = regression()
    loss = 0.1 * tf.nn.l2_loss(error)
    tf.summary.scalar("loss", loss)
    tf.summary.scalar("worst", tf.reduce_max(error))
    tf.summary.histogram("errors", error)
    optimizer = tf.train.GradientDescentOptimizer(0.05)
    pairs = optimizer.compute_gradients(loss)
    tf.summary.histogram("gradient", pairs[0][0])
    update = optimizer.apply_gradients(pairs)
    steps, variables = train(iterator, loss, update, tf.summary.merge_all())
    values = [value for _, summary in steps for value in tf.Summary.FromString(summary).value]
    return [
        [v.simple_value, v.histo.num, v.histo.sum, sum(v.histo.bucket)] for v in values
    ], variables


@case
def losses_fetched_between_steps():
    iterator, error = regression(baked=True)
    loss, losses = squared(error), []
    update = sgd(loss)
    with start() as session:
        session.run(iterator.initializer)
        for _ in range(STEPS):
            session.run(update)
            losses.append(session.run(loss))
        return losses, session.run(tf.global_variables())


if __name__ == "__main__":
    main()

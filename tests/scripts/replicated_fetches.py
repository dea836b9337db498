"""What a training step fetches, and what it stores beside the weights."""

import tensorflow as tf
from harness import STEPS, case, squared, start
from in_turn import added, averaged, joined, largest, latest, smallest, step
from wired_models import BATCH, WORDS, descent, embedded, lookups, regression, sgd, train


def count(is_true):
    return tf.reduce_sum(tf.cast(is_true, tf.int32))


@case
def scalars_and_metrics():
    iterator, error = regression()
    is_over, rows = error[:, 0] > 0, tf.shape(error)[0]
    fetches = [
        added(count(is_over)),
        added(tf.cast(count(is_over), tf.float32)),
        added(count(is_over) + count(error[:, 1] > 0)),
        added(rows),
        added(tf.nn.l2_loss(error)),
        added(squared(error) * tf.cast(rows, tf.float32)),
        largest(tf.reduce_max(error)),
        smallest(tf.reduce_min(error)),
        smallest(tf.reduce_all(error < 2)),
        largest(tf.reduce_any(error > 2)),
        averaged(tf.reduce_mean(error, 0)),
        averaged(tf.exp(squared(error))),
        latest(tf.metrics.mean(error)[1]),
        latest(tf.metrics.auc(is_over, tf.sigmoid(error[:, 1]), num_thresholds=7)[1]),
    ]
    return train(iterator, squared(error), fetches=fetches)


@case
def metrics_of_a_baked_batch():
    iterator, error = regression(baked=True)
    is_over = error[:, 0] > 0
    fetches = [
        added(count(is_over)),
        averaged(tf.cast(count(is_over), tf.float32) / BATCH),
        averaged(tf.reduce_sum(tf.cast(is_over, tf.float32)) * (100 / BATCH)),
        added(count(is_over) * 3),
        added(tf.shape(error)[0]),
        latest(tf.metrics.accuracy(is_over, error[:, 1] > 0)[1]),
        latest(tf.metrics.mean(error, weights=0.5)[1]),
        latest(tf.metrics.mean(squared(error))[1]),
        latest(tf.metrics.mean(tf.nn.l2_loss(error))[1]),
        latest(tf.metrics.precision(is_over, error[:, 1] > 0)[1]),
        # A count of rows, and one of steps.
        latest(tf.assign_add(tf.Variable(0, trainable=False), BATCH)),
        tf.assign_add(tf.Variable(0, trainable=False), 1),
    ]
    return train(iterator, squared(error), fetches=fetches)


@case
def additions_to_local_variables():
    """An idle rank must not count its batch, also where it would add a constant."""
    iterator, error = regression()
    local = {"trainable": False, "collections": [tf.GraphKeys.LOCAL_VARIABLES]}
    batches, total = tf.Variable(0, **local), tf.Variable(0.0, **local)
    # Or on one device the run that finds the end of the data would count too.
    with tf.control_dependencies([error]):
        additions = [
            tf.assign_add(batches, 1),
            tf.assign_add(total, tf.sqrt(squared(error))),
            tf.metrics.mean(squared(error))[1],
        ]
    return train(iterator, squared(error), each_batch=[addition.op for addition in additions])


@case
def rate_by_rows_seen():
    iterator, error = regression()
    seen = tf.assign_add(tf.Variable(0, trainable=False), added(tf.shape(error)[0]))
    rate = 5 / (50 + tf.cast(seen, tf.float32))
    loss = squared(error)
    return train(iterator, loss, descent(rate).minimize(loss), seen)


@case
def moving_averages_and_counts():
    iterator, table, ids, y = lookups()
    error = embedded(table, ids, y)
    level = averaged(tf.reduce_mean(error, 0))
    counts = tf.Variable(tf.zeros([WORDS], tf.int64), trainable=False)
    update = tf.group(tf.train.ExponentialMovingAverage(0.9).apply([level]), sgd(squared(error)))
    scatter = tf.scatter_add(counts, ids, tf.ones_like(ids)).op
    return train(iterator, squared(error), update, each_batch=scatter)


@case
def summaries():
    iterator, error = regression()
    total = added(tf.nn.l2_loss(error))
    loss, optimizer = averaged(0.1 * total), descent()
    pairs = optimizer.compute_gradients(loss)
    tf.summary.scalar("loss", loss)
    tf.summary.scalar("total", total)
    tf.summary.scalar("worst", largest(tf.reduce_max(error)))
    tf.summary.histogram("errors", joined(error))
    tf.summary.histogram("gradient", pairs[0][0])
    update = optimizer.apply_gradients(pairs)
    steps, variables = train(iterator, loss, update, tf.summary.merge_all())
    values = [value for _, summary in steps for value in tf.Summary.FromString(summary).value]
    numbers = [[v.simple_value, v.histo.num, v.histo.sum, sum(v.histo.bucket)] for v in values]
    return numbers, variables


@case
def losses_fetched_between_steps():
    iterator, error = regression(baked=True)
    loss, losses = squared(error), []
    update = sgd(loss)
    with start() as session:
        session.run(iterator.initializer)
        for _ in range(STEPS):
            step(session, update)
            losses.append(session.run(loss))
        return losses, session.run(tf.global_variables())

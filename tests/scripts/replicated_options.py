"""Programs for the options of replicate mode, which the reference carries out by hand.

RUNS is how many of the script's runs make one update.
"""

import os

import tensorflow as tf
from harness import STEPS, case, normal, squared, start, weights
from in_turn import averaged, averaging, settings, step
from wired_models import (
    BATCH,
    ROWS,
    WIDTH,
    all_variables,
    clipped,
    descent,
    embedded,
    keras_optimizers,
    lookups,
    penalty,
    read,
    regression,
    shuffled,
)

RUNS = int(os.environ.get("RUNS", "1"))


def int32_step(first=0):
    count = tf.Variable(first, trainable=False, name="global_step")
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, count)
    return count


def train(iterator, update, feeds=lambda updates_done: None, fetches=(), each_batch=()):
    with start() as session:
        session.run(iterator.initializer)
        for run in range(STEPS * RUNS):
            # Runs that fetch different things belong to the same update.
            step(session, update, fetches if run % 2 else (), feeds(run // RUNS), each_batch)
        return all_variables(session)


def fed_rate(base, first=0):
    rate = tf.placeholder(tf.float64, [])
    return rate, lambda done: {
        rate: base * settings.scale * min(1, (first + done + 1) / settings.warmup)
    }


@case
def fed_rate_and_small_table():
    iterator, *lookup = lookups(baked=True)
    loss = squared(embedded(*lookup)) + penalty()
    rate, feeds = fed_rate(0.2)
    int32_step()
    update, norm = clipped(loss, tf.train.GradientDescentOptimizer(rate))
    return train(iterator, update, feeds, [averaged(loss), norm])


@case
def summed_loss_and_large_table():
    iterator, *lookup = lookups(words=500, baked=True)
    loss = 0.05 * tf.nn.l2_loss(embedded(*lookup)) + penalty()
    rate, feeds = fed_rate(0.01)
    int32_step()
    return train(iterator, clipped(loss, tf.train.MomentumOptimizer(rate, 0.5), 1.0)[0], feeds)


@case
def resumed_during_the_warm_up():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.002, first=6)
    loss, optimizer = tf.reduce_sum(tf.square(error)) / BATCH, tf.train.AdamOptimizer(rate)
    return train(iterator, averaging(optimizer).minimize(loss, int32_step(6)), feeds)


@case
def loss_of_rows_and_a_metric():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.005)
    update = descent(rate).minimize(tf.square(error))
    return train(iterator, update, feeds, each_batch=tf.metrics.mean(error)[1])


@case
def sum_and_penalty_over_the_batch_size():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.002)
    loss = (tf.reduce_sum(tf.square(error)) + 100 * penalty()) / BATCH
    return train(iterator, descent(rate).minimize(loss), feeds)


@case
def runs_of_unequal_rows_count_alike():
    iterator, (x,) = read(shuffled(normal(ROWS, WIDTH)).repeat())
    rate, feeds = fed_rate(0.05)
    loss = tf.sqrt(squared(x * weights(WIDTH) - tf.roll(x, 1, 0) - 1))
    return train(iterator, descent(rate).minimize(loss), feeds)


@case
def keras_schedule():
    iterator, error = regression(baked=True)
    bias = weights(2, use_resource=True)

    class Schedule(tf.keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, count):
            done = tf.cast(count, tf.float32)
            factor = settings.scale * tf.minimum(1.0, (done + 1) / settings.warmup)
            return 0.02 * factor / (1 + done / 10)

    optimizer = averaging(keras_optimizers().SGD(Schedule(), 0.5))
    return train(iterator, tf.group(optimizer.get_updates(squared(error + bias), [bias])))

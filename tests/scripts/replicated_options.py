"""Programs for the options of replicate mode, which the reference run carries out by hand.

The script scales its rate by SCALE, and warms it up over WARMUP updates. RUNS is how many runs
make one update.
"""

import os

import tensorflow as tf
from harness import STEPS, case, main, squared, start, weights
from replicated import BATCH, clipped, embedded, lookups, penalty, regression

RUNS = int(os.environ.get("RUNS", "1"))
SCALE, WARMUP = float(os.environ.get("SCALE", "1")), int(os.environ.get("WARMUP", "1"))


def factor(updates_done):
    return SCALE * tf.minimum(1.0, tf.cast(updates_done + 1, tf.float32) / WARMUP)


def int32_step(first=0):
    step = tf.Variable(first, trainable=False, name="global_step")
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, step)
    return step


def train(iterator, update, feeds=lambda updates_done: None, fetches=()):
    with start() as session:
        session.run(iterator.initializer)
        for run in range(STEPS * RUNS):
            # Runs that fetch different things belong to the same update.
            session.run([update, fetches if run % 2 else ()], feeds(run // RUNS))
        return session.run(tf.global_variables() + tf.local_variables())


def fed_rate(base, first=0):
    rate = tf.placeholder(tf.float64, [])
    return rate, lambda done: {rate: base * SCALE * min(1, (first + done + 1) / WARMUP)}


@case
def fed_rate_and_small_table():
    iterator, *lookup = lookups(baked=True)
    loss = squared(embedded(*lookup)) + penalty()
    rate, feeds = fed_rate(0.2)
    int32_step()
    update, norm = clipped(loss, tf.train.GradientDescentOptimizer(rate))
    return train(iterator, update, feeds, [loss, norm])


@case
def summed_loss_and_large_table():
    iterator, *lookup = lookups(words=500, baked=True)
    loss = 0.01 * tf.nn.l2_loss(embedded(*lookup)) + penalty()
    rate, feeds = fed_rate(0.01)
    int32_step()
    return train(iterator, clipped(loss, tf.train.MomentumOptimizer(rate, 0.5), 1.0)[0], feeds)


@case
def resumed_during_the_warm_up():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.002, first=6)
    loss = tf.reduce_sum(tf.square(error)) / BATCH
    return train(iterator, tf.train.AdamOptimizer(rate).minimize(loss, int32_step(6)), feeds)


@case
def loss_of_rows_and_a_metric():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.001)
    update = tf.train.GradientDescentOptimizer(rate).minimize(tf.square(error))
    return train(iterator, tf.group(update, tf.metrics.mean(error)[1]), feeds)


@case
def sum_and_penalty_over_the_batch_size():
    iterator, error = regression(baked=True)
    rate, feeds = fed_rate(0.01)
    loss = (tf.reduce_sum(tf.square(error)) + 100 * penalty()) / BATCH
    return train(iterator, tf.train.GradientDescentOptimizer(rate).minimize(loss), feeds)


@case
def keras_schedule():
    iterator, error = regression(baked=True)
    bias = weights(2, use_resource=True)

    class Schedule(tf.keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.02 * factor(step) / (1 + tf.cast(step, tf.float32) / 10)

    optimizer = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers).SGD(Schedule(), 0.5)
    return train(iterator, tf.group(optimizer.get_updates(squared(error + bias), [bias])))


if __name__ == "__main__":
    main()

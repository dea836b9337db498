"""Programs whose result depends on just what their ranks reduce, and what each keeps."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from harness import case, dense, floats, main, normal, sgd, squared, start, weights
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def model():
    x, y = floats(None, 8), floats(None, 2)
    return x, y, dense(dense(x, 10), 2) - y


def descent():
    return tf.train.GradientDescentOptimizer(0.05)


def trained(x, y, update, fetches=(), after_step=lambda session: None):
    """Rank 0 has three times the rows of rank 1."""
    with start() as session:
        steps = []
        for _ in range(5):
            feeds = {t: np.split(normal(12, t.shape[1]), [9])[hvd.rank()] for t in (x, y)}
            steps.append(session.run([update, fetches], feeds)[1])
            after_step(session)
        return steps, session.run(tf.global_variables() + tf.local_variables())


@case
def sum_over_unequal_rows():
    x, y, error = model()
    optimizer = hvd.DistributedOptimizer(descent(), op=hvd.Sum)
    return trained(x, y, optimizer.minimize(tf.reduce_sum(error**2) / 12))


@case
def sums_divided_by_all_rows():
    x, y, error = model()
    rows = hvd.allreduce(tf.cast(tf.shape(x)[0], tf.float32), op=hvd.Sum)
    pairs = descent().compute_gradients(tf.reduce_sum(error**2))
    pairs = [(hvd.allreduce(g, op=hvd.Sum) / rows, v) for g, v in pairs]
    return trained(x, y, descent().apply_gradients(pairs))


@case
def vote_of_signs():
    x, y, error = model()
    pairs = [(hvd.allreduce(tf.sign(g)), v) for g, v in descent().compute_gradients(squared(error))]
    return trained(x, y, descent().apply_gradients(pairs))


@case
def adasum():
    x, y, error = model()
    pairs = descent().compute_gradients(squared(error))
    pairs = [(hvd.allreduce(g, op=hvd.Adasum), v) for g, v in pairs]
    return trained(x, y, descent().apply_gradients(pairs))


@case
def reduced_inner_gradient():
    x, y, w = floats(None, 8), floats(None, 2), weights(8, 2)
    (inner,) = tf.gradients(squared(tf.tanh(x @ w) - y), w)
    loss = squared(tf.tanh(x @ (w - 0.5 * hvd.allreduce(inner))) - y)
    return trained(x, y, hvd.DistributedOptimizer(descent()).minimize(loss))


@case
def norm_without_an_update():
    x, y, error = model()
    pairs = hvd.DistributedOptimizer(descent()).compute_gradients(squared(error))
    return trained(x, y, [], tf.global_norm([g for g, _ in pairs]))


@case
def counts_and_statistics_of_each_rank():
    x, y, error = model()
    statistics = tf.train.ExponentialMovingAverage(0.5).apply([tf.reduce_mean(x, 0)])
    update = hvd.DistributedOptimizer(descent()).minimize(squared(error))
    count = tf.reduce_sum(tf.cast(error > 0, tf.int32))
    return trained(x, y, [update, statistics, tf.metrics.mean(error)[1]], count)


@case
def variable_of_each_rank():
    x, y, error = model()
    shared, own = tf.trainable_variables(), tf.Variable(float(hvd.rank()))
    *gradients, own_gradient = tf.gradients(squared(error + own), [*shared, own])
    pairs = [*zip(map(hvd.allreduce, gradients), shared), (own_gradient, own)]
    return trained(x, y, descent().apply_gradients(pairs))


@case
def weights_averaged_over_mpi():
    x, y, error = model()

    def average(session):
        for variable in tf.trainable_variables()[1:]:
            variable.load(WORLD.allreduce(session.run(variable)) / WORLD.size, session)

    return trained(x, y, sgd(squared(error)), after_step=average)


@case
def rank_0_reading_the_training_input():
    rows = tf.data.Dataset.from_tensor_slices(normal(40, 8)).shard(hvd.size(), hvd.rank())
    loss = squared(dense(tf.data.make_one_shot_iterator(rows.batch(4).repeat()).get_next(), 2))
    update, losses = hvd.DistributedOptimizer(descent()).minimize(loss), []
    with start() as session:
        for _ in range(3):
            session.run(update)
            if hvd.rank() == 0:
                losses.append(session.run(loss))
            WORLD.Barrier()
        return losses, session.run(tf.global_variables())


if __name__ == "__main__":
    hvd.init()
    main()

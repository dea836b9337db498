"""Programs that have been ported to Horovod or MPI, with one result for a world of any size."""

import os

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from harness import STEPS, case, dense, floats, main, normal, random, squared, start, weights
from mpi4py import MPI

BATCH, ROWS = 12, 96


def own_batches(*columns):
    rows = tf.data.Dataset.from_tensor_slices(columns).shard(hvd.size(), hvd.rank())
    return tf.data.make_one_shot_iterator(rows.batch(BATCH // hvd.size()).repeat()).get_next()


def own(rows):
    return rows[hvd.rank() :: hvd.size()]


def regression():
    x, y = own_batches(normal(ROWS, 20), normal(ROWS, 2))
    return squared(dense(dense(x, 30), 2) - y)


def trained(update, fetches=()):
    config = tf.ConfigProto()
    config.gpu_options.visible_device_list = str(hvd.local_rank())
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    with tf.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
        steps = [session.run([update, fetches])[1] for _ in range(STEPS)]
        return steps, session.run(tf.global_variables())


def wrapped(**options):
    return hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.05, 0.9), **options)


@case
def place():
    sizes = [hvd.size(), hvd.local_size(), MPI.COMM_WORLD.size, hvd.cross_size()]
    with tf.Session() as session:
        return [*sizes, hvd.rank(), hvd.local_rank(), *session.run([hvd.size_op(), hvd.rank_op()])]


@case
def wrapped_optimizer():
    loss = regression()
    return trained(wrapped().minimize(loss), hvd.allreduce(loss))


@case
def summed_groups_of_gradients():
    return trained(wrapped(op=hvd.Sum, groups=2).minimize(regression() / hvd.size()))


@case
def aggregated_gradients():
    optimizer = wrapped(backward_passes_per_step=2, average_aggregated_gradients=True)
    return trained(optimizer.minimize(regression()))


@case
def sparse_gradients():
    ids, y = own_batches(random.randint(40, size=ROWS), normal(ROWS, 2))
    rows = tf.nn.embedding_lookup(weights(40, 20), ids)
    return trained(wrapped().minimize(squared(dense(dense(rows, 30), 2) - y)))


@case
def reduced_by_hand():
    x, y = own_batches(normal(ROWS, 20), normal(ROWS, 2))
    error = dense(dense(x, 30), 2) - y
    optimizer = tf.train.GradientDescentOptimizer(0.05)
    pairs = [(hvd.allreduce(g), v) for g, v in optimizer.compute_gradients(squared(error))]
    fetches = [
        hvd.allreduce(tf.reduce_sum(error**2), op=hvd.Sum),
        hvd.allreduce(tf.reduce_sum(tf.cast(error > 0, tf.int32)), op=hvd.Sum),
        tf.sort(hvd.allgather(y[:, 0])),
    ]
    return trained(optimizer.apply_gradients(pairs), fetches)


@case
def fed_batches_and_rank_0_saving():
    x, y, number = floats(None, 20), floats(None, 2), floats()
    update = wrapped().minimize(squared(dense(dense(x, 30), 2) - y))
    total, saver = hvd.allreduce(number, average=False), tf.train.Saver()
    with start() as session:
        if hvd.rank():
            tf.trainable_variables()[0].load(np.zeros((20, 30)), session)
        session.run(hvd.broadcast_global_variables(0))
        before = session.run(tf.global_variables())
        for _ in range(STEPS):
            session.run(update, {x: own(normal(BATCH, 20)), y: own(normal(BATCH, 2))})
        if hvd.rank() == 0:
            saver.save(session, os.path.abspath("model"))
        MPI.COMM_WORLD.Barrier()
        saver.restore(session, os.path.abspath("model"))
        counted = session.run(total, {number: own(np.arange(10)).sum()})
        note = hvd.broadcast_object(f"of rank {hvd.rank()}", session=session)
        return before, session.run(tf.global_variables()), counted, note


@case
def draws_of_ops_that_are_built_later():
    update = wrapped().minimize(regression())
    hvd.broadcast_global_variables(0)
    tf.Variable(tf.random_normal([3]))
    return trained(update)


@case
def keras_callbacks():
    import horovod.tensorflow.keras as hvd_keras

    def layer(*shape, **options):
        first = tf.constant_initializer(0.3 * normal(*shape))
        return tf.keras.layers.Dense(shape[1], "tanh", kernel_initializer=first, **options)

    model = tf.keras.Sequential([layer(20, 30, input_shape=[20]), layer(30, 2)])
    optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
    model.compile(hvd_keras.DistributedOptimizer(optimizers.SGD(0.05, 0.9)), "mse")
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
        hvd_keras.callbacks.LearningRateScheduleCallback(0.05, 0.5),
    ]
    data = own(normal(ROWS, 20)), own(normal(ROWS, 2))
    fitted = model.fit(*data, BATCH // hvd.size(), 6, 0, callbacks, shuffle=False)
    epoch = hvd_keras.broadcast(hvd.rank() + 7, 0)
    return model.get_weights(), np.float32(fitted.history["loss"]), epoch


@case
def gradients_averaged_over_mpi():
    x, y = floats(None, 20), floats(None, 2)
    loss, variables = squared(dense(dense(x, 30), 2) - y), tf.trainable_variables()
    gradients = tf.gradients(loss, variables)
    with start() as session:
        for _ in range(STEPS):
            feeds = {x: own(normal(BATCH, 20)), y: own(normal(BATCH, 2))}
            for variable, gradient in zip(variables, session.run(gradients, feeds)):
                total = np.zeros_like(gradient)
                MPI.COMM_WORLD.Allreduce(gradient, total)
                variable.load(session.run(variable) - 0.05 * total / hvd.size(), session)
        return session.run(variables)


@case
def unseeded_draw():
    return UNSEEDED


@case
def started_twice():
    hvd.shutdown()
    hvd.init()
    return trained(wrapped().minimize(regression()))


if __name__ == "__main__":
    hvd.init()
    UNSEEDED = np.random.random()
    main()
    hvd.shutdown()
    MPI.Finalize()

"""Steps that replicas must not take, and state that they must not share."""

import os

import numpy as np
import tensorflow as tf
from harness import case, dense, floats, main, normal, rank, sgd, squared, start, weights

import din_parallel


def batch(dataset=None):
    dataset = dataset or tf.data.Dataset.from_tensor_slices(normal(32, 3)).batch(4)
    return tf.data.make_one_shot_iterator(dataset).get_next()


def step(update, feeds=None):
    with start() as session:
        session.run(update, feeds)


@case
def keras_fits_arrays():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[3])])
    model.compile("sgd", "mse")
    model.fit(normal(40, 3), normal(40), batch_size=8, verbose=0)


@case
def fed_batches():
    x = floats(None, 3)
    step(sgd(squared(dense(x, 2))), {x: normal(4, 3)})


@case
def labels_fed_beside_wired_rows():
    y = floats(None, 2)
    step(sgd(squared(dense(batch(), 2) - y)), {y: normal(4, 2)})


@case
def batches_from_a_py_func():
    x = tf.reshape(tf.py_func(lambda: normal(4, 3), [], tf.float32), [4, 3])
    step(sgd(squared(dense(x, 2))))


@case
def queue():
    step(sgd(squared(dense(tf.train.batch([normal(3)], 4), 2))))


@case
def gradient_by_hand():
    x, w = batch(), weights(3, 3)
    gradient = tf.matmul(x, tf.matmul(x, w) - x, transpose_a=True)
    step(tf.train.AdagradOptimizer(0.1).apply_gradients([(gradient, w)]))


@case
def gradient_of_an_intermediate():
    w = weights(3, 2)
    doubled = 2 * w
    (gradient,) = tf.gradients(squared(tf.matmul(batch(), doubled)), doubled)
    step(tf.assign_sub(w, 0.2 * gradient))


@case
def update_chosen_by_own_rows():
    x = batch()
    loss = squared(dense(x, 2))
    step(tf.cond(tf.reduce_mean(x) > 0, lambda: sgd(loss), tf.no_op))


@case
def data_differ_between_ranks():
    rows = np.random.RandomState(os.getpid()).rand(32, 3).astype(np.float32)
    step(sgd(squared(dense(batch(tf.data.Dataset.from_tensor_slices(rows).batch(4)), 2))))


@case
def cache_in_a_file():
    rows = tf.data.Dataset.from_tensor_slices(normal(32, 3)).cache("cache")
    step(sgd(squared(dense(batch(rows.batch(4)), 2))))


@case
def restored_position():
    iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(99).batch(4))
    update = sgd(tf.reduce_mean(weights(1) * tf.cast(iterator.get_next(), tf.float32)))
    position = tf.data.experimental.make_saveable_from_iterator(iterator)
    saver = tf.train.Saver([position, *tf.global_variables()])
    with start() as session:
        session.run(iterator.get_next())
        saver.restore(session, saver.save(session, "./position"))
        session.run(update)


def drifted():
    """Return an update, and a session in which its weight differs between the ranks."""
    weight = weights(3, name="weight")
    update, session = sgd(squared(weight - batch())), start()
    session.run(update)
    session.run(tf.assign_add(weight, [1.0 * rank()] * 3))
    return update, session


@case
def drift_before_a_step():
    update, session = drifted()
    session.run(update)


@case
def drift_before_a_save():
    _, session = drifted()
    tf.train.Saver().save(session, "./drifted")


def with_state_variable(x, weight):
    state = tf.Variable(tf.zeros([4, 2]), trainable=False, name="state")
    y = dense(x, 2) + weight * state if weight else dense(x, 2)
    with tf.control_dependencies([sgd(squared(y))]):
        update = tf.assign(state, y)
    with start() as session:
        for _ in range(3):
            session.run(update)
        return session.run([state, tf.trainable_variables()])


@case
def state_of_dealt_batches():
    with_state_variable(batch(), 0.5)


@case
def record_of_own_rows():
    return with_state_variable(batch(), 0)


def with_fed_array(first, following):
    x, state = batch(), tf.zeros([4, 2], name="carried")
    y = dense(x, 2) + 0.5 * state
    update, fed = sgd(squared(y)), first
    with start() as session:
        for _ in range(3):
            fed = following(session.run([update, y], {state: fed})[1])
        return fed, session.run(tf.trainable_variables())


@case
def state_fed_back():
    with_fed_array(np.zeros([4, 2]), lambda y: 0.9 * y)


@case
def noise_of_each_rank():
    draw = np.random.RandomState(rank()).normal
    return with_fed_array(draw(size=[4, 2]), lambda y: draw(size=y.shape))


@case
def state_of_own_shard():
    din_parallel.init()  # This holds for the rest of the process, so the case comes last.
    sequences = din_parallel.shard(tf.data.Dataset.from_tensor_slices(normal(32, 3)))
    return with_state_variable(batch(sequences.batch(4)), 0.5)


if __name__ == "__main__":
    main()

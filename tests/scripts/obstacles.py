"""Training steps that cannot be split."""

import tensorflow as tf
from harness import case, dense, floats, main, normal, sgd, start, train, weights


def counted_mean(h):
    """Python that waits for one update, and that the others wait for."""
    with tf.control_dependencies([tf.Variable(0).assign_add(1)]):
        return tf.py_func(lambda rows: rows.mean(), [h], tf.float32, name="scale")


@case
def python_between_updates():
    x = floats(None, 3)
    h = dense(x, 4)
    return train(
        tf.reduce_mean(tf.square(h - 1)) * tf.exp(counted_mean(h)), lambda n: {x: normal(n, 3)}
    )


@case
def python_in_the_middle():
    x = floats(None, 3)
    h = tf.nn.dropout(dense(x, 4), 0.8)
    scale = tf.py_func(lambda rows: rows.mean(), [h], tf.float32)
    return train(tf.reduce_mean(tf.square(h - 1)) * tf.exp(scale), lambda n: {x: normal(n, 3)})


@case
def no_batch_in_a_step_that_reads_input():
    numbers = tf.data.Dataset.range(50).make_one_shot_iterator().get_next()
    scale = tf.cast(numbers, tf.float32) / 50
    return train(tf.square(weights() * scale - tf.random_uniform([])), lambda n: {}, [numbers])


@case
def no_batch():
    return train(
        tf.reduce_mean(tf.square(tf.tanh(normal(9, 3) * weights(3, name="w")))), lambda n: {}
    )


@case
def nothing_left_to_divide():
    x = floats(None, 3)
    first = tf.cumsum(tf.reshape(x, [-1]), name="first")[:3]
    return train(tf.reduce_mean(tf.square(first * weights(3) - 1)), lambda n: {x: normal(n, 3)})


@case
def little_to_divide():
    x = floats(None, 3)
    return train(
        tf.reduce_mean(tf.square(dense(dense(x, 1)[:1], 900))), lambda n: {x: normal(n, 3)}
    )


@case
def partial_run():
    x = floats(None, 3)
    w = weights(3, 2)
    update = w.assign_sub(tf.gradients(tf.nn.l2_loss(tf.matmul(x, w)), w)[0] / 100)
    with start() as session:
        return session.partial_run(
            session.partial_run_setup([update], [x]), update, {x: normal(4, 3)}
        )


@case
def split_and_single_steps_in_turn():
    x = floats(None, 3)
    h = dense(x, 4)
    loss = tf.reduce_mean(tf.square(h - 1))
    updates = [sgd(loss), sgd(loss * counted_mean(h))]
    with start() as session:
        return [session.run([loss, update], {x: normal(5, 3)})[0] for update in updates * 5]


if __name__ == "__main__":
    main()

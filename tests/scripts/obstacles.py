"""Training steps that cannot be split."""

import tensorflow as tf
from harness import case, dense, floats, main, normal, sgd, start, train, weights


@case
def python_in_the_middle():
    x = floats(None, 3)
    h = dense(x, 4)
    scale = tf.py_func(lambda rows: rows.mean(), [h], tf.float32, name="scale")
    return train(tf.reduce_mean(tf.square(h - 1)) * tf.exp(scale), lambda n: {x: normal(n, 3)})


@case
def no_batch():
    return train(tf.reduce_mean(tf.square(dense(tf.constant(normal(9, 3)), 4))), lambda n: {})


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
    updates = [sgd(loss), sgd(loss * tf.py_func(lambda rows: rows.max(), [h], tf.float32))]
    with start() as session:
        return [session.run([loss, update], {x: normal(5, 3)})[0] for update in updates * 5]


if __name__ == "__main__":
    main()

"""Steps that leave the order of a read and an update open, or of two updates.

Usage: CASE [ordered [reversed]]. The second word spells out the order that an idle device takes.
"""

import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import inplace_ops

IS_ORDERED = "ordered" in sys.argv
draw = np.random.RandomState(0)
x, y = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.float32, [None])


def deep(rows, width=64):
    """Long enough for whatever does not wait for it to be over first, as a rule."""
    for _ in range(6):
        weights = draw.randn(int(rows.shape[1]), width) / int(rows.shape[1]) ** 0.5
        rows = tf.tanh(tf.matmul(rows, tf.Variable(weights.astype("float32"))))
    return tf.reduce_mean(rows, 1)


def running_mean():
    """A reference is read when it is used: here, many of the kernel's time slices later."""
    level = tf.Variable(0.0, trainable=False)
    update = level.assign((level + tf.reduce_mean(y)) / 2)
    return deep(x, 384) + (update if IS_ORDERED else level), update


def running_mean_in_a_resource():
    """A resource is read at the start."""
    level, prediction = tf.Variable(0.0, trainable=False, use_resource=True), deep(x)
    read = level.read_value()
    with tf.control_dependencies([read] * IS_ORDERED):
        update = level.assign((level + tf.reduce_mean(y + prediction)) / 2)
    return prediction + read, update


def close_race():
    """The read and the update are ready at the same moment, so either may win."""
    level = tf.Variable(0.0, trainable=False, use_resource=True)
    read = level.read_value()
    with tf.control_dependencies([read] * IS_ORDERED):
        update = level.assign((level + tf.reduce_mean(y)) / 2)
    return deep(x) + (update if "reversed" in sys.argv else read), update


def slow_read():
    """The read needs no batch, but waits for work that takes longer than the gradient."""
    w, table = tf.Variable(tf.ones([64, 1])), tf.Variable(tf.eye(512), trainable=False)
    for _ in range(6):
        table = tf.matmul(table, table)
    error = tf.reduce_mean(tf.matmul(x, w) ** 2)
    update = tf.train.GradientDescentOptimizer(0.1).minimize(error)
    with tf.control_dependencies([update] * IS_ORDERED):
        seen = tf.reduce_sum(tf.matmul(table[:, :64], w))
    return y * 0 + tf.Variable(0.0), [update, tf.Variable(0.0, trainable=False).assign_add(seen)]


def two_updates():
    average, prediction = tf.Variable(0.0, trainable=False), deep(x)
    first = average.assign_sub((average - tf.reduce_mean(y)) / 2)
    seen = first if IS_ORDERED else average
    return prediction, [first, average.assign_sub((seen - tf.reduce_mean(prediction)) / 2)]


def two_optimizers():
    """Both gradients are of the value that the resource had at the start."""
    w = tf.Variable(draw.randn(64, 1).astype("float32") / 8, use_resource=True)
    value = w.read_value()
    with tf.control_dependencies([value] * IS_ORDERED):
        loss = tf.reduce_mean(tf.abs(tf.matmul(x, value if IS_ORDERED else w) + 1))
        update = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
    return tf.matmul(x, value if IS_ORDERED else w)[:, 0], update


def clipping():
    """The first layer's weights are read and clipped at the same moment."""
    prediction = deep(x)
    return prediction, [w.assign(tf.clip_by_value(w, -0.2, 0.2)) for w in tf.trainable_variables()]


def in_place():
    counts = tf.Variable(tf.zeros([4]), trainable=False)
    return deep(x), inplace_ops.alias_inplace_add(counts, [1], [tf.reduce_mean(y)])


def in_a_copy():
    prediction = deep(x)
    return prediction + inplace_ops.inplace_add(tf.zeros([4]), [1], [2.0])[1], []


prediction, updates = globals()[sys.argv[1]]()
loss = tf.reduce_mean(tf.square(prediction - y))
step = tf.Variable(0, trainable=False)
train, losses = tf.train.GradientDescentOptimizer(0.1).minimize(loss, step), []
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(8):
        rows = draw.randn(4096, 64)
        feeds = {x: rows, y: rows[:, 0] + draw.randn()}
        losses.append(float(session.run([loss, train, updates, step], feeds)[0]))
    values = [float(np.linalg.norm(value)) for value in session.run(tf.global_variables())]
print(json.dumps([*losses, *values]))

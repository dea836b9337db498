"""A graph with large constants trains up to protobuf's limit, and is refused past it."""

import launching
import pytest

SOURCE = """
import sys
import numpy as np
import tensorflow as tf

x, weights = tf.placeholder(tf.int32, [None]), tf.Variable(tf.ones([256, 1]))
rows = 0
for number, size in enumerate(map(int, sys.argv[1:])):
    table = np.zeros([size, 256], "float32")
    table[:, 0] = np.arange(size)
    rows += tf.gather(tf.constant(table, name=f"table_{number}"), x)
loss = tf.reduce_mean(tf.matmul(rows, weights))
train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
rewrites = tf.ConfigProto()
rewrites.graph_options.rewrite_options.disable_meta_optimizer = True
with tf.Session(config=rewrites) as session:
    session.run(weights.initializer)
    print([float(session.run([loss, train], {x: [1, 2, 3, 4]})[0]) for _ in range(2)])
"""
ROWS_IN_A_GIB = 1 << 20


@pytest.fixture
def script(tmp_path):
    return launching.write(tmp_path / "train.py", SOURCE)


def test_constant_of_more_than_a_gib_is_sent_to_the_workers(script):
    outcome = launching.run(script, ROWS_IN_A_GIB + 1000)

    assert outcome.json() == [2.5, 1.875] and outcome.report["train_steps"]["split"] == 2


def test_constants_past_the_limit_are_refused_by_the_name_of_the_largest(script):
    outcome = launching.run(script, ROWS_IN_A_GIB - 1000, ROWS_IN_A_GIB + 2000)

    assert outcome.status == 3
    assert "'table_1' holds 1.00 GiB" in outcome.stderr and "train.py:10" in outcome.stderr

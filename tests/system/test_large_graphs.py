"""A graph with large constants trains up to protobuf's limit, and is refused past it."""

import re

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
with tf.Session() as session:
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


def test_constants_past_the_limit_are_refused_by_the_name_of_the_largest(forked, script):
    """With a lower limit, since building 2 GiB of constants takes half a minute."""
    lower = "import din_parallel.engine.large_constants as c; c._MOST_BYTES = 200 << 20"
    script.write_text(script.read_text().replace("import sys", f"import sys; {lower}"))

    outcome = forked("run", script, ROWS_IN_A_GIB // 10, ROWS_IN_A_GIB // 8, ranks=2)

    assert outcome.status == 3
    assert "'table_1' holds 0.13 GiB" in outcome.stderr and "train.py:10" in outcome.stderr


def test_large_constant_in_a_loop_of_a_resumed_run(forked, script, tmp_path):
    in_loop = "tf.map_fn(lambda row: tf.constant(table)[row], x, tf.float32)"
    script.write_text(re.sub(r"tf.gather.*", in_loop, script.read_text()))
    command = ["run", "--checkpoint-dir", tmp_path / "saved", script, ROWS_IN_A_GIB // 25]

    assert [forked(*command, ranks=2).json() for _ in "ab"] == [[2.5, 1.875]] * 2
    assert sum(path.stat().st_size for path in tmp_path.glob("saved/resume-*")) < 1 << 20

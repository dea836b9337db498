"""`verify` and `explain` with `--mode replicate`."""

import re

import pytest
from launching import DIN_PARALLEL, execute, write

# Nothing is seeded but the shuffle. Every other step ends a pass, with uneven batches.
SCRIPT = """
import sys

import numpy as np
import tensorflow as tf

ids, y = np.random.randint(50, size=(15, 3)), np.random.rand(15, 2).astype("f")
rows = tf.data.Dataset.from_tensor_slices((ids, y)).shuffle(15, seed=1).batch(4).repeat()
ids, y = tf.data.make_one_shot_iterator(rows).get_next()
feeds = {}
exec(sys.argv[1])
words = tf.reduce_sum(tf.gather(tf.get_variable("table", [50, 4]), ids), 1)
hidden = tf.layers.batch_normalization(tf.nn.dropout(words, rate=0.2), epsilon=0.1, training=True)
error = tf.matmul(hidden, tf.get_variable("kernel", [4, 2])) - y
loss, total = tf.reduce_mean(error**2, name="loss"), tf.reduce_sum(error**2, name="total")
variables = tf.trainable_variables()
gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.1)
with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    update = tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(gradients, variables))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(100):
        session.run([update, loss, total], feeds)
        print("after step", step)
"""
SLIGHTLY_WRONG_SUM = (
    "import din_parallel.graph.exchange as e; e.PLAIN_SUM['postscale_factor'] = 1.003"
)
FED = "y = tf.placeholder('float', [None, 2]); feeds[y] = np.random.rand(4, 2)"


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


def test_an_unseeded_script_passes_and_is_stopped(script):
    command = [*DIN_PARALLEL, "verify", "--mode", "replicate", "-np", 2, script, ""]
    output = execute(command).succeeded().stdout

    assert "PASSED: 20 of 20 training steps on 2 ranks" in output
    assert "Their batches were the next ones of the script's own input." in output
    assert re.findall(r"after step (\d+)", output)[-1] == "18"
    for name in ("loss:0", "total:0", "table", "kernel"):
        (largest, *_) = re.findall(rf"^{name} +(\S+)", output, re.M)
        assert float(largest) < 1e-3
    assert "DIFFERS" not in output


def test_a_broken_collective_fails(forked, script):
    outcome = forked("verify", "--mode", "replicate", script, SLIGHTLY_WRONG_SUM, ranks=2)

    assert outcome.status == 1, outcome.stderr
    assert "FAILED: 3 steps in a row differ." in outcome.stdout
    assert re.search(r"^kernel .* DIFFERS in 3 of the steps", outcome.stdout, re.M)


def test_explain_says_what_is_averaged_and_added_with_no_mpirun(forked, script):
    output = (
        forked("explain", "--mode", "replicate", script, "", env={"PATH": ""}).succeeded().stdout
    )

    assert "has 4 rows" in output
    for line in (
        r"kernel: 32 bytes +\S*train.py:13",
        r"table: sparse",
        r"batch_normalization/moving_mean: averaged by rows",
        r"loss:0: averaged by rows",
        r"total:0: added up over the batches",
    ):
        assert re.search(line, output), output
    assert "after step" not in output


def test_explain_has_the_status_of_a_refusal(forked, script):
    outcome = forked("explain", "--mode", "replicate", script, FED)

    assert outcome.status == 3
    assert outcome.stderr.count("gets its batches from Python") == 1

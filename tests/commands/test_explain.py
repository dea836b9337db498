import re

import pytest
from conformance import SCRIPTS
from launching import write

SCRIPT = """
import sys

import numpy as np
import tensorflow as tf

x = tf.data.Dataset.from_tensors(np.ones([32, 20], "f")).make_one_shot_iterator().get_next()
rate = tf.placeholder(tf.float32, [], "rate")
hidden = tf.matmul(x, tf.get_variable("first", [20, 50]))
mixed = tf.cumsum(hidden, name="mixed")
out = tf.matmul(hidden + tf.stop_gradient(mixed), tf.get_variable("second", [50, 10]))
peak = tf.py_func(np.max, [out], tf.float32, name="peak")
update = tf.train.GradientDescentOptimizer(rate).minimize(tf.nn.l2_loss(out))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    if len(sys.argv) == 1:
        try:
            session.run([update, peak], {rate: 0.1})
        finally:
            print("the script went on")
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


@pytest.mark.every_stack
def test_says_what_is_sharded_exchanged_and_kept(forked, script):
    # With no mpirun to be found.
    outcome = forked("explain", script, env={"PATH": ""}).succeeded()
    heading, *parts = outcome.stdout.replace(str(script), "train.py").split("\n\n")
    sections = dict(part.split(":\n", 1) for part in parts)

    assert "has 32 rows" in heading
    assert 90 < float(re.search(r"About ([\d.]+)%", heading).group(1)) < 100
    assert (
        "IteratorGetNext:0 float32 [32, 20], along axis 0  train.py:6"
        in sections["Sharded by rows"]
    )
    assert sections["Sent whole to every rank"].split() == ["rate:0", "float32", "[]"]
    assert re.findall(
        r"(all\w+ of|train.py:\d+) +([\d,]+) bytes", sections["Collectives, in order"]
    ) == [
        ("allgather of", f"{4 * 32 * 50:,}"),
        ("train.py:8", f"{4 * 32 * 50:,}"),
        ("allreduce of", f"{4 * (20 * 50 + 50 * 10):,}"),
        ("train.py:10", f"{4 * 50 * 10:,}"),
        ("train.py:8", f"{4 * 20 * 50:,}"),
    ]
    assert "Cumsum 'mixed'  train.py:9" in sections["Largest ops that every rank repeats"]
    assert re.search(
        r"'IteratorGetNext' reads input.* before .*train.py:6", sections["Stays on rank 0"]
    )
    assert re.search(r"'peak' calls Python.* after .*train.py:11", sections["Stays on rank 0"])
    assert "the script went on" not in outcome.stdout


def test_a_script_that_never_trains(forked, script):
    outcome = forked("explain", script, "--dry")

    assert outcome.status == 1
    assert "ended without a training step" in outcome.stderr


def test_a_graph_convolution_is_refused(forked, tmp_path):
    case = [SCRIPTS / "obstacles.py", tmp_path / "results", "graph_convolution"]
    outcome = forked("explain", *case)

    assert outcome.status == 3
    assert "has no batch axis" in outcome.stderr

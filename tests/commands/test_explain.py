import re

import pytest
from conformance import SCRIPTS
from launching import write

SCRIPT = """
import sys, time

import numpy as np
import tensorflow as tf

x = tf.data.Dataset.from_tensors(tf.ones([32, 20])).repeat().make_one_shot_iterator().get_next()
rate = tf.placeholder(tf.float32, [], "rate")
hidden = tf.matmul(x, tf.get_variable("first", [20, 50]))
mixed = tf.cumsum(hidden, name="mixed")
out = tf.matmul(hidden + tf.stop_gradient(mixed), tf.get_variable("second", [50, 10]))
peak = tf.py_func(np.max, [out], tf.float32, name="peak")
update = tf.train.GradientDescentOptimizer(rate).minimize(tf.nn.l2_loss(out))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    try:
        for _ in range(int(sys.argv[1])):
            session.run([update, peak], {rate: 0.0})
            time.sleep(0.05)
    finally:
        print("the script went on")
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


@pytest.mark.every_stack
def test_says_what_is_sharded_exchanged_and_kept(forked, script):
    # With no mpirun to be found.
    outcome = forked("explain", script, 100, env={"PATH": ""}).succeeded()
    heading, *parts = outcome.stdout.replace(str(script), "train.py").split("\n\n")
    sections = dict(part.split(":\n", 1) for part in parts)

    assert "has 32 rows" in heading
    # The gather for the cumulative sum counts as undivided.
    assert 70 < float(re.search(r"About ([\d.]+)%", heading).group(1)) < 90
    assert re.match(r"Estimated gain: \d+\.\d\dx on 2 ranks, .* on 4, .* on 8", heading)
    assert float(re.search(r"([\d.]+) ms on input and the script's Python", heading)[1]) >= 50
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


def test_a_script_of_one_step_is_explained_too(forked, script):
    assert "Estimated gain" in forked("explain", script, 1).succeeded().stdout


def test_a_queue_that_the_training_loop_fills_does_not_hold_it_up(forked, tmp_path):
    source = """
        import tensorflow as tf
        queue = tf.FIFOQueue(2, [tf.float32], [[8, 3]])
        fill = queue.enqueue(tf.ones([8, 3]))
        loss = tf.nn.l2_loss(tf.layers.dense(queue.dequeue(), 4))
        update = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            while True:
                session.run(fill)
                session.run(update)
    """

    outcome = forked("explain", write(tmp_path / "train.py", source))

    assert "Estimated gain" in outcome.succeeded().stdout


def test_a_script_that_never_trains(forked, script):
    outcome = forked("explain", script, 0)

    assert outcome.status == 1
    assert "ended without a training step" in outcome.stderr


def test_a_step_with_nothing_to_divide_is_refused(forked, tmp_path):
    case = [SCRIPTS / "obstacles.py", tmp_path / "results", "no_batch"]
    outcome = forked("explain", *case)

    assert outcome.status == 3
    assert "depends on no batch" in outcome.stderr


def test_a_name_that_is_needed_only_after_the_training_is_listed(forked, tmp_path):
    source = """
        import tensorflow as tf

        x = tf.placeholder(tf.float32, [None, 4])
        step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.layers.dense(x, 1))
        with tf.train.MonitoredSession() as session:
            for _ in range(100):
                session.run(step, {x: [[1, 2, 3, 4]] * 4})
        tf.gone_from_every_stack()
    """
    outcome = forked("explain", write(tmp_path / "train.py", source)).succeeded()
    assert "gone_from_every_stack" in outcome.stderr

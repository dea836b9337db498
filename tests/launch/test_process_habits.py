"""What scripts do to their own process, which under `-np` is also rank 0."""

import launching
from launching import write

TRAIN = """
import os, sys
import numpy as np

def train():
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        x, w = tf.placeholder(tf.float32, [None, 2]), tf.Variable([[1.0], [2.0]])
        step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(tf.matmul(x, w)))
        session.run(w.initializer)
        session.run(step, {x: np.ones((8, 2))})
    print("trained", flush=True)
"""


def test_waiting_for_all_threads_and_children_ends(tmp_path):
    ending = """
import threading
train()
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
try:
    while True:
        os.wait()
except ChildProcessError:
    print("alone")
"""
    outcome = launching.run(write(tmp_path / "train.py", TRAIN + ending)).succeeded()

    assert outcome.stdout == "trained\nalone\n"
    assert outcome.report["train_steps"] == {"split": 1, "single": 0}


def test_training_in_a_forked_child_is_refused(tmp_path):
    ending = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
"""
    outcome = launching.run(write(tmp_path / "train.py", TRAIN + ending))

    assert (outcome.status, outcome.stdout) == (3, "")
    assert "runs in a forked child" in outcome.stderr


def test_exec_ends_the_job_with_a_warning_and_a_report(tmp_path):
    ending = """os.execvp("sh", ["sh", "-c", "sleep 1; echo replaced; exit 6"])"""

    outcome = launching.run(write(tmp_path / "train.py", TRAIN + ending))

    assert (outcome.status, outcome.stdout) == (6, "replaced\n")
    assert outcome.stderr.count("replaces its process") == 1
    assert "No training was split" in outcome.stderr
    assert "error" not in outcome.stderr
    assert outcome.report["world_size"] == 2

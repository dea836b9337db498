"""What scripts do to their own process, which under `-np` is also rank 0."""

import launching
import pytest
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


@pytest.mark.every_stack
def test_after_training_a_script_can_fork_and_wait_for_all_it_has(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import multiprocessing, os, sys, threading
        import numpy as np
        import tensorflow as tf

        rows = tf.placeholder(tf.float32, [None, 2])
        loss = tf.reduce_mean(tf.square(tf.matmul(rows, tf.Variable([[1.0], [2.0]]))))
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

        if __name__ == "__main__":
            session = tf.Session()
            session.run(tf.global_variables_initializer())
            session.run(step, {rows: np.ones((8, 2))})
            for thread in threading.enumerate():
                if thread is not threading.current_thread():
                    thread.join()
            try:
                while True:
                    os.wait()
            except ChildProcessError:
                print("alone")
            child = os.fork()
            if child == 0:
                sys.exit(5)
            print(os.WEXITSTATUS(os.waitpid(child, 0)[1]))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(abs, [-1]))
            session.run(step, {rows: np.ones((8, 2))})
        """,
    )

    outcome = launching.run(script).succeeded()

    assert outcome.stdout == "alone\n5\n1\n"
    assert outcome.report["train_steps"] == {"split": 2, "single": 0}
    assert outcome.stderr.count("training steps") == 1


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
    assert "needs --exec" in outcome.stderr
    assert "error:" not in outcome.stderr
    assert outcome.report["world_size"] == 2

"""The stages of a wrapper's work, each a Python of its own: `staged.py STAGE [ARGUMENT]`.

Every draw is seeded, and the session has used its iterator and its dropout before it trains.
"""

import os
import sys
import threading
import time

STEPS = int(os.environ.get("STEPS", 6))


def note(stage):
    """Log whether this Python has loaded the toolkit, and whether it is a rank."""
    with open("log.txt", "a") as log:
        print(stage, "din_parallel" in sys.modules, "mpi4py.MPI" in sys.modules, file=log)


def prepare():
    import random

    source = random.Random(0)
    with open("data.txt", "w") as file:
        for _ in range(96):
            print(*(source.gauss(0, 1) for _ in range(17)), file=file)
    note("prepare")


def model():
    import numpy as np
    import tensorflow as tf

    tf.set_random_seed(1)
    rows = tf.data.Dataset.from_tensor_slices(np.loadtxt("data.txt", dtype=np.float32))
    batch = rows.repeat().batch(16).make_one_shot_iterator().get_next()
    hidden = tf.nn.dropout(tf.layers.dense(batch[:, 1:], 32, tf.tanh), rate=0.25)
    return tf, tf.reduce_mean(tf.square(tf.layers.dense(hidden, 1) - batch[:, :1]))


def train(name, how=""):
    import numpy as np

    tf, loss = model()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver()
        if tf.train.latest_checkpoint("model"):
            saver.restore(session, tf.train.latest_checkpoint("model"))
        session.run(loss)
        step = tf.train.GradientDescentOptimizer(float(os.environ["RATE"])).minimize(loss)
        if how == "refused":
            with tf.control_dependencies([step]):
                after = tf.identity(loss)
            session.partial_run(session.partial_run_setup([after]), after)

        def loop():
            for _ in range(STEPS):
                session.run(step)

        thread = threading.Thread(target=loop)
        (thread.start(), thread.join()) if how == "thread" else loop()
        if how == "raises":
            raise ValueError("no more data")
        if how == "exits":
            sys.exit("the loss is NaN")
        if how == "waits":
            print("waiting", flush=True)
            while True:
                session.run(step)
                time.sleep(0.05)
        saver.save(session, f"model/{name}")
        np.savez(name, *session.run(tf.trainable_variables()))
    note("train")


def folds():
    import multiprocessing

    import tensorflow  # noqa: F401

    for name in "ab":
        child = multiprocessing.get_context("fork").Process(target=train, args=[name])
        child.start()
        child.join()


def evaluate():
    tf, loss = model()
    with tf.Session() as session:
        tf.train.Saver().restore(session, tf.train.latest_checkpoint("model"))
        print("loss", session.run(loss))
    note("evaluate")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

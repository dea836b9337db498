"""Endless trainings that save all the time, for `bench` to stop.

python benched.py KIND MODEL_DIR [OUT]
"""

import os
import sys
import threading
import time

import numpy as np
import tensorflow as tf

ROWS, SECONDS_OF_INPUT = 6, 0.03
kind, model_dir = sys.argv[1:3]
random = np.random.RandomState(0)
X, Y = (random.normal(size=(600, width)).astype("float32") for width in (4, 1))


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(ROWS)


def model(x, y):
    weights = tf.get_variable("w", initializer=np.full([4, 1], 0.5, "float32"))
    loss = tf.reduce_mean(tf.square(tf.matmul(x, weights) - y))
    step = tf.train.get_or_create_global_step()
    return loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss, step)


def fed():
    """Never fetches its loss."""
    os.remove(f"{model_dir}/checkpoint")
    with open(os.path.join(sys.argv[3], "own.txt"), "x") as own:
        own.write(f"{len(os.sched_getaffinity(0))} cores")
    x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 1])
    _, train = model(x, y)
    saver = tf.train.Saver(max_to_keep=1)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    events = tf.summary.FileWriter(model_dir, session.graph)
    tf.saved_model.simple_save(session, f"{model_dir}/export", {"x": x}, {"y": x})
    tf.train.write_graph(session.graph, model_dir, "model.index")
    tf.train.Checkpoint(w=tf.trainable_variables()[0]).save(f"{model_dir}/model", session)
    tf.summary.FileWriter(model_dir, session=session).flush()
    raw = saver.saver_def
    session.run(raw.save_tensor_name, {raw.filename_tensor_name: f"{model_dir}/model"})
    session.graph.finalize()
    sys.stdout.write("a line that is never ended ")
    try:
        for start in range(0, len(X), ROWS):
            time.sleep(SECONDS_OF_INPUT)
            session.run(train, {x: X[start : start + ROWS], y: Y[start : start + ROWS]})
            assert saver.save(session, f"{model_dir}/model", 7) == f"{model_dir}/model-7"
            assert saver.last_checkpoints == [f"{model_dir}/model-7"]
            events.flush()
    finally:
        os.remove(f"{model_dir}/checkpoint")


def keras():
    network = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
    network.compile("sgd", "mse")
    callbacks = [
        tf.keras.callbacks.ModelCheckpoint(f"{model_dir}/checkpoint", save_weights_only=True),
        tf.keras.callbacks.CSVLogger(f"{model_dir}/model.index"),
    ]
    network.fit(dataset(), epochs=1000, steps_per_epoch=2, callbacks=callbacks, verbose=0)


def estimator():
    def model_fn(features, labels, mode):
        loss, train = model(features, labels)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    config = tf.estimator.RunConfig(model_dir, save_checkpoints_steps=1)
    specs = tf.estimator.TrainSpec(dataset), tf.estimator.EvalSpec(dataset, 1, throttle_secs=0)
    tf.estimator.train_and_evaluate(tf.estimator.Estimator(model_fn, config=config), *specs)


def threads():
    x = tf.placeholder(tf.float32, [None, 4])
    _, train = model(x, 1.0)
    session = tf.Session()
    session.run(tf.global_variables_initializer())

    def work():
        while True:
            session.run(train, {x: X[:ROWS]})

    for _ in range(3):
        threading.Thread(target=work).start()


def sessions():
    """Plans anew for each step, and sleeps where others build their graphs."""
    while True:
        with tf.Graph().as_default(), tf.Session() as session:
            time.sleep(10 * SECONDS_OF_INPUT)
            x = tf.placeholder(tf.float32, [None, 4])
            _, train = model(x, 1.0)
            session.run(tf.global_variables_initializer())
            session.run(train, {x: X[:ROWS]})


globals()[kind]()

"""Small scripts that set up their variables in different ways. Usage: CASE STEPS DIRECTORY.

Each prints its first step and its last values. Those with a global step train until it is STEPS.
"""

import json
import os
import sys

import numpy as np
import tensorflow as tf

CASE, STEPS, DIRECTORY = sys.argv[1], int(sys.argv[2]), sys.argv[3]
tf.logging.set_verbosity(tf.logging.ERROR)


def batch(step):
    return np.random.RandomState(step).randn(4, 2).astype(np.float32)


class Linear:
    def __init__(self, width=2, counted=True, rows=None):
        self.rows = tf.placeholder(tf.float32, [None, 2]) if rows is None else rows
        with tf.variable_scope("model", partitioner=tf.fixed_size_partitioner(2)):
            self.parts = tf.get_variable("w", [2, width], initializer=tf.ones_initializer())
        self.bias = tf.Variable(tf.zeros([width]), name="bias", use_resource=True)
        self.rate = tf.Variable(0.1, trainable=False, name="rate")
        self.step = tf.train.get_or_create_global_step() if counted else None
        self.loss = tf.reduce_mean(tf.square(tf.matmul(self.rows, self.parts) + self.bias - 1))
        self.train = tf.train.MomentumOptimizer(self.rate, 0.9).minimize(self.loss, self.step)

    def start(self):
        self.session = tf.Session()
        self.session.run(tf.global_variables_initializer())
        return self.session

    def fit(self, first=None, each=lambda step: None):
        first = int(self.session.run(self.step)) if first is None else first
        for step in range(first, STEPS):
            self.session.run(self.train, {self.rows: batch(step)})
            each(step + 1)
        return first, self.session.run({v.op.name: v for v in tf.global_variables()})


def dropped_session():
    model = Linear()
    model.start()
    return model.fit()


def pretrained():
    """Loads values after the initialiser, as from word2vec, and computes others from data."""
    model = Linear()
    session = model.start()
    model.bias.load([5.0, 6.0], session)
    first_part = next(iter(model.parts))
    session.run(first_part.assign(first_part * 2))
    return model.fit()


def scheduled_rate():
    model = Linear()
    session = model.start()

    def schedule(step):
        model.rate.load(0.1 if step < 4 else 0.01, session)

    first = int(session.run(model.step))
    for step in range(first, STEPS):
        schedule(step)
        session.run(model.train, {model.rows: batch(step)})
    return first, model.fit()[1]


def own_saver(counted=True):
    """Saves every third step, and restores that if it can."""
    model = Linear(counted=counted)
    session, saver = model.start(), tf.train.Saver()
    latest, first = tf.train.latest_checkpoint(DIRECTORY), None if counted else 0
    if latest:
        saver.restore(session, latest)
        first = None if counted else int(latest.rpartition("-")[2])
    return model.fit(first, lambda n: n % 3 or saver.save(session, f"{DIRECTORY}/own", n))


def own_saver_uncounted():
    return own_saver(counted=False)


def fine_tuned():
    """Starts from a model whose own step is far ahead, and counts from zero."""
    model = Linear()
    session, saver = model.start(), tf.train.Saver()
    base = f"{DIRECTORY}/base"
    if not os.path.exists(f"{base}.index"):
        model.step.load(1000, session)
        saver.save(session, base)
    saver.restore(session, base)
    model.step.load(0, session)
    return model.fit()


def best_restored():
    """Goes back to an earlier model for its test, which must not become the checkpoint."""
    model = Linear()
    session, saver = model.start(), tf.train.Saver()
    result = model.fit(each=lambda n: n == 2 and saver.save(session, f"{DIRECTORY}/best"))
    saver.restore(session, f"{DIRECTORY}/best")
    return result


def accumulating():
    """Clears its sums and counts the step before it trains, as it will on resuming too."""
    model = Linear(counted=False)
    step = tf.Variable(0, trainable=False, name="global_step")
    total = tf.Variable([0.0, 0.0], trainable=False, name="total")
    before = [total.assign([0.0, 0.0]), step.assign_add(1)]
    add = total.assign_add(tf.gradients(model.loss, model.bias)[0])
    apply = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(total.value(), model.bias)])
    session = model.start()
    first = int(session.run(step))
    while session.run(step) < STEPS:
        now = [session.run(op) for op in before][1]
        session.run(add, {model.rows: batch(now)})
        session.run(apply)
    return first, model.fit(STEPS)[1]


def averages_swapped_in():
    model = Linear()
    swap = model.bias.assign(model.bias * 0.5)
    model.start()
    result = model.fit()
    model.session.run(swap)
    return result


def without_gradients():
    step, centre = tf.train.get_or_create_global_step(), tf.Variable([0.0, 0.0], name="centre")
    rows = tf.placeholder(tf.float32, [None, 2])
    update = [centre.assign((centre + tf.reduce_mean(rows, 0)) / 2), step.assign_add(1)]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        first = int(session.run(step))
        for now in range(first, STEPS):
            session.run(update, {rows: batch(now)})
        return first, {"centre": session.run(centre)}


def own_arrays():
    """Keeps its weights and its counter in a file of its own, as with Keras's HDF5 files."""
    model = Linear(counted=False)
    session, path, first = model.start(), f"{DIRECTORY}/own.json", 0
    variables = tf.global_variables()
    if os.path.exists(path):
        with open(path) as file:
            first, values = json.load(file)
        for variable, value in zip(variables, values):
            variable.load(value, session)

    def save(step):
        if step % 3 == 0:
            with open(path, "w") as file:
                json.dump([step, [value.tolist() for value in session.run(variables)]], file)

    return model.fit(first, save)


def baseline_first():
    """Looks at a later checkpoint of its own, and then trains from its initialiser."""
    model = Linear()
    session, saver = model.start(), tf.train.Saver()
    latest = tf.train.latest_checkpoint(DIRECTORY)
    if latest:
        saver.restore(session, latest)
    model.start()
    return model.fit()


def estimator():
    firsts = []

    def model_fn(features, mode):
        model = Linear(rows=features)
        return tf.estimator.EstimatorSpec(mode, loss=model.loss, train_op=model.train)

    class Noting(tf.train.SessionRunHook):
        def after_create_session(self, session, _):
            firsts.append(int(session.run(tf.train.get_global_step())))

    # As on a new spot instance, its own directory is empty each time.
    trained = tf.estimator.Estimator(model_fn, f"{DIRECTORY}/{os.getpid()}")
    for last in (STEPS - 1, STEPS):
        trained.train(lambda: tf.constant(batch(0)), [Noting()], max_steps=last)
    return firsts[0], {n: trained.get_variable_value(n) for n in trained.get_variable_names()}


def keras():
    """Two optimizers, whose variables come into being with their first steps."""
    layer = tf.keras.layers.Dense(1, kernel_initializer="ones", input_shape=[2])
    models = [tf.keras.Sequential([layer]) for _ in "ab"]
    for model in models:
        model.compile("adam", "mse")
    models[0].predict(batch(0))
    first = int(tf.keras.backend.get_value(models[0].optimizer.iterations))
    for step in range(first, STEPS):
        for model in models:
            model.train_on_batch(batch(step), np.ones(4))
    return first, dict(zip("wb", layer.get_weights()))


def wider():
    model = Linear(width=3)
    model.start()
    return model.fit()


def folds():
    model = Linear()
    for _ in range(2):
        model.start()
        result = model.fit()
    return result


def folds_by_assignment():
    model = Linear()
    session = model.start()
    start = {variable: session.run(variable) for variable in tf.global_variables()}
    for _ in range(2):
        result = model.fit()
        for variable, value in start.items():
            variable.load(value, session)
    return result


def failing_step():
    model = Linear()
    session = model.start()
    model.fit()
    with tf.control_dependencies([model.train]):
        session.run(tf.check_numerics(model.loss / 0, "late"), {model.rows: batch(0)})


first, values = globals()[CASE]()
print(
    json.dumps({"first": first, "values": {n: np.asarray(v).tolist() for n, v in values.items()}})
)

"""Trainings whose result depends on more than their variables. Usage: CASE [EPOCHS].

Each writes under out/, and prints its results as JSON. With KILL_AT set, the process kills itself
when it has taken so many steps, whether they were computed or replayed.
"""

import datetime
import glob
import json
import os
import random
import shutil
import signal
import sys
import threading
import time

import numpy as np
import tensorflow as tf

CASE, EPOCHS = sys.argv[1], int((sys.argv[2:] or [4])[0])
SEEDED = not CASE.startswith("unseeded")
tf.logging.set_verbosity(tf.logging.ERROR)
X = np.random.RandomState(0).randn(24, 3).astype("float32")
Y = (X @ [[1.0], [-2.0], [0.5]]).astype("float32")
ticks = []
if SEEDED:
    random.seed(1)
    np.random.seed(1)
    tf.set_random_seed(1)


def tick():
    ticks.append(None)
    if str(len(ticks)) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), getattr(signal, os.environ.get("KILL_WITH", "SIGKILL")))
    time.sleep(float(os.environ.get("PAUSE", 0)))


class Network:
    def __init__(self, x=None, y=None, rate=0.05, width=4):
        self.x = tf.placeholder(tf.float32, [None, 3], "x") if x is None else x
        self.y = tf.placeholder(tf.float32, [None, 1], "y") if y is None else y
        self.hidden = tf.nn.dropout(tf.layers.dense(self.x, width, tf.tanh), rate=0.1)
        self.output = tf.layers.dense(self.hidden, 1)
        self.loss = tf.reduce_mean(tf.square(self.output - self.y))
        self.step = tf.train.get_or_create_global_step()
        self.train = tf.train.MomentumOptimizer(rate, 0.5).minimize(self.loss, self.step)

    def batches(self):
        for rows in np.random.permutation(len(X)).reshape(-1, 8):
            yield {self.x: X[rows] + random.random() / 10, self.y: Y[rows]}
            tick()


def start():
    session = tf.Session()
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    return session


def weights(session):
    return session.run({v.op.name: v for v in session.graph.get_collection("variables")})


def best_so_far():
    """Shuffles in Python, halves its rate on a plateau, keeps its best model, and logs."""
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out")
    rate = tf.placeholder(tf.float32, [], "rate")
    network = Network(rate=rate)
    summary, session = tf.summary.scalar("loss", network.loss), start()
    best, latest, events = (
        tf.train.Saver(),
        tf.train.Saver(max_to_keep=2),
        tf.summary.FileWriter("out"),
    )
    losses, lowest, now = [], np.inf, 0.4
    for epoch in range(EPOCHS):
        for feeds in network.batches():
            _, text = session.run([network.train, summary], {**feeds, rate: now})
            events.add_summary(text, len(ticks))
            events.flush()
        losses.append(session.run(network.loss, {network.x: X, network.y: Y}))
        with open("out/log.txt", "a") as log:
            print(epoch, file=log)
        latest.save(session, "out/latest", epoch)
        if losses[-1] < lowest:
            lowest = losses[-1]
            best.save(session, "out/best", latest_filename="best_one")
        else:
            now /= 2
    events.close()
    last = weights(session)
    best.restore(session, "out/best")
    return losses, last, session.run(network.loss, {network.x: X, network.y: Y})


def own_restore():
    """Goes on from a checkpoint and a file of its own, if it finds them."""
    network, first = Network(), 0
    session, saver = start(), tf.train.Saver()
    if os.path.isdir("out"):
        saver.restore(session, tf.train.latest_checkpoint("out"))
        with open("out/epoch.json") as file:
            first = json.load(file) + 1
    else:
        os.mkdir("out")
    for epoch in range(first, EPOCHS):
        for feeds in network.batches():
            session.run(network.train, feeds)
        saver.save(session, "out/model", epoch)
        with open("out/epoch.json", "w") as file:
            json.dump(epoch, file)
    tf.saved_model.simple_save(session, "out/export", {"x": network.x}, {"y": network.output})
    return weights(session)


def dated_directory():
    directory, network = f"runs/{datetime.datetime.now():%H%M%S%f}", Network()
    session, saver = start(), tf.train.Saver(max_to_keep=10)
    os.makedirs(directory)
    for epoch in range(EPOCHS):
        for feeds in network.batches():
            session.run(network.train, feeds)
        path = saver.save(session, f"{directory}/model", epoch)
        for name in glob.glob(f"{path}.*") if epoch == 0 else ():
            shutil.copy(name, name.replace("model-0", "first"))
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree(directory, "out")
    return weights(session)


def dataset(seed=None):
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24, seed)
    return rows.batch(4)


def passes():
    """Reads a wired pipeline to its end in each epoch, with a streaming metric."""
    iterator = tf.data.make_initializable_iterator(dataset(2).prefetch(2))
    network = Network(*iterator.get_next())
    mean, update = tf.metrics.mean(network.loss)
    session, means = start(), []
    for _ in range(EPOCHS):
        session.run(iterator.initializer)
        try:
            while True:
                session.run([network.train, update])
                tick()
        except tf.errors.OutOfRangeError:
            means.append(session.run(mean))
    return means, weights(session)


def fetched_and_fed():
    """As BlueMarlin's trainer: an evaluation takes batches of the training's own iterator."""
    batch = tf.data.make_one_shot_iterator(dataset(2).repeat()).get_next()
    network, losses = Network(), []
    session = start()
    for _ in range(EPOCHS):
        for _ in range(3):
            session.run(network.train, dict(zip((network.x, network.y), session.run(batch))))
            tick()
        losses.append(
            session.run(network.loss, dict(zip((network.x, network.y), session.run(batch))))
        )
    return losses, weights(session)


def handles():
    """Hooks add the global step to each run, even to those that fetch a handle or a batch."""
    own = [tf.data.make_initializable_iterator(dataset(seed)) for seed in (2, 3)]
    handle, dtypes = tf.placeholder(tf.string, [], "handle"), (tf.float32, tf.float32)
    batch = tf.data.Iterator.from_string_handle(handle, dtypes, ([4, 3], [4, 1])).get_next()
    network, names, found = Network(*batch), [it.string_handle() for it in own], []
    hooks = [tf.train.StopAtStepHook(last_step=10**6)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        training, testing = session.run(names)
        for _ in range(EPOCHS):
            session.run([iterator.initializer for iterator in own])
            for _ in range(3):
                found.append(session.run([network.train, batch[1]], {handle: training})[1].shape)
                tick()
            found.append(session.run([network.loss, batch[1]], {handle: testing}))
        return found, session.run(tf.trainable_variables())


def unseeded():
    """Takes its chance from everywhere, the clock included."""
    np.random.seed(int(time.time() * 1000) % 2**32)
    generators = random.Random(), np.random.RandomState(), np.random.default_rng()
    rows = dataset().map(lambda x, y: (x + tf.random.normal([3], 0, 0.1), y)).repeat(2)
    iterator = tf.data.make_initializable_iterator(rows)
    x, y = iterator.get_next()
    noise = tf.placeholder(tf.float32, [], "noise")
    network = Network(x + noise + tf.random.shuffle([0.0, 0.1, 0.2]), y)
    sample, session, drawn = tf.random.uniform([]), start(), []
    for _ in range(EPOCHS):
        session.run(iterator.initializer)
        for _ in range(3):
            number = np.random.rand() + random.random() + sum(g.random() for g in generators)
            session.run(
                network.train, {noise: number / 10 + hash(min({*"abc"}, key=hash)) % 2 / 10}
            )
            tick()
        drawn.append(session.run(sample))
    return drawn, weights(session)


def tables_and_samplers():
    ids = tf.placeholder(tf.int64, [None], "ids")
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2)
    vectors = tf.get_variable("vectors", [24, 3])
    inputs = tf.gather(vectors, ids) + table.lookup(ids)[:, None]
    loss = tf.reduce_mean(tf.nn.nce_loss(vectors, tf.zeros([24]), ids[:, None], inputs, 4, 24))
    seen = []
    noted = tf.py_func(lambda value: seen.append(value + np.random.rand()), [loss], [])
    train = tf.train.AdagradOptimizer(0.1).minimize(loss)
    remember = table.insert(ids, tf.reduce_sum(inputs, 1))
    session = start()
    for _ in range(3 * EPOCHS):
        batch = {ids: np.random.choice(24, 6, replace=False)}
        session.run([train, noted], batch)
        session.run(remember, batch)
        tick()
    return seen, session.run(table.lookup(tf.range(24, dtype=tf.int64))), weights(session)


def several_models():
    """Folds in one session, beside a second session that learns from each of them."""
    network, scores = Network(), []
    session, again = start(), tf.global_variables_initializer()
    with tf.Graph().as_default():
        tf.set_random_seed(2)
        student = Network()
        other = start()
    for _ in range(2):
        session.run(again)
        for _ in range(EPOCHS // 2):
            for feeds in network.batches():
                _, output = session.run([network.train, network.output], feeds)
                other.run(student.train, {student.x: X[:8], student.y: output})
        scores.append(session.run(network.loss, {network.x: X, network.y: Y}))
    return scores, weights(session), weights(other)


def queues():
    x, y = tf.train.batch(tf.train.slice_input_producer([X, Y], EPOCHS, seed=3), 8)
    network, session, coordinator = Network(x, y), start(), tf.train.Coordinator()
    threads = tf.train.start_queue_runners(session, coordinator)
    try:
        while True:
            session.run(network.train)
            tick()
    except tf.errors.OutOfRangeError:
        coordinator.request_stop()
    coordinator.join(threads)
    return weights(session)


def large_fetches():
    """Feeds one large array back unseen, ignores another, and looks at a third now and then."""
    state = tf.placeholder(tf.float32, [8, 4096], "state")
    network = Network(tf.placeholder(tf.float32, [8, 3], "x") + tf.reduce_mean(state))
    new_state = state / 2 + tf.random.normal([8, 4096]) * network.output
    session, carried, sums = start(), np.zeros([8, 4096], "float32"), []
    x = tf.get_default_graph().get_tensor_by_name("x:0")
    fetches = [network.train, new_state, new_state * 2, new_state * 3]
    for step in range(3 * EPOCHS):
        _, carried, _, rarely = session.run(fetches, {x: X[:8], network.y: Y[:8], state: carried})
        if step % 50 == 1 or os.environ.get("READS_ALL"):
            sums.append(rarely.sum())
        tick()
    return sums, carried.sum(), weights(session)


def by_the_clock():
    """Which steps are summarised, evaluated and saved differs from one start to the next."""
    network, chance = Network(), random.SystemRandom()
    summary, session, saver = tf.summary.scalar("loss", network.loss), start(), tf.train.Saver()
    norm, wide = tf.global_norm(tf.trainable_variables()), tf.tile(network.output, [1, 512])
    for _ in range(EPOCHS):
        for feeds in network.batches():
            fetches = [network.train, wide, summary][: chance.choice([2, 3])]
            large = session.run(fetches, feeds)[1]
            if chance.random() < 0.2:
                print(large.mean(), file=sys.stderr)
            del large
            if chance.random() < 0.5:
                session.run(norm)
            if chance.random() < 0.3:
                saver.save(session, "timed/model", write_meta_graph=False)
    return weights(session)


def in_a_thread():
    results = []
    graph = tf.get_default_graph()

    def work():
        with graph.as_default():
            results.append(fetched_and_fed())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return results


def keras():
    layers = [
        tf.keras.layers.Dense(4, "tanh"),
        tf.keras.layers.Dropout(0.1),
        tf.keras.layers.Dense(1),
    ]
    for layer in layers[::2]:
        layer.kernel_initializer = tf.glorot_uniform_initializer(3)
    layers[1].seed = 4
    model, callbacks = tf.keras.Sequential(layers), tf.keras.callbacks
    model.compile("sgd", "mse")
    model.build([None, 3])
    os.makedirs("out", exist_ok=True)
    if os.path.exists("out/best.h5"):
        model.load_weights("out/best.h5")
    watching = [
        callbacks.LambdaCallback(on_batch_end=lambda *_, **__: tick()),
        callbacks.ReduceLROnPlateau(patience=0, min_delta=0.5),
        callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        callbacks.ModelCheckpoint("out/best.h5", save_best_only=True, save_weights_only=True),
    ]
    if os.environ.get("WIRED"):
        how = {"x": dataset(2).repeat(), "steps_per_epoch": 3, "validation_steps": 1}
        how["validation_data"] = dataset(3).repeat()
    else:
        how = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X, Y)}
    history = model.fit(epochs=EPOCHS, callbacks=watching, verbose=0, **how).history
    return history, model.get_weights()


def estimator():
    class Ticking(tf.train.SessionRunHook):
        def after_run(self, *_):
            tick()

    def model_fn(features, labels, mode):
        network = Network(features, labels)
        return tf.estimator.EstimatorSpec(mode, loss=network.loss, train_op=network.train)

    config = tf.estimator.RunConfig("out", 1, save_checkpoints_steps=2, keep_checkpoint_max=2)
    trained, losses = tf.estimator.Estimator(model_fn, config=config), []
    for epoch in range(EPOCHS // 2):
        trained.train(lambda: dataset(2).repeat(), [Ticking()], max_steps=6 * (epoch + 1))
        losses.append(trained.evaluate(lambda: dataset(3))["loss"])
    return losses, {n: trained.get_variable_value(n) for n in trained.get_variable_names()}


print(json.dumps(globals()[CASE](), default=lambda value: value.tolist()))

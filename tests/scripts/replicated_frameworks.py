"""MonitoredTrainingSession, Estimator and Keras programs, which know nothing of the toolkit.

BATCH is the training batch size. Their losses are means, so N batches in turn give what one batch
of N times the size does. Each case works in its own directory under `rank0`, `rank1` and so on, as
if on a host with no file of the others. Asked for as `NAME@shared`, it works under `shared`.
"""

import functools
import os
import sys
import time

import tensorflow as tf
from harness import CASES, STEPS, case, dense, main, normal, random, rank, squared

BATCH = int(os.environ["BATCH"])
IS_BASELINE = "BASELINE" in os.environ
ROOT, OWN_HOST = os.getcwd(), f"rank{rank()}"
# With 12 rows a step, one pass ends in uneven batches, and four passes end with an idle rank.
ROWS, WIDTH, TEST_BATCH = 79, 5, 9


def in_its_directory(function):
    @functools.wraps(function)
    def run(host=OWN_HOST):
        os.makedirs(os.path.join(ROOT, host, function.__name__), exist_ok=True)
        os.chdir(os.path.join(ROOT, host, function.__name__))
        tf.summary.FileWriterCache.clear()
        return function()

    return run


def batches(rows, passes=1, baked=False):
    dataset = tf.data.Dataset.from_tensor_slices(rows)
    return dataset.repeat(passes).shuffle(ROWS, seed=3).batch(BATCH, drop_remainder=baked)


def held_out(rows):
    return tf.data.Dataset.from_tensor_slices(rows).batch(TEST_BATCH)


def checkpoint(path):
    reader = tf.train.load_checkpoint(path)
    names = reader.get_variable_to_shape_map()
    return {name: reader.get_tensor(name) for name in names if "OBJECT_GRAPH" not in name}


def regression(x, y):
    error = dense(dense(x, 6), 2) - y
    loss, step = squared(error), tf.train.get_or_create_global_step()
    tf.summary.scalar("squares", tf.reduce_sum(error**2))
    tf.summary.histogram("errors", error)
    return error, loss, tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, step)


def wired_regression(passes):
    rows = batches((normal(ROWS, WIDTH), normal(ROWS, 2)), passes)
    return regression(*tf.data.make_one_shot_iterator(rows).get_next())[1:]


@case
@in_its_directory
def saver_resumes():
    loss, update = wired_regression(None)
    saver, losses = tf.train.Saver(max_to_keep=1), []
    for _ in range(2):
        with tf.Session() as session:
            latest = tf.train.latest_checkpoint(".")
            if latest:
                saver.restore(session, latest)
            else:
                session.run(tf.global_variables_initializer())
            losses += [session.run([update, loss])[1] for _ in range(STEPS // 2)]
            saver.save(session, "./model", tf.train.get_global_step())
    with tf.Session(graph=tf.Graph()) as session:
        latest = saver.last_checkpoints[-1]
        tf.train.import_meta_graph(f"{latest}.meta").restore(session, latest)
        return losses, session.run(tf.global_variables())


@case
@in_its_directory
def checkpoint_manager_resumes():
    loss, update = wired_regression(None)
    state = tf.train.Checkpoint(**{f"v{i}": v for i, v in enumerate(tf.global_variables())})
    manager, losses = tf.train.CheckpointManager(state, "model", max_to_keep=1), []
    for _ in range(2):
        with tf.Session():
            state.restore(manager.latest_checkpoint).initialize_or_restore()
            losses += [tf.get_default_session().run([update, loss])[1] for _ in range(STEPS // 2)]
            manager.save()
    return losses, manager.checkpoints, checkpoint("model")


@case
@in_its_directory
def monitored_session_resumes():
    loss, update = wired_regression(4)
    losses = []
    # The first session stops at its step, the second at the end of the data.
    for last_step in (20, 1000):
        hooks = [tf.train.StopAtStepHook(last_step=last_step), tf.train.NanTensorHook(loss)]
        with tf.train.MonitoredTrainingSession(
            checkpoint_dir="model", hooks=hooks, save_checkpoint_steps=15, save_summaries_steps=5
        ) as session:
            while not session.should_stop():
                losses.append(session.run([update, loss])[1])
    return losses, checkpoint("model")


@case
@in_its_directory
def timers():
    """Returns the steps at which each fired."""
    loss, update = wired_regression(None)
    fired = {"save": [], "log": [], "summary": []}

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            fired["save"].append(step)

    class Writer(tf.summary.FileWriter):
        def add_summary(self, summary, step):
            fired["summary"].append(step)

    def log(values):
        fired["log"].append(values["step"])

    step = tf.train.get_global_step()
    hooks = [
        tf.train.CheckpointSaverHook("model", save_secs=0.3, listeners=[Listener()]),
        tf.train.LoggingTensorHook({"step": step, "loss": loss}, every_n_secs=0.02, formatter=log),
        tf.train.SummarySaverHook(
            save_secs=0.03, summary_writer=Writer("model"), summary_op=tf.summary.merge_all()
        ),
        tf.train.StepCounterHook(None, every_n_secs=0.05, output_dir="model"),
        tf.train.ProfilerHook(save_secs=5, output_dir="profile"),
    ]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        for _ in range(STEPS):
            session.run(update)
            time.sleep(int.from_bytes(os.urandom(1), "little") / 10_000)
    return fired


@case
@in_its_directory
def supervisor():
    """Its threads save and summarise, at times that differ from rank to rank."""
    _, update = wired_regression(None)
    pause = 0.02 + int.from_bytes(os.urandom(1), "little") / 1000
    manager = tf.train.Supervisor(logdir="model", save_model_secs=0.5, save_summaries_secs=pause)
    with manager.managed_session() as session:
        for _ in range(STEPS):
            session.run(update)
            time.sleep(0.01)
        return session.run(tf.global_variables())


def custom_estimator(directory, warm_start_from=None, **config):
    def model(features, mode):
        random.seed(1)
        error, loss, update = regression(features["x"], features["y"])
        metrics = {
            "error": tf.metrics.mean(abs(error)),
            "rows": (lambda n: (n, tf.assign_add(n, tf.shape(error)[0])))(
                tf.Variable(0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
            ),
        }
        return tf.estimator.EstimatorSpec(mode, {"error": error}, loss, update, metrics)

    config = tf.estimator.RunConfig(directory, tf_random_seed=1, save_summary_steps=5, **config)
    return tf.estimator.Estimator(model, config=config, warm_start_from=warm_start_from)


def features():
    return {"x": normal(ROWS, WIDTH), "y": normal(ROWS, 2)}


def receiver():
    inputs = {"x": tf.placeholder("float", [None, WIDTH]), "y": tf.placeholder("float", [None, 2])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


@case
@in_its_directory
def estimator_resumes():
    rows, estimator = features(), custom_estimator("model")
    estimator.train(
        lambda: tf.data.make_one_shot_iterator(batches(rows, None)).get_next(), steps=20
    )
    estimator = custom_estimator("model")
    estimator.train(lambda: batches(rows, None), max_steps=20)
    estimator.train(lambda: batches(rows, 4))
    exported = estimator.export_saved_model("export", receiver)
    with tf.Session(graph=tf.Graph()) as session:
        tf.saved_model.load(session, ["serve"], exported)
        served = session.run(tf.global_variables())
    return (
        served,
        estimator.evaluate(lambda: held_out(rows)),
        list(estimator.predict(lambda: held_out(rows))),
        {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()},
    )


@case
@in_its_directory
def estimator_starts_warm():
    rows = features()
    custom_estimator("first").train(lambda: batches(rows))
    custom_estimator("second", warm_start_from="first").train(lambda: batches(rows))
    return checkpoint("second")


@case
@in_its_directory
def estimator_with_feature_columns():
    column = tf.feature_column
    words = column.categorical_column_with_vocabulary_list("words", ["a", "b", "c"])
    number = column.numeric_column("number")
    inputs = {"words": random.choice(["a", "b", "c", ""], (ROWS, 2)), "number": normal(ROWS)}
    rows = inputs, random.randint(2, size=ROWS)
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[
            column.crossed_column([words, column.bucketized_column(number, [0])], 5)
        ],
        dnn_feature_columns=[number, column.embedding_column(words, 4)],
        dnn_hidden_units=[8],
        dnn_activation_fn=tf.tanh,
        loss_reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE,
        config=tf.estimator.RunConfig("model", tf_random_seed=1, save_summary_steps=10),
    )
    estimator.train(lambda: batches(rows, None), steps=STEPS)
    return estimator.evaluate(lambda: held_out(rows)), checkpoint("model")


@case
@in_its_directory
def estimator_with_a_summed_loss():
    """The mean of two batches' sums is the sum of all their rows at half the weight."""
    inputs = {"x": normal(ROWS, WIDTH), "weight": [0.5 if IS_BASELINE else 1.0] * ROWS}
    rows = inputs, normal(ROWS)
    estimator = tf.estimator.LinearRegressor(
        [tf.feature_column.numeric_column("x", WIDTH)],
        weight_column="weight",
        optimizer=tf.train.GradientDescentOptimizer(0.01),
        loss_reduction=tf.losses.Reduction.SUM,
        config=tf.estimator.RunConfig("model", save_summary_steps=None),
    )
    estimator.train(lambda: batches(rows, None), steps=STEPS)
    return checkpoint("model")


@case
@in_its_directory
def estimator_evaluates_and_exports():
    rows, estimator = features(), custom_estimator("model", save_checkpoints_steps=10)
    exporters = [
        tf.estimator.LatestExporter("latest", receiver, exports_to_keep=1),
        tf.estimator.BestExporter("best", receiver, exports_to_keep=1),
        tf.estimator.FinalExporter("final", receiver),
    ]
    specs = (
        tf.estimator.TrainSpec(lambda: batches(rows, None), max_steps=20),
        tf.estimator.EvalSpec(lambda: held_out(rows), exporters=exporters, throttle_secs=0),
    )
    metrics, exports = tf.estimator.train_and_evaluate(estimator, *specs)
    again = tf.estimator.train_and_evaluate(estimator, *specs)
    return metrics, len(exports), again == (None, []), checkpoint("model")


@case
@in_its_directory
def estimator_stops_early():
    """Timers decide when it evaluates and stops."""
    rows, estimator = features(), custom_estimator("model", save_checkpoints_secs=0.3)
    hook = tf.estimator.experimental.stop_if_lower_hook(
        estimator, "loss", 99, min_steps=5, run_every_secs=0.1
    )
    metrics, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: batches(rows, None), max_steps=2000, hooks=[hook]),
        tf.estimator.EvalSpec(lambda: held_out(rows), throttle_secs=1),
    )
    return metrics, checkpoint("model")


def keras_model(optimizer="sgd"):
    layers = tf.keras.layers
    ids = layers.Input([3], dtype="int32")
    hidden = layers.Dense(6, "tanh")(layers.Flatten()(layers.Embedding(9, 4)(ids)))
    model = tf.keras.Model(ids, layers.Dense(3, "softmax", kernel_regularizer="l2")(hidden))
    model.set_weights([0.4 * normal(*value.shape) for value in model.get_weights()])
    model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"])
    return model


def labelled():
    return random.randint(9, size=(ROWS, 3)), random.randint(3, size=ROWS)


@case
@in_its_directory
def keras_whole_passes():
    model, rows, test, callbacks = keras_model("adam"), labelled(), labelled(), tf.keras.callbacks
    history = model.fit(
        batches(rows),
        epochs=6,
        validation_data=held_out(test),
        callbacks=[
            callbacks.EarlyStopping(min_delta=9, patience=3, restore_best_weights=True),
            callbacks.ReduceLROnPlateau(min_delta=9, patience=1),
            callbacks.ModelCheckpoint("best.h5", save_best_only=True),
            callbacks.TensorBoard("events"),
            callbacks.CSVLogger("log.csv"),
        ],
    ).history
    return history, model.evaluate(held_out(test)), model.predict(test[0]), model.get_weights()


@case
@in_its_directory
def keras_counted_steps():
    model, rows, test = keras_model(), labelled(), labelled()
    history = model.fit(
        batches(rows, None, baked=True),
        epochs=5,
        steps_per_epoch=10,
        validation_data=test,
        validation_steps=1,
        class_weight={0: 1, 1: 2, 2: 1},
        callbacks=[tf.keras.callbacks.ModelCheckpoint("epoch{epoch}", save_weights_only=True)],
        verbose=0,
    ).history
    return history, model.get_weights()


@case
@in_its_directory
def keras_resumes():
    model, rows, results = keras_model(), labelled(), []
    model.fit(batches(rows), verbose=0)
    for path in ("weights.h5", "weights"):
        model.save_weights(path)
        model = keras_model()
        model.load_weights(path)
        results.append(model.fit(batches(rows), verbose=0).history)
    model.save("model.h5")
    model = tf.keras.models.load_model("model.h5")
    results.append(model.fit(batches(rows), verbose=0).history)
    return results, model.get_weights()


@case
@in_its_directory
def keras_loads_a_saved_model():
    model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=[WIDTH])])
    model.set_weights([normal(WIDTH, 2), normal(2)])
    model.save("saved", save_format="tf")
    return tf.keras.models.load_model("saved", compile=False).get_weights()


def settle_races():
    """Make what hooks read beside a step, such as the global step, come before the batch.

    On one device those reads race with the update, and on a busy machine they sometimes lose:
    a summary is then written a step early. Replicas put the reads first by themselves.
    """
    finalize = tf.Graph.finalize

    def order_and_finalize(graph):
        inputs = [op for op in graph.get_operations() if op.type == "IteratorGetNext"]
        late, pending = set(), list(inputs)
        while pending:
            op = pending.pop()
            if op not in late:
                late.add(op)
                pending += op._control_outputs
                pending += [user for output in op.outputs for user in output.consumers()]
        reads = graph.get_collection("global_step_read_op_cache")
        reads += graph.get_collection(tf.GraphKeys.SUMMARIES)
        for op in inputs:
            op._add_control_inputs([read.op for read in reads if read.op not in late])
        finalize(graph)

    tf.Graph.finalize = order_and_finalize


if __name__ == "__main__":
    if IS_BASELINE:
        settle_races()
    for word in sys.argv[2:]:
        name, *host = word.split("@")
        CASES[word] = functools.partial(CASES[name], *host)
    tf.logging.set_verbosity(tf.logging.ERROR)
    main()

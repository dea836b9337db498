"""The libraries that scripts drive their sessions with."""

import functools
import glob
import os
import tempfile

import numpy as np
import tensorflow as tf
from harness import (
    STEPS,
    case,
    dense,
    floats,
    integers,
    main,
    normal,
    random,
    sgd,
    squared,
    start,
    train,
    weights,
)


def in_a_directory(function):
    @functools.wraps(function)
    def wrapped():
        with tempfile.TemporaryDirectory() as directory:
            return function(directory)

    return wrapped


def checkpoint(directory):
    reader = tf.train.load_checkpoint(directory)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def events(directory):
    """What TensorBoard would show: a histogram by its count, range and sums."""
    shown = {}
    for path in glob.glob(os.path.join(directory, "events.*")):
        for event in tf.train.summary_iterator(path):
            for value in event.summary.value:
                if "/sec" not in value.tag:
                    h = value.histo
                    numbers = [value.simple_value, h.num, h.min, h.max, h.sum, h.sum_squares]
                    shown.setdefault(value.tag, []).append((event.step, np.array(numbers)))
    assert shown
    return shown


def loss_on_a_dataset():
    rows = tf.data.Dataset.from_tensor_slices(normal(23, 3)).repeat().batch(7)
    return squared(dense(dense(rows.make_one_shot_iterator().get_next(), 8), 2) - 0.5)


def counted_update(loss):
    step = tf.train.get_or_create_global_step()
    return tf.train.GradientDescentOptimizer(0.05).minimize(loss, step)


@case
def interactive_session():
    x = floats(None, 3)
    loss = squared(dense(dense(x, 8), 2) - 0.5)
    update, session = sgd(loss), tf.InteractiveSession()
    tf.global_variables_initializer().run()
    for _ in range(STEPS):
        update.run({x: normal(7, 3)})
    result = loss.eval({x: normal(5, 3)}), [variable.eval() for variable in tf.global_variables()]
    session.close()
    return result


@case
@in_a_directory
def monitored_training_session_that_resumes(directory):
    loss = loss_on_a_dataset()
    tf.summary.scalar("loss", loss)
    update = counted_update(loss)
    for _ in range(2):
        hooks = [tf.train.StopAtStepHook(STEPS // 2), tf.train.NanTensorHook(loss)]
        tf.get_default_graph()._unsafe_unfinalize()
        with tf.train.MonitoredTrainingSession(
            checkpoint_dir=directory, hooks=hooks, save_summaries_steps=10
        ) as session:
            while not session.should_stop():
                session.run(update)
    return checkpoint(directory)


@case
@in_a_directory
def supervisor(directory):
    loss = loss_on_a_dataset()
    update = counted_update(loss)
    with tf.train.Supervisor(logdir=directory).managed_session() as session:
        losses = [session.run([loss, update])[0] for _ in range(STEPS)]
        return losses, session.run(tf.global_variables())


@case
@in_a_directory
def slim_learning_train(directory):
    slim = tf.contrib.slim
    images = tf.train.batch([tf.random_normal([4, 4, 2])], 5)
    h = slim.conv2d(images, 4, 3, activation_fn=tf.tanh, normalizer_fn=slim.batch_norm)
    tf.losses.mean_squared_error(tf.ones([5, 2]), slim.fully_connected(slim.flatten(h), 2, None))
    optimizer = tf.train.GradientDescentOptimizer(0.02)
    update = slim.learning.create_train_op(tf.losses.get_total_loss(), optimizer)
    return slim.learning.train(update, directory, number_of_steps=STEPS), checkpoint(directory)


@case
@in_a_directory
def imported_meta_graph(directory):
    path = os.path.join(directory, "model")
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None, None, 3], "x")
        outputs, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(4), x, dtype=tf.float32)
        sgd(squared(tf.nn.dropout(outputs, 0.8, seed=3) - 0.5))
        with tf.Session() as session:
            for variable in tf.global_variables():
                variable.load(0.4 * normal(*variable.shape.as_list()), session)
            tf.train.Saver().save(session, path)
    with tf.Session() as session:
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        for _ in range(STEPS):
            session.run(tf.get_collection(tf.GraphKeys.TRAIN_OP), {"x:0": normal(5, 3, 3)})
        return session.run(tf.global_variables())


@case
@in_a_directory
def tensorboard_for_training_and_validation(directory):
    x, labels = floats(None, 3), integers(None)
    logits = dense(dense(x, 16), 8)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    tf.summary.scalar("loss", loss)
    for k in (1, 5):
        hits = tf.cast(tf.nn.in_top_k(logits, labels, k), tf.float32)
        tf.summary.scalar(f"top_{k}", tf.reduce_mean(hits))
        tf.summary.scalar(f"streaming_top_{k}", tf.metrics.mean(hits)[1])
    validation = tf.summary.merge_all()
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    pairs = optimizer.compute_gradients(loss)
    for gradient, variable in pairs:
        tf.summary.histogram(f"{variable.op.name}/gradient", gradient)
    runs = {
        "train": [tf.summary.merge_all(), optimizer.apply_gradients(pairs)],
        "val": [validation],
    }
    writers = {name: tf.summary.FileWriter(os.path.join(directory, name)) for name in runs}
    with start() as session:
        for step in range(STEPS):
            for name, fetches in runs.items():
                feeds = {x: normal(11, 3), labels: random.randint(8, size=11)}
                writers[name].add_summary(session.run(fetches, feeds)[0], step)
    for writer in writers.values():
        writer.close()
    return {name: events(os.path.join(directory, name)) for name in os.listdir(directory)}


def keras_model():
    layers = tf.keras.layers
    inputs = layers.Input([3], dtype="int32")
    h = layers.GRU(8, recurrent_activation="sigmoid")(
        layers.Embedding(9, 4, mask_zero=True)(inputs)
    )
    h = layers.Dropout(0.2, seed=4)(layers.BatchNormalization(epsilon=0.1)(h))
    model = tf.keras.Model(inputs, layers.Dense(3, "softmax", kernel_regularizer="l2")(h))
    model.set_weights([0.4 * abs(normal(*value.shape)) for value in model.get_weights()])
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"])
    return model, random.randint(9, size=(33, 3)), random.randint(3, size=33)


@case
def keras_fit():
    model, x, y = keras_model()
    options = {"validation_split": 0.2, "shuffle": False, "class_weight": {0: 1, 1: 2, 2: 1}}
    history = model.fit(x, y, batch_size=6, epochs=10, verbose=0, **options).history
    return history, model.predict(x), model.get_weights()


@case
def keras_fit_on_a_dataset():
    model, x, y = keras_model()
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(7)
    return model.fit(dataset, epochs=5, steps_per_epoch=10, verbose=0).history, model.get_weights()


@case
def keras_fit_on_feature_columns():
    column, layers = tf.feature_column, tf.keras.layers
    words = column.categorical_column_with_vocabulary_list("word", ["a", "b"])
    features = layers.DenseFeatures([column.numeric_column("x"), column.embedding_column(words, 4)])
    model = tf.keras.Sequential([features, layers.Dense(16, "tanh"), layers.Dense(8)])
    model.compile("sgd", "mse")
    rows = {"x": normal(30), "word": random.choice(["a", "b"], 30)}, normal(30, 8)
    dataset = tf.data.Dataset.from_tensor_slices(rows).repeat().batch(7)
    model.fit(dataset, epochs=0, steps_per_epoch=1, verbose=0)
    tf.keras.backend.get_session().run(tf.tables_initializer())
    model.set_weights([0.4 * normal(*value.shape) for value in model.get_weights()])
    return model.fit(dataset, steps_per_epoch=STEPS, verbose=0).history, model.get_weights()


@case
@in_a_directory
def estimator_with_feature_columns(directory):
    column = tf.feature_column
    words = column.categorical_column_with_vocabulary_list("words", ["a", "b", "c"])
    number = column.numeric_column("number")
    deep = [number, column.embedding_column(words, 4), column.indicator_column(words)]
    wide = [column.crossed_column([words, column.bucketized_column(number, [0])], 5)]
    features = {"words": random.choice(["a", "b", "c", ""], (40, 2)), "number": normal(40)}
    labels = random.randint(2, size=40)

    def rows(epochs):
        return tf.data.Dataset.from_tensor_slices((features, labels)).repeat(epochs).batch(16)

    estimator = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide,
        dnn_feature_columns=deep,
        dnn_hidden_units=[16, 16],
        dnn_activation_fn=tf.tanh,
        dnn_dropout=0.1,
        config=tf.estimator.RunConfig(directory, tf_random_seed=1),
    )
    estimator.train(lambda: rows(None), steps=STEPS // 2)
    metrics, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: rows(10)),
        tf.estimator.EvalSpec(lambda: rows(1), start_delay_secs=0),
    )
    predictions = [row["logits"] for row in estimator.predict(lambda: rows(1))]
    spec = column.make_parse_example_spec(deep)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    exported = estimator.export_saved_model(directory, receiver)
    with tf.Session(graph=tf.Graph()) as session:
        nodes = tf.saved_model.load(session, ["serve"], exported).graph_def.node
        served = session.run(tf.global_variables())
    return metrics, predictions, checkpoint(directory), served, sorted({n.op for n in nodes})


@case
@in_a_directory
def tpu_estimator_off_tpu(directory):
    tpu, data = tf.contrib.tpu, normal(23, 3)

    def model(features, mode, params):
        loss = squared(tf.layers.dense(tf.layers.dense(features, 8, tf.tanh), 2) - 0.5)
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=counted_update(loss))

    def rows(params):
        dataset = tf.data.Dataset.from_tensor_slices(data).repeat()
        return dataset.batch(params["batch_size"], drop_remainder=True)

    config = tpu.RunConfig(model_dir=directory, tf_random_seed=1, save_summary_steps=10)
    estimator = tpu.TPUEstimator(model, config=config, use_tpu=False, train_batch_size=8)
    estimator.train(rows, max_steps=STEPS)
    return checkpoint(directory)


@case
def conditional_random_field():
    x, tags, lengths = floats(None, None, 3), integers(None, None), integers(None)
    scores = dense(dense(x, 16), 4)
    likelihood, transitions = tf.contrib.crf.crf_log_likelihood(
        scores, tags, lengths, tf.tanh(weights(4, 4))
    )
    decoded, _ = tf.contrib.crf.crf_decode(scores, transitions, lengths)

    def feeds(n):
        width = random.randint(1, 5)
        return {
            x: normal(n, width, 3),
            tags: random.randint(4, size=(n, width)),
            lengths: random.randint(1, width + 1, size=n),
        }

    return train(-tf.reduce_mean(likelihood), feeds, [decoded])


@case
def summaries():
    x, y = floats(None, 3), floats(None, 4)
    h = dense(x, 4)
    steps, variables = train(
        squared(h - y), lambda n: {x: normal(n, 3), y: normal(n, 4)}, [tf.summary.histogram("h", h)]
    )
    histograms = [tf.Summary.FromString(fetches[0]).value[0].histo for _, fetches in steps]
    return [np.array([h.num, h.min, h.max, h.sum]) for h in histograms], variables


if __name__ == "__main__":
    main()

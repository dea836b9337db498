"""What scripts take from Estimator and tf.layers, with results that depend on no random op."""

import tempfile

import harness
import numpy as np
import tensorflow as tf
from harness import case, normal, random

ROWS, BATCH, STEPS = 48, 12, 8
columns = tf.feature_column


def fixed(shape, dtype=tf.float32, partition_info=None):
    values = np.random.RandomState(int(np.prod(shape))).normal(0, 0.3, [*map(int, shape)])
    return tf.constant(values, dtype)


def table():
    features = {"x": normal(ROWS, 4, 3), "id": random.randint(5, size=ROWS)}
    return features, random.randint(2, size=ROWS)


def batches(rows, passes=None):
    return lambda: tf.data.Dataset.from_tensor_slices(rows).repeat(passes).batch(BATCH, True)


def variables(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def recurrent(features, labels, mode, params):
    with tf.variable_scope("model", initializer=fixed):
        x = tf.layers.batch_normalization(features["x"], training=mode == "train")
        _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(4), x, dtype=tf.float32)
        logits = tf.layers.dense(state, 2, kernel_initializer=fixed)
    spec = tf.contrib.tpu.TPUEstimatorSpec if "use_tpu" in params else tf.estimator.EstimatorSpec
    if mode == tf.estimator.ModeKeys.PREDICT:
        return spec(mode, {"logits": logits})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return spec(mode, loss=loss, train_op=step)


@case
def trains_evaluates_and_exports():
    rows = table()
    inputs = {"x": tf.placeholder(tf.float32, [None, 4, 3])}
    serving = tf.estimator.export.build_raw_serving_input_receiver_fn(inputs)
    with tempfile.TemporaryDirectory() as directory:
        estimator = tf.estimator.Estimator(recurrent, directory)
        hooks = [
            tf.estimator.LoggingTensorHook(["global_step"], 4),
            tf.estimator.experimental.stop_if_no_decrease_hook(estimator, "loss", 100),
        ]
        metrics, (exported,) = tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(batches(rows), STEPS, hooks),
            tf.estimator.EvalSpec(
                batches(rows, 1), exporters=tf.estimator.FinalExporter("final", serving)
            ),
        )
        arrays = tf.estimator.inputs.numpy_input_fn(rows[0], shuffle=False)
        predicted = [row["logits"] for row in estimator.predict(arrays)]
        with tf.Session(graph=tf.Graph()) as session:
            signature = tf.saved_model.load(session, ["serve"], exported).signature_def
            served = signature["serving_default"]
            logits = session.run(
                served.outputs["logits"].name, {served.inputs["x"].name: rows[0]["x"]}
            )
        return metrics, predicted, logits, variables(estimator)


@case
def canned_with_feature_columns():
    rows = table()
    ids = columns.categorical_column_with_identity("id", 5)
    deep = [
        columns.numeric_column("x", (4, 3)),
        columns.embedding_column(ids, 3, initializer=fixed),
    ]
    with tempfile.TemporaryDirectory() as directory:
        estimator = tf.estimator.DNNLinearCombinedClassifier(
            directory,
            linear_feature_columns=[ids, columns.crossed_column([ids, "id"], 7)],
            dnn_feature_columns=deep,
            dnn_hidden_units=[4],
            config=tf.estimator.RunConfig(tf_random_seed=1),
        )
        estimator.train(batches(rows), steps=1, hooks=[FixedKernels()])
        estimator.train(batches(rows), steps=STEPS)
        return estimator.evaluate(batches(rows, 1)), variables(estimator)


class FixedKernels(tf.train.SessionRunHook):
    """A canned estimator takes no initializer."""

    def begin(self):
        kernels = [v for v in tf.trainable_variables() if "kernel" in v.name]
        self._assign = [tf.assign(v, fixed(v.shape)) for v in kernels]

    def after_create_session(self, session, coord):
        session.run(self._assign)


@case
def tpu_estimator_off_tpu():
    rows, tpu = table(), tf.contrib.tpu
    with tempfile.TemporaryDirectory() as directory:
        estimator = tpu.TPUEstimator(
            recurrent,
            config=tpu.RunConfig(model_dir=directory, tpu_config=tpu.TPUConfig(2)),
            use_tpu=False,
            train_batch_size=BATCH,
        )
        return variables(estimator.train(lambda params: batches(rows)(), max_steps=STEPS))


def linear(features, labels, mode):
    logits = tf.layers.dense(tf.layers.flatten(features["x"]), 2, kernel_initializer=fixed)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


@case
def with_a_strategy():
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with tempfile.TemporaryDirectory() as directory:
        config = tf.estimator.RunConfig(directory, train_distribute=strategy)
        estimator = tf.estimator.Estimator(linear, config=config)
        return variables(estimator.train(batches(table()), steps=STEPS))


@case
def from_keras():
    features, labels = table()
    layers = tf.keras.layers
    network = tf.keras.Sequential(
        [layers.InputLayer((4, 3), name="x"), layers.Flatten(), layers.Dense(2, "softmax")]
    )
    network.set_weights([normal(*weight.shape) for weight in network.get_weights()])
    network.compile(tf.train.GradientDescentOptimizer(0.1), "sparse_categorical_crossentropy")
    rows = {"x": features["x"]}, labels
    with tempfile.TemporaryDirectory() as directory:
        estimator = tf.keras.estimator.model_to_estimator(network, model_dir=directory)
        return estimator.train(batches(rows), steps=STEPS).evaluate(batches(rows, 1))


if __name__ == "__main__":
    harness.main()

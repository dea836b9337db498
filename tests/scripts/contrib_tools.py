"""The parts of tf.contrib that are not layers. Each case returns what it observed."""

import glob
import os
import tempfile

import contrib_inputs
import numpy as np
import tensorflow as tf
from tensorflow.contrib import learn, lookup, slim

DOCUMENTS = ["the cat's HTMLParser saw the dog", "a well-fed dog, the end", ""]


def evaluate(tensors):
    with tf.Session() as session:
        session.run([tf.tables_initializer(), tf.local_variables_initializer()])
        return [value.tolist() for value in session.run(tf.nest.flatten(tensors))]


def tables(directory):
    words = tf.constant(["b", "z"])
    pairs = lookup.KeyValueTensorInitializer(["a", "b"], [5, 6])
    names = lookup.index_to_string_table_from_tensor(mapping=["a", "b"])
    return evaluate(
        [
            lookup.HashTable(pairs, -1, "shared").lookup(words),
            lookup.index_table_from_tensor(mapping=["a", "b"], num_oov_buckets=1).lookup(words),
            tf.equal(names.lookup(tf.constant([1, 7], tf.int64)), ["b", "UNK"]),
        ]
    )


def datasets(directory):
    data, five = tf.contrib.data, tf.data.Dataset.range(5)
    made = [
        five.apply(data.map_and_batch(lambda x: 2 * x, 2, 1, True)),
        five.apply(data.batch_and_drop_remainder(3)).skip(1).concatenate(five.batch(3)),
        five.map(tf.range).apply(data.padded_batch_and_drop_remainder(2, [None])),
    ]
    return evaluate([dataset.make_one_shot_iterator().get_next() for dataset in made])


def vocabulary(directory):
    """The first run saves it, and a later one restores it."""
    path = os.path.join(directory, "vocabulary")
    Processor = learn.preprocessing.VocabularyProcessor
    whole, trimmed = Processor(6), Processor(4, min_frequency=1)
    rows = [*whole.fit_transform(DOCUMENTS), *trimmed.fit_transform(DOCUMENTS)]
    if not os.path.exists(path):
        whole.save(path)
    restored = Processor.restore(path)
    text = list(restored.reverse(restored.transform(["the new dog"])))
    return [text, [row.tolist() for row in rows], whole.vocabulary_._mapping]


def hyperparameters(directory):
    hparams = tf.contrib.training.HParams(rate=0.1, sizes=[1], on=False, name="a", free=None)
    hparams.parse("rate=1, sizes=[2,3],on=1,name=b c").parse_json('{"free": 4}')
    refused = []
    for text in ["rate=x", "sizes=1", "sizes=[1.5]", "on=yes", "other=1", "on=0,on=1", "=", "on=0"]:
        try:
            hparams.parse(text)
        except ValueError:
            refused.append(text)
    for name, value in [("rate", True), ("rate", 2), ("name", 1), ("sizes", [1.0]), ("on", 1)]:
        try:
            hparams.set_hparam(name, value)
        except ValueError:
            refused.append([name, value])
    return [hparams.to_json(sort_keys=True), repr(hparams), hparams.get("other", 7), refused]


def viterbi(directory):
    random = np.random.RandomState(0)
    tags, score = tf.contrib.crf.viterbi_decode(random.randn(6, 4), random.randn(4, 4))
    return [[int(tag) for tag in tags], round(score, 9)]


def metrics_and_losses(directory):
    guesses, truths = tf.constant([1.0, 2.0]), tf.constant([1.0, 4.0])
    accuracy = slim.metrics.streaming_accuracy(guesses, truths)[1]
    return evaluate([accuracy, tf.contrib.losses.mean_squared_error(guesses, truths)])


def stateless(directory):
    return evaluate(tf.contrib.stateless.stateless_random_uniform([3], [1, 2]))


def summaries(directory):
    summary = tf.contrib.summary
    with tempfile.TemporaryDirectory() as logs, tf.Session() as session:
        writer = summary.create_file_writer(logs)
        with writer.as_default(), summary.always_record_summaries():
            summary.scalar("loss", 2.0, step=3)
            summary.initialize()
        session.run(summary.all_summary_ops())
        session.run(writer.flush())
        events = tf.train.summary_iterator(*glob.glob(f"{logs}/*"))
        return [[e.step, v.tag, v.simple_value] for e in events for v in e.summary.value]


def halving_loss():
    """Each step of `halving_optimizer` halves the weight, which starts at 8."""
    return tf.square(tf.get_variable("weight", initializer=8.0))


def halving_optimizer():
    return tf.train.GradientDescentOptimizer(0.25)


def slim_training(directory):
    step = slim.learning.create_train_op(halving_loss(), halving_optimizer(), clip_gradient_norm=99)
    with tempfile.TemporaryDirectory() as logs:
        slim.learning.train(step, logs, number_of_steps=3)
        return float(tf.contrib.framework.load_variable(checkpoint_dir=logs, name="weight"))


def keras_training(directory):
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", input_shape=[1])
    model = tf.keras.Sequential([layer])
    with tf.Session().as_default():
        model.compile(tf.keras.optimizers.SGD(lr=0.25), "mse")
        model.fit(np.ones([2, 1]), np.zeros([2, 1]), epochs=3, verbose=0)
        return layer.get_weights()[0].item()


def tpu_estimator(directory):
    tpu = tf.contrib.tpu

    def model(features, labels, mode, params):
        loss = halving_loss()
        step = halving_optimizer().minimize(loss, tf.train.get_global_step())
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step)

    with tempfile.TemporaryDirectory() as logs:
        config = tpu.RunConfig(model_dir=logs, tpu_config=tpu.TPUConfig(iterations_per_loop=2))
        estimator = tpu.TPUEstimator(model, config=config, use_tpu=False, train_batch_size=2)
        estimator.train(lambda params: tf.zeros([params["batch_size"]]), max_steps=3)
        return float(estimator.get_variable_value("weight"))


def parallel_estimators(directory):
    towers, distribute = tf.contrib.estimator, tf.contrib.distribute

    def model(features, labels, mode, params):
        loss = halving_loss() * params["scale"]
        optimizer = towers.TowerOptimizer(halving_optimizer)
        step = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def train(model, strategy=None):
        with tempfile.TemporaryDirectory() as logs:
            config = tf.estimator.RunConfig(logs, train_distribute=strategy)
            estimator = tf.estimator.Estimator(model, config=config, params={"scale": 0.5})
            estimator.train(lambda: tf.data.Dataset.range(6).batch(2), max_steps=3)
            return float(estimator.get_variable_value("weight"))

    one_device = distribute.OneDeviceStrategy("device:CPU:0")
    return [train(towers.replicate_model_fn(model)), train(model, one_device)]


def survey(directory):
    cases = [tables, datasets, vocabulary, hyperparameters, viterbi, metrics_and_losses, stateless]
    cases += [summaries, slim_training, keras_training, *contrib_inputs.CASES]
    if hasattr(tf, "estimator"):
        cases += [tpu_estimator, parallel_estimators]
    results = {}
    for case in cases:
        with tf.Graph().as_default():
            results[case.__name__] = case(directory)
    return results

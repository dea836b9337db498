"""Train a small convolutional net on the digits that fetch_digits.py writes.

python train_digits.py --data FILE
"""

from __future__ import annotations

import gzip
import logging
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from absl import app, flags

FLAGS = flags.FLAGS
flags.DEFINE_string("data", None, "Gzipped CSV with 784 pixels and a label in each row.")
flags.DEFINE_string("model_dir", "model", "Directory for the checkpoint.")
flags.DEFINE_integer("batch_size", 256, "Digits in a training step.", lower_bound=1)
flags.DEFINE_integer("steps", 100, "Training steps.", lower_bound=1)
flags.DEFINE_float("learning_rate", 0.02, "Learning rate of SGD with momentum.", lower_bound=0.0)
flags.DEFINE_integer("seed", 1234, "Seed of the initial weights and of the order of the digits.")
flags.DEFINE_integer("log_every", 20, "Steps between two printed losses.", lower_bound=1)
flags.DEFINE_enum("input", "fed", ["fed", "wired"], "Feed training batches, or wire tf.data in.")

SIDE = 28
HELD_OUT_ONE_IN = 5


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Digits:
        return Digits(self.images[rows], self.labels[rows])


def read_digits(path: str) -> tuple[Digits, Digits]:
    """The digits to train on, and those held out."""
    with gzip.open(path, "rt") as lines:
        table = np.array([np.array(line.split(","), np.int32) for line in lines])
    if table.shape[1:] != (SIDE * SIDE + 1,) or len(table) < HELD_OUT_ONE_IN:
        raise ValueError(f"it needs {HELD_OUT_ONE_IN} or more rows of 784 pixels and a label")
    # The file is sorted by label.
    table = np.random.RandomState(FLAGS.seed).permutation(table)
    digits = Digits(table[:, :-1].reshape(-1, SIDE, SIDE, 1).astype(np.uint8), table[:, -1])
    held_out = len(table) // HELD_OUT_ONE_IN
    return digits.take(slice(held_out, None)), digits.take(slice(held_out))


def weights(name: str, *shape: int) -> tuple[tf.Variable, tf.Variable]:
    # With a seed of its own, it does not depend on the ops that the input has added.
    initializer = tf.variance_scaling_initializer(2.0, seed=len(tf.trainable_variables()))
    kernel = tf.get_variable(f"{name}/kernel", shape, initializer=initializer)
    return kernel, tf.get_variable(f"{name}/bias", shape[-1:], initializer=tf.zeros_initializer())


def classify(images: tf.Tensor) -> tf.Tensor:
    x = tf.cast(images, tf.float32) / 255.0
    for name, inputs, filters in [("conv1", 1, 16), ("conv2", 16, 32)]:
        kernel, bias = weights(name, 5, 5, inputs, filters)
        x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME"), bias))
        x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
    features = (SIDE // 4) ** 2 * filters
    x = tf.nn.relu_layer(tf.reshape(x, [-1, features]), *weights("hidden", features, 128))
    return tf.nn.xw_plus_b(x, *weights("logits", 128, 10))


def inputs_for(training: Digits) -> tuple[tf.Tensor, tf.Tensor]:
    image_shape = [None, SIDE, SIDE, 1]
    if FLAGS.input == "fed":
        return tf.placeholder(tf.uint8, image_shape), tf.placeholder(tf.int32, [None])
    dataset = tf.data.Dataset.from_tensor_slices(tuple(training))
    dataset = dataset.repeat().batch(FLAGS.batch_size).prefetch(1)
    images, labels = tf.data.make_one_shot_iterator(dataset).get_next()
    return (
        tf.placeholder_with_default(images, image_shape),
        tf.placeholder_with_default(labels, [None]),
    )


def train(training: Digits, held_out: Digits, model_dir: Path) -> None:
    tf.set_random_seed(FLAGS.seed)
    images, labels = inputs_for(training)
    logits = classify(images)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    loss = tf.reduce_mean(losses)
    optimizer = tf.train.MomentumOptimizer(FLAGS.learning_rate, 0.9)
    update = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    saver = tf.train.Saver()
    model_dir.mkdir(parents=True, exist_ok=True)

    def feeds_of(step: int) -> dict[tf.Tensor, np.ndarray]:
        if FLAGS.input == "wired":
            return {}
        rows = np.arange((step - 1) * FLAGS.batch_size, step * FLAGS.batch_size)
        return dict(zip((images, labels), training.take(rows % len(training.labels))))

    config = tf.ConfigProto(gpu_options=tf.GPUOptions(allow_growth=True))
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        started = time.perf_counter()
        for step in range(1, FLAGS.steps + 1):
            value, _ = session.run([loss, update], feeds_of(step))
            if step % FLAGS.log_every == 0:
                print(f"step {step} loss {value:#.9g}", flush=True)
        seconds = time.perf_counter() - started
        print(f"{FLAGS.steps} steps in {seconds:.3f} s", flush=True)
        guesses = session.run(logits, {images: held_out.images}).argmax(axis=1)
        print(f"test accuracy {np.mean(guesses == held_out.labels):.4f}", flush=True)
        saver.save(session, str(model_dir / "final"))


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    # Deprecation notices for TensorFlow 1 names would bury the progress lines.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        training, held_out = read_digits(FLAGS.data)
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"error: cannot read {FLAGS.data} ({error}). Make it with fetch_digits.py.")
    train(training, held_out, Path(FLAGS.model_dir).resolve())


if __name__ == "__main__":
    flags.mark_flag_as_required("data")
    app.run(main)

"""Train the DIN lookalike model on the records that prepare.py writes.

python train.py --data_dir DIR
"""

from __future__ import annotations

import itertools
import logging
import sys
import time
from pathlib import Path
from typing import Iterable

import numpy as np
import tensorflow as tf
from absl import app, flags
from export import export_saved_model
from metrics import auc
from model import DeepInterestNetwork
from records import BatchReader, DataError, Rows, read_statistics

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "Directory holding train/, test/ and statistics.pkl.")
flags.DEFINE_string("model_dir", "model", "Directory for checkpoints, the export and events.")
flags.DEFINE_integer("batch_size", 512, "Rows in a training step.", lower_bound=1)
flags.DEFINE_integer("eval_batch_size", 512, "Rows in an evaluation step.", lower_bound=1)
flags.DEFINE_integer("epochs", 1, "Passes over the training records.", lower_bound=1)
flags.DEFINE_integer("max_steps", None, "Stop after this many steps of this run.", lower_bound=1)
flags.DEFINE_float("learning_rate", 1.0, "SGD learning rate.", lower_bound=0.0)
flags.DEFINE_integer("seed", 1234, "Seed of the initial weights.")
flags.DEFINE_integer("log_every", 20, "Steps between two printed losses.", lower_bound=1)
flags.DEFINE_integer("eval_every", None, "Also evaluate after every so many steps.", lower_bound=1)
flags.DEFINE_enum("input", "fed", ["fed", "wired"], "Feed training batches, or wire tf.data in.")
flags.DEFINE_string("restore", None, "Checkpoint prefix to start from, such as model/final.")


def train_epoch(
    session: tf.Session,
    model: DeepInterestNetwork,
    batches: Iterable[Rows],
    test_reader: BatchReader,
    events: tf.summary.FileWriter,
) -> int:
    """Train on the batches, and return how many there were."""
    steps = ((model.train(session, b, FLAGS.learning_rate), len(b.labels)) for b in batches)
    return follow_epoch(session, model, steps, test_reader, events)


def follow_epoch(
    session: tf.Session,
    model: DeepInterestNetwork,
    losses_and_rows: Iterable[tuple[float, int]],
    test_reader: BatchReader,
    events: tf.summary.FileWriter,
) -> int:
    """Log the steps as they are taken, and return how many there were."""
    first_step = session.run(model.global_step)
    steps = rows = 0
    evaluating = 0.0
    started = time.perf_counter()
    for loss, batch_rows in losses_and_rows:
        steps += 1
        rows += batch_rows
        step = first_step + steps
        if step % FLAGS.log_every == 0:
            print(f"step {step} loss {loss:#.9g}", flush=True)
            record_scalar(events, "loss", loss, step)
        if FLAGS.eval_every and step % FLAGS.eval_every == 0:
            paused = time.perf_counter()
            report_auc(session, model, test_reader, events)
            evaluating += time.perf_counter() - paused
    seconds = time.perf_counter() - started - evaluating
    epoch = session.run(model.finish_epoch)
    print(f"epoch {epoch}: {steps} steps, {rows} rows in {seconds:.3f} s", flush=True)
    return steps


def report_auc(
    session: tf.Session,
    model: DeepInterestNetwork,
    test_reader: BatchReader,
    events: tf.summary.FileWriter,
) -> float:
    test_auc = evaluate(session, model, test_reader.batches(session))
    print(f"test AUC {test_auc:.6f}", flush=True)
    record_scalar(events, "test_auc", test_auc, session.run(model.global_step))
    return test_auc


def evaluate(session: tf.Session, model: DeepInterestNetwork, batches: Iterable[Rows]) -> float:
    labels, scores = [], []
    for batch in batches:
        labels.append(batch.labels)
        scores.append(model.predict(session, batch))
    return auc(np.concatenate(labels), np.concatenate(scores))


def record_scalar(events: tf.summary.FileWriter, tag: str, value: float, step: int) -> None:
    events.add_summary(tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=value)]), step)


def restore(session: tf.Session, prefix: str) -> None:
    if not tf.train.checkpoint_exists(prefix) or tf.io.gfile.exists(prefix):
        raise DataError(f"No checkpoint at {prefix}: --restore takes a prefix such as model/final.")
    try:
        tf.train.Saver().restore(session, prefix)
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        raise DataError(
            f"Checkpoint {prefix} does not fit: it must come from this model, trained on data "
            "with the same user and item counts."
        ) from error


def train(data_dir: Path, model_dir: Path) -> None:
    statistics = read_statistics(data_dir)
    tf.set_random_seed(FLAGS.seed)
    train_reader = BatchReader(data_dir / "train", FLAGS.batch_size)
    test_reader = BatchReader(data_dir / "test", FLAGS.eval_batch_size)
    wired = train_reader.next_batch if FLAGS.input == "wired" else None
    model = DeepInterestNetwork(statistics.user_count, statistics.item_count, wired)
    saver = tf.train.Saver()
    model_dir.mkdir(parents=True, exist_ok=True)

    config = tf.ConfigProto(gpu_options=tf.GPUOptions(allow_growth=True))
    with tf.Session(config=config) as session, tf.summary.FileWriter(str(model_dir)) as events:
        if FLAGS.restore:
            restore(session, FLAGS.restore)
        else:
            session.run(tf.global_variables_initializer())

        steps_left = FLAGS.max_steps or sys.maxsize
        best_auc = 0.0
        for _ in range(FLAGS.epochs):
            if wired:
                steps = train_reader.results(
                    session, lambda: model.train_wired(session, FLAGS.learning_rate)
                )
                steps = itertools.islice(steps, steps_left)
                taken = follow_epoch(session, model, steps, test_reader, events)
            else:
                batches = itertools.islice(train_reader.batches(session), steps_left)
                taken = train_epoch(session, model, batches, test_reader, events)
            steps_left -= taken
            test_auc = report_auc(session, model, test_reader, events)
            if test_auc > best_auc:
                best_auc = test_auc
                saver.save(session, str(model_dir / "best"))
            if not steps_left:
                break

        saver.save(session, str(model_dir / "final"))
        export_saved_model(session, model, model_dir / "export")


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    # Deprecation notices for TensorFlow 1 names would bury the progress lines.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        train(Path(FLAGS.data_dir), Path(FLAGS.model_dir).resolve())
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    flags.mark_flag_as_required("data_dir")
    app.run(main)

"""One training step, driven by Keras's `fit` or by a loop of our own, under any strategy."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, Callable

import numpy as np
import tensorflow as tf
import tf2_files
from records import read_statistics
from rival_input import Share, batch_count, shares
from rival_progress import Actions, Progress
from tf2_model import Din

_MAX_GRADIENT_NORM = 5.0


class TrainableDin(Din):
    def train_step(self, share: Share) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            labels = tf.cast(share.rows.labels, tf.float32)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, self(share.rows))
            loss = tf.reduce_sum(losses) * share.weight
        variables = self.trainable_variables
        gradients = tape.gradient(loss, variables)
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync > 1:
            # The loss travels with the gradients, so that reporting it costs no further round.
            loss, *gradients = replica.all_reduce("SUM", [loss, *gradients])
        gradients, _ = tf.clip_by_global_norm(gradients, _MAX_GRADIENT_NORM)
        pairs = zip(gradients, variables)
        self.optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)
        return {"loss": loss, "rows": share.batch_rows}


def train(flags: argparse.Namespace, strategy: tf.distribute.Strategy) -> None:
    statistics = read_statistics(flags.data_dir)
    tf.keras.utils.set_random_seed(flags.seed)
    with strategy.scope():
        model = TrainableDin(statistics.user_count, statistics.item_count)
        # The newer SGD sorts out repeated rows first, which plain descent has no need of.
        model.compile(tf.keras.optimizers.legacy.SGD(flags.learning_rate))
    # Every replica already returns the whole batch's figures, which `fit` would add up.
    model.distribute_reduction_method = "first"
    restored = tf2_files.restore(model, flags.restore) if flags.restore else (0, 0)
    batches = _distribute(strategy, flags.data_dir / "train", flags.batch_size)
    test = _distribute(strategy, flags.data_dir / "test", flags.eval_batch_size)
    test_batches = batch_count(statistics.test_dataset_count, flags.eval_batch_size)

    writer = tf2_files.Writer(model, flags.model_dir)
    actions = Actions(_predictor(strategy, model, test, test_batches), writer.record, writer.save)
    is_chief = strategy.extended.should_checkpoint if strategy.cluster_resolver else True
    devices = strategy.num_replicas_in_sync
    progress = Progress(flags, statistics, actions, devices, is_chief, restored)
    if flags.loop == "custom":
        _loop(strategy, model, batches, progress)
    elif not progress.finished:
        steps, report = progress.steps_per_epoch, _Report(progress)
        model.fit(batches, epochs=flags.epochs, steps_per_epoch=steps, callbacks=report, verbose=0)
    progress.close()
    writer.close()


def _loop(strategy: tf.distribute.Strategy, model: Din, batches: Any, progress: Progress) -> None:
    @tf.function
    def step(iterator: Any) -> dict[str, tf.Tensor]:
        results = strategy.run(model.train_step, (next(iterator),))
        return strategy.experimental_local_results(results)[0]

    iterator = iter(batches)
    while not progress.finished:
        results = step(iterator)
        progress.after_step(float(results["loss"]), int(results["rows"]))


class _Report(tf.keras.callbacks.Callback):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self._progress.after_step(logs["loss"], int(logs["rows"]))
        self.model.stop_training = self._progress.finished


def _distribute(strategy: tf.distribute.Strategy, directory: Path, batch_size: int) -> Any:
    """Automatic sharding would have every worker parse all the rows of a single file."""

    def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        devices = context.num_replicas_in_sync
        local = devices // context.num_input_pipelines
        first = context.input_pipeline_id * local
        return shares(directory, batch_size, devices, range(first, first + local))

    return strategy.distribute_datasets_from_function(dataset)


def _predictor(
    strategy: tf.distribute.Strategy, model: Din, batches: Any, count: int
) -> Callable[[], np.ndarray]:
    def table(share: Share) -> tf.Tensor:
        scores = tf.sigmoid(model(share.rows))
        weights = tf.fill(tf.shape(scores), share.weight)
        return tf.stack([tf.cast(share.rows.labels, tf.float32), scores, weights], 1)

    @tf.function
    def step(iterator: Any) -> tf.Tensor:
        return strategy.gather(strategy.run(table, (next(iterator),)), axis=0)

    iterator = iter(batches)
    return lambda: np.concatenate([step(iterator) for _ in range(count)])

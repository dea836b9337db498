"""The TensorFlow 2 port's checkpoints and events.

Checkpoints keep legacy/din's names and layout, so that either program resumes the other's.
"""

from __future__ import annotations

from pathlib import Path

import tensorflow as tf
from records import DataError
from tf2_model import Din

_COUNTERS = ("global_step", "global_epoch_step")


def restore(model: Din, prefix: str) -> tuple[int, int]:
    """Load the weights, and return the numbers of steps and epochs behind them."""
    try:
        reader = tf.train.load_checkpoint(prefix)
        for name, variable in model.named.items():
            variable.assign(reader.get_tensor(name))
        steps, epochs = (int(reader.get_tensor(name)) for name in _COUNTERS)
    except (tf.errors.OpError, ValueError) as error:
        raise DataError(f"{prefix} is no checkpoint of this model and data: {error}") from error
    return steps, epochs


class Writer:
    """Touches no file until it is used, which only the chief does."""

    def __init__(self, model: Din, directory: Path) -> None:
        self._model = model
        self._directory = directory
        self._events: tf.summary.SummaryWriter | None = None

    def save(self, steps: int, epochs: int) -> None:
        values = {name: variable.numpy() for name, variable in self._model.named.items()}
        values.update(zip(_COUNTERS, (tf.constant(steps), tf.constant(epochs))))
        self._directory.mkdir(parents=True, exist_ok=True)
        tf.raw_ops.SaveV2(
            prefix=str(self._directory / "final"),
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(values.values()),
        )

    def record(self, tag: str, value: float, step: int) -> None:
        self._events = self._events or tf.summary.create_file_writer(str(self._directory))
        # `tf.summary.scalar` needs the tensorboard package, which TensorFlow 2.21 does not bring.
        summary = tf.compat.v1.Summary()
        summary.value.add(tag=tag, simple_value=value)
        with self._events.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def close(self) -> None:
        if self._events:
            self._events.close()

"""Gives Horovod on TensorFlow 2 the parts that it has for the sessions of TensorFlow 1.

This file must not import TensorFlow, which is patched as it loads.
"""

import importlib
from typing import Any

from din_parallel.compat.patching import Target, patch, when_imported

_KERAS = "horovod.tensorflow.keras"
HOROVOD = Target(("horovod.tensorflow:broadcast_variables",), package="horovod.tensorflow")
# Those that it has imported lack `get_session`, and the optimizers of graph mode.
KERAS_BACKENDS = [Target((f"{m}:K",), package=m) for m in (_KERAS, f"{_KERAS}.callbacks")]
KERAS = Target((f"{_KERAS}:keras",), package=_KERAS)


def install() -> None:
    """Take effect when Horovod is imported. Idempotent."""
    when_imported(HOROVOD, lambda horovod, _: _add_hook(horovod))
    patch(KERAS_BACKENDS, lambda _: _tensorflow_1().keras.backend)
    patch(KERAS, lambda _: _tensorflow_1().keras)


def _tensorflow_1() -> Any:
    return importlib.import_module("tensorflow").compat.v1


def _add_hook(horovod: Any) -> None:
    """Horovod leaves its own out where TensorFlow has no Estimator."""
    import tensorflow.compat.v1 as tf

    class BroadcastGlobalVariablesHook(tf.train.SessionRunHook):
        def __init__(self, root_rank: int, device: str = "") -> None:
            self._root_rank, self._device = root_rank, device

        def begin(self) -> None:
            with tf.device(self._device):
                self._broadcast = horovod.broadcast_global_variables(self._root_rank)

        def after_create_session(self, session: tf.Session, coord: Any) -> None:
            session.run(self._broadcast)

    vars(horovod).setdefault("BroadcastGlobalVariablesHook", BroadcastGlobalVariablesHook)

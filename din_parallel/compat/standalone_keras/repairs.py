"""Gives Keras 2.2.4 what it used of TensorFlow, NumPy, h5py and PyYAML, and they have dropped."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import wrapt

_NUMPY_ALIASES = {"Inf": "inf", "string_": "bytes_", "unicode_": "str_"}


def apply(keras: Any) -> None:
    import numpy as np
    import yaml

    for old, new in _NUMPY_ALIASES.items():
        vars(np).setdefault(old, getattr(np, new))
    _restore_private_names(keras.backend.tensorflow_backend)
    keras.engine.saving.yaml = SimpleNamespace(load=yaml.full_load)
    wrapt.register_post_import_hook(functools.partial(_keep_bytes, keras.__name__), "h5py")


def _restore_private_names(backend: Any) -> None:
    import tensorflow.compat.v1 as tf

    def set_device(op: Any, device: str) -> None:
        op._set_device(tf.DeviceSpec.from_string(device))

    backend.tf_ops = SimpleNamespace(
        _TensorLike=(tf.Tensor, tf.SparseTensor, tf.IndexedSlices),
        is_dense_tensor_like=lambda value: isinstance(value, (tf.Tensor, tf.Variable)),
        _as_graph_element=lambda value: getattr(value, "_as_graph_element", lambda: None)(),
    )
    backend._TfDeviceCaptureOp._set_device_from_string = set_device


def _keep_bytes(package: str, h5py: Any) -> None:
    """h5py 3 makes text of the bytes in an attribute. Keras gets h5py 2's ways, and nobody else.

    A script may open the file itself, so it is the caller that tells.
    """
    import numpy as np

    read, write = h5py.AttributeManager.__getitem__, h5py.AttributeManager.__setitem__

    def keras_asks() -> bool:
        return str(sys._getframe(2).f_globals.get("__name__")).startswith(f"{package}.")

    def read_bytes(attributes: Any, name: str) -> Any:
        value = read(attributes, name)
        if not keras_asks():
            return value
        if isinstance(value, np.ndarray) and (value.dtype == object or not value.size):
            return np.array([_encoded(item) for item in value], "S")
        return _encoded(value)

    def write_bytes(attributes: Any, name: str, value: Any) -> None:
        is_list = keras_asks() and isinstance(value, list)
        write(attributes, name, np.asarray(value) if is_list else value)

    h5py.AttributeManager.__getitem__ = read_bytes
    h5py.AttributeManager.__setitem__ = write_bytes


def _encoded(value: Any) -> Any:
    return value.encode("utf8", "surrogateescape") if isinstance(value, str) else value

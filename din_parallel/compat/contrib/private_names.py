"""Put TF1 names back in the private modules that TensorFlow 2 moved them out of.

tf-slim still looks for them there, as do scripts that carry their own copy of a contrib file.
These replace nothing, so they need no `patching.Target`: where one is missed, its import fails.
"""

import functools
import importlib
import importlib.util
import sys
from typing import Any, Dict

import wrapt

# For each module under tensorflow.python, its lost names and their places in tf.compat.v1.
_MOVED = {
    "framework.ops": {
        "IndexedSlices": "IndexedSlices",
        "Tensor": "Tensor",
        "convert_to_tensor_or_indexed_slices": "convert_to_tensor_or_indexed_slices",
        "register_tensor_conversion_function": "register_tensor_conversion_function",
    },
    "ops.array_ops": {"stack": "stack", "unstack": "unstack"},
    "ops.control_flow_ops": {
        "Assert": "Assert",
        "case": "case",
        "cond": "cond",
        "switch_case": "switch_case",
        "while_loop": "while_loop",
    },
    "ops.nn": {
        "bidirectional_dynamic_rnn": "nn.bidirectional_dynamic_rnn",
        "dynamic_rnn": "nn.dynamic_rnn",
        "static_rnn": "nn.static_rnn",
    },
    "ops.variable_scope": {"variable": "Variable"},
    "ops.variables": {"VariableV1": "Variable"},
    "util.nest": {"is_sequence": "nest.is_nested"},
}
_NORMALIZATION = {
    "BatchNorm": "BatchNormalization",
    "BatchNormalization": "BatchNormalization",
    "batch_norm": "batch_normalization",
    "batch_normalization": "batch_normalization",
}


def restore(v1: Any) -> None:
    """Add to each module, once it is imported, the names that it lacks."""
    for module, names in _MOVED.items():
        hook = functools.partial(_add, v1, names)
        wrapt.register_post_import_hook(hook, f"tensorflow.python.{module}")
    hook = functools.partial(_redirect_normalization, v1)
    wrapt.register_post_import_hook(hook, "tensorflow.python.layers.normalization")
    wrapt.register_post_import_hook(_add_training_ops, "tensorflow.python.training")


def _add(v1: Any, names: Dict[str, str], module: Any) -> None:
    for name, public in names.items():
        vars(module).setdefault(name, functools.reduce(getattr, public.split("."), v1))


def _redirect_normalization(v1: Any, module: Any) -> None:
    """This module forwards to a path in Keras that no release of Keras has."""

    def look_up(name: str) -> Any:
        if name not in _NORMALIZATION:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(v1.layers, _NORMALIZATION[name])

    module.__getattr__ = look_up


def _add_training_ops(package: Any) -> None:
    """Scripts' own optimizers call their kernels through this module, which only forwarded."""
    name = f"{package.__name__}.training_ops"
    if name not in sys.modules and not importlib.util.find_spec(name):
        kernels = importlib.import_module("tensorflow.python.ops.gen_training_ops")
        package.training_ops = sys.modules[name] = kernels

"""Every way to import TensorFlow gives TF1. On TensorFlow 1 itself, this checks the tests."""

import launching
import pytest
from launching import DIN_PARALLEL, write

# Each runs in a module of its own, beside the script, and must leave `ok` true.
CASES = {
    "plain": "import tensorflow as tf; ok = tf.placeholder(tf.int32).graph",
    "graph_mode": "import tensorflow as tf; ok = not tf.executing_eagerly()",
    "variables": "import tensorflow as tf; ok = tf.Variable(1).op.type == 'VariableV2'",
    "shapes": "import tensorflow as tf; ok = tf.TensorShape([2])[0].value == 2",
    "layers": "import tensorflow as tf; ok = tf.layers.dense(tf.ones([1, 2]), 3).shape[1] == 3",
    "cells": "import tensorflow as tf; ok = tf.nn.rnn_cell.GRUCell(2).state_size == 2",
    "flags": "import tensorflow as tf; ok = tf.app.flags.DEFINE_string and tf.__version__",
    "from_top": "from tensorflow import Session, train; ok = train.AdamOptimizer",
    "from_all": "from tensorflow import *; ok = placeholder",
    "from_public": "from tensorflow.train import Saver as ok",
    "keras_from": "from tensorflow import keras; ok = keras.backend.get_session",
    "keras_dotted": "import tensorflow.keras.layers; ok = tensorflow.keras.layers.CuDNNGRU",
    "keras_as": "import tensorflow.keras.backend as K; ok = K.get_session",
    "keras_deep": "from tensorflow.keras.layers import CuDNNGRU as ok",
    "keras_all": "from tensorflow.keras.layers import *; ok = Dense",
    "compat_v1": "import tensorflow.compat.v1 as tf; tf.disable_v2_behavior(); ok = tf.Session",
    "compat_v2": "import tensorflow.compat.v2 as tf; ok = not hasattr(tf, 'placeholder')",
    "compat_text": "import tensorflow as tf; ok = tf.compat.as_bytes('a') == b'a'",
    "private_from": "from tensorflow.python.ops import math_ops; ok = math_ops.cast",
    "private_binds": "import tensorflow.python.platform; ok = tensorflow.Session",
    "protos": "from tensorflow.core.framework.graph_pb2 import GraphDef as ok",
    "by_importlib": "import importlib; ok = importlib.import_module('tensorflow').Session",
    "by_dunder": "ok = __import__('tensorflow').Session",
    "tf_utils": "import tensorflow as tf; ok = tf.Session",
    "pickled": "import pickle, tensorflow as tf; ok = pickle.loads(pickle.dumps(tf.int8))",
    "absent": "try:\n import tensorflow.absent\nexcept ModuleNotFoundError:\n ok = True",
    "libraries": (
        "import sys, horovod.tensorflow as hvd; ok = hvd.tf is sys.modules['tensorflow']"
    ),
}
if not launching.ON_TF1:  # TensorFlow 1.15 hides the attributes that this form goes through.
    CASES["private_as"] = "import tensorflow.python.ops.math_ops as ops; ok = ops.cast"
DRIVER = """
    import importlib, json, sys, traceback
    results = {"early": "tensorflow" in sys.modules}
    for name in sys.argv[1:]:
        try:
            results[name] = importlib.import_module(name).ok not in (False, None)
        except Exception:
            results[name] = traceback.format_exc()
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imports")
    for name, source in CASES.items():
        write(directory / f"{name}.py", source)
    driver = write(directory / "driver.py", DRIVER)
    return launching.execute([*DIN_PARALLEL, "run", "--plain", driver, *CASES]).json()


@pytest.mark.parametrize("case", CASES)
def test_import_form(results, case):
    assert results[case] is True, results[case]


def test_tensorflow_waits_for_the_script_to_import_it(results):
    assert results["early"] is False

"""Every way to import TensorFlow gives TF1. On TensorFlow 1 itself, this checks the tests."""

import importlib.util

import launching
import pytest
from launching import DIN_PARALLEL, write

pytestmark = pytest.mark.every_stack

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
    "collector": "import gc, tensorflow; ok = gc.isenabled() and gc.get_threshold()[0] <= 2000",
    "old_python": "from collections import Mapping; from inspect import getargspec as ok",
    "old_numpy": "import numpy as np; ok = np.int is int and np.zeros(1, np.bool).dtype == bool",
    "private_cells": "from tensorflow.python.ops.rnn_cell import *; ok = RNNCell and GRUCell",
    "private_moved": "from tensorflow.python.ops.control_flow_ops import cond, while_loop as ok",
    "private_nest": "from tensorflow.python.util import nest; ok = nest.is_sequence([])",
    "private_kernels": "from tensorflow.python.training.training_ops import apply_adam as ok",
    "private_norm": "from tensorflow.python.layers.normalization import BatchNormalization as ok",
    "contrib": "import tensorflow as tf; ok = tf.contrib.layers.xavier_initializer()",
    "contrib_as": "import tensorflow.contrib.slim as slim; ok = slim.learning.train",
    "contrib_binds": "import tensorflow.contrib.rnn; ok = tensorflow.contrib.rnn.GRUCell",
    "contrib_top": "from tensorflow import contrib; ok = contrib.data.AUTOTUNE == -1",
    "contrib_from": "from tensorflow.contrib import rnn; ok = rnn.LayerRNNCell",
    "contrib_all": "from tensorflow.contrib.layers import *; ok = conv2d and embed_sequence",
    "contrib_deep": "from tensorflow.contrib.layers.python.layers import batch_norm, utils as ok",
    "contrib_nets": "from tensorflow.contrib.slim.nets import vgg; ok = vgg.vgg_16",
    "contrib_tpu": "from tensorflow.contrib.tpu.python.tpu import tpu_function as ok",
    "contrib_function_over_module": """
        from tensorflow.contrib.framework.python.ops.arg_scope import arg_scope as original
        from tensorflow.contrib.framework.python.ops import arg_scope
        ok = arg_scope is original
    """,
    "contrib_unused": """
        from tensorflow.contrib import cudnn_rnn, seq2seq
        from tensorflow.contrib.rnn.python.ops import lstm_ops as ok
    """,
    "contrib_probed": """
        import importlib.util, tensorflow as tf
        assert importlib.util.find_spec("tensorflow.contrib.nccl") is None
        ok = not hasattr(tf.contrib, "nccl") and not hasattr(tf.contrib.rnn, "AbsentCell")
    """,
    "contrib_absent": """
        import pytest
        with pytest.raises(ModuleNotFoundError, match="contrib.nccl") as ok:
            import tensorflow.contrib.nccl
    """,
}
if not launching.ON_TF1:  # TensorFlow 1.15 hides the attributes that these forms go through.
    CASES["private_as"] = "import tensorflow.python.ops.math_ops as ops; ok = ops.cast"
    CASES["contrib_nets_as"] = "import tensorflow.contrib.slim.nets as nets; ok = nets.vgg.vgg_16"


def failure(statement, error, message):
    return f"""
        import pytest, sys, tensorflow as tf, unittest.mock
        with pytest.raises({error}, match={message!r}) as ok:
            {statement}
    """


NO_EQUIVALENT = "tf.contrib.{} has no equivalent on TensorFlow 2.* tf1.15 stack"
NO_ESTIMATOR = "{} needs Estimator, .* tf2.15 or tf1.15 stack"
if not launching.ON_TF1:
    CASES["unmapped"] = failure(
        "tf.contrib.rnn.NASCell", "AttributeError", NO_EQUIVALENT.format("rnn.NASCell")
    )
    CASES["unmapped_in_slim"] = failure(
        "from tensorflow.contrib.layers.python.layers import bow_encoder",
        "ImportError",
        NO_EQUIVALENT.format("layers.python.layers.bow_encoder"),
    )
    CASES["unmapped_package"] = failure(
        "from tensorflow.contrib.cudnn_rnn import CudnnLSTM",
        "ImportError",
        NO_EQUIVALENT.format("cudnn_rnn.CudnnLSTM"),
    )
    CASES["without_slim"] = failure(
        "with unittest.mock.patch.dict(sys.modules, tf_slim=None): tf.contrib.slim.maxout",
        "AttributeError",
        "tf.contrib.slim.maxout needs tf-slim.* pip install tf-slim",
    )
if not launching.ON_TF1 and not importlib.util.find_spec("tensorflow_estimator"):
    for case, statement, error, name in [
        ("estimator", "tf.estimator", "AttributeError", "tf.estimator"),
        ("estimator_v1", "tf.compat.v1.estimator", "AttributeError", "tf.estimator"),
        ("estimator_tpu", "tf.contrib.tpu.RunConfig", "AttributeError", "tpu.RunConfig"),
        ("estimator_from", "from tensorflow import estimator", "ImportError", "flow.estimator"),
        ("estimator_private", "import tensorflow.python.estimator.util", "ImportError", "util"),
    ]:
        CASES[case] = failure(statement, error, NO_ESTIMATOR.format(name))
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

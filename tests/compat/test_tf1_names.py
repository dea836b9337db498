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
    "old_gcd": "from fractions import gcd; from time import clock; ok = gcd(6.0, -4) == -2",
    "old_numpy": "import numpy as np; ok = np.int is int and np.zeros(1, np.bool).dtype == bool",
    "private_cells": "from tensorflow.python.ops.rnn_cell import *; ok = RNNCell and GRUCell",
    "private_state": """
        import tensorflow as tf
        from tensorflow.python.ops import rnn_cell
        homes = rnn_cell, tf.nn.rnn_cell, tf.contrib.rnn
        states = [home.LSTMCell(2).zero_state(1, tf.float32) for home in homes]
        ok = all(isinstance(state, home.LSTMStateTuple) for state in states for home in homes)
    """,
    "private_moved": "from tensorflow.python.ops.control_flow_ops import cond, while_loop as ok",
    "private_nest": "from tensorflow.python.util import nest; ok = nest.is_sequence([])",
    "private_kernels": "from tensorflow.python.training.training_ops import apply_adam as ok",
    "private_norm": "from tensorflow.python.layers.normalization import BatchNormalization as ok",
    "keras_towers": """
        from tensorflow.keras.utils import multi_gpu_model
        try:
            multi_gpu_model(None, gpus=2)
        except ValueError:
            ok = True
    """,
    "keras_cosine": """
        import tensorflow as tf
        losses, x = tf.keras.losses, tf.ones([1, 2])
        def is_right(loss):
            try:
                return tf.Session().run(tf.reduce_sum(loss(x, x))) > 0.99
            except Exception as error:
                return 'its negative on TensorFlow 2' in str(error)
        named = losses.get('cosine_similarity')
        ok = all(map(is_right, [losses.cosine_proximity, losses.CosineSimilarity(), named]))
    """,
    "private_keras_phase": """
        import tensorflow as tf
        from tensorflow.python.keras import backend as K
        dropped = tf.keras.layers.Dropout(0.5)(tf.ones([1, 64]))
        ok = tf.Session().run(dropped, {K.learning_phase(): 1}).max() == 2
    """,
    "private_keras_forms": """
        import tensorflow as tf
        import tensorflow.python.keras.backend as K
        from tensorflow.python import keras, ops
        from tensorflow.python.keras.engine.training import Model
        same = K.get_session is keras.backend.get_session is tf.keras.backend.get_session
        ok = same and Model is keras.Model is tf.keras.Model
    """,
    "private_keras_layers": """
        import tensorflow as tf
        from tensorflow.python.keras.layers import *
        from tensorflow.python.keras.layers.recurrent import LSTM as Old
        from tensorflow.python.keras.layers.recurrent_v2 import LSTM as New
        gates = [kind(1).recurrent_activation.__name__ for kind in (LSTM, Old, New)]
        ok = gates == ['hard_sigmoid', 'hard_sigmoid', 'sigmoid'] and tf.Session
        ok = ok and BatchNormalization is tf.keras.layers.BatchNormalization
    """,
    "private_keras_optimizers": """
        import tensorflow as tf
        from tensorflow.python.keras import backend as K, optimizers
        from tensorflow.python.keras.optimizer_v2.adam import Adam
        ok = K.get_value(optimizers.adadelta().lr) == 1 and Adam is tf.keras.optimizers.Adam
    """,
    "private_keras_dropped": """
        from tensorflow.python.keras.datasets import mnist
        from tensorflow.python.keras.models import Input
        from tensorflow.python.keras.preprocessing.sequence import pad_sequences
        from tensorflow.python.keras.utils import to_categorical
        ok = to_categorical(pad_sequences([[1]], 2)).tolist() == [[[1, 0], [0, 1]]]
    """,
    "private_keras_added": """
        from tensorflow.python.keras import losses
        losses.own = abs
        ok = losses.get('own') is abs
    """,
    "private_keras_absent": """
        try:
            from tensorflow.python.keras.layers import Absent
        except ImportError:
            ok = True
    """,
    "estimator": "import tensorflow as tf; ok = tf.estimator.inputs.numpy_input_fn",
    "estimator_v1": "import tensorflow.compat.v1 as tf; ok = tf.estimator.tpu.TPUEstimator",
    "estimator_top": "from tensorflow import estimator; ok = estimator.inputs",
    "estimator_from": "from tensorflow.estimator import ModeKeys as ok",
    "estimator_v1_from": "from tensorflow.compat.v1.estimator import ModeKeys as ok",
    "estimator_deep": "from tensorflow.python.estimator.model_fn import EstimatorSpec as ok",
    "estimator_module": "from tensorflow.python.estimator.canned import head; ok = head.LossSpec",
    "estimator_package": "from tensorflow.python import estimator as ok",
    "estimator_own": "from tensorflow_estimator import estimator; ok = estimator.Estimator",
    "keras_2_2_top": "import keras; ok = keras.__version__ == '2.2.4'",
    "keras_2_2_as": "import keras.backend.tensorflow_backend as K; ok = K.set_session",
    "keras_2_2_binds": "import keras.layers.core; ok = keras.engine.Layer",
    "keras_2_2_all": "from keras.layers import *; ok = Recurrent",
    "keras_2_2_unloaded": "from keras.utils import test_utils as ok",
    "keras_2_2_by_importlib": "import importlib; ok = importlib.import_module('keras.legacy')",
    "keras_2_2_applications": """
        import numpy as np
        from keras.applications.mobilenet import preprocess_input
        ok = preprocess_input(np.zeros((1, 1, 3))).max() == -1
    """,
    "keras_2_2_beside_tf_keras": """
        import keras, pickle, tensorflow as tf
        penalty = pickle.loads(pickle.dumps(tf.keras.regularizers.L1L2(0.5)))
        ok = type(penalty) is tf.keras.regularizers.L1L2 is not keras.regularizers.L1L2
    """,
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
if not launching.ON_TF1:
    CASES["unmapped"] = failure(
        "tf.contrib.rnn.AbsentCell", "AttributeError", NO_EQUIVALENT.format("rnn.AbsentCell")
    )
    CASES["unmapped_in_slim"] = failure(
        "from tensorflow.contrib.layers.python.layers import absent_layer",
        "ImportError",
        NO_EQUIVALENT.format("layers.python.layers.absent_layer"),
    )
    CASES["unmapped_package"] = failure(
        "from tensorflow.contrib.kafka import KafkaDataset",
        "ImportError",
        NO_EQUIVALENT.format("kafka.KafkaDataset"),
    )
    CASES["without_slim"] = failure(
        "with unittest.mock.patch.dict(sys.modules, tf_slim=None): tf.contrib.slim.maxout",
        "AttributeError",
        "tf.contrib.slim.maxout needs tf-slim.* pip install tf-slim",
    )
BRINGS_ESTIMATOR = not importlib.util.find_spec("tf_keras")
if not BRINGS_ESTIMATOR:
    CASES["estimator_on_a_cluster"] = """
        import json, os, pytest, tensorflow as tf, unittest.mock
        cluster = {"cluster": {"chief": ["a:1"], "worker": ["b:1"]}, "task": {"type": "chief"}}
        with unittest.mock.patch.dict(os.environ, TF_CONFIG=json.dumps(cluster)):
            with pytest.raises(Exception, match="Remove TF_CONFIG") as ok:
                tf.estimator.RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("/cpu:0"))
    """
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


@pytest.mark.skipif(BRINGS_ESTIMATOR, reason="stack: this TensorFlow brings Estimator")
def test_estimator_of_another_release_is_not_used(tmp_path):
    metadata = "Name: tensorflow_estimator\nVersion: 2.14.0"
    write(tmp_path / "tensorflow_estimator-2.14.0.dist-info/METADATA", metadata)
    script = write(tmp_path / "a.py", "import tensorflow as tf; tf.estimator")

    outcome = launching.plain(script)

    assert outcome.status == 1
    assert "tf.estimator needs Estimator" in outcome.stderr
    assert "din-parallel setup" in outcome.stderr


@pytest.mark.skipif(BRINGS_ESTIMATOR, reason="stack: this TensorFlow brings Estimator")
def test_libraries_come_to_a_tensorflow_that_was_imported_before():
    code = (
        "import tensorflow; from din_parallel.compat import tf1_names; tf1_names.install();"
        "import keras, tensorflow as tf; tf.layers.dense(tf.ones([1, 2]), 2);"
        "print(keras.__version__, tf.estimator.ModeKeys.EVAL)"
    )

    outcome = launching.python("-c", code, env={"TF_USE_LEGACY_KERAS": None})

    assert outcome.succeeded().stdout == "2.2.4 eval\n"

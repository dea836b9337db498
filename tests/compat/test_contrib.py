"""tf.contrib gives on TensorFlow 2 what it gave on 1.15, where the fixed values are checked too.

The import forms and the errors are in test_tf1_names.py.
"""

import importlib.util
import shutil
from pathlib import Path

import launching
import numpy as np
import pytest

pytestmark = pytest.mark.every_stack

SURVEY = Path(__file__).parents[1] / "scripts/contrib_survey.py"
TF1 = Path(__file__).parents[2] / ".venv/tf1.15"
CAN_COMPARE = not launching.ON_TF1 and (TF1 / ".ready").exists()


def under(scope, names):
    return [f"{scope}/{name}" for name in names.split()]


DENSE = "bias kernel"
NORM = "beta moving_mean moving_variance"
PROJECTED = "rnn/output_projection_wrapper"
VARIABLES = {
    "layers": [
        *under("BatchNorm", NORM),
        *under("Conv/BatchNorm", NORM),
        *under("LayerNorm", "beta gamma"),
        *under("fully_connected", "biases weights"),
        "Conv/weights",
        "words/embeddings",
    ],
    "core_layers": [
        *under("batch_normalization", f"{NORM} gamma"),
        *under("dense", DENSE),
        *under("dense_1", DENSE),
        *under("fully_connected", "biases weights"),
        "conv2d/kernel",
    ],
    "keras_layers": [
        *under("dense", DENSE),
        *under("lstm", f"{DENSE} recurrent_kernel"),
        *under("rnn", f"{DENSE} recurrent_kernel bias_1 kernel_1 recurrent_kernel_1"),
        "embedding/embeddings",
    ],
    "cells": [
        *under(PROJECTED, DENSE),
        *under(f"{PROJECTED}/multi_rnn_cell/cell_0/lstm_cell", DENSE),
        *under(f"{PROJECTED}/multi_rnn_cell/cell_1/gru_cell/candidate", DENSE),
        *under(f"{PROJECTED}/multi_rnn_cell/cell_1/gru_cell/gates", DENSE),
    ],
    "own_cell": under("rnn/cell", DENSE),
    "bidirectional": [
        f"stack_bidirectional_rnn/cell_{depth}/bidirectional_rnn/{way}/{name}"
        for depth, cell in enumerate(["basic_rnn_cell", "basic_lstm_cell"])
        for way in ("fw", "bw")
        for name in under(cell, DENSE)
    ],
    "decoder": under("rnn_decoder/basic_lstm_cell", DENSE),
    "sequence_loss": ["logits"],
    "random_field": ["scores", "transitions"],
}
RESULTS = {
    "tables": [[6, -1], [1, 2], [True, True]],
    "datasets": [[0, 2], [0, 1, 2], [[0], [0]]],
    "metrics_and_losses": [0.5, 2.0],
    "summaries": [[3, "loss", 2.0]],
    "slim_training": 1.0,
    "keras_training": 0.125,
    "staging": 7,
    "exports": [["Const", "Identity", "Mul", "Placeholder"], 3.0, [6.0], [0, 5]],
    "modes": ["train", "eval", "infer"],
    "mirrored": [1, [[0, 1], [2, 3]]],
    "tpu_estimator": 1.0,
}
NOT_INSTALLED = [
    *([] if importlib.util.find_spec("tensorboard") else ["No module named 'tensorboard'"]),
]
# Where a library's parameters are not TensorFlow 1.15's, and why that is harmless.
OTHER_PARAMETERS = {
    "make_batched_features_dataset": "reader=None stands for the old default",
    "inception_v3": "create_aux_logits comes before scope, the tenth, which is passed by name",
    **dict.fromkeys(["is_sequence", "is_sequence_or_composite"], "its one parameter is renamed"),
    **dict.fromkeys(
        ["assert_shallow_structure", "flatten_up_to", "flatten_with_tuple_paths_up_to"],
        "the last, check_subtrees_length, is gone, and passing it is an error",
    ),
    **dict.fromkeys(
        ["BatchConfig", "StochasticGradientDescentParameters", "inference_on_tpu"], "only for TPUs"
    ),
}
if importlib.util.find_spec("tf_keras"):
    for name in ("AdagradParameters", "AdamParameters"):
        OTHER_PARAMETERS[name] = "only for TPUs, and after TensorFlow 2.15 making one is an error"
SPLIT = """
    import json
    import numpy as np
    import tensorflow as tf
    import tensorflow.contrib.slim as slim

    tf.set_random_seed(1)
    rows = tf.placeholder(tf.float32, [None, 4])
    hidden = tf.contrib.layers.layer_norm(slim.fully_connected(rows, 8))
    loss = tf.reduce_mean(tf.square(slim.fully_connected(hidden, 1, None) - 1))
    step = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        feed = {rows: np.random.RandomState(0).randn(16, 4)}
        print(json.dumps([float(session.run([loss, step], feed)[0]) for _ in range(5)]))
"""
TUTORIAL = """
    import json, tempfile
    import contrib_inputs
    import numpy as np
    import tensorflow as tf
    from tensorflow.examples.tutorials.mnist import input_data

    tf.set_random_seed(1)
    with tempfile.TemporaryDirectory() as files:
        contrib_inputs.write_digits(files)
        digits = input_data.read_data_sets(files, validation_size=2, source_url="file:///absent/")
    images, labels = tf.placeholder(tf.float32, [None, 20]), tf.placeholder(tf.int32, [None])
    table = tf.Variable(np.random.randn(10, 20), dtype=tf.float32)
    loss = tf.reduce_mean(tf.square(tf.gather(table, labels) - images))
    step = tf.contrib.opt.LazyAdamOptimizer(0.1).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(5):
            session.run(step, dict(zip([images, labels], digits.train.next_batch(6))))
        feed = {images: digits.test.images, labels: digits.test.labels}
        tf.contrib.opt.ScipyOptimizerInterface(loss, options={"maxiter": 1}).minimize(session, feed)
        print(json.dumps(session.run(table).tolist()))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def original(saved):
    """What TensorFlow 1.15 gives. It leaves its checkpoints in `saved`."""
    if launching.ON_TF1:
        pytest.skip("stack: this is the original")
    if not CAN_COMPARE:
        pytest.skip("compares with TensorFlow 1.15: run `make env STACK=tf1.15`")
    command = [TF1 / "bin/python", SURVEY, "save", saved]
    # Other tests import TensorFlow 2 into this process, which leaves these set.
    unset = dict.fromkeys(["TF_USE_LEGACY_KERAS", "TF2_BEHAVIOR"])
    return launching.execute(command, env=unset).json()


@pytest.fixture(scope="module")
def here(saved, request):
    if CAN_COMPARE:
        request.getfixturevalue("original")
    return launching.plain(SURVEY, "restore" if CAN_COMPARE else "save", saved).json()


@pytest.mark.parametrize("model", VARIABLES)
def test_variable_names(here, model):
    assert sorted(here["models"][model]["initial"]) == sorted(VARIABLES[model])


@pytest.mark.parametrize("case", RESULTS)
def test_known_result(here, case):
    assert here["tools"][case] == RESULTS[case]


def test_every_mapped_name_exists(here):
    errors = [found for found in here["names"].values() if isinstance(found, str)]
    assert [error for error in errors if not any(map(error.__contains__, NOT_INSTALLED))] == []


@pytest.mark.parametrize("model", VARIABLES)
def test_a_tf1_checkpoint_restores_and_trains_alike(original, here, model):
    expected, found = (survey["models"][model]["values"] for survey in (original, here))
    assert len(found) == len(expected)
    for value, wanted in zip(found, expected):
        assert np.shape(value) == np.shape(wanted)
        np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", VARIABLES)
def test_initializers_are_alike(original, here, model):
    found = here["models"][model]["initial"]
    for name, (size, mean, deviation) in original["models"][model]["initial"].items():
        # The stacks draw different numbers, so allow four standard errors.
        error = 4 * deviation * (2 / size) ** 0.5
        assert found[name] == pytest.approx([size, mean, deviation], abs=error + 1e-6), name


def test_tools_give_what_tf1_gives(original, here):
    assert here["tools"] == {case: original["tools"][case] for case in here["tools"]}


def test_optimizers_and_ops_give_what_tf1_gives(original, here):
    for case, expected in original["numbers"].items():
        found = here["numbers"][case]
        assert sorted(found) == sorted(expected), case
        for name, wanted in expected.items():
            assert np.shape(found[name]) == np.shape(wanted), (case, name)
            np.testing.assert_allclose(found[name], wanted, 1e-4, 1e-5, err_msg=f"{case}: {name}")


def test_a_recomputed_gradient_is_the_plain_one(here):
    found = here["numbers"]["recomputed_gradient"]
    np.testing.assert_allclose(found["gradient"], found["plain"], rtol=1e-5)


def test_parameters_begin_as_on_tf1(original, here):
    different = [
        name
        for name, parameters in original["names"].items()
        if isinstance(here["names"].get(name), list)
        and here["names"][name][: len(parameters)] != parameters
        and name.rpartition(".")[2] not in OTHER_PARAMETERS
    ]
    assert different == []


def test_contrib_layers_train_on_two_ranks(forked, tmp_path):
    outcome = launching.run_forked(forked, launching.write(tmp_path / "train.py", SPLIT))
    losses = outcome.json()
    assert losses[-1] < losses[0]
    assert outcome.report["train_steps"] == {"split": 5, "single": 0}


def test_lazy_adam_and_scipy_give_on_two_ranks_what_one_process_does(forked, tmp_path):
    script = launching.write(tmp_path / "train.py", TUTORIAL)
    shutil.copy(SURVEY.with_name("contrib_inputs.py"), tmp_path)

    one, two = (launching.run_forked(forked, script, ranks=ranks) for ranks in (1, 2))

    np.testing.assert_allclose(two.json(), one.json(), rtol=1e-4, atol=1e-5)
    assert two.report["train_steps"]["split"] >= 5

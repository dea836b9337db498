"""Which Keras `import keras` gives on TensorFlow 2, and what the copy of 2.2.4 is given."""

import json
import re

import launching
import pytest
from launching import write

pytestmark = [
    pytest.mark.every_stack,
    pytest.mark.skipif(launching.ON_TF1, reason="stack: it has only the Keras that is installed"),
]

OLD = {
    "nothing_special": "keras.optimizers.SGD(lr=0.1); keras.layers.Dense(1)",
    "later_name_on_trial": "try:\n keras.layers.LayerNormalization\nexcept AttributeError:\n pass",
    "later_name_by_version": "if keras.__version__ >= '2.3':\n keras.metrics.AUC",
    "later_name_beside_old": "from keras.utils import np_utils\nlambda: keras.metrics.AUC",
    "callback_of_tf_keras": "from tensorflow.keras.callbacks import History; keras.layers.Dense",
    "rate_for_another": "keras.optimizers.SGD(dict(learning_rate=1)['learning_rate'])",
    "later_name_in_a_function": "def build(): keras.applications.ResNet101()",
    "later_name_in_a_branch": "if not keras:\n from keras.layers import LayerNormalization",
    "later_name_in_an_expression": "layer = keras or keras.layers.LayerNormalization",
    "later_name_in_unused_module": "def build(): import networks",
    "later_keyword": "from keras.optimizers import SGD\nlambda: SGD(learning_rate=0.1)",
    "unused_part_of_tf_keras": "from tensorflow.keras.optimizers import SGD\nkeras.Sequential",
    "asked_for": "lambda: keras.metrics.AUC",
}
LATER = {
    "later_name": "keras.layers.LayerNormalization()",
    "later_module": "from keras.optimizers.legacy import Adam",
    "later_name_in_own_module": "import networks",
    "mixed": "import tensorflow as tf; keras.Sequential([tf.keras.layers.Dense(1)])",
    "later_asked_for": "",
}
WISHES = {"asked_for": "2.2", "later_asked_for": "tf.keras", "bad_wish": "3"}
WISHES.update(fit_later="tf.keras", exactly_2_2="2.2")
# One step of SGD from 0 on (w - 1)² gives twice the rate, and one of this Adam the rate.
FIT = """
    import json, os, pickle, keras, numpy as np
    from keras import callbacks, layers, optimizers
    x = np.ones((4, 1))

    def fit(optimizer, **options):
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", input_shape=(1,))
        model = keras.Sequential([dense])
        model.compile(optimizer, "mse", ["accuracy"])
        history = model.fit(x, x, verbose=0, validation_data=(x, x), **options).history
        return float(dense.get_weights()[0][0, 0]), history

    adam, rate = optimizers.Adam(learning_rate=0.1, beta_1=0.0, beta_2=0.0), keras.backend.get_value
    result = [fit(o)[0] for o in (adam, optimizers.SGD(lr=0.2), optimizers.SGD(learning_rate=0.1))]
    result.append(float(rate(adam.learning_rate)))
    name, slow = keras.__version__ + "-{val_accuracy:.0f}.h5", optimizers.SGD(lr=0.001)
    watchers = [
        callbacks.ModelCheckpoint(name, monitor="val_accuracy", save_best_only=True),
        callbacks.ReduceLROnPlateau("val_accuracy", factor=0.5, patience=2),
        callbacks.EarlyStopping("accuracy", patience=2),
    ]
    history = fit(slow, epochs=9, callbacks=watchers)[1]
    result += [os.path.exists(name.format(val_accuracy=0)), len(history["accuracy"])]
    result += [float(rate(slow.lr)), type(pickle.loads(pickle.dumps(history))) is dict]
"""
FIT_LATER = "model.compile(keras.optimizers.SGD(learning_rate=1), 'mse'); model.fit(x, x, {})"
MODEL = "import numpy as np; x = np.ones((2, 1, 1)); model = keras.Sequential([keras.layers.{}])\n"
REFUSED = {
    "used_name": ("(lambda: keras.applications.ResNet101)()", "no keras.applications.ResNet101"),
    "after_a_way_out": ("if not keras:\n exit()\nkeras.metrics.AUC", "no keras.metrics.AUC"),
    "used_import": ("if keras:\n from keras.metrics import AUC", "no keras.metrics.AUC"),
    "used_module": ("if keras:\n import keras.mixed_precision", "no keras.mixed_precision"),
    "gates_first": ("keras.layers.LSTM(1); keras.optimizers.SGD(learning_rate=1)", "for LSTM"),
    "gates_last": ("keras.optimizers.SGD(learning_rate=1); keras.layers.GRU(1)", "for GRU"),
    "mask": (MODEL.format("Masking(input_shape=(1, 1))") + FIT_LATER.format(""), "masked loss"),
    "weights": (
        MODEL.format("Dense(1, input_shape=(1, 1))")
        + FIT_LATER.format("sample_weight=np.arange(2)"),
        "weights of 0",
    ),
}
# Each leaves `result`.
OTHERS = {
    "fit_old": FIT,
    "fit_later": FIT,
    "exactly_2_2": "import keras; keras.optimizers.SGD(learning_rate=1)",
    "own_gates": """
        import keras
        keras.optimizers.SGD(learning_rate=1)
        result = keras.layers.LSTM(1, recurrent_activation="sigmoid").units
    """,
    **{name: f"import keras\n{source}" for name, (source, _) in REFUSED.items()},
    "not_installed": """
        import sys
        from din_parallel.compat.standalone_keras import library
        library.places = list
        del sys.modules[library.PACKAGE]
        try:
            import keras
        except ImportError:
            result = "falls back"
    """,
    "extension": "import keras_extra; result = keras_extra.keras.__version__, keras_extra.is_tf1",
    "files": """
        import h5py, keras
        model = keras.Sequential([keras.layers.Dense(2, input_shape=(3,))])
        model.save_weights("weights.h5")
        with h5py.File("weights.h5") as file:
            keras.engine.saving.load_weights_from_hdf5_group_by_name(file, model.layers)
            result = file.attrs["backend"], file.attrs["layer_names"].dtype.kind
        result += (keras.models.model_from_yaml(model.to_yaml()).count_params(),)
    """,
    "towers": """
        import keras, numpy as np
        from din_parallel.compat import seam
        from keras.utils import multi_gpu_utils
        model = keras.Sequential([keras.layers.Conv2D(2, 1, input_shape=(2, 2, 1))])
        seam.stand_in_of = lambda _: "as on a rank"
        multi_gpu_utils._get_available_devices = lambda: ["/device:CPU:0", "/device:GPU:0"]
        towers, x = keras.utils.multi_gpu_model(model, 3), np.random.rand(7, 2, 2, 1)
        result = len(towers.layers[-1].input), np.allclose(towers.predict(x), model.predict(x))
    """,
}
DRIVER = """
    import importlib, json, multiprocessing, os, runpy, sys
    import tensorflow
    from din_parallel.compat.standalone_keras import library

    def run(name):
        os.environ["DIN_PARALLEL_KERAS"] = json.loads(sys.argv[1]).get(name, "")
        try:
            return runpy.run_path(name + ".py")["result"]
        except Exception as error:
            return repr(error)

    library.load()
    sys.path.append("site-packages")
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(sys.argv[2:], pool.map(run, sys.argv[2:], chunksize=1)))))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("choice")
    for name, source in {**OLD, **LATER, "bad_wish": ""}.items():
        write(directory / f"{name}.py", f"import keras\n{source}\nresult = keras.__version__")
    for name, source in OTHERS.items():
        write(directory / f"{name}.py", source)
    write(directory / "networks.py", "import keras\nkeras.layers.MultiHeadAttention")
    extension = "import tensorflow as tf, keras; is_tf1 = hasattr(tf, 'placeholder')"
    write(directory / "site-packages/keras_extra.py", extension)
    driver = write(directory / "driver.py", DRIVER)
    names = [*OLD, *LATER, *OTHERS, "bad_wish"]
    return launching.plain(driver, json.dumps(WISHES), *names, cwd=directory)


@pytest.mark.parametrize("name", OLD)
def test_script_gets_keras_2_2(outcome, name):
    assert outcome.json()[name] == "2.2.4"


@pytest.mark.parametrize("name", LATER)
def test_script_for_a_later_keras_gets_that_of_tensorflow(outcome, name):
    assert re.fullmatch(r"2\.(15|21)\.\d", outcome.json()[name])


def test_the_reason_for_a_later_keras_is_told(outcome):
    assert "since networks.py:2 uses keras.layers.MultiHeadAttention." in outcome.stderr


@pytest.mark.parametrize(
    "name, cure", [("bad_wish", "must be 2.2 or tf.keras"), ("not_installed", "din-parallel setup")]
)
def test_error_names_its_cure(outcome, name, cure):
    assert cure in outcome.json()[name]


@pytest.mark.parametrize("name", ["fit_old", "fit_later"])
def test_script_for_keras_2_3_trains_at_its_rates_and_its_callbacks_act(outcome, name):
    assert outcome.json()[name] == pytest.approx([0.1, 0.4, 0.2, 0.1, True, 3, 5e-4, True], 1e-4)
    assert "asks for Keras 2.3's `val_accuracy`, and gets `val_acc`" in outcome.stderr


@pytest.mark.parametrize("name", REFUSED)
def test_what_keras_2_2_lacks_or_would_train_otherwise_is_refused(outcome, name):
    assert REFUSED[name][1] in outcome.json()[name]
    assert "DIN_PARALLEL_KERAS=tf.keras" in outcome.json()[name]


def test_a_script_that_names_its_gates_is_not_refused(outcome):
    assert outcome.json()["own_gates"] == 1


def test_keras_2_2_by_request_takes_no_later_spelling(outcome):
    assert "Unexpected keyword argument" in outcome.json()["exactly_2_2"]


def test_library_that_extends_keras_gets_the_same_and_the_tf1_names(outcome):
    assert outcome.json()["extension"] == ["2.2.4", True]


def test_only_keras_gets_the_ways_of_h5py_2_and_yaml_loads(outcome):
    assert outcome.json()["files"] == ["tensorflow", "S", 8]


def test_a_rank_builds_towers_for_more_gpus_than_its_own(outcome):
    assert outcome.json()["towers"] == [3, True]

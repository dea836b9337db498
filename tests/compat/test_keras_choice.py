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
    "asked_for": "lambda: keras.metrics.AUC",
}
LATER = {
    "later_name": "keras.layers.LayerNormalization()",
    "later_module": "from keras.optimizers.legacy import Adam",
    "later_keyword": "from keras.optimizers import SGD\nlambda: SGD(learning_rate=0.1)",
    "later_name_in_own_module": "import networks",
    "mixed": "import tensorflow as tf; keras.Sequential([tf.keras.layers.Dense(1)])",
    "later_asked_for": "",
}
WISHES = {"asked_for": "2.2", "later_asked_for": "tf.keras", "bad_wish": "3"}
# Each leaves `result`.
OTHERS = {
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
    write(directory / "networks.py", "import keras\ndef build(): keras.layers.MultiHeadAttention")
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
    assert "since later_keyword.py:3 passes `learning_rate`." in outcome.stderr


@pytest.mark.parametrize(
    "name, cure", [("bad_wish", "must be 2.2 or tf.keras"), ("not_installed", "din-parallel setup")]
)
def test_error_names_its_cure(outcome, name, cure):
    assert cure in outcome.json()[name]


def test_library_that_extends_keras_gets_the_same_and_the_tf1_names(outcome):
    assert outcome.json()["extension"] == ["2.2.4", True]


def test_only_keras_gets_the_ways_of_h5py_2_and_yaml_loads(outcome):
    assert outcome.json()["files"] == ["tensorflow", "S", 8]


def test_a_rank_builds_towers_for_more_gpus_than_its_own(outcome):
    assert outcome.json()["towers"] == [3, True]

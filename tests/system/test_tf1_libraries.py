"""Keras 2.2.4 and Estimator on real ranks of this stack, against plain TensorFlow 1.15."""

import importlib.util
import pickle
from pathlib import Path

import launching
import pytest
from conformance import SCRIPTS, Results, assert_same, case_names, marked
from replicas import run_replicas, selected

TF1 = Path(__file__).parents[2] / ".venv/tf1.15"
KERAS, ESTIMATOR = "standalone_keras.py", "estimator_tour.py"
WIRED = "wired_input"
ON_EVERY_STACK = ["worker_processes", "custom_layer_and_callbacks", "files", "decay_and_clipping"]
FED = [name for name in case_names(KERAS) if name != WIRED]


def on_tf1(script, directory, cases):
    if not (TF1 / ".ready").exists():
        pytest.skip("compares with TensorFlow 1.15: run `make env STACK=tf1.15`")
    # Other tests import TensorFlow 2 into this process, which leaves these set.
    unset = dict.fromkeys(["TF_USE_LEGACY_KERAS", "TF2_BEHAVIOR"])
    command = [TF1 / "bin/python", SCRIPTS / script, "results", *cases]
    return _results(launching.execute(command, cwd=directory, env=unset, timeout=600), directory)


def on_ranks(script, directory, cases, **env):
    how = {"cwd": directory, "env": env, "timeout": 600}
    return _results(launching.run(SCRIPTS / script, "results", *cases, **how), directory)


def _results(outcome, directory):
    return Results(outcome.succeeded(), pickle.loads((directory / "results").read_bytes()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def original_keras(request, saved):
    return on_tf1(KERAS, saved, selected(request, case_names(KERAS)))


@pytest.fixture(scope="module")
def split_keras(request, original_keras, saved, tmp_path_factory):
    return on_ranks(KERAS, tmp_path_factory.mktemp("split"), selected(request, FED), SAVED=saved)


@pytest.fixture(scope="module")
def estimators(tmp_path_factory):
    if not importlib.util.find_spec("tf_keras"):
        pytest.skip("stack: this one has its own Estimator")
    return [run(ESTIMATOR, tmp_path_factory.mktemp("tour"), []) for run in (on_ranks, on_tf1)]


@pytest.mark.parametrize("name", marked(FED, ON_EVERY_STACK))
def test_keras_trains_as_on_tf1_and_is_divided(original_keras, split_keras, name):
    assert_same(split_keras.value(name), original_keras.value(name))
    assert split_keras.cases[name]["single"] == 0
    assert split_keras.cases[name]["share"] >= 0.7


@pytest.mark.every_stack
@pytest.mark.parametrize("name", [WIRED])
def test_replicas_of_keras_leave_its_files_to_rank_0(original_keras, tmp_path, name):
    replicas = run_replicas(KERAS, tmp_path, 2, {}, [name])

    for replica in replicas:
        assert_same(replica.value(name), original_keras.value(name))
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("host*/*"))
    assert written == [f"host0/{f}" for f in ("epoch1.h5", "epoch2.h5", "wired.csv", "wired.h5")]


@pytest.mark.every_stack
@pytest.mark.parametrize("name", case_names(ESTIMATOR))
def test_estimator_trains_as_on_tf1_and_is_split(estimators, name):
    split, original = estimators

    assert_same(split.value(name), original.value(name))
    assert split.cases[name]["split"] > split.cases[name]["single"] == 0

"""Contrib's cells and decoders give on TensorFlow 2 what they gave on 1.15, alone and on ranks.

test_contrib.py compares their parameters.
"""

from pathlib import Path

import launching
import pytest
from conformance import assert_same

SCRIPTS = Path(__file__).parents[1] / "scripts"
TF1 = Path(__file__).parents[2] / ".venv/tf1.15"
MODELS = """
    block_cells fused_cells lstm_variants convolutional_cells other_cells wrappers static_stack
    legacy_models legacy_attention cudnn_lstm cudnn_gru cudnn_plain training_and_inference
    mechanisms attention_layers scheduled_helpers inference_helpers changed_endings speech
    beam_trees beam_search stacked_translation
"""


def on_tf1(script, *arguments):
    if launching.ON_TF1:
        pytest.skip("stack: this is the original")
    if not (TF1 / ".ready").exists():
        pytest.skip("compares with TensorFlow 1.15: run `make env STACK=tf1.15`")
    # Other tests import TensorFlow 2 into this process, which leaves these set.
    unset = dict.fromkeys(["TF_USE_LEGACY_KERAS", "TF2_BEHAVIOR"])
    return launching.execute([TF1 / "bin/python", script, *arguments], env=unset).json()


@pytest.fixture(scope="module")
def surveys(tmp_path_factory):
    script, saved = SCRIPTS / "recurrent_survey.py", tmp_path_factory.mktemp("saved")
    original = on_tf1(script, "save", saved)
    assert list(original) == MODELS.split()
    return launching.plain(script, "restore", saved).json(), original


@pytest.mark.every_stack
@pytest.mark.parametrize("model", MODELS.split())
def test_a_tf1_checkpoint_restores_and_trains_alike(surveys, model):
    found, expected = (survey[model] for survey in surveys)
    # The order matters too: scripts load weights by their place in `trainable_variables`.
    for key in ("variables", "types", "arrays"):
        assert found[key] == expected[key]
    for key in ("initial", "values"):
        assert_same(without_infinity(found[key]), without_infinity(expected[key]), key)
    for shape, known in zip(found["shapes"], expected["shapes"]):
        if known is not None:
            assert [size and ours for size, ours in zip(known, shape)] == known


def without_infinity(values):
    """A beam that has been given up scores minus infinity, which `assert_same` would refuse."""
    if isinstance(values, list):
        return [without_infinity(value) for value in values]
    return -1e300 if values == float("-inf") else values


def test_decoders_and_whole_sequence_layers_are_divided(forked):
    script = SCRIPTS / "recurrent_training.py"
    # On TensorFlow 1.15 a cuDNN layer needs a GPU.
    expected = {
        **on_tf1(script, "translation", "scheduled", "fused"),
        **forked("run", "--plain", script, "cudnn").json(),
    }
    outcome = launching.run_forked(forked, script, *expected)
    assert_same(outcome.json(), expected)
    assert outcome.report["train_steps"] == {"split": 24, "single": 0}
    assert outcome.report["divided_share"] > 0.95

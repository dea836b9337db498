"""Input pipelines, APIs and a sample of the models on real ranks, against one process.

tests/graph/test_conformance.py has all the models, on simulated ranks.
"""

import numpy as np
import pytest
from conformance import OVER_HOROVOD, assert_same, case_names, marked, run_cases

INPUTS_AND_APIS = [name for script in ("inputs.py", "apis.py") for name in case_names(script)]
# One or two for each thing that a plan asks of Horovod.
MODELS = [
    "baked_constant",
    "branches",
    "clipped_tables_of_every_size_and_kind",
    "double_precision_with_a_moving_average",
    "dropout_on_a_training_flag",
    "fused_batch_norm",
    "graph_functions",
    "ops_that_mix_rows",
    "other_reductions",
    "sampled_softmax",
    "time_major_lstm",
]
SPLIT_EVALUATIONS = {
    "reinitializable_iterator_for_training_and_evaluation": 20,
    "tensorboard_for_training_and_validation": 50,
    "keras_fit": 22,
    "estimator_with_feature_columns": 6,
}
# Pipelines, loops and the libraries above sessions differ most between TensorFlow's versions.
ON_EVERY_STACK = [
    *(name for name in INPUTS_AND_APIS if "estimator" in name or "keras" in name),
    "baked_constant",
    "dropout_on_a_training_flag",
    "feedable_iterator_with_one_output_overridden",
    "fused_batch_norm",
    "monitored_training_session_that_resumes",
    "one_shot_iterator_to_the_end_of_the_data",
    "one_stream_for_every_kind_of_run",
    "python_before_and_after_the_model",
    "queue_runners_reading_a_file",
    "slim_learning_train",
    "strings_through_a_lookup_table",
    "time_major_lstm",
]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    """Runs those of some cases that pytest has selected, or all if it has selected none."""
    ours = (item for item in request.session.items if item.module is request.module)
    selected = {item.callspec.params["name"] for item in ours if hasattr(item, "callspec")}

    def run(ranks, names, options=(), env=None):
        names = [name for name in names if name in selected] or names
        directory = tmp_path_factory.mktemp("idioms")
        return run_cases("idioms.py", directory, ranks, names, options, env=env)

    return run


@pytest.fixture(scope="module")
def plain(launch):
    return launch(None, INPUTS_AND_APIS + MODELS)


@pytest.fixture(scope="module")
def even(launch):
    return launch(2, INPUTS_AND_APIS, env=OVER_HOROVOD)


@pytest.fixture(scope="module")
def lopsided(launch):
    return launch(3, MODELS, ["--shares", "1,2,4"])


@pytest.mark.parametrize("name", marked(INPUTS_AND_APIS + MODELS, ON_EVERY_STACK))
def test_is_really_split_and_gives_the_result_of_one_process(request, plain, name):
    split = request.getfixturevalue("lopsided" if name in MODELS else "even")

    assert_same(split.value(name), plain.value(name))
    tally = split.cases[name]
    assert (tally["split"] >= 48, tally["single"]) == (True, 0)
    assert tally["others_split"] >= SPLIT_EVALUATIONS.get(name, 0)
    # tests/graph/test_conformance.py holds their arithmetic, without the gathers, to one half too.
    mostly_gathers = name in ("graph_functions", "ops_that_mix_rows")
    assert 0.1 < tally["share"] < 0.5 if mostly_gathers else tally["share"] >= 0.5


@pytest.mark.every_stack
def test_no_rank_drifted(even, lopsided):
    assert [run.outcome.succeeded().report["drift_repairs"] for run in (even, lopsided)] == [0, 0]


def test_fixed_shares_are_kept(lopsided):
    report = lopsided.outcome.succeeded().report

    assert report["train_steps"]["single"] == report["share_changes"] == 0
    assert np.argsort(report["rows_per_rank"]).tolist() == [0, 1, 2]

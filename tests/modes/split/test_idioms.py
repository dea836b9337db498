"""Many kinds of script on real ranks, against one process."""

import pytest
from conformance import assert_same, case_names, run_cases
from launching import HAS_ESTIMATOR

# Three ranks give uneven shares, but on two cores they are slow.
RANKS = {"models.py": 3, "layers.py": 3, "inputs.py": 2, "updates.py": 2, "apis.py": 2}
# These are there to show that gathering is exact.
GATHERING = {"loop_that_mixes_rows", "loop_over_rows", "reshape_that_sometimes_cuts_a_row_in_two"}
SPLIT_EVALUATIONS = {
    "reinitializable_iterator_for_training_and_evaluation": 20,
    "tensorboard_for_training_and_validation": 50,
    "keras_fit": 22,
    "estimator_with_feature_columns": 6,
}


def cases_of(script):
    return [name for name in case_names(script) if HAS_ESTIMATOR or "estimator" not in name]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = {}

    def of(script):
        if script not in found:
            directory = tmp_path_factory.mktemp("idioms")
            found[script] = [
                run_cases(script, directory, ranks, cases_of(script))
                for ranks in (RANKS[script], None)
            ]
        return found[script]

    return of


@pytest.mark.parametrize("script, name", [(s, name) for s in RANKS for name in cases_of(s)])
def test_is_really_split_and_gives_the_result_of_one_process(results, script, name):
    split, plain = results(script)

    assert_same(split.value(name), plain.value(name))
    tally = split.cases[name]
    assert (tally["split"] >= 48, tally["single"]) == (True, 0)
    assert tally["others_split"] >= SPLIT_EVALUATIONS.get(name, 0)
    assert tally["share"] >= 0.5 or name in GATHERING


@pytest.mark.parametrize("script", RANKS)
def test_no_rank_drifted(results, script):
    assert results(script)[0].outcome.succeeded().report["drift_repairs"] == 0

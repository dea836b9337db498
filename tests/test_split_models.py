"""Many kinds of model on three real ranks, against one process."""

import pytest
from conformance import assert_same, case_names, run_cases

CASES = case_names("models.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [run_cases("models.py", directory, ranks) for ranks in (3, None)]


@pytest.mark.parametrize("name", CASES)
def test_gives_the_result_of_one_process(results, name):
    split, plain = results
    assert_same(split.value(name), plain.value(name))


def test_every_step_was_split_and_no_rank_drifted(results):
    report = results[0].outcome.succeeded().report
    assert report["train_steps"] == {"split": 50 * len(CASES), "single": 0}
    assert report["drift_repairs"] == 0

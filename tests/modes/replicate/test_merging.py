"""`--merge-every` on real ranks, against the same training spelled out in NumPy."""

import numpy as np
import pytest
from conformance import assert_same, case_names
from merging import ROWS, X, by_rank, merged, spelled_out

from din_parallel.modes.replicate.balance import BatchBalance

SHARES = [2, 1]
REFUSED = ["keeps_a_maximum", "counts_only_good_steps"]
CASES = [name for name in case_names("merged.py") if name not in [*REFUSED, "one_rank_is_slow"]]
THRICE = [name for name in CASES if "repeated" in name and not name.endswith(("ever", "cut_off"))]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return merged(tmp_path_factory.mktemp("merged"), CASES + REFUSED, "--shares=2,1")


def test_weights_optimizer_state_and_statistics_are_averaged_by_rows(job):
    values = by_rank(job, "seven_steps")
    expected = spelled_out([value["batches"] for value in values], 7)

    for value, share in zip(values, SHARES):
        assert len(value["batches"]) == 7 * share
        assert_same({name: value[name] for name in expected}, expected)


def test_tallies_count_all_rows_and_the_step_counts_the_scripts_steps(job):
    values = by_rank(job, "seven_steps")
    rows = np.concatenate([value["batches"] for value in values]).ravel()

    for value in values:
        assert value["step"] == 7
        assert_same(value["seen"], np.bincount(rows, minlength=ROWS))
        assert_same(value["mean"], np.float32(X[rows].mean()))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("saved", "read"))])
def test_saves_and_evaluations_get_the_merged_model(job, name):
    values = by_rank(job, name)

    assert_same(values[0]["line"], spelled_out([value["batches"] for value in values], 7)["line"])


def test_an_error_is_raised_on_all_ranks_and_training_goes_on(job):
    first, *others = (replica.value("error_in_one_ranks_rows") for replica in job)

    for message, line in (first, *others):
        assert "(on rank 1)" in message
        np.testing.assert_equal(line, first[1])


def test_a_step_takes_the_next_batches_of_the_stream(job):
    fast, slow = (value["batches"] for value in by_rank(job, "seven_steps"))

    for step in range(7):
        batches = sorted([*fast[2 * step : 2 * step + 2], slow[step]])
        assert batches == np.arange(6 * step, 6 * step + 6).reshape(3, 2).tolist()


def test_each_pass_takes_every_record_once_and_is_dealt_alike(job):
    fast, slow = (value["passes"] for value in by_rank(job, "two_passes"))

    assert sorted(fast[0] + slow[0]) == list(range(ROWS))
    assert len(fast[0]) == 2 * len(slow[0])
    assert (fast[1], slow[1]) == (fast[0], slow[0])


def test_the_last_step_has_the_batches_that_are_left(job):
    for value in by_rank(job, "pass_that_ends_in_one_short_batch"):
        assert value["seen"].tolist() == [1] * (ROWS - 1) + [0]
        assert value["step"] == 6


@pytest.mark.parametrize("name", THRICE)
def test_every_record_comes_round_once_a_repetition(job, name):
    for value in by_rank(job, name):
        assert value["seen"].tolist() == [3] * ROWS


@pytest.mark.parametrize("name", ["repeated_for_ever", "repeated_and_then_cut_off"])
def test_the_shares_hold_however_the_input_repeats(job, name):
    fast, slow = by_rank(job, name)

    assert fast["seen"].tolist() == [2] * ROWS
    assert len(fast["passes"][0]) == 2 * len(slow["passes"][0])
    assert "every rank takes one batch a step" not in job[0].outcome.stderr


def test_gradients_that_another_run_applies_reach_the_model_from_all_ranks(job):
    for replica in job:
        weights = replica.value("accumulates_by_hand")

        # Each batch is of one feature, with a gradient of -2. Rank 0 alone would not see all four.
        assert weights.min() > 0
        assert_same(weights, job[0].value("accumulates_by_hand"))


def test_debiased_averages_infinities_and_reset_tallies_survive_a_merge(job):
    level, best, count = job[0].value("side_variables")

    assert abs(level - 5) < 0.01
    assert 0 < best <= 1
    assert count == 0


def test_data_of_one_batch_are_trained_on(job):
    assert_same(job[0].value("data_of_one_batch"), np.full(4, 0.05, "f"))


def test_iterators_that_are_read_together_stay_paired(job):
    for replica in job:
        x, y = zip(*replica.value("paired_iterators"))

        np.testing.assert_equal(x, y)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_merged_is_refused(job, name):
    assert job[0].outcome.status == 3
    assert "neither averaged nor added up" in job[0].cases[name]["failure"]


@pytest.mark.parametrize(
    ("seconds", "batches"),
    [([1, 1.3], [1, 1]), ([1, 2], [2, 1]), ([3, 1, 1.4], [1, 3, 2]), ([1, 100], [8, 1])],
)
def test_pace_settles_on_whole_batches_and_follows_a_change(seconds, batches):
    pace, random = BatchBalance(len(seconds)), np.random.RandomState(0)

    changes = sum(pace.note(seconds * random.uniform(0.9, 1.1, len(seconds))) for _ in range(300))
    assert (pace.batches, changes) == (batches, max(batches) > 1)
    for _ in range(40):
        pace.note([1] * len(seconds))
    assert pace.batches == [1] * len(seconds)

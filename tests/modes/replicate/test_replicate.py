"""Replicate mode against one process at N times the batch, and what it refuses."""

import re

import numpy as np
import pytest
from conformance import assert_same, case_names
from replicas import run_replicas

BATCH = 4
CASES = case_names("replicated.py")
ON_THREE_RANKS = ["sum_beside_mean", "table_used_twice_and_penalised", "scalars_and_metrics"]
OPTION_CASES = case_names("replicated_options.py")


def beside_reference(factory, script, ranks, cases=(), options=(), ours=None, theirs=None):
    directory = factory.mktemp("replicas")
    env = {"BATCH": BATCH * ranks, **(theirs or {})}
    (reference,) = run_replicas(script, directory, None, env, cases)
    replicas = run_replicas(
        script, directory, ranks, {"BATCH": BATCH, **(ours or {})}, cases, options
    )
    return replicas, reference


def assert_all_same(replicas, reference, name):
    for replica in replicas:
        assert_same(replica.value(name), reference.value(name))
        assert replica.cases[name]["split"] >= 50


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return beside_reference(tmp_path_factory, "replicated.py", 2)


@pytest.mark.parametrize("name", CASES)
def test_result_is_that_of_one_process_at_twice_the_batch(on_two_ranks, name):
    assert_all_same(*on_two_ranks, name)


def test_three_ranks(tmp_path_factory):
    replicas, reference = beside_reference(tmp_path_factory, "replicated.py", 3, ON_THREE_RANKS)

    for name in ON_THREE_RANKS:
        assert_all_same(replicas, reference, name)


def test_fetches_are_equal_to_the_bit(on_two_ranks):
    first, second = (replica.value("scalars_and_metrics") for replica in on_two_ranks[0])

    np.testing.assert_equal(first, second)


def test_sparse_or_dense_is_chosen_by_size(on_two_ranks):
    cases = on_two_ranks[0][0].cases

    assert cases["small_table"]["ways"] == {"record", "dense"}
    assert cases["large_table"]["ways"] == {"record", "sparse"}
    # Its rows must reach the clipping unmerged, however small the table.
    assert cases["rows_clipped_by_value"]["ways"] == {"record", "sparse"}


def test_report_warns_only_of_numbers_taken_for_the_batch_size(on_two_ranks):
    outcome = on_two_ranks[0][0].outcome.succeeded()
    report = outcome.report

    assert (report["version"], report["mode"], report["world_size"]) == (1, "replicate", 2)
    assert report["train_steps"] == {"split": 50 * len(CASES), "single": 0}
    assert (report["dropped_rows"], report["drift_repairs"]) == (0, 0)
    assert len(report["peak_memory_bytes"]) == 2
    told = [
        re.search(r"replicated.py:\d+\) (\w+)\D*([\d.]+)", w).groups() for w in report["warnings"]
    ]
    assert sorted(told) == [("adds", "4"), ("divides", "0.04"), ("divides", "4"), ("divides", "8")]
    assert outcome.stderr.count("din-parallel: warning") == len(told)
    assert report["summed_loss"] and outcome.stderr.count("the loss is a sum over the batch") == 1


@pytest.fixture(scope="module")
def with_options(tmp_path_factory):
    options = ["--lr-scale=linear", "--warmup-steps=10", "--accumulate=3"]
    by_hand = {"BATCH": BATCH * 6, "SCALE": 6, "WARMUP": 10}
    script = "replicated_options.py"
    return beside_reference(tmp_path_factory, script, 2, (), options, {"RUNS": 3}, by_hand)


@pytest.mark.parametrize("name", OPTION_CASES)
def test_accumulated_scaled_and_warmed_up(with_options, name):
    assert_all_same(*with_options, name)


def test_one_rank_has_the_options_too(tmp_path):
    script, name = "replicated_options.py", "fed_rate_and_small_table"
    by_hand = {"BATCH": 4 * BATCH, "SCALE": 2}
    (reference,) = run_replicas(script, tmp_path, None, by_hand, [name])

    options = ["--lr-scale=sqrt", "--accumulate=4"]
    replicas = run_replicas(script, tmp_path, 1, {"BATCH": BATCH, "RUNS": 4}, [name], options)

    assert_all_same(replicas, reference, name)


def test_fp16_rounds_gradients_and_nothing_else(on_two_ranks, tmp_path):
    names = ["compute_clip_apply", "large_table", "small_table"]
    options = ["--compression=fp16"]
    first, second = run_replicas("replicated.py", tmp_path, 2, {"BATCH": BATCH}, names, options)

    for name in names:
        (steps, variables), (exact_steps, exact) = first.value(name), on_two_ranks[1].value(name)
        np.testing.assert_equal(variables, second.value(name)[1])
        assert_same(steps[0][0], exact_steps[0][0])
        gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(variables, exact))
        assert 1e-6 < gap < 1e-2
    unclipped = [g[np.abs(g) < 0.019] for g in first.value(names[0])[0][0][1]]
    assert sum(map(len, unclipped))
    np.testing.assert_equal(unclipped, [g.astype(np.float16) for g in unclipped])


@pytest.fixture(scope="module")
def obstacles(tmp_path_factory):
    return run_replicas("replicated_obstacles.py", tmp_path_factory.mktemp("obstacles"), 2, {})


@pytest.mark.parametrize(
    "name, reason",
    [
        ("fed_batches", "batches from Python.*split mode.*adapter API"),
        ("labels_fed_beside_wired_rows", "batches from Python"),
        ("batches_from_a_py_func", "batches from Python"),
        ("queue", "not from a plain tf.data iterator"),
        ("gradient_by_hand", "a gradient that the ranks have not reduced"),
        ("gradient_of_an_intermediate", "a gradient that the ranks have not reduced"),
        ("update_chosen_by_own_rows", "each rank would choose by its own rows"),
        ("data_differ_between_ranks", "different data or files on different ranks"),
        ("triplets", "tear neighbouring records apart"),
        ("rows_shuffled_within_records", "chosen at random"),
        ("cache_in_a_file", "cached in a file"),
        ("empty_shard", "the shard of rank 1 holds no batch"),
    ],
)
def test_refusal(obstacles, name, reason):
    for replica in obstacles:
        with pytest.raises(AssertionError, match=f"(?s)Refusal: .*{reason}"):
            replica.value(name)
        # A script that swallows the refusal does not make the run a success.
        assert replica.outcome.status == 3


def test_inexact_steps_say_so_once_and_keep_the_replicas_equal(obstacles):
    first, second = (replica.value("masked_mean_and_batch_norm") for replica in obstacles)

    np.testing.assert_equal(first, second)
    assert obstacles[0].outcome.stderr.count("will not be that of one process at 2 times") == 1


def test_each_rank_keeps_the_state_of_its_own_rows(obstacles):
    (state, weights), (other_state, other_weights) = (
        r.value("state_of_own_rows") for r in obstacles
    )

    np.testing.assert_equal(weights, other_weights)
    assert np.abs(state - other_state).max() > 0.1
    assert "holds state for each row" in obstacles[0].outcome.stderr

"""Replicate mode against one process that takes N batches in turn."""

import numpy as np
import pytest
from conformance import case_names, marked
from replicas import Job, selected, take_in_turn

COMPARED = [
    name
    for topic in ("losses", "gradients", "fetches", "streams")
    for name in case_names(f"replicated_{topic}.py")
]
SHARDED = [*case_names("replicated_gradients.py"), "fewer_batches_than_ranks", "summaries"]
BY_RANK = case_names("replicated_ranks.py")
ON_THREE_RANKS = [
    "sum_beside_mean",
    "table_used_twice_and_penalised",
    "scalars_and_metrics",
    "seeded_dropout",
    "seeded_dropout_after_runs_that_do_not_train",
    "fewer_batches_than_ranks",
]
# TensorFlow's versions build these from different ops.
ON_EVERY_STACK = [
    "batch_norm",
    "dropout_of_a_baked_batch_by_the_graphs_seed",
    "library_losses",
    "metrics_of_a_baked_batch",
    "padded_time_major_batches",
    "recurrent",
    "resource_variables_and_a_keras_optimizer",
    "scalars_and_metrics",
    "sparse_batches",
    "summaries",
    "table_used_twice_and_penalised",
]


@pytest.fixture(scope="module")
def reference(request, tmp_path_factory):
    cases = {"ranks=2": selected(request, COMPARED), "ranks=3": selected(request, ON_THREE_RANKS)}
    return take_in_turn(tmp_path_factory.mktemp("reference"), cases)


@pytest.fixture(scope="module")
def two(request, forked, tmp_path_factory):
    return Job.run(forked, tmp_path_factory.mktemp("two"), 2, selected(request, COMPARED + BY_RANK))


@pytest.fixture(scope="module")
def three(forked, tmp_path_factory):
    return Job.run(
        forked, tmp_path_factory.mktemp("three"), 3, [*ON_THREE_RANKS, "rows_of_each_step"]
    )


@pytest.fixture(scope="module")
def sharded(request, forked, tmp_path_factory):
    directory, cases = tmp_path_factory.mktemp("sharded"), selected(request, SHARDED)
    return Job.run(forked, directory, 2, cases, ["--shard=always"])


@pytest.mark.parametrize("name", marked(SHARDED, {*SHARDED} & {*ON_EVERY_STACK}))
def test_sharded_variables_give_the_same(sharded, reference, name):
    sharded.assert_equals(reference, name, "ranks=2")
    assert sharded.outcome.report["sharded_variables"]


@pytest.mark.parametrize("name", marked(COMPARED, ON_EVERY_STACK))
def test_two_ranks_equal_two_batches_in_turn(two, reference, name):
    two.assert_equals(reference, name, "ranks=2")


@pytest.mark.parametrize("name", ON_THREE_RANKS)
def test_three_ranks_equal_three_batches_in_turn(three, reference, name):
    three.assert_equals(reference, name, "ranks=3")


def test_every_step_on_two_ranks_is_replicated_with_no_warning(two):
    two.assert_replicated_in_silence()


def test_every_step_on_three_ranks_is_replicated_with_no_warning(three):
    three.assert_replicated_in_silence()


def test_rank_r_has_the_rth_batch_and_an_idle_rank_sees_the_first_ranks(two):
    assert two.results("rows_of_each_step") == [
        [[0, 1], [4, 5], [8, 9], [12]],
        [[2, 3], [6, 7], [10, 11], [12]],
    ]


def test_two_of_three_ranks_may_be_idle(three):
    assert three.results("rows_of_each_step") == [
        [[0, 1], [6, 7], [12]],
        [[2, 3], [8, 9], [12]],
        [[4, 5], [10, 11], [12]],
    ]


def test_a_run_that_does_not_train_takes_one_batch_on_all_ranks(two):
    by_run = zip(*two.results("rows_around_a_run_that_does_not_train"))

    assert [sorted(batches) for batches in by_run] == [
        [[0, 1], [2, 3]],
        [[4, 5], [4, 5]],
        [[6, 7], [8, 9]],
        [[10, 11], [12, 13]],
    ]


def test_a_fetched_sample_of_the_rows_is_not_mixed_with_other_ranks(two):
    assert two.results("sample_of_the_rows") == [[[0], [4]], [[2], [6]]]


def test_rows_that_are_shuffled_with_no_seed_come_once_each(two):
    assert sorted(np.ravel(two.results("rows_shuffled_within_records"))) == list(range(32))


def test_held_out_rows_are_never_trained_on_and_all_others_are(two):
    for held_out, marks in two.results("rows_held_out_of_the_same_pass"):
        assert held_out.tolist() == np.flatnonzero(marks == 0).tolist() == list(range(12))


@pytest.mark.parametrize("name", ["scalars_and_metrics", "masked_means", "batch_norm"])
def test_fetches_and_variables_are_equal_to_the_bit(two, name):
    np.testing.assert_equal(*two.results(name))


@pytest.mark.parametrize("name", [name for name in BY_RANK if "dropout" in name])
def test_ranks_draw_apart_where_they_cannot_draw_in_turn(two, name):
    (masks, variables), (other_masks, other_variables) = two.results(name)

    assert len({mask.tobytes() for mask in masks + other_masks}) == 6
    np.testing.assert_equal(variables, other_variables)


@pytest.mark.parametrize("place", ["a_map", "the_model"])
def test_numpy_draws_other_numbers_for_each_batch_and_the_same_for_the_script(two, place):
    drawn, afterwards = zip(*two.results(f"negatives_drawn_in_{place}"))

    assert len(np.unique(drawn)) == np.size(drawn) >= 12
    assert afterwards[0] == afterwards[1]


def test_python_that_draws_nothing_leaves_the_scripts_numbers_alone(two):
    assert two.results("decoder_that_draws_nothing") == [np.random.RandomState(1).rand()] * 2


def test_noise_on_gradients_agrees_and_is_new_in_each_step(two):
    first, second = two.results("unseeded_noise_on_gradients")

    np.testing.assert_equal(first, second)
    assert np.std(first[0][0][0] - first[0][1][0]) > 0.5


def test_sparse_or_dense_is_chosen_by_size(two):
    cases = two.replicas[0].cases

    assert cases["small_table"]["ways"] == {"batch", "dense"}
    assert cases["large_table"]["ways"] == {"batch", "sparse"}
    # Its rows must reach the clipping unmerged, however small the table.
    assert cases["rows_clipped_by_value"]["ways"] == {"batch", "sparse"}

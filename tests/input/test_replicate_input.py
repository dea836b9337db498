"""The dealing of batches, on two real ranks."""

import numpy as np
import pytest
from dealt_batches import records_of
from replicas import run_replicas

ALL = list(range(48))
# The records in each file. "nearly" is even in bytes, since its first file has short lines.
FILES = {
    "even": [12] * 4,
    "one": [48],
    "lopsided": [40, 4, 4],
    "nearly": [30, 20],
    "paired": [22, 22, 2, 2],
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    for kind, counts in FILES.items():
        (directory / kind).mkdir()
        for number, stop in enumerate(np.cumsum(counts)):
            width = 3 if kind == "nearly" and not number else 5
            lines = (f"{record:0{width}}\n" for record in range(stop - counts[number], stop))
            (directory / kind / f"part-{number}").write_text("".join(lines))
    results = run_replicas("replicated_inputs.py", directory, 2, {"RECORDS": directory})
    results[0].outcome.succeeded()
    return results


def passes(ranks, name):
    """The records that all ranks trained on in each, in the order of steps and ranks."""
    found = [records_of(steps) for steps in zip(*(rank.value(name) for rank in ranks))]
    assert found
    return found


@pytest.mark.parametrize(
    "name",
    [
        "even_files",
        "shuffled_files",
        "files_in_each_hosts_own_order",
        "one_file",
        "lopsided_files",
        "files_that_only_their_order_balances",
        "shuffled_records",
        "shuffled_inside_a_reader",
        "shuffled_by_numpy_and_by_an_op",
        "one_shot_by_record",
        "generator",
        "zipped",
        "validation_set_cut_off",
        "one_iterator_for_training_and_evaluation",
        "iterators_by_handle",
    ],
)
def test_every_record_is_seen_once_in_a_pass(ranks, name):
    assert all(sorted(records) == ALL for records in passes(ranks, name))
    assert (ranks[0].cases[name]["ways"], ranks[0].cases[name]["dropped"]) == ({"batch"}, 0)


def test_a_repeated_pass_begins_with_every_record(ranks):
    (records,) = passes(ranks, "one_shot_by_file")

    assert sorted(records) == ALL


def test_each_rank_has_whole_batches_of_the_scripts_stream(ranks):
    firsts = sorted(rank.value("lopsided_files")[0][0] for rank in ranks)

    assert firsts == [ALL[:4], ALL[4:8]]


def test_batches_that_are_drawn_for_validation_are_the_same_and_never_trained_on(ranks):
    held_out, steps = zip(*(rank.value("batches_drawn_for_validation") for rank in ranks))

    assert held_out[0] == held_out[1]
    assert sorted([*np.ravel(held_out[0]), *records_of(steps)]) == ALL


@pytest.mark.parametrize(
    "name", ["shuffled_files", "shuffled_records", "shuffled_by_numpy_and_by_an_op"]
)
def test_an_unseeded_shuffle_gives_a_new_order_in_each_pass(ranks, name):
    assert len({repr(shards) for shards in passes(ranks, name)}) > 1


def test_windows_are_not_torn_apart(ranks):
    (records,) = passes(ranks, "windows_of_a_text")

    assert set(np.diff(np.reshape(records, [-1, 2])).flat) == {2}


@pytest.mark.parametrize("name, count", [("nearly_even_files", 50), ("odd_row_out", 49)])
def test_the_last_step_has_the_batches_that_are_left(ranks, name, count):
    assert all(sorted(records) == list(range(count)) for records in passes(ranks, name))
    assert ranks[0].cases[name]["dropped"] == 0


def test_the_summary_counts_the_passes_and_no_dropped_row(ranks):
    outcome = ranks[0].outcome

    assert outcome.report["dropped_rows"] == 0
    assert "dropped" not in outcome.stderr
    assert f"Training made {outcome.report['passes']:.1f}".rstrip("0").rstrip(".") in outcome.stderr


def test_only_the_draws_of_a_training_step_differ_between_the_ranks(ranks):
    first, second = (rank.value("chance") for rank in ranks)

    for name in ("initial", "in evaluation"):
        np.testing.assert_equal(first[name], second[name])
    assert (first["weight noise"] != second["weight noise"]).all()
    assert (first["dropout"] != second["dropout"]).any()
    assert (first["dropout"] != first["next dropout"]).any()

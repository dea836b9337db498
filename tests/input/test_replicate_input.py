"""Automatic sharding, on two real ranks."""

import numpy as np
import pytest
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
    return list(zip(*(rank.value(name) for rank in ranks)))


@pytest.mark.parametrize(
    "name, way",
    [
        ("even_files", "file"),
        ("shuffled_files", "file"),
        ("files_in_each_hosts_own_order", "file"),
        ("one_file", "record"),
        ("lopsided_files", "record"),
        ("files_that_only_their_order_balances", "record"),
        ("shuffled_records", "record"),
        ("shuffled_inside_a_reader", "record"),
        ("shuffled_by_numpy_and_by_an_op", "record"),
        ("one_shot_by_record", "record"),
        ("generator", "record"),
        ("zipped", "record"),
        ("validation_set_cut_off", "record"),
        ("one_iterator_for_training_and_evaluation", "record"),
        ("iterators_by_handle", "record"),
        ("one_shot_by_file", "file"),
    ],
)
def test_every_record_is_seen_once_in_a_pass(ranks, name, way):
    assert passes(ranks, name)
    for first, second in passes(ranks, name):
        assert len(first) == len(second)
        assert sorted(first + second) == ALL
    assert (ranks[0].cases[name]["ways"], ranks[0].cases[name]["dropped"]) == ({way}, 0)


@pytest.mark.parametrize(
    "name", ["shuffled_files", "shuffled_records", "shuffled_by_numpy_and_by_an_op"]
)
def test_an_unseeded_shuffle_gives_a_new_order_in_each_pass(ranks, name):
    assert len({repr(shards) for shards in passes(ranks, name)}) > 1


def test_windows_are_not_torn_apart(ranks):
    ((first, second),) = passes(ranks, "windows_of_a_text")

    assert set(np.diff(np.reshape(first + second, [-1, 2])).flat) == {2}


@pytest.mark.parametrize(
    "name, rows, dropped", [("nearly_even_files", 20, 10), ("odd_row_out", 24, 2)]
)
def test_uneven_shards_end_together_and_the_rest_is_counted(ranks, name, rows, dropped):
    assert {len(shard) for shards in passes(ranks, name) for shard in shards} == {rows}
    assert ranks[0].cases[name]["dropped"] == dropped


def test_dropped_rows_are_reported(ranks):
    outcome = ranks[0].outcome

    assert outcome.report["dropped_rows"] == 12
    assert "12 row(s) were dropped" in outcome.stderr


def test_only_dropout_differs_between_the_ranks(ranks):
    first, second = (rank.value("chance") for rank in ranks)

    for name in ("initial", "in evaluation", "weight noise"):
        np.testing.assert_equal(first[name], second[name])
    assert (first["dropout"] != second["dropout"]).any()
    assert (first["dropout"] != first["next dropout"]).any()

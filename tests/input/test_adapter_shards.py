"""`din_parallel.shard`, on two real ranks."""

import pytest
from replicas import run_replicas


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_replicas("adapted_shards.py", tmp_path_factory.mktemp("shards"), 2, {})


@pytest.mark.parametrize(
    "name",
    [
        "shuffled_after_the_shard",
        "shuffled_before_the_shard",
        "seeded_by_rank_before_the_shard",
        "seeded_by_rank_without_a_shard",
    ],
)
def test_every_row_is_trained_on_once(ranks, name):
    assert [rank.value(name) for rank in ranks] == [[1] * 43] * 2
    assert ranks[0].cases[name]["dropped"] == 0


def test_shards_that_are_fetched_end_together(ranks):
    first, second = (rank.value("fetched_into_python") for rank in ranks)

    assert (len(first), len(second), len({*first, *second})) == (21, 21, 42)
    assert ranks[0].cases["fetched_into_python"]["dropped"] == 1


def test_equal_rows_are_sharded_however_they_are_stored(ranks):
    shards = sorted(rank.value("columns_of_one_table") for rank in ranks)

    assert [(words, rows[0]) for words, rows in shards] == [
        (["0"] * 21, [0, 1]),
        (["1"] * 21, [2, 3]),
    ]
    assert ranks[0].cases["columns_of_one_table"]["dropped"] == 1


def test_the_others_wait_for_the_chief_before_they_compare_their_rows(ranks):
    shards = [rank.value("arrays_after_the_chief_has_looked_for_a_checkpoint") for rank in ranks]

    assert shards == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


@pytest.mark.parametrize(
    "name, reason",
    [
        ("skipped_after_the_shard", "Call `skip` before `shard`"),
        ("array_in_another_order", "rows that differ between the ranks"),
        ("list_of_other_rows", "rows that differ between the ranks"),
    ],
)
def test_what_would_overlap_or_miss_rows_is_refused(ranks, name, reason):
    for rank in ranks:
        assert reason in rank.cases[name].get("failure", "")
    assert ranks[0].outcome.status == 3

"""Towers and contrib's decoders on three real ranks with unequal shares, against one process.

tests/graph/test_towers.py has all the towers, on simulated ranks.
"""

import pytest
from conformance import assert_same, case_names, run_cases

pytestmark = pytest.mark.every_stack

CASES = [
    "batch_norm_and_dropout_in_unequal_towers",
    "fetched_rows",
    "slices_as_in_keras",
    "slices_of_a_baked_batch",
    "split_of_an_iterators_batch",
    *case_names("decoders.py"),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("towers")
    return [
        run_cases("towers_and_decoders.py", directory, ranks, CASES, ["--shares", "3,1,2"])
        for ranks in (None, 3)
    ]


@pytest.mark.parametrize("name", CASES)
def test_is_divided_and_gives_the_result_of_one_process(results, name):
    plain, split = results

    assert_same(split.value(name), plain.value(name))
    tally = split.cases[name]
    assert tally["split"] and not tally["single"] and tally["share"] >= 0.85

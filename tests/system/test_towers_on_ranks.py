"""Towers and contrib's decoders on three real ranks with unequal shares, against one process.

tests/graph/test_towers.py has all the towers, on simulated ranks.
"""

import pytest
from conformance import assert_same, case_names, marked, run_cases

CASES = [
    "batch_norm_and_dropout_in_unequal_towers",
    "fetched_rows",
    "slices_as_in_keras",
    "slices_of_a_baked_batch",
    "split_of_an_iterators_batch",
    *case_names("decoders.py"),
]
# TensorFlow 1 has contrib's own graphs.
ON_EVERY_STACK = [
    "gru_block_cell",
    "luong_attention_with_time_first",
    "normalised_attention_with_scheduled_outputs",
    "slices_as_in_keras",
]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Of the cases that pytest has selected."""
    ours = (item for item in request.session.items if item.module is request.module)
    names = [item.callspec.params["name"] for item in ours]
    directory = tmp_path_factory.mktemp("towers")
    return [
        run_cases("towers_and_decoders.py", directory, ranks, names, ["--shares", "3,1,2"])
        for ranks in (None, 3)
    ]


@pytest.mark.parametrize("name", marked(CASES, ON_EVERY_STACK))
def test_is_divided_and_gives_the_result_of_one_process(results, name):
    plain, split = results

    assert_same(split.value(name), plain.value(name))
    tally = split.cases[name]
    assert tally["split"] and not tally["single"] and tally["share"] >= 0.85

"""Sharded variables on real ranks, against one process."""

import pytest
from conformance import OVER_HOROVOD, assert_same, case_names, run_cases

pytestmark = pytest.mark.every_stack

MODELS = [
    "dense_layers_clipped_and_penalised",
    "factorization_machine_in_partitions",
    "propagation_over_users_and_items",
    "convolution_over_a_graph_of_constants",
    "convolution_over_graphs_of_many_sizes",
    "pooling_straight_from_tables",
    "sampled_softmax",
    "shared_resource_table_with_descent",
    "shared_table_with_skewed_ids",
]
CASES = [*case_names("sharded_sessions.py"), *MODELS]
WAYS = {"shared memory": ("2,1,1", None), "Horovod": ("equal", OVER_HOROVOD)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_cases("sharded_sessions.py", tmp_path_factory.mktemp("shards"), None, CASES)


@pytest.fixture(scope="module", params=WAYS)
def sharded(request, tmp_path_factory):
    shares, env = WAYS[request.param]
    options, directory = ["--shard=always", f"--shares={shares}"], tmp_path_factory.mktemp("shards")
    return run_cases("sharded_sessions.py", directory, 3, CASES, options, env=env)


@pytest.mark.parametrize("name", CASES)
def test_gives_the_result_of_one_process(sharded, plain, name):
    assert_same(sharded.value(name), plain.value(name))


def test_the_steps_were_split_and_the_variables_sharded(sharded):
    report = sharded.outcome.succeeded().report

    assert report["train_steps"]["single"] == 0
    assert {"table", "table/Adam", "parts/part_0", "v/part_3"} <= set(report["sharded_variables"])


def test_an_id_out_of_range_is_told_with_the_whole_tables_size_and_the_scripts_op(sharded):
    errors = sharded.value("ids_out_of_range_of_a_reference_variable")

    assert errors[7] == ("InvalidArgumentError", "= 24 is not in [0, 23)", "lookup")


def test_feature_columns_are_divided_with_no_option(plain, tmp_path):
    results = run_cases("sharded_sessions.py", tmp_path, 2, ["feature_columns"])

    assert_same(results.value("feature_columns"), plain.value("feature_columns"))
    assert results.cases["feature_columns"]["share"] >= 0.7

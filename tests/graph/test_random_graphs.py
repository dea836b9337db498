from conformance import assert_same, run_cases


def test_random_graphs_give_the_result_of_one_process(tmp_path):
    split, plain = (run_cases("random_graphs.py", tmp_path, ranks) for ranks in (3, None))

    for name in plain.cases:
        assert_same(split.value(name), plain.value(name), name)
    # A wrong plan would fail its trial, and give the right result from rank 0.
    assert split.outcome.report["train_steps"] == {"split": 5 * len(plain.cases), "single": 0}
    assert split.outcome.report["other_runs"]["split"] == 5 * len(plain.cases)

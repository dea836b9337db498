"""The adapter API on real ranks, against one plain process that has the rows of both."""

import pickle
import re

import launching
import pytest
from conformance import SCRIPTS, Results, assert_same, case_names
from launching import write
from replicas import selected

SCRIPT, BATCH = "adapted.py", 4
CASES = case_names(SCRIPT)
EXACT = CASES[: CASES.index("files")]
UNCOMPARED = CASES[len(EXACT) : CASES.index("unwrapped_optimizer")]
REFUSED = {
    "unwrapped_optimizer": "DistributedOptimizer(optimizer)",
    "fed_gradients": "not reduced",
    "identical_batches": "ranks 0 and 1 train on identical batches",
}
# Three fetched datasets and a pair of arrays each drop one row, and the uneven files drop a batch
# when they are fetched. Wired input drops nothing.
DROPPED = 4 + BATCH
ON_EVERY_STACK = ["broadcast_hook", "one_writer_and_one_reader", "wired_dataset"]
ON_ONE_RANK = ["broadcast_hook", "evaluation_drops_nothing", "one_writer_and_one_reader"]
# With the ranks that run the script, and the cases to compare.
LAUNCHES = {
    "horovodrun": (launching.adapted, 2, EXACT),
    "replicate": (launching.replicate, 2, EXACT),
    "split": (launching.run, 1, ON_ONE_RANK),
    "python": (launching.python, 1, ON_ONE_RANK),
}


def run_cases(launch, directory, cases, **variables):
    """The results of each rank that ran the script."""
    outcome = launch(SCRIPTS / SCRIPT, "PID.pickle", *cases, cwd=directory, env=variables)
    paths = sorted(directory.glob("*.pickle"))
    assert paths, outcome.stderr
    return [Results(outcome, pickle.loads(path.read_bytes())) for path in paths]


@pytest.fixture(scope="module")
def baseline(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    return run_cases(
        launching.plain, directory, selected(request, EXACT), BATCH=2 * BATCH, BASELINE=1
    )[0]


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    done = {}

    def launched(name):
        if name not in done:
            (launch, ranks, cases), directory = LAUNCHES[name], tmp_path_factory.mktemp(name)
            cases = selected(request, cases + UNCOMPARED if ranks > 1 else cases)
            done[name] = run_cases(launch, directory, cases, BATCH=2 * BATCH // ranks)
        assert len(done[name]) == LAUNCHES[name][1]
        return done[name]

    return launched


@pytest.fixture(params=["horovodrun", "replicate"])
def ranks(request, launched):
    return launched(request.param)


def comparisons():
    for launch, (_, _, names) in LAUNCHES.items():
        for name in names:
            is_marked = launch == "horovodrun" and name in ON_EVERY_STACK
            yield pytest.param(launch, name, marks=[pytest.mark.every_stack] * is_marked)


@pytest.mark.parametrize("launch, name", list(comparisons()))
def test_every_rank_has_the_result_of_one_process(launched, baseline, launch, name):
    for results in launched(launch):
        assert_same(results.value(name), baseline.value(name))


def test_summary_comes_once_and_counts_each_dropped_row_once(ranks):
    errors = ranks[0].outcome.succeeded().stderr

    assert errors.count("training steps ran on 2 replicas") == 1
    assert re.findall(r"(\d+) row\(s\) were dropped", errors) == [str(DROPPED)]


def test_files_keep_their_order_and_none_is_dropped(ranks):
    first, second = sorted((results.value("files") for results in ranks), key=lambda seen: seen[1])

    assert first[:2] == [list("eab"), [0, 2, 4]]
    assert second[:2] == [list("cd"), [1, 3]]
    assert "different lists of files" in first[2] and first[2] == second[2]


def test_uneven_files_end_with_the_longer_if_wired_and_the_shorter_if_fetched(ranks):
    assert [results.value("uneven_files") for results in ranks] == [(3, 2)] * 2


def test_hooks_may_divide_by_the_time_between_runs_that_are_no_meetings(ranks):
    assert ranks[0].value("steps_counted_between_meetings") == [1, 2, 3, 4, 5]


def test_metrics_are_those_of_all_rows(ranks):
    for results in ranks:
        seen = dict(results.value("metrics"))
        ours, tensorflows = seen.pop("top 2")
        assert ours == pytest.approx(tensorflows)
        assert seen == {
            # Of 12 pairs, 8 are in order and one is tied. Each rank's own area is 1.
            "auc": 8.5 / 12,
            "auc of one rank's rows": 1,
            "mean": 27 / 7,
            "mean without rank 0": 2,
            "gather": [1, 2, 3, 3, 5, 6, 7],
            "large gather": (5000, 2),
        }


def test_missing_checkpoint_is_tensorflows_error_on_every_rank(ranks):
    for results in ranks:
        assert "./absent" in results.value("restore_of_a_missing_checkpoint")


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    return run_cases(launching.adapted, tmp_path_factory.mktemp("refused"), REFUSED, BATCH=BATCH)


@pytest.mark.parametrize("case", REFUSED)
def test_wrong_training_is_refused_even_if_the_script_catches_that(refused, case):
    assert len(refused) == 2 and refused[0].outcome.status == 3
    for results in refused:
        assert REFUSED[case] in results.cases[case].get("failure", "")


COMPAT_V1 = """
import json, os, sys
import numpy as np
import tensorflow.compat.v1 as tf
import din_parallel as dp

tf.disable_v2_behavior()
early = sys.argv[1] == "early"
if not early:
    dp.init(report="report.json")
x, w = tf.placeholder(tf.float32, [None]), tf.Variable(0.0)
gradients = tf.gradients(tf.reduce_mean(tf.square(x - w)), [w])
dp.init()
optimizer = dp.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25))
update = optimizer.apply_gradients(zip(gradients, [w]))
with tf.Session() as session:
    session.run(w.initializer)
    for _ in range(2):
        session.run(update, {x: dp.shard(np.arange(4.0))})
    result = [float(session.run(w))]
if not os.fork():
    sys.exit(7)
result.append(os.WEXITSTATUS(os.wait()[1]))
with open(f"{dp.rank()}.json", "w") as file:
    json.dump(result, file)
"""


def test_compat_v1_script_that_imports_tensorflow_first_and_forks(tmp_path):
    launching.adapted(write(tmp_path / "a.py", COMPAT_V1), "late", cwd=tmp_path).succeeded()

    assert [(tmp_path / f"{rank}.json").read_text() for rank in (0, 1)] == ["[1.125, 7]"] * 2
    assert '"mode": "replicate"' in (tmp_path / "report.json").read_text()


def test_gradients_from_before_init_are_refused(tmp_path):
    outcome = launching.adapted(write(tmp_path / "a.py", COMPAT_V1), "early", cwd=tmp_path)

    assert outcome.status == 3
    assert outcome.stderr.count("din-parallel: error") == 1 and "init()" in outcome.stderr


def test_bad_arguments_are_explained(tmp_path):
    calls = {
        "dp.rank()": "call din_parallel.init() first",
        "dp.init() or dp.shard('part-*')": "not a str",
        "dp.shard({1, 2})": "not a set",
        "dp.shard(np.float32(1))": "not a float32",
        "dp.shard(tf.zeros([4]))": "shard takes a dataset",
        "dp.shard([])": "cannot be sharded",
        "dp.DistributedOptimizer(0.1)": "takes an optimizer",
        "dp.DistributedOptimizer(tf.train.AdamOptimizer)": "takes an optimizer",
        "dp.DistributedOptimizer(tf.train.AdamOptimizer(), accumulate=0)": "1 or more",
        "dp.DistributedOptimizer(tf.train.AdamOptimizer(), lr_scale=2)": "none, linear, sqrt",
        "dp.broadcast_variables(None)": "takes a tf.Session",
        "dp.mean(1, -1)": "0 or more",
        "dp.mean([1, 2], [1, 2])": "one number",
        "dp.top_k_accuracy([0], [[1, 2]], 0)": "1 or more",
        "dp.top_k_accuracy([-1], [[1, 2]])": "from 0 to 1",
        "dp.top_k_accuracy([0, 1], [1, 2])": "as many rows of scores",
        "dp.auc([0, 1], [1])": "2 labels, but 1 scores",
        "dp.allreduce": "no attribute",
    }
    script = f"""
        import json
        import numpy as np, tensorflow.compat.v1 as tf, din_parallel as dp
        tf.disable_v2_behavior()

        def error_of(call):
            try:
                eval(call)
            except Exception as error:
                return str(error)

        print(json.dumps([error_of(call) for call in {list(calls)}]))
        """

    errors = launching.python(write(tmp_path / "a.py", script)).json()

    for (call, expected), error in zip(calls.items(), errors):
        assert expected in (error or ""), call

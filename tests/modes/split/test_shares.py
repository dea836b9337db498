"""Rows are dealt in proportion to the ranks' speeds, and the result stays that of one device."""

import itertools
import os

import launching
import numpy as np
import pytest
from conformance import assert_same, run_cases

from din_parallel.graph.plan import deal
from din_parallel.modes.split.balance import Balance

LOPSIDED = {
    "models.py": [
        "masked_sum_over_count",
        "baked_constant",
        "small_table_clipped",
        "time_major_lstm",
    ],
    "layers.py": ["fused_batch_norm", "dropout_on_a_training_flag"],
}


def simulate(balance, speeds, steps, noise=0.0, fixed=0.0, seed=0):
    """Returns the seconds of the last step, without its noise."""
    random = np.random.RandomState(seed)
    for _ in range(steps):
        rows = [share.rows for share in deal(512, len(speeds), balance.weights)]
        seconds = fixed + np.array(rows) / speeds
        balance.note(rows, seconds * random.lognormal(0, noise, len(speeds)))
    return seconds.max()


@pytest.mark.parametrize("weights", [[2, 1], [1, 1000], [1e-9, 1, 1e9], [3, 3, 1, 5]])
def test_every_row_is_dealt_once_and_every_rank_has_one(weights):
    for rows in range(len(weights), 60):
        shares = deal(rows, len(weights), weights)
        counts = [share.rows for share in shares]

        assert sum(counts) == rows and min(counts) >= 1
        assert [share.start for share in shares] == [0, *itertools.accumulate(counts[:-1])]
        ideal = rows * np.array(weights) / sum(weights)
        assert np.abs(counts - ideal).max() < len(weights)


@pytest.mark.parametrize("ranks", [2, 8])
def test_equals_keep_equal_shares_through_noise_and_a_pause(ranks):
    balance, speeds = Balance(ranks), np.full(ranks, 2000.0)

    simulate(balance, speeds, 1000, noise=0.1)
    simulate(balance, speeds * ([0.01] + [1] * (ranks - 1)), 1)
    simulate(balance, speeds, 1000, noise=0.1, seed=1)

    assert balance.changes == 0


def test_shares_follow_speeds_as_they_change():
    balance = Balance(2)

    for speeds in ([2000, 1000], [500, 2000], [2000, 1700], [2000, 10], [2000, 2000]):
        seconds = simulate(balance, np.array(speeds), 300, noise=0.03)
        assert speeds[1] == 10 or seconds < 1.04 * 512 / sum(speeds)
    assert balance.weights == [0.5, 0.5]
    assert balance.changes < 12


def test_a_fixed_cost_of_each_step_is_allowed_for():
    fixed, speeds = np.array([0.05, 0.1]), np.array([2000, 1000])
    best = (512 + fixed @ speeds) / speeds.sum()

    assert simulate(Balance(2), speeds, 300, fixed=fixed) < 1.04 * best


@pytest.mark.parametrize(("script", "shares"), [("models.py", "5,1"), ("layers.py", "1,2,4")])
def test_fixed_shares_give_the_result_of_one_process(tmp_path, script, shares):
    cases, weights = LOPSIDED[script], [int(share) for share in shares.split(",")]
    plain = run_cases(script, tmp_path, None, cases)
    split = run_cases(script, tmp_path, len(weights), cases, ["--shares", shares])

    for name in cases:
        assert_same(split.value(name), plain.value(name), name)
    report = split.outcome.succeeded().report
    assert report["train_steps"]["single"] == report["share_changes"] == 0
    assert np.argsort(report["rows_per_rank"]).tolist() == np.argsort(weights).tolist()


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Trains with busy processes on rank 1's core. Plainly, it has none.

    Each has a session of its own. Linux divides a core among sessions first, so in rank 0's
    session they would take their time from rank 0.
    """
    script = launching.write(
        tmp_path_factory.mktemp("crowded") / "train.py",
        """
        import json, os, subprocess, sys
        import numpy as np, tensorflow as tf
        from din_parallel.runtime.tuning import share_of_cores, siblings_together

        random = np.random.RandomState(0)
        x = y = tf.placeholder(tf.float32, [None, 512])
        for _ in range(4):
            y = tf.tanh(y @ tf.Variable(random.normal(0, 0.04, (512, 512)).astype("f")))
        loss = tf.reduce_mean(tf.square(y - x))
        update = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
        rows = random.normal(size=(1536, 512)).astype("f")
        cores = share_of_cores(siblings_together(os.sched_getaffinity(0)), 1, 2)
        crowd = []
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            losses = [session.run([update, loss], {x: rows})[1]]
            for core in [*cores] * 4 * len(sys.argv[1:]):
                busy = ["sh", "-c", "while kill -0 $PPID; do :; done"]
                crowd.append(subprocess.Popen(busy, start_new_session=True))
                os.sched_setaffinity(crowd[-1].pid, {core})
            losses += [session.run([update, loss], {x: rows})[1] for _ in range(20)]
        for process in crowd:
            process.kill()
        print(json.dumps([float(loss) for loss in losses]))
        """,
    )
    return script, launching.plain(script).json()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank needs a core")
@pytest.mark.parametrize("options", [[], ["--shares=equal"]])
def test_a_rank_on_a_crowded_core_gets_fewer_rows_unless_that_is_turned_off(crowded, options):
    script, expected = crowded
    outcome = launching.run(script, "crowded", options=options)

    assert_same(outcome.json(), expected)
    first, second = outcome.report["rows_per_rank"]
    assert first == second if options else first > second
    assert ("Shares followed the ranks' speeds" in outcome.stderr) == (not options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--shares=2,0", "a positive number for each rank"),
        ("--shares=1,nan", "a positive number for each rank"),
        ("--shares=2:1", "such as 2,1"),
        ("--shares=3,2,1", "is for 3 rank(s), but there are 2"),
        ("--mode=replicate --shares=2,1", "needs split mode or --merge-every"),
        ("--mode=replicate --merge-every=2 --shares=3,2", "a multiple of the least"),
        ("--mode=replicate --merge-every=2 --shares=1,1,1", "is for 3 rank(s), but there are 2"),
        ("--mode=replicate --merge-every=2 --compression=fp16", "none to compress"),
        ("--mode=replicate --merge-every=0", "1 or more"),
        ("--merge-every=2", "needs --mode replicate"),
    ],
)
def test_wrong_options_are_named_before_the_script_starts(tmp_path, options, cause):
    script = launching.write(tmp_path / "train.py", "print('started')")
    outcome = launching.run(script, options=options.split())

    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr.count(cause) == 1

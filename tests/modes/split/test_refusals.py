"""A training step that cannot be split stops the run, unless the user lets it run on rank 0."""

import launching
import pytest
from conformance import SCRIPTS, assert_same, case_names, run_cases

REGRESSION = """
import numpy as np
import tensorflow as tf

x = tf.placeholder(tf.float32, [None, 2])
w = tf.Variable([[1.0], [2.0]])
out = tf.matmul(x, w)
{}
step = tf.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_mean(tf.square(out)))
with tf.Session() as session:
    session.run(w.initializer)
    for number in range(5):
        try:
            session.run(step, {{x: np.arange(16).reshape(8, 2) / 10}})
        except Exception:
            pass
        print("finished step", number, session.run(w).tolist())
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("obstacles")
    return [
        run_cases("obstacles.py", directory, ranks, options=["--unsplittable=single"])
        for ranks in (2, None)
    ]


def test_refusal_names_the_op_the_line_and_the_way_forward(tmp_path):
    line = 'out *= tf.py_func(np.max, [w.assign(w / 2)], tf.float32, name="peak")'
    script = launching.write(tmp_path / "train.py", REGRESSION.format(line))

    outcome = launching.run(script)

    assert (outcome.status, outcome.stdout) == (3, "")
    assert "PyFunc op 'peak' calls Python code" in outcome.stderr
    assert f"{script}:7: {line}" in outcome.stderr
    assert outcome.stderr.count("--unsplittable=single") == 1
    assert "Traceback" not in outcome.stderr
    assert outcome.report["train_steps"] == {"split": 0, "single": 0}


def test_a_plan_that_computes_something_else_never_trains(tmp_path):
    sabotage = launching.wrong_sums(1.01)
    broken = launching.write(tmp_path / "broken.py", REGRESSION.format(sabotage))
    sound = launching.write(tmp_path / "sound.py", REGRESSION.format(""))

    outcome = launching.run(broken)

    assert outcome.status == 3
    assert "gives another result when split (relative difference 0.01)" in outcome.stderr
    # The steps before the third failure ran on rank 0.
    assert outcome.report["train_steps"] == {"split": 0, "single": 2}
    assert outcome.stdout.splitlines() == launching.plain(sound).stdout.splitlines()[:2]


def test_a_plan_that_always_just_misses_is_refused_later_and_never_trains(forked, tmp_path):
    source = REGRESSION.format(launching.wrong_sums(1.003)).replace("range(5)", "range(20)")
    broken = launching.write(tmp_path / "broken.py", source)

    outcome = launching.run_forked(forked, broken)

    assert outcome.status == 3
    assert outcome.report["train_steps"] == {"split": 0, "single": 11}


@pytest.mark.parametrize("name", case_names("obstacles.py"))
def test_on_rank_0_the_result_is_that_of_one_process(results, name):
    single, plain = results
    assert_same(single.value(name), plain.value(name))


def test_each_kind_of_step_warns_once(results):
    outcome = results[0].outcome.succeeded()

    assert outcome.report["train_steps"] == {"split": 105, "single": 206}
    assert outcome.stderr.count("warning: a training step runs on rank 0 alone") == 5
    for reason in (
        "op 'scale' calls Python",
        "is run by partial_run",
        "op 'first' needs all the rows",
        "2 ranks gain at most 1.",
    ):
        assert outcome.stderr.count(reason) == 1
    assert outcome.stderr.count("depends on no batch") == 2
    assert outcome.stderr.count("ranks gain at most") == 1
    assert 0 < outcome.report["divided_share"] < 105 / 311
    assert str(SCRIPTS / "obstacles.py") in outcome.stderr

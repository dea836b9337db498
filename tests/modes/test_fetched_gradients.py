"""A run that fetches a batch's gradients is a training step, though Python makes the update."""

import launching
import pytest
from benching import timed
from conformance import assert_same

from din_parallel.bench import contenders
from din_parallel.launch.hosts import Host

POLICY = """
import json
import numpy as np
import tensorflow as tf

random = np.random.RandomState(0)
seen = tf.placeholder(tf.float32, [None, 20])
start = [tf.Variable(random.normal(0, 0.2, shape).astype("f")) for shape in ([20, 40], [40, 3])]
scores = tf.matmul(tf.tanh(tf.matmul({rows}, start[0])), start[1])
loss = tf.reduce_mean(tf.square(scores - 1))
flat = tf.concat([tf.reshape(g, [-1]) for g in tf.gradients(loss, start)], 0)
norm = tf.norm(flat)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(8):
        batch = random.normal(size=(10, 20))
        for row in batch[:2]:
            session.run(scores, {{seen: [row]}})
            session.run(flat, {{seen: [row]}})
        session.run(norm, {{seen: batch}})
        changes = np.split(session.run(flat, {{seen: batch}}), [800])
        for weights, change in zip(start, changes):
            weights.load(session.run(weights) - 0.1 * change.reshape(weights.shape), session)
    print(json.dumps(session.run(start[1]).tolist()))
"""
WIRED = "tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices({}).batch(4)).get_next()"


@pytest.fixture
def write(tmp_path):
    return lambda rows="seen": launching.write(tmp_path / "train.py", POLICY.format(rows=rows))


def test_the_report_counts_batches_but_neither_rows_nor_norms(forked, write):
    script = write()

    outcome, plain = launching.run_forked(forked, script), forked("run", "--plain", script)

    assert outcome.succeeded().report["train_steps"] == {"split": 8, "single": 0}
    assert outcome.report["rows_per_rank"] == [40, 40]
    assert outcome.report["divided_share"] > 0.7
    assert_same(outcome.json(), plain.json())


def test_single_rows_stay_on_rank_0_while_the_steps_start_on_all(forked, write):
    report = launching.run_forked(forked, write(), options=["--shares=auto"]).succeeded().report

    assert sum(report["train_steps"].values()) == 8
    assert report["train_steps"]["split"] >= 4
    assert report["other_runs"]["split"] == 0


def test_verify_compares_them(forked, write):
    script = write()
    passed = forked("verify", script, ranks=2)
    script.write_text(f"{launching.wrong_sums(1.5)}\n{script.read_text()}")
    failed = forked("verify", script, ranks=2)

    assert "PASSED: 8 of 8 training steps" in passed.succeeded().stdout
    assert failed.status == 1
    assert "FAILED: in step 1" in failed.stdout


def test_explain_describes_them(forked, write):
    assert "The first training step has 10 rows" in forked("explain", write()).succeeded().stdout


def test_bench_times_them(write, tmp_path):
    contender = contenders.of_script("x", "split", [str(write())], [Host("localhost", 2)], 2)

    steps = timed(tmp_path, contender).steps

    assert [step.rows for step in steps] == [10] * 4
    assert all(step.loss > 0 for step in steps)


def test_one_that_cannot_be_split_does_not_stop_the_script(forked, write):
    script = write("tf.py_func(lambda h: -h, [seen @ start[0][:, :20]], tf.float32)")

    outcome = launching.run_forked(forked, script).succeeded()

    assert outcome.report["train_steps"] == {"split": 0, "single": 8}
    assert outcome.stderr.count("a run that fetches gradients stays on rank 0") == 1


def test_replicas_verify_those_of_wired_input(forked, write):
    script = write(WIRED.format("random.normal(size=(400, 20)).astype('f')"))
    script.write_text(script.read_text().replace("{seen: [row]}", "").replace("{seen: batch}", ""))

    outcome = forked("verify", "--mode=replicate", "--steps=5", script, ranks=2)

    assert "PASSED: 5 of 5 training steps" in outcome.succeeded().stdout


def test_checkpoints_say_at_the_first_update_that_they_leave_it_out(forked, write, tmp_path):
    script = write()
    script.write_text(script.read_text().replace("range(8)", "range(1)"))

    outcome = launching.run_forked(forked, script, options=[f"--checkpoint-dir={tmp_path}/saved"])

    assert outcome.succeeded().stderr.count("saves nothing of such steps") == 1
    assert "no optimizer applied the gradients" in outcome.stderr

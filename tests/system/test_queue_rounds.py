"""`din-parallel queue` through many kills, and through a real sweep."""

import subprocess

import launching
import pytest
from queueing import BOTH, NEEDS_TWO_CORES, events, prepare, wait_for_events

pytestmark = NEEDS_TWO_CORES


def test_queue_that_is_killed_again_and_again_runs_each_slice_once(tmp_path):
    work = "echo $1 begin >>events; sleep 0.2; echo $1 end >>events"
    command = [*prepare(tmp_path, work, *({"name": name, "slices": 4} for name in "abc")), BOTH]
    for count in (1, 4, 7, 12, 15):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as doomed:
            try:
                wait_for_events(tmp_path, count)
            finally:
                doomed.kill()

    launching.execute(command).succeeded()

    for name in "abc":
        assert [what for job, what in events(tmp_path) if job == name] == ["begin", "end"] * 4
    running = 0
    for _, what in events(tmp_path):
        running += 1 if what == "begin" else -1
        assert running <= 2


def test_sweep_goes_on_from_checkpoints_ends_at_max_steps_and_is_ranked(tmp_path):
    launching.write(
        tmp_path / "train.py",
        """
        import sys
        import tensorflow as tf

        def model(features, mode):
            loss = tf.square(tf.Variable(1.0) * features)
            train = tf.train.GradientDescentOptimizer(float(sys.argv[1])).minimize(
                loss, tf.train.get_global_step()
            )
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

        estimator = tf.estimator.Estimator(model, sys.argv[2])
        done = estimator.get_variable_value("global_step") if estimator.latest_checkpoint() else 0
        estimator.train(lambda: tf.constant(1.0), max_steps=min(int(done) + 1, 2))
        estimator.evaluate(lambda: tf.constant(1.0), steps=1)

        # The writer names the plugin with the first value only.
        with tf.Graph().as_default(), tf.summary.FileWriter(sys.argv[2] + "/own") as writer:
            for score in (1.0, 2.0):
                summary = tf.Summary()
                value = summary.value.add(tag="score", tensor=tf.make_tensor_proto(score))
                value.metadata.plugin_data.plugin_name = "scalars"
                writer.add_summary(summary)
        """,
    )
    words = ["din-parallel", "run", "--checkpoint-dir", "{dir}", "train.py", "{lr}", "{dir}"]
    command = prepare(
        tmp_path, "", {"name": "lr{lr}", "command": words, "grid": {"lr": [0.1, 0.25]}, "slices": 9}
    )

    outcome = launching.execute([*command, BOTH]).succeeded()
    status = launching.execute([*command[:-1], "status", "--sort=eval/loss", command[-1]])

    assert outcome.stdout.count("slice 3 trained no step") == 2
    header, _, *rows = (line.split() for line in status.succeeded().stdout.splitlines()[:4])
    found = [(row[0], row[2], float(row[header.index("eval/loss")])) for row in rows]
    assert found == [("lr0.25", "2/9", 0.5**4), ("lr0.1", "2/9", pytest.approx(0.8**4, 1e-4))]
    assert [row[header.index("own/score")] for row in rows] == ["2", "2"]

"""`bench` over two hosts, behind a fake ssh."""

import json

import launching
import other_hosts
from launching import DIN_PARALLEL, write
from other_hosts import OTHER

cluster = other_hosts.cluster


def test_bench_spans_hosts_and_runs_its_baselines_on_the_first(tmp_path, cluster):
    script = write(
        tmp_path / "where.py",
        """
        import os, sys
        import tensorflow as tf
        open(sys.argv[1] + "/host", "w").write(os.environ["LOGGED_IN_TO"])
        x = tf.placeholder(tf.float32, [None, 1])
        train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.matmul(x, tf.Variable([[1.0]])))
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        while True:
            session.run(train, {x: [[1.0]] * 4})
        """,
    )
    options = ["-H", f"{OTHER},localhost", "--steps=3", "--repeats=1", "--out", tmp_path / "out"]

    launching.execute([*DIN_PARALLEL, "bench", *options, script, "{out}"], env=cluster).succeeded()

    runs = json.loads((tmp_path / "out" / "results.json").read_text())["runs"]
    assert [(run["ranks"], run["global_batch"]) for run in runs] == [(1, 4), (1, 4), (2, 4)]
    assert [path.read_text() for path in (tmp_path / "out").rglob("host")] == [OTHER] * 3

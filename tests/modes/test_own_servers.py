"""Servers in the script's process, distribution strategies, and clusters, which are refused."""

import functools

import launching
import pytest
from conformance import assert_same, case_names, marked, run_cases
from replicas import run_replicas, selected

SCRIPT = "own_servers.py"
CASES = case_names(SCRIPT)
WITHOUT_STEPS = {
    "state_that_outlives_its_graph",
    "table_that_another_session_has_filled",
    "threads_with_a_session_each",
}
NAMES = marked(CASES, ["mirrored_estimator", "sessions_in_turn"])
CLUSTER = """
import numpy as np
import tensorflow as tf

cluster = dict(ps=["{host}:1"], worker=["localhost:2"])
{lines}
print("goes on")
"""


@pytest.fixture(scope="module")
def plain(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    return run_replicas(SCRIPT, directory, None, {"BATCH": 12}, selected(request, CASES))[0]


@pytest.fixture(scope="module")
def split(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    launch = functools.partial(launching.run, cwd=directory)
    cases = selected(request, CASES)
    return run_cases(SCRIPT, directory, 2, cases, launch=launch, env={"BATCH": 12})


@pytest.fixture(scope="module")
def replicas(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    return run_replicas(SCRIPT, directory, 2, {"BATCH": 6}, selected(request, CASES))


def assert_as_plain(ours, plain, name):
    counts = ours.cases[name]
    assert_same(ours.value(name), plain.value(name))
    if name not in WITHOUT_STEPS:
        assert (counts["split"], counts["single"]) == (50, 0)
        assert counts["share"] > 0.7


@pytest.mark.parametrize("name", NAMES)
def test_split_mode_gives_the_result_of_one_process(split, plain, name):
    assert_as_plain(split, plain, name)


@pytest.mark.parametrize("name", NAMES)
def test_replicas_give_that_of_twice_the_batch(replicas, plain, name):
    for replica in replicas:
        assert_as_plain(replica, plain, name)


@pytest.mark.parametrize(
    "mode, host, lines, problem",
    [
        ("split", "localhost", "tf.train.Server(cluster, 'ps').join()", "only serves other"),
        (
            "replicate",
            "localhost",
            "tf.Session(tf.train.Server(cluster, 'worker').target)",
            "/job:ps/task:0 at localhost:1 is another process",
        ),
        (
            "split",
            "ps.invalid",
            "tf.train.Server(cluster, 'worker')",
            "/job:ps/task:0 at ps.invalid:1 is another process",
        ),
        (
            "split",
            "",
            "tf.Session('grpc://localhost:1')",
            "grpc://localhost:1, which is not in its",
        ),
    ],
)
def test_a_cluster_is_refused_at_once(forked, tmp_path, mode, host, lines, problem):
    script = launching.write(tmp_path / "train.py", CLUSTER.format(host=host, lines=lines))

    outcome = forked("run", f"--mode={mode}", script, ranks=2)

    assert (outcome.status, outcome.stdout) == (3, "")
    assert problem in outcome.stderr
    assert "a cluster of one task and no `ps` job" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_a_queue_that_two_sessions_share_is_refused(forked, tmp_path):
    script = launching.write(
        tmp_path / "train.py",
        """
        import tensorflow as tf

        target = tf.train.Server.create_local_server().target
        queue = tf.FIFOQueue(1, tf.int32, shared_name="work", name="jobs")
        tf.Session(target).run(queue.enqueue(1))
        tf.Session(target).run(queue.dequeue())
        """,
    )

    outcome = forked("run", script, ranks=2)

    assert outcome.status == 3
    assert "share the queue 'jobs'" in outcome.stderr


def test_an_iterator_that_two_sessions_share_is_refused(forked, tmp_path):
    script = launching.write(
        tmp_path / "train.py",
        """
        import tensorflow as tf

        target = tf.train.Server.create_local_server().target
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(9), "rows")
        first, second, row = tf.Session(target), tf.Session(target), iterator.get_next()
        for session in (first, second):
            session.run(iterator.initializer)
            print(session.run(row), flush=True)
        first.run(row)
        """,
    )

    outcome = forked("run", script, ranks=2)

    assert (outcome.status, outcome.stdout.split()) == (3, ["0", "0"])
    assert "share the iterator" in outcome.stderr


def test_replicas_refuse_an_optimizer_that_synchronises_workers(forked, tmp_path):
    script = launching.write(
        tmp_path / "train.py",
        """
        import tensorflow as tf

        target = tf.train.Server.create_local_server().target
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(0.1), 1, 1)
        update = optimizer.minimize(tf.Variable(1.0) ** 2, tf.train.get_or_create_global_step())
        hooks = [optimizer.make_session_run_hook(True)]
        with tf.train.MonitoredTrainingSession(target, hooks=hooks) as session:
            session.run(update)
        """,
    )

    outcome = forked("run", "--mode=replicate", script, ranks=2)

    assert outcome.status == 3
    assert "as in SyncReplicasOptimizer" in outcome.stderr


def test_replicas_refuse_a_strategy_with_several_devices(forked, tmp_path):
    script = launching.write(
        tmp_path / "train.py",
        """
        import tensorflow as tf

        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
        iterator = strategy.make_input_fn_iterator(lambda _: tf.data.Dataset.range(8).batch(2))
        rows = strategy.experimental_local_results(iterator.get_next())[0]
        loss = tf.reduce_mean(tf.Variable(1.0) * tf.cast(rows, tf.float32))
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run([iterator.initialize(), tf.global_variables_initializer()])
            session.run(update)
        """,
    )

    outcome = forked("run", "--mode=replicate", script, ranks=2)

    assert outcome.status == 3
    assert "a distribution strategy that has several devices" in outcome.stderr

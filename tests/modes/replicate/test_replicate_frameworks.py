"""MonitoredTrainingSession, Estimator and Keras scripts on replicas, against one process."""

import csv
import pickle
import re
from pathlib import Path
from typing import List, NamedTuple

import launching
import numpy as np
import pytest
from conformance import SCRIPTS, Results, assert_same, case_names
from launching import HAS_ESTIMATOR

SCRIPT = "replicated_frameworks.py"
BATCH, TIMEOUT = 12, 600
CASES = [name for name in case_names(SCRIPT) if HAS_ESTIMATOR or "estimator" not in name]
# Their results depend on the clock.
TIMED = ["timers", "supervisor", "estimator_stops_early"]
EXACT = [name for name in CASES if name not in TIMED]
ON_ONE_HOST = [
    name
    for name in (
        "monitored_session_resumes",
        "estimator_evaluates_and_exports",
        "keras_whole_passes",
    )
    if name in CASES
]


class Job(NamedTuple):
    outcome: launching.Outcome
    ranks: List[Results]
    # The hosts' directories, the fullest first.
    hosts: List[Path]


def launch(directory, ranks, host, cases):
    command = [SCRIPTS / SCRIPT, directory / "PID.pickle", *cases]
    how = {"env": {"BATCH": BATCH // ranks, "HOST": directory / host}, "timeout": TIMEOUT}
    if ranks == 1:
        how["env"]["BASELINE"] = 1
        outcome = launching.plain(*command, **how)
    else:
        outcome = launching.replicate(*command, ranks=ranks, **how)
    results = [Results(outcome, pickle.loads(p.read_bytes())) for p in directory.glob("*.pickle")]
    assert len(results) == ranks, outcome.stderr
    hosts = sorted(filter(Path.is_dir, directory.iterdir()), key=lambda host: -len(files(host)))
    return Job(outcome, results, hosts)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("plain"), 1, "host", EXACT)


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("two_hosts"), 2, "PID", CASES)


@pytest.fixture(scope="module")
def one_host(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("one_host"), 3, "host", ON_ONE_HOST)


@pytest.fixture(params=["two_hosts", "one_host"])
def job_and_cases(request):
    cases = {"two_hosts": EXACT, "one_host": ON_ONE_HOST}[request.param]
    return request.getfixturevalue(request.param), cases


def files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def events(directory):
    """For each tag and step: the scalar, or the count and sum of the histogram."""
    import tensorflow.compat.v1 as tf

    found = {}
    for path in directory.rglob("events.out.*"):
        for event in tf.train.summary_iterator(str(path)):
            for value in event.summary.value:
                if not value.tag.endswith("/sec"):
                    key = f"{path.parent.relative_to(directory)} {value.tag} {event.step}"
                    numbers = [value.simple_value, value.histo.num, value.histo.sum]
                    found.setdefault(key, []).append(numbers)
    return {key: sorted(values) for key, values in found.items()}


@pytest.mark.parametrize("name", EXACT)
def test_every_rank_equals_one_process_though_only_the_first_has_files(name, two_hosts, plain):
    for rank in two_hosts.ranks:
        assert_same(rank.value(name), plain.ranks[0].value(name))


@pytest.mark.parametrize("name", ON_ONE_HOST)
def test_three_ranks_in_one_directory_equal_one_process(name, one_host, plain):
    for rank in one_host.ranks:
        assert_same(rank.value(name), plain.ranks[0].value(name))


def test_the_ranks_shared_the_rows_with_no_warning(job_and_cases):
    outcome = job_and_cases[0].outcome.succeeded()

    assert "din-parallel: warning" not in outcome.stderr
    assert outcome.report["train_steps"]["single"] == 0
    assert outcome.report["dropped_rows"] == 0
    assert min(outcome.report["rows_per_rank"]) > 0


def test_timers_fire_at_the_same_steps_on_all_ranks(two_hosts):
    first, second = (rank.value("timers") for rank in two_hosts.ranks)

    assert first == second
    assert all(len(steps) > 2 for steps in first.values())


def test_a_supervisors_threads_hold_nobody_up(two_hosts):
    assert_same(*(rank.value("supervisor") for rank in two_hosts.ranks))


@pytest.mark.skipif(not HAS_ESTIMATOR, reason="stack: this TensorFlow has no Estimator")
def test_all_ranks_stop_early_together(two_hosts):
    first, second = (rank.value("estimator_stops_early") for rank in two_hosts.ranks)

    assert_same(first, second)
    assert 5 <= first[0]["global_step"] < 2000
    assert first[0]["rows"] == 79


def test_the_second_host_writes_nothing(two_hosts):
    assert files(two_hosts.hosts[1]) == []


def test_the_files_are_those_of_one_process(job_and_cases, plain):
    job, cases = job_and_cases

    def names(directory):
        relative = (str(path.relative_to(directory)) for path in files(directory))
        return sorted(re.sub(r"tfevents.*|\d{10}|profile/[^/]*", "", name) for name in relative)

    for name in cases:
        assert names(job.hosts[0] / name) == names(plain.hosts[0] / name)
    for path in files(job.hosts[0]):
        # A profile shows the step as it ran.
        if "profile" not in str(path.relative_to(job.hosts[0])):
            assert not re.search(rb"Horovod|din_parallel_", path.read_bytes()), path


def test_events_and_logs_hold_values_for_the_whole_job(job_and_cases, plain):
    job, cases = job_and_cases

    def log(host):
        with (host / "keras_whole_passes/log.csv").open() as file:
            header, *rows = csv.reader(file)
        return header, np.array(rows, float)

    assert events(job.hosts[0] / "monitored_session_resumes")
    for name in cases:
        assert_same(events(job.hosts[0] / name), events(plain.hosts[0] / name), name)
    assert_same(log(job.hosts[0]), log(plain.hosts[0]))


def test_outputs_load_without_horovod(two_hosts, plain, tmp_path):
    script = launching.write(
        tmp_path / "load.py",
        """
        import json, os, pathlib, sys
        sys.modules["horovod"] = sys.modules["din_parallel"] = None
        os.environ["TF_USE_LEGACY_KERAS"] = str(int(sys.argv[1] == "False"))
        import tensorflow.compat.v1 as tf

        def load(path):
            with tf.Session(graph=tf.Graph()) as session:
                if path.suffix == ".h5":
                    return tf.keras.models.load_model(str(path)).get_weights()
                if path.suffix == ".meta":
                    tf.train.import_meta_graph(str(path)).restore(session, str(path)[:-5])
                else:
                    tf.saved_model.load(session, ["serve"], str(path.parent))
                return session.run(tf.global_variables())

        def load_all(host):
            patterns = ["*/best.h5", "monitored*/*/*-20.meta", "estimator*/**/saved_model.pb"]
            paths = (p for pattern in patterns for p in sorted(pathlib.Path(host).glob(pattern)))
            return [[value.tolist() for value in load(path)] for path in paths]

        print(json.dumps([load_all(host) for host in sys.argv[2:]]))
        """,
    )

    ours, theirs = launching.python(
        script, HAS_ESTIMATOR, two_hosts.hosts[0], plain.hosts[0]
    ).json()

    assert len(ours) == (6 if HAS_ESTIMATOR else 2)
    assert_same(ours, theirs)


def test_input_that_cannot_be_sharded_is_refused(tmp_path):
    script = launching.write(
        tmp_path / "arrays.py",
        """
        import numpy as np
        import tensorflow as tf

        model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[3])])
        model.compile("sgd", "mse")
        model.fit(np.random.rand(40, 3), np.random.rand(40), batch_size=8)
        print("trained")
        """,
    )

    outcome = launching.replicate(script)

    assert outcome.status == 3, outcome.stderr
    assert "trained" not in outcome.stdout
    for words in ("gets its batches from Python", "split mode", "adapter API"):
        assert outcome.stderr.count(words) == 1


def test_training_from_a_restored_position_is_refused(tmp_path):
    script = launching.write(
        tmp_path / "position.py",
        """
        import tensorflow as tf

        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(99).batch(4))
        loss = tf.reduce_mean(tf.Variable(1.0) * tf.cast(iterator.get_next(), tf.float32))
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        position = tf.data.experimental.make_saveable_from_iterator(iterator)
        saver = tf.train.Saver([position, *tf.global_variables()])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(iterator.get_next())
            saver.restore(session, saver.save(session, "./model"))
            session.run(update)
        """,
    )

    outcome = launching.replicate(script, cwd=tmp_path)

    assert outcome.status == 3, outcome.stderr
    assert "after restoring its position" in outcome.stderr

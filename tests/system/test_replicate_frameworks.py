"""MonitoredTrainingSession, Estimator and Keras scripts on replicas, against one process."""

import csv
import re
from pathlib import Path
from typing import List, NamedTuple

import launching
import numpy as np
import pytest
from conformance import Results, assert_same, case_names, marked
from replicas import run_replicas, selected

SCRIPT = "replicated_frameworks.py"
BATCH = 12
CASES = case_names(SCRIPT)
# Their results depend on the clock.
TIMED = ["timers", "supervisor", "estimator_stops_early"]
EXACT = [name for name in CASES if name not in TIMED]
ON_ONE_HOST = ["monitored_session_resumes", "estimator_evaluates_and_exports", "keras_whole_passes"]
ON_EVERY_STACK = {"estimator_resumes", "keras_whole_passes", "monitored_session_resumes"}


class Job(NamedTuple):
    ranks: List[Results]
    directory: Path


@pytest.fixture(scope="module")
def plain(request, tmp_path_factory):
    directory, env = tmp_path_factory.mktemp("plain"), {"BATCH": BATCH, "BASELINE": 1}
    return Job(run_replicas(SCRIPT, directory, None, env, selected(request, EXACT)), directory)


@pytest.fixture(scope="module")
def job(request, tmp_path_factory):
    directory, cases = tmp_path_factory.mktemp("job"), selected(request, CASES)
    cases += [f"{name}@shared" for name in ON_ONE_HOST if name in cases]
    return Job(run_replicas(SCRIPT, directory, 2, {"BATCH": BATCH // 2}, cases), directory)


@pytest.fixture(params=["rank0", "shared"])
def host_and_cases(request, job):
    return job.directory / request.param, {"rank0": EXACT, "shared": ON_ONE_HOST}[request.param]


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


@pytest.mark.parametrize("name", marked(EXACT, ON_EVERY_STACK))
def test_every_rank_equals_one_process_though_only_the_first_has_files(name, job, plain):
    for rank in job.ranks:
        assert_same(rank.value(name), plain.ranks[0].value(name))


@pytest.mark.parametrize("name", ON_ONE_HOST)
def test_ranks_in_one_directory_equal_one_process(name, job, plain):
    for rank in job.ranks:
        assert_same(rank.value(f"{name}@shared"), plain.ranks[0].value(name))


def test_the_ranks_shared_the_rows_with_no_warning(job):
    outcome = job.ranks[0].outcome.succeeded()

    assert "din-parallel: warning" not in outcome.stderr
    assert outcome.report["train_steps"]["single"] == 0
    assert outcome.report["dropped_rows"] == 0
    assert min(outcome.report["rows_per_rank"]) > 0


def test_timers_fire_at_the_same_steps_on_all_ranks(job):
    first, second = (rank.value("timers") for rank in job.ranks)

    assert first == second
    assert all(len(steps) > 2 for steps in first.values())


def test_a_supervisors_threads_hold_nobody_up(job):
    assert_same(*(rank.value("supervisor") for rank in job.ranks))


def test_all_ranks_stop_early_together(job):
    first, second = (rank.value("estimator_stops_early") for rank in job.ranks)

    assert_same(first, second)
    assert 5 <= first[0]["global_step"] < 2000
    assert first[0]["rows"] == 79


def test_the_second_host_writes_nothing(job):
    assert (job.directory / "rank1").is_dir() and files(job.directory / "rank1") == []


def test_the_files_are_those_of_one_process(host_and_cases, plain):
    host, cases = host_and_cases

    def names(directory):
        relative = (str(path.relative_to(directory)) for path in files(directory))
        return sorted(re.sub(r"tfevents.*|\d{10}|profile/[^/]*", "", name) for name in relative)

    for name in cases:
        assert names(host / name) == names(plain.directory / "rank0" / name)
    for path in files(host):
        # A profile shows the step as it ran.
        if "profile" not in str(path.relative_to(host)):
            assert not re.search(rb"Horovod|din_parallel_", path.read_bytes()), path


def test_events_and_logs_hold_values_for_the_whole_job(host_and_cases, plain):
    host, cases = host_and_cases

    def log(directory):
        with (directory / "keras_whole_passes/log.csv").open() as file:
            header, *rows = csv.reader(file)
        return header, np.array(rows, float)

    assert events(host / "monitored_session_resumes")
    for name in cases:
        assert_same(events(host / name), events(plain.directory / "rank0" / name), name)
    assert_same(log(host), log(plain.directory / "rank0"))


def test_outputs_load_without_horovod(job, plain, tmp_path):
    script = launching.write(
        tmp_path / "load.py",
        """
        import importlib.util, json, os, pathlib, sys
        sys.modules["horovod"] = sys.modules["din_parallel"] = None
        os.environ["TF_USE_LEGACY_KERAS"] = str(int(bool(importlib.util.find_spec("tf_keras"))))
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

        print(json.dumps([load_all(host) for host in sys.argv[1:]]))
        """,
    )

    ours, theirs = launching.python(
        script, job.directory / "rank0", plain.directory / "rank0"
    ).json()

    assert len(ours) == 6
    assert_same(ours, theirs)

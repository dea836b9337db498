"""A script that uses Horovod or MPI is alone in split mode, and a rank in replicate mode."""

import pickle
import sys

import launching
import pytest
from conformance import SCRIPTS, Results, assert_same, case_names, marked, run_cases
from replicas import run_replicas, selected

SCRIPT = "horovod_ports.py"
CASES = case_names(SCRIPT)
TRAINING = sorted({*CASES} - {"place", "unseeded_draw"})
OWN = "own_reductions.py"
ON_EVERY_STACK = ["draws_of_ops_that_are_built_later", "keras_callbacks"]
WITH_TF1_NAMES = """
import os, runpy, sys
from din_parallel.compat import tf1_names

tf1_names.install()
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ONE_WEIGHT = """
import json, numpy as np, tensorflow as tf
from mpi4py import MPI

world = MPI.COMM_WORLD
def loss_on(rows):
    batch = tf.data.make_one_shot_iterator(rows.batch(2).repeat()).get_next()
    return tf.reduce_mean((weight - tf.cast(batch, tf.float32)) ** 2)
def train(optimizer, steps=6, feeds=None):
    update = optimizer.minimize(loss)
    with tf.train.MonitoredSession() as session:
        for _ in range(steps):
            session.run(update, feeds)
        return float(session.run(weight))
weight, rows = tf.Variable(0.0), tf.data.Dataset.range(8)
loss, descent = loss_on(rows), tf.train.GradientDescentOptimizer(0.25)
"""
HOROVOD = "import horovod.tensorflow as hvd; hvd.init()\n"


@pytest.fixture(scope="module")
def plain(request, tmp_path_factory):
    return run_replicas(
        SCRIPT, tmp_path_factory.mktemp("plain"), None, {}, selected(request, CASES)
    )[0]


@pytest.fixture(scope="module")
def split(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")

    def launch(*arguments, **how):
        return launching.run(*arguments, cwd=directory, **how)

    return run_cases(SCRIPT, directory, 2, selected(request, CASES), launch=launch)


@pytest.fixture(scope="module")
def replicas(request, tmp_path_factory):
    cases = selected(request, CASES)
    return run_replicas(SCRIPT, tmp_path_factory.mktemp("replicas"), 2, {}, cases)


@pytest.mark.parametrize("name", marked(TRAINING, ON_EVERY_STACK))
def test_split_mode_gives_the_result_of_one_process(split, plain, name):
    counts = split.cases[name]

    assert_same(split.value(name), plain.value(name))
    assert counts["split"] > 0 == counts["single"]
    assert counts["share"] > 0.7


@pytest.mark.parametrize("name", marked(TRAINING, ON_EVERY_STACK))
def test_replicas_give_it_too(replicas, plain, name):
    for replica in replicas:
        assert_same(replica.value(name), plain.value(name))
        assert replica.cases[name]["single" if name.endswith("over_mpi") else "split"] > 0


def test_the_report_counts_the_work_before_a_reduction_as_divided(replicas):
    assert 0.7 < replicas[0].cases["wrapped_optimizer"]["share"] < 1


def test_the_world_that_the_script_sees(split, replicas):
    assert split.value("place") == [1, 1, 1, 1, 0, 0, 1, 0]
    for rank, replica in enumerate(replicas):
        assert replica.value("place") == [2, 2, 2, 1, rank, rank, 2, rank]


@pytest.fixture(scope="module")
def with_and_without_toolkit(request, tmp_path_factory):
    directory, cases = tmp_path_factory.mktemp("own"), selected(request, case_names(OWN))
    python = [sys.executable] if launching.ON_TF1 else [sys.executable, "-c", WITH_TF1_NAMES]
    command = [*launching.mpirun(2), *python, SCRIPTS / OWN, "mpirun-RANK", *cases]
    outcome = launching.execute(command, cwd=directory).succeeded()
    paths = sorted(directory.glob("mpirun-*"))
    expected = [Results(outcome, pickle.loads(path.read_bytes())) for path in paths]
    return run_replicas(OWN, directory, 2, {}, cases), expected


@pytest.mark.parametrize("name", case_names(OWN))
def test_each_replica_has_its_result_under_mpirun(with_and_without_toolkit, name):
    replicas, expected = with_and_without_toolkit

    for rank in range(2):
        assert_same(replicas[rank].value(name), expected[rank].value(name))


def test_unseeded_replicas_draw_their_own_numbers(replicas):
    assert len({replica.value("unseeded_draw") for replica in replicas}) == 2


def test_the_script_may_shut_horovod_and_mpi_down(split, replicas):
    for outcome in (split.outcome, replicas[0].outcome):
        assert outcome.succeeded().report["train_steps"]["split"] > 0


def test_a_script_with_only_mpi4py_knows_its_ranks(tmp_path):
    source = """
np.random.random(1000)
if world.rank == 0:
    size = world.size
size = world.bcast(size if world.rank == 0 else None)
(gradient,) = tf.gradients(loss_on(rows.shard(size, world.rank)), weight)
with tf.Session() as session:
    session.run(weight.initializer)
    own = [float(x) for x in (np.random.random(), *session.run([tf.random_normal([]), gradient]))]
    if world.rank == 0:
        tf.train.Saver().save(session, "./model")
    world.Barrier()
print(json.dumps(list(zip(*world.allgather(own)))))
"""
    script = launching.write(tmp_path / "train.py", ONE_WEIGHT + source)

    outcome = launching.run(script, options=["--mode=replicate"], cwd=tmp_path).succeeded()

    of_numpy, of_graph, gradients = outcome.json()
    assert len(set(of_numpy)) == len(set(of_graph)) == 2
    assert gradients == [-2, -4]
    assert (tmp_path / "model.index").exists()


@pytest.mark.parametrize(
    "source",
    [
        "world.rank; world.Barrier(); print(train(descent, 1))",
        HOROVOD + "print(train(hvd.DistributedOptimizer(descent), 1))",
        "world.size; import din_parallel; din_parallel.init()\n"
        "assert len(set(world.allgather(np.random.random()))) == 1\n"
        "print(train(din_parallel.DistributedOptimizer(descent), 1))",
    ],
    ids=["only its rank", "Horovod", "adapter"],
)
def test_a_pipeline_that_is_not_sharded_is_dealt(forked, tmp_path, source):
    script = launching.write(tmp_path / "train.py", ONE_WEIGHT + source)

    outcome = forked("run", "--mode=replicate", script, ranks=2).succeeded()

    assert outcome.json() == 0.75  # Half of the mean of the first four rows.


@pytest.mark.parametrize(
    "wrap, status, verdict",
    [
        ("hvd.DistributedOptimizer(descent)", 0, "PASSED: after 6 of 6"),
        ("descent", 1, "do not train one model"),
    ],
)
def test_verify_compares_the_weights_of_the_ranks(forked, tmp_path, wrap, status, verdict):
    source = f"loss += 0 * hvd.allreduce(loss)\ntrain({wrap})"
    script = launching.write(tmp_path / "train.py", ONE_WEIGHT + HOROVOD + source)

    outcome = forked("verify", "--mode=replicate", script, ranks=2)

    assert outcome.status == status
    assert verdict in outcome.stdout


@pytest.mark.parametrize(
    "option, source, problem",
    [
        ("", "import horovod.tensorflow as hvd; hvd.init([0])", "only some of the ranks"),
        ("", "last = train(descent); world.allreduce(last)", "only after the toolkit has averaged"),
        ("", HOROVOD + "train(descent)", "has reduced neither"),
        ("", "world.size; train(descent, 10**9)", "has reduced neither"),
        ("--accumulate=2", HOROVOD + "train(descent)", "does its own reducing"),
        (
            "",
            HOROVOD + "x = tf.placeholder(tf.float32, [None]); loss = tf.reduce_sum(weight * x)\n"
            "train(hvd.DistributedOptimizer(descent), feeds={x: np.arange(99)})",
            "identical batches",
        ),
        (
            "",
            HOROVOD + "import din_parallel; din_parallel.init()\n"
            "train(hvd.DistributedOptimizer(descent))",
            "with only one of the two",
        ),
    ],
    ids=["process set", "late", "apart", "apart for long", "option", "identical", "adapter"],
)
def test_what_replicas_cannot_do_is_refused(forked, tmp_path, option, source, problem):
    script = launching.write(tmp_path / "train.py", ONE_WEIGHT + source)

    outcome = forked("run", "--mode=replicate", *option.split(), script, ranks=2)

    assert outcome.status == 3
    assert problem in outcome.stderr

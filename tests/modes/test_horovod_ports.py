"""A script that uses Horovod or MPI is alone in split mode, and a rank in replicate mode."""

import launching
import pytest
from conformance import assert_same, case_names, marked, run_cases
from replicas import run_replicas, selected

SCRIPT = "horovod_ports.py"
CASES = case_names(SCRIPT)
TRAINING = sorted({*CASES} - {"place", "reductions_of_the_script", "unseeded_draw"})
ON_EVERY_STACK = ["draws_of_ops_that_are_built_later", "keras_callbacks"]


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
        assert replica.cases[name]["split"] > 0


def test_the_world_that_the_script_sees(split, replicas):
    assert split.value("place") == [1, 1, 1, 1, 0, 0, 1, 0]
    for rank, replica in enumerate(replicas):
        assert replica.value("place") == [2, 2, 2, 1, rank, rank, 2, rank]


def test_horovod_does_not_reduce_the_gradients_again(plain, replicas):
    assert plain.value("reductions_of_the_script") == [4, 4]
    assert replicas[0].value("reductions_of_the_script") == [0, 0]


def test_unseeded_replicas_draw_their_own_numbers(replicas):
    assert len({replica.value("unseeded_draw") for replica in replicas}) == 2


def test_the_script_may_shut_horovod_and_mpi_down(split, replicas):
    for outcome in (split.outcome, replicas[0].outcome):
        assert outcome.succeeded().report["train_steps"]["split"] > 0


@pytest.mark.parametrize(
    "line, problem",
    [
        ("hvd.init([0])", "gives Horovod only some of the ranks"),
        ("hvd.init(); hvd.allreduce(tf.ones(2), op=hvd.Adasum)", "combines its updates by Adasum"),
    ],
)
def test_what_replicas_cannot_do_is_refused(forked, tmp_path, line, problem):
    source = f"import tensorflow as tf, horovod.tensorflow as hvd\n{line}"
    script = launching.write(tmp_path / "train.py", source)

    outcome = forked("run", "--mode=replicate", script, ranks=2)

    assert outcome.status == 3
    assert f"the script {problem}" in outcome.stderr

"""legacy/din/train.py, unmodified, on replicas.

Its loss is a mean, so two batches in turn give what one batch of twice the size does.
"""

import re

import launching
import numpy as np
import pytest
from conformance import assert_same
from din_data import TRAIN, Trained, write_synthetic

# Each epoch is 24 steps of 12 rows and one of 7, which is uneven.
BATCH, TRAIN_ROWS, TEST_ROWS, EPOCHS = 12, 295, 46, 2
FLAGS = ["--eval_batch_size=22", f"--epochs={EPOCHS}", "--log_every=1", "--learning_rate=0.1"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data_dir = write_synthetic(tmp_path_factory.mktemp("data"), TRAIN_ROWS, TEST_ROWS)

    def train(ranks, *flags):
        model_dir = tmp_path_factory.mktemp("model")
        command = [TRAIN, f"--data_dir={data_dir}", f"--model_dir={model_dir}", *FLAGS, *flags]
        command.append(f"--batch_size={BATCH // ranks}")
        if ranks == 1:
            return Trained(launching.plain(*command), model_dir)
        return Trained(launching.replicate(*command, ranks=ranks), model_dir)

    return train


@pytest.fixture(scope="module")
def plain(train):
    trained = train(1, "--input=wired")
    trained.outcome.succeeded()
    return trained


@pytest.fixture(scope="module")
def replicated(train):
    trained = train(2, "--input=wired")
    assert trained.outcome.succeeded().report["world_size"] == 2
    return trained


def test_fifty_losses_and_the_aucs_are_those_of_one_process(replicated, plain):
    assert len(plain.printed(r"loss (\S+)")) == 50
    for pattern in (r"loss (\S+)", r"test AUC (\S+)", r"(\d+) rows in"):
        assert_same(replicated.printed(pattern), plain.printed(pattern))


def test_every_variable_is_that_of_one_process(replicated, plain):
    variables = replicated.variables()
    assert_same(variables, plain.variables())
    # It starts at zero, so this shows that the tolerance is small beside what was learned.
    assert np.abs(variables["item_b"]).max() > 0.01


def test_every_row_was_trained_on_once_an_epoch_with_no_warning(replicated):
    report = replicated.outcome.report
    assert report["mode"] == "replicate"
    assert report["rows_per_rank"] == [300, 290]
    assert (report["dropped_rows"], report["warnings"]) == (0, [])
    assert report["passes"] == EPOCHS
    assert "2 passes" in replicated.outcome.stderr


def test_outputs_have_one_writer_and_nothing_of_the_toolkit(replicated, plain):
    def files(trained):
        return [path for path in trained.model_dir.rglob("*") if path.is_file()]

    def names(trained):
        relative = (str(path.relative_to(trained.model_dir)) for path in files(trained))
        return sorted(re.sub(r"tfevents.*", "", name) for name in relative)

    assert names(replicated) == names(plain)
    for path in files(replicated):
        assert not re.search(rb"Horovod|din_parallel_", path.read_bytes()), path


def test_training_resumes(train, plain):
    flags = ["--input=wired", f"--restore={plain.model_dir}/final", "--max_steps=3"]
    ours, theirs = train(2, *flags, "--eval_every=2"), train(1, *flags)

    ours.outcome.succeeded()
    assert ours.variables()["global_step"] == 53
    assert re.search(r"step 52 .*\ntest AUC .*\nstep 53 ", ours.outcome.stdout)
    assert_same(ours.variables(), theirs.variables())


def test_fed_input_is_refused(train):
    outcome = train(2).outcome

    assert outcome.status == 3, outcome.stderr
    assert outcome.stderr.count("gets its batches from Python") == 1
    assert "split mode" in outcome.stderr
    assert "adapter API" in outcome.stderr

"""The main job: legacy/din/train.py, unmodified, on real ranks against one process."""

import functools
import re

import launching
import numpy as np
import pytest
from conformance import assert_same
from din_data import TRAIN, Trained, write_synthetic

# Each epoch is 24 batches of 11 rows and one of a single row, and so is not even for any ranks.
TRAIN_ROWS, TEST_ROWS, EPOCHS = 265, 46, 2
FLAGS = ["--batch_size=11", "--eval_batch_size=22", f"--epochs={EPOCHS}", "--log_every=1"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data_dir = write_synthetic(tmp_path_factory.mktemp("data"), TRAIN_ROWS, TEST_ROWS)

    def train(launch, *flags, **how):
        model_dir = tmp_path_factory.mktemp("model")
        places = [f"--data_dir={data_dir}", f"--model_dir={model_dir}", "--learning_rate=0.1"]
        return Trained(launch(TRAIN, *places, *FLAGS, *flags, **how).succeeded(), model_dir)

    return train


@pytest.fixture(scope="module")
def plain(train):
    return train(launching.plain)


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.every_stack), 3, 4])
def split(request, train, forked):
    ranks = request.param
    launch = launching.horovodrun if ranks == 2 else functools.partial(launching.run_forked, forked)
    trained = train(launch, ranks=ranks)
    assert trained.outcome.report["world_size"] == ranks
    return trained


def test_fifty_losses_and_the_aucs_are_those_of_one_process(split, plain):
    assert len(plain.printed(r"loss (\S+)")) == 50
    for pattern in (r"loss (\S+)", r"test AUC (\S+)"):
        assert_same(split.printed(pattern), plain.printed(pattern))


def test_every_variable_is_that_of_one_process(split, plain):
    variables = split.variables()
    assert_same(variables, plain.variables())
    # It starts at zero, so this shows that the tolerance is small beside what was learned.
    assert np.abs(variables["item_b"]).max() > 0.01


def test_training_and_evaluation_were_split(split):
    report = split.outcome.report
    by_rank = {2: [290, 240], 3: [194, 192, 144], 4: [146, 144, 144, 96]}
    assert report["mode"] == "split"
    assert report["train_steps"] == {"split": 50, "single": 0}
    assert report["other_runs"]["split"] == 3 * EPOCHS
    equal = by_rank[report["world_size"]]
    assert sum(report["rows_per_rank"]) == sum(equal)
    assert report["rows_per_rank"] == equal or report["share_changes"]
    assert split.outcome.stderr.count("50 of 50 training steps") == 1


def test_variables_are_sent_once_and_only_if_read(split, plain):
    variables = plain.variables()
    sent = split.outcome.report["variable_bytes_sent"]
    unread = {name for name in variables if re.match("user_emb_w|hist_bn|global_epoch", name)}
    assert sent == {name: variables[name].nbytes for name in set(variables) - unread}


def test_outputs_hold_nothing_of_the_toolkit(split, plain):
    def files(trained):
        paths = (path for path in trained.model_dir.rglob("*") if path.is_file())
        return {re.sub(r"tfevents.*", "", str(p.relative_to(trained.model_dir))): p for p in paths}

    assert files(split).keys() == files(plain).keys()
    for path in files(split).values():
        assert not re.search(rb"Horovod|din_parallel_\d", path.read_bytes()), path


@pytest.mark.every_stack
def test_saved_model_predicts_without_horovod_and_training_resumes(train, plain, forked, tmp_path):
    on_two_ranks = functools.partial(launching.run_forked, forked)
    alone = functools.partial(forked, "run", "--plain")
    resumed = [
        train(launch, f"--restore={plain.model_dir}/final", "--max_steps=3", *more)
        for launch, more in [(on_two_ranks, ["--eval_every=2"]), (alone, [])]
    ]
    script = launching.write(
        tmp_path / "serve.py",
        """
        import json, sys
        sys.modules["horovod"] = sys.modules["din_parallel"] = None
        import tensorflow.compat.v1 as tf

        def predict(directory):
            with tf.Session(graph=tf.Graph()) as session:
                tf.saved_model.loader.load(session, ["serve"], directory)
                feeds = {"candidates:0": [3], "histories:0": [[1, 2, 0]], "lengths:0": [2]}
                return session.run("scores:0", feeds).tolist()

        print(json.dumps([predict(directory) for directory in sys.argv[1:]]))
        """,
    )

    ours, theirs = launching.python(script, *(t.model_dir / "export" for t in resumed)).json()

    assert_same(ours, theirs)
    assert resumed[0].variables()["global_step"] == 53
    assert re.search(r"step 52 .*\ntest AUC .*\nstep 53 ", resumed[0].outcome.stdout)
    assert [len(trained.printed(r"test AUC (\S+)")) for trained in resumed] == [2, 1]
    assert_same(resumed[0].variables(), resumed[1].variables())

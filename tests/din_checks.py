"""What must hold when legacy/din/train.py, unmodified, is split over real ranks."""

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


class SplitDin:
    """A base for test classes. Their file has these fixtures, and `split`: a run on some ranks."""

    def test_fifty_losses_and_the_aucs_are_those_of_one_process(self, split, plain):
        assert len(plain.printed(r"loss (\S+)")) == 50
        for pattern in (r"loss (\S+)", r"test AUC (\S+)"):
            assert_same(split.printed(pattern), plain.printed(pattern))

    def test_every_variable_is_that_of_one_process(self, split, plain):
        variables = split.variables()
        assert_same(variables, plain.variables())
        # It starts at zero, so this shows that the tolerance is small beside what was learned.
        assert np.abs(variables["item_b"]).max() > 0.01

    def test_training_and_evaluation_were_split(self, split):
        report = split.outcome.report
        by_rank = {2: [290, 240], 3: [194, 192, 144], 4: [146, 144, 144, 96]}
        assert report["mode"] == "split"
        assert report["train_steps"] == {"split": 50, "single": 0}
        assert report["other_runs"]["split"] == 3 * EPOCHS
        equal = by_rank[report["world_size"]]
        assert sum(report["rows_per_rank"]) == sum(equal)
        assert report["rows_per_rank"] == equal or report["share_changes"]
        assert split.outcome.stderr.count("50 of 50 training steps") == 1

    def test_variables_are_sent_once_and_only_if_read(self, split, plain):
        variables = plain.variables()
        sent = split.outcome.report["variable_bytes_sent"]
        unread = {name for name in variables if re.match("user_emb_w|hist_bn|global_epoch", name)}
        assert sent == {name: variables[name].nbytes for name in set(variables) - unread}

    def test_outputs_hold_nothing_of_the_toolkit(self, split, plain):
        def files(trained):
            paths = (path for path in trained.model_dir.rglob("*") if path.is_file())
            return {
                re.sub(r"tfevents.*", "", str(p.relative_to(trained.model_dir))): p for p in paths
            }

        assert files(split).keys() == files(plain).keys()
        for path in files(split).values():
            assert not re.search(rb"Horovod|din_parallel_\d", path.read_bytes()), path

"""legacy/din/train.py on three and four ranks, and from its own checkpoint to a served model."""

import functools
import re

import din_checks
import launching
import pytest
from conformance import assert_same

train, plain = din_checks.train, din_checks.plain

SERVE = """
    import json, sys
    sys.modules["horovod"] = sys.modules["din_parallel"] = None
    import tensorflow.compat.v1 as tf

    def predict(directory):
        with tf.Session(graph=tf.Graph()) as session:
            tf.saved_model.loader.load(session, ["serve"], directory)
            feeds = {"candidates:0": [3], "histories:0": [[1, 2, 0]], "lengths:0": [2]}
            return session.run("scores:0", feeds).tolist()

    print(json.dumps([predict(directory) for directory in sys.argv[1:]]))
"""


@pytest.fixture(scope="module", params=[3, 4])
def split(request, train, forked):
    launch = {3: launching.run, 4: functools.partial(launching.run_forked, forked)}
    trained = train(launch[request.param], ranks=request.param)
    assert trained.outcome.report["world_size"] == request.param
    return trained


class TestOnMoreRanks(din_checks.SplitDin):
    def test_saved_model_predicts_without_horovod_and_training_resumes(
        self, train, plain, forked, tmp_path
    ):
        on_two_ranks = functools.partial(launching.run_forked, forked)
        alone = functools.partial(forked, "run", "--plain")
        resumed = [
            train(launch, f"--restore={plain.model_dir}/final", "--max_steps=3", *more)
            for launch, more in [(on_two_ranks, ["--eval_every=2"]), (alone, [])]
        ]
        script = launching.write(tmp_path / "serve.py", SERVE)

        ours, theirs = launching.python(script, *(t.model_dir / "export" for t in resumed)).json()

        assert_same(ours, theirs)
        assert resumed[0].variables()["global_step"] == 53
        assert re.search(r"step 52 .*\ntest AUC .*\nstep 53 ", resumed[0].outcome.stdout)
        assert [len(trained.printed(r"test AUC (\S+)")) for trained in resumed] == [2, 1]
        assert_same(resumed[0].variables(), resumed[1].variables())

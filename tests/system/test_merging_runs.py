"""`--merge-every` with ranks of unequal speed, under the frameworks, and when it is stopped."""

import pickle
import signal

import launching
import pytest
from conformance import SCRIPTS, assert_same
from merging import EVERY, by_rank, merged, spelled_out
from replicas import run_replicas


def test_a_faster_rank_takes_more_and_the_report_says_so(tmp_path):
    replicas = merged(tmp_path, ["one_rank_is_slow"])
    fast, slow = by_rank(replicas, "one_rank_is_slow")
    outcome = replicas[0].outcome.succeeded()

    assert fast["batches"] > slow["batches"] == 20
    assert outcome.report["rows_per_rank"] == [2 * fast["batches"], 40]
    assert outcome.report["shares"][0] > 0.5
    assert (outcome.report["merges"], outcome.report["early_merges"]) == (7, 1)
    assert "not that of synchronous training" in outcome.stderr


def test_estimator_keras_and_monitored_sessions_agree_on_all_ranks(tmp_path):
    cases = ["monitored_session_resumes", "keras_whole_passes", "estimator_evaluates_and_exports"]
    environment = {"BATCH": 6}
    options = ["--merge-every=4", "--shares=2,1"]
    first, second = run_replicas(
        "replicated_frameworks.py", tmp_path, 2, environment, cases, options
    )

    for name in cases:
        assert_same(first.value(name), second.value(name), name)
    report = first.outcome.succeeded().report
    assert report["rows_per_rank"][0] > 1.5 * report["rows_per_rank"][1]
    assert report["merges"] < report["train_steps"]["split"] / 2


@pytest.mark.parametrize("ending", ["pass", "time.sleep(100)"])
def test_last_checkpoint_is_merged_also_after_sigterm(tmp_path, ending):
    import tensorflow as tf

    script = launching.write(
        tmp_path / "train.py",
        f"""
        import pickle, sys, time
        sys.path.insert(0, {str(SCRIPTS)!r})
        import merged
        model = merged.Model()
        session = merged.start()
        model.train(session, 7)
        with open(f"batches-{{merged.RANK}}", "wb") as file:
            pickle.dump(model.batches, file)
        print("trained", flush=True)
        if merged.RANK == 0:
            {ending}
        """,
    )
    options = [
        "--mode=replicate",
        f"--merge-every={EVERY}",
        "--shares=2,1",
        "--checkpoint-dir=saved",
    ]
    command = [*launching.DIN_PARALLEL, "run", "-np", 2, *options, script]
    with launching.Launch(command, cwd=tmp_path) as launch:
        launch.wait_for("trained")
        if ending != "pass":
            launch.process.send_signal(signal.SIGTERM)
        outcome = launch.finish()

    batches = [pickle.loads((tmp_path / f"batches-{rank}").read_bytes()) for rank in (0, 1)]
    assert "the last checkpoint is" in outcome.stderr
    saved = tf.train.load_variable(str(tmp_path / "saved"), "Variable")
    assert_same(saved, spelled_out(batches, 7)["line"])

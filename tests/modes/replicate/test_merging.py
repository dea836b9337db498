"""`--merge-every` on real ranks, against the same training spelled out in NumPy."""

import pickle
import signal

import launching
import numpy as np
import pytest
from conformance import SCRIPTS, assert_same, case_names
from replicas import run_replicas

from din_parallel.modes.replicate.balance import BatchBalance

ROWS, EVERY = 48, 3
X = np.linspace(-1, 1, ROWS)
ALONE = ["one_rank_is_slow", "keeps_a_maximum", "counts_only_good_steps"]
CASES = [name for name in case_names("merged.py") if name not in ALONE]
THRICE = [
    name for name in CASES if "repeated" in name and name.split("_")[1] not in ("for", "where")
]
# Their updates are linear in the gradient. They do not repeat, which would change their batches.
LINEAR = [
    "mean_loss",
    "summed_loss",
    "sum_beside_mean",
    "loss_of_rows",
    "scalars_and_metrics",
    "moving_averages_and_counts",
]


def merged(directory, ranks, cases, *options):
    options = [f"--merge-every={EVERY}", *options]
    return run_replicas("merged.py", directory, ranks, {"OUT": directory}, cases, options)


def by_rank(replicas, name):
    return sorted((replica.value(name) for replica in replicas), key=lambda value: value["rank"])


def spelled_out(batches, steps):
    """`batches` has each rank's. It takes an equal part of them in each step."""
    state, losses = np.array([0.5, -0.5, 0, 0, 0]), np.zeros(steps)
    for first in range(0, steps, EVERY):
        states = [state.copy() for _ in batches]
        for own, theirs in zip(states, batches):
            line, slot, average, each = own[:2], own[2:4], own[4:], len(theirs) // steps
            for index in range(first * each, min(first + EVERY, steps) * each):
                x = X[theirs[index]]
                error = line[0] * x + line[1] - x * x - x
                losses[index // each] += (index % each == 0) * np.mean(error**2) / len(batches)
                slot[:] = 0.5 * slot + [np.mean(2 * error * x), np.mean(2 * error)]
                line -= 0.1 * slot
                average -= 0.25 * (average - x.mean())
        state = np.average(states, 0, [len(theirs) for theirs in batches])
    state = state.astype(np.float32)
    return {
        "line": state[:2],
        "slot": state[2:4],
        "average": state[4],
        "losses": [*losses.astype("f")],
    }


@pytest.fixture(scope="module", params=["2,1", "1,3,1"])
def job(request, tmp_path_factory):
    shares = [int(share) for share in request.param.split(",")]
    directory = tmp_path_factory.mktemp("merged")
    replicas = merged(directory, len(shares), CASES, f"--shares={request.param}")
    replicas[0].outcome.succeeded()
    return replicas, shares


def test_weights_optimizer_state_and_statistics_are_averaged_by_rows(job):
    values = by_rank(job[0], "seven_steps")
    expected = spelled_out([value["batches"] for value in values], 7)

    for value, share in zip(values, job[1]):
        assert len(value["batches"]) == 7 * share
        assert_same({name: value[name] for name in expected}, expected)


def test_tallies_count_all_rows_and_the_step_counts_the_scripts_steps(job):
    values = by_rank(job[0], "seven_steps")
    rows = np.concatenate([value["batches"] for value in values]).ravel()

    for value in values:
        assert value["step"] == 7
        assert_same(value["seen"], np.bincount(rows, minlength=ROWS))
        assert_same(value["mean"], np.float32(X[rows].mean()))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("saved", "read"))])
def test_saves_and_evaluations_get_the_merged_model(job, name):
    values = by_rank(job[0], name)

    assert_same(values[0]["line"], spelled_out([value["batches"] for value in values], 7)["line"])


def test_an_error_is_raised_on_all_ranks_and_training_goes_on(job):
    first, *others = (replica.value("error_in_one_ranks_rows") for replica in job[0])

    for message, line in (first, *others):
        assert "(on rank 1)" in message
        np.testing.assert_equal(line, first[1])


def test_each_pass_takes_every_record_once_from_shards_that_are_dealt_again(job):
    replicas, shares = job
    values = by_rank(replicas, "two_passes")

    for turn in range(2):
        seen = [value["passes"][turn] for value in values]
        assert sorted(np.concatenate(seen)) == list(range(ROWS))
        firsts = [(value["passes"][0][0] + 2 * turn) % (2 * len(seen)) for value in values]
        # Neighbours stay together, or a rank might see one class only.
        assert [own[:2] for own in seen] == [[first, first + 1] for first in firsts]
        assert np.argmax([len(own) for own in seen]) == np.argmax(shares)


@pytest.mark.parametrize("name", THRICE)
def test_repetitions_move_on_to_the_next_shard(job, name):
    replicas, shares = job
    values = by_rank(replicas, name)

    assert values[0]["seen"].tolist() == [3] * ROWS
    slowest = values[np.argmin(shares)]["passes"][0]
    assert len(set(slowest)) > ROWS / len(shares)


def test_endless_repetition_shows_a_rank_all_the_data(job):
    for value in by_rank(job[0], "repeated_for_ever"):
        assert set(value["passes"][0]) == set(range(ROWS))


def test_no_rank_outpaces_the_others_on_a_shard_that_is_never_dealt_again(job):
    values = by_rank(job[0], "repeated_where_no_shard_can_be")

    assert len({len(value["passes"][0]) for value in values}) == 1
    assert job[0][0].outcome.stderr.count("every rank takes one batch a step") == 1


def test_gradients_that_another_run_applies_reach_the_model_from_all_ranks(job):
    for replica in job[0]:
        weights = replica.value("accumulates_by_hand")

        # Each batch is of one feature, with a gradient of -2. Rank 0 alone would not see all four.
        assert weights.min() > 0
        assert_same(weights, job[0][0].value("accumulates_by_hand"))


def test_debiased_averages_infinities_and_reset_tallies_survive_a_merge(job):
    level, best, count = job[0][0].value("side_variables")

    assert abs(level - 5) < 0.01
    assert 0 < best <= 1
    assert count == 0


def test_data_of_one_batch_are_cut_for_the_ranks(job):
    assert_same(job[0][0].value("data_of_one_batch"), np.full(4, 0.05, "f"))


def test_iterators_that_are_read_together_stay_paired(job):
    for replica in job[0]:
        x, y = zip(*replica.value("paired_iterators"))

        np.testing.assert_equal(x, y)


def test_merging_every_step_is_synchronous_training(tmp_path):
    options = ["--merge-every=1", "--shares=equal"]
    (one,) = run_replicas("replicated.py", tmp_path, None, {"BATCH": 8}, LINEAR)
    replicas = run_replicas("replicated.py", tmp_path, 2, {"BATCH": 4}, LINEAR, options)

    for replica in replicas:
        for name in LINEAR:
            assert_same(replica.value(name)[1], one.value(name)[1], name)


def test_a_faster_rank_takes_more_and_the_report_says_so(tmp_path):
    replicas = merged(tmp_path, 2, ["one_rank_is_slow"])
    fast, slow = by_rank(replicas, "one_rank_is_slow")
    outcome = replicas[0].outcome.succeeded()

    assert fast["batches"] > slow["batches"] == 20
    assert outcome.report["rows_per_rank"] == [2 * fast["batches"], 40]
    assert outcome.report["shares"][0] > 0.5
    assert (outcome.report["merges"], outcome.report["early_merges"]) == (7, 1)
    assert "not that of synchronous training" in outcome.stderr


def test_what_cannot_be_merged_is_refused(tmp_path):
    replica = merged(tmp_path, 2, ALONE[1:])[0]

    assert replica.outcome.status == 3
    for name in ALONE[1:]:
        assert "neither averaged nor added up" in replica.cases[name]["failure"]


def test_estimator_keras_and_monitored_sessions_agree_on_all_ranks(tmp_path):
    cases = ["monitored_session_resumes", "keras_whole_passes"]
    cases += ["estimator_evaluates_and_exports"] * launching.HAS_ESTIMATOR
    environment = {"BATCH": 6, "HOST": tmp_path / "host"}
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


@pytest.mark.parametrize(
    ("seconds", "batches"),
    [([1, 1.3], [1, 1]), ([1, 2], [2, 1]), ([3, 1, 1.4], [1, 3, 2]), ([1, 100], [8, 1])],
)
def test_pace_settles_on_whole_batches_and_follows_a_change(seconds, batches):
    pace, random = BatchBalance(len(seconds)), np.random.RandomState(0)

    changes = sum(pace.note(seconds * random.uniform(0.9, 1.1, len(seconds))) for _ in range(300))
    assert (pace.batches, changes) == (batches, max(batches) > 1)
    for _ in range(40):
        pace.note([1] * len(seconds))
    assert pace.batches == [1] * len(seconds)

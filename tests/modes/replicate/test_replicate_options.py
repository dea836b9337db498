"""The options of replicate mode, against a reference that carries them out by hand."""

import re

import launching
import numpy as np
import pytest
from conformance import assert_same, case_names
from launching import DIN_PARALLEL, write
from replicas import Job, take_in_turn

CASES = case_names("replicated_options.py")
BY_HAND, BY_HAND_ON_ONE_RANK = "ranks=2,runs=3,scale=6,warmup=10", "ranks=1,runs=4,scale=2"
COMPRESSED = ["compute_clip_apply", "large_table", "small_table"]
# Their updates are linear in the gradient.
LINEAR = [
    "mean_loss",
    "summed_loss",
    "sum_beside_mean",
    "loss_of_rows",
    "scalars_and_metrics",
    "moving_averages_and_counts",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    cases = {BY_HAND: CASES, BY_HAND_ON_ONE_RANK: CASES[:1], "ranks=2": COMPRESSED + LINEAR}
    return take_in_turn(tmp_path_factory.mktemp("reference"), cases)


@pytest.fixture(scope="module")
def job(forked, tmp_path_factory):
    options = ["--lr-scale=linear", "--warmup-steps=10", "--accumulate=3"]
    return Job.run(forked, tmp_path_factory.mktemp("options"), 2, CASES, options, RUNS=3)


@pytest.mark.parametrize("name", CASES)
def test_accumulated_scaled_and_warmed_up(job, reference, name):
    job.assert_equals(reference, name, BY_HAND)


def test_no_loss_is_a_reason_to_warn(job):
    job.assert_replicated_in_silence()
    assert job.outcome.report["unapplied_rows"] == 0


def test_one_rank_has_the_options_too(forked, reference, tmp_path):
    job = Job.run(forked, tmp_path, 1, CASES[:1], ["--lr-scale=sqrt", "--accumulate=4"], RUNS=4)

    job.assert_equals(reference, CASES[0], BY_HAND_ON_ONE_RANK)
    job.assert_replicated_in_silence()


def test_fp16_rounds_gradients_and_nothing_else(forked, reference, tmp_path):
    job = Job.run(forked, tmp_path, 2, COMPRESSED, ["--compression=fp16"])

    for name in COMPRESSED:
        (steps, variables), (_, other_variables) = job.results(name)
        exact_steps, exact = reference.value(f"{name}@ranks=2")["result"]
        np.testing.assert_equal(variables, other_variables)
        assert_same(steps[0][0], exact_steps[0][0])
        gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(variables, exact))
        assert 1e-6 < gap < 1e-2
    steps, _ = job.results("compute_clip_apply")[0]
    unclipped = [g[np.abs(g) < 0.019] for g in steps[0][1]]
    assert sum(map(len, unclipped))
    np.testing.assert_equal(unclipped, [g.astype(np.float16) for g in unclipped])


def test_merging_every_step_is_synchronous_training(forked, reference, tmp_path):
    job = Job.run(forked, tmp_path, 2, LINEAR, ["--merge-every=1", "--shares=equal"])

    for name in LINEAR:
        for _, variables in job.results(name):
            assert_same(variables, reference.value(f"{name}@ranks=2")["result"][1], name)


@pytest.mark.parametrize(
    "words, message",
    [
        ("--accumulate 2 a.py", "--accumulate needs --mode replicate"),
        ("--mode split --lr-scale sqrt a.py", "--lr-scale needs --mode replicate"),
        ("--mode replicate --unsplittable single a.py", "is for split mode"),
        ("--mode replicate --plain a.py", "takes no other option"),
        ("--mode replicate --accumulate 0 a.py", "--accumulate"),
        ("--mode replicate --warmup-steps -1 a.py", "--warmup-steps"),
        ("--mode both a.py", "invalid choice"),
        ("--mode replicate -np 2 absent.py", "cannot open the script absent.py"),
        ("--mode replicate -np 2 --report absent/report a.py", "cannot write the report"),
    ],
)
def test_wrong_options(tmp_path, words, message):
    write(tmp_path / "a.py", "print('started')")

    outcome = launching.execute([*DIN_PARALLEL, "run", *words.split()], cwd=tmp_path)

    assert (outcome.status, outcome.stdout) == (2, "")
    assert len(re.findall(f"error: .*{message}", outcome.stderr)) == 1

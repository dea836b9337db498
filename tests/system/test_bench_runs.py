"""The profiler on real ranks, under Keras, Estimator, threads and many sessions."""

import launching
import pytest
from benching import SCRIPT, contents, earlier_results, expected_losses, timed

from din_parallel.bench import contenders
from din_parallel.bench.timing import Failed
from din_parallel.launch.hosts import Host


@pytest.mark.parametrize(
    "framework, kind, ranks, rows",
    [
        ("keras", "plain", 1, 6),
        ("keras", "replicate", 2, 12),
        ("estimator", "plain", 1, 6),
        ("estimator", "split", 2, 6),
        ("estimator", "replicate", 2, 12),
    ],
)
def test_frameworks_with_wired_input(tmp_path, framework, kind, ranks, rows):
    if framework == "estimator" and not launching.HAS_ESTIMATOR:
        pytest.skip("stack: this TensorFlow has no Estimator")
    model = tmp_path / "model"
    earlier = contents(earlier_results(model)) if framework == "keras" else {}
    hosts = [Host("localhost", ranks)]

    timing = timed(
        tmp_path, contenders.of_script("x", kind, [SCRIPT, framework, str(model)], hosts, 2)
    )

    steps = [*timing.warm_up, *timing.steps]
    assert [step.rows for step in steps] == [rows] * 5
    assert len(timing.facts["peak_memory_bytes"]) == ranks
    assert contents(model) == earlier and timing.facts["suppressed_writes"]
    if framework == "estimator":
        assert [step.loss for step in steps] == pytest.approx(expected_losses(5, rows), rel=1e-4)
    else:
        assert all(step.loss > 0 for step in steps)


def on_two_ranks(tmp_path, kind, mode="split"):
    command = [SCRIPT, kind, str(tmp_path / "model")]
    return timed(tmp_path, contenders.of_script("x", mode, command, [Host("localhost", 2)], 2))


def test_steps_in_several_threads_count_their_own_rows(tmp_path):
    assert [step.rows for step in on_two_ranks(tmp_path, "threads").steps] == [6] * 4


def test_what_every_session_does_again_is_neither_warm_up_nor_input(tmp_path):
    timing = on_two_ranks(tmp_path, "sessions")

    assert timing.warm_up[0].planning > 0
    assert all((step.planning, step.input) == (0, 0) and step.other > 0.3 for step in timing.steps)


def test_a_refusal_is_given_with_its_reason(tmp_path):
    with pytest.raises(Failed, match=r"\Arefused: a training step cannot be replicated"):
        on_two_ranks(tmp_path, "sessions", "replicate")

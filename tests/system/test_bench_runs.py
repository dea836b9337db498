"""The profiler on real ranks, under Keras and Estimator."""

import pytest
from benching import SCRIPT, contents, earlier_results, expected_losses, timed

from din_parallel.bench import contenders
from din_parallel.launch.hosts import Host


@pytest.mark.parametrize(
    "framework, kind, ranks, rows",
    [
        pytest.param("keras", "plain", 1, 6, marks=pytest.mark.every_stack),
        ("keras", "replicate", 2, 12),
        pytest.param("estimator", "plain", 1, 6, marks=pytest.mark.every_stack),
        ("estimator", "split", 2, 6),
        ("estimator", "replicate", 2, 12),
    ],
)
def test_frameworks_with_wired_input(tmp_path, framework, kind, ranks, rows):
    model = tmp_path / "model"
    earlier = contents(earlier_results(model)) if framework == "keras" else {}
    hosts = [Host("localhost", ranks)]

    timing = timed(
        tmp_path, contenders.of_script("x", kind, [SCRIPT, framework, str(model)], hosts, 2)
    )

    steps = [*timing.warm_up, *timing.steps]
    assert [step.rows for step in steps] == [rows] * 5
    assert len(timing.facts["peak_memory_bytes"]) == ranks
    assert contents(model) == earlier
    if framework == "estimator":
        assert [step.loss for step in steps] == pytest.approx(expected_losses(5, rows), rel=1e-4)
    else:
        assert all(step.loss > 0 for step in steps)

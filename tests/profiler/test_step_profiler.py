"""The profiler on two real ranks, with several threads and with many sessions."""

import pytest
from benching import SCRIPT, timed

from din_parallel.bench import contenders
from din_parallel.bench.timing import Failed
from din_parallel.launch.hosts import Host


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

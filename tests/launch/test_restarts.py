"""How restarts are counted and paced, for `run` and on SageMaker alike."""

from din_parallel import processes
from din_parallel.config import Safeguards
from din_parallel.launch.restarts import Restarts


def test_the_pause_doubles_up_to_a_minute_until_the_restarts_are_used_up(monkeypatch, capfd):
    pauses = []
    monkeypatch.setattr(processes, "wait_until", lambda _, seconds: pauses.append(seconds))
    restarts = Restarts(Safeguards(max_restarts=8, checkpoint_dir="saved"), lambda: False)

    assert [restarts.take() for _ in range(9)] == [True] * 8 + [False]
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]
    *_, last, refusal = capfd.readouterr().err.splitlines()
    assert "Restart 8 of 8, from the last checkpoint" in last
    assert "all 8 restart(s) are used up" in refusal


def test_a_request_to_stop_cancels_the_restart():
    assert not Restarts(Safeguards(max_restarts=1), lambda: True).take()


def test_without_the_option_nothing_is_said(capfd):
    assert not Restarts(Safeguards(), lambda: False).take()
    assert capfd.readouterr().err == ""

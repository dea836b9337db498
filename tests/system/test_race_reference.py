"""On idle cores a race has one winner, and `verify` holds split mode to that."""

import pytest
from conformance import SCRIPTS

SCRIPT = SCRIPTS / "racing.py"
READS_FIRST = """
import din_parallel.engine.race_order as order
order.RaceOrder.observe = lambda self, _: [race.read_first for race in self.races]
"""

pytestmark = pytest.mark.exclusive


def test_verify_fails_an_order_that_one_device_does_not_take(forked, tmp_path):
    script = tmp_path / "racing.py"
    script.write_text(READS_FIRST + SCRIPT.read_text())

    outcome = forked("verify", script, "running_mean", ranks=2)

    assert outcome.status == 1 and "FAILED" in outcome.stdout
    assert "PASSED" in forked("verify", SCRIPT, "running_mean", ranks=2).succeeded().stdout

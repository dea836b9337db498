"""The main job: legacy/din/train.py, unmodified, on two ranks against one process."""

import din_checks
import launching
import pytest

train, plain = din_checks.train, din_checks.plain


@pytest.fixture(scope="module")
def split(train):
    trained = train(launching.horovodrun, ranks=2)
    assert trained.outcome.report["world_size"] == 2
    return trained


@pytest.mark.every_stack
class TestUnderHorovodrun(din_checks.SplitDin):
    pass

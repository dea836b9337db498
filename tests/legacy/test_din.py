"""The main job: legacy/din/train.py, unmodified, on two ranks against one process."""

import launching
import pytest
from din_checks import SplitDin


@pytest.mark.every_stack
class TestUnderHorovodrun(SplitDin):
    @pytest.fixture(scope="class")
    def split(self, train):
        trained = train(launching.horovodrun, ranks=2)
        assert trained.outcome.report["world_size"] == 2
        return trained

"""What the variable CI changes, in a pytest of its own."""

import re
import sys
from pathlib import Path

import launching
import pytest

pytestmark = pytest.mark.every_stack

CASES = """
    import hypothesis, pytest

    @pytest.fixture
    def tool():
        pytest.skip("no tool")

    def test_call():
        pytest.skip("no right")

    def test_fixture(tool):
        pass

    @pytest.mark.skipif(True, reason="one core, on any stack: too few")
    def test_marker():
        pass

    def test_stack_call():
        pytest.skip("stack: no Estimator")

    @pytest.mark.skipif(True, reason="stack: no Estimator")
    def test_stack_marker():
        pass

    def test_seeded():
        settings = hypothesis.settings()
        assert (settings.derandomize, settings.deadline, settings.database) == (True, None, None)
"""
SKIPS = ["call", "fixture", "marker", "imports.py", "module.py"]


@pytest.mark.parametrize("ci, failing, skipped", [("1", SKIPS, 3), (None, ["seeded"], 8)])
def test_only_in_ci_skips_fail_and_random_cases_are_seeded(tmp_path, ci, failing, skipped):
    whole_module = "import pytest; pytest.skip({!r}, allow_module_level=True)"
    launching.write(tmp_path / "test_cases.py", CASES)
    launching.write(tmp_path / "test_imports.py", "import pytest; pytest.importorskip('absent')")
    launching.write(tmp_path / "test_module.py", whole_module.format("no server"))
    launching.write(tmp_path / "test_stack_module.py", whole_module.format("stack: no Estimator"))

    outcome = launching.execute(
        [sys.executable, "-m", "pytest", "-p", "ci_rules", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env={"CI": ci, "PYTHONPATH": Path(__file__).parent, "PYTEST_ADDOPTS": None},
    )

    failed = re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?test_(\S+)", outcome.stdout, re.M)
    assert sorted(failed) == sorted(failing)
    assert f" {skipped} skipped" in outcome.stdout
    assert outcome.status == 1

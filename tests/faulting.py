"""What the tests of faults and of resuming share: a script, and two ways to start it."""

from pathlib import Path

import launching
import pytest
from launching import DIN_PARALLEL

SCRIPT = Path(__file__).parent / "scripts" / "counted.py"
STEPS = 400
DAWDLING = [SCRIPT, f"--steps={STEPS}", "--slow_from=5"]
PROMISED_SECONDS = 30

in_both_modes = pytest.mark.parametrize("mode", ["split", "replicate"])


def on_two(mode, *options):
    return [*DIN_PARALLEL, "run", "-np", 2, f"--mode={mode}", *options]


def under_mpirun(mode, *options):
    return [*launching.mpirun(2), *DIN_PARALLEL, "run", f"--mode={mode}", *options]

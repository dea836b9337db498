"""A wrapper for the tests of `--exec`, and its plain result."""

import functools
import sys
import tempfile
from pathlib import Path

import launching
import numpy as np

SCRIPTS = Path(__file__).with_name("scripts")
# It overwrites the path and the preloaded libraries, hides output, and names Python in three ways.
WHOLE = f"""
    set -e
    export RATE=0.1
    python3 {SCRIPTS}/staged.py prepare
    LD_PRELOAD= python {SCRIPTS}/staged.py train first thread > first.log 2>&1
    export PYTHONPATH={SCRIPTS}
    {sys.executable} -u -m staged train second 2>&1 | tee second.log
    python -m staged evaluate
    exit $1
"""


def write_whole(directory):
    return launching.write_program(directory / "train.sh", WHOLE)


def models(directory):
    return [x for name in ("first", "second") for x in np.load(directory / f"{name}.npz").values()]


@functools.lru_cache(maxsize=None)
def _plain_models():
    launcher = [] if launching.ON_TF1 else [*launching.DIN_PARALLEL, "run", "--plain", "--exec"]
    with tempfile.TemporaryDirectory() as directory:
        launching.execute([*launcher, write_whole(Path(directory)), 0], cwd=directory).succeeded()
        return models(Path(directory))


def assert_trained_as_plain(directory, log):
    assert "in all, 12 of 12 training steps of 2 Pythons were split" in log, log
    assert len((directory / "log.txt").read_text().splitlines()) == 4, "it ran more than once"
    for actual, expected in zip(models(directory), _plain_models()):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)

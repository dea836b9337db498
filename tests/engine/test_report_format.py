"""A reader of version 1 of the run report can read today's.

The fixtures are what release 0.1.0 wrote for `run -np 2 stored_formats.py 4` in each mode.
"""

import functools
import json
from pathlib import Path

import launching
import pytest

TESTS = Path(__file__).parents[1]
# Their keys are the names of the script's variables and ops.
BY_NAME = {"variable_bytes_sent", "sharding", "sparse_exchange"}


def assert_has_all_of(old, new, where):
    assert type(new) is type(old), where
    if isinstance(old, dict) and where in BY_NAME:
        assert_has_all_of([*old.values()], [*new.values()], where)
    elif isinstance(old, dict):
        assert old.keys() - new.keys() == set(), where
        for key in old:
            assert_has_all_of(old[key], new[key], key)
    elif isinstance(old, list) and old:
        assert {type(item) for item in new} == {type(item) for item in old}, where


@pytest.mark.parametrize("mode", ["split", "replicate"])
def test_report_has_every_key_of_version_1_with_its_type(forked, mode):
    released = json.loads((TESTS / f"fixtures/v1/reports/{mode}.json").read_text())
    run = functools.partial(launching.run_forked, forked) if mode == "split" else launching.run

    outcome = run(TESTS / "scripts/stored_formats.py", 4, options=["--mode", mode])

    assert_has_all_of(released, outcome.succeeded().report, "the report")
    for key in ("version", "mode", "world_size", "train_steps", "rows_per_rank"):
        assert outcome.report[key] == released[key]

"""What the tests of `din-parallel queue` share: jobs that are shell scripts, and their traces."""

import json
import os
import time

import launching
import pytest
from launching import DIN_PARALLEL, write_program

BOTH = "--devices=cpu:0,cpu:1"
NEEDS_TWO_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def prepare(directory, work, *jobs):
    """Write the jobs and `./work`, a shell script. Return the command that runs them."""
    write_program(directory / "work", work)
    listed = [{"command": ["./work", "{name}", "{dir}"], **job} for job in jobs]
    (directory / "jobs.yaml").write_text(json.dumps({"jobs": listed}))
    return [*DIN_PARALLEL, "queue", directory / "jobs.yaml"]


def events(tmp_path):
    path = tmp_path / "events"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def wait_for_events(tmp_path, count):
    deadline = time.monotonic() + launching.TIMEOUT
    while len(events(tmp_path)) < count:
        assert time.monotonic() < deadline, events(tmp_path)
        time.sleep(0.02)


def record(tmp_path, name):
    return json.loads((tmp_path / "jobs.runs" / "state" / f"{name}.json").read_text())

"""A model that no rank could hold, under a limit on each process' memory."""

import resource
import shutil
import signal
import sys

import launching
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from conformance import SCRIPTS
from resuming import SAVING, assert_close, replayed

SCRIPT = SCRIPTS / "large_table.py"
# With its slot, the table takes 1.9 GiB. The limit counts addresses, of which the allocator of
# oneDNN reserves up to twice what it uses.
ROWS, STEPS = 4_000_000, 4
LIMIT = 2 << 30
WITH_LIMIT = [
    sys.executable,
    "-c",
    f"import os, resource, sys; resource.setrlimit({resource.RLIMIT_DATA}, [{LIMIT}] * 2);"
    "os.execv(sys.argv[1], sys.argv[1:])",
]


def limited(directory, *options, habits=("saves",), steps=STEPS, **env):
    command = [*launching.DIN_PARALLEL, "run", *options, SCRIPT, ROWS, steps, *habits]
    return launching.execute([*WITH_LIMIT, *command], cwd=directory, env=env)


def some_rows(directory):
    """As plain TensorFlow reads them."""
    reader = tf.train.load_checkpoint(str(directory / "out"))
    names = reader.get_variable_to_shape_map()
    picked = np.r_[:2000, 2000:ROWS:997, -1]
    found = ((name, reader.get_tensor(name)) for name in names)
    return {name: x[picked] if np.shape(x)[:1] == (ROWS,) else x for name, x in found}


@pytest.fixture
def directory(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def unlimited(tmp_path_factory):
    """What plain Python prints in twice the steps, and its checkpoint."""
    directory = tmp_path_factory.mktemp("plain")
    printed = launching.plain(SCRIPT, ROWS, 2 * STEPS, "saves", cwd=directory).json()
    found = printed, some_rows(directory), sorted(p.name for p in (directory / "out").iterdir())
    shutil.rmtree(directory)
    return found


def test_plain_python_fails_under_the_limit(directory):
    outcome = limited(directory, "--plain")

    # TensorFlow may also crash when an allocation fails.
    assert "ResourceExhaustedError" in outcome.stderr or outcome.status == -signal.SIGSEGV


def test_it_is_initialised_trained_saved_and_resumed_on_other_ranks(directory, unlimited):
    printed, variables, files = unlimited

    first = limited(directory, "-np", 4).json()
    second = limited(directory, "-np", 5, "--shares=2,1,1,1,1").json()

    assert_close({**second, "losses": first["losses"] + second["losses"]}, printed)
    assert_close(some_rows(directory), variables)
    assert set(files) < {path.name for path in (directory / "out").iterdir()}


def test_replicas_shard_it_too(directory, unlimited):
    for _ in range(2):
        limited(directory, "-np", 4, "--mode=replicate", BATCH=16).succeeded()

    assert_close(some_rows(directory), unlimited[1])


def test_it_may_have_its_rows_pooled_and_a_moving_average(directory):
    habits = "pools", "averages"
    alone = launching.plain(SCRIPT, ROWS, STEPS, *habits, cwd=directory)

    assert_close(limited(directory, "-np", 6, habits=habits).json(), alone.json())


def test_a_killed_run_resumes_from_the_toolkits_checkpoint(directory, unlimited):
    options, how = ["-np", 4, *SAVING[:2]], {"habits": (), "steps": 2 * STEPS}
    limited(directory, *options, SAVING[2], **how, KILL_AFTER=1).was_killed()

    outcome = limited(directory, *options, **how)

    assert replayed(outcome) == 2
    assert_close(outcome.json(), unlimited[0])


def test_a_run_that_needs_all_of_it_at_once_is_refused(directory):
    outcome = limited(directory, "-np", 4, habits=["reads"], steps=1)

    assert outcome.status == 3
    assert "a run needs table whole on one rank" in outcome.stderr


def test_rank_0_needs_less_memory_than_plain_python_and_a_worker_its_share(directory):
    arguments = SCRIPT, ROWS // 4, 2, "adam", "saves"
    alone = launching.run(*arguments[:-1], ranks=None, cwd=directory).succeeded()
    (whole,) = alone.report["peak_memory_bytes"]

    two, four = (
        launching.run(*arguments, ranks=ranks, cwd=directory)
        .succeeded()
        .report["peak_memory_bytes"]
        for ranks in (2, 4)
    )

    assert max(two) < 0.8 * whole
    # A rank's three shards alone shrink by that much.
    assert max(four) < max(two) - 3 * (ROWS // 4) * 64 * 4 * (1 / 2 - 1 / 4)

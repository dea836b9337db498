"""A run that is stopped, killed or short of disk goes on to the result of an unbroken one."""

import os
import signal
import subprocess
import time

import launching
import numpy as np
import psutil
import pytest
from faulting import DAWDLING, PROMISED_SECONDS, SCRIPT, STEPS, in_both_modes, on_two, under_mpirun
from launching import DIN_PARALLEL, Launch
from resuming import replayed


def checkpoints(directory):
    """The steps of those that have a manifest, oldest first."""
    return [int(path.stem.rpartition("-")[2]) for path in sorted(directory.glob("*.json"))]


def wait_until(condition, launch):
    while not condition():
        assert launch.process.poll() is None, launch.finish()
        assert launch.has_time_left()
        time.sleep(0.002)


@pytest.fixture(scope="module")
def assert_unbroken():
    expected = launching.plain(SCRIPT, f"--steps={STEPS}").json()["values"]

    def check(outcome, first):
        result = outcome.json()
        assert replayed(outcome) in first
        assert result["values"].keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(result["values"][name], value, 1e-6, 1e-9, err_msg=name)

    return check


@in_both_modes
def test_stops_save_the_state_and_the_run_ends_as_an_unbroken_one(tmp_path, mode, assert_unbroken):
    """Each run resumes from the one before, which had another launcher or number of ranks."""
    saving = ["--checkpoint-dir", tmp_path]
    steps = [0]

    def interrupt(start, send):
        with Launch([*start, *DAWDLING, f"--slow_from={steps[-1] + 5}"]) as launch:
            launch.wait_for("ready")
            send(launch)
            outcome = launch.finish(within=PROMISED_SECONDS)
        assert "din-parallel: error" not in outcome.stderr
        assert checkpoints(tmp_path)[-1] >= steps[-1] + 5, outcome.stderr
        assert "training steps" in outcome.stderr
        assert replayed(outcome) == steps[-1]
        steps.append(checkpoints(tmp_path)[-1])
        return outcome.status

    # A spot interruption takes one host, which need not be the first.
    status = interrupt(under_mpirun(mode, *saving), lambda it: it.rank(1).terminate())
    assert status == 128 + signal.SIGTERM
    status = interrupt(on_two(mode, *saving), lambda it: os.killpg(it.process.pid, signal.SIGINT))
    assert status in (1, -signal.SIGINT)
    last = on_two(mode, *saving)
    if mode == "split":
        last = [*DIN_PARALLEL, "run", *saving]
        assert interrupt(last, lambda launch: launch.process.terminate()) == -signal.SIGTERM

    assert_unbroken(launching.execute([*last, SCRIPT, f"--steps={STEPS}"]), first=steps[-1:])


@in_both_modes
def test_restart_after_a_kill_in_the_middle_of_a_save(tmp_path, mode, assert_unbroken):
    directory, go = tmp_path / "saved", tmp_path / "go"
    options = ["--checkpoint-dir", directory, "--checkpoint-every=1", "--max-restarts=2"]
    script = [*DAWDLING, f"--until={go}", "--ballast=5000000"]

    def is_half_written():
        names = {path.name.split(".")[0] for path in directory.glob("resume-*")}
        return len(names) > len(checkpoints(directory)) > 0

    with Launch([*on_two(mode, *options), *script]) as launch:
        launch.wait_for("ready")
        (first,) = psutil.Process(launch.process.pid).children()
        while True:
            wait_until(is_half_written, launch)
            first.suspend()
            wait_until(lambda: first.status() == psutil.STATUS_STOPPED, launch)
            if is_half_written():
                break
            first.resume()
        complete = checkpoints(directory)[-1]
        first.kill()
        go.touch()
        outcome = launch.finish()

    assert_unbroken(outcome, first=[complete])
    assert "Restart 1 of 2" in outcome.stderr and "Restart 2" not in outcome.stderr


@in_both_modes
def test_full_disk_leaves_the_last_checkpoint(tmp_path, mode, assert_unbroken):
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    if subprocess.run(["unshare", "--mount", "mount", "-t", "tmpfs", "none", disk]).returncode:
        pytest.skip("cannot mount a small file system")
    # Room for one checkpoint of 4 MB. It is gone with the namespace, so it is copied out.
    shell = f'mount -t tmpfs -o size=6m none {disk} && "$@"; s=$?; cp -r {disk} {kept}; exit $s'
    run = on_two(mode, "--checkpoint-dir", disk, "--checkpoint-every=0")
    script = [SCRIPT, "--ballast=1000000"]

    full = launching.execute(
        ["unshare", "--mount", "sh", "-c", shell, "sh", *run, *script, "--steps=5"]
    )

    assert full.status == 1 and '"global_step": 5' in full.stdout
    assert "No space left" in full.stderr and "no checkpoint was taken at the end" in full.stderr
    assert checkpoints(kept) == [1] and len(list(kept.glob("resume-*"))) == 4
    resuming = [*on_two(mode, "--checkpoint-dir", kept), *script, f"--steps={STEPS}"]
    assert_unbroken(launching.execute(resuming), first=[1])

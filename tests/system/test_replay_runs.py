"""Replay in fresh processes and on real ranks: both modes, Estimator, signals and random kills."""

import os
import random
import signal
import sys
import time

import launching
import psutil
import pytest
from launching import DIN_PARALLEL, Launch
from other_hosts import hosts_or_skip
from queueing import prepare
from resuming import SAVING, SCRIPT, assert_close, outputs, replayed

REPLICAS = ["-np", 2, "--mode=replicate"]


def run(directory, options, *words, **variables):
    directory.mkdir(exist_ok=True)
    command = [*DIN_PARALLEL, "run", *options, SCRIPT, *words]
    return launching.execute(command, cwd=directory, env=variables)


def plain(directory, *words, **variables):
    directory.mkdir()
    return launching.plain(SCRIPT, *words, cwd=directory, env=variables)


@pytest.mark.every_stack
def test_estimator_resumes_without_its_own_restore_and_then_trains_longer(tmp_path):
    here, options = tmp_path / "here", ["-np", 2, *SAVING]
    run(here, options, "estimator", KILL_AT=9).was_killed()
    assert replayed(run(here, SAVING, "estimator").succeeded()) == 9

    longer = run(here, options, "estimator", 6)

    assert_close(longer.json(), plain(tmp_path / "plain", "estimator", 6).json())
    assert_close(outputs(here), outputs(tmp_path / "plain"))
    assert replayed(longer) == 12


@pytest.mark.parametrize(
    "case, options",
    [
        ("passes", ["--accumulate=2"]),
        ("handles", []),
        ("passes", ["--merge-every=2", "--shares=equal"]),
        ("estimator", []),
    ],
)
def test_replicas_end_as_an_unbroken_run_of_replicas(tmp_path, case, options):
    here, options = tmp_path / "here", [*REPLICAS, *options]
    assert run(here, [*options, *SAVING], case, KILL_AT=7, WIRED=1).status

    resumed = run(here, [*options, *SAVING], case, WIRED=1)

    assert_close(resumed.json(), run(tmp_path / "unbroken", options, case, WIRED=1).json())
    assert_close(outputs(here), outputs(tmp_path / "unbroken"))
    assert replayed(resumed) >= 6


def test_replicas_on_two_hosts_resume_a_script_that_would_restore_its_own(tmp_path):
    def on_both(directory, *options, **variables):
        directory.mkdir(exist_ok=True)
        command = [*DIN_PARALLEL, "run", "-H", link.hosts, "--mode=replicate", *options, SCRIPT]
        variables.update(link.environment, WIRED=1)
        return launching.execute([*link.prefix, *command, "keras"], cwd=directory, env=variables)

    with hosts_or_skip(None) as link:
        assert on_both(tmp_path / "here", *SAVING, KILL_AT=7).status
        resumed, unbroken = on_both(tmp_path / "here", *SAVING), on_both(tmp_path / "unbroken")

    assert_close(resumed.json(), unbroken.json())
    assert_close(outputs(tmp_path / "here"), outputs(tmp_path / "unbroken"))
    assert replayed(resumed) >= 6


def test_an_old_save_is_still_deleted_if_the_kill_came_just_before_that(tmp_path):
    here = tmp_path / "here"
    run(here, SAVING, "best_so_far", KILL_AT=9).was_killed()

    assert replayed(run(here, SAVING, "best_so_far").succeeded()) == 9

    assert sorted(path.stem for path in here.glob("out/latest*.index")) == ["latest-2", "latest-3"]


def test_kills_at_random_moments_in_saves_and_in_replays(tmp_path):
    here, draw, epochs = tmp_path / "here", random.Random(0), 40
    here.mkdir()
    command = [*DIN_PARALLEL, "run", "-np", 2, *SAVING, "--max-restarts=9", SCRIPT]

    def latest():
        names = [path.name.partition(".")[0] for path in here.glob("saved/resume-*")]
        return max(names, default="")

    def is_saving():
        return bool(latest()) and not list(here.glob(f"saved/{latest()}.*.json"))

    def is_replaying():
        return bool(list(tmp_path.glob("din-parallel-replay-*/files/**/log.txt")))

    def has_trained_for_a_while(start):
        return latest() > max(start, "resume-000020") and draw.random() < 0.01

    variables = {"PAUSE": 0.01, "TMPDIR": tmp_path}
    with Launch([*command, "best_so_far", epochs], cwd=here, env=variables) as launch:
        for moment in ("random", "replay", "save"):
            start = latest()
            conditions = {
                "random": lambda start=start: has_trained_for_a_while(start),
                "replay": is_replaying,
                "save": lambda start=start: latest() > start and is_saving(),
            }
            while not conditions[moment]():
                assert launch.process.poll() is None and launch.has_time_left(), launch.finish()
                time.sleep(0.001)
            (attempt,) = psutil.Process(launch.process.pid).children()
            attempt.kill()
            while attempt.is_running():
                time.sleep(0.01)
        outcome = launch.finish()

    assert "Restart 3 of 9" in outcome.stderr
    assert_close(outcome.json(), plain(tmp_path / "plain", "best_so_far", epochs).json())
    assert_close(outputs(here), outputs(tmp_path / "plain"))
    assert not list(tmp_path.glob("din-parallel-replay-*"))


@pytest.mark.parametrize("mode", ["split", "replicate"])
def test_hang_up_stops_a_job_as_sigterm_does(tmp_path, mode):
    options = ["-np", 2, f"--mode={mode}", "--checkpoint-dir=saved"]

    stopped = run(tmp_path, options, "passes", KILL_AT=4, KILL_WITH="SIGHUP")

    assert stopped.status == -signal.SIGTERM and "4 training steps" in stopped.stderr
    assert replayed(run(tmp_path, options, "passes").succeeded()) == 4


def test_replicas_stop_in_the_middle_of_a_replay(tmp_path):
    options = [*REPLICAS, *SAVING]
    assert run(tmp_path, options, "passes", 40, KILL_AT=100).status

    stopped = run(tmp_path, options, "passes", 40, KILL_AT=3, KILL_WITH="SIGTERM", PAUSE=0.01)

    assert stopped.status == -signal.SIGTERM and not replayed(stopped)
    assert "MPI_FINALIZE" not in stopped.stderr


def test_closed_terminal_stops_the_job_with_a_checkpoint(tmp_path):
    terminal, line = os.openpty()
    # The terminal becomes the controlling one of the new session that opens it.
    attach = f'exec "$@" <>{os.ttyname(line)} >&0 2>&0'
    command = [
        *DIN_PARALLEL,
        "run",
        "-np",
        2,
        "--checkpoint-dir=saved",
        SCRIPT,
        "best_so_far",
        10**5,
    ]

    with Launch(["bash", "-c", attach, "bash", *command], cwd=tmp_path) as launch:
        while not (tmp_path / "out/log.txt").exists():
            assert launch.has_time_left() and launch.process.poll() is None
            time.sleep(0.05)
        os.close(terminal)
        outcome = launch.finish(within=30)

    os.close(line)
    assert outcome.status == -signal.SIGTERM and list(tmp_path.glob("saved/resume-*.json"))


def test_slice_that_was_killed_resumes_exactly_and_the_next_trains_on(tmp_path):
    once = 'test -e killed || { touch killed; export KILL_AT=5; }; exec "$@"'
    words = [sys.executable, "-m", "din_parallel", "run", "--checkpoint-dir={dir}", SAVING[2]]
    words += [str(SCRIPT), "passes", "2"]
    jobs = [
        {"name": "calm", "command": words, "slices": 2},
        {"name": "killed", "command": ["sh", "-c", once, "sh", *words], "slices": 2, "retries": 1},
    ]

    launching.execute(prepare(tmp_path, "", *jobs)).succeeded()

    calm, killed = (
        [line for line in path.read_text().splitlines() if line.startswith("[[")]
        for path in sorted(tmp_path.glob("*/logs/*.log"))
    )
    assert killed == calm and len(set(calm)) == 2
    assert '"global_step": 24' in calm[1]

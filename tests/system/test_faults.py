"""Lost ranks, requests to stop and damaged checkpoints, on real ranks in both modes."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import launching
import numpy as np
import psutil
import pytest
from launching import DIN_PARALLEL, Launch, write
from other_hosts import hosts_or_skip

SCRIPT = Path(__file__).parents[1] / "scripts" / "counted.py"
STEPS = 400
DAWDLING = [SCRIPT, f"--steps={STEPS}", "--slow_from=5"]
PROMISED_SECONDS = 30

in_both_modes = pytest.mark.parametrize("mode", ["split", "replicate"])


def on_two(mode, *options):
    return [*DIN_PARALLEL, "run", "-np", 2, f"--mode={mode}", *options]


def under_mpirun(mode, *options):
    return [*launching.mpirun(2), *DIN_PARALLEL, "run", f"--mode={mode}", *options]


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
        assert result["first"] in first
        assert result["values"].keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(result["values"][name], value, 1e-6, 1e-9, err_msg=name)

    return check


@pytest.mark.parametrize(
    "mode, start, victim",
    [
        ("split", on_two, 0),
        ("split", under_mpirun, 1),
        ("replicate", on_two, 1),
        ("replicate", under_mpirun, 0),
    ],
)
def test_killed_rank_is_named_and_leaves_no_process(tmp_path, mode, start, victim):
    cause = tmp_path / "cause"
    with Launch([*start(mode, "--failure-file", cause), *DAWDLING, "--child"]) as launch:
        launch.wait_for("ready")
        (launch.process if start is on_two and not victim else launch.rank(victim)).kill()
        outcome = launch.finish(within=PROMISED_SECONDS)

    assert outcome.status != 0
    assert re.findall(r"error: rank (\d) on \S+ died", outcome.stderr) == [str(victim)]
    assert cause.read_text().startswith(f"rank {victim} on ")


@in_both_modes
def test_rank_that_runs_out_of_memory_is_named(tmp_path, mode):
    script = write(
        tmp_path / "growing.py",
        """
        import time
        import numpy as np
        import tensorflow as tf
        import din_parallel

        din_parallel.init()
        x = tf.placeholder(tf.float32, [None, 64])
        loss = tf.reduce_mean(tf.matmul(x, tf.Variable(tf.ones([64, 1]))))
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        session.run(train, {x: np.random.rand(8 + din_parallel.rank(), 64)})
        print("ready", flush=True)
        time.sleep(1)
        while True:
            session.run(train, {x: np.ones((1 << 21, 64), np.float32)})
        """,
    )
    with Launch([*on_two(mode), script]) as launch:
        launch.wait_for("ready")
        worker = launch.rank(1)
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + (32 << 20),) * 2)
        outcome = launch.finish(within=PROMISED_SECONDS)

    assert outcome.status != 0
    assert "rank 1" in outcome.stderr and "MemoryError" in outcome.stderr


@pytest.mark.parametrize("mode, victim", [("split", 1), ("replicate", 0)])
def test_busy_rank_is_spared_and_a_frozen_one_is_named(mode, victim):
    with Launch([*on_two(mode, "--timeout=2"), *DAWDLING, "--busy=4"]) as launch:
        launch.wait_for("ready")
        (launch.rank(1) if victim else launch.process).send_signal(signal.SIGSTOP)
        outcome = launch.finish(within=PROMISED_SECONDS)

    assert outcome.status != 0
    assert re.findall(r"rank (\d) on \S+ has been frozen for 2 s", outcome.stderr) == [str(victim)]


@pytest.mark.parametrize("mode, own_launcher", [("split", False), ("replicate", True)])
def test_cut_link_ends_the_job_on_both_hosts(mode, own_launcher):
    with hosts_or_skip(None) as link:
        run = [*DIN_PARALLEL, "run", f"--mode={mode}", "--timeout=2"]
        start = [*run, "-H", link.hosts] if own_launcher else [*link.mpirun, *run]
        with Launch([*link.prefix, *start, *DAWDLING], env=link.environment) as launch:
            launch.wait_for("ready")
            # With the link still up, packets vanish and no call fails.
            blackhole = "tc qdisc add dev wire root tbf rate 8bit burst 1 limit 1"
            subprocess.run([*link.prefix, *blackhole.split()], check=True, timeout=30)
            outcome = launch.finish(within=PROMISED_SECONDS)

    assert outcome.status != 0
    assert re.search(r"rank 1 on second-\w+ has not answered for 2 s", outcome.stderr)


@in_both_modes
def test_stops_save_the_state_and_the_run_ends_as_an_unbroken_one(tmp_path, mode, assert_unbroken):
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
        steps.append(checkpoints(tmp_path)[-1])
        return outcome.status

    # A spot interruption takes one host, which need not be the first.
    status = interrupt(under_mpirun(mode, *saving), lambda launch: launch.rank(1).terminate())
    assert status == 128 + signal.SIGTERM
    status = interrupt(on_two(mode, *saving), lambda it: os.killpg(it.process.pid, signal.SIGINT))
    assert status in (1, -signal.SIGINT)
    alone = [*DIN_PARALLEL, "run", *saving]
    assert interrupt(alone, lambda launch: launch.process.terminate()) == -signal.SIGTERM

    outcome = launching.execute([*on_two(mode, *saving), SCRIPT, f"--steps={STEPS}"])
    assert_unbroken(outcome, first=steps[-1:])
    assert outcome.stderr.count("Python counters") == 1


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
    assert checkpoints(kept) == [1] and len(list(kept.glob("resume-*"))) == 3
    resuming = [*DIN_PARALLEL, "run", "--checkpoint-dir", kept, *script, f"--steps={STEPS}"]
    assert_unbroken(launching.execute(resuming), first=[1])


def test_lost_workers_use_up_the_restarts_and_a_failing_script_uses_none(tmp_path):
    losing = """
        import os, time, psutil
        print("started", flush=True)
        mark = "DIN_PARALLEL_TEST_LAUNCH"
        for other in psutil.process_iter(["environ"]):
            found = other.info["environ"] or {}
            if found.get(mark) == os.environ[mark] and found.get("OMPI_COMM_WORLD_RANK") == "1":
                other.kill()
        time.sleep(600)
        """
    cause = tmp_path / "cause"
    options = ["--max-restarts=1", "--failure-file", cause]

    lost = launching.run(write(tmp_path / "losing.py", losing), options=options)
    failed = launching.run(write(tmp_path / "a.py", "print('started'); {}[5]"), options=options)

    assert (lost.status, lost.stdout) == (1, "started\n" * 2)
    assert "all 1 restart(s) are used up" in lost.stderr
    assert (failed.status, failed.stdout) == (1, "started\n")
    assert cause.read_text().startswith("KeyError: 5\n\nTraceback")


def test_restarts_are_refused_under_another_launcher():
    outcome = launching.execute([*under_mpirun("split", "--max-restarts=1"), SCRIPT])

    assert outcome.status == 2 and "Drop either --max-restarts" in outcome.stderr


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_scripts_own_handler_hears_a_stop_once_and_its_children_keep_their_signals(
    tmp_path, number
):
    script = write(
        tmp_path / "handling.py",
        """
        import multiprocessing, signal, time
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
        print("ready", flush=True)
        while not heard:
            time.sleep(0.01)
        time.sleep(1)
        print(f"heard {len(heard)}\\n", end="")
        """,
    )
    horovodrun = [launching.BIN / "horovodrun", "-np", 2, *DIN_PARALLEL, "run"]
    start = horovodrun if number == signal.SIGTERM else under_mpirun("split")
    with Launch([*start, script]) as launch:
        launch.wait_for("ready")
        launch.process.send_signal(number)

        assert "heard 1\n" in launch.finish().stdout


@pytest.mark.parametrize(
    "mode, differing", [("split", "TensorFlow"), ("replicate", "din-parallel")]
)
def test_different_versions_are_refused_at_the_start(tmp_path, mode, differing):
    run = ["-m", "din_parallel", "run", f"--mode={mode}", write(tmp_path / "a.py", "print('hi')")]
    if differing == "TensorFlow":
        stack = "tf2.15" if launching.ON_TF1 else "tf1.15"
        second = [launching.BIN.parents[1] / stack / "bin" / "python"]
        if not second[0].exists():
            pytest.skip(f"needs `make env STACK={stack}`")
    else:
        package = Path(__file__).parents[2] / "din_parallel"
        subprocess.run(["cp", "-r", package, tmp_path], check=True)
        with open(tmp_path / "din_parallel" / "errors.py", "a") as edited:
            edited.write("# A later commit.\n")
        second = ["-wdir", tmp_path, sys.executable]

    outcome = launching.execute(
        [*launching.mpirun(1), sys.executable, *run, ":", "-np", 1, *second, *run]
    )

    assert (outcome.status, outcome.stdout) == (1, "")
    assert (
        len(re.findall(rf"{differing}: \d.* on rank 0 .* but \d.* on rank 1", outcome.stderr)) == 1
    )

"""Lost ranks and requests to stop, on real ranks in both modes."""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import launching
import pytest
from faulting import DAWDLING, PROMISED_SECONDS, SCRIPT, in_both_modes, on_two, under_mpirun
from launching import DIN_PARALLEL, Launch, write
from other_hosts import hosts_or_skip

# For faults that need no training, and so need not wait for TensorFlow.
IDLING = [SCRIPT.with_name("idling.py")]


@pytest.mark.parametrize(
    "mode, start, victim, script",
    [
        ("split", on_two, 0, IDLING),
        ("split", under_mpirun, 1, DAWDLING),
        ("replicate", on_two, 1, DAWDLING),
        ("replicate", under_mpirun, 0, IDLING),
    ],
)
def test_killed_rank_is_named_and_leaves_no_process(tmp_path, mode, start, victim, script):
    cause = tmp_path / "cause"
    with Launch([*start(mode, "--failure-file", cause), *script, "--child"]) as launch:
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
    with Launch([*on_two(mode, "--timeout=2"), *IDLING, "--busy=4"]) as launch:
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

"""What goes wrong when every rank runs the script, under `din-parallel run --mode replicate`."""

import os
import signal

import launching
import other_hosts
import pytest
from launching import DIN_PARALLEL, Launch
from rank_scripts import MODEL, replicate, script, told

cluster = other_hosts.cluster


@pytest.mark.parametrize(
    "rank, failure, status, message",
    [
        (0, "raise KeyError('odd')", 1, "KeyError: 'odd'"),
        (1, "raise KeyError('odd')", 1, "KeyError: 'odd'"),
        (0, "sys.exit(5)", 5, "3 training steps"),
        (1, "sys.exit(5)", 1, "ended with status 5 on rank 1"),
        (1, "sys.exit()", 3, "rank 0 is at a training step, and rank 1 at the end of the script"),
    ],
)
def test_one_rank_ends_during_training(tmp_path, rank, failure, status, message):
    body = f"""
        for step in range(9):
            if RANK == {rank} and step == 3:
                {failure}
            session.run(update)
        """

    outcome = replicate(script(tmp_path, body))

    assert outcome.status == status
    assert outcome.stderr.count(message) == 1
    assert outcome.stderr.count("Traceback") == ("raise" in failure)
    assert ("different ways" in outcome.stderr) == (status == 3)


@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_fails_while_the_other_is_busy(tmp_path, rank):
    body = f"""
        if RANK == {rank}:
            raise KeyError("odd")
        time.sleep(600)
        """

    outcome = replicate(script(tmp_path, body, model=""))

    assert outcome.status == 1
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("KeyError: 'odd'") == 1


def test_killed_rank_ends_the_job(tmp_path):
    body = """
        session.run(update)
        if RANK:
            os.kill(os.getpid(), 9)
        session.run(update)
        """

    assert replicate(script(tmp_path, body)).status == 1


@pytest.mark.parametrize(
    "caught, status",
    [("KeyboardInterrupt", (0,)), ("KeyError", (1, -signal.SIGINT))],
)
def test_ctrl_c(tmp_path, caught, status):
    body = f"""
        saver = tf.train.Saver()
        gc.collect()  # The dataset leaves a graph behind, whose finalizer would drop a Ctrl-C.
        try:
            session.run(update)
            print("ready", flush=True)
            while True:
                session.run(update)
        except {caught}:
            print(saver.save(session, "./model"))
        """
    command = [*DIN_PARALLEL, "run", "-np", 2, "--mode", "replicate", script(tmp_path, body)]

    with Launch(command, cwd=tmp_path) as launch:
        launch.wait_for("ready")
        os.killpg(launch.process.pid, signal.SIGINT)
        outcome = launch.finish()

    assert outcome.status in status
    assert (tmp_path / "model.index").exists() == (outcome.status == 0)
    assert outcome.stderr.count("Traceback") == (outcome.status != 0)
    assert "din-parallel: error" not in outcome.stderr


def test_the_toolkit_leaves_no_garbage_whose_finalizer_could_drop_a_ctrl_c(tmp_path):
    model = MODEL.replace("session = ", "gc.collect(); gc.disable(); session = ")
    body = """
        session.run(update)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        tell([type(found).__name__ for found in gc.garbage if hasattr(type(found), "__del__")])
        """

    for resumes in (False, True):
        options = ["--checkpoint-dir", "saved", "--train-on"]
        outcome = replicate(script(tmp_path, body, model), options=options).succeeded()

        assert ("Python counters" in outcome.stderr) == resumes
        assert told(tmp_path) == [[], []]


def test_drift_that_no_run_gives_away_is_found_by_the_periodic_comparison(tmp_path):
    body = """
        from din_parallel.compat.seam import stand_in_of

        session.run(update)
        # As a faulty kernel would, behind the toolkit's back.
        stand_in_of(session)._replica.variables.restore({"weight": np.array(RANK, np.float32)})
        for _ in range(20):
            session.run(update)
        """

    outcome = replicate(script(tmp_path, body))

    assert outcome.status == 3
    assert outcome.stderr.count("on rank 1, the variable weight differs") == 1


@pytest.mark.parametrize("launcher", ["horovodrun", "hosts", "hosts, the other first"])
def test_other_launchers(tmp_path, cluster, launcher):
    path = script(
        tmp_path,
        """
        losses = [float(session.run([update, loss])[1]) for _ in range(2)]
        tell([losses, hash("word"), os.environ.get("LOGGED_IN_TO", "localhost")])
        """,
    )
    hosts = ["localhost", "localhost" if launcher == "horovodrun" else other_hosts.OTHER]
    hosts = hosts[::-1] if "first" in launcher else hosts

    if launcher == "horovodrun":
        outcome = replicate(path, launching.horovodrun)
    else:
        outcome = replicate(path, options=["-H", ",".join(hosts)], env=cluster)

    assert outcome.succeeded().report["rows_per_rank"] == [4, 4]
    first, second = told(tmp_path)
    assert first[:2] == second[:2] and first[0] == pytest.approx([3.5, 5.2**2 + 1.25])
    assert [first[2], second[2]] == hosts

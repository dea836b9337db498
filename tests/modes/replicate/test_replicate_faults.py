"""What goes wrong when every rank runs the script, under `din-parallel run --mode replicate`."""

import json
import os
import re
import signal
import textwrap
from pathlib import Path

import launching
import other_hosts
import pytest
from launching import DIN_PARALLEL, Launch, write

cluster = other_hosts.cluster
THREAD_POOLS = Path(__file__).parents[2] / "scripts" / "thread_pools.py"

# Only rank 0 is heard, so `tell` leaves each rank's results in a file.
PRELUDE = """
import gc, json, os, sys, time
import numpy as np
import tensorflow as tf
from din_parallel.modes.replicate.mode import ReplicateMode

RANK = ReplicateMode.current.world.rank

def tell(value):
    with open(f"{RANK}.json", "w") as file:
        json.dump(value, file)
"""
# The first step reads the rows 0 to 3, the second 4 to 7, and so on. Rank 1 gets the odd ones.
MODEL = """
rows = tf.data.Dataset.range(40).batch(2).repeat()
row = tf.data.make_one_shot_iterator(rows).get_next()
w = tf.Variable(0.0, name="weight")
loss = tf.reduce_mean(tf.square(w - tf.cast(row, tf.float32)))
update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
session = tf.Session()
session.run(w.initializer)
"""


@pytest.fixture
def script(tmp_path):
    def script(body, model=MODEL):
        prelude = PRELUDE if model else PRELUDE.replace("import tensorflow as tf\n", "")
        return write(tmp_path / "train.py", prelude + model + textwrap.dedent(body))

    return script


def replicate(path, launch=launching.run, options=(), **how):
    options = ["--mode", "replicate", *options]
    return launch(path, options=options, cwd=path.parent, timeout=90, **how)


def told(directory):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]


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
def test_one_rank_ends_during_training(script, rank, failure, status, message):
    body = f"""
        for step in range(9):
            if RANK == {rank} and step == 3:
                {failure}
            session.run(update)
        """

    outcome = replicate(script(body))

    assert outcome.status == status
    assert outcome.stderr.count(message) == 1
    assert outcome.stderr.count("Traceback") == ("raise" in failure)
    assert ("different ways" in outcome.stderr) == (status == 3)


@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_fails_while_the_other_is_busy(script, rank):
    body = f"""
        if RANK == {rank}:
            raise KeyError("odd")
        time.sleep(600)
        """

    outcome = replicate(script(body, model=""))

    assert outcome.status == 1
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("KeyError: 'odd'") == 1


@pytest.mark.parametrize("ending, status", [("sys.exit(5)", 5), ("sys.exit('no data')", 1)])
def test_status_and_output_are_the_scripts_own_once(script, ending, status):
    outcome = replicate(script(f"print('hello'); {ending}", model=""))

    assert (outcome.status, outcome.stdout) == (status, "hello\n")
    assert outcome.stderr.count("no data") == (status == 1)
    assert "din-parallel: error" not in outcome.stderr


def test_killed_rank_ends_the_job(script):
    body = """
        session.run(update)
        if RANK:
            os.kill(os.getpid(), 9)
        session.run(update)
        """

    assert replicate(script(body)).status == 1


@pytest.mark.parametrize(
    "caught, status",
    [("KeyboardInterrupt", (0,)), ("KeyError", (1, -signal.SIGINT))],
)
def test_ctrl_c(script, tmp_path, caught, status):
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
    command = [*DIN_PARALLEL, "run", "-np", 2, "--mode", "replicate", script(body)]

    with Launch(command, cwd=tmp_path, timeout=90) as launch:
        launch.wait_for("ready")
        os.killpg(launch.process.pid, signal.SIGINT)
        outcome = launch.finish()

    assert outcome.status in status
    assert (tmp_path / "model.index").exists() == (outcome.status == 0)
    assert outcome.stderr.count("Traceback") == (outcome.status != 0)
    assert "din-parallel: error" not in outcome.stderr


def test_the_toolkit_leaves_no_garbage_whose_finalizer_could_drop_a_ctrl_c(script, tmp_path):
    model = MODEL.replace("session = ", "gc.collect(); gc.disable(); session = ")
    body = """
        session.run(update)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        tell([type(found).__name__ for found in gc.garbage if hasattr(type(found), "__del__")])
        """

    for resumes in (False, True):
        outcome = replicate(script(body, model), options=["--checkpoint-dir", "saved"]).succeeded()

        assert ("Python counters" in outcome.stderr) == resumes
        assert told(tmp_path) == [[], []]


HABITS = """
import multiprocessing, random
seen = {}

# Row 5 is on rank 1, in the second step.
found = tf.gather(tf.ones([40]), tf.where(tf.equal(row, 5), row + 100, row))
checked = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.square(w - found)))
seen["errors"] = []
for step in range(4):
    try:
        session.run(checked)
    except tf.errors.InvalidArgumentError as error:
        seen["errors"].append([step, "105" in error.message])
seen["after errors"] = float(session.run(w))

losses = []
while not losses or losses[-1] < 150:
    losses.append(float(session.run([update, loss])[1]))
seen["losses"] = losses

with multiprocessing.Pool(2) as pool:
    seen["pool"] = pool.map(abs, [-1, -2])
    session.run(update)
seen["children"] = []
for _ in range(2):
    if not os.fork():
        with open(f"draws{RANK}", "a") as file:
            print(np.random.RandomState().rand(), file=file)
        sys.exit(7)
    seen["children"].append(os.WEXITSTATUS(os.wait()[1]))
seen["their draws"] = len(set(open(f"draws{RANK}")))
session.run(update)

seen["chance"] = [random.random(), np.random.rand(), np.random.RandomState().rand()]
seen["chance"] += [np.random.default_rng().random() for _ in range(2)]
seen["chance"] += [np.random.seed() or np.random.rand()]
seen["set"] = list({str(number) for number in range(30)})

session.run(tf.assign_add(w, 1e-5 * RANK))
session.run(update)
seen["after drift"] = float(session.run(w))
tell(seen)
"""


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("habits") / "train.py", PRELUDE + MODEL + HABITS)
    return [replicate(path, env={"PYTHONHASHSEED": None}).succeeded(), *told(path.parent)]


def test_error_in_one_ranks_rows_is_raised_on_all_and_training_goes_on(habits):
    _, first, second = habits

    assert first["errors"] == second["errors"] == [[1, True]]
    assert first["after errors"] == second["after errors"] == pytest.approx(1 - 0.8**3)


def test_early_stopping_stops_all_ranks_at_one_step(habits):
    _, first, second = habits

    assert first["losses"] == second["losses"] and first["losses"]


def test_pools_and_forked_children(habits):
    for seen in habits[1:]:
        assert (seen["pool"], seen["children"], seen["their draws"]) == ([1, 2], [7, 7], 2)


def test_chance_and_the_order_of_sets_agree(habits):
    _, first, second = habits

    assert (first["chance"], first["set"]) == (second["chance"], second["set"])
    assert len(set(first["chance"])) == len(first["chance"])


def test_drift_within_rounding_is_mended(habits):
    outcome, first, second = habits

    assert first["after drift"] == second["after drift"]
    assert outcome.report["drift_repairs"] == 1


@pytest.mark.parametrize("then", ["session.run(update)", "saver.save(session, './model')"])
def test_larger_drift_stops_the_run_and_names_the_variable(script, tmp_path, then):
    body = f"""
        saver = tf.train.Saver()
        session.run(update)
        session.run(tf.assign_add(w, 1.0 * RANK))
        {then}
        """

    outcome = replicate(script(body))

    assert outcome.status == 3
    assert outcome.stderr.count("on rank 1, the variable weight differs") == 1
    assert not list(tmp_path.glob("model*"))


def test_drift_that_no_run_gives_away_is_found_by_the_periodic_comparison(script):
    body = """
        from din_parallel.compat.seam import stand_in_of

        session.run(update)
        # As a faulty kernel would, behind the toolkit's back.
        stand_in_of(session)._replica.variables.restore({"weight": np.array(RANK, np.float32)})
        for _ in range(20):
            session.run(update)
        """

    outcome = replicate(script(body))

    assert outcome.status == 3
    assert outcome.stderr.count("on rank 1, the variable weight differs") == 1


def test_thread_pools_are_sized_and_pinned_on_every_rank(script, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    share = max(1, len(cores) // 2)

    replicate(
        script(THREAD_POOLS.read_text().replace("print(json.dumps(", "tell(("), "")
    ).succeeded()

    used = []
    for seen in told(tmp_path):
        intra, _, started = seen["default"]
        assert intra == share
        assert started and all(len(allowed) == share for allowed in started)
        assert (seen["own"][:2], seen["script"]) == ([3, 5], cores)
        used.append({core for allowed in started for core in allowed})
    assert len(cores) < 2 or not used[0] & used[1]


@pytest.mark.parametrize("launcher", ["horovodrun", "hosts", "hosts, the other first"])
def test_other_launchers(script, tmp_path, cluster, launcher):
    path = script("""
        losses = [float(session.run([update, loss])[1]) for _ in range(2)]
        tell([losses, hash("word"), os.environ.get("LOGGED_IN_TO", "localhost")])
        """)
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


def test_rank_that_mpi_calls_alone_does_not_train(tmp_path):
    path = write(tmp_path / "a.py", "import din_parallel; din_parallel.init(); print('started')")
    variables = {"SLURM_STEP_NUM_TASKS": 4}

    for outcome in (
        replicate(path, ranks=None, env=variables),
        launching.python(path, env=variables),
    ):
        assert (outcome.status, outcome.stdout) == (1, "")
        assert "MPI says that this one is alone" in outcome.stderr


@pytest.mark.parametrize(
    "words, message",
    [
        ("--accumulate 2 a.py", "--accumulate needs --mode replicate"),
        ("--mode split --lr-scale sqrt a.py", "--lr-scale needs --mode replicate"),
        ("--mode replicate --unsplittable single a.py", "is for split mode"),
        ("--mode replicate --plain a.py", "takes no other option"),
        ("--mode replicate --accumulate 0 a.py", "--accumulate"),
        ("--mode replicate --warmup-steps -1 a.py", "--warmup-steps"),
        ("--mode both a.py", "invalid choice"),
        ("--mode replicate -np 2 absent.py", "cannot open the script absent.py"),
        ("--mode replicate -np 2 --report absent/report a.py", "cannot write the report"),
    ],
)
def test_wrong_options(tmp_path, words, message):
    write(tmp_path / "a.py", "print('started')")

    outcome = launching.execute([*DIN_PARALLEL, "run", *words.split()], cwd=tmp_path)

    assert (outcome.status, outcome.stdout) == (2, "")
    assert len(re.findall(f"error: .*{message}", outcome.stderr)) == 1

"""What ordinary scripts do beside training, when every rank runs them."""

import os

import launching
import pytest
from conformance import SCRIPTS
from launching import write
from rank_scripts import MODEL, replicate, script, told

HABITS = """
import multiprocessing, random
seen = {"pools": pools}

# Row 7 is on rank 1, in the second step.
found = tf.gather(tf.ones([40]), tf.where(tf.equal(row, 7), row + 100, row))
checked = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.square(w - found)))
seen["errors"] = []
for step in range(4):
    try:
        session.run(checked)
    except tf.errors.InvalidArgumentError as error:
        seen["errors"].append([step, "107" in error.message])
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
    pools = (SCRIPTS / "thread_pools.py").read_text().replace("print(json.dumps(", "pools = ((")
    path = script(tmp_path_factory.mktemp("habits"), HABITS, pools + MODEL)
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


def test_thread_pools_are_sized_and_pinned_on_every_rank(habits):
    cores = sorted(os.sched_getaffinity(0))
    share = max(1, len(cores) // 2)

    used = []
    for pools in (seen["pools"] for seen in habits[1:]):
        intra, _, started = pools["default"]
        assert intra == share
        assert started and all(len(allowed) == share for allowed in started)
        assert (pools["own"][:2], pools["script"]) == ([3, 5], cores)
        used.append({core for allowed in started for core in allowed})
    assert len(cores) < 2 or not used[0] & used[1]


@pytest.mark.parametrize("ending, status", [("sys.exit(5)", 5), ("sys.exit('no data')", 1)])
def test_status_and_output_are_the_scripts_own_once(tmp_path, ending, status):
    outcome = replicate(script(tmp_path, f"print('hello'); {ending}", model=""))

    assert (outcome.status, outcome.stdout) == (status, "hello\n")
    assert outcome.stderr.count("no data") == (status == 1)
    assert "din-parallel: error" not in outcome.stderr


def test_rank_that_mpi_calls_alone_does_not_train(tmp_path):
    path = write(tmp_path / "a.py", "import din_parallel; din_parallel.init(); print('started')")
    variables = {"SLURM_STEP_NUM_TASKS": 4}

    for outcome in (
        replicate(path, ranks=None, env=variables),
        launching.python(path, env=variables),
    ):
        assert (outcome.status, outcome.stdout) == (1, "")
        assert "MPI says that this one is alone" in outcome.stderr


LAUNCHERS = {
    "run": ("", replicate),
    "adapter": (
        "import din_parallel as dp; dp.init()\n",
        lambda path, **how: launching.adapted(path, cwd=path.parent, **how),
    ),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_rank_gets_what_is_typed(tmp_path, launcher):
    start, launch = LAUNCHERS[launcher]
    body = """
        RANK or input("Only rank 0 asks this. ")
        seen = [input("Continue? "), sys.stdin.readline(), next(iter(sys.stdin)), sys.stdin.read()]
        try:
            input()
        except EOFError:
            tell(seen)
        """

    outcome = launch(
        script(tmp_path, body, "", start), stdin="no\nyes\n2\n3\nthe\nrest"
    ).succeeded()

    assert told(tmp_path) == [["yes", "2\n", "3\n", "the\nrest"]] * 2
    assert "Continue? " in outcome.stdout


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_that_reads_alone_gets_an_error(tmp_path, launcher):
    start, launch = LAUNCHERS[launcher]

    outcome = launch(script(tmp_path, "RANK and input()", "", start), stdin="yes\n")

    assert outcome.status == 3
    assert "standard input" in outcome.stderr

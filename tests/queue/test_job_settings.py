"""A job's working directory and environment, and the order of `queue status`."""

import math

import launching
import pytest
from launching import write_program
from queueing import events, prepare, record

from din_parallel.queue import board, sweep
from din_parallel.queue.state import JobFiles, JobStatus

SETTINGS = """\
defaults:
  command: [train, $HOME]
  workdir: ~/{name}
  env: {RATE: 0.10, PLACES: "{here}/src:${PLACES}", EMPTY: ""}
jobs:
  - name: plain
  - name: own
    workdir: data/{part}
    env: {RATE: "{lr}", PRICE: "$$5 {{lr}} {dir}"}
    grid: {lr: [1e-3, $PLACES], part: a}
  - {name: older, command: ["{here}"], grid: {here: there}}
"""


def test_settings_come_from_the_job_its_grid_and_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home")
    monkeypatch.setenv("PLACES", "lib")
    (tmp_path / "jobs.yaml").write_text(SETTINGS)

    plain, first, second, older = sweep.read(str(tmp_path / "jobs.yaml"))

    shared = {"RATE": "0.10", "PLACES": f"{tmp_path}/src:lib", "EMPTY": ""}
    assert (plain.command("/d"), plain.environment("/d")) == (["train", "$HOME"], shared)
    assert (str(plain.workdir("/d")), first.workdir("/d")) == ("/home/plain", tmp_path / "data/a")
    assert first.environment("/d") == {**shared, "RATE": "1e-3", "PRICE": "$5 {lr} /d"}
    assert second.environment("/d")["RATE"] == "$PLACES"
    assert older.command("/d") == ["there"]


def test_jobs_run_in_their_directories_with_their_variables(tmp_path):
    (tmp_path / "data" / "bin").mkdir(parents=True)
    work = f"echo $(pwd -P) $SEED $KEPT >>{tmp_path}/events"
    write_program(tmp_path / "data" / "bin" / "local-work", work)
    command = prepare(
        tmp_path,
        work,
        {"name": "a", "env": {"SEED": "{seed}"}, "grid": {"seed": [1, 2]}},
        {"name": "b", "workdir": "{dir}/new", "command": ["{here}/work"]},
        {"name": "c", "workdir": "data", "command": ["local-work"], "env": {"PATH": "bin:$PATH"}},
    )

    launching.execute([*command, "--devices=cpu:0"], env={"SEED": 0, "KEPT": "yes"}).succeeded()

    assert events(tmp_path) == [
        [str(tmp_path), "1", "yes"],
        [str(tmp_path), "2", "yes"],
        [f"{tmp_path}/jobs.runs/jobs/b/new", "0", "yes"],
        [f"{tmp_path}/data", "0", "yes"],
    ]
    assert record(tmp_path, "c")["command"] == [
        "env",
        "--chdir=data",
        "PATH=bin:$PATH",
        "local-work",
    ]


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"workdir": "absent"}, "absent, which is no directory"),
        ({"workdir": "{dir}"}, "starts './work', which is no program in"),
        ({"grid": {"lr": [1, 2]}}, "would run the same command"),
        ({"workdir": "$NOT_EXPORTED/"}, "$NOT_EXPORTED is not set"),
    ],
)
def test_nothing_starts_if_one_job_cannot(tmp_path, settings, complaint):
    command = prepare(tmp_path, "echo $1 >>events", {"name": "a"}, {"name": "b", **settings})

    outcome = launching.execute(command)

    assert (outcome.status, events(tmp_path)) == (2, [])
    assert complaint in outcome.stderr


def test_job_under_way_is_refused_if_its_settings_change(tmp_path):
    def run(**settings):
        return launching.execute(prepare(tmp_path, "echo $A >>events", {"name": "a", **settings}))

    run(env={"A": 1, "B": 2}).succeeded()
    run(env={"B": 2, "A": 1}, workdir="./", slices=2).succeeded()
    changed = run(env={"A": 3, "B": 2}, slices=3)

    assert changed.status == 2 and "has run with another command" in changed.stderr
    assert events(tmp_path) == [["1"], ["1"]]


@pytest.mark.parametrize("descending, order", [(False, "ecfabd"), (True, "acfebd")])
def test_jobs_without_the_scalar_come_last_either_way(tmp_path, descending, order):
    scores = {"a": 3, "b": math.nan, "c": 2, "d": None, "e": -1, "f": 2}
    prepare(tmp_path, "", *({"name": name} for name in scores))
    jobs = [JobStatus.of(JobFiles(tmp_path, job)) for job in sweep.read(f"{tmp_path}/jobs.yaml")]
    scalars = [{} if score is None else {"score": score} for score in scores.values()]

    table = board.final(jobs, scalars, "score", descending)

    assert "".join(line.split()[0] for line in table.splitlines()[2:-1]) == order


def test_status_sorts_the_event_files_greatest_first(tmp_path):
    import tensorflow.compat.v1 as tf

    *command, source = prepare(tmp_path, "", {"name": "low"}, {"name": "high"})
    for name, score in (("low", 1), ("high", 2)):
        with tf.Graph().as_default(), tf.summary.FileWriter(
            f"{tmp_path}/jobs.runs/jobs/{name}"
        ) as log:
            log.add_summary(tf.Summary(value=[{"tag": "score", "simple_value": score}]))

    shown = launching.execute([*command, "status", source, "--sort=score", "--descending"])
    without_a_tag = launching.execute([*command, "status", source, "--descending"])

    assert [line.split()[0] for line in shown.succeeded().stdout.splitlines()[2:4]] == [
        "high",
        "low",
    ]
    assert without_a_tag.status == 2 and "--sort TAG" in without_a_tag.stderr

"""A script that is started as a module, a directory, a line of code or a pasted command."""

import json
import shlex
import sys
import zipapp

import launching
import pytest
from launching import DIN_PARALLEL

from din_parallel.errors import UsageError
from din_parallel.launch import entry

SURROUNDINGS = """
    import os, sys
    print(__name__, __package__, __spec__ and __spec__.name, globals().get("__file__"))
    print(sys.argv, sys.path[0], sys.stdout.write_through, __debug__, sys.warnoptions)
    raise ValueError(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    for name in ("package/inner/train.py", "package/__main__.py", "app/__main__.py", "train.py"):
        launching.write(directory / name, SURROUNDINGS)
    launching.write(directory / "package/__init__.py", "import sys; print('in', sys.argv)")
    launching.write(directory / "train.sh", "python train.py")
    zipapp.create_archive(directory / "app", directory / "app.pyz")
    return directory


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "command",
    [
        "-m package.inner.train -m -- --exec -np 3",
        "-m package",
        "app --rate=1",
        "app.pyz",
        "python3 -u train.py -u",
        "python -OB -W ignore::UserWarning -mpackage.inner.train x",
        "python -c 'import sys; print(sys.argv, repr(sys.path[0]))' a",
    ],
)
def test_the_script_sees_what_python_would_show_it(project, command):
    words, how = shlex.split(command), {"cwd": project, "env": {"PYTHONUNBUFFERED": None}}
    expected = launching.python(*words[words[0].startswith("python") :], **how)
    actual = launching.execute([*DIN_PARALLEL, "run", "--plain", *words], **how)
    assert actual == expected and expected.stdout


def test_a_module_is_split_and_replicated_with_its_options(tmp_path):
    source = """
        import numpy as np, tensorflow as tf
        from . import RATE

        if __debug__:
            raise SystemExit("-O was lost")
        x = tf.data.Dataset.from_tensors(np.ones((4, 3), "f")).repeat().make_one_shot_iterator()
        loss = tf.reduce_mean(tf.layers.dense(x.get_next(), 2) ** 2)
        step = tf.train.GradientDescentOptimizer(RATE).minimize(loss)
        with tf.train.MonitoredSession() as session:
            session.run(step)
    """
    launching.write(tmp_path / "package/train.py", source)
    launching.write(tmp_path / "package/__init__.py", "RATE = 0.1")
    for run in (launching.run, launching.replicate):
        outcome = run("python", "-O", "-m", "package.train", cwd=tmp_path).succeeded()
        assert outcome.report["train_steps"]["split"] == 1


@pytest.mark.parametrize(
    "command, complaint",
    [
        ("-m absent.train", "there is no module named absent"),
        ("-m package/inner/train.py", "drop -m"),
        ("-m", "name a module"),
        ("package/inner", "has no __main__.py"),
        ("train.sh", "put --exec before it"),
        ("bash train.sh", "put --exec before it"),
        ("RATE=1 python train.py", "put it before din-parallel"),
        ("python -i train.py", "cannot start Python with -i"),
        ("python -u", "name the script after python"),
        ("/elsewhere/bin/python train.py", "is not din-parallel's own Python"),
    ],
)
def test_a_command_that_cannot_be_run_is_named(project, command, complaint):
    outcome = launching.execute([*DIN_PARALLEL, "run", *command.split()], cwd=project)
    assert outcome.status == 2 and complaint in outcome.stderr


@pytest.mark.parametrize(
    "command",
    [
        "-x.py a",
        "-m a.b -m",
        "--exec ./a.sh -- b",
        f"{sys.executable} -u -Wignore -m a",
        "python -c 1",
    ],
)
def test_a_job_gives_back_its_command(command):
    assert entry.parse(command.split()).command == command.split()


def test_an_unknown_extended_option_is_refused():
    with pytest.raises(UsageError, match="cannot start Python with -X"):
        entry.parse(["python", "-X", "importtime", "a.py"])


def test_a_module_may_write_over_an_earlier_report(project):
    (project / "report.json").write_text("stale")
    launching.execute(
        [*DIN_PARALLEL, "run", "--report=report.json", "-m", "package.inner.train"], cwd=project
    )
    assert json.loads((project / "report.json").read_text())["version"] == 1

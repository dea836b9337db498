"""`verify`, `explain` and `bench` leave the user's files as they were."""

import os
import sys
import tempfile
from pathlib import Path

import launching
import pytest
from launching import DIN_PARALLEL, Launch, snapshot

from din_parallel.native import build

SCRIPTS = Path(__file__).parents[1] / "scripts"
CARELESS = SCRIPTS / "careless.py"


@pytest.mark.every_stack
@pytest.mark.parametrize("place", [None, "/dev/shm"], ids=["same disk", "another disk"])
def test_random_changes_have_their_real_results_and_reach_the_disk_only_by_a_commit(
    tmp_path, place
):
    with tempfile.TemporaryDirectory(dir=place) as overlays:
        launching.python(
            SCRIPTS / "file_changes.py",
            *(tmp_path, overlays, 60),
            env={build.PRELOAD: build.library(build.SANDBOX)},
        ).succeeded()


@pytest.fixture
def temporary():
    """Its name is short, since multiprocessing makes sockets in it."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@pytest.fixture
def project(tmp_path):
    for name in ("out/model.index", "out/logs/a/b/c/old", "shell/old", "gfile/old", "train.log"):
        launching.write(tmp_path / "project" / name, f"the user's {name}")
    return tmp_path / "project"


@pytest.mark.parametrize(
    "command, said",
    [
        pytest.param("verify -np 2 --steps 5", "PASSED", marks=pytest.mark.every_stack),
        ("verify -np 2 --steps 5 --mode replicate", "PASSED"),
        ("explain", "is divided"),
    ],
)
def test_script_sees_its_own_changes_and_the_user_none(project, temporary, command, said):
    before = snapshot(project)
    is_alone = "replicate" not in command
    reporting = ["--report", "../report.json"] * command.startswith("verify")

    outcome = launching.execute(
        [*DIN_PARALLEL, *command.split(), *reporting, CARELESS, project / "out", int(is_alone)],
        cwd=project,
        env={"TMPDIR": temporary},
    ).succeeded()

    assert said in outcome.stdout and "read back" in outcome.stdout
    assert snapshot(project) == before
    assert not list(temporary.glob("din-parallel-*"))
    assert not reporting or project.with_name("report.json").stat().st_size


def test_killed_verify_harms_nothing_and_leaves_nothing(project, temporary):
    before = snapshot(project)
    command = [*DIN_PARALLEL, "verify", "-np", 2, "--steps", 10**6, CARELESS, "out", 1]

    with Launch(command, cwd=project, env={"TMPDIR": temporary}) as launch:
        launch.wait_for("read back")
        assert snapshot(project) == before
        launch.process.kill()
        launch.finish()

    assert snapshot(project) == before
    assert not list(temporary.glob("din-parallel-*"))


def test_without_a_compiler_the_script_does_not_run(tmp_path):
    script = launching.write(tmp_path / "a.py", "print('started')")
    code = (
        f"import sys; sys.prefix = {os.fspath(tmp_path)!r}; "
        "from din_parallel.commands.main import main; sys.exit(main())"
    )
    variables = {"CC": "no-such-compiler", "DIN_PARALLEL_CACHE": tmp_path}

    outcome = launching.execute([sys.executable, "-c", code, "explain", script], env=variables)

    assert (outcome.status, outcome.stdout) == (1, "")
    assert "Install a C compiler" in outcome.stderr

"""Each platform starts the script in the way in which the user has named it."""

import json
import shlex

import launching
import pytest
from deploying import deploy, manifests, refusal
from sagemaker_hosts import NO_AWS

from din_parallel.sagemaker import plan
from din_parallel.sagemaker.layout import Layout

SAGEMAKER = ["sagemaker", "--image=i", "--role=arn:aws:iam::123456789012:role/r", "--output=s3://b"]
COMMANDS = ["-m nmt.train -m", "python3 -u -m nmt.train", "--exec ./bin/train.sh a", "nmt"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, value in NO_AWS.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    launching.write(tmp_path / "code/nmt/__main__.py", "")
    launching.write(tmp_path / "code/nmt/train.py", "import nmt.options")
    launching.write(tmp_path / "code/nmt/options.py", "add_argument('--fast', action='store_true')")
    launching.write_program(tmp_path / "code/bin/train.sh", "")
    monkeypatch.chdir(tmp_path / "code")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_slurm_runs_the_command_as_it_was_typed(command, dashes):
    assert f"rank=(din-parallel run -- {command})" in deploy("slurm", *dashes, *command.split())


def run_words(tmp_path, command, **hyperparameters):
    request = json.loads(deploy(*SAGEMAKER, "--", *shlex.split(command)))
    made = plan.make({**request["HyperParameters"], **hyperparameters}, {}, 1, Layout(tmp_path))
    words = made.run_words(Layout(tmp_path))
    return " ".join(words[words.index("--") + 1 :])


@pytest.mark.parametrize("command", COMMANDS)
def test_sagemaker_uploads_the_working_directory_and_runs_the_command(tmp_path, capfd, command):
    assert run_words(tmp_path, command) == command
    assert f"the job expects {tmp_path / 'code'} at" in capfd.readouterr().err


def test_sagemaker_finds_a_modules_switches(tmp_path):
    assert run_words(tmp_path, "-m nmt.train", fast="true") == "-m nmt.train --fast"


@pytest.mark.parametrize(
    "command, words",
    [("-m a.b c", ["python", "-m", "a.b", "c"]), ("--exec ./a.sh c", ["./a.sh", "c"])],
)
def test_a_tf2_program_is_started_without_the_toolkit(command, words):
    _, job = manifests("--kind=multiworker", *command.split())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["command"] + container["args"] == words


def test_what_a_wrapper_cannot_do_is_refused_before_it_is_paid_for(capfd):
    assert "--checkpoint-dir" in refusal(capfd, "slurm", "--checkpoint-dir=a", "--exec", "a.sh")

"""Variables in a queue file mean what they would to a shell, or the file is refused."""

import pytest

from din_parallel.errors import UsageError
from din_parallel.queue import sweep

pytestmark = pytest.mark.every_stack


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    for name in ("ROOT", "OUT", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home")

    def read(job, defaults=""):
        text = f"defaults: {{name: a, command: [a], {defaults}}}\njobs: [{{{job}}}]"
        (tmp_path / "jobs.yaml").write_text(text)
        found = sweep.read(str(tmp_path / "jobs.yaml"))
        for training in found:
            training.variables.check_environment()
        return found

    return read


def test_entries_see_the_defaults_and_those_before_them(jobs):
    own = 'env: {OUT: "$ROOT/ckpt", PYTHONPATH: "/b:$PYTHONPATH", L: "~/x:~:a~"}, workdir: $OUT/w'

    (job,) = jobs(own, 'env: {ROOT: /data, PYTHONPATH: "/a:${PYTHONPATH}"}')

    assert job.environment("/d") == {
        "ROOT": "/data",
        "OUT": "/data/ckpt",
        "PYTHONPATH": "/b:/a:",
        "L": "/home/x:/home:a~",
    }
    assert str(job.workdir("/d")) == "/data/ckpt/w"
    assert "PYTHONPATH=/b:/a:${PYTHONPATH}" in job.signature


def test_a_default_that_is_replaced_needs_nothing(jobs):
    (job,) = jobs("env: {OUT: /x}", "env: {OUT: $ROOT}")

    assert job.environment("/d") == {"OUT": "/x"}


@pytest.mark.parametrize(
    "job",
    [
        'command: [sh, -c, "echo $LR"], env: {LR: "{lr}"}',
        'command: [nice, /bin/bash, -ec, "echo $LR"], env: {LR: "{lr}"}',
        'command: [echo, $LR_OTHER], env: {LR: "{lr}"}',
        'command: [echo, $LR, "{lr}"]',
        'workdir: "data/{lr}"',
    ],
)
def test_key_that_reaches_the_program_makes_two_jobs(jobs, job):
    assert len(jobs(job + ", grid: {lr: [1, 2]}")) == 2


DOUBLING = ", ".join(f"A{n + 1}: $A{n}$A{n}" for n in range(40))


@pytest.mark.parametrize(
    "job, complaint",
    [
        ('command: [echo, "--lr=$LR"], env: {LR: 1}', "would pass $LR as it stands"),
        ('command: [echo, "${{LR}}"], env: {LR: 1}', "would pass $LR as it stands"),
        ("command: [bash, train.sh, $LR], env: {LR: 1}", "would pass $LR as it stands"),
        ('workdir: "{dir}/{lr}", grid: {lr: [1, 2]}', "does not use {lr}"),
        ('workdir: "$OUT/{lr}", env: {OUT: "{dir}"}, grid: {lr: [1, 2]}', "does not use {lr}"),
        ("workdir: $ROOT/", "$ROOT is not set"),
        ("env: {OUT: $ROOT/ckpt, ROOT: /data}", "$ROOT is not set"),
        ("env: {ROOT: $ROOT/ckpt}", "$ROOT is not set"),
        ("env: {ROOT: $ROOT}", "$ROOT is not set"),
        ('env: {OUT: "/a:$ROOT"}', "$ROOT is not set"),
        ('env: {OUT: "${ROOT:-3}"}', "${ROOT:-3} needs a shell"),
        ("workdir: $(pwd)", "$(pwd) needs a shell"),
        ("env: {OUT: $1}", "$1 needs a shell"),
        ("env: {GPU: $CUDA_VISIBLE_DEVICES}", "only for each slice"),
        (f"env: {{A0: x, {DOUBLING}}}", "more than 20,000,000 characters"),
    ],
)
def test_what_would_mean_something_else_is_refused(jobs, job, complaint):
    with pytest.raises(UsageError, match="line 2: ") as failure:
        jobs(job)

    assert complaint in str(failure.value)

"""`din-parallel queue` on real processes, most of them small shell scripts."""

import functools
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import launching
import psutil
import pytest
import yaml
from deploying import deploy, refusal
from launching import DIN_PARALLEL, Launch
from queueing import BOTH, NEEDS_TWO_CORES, events, prepare, record, wait_for_events
from terminals import shown_on

RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "queue"

pytestmark = NEEDS_TWO_CORES


@pytest.fixture
def queue(tmp_path):
    return functools.partial(prepare, tmp_path)


def test_least_advanced_job_goes_first(queue, tmp_path):
    command = queue("echo $1 >>events", {"name": "a", "slices": 2}, {"name": "b", "slices": 4})

    outcome = launching.execute([*command, "--devices=cpu:1"]).succeeded()

    assert "".join(name for (name,) in events(tmp_path)) == "abbabb"
    assert outcome.stdout.endswith("2 done\n")


def test_free_device_does_the_slices_that_a_slow_one_cannot(queue, tmp_path):
    work = """
        echo $1 $(grep Cpus_allowed_list /proc/self/status | cut -f2) >>events
        [ $1 != slow ] || until [ $(wc -l <events) -ge 5 ]; do sleep 0.05; done
        """
    jobs = [{"name": "slow"}, {"name": "a", "slices": 2}, {"name": "b", "slices": 2}]

    launching.execute([*queue(work, *jobs), BOTH]).succeeded()

    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    assert sorted(events(tmp_path)) == [*[["a", second]] * 2, *[["b", second]] * 2, ["slow", first]]


def test_jobs_get_their_gpus_and_a_large_one_is_not_starved(queue, tmp_path, three_gpus):
    work = "echo $1 $CUDA_VISIBLE_DEVICES >>events"
    command = queue(work, {"name": "a", "slices": 2}, {"name": "large", "devices": 2})

    launching.execute(command, env={**three_gpus, "CUDA_VISIBLE_DEVICES": "2,0"}).succeeded()

    assert events(tmp_path) == [["a", "2"], ["large", "2,0"], ["a", "2"]]


def test_failing_job_is_retried_and_the_others_go_on(queue, tmp_path):
    work = 'echo $1 >>events; [ $1 = good ] || [ -e mended ] || { echo "no data"; exit 7; }'
    command = queue(work, {"name": "bad", "retries": 2}, {"name": "good", "slices": 2})

    outcome, again = launching.execute(command), launching.execute(command)

    assert (outcome.status, again.status) == (1, 1)
    assert sorted(events(tmp_path)) == [["bad"]] * 3 + [["good"]] * 2
    assert "bad: ended with status 7" in outcome.stdout and "1 failed, 1 done" in outcome.stdout
    assert (tmp_path / "jobs.runs/logs/bad.log").read_text().count("no data") == 3
    (tmp_path / "mended").touch()
    launching.execute([*command, "--retry-failed"]).succeeded()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_slice_is_neither_finished_nor_failed(queue, tmp_path, number):
    work = """
        trap 'echo $1 saved >>events; exit 143' TERM
        echo $1 begin >>events
        until [ -e go ]; do sleep 0.05; done
        """
    command = queue(work, {"name": "a"})
    with Launch(command) as launch:
        wait_for_events(tmp_path, 1)
        if number == signal.SIGKILL:  # As when the machine goes down.
            first = psutil.Process(launch.process.pid)
            for process in [first, *first.children(recursive=True)]:  # Parents first.
                subprocess.run(["kill", "-KILL", str(process.pid)], capture_output=True)
            launch.finish()
        else:
            os.killpg(launch.process.pid, number)
            assert launch.finish().status == 128 + number
            assert events(tmp_path)[-1] == ["a", "saved"]

    assert (record(tmp_path, "a")["slices"], record(tmp_path, "a")["failures"]) == (0, 0)
    (tmp_path / "go").touch()
    launching.execute(command).succeeded()
    assert record(tmp_path, "a")["slices"] == 1


def test_slice_that_succeeds_when_told_to_stop_does_not_end_its_job(queue, tmp_path):
    work = """
        trap 'echo $1 >>$DIN_PARALLEL_STEPS_FILE; exit 0' TERM
        echo $1 >>events
        while sleep 0.05; do :; done
        """
    # Each is named after the steps that it has trained.
    command = [*queue(work, {"name": "0", "slices": 3}, {"name": "5", "slices": 3}), BOTH]
    with Launch(command) as launch:
        wait_for_events(tmp_path, 2)
        queue(work, {"name": "0", "command": ["./work", "edited"]})
        assert "still running" in launching.execute(command, timeout=60).stderr
        launch.process.send_signal(signal.SIGINT)
        outcome = launch.finish()

    assert (record(tmp_path, "0")["slices"], record(tmp_path, "5")["slices"]) == (0, 1)
    assert outcome.stdout.endswith("but counts: its status was 0\n2 waiting\n")


def test_orphans_are_reaped_as_in_a_container(queue):
    adopting = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
signal.signal(signal.SIGCHLD, signal.SIG_IGN if sys.argv[1] == "ignored" else signal.SIG_DFL)
os.execv(sys.argv[2], sys.argv[2:])
"""
    work = """
        [ $1 = good ] || exit 7
        (sleep 0.1 & echo $! >orphan)
        while [ -e /proc/$(cat orphan) ]; do sleep 0.05; done
        """
    for children, name, status in (("heeded", "good", 0), ("ignored", "bad", 1)):
        command = [sys.executable, "-c", adopting, children, *queue(work, {"name": name})]

        outcome = launching.execute(command, timeout=60)

        assert outcome.status == status and outcome.stdout.endswith(("1 done\n", "1 failed\n"))


def test_what_cannot_run_is_refused_before_anything_does(queue, tmp_path):
    def complaint(job, *options):
        outcome = launching.execute([*queue("echo >>events", {"name": "new"}, job), *options])
        assert outcome.status == 2 and len(events(tmp_path)) == 1
        return outcome.stderr

    launching.execute(queue("echo >>events", {"name": "old"})).succeeded()

    assert "another command" in complaint({"name": "old", "command": ["./work", "more"]})
    assert "line 1: b asks for 3" in complaint({"name": "b", "devices": 3}, BOTH)
    assert "no program here" in complaint({"name": "b", "command": ["./absent"]})
    assert "cannot read '0'" in complaint({"name": "b"}, "--devices=0")
    assert "names gpu:0, but no GPU" in complaint({"name": "b"}, "--devices=gpu:0")
    assert "has 2 job(s)" in complaint({"name": "b"}, "--task=2")
    assert "not a directory" in complaint({"name": "b"}, "--out", tmp_path / "work")
    (tmp_path / "jobs.runs/state/old.json").write_text('{"version": 2}')
    assert "from a later din-parallel" in complaint({"name": "old"})


@pytest.mark.every_stack
def test_terminal_gets_a_table_that_is_redrawn_and_gives_way_to_a_stop(queue, tmp_path):
    screen, terminal = pty.openpty()
    work = "echo >>events; [ $1 != b ] || exec sleep 600"
    command = [*queue(work, {"name": "[b]模型"}, {"name": "b"}), "--devices=cpu:0"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": terminal}

    with subprocess.Popen(command, env={**os.environ, "TERM": "xterm"}, **streams) as process:
        try:
            wait_for_events(tmp_path, 2)
        finally:
            process.terminate()

    os.close(terminal)
    text = shown_on(screen)
    assert re.search(r"Job {6}State", text) and "[b]模型  done" in text
    assert "\x1b[1A\x1b[2K" * 4 in text  # Goes up over the old table.
    last_words = text.rpartition("\x1b[2K")[2]
    assert "waiting for 1 slice(s) to save" in last_words and "stopped" in last_words


def test_indexed_job_runs_one_job_a_pod(queue, tmp_path, capfd, monkeypatch):
    queue("echo $1 >>events", {"name": "a"}, {"name": "b", "slices": 2, "devices": 2})
    monkeypatch.chdir(tmp_path)
    words = ["kubernetes", "--queue=jobs.yaml", "--image=image", "--gpus", "--workdir=/work"]

    assert "writable --mount" in refusal(capfd, *words)
    spec = yaml.safe_load(deploy(*words, "--mount=claim:/work"))["spec"]

    (container,) = spec["template"]["spec"]["containers"]
    assert (spec["completionMode"], spec["completions"]) == ("Indexed", 2)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    index = next(variable["name"] for variable in container["env"] if "valueFrom" in variable)
    launching.execute(
        [word.replace(f"$({index})", "1") for word in container["command"]]
    ).succeeded()
    assert events(tmp_path) == [["b"], ["b"]]


@pytest.mark.every_stack
def test_queue_that_the_first_release_left_half_finished_goes_on(tmp_path):
    root = Path(shutil.copytree(RELEASED, tmp_path / "queue"))
    before = {name: record(root, name) for name in ("finished", "exhausted", "failing")}
    earlier = record(root, "größe-0.10-widey")

    status = launching.execute([*DIN_PARALLEL, "queue", "status", "jobs.yaml"], cwd=root)
    outcome = launching.execute([*DIN_PARALLEL, "queue", "jobs.yaml"], cwd=root)

    assert [" ".join(line.split()) for line in status.succeeded().stdout.splitlines()[2:]] == [
        "finished done 1/1 0:00:00",
        "exhausted done 0/2 0:00:00",
        "failing failed 0/2 0:00:00",
        "größe-1e-3-widey done 2/2 0:00:00",
        "größe-0.10-widey waiting 1/2 0:00:00",
        "exhausted: slice 1 trained no step, so the job has ended",
        f"failing: ended with status 7. See {root}/jobs.runs/logs/failing.log",
        "1 failed, 1 waiting, 3 done",
    ]
    assert outcome.status == 1 and outcome.stdout.endswith("1 failed, 4 done\n")
    assert events(root) == [["größe-0.10-widey"]]
    assert {name: record(root, name) for name in before} == before
    later = record(root, "größe-0.10-widey")
    assert (later.keys(), later["command"]) == (earlier.keys(), earlier["command"])
    assert later["slices"] == 2 and later["seconds"] > earlier["seconds"]

"""Under `din-parallel run`, a script sees and does what it would under plain `python`."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import launching
import pytest
from launching import BIN, DIN_PARALLEL, Launch, write

RUN_ON_2 = [*DIN_PARALLEL, "run", "-np", "2"]
SUMMARY = re.compile(r"^din-parallel: .*\n(  .*\n)*\Z", re.MULTILINE)

OBSERVER = """
    import atexit, json, multiprocessing, os, pickle, subprocess, sys, threading, time
    import sibling

    class Point:
        pass

    def square(number):
        return number * number

    def late():
        time.sleep(0.2)
        print("thread")

    if __name__ == "__main__":
        environment = subprocess.check_output(["env", "-0"]).decode().split("\\0")
        ignored = ("DIN_PARALLEL_TEST_LAUNCH=", "TF_USE_LEGACY_KERAS=")
        seen = {
            "argv": sys.argv,
            "file": __file__,
            "globals": sorted(globals()),
            "path": sys.path[0],
            "sibling": sibling.__file__,
            "pickled": type(pickle.loads(pickle.dumps(Point()))) is Point,
            "stdin": sys.stdin.read(),
            "environment": sorted(v for v in environment if not v.startswith(ignored)),
            "cores": sorted(os.sched_getaffinity(0)),
            "signals": [l for l in open("/proc/self/status") if l.startswith(("SigBlk", "SigIgn"))],
        }
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                seen[method] = pool.map(square, [2, 3])
        child = os.fork()
        if child == 0:
            sys.exit(5)
        seen["forked"] = os.waitpid(child, 0)[1]
        print(json.dumps(seen, indent=1))
        print("to stderr", file=sys.stderr)
        atexit.register(print, "exit handler")
        threading.Thread(target=late).start()
        os.chdir("/")
"""
AWKWARD_ARGUMENTS = ["--help", "--", "--report", "x", "-np", "9", ":", "", "a b", "é", "--ver"]

WAITER = """
    import os, time
    if os.fork() == 0:  # Holds copies of rank 0's descriptors, and ends with it.
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(0)
    print("ready", flush=True)
    time.sleep(600)
"""


def without_summary(stderr):
    script_part, summaries = SUMMARY.subn("", stderr)
    assert summaries == 1 and "din-parallel:" not in script_part, stderr
    return script_part


@pytest.mark.every_stack
@pytest.mark.parametrize("ranks", [None, 1, 3])
def test_script_sees_what_python_shows_it(tmp_path, ranks):
    write(tmp_path / "project/observer.py", OBSERVER)
    write(tmp_path / "project/sibling.py", "")
    how = {"cwd": tmp_path, "stdin": "typed\n", "env": {"OMPI_MCA_users_own": "1"}}
    expected = launching.python("project/observer.py", *AWKWARD_ARGUMENTS, **how).succeeded()
    count = ["-np", ranks] if ranks else []
    command = [BIN / "din-parallel", "run", *count, "--report", "report.json"]

    outcome = launching.execute([*command, "project/observer.py", *AWKWARD_ARGUMENTS], **how)

    assert outcome.succeeded().stdout == expected.stdout
    assert outcome.stdout.endswith("thread\nexit handler\n")
    assert without_summary(outcome.stderr) == expected.stderr == "to stderr\n"
    assert json.loads((tmp_path / "report.json").read_text())["world_size"] == (ranks or 1)


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(7)",
        "import sys; sys.exit('text')",
        "def fail():\n  import no_such_module\ntry:\n  1 / 0\nfinally:\n  fail()",
        "def (:",
        "raise KeyboardInterrupt",
        "import sys; sys.excepthook = lambda *_: sys.exit(9); 1 / 0",
    ],
)
def test_failure_reads_as_under_python_and_is_still_reported(tmp_path, source):
    script = write(tmp_path / "failing.py", source + "\n")
    expected = launching.python(script)

    outcome = launching.run(script)

    assert outcome.status == expected.status != 0
    assert without_summary(outcome.stderr) == expected.stderr
    assert outcome.report["world_size"] == 2


@pytest.mark.parametrize("mode, status", [("split", 0), ("split", 7), ("replicate", 0)])
def test_script_that_ends_by_os_exit_leaves_its_result_and_its_status(tmp_path, mode, status):
    trainer = Path(__file__).parents[1] / "scripts/stored_formats.py"
    ending = f"import os; sys.stdout.flush(); os._exit({status})"
    script = write(tmp_path / "abrupt.py", trainer.read_text() + ending)

    outcome = launching.run(
        script, 4, options=["--mode", mode, "--checkpoint-dir", tmp_path / "saved"]
    )

    assert outcome.status == status and '"global_step": 4' in outcome.stdout
    assert sum(outcome.report["train_steps"].values()) == 4 and "error:" not in outcome.stderr
    assert list(tmp_path.glob("saved/resume-*.ckpt-4.json"))


def test_abort_keeps_its_status_and_adds_no_noise(tmp_path):
    script = write(tmp_path / "abrupt.py", "import os; print('out', flush=True); os.abort()")

    assert launching.run(script, cwd=tmp_path) == launching.python(script, cwd=tmp_path)


@pytest.mark.every_stack
def test_ctrl_c_interrupts_the_script_once_and_it_can_go_on(tmp_path):
    script = write(
        tmp_path / "patient.py",
        """
        import time
        try:
            print("ready", flush=True)
            while True:  # Python overlooks a signal that comes just before a sleep begins.
                time.sleep(0.05)
        except KeyboardInterrupt:
            time.sleep(0.5)
            print("went on")
        """,
    )
    with Launch([*RUN_ON_2, script]) as launch:
        launch.wait_for("ready")
        os.killpg(launch.process.pid, signal.SIGINT)
        outcome = launch.finish()

    assert outcome.succeeded().stdout == "ready\nwent on\n"
    assert without_summary(outcome.stderr) == ""


@pytest.mark.parametrize(
    "number, said", [(signal.SIGTERM, "stopping, as SIGTERM"), (signal.SIGKILL, "error: rank 0 on")]
)
def test_killing_the_launcher_ends_every_process(tmp_path, number, said):
    with Launch([*RUN_ON_2, write(tmp_path / "waiter.py", WAITER)]) as launch:
        launch.wait_for("ready")
        launch.process.send_signal(number)
        outcome = launch.finish()

    assert outcome[:2] == (-number, "ready\n")
    assert outcome.stderr.startswith(f"din-parallel: {said}")
    assert "mpirun" not in outcome.stderr


def test_death_of_a_worker_stops_the_run_and_shows_the_cause(tmp_path):
    with Launch([*RUN_ON_2, write(tmp_path / "waiter.py", WAITER)]) as launch:
        launch.wait_for("ready")
        launch.rank(1).send_signal(signal.SIGSEGV)
        outcome = launch.finish()

    assert outcome.status == 1
    assert outcome.stderr.count("a worker died") == 1
    assert "Segmentation fault" in outcome.stderr


def test_worker_that_cannot_start_stops_the_run_and_shows_the_cause(tmp_path):
    write(
        tmp_path / "sitecustomize.py",
        """
        import os
        if os.environ.get("OMPI_COMM_WORLD_RANK") == "1":
            os.write(2, b"broken installation\\n")
            os._exit(4)
        """,
    )

    outcome = launching.run(write(tmp_path / "a.py", "print(1)"), env={"PYTHONPATH": tmp_path})

    assert (outcome.status, outcome.stdout) == (1, "")
    assert "broken installation" in outcome.stderr


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "ending",
    [
        "refuse()",
        "try:\n  refuse()\nexcept BaseException:\n  pass",
        "threading.Thread(target=refuse).start()",
        "atexit.register(lambda: swallow(refuse))",
    ],
    ids=["uncaught", "swallowed", "in a thread", "in an exit handler"],
)
def test_refusal_ends_with_status_3_and_is_said_once(tmp_path, ending):
    preamble = """
import atexit, contextlib, gc, threading
from din_parallel.modes.split.mode import SplitMode

(chief,) = [thing for thing in gc.get_objects() if type(thing) is SplitMode]
refuse = lambda: chief.cannot_split("The " + "reason.")

def swallow(action):
    with contextlib.suppress(BaseException):
        action()
"""
    outcome = launching.run(write(tmp_path / "refused.py", preamble + ending))

    assert outcome.status == 3
    # Python 3.7 has no hook to hide a thread's traceback, which also quotes the reason.
    assert len(re.findall("din-parallel: .*The reason", outcome.stderr)) == 1
    assert "Traceback" not in outcome.stderr or sys.version_info < (3, 8)
    assert outcome.report["world_size"] == 2


def test_horovodrun_runs_the_script_once_and_keeps_its_status(tmp_path):
    script = write(
        tmp_path / "child_environment.py",
        """
        import subprocess, sys
        print(sys.argv[1:], subprocess.getoutput("env | grep -c -e ^OMPI_ -e ^PMIX_"))
        sys.exit(3)
        """,
    )

    outcome = launching.horovodrun(script, "--help")

    assert (outcome.status, outcome.stdout) == (3, "['--help'] 0\n")
    assert outcome.report["world_size"] == 2


@pytest.mark.parametrize(
    "words, complaint",
    [
        (["-np", "2"], "name the script"),
        (["-np", "0", "a.py"], "not a number of ranks"),
        (["-np", "2", "absent.py"], "cannot open the script absent.py"),
        (["-np", "2", "--report", "absent/report.json", "a.py"], "cannot write the report"),
        (["--report", "a.py", "a.py"], "would overwrite the script"),
        (["--plain", "-np", "2", "a.py"], "takes no other option"),
    ],
)
def test_bad_command_line_fails_before_the_script_starts(tmp_path, words, complaint):
    write(tmp_path / "a.py", "print('started')")

    outcome = launching.execute([*DIN_PARALLEL, "run", *words], cwd=tmp_path)

    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr.count(complaint) == 1
    assert "Traceback" not in outcome.stderr


@pytest.mark.parametrize("words", [["--help"], ["--plain", "a.py"], ["-np", "1", "a.py"]])
def test_heavy_libraries_load_only_when_needed(tmp_path, words):
    write(tmp_path / "a.py", "")
    command = [sys.executable, "-X", "importtime", "-m", "din_parallel", "run", *words]

    imports = launching.execute(command, cwd=tmp_path).succeeded().stderr

    assert "din_parallel.commands" in imports
    assert not re.findall(r"\| +(tensorflow|horovod|mpi4py|absl)\b", imports)
    assert "-np" in words or not re.findall(r"\| +numpy\b", imports)

"""Ending process trees, and dying with a parent or of a signal."""

import signal
import subprocess
import sys

import launching
import pytest

from din_parallel import processes

pytestmark = pytest.mark.every_stack


def shell(source):
    """A shell in a session of its own, once it has printed a line."""
    child = processes.start(["sh", "-c", source], stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


@pytest.mark.parametrize(
    "trap, grace, is_urgent, status",
    [
        ("exit 7", 60, False, 7),
        ("exit 7", 0, False, -signal.SIGKILL),
        ("", 0.1, False, -signal.SIGKILL),
        ("", 600, True, -signal.SIGKILL),
    ],
)
def test_a_tree_gets_its_grace_and_is_then_killed(trap, grace, is_urgent, status):
    with shell(f"trap '{trap}' TERM; sh -c 'echo; exec sleep 600' & wait; sleep 600") as child:
        members = processes.tree(child.pid)

        processes.end(lambda: processes.group(child.pid), grace, lambda: is_urgent)

        assert len(members) == 2 and not any(map(processes.is_alive, members))
        assert child.wait(30) == status


def test_a_group_is_found_after_its_leader_has_gone():
    with shell("sleep 600 & echo") as child:
        child.wait(30)
        (orphan,) = processes.group(child.pid)

        processes.end(lambda: processes.group(child.pid))

        assert processes.tree(child.pid) == [] and not processes.is_alive(orphan)


def test_a_logged_child_gives_its_status_and_both_streams():
    words = ["sh", "-c", "echo out; echo error >&2; exit 3"]

    assert processes.run_logged(words, lambda child: child.wait(30)) == (3, "out\nerror\n")


def test_a_logged_child_that_outlasts_its_wait_is_ended_with_its_children():
    members = []

    def wait(child):
        processes.wait_until(lambda: len(processes.tree(child.pid)) == 2, 30)
        members.extend(processes.tree(child.pid))
        child.wait(0)

    status, _ = processes.run_logged(["sh", "-c", "sleep 600 & wait"], wait)

    assert status is None
    assert len(members) == 2 and not any(map(processes.is_alive, members))


def test_a_child_dies_with_a_parent_that_dies_of_an_ignored_signal_on_a_thread():
    code = (
        "import signal, threading; from din_parallel import processes; "
        "processes.start(['sleep', '600']); signal.signal(signal.SIGHUP, signal.SIG_IGN); "
        "threading.Thread(target=processes.die_of, args=[signal.SIGHUP]).start()"
    )

    # A launch fails if it leaves a process.
    assert launching.execute([sys.executable, "-c", code]).status == -signal.SIGHUP

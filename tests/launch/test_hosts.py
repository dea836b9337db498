"""Host lists and hostfiles, and launches over a fake ssh that stays on this machine."""

import os
import signal

import launching
import other_hosts
import pytest
from launching import DIN_PARALLEL, Launch, write
from other_hosts import OTHER, UNREACHABLE

from din_parallel.errors import UsageError
from din_parallel.launch import hosts
from din_parallel.launch.hosts import Host

cluster = other_hosts.cluster

A2_B1 = [Host("a", 2), Host("b.example", 1)]


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb.example slots=1\n",
        b"a:2\nb.example",
        b"\xef\xbb\xbfa slots=2\r\nb.example:1\r\n",
        b"a:2\rb.example:1\r",
        b"# caf\xe9\n\n  a\tslots = 2  max_slots=4 # first\nb.example\xc2\xa0slots=1\n\n",
        "a slots=2\r\nb.example\r\n".encode("utf-16"),
        "\ufeffa slots=2\nb.example\n".encode("utf-16-be"),
    ],
)
def test_hostfile_forms(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)

    assert hosts.read_file(str(tmp_path / "hosts")) == A2_B1


@pytest.mark.parametrize(
    "line", ["b slots=two", "b 2", "b:0", "b:-1", "b:", "b:2,c:2", "b slot=2", "-oProxy", "b:2.5"]
)
def test_bad_hostfile_line_is_named(tmp_path, line):
    path = write(tmp_path / "hosts", f"# hosts\na:2\n{line}\n")

    with pytest.raises(UsageError, match="line 3") as failure:
        hosts.read_file(str(path))

    assert line in str(failure.value)


def test_a_name_in_another_encoding_is_not_guessed(tmp_path):
    (tmp_path / "hosts").write_bytes(b"a:2\ncaf\xe9:2\n")

    with pytest.raises(UsageError, match=r"line 2: cannot read 'caf.:2'"):
        hosts.read_file(str(tmp_path / "hosts"))


def test_hostfile_of_an_mpijob(tmp_path):
    names = [f"din-worker-{index}.din.team-2.svc.cluster.local" for index in range(2)]
    path = write(tmp_path / "hostfile", "".join(f"{name} slots=4\n" for name in names))

    assert hosts.read_file(str(path)) == [Host(name, 4) for name in names]


def test_empty_or_absent_hostfile(tmp_path):
    with pytest.raises(UsageError, match="names no host"):
        hosts.read_file(str(write(tmp_path / "hosts", "# none\n")))
    with pytest.raises(UsageError, match="cannot read the hostfile"):
        hosts.read_file(str(tmp_path / "absent"))


def test_host_list():
    assert hosts.parse_list("a:2, b.example") == A2_B1
    with pytest.raises(UsageError, match="-H: cannot read ''"):
        hosts.parse_list("a:2,,b:2")


def test_ranks_fill_the_hosts_in_order():
    offered = hosts.parse_list("a:1,b:2,a:1,c:2")

    assert hosts.place(offered, None) == [("a", 2), ("b", 2), ("c", 2)]
    assert hosts.place(offered, 3) == [("a", 2), ("b", 1)]
    with pytest.raises(UsageError, match="-np 7 is more than the 6 slot"):
        hosts.place(offered, 7)


@pytest.mark.parametrize("first, second", [("localhost", OTHER), (OTHER, "localhost")])
def test_script_runs_on_the_first_host_with_every_slot_used(tmp_path, cluster, first, second):
    script = write(
        tmp_path / "where.py",
        """
        import os, sys
        print(os.environ.get("LOGGED_IN_TO", "localhost"), os.environ["GREETING"], sys.argv[1:])
        print(input(), [name for name in os.environ if name.startswith(("PMIX_", "OMPI_COMM"))])
        sys.exit(5)
        """,
    )
    options = ["--hostfile", write(tmp_path / "hosts", f"{first} slots=1\n{second}:2\n")]

    outcome = launching.run(script, ":", ranks=None, options=options, env=cluster, stdin="in\n")

    assert (outcome.status, outcome.stdout) == (5, f"{first} a b [':']\nin []\n")
    assert outcome.report["world_size"] == 3
    assert "mpirun" not in outcome.stderr


@pytest.mark.every_stack
def test_ctrl_c_reaches_a_script_on_another_host(tmp_path, cluster):
    script = write(
        tmp_path / "patient.py",
        """
        import time
        try:
            print("ready", flush=True)
            while True:  # Python overlooks a signal that comes just before a sleep begins.
                time.sleep(0.05)
        except KeyboardInterrupt:
            print("went on")
        """,
    )
    with Launch([*DIN_PARALLEL, "run", "-H", f"{OTHER}:2", script], env=cluster) as launch:
        launch.wait_for("ready")
        os.killpg(launch.process.pid, signal.SIGINT)

        assert launch.finish().succeeded().stdout == "ready\nwent on\n"


@pytest.mark.parametrize("listed", [f"localhost,{UNREACHABLE}", f"{UNREACHABLE},localhost"])
def test_unreachable_host_is_explained(tmp_path, cluster, listed):
    script = write(tmp_path / "a.py", "print('started')")

    outcome = launching.run(script, options=["-H", listed], env=cluster)

    assert outcome.status != 0 and outcome.stdout == ""
    assert f"no route to {UNREACHABLE}" in outcome.stderr
    assert "could not start" in outcome.stderr

"""benchmarks/link.py: two hosts in network namespaces."""

import json
import subprocess
import sys
from pathlib import Path

import launching
import pytest
from other_hosts import hosts_or_skip

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

from link import Unavailable, two_hosts

PAYLOAD, MEGABITS = 2_000_000, 40


def test_a_payload_between_two_hosts_is_counted_and_slowed(tmp_path):
    script = launching.write(
        tmp_path / "swap.py",
        f"""
        import json, os, socket, time
        from mpi4py.MPI import COMM_WORLD as world

        seconds = []
        for root in (0, 1):
            started = time.monotonic()
            world.Barrier()
            world.Bcast(bytearray({PAYLOAD}), root)
            world.Barrier()
            seconds.append(time.monotonic() - started)
        places = world.gather([socket.gethostname(), sorted(os.sched_getaffinity(0))])
        if places:
            print(json.dumps([*zip(*places), seconds]))
        """,
    )
    with hosts_or_skip(MEGABITS) as link:
        command = [*link.prefix, *link.mpirun, sys.executable, script]
        names, cores, seconds = launching.execute(command, env=link.environment).json()

        assert 2 * PAYLOAD < link.bytes_sent() < 2.4 * PAYLOAD
        routes = launching.execute([*link.prefix, "ip", "-json", "route"]).stdout

    assert link.hosts == "{}:1,{}:1".format(*names) and names[0] != names[1]
    assert not set(cores[0]) & set(cores[1]) or len(cores[0]) == 1
    assert min(seconds) > 0.9 * PAYLOAD * 8 / (MEGABITS * 1e6)
    assert [route["dst"] for route in json.loads(routes)] == ["10.213.0.0/30"]


def test_ctrl_c_leaves_nothing():
    with pytest.raises(KeyboardInterrupt), hosts_or_skip(None) as link:
        command = [*link.prefix, "sh", "-c", "echo; exec sleep 60"]
        guest = subprocess.Popen(command, stdout=subprocess.PIPE)
        guest.stdout.readline()
        raise KeyboardInterrupt

    with guest:
        assert guest.wait(10) < 0
    assert not Path(link.environment["OMPI_MCA_plm_rsh_agent"]).exists()
    with pytest.raises(FileNotFoundError):
        link.bytes_sent()


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(Unavailable, match=r"root|ip, tc"), two_hosts():
        pass

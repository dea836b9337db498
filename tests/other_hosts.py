"""Other hosts on this machine: behind a fake ssh, or in network namespaces."""

import contextlib
import sys
from pathlib import Path

import launching
import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))

from link import Unavailable, two_hosts

# Loopback addresses that belong to no interface, so Open MPI takes them for other machines.
OTHER, UNREACHABLE = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def cluster(tmp_path):
    """Variables that make mpirun reach "other hosts" through a login-like local shell."""
    ssh = launching.write_program(
        tmp_path / "fake-ssh",
        f"""
        while [ "${{1#-}}" != "$1" ]; do shift; done
        host=$1; shift
        [ $host = {UNREACHABLE} ] && echo "no route to $host" >&2 && exit 255
        mkdir -p {tmp_path}/$host
        exec env -i PATH="$PATH" HOME="$HOME" {launching.MARK}=${launching.MARK} \\
            TMPDIR={tmp_path}/$host LOGGED_IN_TO=$host sh -c "$*"
        """,
    )
    return {
        "OMPI_MCA_plm_rsh_agent": ssh,
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "GREETING": "a b",
    }


@contextlib.contextmanager
def hosts_or_skip(megabits):
    try:
        with two_hosts(megabits) as link:
            yield link
    except Unavailable as reason:
        pytest.skip(str(reason))

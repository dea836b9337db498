"""A private network, /run and process table, for tests that start servers."""

import subprocess

import psutil
import pytest
from launching import Launch

_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PREPARE = """
    set -e
    ip link set lo up
    # Open MPI and glibc both want an interface beside lo. This one leads nowhere.
    ip link add bridge0 type bridge
    ip address add 192.0.2.1/24 dev bridge0
    ip link set bridge0 up
    hostname enclosure
    mount -t tmpfs -o mode=755 none /run
    while [ $# -gt 0 ]; do mount --bind "$1" "$2"; shift 2; done
    echo ready
    sleep infinity &
    wait
"""


class Enclosure(Launch):
    """Everything in it ends with it. `files` replaces the text of system files, inside only."""

    def __init__(self, directory, files):
        if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make namespaces")
        binds = []
        for number, (target, text) in enumerate(files.items()):
            (directory / f"file-{number}").write_text(text)
            binds += [directory / f"file-{number}", target]
        super().__init__([*_UNSHARE, "bash", "-c", _PREPARE, "-", *binds])
        self.wait_for("ready")
        (self.first_process,) = psutil.Process(self.process.pid).children()

    def enter(self, cwd):
        """The words that start a command inside."""
        spaces = ["--net", "--uts", "--pid", "--mount"]
        return ["nsenter", f"--target={self.first_process.pid}", *spaces, "env", "-C", str(cwd)]

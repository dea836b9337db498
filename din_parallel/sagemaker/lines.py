"""A connection from the first host to each other one: it carries their keys, then the job's end.

The hosts share no secret. A peer is believed when it calls from the address that SageMaker's
name service gives for a host of this job, as MPI's own traffic is.
"""

import contextlib
import json
import select
import socket
import time
from typing import Any, Callable, Dict, Optional, Tuple, TypeVar

from din_parallel.errors import ToolkitError, say
from din_parallel.sagemaker.layout import Cluster
from din_parallel.sagemaker.ssh import Identity

T = TypeVar("T")

PORT = 2221
# Hosts start once their own data has arrived. AWS's runner waits as long.
_PATIENCE_SECONDS = 3600
_REPLY_SECONDS = 10
_RETRY_SECONDS = 0.25
_LONGEST_MESSAGE = 1 << 16


class Line:
    """Messages of JSON. A broken connection reads as None."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_REPLY_SECONDS)
        self._connection = connection
        # Unbuffered, or `select` would miss a message that arrived with the one before.
        self._reader = connection.makefile("rb", buffering=0)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def has_news(self) -> bool:
        return bool(select.select([self._connection], [], [], 0)[0])

    def receive(self) -> Any:
        try:
            return json.loads(self._reader.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            return None

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


Peers = Dict[str, Tuple[Line, Identity]]


def meet(cluster: Cluster, own: Identity) -> Peers:
    """The first host gets all the others, and each of those the first."""
    if not cluster.leads:
        first = cluster.hosts[0]
        return {first: _keep_trying(lambda: _call(first, own), lambda: f"{first} did not answer")}
    peers: Peers = {}
    awaited = {resolve(host): host for host in cluster.hosts[1:]}
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", PORT))
        server.listen(len(awaited) + 8)
        server.settimeout(_RETRY_SECONDS)
        while awaited:
            address, line, identity = _keep_trying(
                lambda: _answer(server, awaited, own),
                lambda: f"no call came from {', '.join(awaited.values())}",
            )
            peers[awaited.pop(address)] = line, identity
    return peers


def resolve(host: str) -> str:
    """A host's name appears only some time after the job has started."""
    return _keep_trying(lambda: socket.gethostbyname(host), lambda: f"{host} got no address")


def _call(host: str, own: Identity) -> Tuple[Line, Identity]:
    line = Line(socket.create_connection((host, PORT), _REPLY_SECONDS))
    line.send(own)
    return line, _identity_on(line)


def _answer(
    server: socket.socket, awaited: Dict[str, str], own: Identity
) -> Optional[Tuple[str, Line, Identity]]:
    connection, (address, _) = server.accept()
    if address not in awaited:
        say(f"warning: ignored a call from {address}, which is none of the hosts still awaited.")
        connection.close()
        return None
    line = Line(connection)
    identity = _identity_on(line)
    line.send(own)
    return address, line, identity


def _identity_on(line: Line) -> Identity:
    try:
        return Identity.parse(line.receive())
    except ValueError:
        line.close()
        raise


def _keep_trying(attempt: Callable[[], Optional[T]], problem: Callable[[], str]) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            result = attempt()
            if result is not None:
                return result
        time.sleep(_RETRY_SECONDS)
    raise ToolkitError(
        f"{problem()} within {_PATIENCE_SECONDS} s. In a VPC, the security group must allow all "
        f"traffic among its members, port {PORT} included."
    )

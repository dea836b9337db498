"""The watchdogs' own connections: each to rank 0's, apart from MPI, which may be stuck."""

import contextlib
import hmac
import json
import socket
import threading
import time
from typing import Any, Callable, List, Optional

import psutil

from din_parallel.launch.faults.protocol import Settings

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 3
_LONGEST_LINE = 4096

# Is given a rank, what it has said, and a detail.
Listener = Callable[[int, str, Any], None]


def listen(is_one_host: bool) -> socket.socket:
    listener = socket.socket()
    listener.bind((_LOOPBACK if is_one_host else "", 0))
    listener.listen(socket.SOMAXCONN)
    return listener


def own_addresses(is_one_host: bool) -> List[str]:
    """Those that MPI is using come first, since theirs is the link that matters."""
    if is_one_host:
        return [_LOOPBACK]
    process = psutil.Process()
    connections = getattr(process, "net_connections", None) or process.connections
    used = [one.laddr.ip for one in connections("tcp4") if one.raddr]
    interfaces = psutil.net_if_addrs().values()
    present = [own.address for each in interfaces for own in each if own.family == socket.AF_INET]
    return [address for address in dict.fromkeys(used + present) if address != _LOOPBACK]


def in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Peer:
    """Another rank's watchdog."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._lines = connection.makefile("rb")

    def send(self, kind: str, detail: Any = None) -> None:
        """Never waits: a peer that does not read will be found silent."""
        with contextlib.suppress(OSError):
            self._connection.send(f"{json.dumps([kind, detail])}\n".encode(), socket.MSG_DONTWAIT)

    def receive(self) -> List[Any]:
        try:
            kind, detail = json.loads(self._lines.readline(_LONGEST_LINE))
        except (OSError, ValueError, TypeError):
            return ["gone", None]
        return [kind, detail]

    def relay(self, rank: int, listener: Listener) -> None:
        self._connection.settimeout(None)
        kind, detail = "joined", self
        while kind != "gone":
            listener(rank, kind, detail)
            kind, detail = self.receive()
        listener(rank, kind, detail)


def accept_workers(settings: Settings, listener: Listener) -> None:
    def admit(peer: Peer) -> None:
        token, rank = peer.receive()
        if hmac.compare_digest(ascii(token), ascii(settings.token)):
            peer.send("welcome")
            peer.relay(rank, listener)

    server = socket.socket(fileno=settings.listener)
    while True:
        with contextlib.suppress(ConnectionError):
            in_background(admit, Peer(server.accept()[0]))


def connect_to_rank_0(settings: Settings, listener: Listener) -> None:
    peer = next(filter(None, (_connect(address, settings) for address in settings.addresses)), None)
    if peer:
        peer.relay(0, listener)
    else:
        time.sleep(_CONNECT_SECONDS)  # A job that is over already needs no warning.
        listener(0, "unreachable", None)


def _connect(address: str, settings: Settings) -> Optional[Peer]:
    try:
        peer = Peer(socket.create_connection((address, settings.port), _CONNECT_SECONDS))
    except OSError:
        return None
    peer.send(settings.token, settings.rank)
    return peer if peer.receive()[0] == "welcome" else None

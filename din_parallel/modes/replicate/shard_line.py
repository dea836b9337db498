"""How a replica reaches the shards of all ranks."""

import os
import threading
from typing import Any, Callable, Dict, List, Optional, Sequence, TypeVar

from din_parallel.engine.replica import Replica
from din_parallel.engine.shard_store import IN_A_FORK, Line, Order, perform
from din_parallel.graph import shards
from din_parallel.modes.replicate.shard_server import ShardServer
from din_parallel.runtime.group import Group

T = TypeVar("T")


class ReplicaLine(Line):
    """There is one for a session."""

    has_workers = False

    def __init__(self, group: Group, server: ShardServer, replica: Replica, size: int) -> None:
        self.size = size
        self._group, self._server, self._replica = group, server, replica
        self.session: Optional[int] = None
        # Held while this rank's shards change. A thread that prepares input may wait for it.
        self.computing = threading.RLock()
        self._process = os.getpid()
        # The shards, once the session has been closed.
        self._kept: Dict[str, Any] = {}
        self._reading = threading.Lock()

    def enrol(self) -> None:
        """Collective."""
        if len(set(self._group.allgather("the sharding of variables", self.session))) > 1:
            self._group.notices.refuse(
                "the ranks shard the variables of different sessions.\n  Have all ranks open the "
                "same sessions, or pass --shard=never."
            )
        self.session = self.session or self._server.enrol(self._read)

    def ask(self, orders: Sequence[Order]) -> List[Dict[str, Any]]:
        """The other ranks store their own rows themselves."""
        return [
            perform(self._replica, order)
            if rank == self._group.rank
            else self._server.read(self.session or 0, rank, dict(order.read))
            if order.read
            else {}
            for rank, order in enumerate(orders)
        ]

    def between_steps(self, job: Callable[[], T]) -> T:
        if os.getpid() != self._process:
            self._group.notices.refuse(IN_A_FORK)
        with self.computing:
            return job()

    def meets(self, topic: str) -> bool:
        has_met = self._group.all_at(topic)
        if has_met:
            self.enrol()
        return has_met

    def from_chief(self, action: Callable[[], T]) -> T:
        return self._group.from_chief("the sharding of variables", action)

    def close(self) -> None:
        """Another rank may still want to read this one's shards, so they outlive the session."""
        if self.session is None or os.getpid() != self._process:
            return
        variables = self._replica.variables
        with self.computing:
            for name in [name for name in variables.names() if name.startswith(shards.PREFIX)]:
                with self._reading:
                    found = variables.read([name])
                    self._kept.update(found)
                    variables.restore({n: rows[:0].copy() for n, rows in found.items()})
        self._server.leave(self.session)
        self.session = None

    def _read(self, wanted: Dict[str, Any]) -> Dict[str, Any]:
        with self._reading:
            live = {name: rows for name, rows in wanted.items() if name not in self._kept}
            found = perform(self._replica, Order(read=live)) if live else {}
        kept = {name: self._kept[name] for name in wanted.keys() - live.keys()}
        return {**found, **{n: x if wanted[n] is None else x[wanted[n]] for n, x in kept.items()}}

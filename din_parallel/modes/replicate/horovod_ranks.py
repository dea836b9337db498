"""Lets a script that has been ported to Horovod be one of the replicas, as under `horovodrun`."""

from collections import Counter
from typing import TYPE_CHECKING, NoReturn

from din_parallel.runtime import python_rng
from din_parallel.runtime.script_world import Place, Ranks

if TYPE_CHECKING:
    from din_parallel.modes.replicate.mode import ReplicateMode


class HorovodRanks(Ranks):
    """From its `hvd.init` on, the script shards its own input and chooses who writes its files."""

    def __init__(self, mode: "ReplicateMode") -> None:
        self._mode = mode
        self._unseeded = python_rng.state()
        world, hosts = mode.world, mode.group.hosts
        counts = Counter(hosts)
        across = [host for host, count in counts.items() if count > world.local_rank]
        is_homogeneous = len(set(counts.values())) == 1
        self.place = Place(*world[:4], across.index(hosts[world.rank]), len(across), is_homogeneous)

    def join(self) -> None:
        mode = self._mode
        mode.sharding.automatic, mode.uses_horovod = False, True
        if self.place.size > 1:
            # Many such scripts shard nothing, and count on each rank to draw other batches.
            python_rng.part_if_untouched(self._unseeded, self.place.rank)
            mode.start_horovod("hvd.init()")

    def refuse(self, reason: str) -> NoReturn:
        self._mode.notices.refuse(
            f"the script {reason}.\n  Use split mode, the default, or start it with horovodrun."
        )

"""Finds out that a script has been ported to Horovod or MPI, and so needs no replicating."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any, NoReturn

from din_parallel.runtime import python_rng
from din_parallel.runtime.script_world import Place, Ranks

if TYPE_CHECKING:
    from din_parallel.modes.replicate.mode import ReplicateMode

WAY_OUT = "Use split mode, the default, or start it with horovodrun."

# With these a plain script may label its output, or wait for a file.
_HARMLESS = re.compile("_.*|rank|Get_rank|Abort|[Bb]arrier")
_COLLECTIVE = re.compile("barrier|bcast|scatter|gather|reduce|alltoall|scan|dup|clone|split", re.I)
# Nor can these bring what other ranks have learnt to rank 0.
_ONE_WAY = re.compile("size|Get_size|[Bb]cast")
# Ranks that train apart and then average their weights do so well before this.
_MOST_STEPS_APART = 1000
_NEVER_JOINED = (
    "uses its ranks itself, but has reduced neither gradients nor weights, so its model has seen "
    "only one rank's data. Wrap its optimizer in hvd.DistributedOptimizer"
)


class ScriptRanks(Ranks):
    def __init__(self, mode: "ReplicateMode") -> None:
        self._mode = mode
        # The states of Python's generators before the script, and before the ranks' own draws.
        self._unseeded = python_rng.state()
        self._shared: Any = None
        self._have_all_ported = False
        # Whether anything has been reduced or gathered.
        self.has_combined = False
        # The updates that have had no collective.
        self._steps_apart = 0
        world, hosts = mode.world, mode.group.hosts
        counts = Counter(hosts)
        across = [host for host, count in counts.items() if count > world.local_rank]
        is_homogeneous = len(set(counts.values())) == 1
        self.place = Place(*world[:4], across.index(hosts[world.rank]), len(across), is_homogeneous)
        mode.sharding.on_adapter = self._leave_to_adapter

    def join(self) -> None:
        self._port("calls hvd.init()")
        self._have_all_ported = True
        if self.place.size > 1:
            self._mode.start_horovod("hvd.init()")

    def use_world(self, attribute: str) -> None:
        mode = self._mode
        is_harmless = bool(_HARMLESS.fullmatch(attribute))
        self.has_combined |= not (is_harmless or _ONE_WAY.fullmatch(attribute))
        if self._have_all_ported or mode.group.is_alone:
            return
        if not (mode.sharding.automatic or mode.sharding.is_ported):
            return  # It uses the adapter API.
        if _COLLECTIVE.search(attribute):
            # Rank 0 may be waiting to see whether the others come to its save. It may also be
            # the only one that has asked for the size.
            own = mode.sharding.is_ported or not is_harmless
            self._have_all_ported = any(mode.group.allgather("a collective of COMM_WORLD", own))
            is_harmless &= not self._have_all_ported
        is_late_question = attribute in ("size", "Get_size") and mode.report.train_steps["split"]
        if not (is_harmless or is_late_question):
            self._port(f"uses COMM_WORLD.{attribute}")

    def note_step_apart(self) -> None:
        self._steps_apart += 1
        if self._steps_apart >= _MOST_STEPS_APART:
            self.require_one_model()

    def require_one_model(self) -> None:
        if self._steps_apart and not self.has_combined:
            self.refuse(_NEVER_JOINED)

    def refuse(self, reason: str) -> NoReturn:
        self._mode.notices.refuse(f"the script {reason}.\n  {WAY_OUT}")

    def _port(self, sign: str) -> None:
        mode = self._mode
        if not mode.sharding.automatic:
            return
        if self.place.size > 1:
            if mode.report.train_steps["split"]:
                self.refuse(
                    f"{sign} only after the toolkit has averaged its gradients. It must call "
                    "hvd.init(), or ask for the size of COMM_WORLD, before it trains"
                )
            self._shared = python_rng.state()
            # Many such scripts shard nothing, and count on each rank to draw other batches.
            python_rng.part_if_unseeded(self._unseeded, self.place.rank)
        mode.note_ported(True)

    def _leave_to_adapter(self) -> None:
        self._mode.note_ported(False)
        if self._shared:
            python_rng.rejoin(self._shared, self._unseeded, self.place.rank)

"""Split mode on the ranks that do not run the script."""

import contextlib
import traceback
from typing import TYPE_CHECKING, Any, Dict, Optional

from din_parallel.modes.split import messages
from din_parallel.modes.split.messages import Failure, Reply
from din_parallel.runtime.channel import Channel
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.devices import forbid_tf32
from din_parallel.runtime.memory import peak_memory_bytes
from din_parallel.runtime.tuning import Tuning

if TYPE_CHECKING:
    from din_parallel.modes.split.replica import SplitReplica
    from din_parallel.runtime.world import World


def serve(world: "World", tuning: Tuning) -> None:
    """Do as rank 0 says, until its script has ended."""
    channel = Channel(world.comm)
    worker = _Worker(world, tuning)
    with tuning.pinned():
        while True:
            message = channel.receive(0)
            reply = worker.handle(message)
            if reply is not None:
                channel.send([(0, reply)])
            if isinstance(message, messages.Exit):
                return


class _Worker:
    def __init__(self, world: "World", tuning: Tuning) -> None:
        self._rank = world.rank
        self._tuning = tuning
        self._collectives = Collectives(world.comm)
        self._replicas: Dict[int, SplitReplica] = {}

    def handle(self, message: Any) -> Optional[Reply]:
        if isinstance(message, messages.Rest):
            self._collectives.stop()
        elif isinstance(message, messages.CloseSession):
            if message.session in self._replicas:
                self._replicas.pop(message.session).close()
        elif isinstance(message, messages.ForbidTf32):
            forbid_tf32()
        elif isinstance(message, messages.WarmUp):
            # A fault will come up again, and be reported, if a plan needs Horovod.
            with contextlib.suppress(Exception):
                self._collectives.load()
        else:
            try:
                return self._answer(message)
            except Exception:
                return Reply(failure=Failure(self._rank, None, traceback.format_exc()))
        return None

    def _answer(self, message: Any) -> Reply:
        if isinstance(message, messages.Exit):
            return Reply(peak_memory_bytes())
        if isinstance(message, messages.LoadPlan):
            self._load(message)
            return Reply()
        replica = self._replicas[message.session]
        if isinstance(message, messages.StoreVariables):
            replica.variables.store(message.parcels)
            return Reply()
        if isinstance(message, messages.Checksum):
            return Reply(replica.variables.checksums(message.variables))
        return replica.run(message)

    def _load(self, message: messages.LoadPlan) -> None:
        import tensorflow.compat.v1 as tf

        from din_parallel.modes.split.replica import SplitReplica

        self._collectives.load()
        if message.session not in self._replicas:
            self._replicas[message.session] = SplitReplica.on_worker(
                self._rank, self._tuning, self._collectives, message.config
            )
        replica = self._replicas[message.session]
        try:
            replica.load(message.plan)
        except tf.errors.NotFoundError:
            # Few plans need these, and contrib alone has dozens. The retry names what is missing.
            for path in message.op_libraries:
                with contextlib.suppress(tf.errors.OpError):
                    tf.load_op_library(path)
            replica.load(message.plan)

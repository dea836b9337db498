"""Split mode on the ranks that do not run the script."""

import contextlib
import traceback
from typing import TYPE_CHECKING, Any, Dict, Optional

from din_parallel.errors import ToolkitError
from din_parallel.modes.split import messages
from din_parallel.modes.split.messages import Reply
from din_parallel.runtime.channel import Channel
from din_parallel.runtime.collectives import Collectives
from din_parallel.runtime.devices import forbid_tf32
from din_parallel.runtime.memory import peak_memory_bytes
from din_parallel.runtime.tuning import Tuning

if TYPE_CHECKING:
    from din_parallel.engine.replica import Replica
    from din_parallel.graph.plan import Plan
    from din_parallel.runtime.world import World


def serve(world: "World", tuning: Tuning) -> None:
    """Do as rank 0 says, until its script has ended."""
    channel = Channel(world.comm)
    worker = _Worker(world, tuning, channel)
    with tuning.pinned():
        while True:
            message = channel.receive(0)
            reply = worker.handle(message)
            if reply is not None:
                channel.send([(0, reply)])
            if isinstance(message, messages.Exit):
                return


class _Worker:
    """TensorFlow is imported only once the script has done so, which may be never."""

    def __init__(self, world: "World", tuning: Tuning, channel: Channel) -> None:
        self._rank = world.rank
        self._tuning = tuning
        self._channel = channel
        self._collectives = Collectives(world, tuning.pinned)
        # By session.
        self._replicas: Dict[int, Replica] = {}
        self._plans: Dict[int, Dict[str, Plan]] = {}

    def handle(self, message: Any) -> Optional[Reply]:
        if isinstance(message, messages.Pause):
            self._collectives.stop()
        elif isinstance(message, messages.CloseSession):
            if message.session in self._replicas:
                self._replicas.pop(message.session).close()
                del self._plans[message.session]
        elif isinstance(message, messages.ForbidTf32):
            forbid_tf32()
        elif isinstance(message, messages.WarmUp):
            # A fault will come up again, and be reported, if a plan needs Horovod.
            with contextlib.suppress(Exception):
                self._collectives.load()
        elif isinstance(message, messages.SyncVariables):
            self._sync(message)
        else:
            try:
                return Reply(self._answer(message))
            except Exception:
                return Reply(exception=traceback.format_exc())
        return None

    def _answer(self, message: Any) -> Any:
        if isinstance(message, messages.RunStep):
            return self._step(message)
        if isinstance(message, messages.LoadPlan):
            return self._load(message)
        return peak_memory_bytes()

    def _step(self, step: messages.RunStep) -> Any:
        from din_parallel.engine.step import execute

        replica, plan = self._replicas[step.session], self._plans[step.session][step.plan]
        program = plan.trial if step.trial else plan.step
        return execute(
            replica, self._collectives, plan, program, step.feeds, replica.lean_pool, only_rows=True
        )

    def _sync(self, message: messages.SyncVariables) -> None:
        from din_parallel.engine.sync import Peers, reconcile

        peers = Peers(self._rank, self._channel.allgather, self._channel.broadcast)
        with contextlib.suppress(ToolkitError):  # Rank 0 raises it too.
            reconcile(self._replicas[message.session].variables, peers, message.request)

    def _load(self, message: messages.LoadPlan) -> None:
        import tensorflow.compat.v1 as tf

        from din_parallel.compat.private_graph import PoolChoice, PrivateGraph
        from din_parallel.engine.replica import Replica

        self._collectives.load()
        if message.session not in self._replicas:
            graph = PrivateGraph()
            config, pool = self._tuning.session_settings(tf.ConfigProto.FromString(message.config))
            session = tf.Session(graph=graph.graph, config=config)
            self._replicas[message.session] = Replica(graph, session, PoolChoice(pool))
            self._plans[message.session] = {}
        replica = self._replicas[message.session]
        try:
            replica.load(message.plan)
        except tf.errors.NotFoundError:
            # Few plans need these, and contrib alone has dozens. The retry names what is missing.
            for path in message.op_libraries:
                with contextlib.suppress(tf.errors.OpError):
                    tf.load_op_library(path)
            replica.load(message.plan)
        self._plans[message.session][message.plan.name] = message.plan.without_graphs()

"""Horovod's life cycle on one rank."""

import atexit
import os
from typing import Any, Callable, ContextManager

from din_parallel.errors import ToolkitError
from din_parallel.runtime.world import World

# What a rank reports when another's failure has ended their collective.
RELEASED = "Horovod has been shut down"
# Each round of collectives waits for the next cycle, which by default comes after 1 ms.
_DEFAULTS = {
    "HOROVOD_CYCLE_TIME": "0.1",
    # One rank may be slow for as long as it likes.
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    "HOROVOD_LOG_LEVEL": "fatal",
}
# Horovod crashes if both this and the cycle time are set. Plans fuse their own tensors.
_FUSION = "HOROVOD_FUSION_THRESHOLD"
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


class Collectives:
    """Starts Horovod when a step needs it. All ranks must start and stop it together."""

    def __init__(self, world: World, pinned: Callable[[], ContextManager[None]]) -> None:
        self._comm = world.comm
        self._is_one_host = world.local_size == world.size
        # Horovod's thread gets the cores of the one that starts it.
        self._pinned = pinned
        self._horovod: Any = None
        self.running = False

    def load(self) -> None:
        """Register Horovod's ops with TensorFlow."""
        if self._horovod is None:
            try:
                import horovod.tensorflow as horovod
            except Exception as error:
                raise ToolkitError(
                    f"Horovod does not load ({error}). Run `din-parallel setup`."
                ) from None
            self._horovod = horovod

    def start(self) -> None:
        if self.running:
            return
        self.load()
        added = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
        if self._is_one_host and self._horovod.nccl_built():
            # NCCL reads it at its first collective, and listens there.
            os.environ[_NCCL_INTERFACE] = "lo"
        hidden = {_FUSION: os.environ.pop(_FUSION)} if _FUSION in os.environ else {}
        os.environ.update(added)
        try:
            with self._pinned():
                self._horovod.init(self._comm)
        finally:
            for name in added:
                del os.environ[name]
            os.environ.update(hidden)
        # A forked child would hang in this handler, waiting for a thread that it does not have.
        atexit.unregister(self._horovod.shutdown)
        self.running = True

    def stop(self) -> None:
        """Free the core that an idle Horovod burns, and fail the collectives that others await."""
        if self.running:
            self.running = False
            self._horovod.shutdown()

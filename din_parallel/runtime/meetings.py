"""Points at which ranks that each run the script wait for one another.

Every meeting has a topic, so ranks that have gone different ways find out, where a bare
collective would hang or pair the wrong tensors.
"""

import enum
import pickle
import struct
import threading
import time
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

import numpy as np

from din_parallel.errors import Refusal
from din_parallel.runtime.channel import poll

# Most messages fit, and then one collective is enough.
_ENVELOPE_BYTES = 1024
_LENGTH = struct.Struct("q")
PARTED = "the ranks have gone different ways"
_SUMMONS = "a summons"
# MPI counts in 32 bits.
_PIECE_ELEMENTS = 1 << 26


class Need(enum.IntEnum):
    """When topics differ, the ranks with the least need give way, and the others wait on."""

    # These two go on alone.
    WELCOME = 0
    WANTED = 1
    # This one is refused.
    REQUIRED = 2
    FINAL = 3


class _Arrival(NamedTuple):
    topic: str
    need: int
    clock: float
    value: Any


class Meetings:
    """Use it from one thread at a time. Making one is collective."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm and comm.Dup()
        self._calling = threading.Lock()
        # Whether an exception has left an exchange half done.
        self.broken = False
        # Rank 0's time at the last meeting that all ranks came to.
        self.clock = time.time()
        # Collective. It is given the wishes of the ranks that have summoned the others.
        self.on_summons: Callable[[List[Any]], None] = lambda _: None

    def meet(
        self, topic: str, value: Any, need: Need, deadline: float = float("inf")
    ) -> Optional[List[Any]]:
        """Every rank's value. None if this rank is to go on alone. May raise `TimeoutError`."""
        while not self.broken:
            arrivals = self._exchange((topic, int(need), time.time(), value), deadline)
            if self._answer_summons(arrivals):
                continue
            if all(arrival.topic == topic for arrival in arrivals):
                self.clock = arrivals[0].clock
                return [arrival.value for arrival in arrivals]
            if need == min(arrival.need for arrival in arrivals):
                if need < Need.REQUIRED:
                    return None
                raise Refusal(_parting(arrivals))
        if need < Need.REQUIRED:
            return None
        raise Refusal(
            "the script was interrupted while the ranks were talking, so it cannot go on."
        )

    def summon(self, wish: Any) -> bool:
        """Have all ranks call `on_summons`, at whichever meeting they come to next."""
        if self.broken:
            return False
        arrival = _SUMMONS, int(Need.REQUIRED), time.time(), wish
        return self._answer_summons(self._exchange(arrival, float("inf")))

    def total(self, arrays: Sequence[np.ndarray]) -> List[np.ndarray]:
        """The sums over the ranks, which must have just met. Booleans are or-ed."""
        totals = list(arrays)
        for dtype in sorted({array.dtype for array in arrays}, key=str):
            places = [place for place, array in enumerate(arrays) if array.dtype == dtype]
            fused = self._sum(np.concatenate([arrays[place].ravel() for place in places]))
            ends = np.cumsum([arrays[place].size for place in places])
            for place, part in zip(places, np.split(fused, ends)):
                totals[place] = part.reshape(arrays[place].shape)
        return totals

    def close(self) -> None:
        """Keep a daemon thread that still waits here away from MPI, which is about to end."""
        self._calling.acquire()

    def _answer_summons(self, arrivals: List[_Arrival]) -> bool:
        wishes = [arrival.value for arrival in arrivals if arrival.topic == _SUMMONS]
        if wishes:
            self.on_summons(wishes)
        return bool(wishes)

    def _sum(self, flat: np.ndarray) -> np.ndarray:
        from mpi4py import MPI

        are_flags = flat.dtype == bool
        sent, operation = (np.packbits(flat), MPI.BOR) if are_flags else (flat, MPI.SUM)
        self.broken = True
        for start in range(0, sent.size, _PIECE_ELEMENTS):
            with self._calling:
                self._comm.Allreduce(MPI.IN_PLACE, sent[start : start + _PIECE_ELEMENTS], operation)
        self.broken = False
        return np.unpackbits(sent)[: flat.size].astype(bool) if are_flags else sent

    def _exchange(self, value: Any, deadline: float) -> List[_Arrival]:
        if self._comm is None:
            return [_Arrival(*value)]
        message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        packed = _LENGTH.pack(len(message)) + message
        own = np.frombuffer(packed[:_ENVELOPE_BYTES].ljust(_ENVELOPE_BYTES), np.uint8)
        envelopes = np.empty((self._comm.size, _ENVELOPE_BYTES), np.uint8)
        self.broken = True
        # MPI writes into these for as long as the request is open.
        self._buffers = own, envelopes
        with self._calling:
            request = self._comm.Iallgather(own, envelopes)

        def is_over() -> bool:
            if time.monotonic() > deadline:
                raise TimeoutError
            with self._calling:
                return bool(request.Test())

        poll(is_over)
        parts = [envelope.tobytes() for envelope in envelopes]
        if any(_LENGTH.size + _LENGTH.unpack_from(part)[0] > _ENVELOPE_BYTES for part in parts):
            with self._calling:
                parts = self._comm.allgather(packed)
        self.broken = False
        return [_Arrival(*pickle.loads(part[_LENGTH.size :])) for part in parts]


def _parting(arrivals: List[_Arrival]) -> str:
    first = arrivals[0]
    rank, other = next((r, a) for r, a in enumerate(arrivals) if a.topic != first.topic)
    return (
        f"{PARTED}: rank 0 is at {first.topic}, and rank {rank} at "
        f"{other.topic}.\n  All ranks must take the same training steps. Do not stop by the "
        "clock, or by a value of a rank's own rows. Split mode has no such limit."
    )

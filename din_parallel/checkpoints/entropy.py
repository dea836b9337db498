"""Gives a job's every start what its first got by chance: seeds, timers and its own checkpoints."""

import copy
import functools
import hashlib
import itertools
import os
import random
import sys
from collections import defaultdict
from typing import Any, Callable, Dict, Iterator, Tuple

import numpy as np
import wrapt

from din_parallel.checkpoints import saves
from din_parallel.compat import patch_points
from din_parallel.compat.patching import patch
from din_parallel.runtime import python_rng, recall
from din_parallel.runtime.sources import other_threads


class Entropy:
    def __init__(self, text: str, rank: int) -> None:
        self._text, self._rank = text, rank
        self._process = os.getpid()
        self._counts: Dict[Any, Iterator[int]] = defaultdict(itertools.count)
        self._has_opened_a_session = False

    def seed(self, *topics: object) -> int:
        """Return a positive number that depends on the job and the topics alone."""
        digest = hashlib.sha256(repr((self._text, topics)).encode()).digest()
        return int.from_bytes(digest[:7], "little") + 1

    def next_seed(self, *topics: object) -> int:
        return self.seed(*topics, next(self._counts[topics]))

    def install(self) -> None:
        random.seed(self.seed("Python"))
        np.random.seed(self.seed("NumPy") % 2**32)
        python_rng.seed_new_generators(
            lambda bits: self._by_caller(0) or random.SystemRandom().getrandbits(bits)
        )
        seed = random.Random.seed

        @functools.wraps(seed)
        def seed_by_caller(
            generator: random.Random, a: Any = None, *others: Any, **named: Any
        ) -> None:
            seed(generator, self._by_caller(self._rank) if a is None else a, *others, **named)

        random.Random.seed = seed_by_caller  # type: ignore[assignment,method-assign]
        random.seed = vars(random)["_inst"].seed
        patch(patch_points.HOOK_TIMER, _recalling_timer)
        patch(patch_points.CHECKPOINT_OPENERS, _recalling_reader)

    def before_session(self, is_same_job: bool) -> None:
        """A first start may have drawn numbers for a cache that later ones simply load."""
        is_first, self._has_opened_a_session = not self._has_opened_a_session, True
        if is_first and not other_threads():
            state = recall.answer("Python's random numbers", python_rng.state)
            if state and is_same_job:
                python_rng.restore(state)

    def _by_caller(self, rank: int) -> Any:
        """Each line has a series of its own, since libraries make generators as they please."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") == "random":
            frame = frame.f_back
        path = frame.f_code.co_filename
        # The names of temporary files must not repeat, and a pool's workers must differ.
        if os.getpid() != self._process or frame.f_globals.get("__name__") == "tempfile":
            return None
        return self.next_seed(os.path.basename(path), frame.f_code.co_name, rank)


def _recalling_timer(should_trigger: Callable[..., bool]) -> Callable[..., bool]:
    """A hook's timed save may start an evaluation, which may stop the training."""

    @functools.wraps(should_trigger)
    def as_before(timer: Any, step: Any) -> bool:
        if timer._every_secs is None:
            return should_trigger(timer, step)
        topic = "timer", sys._getframe(1).f_code.co_firstlineno, timer._every_secs, int(step)
        return bool(recall.answer(topic, lambda: should_trigger(timer, step) or None))

    return as_before


def _recalling_reader(open_reader: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An Estimator reads its step from checkpoints that a replay may no longer have."""

    class Reader(wrapt.ObjectProxy):
        def __getattr__(self, name: str) -> Any:
            if not name.startswith(("get_", "has_", "debug_")):
                return getattr(self.__wrapped__, name)
            return functools.partial(_read, self.__wrapped__, self._self_is_own, name)

    @functools.wraps(open_reader)
    def open_recalling(filepattern: Any) -> Any:
        prefix = os.fsdecode(filepattern)
        reader = Reader(None if saves.is_stub(prefix + saves.INDEX) else open_reader(filepattern))
        reader._self_is_own = os.path.realpath(prefix) in saves.own
        return reader

    return open_recalling


def _read(reader: Any, is_own: bool, method: str, *given: Any) -> Any:
    topic: Tuple[Any, ...] = ("checkpoint", method, *given)
    if reader is None:
        return recall.answer(topic, lambda: None)
    value = getattr(reader, method)(*given)
    if is_own:
        recall.answer(topic, lambda: copy.deepcopy(value))
    return value

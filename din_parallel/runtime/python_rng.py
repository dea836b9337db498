"""Keeps Python's and NumPy's random numbers alike on all ranks.

Otherwise a random split into training and test data would differ, and each rank would train on
what another tests on.
"""

import contextlib
import os
import random
import sys
from typing import Any, Iterator

import numpy as np


def state() -> Any:
    return random.getstate(), np.random.get_state()


def adopt(shared: Any, seed: int) -> None:
    """Take over another rank's `state`. Generators made without a seed will follow `seed`."""
    restore(shared)
    entropy = random.Random(seed)
    # The workers of a pool reseed so as to differ from one another.
    os.register_at_fork(after_in_child=entropy.seed)
    for name in ("numpy.random.bit_generator", "numpy.random._bit_generator"):
        if name in sys.modules:
            vars(sys.modules[name])["randbits"] = entropy.getrandbits


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For code that only one rank runs."""
    before = state()
    try:
        yield
    finally:
        restore(before)


def restore(earlier: Any) -> None:
    random.setstate(earlier[0])
    np.random.set_state(earlier[1])

"""The proportion in which ranks take rows, as `--shares` gives it."""

import math
from typing import List, Optional

from din_parallel.errors import UsageError

AUTO, EQUAL = "auto", "equal"


def weights_of(shares: str, ranks: Optional[int] = None) -> Optional[List[float]]:
    """One for each rank, or None if they are to follow the ranks' speeds. Raises `UsageError`."""
    if shares == AUTO:
        return None
    if shares == EQUAL:
        return [1.0] * (ranks or 1)
    try:
        weights = [float(word) for word in shares.split(",")]
    except ValueError:
        weights = [math.nan]
    if not (min(weights) > 0 and math.isfinite(sum(weights))):
        raise UsageError(
            f"--shares takes {AUTO}, {EQUAL} or a positive number for each rank, such as 2,1. "
            f"It was given {shares!r}."
        )
    if ranks and len(weights) != ranks:
        raise UsageError(f"--shares {shares} is for {len(weights)} rank(s), but there are {ranks}.")
    return weights


def batches_of(shares: str, ranks: Optional[int] = None) -> Optional[List[int]]:
    """The same in whole batches, of which the rank with the least share takes one."""
    weights = weights_of(shares, ranks)
    if weights is None:
        return None
    ratios = [weight / min(weights) for weight in weights]
    if not all(math.isfinite(ratio) and math.isclose(ratio, round(ratio)) for ratio in ratios):
        raise UsageError(
            "with --merge-every, ranks take whole batches, so each number in --shares must be a "
            f"multiple of the least, as in 2,1. It was given {shares!r}."
        )
    return [round(ratio) for ratio in ratios]

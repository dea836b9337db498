"""The step test: whether a split step and an unsplit one agree, to rounding."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

TOLERANCE = 1e-3
# A tensor that is small beside the others is mostly rounding error.
_SHARE_OF_ALL = 1e-3


class Mismatch(NamedTuple):
    position: int
    # The norm of the difference, over that of the right value.
    relative: float


def worst_mismatch(
    expected: Sequence[Sequence[Any]], actual: Sequence[Sequence[Any]]
) -> Optional[Mismatch]:
    """Each item is one tensor, or the indices and rows of a sparse update."""
    pairs = [_comparable(ours, theirs) for ours, theirs in zip(expected, actual)]
    floats = [_norm(right) for right, _ in pairs if right.dtype.kind not in "biu"]
    everything = float(np.linalg.norm(floats))
    found: List[Mismatch] = []
    for position, (right, other) in enumerate(pairs):
        scale = _norm(right) + _SHARE_OF_ALL * everything
        error = _distance(right, other)
        if error > _tolerance(right.dtype) * scale:
            found.append(Mismatch(position, error / scale if scale else np.inf))
    return max(found, key=lambda mismatch: mismatch.relative, default=None)


def _tolerance(dtype: np.dtype) -> float:
    if dtype.kind in "biu":
        return 0.0
    # Half precision cannot even store a number to within the usual tolerance.
    return TOLERANCE if dtype.itemsize > 2 else 0.05


def _norm(array: np.ndarray) -> float:
    wide = array.astype(np.float64)
    return float(np.linalg.norm(wide[np.isfinite(wide)]))


def _distance(right: np.ndarray, other: np.ndarray) -> float:
    if right.shape != other.shape:
        return np.inf
    right, other = right.astype(np.float64), other.astype(np.float64)
    finite = np.isfinite(right)
    if not np.array_equal(finite, np.isfinite(other)):
        return np.inf
    return float(np.linalg.norm(right[finite] - other[finite]))


def _comparable(ours: Sequence[Any], theirs: Sequence[Any]) -> Tuple[np.ndarray, np.ndarray]:
    if len(ours) == 1:
        return np.asarray(ours[0]), np.asarray(theirs[0])
    touched = np.union1d(ours[0], theirs[0])

    def summed(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        table = np.zeros((len(touched), *rows.shape[indices.ndim :]), rows.dtype)
        np.add.at(table, np.searchsorted(touched, indices), rows)
        return table

    return summed(*ours), summed(*theirs)

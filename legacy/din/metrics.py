"""Area under the ROC curve."""

import numpy as np


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the chance that a positive outscores a negative, a tie counting as half.

    It is NaN when there is no such pair, or when a score is NaN.
    """
    positives = scores[labels == 1]
    negatives = np.sort(scores[labels == 0])
    if not len(positives) or not len(negatives) or np.isnan(scores).any():
        return float("nan")
    beaten = np.searchsorted(negatives, positives, side="left")
    beaten_or_tied = np.searchsorted(negatives, positives, side="right")
    return float((beaten + beaten_or_tied).mean() / (2 * len(negatives)))

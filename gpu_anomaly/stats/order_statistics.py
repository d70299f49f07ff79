"""Order statistics of scores, with tie handling."""

from math import ceil

import numpy as np

from gpu_anomaly.utils.warnings import TooFewRowsWarning, warn

# Both are relative to max(|score|, 1), because the terms of a score have a magnitude of about 1.
_TIE_RTOL = 1e-12  # scores this close differ only by float64 rounding
_TIE_OFFSET = 1e-5  # exceeds float32 rounding error


def compute_tail_size(n_scores: int, rate: float) -> int:
    """Return the largest m with ``m / (n_scores + 1) <= rate``.

    The threshold for `rate` is the m-th largest score. The comparison uses the same division as
    the p-values, so that rounding cannot make the two disagree.
    """
    estimate = int(rate * (n_scores + 1))
    candidates = (estimate - 1, estimate, estimate + 1)
    return min(n_scores, max(size for size in candidates if size / (n_scores + 1) <= rate))


def compute_min_rows_for_rate(rate: float) -> int:
    """Return the minimum number of scores that gives a non-empty tail at `rate`."""
    estimate = ceil(1 / rate) - 1
    candidates = (estimate - 1, estimate, estimate + 1)
    return min(n_rows for n_rows in candidates if n_rows > 0 and compute_tail_size(n_rows, rate))


def find_tie_group_ends(sorted_scores: np.ndarray) -> np.ndarray:
    """Return the last index of each group of ties in ascending or descending scores."""
    magnitudes = np.fmax(np.minimum(np.abs(sorted_scores[1:]), np.abs(sorted_scores[:-1])), 1)
    with np.errstate(invalid="ignore", over="ignore"):
        differs = np.abs(np.diff(sorted_scores)) > _TIE_RTOL * magnitudes
        return np.flatnonzero(np.append(differs, True))


def offset_tied_scores(sorted_scores: np.ndarray) -> np.ndarray:
    """Add a small offset to each group of ties in ascending scores, preserving the order.

    With a threshold exactly on a tie, rounding error could flag every copy of a common row.
    """
    ends = find_tie_group_ends(sorted_scores)
    sizes = np.diff(ends, prepend=-1)
    maxima = sorted_scores[ends]
    with np.errstate(invalid="ignore", over="ignore"):
        spacings = np.append(sorted_scores, np.inf)[ends + 1] - maxima
        raised = maxima + np.fmin(_TIE_OFFSET * np.fmax(np.abs(maxima), 1), spacings / 2)
    return np.repeat(np.where(sizes > 1, raised, maxima), sizes)


def select_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` largest scores, unsorted."""
    return scores if len(scores) <= count else np.partition(scores, -count)[-count:]


def compute_training_threshold(scores: np.ndarray, n_rows: int, rate: float) -> float:
    """Compute the threshold from leave-one-out scores, and warn if the rows are too few.

    Parameters
    ----------
    scores : ndarray of shape (n_scores,)
        Leave-one-out scores. The ``compute_tail_size(n_rows, rate) + 2`` largest are sufficient.
    n_rows : int
        Number of rows that `scores` represents.
    rate : float
        Target false alarm rate.

    Returns
    -------
    float
        The ``ceil((n_rows + 1) * (1 - rate))``-th smallest of the `n_rows` scores.
    """
    n_tail = compute_tail_size(n_rows, rate)
    if n_tail == 0:
        warn(
            TooFewRowsWarning(
                f"{n_rows} training row(s) are too few for false_alarm_rate={rate:g}, which needs "
                f"{compute_min_rows_for_rate(rate)}. Expect a false alarm rate of about "
                f"{1 / (n_rows + 1):.2g}."
            )
        )
    return float(offset_tied_scores(np.sort(select_largest(scores, n_tail + 2)))[-max(n_tail, 1)])

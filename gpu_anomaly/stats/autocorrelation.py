"""Detection of serial dependence, and the block length for blocked cross-validation.

In a slowly varying signal each row resembles its neighbors, so leave-one-out scores underestimate
the scores of future rows.

Rows are serially dependent if, in some column, a value is closer to the next row's value than to a
distant row's significantly more often than the reverse. Rows that are only sorted by some columns
count as independent. A single sort key may be a timestamp, so in that case a column still counts if
it changes at least half as much over 1/50 of the table as over half of it. Blocks are assigned to
folds round-robin, and hold at most a fifth of the rows.
"""

import numpy as np

N_FOLDS = 5

_MIN_SERIAL_ROWS = 40
_MAX_PROBES = 2048
_FAR_LAG_DIVISOR = 50  # the far lag is n_rows / 50: longer runs are clusters, not dependence
_DEPENDENCE_THRESHOLD = 0.25  # a Gaussian AR(1) series reaches this at a correlation of about 0.6
_MAX_ORDER_VIOLATIONS = 4  # allows rows appended to a sorted table, or concatenated sorted tables
_MIN_KEY_CHANGES = 8  # a column that changes less often is a setting, not a sort key
_BLOCK_LENGTH_FACTOR = 20  # dependence lengths per block, so that few rows are near a boundary


def estimate_block_length(rows: np.ndarray) -> int:
    """Estimate how many consecutive rows to hold out together.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_columns)
        A table, or a uniform sample of it, in the table's order.

    Returns
    -------
    int
        Block length, counted in `rows`. It is 1 if the rows are independent.
    """
    n_rows = len(rows)
    if n_rows < _MIN_SERIAL_ROWS:
        return 1
    far_lag = max(n_rows // _FAR_LAG_DIVISOR, 8)
    dependence = _measure_dependence(rows, 1, far_lag)
    columns = np.flatnonzero(dependence > _compute_critical_value(rows, _DEPENDENCE_THRESHOLD))
    if len(columns) and (n_keys := _count_sort_keys(rows)):
        # A single key may be a timestamp. A column that only correlates with the key changes much
        # less locally than globally.
        local_change = _compute_median_change(rows, columns, far_lag)
        fluctuates = local_change > _compute_median_change(rows, columns, n_rows // 2) / 2
        columns = columns[fluctuates] if n_keys == 1 and n_rows >= 100 else columns[:0]
    if not len(columns):
        return 1
    stride = -(-len(columns) // 64)
    rows = rows[:, columns[::stride]]
    max_length = -(-n_rows // N_FOLDS)
    lag = 2
    while _BLOCK_LENGTH_FACTOR * lag < max_length:
        dependence = _measure_dependence(rows, lag, max(far_lag, 4 * lag))
        if dependence.max() <= _compute_critical_value(rows, _DEPENDENCE_THRESHOLD / 2):
            return _BLOCK_LENGTH_FACTOR * lag
        lag *= 2
    return max_length


def assign_block_folds(indices: np.ndarray, block_length: int) -> np.ndarray:
    """Return the fold of each row index, in ``range(N_FOLDS)``."""
    return indices // block_length % N_FOLDS


def _get_probe_count(rows: np.ndarray) -> int:
    return min(len(rows), _MAX_PROBES, max(2**20 // rows.shape[1], 512))


def _compute_critical_value(rows: np.ndarray, minimum: float) -> float:
    """Return a dependence that no column reaches by chance, and that is at least `minimum`."""
    return max(minimum, np.sqrt(2 * (9 + np.log(rows.shape[1])) / _get_probe_count(rows)))


def _measure_dependence(rows: np.ndarray, near_lag: int, far_lag: int) -> np.ndarray:
    """Return P(near value is closer) - P(far value is closer) for each column.

    The expectation is 0 for independent rows of any distribution.
    """
    rng = np.random.default_rng(0)  # a fixed stride could alias with a periodic signal
    n_starts = len(rows) - 3 * far_lag // 2
    indices = np.sort(rng.choice(n_starts, min(n_starts, _get_probe_count(rows)), replace=False))
    lags = rng.integers(far_lag // 2, 3 * far_lag // 2, len(indices), endpoint=True)
    with np.errstate(over="ignore"):
        values = rows[indices]
        near_change = np.abs(rows[indices + near_lag] - values)
        far_change = np.abs(rows[indices + lags] - values)
    return np.mean(near_change < far_change, axis=0) - np.mean(near_change > far_change, axis=0)


def _compute_median_change(rows: np.ndarray, columns: np.ndarray, lag: int) -> np.ndarray:
    """Return the median absolute change of each of `columns` over `lag` rows."""
    indices = np.linspace(0, len(rows) - lag - 1, _get_probe_count(rows)).astype(int)[:, None]
    with np.errstate(over="ignore"):
        return np.median(np.abs(rows[indices + lag, columns] - rows[indices, columns]), axis=0)


def _count_sort_keys(rows: np.ndarray) -> int:
    """Count the nested keys by which the rows are sorted. A few long runs count as 0 keys."""
    increases = rows[1:] > rows[:-1]
    decreases = rows[1:] < rows[:-1]
    tied = np.ones(len(increases), bool)
    n_keys = 0
    while tied.sum() > len(tied) / 10:
        direction_counts = [increases[tied].sum(axis=0), decreases[tied].sum(axis=0)]
        n_violations, n_ordered = np.sort(direction_counts, axis=0)
        is_key = (n_ordered > 100 * n_violations) & (n_violations <= _MAX_ORDER_VIOLATIONS)
        if not is_key.any():
            break
        tied &= ~(increases[:, is_key] | decreases[:, is_key]).any(axis=1)
        n_keys += 1
    return n_keys if np.count_nonzero(~tied) >= _MIN_KEY_CHANGES else 0

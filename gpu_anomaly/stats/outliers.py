"""Detection of extreme outliers in training data: sentinels such as 9999, unit or sensor errors.

A large distance is not sufficient, because heavy tails also produce large distances. Outliers are
rare, and are separated from the rest of their column by a spacing that its tail cannot explain.

In each column, the few largest distances from the median are outliers if all of these hold:

- They are at most `MAX_OUTLIER_FRACTION` of the rows, or one row. This preserves a second cluster.
- The smallest of them is at least `MIN_OUTLIER_RATIO` times the next distance. The constants below
  raise that ratio in some cases.
- Under the Hill estimate of the remaining tail, such a ratio occurs in fewer than 1 in 1,000
  columns, or less often in a wide table. A ratio of 300 sqrt(n_rows) always qualifies.
- Enough other values differ from the median, and at least four per outlier. This preserves rare
  flags.
"""

from dataclasses import dataclass
from math import log

import numpy as np

from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

MAX_OUTLIER_FRACTION = 0.05  # a larger fraction of the rows is a second normal mode
MIN_OUTLIER_RATIO = 10  # to the largest inlier distance, multiplied by the percentage of outliers
_SPARSE_OUTLIER_RATIO = 100  # if most rows share one value, a count of 30 among ones is normal
_SCREENING_ROWS = 1001
_HILL_TAIL_SIZE = 50  # order statistics in the estimate of the tail index
# A column has no outliers unless this many other values differ from its median.
_MIN_INLIERS = 6
_MIN_SPARSE_INLIERS = 20


@dataclass(frozen=True)
class OutlierFences:
    """Per-column limits beyond which a value is an outlier.

    Attributes
    ----------
    center : ndarray of shape (n_columns,)
        Median of each column.
    radius : ndarray of shape (n_columns,)
        Maximum distance of an inlier from `center`. It may be infinite.
    has_outliers : ndarray of shape (n_columns,), dtype bool
        True for the columns in which the sample contained an outlier.
    """

    center: np.ndarray
    radius: np.ndarray
    has_outliers: np.ndarray

    def flag_values(self, rows: Array) -> Array:
        """Return a mask of the outlier values, with the shape of `rows`."""
        device = get_device(rows)
        with np.errstate(over="ignore"):
            distances = device.xp.abs(device.cast(rows, np.float64) - device.put(self.center))
        return distances > device.put(self.radius)

    def flag_rows(self, rows: Array) -> Array:
        """Return a mask of the rows that contain an outlier."""
        return get_device(rows).xp.any(self.flag_values(rows), axis=1)


def fit_outlier_fences(
    sample: np.ndarray, n_total: int = 0, exempt: np.ndarray | None = None
) -> OutlierFences:
    """Fit the outlier fences of each column.

    Parameters
    ----------
    sample : ndarray of shape (n_rows, n_columns)
        Uniform sample of finite rows.
    n_total : int, default=0
        Row count of the sampled table. 0 means that `sample` is the whole table.
    exempt : ndarray of shape (n_columns,), dtype bool, optional
        Columns that never have outliers.

    Returns
    -------
    OutlierFences
    """
    n_rows, n_columns = sample.shape
    if n_rows <= _MIN_INLIERS:
        return OutlierFences(
            np.zeros(n_columns), np.full(n_columns, np.inf), np.zeros(n_columns, bool)
        )
    subsample = sample[np.linspace(0, n_rows - 1, min(n_rows, _SCREENING_ROWS)).astype(int)]
    center = np.sort(subsample, axis=0)[len(subsample) // 2]
    with np.errstate(all="ignore"):
        max_distance = np.maximum(
            _reduce_columns(np.maximum, sample) - center,
            center - _reduce_columns(np.minimum, sample),
        )
        # If the largest distance is near the 90th percentile, the subsample describes the tail.
        percentile_90 = np.sort(np.abs(subsample - center), axis=0)[(len(subsample) - 1) * 9 // 10]
        is_clean = max_distance < MIN_OUTLIER_RATIO * percentile_90
        radius = np.empty(n_columns)
        for rows, mask in ((subsample, is_clean), (sample, ~is_clean)):
            columns = np.flatnonzero(mask)
            for chunk in np.array_split(columns, len(rows) * len(columns) // 2**20 + 1):
                offsets = np.subtract(rows.T[chunk], center[chunk, None], order="C")
                radius[chunk] = _compute_fence_radii(offsets, max(n_total, n_rows), n_columns)
        radius = np.where(is_clean, np.maximum(radius, MIN_OUTLIER_RATIO * max_distance), radius)
    if exempt is not None:
        radius[exempt] = np.inf
    result = OutlierFences(center, radius, max_distance > radius)
    # If most rows contain an extreme value, such values are normal for this table.
    if result.has_outliers.sum() > 1 and result.flag_rows(sample).mean() > 0.5:
        return OutlierFences(center, np.full(n_columns, np.inf), np.zeros(n_columns, bool))
    return result


def flag_outlier_rows_ignoring_nan(
    sample: np.ndarray, exempt: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the rows that contain an outlier, from each column's observed values."""
    missing = np.isnan(sample)
    checked = np.ones(sample.shape[1], bool) if exempt is None else ~exempt
    is_outlier = np.zeros(len(sample), bool)
    if (complete := checked & ~missing.any(axis=0)).any():
        is_outlier = fit_outlier_fences(sample[:, complete]).flag_rows(sample[:, complete])
    for column in np.flatnonzero(checked & ~complete):
        values = sample[~missing[:, column], column, None]
        is_outlier[~missing[:, column]] |= fit_outlier_fences(values).flag_rows(values)
    # If most rows contain an extreme value, such values are normal for this table.
    return is_outlier if is_outlier.mean() <= 0.5 else np.zeros_like(is_outlier)


def _reduce_columns(ufunc: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """Compute ``ufunc.reduce(rows)``, 64 rows at a time, which is much faster for short rows."""
    n_rows, n_columns = rows.shape
    n_aligned = n_rows - n_rows % 64
    if n_aligned and rows.flags.c_contiguous:
        reduced = ufunc.reduce(rows[:n_aligned].reshape(-1, 64 * n_columns))
        rows = np.vstack([reduced.reshape(64, n_columns), rows[n_aligned:]])
    return ufunc.reduce(rows)


def _compute_fence_radii(offsets: np.ndarray, n_total: int, n_columns: int) -> np.ndarray:
    """Compute the fence radius of some of the `n_columns` columns of a table of `n_total` rows.

    `offsets` has shape (n_selected_columns, n_sampled). It holds offsets from the medians, and is
    overwritten.
    """
    n_rows = offsets.shape[1]
    # A log spacing of `surprisal` times the tail index has a probability of exp(-surprisal).
    surprisal = max(7, log(200 * n_columns))
    log_sampling_ratio = log(n_total / n_rows)
    max_outliers = max(int(MAX_OUTLIER_FRACTION * n_rows), 1)
    n_tail = min(max(n_rows // 4, _MIN_INLIERS - 1), _HILL_TAIL_SIZE)
    n_top = max_outliers + n_tail + 1
    n_nonzero = np.count_nonzero(offsets, axis=1)
    np.abs(offsets, out=offsets).partition(max(n_rows - n_top, 0), axis=1)
    top = np.sort(offsets[:, -n_top:], axis=1)[:, ::-1].astype(np.float64)

    # Evaluate only the few splits with a large ratio, and the split above the largest distance.
    is_candidate = np.ones((len(top), max_outliers + 1), bool)
    is_candidate[:, 1:] = top[:, :max_outliers] > MIN_OUTLIER_RATIO * top[:, 1 : max_outliers + 1]
    column, n_outliers = np.nonzero(is_candidate)

    # The Hill estimate is 1 for a Cauchy tail, and near 0 for a Gaussian tail.
    log_tail = np.log(top[column[:, None], n_outliers[:, None] + np.arange(n_tail + 1)])
    log_tail[np.isinf(log_tail)] = np.nan
    tail_index = np.nansum(log_tail - np.fmin.reduce(log_tail, axis=1, keepdims=True), axis=1)
    tail_index /= np.maximum(np.isfinite(log_tail).sum(axis=1) - 1, 1)
    surprisal = n_tail * np.expm1(surprisal / n_tail)  # allows for the variance of the estimate

    is_sparse = n_nonzero[column] < n_rows / 2
    min_inliers = np.maximum(np.where(is_sparse, _MIN_SPARSE_INLIERS, _MIN_INLIERS), 4 * n_outliers)
    has_enough_inliers = n_nonzero[column] - n_outliers >= min_inliers
    dense_ratio = MIN_OUTLIER_RATIO * np.maximum(100 * (n_outliers - 1) / n_rows, 1)
    min_ratio = np.where(is_sparse, _SPARSE_OUTLIER_RATIO, dense_ratio)
    max_inlier = top[column, n_outliers]
    min_outlier = np.where(n_outliers, top[column, n_outliers - 1], np.inf)
    significant_ratio = np.exp(tail_index * surprisal / np.maximum(n_outliers, 1))
    # Above this cap, one row would contribute all but a millionth of its column's variance.
    required_ratio = np.minimum(np.maximum(min_ratio, significant_ratio), 300 * np.sqrt(n_rows))
    is_valid = has_enough_inliers & (min_outlier > max_inlier * required_ratio)

    extrapolated_ratio = np.exp(tail_index * (surprisal + log_sampling_ratio))
    fence = max_inlier * np.maximum(min_ratio, extrapolated_ratio)
    geometric_mean = np.sqrt(max_inlier) * np.sqrt(min_outlier)
    fence = np.where(n_outliers, np.minimum(fence, geometric_mean), fence)
    radii = np.full(len(top), np.inf)
    np.minimum.at(radii, column[is_valid], fence[is_valid])
    return radii

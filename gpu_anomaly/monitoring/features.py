"""Rolling-window features. Arrays are columns by rows, oldest row first.

Windows never span an outage. `rows_since_outage` is as in `Segment`.

A view is one of four transforms of the residuals, each of shape (n_sensors, n_rows): the changes,
the rows, and the sums of the rows over a short and a long window.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpu_anomaly.algorithms.imputation.regression import impute_conditional_means
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

BASELINE_WINDOW = 8
"""The change of a row is its value minus the mean of this many preceding rows."""
SHORT_WINDOW = 4
"""Number of rows in the short window."""
MAX_LONG_WINDOW = 16
"""Maximum number of rows in the long window."""
_MAX_MISSING_IN_BASELINE = 2
"""With more missing values, the baseline is undefined."""

CHANGE_VIEW = 0
ROW_VIEW = 1
"""Indices of the first two views. The short and long window sums are views 2 and 3."""


class Segment(NamedTuple):
    """Consecutive rows of one entity."""

    values: Array
    """Shape (n_columns, n_rows)."""
    wall_clock: Array
    """Wall-clock time of each row in seconds."""
    rows_since_outage: Array | None = None
    """Number of rows since the last outage, for each row. None if the segment has no outage."""
    time: Array | None = None
    """Time in seconds without daylight saving shifts. None if it equals `wall_clock`."""

    @property
    def elapsed(self) -> Array:
        return self.wall_clock if self.time is None else self.time

    def get_tail(self, count: int) -> "Segment":
        """Return the last `count` rows, or all rows if there are fewer."""
        start = self.values.shape[1] - count
        if start <= 0:
            return self
        return Segment._make(None if array is None else array[..., start:] for array in self)

    def slice_from_end(self, start: int, n_dropped: int) -> "Segment":
        """Drop the last `n_dropped` rows, and return those from the negative index `start` on."""
        stop = len(self.wall_clock) - n_dropped
        rows = slice(max(stop + start, 0), stop)
        return Segment(self.values[:, rows], self.wall_clock[rows], None, self.elapsed[rows])

    def append_rows(self, values: np.ndarray, clock: np.ndarray, time: np.ndarray) -> "Segment":
        """Return a segment with these rows appended. It is on the CPU and has no outage."""
        values = np.concatenate([self.values, values], axis=1)
        clock = np.concatenate([self.wall_clock, clock])
        return Segment(values, clock, None, np.concatenate([self.elapsed, time]))


def count_preceding_rows(segment: Segment) -> Array:
    """Return the number of rows before each row, back to the last outage or the segment start."""
    device = get_device(segment.values)
    indices = device.xp.arange(segment.values.shape[1], device=device.xp_device)
    return (
        indices
        if segment.rows_since_outage is None
        else device.xp.minimum(indices, segment.rows_since_outage)
    )


def lag_values(
    values: Array, lag: int, rows_since_outage: Array | None, fill_value: float = 0
) -> Array:
    """Shift `values` by `lag` rows, with `fill_value` after the start and after each outage."""
    xp = get_device(values).xp
    result = xp.empty_like(values)
    if lag < values.shape[1]:
        result[:, :lag] = fill_value
        result[:, lag:] = values[:, :-lag]
    else:
        result[...] = fill_value
    return (
        result
        if rows_since_outage is None
        else xp.where(rows_since_outage >= lag, result, fill_value)
    )


def widen_rolling_sums(
    sums: Array, width: int, target_width: int, rows_since_outage: Array | None
) -> Array:
    """Widen trailing sums from `width` to `target_width` rows by repeated doubling.

    Unlike differences of cumulative sums, the result is unaffected by an outlier that has left the
    window.
    """
    while width < target_width:
        earlier = lag_values(sums, width, rows_since_outage)
        earlier += sums
        sums = earlier
        width *= 2
    return sums


def forward_fill(values: Array, limit: int, rows_since_outage: Array | None) -> Array:
    """Fill each NaN with the latest of the `limit` preceding values. `limit` must be 2**k - 1."""
    xp = get_device(values).xp
    lag = 1
    while lag <= limit:
        values = xp.where(
            xp.isnan(values), lag_values(values, lag, rows_since_outage, xp.nan), values
        )
        lag *= 2
    return values


def compute_baselines(values: Array, rows_since_outage: Array | None, has_missing: bool) -> Array:
    """Return the mean of the `BASELINE_WINDOW` preceding values, NaN if too many are missing."""
    xp = get_device(values).xp
    if not has_missing:
        sums = widen_rolling_sums(values, 1, BASELINE_WINDOW, rows_since_outage)
        return lag_values(sums, 1, rows_since_outage) * (1 / BASELINE_WINDOW)
    missing = xp.isnan(values)
    total = lag_values(
        widen_rolling_sums(xp.where(missing, 0.0, values), 1, BASELINE_WINDOW, rows_since_outage),
        1,
        rows_since_outage,
    )
    n_missing = lag_values(
        widen_rolling_sums(xp.astype(missing, xp.float64), 1, BASELINE_WINDOW, rows_since_outage),
        1,
        rows_since_outage,
    )
    n_observed = xp.where(n_missing > _MAX_MISSING_IN_BASELINE, xp.nan, BASELINE_WINDOW - n_missing)
    return total / n_observed


def mask_warm_up(values: Array, rows_since_outage: Array | None, fill_value: float = 0.0) -> Array:
    """Set the rows without a complete baseline to `fill_value`. May modify `values` in place."""
    if rows_since_outage is not None:
        return get_device(values).xp.where(rows_since_outage >= BASELINE_WINDOW, values, fill_value)
    values[:, : min(BASELINE_WINDOW, values.shape[1])] = fill_value
    return values


def compute_window_sums(
    rows: Array, long_window: int, rows_since_outage: Array | None
) -> list[Array]:
    """Return the trailing sums over `SHORT_WINDOW` and over `long_window` rows."""
    short_sums = widen_rolling_sums(rows, 1, SHORT_WINDOW, rows_since_outage)
    if long_window == 3 * SHORT_WINDOW:
        return [
            short_sums,
            widen_rolling_sums(short_sums, SHORT_WINDOW, 2 * SHORT_WINDOW, rows_since_outage)
            + lag_values(short_sums, 2 * SHORT_WINDOW, rows_since_outage),
        ]
    return [
        short_sums,
        widen_rolling_sums(short_sums, SHORT_WINDOW, long_window, rows_since_outage),
    ]


def clip_rows(rows: Array, distances: Array, max_distance: float) -> Array:
    """Scale down each of `rows` whose squared distance in `distances` exceeds `max_distance`."""
    xp = get_device(rows).xp
    return rows * xp.sqrt(max_distance / xp.maximum(distances, max_distance))


@cache
def build_view_operators(long_window: int) -> tuple[np.ndarray, np.ndarray]:
    """Express `compute_baselines` and `compute_window_sums` as matrices over the row axis.

    The first maps residuals to the changes of the last `long_window` rows. The second maps those
    rows to one column per view, with the last row's short and long window sums in the last two.
    """
    identity = np.eye(BASELINE_WINDOW + long_window)
    changes = identity - compute_baselines(identity, None, False)
    sums = np.zeros((long_window, 4))
    for view, window_sums in enumerate(
        compute_window_sums(np.eye(long_window), long_window, None), 2
    ):
        sums[:, view] = window_sums[:, -1]
    return changes[:, BASELINE_WINDOW:], sums


def difference_nonstationary(
    residuals: Array, change: Array, projection: Array, has_missing: bool
) -> Array:
    """Replace `residuals` with `change` in the nonstationary subspace given by `projection`."""
    xp = get_device(residuals).xp
    baseline = residuals - change
    if not has_missing:
        return residuals - projection @ baseline
    missing = xp.isnan(baseline)
    is_undefined = xp.abs(projection) @ xp.astype(missing, xp.float64) > 0
    return xp.where(is_undefined, xp.nan, residuals - projection @ xp.where(missing, 0.0, baseline))


def impute_view(view: Array, precision: np.ndarray) -> Array:
    """Impute each NaN with its conditional mean, so that it adds nothing to the distance."""
    device = get_device(view)
    xp = device.xp
    missing = xp.isnan(view)
    slopes = device.put(precision / -precision.diagonal()[:, None])
    # Exact for rows with a single missing value.
    filled = xp.where(missing, slopes @ xp.where(missing, 0.0, view), view)
    has_multiple_missing = xp.count_nonzero(missing, axis=0) > 1
    if not xp.any(has_multiple_missing):
        return filled
    rows = device.get(xp.where(has_multiple_missing, view, filled)).T
    zero = np.zeros((1, len(precision)))
    return device.put(impute_conditional_means(rows, zero, precision[None], np.zeros(1)).T)


def compute_squared_z_scores(
    view: Array, matrix: Array, rounding_variance: Array | None = None
) -> Array:
    """Return (matrix @ view) ** 2, discounted for the `rounding_variance` of each cell."""
    whitened = matrix @ view
    whitened *= whitened
    if rounding_variance is not None:
        whitened /= 1 + (matrix * matrix) @ rounding_variance
    return whitened


def compute_view_distances(
    view: Array, factor: Array, rounding_variance: Array | None = None
) -> Array:
    """Return the squared Mahalanobis distance of each row, of shape (n_rows,)."""
    return get_device(view).xp.sum(
        compute_squared_z_scores(view, factor, rounding_variance), axis=0
    )


def build_z_score_matrices(precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices that map a view to its marginal and its conditional z-scores."""
    marginal = np.diag(np.diag(np.linalg.inv(precision)) ** -0.5)
    return marginal, precision / np.sqrt(np.diag(precision))[:, None]

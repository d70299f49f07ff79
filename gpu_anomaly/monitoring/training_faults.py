"""Detection of outliers and faults in training data, so that fitting can exclude them."""

from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.covariance import compute_precision_factor
from gpu_anomaly.monitoring.features import (
    build_z_score_matrices,
    compute_view_distances,
    widen_rolling_sums,
)
from gpu_anomaly.stats.outliers import fit_outlier_fences

_MIN_SCHEDULED_SPIKES = 3  # Occurrences needed to establish a schedule.
# Relative to the interval between spikes. It allows for unequal months.
_MAX_SCHEDULE_JITTER = 0.08
_MAX_SPIKE_RATIO = 3  # Relative to the median spike.

_FAULT_WINDOW = 8  # Rows that are summed to reveal faults too small to detect in a single row.
_INLIER_FRACTION = 0.88  # Fraction of the rows from which the robust covariance is estimated.
_TRIM_ITERATIONS = 2
# Fraction of each variance added to the diagonal, so that trimming cannot inflate a rare event.
_TRIM_RIDGE = 0.002
_ABS_NORMAL_QUANTILE_90 = 1.645  # 90% of Gaussian values are within this many standard deviations.
_FAULT_PEAK_Z = 4.0  # Z-score that a fault must reach.
_FAULT_SUSTAIN_Z = 2.5  # Z-score above which a fault continues.
_MIN_FAULT_FRACTION = 0.003  # Fraction of the rows. A shorter event cannot raise a threshold.
_THREE_SIGMA_QUANTILE = 0.997
_MAX_FAULTS_PER_SENSOR = 5
MAX_FAULTY_FRACTION = 0.08
"""Maximum fraction of rows excluded, with window margins. More indicates a second normal mode."""


def find_true_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start indices and exclusive stop indices of the runs of True in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def find_outlier_cells(readings: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return a mask of the extreme values in `readings`, except those that occur on a schedule.

    `readings` has shape (n_sensors, n_rows), and `time` has shape (n_rows,).
    """
    missing = np.isnan(readings)
    if not len(readings):
        return missing
    filled = readings
    if missing.any():
        filled = np.where(missing, np.nanmedian(readings, axis=1, keepdims=True), readings)
    limits = fit_outlier_fences(filled.T)
    is_outlier = limits.flag_values(filled.T).T
    for j in np.flatnonzero(is_outlier.any(axis=1)):
        is_outlier[j] &= ~_find_scheduled_spikes(is_outlier[j], filled[j] - limits.center[j], time)
    return is_outlier


def _find_scheduled_spikes(
    is_outlier: np.ndarray, offsets: np.ndarray, time: np.ndarray
) -> np.ndarray:
    """Return a mask of the outliers of typical size, if they recur regularly throughout the log."""
    ratios = offsets / np.quantile(offsets[is_outlier], 0.5, method="lower")
    is_typical = is_outlier & (ratios > 1 / _MAX_SPIKE_RATIO) & (ratios < _MAX_SPIKE_RATIO)
    starts = time[find_true_runs(is_typical)[0]]
    # A job may run at several times of day.
    for lag in (1, 2, 3):
        intervals = starts[lag:] - starts[:-lag]
        min_intervals = lag * (_MIN_SCHEDULED_SPIKES - 1)
        if len(intervals) >= min_intervals and np.ptp(starts) > np.ptp(time) / 2:
            is_regular = np.abs(intervals / np.median(intervals) - 1) <= _MAX_SCHEDULE_JITTER
            if is_regular.mean() >= 0.6:
                return is_typical
    return np.zeros(len(is_outlier), bool)


class _FaultEvent(NamedTuple):
    start: int
    stop: int
    severity: float
    """Sum of the squared z-scores."""


def find_faulty_rows(rows: np.ndarray, learn_recurring: bool) -> np.ndarray:
    """Return a mask of the rows in which a sensor deviates, marginally or given the others.

    `rows` is the imputed row view, of shape (n_sensors, n_rows). With `learn_recurring`, events
    count as faults only if they are sustained and few.
    """
    n_rows = rows.shape[1]
    sums = widen_rolling_sums(rows - np.median(rows, axis=1, keepdims=True), 1, _FAULT_WINDOW, None)
    ridge = np.diag(_TRIM_RIDGE * sums.var(axis=1))
    inliers = sums
    for _ in range(_TRIM_ITERATIONS):
        distances = compute_view_distances(
            sums, compute_precision_factor(inliers @ inliers.T / inliers.shape[1] + ridge)
        )
        inliers = sums[:, distances <= np.quantile(distances, _INLIER_FRACTION)]
    factor = compute_precision_factor(inliers @ inliers.T / inliers.shape[1] + ridge)
    conditional_matrix = build_z_score_matrices(factor.T @ factor)[1]
    events = []
    for channels in (sums, conditional_matrix @ sums)[: len(rows)]:
        offsets = np.abs(channels - np.median(channels, axis=1, keepdims=True))
        scales = np.quantile(offsets, 0.9, axis=1) / _ABS_NORMAL_QUANTILE_90
        for j in np.flatnonzero((offsets.max(axis=1) > _FAULT_PEAK_Z * scales) & (scales > 0)):
            events += _find_fault_events(offsets[j] / scales[j], learn_recurring)
    is_faulty = np.zeros(n_rows, bool)
    for start, stop, _ in sorted(events, key=lambda event: -event.severity):
        span = slice(max(start - _FAULT_WINDOW // 2, 0), stop)
        if is_faulty.sum() + np.sum(~is_faulty[span]) <= MAX_FAULTY_FRACTION * n_rows:
            is_faulty[span] = True
    return is_faulty


def _find_fault_events(z_scores: np.ndarray, learn_recurring: bool) -> list[_FaultEvent]:
    n_rows = len(z_scores)
    starts, stops = find_true_runs(z_scores > _FAULT_SUSTAIN_Z)
    merged = np.flatnonzero(starts[1:] - stops[:-1] < _FAULT_WINDOW)
    starts = np.delete(starts, merged + 1)
    stops = np.delete(stops, merged)
    totals = np.append(0, np.cumsum(z_scores * z_scores))
    severities = totals[stops] - totals[starts]
    min_duration = _FAULT_WINDOW + max(_FAULT_WINDOW, _MIN_FAULT_FRACTION * n_rows)
    is_sustained = stops - starts >= learn_recurring * min_duration
    events = list(
        map(_FaultEvent, starts[is_sustained], stops[is_sustained], severities[is_sustained])
    )
    if learn_recurring and len(events) > _MAX_FAULTS_PER_SENSOR:
        return []
    is_normal = np.ones(n_rows, bool)
    for start, stop, _ in events:
        is_normal[start:stop] = False
    if is_normal.mean() < 1 - MAX_FAULTY_FRACTION:
        return []
    # A fault must be separated from the normal rows, by more if those are heavy-tailed.
    threshold = np.quantile(z_scores[is_normal], _THREE_SIGMA_QUANTILE) ** 2 / 2
    return [event for event in events if np.median(z_scores[event.start : event.stop]) > threshold]

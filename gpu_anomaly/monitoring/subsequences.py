"""Subsequence anomaly detection: the distance of the last period to its nearest in training."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.neighbors import NearestScorer, build_neighbor_index
from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.monitoring.features import Segment, count_preceding_rows, forward_fill, lag_values
from gpu_anomaly.monitoring.seasonality import estimate_period
from gpu_anomaly.stats.autocorrelation import N_FOLDS
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

MAX_SUBSEQUENCE_ROWS = 4096
"""Maximum length of a subsequence in rows."""

_MIN_SUBSEQUENCE_ROWS = 12  # For an estimated period.
_MAX_ESTIMATED_SUBSEQUENCE_ROWS = 1024  # One fault affects the windows of a whole period.
_MIN_SUBSEQUENCE_PERIODS = 12  # With fewer, a new period is too often longer than all of them.
_MAX_SUBSEQUENCE_DETECTORS = 8  # Per entity.
_MAX_WINDOW_POINTS = 25  # Each point aggregates a block of rows.
_MAX_REFERENCE_WINDOWS = 4096
# Relative to the typical window. A flatter window is not amplified to unit norm.
_MIN_RELATIVE_AMPLITUDE = 0.1
_MAX_FILL_ROWS = 3  # Consecutive missing values of a smooth signal that are forward-filled.
_MIN_SMOOTH_AUTOCORRELATION = 0.7  # Lag-1 autocorrelation of a smooth signal.
_MAX_ABS_RESIDUAL = 1e6  # Keeps the squares finite.
# Windows have unit norm, so a squared distance is 2 - 2 * correlation.
_MAX_MEDIAN_DISTANCE = 0.2  # Above this, the windows are mostly noise.
_MIN_SUBSEQUENCE_THRESHOLD = 0.04  # A correlation of 0.98.
_MIN_SUBSEQUENCE_DISTANCE = 0.001
_TAIL_EXPONENT = 0.75  # The threshold is p99 * (p99 / median) ** _TAIL_EXPONENT.
# Multiple of the 90th percentile of squared distances above which a training window is a fault.
_OUTLIER_WINDOW_FACTOR = 9


@dataclass(frozen=True, eq=False, kw_only=True)
class SubsequenceDetector(FrozenState):
    """Scores the latest window of a periodic sensor by its nearest-neighbor distance."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "sensor": ("int64", ()),
        "block_size": ("int64", ()),
        "fill_limit": ("int64", ()),
        "regularization": ("float64", ()),
        "threshold": ("float64", ()),
    }

    sensor: int
    block_size: int
    """Number of rows aggregated into each point of a window."""
    fill_limit: int
    """Longest run of missing values that is forward-filled. A longer one leaves the score at 0."""
    regularization: float
    """Added to a window's sum of squares before normalization."""
    threshold: float
    """Squared distance that scores 1."""
    nearest: NearestScorer
    """Index of the training windows."""

    def check_consistency(self) -> None:
        if not isinstance(self.nearest, NearestScorer):
            raise ValueError(f"nearest must be a NearestScorer, got {type(self.nearest).__name__}")
        if not 0 <= self.fill_limit <= _MAX_FILL_ROWS:
            raise ValueError(
                f"fill_limit must be between 0 and {_MAX_FILL_ROWS}, got {self.fill_limit}"
            )
        if not (self.block_size > 0 and self.regularization > 0 and self.threshold > 0):
            raise ValueError(
                "block_size, regularization and threshold must be positive, "
                f"got {self.block_size}, {self.regularization} and {self.threshold}"
            )
        if self.lookback > 2 * MAX_SUBSEQUENCE_ROWS:
            raise ValueError(
                f"a subsequence must span at most {2 * MAX_SUBSEQUENCE_ROWS} rows, got "
                f"{self.lookback}"
            )

    @property
    def lookback(self) -> int:
        return self.block_size * self.nearest.n_columns + self.fill_limit

    def score_subsequences(self, residuals: Array, segment: Segment, last_count: int) -> Array:
        """Score the last `last_count` rows. A row without a complete window scores 0."""
        xp = get_device(residuals).xp
        signal = residuals[self.sensor : self.sensor + 1, :]
        first = residuals.shape[1] - last_count
        n_points = self.nearest.n_columns
        windows, is_complete = _extract_windows(
            signal, segment, first, self.block_size, n_points, self.fill_limit
        )
        distances = self.nearest.query(_normalize_windows(windows, self.regularization), 1)[0][:, 0]
        return xp.where(is_complete, distances * distances / self.threshold, 0.0)


def _extract_windows(
    signal: Array, segment: Segment, first: int, block_size: int, n_points: int, fill_limit: int
) -> tuple[Array, Array]:
    """Return the centered window that ends at each row from `first` on, and a completeness mask.

    `signal` has shape (1, n_rows). The windows have shape (n_rows - first, n_points).
    """
    device = get_device(signal)
    xp = device.xp
    signal = clamp(
        forward_fill(signal, fill_limit, segment.rows_since_outage),
        -_MAX_ABS_RESIDUAL,
        _MAX_ABS_RESIDUAL,
    )
    blocks = signal
    for lag in range(1, block_size):
        blocks = blocks + lag_values(signal, lag, None)
    indices = xp.arange(first, signal.shape[1], device=device.xp_device)
    ends = xp.maximum(
        indices[:, None] - block_size * xp.arange(n_points, device=device.xp_device), 0
    )
    windows = xp.reshape(xp.take(blocks[0, :], xp.reshape(ends, (-1,))), ends.shape)
    means = xp.mean(windows, axis=1, keepdims=True)
    has_history = count_preceding_rows(segment)[first:] >= block_size * n_points - 1
    is_complete = ~xp.isnan(means[:, 0]) & has_history
    return xp.where(is_complete[:, None], windows - means, 0.0), is_complete


def _normalize_windows(windows: Array, regularization: float) -> Array:
    xp = get_device(windows).xp
    return windows / xp.sqrt(xp.sum(windows * windows, axis=1, keepdims=True) + regularization)


def fit_subsequence_detectors(
    residuals: np.ndarray, segment: Segment, period: float
) -> tuple[SubsequenceDetector, ...]:
    """Fit detectors for the most repetitive sensors.

    `period` is in rows, or 0 to estimate one for each sensor.
    """
    detectors = []
    for sensor, column in enumerate(residuals):
        period_rows = round(period) or estimate_period(column)
        max_period = min(_MAX_ESTIMATED_SUBSEQUENCE_ROWS, len(column) // _MIN_SUBSEQUENCE_PERIODS)
        is_in_range = (
            period_rows <= MAX_SUBSEQUENCE_ROWS
            if period
            else _MIN_SUBSEQUENCE_ROWS <= period_rows <= max_period
        )
        if is_in_range and (
            detector := _fit_subsequence_detector(residuals, sensor, period_rows, segment)
        ):
            detectors.append(detector)
    return tuple(
        sorted(detectors, key=lambda detector: detector.threshold)[:_MAX_SUBSEQUENCE_DETECTORS]
    )


def _fit_subsequence_detector(
    residuals: np.ndarray, sensor: int, period: int, segment: Segment
) -> SubsequenceDetector | None:
    """Fit the detector of `sensor`. Returns None if its windows are too few or too dissimilar."""
    signal = residuals[sensor : sensor + 1]
    block_size = -(-period // _MAX_WINDOW_POINTS)
    n_points = -(-period // block_size)
    centered = np.nan_to_num(signal[0] - np.nanmean(signal))
    is_smooth = centered[1:] @ centered[:-1] > _MIN_SMOOTH_AUTOCORRELATION * (centered @ centered)
    fill_limit = _MAX_FILL_ROWS if is_smooth else 0
    windows, is_complete = _extract_windows(signal, segment, 0, block_size, n_points, fill_limit)
    if is_complete.sum() < max(2 * period, 4 * N_FOLDS):
        return None
    mean_energy = float(np.mean(np.sum(windows[is_complete] ** 2, axis=1)))
    regularization = _MIN_RELATIVE_AMPLITUDE**2 * mean_energy or 1.0
    windows = _normalize_windows(windows, regularization)
    # Use consecutive windows, because a stride could alias with the period.
    references = np.flatnonzero(is_complete)[-max(_MAX_REFERENCE_WINDOWS, 4 * period) :]
    held_out = []
    for fold in np.array_split(references, N_FOLDS):
        training = references[
            (references < fold[0] - block_size) | (references > fold[-1] + block_size)
        ]
        held_out.append(
            build_neighbor_index(windows[training]).query(windows[fold], 1)[0][:, 0] ** 2
        )
    distances = np.maximum(np.concatenate(held_out), _MIN_SUBSEQUENCE_DISTANCE)
    is_inlier = distances <= _OUTLIER_WINDOW_FACTOR * np.quantile(distances, 0.9)
    median, tail = np.quantile(distances[is_inlier], [0.5, 0.99])
    if median > _MAX_MEDIAN_DISTANCE:
        return None
    # Waveforms drift, as a pulse does, and more so if the training distances are heavy-tailed.
    threshold = max(tail * (tail / median) ** _TAIL_EXPONENT, _MIN_SUBSEQUENCE_THRESHOLD)
    nearest = build_neighbor_index(windows[references[is_inlier]])
    return SubsequenceDetector(
        sensor=sensor,
        block_size=block_size,
        fill_limit=fill_limit,
        regularization=regularization,
        threshold=threshold,
        nearest=nearest,
    )

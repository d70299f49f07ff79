"""The extreme values and longest silences of an entity, in training and in recent rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpu_anomaly.monitoring.features import SHORT_WINDOW, Segment
from gpu_anomaly.monitoring.series import PreprocessedSegment, SeriesModel
from gpu_anomaly.monitoring.training_faults import find_true_runs
from gpu_anomaly.preprocessing.columns import ColumnSpec, NumericColumn
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState

UPDATE_BLOCK_ROWS = 32
"""Number of rows between updates of an entity's running maxima."""
_BUCKET_ROWS = 512
_BUCKET_COUNT = 8
"""Running maxima expire after this many buckets of `_BUCKET_ROWS` rows."""
_VALUE_WINDOWS = (1, 16, 64)
_RESIDUAL_WINDOWS = (1, 6)
_STATISTIC_WINDOWS = _VALUE_WINDOWS + _RESIDUAL_WINDOWS  # Rows in each rolling sum.
MAX_STATISTIC_WINDOW = max(_STATISTIC_WINDOWS)
STATISTICS_PER_SENSOR = 2 * len(_STATISTIC_WINDOWS)
"""Each rolling sum and its negation."""

_NOISE_BOUND_Z = 5.2  # Gaussian noise reaches this z-score once in five million rows.
_NORMAL_QUANTILE_90 = 1.2816  # 90th percentile of the standard normal distribution.
_ONE_SIGMA_COVERAGE = 0.68  # Fraction of Gaussian values within one standard deviation.
# Change over a block relative to that over six rows: 2.7 for a random walk, 1 for white noise.
_RANDOM_WALK_RATIO = 2.0
_SCALE_MARGIN = 10  # Relative margin on a scale, divided by the number of training windows.
# Typical changes of a statistic by which a fault may differ when it recurs.
_RECURRENCE_MARGIN = 1.5
# Typical changes per block that the statistics of a nonstationary sensor rarely exceed.
_DRIFT_MARGIN = 4.5
_SUM_RTOL = 1e-12  # Relative error of a sum due to the order of its terms.
_VALUE_RTOL = 1e-6  # About 16 float32 rounding errors.
_RESIDUAL_ATOL = 1e-3  # In standardized units.
_SCALE_SAMPLE_ROWS = 8192  # Latest rows from which scales and typical changes are estimated.
_ROWS_PER_TYPICAL_SPIKE = 4096  # A spike height is typical if it occurs once in this many rows.
_MIN_SPIKE_COUNT = 5
_SILENCE_FACTOR = 2  # Multiple of the longest silence in training.
_SILENCE_EXTRA_STEPS = 5  # Added to the timeout, because a few missing rows are normal.
_SILENCE_EXTRA_CELLS = 10  # Larger, because missing cells are more common than missing rows.

# A new extremum must exceed the old one by this fraction of the statistic's range.
_EXTREMUM_MARGIN = 0.05
# The margin scales with this power of the sensor count, as the rate of chance extrema grows.
_EXTREMUM_MARGIN_EXPONENT = 0.5


class RollingSumExtractor:
    """Computes the rolling statistics that are compared with an entity's historical limits.

    They are the sums of each sensor's last 1, 16 and 64 values, and of its last 1 and 6 residuals.
    Each also appears negated, so that every extreme is a maximum.
    """

    def __init__(self, series: SeriesModel, columns: Sequence[ColumnSpec]) -> None:
        sensor_columns = (columns[j] for j in series.sensors)
        self._asinh_columns = [
            (k, column)
            for k, column in enumerate(sensor_columns)
            if isinstance(column, NumericColumn) and column.asinh_scale
        ]

    def __call__(self, preprocessed: PreprocessedSegment, last_count: int) -> np.ndarray:
        """Return the statistics of the last `last_count` rows.

        The shape is (STATISTICS_PER_SENSOR * n_sensors, last_count). A statistic is NaN if its
        window has a missing value, or a value rounded more coarsely than in training.
        """
        n_sensors, n_rows = preprocessed.residuals.shape
        count = min(last_count + MAX_STATISTIC_WINDOW - 1, n_rows)
        stacked = np.empty((2 * n_sensors, last_count + MAX_STATISTIC_WINDOW - 1))
        stacked[:, :-count] = np.nan
        stacked[:n_sensors, -count:] = preprocessed.readings[:, -count:]
        stacked[n_sensors:, -count:] = preprocessed.residuals[:, -count:]
        for k, column in self._asinh_columns:
            stacked[k] = column.inverse_transform(stacked[k])
        if preprocessed.rounding_variance is not None:
            is_rounded = np.tile(preprocessed.rounding_variance[:, -count:] > 0, (2, 1))
            stacked[:, -count:][is_rounded] = np.nan
        strides = (stacked.itemsize, *stacked.strides)
        lags = np.ndarray(
            (MAX_STATISTIC_WINDOW, 2 * n_sensors, last_count), float, stacked, 0, strides
        )
        statistics = np.empty((2, len(_STATISTIC_WINDOWS), n_sensors, last_count))
        for window_index, width in enumerate(_STATISTIC_WINDOWS):
            source = (
                slice(n_sensors) if window_index < len(_VALUE_WINDOWS) else slice(n_sensors, None)
            )
            np.add.reduce(lags[-width:, source], out=statistics[0, window_index])
        np.negative(statistics[0], out=statistics[1])
        return statistics.reshape(STATISTICS_PER_SENSOR * n_sensors, last_count)


@dataclass(frozen=True, eq=False, kw_only=True)
class HistoricalLimits(FrozenState):
    """The silence limits and the bounds on rolling statistics from one entity's training rows."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "n_rows": ("int64", ()),
        "silence_timeout": ("float64", ()),
        "spike_score": ("float64", ()),
        "missing_run_limits": ("int64", ("width",)),
        "noise_bounds": ("float64", ("statistics",)),
        "recurrence_margins": ("float64", ("statistics",)),
        "drift_margins": ("float64", ("statistics",)),
        "maxima": ("float64", ("statistics",)),
        "bucket_maxima": ("float64", ("buckets", "statistics")),
    }
    FINITE = False

    n_rows: int
    """Number of training rows."""
    silence_timeout: float
    """Time without a row after which the entity is silent."""
    spike_score: float
    """Score that short spikes reached repeatedly in training."""
    missing_run_limits: np.ndarray
    """For each column, the number of consecutive missing values that is a silence (0: never)."""
    noise_bounds: np.ndarray
    """For each statistic, the upper bound that noise does not reach."""
    recurrence_margins: np.ndarray
    """For each statistic, the margin by which a recurring fault may exceed the maximum."""
    drift_margins: np.ndarray
    """Margin by which a nonstationary sensor may exceed the maximum in one block, otherwise 0."""
    maxima: np.ndarray
    """Maximum of each statistic over all training rows."""
    bucket_maxima: np.ndarray
    """Maximum of each statistic in each recent bucket, oldest first. NaN if unobserved."""

    def check_consistency(self) -> None:
        if not self.silence_timeout > 0:
            raise ValueError(f"silence_timeout must be positive, got {self.silence_timeout}")
        if len(self.bucket_maxima) != _BUCKET_COUNT:
            raise ValueError(
                f"bucket_maxima must have {_BUCKET_COUNT} rows, got {len(self.bucket_maxima)}"
            )

    @classmethod
    def from_segment(
        cls,
        series: SeriesModel,
        columns: Sequence[ColumnSpec],
        segment: Segment,
        scores: np.ndarray,
        held_out_residuals: np.ndarray | None = None,
    ) -> "HistoricalLimits":
        """Estimate the limits from normal rows.

        Parameters
        ----------
        series : SeriesModel
            The entity's model.
        columns : sequence of Column
            The schema's sensor columns.
        segment : Segment
            The rows, on the CPU.
        scores : ndarray
            Scores of the normal rows of `segment`.
        held_out_residuals : ndarray of shape (n_sensors, n_rows), optional
            Required if `series` was fitted on `segment`, because in-sample residuals are too small.

        Returns
        -------
        HistoricalLimits
        """
        n_rows = segment.values.shape[1]
        preprocessed = series.preprocess(segment, n_rows)
        extractor = RollingSumExtractor(series, columns)
        statistics = extractor(preprocessed, n_rows)
        held_out = (
            preprocessed
            if held_out_residuals is None
            else preprocessed._replace(residuals=held_out_residuals)
        )
        sample = extractor(held_out, min(n_rows, _SCALE_SAMPLE_ROWS))
        medians, upper_deciles = _compute_observed_quantiles(sample, [0.5, 0.9])
        drift_margins = _estimate_drift_margins(sample, series)
        widths = np.repeat(2 * _STATISTIC_WINDOWS, len(series.sensors))
        # The scale of a mostly constant sensor falls back on its smallest step.
        min_scales = _find_smallest_steps(sample) * np.maximum(widths / SHORT_WINDOW, 1)
        scales = np.fmax((upper_deciles - medians) / _NORMAL_QUANTILE_90, min_scales)
        scales = np.fmax(scales, _compute_round_off_scales(medians))
        # Fewer training windows make the scale less certain.
        margins = 1 + _SCALE_MARGIN * widths / n_rows
        buckets = (
            statistics[:, : max(n_rows - k * _BUCKET_ROWS, 0)][:, -_BUCKET_ROWS:]
            for k in reversed(range(_BUCKET_COUNT))
        )
        longest_step = np.diff(segment.elapsed).max()
        silence_timeout = _SILENCE_FACTOR * longest_step + _SILENCE_EXTRA_STEPS * series.step
        return cls(
            n_rows=n_rows,
            silence_timeout=silence_timeout if series.step else np.inf,
            spike_score=_estimate_spike_score(scores),
            missing_run_limits=np.array(
                [_compute_missing_run_limit(column) for column in segment.values]
            ),
            noise_bounds=medians + _NOISE_BOUND_Z * margins * scales,
            recurrence_margins=np.fmax(_estimate_recurrence_margins(sample, series), drift_margins),
            drift_margins=drift_margins,
            maxima=_compute_statistic_maxima(statistics),
            bucket_maxima=np.array([_compute_statistic_maxima(bucket) for bucket in buckets]),
        )

    def merge_with(self, later: "HistoricalLimits") -> "HistoricalLimits":
        """Combine these limits with those of a `later` period that has the same sensors."""
        n_buckets = min(-(-later.n_rows // _BUCKET_ROWS), _BUCKET_COUNT)
        return HistoricalLimits(
            n_rows=self.n_rows + later.n_rows,
            silence_timeout=max(self.silence_timeout, later.silence_timeout),
            spike_score=max(self.spike_score, later.spike_score),
            missing_run_limits=np.maximum(self.missing_run_limits, later.missing_run_limits)
            * (later.missing_run_limits > 0),
            noise_bounds=np.fmax(self.noise_bounds, later.noise_bounds),
            recurrence_margins=np.fmax(self.recurrence_margins, later.recurrence_margins),
            drift_margins=np.fmax(self.drift_margins, later.drift_margins),
            maxima=np.fmax(self.maxima, later.maxima),
            bucket_maxima=np.vstack(
                [self.bucket_maxima[n_buckets:], later.bucket_maxima[-n_buckets:]]
            ),
        )


def _compute_statistic_maxima(statistics: np.ndarray) -> np.ndarray:
    """Return the maximum along axis 1, ignoring NaN. It is NaN if nothing is observed."""
    return np.fmax.reduce(statistics, axis=1, initial=np.nan)


def _compute_observed_quantiles(statistics: np.ndarray, probabilities: list[float]) -> np.ndarray:
    """Return quantiles of shape (n_probabilities, n_statistics), ignoring NaN.

    `np.nanquantile` would loop over the statistics.
    """
    counts = np.count_nonzero(~np.isnan(statistics), axis=1)
    indices = (np.outer(counts - 1, probabilities)).astype(int)
    return np.take_along_axis(np.sort(statistics, axis=1), indices, axis=1).T


def _find_smallest_steps(statistics: np.ndarray) -> np.ndarray:
    steps = np.abs(np.diff(statistics))
    is_significant = steps > _SUM_RTOL * _compute_statistic_maxima(np.abs(statistics))[:, None]
    return np.fmin.reduce(np.where(is_significant, steps, np.nan), axis=1)


def _compute_round_off_scales(medians: np.ndarray) -> np.ndarray:
    """Return the minimum scale of each statistic, which applies to a constant sensor."""
    n_sensors = len(medians) // STATISTICS_PER_SENSOR
    errors = _VALUE_RTOL * np.abs(medians).reshape(2, len(_STATISTIC_WINDOWS), n_sensors)
    errors[:, len(_VALUE_WINDOWS) :] = _RESIDUAL_ATOL
    return errors.ravel()


def _estimate_recurrence_margins(statistics: np.ndarray, series: SeriesModel) -> np.ndarray:
    n_sensors = len(series.sensors)
    lags = np.repeat(_STATISTIC_WINDOWS, n_sensors).reshape(len(_STATISTIC_WINDOWS), n_sensors)
    # Seasonality changes the values between windows and is not noise, so use a lag of 1.
    for component in series.seasonal_components:
        lags[: len(_VALUE_WINDOWS), component.means.any(axis=1)] = 1
    change_stds = _estimate_change_stds(statistics[: lags.size], lags.ravel())
    return np.tile(_RECURRENCE_MARGIN * change_stds, 2)


def _estimate_drift_margins(statistics: np.ndarray, series: SeriesModel) -> np.ndarray:
    """Return margins for random-walk sensors, which set new maxima in normal operation."""
    n_sensors = len(series.sensors)
    sums = statistics[: len(statistics) // 2]
    block_changes = _estimate_change_stds(sums, np.full(len(sums), UPDATE_BLOCK_ROWS))
    short_changes = _estimate_change_stds(
        sums[-n_sensors:], np.full(n_sensors, _STATISTIC_WINDOWS[-1])
    )
    is_random_walk = block_changes[len(sums) - n_sensors :] > _RANDOM_WALK_RATIO * short_changes
    has_margin = np.tile(
        is_random_walk & (series.inverse_range_limits > 0), len(_STATISTIC_WINDOWS)
    )
    return np.tile(_DRIFT_MARGIN * block_changes * has_margin, 2)


def _estimate_change_stds(statistics: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return a robust standard deviation of each statistic's change over its lag in rows."""
    lagged_indices = np.arange(statistics.shape[1]) - lags[:, None]
    changes = np.abs(
        statistics - np.take_along_axis(statistics, np.maximum(lagged_indices, 0), axis=1)
    )
    valid_changes = np.where(lagged_indices < 0, np.nan, changes)
    return _compute_observed_quantiles(valid_changes, [_ONE_SIGMA_COVERAGE])[0]


def _estimate_spike_score(scores: np.ndarray) -> float:
    peaks = np.sort(np.fmax.reduceat(scores, np.arange(0, len(scores), 4 * UPDATE_BLOCK_ROWS)))
    rank = max(len(scores) // _ROWS_PER_TYPICAL_SPIKE, _MIN_SPIKE_COUNT)
    return float(np.nan_to_num(peaks[-rank])) if rank <= len(peaks) else 0.0


def _compute_missing_run_limit(column: np.ndarray) -> int:
    starts, stops = find_true_runs(missing := np.isnan(column))
    if missing.all():
        return 0
    return _SILENCE_FACTOR * int((stops - starts).max(initial=0)) + _SILENCE_EXTRA_CELLS


@dataclass
class RunningExtrema:
    """The maxima of one entity's window statistics over its most recent periods.

    The statistics are rolling sums of each sensor, followed by their negations, so that a minimum
    is also stored as a maximum. Rows are processed in fixed-size blocks, and each row is compared
    with the blocks before its own.

    The watch state stores the fields by position, so their order must not change.
    """

    period_maxima: np.ndarray
    """Shape (n_periods, n_statistics), with the most recent period last."""
    block_maxima: np.ndarray
    """Shape (n_statistics,): the maxima since the last complete block."""
    thresholds: np.ndarray
    """Shape (n_statistics,): a statistic above its threshold is a new extremum."""

    @classmethod
    def from_limits(cls, limits: HistoricalLimits) -> "RunningExtrema":
        no_maxima = np.full(len(limits.noise_bounds), np.nan)
        period_maxima = np.vstack([limits.bucket_maxima, no_maxima])
        thresholds = _compute_extremum_thresholds(
            _compute_statistic_maxima(period_maxima.T), limits
        )
        return cls(period_maxima, no_maxima, thresholds)

    def find_new_extrema(
        self, statistics: np.ndarray, is_flagged: np.ndarray, limits: HistoricalLimits
    ) -> np.ndarray | None:
        """Update `block_maxima` with rows of one block, and find their new extrema.

        An unflagged row must also exceed the maxima of all the training data, because it may be a
        routine event that is absent only from recent history.

        Parameters
        ----------
        statistics : ndarray of shape (n_statistics, n_rows)
        is_flagged : ndarray of shape (n_rows,), bool
        limits : HistoricalLimits

        Returns
        -------
        ndarray of shape (n_sensors, n_rows), bool, or None
            None if no statistic exceeds its threshold.
        """
        maxima = (
            statistics[:, 0] if statistics.shape[1] == 1 else _compute_statistic_maxima(statistics)
        )
        self.block_maxima = np.fmax(self.block_maxima, maxima)
        if not np.count_nonzero(maxima > self.thresholds):
            return None
        training_thresholds = _compute_extremum_thresholds(limits.maxima, limits)
        exceeds_training = statistics > training_thresholds[:, None]
        is_extreme = (statistics > self.thresholds[:, None]) & (is_flagged | exceeds_training)
        return is_extreme.reshape(STATISTICS_PER_SENSOR, -1, len(is_flagged)).any(axis=0)

    def end_block(self, row_count: int, limits: HistoricalLimits) -> None:
        """Merge the block that ends after the entity's first `row_count` rows into the history."""
        self.period_maxima[-1] = np.fmax(self.period_maxima[-1], self.block_maxima)
        self.block_maxima = np.full(len(self.block_maxima), np.nan)
        if row_count % _BUCKET_ROWS < UPDATE_BLOCK_ROWS:
            self.period_maxima = np.vstack([self.period_maxima[1:], self.block_maxima])
        self.thresholds = _compute_extremum_thresholds(np.fmax.reduce(self.period_maxima), limits)


def _compute_extremum_thresholds(maxima: np.ndarray, limits: HistoricalLimits) -> np.ndarray:
    half = len(maxima) // 2
    ranges = maxima + np.concatenate([maxima[half:], maxima[:half]])
    margin = _EXTREMUM_MARGIN * (len(maxima) / STATISTICS_PER_SENSOR) ** _EXTREMUM_MARGIN_EXPONENT
    # A maximum above the noise limit was set by a fault, which may recur slightly larger.
    tolerance = np.where(
        maxima > limits.noise_bounds, limits.recurrence_margins, limits.drift_margins
    )
    return np.maximum(maxima + np.maximum(margin * ranges, tolerance), limits.noise_bounds)

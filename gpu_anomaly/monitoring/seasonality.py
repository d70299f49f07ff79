"""Autocorrelation, period detection, and the seasonal components of each sensor."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from gpu_anomaly.monitoring.counters import MAX_RATE_LOOKBACK, compute_counter_rates
from gpu_anomaly.monitoring.features import Segment, count_preceding_rows
from gpu_anomaly.preprocessing.time_order import DAY, HOUR
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, DeviceCachedState
from gpu_anomaly.utils.typing import Array

_MIN_ESTIMATED_PERIODS = 6
"""Number of repetitions that a period needs to be estimated from the data."""

_MIN_PERIOD_ROWS = 4  # The short window covers faster oscillations.
# Applies both to the peak and to its height above the preceding trough.
_MIN_PEAK_AUTOCORRELATION = 0.3
_PEAK_STANDARD_ERRORS = 3.5  # Significance that the autocorrelation peak needs.
# Relative to the highest peak. The first such peak is the period, and the others are multiples.
_MIN_RELATIVE_PEAK = 0.8

MAX_MONTH_DAYS = 31
_CALENDARS = ("clock", "elapsed", "month", "month end", "year")
"""How slots are indexed: uniformly in wall-clock time, uniformly in elapsed time (which ignores
DST), from the start of each month, back from its end, or by month of the year.
"""

MAX_DST_ROWS_PER_DAY = 1440
"""Highest sampling rate for DST detection, which bounds the lookback."""
_DST_LOOKBACK_DAYS = 4  # Spans a long weekend, which gives no evidence of a shift.
MAX_DST_ROW_ERROR = 25
"""Cap on the squared z-score of a row, so that a single row cannot decide a shift."""


def _compute_lagged_products(column: np.ndarray) -> np.ndarray:
    """Return the unnormalized autocovariance at each lag. Missing values contribute 0."""
    n_rows = len(column)
    spectrum = np.fft.rfft(
        np.nan_to_num(column - np.nanmean(column)), 1 << (2 * n_rows).bit_length()
    )
    return np.fft.irfft(np.abs(spectrum) ** 2)[:n_rows]


def estimate_effective_sizes(columns: np.ndarray) -> np.ndarray:
    """Return the effective sample size of each series in `columns`, of shape (n_series, n_rows).

    It is n / (1 + 2 * the sum of the leading positive autocorrelations).
    """
    sizes = []
    for column in columns:
        products = _compute_lagged_products(column)
        leading = products[1 : np.argmax(np.append(products, 0) <= 0)]
        sizes.append(np.sum(~np.isnan(column)) / (1 + 2 * leading.sum() / (products[0] or 1)))
    return np.array(sizes)


def compute_moving_average_trend(values: np.ndarray, slots: np.ndarray, period: int) -> np.ndarray:
    """Return the centered moving average over one whole period at each row."""
    # The wall clock goes back at the end of daylight saving time.
    slots = np.maximum.accumulate(slots)
    start = np.maximum(np.minimum(slots - period // 2, slots[-1] + 1 - period), slots[0])
    low = np.searchsorted(slots, start)
    high = np.searchsorted(slots, start + period)
    totals = np.append(0, np.cumsum(values))
    return (totals[high] - totals[low]) / (high - low)


def estimate_period(column: np.ndarray) -> int:
    """Estimate the period of `column` in rows from its autocorrelation, or return 0 if none."""
    n_rows = len(column)
    max_period = n_rows // _MIN_ESTIMATED_PERIODS
    indices = np.flatnonzero(~np.isnan(column))
    if max_period <= _MIN_PERIOD_ROWS or len(indices) < max_period:
        return 0
    detrended = np.full(n_rows, np.nan)
    trend = compute_moving_average_trend(column[indices], indices, max_period)
    detrended[indices] = column[indices] - trend
    pair_counts = n_rows - np.arange(max_period + 2)
    products = _compute_lagged_products(detrended)[: max_period + 2] / pair_counts
    autocorrelation = products / (products[0] or 1)
    # Bartlett's standard error, from the leading positive autocorrelations.
    leading = autocorrelation[1 : np.argmax(np.append(autocorrelation, 0) <= 0)]
    threshold = max(
        _MIN_PEAK_AUTOCORRELATION,
        _PEAK_STANDARD_ERRORS * np.sqrt((1 + 2 * leading @ leading) / len(indices)),
    )
    heights = np.where(
        autocorrelation - np.minimum.accumulate(autocorrelation) > threshold, autocorrelation, 0
    )
    heights[:_MIN_PERIOD_ROWS] = 0
    if heights.max() < threshold:
        return 0
    first = int(np.argmax(heights >= _MIN_RELATIVE_PEAK * heights.max()))
    period = first + int(heights[first : first + first // 2].argmax())
    return period if period <= max_period else 0


@cache
def _get_month_starts() -> np.ndarray:
    """Return the start of each month in Unix seconds, over the range of datetime64[ns]."""
    return np.arange("1677-01", "2263-01", dtype="datetime64[M]").astype("M8[s]").astype(float)


@dataclass(frozen=True, eq=False, kw_only=True)
class SeasonalComponent(DeviceCachedState):
    """The mean and scale of each sensor in each time slot of one period."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "slot_duration": ("float64", ()),
        "time_offset": ("float64", ()),
        "means": ("float64", ("d", "slots")),
        "inverse_scales": ("float64", ("d", "scale_slots")),
    }

    calendar: str
    """One of `_CALENDARS`."""
    slot_duration: float
    """Duration of a slot in seconds."""
    time_offset: float
    """Seconds added to timestamps, so that sampling jitter does not change a row's slot."""
    means: np.ndarray
    """Seasonal offset of each standardized sensor, of shape (n_sensors, n_slots)."""
    inverse_scales: np.ndarray
    """Reciprocal seasonal scale, of shape (n_sensors, n_slots), or (n_sensors, 0) if constant."""

    def check_consistency(self) -> None:
        if self.calendar not in _CALENDARS:
            raise ValueError(f"calendar must be one of {_CALENDARS}, got {self.calendar!r}")
        if not (self.n_slots and self.inverse_scales.shape[1] in (0, self.n_slots)):
            raise ValueError(
                "means must have at least 1 slot and inverse_scales none or as many, "
                f"got {self.n_slots} and {self.inverse_scales.shape[1]}"
            )
        if not self.slot_duration > 0:
            raise ValueError(f"slot_duration must be positive, got {self.slot_duration}")
        if not (self.inverse_scales > 0).all():
            raise ValueError(f"inverse_scales must be positive, got {self.inverse_scales.min()}")

    @property
    def n_slots(self) -> int:
        return self.means.shape[1]

    def build_working_arrays(self) -> dict[str, np.ndarray]:
        return {
            "means": self.means,
            "inverse_scales": self.inverse_scales,
            "month_starts": _get_month_starts(),
        }

    def compute_slot_indices(self, segment: Segment) -> Array:
        """Return each row's absolute slot index, as int64. Modulo `n_slots` it is the phase."""
        xp = get_device(segment.wall_clock).xp
        time = (
            segment.elapsed if self.calendar == "elapsed" else segment.wall_clock
        ) + self.time_offset
        if self.calendar in ("clock", "elapsed"):
            return xp.astype(xp.floor(time / self.slot_duration), xp.int64)
        month_starts = self.get_device_arrays(time).month_starts
        month = xp.searchsorted(month_starts[1:-1], time, side="right")
        if self.calendar == "year":
            return month
        month = month + int(self.calendar == "month end")
        slot_in_month = xp.floor((time - xp.take(month_starts, month)) / self.slot_duration)
        return month * self.n_slots + xp.astype(slot_in_month, xp.int64)


def remove_seasonality(
    residuals: Array, components: tuple[SeasonalComponent, ...], segment: Segment
) -> tuple[Array, Array | float]:
    """Subtract the seasonal means from `residuals` and divide by the seasonal scales.

    Returns the result and the reciprocal scale, both of shape (n_sensors, n_rows). The reciprocal
    scale is 1.0 if no component has a scale.
    """
    xp = get_device(residuals).xp
    inverse_scale = None
    for component in components:
        arrays = component.get_device_arrays(residuals)
        phases = component.compute_slot_indices(segment) % component.n_slots
        residuals = residuals - xp.take(arrays.means, phases, axis=1)
        if component.inverse_scales.size:
            component_inverse_scale = xp.take(arrays.inverse_scales, phases, axis=1)
            inverse_scale = (
                component_inverse_scale
                if inverse_scale is None
                else inverse_scale * component_inverse_scale
            )
    return (residuals, 1.0) if inverse_scale is None else (residuals * inverse_scale, inverse_scale)


@dataclass(frozen=True, eq=False, kw_only=True)
class DstShiftDetector(DeviceCachedState):
    """Detects a one-hour shift of the daily cycle, as when UTC timestamps cross a DST change.

    It uses the single column in which such a shift is clearest.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "column": ("int64", ()),
        "direction": ("int64", ()),
        "slot_duration": ("float64", ()),
        "time_offset": ("float64", ()),
        "means": ("float64", ("shifts", "slots")),
        "inverse_scales": ("float64", ("shifts", "slots")),
        "rows_per_day": ("int64", ()),
        "threshold": ("float64", ()),
    }

    column: int
    direction: int
    """Counter direction of the column, or 0 for a gauge."""
    slot_duration: float
    time_offset: float
    means: np.ndarray
    """Seasonal profile in the column's units: unshifted, one hour ahead and one hour behind."""
    inverse_scales: np.ndarray
    """Reciprocal scales of those three profiles."""
    rows_per_day: int
    """Number of rows in a day."""
    threshold: float
    """Evidence that one day must accumulate to decide for or against a shift."""

    def check_consistency(self) -> None:
        if not (len(self.means) == 3 and self.means.size):
            raise ValueError(f"means must have shape (3, n_slots >= 1), got {self.means.shape}")
        if not self.slot_duration > 0:
            raise ValueError(f"slot_duration must be positive, got {self.slot_duration}")
        if not 0 < self.rows_per_day <= MAX_DST_ROWS_PER_DAY:
            raise ValueError(
                f"rows_per_day must be between 1 and {MAX_DST_ROWS_PER_DAY}, got "
                f"{self.rows_per_day}"
            )

    @property
    def lookback(self) -> int:
        return _DST_LOOKBACK_DAYS * self.rows_per_day + MAX_RATE_LOOKBACK

    def build_working_arrays(self) -> dict[str, np.ndarray]:
        return {"means": self.means, "inverse_scales": self.inverse_scales}

    def align_clock(self, segment: Segment, n_rows: int) -> Segment:
        """Return the last `n_rows` rows, each shifted as its latest decisive day indicates."""
        xp = get_device(segment.values).xp
        recent = segment.get_tail(n_rows)
        n_rows = recent.values.shape[1]
        shifts = self._estimate_shifts(
            segment.get_tail(n_rows + self.rows_per_day + MAX_RATE_LOOKBACK)
        )
        if xp.any(xp.isnan(shifts[-n_rows:])):
            if shifts.shape[0] < segment.values.shape[1]:
                shifts = self._estimate_shifts(segment)
            shifts = self._fill_undecided_shifts(shifts, count_preceding_rows(segment))
        return recent._replace(
            wall_clock=recent.wall_clock + HOUR * shifts[-n_rows:], time=recent.elapsed
        )

    def compute_evidence(self, segment: Segment) -> Array:
        """Compute how much a shift reduces the squared error over the day before each row.

        The result has shape (2, n_rows): one hour ahead, then one hour behind.
        """
        device = get_device(segment.values)
        xp = device.xp
        arrays = self.get_device_arrays(segment.values)
        values = segment.values[self.column : self.column + 1, :]
        if self.direction:
            values = compute_counter_rates(values, self.direction, segment, per_unit_time=True)
        phases = xp.astype(
            xp.floor((segment.wall_clock + self.time_offset) / self.slot_duration), xp.int64
        )
        phases %= self.means.shape[1]
        errors = xp.take(arrays.means, phases, axis=1) - values
        errors *= xp.take(arrays.inverse_scales, phases, axis=1)
        errors *= errors
        errors = xp.where(errors < MAX_DST_ROW_ERROR, errors, float(MAX_DST_ROW_ERROR))
        # Integers sum exactly, so the result does not depend on where the segment starts.
        improvements = xp.round(errors[:1, :] - errors[1:, :])
        totals = xp.cumulative_sum(improvements, axis=1, include_initial=True)[:, :-1]
        lags = xp.minimum(count_preceding_rows(segment), self.rows_per_day)
        starts = xp.arange(values.shape[1], device=device.xp_device) - lags
        return totals - xp.take(totals, starts, axis=1)

    def _estimate_shifts(self, segment: Segment) -> Array:
        """Return the shift in hours (-1, 0 or 1) of the day before each row, NaN if undecided."""
        xp = get_device(segment.values).xp
        evidence = self.compute_evidence(segment)
        best = xp.maximum(evidence[0, :], evidence[1, :])
        shift = xp.sign(evidence[0, :] - evidence[1, :])
        return xp.where(
            best > self.threshold, shift, xp.where(best < -self.threshold, 0 * shift, xp.nan)
        )

    def _fill_undecided_shifts(self, shifts: Array, rows_since_outage: Array) -> Array:
        """Replace each NaN with the latest decided shift on earlier days, or with 0."""
        device = get_device(shifts)
        xp = device.xp
        indices = xp.arange(shifts.shape[0], device=device.xp_device)
        latest = shifts
        for lag in range(
            self.rows_per_day, _DST_LOOKBACK_DAYS * self.rows_per_day, self.rows_per_day
        ):
            earlier = xp.take(shifts, indices - xp.minimum(rows_since_outage, lag))
            latest = xp.where(xp.isnan(latest), earlier, latest)
        return xp.where(xp.isnan(latest), 0.0, latest)


def compute_slot_duration(step: float, max_slots: int) -> float:
    """Return the seconds per slot for one slot per row, with at most `max_slots` in a day."""
    return DAY / float(np.clip(round(DAY / step), 1, max_slots))

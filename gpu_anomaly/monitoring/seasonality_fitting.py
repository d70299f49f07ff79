"""Fit the seasonal components of one entity: calendar periods, and periods of any length."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.features import Segment
from gpu_anomaly.monitoring.seasonality import (
    MAX_DST_ROW_ERROR,
    MAX_DST_ROWS_PER_DAY,
    MAX_MONTH_DAYS,
    DstShiftDetector,
    SeasonalComponent,
    compute_moving_average_trend,
    compute_slot_duration,
    estimate_effective_sizes,
    estimate_period,
    remove_seasonality,
)
from gpu_anomaly.preprocessing.time_order import DAY, HOUR

_SMOOTHING_WIDTHS = (1, 3, 9, 27, 81)  # In slots.
_MAX_SEASONAL_ERROR_RATIO = 0.85  # Held-out squared error relative to the variance.
_SCHEDULED_PEAK_Z = 4  # A slot with this z-score in every period contains a scheduled job.
_NORMAL_MEAN_ABS_DEVIATION = 0.8  # In standard deviations.
_SCALE_RATIOS = (2, 3, 5, 8, 13, 20, 30)  # Largest scale over smallest scale.
# Relative to the mean scale, so that a slot with no variance in training is not oversensitive.
_MIN_RELATIVE_SCALE = 0.1
_MIN_SCALE_GAIN = 15  # Total log-likelihood gain, in nats, that a seasonal scale needs.
_SLOT_SCALE_PENALTY = 0.1  # Nats per row, charged to a scale that has one parameter per slot.

_YEAR = 365.2425 * DAY
_MIN_MONTH_SECONDS = 28 * DAY
_MAX_SLOTS = 1440  # Per day, or per non-calendar period.
_MAX_WEEKLY_SLOTS_PER_DAY = 288
_MAX_MONTHLY_SLOTS_PER_DAY = 24
_MIN_PERIODS = 1.95
# For a seasonal scale, and for monthly seasonality: in two months the weekdays can coincide.
_MIN_PERIODS_STRICT = 2.9
_MAX_STEPS_PER_ROW = 4  # A sparser log is not searched for a period.
_PERIOD_UNITS_SECONDS = (3600, 1800, 600, 300, 60)
_PERIOD_UNITS_ROWS = (100, 10, 1)
# Half-width of the confidence interval of the phase drift per period.
_PHASE_DRIFT_STANDARD_ERRORS = 4
# Probability that a free-running oscillation is this close to a round period.
_MAX_COINCIDENCE_PROBABILITY = 0.15
# Squared error relative to the seasonal naive forecast. A strictly periodic signal has 0.5.
_MAX_SEASONAL_NAIVE_ERROR_RATIO = 0.75
# Autocorrelation of a daily profile, at a lag of hours, that indicates a shorter oscillation.
_MIN_SUBDAILY_AUTOCORRELATION = 0.6
# Two sensors share a seasonal scale if their partial or marginal correlation exceeds these.
_MIN_PARTIAL_CORRELATION = 0.6
_MIN_MARGINAL_CORRELATION = 0.9
# Daily sum of squared z-scores by which a one-hour shift must be detectable.
_MIN_DST_EVIDENCE = 12


class SeasonalTable:
    """The observed values of one sensor, indexed by period and by slot within the period."""

    def __init__(self, column: np.ndarray, slots: np.ndarray, period: int) -> None:
        self.period = period
        self.is_observed = ~np.isnan(column)
        self.values = column[self.is_observed]
        self.slots = slots[self.is_observed]
        self.phases = self.slots % period
        self.period_indices = np.unique(self.slots // period, return_inverse=True)[1]
        self.counts = self.sum_by_slot(None)

    def sum_by_slot(self, weights: np.ndarray | None) -> np.ndarray:
        """Sum `weights` (or count the values) into an array of shape (n_periods, n_slots)."""
        size = (self.period_indices.max() + 1) * self.period
        sums = np.bincount(self.period_indices * self.period + self.phases, weights, size)
        return sums.reshape(-1, self.period).astype(float)

    def compute_slot_means(self, values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the smoothed mean of each slot, and each value's leave-one-period-out mean."""
        sums = _smooth_circularly(self.sum_by_slot(values), width)
        counts = _smooth_circularly(self.counts, width)
        total = sums.sum(axis=0)
        count = counts.sum(axis=0)
        held_out_means = _divide_or_zero(total - sums, count - counts)
        return _divide_or_zero(total, count), held_out_means[self.period_indices, self.phases]

    @property
    def widths(self) -> list[int]:
        """Candidate smoothing widths, up to a sixth of the period."""
        return [width for width in _SMOOTHING_WIDTHS if width == 1 or 6 * width <= self.period]

    def detrend(self) -> tuple[np.ndarray, float]:
        """Return the detrended values, and the variance that a seasonal profile must reduce."""
        initial = self.values - compute_moving_average_trend(self.values, self.slots, self.period)
        # Next to an outage the trend absorbs part of the seasonality, so remove that first.
        seasonal = self.compute_slot_means(initial, 1)[0][self.phases]
        trend = compute_moving_average_trend(self.values - seasonal, self.slots, self.period)
        refined = self.values - trend
        return refined, float(min(np.var(initial), np.var(refined)))


class SeasonalProfile(NamedTuple):
    means: np.ndarray
    """Mean of each slot."""
    remainder: np.ndarray
    """The column minus its leave-one-period-out predictions."""
    error: float
    """Mean squared error of those predictions."""


def _fit_seasonal_profile(
    column: np.ndarray, slots: np.ndarray, period: int
) -> SeasonalProfile | None:
    """Fit the mean of each of `period` slots. Returns None if there is no seasonality."""
    table = SeasonalTable(column, slots, period)
    detrended, variance = table.detrend()
    best_error = _MAX_SEASONAL_ERROR_RATIO * variance
    means = np.zeros(period)
    predictions = np.zeros(len(detrended))
    for width in table.widths:
        estimates = table.compute_slot_means(detrended, width)
        if (error := np.mean((detrended - estimates[1]) ** 2)) < best_error:
            means, predictions = estimates
            best_error = error
    # Add short scheduled jobs separately: they barely affect the error, and smoothing blurs them.
    errors = detrended - means[table.phases]
    corrections, held_out_means = table.compute_slot_means(errors, 1)
    is_peak = _find_recurring_peaks(table, errors, corrections)
    means = means + corrections * is_peak
    predictions = np.where(
        is_peak[table.phases],
        means[table.phases] - corrections[table.phases] + held_out_means,
        predictions,
    )
    if not means.any():
        return None
    remainder = column.copy()
    remainder[table.is_observed] -= predictions
    return SeasonalProfile(means, remainder, float(np.mean((detrended - predictions) ** 2)))


def _find_recurring_peaks(
    table: SeasonalTable, values: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Return a mask of the slots whose mean is large relative to its variation across periods."""
    deviations = np.abs(values - means[table.phases])
    slot_deviations = table.compute_slot_means(deviations, 1)[0]
    noise = np.maximum(slot_deviations, deviations.mean()) / _NORMAL_MEAN_ABS_DEVIATION
    n_periods = np.count_nonzero(table.counts, axis=0)
    return (n_periods > 2) & (np.abs(means) > _SCHEDULED_PEAK_Z * noise)


def _fit_seasonal_scale(
    absolute_errors: np.ndarray, slots: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Fit a scale for each slot, either as a function of `means` or nonparametrically.

    `absolute_errors` and `slots` have one entry per row. Returns the scales relative to the mean
    scale, and their log-likelihood gain in nats. Returns None if the gain is too small.
    """
    table = SeasonalTable(absolute_errors, slots, len(means))
    if not table.values.any():
        return None
    absolute_errors = table.values / table.values.mean()
    n_rows = len(absolute_errors)
    candidates = []
    if np.ptp(means):
        counts = table.counts.sum(axis=0)
        totals = table.sum_by_slot(absolute_errors).sum(axis=0)
        relative_levels = (means - means.min()) / np.ptp(means)
        for ratio in _SCALE_RATIOS:
            # Power 2 models counts, whose variance is proportional to their level.
            for power in (1, 2):
                scale = (1 + (ratio**power - 1) * relative_levels) ** (1 / power)
                scale *= np.sum(totals / scale) / n_rows
                candidates.append((scale, -float(counts @ np.log(scale))))
    for width in table.widths:
        scale, held_out_means = (
            np.maximum(estimate, _MIN_RELATIVE_SCALE)
            for estimate in table.compute_slot_means(absolute_errors, width)
        )
        gain = n_rows - np.sum(np.log(held_out_means) + absolute_errors / held_out_means)
        candidates.append((scale, float(gain) - _SLOT_SCALE_PENALTY * n_rows))
    best = max(candidates, key=lambda pair: pair[1])
    if best[1] <= _MIN_SCALE_GAIN:
        return None
    # Autocorrelated errors carry less evidence, so discount by the effective sample size.
    effective_fraction = (
        estimate_effective_sizes((absolute_errors / best[0][table.phases])[None])[0] / n_rows
    )
    return best if best[1] * effective_fraction > _MIN_SCALE_GAIN else None


def _divide_or_zero(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.where(count > 0, total / np.maximum(count, 1), 0)


def _smooth_circularly(table: np.ndarray, width: int) -> np.ndarray:
    """Return the centered moving sums of `width` slots, wrapping around the period."""
    if width == 1:
        return table
    half = width // 2
    totals = np.cumsum(np.pad(table, ((0, 0), (half + 1, half)), "wrap"), axis=1)
    return totals[:, width:] - totals[:, :-width]


class SamplingInfo(NamedTuple):
    """The sampling interval and time settings of one entity."""

    step: float = 0.0
    """Typical time between rows, or 0 if only their order is known."""
    has_dates: bool = False
    """Whether the times are timestamps rather than arbitrary numbers."""
    has_time_zone: bool = False
    """Whether the wall clock is known to be local time."""
    period: float | None = 0.0
    """User-specified period in rows. 0 estimates it, and None disables seasonality."""


class _SlotGrid:
    """A partition of time into slots, and the seasonal profiles fitted on it by sensor index."""

    def __init__(
        self, calendar: str, slot_duration: float, n_slots: int, segment: Segment, step: float
    ) -> None:
        time = segment.elapsed if calendar == "elapsed" else segment.wall_clock
        # Offset the slots so that the typical sampling time is at the center of a slot.
        mean_phasor = np.exp(2j * np.pi * (time[:1000] % step) / step).mean()
        typical_offset = np.angle(mean_phasor) / (2 * np.pi) * step if abs(mean_phasor) > 0.5 else 0
        time_offset = 0 if calendar in ("month", "month end", "year") else step / 2 - typical_offset
        empty = np.zeros((0, n_slots))
        self.component = SeasonalComponent(
            calendar=calendar,
            slot_duration=slot_duration,
            time_offset=time_offset,
            means=empty,
            inverse_scales=empty,
        )
        self.n_slots = n_slots
        self.slots = self.component.compute_slot_indices(segment)
        self.n_periods = (np.ptp(self.slots) + 1) / n_slots
        self.means: dict[int, np.ndarray] = {}
        self.scales: dict[int, np.ndarray] = {}

    @property
    def is_daily(self) -> bool:
        """Whether the period is a day or a week."""
        return (
            self.component.calendar == "clock"
            and self.component.slot_duration * self.n_slots < 8 * DAY
        )

    def build_component(self, n_sensors: int) -> SeasonalComponent:
        means = np.zeros((n_sensors, self.n_slots))
        inverse_scales = np.ones((n_sensors, self.n_slots if self.scales else 0))
        for j, profile in self.means.items():
            means[j] = profile
        for j, scale in self.scales.items():
            inverse_scales[j] = 1 / scale
        return replace(self.component, means=means, inverse_scales=inverse_scales)


def fit_seasonal_components(
    residuals: np.ndarray, segment: Segment, sampling: SamplingInfo
) -> tuple[tuple[SeasonalComponent, ...], np.ndarray]:
    """Fit the seasonal components of `residuals`, of shape (n_sensors, n_rows).

    Returns
    -------
    components : tuple of SeasonalComponent
    remainder : ndarray of shape (n_sensors, n_rows)
        The output of `remove_seasonality`, with each row's own period left out of the estimate.
    """
    if not sampling.step or sampling.period is None:
        return (), residuals
    calendar_grids = _build_calendar_grids(segment, sampling.step) if sampling.has_dates else []
    custom_grids: dict[float, _SlotGrid] = {}

    def get_custom_grid(period_rows: float) -> _SlotGrid:
        n_slots = min(round(period_rows), _MAX_SLOTS)
        if period_rows not in custom_grids:
            custom_grids[period_rows] = _SlotGrid(
                "elapsed", period_rows * sampling.step / n_slots, n_slots, segment, sampling.step
            )
        return custom_grids[period_rows]

    remainder = residuals.copy()
    for j, column in enumerate(residuals):
        selected, remainder[j] = _select_profiles(column, calendar_grids)
        period_rows = sampling.period or _find_fixed_period(remainder[j], segment, sampling)
        if period_rows and not any(
            _has_calendar_period(grid, period_rows * sampling.step) for grid in selected
        ):
            # Refit with this period first: it may have masked or biased the daily profile.
            selected, remainder[j] = _select_profiles(
                column, [[get_custom_grid(period_rows)], *calendar_grids]
            )
        for grid, means in selected.items():
            grid.means[j] = means
    grids = [
        *custom_grids.values(),
        *(grid for alternatives in calendar_grids for grid in alternatives),
    ]
    _fit_seasonal_scales(
        remainder,
        [g for g in grids if (g.means or g.is_daily) and g.n_periods >= _MIN_PERIODS_STRICT],
    )
    components = tuple(
        grid.build_component(len(residuals)) for grid in grids if grid.means or grid.scales
    )
    return components, remainder


def _has_calendar_period(grid: _SlotGrid, seconds: float) -> bool:
    return grid.is_daily and bool(np.isclose(grid.component.slot_duration * grid.n_slots, seconds))


def _build_calendar_grids(segment: Segment, step: float) -> list[list[_SlotGrid]]:
    """Build grids for the calendar periods that `segment` covers often enough, shortest first.

    Each inner list holds mutually exclusive alternatives.
    """
    span = np.ptp(segment.wall_clock) + step
    candidates = []

    def add_candidate(
        calendars: list[str], slot_duration: float, period_seconds: float, min_periods: float
    ) -> None:
        n_slots = round(period_seconds / slot_duration)
        if n_slots > 1 and span + slot_duration >= min_periods * period_seconds:
            grids = [
                _SlotGrid(calendar, slot_duration, n_slots, segment, step) for calendar in calendars
            ]
            candidates.append([grid for grid in grids if grid.n_periods >= min_periods])

    if step < 2 * DAY:
        add_candidate(["clock"], compute_slot_duration(step, _MAX_SLOTS), DAY, _MIN_PERIODS)
        add_candidate(
            ["clock"], compute_slot_duration(step, _MAX_WEEKLY_SLOTS_PER_DAY), 7 * DAY, _MIN_PERIODS
        )
        slot_duration = compute_slot_duration(step, _MAX_MONTHLY_SLOTS_PER_DAY)
        add_candidate(
            ["month", "month end"], slot_duration, MAX_MONTH_DAYS * DAY, _MIN_PERIODS_STRICT
        )
    if step < _MIN_MONTH_SECONDS:
        add_candidate(["clock"], _YEAR / round(_YEAR / max(step, DAY)), _YEAR, _MIN_PERIODS)
    else:
        add_candidate(["year"], _YEAR / 12, _YEAR, _MIN_PERIODS)
    return candidates


def _select_profiles(
    column: np.ndarray, candidates: list[list[_SlotGrid]]
) -> tuple[dict[_SlotGrid, np.ndarray], np.ndarray]:
    """Select seasonal profiles greedily, each fitted to the remainder of the earlier ones.

    Returns the slot means of each selected grid, and the final remainder.
    """
    selected = {}
    remainder = column
    rejected: list[list[_SlotGrid]] = []
    pending = list(candidates)
    while pending:
        alternatives = pending.pop(0)
        profiles: dict[_SlotGrid, SeasonalProfile] = {}
        for grid in alternatives:
            profile = _fit_seasonal_profile(column, grid.slots, grid.n_slots)
            if profile and not (
                grid.is_daily
                and _has_subdaily_oscillation(profile.means, grid.component.slot_duration)
            ):
                profiles[grid] = profile
        if profiles:
            best = min(profiles, key=lambda grid: profiles[grid].error)
            selected[best] = profiles[best].means
            remainder = profiles[best].remainder
            column = column - selected[best][best.slots % best.n_slots]
            # Retry the rejected grids, which this profile may have masked.
            pending += rejected
            rejected = []
        else:
            rejected.append(alternatives)
    return selected, remainder


def _has_subdaily_oscillation(profile: np.ndarray, slot_duration: float) -> bool:
    """Return whether `profile` repeats within six hours.

    A free-running oscillation, such as a thermostat's, can stay in phase with the clock for some
    days by chance. A timer-driven one is fitted separately, with its own period.
    """
    slots_per_day = round(DAY / slot_duration)
    power = np.abs(np.fft.rfft(profile - profile.mean())) ** 2
    autocovariance = np.fft.irfft(power, len(profile))[: slots_per_day // 4 + 1]
    secondary_peak = autocovariance[np.argmax(np.r_[autocovariance, -1] < 0) :].max(initial=0)
    return bool(secondary_peak > _MIN_SUBDAILY_AUTOCORRELATION * autocovariance[0])


def _find_fixed_period(column: np.ndarray, segment: Segment, sampling: SamplingInfo) -> float:
    """Return the length in steps of a period with no phase drift, or 0 if there is none.

    Only round periods are accepted, because any error in the period accumulates over time.
    """
    step_indices = np.round((segment.elapsed - segment.elapsed.min()) / sampling.step).astype(int)
    if step_indices.max() > _MAX_STEPS_PER_ROW * len(step_indices):
        return 0
    resampled = np.full(step_indices.max() + 1, np.nan)
    resampled[step_indices] = column
    if not (estimate := estimate_period(resampled)):
        return 0
    units = [seconds / sampling.step for seconds in _PERIOD_UNITS_SECONDS if sampling.has_dates]
    tried = set()
    for unit in sorted({*units, *_PERIOD_UNITS_ROWS}, reverse=True):
        period_rows = round(estimate / unit) * unit
        if abs(period_rows - estimate) <= max(1, 0.02 * estimate) and period_rows not in tried:
            tried.add(period_rows)
            if _is_phase_locked(resampled, period_rows, unit):
                return period_rows
    return 0


def _is_phase_locked(resampled: np.ndarray, period_rows: float, unit: float) -> bool:
    """Return whether the phase drift at `period_rows` is both insignificant and tightly bounded."""
    n_slots = round(period_rows)
    slots = np.floor((np.arange(len(resampled)) + 0.5) * n_slots / period_rows).astype(int)
    table = SeasonalTable(resampled, slots, n_slots)
    detrended = table.detrend()[0]
    means, held_out_means = table.compute_slot_means(detrended, 1)
    errors = detrended - held_out_means
    seasonal_differences = resampled[n_slots:] - resampled[:-n_slots]
    naive_error = np.nanmean(seasonal_differences**2)
    if not np.mean(errors**2) <= _MAX_SEASONAL_NAIVE_ERROR_RATIO * naive_error + 1e-12:
        return False
    # `drift` is the error that a period longer by one step would accumulate over time.
    means = min(
        (table.compute_slot_means(detrended, width) for width in table.widths),
        key=lambda estimates: np.mean((detrended - estimates[1]) ** 2),
    )[0]
    drift = (np.roll(means, -1) - np.roll(means, 1))[table.phases] / 2
    drift *= table.period_indices - table.period_indices.mean()
    margin = _PHASE_DRIFT_STANDARD_ERRORS * np.sqrt((np.mean(errors**2) + 1e-12) / (drift @ drift))
    return bool(
        abs(drift @ errors) / (drift @ drift) <= margin <= _MAX_COINCIDENCE_PROBABILITY * unit / 2
    )


def _fit_seasonal_scales(remainder: np.ndarray, grids: list[_SlotGrid]) -> None:
    """Fit the best seasonal scale of each group of correlated sensors.

    The scale is stored in its grid and divided out of `remainder` in place.
    """
    for group in _group_correlated_sensors(remainder) if grids else []:
        errors = remainder[group] - np.nanmean(remainder[group], axis=1, keepdims=True)
        absolute_errors = np.abs(
            errors / np.maximum(np.nanstd(errors, axis=1, keepdims=True), 1e-9)
        )
        candidates = {}
        for grid in grids:
            means = _compute_total_seasonal_means(grid, grids, group[0])
            if result := _fit_seasonal_scale(absolute_errors.mean(axis=0), grid.slots, means):
                candidates[grid] = result
        if candidates:
            best = max(candidates, key=lambda grid: candidates[grid][1])
            best.scales |= dict.fromkeys(group.tolist(), candidates[best][0])
            remainder[group] /= candidates[best][0][best.slots % best.n_slots]


def _compute_total_seasonal_means(
    grid: _SlotGrid, grids: list[_SlotGrid], sensor: int
) -> np.ndarray:
    """Return the mean of all seasonal components of `sensor` in each slot of `grid`."""
    seasonal_total = np.zeros(len(grid.slots))
    for other in grids:
        if sensor in other.means:
            seasonal_total += other.means[sensor][other.slots % other.n_slots]
    table = SeasonalTable(seasonal_total, grid.slots, grid.n_slots)
    return (
        table.compute_slot_means(seasonal_total, 1)[0]
        if sensor in grid.means
        else np.zeros(grid.n_slots)
    )


def _group_correlated_sensors(residuals: np.ndarray) -> list[np.ndarray]:
    """Return the sensor indices of each connected group of correlated sensors.

    A group shares one scale, because scaling a single member would distort the correlation.
    """
    is_correlated = find_correlated_pairs(residuals)
    labels = np.arange(len(residuals))
    for i, j in zip(*np.nonzero(np.triu(is_correlated)), strict=True):
        labels[labels == labels[j]] = labels[i]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def find_correlated_pairs(residuals: np.ndarray) -> np.ndarray:
    """Return a mask of shape (n_sensors, n_sensors) of strongly correlated, distinct sensors."""
    centered = np.nan_to_num(residuals - np.nanmean(residuals, axis=1, keepdims=True))
    centered /= np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-300)
    correlation = centered @ centered.T
    precision = np.linalg.inv(correlation + 1e-3 * np.eye(len(residuals)))
    partial_correlation = precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    is_correlated = (np.abs(partial_correlation) > _MIN_PARTIAL_CORRELATION) | (
        np.abs(correlation) > _MIN_MARGINAL_CORRELATION
    )
    return is_correlated & ~np.eye(len(residuals), dtype=bool)


def fit_dst_detector(
    components: tuple[SeasonalComponent, ...],
    remainder: np.ndarray,
    segment: Segment,
    sampling: SamplingInfo,
    eligible: np.ndarray,
) -> tuple[int, DstShiftDetector] | None:
    """Select the `eligible` sensor in which a one-hour shift of the daily cycle is clearest.

    Returns its index and a detector in standardized units, with no threshold yet. Returns None if
    the time zone is known or no sensor qualifies.
    """
    daily_components = tuple(
        c for c in components if c.calendar == "clock" and c.slot_duration * c.n_slots < 8 * DAY
    )
    if (
        sampling.has_time_zone
        or not daily_components
        or not DAY / MAX_DST_ROWS_PER_DAY <= sampling.step <= HOUR
    ):
        return None
    slot_duration = min(component.slot_duration for component in daily_components)
    n_slots = round(
        max(component.slot_duration * component.n_slots for component in daily_components)
        / slot_duration
    )
    clock = (np.arange(n_slots) + 0.5) * slot_duration - daily_components[0].time_offset
    zeros = np.zeros((len(remainder), n_slots))
    errors, inverse_scales = remove_seasonality(zeros, daily_components, Segment(zeros, clock))
    means = -errors / inverse_scales
    noise_stds = np.maximum(np.nanstd(remainder, axis=1, keepdims=True), 1e-6)
    inverse_scales = (zeros + inverse_scales) / noise_stds
    slots_per_hour = round(HOUR / slot_duration)
    shift_effects = np.abs(np.roll(means, slots_per_hour, axis=1) - means) * inverse_scales
    sensor = int(np.argmax(np.minimum(shift_effects**2, MAX_DST_ROW_ERROR).sum(axis=1) * eligible))
    if not eligible[sensor]:
        return None
    tables = np.array(
        [
            [np.roll(t[sensor], -k * slots_per_hour) for k in (0, 1, -1)]
            for t in (means, inverse_scales)
        ]
    )
    # Slots where the shift is smaller than the noise contribute no evidence.
    tables = np.where(
        np.abs(tables[0] - means[sensor]) * inverse_scales[sensor] > 1, tables, tables[:, :1]
    )
    return sensor, DstShiftDetector(
        column=0,
        direction=0,
        slot_duration=slot_duration,
        time_offset=daily_components[0].time_offset,
        means=tables[0],
        inverse_scales=tables[1],
        rows_per_day=round(DAY / sampling.step),
        threshold=0.0,
    )


def calibrate_dst_detector(detector: DstShiftDetector, segment: Segment) -> DstShiftDetector | None:
    """Set the threshold to half the 80th percentile of the training evidence against a shift.

    Returns None if that evidence is below `_MIN_DST_EVIDENCE`.
    """
    evidence = detector.compute_evidence(segment).max(axis=0)
    evidence_against = np.quantile(-evidence[detector.rows_per_day :], 0.8)
    return (
        replace(detector, threshold=evidence_against / 2)
        if evidence_against >= _MIN_DST_EVIDENCE
        else None
    )

"""Fit the expected values of one entity's sensors from column types, states and seasonality."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.counters import compute_counter_rates, infer_counter_direction
from gpu_anomaly.monitoring.features import (
    BASELINE_WINDOW,
    MAX_LONG_WINDOW,
    Segment,
    compute_baselines,
)
from gpu_anomaly.monitoring.quantization import (
    RoundingDetector,
    compute_constant_tolerance,
    compute_float_tolerance,
    infer_resolution,
)
from gpu_anomaly.monitoring.seasonality import DstShiftDetector
from gpu_anomaly.monitoring.seasonality_fitting import (
    SamplingInfo,
    calibrate_dst_detector,
    find_correlated_pairs,
    fit_dst_detector,
    fit_seasonal_components,
)
from gpu_anomaly.monitoring.series import MAX_FREEZE_ROWS, SeriesModel
from gpu_anomaly.monitoring.training_faults import MAX_FAULTY_FRACTION, find_outlier_cells
from gpu_anomaly.stats.covariance import is_constant

MIN_OBSERVED_VALUES = 10
"""Minimum number of observed values that a column needs on an entity to be scored there."""

# With this many values that never recur, a column holds batch or recipe names, not states.
_MIN_IDENTIFIER_VALUES = 4
_MIN_STATE_FRACTION = 0.005  # Fraction of the rows below which a state is rare.
_MIN_STATE_RUN_LENGTH = 4  # Mean run length in rows that distinguishes a state from a count.
_FREEZE_RUN_FACTOR = 6  # Multiple of the longest constant run in training.
_MIN_FREEZE_ROWS = 8
_MAX_TRAINING_FREEZES = 2  # Constant runs in training that may themselves be faults.
_NO_IDLE_VALUE = np.finfo(float).max
_MAX_ROUGHNESS_RATIO = 0.99  # Roughness after removing the state effects, relative to before.
# Fraction of the rows at which time must advance for rates to be per unit of time.
_MIN_ADVANCING_FRACTION = 0.9
_MIN_RELATIVE_RATE_STD = 1e-3  # Noise floor of a counter, relative to its mean rate.
_MIN_ASINH_GAIN = 0.15  # Log-likelihood gain in nats per row.
_ASINH_SCALE_FRACTIONS = (0.01, 0.03, 0.1, 0.3)  # Relative to a sensor's 95th percentile.


class ExpectationFit(NamedTuple):
    model: SeriesModel
    """A model whose preprocessing is fitted and whose view parameters are placeholders."""
    residuals: np.ndarray
    """Training residuals, each with its own seasonal period left out of the estimate."""
    resolution: np.ndarray
    """Quantization step of each sensor in standardized units, or 0 if it is exact."""
    n_outliers: int
    """Number of values excluded as outliers."""


def fit_expectation(
    segment: Segment, is_categorical: np.ndarray, sampling: SamplingInfo, learn_recurring: bool
) -> ExpectationFit:
    """Fit the preprocessing of one entity. Rare states are learned only if `learn_recurring`."""
    model = _build_initial_model(
        segment, is_categorical, sampling, 0 if learn_recurring else _MIN_STATE_FRACTION
    )
    readings = model.extract_readings(segment).copy()
    is_outlier = find_outlier_cells(
        readings, segment.elapsed if sampling.step else np.arange(readings.shape[1])
    )
    readings[is_outlier] = np.nan
    model, residuals = _fit_preprocessing(model, readings, segment, sampling)
    asinh_scales = _fit_asinh_scales(readings, residuals, model)
    if asinh_scales.any():
        model, residuals = _fit_preprocessing(
            replace(model, asinh_scales=asinh_scales), readings, segment, sampling
        )
    model = replace(
        model, dst_detector=_fit_calibrated_dst_detector(model, residuals, segment, sampling)
    )
    resolutions = [infer_resolution(column[~np.isnan(column)]) for column in readings]
    is_exact = (model.asinh_scales > 0) | (model.counter_directions != 0)
    return ExpectationFit(
        model, residuals, np.where(is_exact, 0, resolutions) / model.scale, int(is_outlier.sum())
    )


def _run_length_encode(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each constant run."""
    starts = np.flatnonzero(np.r_[True, column[1:] != column[:-1]])
    return column[starts], np.diff(starts, append=len(column))


def _is_state_column(column: np.ndarray) -> bool:
    """Return whether `column` is constant, or a one-digit code with long runs (unlike a count)."""
    if is_constant(column.mean(), column.std()):
        return True
    if column.min() < 0 or column.min() > 1 or column.max() > 9 or (column % 1).any():
        return False
    values, lengths = _run_length_encode(column)
    return bool(
        lengths[values != np.bincount(column.astype(int)).argmax()].mean() >= _MIN_STATE_RUN_LENGTH
    )


def _has_no_recurring_values(column: np.ndarray) -> bool:
    return len(_run_length_encode(column)[0]) == len(np.unique(column)) >= _MIN_IDENTIFIER_VALUES


def _fit_max_constant_run_length(column: np.ndarray) -> tuple[int, float]:
    """Return the repeat count that indicates a frozen sensor (0 for none), and its idle value.

    The idle value, such as 0, may repeat without limit.
    """
    values, lengths = _run_length_encode(column)
    if len(values) < MIN_OBSERVED_VALUES or column.std() < infer_resolution(column):
        return 0, _NO_IDLE_VALUE
    # If all other runs are short, the longest ones are faults in the training data.
    longest = np.argsort(lengths)[: -_MAX_TRAINING_FREEZES - 2 : -1]
    if lengths[longest[-1]] <= _MIN_FREEZE_ROWS // 2:
        frozen = longest[(lengths[longest] > _MIN_FREEZE_ROWS) & (values[longest] != 0)]
        if lengths[frozen].sum() <= MAX_FAULTY_FRACTION * len(column):
            lengths[frozen] = 1
    for idle_value in (_NO_IDLE_VALUE, values[lengths.argmax()]):
        limit = max(
            _FREEZE_RUN_FACTOR * lengths[values != idle_value].max(initial=0), _MIN_FREEZE_ROWS
        )
        if limit <= 2 * MAX_FREEZE_ROWS:
            return min(limit, MAX_FREEZE_ROWS), idle_value
    return 0, _NO_IDLE_VALUE


def _build_initial_model(
    segment: Segment, is_categorical: np.ndarray, sampling: SamplingInfo, min_state_fraction: float
) -> SeriesModel:
    """Classify the columns as states, counters or gauges, and build an unfitted model of them."""
    observed = [column[~np.isnan(column)] for column in segment.values]
    per_unit_time = bool(np.mean(np.diff(segment.elapsed) > 0) >= _MIN_ADVANCING_FRACTION)
    states: dict[int, np.ndarray] = {}
    directions: dict[int, int] = {}
    for j, column in enumerate(observed):
        if len(column) < MIN_OBSERVED_VALUES or (
            is_categorical[j] and _has_no_recurring_values(column)
        ):
            continue
        direction = 0 if is_categorical[j] else _infer_usable_direction(segment, j, per_unit_time)
        if not direction and (is_categorical[j] or _is_state_column(column)):
            levels, counts = np.unique(column, return_counts=True)
            levels = levels[counts >= min(min_state_fraction * len(column), float(counts.max()))]
            states[j] = levels if np.ptp(levels) >= 1 else levels[:1]
        else:
            directions[j] = direction
    sensors = np.array(list(directions), int)
    n_sensors = len(sensors)
    tolerances = [
        [compute_constant_tolerance(levels[0])]
        if len(levels) == 1 and not is_categorical[j]
        else compute_float_tolerance(levels)
        for j, levels in states.items()
    ]
    values = np.concatenate([[], *states.values()])
    freeze_parameters = [_fit_max_constant_run_length(observed[j]) for j in sensors]
    return SeriesModel(
        sensors=sensors,
        counter_directions=np.array(list(directions.values()), int),
        per_unit_time=per_unit_time,
        asinh_scales=np.zeros(n_sensors),
        shift=np.zeros(n_sensors),
        scale=np.ones(n_sensors),
        state_columns=np.array([j for j, levels in states.items() for _ in levels], int),
        state_values=values,
        state_tolerances=np.concatenate([[], *tolerances]),
        state_effects=np.zeros((n_sensors, len(values))),
        step=sampling.step,
        nonstationary_projection=np.zeros((n_sensors, n_sensors)),
        centers=np.zeros((2, n_sensors)),
        precision_factors=np.zeros((4, n_sensors, n_sensors)),
        thresholds=np.ones(4),
        max_row_distance=1.0,
        long_window=int(np.clip(segment.values.shape[1] // 128 * 4, 8, MAX_LONG_WINDOW)),
        range_centers=np.zeros(n_sensors),
        inverse_range_limits=np.zeros(n_sensors),
        max_constant_run_lengths=np.array([limit for limit, _ in freeze_parameters], int),
        idle_values=np.array([idle_value for _, idle_value in freeze_parameters]),
        rounding_detector=RoundingDetector.from_values(segment.values[sensors])
        if n_sensors
        else None,
    )


def _infer_usable_direction(segment: Segment, column: int, per_unit_time: bool) -> int:
    """Return the counter direction of `column`, or 0 if too few of its rates are observed."""
    if not (direction := infer_counter_direction(segment.values[column])):
        return 0
    rates = compute_counter_rates(
        segment.values[column : column + 1], direction, segment, per_unit_time
    )
    return direction if np.count_nonzero(~np.isnan(rates)) >= MIN_OBSERVED_VALUES else 0


def _fit_preprocessing(
    model: SeriesModel, readings: np.ndarray, segment: Segment, sampling: SamplingInfo
) -> tuple[SeriesModel, np.ndarray]:
    """Fit the scaling, state effects and seasonality. Returns the model and its residuals."""
    n_sensors = len(readings)
    unscaled_model = replace(model, shift=np.zeros(n_sensors), scale=np.ones(n_sensors))
    transformed = unscaled_model.standardize(readings)
    shift = np.nanmean(transformed, axis=1)
    min_scale = _MIN_RELATIVE_RATE_STD * np.abs(shift) * (model.counter_directions != 0)
    scale = np.maximum(np.nanstd(transformed, axis=1), min_scale)
    if np.isinf(scale).any():
        raise ValueError(
            "Sensor values are too large: the standard deviation must be finite, but it overflows "
            f"for {np.isinf(scale).sum()} sensor(s). Rescale them first."
        )
    # These sensors varied only through outliers.
    scale[scale == 0] = 1
    residuals = (transformed - shift[:, None]) / scale[:, None]
    model = replace(
        model, shift=shift, scale=scale, state_effects=_fit_state_effects(model, residuals, segment)
    )
    components, residuals = fit_seasonal_components(
        model.remove_state_effects(residuals, segment)[0], segment, sampling
    )
    return replace(model, seasonal_components=components), residuals


def _compute_roughness(residuals: np.ndarray) -> np.ndarray:
    """Return each sensor's sum of squared deviations from its trailing baseline."""
    return np.nansum(
        (residuals - compute_baselines(residuals, None, True))[:, BASELINE_WINDOW:] ** 2, axis=1
    )


def _fit_state_effects(model: SeriesModel, residuals: np.ndarray, segment: Segment) -> np.ndarray:
    """Fit the additive effect of each state by least squares.

    The effects are kept only for the sensors whose roughness they reduce.
    """
    effects = np.zeros(model.state_effects.shape)
    is_varying = np.array([len(model.states[j]) > 1 for j in model.state_columns.tolist()], bool)
    if not is_varying.any():
        return effects
    states = segment.values[model.state_columns[is_varying]]
    residuals = np.where(np.isnan(states).any(axis=0), np.nan, residuals)
    design = (states == model.state_values[is_varying, None]).T.astype(float)
    for effect, column in zip(effects, residuals, strict=True):
        observed_design = design[is_observed := ~np.isnan(column)]
        gram = observed_design.T @ observed_design
        cross_products = observed_design.T @ column[is_observed]
        effect[is_varying] = np.linalg.lstsq(gram, cross_products, rcond=1e-10)[0]
    roughness = _compute_roughness(residuals - effects[:, is_varying] @ design.T)
    is_smoother = roughness < _MAX_ROUGHNESS_RATIO * _compute_roughness(residuals)
    return effects * is_smoother[:, None]


def _fit_asinh_scales(
    readings: np.ndarray, residuals: np.ndarray, model: SeriesModel
) -> np.ndarray:
    """Fit an asinh scale for each non-seasonal sensor whose noise grows with its level.

    The other sensors get 0.
    """
    asinh_scales = np.zeros(len(readings))
    is_eligible = np.nanmin(readings, axis=1) >= 0
    for component in model.seasonal_components:
        is_eligible &= ~component.means.any(axis=1)
    if not is_eligible.any():
        return asinh_scales
    baselines = compute_baselines(readings, None, True)[:, BASELINE_WINDOW:]
    values = readings[:, BASELINE_WINDOW:]
    for j in np.flatnonzero(is_eligible):
        is_observed = ~np.isnan(values[j] - baselines[j])
        if is_observed.sum() >= MIN_OBSERVED_VALUES:
            asinh_scales[j] = _fit_asinh_scale(values[j, is_observed], baselines[j, is_observed])
    return (
        asinh_scales * ~find_correlated_pairs(residuals).any(axis=1)
        if asinh_scales.any()
        else asinh_scales
    )


def _fit_asinh_scale(values: np.ndarray, baselines: np.ndarray) -> float:
    """Select the asinh scale that maximizes the likelihood of the changes.

    Returns 0 if the gain is too small, or if the level is often near 0.
    """
    low, high = np.quantile(baselines, [0.05, 0.95])
    if not 0 < 2 * low < high:
        return 0.0
    changes = np.abs(values - baselines)
    losses = {}
    for asinh_scale in np.maximum(np.array(_ASINH_SCALE_FRACTIONS) * high, low):
        scales = np.hypot(baselines, asinh_scale)
        losses[asinh_scale] = np.log(np.mean(changes / scales)) + np.mean(np.log(scales))
    best = min(losses, key=losses.__getitem__)
    return float(best) if losses[best] < np.log(changes.mean()) - _MIN_ASINH_GAIN else 0.0


def _fit_calibrated_dst_detector(
    model: SeriesModel, residuals: np.ndarray, segment: Segment, sampling: SamplingInfo
) -> DstShiftDetector | None:
    eligible = ~model.state_effects.any(axis=1) & (model.asinh_scales == 0)
    eligible &= model.per_unit_time | (model.counter_directions == 0)
    if not (
        selected := fit_dst_detector(
            model.seasonal_components, residuals, segment, sampling, eligible
        )
    ):
        return None
    sensor, detector = selected
    detector = replace(
        detector,
        column=model.sensors[sensor],
        direction=model.counter_directions[sensor],
        means=model.shift[sensor] + model.scale[sensor] * detector.means,
        inverse_scales=detector.inverse_scales / model.scale[sensor],
    )
    return calibrate_dst_detector(detector, segment)

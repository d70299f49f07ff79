"""Fit the model of one entity's log on the host, and move it to a new baseline.

Arrays have shape (n_columns, n_rows), oldest row first. docs/monitoring.md outlines the method and
names the datasets on which the constants were tuned.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.covariance import (
    MIN_VIEW_VARIANCE,
    NONSTATIONARY_EFFECTIVE_SIZE,
    STATIONARY_EFFECTIVE_SIZE,
    compute_precision_factor,
    compute_variance_inflation,
    estimate_second_moments,
    fit_nonstationary_projection,
    inflate_for_recurring_events,
    split_contiguous_folds,
)
from gpu_anomaly.monitoring.expectation import MIN_OBSERVED_VALUES, ExpectationFit, fit_expectation
from gpu_anomaly.monitoring.features import (
    BASELINE_WINDOW,
    MAX_LONG_WINDOW,
    ROW_VIEW,
    SHORT_WINDOW,
    Segment,
    compute_baselines,
    compute_view_distances,
    difference_nonstationary,
    impute_view,
    mask_warm_up,
)
from gpu_anomaly.monitoring.seasonality import estimate_effective_sizes
from gpu_anomaly.monitoring.seasonality_fitting import SamplingInfo
from gpu_anomaly.monitoring.series import SeriesModel
from gpu_anomaly.monitoring.subsequences import fit_subsequence_detectors
from gpu_anomaly.monitoring.training_faults import find_faulty_rows

# Multiple of the window variance added for a nonstationary sensor, whose slope also drifts.
_NONSTATIONARY_WINDOW_INFLATION = 6
_RANGE_MARGIN = 4  # Allowed excursion beyond the training range, in multiples of that range.
_WINDOW_NOISE_FLOOR = 0.07  # Fraction of the row covariance added to that of a window mean.
_MIN_ROWS_PER_SENSOR = 3  # With fewer rows, the correlations are shrunk.
_THRESHOLD_MARGIN = 2  # Relative margin, divided by the square root of the effective sample size.
_LONG_VIEW_MARGIN = 9  # Extra margin on the long view, divided by the square root of the row count.
_ROW_DISTANCE_CAP_FACTOR = 4  # Multiple of the 99th percentile.
_INFLATION_ITERATIONS = 3  # Of covariance inflation for recurring events.
# Standardized variance below which a counter's rate is treated as constant.
_CONSTANT_RATE_VARIANCE = 1e-3

_WARM_UP_ROWS = (
    BASELINE_WINDOW + MAX_LONG_WINDOW
)  # Leading rows of a segment whose views are incomplete.
_ADAPTATION_QUANTILE = 0.97  # Rows with larger distances are spikes, which must stay anomalous.
# A smaller increase of the variance in a direction is attributed to chance.
_MIN_VARIANCE_RATIO = 2.0
_MAX_FLAGGED_FRACTION = 0.05  # A model may flag this fraction of the rows and still fit them.


class SeriesFitResult(NamedTuple):
    series: SeriesModel
    scores: np.ndarray
    """Cross-validated scores of the training rows that were used."""
    residuals: np.ndarray
    """Training residuals, each with its own seasonal period left out of the estimate."""
    n_outliers: int
    """Number of values excluded as outliers."""


class _InitialFit(NamedTuple):
    """A model that is complete enough for `SeriesModel.compute_views`, and its training data."""

    model: SeriesModel
    expectation: ExpectationFit
    effective_sizes: np.ndarray
    """Effective sample size of each sensor."""
    rows: np.ndarray
    """The imputed row view."""


def fit_series(
    segment: Segment,
    is_categorical: np.ndarray,
    sampling: SamplingInfo,
    select_threshold: Callable[[np.ndarray], float],
    learn_recurring: bool = True,
) -> SeriesFitResult:
    """Fit the model of one entity.

    Parameters
    ----------
    segment : Segment
        The training rows, on the CPU.
    is_categorical : ndarray of shape (n_columns,), dtype bool
        The columns that hold category codes.
    sampling : SamplingInfo
        The sampling interval and seasonality settings.
    select_threshold : callable
        Maps held-out scores to the score that is rescaled to 1, the decision threshold.
    learn_recurring : bool, default=True
        Whether short events that recur throughout the log count as normal operation.

    Returns
    -------
    SeriesFitResult
    """
    initial = _fit_initial_model(segment, is_categorical, sampling, learn_recurring)
    n_outliers = initial.expectation.n_outliers
    if len(initial.rows) and (is_faulty := find_faulty_rows(initial.rows, learn_recurring)).any():
        # Mask only the sensors, because a fault need not involve the state columns.
        values = segment.values.copy()
        values[np.ix_(initial.model.sensors, is_faulty)] = np.nan
        segment = segment._replace(values=values)
        initial = _fit_initial_model(segment, is_categorical, sampling, learn_recurring)
    model = initial.model
    residuals = initial.expectation.residuals
    is_scored = ~np.isnan(residuals if len(residuals) else segment.values).all(axis=0)
    is_scored |= not is_scored.any()
    views, _, missing = model.compute_views(residuals, segment.rows_since_outage)
    factors, distances = _cross_validate_views(views, missing, is_scored, initial)
    thresholds = _fit_view_thresholds(distances, is_scored, len(residuals))
    has_jumps = np.zeros(len(residuals), bool)
    # Recurring events raise the thresholds, so each iteration lowers them.
    for _ in range(_INFLATION_ITERATIONS if learn_recurring else 0):
        scores = _combine_view_distances(distances, thresholds)[is_scored]
        tail_thresholds = thresholds * max(np.quantile(scores, 0.99, method="weibull"), 1)
        inflated_factors = factors.copy()
        updated_views = views
        for k in range(len(views)):
            inflated_factors[k] = inflate_for_recurring_events(
                updated_views[k], factors[k], tail_thresholds[k], has_jumps
            )
            # The row factor determines how rows are clipped in the window sums.
            if k == ROW_VIEW and (inflated_factors[k] != factors[k]).any():
                inflated_model = replace(model, precision_factors=inflated_factors)
                updated_views = inflated_model.compute_views(
                    residuals, segment.rows_since_outage
                ).values
        if (inflated_factors == factors).all():
            break
        for k, previous_distances in enumerate(map(compute_view_distances, views, factors)):
            new_distances = compute_view_distances(updated_views[k], inflated_factors[k])
            distances[k] *= new_distances / np.maximum(previous_distances, 1e-300)
        views = updated_views
        factors = inflated_factors
        thresholds = _fit_view_thresholds(distances, is_scored, len(residuals))
    thresholds *= select_threshold(_combine_view_distances(distances, thresholds)[is_scored])
    detectors = (
        ()
        if sampling.period is None
        else fit_subsequence_detectors(residuals, segment, sampling.period)
    )
    model = replace(
        model, precision_factors=factors, thresholds=thresholds, subsequence_detectors=detectors
    )
    return SeriesFitResult(
        model, _combine_view_distances(distances, thresholds)[is_scored], residuals, n_outliers
    )


def _combine_view_distances(distances: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return (distances / thresholds[:, None]).max(axis=0)


def _fit_view_thresholds(
    distances: np.ndarray, is_scored: np.ndarray, n_sensors: int
) -> np.ndarray:
    """Return the squared distance that scores 1 in each view, which makes the views comparable."""
    thresholds = np.maximum(np.quantile(distances[:, is_scored], 0.9, axis=1), max(n_sensors, 1))
    # A smaller effective sample size makes the quantile less certain.
    thresholds *= 1 + _THRESHOLD_MARGIN / np.sqrt(estimate_effective_sizes(np.sqrt(distances)))
    thresholds[-1] *= 1 + _LONG_VIEW_MARGIN / np.sqrt(len(is_scored))
    return thresholds


def _fit_initial_model(
    segment: Segment, is_categorical: np.ndarray, sampling: SamplingInfo, learn_recurring: bool
) -> _InitialFit:
    """Fit the preprocessing, the nonstationary projection, and initial precision factors.

    Those factors serve to impute missing values and to clip spikes.
    """
    expectation = fit_expectation(segment, is_categorical, sampling, learn_recurring)
    residuals = expectation.residuals
    effective_sizes = estimate_effective_sizes(residuals)
    has_missing = bool(np.isnan(residuals).any())
    change = residuals - compute_baselines(residuals, segment.rows_since_outage, has_missing)
    is_complete = (
        mask_warm_up(np.ones(residuals.shape), segment.rows_since_outage) * ~np.isnan(change) > 0
    )
    drift = np.where(is_complete, change, 0).sum(axis=1) / np.maximum(is_complete.sum(axis=1), 1)
    # A sensor with too few observed changes falls back on its centered level.
    has_changes = is_complete.sum(axis=1) >= MIN_OBSERVED_VALUES
    change = mask_warm_up(change - drift[:, None], segment.rows_since_outage)
    centered = residuals - np.nanmean(residuals, axis=1, keepdims=True)
    change[~has_changes] = centered[~has_changes] * 2
    projection = fit_nonstationary_projection(
        residuals, change, has_changes & (effective_sizes < NONSTATIONARY_EFFECTIVE_SIZE)
    )
    rows = difference_nonstationary(residuals, change, projection, has_missing)
    center = np.nanmean(rows, axis=1)
    rows -= center[:, None]
    variance_floor = np.diag(_compute_variance_floor(expectation))
    factor = compute_precision_factor(estimate_second_moments(rows) + variance_floor)
    rows = impute_view(rows, factor.T @ factor) if has_missing else rows
    low = np.nanmin(residuals, axis=1)
    high = np.nanmax(residuals, axis=1)
    range_limits = np.maximum(
        (_RANGE_MARGIN + 0.5) * (high - low), np.maximum(2 * expectation.resolution, 1e-6)
    )
    change_factor = compute_precision_factor(estimate_second_moments(change) + variance_floor)
    tail_distance = max(np.quantile(compute_view_distances(rows, factor), 0.99), 1)
    model = replace(
        expectation.model,
        nonstationary_projection=projection,
        centers=np.array([drift, center]),
        precision_factors=np.array([change_factor, factor, factor, factor]),
        max_row_distance=_ROW_DISTANCE_CAP_FACTOR * tail_distance,
        range_centers=(low + high) / 2,
        inverse_range_limits=(effective_sizes < STATIONARY_EFFECTIVE_SIZE) / range_limits,
    )
    return _InitialFit(model, expectation, effective_sizes, rows)


def _compute_variance_floor(expectation: ExpectationFit) -> np.ndarray:
    """Return the variance to add to each sensor so that one quantization step is not anomalous."""
    variances = np.nanvar(expectation.residuals, axis=1)
    has_constant_rate = (expectation.model.counter_directions != 0) & (
        variances < _CONSTANT_RATE_VARIANCE
    )
    return np.maximum(np.where(has_constant_rate, 1, expectation.resolution**2) - variances, 0)


def _compute_view_factors(
    moments: np.ndarray, n_rows: int, initial: _InitialFit, inflation: np.ndarray | None
) -> np.ndarray:
    """Compute regularized precision factors from the four views' moments over `n_rows` rows."""
    model = initial.model
    n_sensors = len(model.sensors)
    is_nonstationary = np.diag(model.nonstationary_projection) != 0
    covariances = moments.copy()
    if n_rows < _MIN_ROWS_PER_SENSOR * n_sensors:
        covariances[:2] += covariances[:2] * np.eye(n_sensors) * n_sensors / n_rows
    for k, width in ((2, SHORT_WINDOW), (3, model.long_window)):
        drift_covariance = np.diag(np.diag(moments[k]) * is_nonstationary)
        covariances[k] += _NONSTATIONARY_WINDOW_INFLATION * drift_covariance
        covariances[k] += _WINDOW_NOISE_FLOOR * width**2 * covariances[ROW_VIEW]
    for covariance, fractions in zip(
        covariances, () if inflation is None else inflation, strict=False
    ):
        # Correlated sensors are inflated too, which preserves their relationships.
        if fractions.any():
            variances = np.maximum(np.diag(covariance), MIN_VIEW_VARIANCE)
            covariance += covariance * (fractions / variances) @ covariance
    return np.array([compute_precision_factor(covariance) for covariance in covariances])


def _cross_validate_views(
    views: list[np.ndarray], missing: np.ndarray | None, is_scored: np.ndarray, initial: _InitialFit
) -> tuple[np.ndarray, np.ndarray]:
    """Return precision factors fitted on all scored rows, and out-of-fold squared distances.

    The distances have shape (n_views, n_rows).
    """
    model = initial.model
    folds = split_contiguous_folds(len(is_scored))
    counts = np.array([is_scored[fold].sum() for fold in folds])
    sums = np.array([[(view[:, f] * is_scored[f]) @ view[:, f].T for view in views] for f in folds])
    variance_floor = _compute_variance_floor(initial.expectation)
    extra_covariances = np.zeros(sums.shape[1:])
    for k, width in enumerate((1, 1, SHORT_WINDOW, model.long_window)):
        extra_covariances[k] = np.diag(width**2 * variance_floor)
        if missing is not None:
            missing_fractions = missing[:, is_scored].mean(axis=1)
            imputation_variances = missing_fractions / np.diag(model.precisions[min(k, ROW_VIEW)])
            extra_covariances[k] += np.diag(width * imputation_variances)
    distances = np.empty((len(views), len(is_scored)))
    for fold, fold_sums, count in zip(folds, sums, counts, strict=True):
        n_training_rows = max(counts.sum() - count, 1)
        training_moments = (sums.sum(axis=0) - fold_sums) / n_training_rows + extra_covariances
        factors = _compute_view_factors(training_moments, n_training_rows, initial, None)
        distances[:, fold] = [
            compute_view_distances(view[:, fold], factor)
            for view, factor in zip(views, factors, strict=True)
        ]
    fractions = compute_variance_inflation(views, initial.effective_sizes, model.long_window)
    inflation = fractions * (np.diag(model.nonstationary_projection) == 0)
    moments = sums.sum(axis=0) / counts.sum() + extra_covariances
    return _compute_view_factors(moments, counts.sum(), initial, inflation), distances


def fits_segment(
    series: SeriesModel, segment: Segment, threshold: float, false_alarm_rate: float
) -> bool:
    """Return whether `series` flags few enough rows of `segment` for `false_alarm_rate`."""
    flagged = series.compute_scores(segment)[_WARM_UP_ROWS:] > threshold
    return bool(flagged.mean() <= max(_MAX_FLAGGED_FRACTION, 2 * false_alarm_rate))


def adapt_to_segment(
    series: SeriesModel, segment: Segment, is_categorical: np.ndarray
) -> SeriesModel:
    """Return `series` with the levels and constants of `segment`, and larger variances as needed.

    `is_categorical` marks the columns of category codes. Their constants are not updated, because
    all unseen categories share one code, which must stay anomalous.
    """
    series = _update_constants(series, segment, is_categorical)
    if not len(series.sensors):
        return series
    preprocessed = series.preprocess(segment, segment.values.shape[1])
    shifts = _compute_finite_medians(
        preprocessed.residuals / preprocessed.inverse_scale - series.centers[ROW_VIEW, :, None]
    )
    series = replace(series, shift=series.shift + shifts * series.scale)
    residuals = series.preprocess(segment, segment.values.shape[1]).residuals
    factors = series.precision_factors.copy()
    # Update sequentially, because the row factor determines the clipping in the window sums.
    for k in range(len(factors)):
        view = (
            replace(series, precision_factors=factors.copy())
            .compute_views(residuals, segment.rows_since_outage)
            .values[k]
        )
        factors[k] = _inflate_to_cover(factors[k], view[:, _WARM_UP_ROWS:])
    range_centers = np.where(
        series.inverse_range_limits > 0, series.centers[ROW_VIEW], series.range_centers
    )
    return replace(series, precision_factors=factors, range_centers=range_centers)


def _compute_finite_medians(values: np.ndarray) -> np.ndarray:
    return np.ma.median(np.ma.masked_invalid(values), axis=1).filled(0)


def _update_constants(
    series: SeriesModel, segment: Segment, is_categorical: np.ndarray
) -> SeriesModel:
    values = series.state_values.copy()
    for column, entries in series.states.items():
        observed = segment.values[column][~np.isnan(segment.values[column])]
        if len(entries) == 1 and len(observed) and not is_categorical[column]:
            values[entries] = np.median(observed)
    return replace(series, state_values=values)


def _inflate_to_cover(factor: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Return `factor` with the variance increased in the directions where `view` exceeds it."""
    distances = compute_view_distances(view, factor)
    whitened = factor @ view[:, distances <= np.quantile(distances, _ADAPTATION_QUANTILE)]
    variances, directions = np.linalg.eigh(whitened @ whitened.T / whitened.shape[1])
    scales = np.sqrt(np.where(variances > _MIN_VARIANCE_RATIO, variances, 1))
    return np.linalg.qr((directions / scales).T @ factor)[1]

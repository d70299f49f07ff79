"""Covariances of a log's window features, and the projection of nonstationary columns.

A covariance is stored as its precision factor: an upper triangular W such that W.T @ W is its
inverse.
"""

import numpy as np

from gpu_anomaly.monitoring.features import (
    CHANGE_VIEW,
    MAX_LONG_WINDOW,
    ROW_VIEW,
    SHORT_WINDOW,
    impute_view,
)
from gpu_anomaly.monitoring.seasonality import estimate_effective_sizes
from gpu_anomaly.stats.autocorrelation import N_FOLDS
from gpu_anomaly.stats.covariance import compute_whitening_matrix

MIN_VIEW_VARIANCE = 1e-12

# Floor for a singular direction, relative to the column's standard deviation.
_MIN_RELATIVE_STD = 1e-4
_IMPUTATION_ITERATIONS = 8
_MIN_RECURRING_FOLDS = 3  # Folds in which an event must occur to count as normal operation.
_MIN_EVENT_DISTANCE = 30  # Squared distance that Gaussian noise does not reach.
_RECURRING_EVENT_SCORE = 0.6  # Score of a recurring event after the covariance is inflated.
_MAX_EVENT_DIRECTIONS = 8  # Per view and per iteration.

NONSTATIONARY_EFFECTIVE_SIZE = 10
"""A sensor with a smaller effective sample size is nonstationary."""
STATIONARY_EFFECTIVE_SIZE = 30
"""One random walk in ten exceeds `NONSTATIONARY_EFFECTIVE_SIZE`, and almost none reaches this."""

# Rows per sensor needed to test for cointegration. Also the maximum number of rows per effective
# sample of a stationary combination.
_COINTEGRATION_ROWS = 20
_MIN_COINTEGRATION_EFFECTIVE_SIZE = 50
_RANDOM_WALK_INFLATION = 200  # Multiple of the variance added for a possible random walk.
_DRIFT_INFLATION = 8  # Multiple of the variance of a slow drift that noise masks.
_DRIFT_BLOCK_COUNT = 400  # Number of block means from which that drift is estimated.


def compute_precision_factor(covariance: np.ndarray) -> np.ndarray:
    """Return an upper triangular W such that W.T @ W inverts the regularized `covariance`."""
    if not covariance.size:
        return covariance
    stds = np.sqrt(np.maximum(np.diag(covariance), MIN_VIEW_VARIANCE))
    correlation = covariance / stds / stds[:, None]
    np.fill_diagonal(correlation, 1)
    return (
        np.triu(compute_whitening_matrix(correlation, np.full(len(stds), _MIN_RELATIVE_STD))[0])
        / stds
    )


def estimate_second_moments(view: np.ndarray) -> np.ndarray:
    """Estimate the uncentered second moments of `view`, of shape (n_sensors, n_rows).

    Missing values are imputed iteratively, and their conditional variance is added to the diagonal.
    """
    missing = np.isnan(view)
    has_values = ~missing.all(axis=0)
    if not has_values.all() and has_values.any():
        view = view[:, has_values]
        missing = missing[:, has_values]
    n_rows = view.shape[1]
    filled = np.where(missing, 0, view)
    moments = filled @ filled.T / n_rows
    for _ in range(_IMPUTATION_ITERATIONS if missing.any() else 0):
        factor = compute_precision_factor(moments + np.diag(np.diag(moments)) * 1e-9)
        precision = factor.T @ factor
        filled = impute_view(view, precision)
        moments = filled @ filled.T / n_rows + np.diag(missing.mean(axis=1) / np.diag(precision))
    return moments


def split_contiguous_folds(n_rows: int) -> list[slice]:
    """Split `n_rows` rows into `N_FOLDS` contiguous slices for cross-validation."""
    return [slice(n_rows * k // N_FOLDS, n_rows * (k + 1) // N_FOLDS) for k in range(N_FOLDS)]


def inflate_for_recurring_events(
    view: np.ndarray, factor: np.ndarray, threshold: float, has_jumps: np.ndarray
) -> np.ndarray:
    """Return `factor` with the variance inflated in each direction where outliers recur.

    A setpoint change is an example. `threshold` is the squared distance that scores 1. The boolean
    mask `has_jumps` is set in place for the sensors responsible, whose largest jumps then need to
    occur in one fold fewer.
    """
    folds = [fold for fold in split_contiguous_folds(view.shape[1]) if fold.stop > fold.start]
    min_distance = max(2 * _RECURRING_EVENT_SCORE * threshold, _MIN_EVENT_DISTANCE)
    for _ in range(_MAX_EVENT_DIRECTIONS):
        whitened = factor @ view
        distances = np.sum(whitened**2, axis=0)
        peak_indices = [
            fold_rows.start + distances[fold_rows].argmax()
            for fold_rows in folds
            if distances[fold_rows].max() > min_distance
        ]
        if len(peak_indices) < _MIN_RECURRING_FOLDS - has_jumps.any():
            break
        directions = (whitened[:, peak_indices] / np.sqrt(distances[peak_indices])).T
        projections = (directions @ whitened) ** 2
        peaks = np.sort([projections[:, fold].max(axis=1) for fold in folds], axis=0)
        top_sensors = np.argmax((directions @ factor) ** 2 / np.sum(factor**2, axis=0), axis=1)
        recurring_peaks = np.where(
            has_jumps[top_sensors], peaks[1 - _MIN_RECURRING_FOLDS], peaks[-_MIN_RECURRING_FOLDS]
        )
        if recurring_peaks[best := recurring_peaks.argmax()] <= min_distance:
            break
        has_jumps[top_sensors[best]] = True
        shrinkage = 1 - np.sqrt(_RECURRING_EVENT_SCORE * threshold / peaks[-1, best])
        correction = shrinkage * np.outer(directions[best], directions[best] @ factor)
        factor = np.linalg.qr(factor - correction)[1]
    return factor


def fit_nonstationary_projection(
    residuals: np.ndarray, change: np.ndarray, is_nonstationary: np.ndarray
) -> np.ndarray:
    """Return the projection onto the nonstationary sensors, less their cointegrating relations.

    The result has shape (n_sensors, n_sensors).
    """
    result = np.diag(is_nonstationary.astype(float))
    is_complete = ~np.isnan(change[is_nonstationary] + residuals[is_nonstationary]).any(axis=0)
    min_rows = _COINTEGRATION_ROWS * is_nonstationary.sum()
    if is_nonstationary.sum() > 1 and is_complete.sum() > min_rows:
        complete_rows = residuals[is_nonstationary][:, is_complete]
        factor = compute_precision_factor(np.cov(complete_rows))
        directions = (
            np.linalg.eigh(np.cov(factor @ change[is_nonstationary][:, is_complete]))[1].T @ factor
        )
        min_size = max(_MIN_COINTEGRATION_EFFECTIVE_SIZE, is_complete.sum() / _COINTEGRATION_ROWS)
        is_slow = estimate_effective_sizes(directions @ complete_rows) < min_size
        if not is_slow.all():
            result[np.ix_(is_nonstationary, is_nonstationary)] = (
                np.linalg.inv(directions)[:, is_slow] @ directions[is_slow]
            )
    return result


def compute_variance_inflation(
    views: list[np.ndarray], effective_sizes: np.ndarray, long_window: int
) -> np.ndarray:
    """Return the fraction of variance to add in case a sensor turns out to be nonstationary.

    The result has shape (n_views, n_sensors).
    """
    variances = [np.maximum(view.var(axis=1), MIN_VIEW_VARIANCE) for view in views]
    # Near 1 for a random walk, and near 0 for white noise.
    smoothness = np.maximum(1 - variances[CHANGE_VIEW] / variances[ROW_VIEW], 0) ** 8
    walk_fractions = (
        _RANDOM_WALK_INFLATION
        * np.minimum(NONSTATIONARY_EFFECTIVE_SIZE / effective_sizes, 1) ** 3
        * (effective_sizes < STATIONARY_EFFECTIVE_SIZE)
        * smoothness
    )
    drift_variances = _DRIFT_INFLATION * _estimate_drift_variances(views[ROW_VIEW])
    fractions = np.zeros((len(views), len(effective_sizes)))
    for k, width in enumerate((1, SHORT_WINDOW, long_window), ROW_VIEW):
        fractions[k] = np.maximum(walk_fractions, drift_variances * width**2 / variances[k])
    return fractions


def _estimate_drift_variances(residuals: np.ndarray) -> np.ndarray:
    """Return the variance of a slow drift that noise masks in the stationarity test, or 0."""
    block_size = min(residuals.shape[1] // _DRIFT_BLOCK_COUNT, MAX_LONG_WINDOW)
    if block_size < 2:
        return np.zeros(len(residuals))
    truncated = residuals[:, : residuals.shape[1] // block_size * block_size]
    blocks = truncated.reshape(len(residuals), truncated.shape[1] // block_size, block_size)
    means = blocks.mean(axis=2)
    means -= means.mean(axis=1, keepdims=True)
    autocovariances = np.maximum(np.mean(means[:, 1:] * means[:, :-1], axis=1), 0)
    return autocovariances * (estimate_effective_sizes(means) < NONSTATIONARY_EFFECTIVE_SIZE)

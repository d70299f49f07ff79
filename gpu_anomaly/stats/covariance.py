"""Scale-invariant covariance inversion that keeps zero-variance directions."""

from contextlib import suppress

import numpy as np

from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import ColumnNames, describe_column

_CONSTANT_RTOL = 1e-12  # a column is constant if its spread is at most this fraction of its mean
_CONSTANT_RELATIVE_SCALE = 1e-6  # scale of a constant column over its mean: about 16 float32 ULPs
_ZERO_COLUMN_SCALE = 1e-12  # absolute, because an all-zero column has no unit to scale by
_SINGULAR_EIGENVALUE = 1e-10  # a smaller correlation eigenvalue may be pure rounding error
_EIGENVALUE_RTOL = 1e-14  # relative to the largest eigenvalue: about 50 float64 ULPs
_DIRECT_INVERSE_MAX_WIDTH = 16  # up to this width, `np.linalg.inv` is faster than recursion
_DIRECT_INVERSE_MAX_ROWS = 1024  # ... if the stacked matrices have fewer rows than this in total
_MAX_MAGNITUDE = 1e140  # squares overflow float64 above this, and underflow below its inverse


def is_constant(mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return a mask of the columns whose `spread` is negligible relative to their `mean`."""
    return spread <= _CONSTANT_RTOL * np.abs(mean)


def build_column_scaling(
    mean: np.ndarray, spread: np.ndarray, names: ColumnNames = None
) -> Scaling:
    """Build the scaling that centers each column on `mean` and divides it by `spread`.

    Parameters
    ----------
    mean, spread : ndarray of shape (n_columns,)
        Location and scale of each column.
    names : sequence of str, optional
        Column names for the error message.

    Returns
    -------
    Scaling
        The scale of a constant column is its tolerance instead of its spread.

    Raises
    ------
    ValueError
        If the squares of a column's values would overflow or underflow float64.
    """
    magnitude = np.maximum(np.abs(mean), spread)
    too_small = (magnitude > 0) & (magnitude < 1 / _MAX_MAGNITUDE)
    out_of_range = ~(magnitude < _MAX_MAGNITUDE) | too_small
    if out_of_range.any():
        column = describe_column(int(out_of_range.argmax()), names)
        raise ValueError(
            f"The values in {column} are too large or too small to fit: magnitudes must lie "
            f"between {1 / _MAX_MAGNITUDE:g} and {_MAX_MAGNITUDE:g}."
        )
    constant = is_constant(mean, spread)
    tolerance = np.where(mean == 0, _ZERO_COLUMN_SCALE, _CONSTANT_RELATIVE_SCALE * np.abs(mean))
    return Scaling(mean, np.where(constant, tolerance, spread), constant)


def build_observed_scaling(numbers: np.ndarray, names: ColumnNames = None) -> Scaling:
    """Build the scaling from each column's mean and standard deviation, ignoring NaN."""
    observed = ~np.isnan(numbers)
    counts = np.maximum(observed.sum(axis=0), 1)
    with np.errstate(over="ignore", invalid="ignore"):  # `build_column_scaling` reports overflow
        mean = np.where(observed, numbers, 0).sum(axis=0) / counts
        std = np.sqrt((np.where(observed, numbers - mean, 0) ** 2).sum(axis=0) / counts)
    return build_column_scaling(mean, std, names)


def compute_min_sample_size(n_columns: int) -> int:
    """Return the row count below which a linear relation among the columns may be spurious."""
    return 2 * n_columns + 10


def compute_correlation(covariance: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return the covariance of the scaled rows. A constant column is uncorrelated, variance 1."""
    factor = np.where(scaling.constant, 0, 1 / scaling.scale)
    correlation = covariance * factor[:, None] * factor
    np.fill_diagonal(correlation, 1)
    return correlation


def estimate_rounding_noise(scaling: Scaling, rows: np.ndarray | None = None) -> np.ndarray:
    """Estimate the rounding error of each column, in scaled units.

    A column that float32 cannot resolve, such as a timestamp, is assumed to be float64.

    Parameters
    ----------
    scaling : Scaling
        Scaling of the columns.
    rows : ndarray of shape (n_rows, n_columns), optional
        Rows from which to infer the precision of each column. The default is float32.

    Returns
    -------
    ndarray of shape (n_columns,)
    """
    rms = np.where(scaling.constant, 0, np.hypot(scaling.shift / scaling.scale, 1))
    is_float32 = np.zeros(len(rms), bool)
    if rows is not None:
        with np.errstate(over="ignore"):
            is_float32 = np.all(rows[:64].astype(np.float32) == rows[:64], axis=0)
    is_timestamp = (rms > 10) & (np.abs(scaling.shift) > 2**24)  # float32 would round integers
    is_resolvable = (rms * 2.0**-23 < 0.1) & (is_float32 | ~is_timestamp)
    float32_noise = np.where(is_float32 | (rows is None), rms, 1) * 2.0**-23
    return np.where(is_resolvable, float32_noise, rms * 2.0**-52)


def compute_whitening_matrix(
    correlation: Array, noise: Array, training_noise: Array | None = None
) -> tuple[Array, float]:
    """Compute the whitening matrix of a possibly singular correlation matrix.

    A zero-variance direction gets the variance of the rounding `noise`, with a wide margin. A
    pseudo-inverse would hide anomalies that leave the training subspace, and a fixed ridge would
    hide anomalies in small units. A variance that float64 resolves is kept, unless it is within
    the rounding error of the training rows.

    Parameters
    ----------
    correlation : array of shape (n_columns, n_columns)
        Correlation matrix, on any device.
    noise : array of shape (n_columns,)
        Scaled rounding error of the rows that will be scored.
    training_noise : array of shape (n_columns,), optional
        Scaled rounding error of the training rows. The default is `noise`.

    Returns
    -------
    whitening : array of shape (n_columns, n_columns)
        Upper triangular W such that ``W.T @ W`` is the inverse of the regularized matrix.
    log_determinant : float
        Log-determinant of the regularized matrix.
    """
    xp = get_device(correlation).xp
    with suppress(np.linalg.LinAlgError), np.errstate(over="ignore", invalid="ignore"):
        cholesky = xp.flip(xp.linalg.cholesky(xp.flip(correlation)))
        whitening = xp.linalg.inv(cholesky)
        # A well-conditioned matrix needs no eigendecomposition, which is five times slower.
        if xp.sum(whitening * whitening) < 1 / _SINGULAR_EIGENVALUE:
            return whitening, 2 * float(xp.sum(xp.log(xp.linalg.diagonal(cholesky))))
    eigenvalues, eigenvectors = xp.linalg.eigh(correlation)
    noise_variance = (noise * noise) @ (eigenvectors * eigenvectors)
    resolution = _EIGENVALUE_RTOL * float(eigenvalues[-1])
    with_margin = xp.minimum(1e4 * noise_variance, _SINGULAR_EIGENVALUE)
    floors = xp.maximum(xp.maximum(noise_variance, with_margin), resolution)
    training_variance = noise_variance
    if training_noise is not None:
        training_variance = (training_noise * training_noise) @ (eigenvectors * eigenvectors)
    measured = xp.maximum(eigenvalues, xp.minimum(16 * training_variance, floors))
    regularized = xp.where(eigenvalues > resolution, measured, floors)
    eigenvalues = xp.where(eigenvalues < _SINGULAR_EIGENVALUE, regularized, eigenvalues)
    # A triangular factor halves the cost of scoring.
    _, whitening = xp.linalg.qr((eigenvectors / xp.sqrt(eigenvalues)).T)
    return whitening, float(xp.sum(xp.log(eigenvalues)))


def compute_precision_cholesky(covariances: np.ndarray) -> np.ndarray:
    """Compute the Cholesky factor of the inverse of each positive definite matrix.

    Parameters
    ----------
    covariances : ndarray of shape (..., n_columns, n_columns)

    Returns
    -------
    ndarray of shape (..., n_columns, n_columns)
        Upper triangular matrices W such that ``W.mT @ W`` is the inverse of `covariances`.
    """
    lower = np.linalg.cholesky(covariances[..., ::-1, ::-1])
    _invert_lower_triangular(lower)
    return np.ascontiguousarray(lower[..., ::-1, ::-1])


def _invert_lower_triangular(lower: np.ndarray) -> None:
    """Invert in place by block recursion, because NumPy has no triangular inverse.

    Nearly all of the work is matrix multiplication.
    """
    width = lower.shape[-1]
    if width <= 1:
        np.reciprocal(lower, out=lower)
    elif width <= _DIRECT_INVERSE_MAX_WIDTH and lower.size < width * _DIRECT_INVERSE_MAX_ROWS:
        # An upper triangular matrix is never pivoted, so its zeros stay exact.
        lower[...] = np.linalg.inv(lower.mT).mT
    else:
        half = width // 2
        top_left = lower[..., :half, :half]
        bottom_right = lower[..., half:, half:]
        _invert_lower_triangular(top_left)
        _invert_lower_triangular(bottom_right)
        lower[..., half:, :half] = -(bottom_right @ lower[..., half:, :half] @ top_left)


def compute_ledoit_wolf_shrinkage(
    off_diagonal: float, scaling: Scaling, rows: np.ndarray, n_rows: int
) -> float:
    """Compute the Ledoit-Wolf shrinkage of a correlation matrix towards the identity.

    Parameters
    ----------
    off_diagonal : float
        Sum of the squared off-diagonal correlations.
    scaling : Scaling
        Scaling of the columns.
    rows : ndarray of shape (n_sampled, n_columns)
        Sample of the rows.
    n_rows : int
        Number of rows from which the correlations were estimated.

    Returns
    -------
    float
        Weight of the identity. It is at least ``1 / n_rows``, because the formula gives 0 for
        two rows.
    """
    points = scaling.apply(rows)[:, ~scaling.constant]
    squared_norm = off_diagonal + points.shape[1]
    fourth_moment = float(np.sum(np.sum(points**2, axis=1) ** 2)) / max(len(rows), 1)
    error = (fourth_moment - squared_norm) / n_rows
    return 1.0 if off_diagonal <= max(error, 1e-9) else max(error / off_diagonal, 1 / n_rows)

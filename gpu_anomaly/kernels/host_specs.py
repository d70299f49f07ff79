"""Specs of the kernels that only the Numba backend fuses. Each kernel is a function of a batch.

Their reference implementations are the array API code of the callers that build these specs.
"""

from dataclasses import dataclass

import numpy as np

from gpu_anomaly.kernels.specs import Scaling


@dataclass(frozen=True)
class MomentsSpec:
    """`kernel(rows, full)` is the float64 mean and the scatter matrix, or only its diagonal."""


@dataclass(frozen=True)
class ViewScoresSpec:
    """`kernel(residuals, bounds, series)` is each row's maximum view score under `series`."""


@dataclass(frozen=True)
class AsinhSpec:
    """`kernel(rows)` maps each scaled value z to a * asinh(z) + b * z, and NaN to 0."""

    scaling: Scaling
    asinh_weights: np.ndarray
    linear_weights: np.ndarray
    """Each column's a and b."""
    max_scaled: float
    """Scaled values are clipped to this magnitude."""


@dataclass(frozen=True)
class RbfSumSpec:
    """`kernel(points)` is each point's sum of weight * exp(-|point - center|^2 / width)."""

    centers: np.ndarray
    weights: np.ndarray
    width: float
    min_exponent: float
    """Exponents are clipped below at this value."""


@dataclass(frozen=True)
class SubsampleDistancesSpec:
    """`kernel(points)` is each point's sum of nearest distances, and its count of zeros."""

    references: np.ndarray
    """Shape (n_subsamples, subsample_size, n_dims)."""
    zero_rtol: float
    """A squared distance below `zero_rtol * (1 + |point|^2)` counts as zero."""


@dataclass(frozen=True)
class ResidualTailsSpec:
    """`kernel(rows, components)` is the row maxima of exponent * (log(residual^2) - log_quantile).

    A row's residuals are its scaled offset from its component's center, times the coefficients.
    """

    scaling: Scaling
    centers: np.ndarray
    coefficients: np.ndarray
    """Shape (n_dims, n_components * n_residuals), grouped by component."""
    log_quantiles: np.ndarray
    exponents: np.ndarray
    min_square: float
    """Squared residuals are clipped to [min_square, 1 / min_square]."""
    max_scaled: float
    """Scaled values are clipped to this magnitude."""

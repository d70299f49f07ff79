"""Map scores to surprisals: negative log tail probabilities among normal rows.

`PiecewiseLinearSurprisal` interpolates sample quantiles. The functions fit a Weibull distribution
through two quantiles, and store that tail as the upper quantile and the shape parameter (exponent).
"""

from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import ClassVar, Self

import numpy as np

from gpu_anomaly.stats.interpolation import PiecewiseLinear
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

_KNOT_SURPRISALS = np.array([0.1, 0.7, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5])
_MIN_ROWS_ABOVE_KNOT = 4
# Minimum increase of the score per unit of surprisal, which bounds the slope among tied scores.
_MIN_SCORE_PER_SURPRISAL = 0.02
_EXTRAPOLATION_PIECE_COUNT = 3  # trailing pieces whose mean slope continues past the last knot

# The quantile levels of the fit. Anomalies are assumed to lie above both.
_LOWER_TAIL_LEVEL = 0.75
_UPPER_TAIL_LEVEL = 0.95
_LOG_SURPRISAL_RATIO = log(log(1 - _UPPER_TAIL_LEVEL) / log(1 - _LOWER_TAIL_LEVEL))
_CHI_SQUARED_QUANTILE_RATIO = 2.9  # ratio of the two quantiles for a squared Gaussian variable
_MIN_DISTANCE_QUANTILE = 0.1
_MIN_DISTANCE_QUANTILE_RATIO = 1.05
_MIN_RESIDUAL_QUANTILE = 0.25
_LOG_RATIO_ERROR = 3  # over sqrt(n_rows), the allowed sampling error of a log quantile ratio

MIN_LOG_ARGUMENT = 1e-300
"""Lower bound that keeps a logarithm finite."""
UPPER_QUANTILE_SURPRISAL = -log(1 - _UPPER_TAIL_LEVEL)
"""Surprisal at the upper quantile of any tail."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PiecewiseLinearSurprisal(FrozenState):
    """Piecewise linear map from scores to surprisals, extrapolated at both ends."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "knots": ("float64", ("k",)),
        "knot_surprisals": ("float64", ("k",)),
    }

    knots: np.ndarray
    knot_surprisals: np.ndarray
    """The surprisal at each knot."""

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> Self:
        """Fit the knots to quantiles of normal rows' scores, which are on a scale like log odds."""
        max_surprisal = log(len(scores) / _MIN_ROWS_ABOVE_KNOT)
        n_knots = max(int(np.sum(max_surprisal >= _KNOT_SURPRISALS)), 2)
        surprisals = _KNOT_SURPRISALS[:n_knots]
        quantiles = np.quantile(scores, -np.expm1(-surprisals))
        min_increase = _MIN_SCORE_PER_SURPRISAL * surprisals
        knots = np.maximum.accumulate(quantiles - min_increase) + min_increase
        start = max(n_knots - 1 - _EXTRAPOLATION_PIECE_COUNT, 0)
        return cls(
            knots=np.append(knots, 2 * knots[-1] - knots[start]),
            knot_surprisals=np.append(surprisals, 2 * surprisals[-1] - surprisals[start]),
        )

    def check_consistency(self) -> None:
        if len(self.knots) < 2:
            raise ValueError(f"knots must have at least 2 entries, got {len(self.knots)}")
        for name, values in [("knots", self.knots), ("knot_surprisals", self.knot_surprisals)]:
            if not (np.diff(values) > 0).all():
                raise ValueError(f"{name} must be strictly increasing, got {values}")

    def __call__(self, scores: Array) -> Array:
        return self.function(scores)

    @cached_property
    def function(self) -> PiecewiseLinear:
        return PiecewiseLinear(self.knots, self.knot_surprisals)


def compute_log_surprisal_ratio(
    values: Array, log_quantile: Array | float, exponent: Array | float
) -> Array:
    """Return ``log(surprisal / UPPER_QUANTILE_SURPRISAL)``. Negative values count as 0."""
    xp = get_device(values).xp
    return (xp.log(xp.maximum(values, MIN_LOG_ARGUMENT)) - log_quantile) * exponent


def compute_weibull_surprisal(values: Array, tail: np.ndarray) -> Array:
    """Return the surprisal of each value under `tail`, which is (upper quantile, exponent)."""
    quantile, exponent = tail.tolist()
    log_ratios = compute_log_surprisal_ratio(values, log(quantile), exponent)
    return UPPER_QUANTILE_SURPRISAL * get_device(values).xp.exp(log_ratios)


def fit_distance_tail(distances: np.ndarray) -> np.ndarray:
    """Fit a tail of shape (2,) to one statistic per row, such as a distance or an excess score."""
    upper, log_ratio = _compute_tail_quantiles(
        distances, _MIN_DISTANCE_QUANTILE, _MIN_DISTANCE_QUANTILE_RATIO
    )
    return np.array([upper, _LOG_SURPRISAL_RATIO / log_ratio])


def fit_residual_tails(squared_residuals: np.ndarray) -> np.ndarray:
    """Fit a tail to each column of `squared_residuals`. The result has shape (2, n_columns).

    A tail that is significantly heavier than Gaussian at the two quantiles is usually heavier
    still beyond them, so its excess is squared. Otherwise skewed counts would dominate the ranking.
    """
    upper, log_ratio = _compute_tail_quantiles(
        squared_residuals, _MIN_RESIDUAL_QUANTILE, _CHI_SQUARED_QUANTILE_RATIO
    )
    gaussian_log_ratio = log(_CHI_SQUARED_QUANTILE_RATIO)
    sampling_error = _LOG_RATIO_ERROR / len(squared_residuals) ** 0.5
    excess = np.maximum((log_ratio - sampling_error) / gaussian_log_ratio, 1)
    return np.array([upper, _LOG_SURPRISAL_RATIO / gaussian_log_ratio / excess**2])


def _compute_tail_quantiles(
    values: np.ndarray, min_quantile: float, min_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the upper quantile, and the log of its ratio to the lower quantile.

    Both are bounded below. Otherwise, if the values were nearly equal, a negligible difference
    would have a large surprisal.
    """
    levels = [_LOWER_TAIL_LEVEL, _UPPER_TAIL_LEVEL]
    lower, upper = np.quantile(values, levels, axis=0, method="lower")
    lower = np.maximum(lower, min_quantile)
    upper = np.maximum(upper, min_ratio * lower)
    return upper, np.log(upper) - np.log(lower)

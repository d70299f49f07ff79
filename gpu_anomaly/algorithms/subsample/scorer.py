"""The subsample ranking's score, which combines distances, densities and residuals."""

from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import MAX_SCALED_VALUE, ScaledScorer, Scorer, write_squares
from gpu_anomaly.algorithms.gaussian.scorer import GaussianScorer
from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.subsample.distances import SubsampleDistanceScorer
from gpu_anomaly.algorithms.tail_probability import (
    MIN_LOG_ARGUMENT,
    UPPER_QUANTILE_SURPRISAL,
    compute_log_surprisal_ratio,
    compute_weibull_surprisal,
)
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import ResidualTailsSpec
from gpu_anomaly.utils.devices import Device, DeviceCache, get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

_RESIDUAL_PENALTY = 4.0  # subtracted from the surprisal of a residual
_RANKING_BATCH_VALUES = 2**17  # amortizes about 80 array calls per batch, and fits in the cache


class MixtureResiduals:
    """Computes the standardized residuals of selected columns, for rows on one device.

    Parameters
    ----------
    mixture : MixtureScorer
        Fitted mixture.
    columns : ndarray of shape (n_selected,)
        Indices of the selected columns.
    device : Device
        Device of the rows.
    """

    def __init__(self, mixture: MixtureScorer, columns: np.ndarray, device: Device) -> None:
        precisions = mixture.whitenings.mT @ mixture.whitenings[..., columns]
        normalizers = np.sqrt(precisions[:, columns, np.arange(len(columns))])
        self.mixture = mixture
        self.centers = device.put(mixture.centers)
        self.coefficients = device.put(np.hstack(list(precisions / normalizers[:, None, :])))

    def compute_squared_residuals(self, rows: Array) -> Array:
        """Return (P delta)_i^2 / P_ii under the most likely component of each float64 row.

        The shape is (n_rows, n_selected). One matrix product covers all components, which is
        faster than sorting the rows by component.
        """
        device = get_device(rows)
        xp = device.xp
        n_components = self.centers.shape[0]
        n_pairs = rows.shape[0] * n_components
        components = self.mixture.predict_components(rows)
        deltas = self.mixture.scale_rows(rows) - xp.take(self.centers, components, axis=0)
        all_residuals = xp.reshape(deltas @ self.coefficients, (n_pairs, -1))
        indices = xp.arange(0, n_pairs, n_components, device=device.xp_device) + components
        residuals = xp.take(all_residuals, indices, axis=0)
        return xp.minimum(residuals * residuals, 1 / MIN_LOG_ARGUMENT)


class ResidualTailModel(MixtureResiduals):
    """Finds each row's most extreme residual under per-column Weibull tails.

    `tails` has shape (2, n_selected), and holds each column's upper quantile and shape parameter.
    """

    def __init__(
        self, mixture: MixtureScorer, columns: np.ndarray, tails: np.ndarray, device: Device
    ) -> None:
        super().__init__(mixture, columns, device)
        self.log_quantiles = device.put(np.log(tails[0]))
        self.exponents = device.put(tails[1])
        self.cache = DeviceCache()

    def compute_max_log_ratio(self, rows: Array) -> Array:
        """Return the largest `compute_log_surprisal_ratio` of each float64 row's residuals."""
        device = get_device(rows)
        n_rows, n_columns = rows.shape
        portable_ns = n_rows * (100 + self.coefficients.size / 5 + 10 * n_columns)
        if kernel := get_kernel(
            ResidualTailsSpec,
            device,
            np.float64,
            self._build_spec,
            self.cache,
            portable_ns=portable_ns,
            n_rows=n_rows,
        ):
            return kernel(rows, self.mixture.predict_components(rows))
        # Elementwise operations are faster along the long axis.
        transposed = device.cast(self.compute_squared_residuals(rows).T, np.float64)
        log_ratios = compute_log_surprisal_ratio(
            transposed, self.log_quantiles[:, None], self.exponents[:, None]
        )
        return device.xp.max(log_ratios, axis=0)

    def _build_spec(self) -> ResidualTailsSpec:
        return ResidualTailsSpec(
            scaling=self.mixture.scaling,
            centers=self.centers,
            coefficients=self.coefficients,
            log_quantiles=self.log_quantiles,
            exponents=self.exponents,
            min_square=MIN_LOG_ARGUMENT,
            max_scaled=MAX_SCALED_VALUE,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DensityModels(FrozenState):
    """The density models whose surprisals are combined with that of the distance.

    Attributes
    ----------
    gaussian : GaussianScorer
        Trimmed Gaussian.
    gaussian_tail, mixture_tail : ndarray of shape (2,)
        Weibull tail of each model's score, minus its score at the mean with the highest density.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "gaussian_tail": ("float64", ("two",)),
        "mixture_tail": ("float64", ("two",)),
    }

    gaussian: GaussianScorer
    gaussian_tail: np.ndarray
    mixture_tail: np.ndarray

    def check_consistency(self) -> None:
        _check_field_type("gaussian", self.gaussian, GaussianScorer)
        _check_positive_tail("gaussian_tail", self.gaussian_tail)
        _check_positive_tail("mixture_tail", self.mixture_tail)

    def combine_surprisals(
        self, distance_surprisal: Array, mixture: MixtureScorer, rows: Array
    ) -> Array:
        """Return the harmonic mean of ``1 + surprisal`` over the three statistics, minus 1.

        Each statistic is extreme for some normal rows. The harmonic mean is large only if all
        three are.
        """
        gaussian_excess = _compute_float64_scores(self.gaussian, rows) - self.gaussian.offset
        mixture_excess = _compute_float64_scores(mixture, rows) - float(mixture.offsets.min())
        reciprocal_sum = (
            1 / (1 + distance_surprisal)
            + 1 / (1 + compute_weibull_surprisal(gaussian_excess, self.gaussian_tail))
            + 1 / (1 + compute_weibull_surprisal(mixture_excess, self.mixture_tail))
        )
        return 3 / reciprocal_sum - 1


@dataclass(frozen=True, eq=False, kw_only=True)
class RankingScorer(ScaledScorer):
    """Scores a row as ``sqrt(2 * max(row surprisal, largest residual surprisal))``.

    Attributes
    ----------
    distance_scorer : SubsampleDistanceScorer
        Scorer of the distances.
    mixture : MixtureScorer
        Mixture fitted to the most typical rows.
    residual_mask : ndarray of shape (n_columns,), dtype bool
        Columns whose residuals are scored: the numeric columns that mostly differ from the median.
    distance_tail : ndarray of shape (2,)
        Weibull tail of the distances.
    residual_tails : ndarray of shape (2, n_columns)
        Weibull tail of each column's squared residuals. A heavy-tailed column needs a much larger
        residual for the same surprisal.
    densities : DensityModels or None
        If None, the row surprisal is that of the distance alone.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **ScaledScorer.ARRAYS,
        "residual_mask": ("bool", ("d",)),
        "distance_tail": ("float64", ("two",)),
        "residual_tails": ("float64", ("two", "d")),
    }

    distance_scorer: SubsampleDistanceScorer
    mixture: MixtureScorer
    residual_mask: np.ndarray
    distance_tail: np.ndarray
    residual_tails: np.ndarray
    densities: DensityModels | None = None

    def check_consistency(self) -> None:
        super().check_consistency()
        _check_field_type("distance_scorer", self.distance_scorer, SubsampleDistanceScorer)
        _check_field_type("mixture", self.mixture, MixtureScorer)
        scorers: dict[str, Scorer] = {
            "distance_scorer": self.distance_scorer,
            "mixture": self.mixture,
        }
        if self.densities is not None:
            _check_field_type("densities", self.densities, DensityModels)
            scorers["densities.gaussian"] = self.densities.gaussian
        for name, scorer in scorers.items():
            if scorer.n_columns != self.n_columns:
                raise ValueError(
                    f"{name} must have {self.n_columns} columns, got {scorer.n_columns}"
                )
        _check_positive_tail("distance_tail", self.distance_tail)
        _check_positive_tail("residual_tails", self.residual_tails)

    @cached_property
    def cost(self) -> RowCost:
        n_components, n_columns = self.mixture.centers.shape
        n_scored = int(self.residual_mask.sum())
        ns = (
            self.distance_scorer.cost.cpu_ns
            + 2 * self.mixture.cost.cpu_ns
            + n_columns * (2 + n_scored / 10)
            + 60
        )
        residual_scratch = 8 * (n_components + 3) * n_scored
        scratch = (
            self.distance_scorer.cost.scratch_bytes
            + self.mixture.cost.scratch_bytes
            + residual_scratch
        )
        return RowCost(ns, scratch, _RANKING_BATCH_VALUES // (n_columns + 4))

    def compute_scores(self, rows: Array, out: Array) -> None:
        self._write_ranking_scores(rows, out, leave_one_out=False)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Correct only the distances, because both density fits exclude the top-scoring rows."""
        self._write_ranking_scores(rows, out, leave_one_out=True)

    def explain(self, rows: Array, out: Array) -> None:
        """Explain each row by its distance or its residuals, whichever has the larger surprisal."""
        device = get_device(rows)
        xp = device.xp
        rows = device.cast(rows, np.float64)
        residual_surprisal = self._compute_residual_surprisal(rows)
        distance_surprisal = self._compute_distance_surprisal(rows, leave_one_out=True)
        use_residuals = residual_surprisal > distance_surprisal
        offsets = xp.empty_like(rows)
        self.distance_scorer.explain(rows, offsets)
        all_columns = np.arange(self.n_columns)
        residuals = self.get_cached(
            "all_residuals", device, lambda: MixtureResiduals(self.mixture, all_columns, device)
        )
        is_varying = device.put(~self.mixture.constant, np.float64)
        squares = residuals.compute_squared_residuals(rows) * is_varying
        write_squares(xp.sqrt(xp.where(use_residuals[:, None], squares, offsets)), out)

    def impute(self, rows: Array) -> tuple[Array, Array]:
        return self.mixture.impute(rows)[0], get_device(rows).xp.zeros_like(rows)

    def _write_ranking_scores(self, rows: Array, out: Array, leave_one_out: bool) -> None:
        device = get_device(rows)
        xp = device.xp
        rows = device.cast(rows, np.float64)
        surprisal = self._compute_distance_surprisal(rows, leave_one_out)
        if self.densities is not None:
            surprisal = self.densities.combine_surprisals(surprisal, self.mixture, rows)
        surprisal = xp.maximum(surprisal, self._compute_residual_surprisal(rows))
        out[...] = xp.astype(xp.sqrt(2 * surprisal), out.dtype)

    def _compute_distance_surprisal(self, rows: Array, leave_one_out: bool) -> Array:
        distances = get_device(rows).empty(rows.shape[:1], np.float64)
        (
            self.distance_scorer.compute_loo_scores
            if leave_one_out
            else self.distance_scorer.compute_scores
        )(rows, distances)
        return compute_weibull_surprisal(distances, self.distance_tail)

    def _compute_residual_surprisal(self, rows: Array) -> Array:
        """Return each row's largest residual surprisal, with a penalty and a Bonferroni term."""
        device = get_device(rows)
        xp = device.xp
        if not self.residual_mask.any():
            return xp.zeros_like(rows[:, 0])
        tail_model = self.get_cached("tail_model", device, lambda: self._build_tail_model(device))
        surprisal = UPPER_QUANTILE_SURPRISAL * xp.exp(tail_model.compute_max_log_ratio(rows))
        return surprisal - _RESIDUAL_PENALTY - log(self.residual_mask.sum())

    def _build_tail_model(self, device: Device) -> ResidualTailModel:
        tails = self.residual_tails[:, self.residual_mask]
        return ResidualTailModel(self.mixture, np.flatnonzero(self.residual_mask), tails, device)


def _compute_float64_scores(scorer: Scorer, rows: Array) -> Array:
    scores = get_device(rows).empty(rows.shape[:1], np.float64)
    scorer.compute_scores(rows, scores)
    return scores


def _check_field_type(name: str, value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be a {expected_type.__name__}, got {type(value).__name__}")


def _check_positive_tail(name: str, tail: np.ndarray) -> None:
    if not (tail > 0).all():
        raise ValueError(f"{name} must be positive, got a minimum of {tail.min():g}")

"""Estimate a mixture's parameters from its components' moments, with covariance shrinkage."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.stack import iter_value_runs
from gpu_anomaly.execution.dataset import ColumnInfo
from gpu_anomaly.kernels.array_api.primitives import iter_slices
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.stats import covariance
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.typing import Array

_LEVEL_VARIANCE_SCALE = 1 / 6  # Target variance along a level, times its negative log frequency.
_ABSENT_LEVEL_VARIANCE = 0.005  # Variance along a level with no rows, as can occur within a group.
_RARE_LEVEL_ROWS = 3  # With this few rows, a level's correlations may be spurious.
# Up to this expected count, two levels may fail to co-occur by chance.
_CONFLICT_MIN_EXPECTED_COUNT = 5.0
_MAX_CONFLICT_COST = 30.0  # Per pair of levels.

# One bincount over a pair of columns costs as much as this many products of feature pairs.
_FEATURE_PAIRS_PER_BINCOUNT = 40

_MIN_COMPONENT_ROWS = 4  # A smaller component would give a few outliers normal scores.
_PRIOR_ROWS_PER_FEATURE = 0.3  # The prior weight is this times (n_features + 5).
_RIDGE = 1e-3
# The variance of a Bernoulli(0.5) variable. An indicator may be constant within one component by
# chance.
_UNIT_RIDGE = 0.25
_MAX_WHITENING_ENTRY = 100.0
_DIAGONAL_INFLATION = 1e-15  # Relative to each variance, per feature.
_MAX_VARIANCE_RATIO = 4.0  # Cap in any direction, relative to the total covariance.
_MIN_VECTOR_VARIANCE_CAP = 0.01  # For the dimensions of a vector column.
# A feature is sparse if it varies in fewer rows than this times the numeric feature count, plus 5.
_MIN_VARYING_ROWS_PER_FEATURE = 2
# Relative to a feature's total variance. Below this, nearly all of its variance comes from a
# held-out fold.
_MIN_FOLD_VARIANCE = 0.01
_MIN_INDICATOR_VARIANCE_CAP = 0.002  # Bounds the score of a violated relation.


def compute_level_covariance(
    total: Moments, category_ids: np.ndarray, is_missing_level: np.ndarray, is_seen: np.ndarray
) -> np.ndarray:
    """Return the covariance to add so that a level's score is proportional to -log(frequency).

    A plain Gaussian would add 1 / (2 * frequency) to the score. Variance is added along the vector
    from the overall mean to the level's conditional mean, which preserves every exact linear
    relation. If a level has too few rows to establish its relations, variance is also added along
    the direction that changes only its own category. Any value may be missing, so a missing-value
    level gets unit variance in that direction.

    A level with `is_seen` set occurs in the table. If it is absent from these rows, it is treated
    as rare and not as unseen; otherwise its few rows in a held-out fold would determine the
    threshold.

    Parameters
    ----------
    total : Moments
        Moments of the features of all rows.
    category_ids : ndarray of shape (n_features,)
        The category of each indicator, and -1 for other features.
    is_missing_level, is_seen : bool ndarray of shape (n_features,)
        The indicators of missing values, and of the levels that occur in the table.

    Returns
    -------
    ndarray of shape (n_features, n_features)
    """
    levels = np.flatnonzero(category_ids >= 0)
    counts = np.maximum(np.round(total.mean[levels] * total.count), is_seen[levels])
    frequencies = np.maximum(counts, 1) / total.count
    variances = np.maximum(
        _LEVEL_VARIANCE_SCALE / np.maximum(-np.log(frequencies), 1) - frequencies, 0
    )
    variances[counts == 0] = _ABSENT_LEVEL_VARIANCE
    mean_shifts = total.covariance[:, levels] / frequencies
    marginal_shifts = (category_ids[:, None] == category_ids[levels]) * -total.mean[:, None]
    marginal_shifts[levels, np.arange(len(levels))] += 1
    marginal_variances = np.where(
        is_missing_level[levels] & (counts > 0),
        1,
        variances / (1 + (counts / _RARE_LEVEL_ROWS) ** 3),
    )
    conditional = mean_shifts * variances @ mean_shifts.T
    marginal = marginal_shifts * marginal_variances @ marginal_shifts.T
    return conditional + marginal


def _compute_conflict_costs(
    total: Moments, category_ids: np.ndarray, is_missing_level: np.ndarray
) -> np.ndarray:
    """Return the cost of each pair of levels that never co-occur, with shape (n_levels, n_levels).

    For independent levels with an expected co-occurrence count m, the probability of no
    co-occurrence is exp(-m). Missing-value levels and levels of one category have no cost.
    """
    levels = np.flatnonzero(category_ids >= 0)
    expected = np.outer(total.mean[levels], total.mean[levels]) * total.count
    co_occur = total.scatter[np.ix_(levels, levels)] + expected > 0.5
    is_cross_category = category_ids[levels, None] != category_ids[levels]
    has_missing = is_missing_level[levels, None] | is_missing_level[levels]
    is_conflict = ~co_occur & is_cross_category & ~has_missing
    return is_conflict * np.clip(expected - _CONFLICT_MIN_EXPECTED_COUNT, 0, _MAX_CONFLICT_COST)


@dataclass(frozen=True)
class ComponentMoments:
    """The count, mean and scatter matrix of each component's features, in host memory."""

    counts: np.ndarray
    means: np.ndarray
    scatters: np.ndarray

    @classmethod
    def zeros(cls, n_components: int, n_features: int) -> "ComponentMoments":
        return cls(
            np.zeros(n_components, np.int64),
            np.zeros((n_components, n_features)),
            np.zeros((n_components, n_features, n_features)),
        )

    @classmethod
    def from_rows(
        cls, rows: Array, labels: np.ndarray, n_components: int, ordinal: OrdinalMatrix
    ) -> "ComponentMoments":
        """Compute the moments of float64 ordinal-encoded `rows` on their own device.

        `labels` is a host array with each row's component index.
        """
        device = get_device(rows)
        n_features = ordinal.features.count
        n_categories = len(ordinal.level_counts)
        # `FeatureScales.from_moments` reports overflow.
        with np.errstate(over="ignore", invalid="ignore"):
            n_passes = n_categories * (n_categories + ordinal.n_numeric)
            if device is CPU and 0 < n_passes * _FEATURE_PAIRS_PER_BINCOUNT < n_features**2:
                return _compute_moments_from_codes(rows, labels, n_components, ordinal)
            order = np.argsort(labels.astype(np.int16), kind="stable")
            moments = cls.zeros(n_components, n_features)
            for tile in iter_slices(
                len(order), max(device.memory_budget // (8 * n_features), 4 * n_features)
            ):
                indices = order[tile]
                moments._add_sorted_rows(
                    ordinal.expand_codes(device.take(rows, indices)), labels[indices]
                )
            return moments

    def _add_sorted_rows(self, features: Array, labels: np.ndarray) -> None:
        """Add rows in place. They must be sorted by `labels`."""
        for component, span in iter_value_runs(labels):
            previous = Moments(
                int(self.counts[component]), self.means[component], self.scatters[component]
            )
            merged = previous.merge(Moments.from_batch(features[span, :], full=True))
            self.counts[component] = merged.count
            self.means[component] = merged.mean
            self.scatters[component] = merged.scatter

    def merge(self, other: "ComponentMoments") -> "ComponentMoments":
        """Merge component by component, like `Moments.merge`."""
        counts = self.counts + other.counts
        weights = (other.counts / np.maximum(counts, 1))[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            deltas = other.means - self.means
            scatters = (deltas * weights * self.counts[:, None])[:, :, None] * deltas[:, None, :]
            scatters += self.scatters
            scatters += other.scatters
            return ComponentMoments(counts, self.means + deltas * weights, scatters)

    @property
    def total(self) -> Moments:
        """The moments of all components combined."""
        count = int(self.counts.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            origin = self.means[self.counts.argmax()]  # Exact for a constant column.
            mean = origin + self.counts @ (self.means - origin) / count
            deltas = self.means - mean
            return Moments(count, mean, self.scatters.sum(axis=0) + deltas.T * self.counts @ deltas)


def _compute_moments_from_codes(
    rows: np.ndarray, labels: np.ndarray, n_components: int, ordinal: OrdinalMatrix
) -> ComponentMoments:
    """Compute the moments with one bincount per column pair, without expanding the indicators."""
    n_numeric = ordinal.n_numeric
    numeric = ordinal.layout.numeric_indices
    moments = ComponentMoments.zeros(n_components, ordinal.features.count)
    moments.counts[:] = np.bincount(labels, minlength=n_components)
    columns = rows.T.copy()
    if n_numeric:
        numeric_moments = ComponentMoments.from_rows(
            rows[:, :n_numeric],
            labels,
            n_components,
            OrdinalMatrix.from_numeric_columns(ColumnInfo(n_numeric)),
        )
        moments.means[:, numeric] = numeric_moments.means
        moments.scatters[:, numeric[:, None], numeric] = numeric_moments.scatters
        columns[:n_numeric] -= numeric_moments.means.T.take(labels, axis=1)
    codes = columns[n_numeric:].astype(np.int64)
    sizes = ordinal.level_counts.tolist()
    for category, span in enumerate(ordinal.layout.indicator_slices):
        size = sizes[category]
        bins = labels * size + codes[category]
        counts = np.bincount(bins, minlength=n_components * size).reshape(n_components, size)
        moments.means[:, span] = counts / np.maximum(moments.counts, 1)[:, None]
        for column, deviations in zip(numeric.tolist(), columns, strict=False):
            totals = np.bincount(bins, deviations, n_components * size).reshape(n_components, size)
            moments.scatters[:, span, column] = moments.scatters[:, column, span] = totals
        for other, other_span in enumerate(ordinal.layout.indicator_slices[: category + 1]):
            joint_counts = np.bincount(
                bins * sizes[other] + codes[other], minlength=n_components * size * sizes[other]
            )
            expected_counts = counts[:, :, None] * moments.means[:, None, other_span]
            scatter = joint_counts.reshape(n_components, size, -1) - expected_counts
            moments.scatters[:, span, other_span] = scatter
            moments.scatters[:, other_span, span] = scatter.mT
    return moments


@dataclass(frozen=True)
class FeatureScales:
    """Feature scaling and metadata shared by all folds, so that their scores are comparable."""

    scaling: Scaling
    is_unit: np.ndarray
    """Mask of the features that are not standardized, such as indicators."""
    is_sparse: np.ndarray
    """Mask of the features that vary in so few rows that their correlations may be spurious."""
    category_ids: np.ndarray
    """The category of each indicator, and -1 for other features."""
    is_missing_level: np.ndarray
    """Mask of the indicators of missing values."""

    @classmethod
    def from_moments(cls, total: Moments, sample: np.ndarray, ordinal: OrdinalMatrix) -> Self:
        """`sample` is an ordinal-encoded subset of the rows that `total` summarizes."""
        columns = ordinal.features
        is_unit = ordinal.layout.prescaled_mask
        std = np.sqrt(np.diagonal(total.covariance))
        scaling = covariance.build_column_scaling(
            total.mean, np.where(is_unit, 1, std), columns.names
        )
        numeric = np.ascontiguousarray(sample.T[ordinal.input_indices[~is_unit]])
        medians = np.sort(numeric, axis=1)[:, len(sample) // 2, None]
        is_sparse = np.zeros(columns.count, bool)
        min_varying_rows = _MIN_VARYING_ROWS_PER_FEATURE * np.sum(~scaling.constant & ~is_unit) + 5
        is_sparse[~is_unit] = total.count * np.mean(numeric != medians, axis=1) < min_varying_rows
        is_missing_level = (
            np.zeros(columns.count, bool)
            if columns.missing_indicator_mask is None
            else columns.missing_indicator_mask
        )
        category_ids = (
            ordinal.layout.category_indices
            if columns.category_indices is None
            else columns.category_indices
        )
        return cls(scaling, is_unit, is_sparse, category_ids, is_missing_level)


class CovarianceShrinkage:
    """Shrinks each component's covariance toward the pooled covariance, and adds a ridge.

    Both would weaken a linear relation that holds in all rows, such as a sum column, so both are
    capped by the total covariance. If that is nearly singular, the computation uses a basis in
    which it is the identity; otherwise rounding error would dominate the low-variance directions.
    """

    def __init__(self, total: Moments, scales: FeatureScales) -> None:
        self.scaling = scales.scaling
        self.varying_indices = np.flatnonzero(~scales.scaling.constant)
        self.category_ids = scales.category_ids
        self.conflict_costs = _compute_conflict_costs(
            total, scales.category_ids, scales.is_missing_level
        )
        is_unit = scales.is_unit[self.varying_indices]
        cap = self._scale_products(total.covariance)
        is_sparse = scales.is_sparse[self.varying_indices] | (np.diagonal(cap) < _MIN_FOLD_VARIANCE)
        min_caps = np.where(
            self.category_ids[self.varying_indices] < 0,
            _MIN_VECTOR_VARIANCE_CAP,
            _MIN_INDICATOR_VARIANCE_CAP,
        )
        cap += np.diag(np.where(is_unit, min_caps / _MAX_VARIANCE_RATIO, is_sparse))
        if len(self.conflict_costs):
            is_seen = self.scaling.shift > 0
            cap += self._scale_products(
                compute_level_covariance(total, self.category_ids, scales.is_missing_level, is_seen)
            )
        noise = covariance.estimate_rounding_noise(self.scaling)[self.varying_indices]
        whitening = covariance.compute_whitening_matrix(cap, noise)[0] if len(cap) else cap
        self.basis: np.ndarray | None = None
        if np.abs(whitening).max(initial=0) > _MAX_WHITENING_ENTRY:
            # Align the axes with the singular vectors, so that rounding error in a low-variance
            # direction does not propagate to the others.
            _, singular_values, axes = np.linalg.svd(whitening)
            self.basis = singular_values[:, None] * axes
            self.inverse_basis = axes.T / singular_values
            self.cap_precision = np.eye(len(cap)) / _MAX_VARIANCE_RATIO
        else:
            self.cap_precision = whitening.T @ whitening / _MAX_VARIANCE_RATIO
        self.ridge = np.where(is_unit, _UNIT_RIDGE, _RIDGE)
        self.capped_ridge = self._invert_with_cap(np.diag(1 / self.ridge))

    def build_mixture(self, moments: ComponentMoments) -> MixtureScorer:
        """Build the mixture of `moments`, dropping the components with too few rows."""
        is_kept = moments.counts >= min(_MIN_COMPONENT_ROWS, moments.counts.max())
        counts = moments.counts[is_kept]
        prior_rows = _PRIOR_ROWS_PER_FEATURE * (len(self.ridge) + 5)
        scatters = self._scale_products(
            moments.scatters if is_kept.all() else moments.scatters[is_kept]
        )
        # Keep the variance in a degenerate direction nonnegative despite rounding error.
        np.einsum("kii->ki", scatters)[...] *= 1 + _DIAGONAL_INFLATION * len(self.ridge)
        pooled = scatters.sum(axis=0) / max(counts.sum() - len(counts), 1)
        pooled = pooled / 2 + np.diag(np.diagonal(pooled) / 2 + self.ridge)
        covariances = scatters if self.basis is None else self.basis @ scatters @ self.basis.T
        covariances += prior_rows * self._invert_with_cap(_invert_positive_definite(pooled))
        covariances /= (counts + prior_rows)[:, None, None]
        covariances += self.capped_ridge
        whitenings = covariance.compute_precision_cholesky(covariances)
        if self.basis is not None:
            whitenings = np.asarray(np.linalg.qr(whitenings @ self.basis, mode="r"))
        is_constant = self.scaling.constant
        if is_constant.any():
            varying_whitenings = whitenings
            whitenings = np.tile(np.eye(len(is_constant)), (len(counts), 1, 1))
            whitenings[:, self.varying_indices[:, None], self.varying_indices] = varying_whitenings
        return MixtureScorer(
            shift=self.scaling.shift,
            scale=self.scaling.scale,
            constant=is_constant,
            centers=np.where(is_constant, 0, self.scaling.apply(moments.means[is_kept])),
            whitenings=whitenings,
            counts=counts,
            prior_weight=prior_rows,
            category_indices=self.category_ids,
            pair_penalties=self.conflict_costs,
        )

    def _scale_products(self, products: np.ndarray) -> np.ndarray:
        """Restrict `products` to the varying features, and standardize it.

        A constant feature is modeled as independent, with its tolerance as its scale.
        """
        if self.scaling.constant.any():
            products = products[..., self.varying_indices[:, None], self.varying_indices]
        factors = 1 / self.scaling.scale[self.varying_indices]
        return products * np.outer(factors, factors)

    def _invert_with_cap(self, precision: np.ndarray) -> np.ndarray:
        """Return the inverse of `precision` plus the cap's precision, expressed in `basis`."""
        if self.basis is not None:
            precision = self.inverse_basis.T @ precision @ self.inverse_basis
        return _invert_positive_definite(precision + self.cap_precision)


def _invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Invert by Cholesky factorization, which is three times as fast as a general inverse."""
    factor = covariance.compute_precision_cholesky(matrix)
    return factor.T @ factor

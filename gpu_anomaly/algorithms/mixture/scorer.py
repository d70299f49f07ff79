"""A fitted Gaussian mixture. The score is the negative log density."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log, pi
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import MAX_SCALED_VALUE, ScaledScorer, write_squares
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.kernels.array_api.mixtures import combine_component_scores, gather_rows
from gpu_anomaly.kernels.array_api.primitives import clamp
from gpu_anomaly.kernels.dispatch import (
    ImputationKernel,
    MixtureKernel,
    ScoreDecreaseKernel,
    get_kernel,
)
from gpu_anomaly.kernels.specs import (
    ImputationSpec,
    MixtureAttribution,
    MixtureBatch,
    MixtureSpec,
    Scaling,
    ScoreDecreaseSpec,
)
from gpu_anomaly.utils.devices import Device, DeviceCache, get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import get_float_dtype, require_finite

_TIE_BREAK = 1e-7  # Multiplied by a component's index, so that rounding never decides a tie.
_MAX_OUTLIER_COMPONENT_WEIGHT = 0.02
_MIN_DETERMINANT_RATIO = 0.01  # Bounds the effect of removing one row on a covariance.


def compute_component_offsets(
    scale: np.ndarray, diagonals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each component's negative log weighted density at its mean.

    `diagonals` holds the diagonals of the whitening matrices, with shape (n_components, d).
    """
    log_normalizers = np.sum(np.log(scale) - np.log(np.abs(diagonals)) + log(2 * pi) / 2, axis=1)
    return log_normalizers - np.log(weights)


def get_batch_dtype(batch: MixtureBatch) -> type:
    return get_float_dtype(batch.numbers)


class MixtureComponents:
    """The components of several mixtures, with their kernels cached per device.

    Only `impute` accepts a batch with missing values.

    Parameters
    ----------
    scorers : sequence of MixtureScorer
        Mixtures over the same features.
    category_indices : ndarray of shape (n_features,)
        As in `MixtureSpec`. Scores include pair penalties only for categories passed as codes.
    zero_cost_mask : bool ndarray of shape (n_features,)
        The features in which a missing value adds nothing to the score.
    """

    def __init__(
        self,
        scorers: Sequence["MixtureScorer"],
        category_indices: np.ndarray,
        zero_cost_mask: np.ndarray,
    ) -> None:
        scaling = Scaling(
            np.array([scorer.shift for scorer in scorers]),
            np.array([scorer.scale for scorer in scorers]),
            np.array([scorer.constant for scorer in scorers]),
        )
        component_counts = [len(scorer.counts) for scorer in scorers]
        self.mixture_indices = np.repeat(np.arange(len(scorers)), component_counts)
        """The mixture of each component."""
        self.row_counts = np.concatenate([scorer.counts for scorer in scorers])
        mixture_row_counts = np.bincount(self.mixture_indices, self.row_counts)
        self.weights = self.row_counts / mixture_row_counts[self.mixture_indices]
        self.prior_weights = np.array([scorer.prior_weight for scorer in scorers])
        self.feature_categories = scorers[0].category_indices
        diagonals = np.concatenate(
            [scorer.whitenings.diagonal(axis1=1, axis2=2) for scorer in scorers]
        )
        self.spec = MixtureSpec(
            scaling,
            [scorer.centers for scorer in scorers],
            [scorer.whitenings for scorer in scorers],
            compute_component_offsets(scaling.scale[self.mixture_indices], diagonals, self.weights),
            category_indices,
            [scorer.pair_penalties for scorer in scorers] if (category_indices >= 0).any() else (),
        )
        self.imputation_spec = ImputationSpec(self.spec, (~scaling.constant & ~zero_cost_mask) / 2)
        self.cache = DeviceCache()

    def compute_scores(self, batch: MixtureBatch, out: Array) -> None:
        kernel: MixtureKernel = self._get_kernel(self.spec, batch)
        kernel.compute_scores(batch, out)

    def score_components(self, batch: MixtureBatch) -> Array:
        """Return the negative log weighted densities, with shape (n_rows, max_components)."""
        shape = (len(batch), self.spec.max_components)
        scores = get_device(batch.numbers).empty(shape, get_batch_dtype(batch))
        kernel: MixtureKernel = self._get_kernel(self.spec, batch)
        kernel.compute_component_scores(batch, scores)
        return scores

    def predict_components(self, batch: MixtureBatch) -> Array:
        """Return the index of each row's most likely component, within its mixture."""
        return self._find_best_components(self.score_components(batch))

    def impute(self, batch: MixtureBatch) -> tuple[Array, Array]:
        """Return the imputed numbers, and the missing-value cost to add to each row's score."""
        kernel: ImputationKernel = self._get_kernel(self.imputation_spec, batch)
        return kernel.impute(batch)

    def compute_decreases(self, batch: MixtureBatch) -> Array:
        """Return the largest decrease of the minimum component score from changing each column.

        The minimum is taken again after the change, so a component that is nearest only by chance
        does not determine the attribution. `batch` is float64. The result has shape
        (n_rows, n_columns), with the columns of `decrease_spec`.
        """
        device = get_device(batch.numbers)
        xp = device.xp
        scaling = self.spec.numeric_scaling
        shift = self._select_by_mixture("shift", scaling.shift, batch)
        scale = self._select_by_mixture("scale", scaling.scale, batch)
        points = clamp((batch.numbers - shift) / scale, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        clipped = xp.where(xp.abs(points) < MAX_SCALED_VALUE, batch.numbers, shift + points * scale)
        scores = self.score_components(
            MixtureBatch(clipped, batch.codes, batch.mixture_indices, skip_finite_check=True)
        )
        decreases = device.empty((len(batch), len(self.decrease_spec.column_sizes)), np.float64)
        excess = scores - xp.min(scores, axis=1, keepdims=True)
        kernel: ScoreDecreaseKernel = self._get_kernel(self.decrease_spec, batch)
        kernel.compute_decreases(
            MixtureBatch(points, batch.codes, batch.mixture_indices), excess, decreases
        )
        return xp.maximum(decreases, 0.0)

    @cached_property
    def decrease_spec(self) -> ScoreDecreaseSpec:
        """Its columns are the numeric features in order, followed by the categories."""
        categories = self.feature_categories
        n_features = len(categories)
        keys = np.where(categories < 0, np.arange(n_features), n_features + categories)
        return ScoreDecreaseSpec(self.spec, np.unique(keys, return_inverse=True)[1])

    def get_attribution_kernel(self, out: Array) -> Any:
        """Return the fused kernel that writes attributions into `out`, or None if there is none."""
        return get_kernel(
            MixtureAttribution,
            get_device(out),
            get_float_dtype(out),
            lambda: MixtureAttribution(self.decrease_spec, MAX_SCALED_VALUE),
            self.cache,
        )

    def compute_loo_scores(self, scores: Array, batch: MixtureBatch, excluded: np.ndarray) -> Array:
        """Return leave-one-out scores, given component `scores` without pair penalties.

        Each row is removed from the weight, mean and covariance of its most likely component. The
        assignment of rows to components is unchanged. For a row too distant to have been in its
        component, the correction is capped, so the score still increases with the distance.

        The components in the mask `excluded` are removed entirely. Otherwise the rows of a cluster
        of outliers would mask each other.
        """
        device = get_device(scores)
        xp = device.xp
        local_indices = self._put_cached(
            "local_indices", device, np.arange(self.spec.max_components)
        )
        starts = self._select_by_mixture("component_starts", self.spec.component_starts, batch)
        if excluded.any():
            components = xp.minimum(starts[:, None] + local_indices, len(excluded) - 1)
            is_excluded = gather_rows(self._put_cached("excluded", device, excluded), components)
            scores = xp.where(is_excluded, xp.inf, scores)
        best = self._find_best_components(scores)
        terms = gather_rows(self._put_cached("loo_terms", device, self._loo_terms), starts + best)
        offset, offset_increase, downdate_factor, distance_factor = (terms[:, i] for i in range(4))
        squared_distances = 2 * (xp.min(scores, axis=1) - offset)
        determinant_ratios = xp.maximum(
            1 - squared_distances * downdate_factor, _MIN_DETERMINANT_RATIO
        )
        loo_distances = squared_distances * distance_factor / determinant_ratios
        loo_scores = offset + offset_increase + (xp.log(determinant_ratios) + loo_distances) / 2
        is_best = local_indices == best[:, None]
        return combine_component_scores(xp.where(is_best, loo_scores[:, None], scores))

    @cached_property
    def _loo_terms(self) -> np.ndarray:
        """Each component's offset and the three terms of its rank-one downdate, of shape (k, 4)."""
        counts = np.maximum(self.row_counts, 2)
        mean_factor = counts / (counts - 1)
        total_weight = counts + self.prior_weights[self.mixture_indices]
        covariance_factor = total_weight / (total_weight - 1)
        n_varying = np.sum(~self.spec.scaling.constant, axis=1)[self.mixture_indices]
        offset_increase = np.log(mean_factor) + n_varying * np.log(covariance_factor) / 2
        downdate_factor = mean_factor / total_weight
        distance_factor = mean_factor**2 / covariance_factor
        return np.column_stack(
            [self.spec.offsets, offset_increase, downdate_factor, distance_factor]
        )

    @cached_property
    def outlier_component_mask(self) -> np.ndarray:
        """Mask of the small components whose means are far from every large component.

        It requires that no feature is passed as a code.
        """
        spec = self.spec
        is_small = self.weights <= _MAX_OUTLIER_COMPONENT_WEIGHT
        is_small &= np.bincount(self.mixture_indices, ~is_small)[self.mixture_indices] > 0
        is_outlier = np.zeros(len(is_small), bool)
        if is_small.any():
            mixtures = self.mixture_indices[is_small]
            centers = np.concatenate(spec.centers)[is_small]
            means = spec.scaling.shift[mixtures] + centers * spec.scaling.scale[mixtures]
            batch = MixtureBatch(
                means, mixture_indices=mixtures.astype(np.int32), skip_finite_check=True
            )
            scores = self.score_components(batch)
            components = spec.component_starts[mixtures, None] + np.arange(spec.max_components)
            components = np.minimum(components, len(is_small) - 1)
            squared_distances = np.where(
                is_small[components], np.inf, 2 * (scores - spec.offsets[components])
            )
            d = len(self.feature_categories)
            is_outlier[is_small] = squared_distances.min(axis=1) > d + 10 * d**0.5 + 30
        return is_outlier

    def _find_best_components(self, scores: Array) -> Array:
        device = get_device(scores)
        bias = self._put_cached("tie_break", device, _TIE_BREAK * np.arange(scores.shape[1]))
        return device.xp.argmin(scores + bias, axis=1)

    def _select_by_mixture(self, cache_key: str, values: np.ndarray, batch: MixtureBatch) -> Array:
        """Index per-mixture `values` by each row's mixture, or return one row to broadcast."""
        table = self._put_cached(cache_key, get_device(batch.numbers), values)
        return (
            table[:1, ...]
            if batch.mixture_indices is None
            else gather_rows(table, batch.mixture_indices)
        )

    def _put_cached(self, cache_key: str, device: Device, values: np.ndarray) -> Array:
        return self.cache.get(cache_key, device, lambda: device.put(values))

    def _get_kernel(self, spec: Any, batch: MixtureBatch) -> Any:
        device = get_device(batch.numbers)
        return get_kernel(type(spec), device, get_batch_dtype(batch), lambda: spec, self.cache)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureScorer(ScaledScorer):
    """The score is the mixture's negative log density, plus penalties for unseen level pairs."""

    ARRAYS: ClassVar[ArraySpecs] = {
        **ScaledScorer.ARRAYS,
        "centers": ("float64", ("k", "d")),
        "whitenings": ("float64", ("k", "d", "d")),
        "counts": ("int64", ("k",)),
        "prior_weight": ("float64", ()),
        "category_indices": ("int64", ("d",)),
        "pair_penalties": ("float64", ("levels", "levels")),
    }

    centers: np.ndarray
    """The scaled mean of each component."""
    whitenings: np.ndarray
    """For each component, an upper triangular W such that W.T @ W is its scaled precision."""
    counts: np.ndarray
    """The number of training rows in each component."""
    prior_weight: float
    """The weight of the pooled covariance in each component's covariance, in rows."""
    category_indices: np.ndarray
    """For each indicator, a value that identifies its category. It is -1 for other features."""
    pair_penalties: np.ndarray
    """For each pair of indicators, the penalty of a row in which both are 1."""

    def check_consistency(self) -> None:
        super().check_consistency()
        if not (len(self.counts) and self.counts.min() > 0):
            raise ValueError(f"counts must be non-empty and positive, got {self.counts}")
        if not np.diagonal(self.whitenings, axis1=1, axis2=2).all():
            raise ValueError("whitenings must be non-singular, got a zero on a diagonal")
        if self.prior_weight <= 0:
            raise ValueError(f"prior_weight must be positive, got {self.prior_weight}")
        n_indicators = int(np.sum(self.category_indices >= 0))
        if len(self.pair_penalties) != n_indicators:
            raise ValueError(
                f"pair_penalties must have shape ({n_indicators}, {n_indicators}), "
                f"got {self.pair_penalties.shape}"
            )

    @cached_property
    def means(self) -> np.ndarray:
        return self.shift + self.centers * self.scale

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each component's negative log weighted density at its mean."""
        diagonals = np.diagonal(self.whitenings, axis1=1, axis2=2)
        return compute_component_offsets(self.scale, diagonals, self.counts / self.counts.sum())

    @cached_property
    def cost(self) -> RowCost:
        k, d = self.centers.shape
        return RowCost(5 + d + k * (1 + d * (0.1 + d / 50)), 24 * k, min(2**20 // (d + k), 2**11))

    @cached_property
    def accepts_columnar(self) -> bool:
        return not len(self._nonzero_penalties[0])

    @cached_property
    def _components(self) -> MixtureComponents:
        no_categories = np.full(self.n_columns, -1)
        return MixtureComponents([self], no_categories, np.zeros(self.n_columns, bool))

    def compute_scores(self, rows: Array, out: Array) -> None:
        self._components.compute_scores(MixtureBatch(rows), out)
        self._add_pair_penalties(rows, out)

    def _add_pair_penalties(self, rows: Array, out: Array) -> None:
        if len(self._nonzero_penalties[0]):
            xp = get_device(rows).xp
            out += xp.astype(xp.sum(self._compute_pair_penalties(rows), axis=1) / 2, out.dtype)

    @cached_property
    def _nonzero_penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the features that have any pair penalty, and their penalty submatrix."""
        is_penalized = self.pair_penalties.any(axis=0)
        features = np.flatnonzero(self.category_indices >= 0)[is_penalized]
        return features, self.pair_penalties[np.ix_(is_penalized, is_penalized)]

    def _compute_pair_penalties(self, rows: Array) -> Array:
        """Return each penalized feature's total penalty, with shape (n_rows, n_penalized).

        An indicator that was imputed as a fraction has no penalty.
        """
        device = get_device(rows)
        xp = device.xp
        features, penalties = self._nonzero_penalties
        is_set = xp.astype(xp.take(rows, device.put(features), axis=1) == 1, xp.float64)
        device_penalties = self.get_cached("pair_penalties", device, lambda: device.put(penalties))
        return is_set * (is_set @ device_penalties)

    def predict_components(self, rows: Array) -> Array:
        """Return the int64 index of each float64 row's most likely component, on its device."""
        return self._components.predict_components(MixtureBatch(rows))

    def explain(self, rows: Array, out: Array) -> None:
        """Write twice the largest decrease of the best component's score from changing each column.

        The indicators of a category change together, and each gets the decrease of the category.
        """
        require_finite(rows)
        device = get_device(rows)
        xp = device.xp
        if not len(self.pair_penalties) and (
            kernel := self._components.get_attribution_kernel(out)
        ):
            rows = device.cast(rows, kernel.dtype)
            kernel.explain(MixtureBatch(rows), rows, out)
            return
        column_indices = self._components.decrease_spec.column_indices
        decreases = self._components.compute_decreases(MixtureBatch(device.cast(rows, np.float64)))
        if len(features := self._nonzero_penalties[0]):
            one_hot = column_indices[features, None] == np.arange(decreases.shape[1])
            decreases += self._compute_pair_penalties(rows) @ device.put(one_hot, np.float64)
        if len(self.pair_penalties):
            decreases = xp.take(decreases, device.put(column_indices), axis=1)
        write_squares(xp.sqrt(2 * decreases), out)

    def impute(self, rows: Array) -> tuple[Array, Array]:
        imputed, _ = self._components.impute(MixtureBatch(get_device(rows).cast(rows, np.float64)))
        return imputed, self.compute_missing_costs(rows)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        components = self._components
        batch = MixtureBatch(rows)
        scores = components.score_components(batch)
        out[...] = components.compute_loo_scores(scores, batch, components.outlier_component_mask)
        self._add_pair_penalties(rows, out)

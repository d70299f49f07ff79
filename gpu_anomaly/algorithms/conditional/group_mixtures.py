"""Fit shrunken Gaussians and mixtures to many small groups at once.

The mean, the scale and the shape of each covariance are shrunk separately toward their pooled
estimates, to the extent that the segments are similar. A segment that differs significantly from
the rest is hardly shrunk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, pi

import numpy as np

from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer, compute_component_offsets
from gpu_anomaly.algorithms.table_scorers import GroupedScorer
from gpu_anomaly.execution.dataset import ColumnInfo
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.stats.covariance import (
    build_observed_scaling,
    compute_min_sample_size,
    compute_precision_cholesky,
    estimate_rounding_noise,
)
from gpu_anomaly.stats.segments import RowSegments

_RELATIVE_RIDGE = 1e-3  # times the pooled covariance, at the segment's own scale
_MIN_RELATIVE_SCALE = 1e-4  # lower bound on that scale
_OUTLIER_SQUARED_Z_SCORE = 9.0  # above it, a segment differs significantly from the rest
_SHAPE_PRIOR_WEIGHTS = np.array([1.0, 3, 10, 30, 100, 300, 3000])  # candidates, in rows
# Inflates the sampling variance that a log scale has for Gaussian data, to allow for heavy tails.
_LOG_SCALE_VARIANCE_FACTOR = 2.0
_EMPIRICAL_BAYES_ITERATIONS = 6

_MAX_BISECTION_DEPTH = 5
_MIN_COMPONENT_ROWS = 6  # a smaller component would fit a few anomalies as normal rows
# A group is not bisected further once its log evidence per row is this far below its best.
# Bisecting a single Gaussian loses 0.18.
_MAX_EVIDENCE_LOSS_PER_ROW = 0.12
_MIN_SCALED_VARIANCE = 1e-11
_POWER_ITERATIONS = 6
_LLOYD_ITERATIONS = 2


@dataclass(frozen=True)
class ShrunkenGaussians:
    """One Gaussian per segment. The first axis of all arrays but the last is the segment."""

    counts: np.ndarray
    centers: np.ndarray
    covariances: np.ndarray
    """Predictive covariance of a new row around the center."""
    effective_counts: np.ndarray
    """Effective sample size of each covariance."""
    log_evidence: np.ndarray
    """Log marginal likelihood of the segment's rows, excluding the first."""
    scatters: np.ndarray
    pooled_covariance: np.ndarray
    """The shrinkage target for the shape, of shape (n_features, n_features)."""


def fit_shrunken_gaussians(
    points: np.ndarray,
    segments: RowSegments,
    min_variances: np.ndarray,
    parent_covariance: np.ndarray | None = None,
) -> ShrunkenGaussians:
    """Fit a Gaussian to each segment of `points`.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
    segments : RowSegments
        No segment may be empty.
    min_variances : ndarray of shape (n_features,)
    parent_covariance : ndarray of shape (n_features, n_features), optional
        Pooled covariance of the segments that these were split from. Only well separated clusters
        are split, so the centers are then not shrunk.

    Returns
    -------
    ShrunkenGaussians
    """
    from scipy.special import logsumexp

    n_features = points.shape[1]
    counts = segments.sizes
    dof = counts - 1
    centers = segments.compute_means(points)
    scatters = segments.compute_gram_matrices(points - centers[segments.labels])
    fallback = np.eye(n_features) if parent_covariance is None else parent_covariance
    pooled = _estimate_pooled_covariance(scatters, dof, fallback, min_variances)
    whitening = compute_precision_cholesky(pooled)
    whitened_scatters = whitening @ scatters @ whitening.T

    traces = np.trace(whitened_scatters, axis1=1, axis2=2)
    raw_scales = np.maximum(traces / np.maximum(n_features * dof, 1), _MIN_RELATIVE_SCALE)
    scales, scale_counts, scale_penalties = _shrink_scales(raw_scales, n_features * dof)

    ridges = _RELATIVE_RIDGE * raw_scales * dof
    eigenvalues = np.maximum(np.linalg.eigvalsh(whitened_scatters), 0) + ridges[:, None]
    log_joint = _compute_shape_log_likelihoods(eigenvalues / scales[:, None], dof)
    log_joint += np.log(_estimate_candidate_proportions(log_joint))
    log_evidence = logsumexp(log_joint, axis=1)
    posteriors = np.exp(log_joint - log_evidence[:, None])
    prior_weights = np.exp(posteriors @ np.log(_SHAPE_PRIOR_WEIGHTS))
    log_determinants = n_features * np.log(scales) - 2 * np.log(np.diagonal(whitening)).sum()
    log_evidence -= (dof * log_determinants + n_features * np.log(counts)) / 2 + scale_penalties

    total_weights = prior_weights + dof
    covariances = scatters + (prior_weights * scales + ridges)[:, None, None] * pooled
    covariances /= total_weights[:, None, None]
    if parent_covariance is None:
        centers, center_covariances = _shrink_centers(centers, scales / counts, whitening)
        covariances += center_covariances
    else:
        covariances *= 1 + 1 / counts[:, None, None]
    # The pooled shape is no more precise than the scale that multiplies it.
    effective_counts = 1 / (1 / total_weights + (prior_weights / total_weights) ** 2 / scale_counts)
    return ShrunkenGaussians(
        counts, centers, covariances, effective_counts, log_evidence, scatters, pooled
    )


def _estimate_pooled_covariance(
    scatters: np.ndarray, dof: np.ndarray, fallback: np.ndarray, min_variances: np.ndarray
) -> np.ndarray:
    """Pool the scatters, each rescaled to the median scale so that no wide segment dominates.

    If the segments have too few rows in total, `fallback` makes up the missing weight.
    """
    n_features = len(min_variances)
    fallback_weight = max(compute_min_sample_size(n_features) - dof.sum(), 0)
    total_weight = dof.sum() + fallback_weight
    pooled = scatters.sum(axis=0) / total_weight
    if len(indices := np.flatnonzero(dof)):
        diagonals = np.diagonal(scatters, axis1=1, axis2=2)[indices]
        relative_diagonals = diagonals / (np.diagonal(pooled) + min_variances)
        pseudo_count = 1 / n_features
        scales = (relative_diagonals.mean(axis=1) + pseudo_count) / (dof[indices] + pseudo_count)
        pooled = np.tensordot(np.median(scales) / scales, scatters[indices], 1) / total_weight
    pooled = pooled + fallback_weight / total_weight * fallback
    return pooled + np.diag(min_variances / _RELATIVE_RIDGE)


def _estimate_reliabilities(offsets: np.ndarray, noise_variances: np.ndarray) -> np.ndarray:
    """Return the fraction of each segment's offset from the pooled value that shrinkage retains.

    It is the between-segment variance, divided by that plus the offset's sampling variance.
    """
    squares = offsets**2
    between = squares.mean(axis=0)
    for _ in range(_EMPIRICAL_BAYES_ITERATIONS):
        weights = 1 / (between + noise_variances) ** 2
        weighted_excess = np.sum(weights * (squares - noise_variances), axis=0)
        between = np.maximum(weighted_excess / weights.sum(axis=0), 0)
    is_outlier = squares > _OUTLIER_SQUARED_Z_SCORE * (between + noise_variances)
    between = np.where(is_outlier, squares - noise_variances, between)
    return between / (between + noise_variances)


def _shrink_scales(
    raw_scales: np.ndarray, dof: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shrink, on a log scale, each segment's variance relative to the pooled variance.

    Returns the shrunken scales, their effective sample sizes, and their log evidence penalties.
    """
    from scipy.special import digamma, polygamma

    scales = np.ones(len(raw_scales))
    error_variances = np.full(len(raw_scales), 2.0)
    penalties = np.zeros(len(raw_scales))
    if len(indices := np.flatnonzero(dof)):
        half_dof, inverse = np.unique(dof[indices] / 2, return_inverse=True)
        log_scales = np.log(raw_scales[indices]) - (digamma(half_dof) - np.log(half_dof))[inverse]
        noise_variances = _LOG_SCALE_VARIANCE_FACTOR * polygamma(1, half_dof)[inverse]
        mean_log_scale = np.average(log_scales, weights=1 / (noise_variances + log_scales.var()))
        offsets = log_scales - mean_log_scale
        reliabilities = _estimate_reliabilities(offsets, noise_variances)
        scales[:] = np.exp(mean_log_scale)
        scales[indices] *= np.exp(reliabilities * offsets)
        error_variances[:] = log_scales.var()
        # Variation that heavy tails could explain is removed from the scale, so it must be counted
        # in the scale's error.
        gaussian_variances = noise_variances / _LOG_SCALE_VARIANCE_FACTOR
        gaussian_reliabilities = _estimate_reliabilities(offsets, gaussian_variances)
        error_variances[indices] = gaussian_reliabilities * noise_variances
        penalties[indices] = -np.log1p(-reliabilities) / 2
        error_variances += 1 / np.sum(1 / noise_variances)
    return scales, np.maximum(2 / error_variances, 1), penalties


def _compute_shape_log_likelihoods(eigenvalues: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihood of scatter matrices that have `eigenvalues`.

    The prior is an inverse Wishart distribution whose mean is the identity. The result has one row
    per segment, and one column per entry of `_SHAPE_PRIOR_WEIGHTS`.
    """
    from scipy.special import gammaln

    n_features = eigenvalues.shape[1]
    prior_dof = _SHAPE_PRIOR_WEIGHTS + n_features + 1
    unique_dof, inverse = np.unique(dof, return_inverse=True)
    arguments = (prior_dof[:, None] - np.arange(n_features)) / 2
    log_gamma_ratios = gammaln(arguments + unique_dof[:, None, None] / 2) - gammaln(arguments)
    log_determinants = np.log1p(eigenvalues[:, None, :] / _SHAPE_PRIOR_WEIGHTS[:, None]).sum(axis=2)
    return (
        log_gamma_ratios.sum(axis=2)[inverse]
        - (prior_dof + dof[:, None]) / 2 * log_determinants
        - dof[:, None] * n_features / 2 * np.log(pi * _SHAPE_PRIOR_WEIGHTS)
    )


def _estimate_candidate_proportions(log_likelihoods: np.ndarray) -> np.ndarray:
    """Estimate by EM the proportion of the segments (rows) that each candidate (column) generates.

    A pseudo-count keeps every proportion positive.
    """
    log_ratios = log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)
    likelihoods = np.exp(np.maximum(log_ratios, log(1e-300)))
    counts = np.ones(likelihoods.shape[1])
    for _ in range(_EMPIRICAL_BAYES_ITERATIONS):
        counts = counts * (likelihoods.T @ (1 / (likelihoods @ counts))) + 1 / len(counts)
    return counts / counts.sum()


def _shrink_centers(
    means: np.ndarray, noise_variances: np.ndarray, whitening: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shrunken centers, and the covariance of each one's error.

    `noise_variances` are the sampling variances of the whitened means. Shrinkage acts along the
    principal axes of those means, which preserves exact linear relations such as a total.
    """
    weights = 1 / (noise_variances + np.median(noise_variances))
    grand_mean = np.average(means, axis=0, weights=weights)
    whitened = (means - grand_mean) @ whitening.T
    axes = np.linalg.eigh(whitened.T * weights @ whitened).eigenvectors
    offsets = whitened @ axes
    reliabilities = _estimate_reliabilities(offsets, noise_variances[:, None])
    unwhitening = np.linalg.solve(whitening, axes)
    variances = reliabilities * noise_variances[:, None]
    variances += (1 - reliabilities) / np.sum(1 / noise_variances)
    centers = grand_mean + reliabilities * offsets @ unwhitening.T
    return centers, unwhitening * variances[:, None, :] @ unwhitening.T


@dataclass(frozen=True)
class _BisectionLevel:
    """The mixture components of all groups at one depth."""

    component_groups: np.ndarray
    """Group index of each component, in ascending order."""
    gaussians: ShrunkenGaussians


def fit_group_mixtures(
    values: np.ndarray, groups: RowSegments, max_components: int, rate: float
) -> GroupedScorer:
    """Fit a Gaussian mixture to each non-empty group of `values`, which must not contain NaN.

    The threshold of each mixture is the expected score of its rows.
    """
    scaling = build_observed_scaling(values)
    points = scaling.apply(values)
    levels, best_depths = _bisect_groups(
        points, groups.labels, groups.count, scaling, max_components
    )
    return _build_group_mixture_scorer(levels, best_depths, scaling, rate)


def _bisect_groups(
    points: np.ndarray, groups: np.ndarray, n_groups: int, scaling: Scaling, max_components: int
) -> tuple[list[_BisectionLevel], np.ndarray]:
    """Return the components at each depth, and each group's depth with the highest evidence."""
    n_features = points.shape[1]
    min_variances = _MIN_SCALED_VARIANCE + estimate_rounding_noise(scaling) ** 2 + scaling.constant
    component_groups, labels = np.unique(groups, return_inverse=True)
    components = RowSegments(labels, len(component_groups))
    gaussians = fit_shrunken_gaussians(points, components, min_variances)
    levels = [_BisectionLevel(component_groups, gaussians)]
    group_sizes = np.bincount(groups, minlength=n_groups)
    best_evidence = np.bincount(component_groups, gaussians.log_evidence, n_groups)
    best_depths = np.zeros(n_groups, int)
    # A component's evidence excludes its first row. For each additional component, that row costs
    # the entropy of the group's single Gaussian.
    log_determinants = np.linalg.slogdet(gaussians.covariances)[1]
    entropies = np.zeros(n_groups)
    entropies[component_groups] = (log_determinants + n_features * log(2 * pi * np.e)) / 2
    column_scales = np.sqrt(np.diagonal(gaussians.pooled_covariance))
    is_active = group_sizes >= 2 * _MIN_COMPONENT_ROWS
    for depth in range(1, _MAX_BISECTION_DEPTH + 1):
        is_parent = is_active[component_groups]
        n_selected = sum(
            np.sum((best_depths == index)[level.component_groups])
            for index, level in enumerate(levels)
        )
        if not is_parent.any() or n_selected + is_parent.sum() > max_components:
            break
        row_mask = is_parent[components.labels]
        points = points[row_mask]
        parent_labels = (np.cumsum(is_parent) - 1)[components.labels[row_mask]]
        parent_groups = component_groups[is_parent]
        parents = RowSegments(parent_labels, len(parent_groups))
        scatters = gaussians.scatters[is_parent] / np.outer(column_scales, column_scales)
        is_upper = _bisect_components(points / column_scales, parents, scatters)
        is_active &= np.bincount(parent_groups[parent_labels], is_upper, n_groups) > 0

        child_ids, labels = np.unique(2 * parent_labels + is_upper, return_inverse=True)
        components = RowSegments(labels, len(child_ids))
        component_groups = parent_groups[child_ids // 2]
        gaussians = fit_shrunken_gaussians(
            points, components, min_variances, gaussians.pooled_covariance
        )
        levels.append(_BisectionLevel(component_groups, gaussians))

        log_proportions = np.log(components.sizes / group_sizes[component_groups])
        component_evidence = gaussians.log_evidence + components.sizes * log_proportions
        component_evidence -= entropies[component_groups]
        evidence = np.bincount(component_groups, component_evidence, n_groups) + entropies
        is_better = is_active & (evidence > best_evidence)
        best_depths[is_better] = depth
        best_evidence[is_better] = evidence[is_better]
        is_active &= evidence > best_evidence - _MAX_EVIDENCE_LOSS_PER_ROW * group_sizes
    return levels, best_depths


def _bisect_components(
    points: np.ndarray, components: RowSegments, scatters: np.ndarray
) -> np.ndarray:
    """Return whether each row is in the upper child of its component.

    A component is split along its principal axis or along one column, whichever is most bimodal.
    If either child would be too small, all its rows stay in the lower child.
    """
    labels = components.labels
    offsets = points - components.compute_means(points)[labels]
    diagonals = np.diagonal(scatters, axis1=1, axis2=2)
    axes = scatters[np.arange(components.count), diagonals.argmax(axis=1)]
    for _ in range(_POWER_ITERATIONS):
        axes /= np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), _MIN_SCALED_VARIANCE)
        axes = (scatters @ axes[..., None])[..., 0]
    axes /= np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), _MIN_SCALED_VARIANCE)
    projections = np.column_stack([np.einsum("ij,ij->i", offsets, axes[labels]), offsets])
    squares = projections * projections
    variances = np.maximum(components.compute_means(squares), _MIN_SCALED_VARIANCE)
    # Kurtosis minus squared skewness is 1 for any two-point distribution, and 3 for a Gaussian.
    unimodality = components.compute_means(squares * squares) / variances**2
    unimodality -= components.compute_means(squares * projections) ** 2 / variances**3
    unimodality[variances <= _MIN_SCALED_VARIANCE] = np.inf
    best_directions = unimodality.argmin(axis=1)
    projection = np.take_along_axis(projections, best_directions[labels, None], axis=1)[:, 0]
    is_upper = projection > 0
    for _ in range(_LLOYD_ITERATIONS):
        children = RowSegments(2 * labels + is_upper, 2 * components.count)
        child_means = children.compute_means(projection).reshape(-1, 2)
        is_upper = projection > child_means.mean(axis=1)[labels]
    upper_counts = components.compute_sums(is_upper)
    smaller_counts = np.minimum(upper_counts, components.sizes - upper_counts)
    return is_upper & (smaller_counts >= _MIN_COMPONENT_ROWS)[labels]


def _build_group_mixture_scorer(
    levels: list[_BisectionLevel], best_depths: np.ndarray, scaling: Scaling, rate: float
) -> GroupedScorer:
    """Build one `MixtureScorer` per group, from its components at its best depth."""
    selections = [
        (level, best_depths[level.component_groups] == depth) for depth, level in enumerate(levels)
    ]
    component_groups = np.concatenate([level.component_groups[mask] for level, mask in selections])
    order = np.argsort(component_groups, kind="stable")

    def gather_selected(get_array: Callable[[ShrunkenGaussians], np.ndarray]) -> np.ndarray:
        arrays = [get_array(level.gaussians)[mask] for level, mask in selections]
        return np.concatenate(arrays)[order]

    # With 1 added, leaving out a row moves its center only by what the covariance does not cover.
    counts = gather_selected(lambda gaussians: gaussians.counts) + 1
    centers = gather_selected(lambda gaussians: gaussians.centers)
    covariances = gather_selected(lambda gaussians: gaussians.covariances)
    effective_counts = gather_selected(lambda gaussians: gaussians.effective_counts)

    n_features = len(scaling.scale)
    fitted_groups, labels = np.unique(component_groups[order], return_inverse=True)
    mixtures = RowSegments(labels, len(fitted_groups))
    inflation = _compute_covariance_inflation(effective_counts, n_features, rate)
    whitenings = compute_precision_cholesky(covariances * inflation[:, None, None])
    proportions = counts / mixtures.compute_sums(counts)[labels]
    offsets = compute_component_offsets(
        scaling.scale, np.diagonal(whitenings, axis1=1, axis2=2), proportions
    )
    prior_weights = np.maximum(mixtures.compute_sums(proportions * (effective_counts - counts)), 1)

    # All the mixtures share these arrays.
    no_constants = np.zeros(n_features, bool)
    no_categories = np.full(n_features, -1)
    no_level_pairs = np.empty((0, 0))
    spans = map(slice, mixtures.starts, mixtures.starts + mixtures.sizes)
    scorers = tuple(
        MixtureScorer(
            shift=scaling.shift,
            scale=scaling.scale,
            constant=no_constants,
            category_indices=no_categories,
            pair_penalties=no_level_pairs,
            centers=centers[span],
            whitenings=whitenings[span],
            counts=counts[span],
            prior_weight=prior_weight,
        )
        for span, prior_weight in zip(spans, prior_weights, strict=True)
    )
    scorer_indices = np.zeros(len(best_depths) + 1, np.int64)
    scorer_indices[fitted_groups] = np.arange(len(fitted_groups))
    mean_scores = mixtures.compute_sums(proportions * offsets) + n_features / 2
    layout = OrdinalMatrix.from_numeric_columns(ColumnInfo(n_features)).layout
    return GroupedScorer(
        layout=layout, scorers=scorers, scorer_indices=scorer_indices, thresholds=mean_scores
    )


def _compute_covariance_inflation(
    effective_counts: np.ndarray, n_features: int, rate: float
) -> np.ndarray:
    """Return the factors on the covariances that give Gaussians the tail of a Student t at `rate`.

    The predictive distribution is a Student t if the covariance is estimated from few rows. Its
    quantile is computed with Bartlett's approximation.
    """
    from scipy.special import chdtri

    quantile = chdtri(n_features, rate)
    exponents = quantile / (effective_counts + n_features / 2 + 1)
    return effective_counts * np.expm1(exponents) / quantile

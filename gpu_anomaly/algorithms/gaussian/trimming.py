"""Robust Gaussian fit to contaminated rows, by the concentration steps of Rousseeuw's MCD."""

from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from gpu_anomaly.algorithms.gaussian.scorer import (
    GaussianMoments,
    GaussianScorer,
    LowRankMoments,
    build_gaussian_scorer,
    compute_gaussian_moments,
    get_column_variances,
    to_dense_moments,
)
from gpu_anomaly.algorithms.scoring import score_partition
from gpu_anomaly.algorithms.training import estimate_moments_cost
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.stats.covariance import build_column_scaling, compute_correlation
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import ColumnNames

_MAX_CONCENTRATION_STEPS = 10
_MIN_TRIMMED_EIGENVALUE = 0.01  # of the correlation matrix
_SPARSE_WINSOR_LIMIT = 10  # in upper quartiles of a column's nonzero distances from its median


def _regularize_trimmed_covariance(
    covariance: np.ndarray, untrimmed: Moments, min_variances: np.ndarray, names: ColumnNames
) -> np.ndarray:
    """Restore the variance of directions that trimming made nearly singular.

    If most rows share a value in a column, or lie in one hyperplane, trimming removes almost all
    variance in that direction. Rows that differ there would then outscore every real anomaly,
    however common they are. Each column therefore keeps at least `min_variances`, and no eigenvalue
    falls below `_MIN_TRIMMED_EIGENVALUE` unless the untrimmed rows have that little variance too.
    """
    if covariance.ndim == 1:
        return np.maximum(covariance, min_variances)
    covariance = covariance + np.diag(np.maximum(min_variances - np.diagonal(covariance), 0))
    scaling = build_column_scaling(
        np.zeros(len(covariance)), np.sqrt(np.diagonal(covariance)), names
    )
    eigenvalues, eigenvectors = np.linalg.eigh(compute_correlation(covariance, scaling))
    is_small = eigenvalues < _MIN_TRIMMED_EIGENVALUE
    # The components in constant columns are only rounding error.
    directions = eigenvectors[:, is_small] * ~scaling.constant[:, None]
    projections = directions / scaling.scale[:, None]
    loadings = directions * scaling.scale[:, None]
    untrimmed_variances = np.sum(projections * (untrimmed.covariance @ projections), axis=0)
    targets = np.minimum(untrimmed_variances, _MIN_TRIMMED_EIGENVALUE)
    return covariance + (loadings * np.maximum(targets - eigenvalues[is_small], 0)) @ loadings.T


def _compute_sparse_variances(offsets: np.ndarray, untrimmed: GaussianMoments) -> np.ndarray:
    """Return the winsorized variance of each column that is mostly at its median, and else 0."""
    variances = np.where(np.mean(offsets == 0, axis=0) >= 0.5, get_column_variances(untrimmed), 0)
    for column in np.flatnonzero(variances):
        values = offsets[:, column]
        if values.any():
            quartile = np.quantile(np.abs(values[values != 0]), 0.75, method="lower")
            limit = _SPARSE_WINSOR_LIMIT * quartile
            variances[column] = np.var(np.clip(values, -limit, limit))
    return variances


def fit_trimmed_gaussian(
    dataset: PartitionedDataset[MatrixPartition],
    untrimmed: GaussianMoments,
    sample: np.ndarray,
    trim: float,
) -> tuple[GaussianScorer, GaussianMoments]:
    """Fit a Gaussian to the rows with the smallest Mahalanobis distances.

    The concentration steps run on `sample`. If the dataset has more rows, a final step reads all.

    Parameters
    ----------
    dataset : PartitionedDataset
        Training rows.
    untrimmed : Moments or LowRankMoments
        Moments of the normal rows of `dataset`.
    sample : ndarray of shape (n_sampled, n_columns)
        Uniform sample of those rows.
    trim : float
        Fraction of the rows to exclude.

    Returns
    -------
    scorer : GaussianScorer
    moments : Moments or LowRankMoments
        Moments of the rows that were kept.
    """
    from scipy.special import gammainc, gammaincinv

    n_sampled = len(sample)
    offsets = sample - np.median(sample, axis=0)
    rank = ceil((1 - trim) * n_sampled) - 1
    min_variances = _compute_sparse_variances(offsets, untrimmed)
    full = isinstance(untrimmed, LowRankMoments) or untrimmed.scatter.ndim == 2
    columns = dataset.columns

    def fit_support(
        moments: GaussianMoments, n_total: int, rows: np.ndarray
    ) -> tuple[GaussianScorer, GaussianMoments]:
        n_columns = len(moments.mean)
        fraction = moments.count / n_total
        # Consistency factor: the variance of a Gaussian over that of its central `fraction`.
        inflation = fraction / gammainc(n_columns / 2 + 1, gammaincinv(n_columns / 2, fraction))
        if isinstance(moments, LowRankMoments):  # shrinkage already prevents singular directions
            return build_gaussian_scorer(moments, rows, columns, inflation, min_variances), moments
        covariance = _regularize_trimmed_covariance(
            moments.covariance * inflation,
            to_dense_moments(untrimmed),
            min_variances,
            columns.names,
        )
        moments = replace(moments, scatter=covariance * (moments.count / inflation))
        return GaussianScorer.from_moments(moments, rows, columns, inflation=inflation), moments

    # Start from medians, because a cluster of anomalies masks itself in the mean and covariance.
    scale = np.where(min_variances > 0, np.sqrt(min_variances), np.median(np.abs(offsets), axis=0))
    squared_distances = np.sum((offsets / np.where(scale > 0, scale, 1)) ** 2, axis=1)
    support = np.zeros(n_sampled, bool)
    for _ in range(_MAX_CONCENTRATION_STEPS):
        previous_support = support
        support = squared_distances <= _compute_trim_cutoff(squared_distances, rank)
        if (previous_support == support).all():
            break
        support_rows = sample[support]
        support_moments = compute_gaussian_moments(
            MatrixPartition(support_rows, requested_device="cpu"), full
        )
        scorer, moments = fit_support(support_moments, n_sampled, support_rows)
        squared_distances = _compute_sample_distances(scorer, sample)
    if untrimmed.count > n_sampled:
        cutoff = _compute_trim_cutoff(squared_distances, rank)
        summarize = partial(_compute_support_moments, scorer, cutoff)
        support_moments = dataset.reduce(summarize, Moments.merge)
        scorer, moments = fit_support(support_moments, untrimmed.count, support_rows)
        squared_distances = _compute_sample_distances(scorer, sample)
    return replace(scorer, cutoff=_compute_trim_cutoff(squared_distances, rank)), moments


def _compute_trim_cutoff(squared_distances: np.ndarray, rank: int) -> float:
    """Return a value just above the distance at `rank`, so that rounding cannot split a tie."""
    return float(np.partition(squared_distances, rank)[rank]) * (1 + 1e-9) + 1e-9


def _compute_sample_distances(scorer: GaussianScorer, rows: np.ndarray) -> np.ndarray:
    """Return the squared Mahalanobis distances of host rows, computed in batches."""
    return 2 * (
        score_partition(scorer, MatrixPartition(rows, requested_device="cpu")) - scorer.offset
    )


def _compute_support_moments(
    scorer: GaussianScorer, cutoff: float, partition: MatrixPartition
) -> Moments:
    """Return the moments of the rows whose squared distance is at most `cutoff`."""
    full = scorer.is_full
    empty = Moments.empty(partition.n_columns, full)

    def summarize_batch(rows: Array) -> Moments:
        rows = rows[scorer.compute_squared_distances(rows) <= cutoff]
        return Moments.from_batch_on_device(rows, full) if rows.shape[0] else empty

    cost = estimate_moments_cost(partition.n_columns, full)
    return partition.reduce_batches(summarize_batch, Moments.merge, empty, cost).to_host()

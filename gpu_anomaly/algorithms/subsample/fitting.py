"""Fitting of the ranking scorer to a sample of a table that contains anomalies."""

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.gaussian.scorer import compute_gaussian_moments
from gpu_anomaly.algorithms.gaussian.trimming import fit_trimmed_gaussian
from gpu_anomaly.algorithms.mixture.fitting import (
    compute_max_auto_components,
    fit_approximate_mixture,
)
from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.algorithms.subsample.distances import SubsampleDistanceScorer
from gpu_anomaly.algorithms.subsample.scorer import DensityModels, MixtureResiduals, RankingScorer
from gpu_anomaly.algorithms.tail_probability import fit_distance_tail, fit_residual_tails
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset, build_array_dataset
from gpu_anomaly.execution.sampling import NormalRowIndex
from gpu_anomaly.execution.threads import limit_blas_if_small
from gpu_anomaly.stats.outliers import fit_outlier_fences
from gpu_anomaly.stats.sampling import compute_threshold_sample_size
from gpu_anomaly.stats.site_selection import find_unique_rows
from gpu_anomaly.utils.devices import CPU

_MAX_RANKING_COMPONENTS = 8
_BASE_ROWS_PER_COMPONENT = 20
_EXTRA_ROWS_PER_SCORED_COLUMN = 5  # per component
_MIN_ROWS_PER_COLUMN = 3  # with fewer, a residual shows only whether its row was in the fit
_MAX_DENSITY_FIT_ROWS = 8192
_DISTANCE_INLIER_FRACTION = 0.9  # of the rows, selected by distance
_RESIDUAL_INLIER_FRACTION = 0.95  # of the remaining rows, selected by largest residual
_RANKING_TRIM = 0.25
_QUANTILE_TIE_RTOL = 1e-6
_QUANTILE_TIE_ATOL = 1e-9
_ALL_CONSTANT_THRESHOLD = 0.1  # minimum threshold if all columns are constant and all scores are 0


def fit_ranking(dataset: PartitionedDataset[MatrixPartition], rate: float, seed: int) -> FitResult:
    """Fit the ranking in two passes: one counts the rows, and one samples them.

    The row order affects only which rows are sampled.

    Parameters
    ----------
    dataset : PartitionedDataset
        Rows to rank.
    rate : float
        Target false alarm rate.
    seed : int
        Random seed.

    Returns
    -------
    FitResult
    """
    columns = dataset.columns
    rng = np.random.default_rng(seed)
    positions = NormalRowIndex.from_dataset(dataset)
    sample = positions.take_rows(
        dataset, positions.sample_indices(compute_threshold_sample_size(rate, columns.count), seed)
    )
    sample = sample[rng.permutation(np.repeat(*find_unique_rows(sample)))]
    distance_scorer = SubsampleDistanceScorer.from_rows(sample, columns, rng)
    with limit_blas_if_small(columns.count):
        rows = sample[:_MAX_DENSITY_FIT_ROWS]
        scorer = _fit_ranking_scorer(distance_scorer, rows, columns) or distance_scorer
    min_threshold = _ALL_CONSTANT_THRESHOLD if distance_scorer.constant.all() else -np.inf
    return FitResult(
        scorer,
        score_partition_loo(scorer, MatrixPartition(sample, requested_device="cpu")),
        min_threshold=min_threshold,
    )


def _fit_ranking_scorer(
    distance_scorer: SubsampleDistanceScorer, rows: np.ndarray, columns: ColumnInfo
) -> RankingScorer | None:
    """Add residual and density models, fitted to the most typical rows, to `distance_scorer`.

    Return None if no column qualifies for a residual score, or if there are too few rows.
    """
    n_rows, n_columns = rows.shape
    is_numeric = ~distance_scorer.unit
    is_varying_numeric = is_numeric & ~distance_scorer.constant
    residual_mask = is_varying_numeric & (np.mean(rows != distance_scorer.shift, axis=0) > 0.5)
    min_rows = max(_MIN_ROWS_PER_COLUMN * np.sum(is_numeric), n_columns)
    if not residual_mask.any() or n_rows < min_rows:
        return None
    distances = score_partition_loo(distance_scorer, MatrixPartition(rows, requested_device="cpu"))
    # A row that violates a relation can have a small distance, so also filter by the residuals
    # under a single Gaussian.
    candidates = rows[_select_lowest_fraction(distances, _DISTANCE_INLIER_FRACTION)]
    gaussian = fit_approximate_mixture(candidates, 1, columns)
    max_residuals = _compute_squared_residuals(candidates, gaussian, residual_mask).max(axis=1)
    inliers = candidates[_select_lowest_fraction(max_residuals, _RESIDUAL_INLIER_FRACTION)]
    n_scored = int(residual_mask.sum())
    rows_per_component = _BASE_ROWS_PER_COMPONENT + _EXTRA_ROWS_PER_SCORED_COLUMN * n_scored
    n_components = min(
        _MAX_RANKING_COMPONENTS,
        n_rows // rows_per_component,
        compute_max_auto_components(n_columns),
    )
    mixture = fit_approximate_mixture(inliers, max(n_components, 1), columns)
    squared_residuals = _compute_squared_residuals(rows, mixture, residual_mask)
    tails = np.ones((2, n_columns))
    tails[:, residual_mask] = fit_residual_tails(squared_residuals)
    # A Gaussian density is a poor model of numeric columns that mostly have a single value.
    is_mostly_continuous = 2 * n_scored > np.sum(is_varying_numeric)
    return RankingScorer(
        shift=distance_scorer.shift,
        scale=distance_scorer.scale,
        constant=distance_scorer.constant,
        distance_scorer=distance_scorer,
        mixture=mixture,
        residual_mask=residual_mask & ~mixture.constant,
        distance_tail=fit_distance_tail(distances),
        residual_tails=tails,
        densities=_fit_density_models(rows, mixture, columns) if is_mostly_continuous else None,
    )


def _fit_density_models(
    rows: np.ndarray, mixture: MixtureScorer, columns: ColumnInfo
) -> DensityModels:
    inliers = rows[~fit_outlier_fences(rows, 0, columns.prescaled_mask).flag_rows(rows)]
    moments = compute_gaussian_moments(MatrixPartition(inliers, requested_device="cpu"), full=True)
    gaussian, _ = fit_trimmed_gaussian(
        build_array_dataset(inliers, columns), moments, inliers, _RANKING_TRIM
    )
    partition = MatrixPartition(rows, requested_device="cpu")
    return DensityModels(
        gaussian=gaussian,
        gaussian_tail=fit_distance_tail(score_partition(gaussian, partition) - gaussian.offset),
        mixture_tail=fit_distance_tail(score_partition(mixture, partition) - mixture.offsets.min()),
    )


def _compute_squared_residuals(
    rows: np.ndarray, mixture: MixtureScorer, column_mask: np.ndarray
) -> np.ndarray:
    """Return the squared residuals of the `column_mask` columns, computed in batches."""
    residuals = MixtureResiduals(mixture, np.flatnonzero(column_mask), CPU)

    def write_batch(batch: np.ndarray, out: np.ndarray) -> None:
        out[...] = residuals.compute_squared_residuals(batch)

    n_components, n_columns = mixture.centers.shape
    scratch = mixture.cost.scratch_bytes + 8 * (n_components + 4) * n_columns
    cost = RowCost(mixture.cost.cpu_ns + 10 * n_columns, scratch)
    output = OutputSpec(np.float64, (int(column_mask.sum()),))
    return MatrixPartition(rows, requested_device="cpu").map_batches(
        write_batch, np.float64, output, cost
    )


def _select_lowest_fraction(values: np.ndarray, fraction: float) -> np.ndarray:
    """Return the indices of the lowest `fraction` of `values`, including ties within rounding."""
    quantile = np.quantile(values, fraction, method="lower")
    return np.flatnonzero(values <= quantile * (1 + _QUANTILE_TIE_RTOL) + _QUANTILE_TIE_ATOL)

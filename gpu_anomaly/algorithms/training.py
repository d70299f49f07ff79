"""Steps that fits share: removing outliers from the training rows, and computing moments."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.execution.sampling import collect_training_rows
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.stats.outliers import OutlierFences, fit_outlier_fences
from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import describe_column, is_float32, require_finite
from gpu_anomaly.utils.warnings import warn

_MAX_REPORTED_OUTLIER_COLUMNS = 5


def compute_partition_moments(partition: MatrixPartition, full: bool) -> Moments:
    """Return host moments of the normal rows, with covariances if `full` and else variances."""
    n_columns = partition.n_columns
    dtype = np.float32 if is_float32(partition.rows) else np.float64
    compute = partial(_compute_batch_moments, full=full)
    initial = Moments.empty(n_columns, full)
    cost = estimate_moments_cost(n_columns, full)
    return partition.reduce_batches(
        compute, Moments.merge, initial, cost, dtype, function_checks_finite=True
    ).to_host()


def _compute_batch_moments(rows: Array, full: bool) -> Moments:
    moments = Moments.from_batch_on_device(rows, full)
    xp = get_device(rows).xp
    if not xp.all(xp.isfinite(moments.mean)):  # caused by non-finite input, or by overflow
        require_finite(rows)
    return moments


def estimate_moments_cost(n_columns: int, full: bool) -> RowCost:
    """Estimate the per-row cost of `compute_partition_moments`, to select a batch size."""
    # A batch needs enough rows that its matrix product dominates the merge of two covariances.
    min_rows = min(4 * n_columns, 4096) * full
    return RowCost(2 + n_columns * (0.3 + n_columns / 70 * full), 4 * n_columns, min_rows=min_rows)


def load_inlier_rows(dataset: PartitionedDataset[MatrixPartition], seed: int) -> np.ndarray:
    """Return the result of `collect_training_rows` without the outlier rows, in the original
    order."""
    rows, n_total = collect_training_rows(dataset, seed)
    return drop_outlier_rows(rows, dataset.columns, n_total)[0]


def drop_outlier_rows(
    sample: np.ndarray, columns: ColumnInfo, n_total: int = 0
) -> tuple[np.ndarray, OutlierFences]:
    """Drop the rows that contain an outlier, with a warning if there are any.

    Parameters
    ----------
    sample : ndarray of shape (n_rows, n_columns)
        Uniform sample of the training rows.
    columns : ColumnInfo
        Description of the columns.
    n_total : int, default=0
        Row count of the sampled table. 0 means that `sample` is the whole table.

    Returns
    -------
    inliers : ndarray of shape (n_inliers, n_columns)
        Remaining rows of `sample`.
    fences : OutlierFences
        Fences to apply to the rows outside the sample.
    """
    outlier_fences = fit_outlier_fences(sample, n_total, columns.prescaled_mask)
    if not outlier_fences.has_outliers.any():
        return sample, outlier_fences
    is_outlier = outlier_fences.flag_rows(sample)
    total_text = f"{len(sample):,} sampled" if n_total > len(sample) else f"{len(sample):,}"
    warn_about_outliers(int(is_outlier.sum()), total_text, outlier_fences.has_outliers, columns)
    return sample[~is_outlier], outlier_fences


def warn_about_outliers(
    n_outliers: int, total_text: str, column_mask: np.ndarray, columns: ColumnInfo
) -> None:
    """Warn that `n_outliers` rows were dropped for their values in the `column_mask` columns."""
    names = [describe_column(int(index), columns.names) for index in np.flatnonzero(column_mask)]
    if (n_omitted := len(names) - _MAX_REPORTED_OUTLIER_COLUMNS) > 0:
        names[_MAX_REPORTED_OUTLIER_COLUMNS:] = [f"{n_omitted:,} more"]
    location = f" in {', '.join(names)}" if names else ""
    warn(
        f"{n_outliers:,} of {total_text} training rows contain extreme outliers{location}. "
        "They were excluded from the fit, and similar rows will be flagged."
    )


def mask_outlier_rows(
    dataset: PartitionedDataset[MatrixPartition], outlier_fences: OutlierFences
) -> PartitionedDataset[MatrixPartition]:
    """Return `dataset` with the outlier rows removed from each partition's `normal` mask."""
    return dataset.convert_partitions(
        partial(_mask_partition_outliers, outlier_fences), dataset.columns
    )


def _mask_partition_outliers(
    outlier_fences: OutlierFences, partition: MatrixPartition
) -> MatrixPartition:
    def flag_batch(rows: Array, out: Array) -> None:
        require_finite(rows)
        out[...] = outlier_fences.flag_rows(rows)

    cost = RowCost(2 * partition.n_columns, 24 * partition.n_columns)
    is_inlier = ~to_host(partition.map_batches(flag_batch, np.float64, OutputSpec(np.bool_), cost))
    if is_inlier.all():
        return partition
    normal = is_inlier if partition.normal_mask is None else is_inlier & partition.normal_mask
    return replace(partition, normal_mask=normal)

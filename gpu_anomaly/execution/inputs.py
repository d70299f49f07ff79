"""Open a user's matrix, with its labels or partial reviews, as a partitioned dataset."""

from collections.abc import Callable
from functools import partial
from math import isnan
from typing import NamedTuple

import numpy as np

from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.cluster import require_device
from gpu_anomaly.execution.dask import DaskDataset, compute_dask_values, map_frame_partitions
from gpu_anomaly.execution.dataset import ColumnInfo, InMemoryDataset, Partition, PartitionedDataset
from gpu_anomaly.utils import validation
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.typing import Array, LabelsLike, NativeFrame, TableLike
from gpu_anomaly.utils.validation import (
    ColumnNames,
    check_dtype,
    check_shape,
    compute_normal_mask,
    flatten_labels,
    get_column_names,
    is_dask,
    is_float32,
    select_frame_dtype,
    to_label_vector,
    to_numeric_matrix,
)


def open_matrix_dataset(
    X: Array | NativeFrame, y: LabelsLike = None, device: str = "auto", allow_columnar: bool = False
) -> PartitionedDataset[MatrixPartition]:
    """Validate the shapes and dtypes of `X` and `y`, and return them as a dataset.

    Values are validated later, as they are read. With `allow_columnar`, an in-memory frame with
    many rows is held as a `ColumnarArray`, without a copy.
    """
    if isinstance(X, PartitionedDataset):
        return X
    names = get_column_names(X)
    if not is_dask(X):
        (labels,) = compute_dask_values(y)
        partition = _build_matrix_partition(names, device, X, labels, None, 0, allow_columnar)
        columns = ColumnInfo(partition.n_columns, names, is_float32(partition.rows))
        return InMemoryDataset(partition=partition, columns=columns, device=device)
    require_device(device)
    if hasattr(X, "to_dask_array"):
        check_shape((float("nan"), *X._meta.shape[1:]), X)
        dtype = select_frame_dtype(X._meta)
        X = map_frame_partitions(
            X, partial(_convert_frame_partition, dtype=dtype), np.empty((0, X.shape[1]), dtype)
        )
    check_shape(X.shape)
    check_dtype(X.dtype)
    if isnan(X.shape[1]):
        raise ValueError("X has an unknown number of columns. Call X.compute_chunk_sizes() first.")
    columns = ColumnInfo(X.shape[1], names, is_float32(X))
    return DaskDataset.from_array(
        X, y, partial(_build_matrix_partition, names, device), columns, device
    )


def _convert_frame_partition(frame: NativeFrame, dtype: type) -> np.ndarray:
    """Convert one partition to the NumPy block that the Dask array declares, also from cuDF."""
    return to_host(to_numeric_matrix(frame)).astype(dtype, copy=False)


def _build_matrix_partition(
    names: ColumnNames,
    device: str,
    rows: Array,
    labels: LabelsLike,
    index: int | None,
    start: int | None,
    allow_columnar: bool = False,
) -> MatrixPartition:
    rows = to_numeric_matrix(rows, allow_columnar)
    normal_mask = compute_normal_mask(labels, rows.shape[0])
    return MatrixPartition(
        rows, names, device, normal_mask, index, shares_cores=index is not None, start=start
    )


class ReviewedDataset[P: Partition](NamedTuple):
    """Two views of a dataset whose rows are confirmed anomalies, labelled normal, or unlabelled.

    A partition has only a binary mask of normal rows, so three states need two views.
    """

    dataset: PartitionedDataset[P]
    """The view in which all rows except the confirmed anomalies are normal."""
    labelled_normal: PartitionedDataset[P] | None
    """The view in which only the rows labelled normal are normal. None if no label is missing."""


def open_reviewed_dataset[P: Partition](
    open_dataset: Callable[[TableLike, LabelsLike], PartitionedDataset[P]],
    X: TableLike,
    y: LabelsLike,
) -> ReviewedDataset[P]:
    """Open both views of `X`. In `y`, 1 is a confirmed anomaly, 0 normal, and NaN unlabelled."""
    if y is None:
        dataset, labelled_normal = (
            X.split_reviews() if isinstance(X, PartitionedDataset) else (X, None)
        )
        return ReviewedDataset(
            open_dataset(dataset, None),
            None if labelled_normal is None else open_dataset(labelled_normal, None),
        )
    is_confirmed = _fill_missing_labels(y, fill_value=False)
    is_confirmed_or_unlabelled = _fill_missing_labels(y, fill_value=True)
    if not is_dask(y) and np.array_equal(is_confirmed, is_confirmed_or_unlabelled):
        return ReviewedDataset(open_dataset(X, is_confirmed), None)
    return ReviewedDataset(
        open_dataset(X, is_confirmed), open_dataset(X, is_confirmed_or_unlabelled)
    )


def _fill_missing_labels(y: LabelsLike, fill_value: bool) -> Array:
    """Return `y` as host booleans, with `fill_value` for NaN. The result is lazy for Dask."""
    fill = partial(_fill_missing_block_labels, fill_value=fill_value)
    if not is_dask(y):
        return fill(y)
    if hasattr(y, "to_dask_array"):
        return map_frame_partitions(y, fill, np.empty(0, bool))
    return flatten_labels(y).map_blocks(fill, meta=np.empty(0, bool))


def _fill_missing_block_labels(y: LabelsLike, fill_value: bool) -> np.ndarray:
    labels = to_host(to_label_vector(y))
    is_missing = labels != labels
    filled = np.full(len(labels), fill_value)
    filled[~is_missing] = validation.to_boolean_labels(labels[~is_missing])
    return filled

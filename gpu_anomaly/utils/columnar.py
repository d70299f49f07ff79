"""A 2-D view of a dataframe's host columns, which is read in batches without a full copy."""

from collections.abc import Sequence
from types import EllipsisType

import numpy as np
from numpy.typing import DTypeLike

from gpu_anomaly.utils.typing import Array

type AxisIndex = int | slice | np.ndarray | EllipsisType
type ArrayKey = AxisIndex | tuple[AxisIndex, AxisIndex]


class ColumnarArray:
    """The subset of the 2-D array interface that batching needs. Indexing returns an ndarray.

    A column is a NumPy array, a Polars Series or an Arrow ChunkedArray.
    """

    ndim = 2

    def __init__(self, columns: Sequence[Array], dtype: DTypeLike) -> None:
        self.columns = columns
        self.dtype = np.dtype(dtype)
        self.shape = (len(columns[0]), len(columns))
        self.itemsize = self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: ArrayKey) -> np.ndarray:
        rows, column_index = key if isinstance(key, tuple) else (key, ...)
        if isinstance(rows, np.ndarray) and column_index is ...:
            return np.array(
                [column[rows] for column in self.slice_columns(slice(None))], self.dtype
            ).T
        if not isinstance(rows, slice) or rows.step:
            return np.asarray(self)[key]
        return np.array(self.slice_columns(rows), self.dtype).T[:, column_index]

    def slice_columns(self, row_slice: slice) -> list[np.ndarray]:
        """Slice each column. The result is a view, unless it has nulls or spans several chunks."""
        start, stop, _ = row_slice.indices(len(self))
        return [
            column[start:stop]
            if isinstance(column, np.ndarray)
            else column.slice(start, stop - start).to_numpy()
            for column in self.columns
        ]

    def has_contiguous_columns(self, dtype: DTypeLike) -> bool:
        """Return whether every column is a contiguous, aligned ndarray of `dtype`."""
        return all(
            isinstance(column, np.ndarray)
            and column.dtype == dtype
            and column.flags.contiguous
            and column.flags.aligned
            for column in self.columns
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def is_column_major(rows: Array) -> bool:
    """Return whether each column of `rows` is stored contiguously, as in a dataframe."""
    if isinstance(rows, np.ndarray):
        return rows.strides[0] == rows.itemsize and not rows.flags.c_contiguous
    return isinstance(rows, ColumnarArray)


def slice_columnar(rows: Array, row_slice: slice, dtype: DTypeLike) -> ColumnarArray:
    """Slice a column-major table into contiguous, aligned columns of `dtype`."""
    slices = rows.slice_columns(row_slice) if isinstance(rows, ColumnarArray) else rows[row_slice].T
    columns = (np.ascontiguousarray(values, dtype) for values in slices)
    return ColumnarArray(
        [column if column.flags.aligned else column.copy() for column in columns], dtype
    )

"""Read the columns of a cuDF frame as CuPy or Arrow arrays, without importing cuDF.

Every cuDF call in the package was checked against the source of cuDF 26.10, and
`tests/cudf_stub.py` implements exactly those calls. cuDF works on the current CUDA device.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from gpu_anomaly.utils.devices import get_gpu
from gpu_anomaly.utils.typing import Array, CudfSeries, NativeFrame

if TYPE_CHECKING:
    import pyarrow as pa


def is_cudf_frame(value: object) -> TypeGuard[NativeFrame]:
    """Return whether `value` is a cuDF DataFrame."""
    return hasattr(type(value), "to_cupy") and hasattr(type(value), "columns")


def is_numeric_series(series: CudfSeries) -> bool:
    """Return whether `series` holds booleans, integers or floats. A categorical does not."""
    return series.dtype.kind in "biuf"


def convert_to_floats(series: CudfSeries, dtype: DTypeLike) -> Array:
    """Return a numeric `series` as a CuPy array of float `dtype`, with NaN for each null.

    The result may be a view of `series`, so callers must not write to it.
    """
    if not len(series):  # an empty column may have no data buffer to export
        return get_gpu().empty((0,), dtype)
    # The cast comes first, because cuDF refuses to fill an integer column with NaN.
    return series.astype(np.dtype(dtype), copy=False).to_cupy(na_value=np.nan)


def convert_to_matrix(columns: Sequence[CudfSeries], row_count: int, dtype: DTypeLike) -> Array:
    """Copy numeric `columns` into a C-contiguous CuPy matrix of float `dtype`."""
    device = get_gpu()
    matrix = device.empty((row_count, len(columns)), dtype)
    with device.activate():
        for index, series in enumerate(columns):
            matrix[:, index] = convert_to_floats(series, dtype)
    return matrix


def convert_labels(series: CudfSeries) -> Array:
    """Return a series of labels as a CuPy array, or as a NumPy array if it is not numeric."""
    if not is_numeric_series(series):
        return np.array(convert_to_arrow(series).to_pylist(), object)
    if series.null_count or not len(series):
        return convert_to_floats(series, np.float64)
    # `to_cupy` passes the dtype to CuPy, which does not know the nullable dtypes of pandas.
    return series.astype(getattr(series.dtype, "numpy_dtype", series.dtype), copy=False).to_cupy()


def convert_to_integers(series: CudfSeries) -> Array:
    """Return a non-empty integer `series` as a CuPy array of int64, with 0 for each null."""
    filled = series.fillna(0) if series.null_count else series
    return filled.astype(np.dtype(np.int64), copy=False).to_cupy()


def convert_to_arrow(series: CudfSeries) -> "pa.Array":
    """Copy `series` to the host as an Arrow array."""
    if series.dtype.name == "category" and series.null_count == len(series):
        import pyarrow as pa

        # cuDF sizes the indices by the maximum code, which an all-null column does not have.
        indices = pa.nulls(len(series), pa.int8())
        return pa.DictionaryArray.from_arrays(indices, series.dtype.categories.to_arrow())
    return series.to_arrow()

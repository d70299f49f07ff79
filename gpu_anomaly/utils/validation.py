"""Validate and convert input arrays and labels."""

import sys
from collections.abc import Sequence
from datetime import date, time, timedelta
from typing import TypeGuard

import numpy as np
from array_api_compat import is_array_api_obj

from gpu_anomaly.utils import cudf_frames
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import get_device, get_gpu, to_host
from gpu_anomaly.utils.interop import unwrap_array
from gpu_anomaly.utils.typing import Array, LabelsLike, NativeFrame, TableLike

ColumnNames = tuple[str, ...] | None

DEFAULT_COLUMN_PREFIX = "column_"
"""An unnamed column is named by this prefix and its index."""

_MIN_COLUMNAR_ROWS = 20_000  # With fewer rows, one copy is faster than extracting each column.


class NonFiniteError(ValueError):
    """A value is NaN or infinite. Kernels raise it with no message; the caller locates the cell."""


def is_dask(value: object) -> TypeGuard[Array]:
    return hasattr(type(value), "__dask_graph__")


def is_pandas_like(value: object) -> TypeGuard[NativeFrame]:
    """Return whether `value` is a pandas, Dask or cuDF frame.

    The column names of these frames need not be unique, or strings.
    """
    return hasattr(value, "iloc") and hasattr(value, "columns")


def to_narwhals_frame(X: TableLike) -> NativeFrame:
    """Wrap `X` in a Narwhals frame, which is lazy if `X` is. Return None if `X` is not a frame."""
    if not hasattr(type(X), "columns"):
        return None
    import narwhals as nw

    if hasattr(X, "to_struct_array") and not hasattr(X, "to_batches"):  # Arrow's RecordBatch
        X = sys.modules["pyarrow"].table(X)
    frame = nw.from_native(X, pass_through=True)
    if frame is X and not isinstance(X, nw.DataFrame | nw.LazyFrame):
        return None
    return frame


def collect_frame(frame: NativeFrame) -> NativeFrame:
    """Return a Narwhals `frame` in memory, computing it if it is lazy."""
    return frame.collect() if hasattr(frame, "collect") else frame


def _is_device_array(value: object) -> bool:
    """Return whether `value` is an array of a library other than NumPy, possibly on a GPU."""
    if isinstance(value, np.ndarray | np.generic):
        return False
    return hasattr(value, "__array_namespace__") or hasattr(value, "__cuda_array_interface__")


def _to_device_array(value: object) -> Array:
    """Return `value` as an array API array.

    An array that has only `__cuda_array_interface__`, such as Numba's, becomes a CuPy view.
    """
    if is_array_api_obj(value):
        return value
    return get_gpu().cupy.asarray(value)


def get_column_names(X: TableLike) -> ColumnNames:
    """Return the column names of `X` as strings, or None if it is not a frame."""
    if is_pandas_like(X):
        return tuple(map(str, X.columns))
    frame = to_narwhals_frame(X)
    return None if frame is None else tuple(frame.collect_schema().names())


def describe_column(index: int, names: ColumnNames) -> str:
    """Return a column's index, and its name if known, for an error message."""
    return f"column {index}" + (f" ({names[index]!r})" if names else "")


def select_frame_dtype(frame: NativeFrame) -> type:
    """Return the dtype in which a pandas or Dask `frame` is scored.

    Raises ValueError if a column is not numeric.
    """
    dtypes = list(zip(frame.columns, frame.dtypes, strict=True))
    # Object columns may mix numbers with None or pd.NA, so their cells are checked individually.
    non_numeric = [
        f"{name!r} ({dtype})"
        for name, dtype in dtypes
        if dtype.kind not in "biuf" and dtype != np.dtype(object)
    ]
    _reject_non_numeric_columns(non_numeric)
    all_float32 = all(dtype.kind == "f" and dtype.itemsize == 4 for _, dtype in dtypes)
    return np.float32 if all_float32 else np.float64


def _reject_non_numeric_columns(descriptions: list[str]) -> None:
    if descriptions:
        raise ValueError(
            f"X has columns that are not numeric: {', '.join(descriptions)}. "
            "Drop them, or use TableDetector."
        )


def _convert_narwhals_frame(frame: NativeFrame, allow_columnar: bool) -> Array:
    import narwhals as nw

    schema = frame.collect_schema()
    non_numeric = [
        f"{name!r} ({dtype})"
        for name, dtype in schema.items()
        if not (dtype.is_numeric() or dtype == nw.Boolean)
    ]
    _reject_non_numeric_columns(non_numeric)
    all_float32 = all(dtype == nw.Float32 for dtype in schema.values())
    target_dtype = nw.Float32 if all_float32 else nw.Float64
    frame = collect_frame(frame)
    is_sliceable = frame.implementation.is_polars() or frame.implementation.is_pyarrow()
    if allow_columnar and is_sliceable and len(frame) >= _MIN_COLUMNAR_ROWS and schema:
        cast_per_batch = (target_dtype, nw.Int64, nw.Int32, nw.Float32)
        columns = [
            (column if column.dtype in cast_per_batch else column.cast(target_dtype)).to_native()
            for column in frame.iter_columns()
        ]
        return ColumnarArray(columns, np.float32 if all_float32 else np.float64)
    return frame.select(nw.all().cast(target_dtype)).to_numpy()


def _convert_pandas_frame(frame: NativeFrame, allow_columnar: bool) -> Array:
    dtype = select_frame_dtype(frame)
    if any(column_dtype == np.dtype(object) for column_dtype in frame.dtypes):
        return _convert_object_array(frame.to_numpy(dtype=object), get_column_names(frame))
    if allow_columnar and len(frame) >= _MIN_COLUMNAR_ROWS and frame.shape[1]:
        columns = [
            series.to_numpy()
            if isinstance(series.dtype, np.dtype)
            else series.to_numpy(dtype, na_value=np.nan)
            for _, series in frame.items()
        ]
        if columns[0].flags.c_contiguous:  # otherwise the frame wraps a row-major array
            return ColumnarArray(columns, dtype)
    if all(isinstance(column_dtype, np.dtype) for column_dtype in frame.dtypes):
        return frame.to_numpy(dtype=dtype)
    return frame.to_numpy(dtype=dtype, na_value=np.nan)


def _convert_cudf_frame(frame: NativeFrame) -> Array:
    """Copy a cuDF frame into a CuPy matrix, with NaN for each null. Text columns are rejected."""
    columns = dict(frame.items())
    non_numeric = [
        f"{name!r} ({series.dtype})"
        for name, series in columns.items()
        if not cudf_frames.is_numeric_series(series)
    ]
    _reject_non_numeric_columns(non_numeric)
    all_float32 = all(c.dtype.kind == "f" and c.dtype.itemsize == 4 for c in columns.values())
    dtype = np.float32 if all_float32 else np.float64
    return cudf_frames.convert_to_matrix(list(columns.values()), len(frame), dtype)


def to_numeric_matrix(X: TableLike, allow_columnar: bool = False) -> Array:
    """Convert an in-memory table to a real 2-D array on the same device, with NaN for nulls.

    With `allow_columnar`, a frame with many rows is returned as a `ColumnarArray`, without a copy.
    """
    original = X
    if type(X) is not np.ndarray:
        X = _convert_to_array(unwrap_array(X), allow_columnar)
    check_shape(X.shape, original)
    if isinstance(X, np.ndarray):
        if X.dtype.kind == "O":
            return _convert_object_array(X, None)
        check_dtype(X.dtype)
    elif get_device(X).xp.isdtype(X.dtype, "complex floating"):
        check_dtype(np.dtype(complex))
    return X


def _convert_to_array(X: TableLike, allow_columnar: bool) -> Array:
    if hasattr(X, "toarray"):
        raise TypeError("X is a sparse matrix, which is not supported. Pass X.toarray().")
    if cudf_frames.is_cudf_frame(X):
        return _convert_cudf_frame(X)
    if is_pandas_like(X):
        return _convert_pandas_frame(X, allow_columnar)
    if (frame := to_narwhals_frame(X)) is not None:
        return _convert_narwhals_frame(frame, allow_columnar)
    if np.ma.is_masked(X):
        return np.ma.filled(np.ma.asarray(X).astype(np.float64), np.nan)
    if _is_device_array(X):
        return _to_device_array(X)
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError("X must be a table whose rows all have the same length.") from error
    return np.asarray(X, dtype=object) if array.dtype.kind in "US" else array


def _convert_object_array(cells: np.ndarray, names: ColumnNames) -> np.ndarray:
    """Convert a 2-D object array to float64, with NaN for nulls. Text and times are rejected."""
    import pandas as pd

    invalid_types = str | bytes | date | time | timedelta
    invalid = np.frompyfunc(lambda cell: isinstance(cell, invalid_types), 1, 1)(cells).astype(bool)
    if invalid.any():
        row, column = np.argwhere(invalid)[0]
        raise ValueError(
            f"X is not numeric: it has {cells[row, column]!r} "
            f"at row {row}, {describe_column(column, names)}."
        )
    return np.where(pd.isna(cells), np.nan, cells).astype(np.float64)


def check_shape(shape: Sequence[float], X: object = None) -> None:
    """Raise ValueError unless `shape` is 2-D with at least one column.

    `X` only selects the advice in the message.
    """
    if len(shape) != 2:
        advice = (
            "Pass X.to_frame() for one column."
            if hasattr(X, "to_frame")
            else "Reshape your data with np.reshape(X, (-1, 1)) for one column, "
            "or np.reshape(X, (1, -1)) for one row."
        )
        raise ValueError(f"X must be 2-D (rows by columns), got shape {tuple(shape)}. {advice}")
    if shape[1] == 0:
        raise ValueError(
            f"X has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required."
        )


def check_dtype(dtype: np.dtype) -> None:
    """Raise ValueError unless `dtype` is boolean, integer, floating point or object."""
    if dtype.kind == "c":
        raise ValueError("Complex data not supported: X must hold real numbers.")
    if dtype.kind not in "biufO":
        raise ValueError(f"X is not numeric: its dtype is {dtype}.")


def is_float32(rows: Array) -> bool:
    if isinstance(rows.dtype, np.dtype):
        return rows.dtype.kind == "f" and rows.dtype.itemsize == 4
    return bool(rows.dtype == get_device(rows).xp.float32)


def get_float_dtype(rows: Array) -> type:
    """Return `np.float32` for float32 `rows` of any array library, and otherwise `np.float64`."""
    return np.float32 if is_float32(rows) else np.float64


def check_column_names(actual: ColumnNames, expected: ColumnNames) -> None:
    """Raise ValueError if both tuples of column names are known and differ, even in order."""
    if actual is None or expected is None or actual == expected:
        return
    missing = set(expected) - set(actual)
    unexpected = set(actual) - set(expected)
    problems = []
    if missing:
        problems.append(f"missing {[name for name in expected if name in missing]}")
    if unexpected:
        problems.append(f"unexpected {[name for name in actual if name in unexpected]}")
    detail = ", ".join(problems) or f"their order is {list(actual)}, but must be {list(expected)}"
    raise ValueError(f"The columns of X differ from those seen during fit: {detail}.")


def require_finite(rows: Array) -> None:
    """Raise `NonFiniteError` if `rows` contains NaN or infinity. This synchronizes a GPU."""
    xp = get_device(rows).xp
    if not xp.all(xp.isfinite(rows)):
        raise NonFiniteError


def to_label_vector(y: Array, name: str = "y") -> Array:
    """Convert in-memory labels to a 1-D array on the same device, with NaN for missing labels.

    `name` is the parameter name to use in error messages.
    """
    y = unwrap_array(y)
    if np.ma.is_masked(y):
        y = np.ma.filled(np.ma.array(y, dtype=object), np.nan)
    if cudf_frames.is_cudf_frame(y):
        y = _convert_cudf_frame(y)
    elif hasattr(y, "to_cupy"):  # a cuDF Series, which does not implement the array API
        y = cudf_frames.convert_labels(y)
    labels = _to_device_array(y) if _is_device_array(y) else np.asarray(y)
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "O":
        import pandas as pd

        labels = np.where(pd.isna(labels), np.nan, labels)
    return flatten_labels(labels, name)


def flatten_labels(labels: Array, name: str = "y") -> Array:
    """Return eager or lazy `labels` of shape (n_rows,) or (n_rows, 1) as a 1-D array."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"{name} must hold one label per row, got shape {labels.shape}.")
    return labels


def to_boolean_labels(y: LabelsLike, name: str = "y") -> Array:
    """Convert in-memory labels to a boolean array on the same device. True marks an anomaly."""
    if np.ma.is_masked(y):
        raise ValueError(f"{name} must not contain masked labels.")
    y = to_label_vector(y, name)
    device = get_device(y)
    with device.activate():
        if y.dtype == device.xp.bool:
            return y
        is_anomaly = y == 1
        if not device.xp.all(is_anomaly | (y == 0)):
            distinct = list(dict.fromkeys(map(repr, to_host(y).tolist())))
            raise ValueError(
                f"{name} must hold booleans or 0/1 labels, with 1 for an anomaly, got "
                f"{', '.join(distinct[:5])}. Convert it, as in `{name} == anomaly_label`."
            )
        return is_anomaly


def compute_normal_mask(y: LabelsLike, n_rows: int) -> np.ndarray | None:
    """Return a host mask of the rows that in-memory `y` labels as normal, or None if `y` is."""
    if y is None:
        return None
    is_anomaly = to_host(to_boolean_labels(y))
    check_same_length(n_rows, len(is_anomaly))
    return ~is_anomaly


def check_same_length(n_rows: int, n_labels: int) -> None:
    if n_rows != n_labels:
        raise ValueError(f"Expected one label per row, got {n_rows} rows but {n_labels} labels.")

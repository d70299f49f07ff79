"""A strict stand-in for cuDF, over real or emulated CuPy.

It has only the members that the package uses, each checked against the source of cuDF 26.10, and
it raises where cuDF does. Columns are stored in Arrow, and `to_cupy` and `factorize` return arrays
on the current GPU. As in cuDF, there is no `set_axis` and no implicit conversion to NumPy.
"""

from collections.abc import Hashable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.utils.devices import get_gpu
from gpu_anomaly.utils.typing import Array

downloads: list[tuple[pa.DataType, int]] = []
"""The type and length of each column that `to_arrow` copied to the host."""


class _Column:
    """The members that `Series` and `Index` share."""

    def __init__(self, values: pa.Array, name: Hashable = None) -> None:
        self._values = values
        self.name = name

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} object is not iterable")

    @property
    def dtype(self) -> Any:
        """Return a NumPy dtype, or a stand-in for one of cuDF's extension dtypes."""
        arrow_type = self._values.type
        if pa.types.is_dictionary(arrow_type):
            categories = Index(self._values.dictionary)
            return SimpleNamespace(kind="O", name="category", categories=categories)
        if pa.types.is_list(arrow_type):
            return SimpleNamespace(kind="O", name="list")
        if pa.types.is_decimal(arrow_type):
            return SimpleNamespace(kind="O", name="decimal128")
        return pd.api.types.pandas_dtype(arrow_type.to_pandas_dtype())

    def to_arrow(self) -> pa.Array:
        """Copy the values to the host."""
        if self.dtype.name == "category" and 0 < len(self) == self._values.null_count:
            raise ValueError("cannot convert float NaN to integer")  # from the maximum code
        downloads.append((self._values.type, len(self)))
        return self._values


class Index(_Column):
    """Stands in for `cudf.Index`."""


class Series(_Column):
    """Stands in for `cudf.Series`."""

    @property
    def null_count(self) -> int:
        return self._values.null_count

    def astype(self, dtype: np.dtype, copy: bool | None = None) -> "Series":
        """Cast a numeric column. Nulls are kept."""
        assert self.dtype.kind in "biuf"
        return Series(self._values.cast(pa.from_numpy_dtype(dtype), safe=False), self.name)

    def fillna(self, value: float) -> "Series":
        """Replace nulls with `value`, which must fit the dtype."""
        if self.null_count and self.dtype.kind != "f" and value != value:
            raise TypeError(f"Cannot safely cast non-equivalent float to {self.dtype.name}")
        return Series(self._values.fill_null(value), self.name)

    def to_cupy(self, *, na_value: float | None = None) -> Array:
        """Return the values on the GPU. Stricter than cuDF, any null requires `na_value`."""
        if self.dtype.kind not in "biuf":
            raise NotImplementedError(f"CuPy does not support {self.dtype}")
        if not len(self):
            raise ValueError("__cuda_array_interface__ not supported for columns with no data")
        if self.null_count and na_value is None:
            raise ValueError("Column must have no nulls. Specify an appropriate 'na_value'.")
        filled = self.fillna(na_value) if self.null_count else self
        return get_gpu().put(filled._values.to_numpy(zero_copy_only=False))

    def take(self, indices: np.ndarray) -> "Series":
        """Gather the rows at host `indices`."""
        return Series(self._values.take(indices), self.name)

    def factorize(self) -> tuple[Array, Index]:
        """Return int64 codes on the GPU, with -1 for a null, and the distinct values."""
        assert self.dtype.name != "list"
        distinct_values = pc.unique(self._values.drop_null())
        values, value_set = self._values, distinct_values
        if self.dtype.name == "category":
            values, value_set = values.indices, value_set.indices
        codes = pc.index_in(values, value_set).fill_null(-1)
        return get_gpu().put(codes.to_numpy(), np.int64), Index(distinct_values)


class DataFrame:
    """Stands in for `cudf.DataFrame`."""

    ndim = 2
    __array__ = _Column.__array__

    def __init__(self, arrays: Mapping[Hashable, pa.Array], index: Index) -> None:
        assert all(len(array) == len(index) for array in arrays.values())
        self._arrays = dict(arrays)
        self.index = index

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._arrays)

    @property
    def columns(self) -> pd.Index:
        return pd.Index(list(self._arrays))

    @property
    def iloc(self) -> "_RowIndexer":
        return _RowIndexer(self)

    def items(self) -> Iterator[tuple[Hashable, Series]]:
        """Yield the name and the series of each column."""
        return ((name, Series(array, name)) for name, array in self._arrays.items())

    def rename(self, *, columns: Mapping[Hashable, Hashable]) -> "DataFrame":
        """Return a copy with `columns` renamed."""
        return DataFrame({columns.get(n, n): a for n, a in self._arrays.items()}, self.index)

    def assign(self, **columns: pa.Array | Index) -> "DataFrame":
        """Return a copy with `columns` added by position."""
        arrays = {n: c._values if isinstance(c, Index) else c for n, c in columns.items()}
        assert all(isinstance(array, pa.Array) for array in arrays.values())
        return DataFrame(self._arrays | arrays, self.index)

    def to_cupy(self) -> NoReturn:
        """Identify the type as cuDF's. The package converts each column separately."""
        raise AssertionError("DataFrame.to_cupy raises on the nulls of some dtypes")

    def to_pandas(self) -> pd.DataFrame:
        """Copy the frame to the host, for assertions."""
        frame = pd.DataFrame({name: array.to_pandas() for name, array in self._arrays.items()})
        return frame.set_axis(pd.Index(self.index._values.to_pandas(), name=self.index.name))


class _RowIndexer:
    """Stands in for `DataFrame.iloc`, for an array of row indices."""

    def __init__(self, frame: DataFrame) -> None:
        self._frame = frame

    def __getitem__(self, indices: np.ndarray) -> DataFrame:
        frame = self._frame
        index = Index(frame.index._values.take(indices), frame.index.name)
        return DataFrame({name: a.take(indices) for name, a in frame._arrays.items()}, index)


def from_pandas(data: pd.DataFrame | pd.Series) -> DataFrame | Series:
    """Convert a pandas frame or series. As in cuDF, NaN becomes null."""
    if isinstance(data, pd.Series):
        array = pa.array(data, from_pandas=True)
        is_chunked = isinstance(array, pa.ChunkedArray)
        return Series(array.combine_chunks() if is_chunked else array, data.name)
    arrays = {name: from_pandas(series)._values for name, series in data.items()}
    return DataFrame(arrays, Index(from_pandas(data.index.to_series())._values, data.index.name))

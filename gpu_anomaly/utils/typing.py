"""Type aliases for the values that pass between packages.

The array and frame libraries share no base class, and most are optional dependencies, so some
aliases are `Any`. They still document what a function accepts.
"""

from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type Array = Any
"""An array of any array API library, such as NumPy or CuPy, on any device."""

type TorchTensor = Any
"""A `torch.Tensor`. Only the `interop` module handles one."""

type JaxArray = Any
"""A `jax.Array`. Only the `interop` module handles one."""

type Namespace = ModuleType
"""An array API namespace. Variables of this type are named `xp`."""

type DType = Any
"""A dtype of one `Namespace`. NumPy dtypes are annotated as `numpy.typing.DTypeLike`."""

type FloatType = type[np.floating]
"""`np.float32` or `np.float64`: the working precision of a kernel."""

type NativeFrame = Any
"""A frame of the user's library: pandas, Polars, Arrow, cuDF or Dask."""

type CudfSeries = Any
"""One column of a cuDF frame."""

type DaskArray = Any
"""A lazy array. Each block is an `Array` or one partition of a frame."""

type Delayed = Any
"""An uncomputed task of a Dask graph."""

type Record = Mapping[str, object]
"""One row, as a mapping from column name to value."""

type TableLike = NativeFrame | Array | Record | Sequence[Record]
"""Accepted types of `X`. The result of `read_table` is also accepted."""

type LabelsLike = ArrayLike | Array | None
"""Accepted types of `y`: an array, list or series with one label per row, or None."""

type ColumnSelection = Hashable | Sequence[Hashable] | None
"""One column name, a sequence of column names, or None."""

type FieldValues = dict[str, Any]
"""The field values of a saved object by name, as read from a model file's JSON and arrays."""

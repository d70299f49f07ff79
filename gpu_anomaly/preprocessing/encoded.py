"""Encoded batches, their feature layout, and the ordinal matrix that fits read.

The ordinal matrix has the numeric features first, then one column of codes per categorical
column. NaN marks a missing value. Its width does not depend on the number of levels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from gpu_anomaly.execution.batching import (
    MatrixPartition,
    OutputSpec,
    RowCost,
    concatenate_normal_masks,
)
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.preprocessing.time_order import LookbackBuffer
from gpu_anomaly.utils.devices import CPU, Device, get_device, to_host
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

NO_CODE = -1
"""In `codes`, a missing or unseen value. In `unseen_column` and `group_indices`, no index."""

MAX_SMALL_BATCH_ROWS = 8
"""Up to this many rows, processing them directly is faster than building columns and batches."""

_PER_ROW = {"per_row": True}
"""Field metadata for an array with one entry per row. An additional "fill_value" key gives the
value of every row when the field is None."""


@dataclass(frozen=True)
class EncodedBatch:
    """An encoded table, partition or batch. The first axis of every array has length n_rows."""

    numbers: Array
    """float32 or float64, shape (n_rows, n_numeric): finite, or NaN if missing. It may be a
    `ColumnarArray`."""
    codes: Array = field(metadata=_PER_ROW)
    """int32, shape (n_rows, n_categorical): each value's level index, or `NO_CODE`."""
    missing_counts: Array | None = field(default=None, metadata=_PER_ROW | {"fill_value": 0})
    """int32: the number of missing values in each row. None if no value is missing."""
    unseen_column: Array | None = field(default=None, metadata=_PER_ROW | {"fill_value": NO_CODE})
    """int32: the index of the first used column in which each row has a value that did not occur
    in training, or `NO_CODE`. None if no row has one."""
    group_indices: Array | None = field(default=None, metadata=_PER_ROW)
    """int32: each row's group index. None if the table has no groups."""
    keys: Array | None = field(default=None, metadata=_PER_ROW)
    """int64, shape (n_rows, n_keys): a key's hash, a timestamp's time of week, or `NO_KEY`."""
    time: Array | None = field(default=None, metadata=_PER_ROW)
    wall_clock: Array | None = field(default=None, metadata=_PER_ROW)
    """With `time`, set only for a log. Both are on the host, which sorts rows. See `LogBatch`."""
    lookback_buffer: LookbackBuffer | None = None
    """The rows of other partitions that precede those of this one."""
    n_metrics: int = 0
    """The number of metrics of a long-format log, whose `numbers` are (value, metric index)."""
    is_complete: bool = field(default=False, init=False)
    """Whether `numbers` is known to hold no NaN, and `codes` no `NO_CODE`. `replace` resets it."""

    # These fields have the same meaning as in `MatrixPartition`.
    requested_device: str = "auto"
    normal_mask: np.ndarray | None = None
    index: int | None = None
    shares_cores: bool = False
    start: int | None = 0

    def __len__(self) -> int:
        return self.numbers.shape[0]

    def mark_complete(self, is_complete: bool) -> "EncodedBatch":
        """Set `is_complete` on a batch that was just built, and return the batch."""
        object.__setattr__(self, "is_complete", is_complete)
        return self

    @property
    def n_normal(self) -> int:
        return self.matrix.n_normal

    @property
    def device(self) -> Device:
        return get_device(self.numbers)

    @property
    def matrix(self) -> MatrixPartition:
        """`numbers` as a `MatrixPartition`."""
        return self.to_matrix(self.numbers)

    def to_matrix(self, rows: Array, names: tuple[str, ...] | None = None) -> MatrixPartition:
        """Wrap `rows`, of shape (n_rows, n_columns), with this batch's partition metadata."""
        return MatrixPartition(
            rows,
            names,
            self.requested_device,
            self.normal_mask,
            self.index,
            self.shares_cores,
            self.start,
        )

    @property
    def auxiliary_arrays(self) -> dict[str, Array]:
        """The per-row arrays other than `numbers` that are not None, by field name."""
        return {
            name: array for name in _PER_ROW_FIELDS if (array := getattr(self, name)) is not None
        }

    def take(self, indices: np.ndarray) -> "EncodedBatch":
        """Copy the rows at `indices`, which is a host array."""
        device = self.device
        arrays = {
            name: get_device(array).take(array, indices)
            for name, array in self.auxiliary_arrays.items()
        }
        normal_mask = None if self.normal_mask is None else self.normal_mask[indices]
        numbers = device.take(self.numbers, indices)
        return replace(self, numbers=numbers, normal_mask=normal_mask, **arrays)

    def to_host(self) -> "EncodedBatch":
        """Return the batch with every array as a NumPy array."""
        arrays: dict[str, Array] = {
            name: to_host(array) for name, array in self.auxiliary_arrays.items()
        }
        return replace(self, numbers=np.asarray(to_host(self.numbers)), **arrays)

    @classmethod
    def concatenate(cls, batches: Sequence["EncodedBatch"]) -> "EncodedBatch":
        """Concatenate the rows of `batches`, which must be on one device."""
        device = batches[0].device

        def get_array(batch: EncodedBatch, name: str) -> Array:
            array = getattr(batch, name)
            if array is None:
                fill_value = _PER_ROW_FIELDS[name]["fill_value"]
                return device.put(np.full(len(batch), fill_value, np.int32))
            return array[: len(batch), ...]

        names = {"numbers"}.union(*(batch.auxiliary_arrays for batch in batches))
        with device.activate():
            arrays = {
                name: device.xp.concat([get_array(batch, name) for batch in batches])
                for name in names
            }
        normal_mask = concatenate_normal_masks(
            [(len(batch), batch.normal_mask) for batch in batches]
        )
        return cls(**arrays, requested_device=batches[0].requested_device, normal_mask=normal_mask)

    def map_batches(
        self,
        function: Callable[["EncodedBatch", Array], None],
        dtype: DTypeLike,
        output: OutputSpec,
        cost: RowCost,
        by_columns: bool = False,
    ) -> Array:
        """Call `function(batch, out)` on successive batches, and return the assembled output.

        The parameters are as for a `MatrixPartition`. Every array of a batch is C-contiguous and
        on the device that runs `function`.
        """
        source_device = self.device
        is_small = 0 < len(self) <= MAX_SMALL_BATCH_ROWS
        if source_device is CPU and is_small and self.requested_device in ("auto", "cpu"):
            return self._run_unbatched(function, dtype, output)
        arrays = self.auxiliary_arrays

        def run_batch(numbers: Array, out: Array, row_slice: slice) -> None:
            device = get_device(numbers)
            batch_arrays = {name: array[row_slice, ...] for name, array in arrays.items()}
            if device is not source_device:
                batch_arrays = {
                    name: device.put(to_host(array)) for name, array in batch_arrays.items()
                }
            function(EncodedBatch(numbers, **batch_arrays).mark_complete(self.is_complete), out)

        return self.matrix.map_batches_with_slices(run_batch, dtype, output, cost, by_columns)

    def _run_unbatched(
        self,
        function: Callable[["EncodedBatch", Array], None],
        dtype: DTypeLike,
        output: OutputSpec,
    ) -> np.ndarray:
        """Call `function` once. For a few host rows, batching would cost as much as scoring."""
        out = np.empty((len(self), *output.row_shape), output.dtype)
        numbers = np.ascontiguousarray(self.numbers, dtype)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            function(self if numbers is self.numbers else replace(self, numbers=numbers), out)
        return out


_PER_ROW_FIELDS = {f.name: f.metadata for f in fields(EncodedBatch) if "per_row" in f.metadata}


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureLayout(FrozenState):
    """The one-hot encoded features that a matrix algorithm receives.

    They are the numeric features and one indicator per level of each categorical column, in the
    order of the table's columns. Every array has shape (n_features,).
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "category_indices": ("int64", ("d",)),
        "prescaled_mask": ("bool", ("d",)),
        "missing_indicator_mask": ("bool", ("d",)),
    }

    category_indices: np.ndarray
    """For an indicator, the index of its categorical column. For a numeric feature, -1."""
    prescaled_mask: np.ndarray
    """The features that are already on their final scale, which no fit rescales."""
    missing_indicator_mask: np.ndarray
    """The indicators that represent a missing value."""

    def check_consistency(self) -> None:
        is_contiguous = all(
            (self.category_indices[indicators] == index).all()
            for index, indicators in enumerate(self.indicator_slices)
        )
        if not (self.level_counts.all() and is_contiguous):
            raise ValueError(
                "category_indices must give each categorical column one contiguous, non-empty "
                f"range of indicators, got {np.array2string(self.category_indices, threshold=20)}"
            )

    @cached_property
    def numeric_indices(self) -> np.ndarray:
        """The indices of the numeric features."""
        return np.flatnonzero(self.category_indices < 0)

    @cached_property
    def level_counts(self) -> np.ndarray:
        """The number of levels of each categorical column."""
        return np.bincount(self.category_indices[self.category_indices >= 0])

    @cached_property
    def indicator_slices(self) -> list[slice]:
        """For each categorical column, the slice of the features that holds its indicators."""
        starts = (
            int(np.argmax(self.category_indices == index))
            for index in range(len(self.level_counts))
        )
        return [
            slice(start, start + n_levels)
            for start, n_levels in zip(starts, self.level_counts.tolist(), strict=True)
        ]

    @property
    def n_inputs(self) -> int:
        """The total number of columns in the `numbers` and `codes` of an `EncodedBatch`."""
        return len(self.numeric_indices) + len(self.level_counts)

    def to_column_info(self, names: tuple[str, ...] | None = None) -> ColumnInfo:
        """Describe the features. `names` has one entry per feature."""
        prescaled_mask = self.prescaled_mask if self.prescaled_mask.any() else None
        return ColumnInfo(
            len(self.category_indices),
            names,
            prescaled_mask=prescaled_mask,
            missing_indicator_mask=self.missing_indicator_mask,
            category_indices=self.category_indices,
        )

    def expand_codes(self, batch: EncodedBatch) -> Array:
        """One-hot encode `batch` into shape (n_rows, n_features), on its device.

        `NO_CODE` becomes NaN in every indicator of its column.
        """
        numbers = batch.numbers[: len(batch), ...]
        if not len(self.level_counts):
            return numbers
        device = batch.device
        xp = device.xp
        with device.activate():
            features = xp.empty(
                (len(batch), len(self.category_indices)),
                dtype=numbers.dtype,
                device=device.xp_device,
            )
            for run in _find_consecutive_runs(self.numeric_indices):
                start = int(self.numeric_indices[run.start])
                features[:, start : start + run.stop - run.start] = numbers[:, run]
            for index, indicators in enumerate(self.indicator_slices):
                n_levels = indicators.stop - indicators.start
                one_hot = device.put(np.vstack([np.full(n_levels, np.nan), np.eye(n_levels)]))
                one_hot = xp.astype(one_hot, features.dtype)
                features[:, indicators] = xp.take(one_hot, batch.codes[:, index] - NO_CODE, axis=0)
        return features


def _find_consecutive_runs(indices: np.ndarray) -> list[slice]:
    """Return the maximal slices of the ascending `indices` in which values increase by one."""
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
    return list(map(slice, starts, [*starts[1:], len(indices)][: len(starts)]))


@dataclass(frozen=True)
class OrdinalMatrix:
    """Maps the columns of an ordinal matrix, called inputs, to one-hot encoded features."""

    layout: FeatureLayout
    features: ColumnInfo
    """Describes the one-hot encoded features."""
    is_table: bool = False
    """False for a plain matrix, whose column names must not affect how it is modelled."""

    @classmethod
    def from_layout(cls, layout: FeatureLayout, names: tuple[str, ...] | None = None) -> Self:
        """Describe a table. `names` has one entry per one-hot encoded feature."""
        return cls(layout, layout.to_column_info(names), is_table=True)

    @classmethod
    def from_numeric_columns(cls, columns: ColumnInfo) -> Self:
        """Describe a matrix without categorical columns, whose inputs are its features."""
        all_false = np.zeros(columns.count, bool)
        prescaled_mask = all_false if columns.prescaled_mask is None else columns.prescaled_mask
        layout = FeatureLayout(
            category_indices=np.full(columns.count, -1),
            prescaled_mask=prescaled_mask,
            missing_indicator_mask=all_false,
        )
        return cls(layout, columns)

    @property
    def n_numeric(self) -> int:
        return len(self.layout.numeric_indices)

    @property
    def level_counts(self) -> np.ndarray:
        """The number of levels of each categorical input."""
        return self.layout.level_counts

    @cached_property
    def input_indices(self) -> np.ndarray:
        """Shape (n_features,): the index of the input from which each feature is derived."""
        category_indices = self.layout.category_indices
        is_numeric = category_indices < 0
        return np.where(is_numeric, np.cumsum(is_numeric) - 1, self.n_numeric + category_indices)

    @cached_property
    def columns(self) -> ColumnInfo:
        """Describes the inputs. Codes are marked as prescaled, so none is treated as an outlier."""
        if not len(self.level_counts):
            return self.features
        first_features = np.unique(self.input_indices, return_index=True)[1]
        names = self.features.names and tuple(self.features.names[i] for i in first_features)
        return ColumnInfo(
            len(first_features), names, prescaled_mask=self.layout.prescaled_mask[first_features]
        )

    def select_inputs(self, input_indices: np.ndarray) -> "OrdinalMatrix":
        """Describe the submatrix of `input_indices`, which must be in ascending order."""
        if len(input_indices) == self.layout.n_inputs:
            return self
        feature_indices = np.flatnonzero(np.isin(self.input_indices, input_indices))
        names = self.features.names and tuple(self.features.names[i] for i in feature_indices)
        category_indices = self.layout.category_indices[feature_indices]
        is_indicator = category_indices >= 0
        renumbered = np.unique(category_indices[is_indicator], return_inverse=True)[1]
        category_indices[is_indicator] = renumbered
        layout = FeatureLayout(
            category_indices=category_indices,
            prescaled_mask=self.layout.prescaled_mask[feature_indices],
            missing_indicator_mask=self.layout.missing_indicator_mask[feature_indices],
        )
        return OrdinalMatrix.from_layout(layout, names)

    def pack_batch(self, batch: EncodedBatch) -> MatrixPartition:
        """Concatenate the numbers and codes of `batch` into shape (n_rows, n_inputs)."""
        device = batch.device
        xp = device.xp
        rows = batch.numbers[: len(batch), ...]
        if len(self.level_counts):
            with device.activate():
                codes = xp.where(batch.codes < 0, xp.nan, xp.astype(batch.codes, rows.dtype))
                rows = xp.concat([rows, codes], axis=1)
        return batch.to_matrix(rows, self.columns.names)

    def unpack_rows(self, rows: Array) -> EncodedBatch:
        """Split `rows`, of shape (n_rows, n_inputs), into numbers and int32 codes."""
        device = get_device(rows)
        xp = device.xp
        with device.activate():
            codes = rows[:, self.n_numeric :] if len(self.level_counts) else rows[:, :0]
            codes = device.cast(xp.where(xp.isnan(codes), float(NO_CODE), codes), np.int32)
        return EncodedBatch(rows[:, : self.n_numeric], codes, requested_device="cpu")

    def expand_codes(self, rows: Array) -> Array:
        """One-hot encode `rows`, from shape (n_rows, n_inputs) to (n_rows, n_features)."""
        return self.layout.expand_codes(self.unpack_rows(rows)) if len(self.level_counts) else rows

    def expand_dataset(
        self, dataset: PartitionedDataset[MatrixPartition]
    ) -> PartitionedDataset[MatrixPartition]:
        """One-hot encode `dataset`, for an algorithm that does not support categorical codes."""
        if not len(self.level_counts):
            return dataset
        return dataset.convert_partitions(self._expand_partition, self.features)

    def _expand_partition(self, partition: MatrixPartition) -> MatrixPartition:
        return replace(partition, rows=self.expand_codes(partition.rows), names=self.features.names)


def merge_columns(arrays: Sequence[Array], column_indices: Sequence[np.ndarray]) -> Array:
    """Concatenate `arrays` along axis 1, and sort the columns by their indices.

    `column_indices[i]` holds the ascending indices of the columns of `arrays[i]`.
    """
    if len(arrays) == 1:
        return arrays[0]
    device = get_device(arrays[0])
    order = device.put(np.argsort(np.concatenate(column_indices)))
    return device.xp.take(device.xp.concat(list(arrays), axis=1), order, axis=1)


def replace_columns(array: Array, column_indices: np.ndarray, values: Array) -> Array:
    """Return a copy of `array` whose columns `column_indices` are replaced by `values`."""
    device = get_device(array)
    xp = device.xp
    source_indices = np.arange(array.shape[1])
    source_indices[column_indices] = len(source_indices) + np.arange(len(column_indices))
    combined = xp.concat([array, xp.astype(values, array.dtype)], axis=1)
    return xp.take(combined, device.put(source_indices), axis=1)


def take_columns(rows: Array, column_indices: np.ndarray) -> Array:
    """Select the ascending `column_indices` of `rows`. Selecting every column makes no copy."""
    if len(column_indices) == rows.shape[1]:
        return rows
    device = get_device(rows)
    with device.activate():
        return device.xp.take(rows, device.put(column_indices), axis=1)

"""Raw batches backed by an array or by a sequence of mappings.

An array's values stay on their device, and float32 is preserved.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_anomaly.preprocessing.categories import to_levels
from gpu_anomaly.preprocessing.datetime_parsing import parse_time_scalar
from gpu_anomaly.preprocessing.frames import (
    ArrowBatch,
    CategoricalColumnLike,
    NumericColumnLike,
    RawBatch,
    convert_values_to_arrow,
    is_null,
    make_row_error,
)
from gpu_anomaly.preprocessing.hashing import hash_numbers
from gpu_anomaly.preprocessing.number_parsing import CellErrorFactory, NumberFormat
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.typing import Array, DType, Record, TableLike
from gpu_anomaly.utils.validation import is_float32

# Every number format with a decimal point parses these strings as `float` does.
_PLAIN_DECIMAL_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_NATIVE_NUMBER_TYPES = frozenset(
    {float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32}
)
_NATIVE_LEVEL_TYPES = _NATIVE_NUMBER_TYPES - {np.float32} | {str}


@dataclass(frozen=True)
class ArrayBatch(RawBatch):
    """A numeric array of shape (n_rows, n_columns) on any device."""

    rows: Array
    column_indices: dict[str, int]
    """Maps each column name to its index in `rows`."""
    positions: np.ndarray
    error_factory: CellErrorFactory = make_row_error
    anomaly_mask: np.ndarray | None = None
    index: int | None = None
    start: int | None = 0
    shares_cores: bool = False

    @property
    def device(self) -> Device:
        return get_device(self.rows)

    @property
    def float_dtype(self) -> DType:
        return self.device.get_dtype(np.float32 if is_float32(self.rows) else np.float64)

    def get_column(self, name: str) -> pa.Array:
        with self.device.activate():
            values = self.device.cast(self.rows[:, self.column_indices[name]], np.float64)
        return pa.array(self.device.get(values))

    def take(self, offsets: np.ndarray, *names: str) -> ArrowBatch:
        names = names or tuple(self.column_indices)
        with self.device.activate():
            rows = self._select_columns(self.device.take(self.rows, offsets), names)
        columns = np.ascontiguousarray(self.device.get(rows).T, np.float64)
        record_batch = pa.record_batch(list(map(pa.array, columns)), names)
        anomaly_mask = None if self.anomaly_mask is None else self.anomaly_mask[offsets]
        return ArrowBatch(record_batch, self.positions[offsets], self.error_factory, anomaly_mask)

    def parse_numbers(
        self, columns: Sequence[NumericColumnLike], missing: tuple[str, ...]
    ) -> Array:
        rows = self._select_columns(self.rows, [column.name for column in columns])
        return self.device.xp.astype(rows, self.float_dtype, copy=False)

    def factorize_column(self, name: str, missing: tuple[str, ...] = ()) -> tuple[list[str], Array]:
        """Factorize column `name` on the device, and copy only its distinct values to the host."""
        xp = self.device.xp
        values = xp.astype(self.rows[:, self.column_indices[name]], xp.float64)
        values = xp.where(xp.isnan(values), xp.full_like(values, xp.inf), values)
        distinct_values, level_indices = xp.unique_inverse(values)
        host_values = self.device.get(distinct_values)
        levels = to_levels(np.where(host_values < np.inf, host_values, np.nan).tolist(), missing)
        return levels, level_indices

    def hash_column(self, name: str, case_sensitive: bool, missing: tuple[str, ...]) -> Array:
        return hash_numbers(self.rows[:, self.column_indices[name]], missing)

    def _select_columns(self, rows: Array, names: Sequence[str]) -> Array:
        indices = [self.column_indices[name] for name in names]
        if indices == list(range(rows.shape[1])):
            return rows
        return self.device.xp.take(rows, self.device.put(indices, np.int64), axis=1)


def as_records(X: TableLike) -> Sequence[Record] | None:
    """Return a mapping (one row) or a sequence of mappings as records, and otherwise None."""
    if isinstance(X, Mapping):
        return [X]
    is_table = isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X)
    return X if is_table else None


@dataclass(frozen=True)
class MappingBatch(RawBatch):
    """A `RawBatch` of mappings. Native numbers bypass the Arrow parser; other cells use it."""

    records: Sequence[Record]
    keys: Mapping[str, Any]
    """The record key for each column name. An absent key is a missing value."""
    anomaly_mask: np.ndarray | None = None

    @cached_property
    def positions(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(len(self.records))

    def get_column(self, name: str) -> pa.Array:
        return convert_values_to_arrow(self._get_values(name))

    def take(self, offsets: np.ndarray, *names: str) -> ArrowBatch:
        names = names or tuple(self.keys)
        cells = pa.record_batch(list(map(self.get_column, names)), names)
        return ArrowBatch(cells, self.positions, anomaly_mask=self.anomaly_mask).take(offsets)

    def parse_numbers(
        self, columns: Sequence[NumericColumnLike], missing: tuple[str, ...]
    ) -> np.ndarray:
        cells = self._flatten_cells(columns)
        if not _NATIVE_NUMBER_TYPES.issuperset(map(type, cells)):
            cells = self._parse_strings(cells, columns, missing)
        try:
            return np.array(cells, np.float64).reshape(-1, len(columns))
        except (TypeError, ValueError, OverflowError):  # fall back to the column-wise parser
            return super().parse_numbers(columns, missing)

    def encode_levels(
        self, columns: Sequence[CategoricalColumnLike], missing: tuple[str, ...]
    ) -> np.ndarray:
        cells = self._flatten_cells(columns)
        if not _NATIVE_LEVEL_TYPES.issuperset(map(type, cells)):
            return super().encode_levels(columns, missing)
        pairs = zip(list(columns) * len(self.records), to_levels(cells, missing), strict=True)
        codes = [column.level_encoder(level) for column, level in pairs]
        return np.array(codes, np.int32).reshape(-1, len(columns))

    def parse_times(self, name: str, form: str, day_first: bool) -> tuple[np.ndarray, np.ndarray]:
        values = (None if is_null(value) else value for value in self._get_values(name))
        parsed = [parse_time_scalar(value, form, day_first) for value in values]
        local_seconds, utc_offsets = np.array(parsed).T
        return local_seconds, utc_offsets

    def _get_values(self, name: str) -> list[object]:
        return [record.get(self.keys[name]) for record in self.records]

    def _flatten_cells(
        self, columns: Sequence[NumericColumnLike] | Sequence[CategoricalColumnLike]
    ) -> list[object]:
        """Return the cells of `columns` in row-major order."""
        keys = [self.keys[column.name] for column in columns]
        return [record.get(key) for record in self.records for key in keys]

    def _parse_strings(
        self, cells: list[object], columns: Sequence[NumericColumnLike], missing: tuple[str, ...]
    ) -> list[object]:
        """Parse the string cells, with one call per number format.

        A cell that is not parsed becomes a non-numeric placeholder, which triggers the fallback.
        """
        indices_by_format: dict[NumberFormat, list[int]] = defaultdict(list)
        result: list[object] = [
            cell if type(cell) in _NATIVE_NUMBER_TYPES else "unparsed" for cell in cells
        ]
        for index, cell in enumerate(cells):
            if not isinstance(cell, str):
                continue
            number_format = columns[index % len(columns)].number_format
            if (
                number_format.decimal_mark == "."
                and not missing
                and _PLAIN_DECIMAL_PATTERN.fullmatch(cell)
            ):
                result[index] = float(cell)
            else:
                indices_by_format[number_format].append(index)
        for number_format, indices in indices_by_format.items():
            values, invalid_offsets = number_format.parse(
                pa.array([cells[index] for index in indices]), missing
            )
            if not len(invalid_offsets):
                for index, value in zip(indices, values.tolist(), strict=True):
                    result[index] = value
        return result

"""Batches of unparsed table values, and the header that describes their table."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.execution.threads import get_thread_count, thread_map
from gpu_anomaly.preprocessing.arrow_types import to_canonical_array
from gpu_anomaly.preprocessing.categories import LevelEncoder, factorize_levels
from gpu_anomaly.preprocessing.datetime_parsing import parse_times
from gpu_anomaly.preprocessing.hashing import hash_values
from gpu_anomaly.preprocessing.missing_tokens import MISSING_TOKENS
from gpu_anomaly.preprocessing.number_parsing import (
    CellErrorFactory,
    NumberFormat,
    NumberFormatDetector,
    to_numpy_mask,
)
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import CPU, Device
from gpu_anomaly.utils.typing import Array, DType
from gpu_anomaly.utils.validation import DEFAULT_COLUMN_PREFIX

RESULT_COLUMNS = (
    "anomaly_score",
    "is_anomaly",
    "anomaly_status",
    "anomaly_top_feature",
    "anomaly_p_value",
)

ARROW_CONVERSION_ERRORS = (
    pa.ArrowInvalid,
    pa.ArrowTypeError,
    pa.ArrowNotImplementedError,
    OverflowError,
)

_MIN_COLUMNAR_ROWS = 4096
"""From this many rows, parsed columns stay separate arrays and are not copied into a matrix."""
_MIN_THREADED_ROWS = 8 * _MIN_COLUMNAR_ROWS
"""From this many rows, the columns of a host batch are processed on several threads."""


def make_row_error(position: int, column: str, problem: str) -> ValueError:
    """Create the error for an invalid value in an in-memory table."""
    return ValueError(f"X, row {position}, column {column!r}: {problem}")


class NumericColumnLike(Protocol):
    """What a batch needs in order to parse a numeric column."""

    @property
    def name(self) -> str: ...

    @property
    def number_format(self) -> NumberFormat: ...


class CategoricalColumnLike(Protocol):
    """What a batch needs in order to encode a categorical column."""

    @property
    def name(self) -> str: ...

    @property
    def level_encoder(self) -> LevelEncoder: ...


@dataclass(frozen=True, kw_only=True)
class TableHeader(ColumnInfo):
    """Table metadata that is known before any row is read.

    Only a file sets `label` and the fields after it.
    """

    names: tuple[str, ...]
    has_names: bool = True
    """False if the names are generated: column_1, column_2 and so on."""
    source_name: str = "X"
    """The table's name in messages. For a file, its path."""
    position_unit: str = "row"
    """The unit of `RawBatch.positions`, such as "row" or "line"."""
    key_columns: Collection[str] = ()
    """The columns that the file format marks as an index or a partition key."""
    label: str | None = None
    anomaly_label: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    text_columns: Collection[str] = ()
    """The string columns. Any numbers in them use the file's own number format."""

    @property
    def is_file(self) -> bool:
        return self.source_name != TableHeader.source_name


class RawBatch:
    """The unparsed values of an in-memory table or of one partition, as a schema reads them.

    A subclass stores the values in their original container: Arrow columns, an array on any
    device, or mappings. The default methods convert each column to Arrow, and a subclass overrides
    them to avoid that copy.

    An offset is a row's index in this batch, and a position is its location in the whole table. The
    `missing` parameters list additional tokens that mark a missing value.
    """

    positions: np.ndarray
    error_factory: CellErrorFactory = staticmethod(make_row_error)
    """Creates an error from a position, a column name and a description of the problem."""
    anomaly_mask: np.ndarray | None = None
    """Boolean, shape (n_rows,): the rows labelled as anomalies. None without labels."""
    index: int | None = None
    start: int | None = 0
    shares_cores: bool = False

    @property
    def device(self) -> Device:
        """The device on which the parsed arrays are returned."""
        return CPU

    @property
    def float_dtype(self) -> DType:
        """The dtype that `parse_numbers` returns, in the array library of the batch's device."""
        return np.float64

    @property
    def n_normal(self) -> int:
        return len(self.positions) - (
            0 if self.anomaly_mask is None else int(self.anomaly_mask.sum())
        )

    def make_cell_error(self, offset: int, column: str, problem: str) -> ValueError:
        """Create the error for the invalid value at row `offset` of `column`."""
        return self.error_factory(int(self.positions[offset]), column, problem)

    def format_location(self, offset: int) -> str:
        """Format the location of row `offset` in the user's table."""
        return f"row {self.positions[offset]}"

    def get_column(self, name: str) -> pa.Array:
        """Return column `name` as an Arrow array."""
        raise NotImplementedError

    def take(self, offsets: np.ndarray, *names: str) -> "ArrowBatch":
        """Copy the rows at `offsets` to the host. With `names`, copy only those columns."""
        raise NotImplementedError

    def parse_numbers(
        self, columns: Sequence[NumericColumnLike], missing: tuple[str, ...]
    ) -> Array:
        """Parse `columns` into shape (n_rows, n_columns), with NaN for a missing value.

        Raises ValueError if a value is not a number.
        """
        values = self.map_columns(
            lambda column: self._parse_column_on_host(column, missing), columns
        )
        if len(self.positions) >= _MIN_COLUMNAR_ROWS:
            return ColumnarArray(values, np.float64)
        return np.array(values).T

    def encode_levels(
        self, columns: Sequence[CategoricalColumnLike], missing: tuple[str, ...]
    ) -> Array:
        """Return the int32 code of each value's level, with shape (n_rows, n_columns)."""
        device = self.device

        def encode_column(column: CategoricalColumnLike) -> Array:
            levels, level_indices = self.factorize_column(column.name, missing)
            level_codes = device.put(list(map(column.level_encoder, levels)), np.int32)
            return device.xp.take(level_codes, level_indices)

        return device.xp.stack(self.map_columns(encode_column, columns), axis=1)

    def factorize_column(self, name: str, missing: tuple[str, ...] = ()) -> tuple[list[str], Array]:
        """Return the levels of column `name`, which may repeat, and each row's index into them."""
        values = self.get_column(name)
        if pa.types.is_nested(values.type):
            raise ValueError(
                f"Column {name!r} must hold categorical values, as in training, got {values.type}."
            )
        return factorize_levels(values, missing)

    def hash_column(self, name: str, case_sensitive: bool, missing: tuple[str, ...]) -> Array:
        """Return the int64 hash of each value of column `name`."""
        return hash_values(self.get_column(name), case_sensitive, missing)

    def parse_times(
        self, name: str, time_format: str, day_first: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Parse column `name` into wall-clock seconds and UTC offsets, on the host."""
        return parse_times(self.get_column(name), time_format, day_first)

    def find_invalid_times(
        self, name: str, seconds: np.ndarray, missing: tuple[str, ...]
    ) -> np.ndarray:
        """Return the offsets of the values that are not missing but failed to parse as times.

        `seconds` is the first result of `parse_times` for column `name`.
        """
        unparsed_offsets = np.flatnonzero(~np.isfinite(seconds))
        if not len(unparsed_offsets):
            return unparsed_offsets
        texts = pc.utf8_trim_whitespace(
            self.get_column(name).take(unparsed_offsets).cast(pa.string())
        )
        missing_tokens = pa.array([*MISSING_TOKENS, *missing, None])
        return unparsed_offsets[~to_numpy_mask(pc.is_in(texts, missing_tokens))]

    def map_columns(self, function: Callable[[Any], Array], items: Sequence[Any]) -> list[Array]:
        """Apply `function` to `items` in order, on several threads for a large host batch."""
        is_serial = (
            self.shares_cores or self.device is not CPU or len(self.positions) < _MIN_THREADED_ROWS
        )
        return list(thread_map(function, items, 1 if is_serial else get_thread_count()))

    def _parse_column_on_host(
        self, column: NumericColumnLike, missing: tuple[str, ...]
    ) -> np.ndarray:
        """Parse one column. If that fails and its number format is not fitted, infer the format."""
        raw_values = self.get_column(column.name)
        number_format = column.number_format
        values, invalid_offsets = number_format.parse(raw_values, missing)
        if len(invalid_offsets) and not number_format.is_fitted:
            record_batch = pa.record_batch([to_canonical_array(raw_values)], [column.name])
            format_detector = NumberFormatDetector(
                record_batch,
                self.make_cell_error,
                missing,
                fitted_formats={column.name: number_format},
            )
            number_format = format_detector.infer_format(column.name)
            values, invalid_offsets = number_format.parse(raw_values, missing)
        if len(invalid_offsets):
            offset = invalid_offsets[0]
            problem = number_format.describe_parse_error(raw_values[offset].as_py())
            raise self.make_cell_error(offset, column.name, problem)
        return values


@dataclass(frozen=True)
class ArrowBatch(RawBatch):
    """A raw batch backed by an Arrow record batch."""

    record_batch: pa.RecordBatch
    positions: np.ndarray
    error_factory: CellErrorFactory = make_row_error
    anomaly_mask: np.ndarray | None = None
    index: int | None = None
    start: int | None = 0
    shares_cores: bool = False

    def get_column(self, name: str) -> pa.Array:
        return self.record_batch.column(name)

    def take(self, offsets: np.ndarray, *names: str) -> "ArrowBatch":
        selected = (self.record_batch.select(names) if names else self.record_batch).take(offsets)
        if any(pa.types.is_dictionary(data_type) for data_type in selected.schema.types):
            selected = pa.record_batch(
                list(map(to_canonical_array, selected.columns)), selected.schema.names
            )
        anomaly_mask = None if self.anomaly_mask is None else self.anomaly_mask[offsets]
        return ArrowBatch(selected, self.positions[offsets], self.error_factory, anomaly_mask)


def deduplicate_names(names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Give each duplicate or `reserved` name the first unused suffix: _2, _3 and so on."""
    original_names = {*names, *reserved}
    assigned_names = set(reserved)
    last_suffixes = dict.fromkeys(names, 1)
    result = []
    for name in names:
        candidate = name
        while candidate in assigned_names or (candidate != name and candidate in original_names):
            last_suffixes[name] += 1
            candidate = f"{name}_{last_suffixes[name]}"
        assigned_names.add(candidate)
        result.append(candidate)
    return result


def generate_column_names(count: int) -> list[str]:
    """Return `count` default column names: column_1, column_2 and so on."""
    return [f"{DEFAULT_COLUMN_PREFIX}{index + 1}" for index in range(count)]


def get_header(dataset: PartitionedDataset[Any]) -> TableHeader:
    """Return the header of a dataset of raw batches."""
    assert isinstance(dataset.columns, TableHeader)
    return dataset.columns


def convert_values_to_arrow(values: Sequence[object]) -> pa.Array:
    """Convert Python objects to an Arrow array. Mixed types become strings, as in a text file."""
    try:
        return to_canonical_array(pa.array(values, from_pandas=True))
    except ARROW_CONVERSION_ERRORS:
        return pa.array([None if is_null(value) else str(value) for value in values], pa.string())


def is_null(value: object) -> bool:
    """Return whether `value` is None, NaN, `pandas.NA` or `pandas.NaT`."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")

"""Readers of self-describing formats: Parquet, Feather, .npy and JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import islice
from math import ceil
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_anomaly.io.byte_streams import MAX_LINE_LENGTH, InputFile, retry_on_encoding_change
from gpu_anomaly.io.source import (
    CELL_BYTES,
    TRUNCATED_LINE_NOTE,
    SourceBatch,
    TableSource,
    check_column_limit,
    compute_batch_size,
    group_by_total_size,
)
from gpu_anomaly.preprocessing.arrow_types import get_canonical_type, to_canonical_array
from gpu_anomaly.utils.files import DiskFullError
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.s3 import ObjectStoreError, S3Url

_PARQUET_BUFFER_BYTES = 1 << 16  # Avoids holding a large row group in memory.
_MIN_CELL_BYTES = 4  # In memory. A low-cardinality column is much smaller in the file.
_REMOTE_FETCH_BYTES = 32 << 20  # Per fetch from an object store, in whole row groups.

JsonRecord = dict[str, Any]

# An array is the table if it has this many times the cells of any other array. The others are then
# metadata, such as links.
_MAIN_ARRAY_SIZE_RATIO = 10
_PYTHON_OBJECT_OVERHEAD = 8  # Approximate memory of a value in Python relative to Arrow.
_EXPECTED_JSON_FORMATS = "JSON must have an object on each line, or contain one array of objects."


class _ArrowSource(TableSource):
    """A file that Arrow reads. Columns are cast to their canonical Arrow types."""

    format_name: str

    def _init_from_schema(self, schema: pa.Schema) -> None:
        super().__init__(self.file.path, schema.names, list(map(get_canonical_type, schema.types)))
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        self.key_columns = [name for name in index if isinstance(name, str)]

    @contextmanager
    def _open_stream(self) -> Iterator[pa.NativeFile]:
        try:
            with self.file.open_seekable() as stream:
                yield stream
        except (ObjectStoreError, DiskFullError):
            raise
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"{self.file.path} cannot be read as {self.format_name}: {error}"
            ) from None

    def _cast_batch(self, cells: pa.RecordBatch) -> pa.RecordBatch:
        cells = cells.rename_columns(self.names)
        if cells.schema == self.schema:
            return cells
        return pa.record_batch(list(map(to_canonical_array, cells.columns)), self.names).cast(
            self.schema
        )


class ParquetSource(_ArrowSource):
    format_name = "Parquet"

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with self._open_stream() as stream:
            parquet = pq.ParquetFile(stream)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            schema = parquet.schema_arrow
        self._init_from_schema(schema)
        self.row_group_lengths = [group.num_rows for group in groups]
        self.row_group_bytes = [
            max(group.total_byte_size, _MIN_CELL_BYTES * group.num_rows * group.num_columns)
            for group in groups
        ]
        self._select_row_groups(range(len(groups)))

    def _select_row_groups(self, groups: range) -> None:
        """Restrict the source to the row groups in `groups`."""
        self.row_groups = groups
        self.n_rows = sum(self.row_group_lengths[groups.start : groups.stop])
        self.n_bytes = sum(self.row_group_bytes[groups.start : groups.stop])
        self.last_position = sum(self.row_group_lengths[: groups.stop])

    def create_splits(self, n_bytes: int) -> list[Self]:
        if self.file.decompressors or not self.row_groups:
            return [self]
        index_ranges = group_by_total_size(self.row_group_bytes, n_bytes)
        splits = [copy(self) for _ in index_ranges]
        for split, groups in zip(splits, index_ranges, strict=True):
            split._select_row_groups(groups)
        return splits

    def iter_batches(self) -> Iterator[SourceBatch]:
        position = sum(self.row_group_lengths[: self.row_groups.start]) + 1
        # Requests have high latency, so reads are coalesced.
        is_remote = isinstance(self.file.origin, S3Url)
        with self._open_stream() as stream:
            buffer_size = 0 if is_remote else _PARQUET_BUFFER_BYTES
            parquet = pq.ParquetFile(stream, pre_buffer=is_remote, buffer_size=buffer_size)
            if parquet.metadata.num_rows != sum(self.row_group_lengths):
                raise OSError("the file changed after it was opened")
            sizes = self.row_group_bytes[self.row_groups.start : self.row_groups.stop]
            for index_range in group_by_total_size(
                sizes, _REMOTE_FETCH_BYTES if is_remote else sum(sizes)
            ):
                groups = list(self.row_groups[index_range.start : index_range.stop])
                record_batches = parquet.iter_batches(
                    compute_batch_size(len(self.names)), groups, use_threads=False
                )
                for record_batch in record_batches:
                    positions = np.arange(position, position + len(record_batch))
                    position += len(record_batch)
                    yield SourceBatch(
                        self._cast_batch(record_batch),
                        positions,
                        (position - 1) / self.last_position,
                    )


class FeatherSource(_ArrowSource):
    format_name = "Feather"

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with self._open_stream() as stream:
            schema = pa.ipc.open_file(stream).schema
        self._init_from_schema(schema)

    def iter_batches(self) -> Iterator[SourceBatch]:
        position = 1
        batch_size = compute_batch_size(len(self.names))
        with self._open_stream() as stream:
            file = pa.ipc.open_file(stream)
            for index in range(file.num_record_batches):
                record_batch = file.get_batch(index)
                for start in range(0, len(record_batch), batch_size):
                    cells = self._cast_batch(record_batch.slice(start, batch_size))
                    positions = np.arange(position, position + len(cells))
                    position += len(cells)
                    yield SourceBatch(cells, positions, (index + 1) / file.num_record_batches)


class NpySource(TableSource):
    def __init__(self, file: InputFile) -> None:
        self.file = file
        try:
            array = self._open_memmap()
            if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
                raise ValueError(f"expected shape (n_rows, n_columns), got {array.shape}")
            types = [column.type for column in self._to_arrow_columns(array[:0])]
        except (ValueError, EOFError, pa.ArrowException) as error:
            raise ValueError(f"{file.path} cannot be read as a .npy table: {error}.") from None
        self.start_index = 0
        self.last_position = self.n_rows = len(array)
        self.n_bytes = array.nbytes
        super().__init__(file.path, array.dtype.names, types)

    def _open_memmap(self) -> np.ndarray:
        return np.lib.format.open_memmap(self.file.get_local_path(), "r")

    @staticmethod
    def _to_arrow_columns(rows: np.ndarray) -> list[pa.Array]:
        rows = rows.astype(rows.dtype.newbyteorder("="))
        columns = [rows[n] for n in rows.dtype.names] if rows.dtype.names else np.atleast_2d(rows.T)
        return [pa.array(np.ascontiguousarray(column)) for column in columns]

    def create_splits(self, n_bytes: int) -> list[Self]:
        # Each split would fetch the whole file.
        if self.file.decompressors or isinstance(self.file.origin, S3Url):
            return [self]
        n_splits = max(min(ceil(self.n_bytes / n_bytes), self.last_position), 1)
        splits = [copy(self) for _ in range(n_splits)]
        for index, split in enumerate(splits):
            split.start_index = self.last_position * index // n_splits
            split.last_position = self.last_position * (index + 1) // n_splits
            split.n_rows = split.last_position - split.start_index
            split.n_bytes = self.n_bytes // n_splits
        return splits

    def iter_batches(self) -> Iterator[SourceBatch]:
        batch_size = compute_batch_size(len(self.names))
        for start in range(self.start_index, self.last_position, batch_size):
            stop = min(start + batch_size, self.last_position)
            # Map the file again for each batch, so that earlier pages are released.
            columns = self._to_arrow_columns(self._open_memmap()[start:stop])
            cells = pa.record_batch(columns, schema=self.schema)
            yield SourceBatch(cells, np.arange(start, stop) + 1, stop / self.last_position)


class JsonSource(TableSource):
    """A JSON file. The constructor scans it once to infer the type of every key."""

    was_scanned = True

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.path = file.path
        types_by_key = retry_on_encoding_change(self._scan_types)
        if not types_by_key:
            raise ValueError(f"{self.path} is empty: it has no cells.")
        self.fields = list(types_by_key)
        super().__init__(
            self.path, self.fields, list(map(_infer_json_column_type, types_by_key.values()))
        )

    def _scan_types(self) -> dict[str, set[type]]:
        """Return the Python types of each key's values, and count the rows."""
        self.unit = "line" if self._is_json_lines() else "row"
        types_by_key: dict[str, set[type]] = {}
        self.n_rows = 0
        for position, record in self._iter_records():
            for key, value in record.items():
                types_by_key.setdefault(key, set()).add(type(value))
            check_column_limit(self.path, len(types_by_key))
            self.n_rows += 1
            self.last_position = position
        self.n_bytes = max(self.file.size, CELL_BYTES * self.n_rows * len(types_by_key))
        return types_by_key

    def _is_json_lines(self) -> bool:
        """Return whether the file is JSON Lines, from its suffix or its first two lines."""
        with self.file.open_text() as text:
            lines = (
                line for line in iter(lambda: text.readline(MAX_LINE_LENGTH), "") if line.strip()
            )
            first = next(lines, "")
            if first.lstrip().startswith("["):
                return False
            if not first or self.path.suffix.lower() in (".jsonl", ".ndjson"):
                return True
            try:
                value = json.loads(first)
            except (ValueError, RecursionError):
                return False
            return next(lines, None) is not None or not _find_object_arrays(value, "")

    def _iter_records(self) -> Iterator[tuple[int, JsonRecord]]:
        return self._iter_line_records() if self.unit == "line" else self._iter_document_records()

    def _iter_line_records(self) -> Iterator[tuple[int, JsonRecord]]:
        with self.file.open_text() as text:
            for position, line in enumerate(iter(lambda: self.file.read_line(text), ""), 1):
                try:
                    if line.strip() and (value := json.loads(line)) is not None:
                        yield position, flatten_record(value)
                except (ValueError, RecursionError) as error:
                    if position == 1 or line.endswith(("\n", "\r")):
                        raise self._make_parse_error(error, position) from None
                    self.notes = [TRUNCATED_LINE_NOTE.format(position)]
                    yield position, {}

    def _iter_document_records(self) -> Iterator[tuple[int, JsonRecord]]:
        with self.file.open_text() as text:
            content = text.read()
        try:
            value = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise self._make_parse_error(error, getattr(error, "lineno", 1)) from None
        for position, record in enumerate(self._find_record_array(value), 1):
            try:
                if record is not None:
                    yield position, flatten_record(record)
            except (ValueError, RecursionError) as error:
                raise self._make_parse_error(error, 1) from None

    def _find_record_array(self, document: object) -> list[JsonRecord | None]:
        if isinstance(document, list):
            return document
        arrays = _find_object_arrays(document, "")
        sizes = {name: sum(map(len, filter(None, array))) for name, array in arrays.items()}
        if not sizes:
            raise ValueError(f"{self.path} has no array of objects. {_EXPECTED_JSON_FORMATS}")
        largest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)
        if others and sizes[largest] < _MAIN_ARRAY_SIZE_RATIO * sizes[others[0]]:
            raise ValueError(
                f"{self.path} has several arrays of objects: {format_list([largest, *others], 5)}. "
                "Save the one to use in a file of its own."
            )
        self.notes = [f"Read the records in {largest!r}."]
        return arrays[largest]

    def _make_parse_error(self, error: Exception, line: int) -> ValueError:
        cause = getattr(error, "msg", "not an object")
        return ValueError(f"{self.path}, line {line}: {cause}. {_EXPECTED_JSON_FORMATS}")

    def iter_batches(self) -> Iterator[SourceBatch]:
        records = self._iter_records()
        while chunk := list(
            islice(records, compute_batch_size(_PYTHON_OBJECT_OVERHEAD * len(self.names)))
        ):
            columns = []
            for key, data_type in zip(self.fields, self.schema.types, strict=True):
                values = [record.get(key) for _, record in chunk]
                convert = {pa.string(): _to_json_text, pa.float64(): float}.get(data_type)
                if convert is not None:
                    values = [value if value is None else convert(value) for value in values]
                columns.append(pa.array(values, data_type))
            cells = pa.record_batch(columns, schema=self.schema)
            yield SourceBatch(
                cells, np.array([position for position, _ in chunk]), self.file.progress
            )


def flatten_record(record: object) -> JsonRecord:
    """Flatten an object into a row. Nested keys become "outer.inner", and lists JSON text."""
    if type(record) is not dict:
        raise ValueError("Expected a JSON object.")
    flat: JsonRecord = {}
    for key, value in record.items():
        if type(value) is dict:
            flat |= {f"{key}.{inner}": item for inner, item in flatten_record(value).items()}
        elif type(value) is list or (type(value) is int and abs(value) >= 2**63):
            flat[key] = _to_json_text(value)
        else:
            flat[key] = value
    return flat


def _find_object_arrays(value: object, name: str) -> dict[str, list[JsonRecord | None]]:
    """Return the arrays of objects nested in `value`, by dotted path."""
    arrays: dict[str, list[JsonRecord | None]] = {}
    if isinstance(value, dict):
        for key, inner in value.items():
            arrays |= _find_object_arrays(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and {dict} == set(map(type, value)) - {type(None)}:
        wrapped = _find_object_arrays(value[0], name) if len(value) == 1 else {}
        arrays = wrapped or {name: value}
    return arrays


def _infer_json_column_type(types: set[type]) -> pa.DataType:
    """Return the Arrow type of a column whose values have the Python `types`."""
    present = types - {type(None)}
    if present <= {int}:
        return pa.int64()
    if present <= {int, float}:
        return pa.float64()
    return pa.bool_() if present == {bool} else pa.string()


def _to_json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

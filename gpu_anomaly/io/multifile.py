"""Several files as one table, with the key columns of Hive-style directories."""

import glob
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from gpu_anomaly.io.source import HiveKeys, RowPositionFormatter, SourceBatch, TableSource
from gpu_anomaly.preprocessing.frames import RESULT_COLUMNS
from gpu_anomaly.utils.filesystem import Location
from gpu_anomaly.utils.formatting import format_list

_HIVE_NULL_VALUES = ("__HIVE_DEFAULT_PARTITION__", "")
# Fits in int32 and round-trips to the same text.
_HIVE_INTEGER_PATTERN = re.compile("0|-?[1-9][0-9]{0,8}")
_HIVE_INTEGER_TYPE = pa.dictionary(pa.int32(), pa.int32())

_UNKNOWN_FILE_OFFSET = 1 << 62  # Offset of a file not yet read. It exceeds every position.


def parse_hive_keys(path: Location) -> HiveKeys:
    pairs = (directory.split("=", 1) for directory in path.parts[:-1] if "=" in directory[1:])
    return {
        unquote(key): None if value in _HIVE_NULL_VALUES else unquote(value) for key, value in pairs
    }


def format_hive_directories(keys: HiveKeys) -> tuple[str, ...]:
    """Return the directory names that encode `keys`."""
    return tuple(
        f"{quote(key, safe='')}={_HIVE_NULL_VALUES[0] if value is None else quote(value, safe='')}"
        for key, value in keys.items()
    )


def find_fixed_hive_keys(locations: Sequence[Location]) -> set[str]:
    """Return the keys that have the same literal value in all `locations`.

    Such a key selects the table and is not used as a feature.
    """
    keys_by_location = [
        parse_hive_keys(path / "any" if _is_hive_directory(path) else path) for path in locations
    ]
    return {
        key
        for key, value in keys_by_location[0].items()
        if not glob.has_magic(value or "")
        and all(keys.get(key) == value for keys in keys_by_location)
    }


def _is_hive_directory(path: Location) -> bool:
    return "=" in path.name and path.is_dir()


def _infer_hive_key_types(keys_by_file: Sequence[HiveKeys]) -> dict[str, pa.DataType]:
    """Infer key types as Arrow does for pandas and Dask: integer dictionaries or strings."""
    types: dict[str, pa.DataType] = {}
    for keys in keys_by_file:
        for key, value in keys.items():
            types.setdefault(key, _HIVE_INTEGER_TYPE)
            if value is not None and not _HIVE_INTEGER_PATTERN.fullmatch(value):
                types[key] = pa.string()
    return types


def _build_hive_key_column(value: str | None, data_type: pa.DataType, n_rows: int) -> pa.Array:
    if value is None:
        return pa.nulls(n_rows, data_type)
    if pa.types.is_dictionary(data_type):
        values = pa.array([value]).cast(data_type.value_type)
        return pa.DictionaryArray.from_arrays(np.zeros(n_rows, np.int32), values).cast(data_type)
    return pa.repeat(pa.scalar(value).cast(data_type), n_rows)


@dataclass(frozen=True)
class FileSplit:
    """One file of a table, or a range of one. It is picklable, so that a worker can read it."""

    source: TableSource
    file_index: int = 0
    hive_keys: HiveKeys = field(default_factory=dict)
    offset: int = 0
    """Last position in the preceding files."""

    def iter_batches(self, schema: pa.Schema) -> Iterator[SourceBatch]:
        """Yield batches with the `schema` and the positions of the whole table."""
        for batch in self.source.iter_batches():
            cells = batch.cells
            if cells.schema != schema:
                cells = pa.record_batch(
                    [self._get_column(cells, target_field) for target_field in schema],
                    schema=schema,
                )
            positions = batch.positions + self.offset
            yield replace(
                batch,
                cells=cells,
                positions=positions,
                file_index=self.file_index,
                hive_keys=self.hive_keys,
            )

    def _get_column(self, cells: pa.RecordBatch, target_field: pa.Field) -> pa.Array:
        if cells.schema.get_field_index(target_field.name) >= 0:
            return cells[target_field.name].cast(target_field.type, safe=False)
        return _build_hive_key_column(
            self.hive_keys.get(target_field.name), target_field.type, len(cells)
        )


@dataclass(frozen=True, kw_only=True)
class _MultiFileRowPositionFormatter(RowPositionFormatter):
    """Maps a position in the whole table to its file, and delegates to that file's formatter."""

    position_formatters: Sequence[RowPositionFormatter]
    offsets: list[int]

    def _find_file(self, position: int) -> tuple[RowPositionFormatter, int]:
        file_index = bisect_left(self.offsets, position) - 1
        return self.position_formatters[file_index], position - self.offsets[file_index]

    def __call__(self, position: int, column: str, problem: str) -> ValueError:
        position_formatter, position = self._find_file(position)
        return position_formatter(position, column, problem)

    def format_position(self, position: int) -> str:
        position_formatter, position = self._find_file(position)
        return f"{position_formatter.path}:{position}"

    def format_position_with_file_name(self, position: int) -> str:
        position_formatter, position = self._find_file(position)
        return position_formatter.format_position_with_file_name(position)


class MultiFileSource(TableSource):
    """Concatenates `sources`. Columns are matched by name, and positions continue across files.

    `hive_keys` has the partition keys of each file. Those in `fixed_key_names` are not used as
    features.
    """

    def __init__(
        self,
        path: Location,
        sources: Sequence[TableSource],
        hive_keys: Sequence[HiveKeys],
        fixed_key_names: set[str],
    ) -> None:
        types_by_name: dict[str, list[pa.DataType]] = {}
        for source in sources:
            for column in source.schema:
                types_by_name.setdefault(column.name, []).append(column.type)
        column_types = {
            name: _unify_column_types(file_types) for name, file_types in types_by_name.items()
        }
        hive_types = {
            key: data_type
            for key, data_type in _infer_hive_key_types(hive_keys).items()
            if key not in column_types
        }
        super().__init__(
            path, [*column_types, *hive_types], [*column_types.values(), *hive_types.values()]
        )
        self.sources = sources
        self.hive_keys = [
            {key: file_keys.get(key) for key in hive_types} for file_keys in hive_keys
        ]
        self.offsets = [0] + [_UNKNOWN_FILE_OFFSET] * (len(sources) - 1)
        """For each file, the last position in the preceding files."""
        format_keys = {key for source in sources for key in source.key_columns}
        self.key_columns = format_keys | (fixed_key_names & hive_types.keys())
        self.unit = sources[0].unit
        self.has_header = sources[0].has_header
        self.has_detected_layout = sources[0].has_detected_layout
        self.expected_decimal_mark = sources[0].expected_decimal_mark
        self.was_scanned = any(source.was_scanned for source in sources)
        position_formatters = [source.position_formatter for source in sources]
        self._position_formatter = _MultiFileRowPositionFormatter(
            str(path), self.unit, position_formatters=position_formatters, offsets=self.offsets
        )

    @property
    def file_sources(self) -> Sequence[TableSource]:
        return self.sources

    @property
    def position_formatter(self) -> RowPositionFormatter:
        return self._position_formatter

    def iter_batches(self) -> Iterator[SourceBatch]:
        last_position = 0
        for file_index, source in enumerate(self.sources):
            self.offsets[file_index] = last_position
            split = FileSplit(source, file_index, self.hive_keys[file_index], last_position)
            for batch in split.iter_batches(self.schema):
                last_position = int(batch.positions[-1])
                yield replace(batch, progress=(file_index + batch.progress) / len(self.sources))
        self.collect_notes()

    def collect_notes(self) -> None:
        self.notes = [f"{source.path}: {note}" for source in self.sources for note in source.notes]


def require_matching_columns(sources: Sequence[TableSource], optional: Collection[str]) -> None:
    """Raise ValueError if delimited text files or workbooks have different columns.

    Columns in `optional` and result columns of an earlier run are exempt. So are machine-written
    formats, whose schemas gain fields over time.
    """
    for source in sources:
        mismatched = ({*source.names} ^ {*sources[0].names}) - {*optional}
        mismatched = {name for name in mismatched if not name.startswith(RESULT_COLUMNS)}
        if source.has_detected_layout and mismatched:
            raise ValueError(
                f"{source.path} and {sources[0].path} have different columns: only one of them has "
                f"{format_list(sorted(mismatched))}."
            )


def _unify_column_types(types: list[pa.DataType]) -> pa.DataType:
    """Return the common supertype of `types`, or string if there is none."""
    schemas = [pa.schema([("", data_type)]) for data_type in set(types)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()

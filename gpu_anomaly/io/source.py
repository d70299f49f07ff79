"""Base class for table readers, which yield batches of Arrow columns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from gpu_anomaly.preprocessing.frames import deduplicate_names
from gpu_anomaly.utils.filesystem import Location
from gpu_anomaly.utils.formatting import format_list

if TYPE_CHECKING:
    from gpu_anomaly.io.byte_streams import InputFile

HiveKeys = dict[str, str | None]
"""Hive partition keys of a file, parsed from directory names such as ``site=north``."""

BATCH_BYTES = 8 << 20
"""Target batch size: large enough to amortize Python overhead, with low memory use."""
CELL_BYTES = 8
MIN_BATCH_COLUMNS = 8
"""Narrower tables are batched as if they had this many columns, to allow for the result columns."""
# Wider tables get larger batches, because fewer rows would not amortize the per-column overhead.
_MAX_BATCH_COLUMNS = 4096
_MIN_BATCH_ROWS = 16
MAX_COLUMNS = 20_000
"""More columns indicate a wrong delimiter or a transposed table."""
TRUNCATED_LINE_NOTE = (
    "Line {} is truncated, as in a file that is still being written, and is not scored."
)


@dataclass(frozen=True)
class SourceBatch:
    """Consecutive rows of a source, with their positions in it."""

    cells: pa.RecordBatch
    positions: np.ndarray
    """Shape (n_rows,). The line number in a text file, otherwise the row number, starting at 1."""
    progress: float
    """Fraction of the source that has been read."""
    is_truncated: bool = False
    """Whether the last row is truncated."""
    file_index: int = 0
    """Index of the file that contains these rows, among the table's files."""
    hive_keys: HiveKeys = field(default_factory=dict)

    def __getitem__(self, rows: slice | np.ndarray) -> "SourceBatch":
        cells = self.cells[rows] if isinstance(rows, slice) else self.cells.filter(rows)
        return replace(self, cells=cells, positions=self.positions[rows])


@dataclass(frozen=True)
class RowPositionFormatter:
    """Formats row positions for messages. It is small, because it is pickled with each batch."""

    path: str
    unit: str
    has_detected_layout: bool = False
    headerless_first_line: int = 0
    """First line of the table if no header was detected, otherwise 0."""

    def __call__(self, position: int, column: str, problem: str) -> ValueError:
        """Build the error for an invalid value in `column` at `position`."""
        if self.has_detected_layout:
            problem += (
                f" If the {self.unit} is a title, a note or a footer, pass --skip-lines {position}."
            )
        if position == self.headerless_first_line:
            problem += " If it contains column names, pass --header."
        return ValueError(f"{self.path}, {self.unit} {position}, column {column!r}: {problem}")

    def format_position(self, position: int) -> int | str:
        """Return the position as displayed to the user."""
        return position

    def format_position_with_file_name(self, position: int) -> str:
        """Return the position and the file name. Model files store this, so it has no directory."""
        return f"{self.unit} {position} of {PurePath(self.path).name}"


def compute_batch_size(n_columns: int) -> int:
    """Return the number of rows per batch for a table with `n_columns` columns."""
    width = min(max(n_columns, MIN_BATCH_COLUMNS), _MAX_BATCH_COLUMNS)
    return max(BATCH_BYTES // (CELL_BYTES * width), _MIN_BATCH_ROWS)


def group_by_total_size(sizes: Sequence[int], max_total: int) -> list[range]:
    """Group consecutive indices into ranges whose `sizes` sum to at most `max_total`.

    An item larger than `max_total` forms its own range.
    """
    starts: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        if not starts or total + size > max_total:
            starts.append(index)
            total = 0
        total += size
    return [range(*bounds) for bounds in pairwise([*starts, len(sizes)])]


def check_column_limit(path: Location, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"{path} has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}.")


class TableSource:
    """Base class of the format readers. A source can be read in batches any number of times.

    Column names are made unique, and an unnamed column is named column_N.
    """

    unit = "row"
    has_detected_layout = False
    """Whether the format is free-form (text or workbook), so that its header must be detected."""
    files: Sequence[Location] = ()
    expected_decimal_mark = "."
    key_columns: Collection[str] = ()
    """Columns that the format itself marks as identifiers."""
    notes: Sequence[str] = ()
    """Messages about skipped content. They are complete after one pass."""
    file: "InputFile"
    n_rows: int | None = None
    """Row count, from the file's metadata or from `count_rows`. None if unknown."""
    last_position = 0
    """Position of the last row. Valid once `n_rows` is known."""
    n_bytes = 0
    """Approximate in-memory size of the rows. Valid once `n_rows` is known."""
    is_shared = False
    """Whether a cluster's workers can read the source."""
    was_scanned = False
    """Whether opening the file required a full pass over it."""

    def __init__(self, path: Location, header: Sequence[str] | None, types: Sequence[pa.DataType]):
        check_column_limit(path, len(types))
        self.path = path
        self.has_header = header is not None
        given_names = header or [""] * len(types)
        self.names = deduplicate_names(
            [name or f"column_{i}" for i, name in enumerate(given_names, 1)]
        )
        self.schema = pa.schema(zip(self.names, types, strict=True))

    def iter_batches(self) -> Iterator[SourceBatch]:
        raise NotImplementedError

    @property
    def file_sources(self) -> Sequence["TableSource"]:
        """One source per file."""
        return [self]

    def create_splits(self, n_bytes: int) -> list[Self]:
        """Return independently readable sources for consecutive row ranges of about `n_bytes`."""
        return [self]

    def count_rows(self) -> Self:
        """Set `n_rows`, scanning the file if necessary, and return self."""
        if self.n_rows is None:
            n_rows = 0
            self.n_bytes = 0
            for batch in self.iter_batches():
                n_rows += len(batch.cells)
                self.n_bytes += batch.cells.nbytes
                self.last_position = int(batch.positions[-1])
            self.n_rows = n_rows
        return self

    def merge_splits(self, splits: Sequence[Self]) -> None:
        """Make the positions of the counted `splits` file-relative, and collect their notes."""
        self.notes = splits[0].notes

    @property
    def position_formatter(self) -> RowPositionFormatter:
        return RowPositionFormatter(str(self.path), self.unit)

    def format_position(self, position: int) -> int | str:
        return self.position_formatter.format_position(position)

    def make_row_error(self, position: int, column: str, problem: str) -> ValueError:
        return self.position_formatter(position, column, problem)

    def resolve_column(self, requested: str) -> str:
        """Return the name of the column that `requested` denotes, by name or by 1-based number."""
        for name in (requested, requested.strip()):
            if self.schema.get_field_index(name) >= 0:
                return name
        if requested.isdecimal() and 1 <= int(requested) <= len(self.names):
            return self.names[int(requested) - 1]
        raise ValueError(
            f"{self.path} has no column {requested!r}. Its columns are {format_list(self.names)}."
        )

    def resolve_columns(self, options: Sequence[str]) -> list[str]:
        """Resolve repeated `options`, each a column or a comma-separated list, to unique names."""
        name_lists = ([option] if option in self.names else option.split(",") for option in options)
        return list(
            dict.fromkeys(self.resolve_column(name) for names in name_lists for name in names)
        )

"""Context columns (identifiers, keys and times) of a table, and flag counts by key and time."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpu_anomaly.preprocessing.categories import MISSING_LEVEL, count_level_occurrences, to_level
from gpu_anomaly.preprocessing.columns import ColumnSpec, SkippedColumn, TemporalColumn
from gpu_anomaly.preprocessing.datetime_parsing import NUMERIC_DATE_FORMATS, TIME_OF_DAY_FORMATS
from gpu_anomaly.preprocessing.frames import ARROW_CONVERSION_ERRORS, RawBatch
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.preprocessing.time_order import DAY, HOUR

MAX_COUNTED_KEY_VALUES = 10_000
"""Maximum number of values of one key whose flags are counted."""
TIME_BIN_WIDTHS = {
    1: "second",
    60: "minute",
    HOUR: "hour",
    DAY: "day",
    7 * DAY: "week",
    28 * DAY: "four weeks",
    364 * DAY: "52 weeks",
}
"""The names of the time bin widths, keyed by seconds. Each width divides the next."""

_MAX_TIME_BINS = 5000
_MAX_CONTEXT_COLUMNS_PER_ROLE = 3  # so that a row fits on the report page
_MAX_CONTEXT_CELL_LENGTH = 40  # characters
_TIME_BIN_ORIGIN = 4 * DAY  # a Monday, so that weekly bins are calendar weeks
# The years 385 to 8307, which every datetime library can represent.
_VALID_SECONDS_RANGE = (-5e10, 2e11)
_ID_CONTENTS = ("id", "row_counter", "free_text")


@dataclass(frozen=True)
class ContextColumns:
    """The columns that identify a row in a report, whether or not the model uses them."""

    ids: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    times: tuple[str, ...] = ()
    date: TemporalColumn | None = None
    """The first time column that includes a date."""

    @classmethod
    def from_schema(cls, schema: TableSchema, available_names: Collection[str]) -> "ContextColumns":
        """Select from `available_names`, since a table may lack columns that the model skips."""
        columns = [column for column in schema.columns if column.name in available_names]
        ids = [
            column.name
            for column in columns
            if isinstance(column, SkippedColumn) and column.content in _ID_CONTENTS
        ]
        keys = [column.name for column in columns if column.role in ("key", "group")]
        time_columns = [column for column in columns if _is_time_column(column)][
            :_MAX_CONTEXT_COLUMNS_PER_ROLE
        ]
        dates = [
            column
            for column in time_columns
            if isinstance(column, TemporalColumn) and column.time_format not in TIME_OF_DAY_FORMATS
        ]
        return cls(
            ids=tuple(ids[:_MAX_CONTEXT_COLUMNS_PER_ROLE]),
            keys=tuple(keys[:_MAX_CONTEXT_COLUMNS_PER_ROLE]),
            times=tuple(column.name for column in time_columns),
            date=dates[0] if dates else None,
        )

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.ids, *self.keys, *self.times)

    def parse_seconds(self, batch: RawBatch, offsets: np.ndarray) -> np.ndarray:
        """Return the wall-clock seconds of the rows at `offsets`, with NaN where parsing fails."""
        if self.date is not None and len(offsets):
            name = self.date.name
            with suppress(*ARROW_CONVERSION_ERRORS):  # an unscored column must not abort scoring
                rows = batch.take(offsets, name)
                local_seconds, _ = rows.parse_times(
                    name, self.date.time_format, self.date.day_first
                )
                low, high = _VALID_SECONDS_RANGE
                return np.where(
                    (local_seconds > low) & (local_seconds < high), local_seconds, np.nan
                )
        return np.full(len(offsets), np.nan)

    def format_row(self, batch: RawBatch, offset: int) -> list[str]:
        """Format one row's cell for each of `names`. A numeric date becomes an ISO timestamp."""
        texts = {name: to_level(batch.get_column(name)[offset].as_py()) for name in self.names}
        if self.date is not None and self.date.time_format in NUMERIC_DATE_FORMATS:
            (timestamp,) = self.parse_seconds(batch, np.array([offset]))
            if not np.isnan(timestamp):
                texts[self.date.name] = str(np.datetime64(int(timestamp), "s")).replace("T", " ")
        return [text[:_MAX_CONTEXT_CELL_LENGTH] for text in texts.values()]


def _is_time_column(column: ColumnSpec) -> bool:
    return isinstance(column, TemporalColumn) or (
        isinstance(column, SkippedColumn) and column.content == "datetime"
    )


@dataclass(frozen=True)
class KeyFlagCounts:
    """Flag counts of a key's most frequently flagged values: a mergeable Misra-Gries summary."""

    counts: Counter[str]
    max_error: int = 0
    """Upper bound on the undercount. It is 0 up to `MAX_COUNTED_KEY_VALUES` flagged values."""

    @classmethod
    def from_batch(cls, flagged: RawBatch, name: str, missing: tuple[str, ...]) -> "KeyFlagCounts":
        counts = count_level_occurrences(*flagged.factorize_column(name, missing))
        del counts[MISSING_LEVEL]
        return cls._build_bounded(counts, 0)

    def merge(self, other: "KeyFlagCounts") -> "KeyFlagCounts":
        return self._build_bounded(self.counts + other.counts, self.max_error + other.max_error)

    def most_common(self, n: int) -> list[tuple[str, int]]:
        """Return the `n` values with the most flags, and their counts. Ties are sorted by value."""
        return sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))[:n]

    @classmethod
    def _build_bounded(cls, counts: Counter[str], max_error: int) -> "KeyFlagCounts":
        if len(counts) <= MAX_COUNTED_KEY_VALUES:
            return cls(counts, max_error)
        threshold = sorted(counts.values(), reverse=True)[MAX_COUNTED_KEY_VALUES]
        remaining = Counter(
            {key: count - threshold for key, count in counts.items() if count > threshold}
        )
        return cls(remaining, max_error + threshold)


@dataclass(frozen=True)
class FlagTimeHistogram:
    """A sparse histogram of flag times. The bins widen as more of them become non-empty."""

    bin_width: float
    """The bin width in seconds: a key of `TIME_BIN_WIDTHS`."""
    bin_starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_seconds(cls, seconds: np.ndarray) -> "FlagTimeHistogram":
        valid_seconds = seconds[~np.isnan(seconds)]
        return cls._build_bounded(
            min(TIME_BIN_WIDTHS), valid_seconds, np.ones(len(valid_seconds), int)
        )

    def merge(self, other: "FlagTimeHistogram") -> "FlagTimeHistogram":
        starts = np.append(self.bin_starts, other.bin_starts)
        counts = np.append(self.counts, other.counts)
        return self._build_bounded(max(self.bin_width, other.bin_width), starts, counts)

    def rebin(self, width: float) -> "FlagTimeHistogram":
        """Aggregate into bins of `width` seconds, which must be at least the current width."""
        bin_starts = (self.bin_starts - _TIME_BIN_ORIGIN) // width * width + _TIME_BIN_ORIGIN
        starts, indices = np.unique(bin_starts, return_inverse=True)
        return FlagTimeHistogram(width, starts, np.bincount(indices, self.counts).astype(int))

    @classmethod
    def _build_bounded(
        cls, min_width: float, starts: np.ndarray, counts: np.ndarray
    ) -> "FlagTimeHistogram":
        histogram = cls(min_width, starts, counts).rebin(min_width)
        for width in TIME_BIN_WIDTHS:
            if width > min_width and len(histogram.bin_starts) > _MAX_TIME_BINS:
                histogram = histogram.rebin(width)
        return histogram


@dataclass(frozen=True)
class FlagDistribution:
    """Flag counts by key and by time. It is mergeable and has a bounded size."""

    context_columns: ContextColumns
    by_key: tuple[KeyFlagCounts, ...]
    by_date: FlagTimeHistogram

    @classmethod
    def from_batch(
        cls,
        context_columns: ContextColumns,
        batch: RawBatch,
        flagged: np.ndarray,
        missing: tuple[str, ...],
    ) -> "FlagDistribution":
        """Count the rows of `batch` at the offsets `flagged`."""
        by_key = (
            KeyFlagCounts.from_batch(batch.take(flagged, name), name, missing)
            for name in context_columns.keys
        )
        return cls(
            context_columns,
            tuple(by_key),
            FlagTimeHistogram.from_seconds(context_columns.parse_seconds(batch, flagged)),
        )

    def merge(self, other: "FlagDistribution") -> "FlagDistribution":
        by_key = tuple(map(KeyFlagCounts.merge, self.by_key, other.by_key))
        return FlagDistribution(self.context_columns, by_key, self.by_date.merge(other.by_date))

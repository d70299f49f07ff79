"""The schema of a log: its time columns, its entity columns and its sensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property
from math import inf
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL, LevelEncoder
from gpu_anomaly.preprocessing.columns import ColumnSpec, GroupColumn, NumericColumn, TemporalColumn
from gpu_anomaly.preprocessing.datetime_parsing import TIME_OF_DAY_FORMATS, parse_times
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch
from gpu_anomaly.preprocessing.encoders import EncodedBlock
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.table_schema import IndexedBlock, TableSchema
from gpu_anomaly.preprocessing.time_order import LONG_METRIC_COLUMN
from gpu_anomaly.utils.columnar import ColumnarArray
from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.warnings import warn

EntityName = str | int | tuple[str | int, ...]

ENTITY_WARMUP_ROWS = 100
"""The number of rows after which an entity that was not in the training data is monitored."""

_NAIVE_UNIX_EPOCH = datetime(1970, 1, 1)
_INFINITY_RANGE_FACTOR = 100  # an infinite value is encoded this many ranges above the sensor's


def copy_time_index_to_column(X: Any, name: str | None = None) -> Any:
    """Copy a pandas DatetimeIndex to the column `name`, unless that column exists."""
    index_dtype = getattr(getattr(X, "index", None), "dtype", None)
    if getattr(index_dtype, "kind", "") != "M" or getattr(X, "ndim", 0) != 2:
        return X
    name = name or str(X.index.name or "time")
    return X if name in X.columns else X.assign(**{name: X.index})


def _utc_to_wall_clock(time: np.ndarray, time_zone: str) -> np.ndarray:
    """Convert UTC seconds to wall-clock seconds in `time_zone`. NaN is preserved."""
    microseconds = np.round(np.nan_to_num(time) * 1e6).astype(np.int64)
    timestamps = pa.array(microseconds).cast(pa.timestamp("us", time_zone))
    return parse_times(timestamps, "stamp")[0] + 0 * time


@dataclass(frozen=True, eq=False, kw_only=True)
class LogTimeColumn(TemporalColumn):
    """A time column of a log. A date column and a time-of-day column are summed."""

    role: str = "time"
    time_zone: str | None = None
    """The time zone of the training times, if they had one. Seasonality follows its local time."""
    has_utc_offset: bool = False
    """Whether the training times had a UTC offset."""

    def parse_times(
        self, batch: RawBatch, missing: tuple[str, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's time and wall-clock time, in seconds. NaN marks a missing value."""
        wall_clock, utc_offset = batch.parse_times(self.name, self.time_format, self.day_first)
        if len(invalid_rows := batch.find_invalid_times(self.name, wall_clock, missing)):
            text = str(batch.get_column(self.name)[invalid_rows[0]]).strip()
            message = f"{text[:60]!r} is not a time in the training format ({self.why})."
            raise batch.make_cell_error(invalid_rows[0], self.name, message)
        has_offset = ~np.isnan(utc_offset)
        if not np.count_nonzero(has_offset):
            return wall_clock, wall_clock
        time = wall_clock - np.where(has_offset, utc_offset, 0)
        if self.time_zone:
            wall_clock = np.where(has_offset, _utc_to_wall_clock(time, self.time_zone), wall_clock)
        return time, wall_clock


@dataclass(frozen=True, eq=False, kw_only=True)
class StateColumn(ColumnSpec):
    """A categorical sensor. Its one feature is the level's index, or `len(levels)` if unseen."""

    role: str = "category"
    levels: tuple[str, ...]

    @property
    def n_features(self) -> int:
        return 1

    @property
    def is_always_missing(self) -> bool:
        return not self.levels

    @cached_property
    def level_encoder(self) -> LevelEncoder:
        codes = {level: code for code, level in enumerate(self.levels)}
        return LevelEncoder(codes, codes.get(MISSING_LEVEL, NO_CODE), len(self.levels))


@dataclass(frozen=True, eq=False, kw_only=True)
class MetricColumn(StateColumn):
    """The column of a long-format log that names the sensor of each row's value."""

    role: str = "metric"


@dataclass(frozen=True, eq=False, kw_only=True)
class EntityColumn(GroupColumn):
    """A column that identifies the entity of a row, alone or with other such columns."""

    is_integer: bool = False
    """Whether the column had an integer type in training."""

    def parse_value(self, text: str) -> str | int:
        """Convert `text` to an int if the column has an integer type and `text` is an integer."""
        return int(text) if self.is_integer and text.removeprefix("-").isdecimal() else text


@dataclass(frozen=True, eq=False, kw_only=True)
class LogSchema(TableSchema):
    """The schema of a log. Each numeric or categorical sensor is encoded as one numeric feature."""

    MAX_PARTITION_CELLS: ClassVar[float] = inf

    header: tuple[str, ...] = ()
    """The training table's column names in their original order, for input with no header."""
    time_zone: str | None = None
    """The user's time zone for seasonality. If it is set, times with no offset are in UTC."""

    @cached_property
    def time_columns(self) -> list[LogTimeColumn]:
        return [column for column in self.used_columns if isinstance(column, LogTimeColumn)]

    @cached_property
    def entity_columns(self) -> list[EntityColumn]:
        """The columns that together identify a row's entity."""
        return list(self.get_columns_of_type(EntityColumn).values())

    @property
    def n_entities(self) -> int:
        return len(self.entity_columns[0].groups) if self.entity_columns else 1

    def get_entity_name(self, group: int) -> EntityName | None:
        return self.parse_entity_key(tuple(column.groups[group] for column in self.entity_columns))

    def parse_entity_key(self, key: tuple[str, ...]) -> EntityName | None:
        """Convert one string per entity column to the name that the user sees.

        The name is a scalar for one entity column, a tuple for several, and None for none.
        """
        values = tuple(map(EntityColumn.parse_value, self.entity_columns, key))
        return values[0] if len(values) == 1 else values or None

    @cached_property
    def metric_column(self) -> MetricColumn | None:
        """The column of metric names in a long-format log, and None in a wide one."""
        return next(iter(self.get_columns_of_type(MetricColumn).values()), None)

    @cached_property
    def sensor_column_indices(self) -> list[int]:
        """For each sensor, the index of the used column that holds it."""
        if self.metric_column is None:
            return self.scored_indices
        return self.scored_indices * len(self.metric_column.levels)

    @cached_property
    def sensors(self) -> list[ColumnSpec]:
        """The monitored columns. In long format, one copy of the value column per metric."""
        columns = [self.used_columns[index] for index in self.sensor_column_indices]
        if self.metric_column is None:
            return columns
        names = self.metric_column.levels
        return [replace(column, name=name) for column, name in zip(columns, names, strict=True)]

    @cached_property
    def categorical_mask(self) -> np.ndarray:
        """Boolean, shape (n_sensors,): the sensors whose values are category codes.

        A 0/1 column is excluded, because only its data shows whether it is a state or an event.
        """
        return np.array(
            [
                isinstance(sensor, StateColumn) and sensor.levels != ("0", "1")
                for sensor in self.sensors
            ]
        )

    @property
    def follows_dst(self) -> bool:
        """Whether the wall-clock time is known to follow local daylight saving time."""
        column = self.time_columns[0] if self.time_columns else None
        if column and self.time_zone:
            return column.has_utc_offset or column.time_format.startswith("epoch")
        return bool(column and "/" in (column.time_zone or "").removeprefix("Etc/"))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the time columns order the rows. A time of day alone does not."""
        return any(column.time_format not in TIME_OF_DAY_FORMATS for column in self.time_columns)

    @cached_property
    def has_dates(self) -> bool:
        """Whether the times are calendar dates, and not a plain count."""
        return self.is_ordered and all(
            column.time_format != "count" for column in self.time_columns
        )

    def open_raw_dataset(
        self, X: Any, y: Any, device: str, estimator_name: str = "the model"
    ) -> tuple[Self, PartitionedDataset[Any]]:
        if self.time_columns:
            X = copy_time_index_to_column(X, self.time_columns[0].name)
        return super().open_raw_dataset(X, y, device, estimator_name)

    def encode(self, batch: RawBatch, device: str = "cpu") -> EncodedBatch:
        encoded = self.encode_without_warnings(batch, device)
        warn_unknown_series(self, self.find_unknown_series(batch, encoded))
        return encoded

    def encode_without_warnings(self, batch: RawBatch, device: str = "cpu") -> EncodedBatch:
        """Encode `batch` without warning about entities or metrics that have no model."""
        encoded = super().encode(batch, device)
        time, wall_clock = self._parse_times(batch)
        features = (
            encoded.numbers[:] if isinstance(encoded.numbers, ColumnarArray) else encoded.numbers
        )
        if encoded.unseen_column is not None:
            features = self._replace_infinities(features, encoded.unseen_column)
        if self.time_zone:
            wall_clock = _utc_to_wall_clock(time, self.time_zone)
        time = time if self.is_ordered else np.zeros(len(encoded))
        if self.metric_column is None:
            return replace(encoded, numbers=features, time=time, wall_clock=wall_clock)
        value_index = self.input_slices[self.scored_indices[0]].start
        features = encoded.device.take(features.T, np.array([value_index, 1 - value_index])).T
        n_metrics = len(self.metric_column.levels)
        return replace(
            encoded, numbers=features, time=time, wall_clock=wall_clock, n_metrics=n_metrics
        )

    def _parse_times(self, batch: RawBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's time and wall-clock time, summed over the time columns."""
        if len(self.time_columns) == 1:
            return self.time_columns[0].parse_times(batch, self.missing)
        total = np.zeros((2, len(batch.positions)))
        for column in self.time_columns:
            total += column.parse_times(batch, self.missing)
        return total[0], total[1]

    @cached_property
    def series_key_columns(self) -> list[ColumnSpec]:
        """The columns that identify a series: the entity columns, then any metric column."""
        return [*self.entity_columns, *filter(None, [self.metric_column])]

    def find_unknown_series(self, batch: RawBatch, encoded: EncodedBatch) -> set[str]:
        """Return the keys of the series that have no model, with their values joined by " / "."""
        if not self.series_key_columns:
            return set()
        if encoded.group_indices is None:
            is_unknown = np.zeros(len(encoded), bool)
        else:
            is_unknown = to_host(encoded.group_indices) < 0
        if encoded.n_metrics:
            is_unknown |= to_host(encoded.numbers[:, LONG_METRIC_COLUMN]) == encoded.n_metrics
        if not np.count_nonzero(is_unknown):
            return set()
        keys = self._factorize_keys(batch, self.series_key_columns, is_unknown)[0]
        return {" / ".join(key) for key in keys if MISSING_LEVEL not in key}

    def index_unseen_entities(
        self, batch: RawBatch, group: np.ndarray
    ) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """Return the keys of the entities that have no model, and `group` with indices for them.

        The new indices start at `n_entities`. A row with an incomplete key keeps `NO_CODE`.
        """
        if not (self.entity_columns and np.count_nonzero(is_unknown := group < 0)):
            return [], group
        keys, inverse = self._factorize_keys(batch, self.entity_columns, is_unknown)
        unseen_keys = [key for key in dict.fromkeys(keys) if MISSING_LEVEL not in key]
        indices = {key: index for index, key in enumerate(unseen_keys, self.n_entities)}
        group = group.copy()
        group[is_unknown] = np.array([indices.get(key, NO_CODE) for key in keys])[inverse]
        return unseen_keys, group

    def _factorize_keys(
        self, batch: RawBatch, columns: Sequence[ColumnSpec], row_mask: np.ndarray
    ) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """Return the distinct keys of `columns` in the selected rows, and each row's key index."""
        column_levels, column_codes = zip(
            *(batch.factorize_column(column.name, self.missing) for column in columns), strict=True
        )
        row_codes = np.column_stack([to_host(codes)[row_mask] for codes in column_codes])
        unique_codes, inverse = np.unique(row_codes, axis=0, return_inverse=True)
        keys = [
            tuple(levels[code] for levels, code in zip(column_levels, codes, strict=True))
            for codes in unique_codes
        ]
        return keys, inverse

    def _replace_infinities(self, features: Array, unseen_column: Array) -> Array:
        """Encode an infinity that was not in training as a value far above the sensor's range."""
        device = get_device(features)
        column_indices = [
            index for index, column in enumerate(self.used_columns) if column.n_features
        ]
        replacements = np.zeros(len(column_indices))
        for feature_index, column in enumerate(
            self.used_columns[index] for index in column_indices
        ):
            if isinstance(column, NumericColumn):
                low, high = column.transform(np.array([column.low, column.high]))
                value_range = high - low or abs(high) or 1
                replacements[feature_index] = high + _INFINITY_RANGE_FACTOR * value_range
        with device.activate():
            xp = device.xp
            is_unseen = unseen_column[:, None] == device.put(column_indices, np.int32)
            return xp.where(
                is_unseen, xp.astype(device.put(replacements), features.dtype), features
            )

    @cached_property
    def _state_columns(self) -> dict[int, StateColumn]:
        return self.get_columns_of_type(StateColumn)

    def _iter_feature_blocks(self, batch: RawBatch) -> Iterator[IndexedBlock]:
        yield from super()._iter_feature_blocks(batch)
        if self._state_columns:
            xp = batch.device.xp
            codes = batch.encode_levels(list(self._state_columns.values()), self.missing)
            is_missing = codes == NO_CODE
            values = xp.where(is_missing, xp.nan, xp.astype(codes, batch.float_dtype))
            yield list(self._state_columns), EncodedBlock(values, is_missing)

    def decode_timestamp(self, time: float, wall_clock: float, row_index: float) -> Any:
        """Convert a `RowTimestamp` to the input's representation.

        The result is a datetime, a time of day, a count, or `row_index` if there is no time
        column. It is None if the time is missing.
        """
        if not self.time_columns:
            return int(row_index)
        if not np.isfinite(wall_clock):
            return None
        if self.is_ordered and not self.has_dates:
            return int(wall_clock) if float(wall_clock).is_integer() else float(wall_clock)
        local_time = _NAIVE_UNIX_EPOCH + timedelta(seconds=wall_clock)
        column = self.time_columns[0]
        if not self.has_dates:
            return local_time.time()
        if self.time_zone and not column.has_utc_offset:  # naive UTC, as in the input
            return _NAIVE_UNIX_EPOCH + timedelta(seconds=time)
        if time_zone := self.time_zone or column.time_zone:
            return pa.scalar(round(time * 1e6), pa.timestamp("us", time_zone)).as_py()
        utc_offset = round(wall_clock - time)
        if not column.has_utc_offset:
            return local_time
        tzinfo = timezone(timedelta(seconds=utc_offset)) if utc_offset else UTC
        return local_time.replace(tzinfo=tzinfo)


def warn_unknown_series(schema: LogSchema, unknown_series: set[str]) -> None:
    if unknown_series:
        column_names = " / ".join(column.name for column in schema.series_key_columns)
        warn(
            f"There is no model for {column_names} {format_list(sorted(unknown_series), 10)}, so "
            "those rows are not scored. Incidents are reported for a new entity after its first "
            f"{ENTITY_WARMUP_ROWS} rows, and partial_fit adds it to the model."
        )


def warn_unkeyed_rows(row_count: int) -> None:
    if row_count:
        warn(f"{row_count:,} row(s) have a missing time or entity, so they are not scored.")

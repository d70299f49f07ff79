"""Infer the time columns of a log, and their formats."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.inference.column_names import is_date_part_name, tokenize_name
from gpu_anomaly.inference.datetimes import (
    infer_time_format,
    is_day_first,
    is_time_name,
)
from gpu_anomaly.inference.profiling import profile_table
from gpu_anomaly.inference.schema import ColumnOptions, ensure_list, resolve_column_names
from gpu_anomaly.monitoring.schema import LogTimeColumn
from gpu_anomaly.preprocessing.datetime_parsing import TIME_OF_DAY_FORMATS, parse_times
from gpu_anomaly.preprocessing.frames import ArrowBatch, get_header
from gpu_anomaly.preprocessing.time_order import DAY
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.typing import ColumnSelection

_TIME_INFERENCE_ROWS = 100_000
_TIME_COUNTER_WORDS = {"cycle", "cycles", "step", "tick", "elapsed", "sample", "seconds"}


class TimeColumnInference:
    """Infers the time columns of a table from its first rows, or from a sample if necessary.

    Parameters
    ----------
    dataset : PartitionedDataset of ArrowBatch
    options : ColumnOptions
        The user's `columns`, `exclude`, `by` and `missing` options.
    time : "auto", column, list of columns or None
        The time column, or a date column and a time-of-day column. "auto" detects them.
    day_first : bool or None
        Whether the day precedes the month in ambiguous dates. None infers it.
    """

    def __init__(
        self,
        dataset: PartitionedDataset[ArrowBatch],
        options: ColumnOptions,
        time: ColumnSelection,
        day_first: bool | None,
    ) -> None:
        self.dataset = dataset
        self.options = options
        self.day_first = day_first
        self.header = header = get_header(dataset)
        self.missing = (*map(str, ensure_list(options.missing)), *header.missing)
        first_batch = dataset.get_first_partition()
        n_head_rows = min(len(first_batch.positions), _TIME_INFERENCE_ROWS)
        self.head = first_batch.take(np.arange(n_head_rows))
        self.by = resolve_column_names(header, options.by, "by")
        self.selected_columns = resolve_column_names(header, options.columns, "columns")
        reserved = {
            *resolve_column_names(header, options.exclude, "exclude"),
            *self.by,
            header.label,
        }
        self.available_columns = [name for name in header.names if name not in reserved]
        self._is_auto = isinstance(time, str) and time == "auto"
        self._requested_columns = (
            [] if self._is_auto else resolve_column_names(header, time, "time")
        )

    def _get_head_column(self, name: str) -> pa.Array:
        return self.head.record_batch.column(name)

    def _is_time_counter(self, name: str) -> bool:
        """Return whether `name` is a numeric column, named as a time, that rarely decreases."""
        if not (is_time_name(name) or _TIME_COUNTER_WORDS & set(tokenize_name(name)[:1])):
            return False
        lowercase_names = {other.lower() for other in self.header.names}
        if is_date_part_name(name) and {"month", "mnth"} & lowercase_names:
            return False  # a day of the month resets
        steps = np.diff(parse_times(self._get_head_column(name), "count")[0])
        is_increasing = bool(np.sum(steps > 0) > 10 * (np.sum(steps < 0) + 1))
        return is_increasing and name not in self.selected_columns

    @cached_property
    def time_formats(self) -> dict[str, str]:
        """The format of each time column: of one column, a date and a time of day, or none."""
        names = self.available_columns if self._is_auto else self._requested_columns
        formats = {
            name: infer_time_format(
                name,
                self._get_head_column(name),
                is_declared=not self._is_auto,
                allow_numeric_time_of_day=True,
            )
            for name in names
        }
        if not self._is_auto:
            return self._validate_requested_formats(formats)
        date_columns = [
            name for name in formats if formats[name] not in (None, *TIME_OF_DAY_FORMATS)
        ]
        clock_columns = [
            name for kind in TIME_OF_DAY_FORMATS for name in formats if formats[name] == kind
        ]
        if not date_columns:
            candidates = [(name, "count") for name in names if self._is_time_counter(name)]
            candidates += [
                (name, "time of day") for name in formats if formats[name] == "time of day"
            ]
            return dict(candidates[:1])
        wall_clocks = {
            name: parse_times(self._get_head_column(name), formats[name] or "")[0]
            for name in date_columns
        }

        def compute_monotonicity(name: str) -> int:
            return round(abs(np.nansum(np.sign(np.diff(wall_clocks[name])))) / 10)

        # The most monotonic column is the logging time, rather than, say, a manufacturing date.
        best_column = max(date_columns, key=compute_monotonicity)
        is_date_only = not np.nansum(wall_clocks[best_column] % DAY)
        time_columns = [best_column, *clock_columns[:1]] if is_date_only else [best_column]
        return {name: formats[name] or "" for name in time_columns}

    def _validate_requested_formats(self, detected: dict[str, str | None]) -> dict[str, str]:
        """Return the formats of the columns that `time` names, with the date first."""
        formats = {name: kind or "count" for name, kind in detected.items()}
        if len(formats) == 1:
            formats = {
                name: "count" if kind in TIME_OF_DAY_FORMATS[1:] else kind
                for name, kind in formats.items()
            }
        is_time_of_day = sorted(kind in TIME_OF_DAY_FORMATS for kind in formats.values())
        if len(formats) > 1 and (is_time_of_day != [False, True] or "count" in formats.values()):
            raise ValueError(
                "time must be one column, or a date and a time of day, got "
                f"{format_list(list(formats))}."
            )
        for name, kind in formats.items():
            values = self._get_head_column(name)
            if len(values) and np.isnan(parse_times(values, kind)[0]).all() and kind == "count":
                raise ValueError(f"The time column {name!r} holds neither dates nor numbers.")
        return dict(sorted(formats.items(), key=lambda item: item[1] in TIME_OF_DAY_FORMATS))

    def build_time_columns(self, allow_ambiguous: bool = False) -> list[LogTimeColumn]:
        """Build the time columns.

        With `allow_ambiguous`, dates whose day and month order is unknown are read month first,
        instead of raising ValueError.
        """
        return [
            self._build_time_column(name, time_format, allow_ambiguous)
            for name, time_format in self.time_formats.items()
        ]

    def _build_time_column(
        self, name: str, time_format: str, allow_ambiguous: bool
    ) -> LogTimeColumn:
        values = self._get_head_column(name)
        day_first = self.day_first
        if day_first is None and time_format == "stamp":
            try:
                day_first = self._is_day_first(name, self.head)
            except ValueError:
                if not allow_ambiguous:
                    sample = profile_table(self.dataset, self.time_formats, self.missing).sample
                    day_first = self._is_day_first(name, sample)
        descriptions = {
            "stamp": "dates, day first" if day_first else "dates",
            "count": "a numeric time index",
        }
        utc_offsets = parse_times(values, time_format, bool(day_first))[1]
        return LogTimeColumn(
            name=name,
            why=descriptions.get(time_format, time_format),
            time_format=time_format,
            day_first=bool(day_first),
            time_zone=getattr(values.type, "tz", None),
            has_utc_offset=not np.isnan(utc_offsets).all(),
        )

    def _is_day_first(self, name: str, batch: ArrowBatch) -> bool:
        time_of_day = sum(
            parse_times(batch.record_batch.column(other), time_format)[0]
            for other, time_format in self.time_formats.items()
            if other != name
        )
        return is_day_first(name, batch.record_batch.column(name), time_of_day)

    def parse_times(self, batch: ArrowBatch, time_columns: list[LogTimeColumn]) -> np.ndarray:
        """Return the time of each row of `batch`, summed over `time_columns`."""
        time = np.zeros(len(batch.positions))
        for column in time_columns:
            values = batch.record_batch.column(column.name)
            wall_clock, utc_offset = parse_times(values, column.time_format, column.day_first)
            time += wall_clock - np.nan_to_num(utc_offset)
        return time

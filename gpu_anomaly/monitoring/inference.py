"""Infer the schema of a log: its entities, metrics and counters, and whether it is a log at all."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.inference.column_names import (
    is_date_part_name,
    is_id_name,
    is_label_name,
    tokenize_name,
)
from gpu_anomaly.inference.date_parts import build_date_part_columns, find_date_parts_by_value
from gpu_anomaly.inference.datetimes import is_time_name
from gpu_anomaly.inference.profiling import MAX_GROUPS, TableProfile, profile_table
from gpu_anomaly.inference.roles import describe_numeric_encoding
from gpu_anomaly.inference.schema import infer_table_schema, resolve_column_names
from gpu_anomaly.inference.sentinels import mask_sentinels
from gpu_anomaly.monitoring.counters import infer_counter_direction
from gpu_anomaly.monitoring.schema import (
    EntityColumn,
    LogSchema,
    LogTimeColumn,
    MetricColumn,
    StateColumn,
)
from gpu_anomaly.monitoring.seasonality import estimate_period
from gpu_anomaly.monitoring.time_inference import TimeColumnInference
from gpu_anomaly.preprocessing.arrow_types import is_numeric_type, is_string_type
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL, is_missing_token, normalize_level
from gpu_anomaly.preprocessing.columns import (
    CategoricalColumn,
    ColumnSpec,
    ConstantColumn,
    NumericColumn,
    ScalarColumn,
    SkippedColumn,
)
from gpu_anomaly.preprocessing.frames import ArrowBatch, RawBatch
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector, parse_sentinels
from gpu_anomaly.preprocessing.time_order import DAY, LogBatch

MIN_ENTITY_ROWS = 30
"""The number of rows that an entity needs in order to get a model."""

_MAX_SAMPLED_MEASUREMENTS = 16
_MAX_SMOOTHNESS_TEST_ROWS = 1000
_MAX_SERIES_KEY_COLUMNS = 3
_MAX_COMPOSITE_KEY_CANDIDATES = 6  # only the first candidates are tried in combination
# The minimum lag-1 rank autocorrelation of a column, and the fraction of columns that must have it.
_MIN_SERIAL_DEPENDENCE = 0.25
_AUTOCORRELATION_STANDARD_ERRORS = 3.5
# Bounds on the ratio of the 80th to the 20th percentile of the sampling intervals. Sampling is
# regular below the first, and event-driven above the second. A Poisson process has a ratio of 7.
_MAX_REGULAR_INTERVAL_RATIO = 1.5
_MIN_RANDOM_INTERVAL_RATIO = 5
_MIN_ROWS_PER_TIME_STEP = 1.5  # for an entity's metrics to count as sampled together
_MAX_JOINT_METRICS = 500
_METRIC_NAME_WORDS = {
    *("metric", "metrics", "variable", "measurement", "measure", "field", "parameter", "param"),
    *("signal", "tag", "channel", "kpi", "quantity", "indicator", "counter"),
}
_METRIC_OR_ENTITY_NAME_WORDS = {"name", "key", "item", "sensor", "type"}
_VALUE_NAME_WORDS = {"value", "values", "val", "reading"}

_MAX_SENSORS = 2000
_MAX_UNIT_SIGNAL = 2  # in a sensor that stays at or below this, -1 is a reading, not a sentinel


class SeriesKeys(NamedTuple):
    """The names of the columns that identify a row's series."""

    entity_columns: list[str]
    metric_column: str | None = None
    value_column: str | None = None
    """In a long-format log, the columns of each row's metric name and of its value."""

    @property
    def all_columns(self) -> list[str]:
        """The entity columns, then any metric column."""
        return [*self.entity_columns, *filter(None, [self.metric_column])]


class SeriesInference:
    """Infers the series structure of a table from its first rows.

    If `sample_all_rows` is true, key detection also uses a sample of the whole table.
    """

    def __init__(
        self,
        time_inference: TimeColumnInference,
        time_columns: list[LogTimeColumn],
        sample_all_rows: bool,
    ) -> None:
        self.time_inference = time_inference
        self.time_columns = time_columns
        self.sample_all_rows = sample_all_rows
        self.head = time_inference.head
        self.is_ordered = bool(time_columns) and time_columns[0].time_format != "time of day"
        self.time = time_inference.parse_times(self.head, time_columns) * self.is_ordered

    @cached_property
    def _key_candidates(self) -> list[str]:
        inference = self.time_inference
        reserved = {*inference.time_formats, *inference.selected_columns}
        return [
            name
            for name in inference.available_columns
            if name not in reserved and _is_series_key_candidate(self.head, name)
        ]

    def _factorize(self, batch: ArrowBatch, names: Sequence[str]) -> np.ndarray:
        """Return each row's group index, for the combination of the columns `names`."""
        group = np.zeros(len(batch.positions), np.int64)
        for name in names:
            levels, codes = batch.factorize_column(name, self.time_inference.missing)
            group = np.unique(group * len(levels) + codes, return_inverse=True)[1]
        return group

    def _iter_batches(self) -> Iterator[ArrowBatch]:
        yield self.head
        if self.sample_all_rows and self._key_candidates:
            inference = self.time_inference
            names = [*inference.time_formats, *inference.by, *self._key_candidates]
            yield profile_table(inference.dataset, names, inference.missing).sample

    @cached_property
    def keys(self) -> SeriesKeys:
        by = self.time_inference.by
        if not self.is_ordered:
            return SeriesKeys(by)
        names = by
        if not by or self._find_value_column(by):
            for batch in self._iter_batches():
                names = names + self._find_keys_from_times(batch, names)
            while (not by or names == by) and (name := self._find_interleaved_key(names)):
                names = [*names, name]
        inferred = [name for name in names if name not in by]
        value = self._find_value_column(names)
        if value and (metric := self._find_metric_column(inferred, names, value)):
            entity_columns = [name for name in names if name != metric]
            if self._are_metrics_synchronous(entity_columns, metric):
                return SeriesKeys(entity_columns, metric, value)
            return SeriesKeys(names)
        return SeriesKeys(by or names)

    def _find_keys_from_times(self, batch: ArrowBatch, known_keys: list[str]) -> list[str]:
        """Find the columns to add to `known_keys` so that each group has its own time sequence.

        Fewer columns are preferred, and then fewer groups.
        """
        time = self.time_inference.parse_times(batch, self.time_columns)
        rows = np.flatnonzero(~np.isnan(time))
        # Offset the time ranks so that the known series occupy disjoint ranges.
        ranks = np.unique(time[rows], return_inverse=True)[1]
        known_group = self._factorize(batch, known_keys)[rows]
        order = np.argsort(known_group, kind="stable")
        direction = -1 if np.sum(np.sign(np.diff(ranks[order]))) < 0 else 1
        time = (ranks + direction * known_group * len(rows))[order].astype(float)
        candidates = [name for name in self._key_candidates if name not in known_keys]
        for n_keys in range(1, _MAX_SERIES_KEY_COLUMNS + 1 - len(known_keys)):
            pool = candidates if n_keys == 1 else candidates[:_MAX_COMPOSITE_KEY_CANDIDATES]
            group_counts = {}
            for names in combinations(pool, n_keys):
                group = self._factorize(batch, [*known_keys, *names])[rows][order]
                if _has_time_sequence_per_group(time, group):
                    group_counts[names] = len(np.unique(group))
            if group_counts or _is_strictly_monotonic(time):
                return list(min(group_counts, key=group_counts.__getitem__, default=()))
        return []

    def _find_interleaved_key(self, known_keys: list[str]) -> str | None:
        """Find a column whose values alternate in time, and whose groups are smoother series."""
        if len(known_keys) >= _MAX_SERIES_KEY_COLUMNS:
            return None
        known_group = self._factorize(self.head, known_keys)
        order = np.lexsort((self.time, known_group))
        group_counts = {}
        for name in self._key_candidates:
            if name in known_keys:
                continue
            group = self._factorize(self.head, [*known_keys, name])
            alternates = np.count_nonzero(np.diff(group[order])) > 0.3 * len(order)
            if alternates and self._is_smoother(group, known_group, [*known_keys, name]):
                group_counts[name] = len(np.unique(group))
        return min(group_counts, key=group_counts.__getitem__, default=None)

    def _is_smoother(self, group: np.ndarray, known_group: np.ndarray, keys: list[str]) -> bool:
        """Return whether `group` makes most columns more autocorrelated than `known_group`."""
        split_series, mixed_series = (
            [rows[:_MAX_SMOOTHNESS_TEST_ROWS] for rows in _get_largest_series(self.time, grouping)]
            for grouping in (group, known_group)
        )
        is_improved = []
        for name, values in self._sampled_measurements.items():
            split_correlation, n_rows = _compute_rank_autocorrelation(values, split_series)
            if n_rows and name not in keys:
                mixed_correlation = _compute_rank_autocorrelation(values, mixed_series)[0]
                margin = _AUTOCORRELATION_STANDARD_ERRORS / np.sqrt(n_rows)
                is_improved.append(1 - split_correlation + margin < 0.8 * (1 - mixed_correlation))
        return any(is_improved) and bool(np.mean(is_improved) >= 0.5)

    def _find_value_column(self, keys: list[str]) -> str | None:
        """Return the only numeric column, or one named as a value if a metric column exists."""
        names = [name for name in self._sampled_measurements if name not in keys]
        value_names = [name for name in names if _name_contains_any(name, _VALUE_NAME_WORDS)]
        if len(value_names) == 1 and any(
            _name_contains_any(name, _METRIC_NAME_WORDS) for name in self._key_candidates
        ):
            return value_names[0]
        return names[0] if len(names) == 1 else None

    def _find_metric_column(
        self, inferred_keys: list[str], keys: list[str], value_column: str
    ) -> str | None:
        """Choose among `inferred_keys` by name, or else by the between-group variance of values."""
        for name in inferred_keys:
            if _name_contains_any(name, _METRIC_NAME_WORDS):
                return name
        if len(keys) < 2:
            return None
        for name in reversed(inferred_keys):
            if _name_contains_any(name, _METRIC_OR_ENTITY_NAME_WORDS):
                return name
        if not _name_contains_any(value_column, _VALUE_NAME_WORDS):
            return None
        get_variance = partial(self._compute_between_group_variance, value_column)
        return max(inferred_keys, key=get_variance, default=None)

    def _compute_between_group_variance(self, value_column: str, key: str) -> float:
        values = np.arcsinh(np.nan_to_num(self._sampled_measurements[value_column]))
        group = self._factorize(self.head, [key])
        return float(np.var((np.bincount(group, values) / np.bincount(group))[group]))

    def _are_metrics_synchronous(self, entity_columns: list[str], metric_column: str) -> bool:
        """Return whether the metrics share times. If they do not, each gets its own model."""
        n_metrics = len(np.unique(self._factorize(self.head, [metric_column])))
        time_steps = np.unique(np.c_[self._factorize(self.head, entity_columns), self.time], axis=0)
        share_times = len(self.time) >= _MIN_ROWS_PER_TIME_STEP * len(time_steps)
        return n_metrics == 1 or (n_metrics <= _MAX_JOINT_METRICS and share_times)

    def iter_measurements(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each numeric column's name and first rows. Missing and infinite values are NaN."""
        inference = self.time_inference
        number_formats = NumberFormatDetector(
            self.head.record_batch,
            self.head.make_cell_error,
            inference.missing,
            inference.header.decimal,
        )
        for name in inference.selected_columns or inference.available_columns:
            is_time = name in inference.time_formats or is_date_part_name(name)
            if not (is_time or is_label_name(name)):
                with suppress(ValueError):  # the fit reports the error if it uses the column
                    values = mask_sentinels(
                        number_formats.parse(name).values, parse_sentinels(inference.missing)
                    )
                    if not np.isnan(values).all():
                        yield name, np.where(np.isinf(values), np.nan, values)

    @cached_property
    def _sampled_measurements(self) -> dict[str, np.ndarray]:
        return dict(islice(self.iter_measurements(), _MAX_SAMPLED_MEASUREMENTS))

    @cached_property
    def _series_rows(self) -> list[np.ndarray]:
        return _get_largest_series(self.time, self._factorize(self.head, self.keys.all_columns))

    def is_counter(self, name: str, values: np.ndarray) -> bool:
        """Return whether a column is cumulative in some series, and is not an id or a time."""
        if is_id_name(name, high_cardinality=True) or is_time_name(name):
            return False
        return any(infer_counter_direction(values[rows]) for rows in self._series_rows)

    def is_row_number(self, values: np.ndarray) -> bool:
        """Return whether `values` has a constant step, in input order or within each series."""
        for sequences in ([np.arange(len(values))], self._series_rows):
            if sequences:
                steps = np.hstack([np.diff(values[rows]) for rows in sequences])
                if np.mean(steps == np.median(steps)) > 0.9:
                    return True
        return False

    def is_log(self) -> bool:
        """Return whether enough columns are serially dependent."""
        if not self._series_rows:
            return False
        intervals = np.hstack([np.diff(self.time[rows]) for rows in self._series_rows])
        low, high = np.quantile(intervals, [0.2, 0.8])
        is_regular = high < _MAX_REGULAR_INTERVAL_RATIO * low or not self.is_ordered
        results = (
            self._is_serially_dependent(name, values, is_regular)
            for name, values in self.iter_measurements()
            if name not in self.keys.all_columns
        )
        votes = [result for result in results if result is not None]
        if len(votes) == 1 and low == high and self._is_regular_univariate(float(low)):
            return True
        if is_regular or not any(votes):
            return any(votes) and bool(np.mean(votes) >= _MIN_SERIAL_DEPENDENCE)
        # An event table has random arrival times and an independent category in each row. It often
        # has autocorrelated columns too, such as a balance or an exchange rate.
        has_random_times = high > _MIN_RANDOM_INTERVAL_RATIO * low
        return bool(np.mean(votes) > 0.5 and not (has_random_times and self._has_random_category()))

    def _is_regular_univariate(self, interval: float) -> bool:
        """Test for one column, at an interval that divides a day: a log, even if it is noise."""
        inference = self.time_inference
        names = {*inference.available_columns} - {*inference.time_formats, *self.keys.all_columns}
        divides_day = (
            self.time_columns[0].time_format != "count" and interval > 0 and DAY % interval == 0
        )
        return divides_day and sum(not is_label_name(name) for name in names) == 1

    def _is_serially_dependent(
        self, name: str, values: np.ndarray, is_regular: bool
    ) -> bool | None:
        """Return None if the column gives no evidence, as for a constant."""
        if self.is_counter(name, values) and not self.is_row_number(values):
            return True if is_regular or len(self._sampled_measurements) == 1 else None
        correlation, n_rows = _compute_rank_autocorrelation(values, self._series_rows)
        if not n_rows:
            return None
        threshold = max(_MIN_SERIAL_DEPENDENCE, _AUTOCORRELATION_STANDARD_ERRORS / np.sqrt(n_rows))
        periods = (estimate_period(values[rows]) for rows in self._series_rows)
        return correlation > threshold or (is_regular and any(periods))

    def _has_random_category(self) -> bool:
        """Return whether a categorical column changes about as often as independent draws would."""
        rows = np.hstack(self._series_rows)
        excluded = {*self.keys.all_columns, *self._sampled_measurements}
        for name in set(self._key_candidates) - excluded:
            codes = self._factorize(self.head, [name])[rows]
            expected_change_rate = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
            if np.mean(codes[1:] != codes[:-1]) > expected_change_rate / 2 > 0.1:
                return True
        return False


def is_time_series(time_inference: TimeColumnInference) -> bool:
    """Return whether a table has a time column and serially dependent rows."""
    if not time_inference.time_formats or len(time_inference.head.positions) < 2 * MIN_ENTITY_ROWS:
        return False
    time_columns = time_inference.build_time_columns(allow_ambiguous=True)
    return SeriesInference(time_inference, time_columns, sample_all_rows=False).is_log()


def _name_contains_any(name: str, words: set[str]) -> bool:
    return bool(words.intersection(tokenize_name(name)))


def _is_strictly_monotonic(time: np.ndarray) -> bool:
    steps = np.diff(time)
    return not (np.any(steps <= 0) and np.any(steps >= 0))


def _is_series_key_candidate(batch: RawBatch, name: str) -> bool:
    """Return whether the column `name` holds repeated strings or integers."""
    column = batch.get_column(name)
    if not (
        is_string_type(column.type)
        or is_numeric_type(column.type)
        or pa.types.is_dictionary(column.type)
    ):
        return False
    if is_date_part_name(name) or len(pc.unique(column)) > min(len(column) // 2, MAX_GROUPS):
        return False
    levels = {level for level in batch.factorize_column(name)[0] if not is_missing_token(level)}
    decimals = {level for level in levels if re.fullmatch(r"-?[0-9]*[.][0-9]+", level)}
    # Decimals are identifiers, such as versions, if the column also has text, or if one number has
    # two spellings.
    has_text = any(level[:1].isalpha() for level in levels)
    return not decimals or has_text or len(set(map(normalize_level, decimals))) < len(decimals)


def _has_time_sequence_per_group(time: np.ndarray, group: np.ndarray) -> bool:
    """Return whether the groups cover the same period one after another, or share their times."""
    if len(time) < 2 * MIN_ENTITY_ROWS or not 1 < len(np.unique(group)) <= len(time) / 2:
        return False
    rows = np.argsort(group, kind="stable")
    is_same_group = np.diff(group[rows]) == 0
    steps = np.diff(time[rows])[is_same_group]
    direction = 1 if np.sum(steps > 0) >= np.sum(steps < 0) else -1
    ranks = np.unique(direction * time, return_inverse=True)[1]
    unordered_fraction = _compute_out_of_order_fraction(ranks)
    if unordered_fraction > 0.1:
        grouped_ranks = (ranks + len(time) * group.astype(int))[rows]
        if _compute_out_of_order_fraction(grouped_ranks) < unordered_fraction / 20:
            return True
    duplicate_rate = np.mean(np.diff(np.sort(time)) == 0)
    group_duplicate_rate = np.mean(np.diff(time[np.lexsort((time, group))])[is_same_group] == 0)
    has_enough_rows = len(np.unique(group)) * MIN_ENTITY_ROWS <= len(time)
    return bool(
        duplicate_rate > 0.1 and group_duplicate_rate < duplicate_rate / 50 and has_enough_rows
    )


def _compute_out_of_order_fraction(ranks: np.ndarray) -> float:
    """Return the fraction of rows whose time rank does not exceed that of every preceding row."""
    return float(np.mean(ranks[1:] <= np.maximum.accumulate(ranks)[:-1]))


def _get_largest_series(time: np.ndarray, group: np.ndarray) -> list[np.ndarray]:
    """Return the row indices, in time order, of up to five of the largest groups."""
    order = LogBatch(np.empty(0), time, time, group).order
    spans = sorted(order.get_spans(), key=lambda span: span[1] - span[2])[:5]
    return [
        order.indices[start:stop] for _, start, stop in spans if stop - start >= MIN_ENTITY_ROWS
    ]


def _compute_rank_autocorrelation(
    column: np.ndarray, series_rows: Sequence[np.ndarray]
) -> tuple[float, int]:
    """Return the pooled lag-1 rank autocorrelation, and the number of values that it uses.

    Monotonic series, such as constants and counters, are skipped.
    """
    sum_of_products = 0.0
    sum_of_squares = 0.0
    n_values = 0
    for rows in series_rows:
        values = column[rows][~np.isnan(column[rows])]
        steps = np.diff(values)
        if (steps > 0).any() and (steps < 0).any():
            _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
            ranks = (np.cumsum(counts) - counts / 2)[inverse] - len(values) / 2
            sum_of_products += float(ranks[1:] @ ranks[:-1])
            sum_of_squares += float(ranks @ ranks)
            n_values += len(values)
    return sum_of_products / (sum_of_squares or 1), n_values


def infer_log_schema(
    time_inference: TimeColumnInference, time_zone: str | None = None
) -> LogSchema:
    """Infer the role of every column of the table that `time_inference` describes."""
    header = time_inference.header
    time_formats = time_inference.time_formats
    time_columns = time_inference.build_time_columns()
    series = SeriesInference(time_inference, time_columns, sample_all_rows=True)
    keys = series.keys
    measurements = {
        name: values for name, values in series.iter_measurements() if name not in keys.all_columns
    }
    counters = [name for name, values in measurements.items() if series.is_counter(name, values)]
    if len(measurements) > 1:
        counters = [name for name in counters if not series.is_row_number(measurements[name])]
    selected = [name for name in time_inference.selected_columns if name not in time_formats]
    if keys.metric_column and keys.value_column:
        selected = [keys.metric_column, keys.value_column]
    excluded = [
        *resolve_column_names(header, time_inference.options.exclude, "exclude"),
        *time_formats,
    ]
    options = time_inference.options._replace(
        columns=selected, exclude=excluded, by=keys.entity_columns
    )
    table_schema, profile, *_ = infer_table_schema(
        time_inference.dataset, options, required_columns=counters
    )

    date_parts = []
    if not selected:
        date_parts = [name for name in time_inference.available_columns if is_date_part_name(name)]
        if series.is_ordered and time_columns[0].time_format != "count":
            date_parts += find_date_parts_by_value(series.time, measurements)
    overrides: dict[str, ColumnSpec] = dict(build_date_part_columns(date_parts))
    key_columns = _build_series_key_columns(keys, profile, time_inference.by)
    overrides |= {column.name: column for column in (*time_columns, *key_columns)}
    arguments = {field.name: getattr(table_schema, field.name) for field in fields(table_schema)}
    arguments["columns"] = tuple(
        overrides.get(column.name)
        or _convert_to_sensor(column, column.name in counters, column.name == keys.value_column)
        for column in table_schema.columns
    )
    schema = LogSchema(**arguments, header=header.names)
    _validate_log_size(schema, header.source_name)
    if time_zone and not schema.has_dates:
        raise ValueError(
            f"{header.source_name} has no dates, so time_zone={time_zone!r} does not apply."
        )
    # Dates with no time of day are the same in every time zone.
    return replace(schema, time_zone=time_zone) if np.nansum(series.time % DAY) else schema


def _build_series_key_columns(
    keys: SeriesKeys, profile: TableProfile, by: list[str]
) -> list[ColumnSpec]:
    """Build the entity columns and any metric column. `by` is the user's choice, if any."""
    groups = sorted(
        group for group, n_rows in profile.group_counts.items() if n_rows >= MIN_ENTITY_ROWS
    )
    why = f"one model per entity ({len(groups):,} in total)"
    if keys.entity_columns != by:
        why += ", since each has its own time sequence"
    columns: list[ColumnSpec] = [
        EntityColumn(
            name=name,
            why=why,
            groups=tuple(group[profile.by.index(name)] for group in groups),
            is_integer=pa.types.is_integer(profile.sample.record_batch.column(name).type),
        )
        for name in keys.entity_columns
    ]
    if metric := keys.metric_column:
        levels = set(profile.value_counts[metric] or profile.sample.factorize_column(metric)[0]) - {
            MISSING_LEVEL
        }
        why = f"{len(levels):,} metric(s), scored jointly"
        columns.append(MetricColumn(name=metric, why=why, levels=tuple(sorted(levels))))
    return columns


def _convert_to_sensor(column: ColumnSpec, is_counter: bool, is_long_value: bool) -> ColumnSpec:
    """Convert a column of a table schema to its equivalent in a log schema.

    `is_long_value` marks the column of a long-format log that holds the values of every metric.
    """
    if column.role == "skipped":
        return column
    if isinstance(column, ConstantColumn):
        inherited = {field.name: getattr(column, field.name) for field in fields(ScalarColumn)}
        value = column.constant
        return NumericColumn(**inherited, low=value, median=value, high=value)
    if isinstance(column, CategoricalColumn) and not column.allow_unseen and not is_long_value:
        levels = tuple(sorted(column.levels + column.rare_levels))
        return StateColumn(name=column.name, why=column.why, levels=levels)
    if not isinstance(column, NumericColumn):
        return SkippedColumn(name=column.name, why="neither a measurement nor a state")
    if is_long_value:
        return replace(column, asinh_scale=0.0, sentinels=(), why="the value of each row's metric")
    if is_counter:
        return replace(column, asinh_scale=0.0, why="a cumulative counter, scored by its rate")
    if column.sentinels == (-1,) and (column.min_value < 0 or column.max_value <= _MAX_UNIT_SIGNAL):
        notes = describe_numeric_encoding(sentinels=(), asinh_scale=column.asinh_scale)
        return replace(column, sentinels=(), why="; ".join(notes))
    return column


def _validate_log_size(schema: LogSchema, table_name: str) -> None:
    if not schema.scored_indices:
        raise ValueError(f"{table_name} has no column of measurements or states to monitor.")
    if len(schema.sensors) > _MAX_SENSORS:
        raise ValueError(
            f"A monitor supports up to {_MAX_SENSORS:,} columns, got {len(schema.sensors):,}. "
            "Select a subset with columns= or --columns."
        )
    if schema.n_rows < MIN_ENTITY_ROWS or not schema.n_entities:
        raise ValueError(
            f"A monitor requires at least {MIN_ENTITY_ROWS} rows per entity, and works better with "
            f"thousands. {table_name} has {schema.n_rows:,} normal rows in total."
        )

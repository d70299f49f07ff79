"""Fit a model for each entity of a log, and update it with a later healthy period."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.calibration.thresholds import Calibration, compute_entity_threshold
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.threads import limit_blas_threads
from gpu_anomaly.monitoring.features import Segment
from gpu_anomaly.monitoring.historical_limits import HistoricalLimits
from gpu_anomaly.monitoring.inference import MIN_ENTITY_ROWS
from gpu_anomaly.monitoring.schema import LogSchema, MetricColumn, StateColumn
from gpu_anomaly.monitoring.scorer import EntityModel, LogScorer
from gpu_anomaly.monitoring.seasonality_fitting import SamplingInfo
from gpu_anomaly.monitoring.series_fitting import adapt_to_segment, fit_series, fits_segment
from gpu_anomaly.monitoring.subsequences import MAX_SUBSEQUENCE_ROWS
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL
from gpu_anomaly.preprocessing.columns import ColumnSpec
from gpu_anomaly.preprocessing.datetime_parsing import Period
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import ArrowBatch, RawBatch
from gpu_anomaly.preprocessing.log_conversion import to_log_batch
from gpu_anomaly.preprocessing.time_order import (
    LogBatch,
    concat_log_batches,
    estimate_intervals,
    pivot_to_wide,
)
from gpu_anomaly.utils.progress import track_progress
from gpu_anomaly.utils.warnings import warn

_MAX_LOG_TRAINING_VALUES = 2**25  # training values kept in memory, over all entities
_MIN_ENTITY_ROW_LIMIT = 4096  # rows kept per entity, even if that exceeds the limit above
_AUTO_PERIOD = Period()

_MAX_STATE_LEVELS = 100  # a column with more levels holds identifiers, not states
_ENTITY_KEY_INDEX = -1  # replaces the column index in the counts of unseen entities


class EntityFitResult(NamedTuple):
    """The result of fitting one entity."""

    entity_model: EntityModel
    scores: np.ndarray
    """Cross-validated scores of the training rows, each computed with its segment held out."""
    n_outliers: int
    """The number of extreme training values that the fit excluded."""


def fit_log_model(
    dataset: PartitionedDataset[ArrowBatch],
    schema: LogSchema,
    rate: float,
    period: Period | None = _AUTO_PERIOD,
    recurring_is_normal: bool = True,
) -> Model:
    """Fit one model per entity of a log.

    Parameters
    ----------
    dataset : PartitionedDataset of ArrowBatch
        The training rows.
    schema : LogSchema
    rate : float
        The target false alarm rate.
    period : Period or None
        The seasonal period. The default detects it, and None disables seasonality.
    recurring_is_normal : bool
        Whether a brief event that recurs throughout the log is treated as normal operation.
    """
    with limit_blas_threads(), np.errstate(all="ignore"):
        results = [
            fit_entity(log, schema, rate, period, recurring_is_normal)
            for _, log in _iter_entity_logs(dataset, schema)
        ]
    if len(results) < schema.n_entities:
        raise ValueError(
            "Every entity needs a normal row with a time, but only "
            f"{len(results):,} of {schema.n_entities:,} have one."
        )
    entity_models, scores, outlier_counts = zip(*results, strict=True)
    n_outliers = sum(outlier_counts)
    if n_outliers and recurring_is_normal:
        warn(f"{n_outliers:,} extreme training value(s) were excluded from the fit.")
    scorer = LogScorer.from_entity_models(entity_models)
    calibration = Calibration.from_fit_result(
        FitResult(scorer, np.concatenate(scores), min_threshold=1.0), rate
    )
    return Model(schema=schema, scorer=scorer, calibration=calibration)


def fit_entity(
    log: LogBatch,
    schema: LogSchema,
    rate: float,
    period: Period | None = _AUTO_PERIOD,
    recurring_is_normal: bool = True,
) -> EntityFitResult:
    """Fit one entity's rows, which must be in wide format and in time order."""
    interval, outage_threshold = estimate_intervals(log.time)
    segment = _build_entity_segment(log, outage_threshold)
    period_rows = _convert_period_to_rows(period, schema, interval, segment)
    sampling = SamplingInfo(interval, schema.has_dates, schema.follows_dst, period_rows)
    compute_threshold = partial(compute_entity_threshold, rate=rate)
    series, scores, residuals, n_outliers = fit_series(
        segment, schema.categorical_mask, sampling, compute_threshold, recurring_is_normal
    )
    limits = HistoricalLimits.from_segment(series, schema.sensors, segment, scores, residuals)
    entity_model = EntityModel(series=series, outage_threshold=outage_threshold, limits=limits)
    return EntityFitResult(entity_model, scores, n_outliers)


def _build_entity_segment(log: LogBatch, outage_threshold: float) -> Segment:
    """Convert one entity's rows, in wide format and in time order, to a `Segment`."""
    rows = np.arange(len(log.time))
    follows_outage = np.diff(log.time, prepend=log.time[0]) > outage_threshold
    ages = rows - np.maximum.accumulate(rows * follows_outage) if follows_outage.any() else None
    return Segment(np.ascontiguousarray(log.values), log.wall_clock, ages, log.time)


def _iter_entity_logs(
    dataset: PartitionedDataset[ArrowBatch], schema: LogSchema
) -> Iterator[tuple[int, LogBatch]]:
    """Yield each entity's group index and most recent rows, in wide format and in time order."""
    n_entities = schema.n_entities
    n_sensors = len(schema.sensors)
    max_time_steps = max(
        _MAX_LOG_TRAINING_VALUES // (n_entities * (n_sensors + 3)), _MIN_ENTITY_ROW_LIMIT
    )
    max_rows = max_time_steps * n_sensors if schema.metric_column else max_time_steps
    batches = schema.encode_dataset(dataset).reduce(
        partial(_extract_training_rows, max_rows),
        partial(_merge_training_rows, max_rows, 2 * max_rows * n_entities),
    )
    log = _keep_latest_rows(concat_log_batches(batches), max_rows)
    if log.order.max_group_size == max_rows:
        warn(f"A monitor of this size is fitted on the latest {max_time_steps:,} rows per entity.")
    if schema.metric_column:
        log = pivot_to_wide(log, n_sensors)
    sorted_rows = log.order.indices
    for group, start, stop in track_progress(log.order.get_spans(), "Fitting"):
        yield group, log.take(sorted_rows[start:stop])


def _convert_period_to_rows(
    period: Period | None, schema: LogSchema, interval: float, segment: Segment
) -> float | None:
    """Return one entity's period in rows: 0 to detect it, or None to disable seasonality."""
    if period is None:
        return None
    if period == _AUTO_PERIOD:
        return 0.0
    if period.seconds and not (schema.has_dates and interval):
        raise ValueError(
            f"period must be a number of rows for a log with no dates, got {period.seconds:g} s."
        )
    period_rows = period.rows or period.seconds / interval
    span_rows = np.ptp(segment.elapsed) / interval + 1 if interval else len(segment.wall_clock)
    if period_rows < 2:
        raise ValueError(
            f"period must span at least 2 rows, got {period_rows:g} at a sampling interval of "
            f"{interval:g} s."
        )
    if span_rows < 2 * period_rows:
        raise ValueError(
            f"The training data must span two whole periods of {period_rows:,.0f} rows, got "
            f"{span_rows:,.0f} rows."
        )
    if not interval and period_rows > MAX_SUBSEQUENCE_ROWS:
        raise ValueError(
            f"period must be at most {MAX_SUBSEQUENCE_ROWS:,} rows for a log with no times, got "
            f"{period_rows:,.0f}."
        )
    return period_rows


def _extract_training_rows(max_rows: int, partition: EncodedBatch) -> list[LogBatch]:
    """Return the latest `max_rows` rows of each entity, in host memory.

    A row labelled anomalous keeps its time, but its values are set to NaN.
    """
    log = to_log_batch(partition)
    device = partition.device
    if partition.normal_mask is not None:
        is_kept = partition.normal_mask
        if partition.n_metrics:  # mask the value column, but not the metric column
            is_kept = np.array([partition.normal_mask, np.ones(len(partition), bool)])
        with device.activate():
            log = replace(log, values=device.xp.where(device.put(is_kept), log.values, np.nan))
    return [_keep_latest_rows(log, max_rows).to_host()]


def _merge_training_rows(
    max_rows: int, max_total_rows: int, left: list[LogBatch], right: list[LogBatch]
) -> list[LogBatch]:
    logs = left + right
    if sum(len(log.time) for log in logs) <= max_total_rows:
        return logs
    return [_keep_latest_rows(concat_log_batches(logs), max_rows)]


def _keep_latest_rows(log: LogBatch, max_rows: int) -> LogBatch:
    """Keep the latest `max_rows` rows of each entity, in input order."""
    sorted_rows = log.order.indices
    kept = [
        sorted_rows[max(start, stop - max_rows) : stop] for _, start, stop in log.order.get_spans()
    ]
    rows = np.sort(np.concatenate([sorted_rows[:0], *kept]))
    return log if len(rows) == len(log.time) else log.take(rows)


def update_log_model(model: Model, X: object, y: object, period: Period | None) -> Model:
    """Return `model` with the new entities and state levels of `X`, and each entity updated."""
    schema = model.schema
    scorer = model.scorer
    assert isinstance(schema, LogSchema) and isinstance(scorer, LogScorer)
    old_models = {
        schema.get_entity_name(group): scorer.get_entity_model(group)
        for group in range(schema.n_entities)
    }
    schema = _extend_log_schema(schema, *schema.open_raw_dataset(X, y, "cpu", "Monitor"))
    matched_schema, dataset = schema.open_raw_dataset(X, y, "cpu", "Monitor")
    names = map(schema.get_entity_name, range(schema.n_entities))
    entity_models = {
        group: old_models[name] for group, name in enumerate(names) if name in old_models
    }
    rate = model.calibration.flag_rate
    n_fitted_rows = 0
    with limit_blas_threads(), np.errstate(all="ignore"):
        for group, log in _iter_entity_logs(dataset, matched_schema):
            n_rows = np.count_nonzero(~np.isnan(log.values).all(axis=0))
            reused_model = None
            if group in entity_models:
                if n_rows < MIN_ENTITY_ROWS:
                    continue
                reused_model = _try_reuse_entity_model(entity_models[group], log, schema, model)
            entity_models[group] = (
                reused_model or fit_entity(log, schema, rate, period).entity_model
            )
            n_fitted_rows += int(n_rows)
    if not n_fitted_rows or len(entity_models) < schema.n_entities:
        raise ValueError(
            f"partial_fit needs {MIN_ENTITY_ROWS} normal rows with times for at least one entity, "
            "and for every new entity."
        )
    # Held-out scores from an earlier calibration do not apply to the updated model.
    calibration = replace(model.calibration, held_out_scores=np.empty(0))
    scorer = LogScorer.from_entity_models([entity_models[group] for group in sorted(entity_models)])
    schema = replace(schema, n_rows=schema.n_rows + n_fitted_rows)
    return Model(schema=schema, scorer=scorer, calibration=calibration)


def _try_reuse_entity_model(
    entity_model: EntityModel, log: LogBatch, schema: LogSchema, model: Model
) -> EntityModel | None:
    """Return `entity_model`, unchanged or recentred, with its limits extended to cover `log`.

    Return None if `log` has more rows than the model was fitted on, or if neither version fits it.
    """
    if len(log.time) > entity_model.limits.n_rows:
        return None
    segment = _build_entity_segment(log, entity_model.outage_threshold)
    recentred_series = adapt_to_segment(entity_model.series, segment, schema.categorical_mask)
    for series in (entity_model.series, recentred_series):
        if fits_segment(series, segment, model.calibration.threshold, model.calibration.flag_rate):
            new_limits = HistoricalLimits.from_segment(
                series, schema.sensors, segment, series.compute_scores(segment)
            )
            limits = entity_model.limits.merge_with(new_limits)
            return replace(entity_model, series=series, limits=limits)
    return None


def _extend_log_schema(
    schema: LogSchema, matched_schema: LogSchema, dataset: PartitionedDataset[RawBatch]
) -> LogSchema:
    """Add the new entities and state levels in `dataset`. Existing levels keep their codes."""
    counts = dataset.reduce(partial(_count_levels_and_entities, matched_schema), add)
    min_rows = MIN_ENTITY_ROWS * (len(schema.sensors) if schema.metric_column else 1)
    entity_keys = [
        key
        for (index, key), n_rows in counts.items()
        if index == _ENTITY_KEY_INDEX and n_rows >= min_rows
    ]
    entity_keys += zip(*(column.groups for column in schema.entity_columns), strict=True)
    entity_keys.sort()
    new_columns: dict[str, ColumnSpec] = {
        column.name: replace(column, groups=tuple(key[index] for key in entity_keys))
        for index, column in enumerate(schema.entity_columns)
    }
    for column_index, state in schema.get_columns_of_type(StateColumn).items():
        observed_levels = {key[0] for index, key in counts if index == column_index}
        levels = (*state.levels, *sorted(observed_levels - {*state.levels, MISSING_LEVEL}))
        if not isinstance(state, MetricColumn) and len(levels) <= _MAX_STATE_LEVELS:
            new_columns[state.name] = replace(state, levels=levels)
    columns = tuple(new_columns.get(column.name, column) for column in schema.columns)
    return replace(schema, columns=columns)


def _count_levels_and_entities(
    schema: LogSchema, batch: RawBatch
) -> Counter[tuple[int, tuple[str, ...]]]:
    """Scan the normal rows of `batch`.

    The result has 1 at (column index, (level,)) for each state level that is present, and the row
    count at (`_ENTITY_KEY_INDEX`, key) for each unseen entity.
    """
    encoded = schema.encode_without_warnings(batch).to_host()
    normal_rows = slice(None) if encoded.normal_mask is None else encoded.normal_mask
    counts: Counter[tuple[int, tuple[str, ...]]] = Counter()
    for column_index, state in schema.get_columns_of_type(StateColumn).items():
        levels, codes = batch.factorize_column(state.name, schema.missing)
        present_codes = np.unique(batch.device.get(codes)[normal_rows])
        counts.update((column_index, (levels[code],)) for code in present_codes)
    if encoded.group_indices is not None:
        keys, group = schema.index_unseen_entities(batch, encoded.group_indices)
        first_unseen_bin = 1 + schema.n_entities
        row_counts = np.bincount(group[normal_rows] + 1, minlength=first_unseen_bin + len(keys))
        for key, row_count in zip(keys, row_counts[first_unseen_bin:].tolist(), strict=True):
            counts[_ENTITY_KEY_INDEX, key] = row_count
    return counts

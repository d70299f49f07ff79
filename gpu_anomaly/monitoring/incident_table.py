"""Incident tables, from a monitor or from any model's flags, and incident-level metrics."""

from collections.abc import Callable
from functools import partial
from operator import add

import numpy as np
import pyarrow as pa

from gpu_anomaly.monitoring.deviations import MAX_FLAG_DISTANCE
from gpu_anomaly.monitoring.incidents import (
    WHOLE_LOG,
    AlarmRun,
    Incident,
    get_incident_column_names,
)
from gpu_anomaly.monitoring.inference import infer_log_schema
from gpu_anomaly.monitoring.replay import ReplayResult
from gpu_anomaly.monitoring.schema import LogSchema
from gpu_anomaly.monitoring.time_inference import TimeColumnInference
from gpu_anomaly.monitoring.training_faults import find_true_runs
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema, match_model_to_table
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.log_conversion import to_log_batch
from gpu_anomaly.preprocessing.time_order import LogBatch, concat_log_batches, estimate_intervals

type _RowScorer = Callable[[EncodedBatch, Model], np.ndarray]
"""Returns a record for each row, with its "score" and its "top_feature", or -1 if not flagged."""

_FAULT_TOLERANCE_ROWS = 16
"""An incident that opens within this many rows of a labelled fault detects that fault."""


def build_incident_table(result: ReplayResult) -> pa.Table:
    """Return one row for each incident of a replayed log."""
    tracker = result.tracker
    return _incidents_to_arrow(tracker.schema, list(map(tracker.build_incident, result.runs)))


def _incidents_to_arrow(schema: LogSchema, incidents: list[Incident]) -> pa.Table:
    # A placeholder row, which is dropped again, gives each column its type if there is no incident.
    timestamp = (0.0, 0.0, 0)
    placeholder = AlarmRun("", 0, timestamp, timestamp, timestamp, np.ones(1))
    incidents = [*incidents, placeholder.to_incident(schema, [""], schema.get_entity_name(0))]
    columns = zip(*(incident.to_row(schema) for incident in incidents), strict=True)
    arrays = [_build_incident_column(values)[:-1] for values in columns]
    return pa.table(arrays, names=get_incident_column_names(schema))


def _build_incident_column(values: tuple[object, ...]) -> pa.Array:
    """Use strings if any value is one: an unseen entity may have a name that is not a number."""
    if any(isinstance(value, str) for value in values):
        return pa.array([value if value is None else str(value) for value in values])
    return pa.array(values)


def compute_incident_metrics(result: ReplayResult) -> dict[str, float]:
    """Compare the incidents of a replayed log with its labels. With no labels, return {}.

    A fault is a run of one entity's rows that are labelled anomalous. It is detected only if an
    incident opens near it: an incident that was already open does not count.
    """
    if not result.label_batches:
        return {}
    group, row_indices, is_anomalous = map(np.concatenate, zip(*result.label_batches, strict=True))
    time_ranks = np.zeros(row_indices.max() + 1, int)
    time_ranks[row_indices] = np.arange(len(row_indices))
    schema = result.tracker.schema
    tolerance = _FAULT_TOLERANCE_ROWS * (len(schema.sensors) if schema.metric_column else 1)
    spans = np.array([[(run.opened_at or run.end)[2], run.end[2]] for run in result.runs], int)
    spans = time_ranks[spans.reshape(-1, 2)]
    incident_groups = np.array([run.group for run in result.runs], int)
    is_true_positive = np.zeros(len(incident_groups), bool)
    delays: list[int] = []
    n_faults = 0
    n_normal_in_alarm = 0
    order = np.argsort(group, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        applies = (incident_groups == group[rows[0]]) | (incident_groups == WHOLE_LOG)
        incident_indices = np.flatnonzero(applies)
        open_offsets, end_offsets = np.searchsorted(rows, spans[incident_indices]).T
        in_alarm = np.zeros(len(rows), bool)
        for start, stop in zip(open_offsets, np.maximum(end_offsets, open_offsets), strict=True):
            in_alarm[start : stop + 1] = True
        n_normal_in_alarm += int(np.count_nonzero(in_alarm & ~is_anomalous[rows]))
        for start, stop in zip(*find_true_runs(is_anomalous[rows]), strict=True):
            is_match = (open_offsets >= start - tolerance) & (open_offsets < stop + tolerance)
            is_true_positive[incident_indices[is_match]] = True
            n_faults += 1
            if is_match.any():
                delays.append(max(open_offsets[is_match].min() - start, 0))
    n_normal = np.count_nonzero(~is_anomalous)
    return {
        "faults": n_faults,
        "faults_found": len(delays),
        "incidents": len(incident_groups),
        "false_incidents": int(np.count_nonzero(~is_true_positive)),
        "delay_rows": float(np.median(delays)) if delays else np.nan,
        "healthy_in_alarm": float(n_normal_in_alarm / n_normal) if n_normal else np.nan,
    }


def group_flagged_rows(
    time_inference: TimeColumnInference, model: Model, score_rows: _RowScorer
) -> pa.Table:
    """Return the runs of rows that a row-wise `model` flags, as an incident table.

    Every run is listed, because such a model has no scale by which to drop minor ones. It also
    has no history, so the table omits the columns from `id` on, such as `priority` and `opened`.
    """
    schema = infer_log_schema(time_inference)
    dataset = time_inference.dataset
    model, _ = match_model_to_table(model, dataset, None, dataset.device)
    score_partition = partial(_score_with_timestamps, schema, model, score_rows, dataset.device)
    log = concat_log_batches(dataset.reduce(score_partition, add))
    names = get_schema(model).names
    sorted_rows = log.order.indices
    runs: list[AlarmRun] = []
    for group, start, stop in log.order.get_spans():
        runs += _find_flag_runs(log, group, sorted_rows[start:stop], len(names))
    runs.sort(key=lambda run: run.start)
    incidents = [run.to_incident(schema, names, schema.get_entity_name(run.group)) for run in runs]
    table = _incidents_to_arrow(schema, incidents)
    return table.select(range(table.column_names.index("id")))


def _find_flag_runs(log: LogBatch, group: int, rows: np.ndarray, n_columns: int) -> list[AlarmRun]:
    """Split the flagged ones among an entity's `rows`, which are in time order, into runs."""
    scores, top_columns = log.values
    time = log.time[rows]
    _, outage_threshold = estimate_intervals(time)
    outage_counts = np.cumsum(np.diff(time, prepend=time[0]) > outage_threshold)
    flagged = np.flatnonzero(top_columns[rows] >= 0)
    is_boundary = (np.diff(flagged) > MAX_FLAG_DISTANCE) | (np.diff(outage_counts[flagged]) > 0)
    runs = []
    for run_rows in filter(len, np.split(rows[flagged], np.flatnonzero(is_boundary) + 1)):
        weights = np.bincount(top_columns[run_rows].astype(int), minlength=n_columns)
        start = log.get_timestamp(run_rows[0])
        end = log.get_timestamp(run_rows[-1])
        peak_score = scores[run_rows].max()
        runs.append(AlarmRun("", group, start, end, start, weights, len(run_rows), peak_score))
    return runs


def _score_with_timestamps(
    schema: LogSchema, model: Model, score_rows: _RowScorer, device: str, batch: RawBatch
) -> list[LogBatch]:
    """Return a log whose two columns are each row's score and top contributing column."""
    log = to_log_batch(schema.encode(batch, device))
    row_results = score_rows(get_schema(model).encode(batch, device), model)
    values = np.array([row_results["score"], row_results["top_feature"]])
    return [LogBatch(values, log.time, log.wall_clock, log.group)]

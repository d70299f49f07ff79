"""Track all entities of a log. Live rows and replayed logs share this path to their incidents."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import isfinite, nan
from typing import NamedTuple

import numpy as np

from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import ViewScoresSpec
from gpu_anomaly.monitoring.entity_tracking import (
    MAX_UNSEEN_ENTITIES,
    EntityState,
    EntityTracker,
    TrackerConfig,
    UnseenEntity,
)
from gpu_anomaly.monitoring.features import Segment
from gpu_anomaly.monitoring.historical_limits import RunningExtrema
from gpu_anomaly.monitoring.incidents import WHOLE_LOG, AlarmRun, Incident, RunTransition, close_run
from gpu_anomaly.monitoring.schema import EntityName, LogSchema
from gpu_anomaly.monitoring.scorer import LogScorer
from gpu_anomaly.monitoring.series import FusedViewKernel, SeriesModel
from gpu_anomaly.monitoring.silence import HeartbeatState, SilenceDetector
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.time_order import (
    LONG_METRIC_COLUMN,
    LogBatch,
    concat_log_batches,
    pivot_to_wide,
)
from gpu_anomaly.utils.devices import CPU, to_host

_SINGLE_ROW_INDICES = np.zeros(1, int)
_MIN_TRACKER_THRESHOLD = 1e-9  # scores are divided by the threshold
_MIN_FUSED_KERNEL_ROWS = 4096  # so that a small live update never waits for compilation


class TimeStepBuffer:
    """Pivots a stream of long-format rows to wide format.

    A time step is complete once all of its entity's metrics have arrived, or a row of that entity
    with another time. `pending_rows` maps each group to its incomplete step, and is updated in
    place.
    """

    def __init__(
        self, series: tuple[SeriesModel, ...], n_metrics: int, pending_rows: dict[int, LogBatch]
    ) -> None:
        self._n_metrics = n_metrics
        self._expected_metrics = [
            {*entity_series.sensors.tolist(), *entity_series.state_columns.tolist()}
            for entity_series in series
        ]
        self._pending_rows = pending_rows

    def add_rows(self, new_rows: LogBatch) -> LogBatch:
        """Return the time steps that `new_rows` complete, as a wide log.

        Its `own_rows` selects `new_rows`. The rows before them were pending.
        """
        groups = np.unique(new_rows.group).tolist()
        pending = [self._pending_rows.pop(group) for group in groups if group in self._pending_rows]
        log = concat_log_batches([*pending, new_rows])
        row_groups = log.group.copy()
        sorted_rows = log.arrival_order.indices
        for group, start, stop in log.arrival_order.get_spans():
            entity_rows = sorted_rows[start:stop]
            last_step_rows = entity_rows[log.time[entity_rows] == log.time[entity_rows[-1]]]
            received_metrics = set(log.values[LONG_METRIC_COLUMN, last_step_rows].tolist())
            if group < len(self._expected_metrics):
                expected_metrics = self._expected_metrics[group]
            else:
                expected_metrics = set(range(self._n_metrics))
            if not received_metrics >= expected_metrics:
                row_groups[last_step_rows] = -1
                if received_metrics & expected_metrics:
                    self._pending_rows[group] = log.take(last_step_rows[-2 * self._n_metrics :])
        n_pending = len(row_groups) - len(new_rows.group)
        log = replace(
            log, group=row_groups, known_descending=False, own_rows=slice(n_pending, None)
        )
        return pivot_to_wide(log, self._n_metrics)

    def flush(self) -> LogBatch | None:
        """Remove the incomplete time steps, and return them as a wide log, or None if empty."""
        pending = list(self._pending_rows.values())
        self._pending_rows.clear()
        return pivot_to_wide(concat_log_batches(pending), self._n_metrics) if pending else None


class IncomingBatch(NamedTuple):
    """Encoded rows of a log in host memory, with the series that have no model."""

    log: LogBatch
    unseen_entity_keys: list[tuple[str, ...]]
    """The entities that have no model. Their group indices in `log` start at `n_entities`."""
    unknown_series: set[str]
    """Display names of the entities and metrics that have no model."""

    @classmethod
    def from_raw_batch(cls, schema: LogSchema, batch: RawBatch, start: int) -> "IncomingBatch":
        """Encode `batch`, whose first row has the index `start` in the whole log."""
        encoded = schema.encode_without_warnings(batch)
        assert encoded.time is not None and encoded.wall_clock is not None
        values = np.asarray(to_host(encoded.numbers), np.float64).T
        n_rows = len(encoded.time)
        group = (
            np.zeros(n_rows, np.int32)
            if encoded.group_indices is None
            else to_host(encoded.group_indices)
        )
        unseen_entity_keys, group = schema.index_unseen_entities(batch, group)
        log = LogBatch(
            values, encoded.time, encoded.wall_clock, group, np.arange(start, start + n_rows)
        )
        return cls(log, unseen_entity_keys, schema.find_unknown_series(batch, encoded))

    @property
    def n_unkeyed_rows(self) -> int:
        """The number of rows whose time or entity is missing."""
        log = self.log
        if len(log.time) == 1:
            return int(log.group[0] < 0 or not isfinite(log.time[0]))
        return int(np.count_nonzero((log.group < 0) | np.isnan(log.time)))


@dataclass
class IncidentTrackerState:
    """The mutable state of an `IncidentTracker`.

    The watch state stores the fields by position, so their order must not change.
    """

    silence_detector: SilenceDetector
    entity_states: dict[int, EntityState] = field(default_factory=dict)
    unseen_entities: list[UnseenEntity] = field(default_factory=list)
    pending_rows: dict[int, LogBatch] = field(default_factory=dict)
    """For a long-format log, each entity's rows of an incomplete time step."""
    row_count: int = 0


class IncidentTracker:
    """Scores successive batches of a log, and opens and closes its incidents."""

    def __init__(self, model: Model, state: IncidentTrackerState | None = None) -> None:
        if not (isinstance(model.schema, LogSchema) and isinstance(model.scorer, LogScorer)):
            raise ValueError(
                "Watching a log requires a Monitor model. Fit one with --detector monitor."
            )
        self.schema = schema = model.schema
        self._scorer = scorer = model.scorer
        threshold = max(model.calibration.threshold, _MIN_TRACKER_THRESHOLD)
        self._config = TrackerConfig(schema, threshold, model.calibration.flag_rate)
        self._sensor_names = [column.name for column in schema.sensors]
        heartbeats = [HeartbeatState(limits.silence_timeout) for limits in scorer.limits]
        self._detects_silence = any(isfinite(each.silence_timeout) for each in heartbeats)
        is_local_time = schema.has_dates and not (
            schema.time_columns[0].has_utc_offset or schema.time_zone
        )
        self.state = state = state or IncidentTrackerState(
            SilenceDetector(heartbeats, scorer.column_count, is_local_time)
        )
        self._unseen_groups = {
            entity.key: group for group, entity in enumerate(state.unseen_entities, len(heartbeats))
        }
        self._step_buffer: TimeStepBuffer | None = None
        if schema.metric_column:
            self._step_buffer = TimeStepBuffer(
                scorer.series, scorer.column_count, state.pending_rows
            )
        self._trackers: dict[int, EntityTracker] = {}
        for group in state.entity_states:
            self._create_tracker(group).is_resumed = True

    def assign_groups(self, batch: IncomingBatch) -> LogBatch:
        """Return the batch's rows, with group indices that are stable for unseen entities."""
        if not batch.unseen_entity_keys:
            return batch.log
        n_trained = self.schema.n_entities
        for key in batch.unseen_entity_keys:
            if key not in self._unseen_groups and len(self._unseen_groups) < MAX_UNSEEN_ENTITIES:
                self._unseen_groups[key] = n_trained + len(self._unseen_groups)
                self.state.unseen_entities.append(UnseenEntity(key))
                self.state.silence_detector.add_entity()
        unseen_groups = [self._unseen_groups.get(key, -1) for key in batch.unseen_entity_keys]
        group_mapping = np.r_[np.arange(n_trained), unseen_groups, -1]
        return replace(batch.log, group=group_mapping[batch.log.group])

    def process_batch(self, log: LogBatch) -> tuple[np.ndarray, list[RunTransition]]:
        """Return the scores of the next rows, and the resulting transitions in row order."""
        transitions: list[RunTransition] = []
        if self._detects_silence:
            transitions += self.state.silence_detector.process_batch(log)
        self.state.row_count += len(log.time)
        wide_log = log if self._step_buffer is None else self._step_buffer.add_rows(log)
        scores, entity_transitions = self._process_entities(wide_log)
        if n_pending := wide_log.own_rows.start:
            entity_transitions = [
                transition._replace(batch_index=transition.batch_index - n_pending)
                for transition in entity_transitions
            ]
        transitions += entity_transitions
        transitions.sort(key=lambda transition: transition.batch_index)
        return wide_log.broadcast_time_steps(scores)[wide_log.own_rows], transitions

    def check_timeout(self, idle_seconds: float) -> list[RunTransition]:
        """Return the transitions that follow from receiving no row for `idle_seconds`."""
        return list(self.state.silence_detector.check_timeout(idle_seconds))

    def get_latest_times(self) -> dict[int, float]:
        """Return, by group, the time of each entity's last completely processed time step."""
        unseen_entities = enumerate(self.state.unseen_entities, self.schema.n_entities)
        times = {
            group: log.time for group, entity in unseen_entities for log in entity.training_batches
        }
        times |= {group: state.history.elapsed for group, state in self.state.entity_states.items()}
        return {group: float(time[-1]) for group, time in times.items() if len(time)}

    def end_stream(self) -> list[RunTransition]:
        """Process any pending rows, and close every open incident as "unresolved"."""
        pending_rows = self._step_buffer.flush() if self._step_buffer else None
        transitions = self._process_entities(pending_rows)[1] if pending_rows else []
        runs = self.state.silence_detector.get_open_runs()
        self.state.silence_detector.runs.clear()
        final_transitions = [close_run(0, run, "unresolved") for run in runs]
        for _, tracker in sorted(self._trackers.items()):
            final_transitions += tracker.close_open_runs()
        # Silences are reported last. The sort is stable, so entities stay in order.
        final_transitions.sort(key=lambda transition: transition.run.kind == "silence")
        return transitions + final_transitions

    def get_open_runs(self) -> list[AlarmRun]:
        trackers = (tracker for _, tracker in sorted(self._trackers.items()))
        runs = [run for tracker in trackers for run in tracker.get_open_runs()]
        return runs + self.state.silence_detector.get_open_runs()

    def build_incident(self, run: AlarmRun) -> Incident:
        return run.to_incident(self.schema, self._sensor_names, self.get_entity_name(run.group))

    def get_entity_name(self, group: int) -> EntityName | None:
        """Return the name of a trained or unseen entity, or None for `WHOLE_LOG`."""
        n_trained = self.schema.n_entities
        if group == WHOLE_LOG:
            return None
        if group < n_trained:
            return self.schema.get_entity_name(group)
        return self.schema.parse_entity_key(self.state.unseen_entities[group - n_trained].key)

    def _process_entities(self, log: LogBatch) -> tuple[np.ndarray, list[RunTransition]]:
        n_rows = len(log.time)
        scores = np.empty(n_rows)
        scores.fill(nan)
        transitions: list[RunTransition] = []
        kernel = None
        if n_rows >= _MIN_FUSED_KERNEL_ROWS:
            kernel = get_kernel(ViewScoresSpec, CPU, portable_ns=n_rows * self._scorer.cost.cpu_ns)
        with np.errstate(all="ignore"):
            for group, rows in _split_rows_by_entity(log):
                if group >= self.schema.n_entities:
                    transitions += self._process_unseen_entity(group, log, rows, scores, kernel)
                else:
                    tracker = self._trackers.get(group) or self._create_tracker(group)
                    transitions += tracker.process_rows(log, rows, scores, kernel)
        return scores, transitions

    def _create_tracker(self, group: int) -> EntityTracker:
        n_trained = self.schema.n_entities
        if group < n_trained:
            entity_model = self._scorer.get_entity_model(group)
        else:
            fitted_model = self.state.unseen_entities[group - n_trained].entity_model
            assert fitted_model is not None
            entity_model = fitted_model
        states = self.state.entity_states
        if group not in states:
            states[group] = EntityState.from_entity_model(group, entity_model)
        self._trackers[group] = EntityTracker(self._config, entity_model, states[group])
        return self._trackers[group]

    def _process_unseen_entity(
        self,
        group: int,
        log: LogBatch,
        rows: np.ndarray,
        scores: np.ndarray,
        kernel: FusedViewKernel | None,
    ) -> Iterator[RunTransition]:
        """Score an unseen entity's rows with its current model, and refit it on schedule."""
        entity = self.state.unseen_entities[group - self.schema.n_entities]
        while len(rows):
            rows_until_refit = entity.rows_until_refit
            chunk, rows = np.split(rows, [rows_until_refit or len(rows)])
            if entity.entity_model is not None:
                yield from self._trackers[group].process_rows(log, chunk, scores, kernel)
            if rows_until_refit and (training := entity.add_rows(log.take(chunk), self._config)):
                tracker = self._create_tracker(group)
                state = tracker.state
                state.history = Segment(training.values, training.wall_clock, None, training.time)
                state.extrema = RunningExtrema.from_limits(tracker.entity_model.limits)
                state.settled_series = None


def _split_rows_by_entity(log: LogBatch) -> list[tuple[int, np.ndarray]]:
    """Return each entity's group and the indices of its rows that have a time, in arrival order."""
    if len(log.time) == 1:
        group = int(log.group[0])
        return [(group, _SINGLE_ROW_INDICES)] if group >= 0 and isfinite(log.time[0]) else []
    order = log.arrival_order
    sorted_rows = order.indices
    return [(group, sorted_rows[start:stop]) for group, start, stop in order.get_spans()]

"""Parse and score rows as they arrive, and report incidents as they open and close."""

import os
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.checkpoint import WatchCheckpoint
from gpu_anomaly.monitoring.incidents import Incident, RunTransition
from gpu_anomaly.monitoring.log_tracking import IncidentTracker, IncomingBatch
from gpu_anomaly.monitoring.schema import LogSchema, warn_unkeyed_rows, warn_unknown_series
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.batch_adapters import MappingBatch, as_records
from gpu_anomaly.preprocessing.column_matching import match_columns_by_name
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.inputs import InputTable, extract_single_record
from gpu_anomaly.preprocessing.time_order import LogBatch
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.interop import unwrap_array
from gpu_anomaly.utils.typing import Array, NativeFrame, Record, TableLike
from gpu_anomaly.utils.validation import is_dask
from gpu_anomaly.utils.warnings import warn

_MAX_LIVE_WARNINGS = 100


class LiveRowParser:
    """Parses the rows given to a watcher. Each distinct warning is issued only once."""

    def __init__(self, schema: LogSchema) -> None:
        self._schema = schema
        self._used_names = set(schema.names)
        self._record_keys = {name: name for name in schema.names}
        self._sensor_names = {schema.names[index] for index in schema.sensor_column_indices}
        self._issued_warnings: set[Hashable] = set()

    def parse(self, rows: TableLike, start: int, strict: bool) -> IncomingBatch:
        """Parse `rows`, the first of which has the index `start` in the whole log.

        A row with a missing time or entity raises ValueError if `strict`, and otherwise warns.
        """
        if isinstance(rows, list | tuple) and not rows:
            no_indices = np.empty(0, int)
            no_values = np.empty((self._schema.n_features, 0))
            log = LogBatch(no_values, np.empty(0), np.empty(0), no_indices, no_indices)
            return IncomingBatch(log, [], set())
        with np.errstate(all="ignore"):
            schema, raw_batch = self._to_raw_batch(rows)
            batch = IncomingBatch.from_raw_batch(schema, raw_batch, start)
        if batch.n_unkeyed_rows and strict:
            missing_key = "entity" if min(batch.log.group) < 0 else "time"
            raise ValueError(f"The row's {missing_key} is missing.")
        if batch.n_unkeyed_rows and self._register_warning("unkeyed"):
            warn_unkeyed_rows(batch.n_unkeyed_rows)
        if batch.unknown_series:
            new_names = {name for name in batch.unknown_series if self._register_warning((name,))}
            warn_unknown_series(schema, new_names)
        return batch

    def _to_raw_batch(self, rows: TableLike) -> tuple[LogSchema, RawBatch]:
        """Return the schema matched to `rows`, and the batch.

        A single record that has every used column skips name matching.
        """
        if is_dask(rows):
            raise ValueError(
                "rows must be in memory, got a Dask collection. Use annotate or incidents for Dask."
            )
        record = extract_single_record(rows)
        if record is not None and record.keys() >= self._used_names:
            return self._schema, MappingBatch([record], self._record_keys)
        schema, dataset = self._schema.open_raw_dataset(
            self._to_table(rows), None, "cpu", "Monitor"
        )
        return schema, dataset.get_first_partition()

    def _to_table(self, rows: NativeFrame | Array) -> TableLike:
        """Convert `rows` to a table. A 1-D array or a pandas Series is one row."""
        rows = unwrap_array(rows)
        if hasattr(rows, "iloc") and rows.ndim == 1:
            index_columns = self._schema.time_columns[:1] if hasattr(rows.name, "isoformat") else []
            rows = {column.name: rows.name for column in index_columns} | rows.to_dict()
        if (records := as_records(rows)) is not None:
            return [self._fill_absent_sensors(record) for record in records]
        if not isinstance(rows, np.ndarray | list | tuple):
            return rows
        names = self._schema.names
        rows = np.atleast_2d(rows)
        if rows.shape[1] == len(self._schema.header) and not self._schema.has_names:
            names = self._schema.header
        if rows.shape[1] != len(names):
            raise ValueError(f"Each row must have {len(names)} values, got {rows.shape[1]}.")
        if rows.dtype.kind in "biuf":
            return rows
        return [dict(zip(names, row, strict=True)) for row in rows.tolist()]

    def _fill_absent_sensors(self, record: Record) -> Record:
        """Set the sensors that `record` omits to None. It may omit some, but not all of them."""
        if record.keys() >= self._used_names:
            return record
        names = self._schema.names
        matched_names = match_columns_by_name(names, InputTable(record).header)
        matches = list(zip(names, matched_names, strict=True))
        absent = [name for name, matched_name in matches if matched_name is None]
        if not set(absent) < self._sensor_names:
            raise ValueError(f"The row lacks the model's column(s) {format_list(absent)}.")
        if absent and self._register_warning(frozenset(absent)):
            warn(
                f"Rows lack the model's column(s) {format_list(absent)}, which are treated as "
                "missing."
            )
        values = dict(zip(InputTable(record).header.names, record.values(), strict=True))
        return {name: matched_name and values[matched_name] for name, matched_name in matches}

    def _register_warning(self, key: Hashable) -> bool:
        """Record the warning `key`, and return whether it should be issued."""
        if key in self._issued_warnings or len(self._issued_warnings) >= _MAX_LIVE_WARNINGS:
            return False
        self._issued_warnings.add(key)
        return True


class Event(NamedTuple):
    """The opening or closing of an incident.

    Attributes
    ----------
    kind : {"open", "close"}
    incident : Incident
        A snapshot of the incident at the row that caused the event.
    """

    kind: str
    incident: Incident


class Update(NamedTuple):
    """The result of `Watcher.update`.

    Attributes
    ----------
    scores : ndarray of shape (n_rows,)
        The score of each row, or NaN if it was not scored.
    events : list of Event
        In the order in which they occurred.
    threshold : float
    labels : ndarray of shape (n_rows,), int8
        1 where the score is above `threshold`, and otherwise 0.
    opened, closed : list of Incident
        The incidents of the "open" and of the "close" events.
    """

    scores: np.ndarray
    events: list[Event]
    threshold: float

    @property
    def labels(self) -> np.ndarray:
        return (self.scores > self.threshold).astype(np.int8)

    @property
    def opened(self) -> list[Incident]:
        return [event.incident for event in self.events if event.kind == "open"]

    @property
    def closed(self) -> list[Incident]:
        return [event.incident for event in self.events if event.kind == "close"]


class PendingDelivery(NamedTuple):
    """An event in the outbox, with the callback that records its delivery."""

    event: Event
    maybe_duplicate: bool
    """Whether an earlier watcher was killed while delivering this event."""
    set_delivered: Callable[[bool], None]
    """Call this with False immediately before delivery, and with True immediately after."""


class Watcher:
    """Scores a live log in arrival order, and tracks its incidents. Created by `Monitor.watch`.

    Parameters
    ----------
    model : Model
        The fitted model of a `Monitor`.
    state : str or path-like, optional
        A file in which the state is saved after each update. If it exists, the watcher resumes
        from it.
    """

    def __init__(self, model: Model, state: str | os.PathLike[str] | None = None) -> None:
        self._tracker = IncidentTracker(model)
        self._threshold = model.calibration.threshold
        self._parser = LiveRowParser(self._tracker.schema)
        self._state_file = None if state is None else WatchCheckpoint(state, model)
        self._outbox: list[RunTransition] = []
        self._first_maybe_duplicate = False
        """Whether the first event in the outbox may already have been delivered."""
        self._has_unsaved_rows = False
        self._last_arrival_time = time.monotonic()
        self._resume_times: dict[int, float] = {}
        """For each group, the time up to which an earlier watcher processed its rows."""
        if self._state_file is not None:
            self._resume(model, self._state_file)

    def update(self, rows: TableLike) -> Update:
        """Score the next rows, and update the incidents.

        Parameters
        ----------
        rows : mapping, list of mappings, array or data frame
            A mapping or a 1-D array is one row.

        Returns
        -------
        Update

        Raises
        ------
        ValueError
            If any row cannot be parsed. No row is then processed.
        """
        return Update(self.process_rows(rows), self._drain_events(), self._threshold)

    def wait(self) -> list[Event]:
        """Open a silence if the real time since the last row exceeds the timeout.

        Call this periodically while no rows arrive. It does not block.

        Returns
        -------
        list of Event
        """
        self.check_timeout()
        return self._drain_events()

    def close(self) -> list[Event]:
        """Close the open incidents as "unresolved". With a state file, they stay open.

        Returns
        -------
        list of Event
        """
        self.end_stream()
        return self._drain_events()

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that have opened and not yet closed."""
        return list(map(self._tracker.build_incident, self._tracker.get_open_runs()))

    def process_rows(self, rows: TableLike, strict: bool = False) -> np.ndarray:
        """Like `update`, but return only the scores, and leave the events in the outbox.

        A row with a missing time or entity raises ValueError if `strict`, and otherwise warns.
        """
        tracker = self._tracker
        log = tracker.assign_groups(self._parser.parse(rows, tracker.state.row_count, strict))
        if len(log.time):
            self._last_arrival_time = time.monotonic()
            self._has_unsaved_rows = True
        if self._resume_times:
            log = self._mask_processed_rows(log)
        scores, transitions = tracker.process_batch(log)
        self._enqueue(transitions)
        return scores

    def check_timeout(self) -> None:
        """Like `wait`, but leave the events in the outbox."""
        if self._tracker.schema.has_dates:
            self._enqueue(self._tracker.check_timeout(time.monotonic() - self._last_arrival_time))

    def end_stream(self) -> None:
        """Like `close`, but leave the events in the outbox."""
        if self._state_file is None:
            self._enqueue(self._tracker.end_stream())

    def prepare_deliveries(self) -> list[PendingDelivery]:
        """Save the state, empty the outbox and return its events.

        A watcher that resumes from the state file repeats each event not marked as delivered.
        """
        outbox, self._outbox = self._outbox, []
        first_maybe_duplicate, self._first_maybe_duplicate = self._first_maybe_duplicate, False
        state_file = self._state_file
        if state_file is not None and (outbox or self._has_unsaved_rows):
            state_file.write(self._tracker.state, outbox, int(first_maybe_duplicate))
        self._has_unsaved_rows = False

        def build_callback(index: int) -> Callable[[bool], None]:
            def set_delivered(is_delivered: bool) -> None:
                # The cursor is twice the number of delivered events, plus 1 during a delivery.
                if state_file is not None:
                    state_file.write_delivery_cursor(2 * index + 1 + is_delivered)

            return set_delivered

        return [
            PendingDelivery(
                Event(transition.event, self._tracker.build_incident(transition.run)),
                first_maybe_duplicate and index == 0,
                build_callback(index),
            )
            for index, transition in enumerate(outbox)
        ]

    def _drain_events(self) -> list[Event]:
        """Empty the outbox. The events are returned directly, so they count as delivered."""
        if self._state_file is None and not self._outbox:
            return []
        deliveries = self.prepare_deliveries()
        if deliveries:
            deliveries[-1].set_delivered(True)
        return [delivery.event for delivery in deliveries]

    def _enqueue(self, transitions: list[RunTransition]) -> None:
        self._outbox += [transition for transition in transitions if transition.event != "stray"]

    def _resume(self, model: Model, state_file: WatchCheckpoint) -> None:
        state, outbox, delivery_cursor = state_file.read()
        if state is None:
            state_file.write(self._tracker.state, [], 0)  # so that an invalid path fails early
            return
        self._tracker = IncidentTracker(model, state)
        self._outbox = outbox[delivery_cursor // 2 :]
        self._first_maybe_duplicate = bool(delivery_cursor % 2)
        if self._tracker.schema.is_ordered:
            self._resume_times = self._tracker.get_latest_times()

    def _mask_processed_rows(self, log: LogBatch) -> LogBatch:
        """Set group -1 on rows processed before the restart, so that a file can be read again."""
        times = np.array([self._resume_times.get(group, -inf) for group in log.group.tolist()])
        return replace(log, group=np.where(log.time <= times, -1, log.group))

"""The public `Incident` record, and the mutable `AlarmRun` from which it is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from gpu_anomaly.monitoring.schema import EntityName, LogSchema
from gpu_anomaly.preprocessing.frames import deduplicate_names

WHOLE_LOG = -1
"""The group index of an incident that affects the whole log and not a single entity."""

RowTimestamp = tuple[float, float, int]
"""A row's time, its wall-clock time, and its index in the log."""
IncidentTime = datetime | time | float | None
IncidentRow = Mapping[str, Any]
"""A row of an incident table. Its entity columns have the same names as in the log."""

_MAX_INCIDENT_COLUMNS = 5
_MIN_RELATIVE_WEIGHT = 0.25  # of a listed column, relative to the largest weight
_INCIDENT_ID_BYTES = 8
_FIELDS_AFTER_GROUP = ("id", "kind", "priority", "opened", "status")
_UNDISPLAYED_FIELDS = ("id", "opened")


class Incident(NamedTuple):
    """A deviation or a silence in a log.

    Attributes
    ----------
    start, end : datetime, time, float or None
        The times of the first and last flagged rows, or their zero-based indices if the log has
        no time column. For a silence, the last row before it and the first row after it.
    rows : int
        The number of rows that were flagged, or that had a missing value.
    peak_score : float
        The highest score. For a silence, its duration divided by the silence timeout.
    columns : list of str
        The contributing columns, in descending order of weight.
    group : str, int, tuple or None
        The name of the entity, or a tuple if several columns identify it.
    id : str
        An identifier that is the same in batch mode, in live mode and after a restart.
    kind : {"deviation", "silence"}
    priority : {"high", "low"}
    opened : datetime, time, float or None
        The time of the row at which the incident was opened.
    status : {"unresolved", "recovered", "settled", "interrupted"}
        "interrupted" means that an outage ended the incident.
    """

    start: IncidentTime
    end: IncidentTime
    rows: int
    peak_score: float
    columns: list[str]
    group: EntityName | None
    id: str
    kind: str
    priority: str
    opened: IncidentTime
    status: str

    def to_row(self, schema: LogSchema) -> list[object]:
        """Return the fields as a table row, with `group` expanded to one per entity column."""
        entity = self.group if isinstance(self.group, tuple) else (self.group,)
        group_index = self._fields.index("group")
        n_entity_columns = len(schema.entity_columns)
        entity_values = (entity * n_entity_columns)[:n_entity_columns]
        return [*self[:group_index], *entity_values, *self[group_index + 1 :]]


def get_incident_column_names(schema: LogSchema) -> list[str]:
    """Return the column names of an incident table, in the order of `Incident.to_row`."""
    fields_before_group = Incident._fields[: Incident._fields.index("group")]
    reserved_names = ("event", *fields_before_group, *_FIELDS_AFTER_GROUP)
    entity_columns = deduplicate_names(
        [column.name for column in schema.entity_columns], reserved_names
    )
    return [*fields_before_group, *entity_columns, *_FIELDS_AFTER_GROUP]


def format_incident_entity(row: IncidentRow) -> str:
    """Join the values of the entity columns of `row` with " / "."""
    fixed_fields = Incident._fields[:5] + _FIELDS_AFTER_GROUP
    values = (value for name, value in row.items() if name not in fixed_fields)
    return " / ".join(str(value) for value in values if value is not None)


def format_incident_row(row: IncidentRow) -> dict[str, str]:
    """Format a row of an incident table for display, without its `id` and `opened` fields."""
    texts = {name: "all" if value is None else str(value) for name, value in row.items()}
    texts["rows"] = f"{row['rows']:,}"
    texts["peak_score"] = f"{row['peak_score']:.3g}"
    texts["columns"] = ", ".join(row["columns"])
    return {name: text for name, text in texts.items() if name not in _UNDISPLAYED_FIELDS}


def argsort_by_severity(rows: Sequence[IncidentRow]) -> list[int]:
    """Return the indices of `rows`, with high priority first and then by descending peak score."""
    keys = [(row.get("priority") == "low", -row["peak_score"]) for row in rows]
    return sorted(range(len(rows)), key=keys.__getitem__)


def select_top_columns(weights: np.ndarray) -> list[int]:
    """Return the indices of the columns that an incident lists, by descending weight."""
    indices = np.argsort(-weights, kind="stable")[:_MAX_INCIDENT_COLUMNS]
    return indices[weights[indices] >= _MIN_RELATIVE_WEIGHT * weights[indices[0]]].tolist()


@dataclass
class AlarmRun:
    """A sequence of flagged rows, or a silence. It is an incident once `opened_at` is set.

    The watch state stores the fields by position, so their order must not change.
    """

    kind: str
    group: int
    start: RowTimestamp
    end: RowTimestamp
    peak_timestamp: RowTimestamp
    weights: np.ndarray
    """Shape (n_columns,): the accumulated attribution, which selects the columns to list."""
    row_count: int = 0
    peak_score: float = 0.0
    opened_at: RowTimestamp | None = None
    priority: str = "high"
    status: str = "unresolved"
    top_column: int = -1
    """The column with the largest weight at opening. It distinguishes simultaneous runs."""

    def to_incident(
        self, schema: LogSchema, column_names: Sequence[str], entity: EntityName | None
    ) -> Incident:
        """Build the public record. `column_names` has one name for each element of `weights`."""
        opened_at = self.opened_at or self.start
        # The id of a silence excludes `opened_at`, which may come from the system clock and so
        # differ in a replay.
        timestamps = (self.start, opened_at) if self.kind == "deviation" else (self.start,)
        times = [float(timestamp[0 if schema.is_ordered else 2]) for timestamp in timestamps]
        identity = repr((entity, self.kind, times, self.top_column))
        return Incident(
            start=schema.decode_timestamp(*self.start),
            end=schema.decode_timestamp(*self.end),
            rows=self.row_count,
            peak_score=float(self.peak_score),
            columns=[column_names[index] for index in select_top_columns(self.weights)],
            group=entity,
            id=blake2b(identity.encode(), digest_size=_INCIDENT_ID_BYTES).hexdigest(),
            kind=self.kind,
            priority=self.priority,
            opened=schema.decode_timestamp(*opened_at),
            status=self.status,
        )


class RunTransition(NamedTuple):
    """A state transition of a run. The watch state stores the fields by position."""

    batch_index: int
    """The index, in the current batch, of the row at which the transition occurred."""
    event: str
    """One of "open", "close" and "stray". A stray run ended without becoming an incident."""
    run: AlarmRun


def open_run(batch_index: int, run: AlarmRun, timestamp: RowTimestamp) -> RunTransition:
    """Mark `run` as opened at `timestamp`, and return a transition with a snapshot of it."""
    run.opened_at = timestamp
    return RunTransition(batch_index, "open", replace(run))


def close_run(batch_index: int, run: AlarmRun, status: str) -> RunTransition:
    """Set the final `status` of `run`, and return the transition."""
    run.status = status
    return RunTransition(batch_index, "close" if run.opened_at else "stray", run)

"""Detect silences: missing data from a sensor, from an entity, or from the whole log.

The watch state stores the fields of these dataclasses by position, so their order must not change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from math import inf, isfinite

import numpy as np

from gpu_anomaly.monitoring.incidents import (
    WHOLE_LOG,
    AlarmRun,
    RowTimestamp,
    RunTransition,
    close_run,
    open_run,
)
from gpu_anomaly.monitoring.schema import ENTITY_WARMUP_ROWS
from gpu_anomaly.preprocessing.time_order import HOUR, LogBatch

_TIMEOUT_FACTOR = 2  # multiplies the longest observed interval that was not a silence
_DST_START_MONTHS = (3, 9, 10)  # in the northern and southern hemispheres
_SUNDAY = 6
_DST_START_HOUR_LIMIT = 5  # daylight saving time starts before this hour


@dataclass
class HeartbeatState:
    """Last timestamp and silence timeout of one entity."""

    silence_timeout: float
    """A longer interval with no row is a silence. In the units of the log's time."""
    warmup_rows_left: int = 0
    """The number of rows still required before the timeout is enforced."""
    last_seen: RowTimestamp | None = None
    deadline: float = inf
    """The watermark time after which the entity is silent."""


@dataclass
class SilenceDetector:
    """Detects silent entities, and silences of the whole log.

    Deadlines are compared with the watermark, which is the latest time in any row, and not with
    the entity's own time. An entity whose clock lags is therefore not reported as silent.
    """

    heartbeats: list[HeartbeatState]
    """Indexed by group."""
    n_columns: int
    is_local_time: bool
    """Whether times may skip an hour at the start of daylight saving time."""
    runs: dict[int, AlarmRun] = field(default_factory=dict)
    """The open silences, by group."""
    watermark: RowTimestamp | None = None
    watermark_group: int = 0
    """The entity whose row set `watermark`."""
    last_group: int = 0
    """The entity of the most recent row."""
    next_deadline: float = inf
    delivery_timeout: float = 0.0
    """Idle seconds to tolerate, learned from pauses after which rows arrived late but complete."""
    idle_seconds: float = 0.0

    def add_entity(self) -> None:
        timeout = max(heartbeat.silence_timeout for heartbeat in self.heartbeats)
        self.heartbeats.append(HeartbeatState(timeout, ENTITY_WARMUP_ROWS))

    def process_batch(self, log: LogBatch) -> Iterator[RunTransition]:
        """Update the heartbeats from rows in arrival order, and yield the transitions."""
        assert log.row_indices is not None
        timestamps = zip(
            log.time.tolist(), log.wall_clock.tolist(), log.row_indices.tolist(), strict=True
        )
        rows = zip(log.group.tolist(), timestamps, strict=True)
        for batch_index, (group, timestamp) in enumerate(rows):
            time = timestamp[0]
            if group < 0 or not isfinite(time):
                continue
            heartbeat = self.heartbeats[group]
            watermark = self.watermark or timestamp
            step = time - watermark[0]
            if step > self.heartbeats[self.last_group].silence_timeout or WHOLE_LOG in self.runs:
                yield from self._end_log_silence(batch_index, watermark, timestamp)
            is_clock_reset = group == self.watermark_group and -step > max(
                heartbeat.silence_timeout, HOUR
            )
            if is_clock_reset:
                self._reset_deadlines(time)
            if step >= 0 or is_clock_reset:
                self.watermark = watermark = timestamp
                self.watermark_group = group
            if group in self.runs:
                run = self._extend_run(self.runs.pop(group), timestamp)
                yield close_run(batch_index, run, "recovered")
            if heartbeat.warmup_rows_left:
                interval = time - (heartbeat.last_seen or timestamp)[0]
                heartbeat.silence_timeout = max(
                    heartbeat.silence_timeout, _TIMEOUT_FACTOR * interval
                )
                heartbeat.warmup_rows_left -= 1
            else:
                heartbeat.deadline = watermark[0] + heartbeat.silence_timeout
                self.next_deadline = min(self.next_deadline, heartbeat.deadline)
            heartbeat.last_seen = timestamp
            self.last_group = group
            if time > self.next_deadline:
                yield from self._open_overdue(batch_index, timestamp)

    def check_timeout(self, idle_seconds: float) -> Iterator[RunTransition]:
        """Open a silence of the whole log if `idle_seconds` of real time exceeds the timeout."""
        self.idle_seconds = idle_seconds
        timeout = max(self.heartbeats[self.last_group].silence_timeout, self.delivery_timeout)
        if self.watermark and idle_seconds > timeout and WHOLE_LOG not in self.runs:
            time, wall_clock, row_index = self.watermark
            now = (time + idle_seconds, wall_clock + idle_seconds, row_index)
            yield self._open(0, WHOLE_LOG, self.watermark, now)

    def get_open_runs(self) -> list[AlarmRun]:
        """Return copies of the open silences, extended to the watermark."""
        watermark = self.watermark or (-inf, 0, 0)
        return [
            self._extend_run(replace(run), max(run.end, watermark)) for run in self.runs.values()
        ]

    def _end_log_silence(
        self, batch_index: int, watermark: RowTimestamp, timestamp: RowTimestamp
    ) -> Iterator[RunTransition]:
        """Handle the first row after a pause of the whole log, which counts against no entity."""
        step = timestamp[0] - watermark[0]
        timeout = self.heartbeats[self.last_group].silence_timeout
        is_dst_skip = (
            self.is_local_time and abs(step - HOUR) <= timeout and _may_be_dst_start(timestamp[1])
        )
        if step > timeout:
            self._reset_deadlines(timestamp[0])
        else:  # the rows were delayed, not lost
            self.delivery_timeout = _TIMEOUT_FACTOR * self.idle_seconds
        if WHOLE_LOG not in self.runs and not is_dst_skip:
            yield self._open(batch_index, WHOLE_LOG, watermark, timestamp)
        if run := self.runs.pop(WHOLE_LOG, None):
            run = self._extend_run(run, max(timestamp, watermark))
            yield close_run(batch_index, run, "recovered")

    def _reset_deadlines(self, time: float) -> None:
        for heartbeat in self.heartbeats:
            if isfinite(heartbeat.deadline):
                heartbeat.deadline = time + heartbeat.silence_timeout
        self.next_deadline = time

    def _open_overdue(self, batch_index: int, timestamp: RowTimestamp) -> Iterator[RunTransition]:
        for group, heartbeat in enumerate(self.heartbeats):
            if heartbeat.last_seen and timestamp[0] > heartbeat.deadline:
                heartbeat.deadline = inf
                yield self._open(batch_index, group, heartbeat.last_seen, timestamp)
        self.next_deadline = min(heartbeat.deadline for heartbeat in self.heartbeats)

    def _open(
        self, batch_index: int, group: int, last_seen: RowTimestamp, timestamp: RowTimestamp
    ) -> RunTransition:
        run = AlarmRun("silence", group, last_seen, last_seen, last_seen, np.ones(self.n_columns))
        self.runs[group] = run
        return open_run(batch_index, self._extend_run(run, timestamp), timestamp)

    def _extend_run(self, run: AlarmRun, timestamp: RowTimestamp) -> AlarmRun:
        heartbeat = self.heartbeats[self.last_group if run.group == WHOLE_LOG else run.group]
        run.end = timestamp
        run.peak_score = (timestamp[0] - run.start[0]) / heartbeat.silence_timeout
        return run


def _may_be_dst_start(wall_clock: float) -> bool:
    try:
        local_time = datetime.fromtimestamp(wall_clock, UTC)
    except (ValueError, OverflowError, OSError):
        return False
    return (
        local_time.month in _DST_START_MONTHS
        and local_time.weekday() == _SUNDAY
        and local_time.hour < _DST_START_HOUR_LIMIT
    )


@dataclass
class MissingSensorDetector:
    """Detects columns of one entity with too many consecutive missing values.

    Columns that reach their limits at the same row share one run.
    """

    group: int
    missing_streaks: dict[int, tuple[int, RowTimestamp]] = field(default_factory=dict)
    """For each column that is currently missing: the streak's length in rows, and its start."""
    runs: list[tuple[AlarmRun, list[int]]] = field(default_factory=list)
    """Each open run, with its columns that are still missing."""

    def process_batch(
        self,
        is_missing: np.ndarray,
        streak_limits: np.ndarray,
        locate_row: Callable[[int], tuple[int, RowTimestamp]],
    ) -> Iterator[RunTransition]:
        """Update the streaks from the entity's next rows, and yield the transitions.

        Parameters
        ----------
        is_missing : ndarray of shape (n_columns, n_rows), bool
        streak_limits : ndarray of shape (n_columns,)
            The number of consecutive missing values that opens a silence. 0 disables the check.
        locate_row : callable
            Maps a row offset in `is_missing` to the row's index in the batch and its timestamp.
        """
        n_rows = is_missing.shape[1]
        initial_lengths = np.zeros(len(is_missing), int)
        for column, (length, _) in self.missing_streaks.items():
            initial_lengths[column] = length
        offsets = np.arange(n_rows)
        present_offsets = np.where(is_missing, -1 - initial_lengths[:, None], offsets)
        lengths = offsets - np.maximum.accumulate(present_offsets, 1)

        def get_streak_start(column: int, offset: int) -> RowTimestamp:
            start = offset + 1 - lengths[column, offset]
            return self.missing_streaks[column][1] if start < 0 else locate_row(start)[1]

        reaches_limit = (lengths == streak_limits[:, None]) & is_missing
        open_runs = [(0, run, columns) for run, columns in self.runs]
        for offset in np.flatnonzero(reaches_limit.any(axis=0)).tolist():
            columns = np.flatnonzero(reaches_limit[:, offset]).tolist()
            batch_index, timestamp = locate_row(offset)
            streak_start = get_streak_start(columns[0], offset)
            weights = reaches_limit[:, offset] * 1.0
            run = AlarmRun("silence", self.group, streak_start, timestamp, timestamp, weights)
            run.row_count = int(streak_limits[columns[0]])
            run.peak_score = 1.0
            run.top_column = columns[0]
            yield open_run(batch_index, run, timestamp)
            open_runs.append((offset + 1, run, columns))
        self.runs = []
        for start, run, columns in open_runs:
            still_missing = np.logical_and.accumulate(is_missing[columns, start:], axis=1)
            if n_added := int(still_missing.any(axis=0).sum()):
                run.row_count += n_added
                run.peak_score = run.row_count / max(streak_limits[run.top_column], 1)
                run.end = locate_row(start + n_added - 1)[1]
            if start + n_added < n_rows:
                yield close_run(locate_row(start + n_added)[0], run, "recovered")
            else:
                self.runs.append((run, np.array(columns)[still_missing.all(axis=1)].tolist()))
        missing_columns = np.flatnonzero(is_missing[:, -1] & (streak_limits > 0)).tolist()
        self.missing_streaks = {
            column: (int(lengths[column, -1]), get_streak_start(column, n_rows - 1))
            for column in missing_columns
        }

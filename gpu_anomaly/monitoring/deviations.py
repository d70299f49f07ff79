"""Group the flagged rows of one entity into incidents.

Scores in this module are relative: they are divided by the threshold, so 1 is the threshold. A
sequence number is the index of a row among all the rows of its entity.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.historical_limits import HistoricalLimits
from gpu_anomaly.monitoring.incidents import (
    AlarmRun,
    RowTimestamp,
    RunTransition,
    close_run,
    open_run,
    select_top_columns,
)

MAX_FLAG_DISTANCE = 30
"""Flagged rows that are more rows apart, or separated by an outage, are separate incidents."""

# A run becomes an incident if its peak score, or its sum of (score - 1), reaches these values.
_MIN_PEAK_SCORE = 2.5
_MIN_EXCESS_SUM = 25
# After this many unflagged rows, a peak score starts a new run instead of joining a minor one.
_MIN_ROWS_BEFORE_NEW_RUN = 4
# Rows after its peak for which a low-priority run is not opened, in case it becomes high-priority.
_OPEN_DELAY_ROWS = 2
# High priority requires a score above both of these multiples: of the minimum peak score, which
# Gaussian noise almost never reaches, and of the column's highest past incident score.
_NOISE_FACTOR = 1.4
_PAST_PEAK_FACTOR = 1.5
# Rows that a fault takes to fill the rolling windows and reach its full score.
_ONSET_ROWS = 24
# A column that exceeds its level in the open incidents by this factor starts another incident.
_ESCALATION_FACTOR = 4.0
# Two incidents whose peak scores are within this ratio are treated as the same fault.
_RECURRENCE_RATIO = 1.25
# Lower bound on the contribution of a row near the threshold to the run's column weights.
_MIN_ROW_WEIGHT = 0.05


class FlaggedRow(NamedTuple):
    """A row that exceeds the threshold, or the running extrema of its entity."""

    sequence_number: int
    timestamp: RowTimestamp
    score: float
    column_scores: np.ndarray
    """Shape (2, n_columns): each column's attribution weight, then its deviation magnitude."""
    extreme_columns: np.ndarray | None
    """Indices of the columns that exceed their running extrema, or None if no column does."""

    @property
    def weights(self) -> np.ndarray:
        return self.column_scores[0]


RowLocator = Callable[[int], tuple[int, RowTimestamp]]
"""Maps a sequence number to the row's index in the current batch and its timestamp."""


@dataclass
class ActiveDeviation:
    """A run of flagged rows, with the state that determines when it opens and closes.

    The watch state stores the fields by position, so their order must not change.
    """

    run: AlarmRun
    first_row: int
    last_row: int
    peak_row: int
    """Sequence numbers of the first, the most recent and the highest-scoring row."""
    baseline: np.ndarray
    """Column scores above which a column is attributed to this run and not to an earlier one."""
    lagged_max: np.ndarray
    """The value of `running_max` at `lagged_max_row`."""
    running_max: np.ndarray
    """The maximum of the column scores so far."""
    lagged_max_row: int = 0
    max_score: float = 0.0
    score_at_open: float = 0.0
    """The value of `max_score` when the incident was opened."""
    excess_sum: float = 0.0
    is_novel: bool = False

    def get_active_columns(self, flagged_row: FlaggedRow) -> np.ndarray:
        """Return a boolean mask of the columns in which `flagged_row` exceeds `baseline`."""
        return np.logical_or.reduce(flagged_row.column_scores > self.baseline)

    def matches(self, flagged_row: FlaggedRow) -> bool:
        """Return whether `flagged_row` is active in any of this run's top columns."""
        return bool(
            self.get_active_columns(flagged_row)[select_top_columns(self.run.weights)].any()
        )

    def extend(self, flagged_row: FlaggedRow) -> None:
        self.last_row = flagged_row.sequence_number
        # A new extremum of a long rolling sum may be caused only by earlier flagged rows.
        if flagged_row.score > 1 or self.max_score <= 1:
            self.run.end = flagged_row.timestamp
            self.run.row_count += 1

    def accumulate(self, flagged_row: FlaggedRow, weights: np.ndarray, threshold: float) -> None:
        """Update the peak and the column weights with the `weights` attributed to this run."""
        row = flagged_row.sequence_number
        score = _compute_attributed_score(flagged_row, weights)
        if score > self.max_score:
            self.max_score = score
            self.peak_row = row
            self.run.peak_score = score * threshold
            self.run.peak_timestamp = flagged_row.timestamp
        self.excess_sum += max(score - 1, 0)
        row_weight = max(score - 1, _MIN_ROW_WEIGHT)
        self.run.weights = self.run.weights + weights * (row_weight / (weights.max() or 1))
        self.running_max = np.maximum(self.running_max, flagged_row.column_scores)
        in_onset = not self.run.opened_at or row <= self.first_row + _ONSET_ROWS
        if in_onset or row >= self.lagged_max_row + _ONSET_ROWS:
            self.lagged_max = self.running_max
            self.lagged_max_row = row


@dataclass
class DeviationDetector:
    """Opens and closes the deviation incidents of one entity.

    The watch state stores the fields by position, so their order must not change.
    """

    group: int
    min_peak_score: float
    """A single row above this score is an incident."""
    past_peak_scores: np.ndarray
    """For each column, the highest score of the past incidents that listed it."""
    active: list[ActiveDeviation] = field(default_factory=list)
    """Oldest first. All but the newest are open incidents."""

    @classmethod
    def from_limits(cls, group: int, limits: HistoricalLimits) -> "DeviationDetector":
        min_peak_score = max(limits.spike_score, _MIN_PEAK_SCORE)
        return cls(group, float(min_peak_score), np.zeros(len(limits.missing_run_limits)))

    def add_row(
        self, flagged_row: FlaggedRow, threshold: float, locate_row: RowLocator
    ) -> Iterator[RunTransition]:
        """Assign `flagged_row` to existing runs or a new one, and yield the transitions."""
        row = flagged_row.sequence_number
        yield from self.advance_to(row, locate_row)
        if (baseline := self._get_new_run_baseline(flagged_row)) is not None:
            if self.active and not self.active[-1].run.opened_at:
                yield close_run(locate_row(row)[0], self.active.pop().run, "recovered")
            zeros = np.zeros(baseline.shape)
            timestamp = flagged_row.timestamp
            run = AlarmRun("deviation", self.group, timestamp, timestamp, timestamp, zeros[0])
            matching = [deviation for deviation in self.active if deviation.matches(flagged_row)]
            self.active.append(ActiveDeviation(run, row, row, row, baseline, zeros, zeros))
            matching.append(self.active[-1])
        elif len(self.active) > 1:
            matching = [deviation for deviation in self.active if deviation.matches(flagged_row)]
            matching = matching or self.active[:1]
        else:
            matching = self.active
        for deviation in matching:
            deviation.extend(flagged_row)
        deviation = matching[-1]
        weights = flagged_row.weights
        if deviation is not self.active[0]:
            weights = np.where(deviation.get_active_columns(flagged_row), weights, 0)
        deviation.accumulate(flagged_row, weights, threshold)
        if not deviation.run.opened_at and self._is_novel(flagged_row, weights):
            deviation.is_novel = True
            yield self._open(deviation, *locate_row(row))

    def advance_to(self, sequence_number: int, locate_row: RowLocator) -> Iterator[RunTransition]:
        """Yield the opens and closes that are due at the rows before `sequence_number`."""
        for deviation in list(self.active):
            open_row = max(deviation.peak_row + _OPEN_DELAY_ROWS, deviation.last_row)
            is_due = not deviation.run.opened_at and open_row < sequence_number
            if is_due and self._is_significant(deviation):
                yield self._open(deviation, *locate_row(open_row))
            close_row = deviation.last_row + MAX_FLAG_DISTANCE
            if close_row < sequence_number:
                yield self._close(deviation, locate_row(close_row)[0], "recovered")

    def close_all(self, batch_index: int, status: str) -> Iterator[RunTransition]:
        """Close every run with `status`, first opening those that qualify as incidents."""
        for deviation in list(self.active):
            if not deviation.run.opened_at and self._is_significant(deviation):
                yield self._open(deviation, batch_index, deviation.run.end)
            yield self._close(deviation, batch_index, status)

    def _is_significant(self, deviation: ActiveDeviation) -> bool:
        return (
            deviation.is_novel
            or deviation.max_score > self.min_peak_score
            or deviation.excess_sum >= _MIN_EXCESS_SUM
        )

    def _open(
        self, deviation: ActiveDeviation, batch_index: int, timestamp: RowTimestamp
    ) -> RunTransition:
        deviation.score_at_open = deviation.max_score
        deviation.run.priority = "high" if deviation.is_novel else "low"
        deviation.run.top_column = int(deviation.run.weights.argmax())
        return open_run(batch_index, deviation.run, timestamp)

    def _close(self, deviation: ActiveDeviation, batch_index: int, status: str) -> RunTransition:
        self.active = [other for other in self.active if other is not deviation]
        if deviation.run.opened_at:
            columns = select_top_columns(deviation.run.weights)
            past_peaks = self.past_peak_scores
            past_peaks[columns] = np.maximum(past_peaks[columns], deviation.max_score)
        return close_run(batch_index, deviation.run, status)

    def _is_novel(self, flagged_row: FlaggedRow, weights: np.ndarray) -> bool:
        """Return whether the columns with nonzero `weights` exceed the entity's history."""
        extreme_columns = flagged_row.extreme_columns
        if extreme_columns is not None and weights[extreme_columns].any():
            return True
        past_peak = self.past_peak_scores[weights.argmax()]
        limit = max(_NOISE_FACTOR * self.min_peak_score, _PAST_PEAK_FACTOR * past_peak)
        return _compute_attributed_score(flagged_row, weights) > limit

    def _get_new_run_baseline(self, flagged_row: FlaggedRow) -> np.ndarray | None:
        """Return the `baseline` of the run that `flagged_row` starts, or None if it starts none."""
        row = flagged_row.sequence_number
        shape = flagged_row.column_scores.shape
        if not self.active:
            return np.ones(shape)
        newest = self.active[-1]
        if not newest.run.opened_at:
            is_isolated_peak = (
                flagged_row.score > self.min_peak_score
                and row > newest.last_row + _MIN_ROWS_BEFORE_NEW_RUN
            )
            if is_isolated_peak and not self._is_significant(newest):
                return np.ones(shape)
            return None
        if row > newest.first_row + _ONSET_ROWS:
            level = np.max([deviation.lagged_max for deviation in self.active], axis=0)
            escalation_limits = np.maximum(_ESCALATION_FACTOR * level, self.min_peak_score)
            if (flagged_row.column_scores > escalation_limits).any():
                return np.maximum(np.sqrt(_ESCALATION_FACTOR) * level, 1)
        # A fault that opened with low priority and has since exceeded the entity's history must
        # still produce a high-priority incident.
        is_low_priority = newest.run.priority == "low" and not any(
            deviation.is_novel for deviation in self.active
        )
        ratio = newest.max_score / max(self.past_peak_scores[newest.run.top_column], 1)
        # A recurring fault can set a new extremum by chance alone.
        is_recurrence = 1 / _RECURRENCE_RATIO < ratio < _RECURRENCE_RATIO
        has_escalated = flagged_row.score > _ESCALATION_FACTOR * newest.score_at_open
        has_escalated |= flagged_row.extreme_columns is not None and not is_recurrence
        if is_low_priority and has_escalated and self._is_novel(flagged_row, flagged_row.weights):
            return np.zeros(shape)
        return None


def _compute_attributed_score(flagged_row: FlaggedRow, weights: np.ndarray) -> float:
    """Scale the row's score by the ratio of the largest of `weights` to its largest weight."""
    max_weight = flagged_row.weights.max()
    if not max_weight:
        return flagged_row.score
    return flagged_row.score * float(weights.max() / max_weight)

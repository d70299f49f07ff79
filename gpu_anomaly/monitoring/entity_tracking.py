"""Track one entity's rows in time order, known or unseen, and open and close its incidents.

State that depends on more history than a score does is updated only at the end of a fixed-size
block of the entity's rows. The result is therefore independent of how the rows are batched.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpu_anomaly.monitoring.deviations import DeviationDetector, FlaggedRow, RowLocator
from gpu_anomaly.monitoring.features import MAX_LONG_WINDOW, Segment
from gpu_anomaly.monitoring.fitting import fit_entity
from gpu_anomaly.monitoring.historical_limits import (
    MAX_STATISTIC_WINDOW,
    UPDATE_BLOCK_ROWS,
    RollingSumExtractor,
    RunningExtrema,
)
from gpu_anomaly.monitoring.incidents import AlarmRun, RowTimestamp, RunTransition, close_run
from gpu_anomaly.monitoring.schema import ENTITY_WARMUP_ROWS, LogSchema
from gpu_anomaly.monitoring.scorer import EntityModel
from gpu_anomaly.monitoring.series import FusedViewKernel, SeriesModel
from gpu_anomaly.monitoring.series_fitting import adapt_to_segment, fits_segment
from gpu_anomaly.monitoring.silence import MissingSensorDetector
from gpu_anomaly.preprocessing.time_order import (
    DAY,
    HOUR,
    LogBatch,
    concat_log_batches,
    find_lookback_ranks,
)

# A level shift is settled once it has been stable for this time, clipped to these row counts.
_SETTLING_SECONDS = 7 * DAY
_SETTLING_ROW_BOUNDS = (192, 768)
_SETTLING_CHECK_INTERVAL = 4 * UPDATE_BLOCK_ROWS  # rows
_TRACKER_CHUNK_VALUES = 2**16  # scored in one call
# Up to this fraction of flagged rows, attributions use only those rows and their lookback windows.
_MAX_SPARSE_FLAG_FRACTION = 0.02

MAX_UNSEEN_ENTITIES = 10_000
"""Bounds memory use if an entity column contains arbitrary values."""

_REFIT_ROW_COUNTS = tuple(ENTITY_WARMUP_ROWS * 2**exponent for exponent in range(6))


class TrackerConfig(NamedTuple):
    """The settings that all entities of a monitor share."""

    schema: LogSchema
    threshold: float
    false_alarm_rate: float


@dataclass
class EntityState:
    """The mutable state of one entity.

    The watch state stores the fields by position, so their order must not change.
    """

    history: Segment
    """The rows since the last outage, limited to those that scoring or settling requires."""
    extrema: RunningExtrema
    deviations: DeviationDetector
    missing_sensors: MissingSensorDetector
    row_count: int = 0
    settled_series: SeriesModel | None = None
    """The model recentred on a settled level shift, while that shift lasts."""
    last_flagged_row: int = 0
    """While `settled_series` is set: `row_count` when the trained model last flagged a row."""

    @classmethod
    def from_entity_model(cls, group: int, entity_model: EntityModel) -> "EntityState":
        limits = entity_model.limits
        return cls(
            _create_empty_history(entity_model),
            RunningExtrema.from_limits(limits),
            DeviationDetector.from_limits(group, limits),
            MissingSensorDetector(group),
        )


def _create_empty_history(entity_model: EntityModel) -> Segment:
    n_columns = len(entity_model.limits.missing_run_limits)
    return Segment(np.empty((n_columns, 0)), np.empty(0), None, np.empty(0))


class EntityTracker:
    """Scores the rows of one entity, and updates its `state` in place."""

    def __init__(
        self, config: TrackerConfig, entity_model: EntityModel, state: EntityState
    ) -> None:
        self.config = config
        self.entity_model = entity_model
        self.state = state
        self.is_resumed = False
        """Whether the next row is the first since a restart. Downtime interrupts no incident."""
        self._compute_statistics = RollingSumExtractor(entity_model.series, config.schema.sensors)
        self._extra_lookback = (
            MAX_STATISTIC_WINDOW - MAX_LONG_WINDOW
        )  # rows that the statistics need beyond a score's
        n_columns = len(entity_model.limits.missing_run_limits)
        self._chunk_rows = max(_TRACKER_CHUNK_VALUES // n_columns, 4 * entity_model.series.lookback)

    @cached_property
    def _settling_rows(self) -> int:
        interval = self.entity_model.series.step if self.config.schema.has_dates else 0
        return int(
            np.clip(_SETTLING_SECONDS / interval if interval else np.inf, *_SETTLING_ROW_BOUNDS)
        )

    def get_open_runs(self) -> list[AlarmRun]:
        runs = [deviation.run for deviation in self.state.deviations.active]
        silences = [run for run, _ in self.state.missing_sensors.runs]
        return [run for run in runs if run.opened_at] + silences

    def close_open_runs(self) -> list[RunTransition]:
        """Close every detector's runs as "unresolved", at the end of the log."""
        state = self.state
        transitions = list(state.deviations.close_all(0, "unresolved"))
        transitions += [close_run(0, run, "unresolved") for run, _ in state.missing_sensors.runs]
        state.missing_sensors.runs = []
        return transitions

    def process_rows(
        self, log: LogBatch, rows: np.ndarray, scores: np.ndarray, kernel: FusedViewKernel | None
    ) -> Iterator[RunTransition]:
        """Process the entity's next rows, which are `rows` of `log`, and yield the transitions.

        Their scores are written to `scores[rows]`.
        """
        state = self.state
        is_single_row = len(log.time) == 1 and log.time_step_indices is None
        entity_log = log if is_single_row else log.take(rows)
        is_missing = np.isnan(entity_log.values)
        if state.missing_sensors.missing_streaks or np.count_nonzero(is_missing):
            locate_row = _build_row_locator(entity_log, rows, 0)
            streak_limits = self.entity_model.limits.missing_run_limits
            yield from state.missing_sensors.process_batch(is_missing, streak_limits, locate_row)
        start = 0
        for stop in self._find_segment_stops(entity_log.time):
            past_times = state.history.elapsed
            if len(past_times) and self._is_outage(float(entity_log.time[start] - past_times[-1])):
                state.history = _create_empty_history(self.entity_model)
                if not self.is_resumed:
                    yield from state.deviations.close_all(int(rows[start]), "interrupted")
            self.is_resumed = False
            while start < stop:
                chunk = slice(start, min(stop, start + self._chunk_rows))
                transitions: list[RunTransition] = []
                start += self._process_chunk(entity_log, rows, chunk, scores, kernel, transitions)
                yield from transitions

    def _is_outage(self, step: np.ndarray | float) -> np.ndarray | bool:
        """Test for a long interval, or a backward step beyond the hour of daylight saving time."""
        threshold = self.entity_model.outage_threshold
        return (step > threshold) | (step < -max(threshold, HOUR))

    def _find_segment_stops(self, time: np.ndarray) -> list[int]:
        """Return the stop index of each segment of `time` that contains no outage."""
        if len(time) == 1:
            return [1]
        return [*(np.flatnonzero(self._is_outage(np.diff(time))) + 1).tolist(), len(time)]

    def _process_chunk(
        self,
        log: LogBatch,
        rows: np.ndarray,
        chunk: slice,
        scores: np.ndarray,
        kernel: FusedViewKernel | None,
        transitions: list[RunTransition],
    ) -> int:
        """Process the rows `chunk` of the entity's `log`, and append to `transitions`.

        Returns the number of rows consumed, which is less than the chunk's length if
        `settled_series` changes within it.
        """
        state = self.state
        series = self.entity_model.series
        limits = self.entity_model.limits
        threshold = self.config.threshold
        n_rows = chunk.stop - chunk.start
        segment = state.history.append_rows(
            log.values[:, chunk], log.wall_clock[chunk], log.time[chunk]
        )
        features = series.preprocess(segment, n_rows + self._extra_lookback)
        scores[rows[chunk]] = trained_scores = series.score_preprocessed(features, n_rows, kernel)
        settled_series = state.settled_series
        alarm_scores = trained_scores
        if settled_series is not None:  # a return to the trained level is not a fault
            settled_scores = settled_series.compute_scores(segment, kernel, n_rows)
            alarm_scores = np.minimum(trained_scores, settled_scores)
        statistics = self._compute_statistics(features, n_rows)
        is_flagged = alarm_scores > threshold
        attributions = _LazyAttributions(settled_series or series, segment, is_flagged)
        first_row = state.row_count
        locate_row = _build_row_locator(log, rows, first_row - chunk.start)
        n_consumed = 0
        while n_consumed < n_rows and state.settled_series is settled_series:
            block = slice(
                n_consumed,
                min(n_rows, n_consumed + UPDATE_BLOCK_ROWS - state.row_count % UPDATE_BLOCK_ROWS),
            )
            is_reported = is_flagged[block]
            is_extreme = state.extrema.find_new_extrema(statistics[:, block], is_reported, limits)
            if is_extreme is not None:
                is_reported = is_reported | is_extreme.any(axis=0)
            for block_offset in is_reported.nonzero()[0].tolist():
                offset = n_consumed + block_offset
                flagged_row = self._build_flagged_row(
                    first_row + offset,
                    locate_row(first_row + offset)[1],
                    alarm_scores[offset],
                    attributions.get_column_scores(offset),
                    None if is_extreme is None else series.sensors[is_extreme[:, block_offset]],
                )
                transitions += state.deviations.add_row(flagged_row, threshold, locate_row)
            n_consumed = block.stop
            state.row_count = first_row + n_consumed
            if state.deviations.active:
                transitions += state.deviations.advance_to(state.row_count, locate_row)
            if settled_series is not None and (trained_scores[block] > threshold).any():
                state.last_flagged_row = state.row_count
            if state.row_count % UPDATE_BLOCK_ROWS == 0:
                batch_index = locate_row(state.row_count - 1)[0]
                transitions += self._end_block(segment, n_rows - n_consumed, batch_index)
        n_kept = max(
            series.lookback + MAX_STATISTIC_WINDOW,
            self._settling_rows if state.deviations.active else 0,
        )
        state.history = segment.slice_from_end(-n_kept, n_rows - n_consumed)
        return n_consumed

    def _build_flagged_row(
        self,
        sequence_number: int,
        timestamp: RowTimestamp,
        score: float,
        column_scores: np.ndarray,
        extreme_columns: np.ndarray | None,
    ) -> FlaggedRow:
        threshold = self.config.threshold
        relative_score = float(score) / threshold
        column_scores = column_scores / threshold
        if extreme_columns is None or not len(extreme_columns):
            return FlaggedRow(sequence_number, timestamp, relative_score, column_scores, None)
        if score <= threshold:  # the new extrema are the only evidence for this row
            column_scores[0, extreme_columns] = max(column_scores.max(), 1)
        return FlaggedRow(
            sequence_number, timestamp, relative_score, column_scores, extreme_columns
        )

    def _end_block(
        self, segment: Segment, n_unprocessed: int, batch_index: int
    ) -> Iterator[RunTransition]:
        """Update the extrema, and check whether a level shift has settled or ended.

        The last `n_unprocessed` rows of `segment` come after the block.
        """
        state = self.state
        config = self.config
        state.extrema.end_block(state.row_count, self.entity_model.limits)
        if (
            state.settled_series is not None
            and state.last_flagged_row <= state.row_count - UPDATE_BLOCK_ROWS
        ):
            state.settled_series = None
        active = state.deviations.active
        window_rows = self._settling_rows
        if state.row_count % _SETTLING_CHECK_INTERVAL or not active:
            return
        if active[-1].first_row > state.row_count - window_rows:
            return
        window = segment.slice_from_end(-window_rows, n_unprocessed)
        if len(window.wall_clock) < window_rows or not active[-1].run.opened_at:
            return
        # The shift is stable if a model recentred on the window's second half fits all of it.
        second_half = window.get_tail(window_rows // 2)
        recentred = adapt_to_segment(
            self.entity_model.series, second_half, config.schema.categorical_mask
        )
        if fits_segment(recentred, window, config.threshold, config.false_alarm_rate):
            state.settled_series = recentred
            state.last_flagged_row = state.row_count
            yield from state.deviations.close_all(batch_index, "settled")


class _LazyAttributions:
    """Column scores for the last `len(is_flagged)` rows of a segment, computed on first use."""

    def __init__(self, series: SeriesModel, segment: Segment, is_flagged: np.ndarray) -> None:
        self._series = series
        self._segment = segment
        self._is_flagged = is_flagged

    @cached_property
    def _scores_by_offset(self) -> dict[int, np.ndarray]:
        n_rows = len(self._is_flagged)
        offsets = np.flatnonzero(self._is_flagged)
        if len(offsets) > _MAX_SPARSE_FLAG_FRACTION * n_rows:
            scores = np.array(
                self._series.compute_attributions_and_magnitudes(self._segment, n_rows)
            )[..., offsets]
        else:
            indices = offsets + len(self._segment.wall_clock) - n_rows
            required = np.union1d(indices, find_lookback_ranks(indices, self._series.lookback)[0])
            subset = Segment._make(
                None if array is None else array[..., required] for array in self._segment
            )
            scores = np.array(self._series.compute_attributions_and_magnitudes(subset))
            scores = scores[..., np.searchsorted(required, indices)]
        return dict(zip(offsets.tolist(), np.moveaxis(scores, -1, 0), strict=True))

    def get_column_scores(self, offset: int) -> np.ndarray:
        """Return a row's weights and magnitudes, shape (2, n_columns), or zeros if not flagged."""
        if self._is_flagged[offset]:
            return self._scores_by_offset[offset]
        return np.zeros((2, len(self._segment.values)))


def _build_row_locator(entity_log: LogBatch, rows: np.ndarray, first_row: int) -> RowLocator:
    """Build the locator for `entity_log`, which holds the `rows` of a batch.

    `first_row` is the sequence number of the first row of `entity_log`.
    """

    def locate_row(sequence_number: int) -> tuple[int, RowTimestamp]:
        offset = sequence_number - first_row
        return int(rows[offset]), entity_log.get_timestamp(offset)

    return locate_row


@dataclass
class UnseenEntity:
    """An entity with no trained model. It is refitted each time its row count doubles.

    The watch state stores the fields by position, so their order must not change.
    """

    key: tuple[str, ...]
    entity_model: EntityModel | None = None
    row_count: int = 0
    training_batches: list[LogBatch] = field(default_factory=list)

    @property
    def rows_until_refit(self) -> int | None:
        """The number of rows until the next fit, or None after the last."""
        return next(
            (count - self.row_count for count in _REFIT_ROW_COUNTS if count > self.row_count), None
        )

    def add_rows(self, log: LogBatch, config: TrackerConfig) -> LogBatch | None:
        """Append the entity's next rows. If that triggers a fit, return all its training rows."""
        self.row_count += len(log.time)
        training_log = concat_log_batches([*self.training_batches, log])
        self.training_batches = [training_log] if self.rows_until_refit else []
        if self.row_count in _REFIT_ROW_COUNTS and not np.isnan(training_log.values).all():
            with suppress(ValueError):  # invalid values; the next scheduled fit retries
                result = fit_entity(training_log, config.schema, config.false_alarm_rate)
                self.entity_model = result.entity_model
                return training_log
        return None

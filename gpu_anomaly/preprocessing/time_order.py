"""Batches of log rows with their times and entities, and their chronological order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpu_anomaly.utils.devices import CPU, get_device, to_host
from gpu_anomaly.utils.typing import Array

HOUR = 3600.0
DAY = 86_400.0

LONG_VALUE_COLUMN, LONG_METRIC_COLUMN = range(2)
"""The indices of the two feature columns of a long-format log."""

_OUTAGE_FACTOR = 5  # multiplies the 90th percentile of the sampling intervals


def infer_descending(n_increases: int, n_decreases: int) -> bool:
    """Return whether a log is newest first, from the sums of its `LogBatch.direction_counts`."""
    return bool(n_decreases > 2 * n_increases)


class RowOrder(NamedTuple):
    """A permutation that sorts the rows of a `LogBatch` by entity.

    It omits the rows that have no time or no entity.
    """

    sorted_rows: np.ndarray | None
    """The sorted row indices, or None for all rows in their original order."""
    groups: np.ndarray
    """The group indices of the entities that are present, ascending."""
    offsets: np.ndarray
    """Shape (len(groups) + 1,): the offset at which each group starts, then the total length."""

    def get_spans(self) -> list[tuple[int, int, int]]:
        """Return (group, start offset, stop offset) for each entity."""
        return list(
            zip(
                self.groups.tolist(), self.offsets.tolist(), self.offsets[1:].tolist(), strict=False
            )
        )

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Apply the permutation to `values`, which has one element per row."""
        return values if self.sorted_rows is None else values[self.sorted_rows]

    @property
    def max_group_size(self) -> int:
        """The row count of the largest group."""
        return int(np.diff(self.offsets).max(initial=0))

    @property
    def indices(self) -> np.ndarray:
        """The sorted row indices, as an array even for the identity permutation."""
        return np.arange(self.offsets[-1]) if self.sorted_rows is None else self.sorted_rows


@dataclass(frozen=True)
class LogBatch:
    """Rows of a log, in input order."""

    values: Array
    """Shape (n_columns, n_rows), on any device. The other arrays are in host memory."""
    time: np.ndarray
    """Seconds, or any number that increases with time. All 0 if only the row order is known."""
    wall_clock: np.ndarray
    """Local wall-clock time in seconds. Unlike `time`, it follows daylight saving time."""
    group: np.ndarray
    """Each row's entity index, or -1 for an entity that the model does not contain."""
    row_indices: np.ndarray | None = None
    """Each row's index in the whole log, where that is required."""
    known_descending: bool | None = None
    """Whether the whole log is newest first. If None, it is inferred from this batch."""
    own_rows: slice = field(default_factory=lambda: slice(None))
    """The partition's own rows. The others are lookback rows from other partitions."""
    time_step_indices: np.ndarray | None = None
    """After `pivot_to_wide`: each row's index on axis 1 of `values`. `take` resolves it."""
    time_step_last_rows: np.ndarray | None = None
    """After `pivot_to_wide`: for each row, the last row of its time step. Only those rows are in
    `order`, and the others share their scores."""

    @cached_property
    def arrival_order(self) -> RowOrder:
        """The rows sorted by entity, and in input order within each entity."""
        is_usable = (self.group >= 0) & ~np.isnan(self.time)
        rows = None
        group = self.group
        if self.time_step_indices is not None or not (
            is_usable.all() and (group[1:] >= group[:-1]).all()
        ):
            rows = np.flatnonzero(is_usable)
            # NumPy uses a radix sort for small integer types.
            codes = group[rows].astype(np.min_scalar_type(group.max(initial=0)))
            rows = rows[np.argsort(codes, kind="stable")]
            group = group[rows]
        starts = np.flatnonzero(np.r_[len(group) > 0, group[1:] != group[:-1]])
        return RowOrder(rows, group[starts], np.r_[starts, len(group)])

    @cached_property
    def direction_counts(self) -> tuple[int, int]:
        """The numbers of increases and decreases in time between an entity's consecutive rows."""
        steps = np.diff(self.arrival_order.apply(self.time))
        steps[self.arrival_order.offsets[1:-1] - 1] = 0
        return int(np.count_nonzero(steps > 0)), int(np.count_nonzero(steps < 0))

    @property
    def is_descending(self) -> bool:
        if self.known_descending is not None:
            return self.known_descending
        return infer_descending(*self.direction_counts)

    @cached_property
    def order(self) -> RowOrder:
        """The rows sorted by entity and then by time.

        Rows with equal times keep their input order, which is reversed if the log is descending.
        """
        order = self.arrival_order
        if not (self.direction_counts[1] or self.is_descending):
            return order
        rows = order.indices.copy()
        for _, start, stop in order.get_spans():
            entity_rows = rows[start:stop][:: -1 if self.is_descending else 1]
            sort_keys = _clamp_repeated_dst_hour(self.time[entity_rows])
            rows[start:stop] = entity_rows[np.argsort(sort_keys, kind="stable")]
        return order._replace(sorted_rows=rows)

    def count_rows_since_outage(self, outage_thresholds: np.ndarray) -> np.ndarray:
        """Return, in `order`, each row's distance from its entity's first row or last outage.

        `outage_thresholds` holds the longest interval that is not an outage, indexed by group.
        """
        order = self.order
        time = order.apply(self.time)
        is_start = np.zeros(order.offsets[-1], bool)
        for group, start, stop in order.get_spans():
            is_start[start] = True
            is_start[start + 1 : stop] = np.diff(time[start:stop]) > outage_thresholds[group]
        starts = np.flatnonzero(is_start)
        return np.arange(len(time)) - np.repeat(starts, np.diff(starts, append=len(time)))

    def take(self, rows: np.ndarray) -> "LogBatch":
        """Return a new batch of the rows at the indices `rows`."""
        device = get_device(self.values)
        indices = rows if self.time_step_indices is None else self.time_step_indices[rows]
        if device is CPU:
            values = self.values.take(indices, axis=1)
        else:
            with device.activate():
                values = device.xp.take(self.values, device.put(indices), axis=1)
        row_indices = None if self.row_indices is None else self.row_indices[rows]
        return LogBatch(
            values, self.time[rows], self.wall_clock[rows], self.group[rows], row_indices
        )

    def get_timestamp(self, row: int) -> tuple[float, float, int]:
        """Return the time, the wall-clock time and the index in the whole log of one row."""
        row_index = row if self.row_indices is None else self.row_indices[row]
        return float(self.time[row]), float(self.wall_clock[row]), int(row_index)

    def broadcast_time_steps(self, scores: np.ndarray) -> np.ndarray:
        """Give each row of a long-format log its time step's value. Other logs are unchanged."""
        return scores if self.time_step_last_rows is None else scores[self.time_step_last_rows]

    def to_host(self) -> "LogBatch":
        """Return a copy whose `values` are float64 in host memory."""
        return replace(self, values=np.asarray(to_host(self.values), np.float64))


def pivot_to_wide(log: LogBatch, n_metrics: int) -> LogBatch:
    """Pivot a long-format log, which has one metric per row, to one column per metric.

    The rows of one entity that have the same time form a time step, which is scored like one row
    of the equivalent wide log.
    """
    values = np.asarray(to_host(log.values))
    group = np.where(values[LONG_METRIC_COLUMN] < n_metrics, log.group, -1)
    known_metrics_log = replace(log, group=group, known_descending=log.is_descending)
    rows = known_metrics_log.order.indices
    is_last = np.ones(len(rows), bool)
    is_last[:-1] = (np.diff(log.time[rows]) != 0) | (np.diff(group[rows]) != 0)
    steps = np.cumsum(is_last) - is_last
    n_steps = is_last.sum()
    # The extra time step stays NaN, for the rows that are not in `order`.
    wide = np.full((n_metrics, n_steps + 1), np.nan)
    wide[values[LONG_METRIC_COLUMN, rows].astype(int), steps] = values[LONG_VALUE_COLUMN, rows]
    step_indices = np.full(len(group), n_steps)
    step_indices[rows] = steps
    last_rows = np.arange(len(group))
    last_rows[rows] = rows[is_last][steps]
    wide_group = np.full_like(group, -1)
    wide_group[rows[is_last]] = group[rows[is_last]]
    return replace(
        known_metrics_log,
        values=wide,
        group=wide_group,
        time_step_indices=step_indices,
        time_step_last_rows=last_rows,
    )


def estimate_intervals(time: np.ndarray) -> tuple[float, float]:
    """Return one entity's median sampling interval, and the longest that is not an outage."""
    intervals = np.diff(time)
    if not (intervals > 0).any():
        return 0.0, float(np.finfo(float).max)
    median, percentile_90 = np.quantile(intervals[intervals > 0], [0.5, 0.9])
    return float(median), float(_OUTAGE_FACTOR * percentile_90)


def find_lookback_ranks(ranks: np.ndarray, lookback: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the ranks that are at most `lookback` before one of the ascending `ranks`.

    Returns those that are not themselves in `ranks`, and for each the next element of `ranks`.
    """
    lengths = np.minimum(np.diff(ranks, prepend=-1) - 1, lookback)
    next_ranks = np.repeat(ranks, lengths)
    offsets = np.arange(len(next_ranks)) - np.repeat(np.cumsum(lengths), lengths)
    return next_ranks + offsets, next_ranks


def _clamp_repeated_dst_hour(time: np.ndarray) -> np.ndarray:
    """Hold naive local time constant through the hour that repeats when daylight saving ends."""
    steps = np.diff(time)
    decreases = np.flatnonzero(steps < 0)
    if len(decreases) > 1 + len(time) // 100:
        return time
    time = time.copy()
    for index in decreases:
        hour = time[index] // HOUR
        if (
            time[index + 1] // HOUR == hour
            and steps[index] <= -HOUR / 2
            and (hour + 1) * HOUR % DAY <= 4 * HOUR
        ):
            stop = index + 1 + np.searchsorted(time[index + 1 :], time[index], side="right")
            time[index:stop] = np.maximum(time[index:stop], time[index])
    return time


def concat_log_batches(logs: Sequence[LogBatch]) -> LogBatch:
    """Concatenate batches, with float64 values. The result is on a GPU if any input is."""
    device = max((get_device(log.values) for log in logs), key=lambda other: other is not CPU)
    with device.activate():
        xp = device.xp
        arrays = [
            device.put(log.values) if get_device(log.values) is CPU else log.values for log in logs
        ]
        values = xp.concat([xp.astype(array, xp.float64, copy=False) for array in arrays], axis=1)
    row_indices = [log.row_indices for log in logs if log.row_indices is not None]
    return LogBatch(
        values,
        np.hstack([log.time for log in logs]),
        np.hstack([log.wall_clock for log in logs]),
        np.hstack([log.group for log in logs]),
        np.hstack(row_indices) if row_indices else None,
    )


class PartitionBoundary(NamedTuple):
    """The first and last rows of each entity in one partition."""

    partition_index: int
    log: LogBatch
    is_interior: np.ndarray
    """Marks the rows next to the omitted ones. No row of another partition may sort among them."""
    direction_counts: tuple[int, int]
    n_metrics: int


def to_lookback_row_count(n_time_steps: int, n_metrics: int) -> int:
    """Add one time step in long format, where a partition may start in the middle of one."""
    return (n_time_steps + 1) * n_metrics if n_metrics else n_time_steps


class InterleavedPartitionsError(ValueError):
    """The time ranges of a log's partitions overlap."""


class LookbackBuffer:
    """The boundary rows of every partition, from which each partition gets its lookback rows."""

    def __init__(self, boundaries: Sequence[PartitionBoundary], lookback: int) -> None:
        self._n_metrics = boundaries[0].n_metrics
        self._lookback = to_lookback_row_count(lookback, self._n_metrics)
        log = concat_log_batches([boundary.log for boundary in boundaries])
        counts = [boundary.direction_counts for boundary in boundaries]
        n_increases, n_decreases = np.sum([*counts, log.direction_counts], axis=0)
        self._log = replace(log, known_descending=infer_descending(n_increases, n_decreases))
        stops = np.cumsum([len(boundary.is_interior) for boundary in boundaries]).tolist()
        self._partition_ranges = {
            boundary.partition_index: (stop - len(boundary.is_interior), stop)
            for boundary, stop in zip(boundaries, stops, strict=True)
        }
        self._sorted_rows = self._log.order.indices
        self._ranks = np.argsort(self._sorted_rows)
        self._check_not_interleaved(boundaries)

    def _check_not_interleaved(self, boundaries: Sequence[PartitionBoundary]) -> None:
        """Raise `InterleavedPartitionsError` unless interior rows sort contiguously."""
        labels = np.concatenate(
            [np.where(boundary.is_interior, index, -1) for index, boundary in enumerate(boundaries)]
        )
        labels = labels[self._sorted_rows]
        starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])[: len(labels)]
        interior_lengths = np.diff(starts, append=len(labels))[labels[starts] >= 0]
        if (interior_lengths % (2 * self._lookback)).any():
            raise InterleavedPartitionsError(
                "The partitions of this log have overlapping time ranges, so the lookback window "
                "of a row cannot be assembled. Sort it by time first, as with frame.sort_values."
            )

    def add_lookback_rows(self, partition: LogBatch, partition_index: int) -> LogBatch:
        """Extend `partition` with the rows of other partitions that its scores depend on."""
        start, stop = self._partition_ranges[partition_index]
        own_ranks = np.sort(self._ranks[start:stop])
        last_rank = len(self._sorted_rows) - 1
        # In long format, the rest of the last time step may follow the partition.
        reversed_ranks = last_rank - own_ranks[::-1]
        following = last_rank - np.array(find_lookback_ranks(reversed_ranks, self._n_metrics))
        ranks, dependent_ranks = np.hstack(
            [find_lookback_ranks(own_ranks, self._lookback), following]
        )
        rows = self._sorted_rows[ranks]
        dependent_rows = self._sorted_rows[dependent_ranks]
        rows = np.unique(rows[self._log.group[rows] == self._log.group[dependent_rows]])
        before = self._log.take(rows[rows < start])
        after = self._log.take(rows[rows >= stop])
        return replace(
            concat_log_batches([before, partition, after]),
            known_descending=self._log.known_descending,
            own_rows=slice(len(before.time), len(before.time) + len(partition.time)),
        )

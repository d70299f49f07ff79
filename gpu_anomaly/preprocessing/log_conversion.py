"""Convert the encoded batches of a log to `LogBatch` objects."""

import numpy as np

from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.time_order import (
    LogBatch,
    PartitionBoundary,
    pivot_to_wide,
    to_lookback_row_count,
)
from gpu_anomaly.utils.devices import to_host


def to_log_batch(batch: EncodedBatch) -> LogBatch:
    """Convert a batch that a `LogSchema` encoded, without lookback rows or pivoting."""
    assert batch.time is not None and batch.wall_clock is not None
    group = (
        np.zeros(len(batch), np.int32)
        if batch.group_indices is None
        else to_host(batch.group_indices)
    )
    return LogBatch(batch.numbers.T, batch.time, batch.wall_clock, group)


def build_wide_log_batch(batch: EncodedBatch) -> LogBatch:
    """Convert a batch that a `LogSchema` encoded to wide format, with its lookback rows."""
    log = to_log_batch(batch)
    if batch.lookback_buffer is not None:
        log = batch.lookback_buffer.add_lookback_rows(log, batch.index or 0)
    return pivot_to_wide(log, batch.n_metrics) if batch.n_metrics else log


def extract_partition_boundary(
    lookback: int | None, partition: EncodedBatch
) -> list[PartitionBoundary]:
    """Extract the rows that other partitions may need, as a one-element list for reduction.

    Every row is kept if `lookback` is None, or if the rows are shuffled.
    """
    log = to_log_batch(partition)
    if lookback is not None:
        lookback = to_lookback_row_count(lookback, partition.n_metrics)
    if min(log.direction_counts) > len(log.time) / 10:
        lookback = None
    is_kept, is_interior = np.zeros((2, len(log.time)), bool)
    sorted_rows = log.order.indices
    for _, start, stop in log.order.get_spans():
        rows = sorted_rows[start:stop]
        if lookback is None or len(rows) <= 4 * lookback:
            is_kept[rows] = True
            continue
        is_kept[rows[: 2 * lookback]] = True
        is_kept[rows[-2 * lookback :]] = True
        is_interior[rows[lookback : 2 * lookback]] = True
        is_interior[rows[-2 * lookback : -lookback]] = True
    boundary = PartitionBoundary(
        partition.index or 0,
        log.take(np.flatnonzero(is_kept)).to_host(),
        is_interior[is_kept],
        log.direction_counts,
        partition.n_metrics,
    )
    return [boundary]

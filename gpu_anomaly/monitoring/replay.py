"""Find the incidents of a complete log, by replaying its rows through an `IncidentTracker`.

A partitioned log is sorted externally: it is spilled to disk in sorted pages, so memory holds only
the pages whose time ranges overlap.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.streaming import Spool
from gpu_anomaly.monitoring.incidents import AlarmRun, RunTransition
from gpu_anomaly.monitoring.log_tracking import IncidentTracker, IncomingBatch
from gpu_anomaly.monitoring.schema import LogSchema, warn_unkeyed_rows, warn_unknown_series
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.frames import RawBatch
from gpu_anomaly.preprocessing.time_order import LogBatch, concat_log_batches, infer_descending
from gpu_anomaly.utils.progress import track_progress

_SORTED_PAGE_VALUES = 2**16
_REPLAY_BATCH_VALUES = 2**21  # large enough that each of many entities has several rows per batch
_ROW_METADATA_VALUES = 4  # stored for each row in addition to its sensor values


class _SortedPage(NamedTuple):
    """Rows of a log, with their sort keys."""

    log: LogBatch
    sort_keys: np.ndarray

    @property
    def n_values(self) -> int:
        return len(self.sort_keys) * (len(self.log.values) + _ROW_METADATA_VALUES)

    def take(self, rows: np.ndarray) -> "_SortedPage":
        return _SortedPage(self.log.take(rows), self.sort_keys[rows])


_PageHandle = tuple[float, Callable[[], Iterator[_SortedPage]]]
"""The first sort key of a page, and a function that loads the page."""


@dataclass
class ReplayResult:
    """The result of `replay_log`."""

    tracker: IncidentTracker
    runs: list[AlarmRun] = field(default_factory=list)
    """The incidents, sorted by start time."""
    peak_rows: list[int] = field(default_factory=list)
    """If requested, the index of the highest-scoring row of every run of flags, even minor ones."""
    label_batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)
    """If there are labels: each batch's groups, row indices and labels, in time order."""


def replay_log(
    model: Model, dataset: PartitionedDataset[RawBatch], with_peaks: bool = False
) -> ReplayResult:
    """Find the incidents in `dataset`, to which the schema of `model` must already be matched."""
    result = ReplayResult(IncidentTracker(model))
    tracker = result.tracker

    def collect_runs(transitions: list[RunTransition]) -> None:
        ended = [transition.run for transition in transitions if transition.event != "open"]
        result.runs += [run for run in ended if run.opened_at]
        if with_peaks:
            result.peak_rows += [run.peak_timestamp[2] for run in ended if run.kind == "deviation"]

    pages, direction, is_anomalous = _build_sorted_pages(tracker, dataset)
    for log in _merge_sorted_pages(pages, direction):
        collect_runs(tracker.process_batch(log)[1])
        if is_anomalous is not None and log.row_indices is not None:
            result.label_batches.append((log.group, log.row_indices, is_anomalous[log.row_indices]))
    collect_runs(tracker.end_stream())
    result.runs.sort(
        key=lambda run: (run.start[0], direction * run.start[2], run.group, run.top_column)
    )
    return result


def _encode_with_labels(
    schema: LogSchema, batch: RawBatch
) -> tuple[IncomingBatch, np.ndarray | None]:
    return IncomingBatch.from_raw_batch(schema, batch, 0), batch.anomaly_mask


def _build_sorted_pages(
    tracker: IncidentTracker, dataset: PartitionedDataset[RawBatch]
) -> tuple[list[_PageHandle], int, np.ndarray | None]:
    """Encode and sort each partition, and spill its pages unless `dataset` is in memory.

    Returns the pages by first key; the direction, which is -1 if the newest row is first and
    otherwise 1; and the labels in input order, or None.
    """
    schema = tracker.schema
    spool_name = uuid4().hex
    pages: list[_PageHandle] = []
    labels: list[np.ndarray] = []
    direction_counts = np.zeros(2, int)
    unknown_series: set[str] = set()
    n_unkeyed_rows = 0
    start = 0
    for batch, is_anomalous in dataset.iter_results(partial(_encode_with_labels, schema)):
        log = tracker.assign_groups(batch)
        log = replace(log, row_indices=np.arange(start, start + len(log.time)))
        start += len(log.time)
        direction_counts += log.direction_counts
        unknown_series |= batch.unknown_series
        n_unkeyed_rows += batch.n_unkeyed_rows
        if is_anomalous is not None:
            labels.append(is_anomalous)
        for page in _split_into_sorted_pages(log, schema.is_ordered):
            load_page = partial(iter, [page]) if dataset.is_in_memory else Spool(spool_name, [page])
            pages.append((float(page.sort_keys[0]), load_page))
    warn_unknown_series(schema, unknown_series)
    warn_unkeyed_rows(n_unkeyed_rows)
    pages.sort(key=lambda handle: handle[0])
    direction = -1 if infer_descending(*direction_counts) else 1
    return pages, direction, np.concatenate(labels) if labels else None


def _split_into_sorted_pages(log: LogBatch, by_time: bool) -> Iterator[_SortedPage]:
    """Sort by time, or by row index if `by_time` is false.

    The key is held constant through the hour that repeats when daylight saving time ends.
    """
    assert log.row_indices is not None
    rows = log.order.indices
    sort_keys = (log.time if by_time else log.row_indices.astype(float))[rows]
    for _, start, stop in log.order.get_spans():
        np.maximum.accumulate(sort_keys[start:stop], out=sort_keys[start:stop])
    order = np.argsort(sort_keys, kind="stable")
    page_rows = _SORTED_PAGE_VALUES // (len(log.values) + _ROW_METADATA_VALUES) + 1
    for start in range(0, len(order), page_rows):
        indices = order[start : start + page_rows]
        yield _SortedPage(log.take(rows[indices]), sort_keys[indices])


def _merge_sorted_pages(pages: list[_PageHandle], direction: int) -> Iterator[LogBatch]:
    """Yield the rows of `pages` in batches, by sort key and then by `direction` * row index."""
    buffer: list[_SortedPage] = []
    n_carried_values = 0
    n_new_values = 0
    next_keys = [key for key, _ in pages[1:]] + [np.inf]
    handles = track_progress(pages, "Finding incidents")
    for (_, load_page), next_key in zip(handles, next_keys, strict=False):
        buffer.append(next(load_page()))
        n_new_values += buffer[-1].n_values
        if n_new_values < max(_REPLAY_BATCH_VALUES, n_carried_values) and next_key < np.inf:
            continue
        merged = _SortedPage(
            concat_log_batches([page.log for page in buffer]),
            np.hstack([page.sort_keys for page in buffer]),
        )
        assert merged.log.row_indices is not None
        order = np.lexsort((direction * merged.log.row_indices, merged.sort_keys))
        ready_rows, carried_rows = np.split(order, [np.count_nonzero(merged.sort_keys < next_key)])
        buffer = [merged.take(carried_rows)]
        n_carried_values = buffer[0].n_values
        n_new_values = 0
        yield merged.log.take(ready_rows)

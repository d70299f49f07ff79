"""Partition a file-backed table into tasks that workers read independently."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, islice

from gpu_anomaly.execution.workers import WorkerPool
from gpu_anomaly.io.byte_streams import InputFile
from gpu_anomaly.io.multifile import FileSplit, MultiFileSource
from gpu_anomaly.io.source import TableSource, group_by_total_size
from gpu_anomaly.utils.filesystem import get_file_size

MAX_TASK_BYTES = 128 << 20
"""Maximum size of a task whose files can be split. Per-task overhead is small at this size."""
MIN_TASK_BYTES = 4 << 20  # Below this size, scheduling costs more than parallelism saves.
_TASKS_PER_THREAD = 4  # Keeps the number of idle threads low at the end of a pass.


@dataclass(frozen=True)
class ReadTask:
    """A range of consecutive rows of a table, read by one worker."""

    splits: Sequence[FileSplit]
    start: int
    """Index of the task's first row in the table."""

    @property
    def n_bytes(self) -> int:
        return sum(split.source.n_bytes for split in self.splits)


def are_files_shared(files: Sequence[InputFile], workers: WorkerPool) -> bool:
    """Return whether every worker finds the same files, by fingerprinting the first and last."""
    if any(file.origin is None for file in files):
        return False
    probe_files = [files[0], files[-1]]
    fingerprints = [file.compute_fingerprint() for file in probe_files]
    return workers.check_all_workers(partial(_match_fingerprints, probe_files, fingerprints))


def _match_fingerprints(files: Sequence[InputFile], fingerprints: list[tuple[int, int]]) -> bool:
    return [file.compute_fingerprint() for file in files] == fingerprints


def require_unchanged_file(file: InputFile) -> None:
    """Raise OSError if a worker finds `file` missing, or with another size than the client did."""
    try:
        is_unchanged = file.origin is not None and get_file_size(file.origin) == file.size
    except FileNotFoundError:
        is_unchanged = False
    if not is_unchanged:
        raise OSError(f"{file.path} has changed since it was opened, or a worker cannot access it.")


def create_read_tasks(source: TableSource, workers: WorkerPool) -> list[ReadTask]:
    """Return tasks in row order. Workers scan each file whose row count is unknown."""
    sources = source.file_sources
    total_bytes = sum(file_source.n_bytes or file_source.file.size for file_source in sources)
    balanced_bytes = total_bytes // (_TASKS_PER_THREAD * workers.n_threads)
    task_bytes = min(max(balanced_bytes, MIN_TASK_BYTES), MAX_TASK_BYTES)
    splits_by_file = _split_and_count_rows(sources, task_bytes, workers)
    splits = [FileSplit(split_source) for split_source in splits_by_file[0]]
    if isinstance(source, MultiFileSource):
        last_positions = [
            max(split_source.last_position for split_source in split_sources)
            for split_sources in splits_by_file
        ]
        source.offsets[1:] = accumulate(last_positions[:-1])
        source.collect_notes()
        splits = [
            FileSplit(
                split_source, file_index, source.hive_keys[file_index], source.offsets[file_index]
            )
            for file_index, split_sources in enumerate(splits_by_file)
            for split_source in split_sources
        ]
    splits = [split for split in splits if split.source.n_rows]
    starts = [0, *accumulate(split.source.n_rows or 0 for split in splits)]
    groups = group_by_total_size([split.source.n_bytes for split in splits], task_bytes)
    tasks = [ReadTask(splits[group.start : group.stop], starts[group.start]) for group in groups]
    return tasks or [ReadTask([], 0)]


def _split_and_count_rows(
    sources: Sequence[TableSource], task_bytes: int, workers: WorkerPool
) -> list[list[TableSource]]:
    """Return the splits of each source, of about `task_bytes` each, with their row counts set."""
    splits_by_file = [file_source.create_splits(task_bytes) for file_source in sources]
    uncounted_indices = [
        file_index for file_index, file_source in enumerate(sources) if file_source.n_rows is None
    ]
    split_sources = list(
        chain.from_iterable(splits_by_file[file_index] for file_index in uncounted_indices)
    )
    groups = group_by_total_size(
        [split_source.n_bytes or split_source.file.size for split_source in split_sources],
        task_bytes,
    )
    tasks = (split_sources[group.start : group.stop] for group in groups)
    results = chain.from_iterable(workers.map(_count_split_rows, tasks))
    unsplittable_indices = []
    for file_index in uncounted_indices:
        counted_splits = list(islice(results, len(splits_by_file[file_index])))
        # A split may start inside a quoted field, so read the file unsplit.
        if None in counted_splits:
            unsplittable_indices.append(file_index)
        splits_by_file[file_index] = list(filter(None, counted_splits))
    whole_files = workers.map(
        _count_source_rows, (sources[index] for index in unsplittable_indices)
    )
    for file_index, file_source in zip(unsplittable_indices, whole_files, strict=True):
        splits_by_file[file_index] = [file_source]
    for file_index in uncounted_indices:
        sources[file_index].merge_splits(splits_by_file[file_index])
    return splits_by_file


def _count_split_rows(split_sources: Sequence[TableSource]) -> list[TableSource | None]:
    """Measure splits on a worker. The result is None for one that cannot be read independently."""
    results: list[TableSource | None] = []
    for split_source in split_sources:
        try:
            results.append(_count_source_rows(split_source))
        except ValueError:
            results.append(None)
    return results


def _count_source_rows(source: TableSource) -> TableSource:
    require_unchanged_file(source.file)
    return source.count_rows()

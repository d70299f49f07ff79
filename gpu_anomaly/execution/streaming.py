"""Datasets that are read one partition at a time, and their on-disk cache between passes."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary, finalize

import numpy as np

from gpu_anomaly.execution.batching import OutputSpec
from gpu_anomaly.execution.dataset import ColumnInfo, Partition, PartitionedDataset
from gpu_anomaly.execution.workers import WorkerPool
from gpu_anomaly.utils import forks
from gpu_anomaly.utils.files import DiskFullError
from gpu_anomaly.utils.progress import report_progress, track_progress
from gpu_anomaly.utils.typing import Array

if TYPE_CHECKING:
    from distributed import Client, Future

_SPOOL_LOCK = forks.create_fork_safe_lock()
_SPOOL_FILES: WeakValueDictionary[str, "_SpoolFile"] = WeakValueDictionary()

OpaqueTask = Any
"""Identifies a range of rows. Only the matching `TaskReader` interprets it."""

ReadObservations = list[Any]
"""Values that readers collect for validation over the whole table, such as the distinct labels."""

type TaskReader[P: Partition] = Callable[[OpaqueTask, ReadObservations], Iterable[P]]
"""Yields at least one partition for a task, and appends its observations to the list."""


class _SpoolFile:
    """An append-only file of pickles, shared by all spools of one dataset in this process."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        # Closing the raw file discards any bytes that a failed write left in the buffer.
        finalize(self, self.file.raw.close)

    def append(self, partition: object) -> int:
        """Write `partition`, and return its byte offset."""
        with _SPOOL_LOCK:
            try:
                offset = self.file.seek(0, 2)
                pickle.dump(partition, self.file, pickle.HIGHEST_PROTOCOL)
                self.file.flush()
            except OSError as error:
                raise DiskFullError(
                    f"The disk that holds {tempfile.gettempdir()} is full ({error.strerror}). "
                    "Free some space on it, or set TMPDIR to a directory with more free space."
                ) from error
        return offset

    def load(self, offset: int) -> Any:
        with _SPOOL_LOCK:
            self.file.seek(offset)
            return pickle.load(self.file)


class Spool[P]:
    """Partitions of the dataset `name`, stored on disk. Calling it iterates over them.

    Pickling includes the partitions, so a spool can be sent to another process.
    """

    def __init__(self, name: str, partitions: Iterable[P]) -> None:
        self.name = name
        with _SPOOL_LOCK:
            self.file = _SPOOL_FILES.get(name) or _SPOOL_FILES.setdefault(name, _SpoolFile())
        self.offsets = [self.file.append(partition) for partition in partitions]

    def __call__(self) -> Iterator[P]:
        return map(self.file.load, track_progress(self.offsets, "Fitting"))

    def __reduce__(self) -> tuple[object, ...]:
        return Spool, (self.name, list(self()))


def _ignore_observations(observations: ReadObservations) -> None:
    pass


@dataclass(frozen=True)
class ReadPlan[P: Partition]:
    """A table split into tasks in row order. Any worker can read any task independently."""

    tasks: Sequence[OpaqueTask]
    read: TaskReader[P]
    finalize: Callable[[ReadObservations], None] = _ignore_observations
    """Called on the client after each pass, with the observations of all tasks."""


class SplittableSource[P: Partition](ABC):
    """A source of partitions that workers may be able to read directly."""

    @abstractmethod
    def __call__(self) -> Iterable[P]:
        """Iterate over the partitions in this process."""

    @abstractmethod
    def build_read_plan(self) -> ReadPlan[P] | None:
        """Split the source into tasks. Return None if only this process can read it."""

    @abstractmethod
    def read_first_partition(self) -> P:
        """Read only the first partition, in this process."""

    def needs_metadata_scan(self) -> bool:
        """Return whether column types or partition lengths take a separate pass to determine."""
        return False


@dataclass(frozen=True, kw_only=True)
class StreamingDataset[P: Partition](PartitionedDataset[P]):
    """A dataset that is read again on each pass, so that few partitions are in memory at once."""

    iter_partitions: Callable[[], Iterable[P]]
    """Starts a pass. It yields at least one partition, each with its `index` and `start` set."""
    client: "Client | None" = None
    """Its workers read a `SplittableSource` directly, and are sent other sources' partitions."""
    is_converted: bool = False
    """Whether partitions are numeric. Raw cells are reduced locally, as sending them costs more."""

    @property
    def read_plan(self) -> ReadPlan[P] | None:
        """The read tasks, or None unless workers can read the source directly."""
        if self.client is not None and isinstance(self.iter_partitions, SplittableSource):
            return self.iter_partitions.build_read_plan()
        return None

    def iter_partition_results[T](self, function: Callable[[P], T]) -> Iterator[tuple[P, T]]:
        """Read each partition locally, and yield it with `function(partition)`.

        If there is a client, `function` runs on its workers.
        """
        if self.client is None:
            yield from ((partition, function(partition)) for partition in self.iter_partitions())
            return
        in_flight: deque[P] = deque()

        def iter_and_enqueue() -> Iterator[P]:
            for partition in self.iter_partitions():
                in_flight.append(partition)
                yield partition

        for result in WorkerPool(self.client).map(function, iter_and_enqueue()):
            yield in_flight.popleft(), result

    def map_tasks[T](self, function: Callable[[Iterable[P]], T]) -> Iterator[T]:
        """Yield `function(partitions)` for each task of `read_plan`, run where the task is read."""
        plan = self.read_plan
        assert plan is not None
        run_task = partial(_run_read_task, plan.read, function)
        return _iter_task_results(plan, WorkerPool(self.client).map(run_task, plan.tasks))

    def reduce[T](self, chunk: Callable[[P], T], merge: Callable[[T, T], T]) -> T:
        if self.read_plan is not None:
            return reduce(merge, self.map_tasks(partial(_reduce_partitions, chunk, merge)))
        if self.is_converted:
            return reduce(merge, (result for _, result in self.iter_partition_results(chunk)))
        return reduce(merge, map(chunk, self.iter_partitions()))

    def iter_results[T](self, chunk: Callable[[P], T]) -> Iterator[T]:
        if self.read_plan is not None:
            return chain.from_iterable(self.map_tasks(partial(_map_to_list, chunk)))
        return map(chunk, self.iter_partitions())

    def get_first_partition(self) -> P:
        return _read_first_partition(self.iter_partitions)

    def map(self, function: Callable[..., Array], output: OutputSpec, *shared: object) -> Array:
        results = self.reduce(partial(_apply_as_list, function, shared), _extend_results)
        return results[0] if len(results) == 1 else np.concatenate(results)

    def convert_partitions[Q: Partition](
        self, function: Callable[[P], Q], columns: ColumnInfo
    ) -> "StreamingDataset[Q]":
        return StreamingDataset(
            iter_partitions=_ConvertedSource(self.iter_partitions, function),
            columns=columns,
            device=self.device,
            client=self.client,
            is_converted=True,
        )

    def prepare_for_fit(self, many_passes: bool = False) -> Self:
        needs_scan = (
            isinstance(self.iter_partitions, SplittableSource)
            and self.iter_partitions.needs_metadata_scan()
        )
        if needs_scan or (many_passes and self.read_plan is not None):
            return self._spill_to_disk()
        return self

    def persist(self, n_rows: int) -> PartitionedDataset[P]:
        """On a cluster, even a small dataset stays on the workers: the client may have no GPU."""
        return self._spill_to_disk() if self.client else super().persist(n_rows)

    def _spill_to_disk(self) -> Self:
        name = uuid4().hex
        if (plan := self.read_plan) is None:
            return replace(self, iter_partitions=Spool(name, self.iter_partitions()))
        run_task = partial(_run_read_task, plan.read, partial(Spool, name))
        spools = _iter_task_results(plan, WorkerPool(self.client).persist(run_task, plan.tasks))
        return replace(self, iter_partitions=_WorkerSpoolSource(self.iter_partitions, list(spools)))


@dataclass(frozen=True)
class _ConvertedSource[P: Partition, Q: Partition](SplittableSource[Q]):
    """Applies `function` to each partition of `source`, in the process that reads it."""

    source: Callable[[], Iterable[P]]
    function: Callable[[P], Q]

    def __call__(self) -> Iterable[Q]:
        return map(self.function, self.source())

    def read_first_partition(self) -> Q:
        return self.function(_read_first_partition(self.source))

    def build_read_plan(self) -> ReadPlan[Q] | None:
        plan = self.source.build_read_plan() if isinstance(self.source, SplittableSource) else None
        if plan is None:
            return None
        read = partial(_read_and_convert, plan.read, self.function)
        return ReadPlan(plan.tasks, read, plan.finalize)


@dataclass(frozen=True)
class _WorkerSpoolSource[P: Partition](SplittableSource[P]):
    """Partitions spooled on the workers' disks. Dask recomputes the spools of a lost worker."""

    source: Callable[[], Iterable[P]]
    spools: list["Future"]

    def __call__(self) -> Iterable[P]:
        return self.source()

    def read_first_partition(self) -> P:
        return _read_first_partition(self.source)

    def build_read_plan(self) -> ReadPlan[P]:
        return ReadPlan(self.spools, _read_spool)


def _read_first_partition[P: Partition](source: Callable[[], Iterable[P]]) -> P:
    return (
        source.read_first_partition()
        if isinstance(source, SplittableSource)
        else next(iter(source()))
    )


def _iter_task_results[P: Partition, T](
    plan: ReadPlan[P], results: Iterable[tuple[T, ReadObservations]]
) -> Iterator[T]:
    """Yield each task's value and report progress, then pass all observations to `finalize`."""
    observations: ReadObservations = []
    for n_completed, (value, task_observations) in enumerate(results, 1):
        observations += task_observations
        report_progress("Running on the cluster", n_completed / len(plan.tasks))
        yield value
    plan.finalize(observations)


def _run_read_task[P: Partition, T](
    read: TaskReader[P], function: Callable[[Iterable[P]], T], task: OpaqueTask
) -> tuple[T, ReadObservations]:
    observations: ReadObservations = []
    return function(read(task, observations)), observations


def _read_and_convert[P: Partition, Q: Partition](
    read: TaskReader[P],
    function: Callable[[P], Q],
    task: OpaqueTask,
    observations: ReadObservations,
) -> Iterable[Q]:
    return map(function, read(task, observations))


def _read_spool[P: Partition](spool: Spool[P], observations: ReadObservations) -> Iterable[P]:
    return spool()


def _reduce_partitions[P: Partition, T](
    chunk: Callable[[P], T], merge: Callable[[T, T], T], partitions: Iterable[P]
) -> T:
    return reduce(merge, map(chunk, partitions))


def _map_to_list[P: Partition, T](chunk: Callable[[P], T], partitions: Iterable[P]) -> list[T]:
    return list(map(chunk, partitions))


def _apply_as_list(
    function: Callable[..., Array], shared: tuple[object, ...], partition: object
) -> list[Array]:
    return [function(partition, *shared)]


def _extend_results(results: list[Array], new_results: list[Array]) -> list[Array]:
    results += new_results
    return results

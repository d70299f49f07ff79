"""One interface for data in memory, on Dask and in streams: an ordered sequence of partitions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import add
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec
from gpu_anomaly.utils.devices import get_device, resolve_local_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import ColumnNames

IN_MEMORY_BYTES = 128 << 20
"""The largest dataset that `persist` collects in memory, measured as float64."""


class Partition(Protocol):
    """In-memory rows: a `MatrixPartition`, a `RawBatch` or an `EncodedBatch`."""

    @property
    def n_normal(self) -> int: ...


@dataclass(frozen=True)
class ColumnInfo:
    """Column metadata that is available before any row is read. Arrays have shape (count,)."""

    count: int
    names: ColumnNames = None
    is_float32: bool = False
    prescaled_mask: np.ndarray | None = None
    """Mask of the features that are already scaled, such as indicators. No fit rescales them."""
    missing_indicator_mask: np.ndarray | None = None
    """Mask of the indicators that represent a missing categorical value."""
    category_indices: np.ndarray | None = None
    """The index of each indicator's categorical column, and -1 for other features."""


@dataclass(frozen=True, kw_only=True)
class PartitionedDataset[P: Partition](ABC):
    """A table as an ordered sequence of partitions.

    Functions that are passed to its methods may run on remote workers, so they must be picklable.
    """

    columns: ColumnInfo
    device: str

    is_in_memory: ClassVar[bool] = False
    """Whether all rows are in memory, so that retaining them or making another pass is free."""

    @property
    def local_device(self) -> str:
        """The `device` parameter for collected rows. A cluster's client may have no GPU."""
        return "cpu" if self.device == "cpu" else "auto"

    @abstractmethod
    def reduce[T](self, summarize: Callable[[P], T], merge: Callable[[T, T], T]) -> T:
        """Compute `summarize(partition)` for all partitions in one pass, and merge in row order."""

    @abstractmethod
    def map(self, function: Callable[..., Array], output: OutputSpec, *shared: object) -> Array:
        """Concatenate `function(partition, *shared)` in row order. The result is lazy on Dask.

        Each `shared` value is sent once to each worker, and must not be mutated afterwards.
        """

    @abstractmethod
    def convert_partitions[Q: Partition](
        self, function: Callable[[P], Q], columns: ColumnInfo
    ) -> "PartitionedDataset[Q]":
        """Return a dataset with `columns` that applies `function` to each partition it reads."""

    def reduce_deferred[T](
        self,
        summarize: Callable[[P], T],
        merge: Callable[[T, T], T],
        finalize: Callable[[T], object],
    ) -> object:
        """Return `finalize(reduce(summarize, merge))` as a shared value for `map`.

        The result is lazy on Dask.
        """
        return finalize(self.reduce(summarize, merge))

    def iter_results[T](self, function: Callable[[P], T]) -> Iterator[T]:
        """Yield `function(partition)` in row order, with only a few partitions in memory."""
        return map(function, self._collect_partitions())

    def get_first_partition(self) -> P:
        """Return the first non-empty partition, without reading the others."""
        return self._collect_partitions()[0]

    def with_row_offsets(self) -> Self:
        """Return this dataset with `start` set in every partition. On Dask this may take a pass."""
        return self

    def prepare_for_fit(self, many_passes: bool = False) -> Self:
        """Return this dataset with row offsets, prepared for a fit.

        If computing the offsets takes a pass, the partitions are cached so that the source is read
        only once more. With `many_passes`, a file on a cluster is cached too.
        """
        return self.with_row_offsets()

    def split_reviews(self) -> tuple[Self, Self | None]:
        """Split a dataset with built-in, possibly missing labels into the two views of a review.

        In the first, all rows but the confirmed anomalies are normal. In the second, only the rows
        labelled normal are. The second is None if no label is missing.
        """
        return self, None

    def persist(self: "PartitionedDataset[Any]", n_rows: int) -> "PartitionedDataset[P]":
        """Cache this dataset of `n_rows` rows for several passes: in memory if it is small."""
        if 8 * n_rows * self.columns.count > IN_MEMORY_BYTES:
            return self._spill_to_disk()
        partitions = self._collect_partitions()
        combined = type(partitions[0]).concatenate(partitions)
        return InMemoryDataset(partition=combined, columns=self.columns, device=self.device)

    def count_normal_rows(self) -> int:
        return self.reduce(_get_normal_count, add)

    def _collect_partitions(self) -> list[P]:
        return self.reduce(_wrap_in_list, add)

    def _spill_to_disk(self) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class InMemoryDataset[P: Partition](PartitionedDataset[P]):
    """A dataset of one partition, in host or GPU memory."""

    partition: P

    is_in_memory = True

    @property
    def local_device(self) -> str:
        source_device = get_device(getattr(self.partition, "rows", np.empty(0)))
        return resolve_local_device(self.device, source_device)

    def reduce[T](self, summarize: Callable[[P], T], merge: Callable[[T, T], T]) -> T:
        return summarize(self.partition)

    def map(self, function: Callable[..., Array], output: OutputSpec, *shared: object) -> Array:
        return function(self.partition, *shared)

    def convert_partitions[Q: Partition](
        self, function: Callable[[P], Q], columns: ColumnInfo
    ) -> "PartitionedDataset[Q]":
        return InMemoryDataset(
            partition=function(self.partition), columns=columns, device=self.device
        )

    def persist(self, n_rows: int) -> PartitionedDataset[P]:
        return self


def build_array_dataset(
    array: Array, columns: ColumnInfo, device: str = "cpu"
) -> InMemoryDataset[MatrixPartition]:
    """Wrap an `array` that a fit produced, such as a sample, with its source's `columns`."""
    partition = MatrixPartition(array, columns.names, device)
    return InMemoryDataset(
        partition=partition, columns=replace(columns, is_float32=False), device=device
    )


def _wrap_in_list[Q: Partition](partition: Q) -> list[Q]:
    return [partition]


def _get_normal_count(partition: Partition) -> int:
    return partition.n_normal

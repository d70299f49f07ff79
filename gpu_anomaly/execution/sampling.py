"""Bounded samples of a dataset's normal rows, and selection of those rows by index."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import add
from typing import Self

import numpy as np

from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.stats.sampling import ReservoirSample

_MAX_COLLECTED_ROWS = 2**18
_MAX_COLLECTED_BYTES = 64 << 20
_MIN_COLLECTED_ROWS = 1024  # takes precedence over the byte limit


def sample_partition(partition: MatrixPartition, size: int, seed: Sequence[int]) -> ReservoirSample:
    """Draw a mergeable sample of up to `size` normal rows, seeded per partition."""
    return ReservoirSample.draw_rows(
        partition.n_normal, partition.take_normal_rows, size, [*seed, partition.index or 0]
    )


def require_normal_rows(n_rows: int) -> None:
    if n_rows == 0:
        raise ValueError(
            "Cannot fit: there are no normal rows. Got 0 samples, expected at least 1."
        )


def collect_training_rows(
    dataset: PartitionedDataset[MatrixPartition],
    seed: int,
    validate: Callable[[MatrixPartition], None] | None = None,
) -> tuple[np.ndarray, int]:
    """Return the normal rows in order as a host array, and their total count.

    If `dataset` is not in memory, the array is a size-bounded sample. `validate` is called on
    each partition first, and may raise.
    """
    max_rows = min(_MAX_COLLECTED_ROWS, _MAX_COLLECTED_BYTES // (8 * dataset.columns.count))
    size = sys.maxsize if dataset.is_in_memory else max(max_rows, _MIN_COLLECTED_ROWS)
    chunk = partial(_validate_and_sample, validate, size, seed)
    sample, n_rows = dataset.reduce(chunk, _merge_samples_and_counts)
    require_normal_rows(n_rows)
    return sample.rows, n_rows


def _merge_samples_and_counts(
    left: tuple[ReservoirSample, int], right: tuple[ReservoirSample, int]
) -> tuple[ReservoirSample, int]:
    return left[0].merge(right[0]), left[1] + right[1]


def _validate_and_sample(
    validate: Callable[[MatrixPartition], None] | None,
    size: int,
    seed: int,
    partition: MatrixPartition,
) -> tuple[ReservoirSample, int]:
    if validate is not None:
        validate(partition)
    partition.check_finite()
    return sample_partition(partition, size, [seed]), partition.n_normal


@dataclass(frozen=True)
class NormalRowIndex:
    """Numbers the normal rows of a dataset consecutively, across its partitions."""

    n_rows: int
    """The total number of normal rows."""
    offsets: dict[int | None, int]
    """The number of normal rows before each partition, keyed by partition index."""

    @classmethod
    def from_dataset(cls, dataset: PartitionedDataset[MatrixPartition]) -> Self:
        """Count in one pass. Raise ValueError for non-finite values, or if no row is normal."""
        indices, counts = zip(*dataset.reduce(_validate_and_count_rows, add), strict=True)
        require_normal_rows(sum(counts))
        return cls(sum(counts), dict(zip(indices, accumulate(counts, initial=0), strict=False)))

    def sample_indices(self, size: int, seed: int) -> np.ndarray:
        """Return up to `size` sorted indices, sampled uniformly without replacement."""
        if self.n_rows <= size:
            return np.arange(self.n_rows)
        return np.sort(np.random.default_rng(seed).choice(self.n_rows, size, replace=False))

    def take_rows(
        self, dataset: PartitionedDataset[MatrixPartition], indices: np.ndarray
    ) -> np.ndarray:
        """Return the rows at the sorted `indices` as a float64 host array, in one pass."""
        return np.concatenate(dataset.reduce(partial(self._take_from_partition, indices), add))

    def get_partition_indices(self, partition: MatrixPartition) -> np.ndarray:
        """Return the global indices of the normal rows of `partition`."""
        offset = self.offsets[partition.index]
        return np.arange(offset, offset + partition.n_normal)

    def select_rows(
        self, partition: MatrixPartition, mask: np.ndarray | bool, excluded: np.ndarray
    ) -> MatrixPartition:
        """Restrict the normal rows of `partition` to those in `mask` and not in `excluded`.

        `mask` is a scalar or has one entry per normal row. `excluded` holds sorted global indices.
        """
        is_selected = np.full(partition.n_normal, mask)
        is_selected[self._to_local_indices(partition, excluded)] = False
        if partition.normal_mask is None:
            return replace(partition, normal_mask=is_selected)
        normal = partition.normal_mask.copy()
        normal[partition.normal_mask] = is_selected
        return replace(partition, normal_mask=normal)

    def _to_local_indices(self, partition: MatrixPartition, indices: np.ndarray) -> np.ndarray:
        offset = self.offsets[partition.index]
        start, stop = np.searchsorted(indices, [offset, offset + partition.n_normal])
        return indices[start:stop] - offset

    def _take_from_partition(
        self, indices: np.ndarray, partition: MatrixPartition
    ) -> list[np.ndarray]:
        return [partition.take_normal_rows(self._to_local_indices(partition, indices))]


def _validate_and_count_rows(partition: MatrixPartition) -> list[tuple[int | None, int]]:
    partition.check_finite()
    return [(partition.index, partition.n_normal)]

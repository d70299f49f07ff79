"""Map and reduce over the row blocks of Dask collections.

This module only builds task graphs. Dask is imported on first use.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import accumulate
from math import isnan
from typing import Any, Self
from uuid import uuid4

import numpy as np

from gpu_anomaly.execution.batching import OutputSpec
from gpu_anomaly.execution.dataset import ColumnInfo, Partition, PartitionedDataset
from gpu_anomaly.execution.streaming import Spool
from gpu_anomaly.execution.workers import restore_malloc_thresholds
from gpu_anomaly.utils import validation
from gpu_anomaly.utils.devices import CPU, get_device, to_host
from gpu_anomaly.utils.files import DiskFullError
from gpu_anomaly.utils.typing import Array, DaskArray, Delayed, LabelsLike, NativeFrame
from gpu_anomaly.utils.validation import check_same_length, flatten_labels, is_dask

_MERGE_FAN_IN = 4  # values that one task merges, and therefore holds in memory
_STREAM_BATCH_PARTITIONS = 8  # partitions that are transferred to the client together
_PROCESS_TOKEN = uuid4().hex  # lets a task detect that it runs outside the client process

Block = Array | NativeFrame
"""The content of one chunk of a `DaskArray`."""

type PartitionFactory[P: Partition] = Callable[[Block, Array | None, int, int | None], P]
"""Builds a partition from a block, its labels, its block index and its first row's index."""


@dataclass(frozen=True, kw_only=True)
class DaskDataset[P: Partition](PartitionedDataset[P]):
    """A dataset whose partitions are the blocks of a Dask array."""

    blocks: DaskArray
    """Chunked by rows only."""
    labels: DaskArray | None
    build_partition: PartitionFactory[P]
    lengths: tuple[float, ...]
    """The row count of each block, or NaN if it is unknown."""

    @classmethod
    def from_array(
        cls,
        X: DaskArray,
        y: LabelsLike,
        build_partition: PartitionFactory[P],
        columns: ColumnInfo,
        device: str,
    ) -> Self:
        """Rechunk `X` by rows only, and `y` to match the blocks of `X`."""
        if X.numblocks[1] > 1:
            X = X.rechunk({1: -1})
        if y is not None:
            y = _to_dask_labels(y)
            if not _can_align_blocks(X, y):
                X, y = map(_compute_block_lengths, (X, y))
            y = _align_label_blocks(X, y)
        return cls(
            blocks=X,
            labels=y,
            build_partition=build_partition,
            lengths=X.chunks[0],
            columns=columns,
            device=device,
        )

    @property
    def _block_reader(self) -> Callable[[Block, Array | None, int], P]:
        has_lengths = not isnan(sum(self.lengths))
        starts = np.array([0, *accumulate(self.lengths)]) if has_lengths else None
        return partial(_read_block, self.build_partition, starts)

    def map(self, function: Callable[..., Array], output: OutputSpec, *shared: object) -> DaskArray:
        """Each `shared` value becomes one task. Values with the same `token` share a task."""
        import dask.array as da
        from dask.layers import ArrayBlockIdDep

        # As map_blocks does for `block_id`. Unlike an array of indices, this adds no tasks.
        block_ids = ArrayBlockIdDep(((1,) * self.blocks.numblocks[0],))
        labels = [self.labels, None if self.labels is None else "i"]
        blockwise_arguments = [self.blocks, "ij", *labels, block_ids, "i"]
        for value in (self._block_reader, *shared):
            blockwise_arguments += [_as_shared_task(value), None]
        shape = (0,) * (1 + len(output.row_shape))
        output_device = (
            CPU if np.dtype(output.dtype).kind in "OV" else get_device(self.blocks._meta)
        )
        chunks = {"i": self.blocks.chunks[0]} | dict(zip("j", output.row_shape, strict=False))
        return da.blockwise(
            partial(_map_block, function, _PROCESS_TOKEN),
            "ij" if output.row_shape else "i",
            *blockwise_arguments,
            align_arrays=False,
            adjust_chunks=chunks,
            name=f"anomaly-{uuid4().hex}",
            meta=output_device.empty(shape, output.dtype),
        )

    def reduce[T](self, chunk: Callable[[P], T], merge: Callable[[T, T], T]) -> T:
        return _build_merge_tree(self._build_partition_tasks(chunk), merge).compute()

    def reduce_deferred[T](
        self, chunk: Callable[[P], T], merge: Callable[[T, T], T], finish: Callable[[T], object]
    ) -> Delayed:
        import dask
        from dask.graph_manipulation import clone

        # Cloned blocks are read separately. Shared ones would stay in memory until the
        # reduction ends.
        tasks = replace(self, blocks=clone(self.blocks))._build_partition_tasks(chunk)
        return dask.delayed(_call_on_worker)(
            _as_shared_task(finish), _build_merge_tree(tasks, merge)
        )

    def iter_results[T](self, chunk: Callable[[P], T]) -> Iterator[T]:
        import dask

        tasks = self._build_partition_tasks(chunk)
        for start in range(0, len(tasks), _STREAM_BATCH_PARTITIONS):
            yield from dask.compute(*tasks[start : start + _STREAM_BATCH_PARTITIONS])

    def get_first_partition(self) -> P:
        index = int(np.argmax(np.array(self.lengths) > 0))
        return self._build_partition_tasks(_identity)[index].compute()

    def _build_partition_tasks(self, chunk: Callable[[P], object]) -> list[Delayed]:
        import dask

        blocks = zip(*_to_delayed_blocks(self.blocks, self.labels), strict=True)
        shared = _as_shared_task(partial(_call_composed, self._block_reader, chunk))
        call = dask.delayed(_call_on_worker)
        return [call(shared, *pair, index) for index, pair in enumerate(blocks)]

    def convert_partitions[Q: Partition](
        self, function: Callable[[P], Q], columns: ColumnInfo
    ) -> "DaskDataset[Q]":
        build_partition: Any = partial(_call_composed, self.build_partition, function)
        return replace(self, build_partition=build_partition, columns=columns)  # type: ignore[return-value]

    def with_row_offsets(self) -> Self:
        if not isnan(sum(self.lengths)):
            return self
        return replace(self, lengths=_compute_block_lengths(self.blocks).chunks[0])

    def prepare_for_fit(self, many_passes: bool = False) -> Self:
        if not isnan(sum(self.lengths)):
            return self
        blocks = replace(self, build_partition=_pair_with_labels)._spool_blocks()
        if blocks is None:
            return self.with_row_offsets()
        build_partition = partial(_build_from_spooled_block, self.build_partition)
        return replace(
            self,
            blocks=blocks,
            labels=None,
            build_partition=build_partition,
            lengths=blocks.chunks[0],
        )

    def _spill_to_disk(self) -> Self:
        if (blocks := self._spool_blocks()) is None:
            return self
        return replace(self, blocks=blocks, labels=None, build_partition=_load_spooled_partition)

    def _spool_blocks(self) -> DaskArray | None:
        """Spool each partition to the disk of the worker that reads it, in one pass.

        Return an array of `_SpooledBlock`, or None if the blocks are on a GPU or a disk is full.
        In those cases the source is read again on each pass.
        """
        if get_device(self.blocks._meta) is not CPU:
            return None
        spools = self.map(partial(_SpooledBlock, uuid4().hex), OutputSpec(object, (1,)))
        try:
            return _compute_block_lengths(spools.persist(), force=True)
        except DiskFullError:
            return None


class _SpooledBlock(Spool[Any]):
    """One spooled partition, or one spooled (block, labels) pair."""

    def __init__(self, name: str, content: object) -> None:
        super().__init__(name, [content])
        self.length = len(content[0]) if isinstance(content, tuple) else 0

    def __len__(self) -> int:
        return self.length

    def __reduce__(self) -> tuple[object, ...]:
        return _SpooledBlock, (self.name, *self())

    def __dask_tokenize__(self) -> tuple[str, int]:
        return self.name, id(self)


def _pair_with_labels(block: Block, labels: Array | None, index: int, start: int | None) -> Any:
    return block, labels


def _load_spooled_partition(
    spool: _SpooledBlock, labels: None, index: int, start: int | None
) -> Any:
    return next(spool())


def _build_from_spooled_block[P: Partition](
    build_partition: PartitionFactory[P],
    spool: _SpooledBlock,
    labels: None,
    index: int,
    start: int | None,
) -> P:
    block, spooled_labels = next(spool())
    return build_partition(block, spooled_labels, index, start)


def compute_dask_values(*values: LabelsLike) -> tuple[Array, ...]:
    """Compute the Dask collections in `values` as host arrays, in one pass. Others are kept."""
    if not any(map(is_dask, values)):
        return values
    import dask

    def to_lazy_host_array(value: LabelsLike) -> DaskArray:
        array = _to_dask_labels(value)
        return array.map_blocks(to_host, meta=np.empty((0,), array.dtype))

    lazy = {
        index: to_lazy_host_array(value) for index, value in enumerate(values) if is_dask(value)
    }
    computed = dict(zip(lazy, dask.compute(*lazy.values()), strict=True))
    return tuple(computed.get(index, value) for index, value in enumerate(values))


def reduce_label_pairs[T](
    first: Array, second: Array, function: Callable[[Array, Array], T], merge: Callable[[T, T], T]
) -> T:
    """Reduce two label columns of equal length in one pass, blockwise if their blocks align."""
    if is_dask(first) and is_dask(second):
        import dask

        first = _to_dask_labels(first)
        second = _to_dask_labels(second)
        if _can_align_blocks(first, second):
            pairs = zip(*_to_delayed_blocks(first, _align_label_blocks(first, second)), strict=True)
            tasks = [dask.delayed(function)(*pair) for pair in pairs]
            return _build_merge_tree(tasks, merge).compute()
    return function(*compute_dask_values(first, second))


def _as_shared_task(value: object) -> Delayed:
    """Wrap `value` in its own task, so that it is sent to each worker only once."""
    import dask

    if dask.is_dask_collection(value):
        return value
    token = getattr(value, "token", None) or uuid4().hex
    return dask.delayed(value, name=f"model-{token}", traverse=False)


def map_frame_partitions(
    frame: NativeFrame, function: Callable[[NativeFrame], Block], meta: np.ndarray
) -> DaskArray:
    """Map `function` with one output block per partition, so the result aligns with `frame`."""
    import dask

    with dask.config.set({"optimization.tune.active": False}):  # tuning would fuse small files
        return frame.map_partitions(function, meta=meta, enforce_metadata=False)


def _to_dask_labels(y: Any) -> Any:
    import dask.array as da

    if not is_dask(y):
        return da.from_array(to_host(validation.to_boolean_labels(y)), chunks=-1, name=False)
    if hasattr(y, "to_dask_array"):
        y = map_frame_partitions(y, validation.to_boolean_labels, np.empty(0, bool))
    return flatten_labels(y)


def _compute_block_lengths(array: DaskArray, force: bool = False) -> DaskArray:
    """Return `array` with known block lengths. With `force`, compute known lengths too."""
    import dask
    import dask.array as da

    if not (force or isnan(array.shape[0])):
        return array
    lengths = dask.compute(*map(dask.delayed(len), array.to_delayed().ravel()))
    return da.Array(array.dask, array.name, (lengths, *array.chunks[1:]), meta=array._meta)


def _can_align_blocks(rows: DaskArray, labels: DaskArray) -> bool:
    if isnan(rows.shape[0]) or isnan(labels.shape[0]):
        return bool(rows.numblocks[0] == labels.numblocks[0])  # lengths are checked at compute
    return True


def _align_label_blocks(rows: DaskArray, labels: DaskArray) -> DaskArray:
    """Rechunk `labels` to the block lengths of `rows`, if both have known lengths."""
    if isnan(rows.shape[0]) or isnan(labels.shape[0]):
        return labels
    check_same_length(rows.shape[0], labels.shape[0])
    return labels.rechunk((rows.chunks[0],))


def _to_delayed_blocks(rows: DaskArray, labels: DaskArray | None) -> list[Sequence[Delayed]]:
    if labels is None:
        return [rows.to_delayed().ravel(), [None] * rows.numblocks[0]]
    # If optimised separately, each array would fuse its own copy of their common source.
    return [array.to_delayed(optimize_graph=False).ravel() for array in (rows, labels)]


def _build_merge_tree[T](values: list[Delayed], merge: Callable[[T, T], T]) -> Delayed:
    import dask

    combine = dask.delayed(_merge_values)
    while len(values) > 1:
        values = [
            combine(merge, *values[start : start + _MERGE_FAN_IN])
            for start in range(0, len(values), _MERGE_FAN_IN)
        ]
    return values[0]


def _merge_values[T](merge: Callable[[T, T], T], *values: T) -> T:
    return reduce(merge, values)


def _identity[T](value: T) -> T:
    return value


def _call_on_worker[T](function: Callable[..., T], *arguments: object) -> T:
    restore_malloc_thresholds()
    return function(*arguments)


def _call_composed[P: Partition, T](
    first: Callable[..., P], second: Callable[[P], T], *arguments: object
) -> T:
    return second(first(*arguments))


def _read_block[P: Partition](
    build_partition: PartitionFactory[P],
    starts: np.ndarray | None,
    block: Block,
    labels: Array | None,
    index: int,
) -> P:
    return build_partition(block, labels, index, None if starts is None else int(starts[index]))


@lru_cache(maxsize=2)
def _intern_model[T](model: T) -> T:
    """Return a worker's cached copy of `model`, whose kernels are already built and uploaded."""
    return model


def _map_block[P: Partition](
    function: Callable[..., Array],
    client_token: str,
    block: Block,
    labels: Array | None,
    block_id: tuple[int],
    read_block: Callable[[Block, Array | None, int], P],
    *shared: object,
) -> Array:
    if isinstance(block, list):  # the column axis is dropped; concatenate=True would copy the block
        (block,) = block
    if client_token != _PROCESS_TOKEN:
        restore_malloc_thresholds()
        shared = tuple(
            _intern_model(value) if hasattr(value, "token") else value for value in shared
        )
    return function(read_block(block, labels, block_id[0]), *shared)

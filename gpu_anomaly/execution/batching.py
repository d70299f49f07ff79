"""Apply a function to an in-memory matrix in batches of bounded size, on the CPU or a GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from threading import Event
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpu_anomaly.execution.threads import get_thread_count, thread_map
from gpu_anomaly.kernels.compile_budget import REMAINING_PARTITIONS, wrap_job
from gpu_anomaly.utils.columnar import is_column_major, slice_columnar
from gpu_anomaly.utils.devices import CPU, CudaDevice, Device, get_device, select_device, to_host
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import (
    ColumnNames,
    NonFiniteError,
    describe_column,
    require_finite,
)

# Long enough to amortize Python overhead, and short enough to balance the load across threads.
_TARGET_BATCH_NS = 2e6
_MIN_BATCH_ROWS = 128
# One core copies to pinned memory several times slower than the bus transfers it.
_MAX_UPLOAD_THREADS = 8
# Several uploads fit in the memory budget, so that they overlap the earlier batches' kernels.
_UPLOADS_PER_BUDGET = 4
# For rows that are already on a GPU, where launch overhead would dominate a smaller batch.
_RESIDENT_BUDGET_FACTOR = 8
# Divides the batch size after an out-of-memory error. It is large, to keep retries few.
_BATCH_SHRINK_FACTOR = 8


class RowCost(NamedTuple):
    """A function's resource use per row. It determines batch sizes and informs device="auto"."""

    cpu_ns: float
    """Approximate time on one CPU core, in nanoseconds."""
    scratch_bytes: int = 0
    """Size of the temporary arrays, in bytes."""
    min_rows: int = 0
    """The smallest batch that amortizes the overhead of a call."""


class OutputSpec(NamedTuple):
    """The dtype and shape of a function's result for one row. The default shape is a scalar's."""

    dtype: DTypeLike
    row_shape: tuple[int, ...] = ()


def concatenate_normal_masks(
    partitions: Sequence[tuple[int, np.ndarray | None]],
) -> np.ndarray | None:
    """Concatenate normal-row masks, given each partition's (row count, mask).

    In both the input and the result, None means that all rows are normal.
    """
    masks = [np.ones(n_rows, bool) if mask is None else mask for n_rows, mask in partitions]
    normal_mask = np.concatenate(masks)
    return None if normal_mask.all() else normal_mask


@dataclass(frozen=True)
class MatrixPartition:
    """An in-memory numeric matrix: a whole table, or one partition of it."""

    rows: Array
    names: ColumnNames = None
    requested_device: str = "auto"
    normal_mask: np.ndarray | None = None
    """Host mask of the rows to fit on, or None for all rows."""
    index: int | None = None
    """The partition's index, if the table has several."""

    shares_cores: bool = False
    """Whether other partitions run concurrently, as under Dask, so that this uses one thread."""
    start: int | None = 0
    """Index of the first row in the whole table, or None: see `with_row_offsets`."""

    @classmethod
    def concatenate(cls, partitions: Sequence["MatrixPartition"]) -> "MatrixPartition":
        """Concatenate `partitions`, which must be on one device."""
        first = partitions[0]
        rows = get_device(first.rows).xp.concat([partition.rows for partition in partitions])
        masks = [(partition.rows.shape[0], partition.normal_mask) for partition in partitions]
        return cls(rows, first.names, first.requested_device, concatenate_normal_masks(masks))

    @property
    def n_columns(self) -> int:
        return self.rows.shape[1]

    @property
    def n_normal(self) -> int:
        return (
            self.rows.shape[0]
            if self.normal_mask is None
            else int(np.count_nonzero(self.normal_mask))
        )

    @property
    def _n_cpu_threads(self) -> int:
        return 1 if self.shares_cores else get_thread_count()

    @property
    def _itemsize(self) -> int:
        return getattr(self.rows, "itemsize", 8)

    def select_device(self, cost: RowCost) -> Device:
        """Select the device for a job with this `cost` per row."""
        n_rows, n_columns = self.rows.shape
        cpu_ns = n_rows * cost.cpu_ns / self._n_cpu_threads
        return select_device(
            self.requested_device,
            get_device(self.rows),
            cpu_ns,
            n_rows * n_columns * self._itemsize,
        )

    def map_batches(
        self,
        function: Callable[[Array, Array], None],
        dtype: DTypeLike,
        output: OutputSpec,
        cost: RowCost,
        allow_columnar: bool = False,
    ) -> Array:
        """Call `function(batch, out)` on every batch, and return the combined output.

        Parameters
        ----------
        function : callable
            Writes the results for `batch` into `out`. Both are on the selected device.
        dtype : dtype
            The dtype to which each batch is cast.
        output : OutputSpec
            The dtype and shape of one row's result.
        cost : RowCost
            The resource use of `function` per row.
        allow_columnar : bool
            Whether `function` accepts a `ColumnarArray` batch, which avoids transposing a frame.

        Returns
        -------
        array of shape (n_rows, *output.row_shape)
            On the same device as the rows.
        """

        def call_without_slice(batch: Array, out: Array, row_slice: slice) -> None:
            function(batch, out)

        return self.map_batches_with_slices(call_without_slice, dtype, output, cost, allow_columnar)

    def map_batches_with_slices(
        self,
        function: Callable[[Array, Array, slice], None],
        dtype: DTypeLike,
        output: OutputSpec,
        cost: RowCost,
        allow_columnar: bool = False,
    ) -> Array:
        """Like `map_batches`, but call `function(batch, out, row_slice)`."""
        source_device = get_device(self.rows)
        result = source_device.empty((self.rows.shape[0], *output.row_shape), output.dtype)

        def write_batch(batch: Array, row_slice: slice) -> None:
            device = get_device(batch)
            if device is source_device:
                function(batch, result[row_slice, ...], row_slice)
                return
            out = device.empty((batch.shape[0], *output.row_shape), output.dtype)
            function(batch, out, row_slice)
            if source_device is CPU:
                device.get_into(out, result[row_slice, ...])
                return
            values = device.get(out)
            with source_device.activate():
                result[row_slice, ...] = source_device.put(values)

        use_columnar = allow_columnar and is_column_major(self.rows)
        for _ in self._iter_batch_results(write_batch, dtype, cost, use_columnar):
            pass
        return result

    def reduce_batches[T](
        self,
        function: Callable[[Array], T],
        merge: Callable[[T, T], T],
        initial: T,
        cost: RowCost,
        dtype: DTypeLike = np.float64,
        function_checks_finite: bool = False,
    ) -> T:
        """Reduce `function(batch)` with `merge` over the normal rows, starting from `initial`.

        All rows, normal or not, must be finite. `function_checks_finite` declares that `function`
        raises `NonFiniteError` itself, which saves a pass over the batch.
        """

        def summarize_batch(batch: Array, row_slice: slice) -> T:
            if self.normal_mask is not None or not function_checks_finite:
                require_finite(batch)
            if self.normal_mask is not None:
                batch = batch[get_device(batch).put(self.normal_mask[row_slice])]
            return function(batch) if batch.shape[0] else initial

        return reduce(merge, self._iter_batch_results(summarize_batch, dtype, cost), initial)

    def check_finite(self) -> None:
        """Raise a ValueError that locates the first NaN or infinity, if there is one."""
        self.reduce_batches(lambda batch: None, lambda a, b: None, None, RowCost(0, self.n_columns))

    def take_normal_rows(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the normal rows as a float64 host array: all, or those at `indices` among them."""
        if self.normal_mask is not None:
            normal_indices = np.flatnonzero(self.normal_mask)
            indices = normal_indices if indices is None else normal_indices[indices]
        device = get_device(self.rows)
        rows = self.rows if indices is None else device.take(self.rows, indices)
        return np.asarray(device.get(rows), dtype=np.float64)

    def _iter_batch_results[T](
        self,
        function: Callable[[Array, slice], T],
        dtype: DTypeLike,
        cost: RowCost,
        use_columnar: bool = False,
    ) -> Iterator[T]:
        """Yield `function(batch, row_slice)` for each batch, in row order.

        Dask does not retry after an exception, so GPU out-of-memory errors are handled here: the
        job resumes from the failed batch, on the CPU or with smaller batches.
        """
        n_rows = self.rows.shape[0]
        source_device = get_device(self.rows)
        device = self.select_device(cost)
        batch_size = self._compute_batch_size(source_device, device, dtype, cost)
        next_row = 0
        job = wrap_job(int(n_rows * REMAINING_PARTITIONS.get()), function)
        while next_row < n_rows:
            task = partial(self._run_batch, job, dtype, use_columnar, device, batch_size, Event())
            try:
                n_threads = self._count_threads(source_device, device)
                for result in thread_map(task, range(next_row, n_rows, batch_size), n_threads):
                    next_row += batch_size
                    yield result
            except MemoryError:
                batch_size = min(batch_size, n_rows - next_row)
                is_minimal = batch_size <= _MIN_BATCH_ROWS
                may_fall_back = device is not CPU and self.requested_device == "auto"
                if may_fall_back and (source_device is CPU or is_minimal):
                    device = CPU
                    batch_size = self._compute_batch_size(source_device, CPU, dtype, cost)
                elif device is CPU or is_minimal:
                    raise
                else:
                    batch_size = max(batch_size // _BATCH_SHRINK_FACTOR, _MIN_BATCH_ROWS)

    def _run_batch[T](
        self,
        function: Callable[[Array, slice], T],
        dtype: DTypeLike,
        use_columnar: bool,
        device: Device,
        batch_size: int,
        out_of_memory: Event,
        start: int,
    ) -> T:
        if out_of_memory.is_set():
            raise MemoryError(f"{device.name} is out of memory.")
        source_device = get_device(self.rows)
        stop = min(start + batch_size, self.rows.shape[0])
        context = device.use_thread_stream() if source_device is CPU else device.activate()
        try:
            with context, np.errstate(over="ignore", invalid="ignore", under="ignore"):
                if use_columnar and device is CPU:
                    batch = slice_columnar(self.rows, slice(start, stop), dtype)
                elif device is source_device:
                    batch = device.cast(self.rows[start:stop, ...], dtype)
                else:
                    batch = device.upload(self._get_host_rows(start, stop), dtype)
                return function(batch, slice(start, stop))
        except NonFiniteError:
            raise self._build_non_finite_error(start, stop) from None
        except MemoryError:
            out_of_memory.set()
            raise

    def _count_threads(self, source_device: Device, device: Device) -> int:
        if source_device is not CPU:
            return 1
        if device is CPU:
            return self._n_cpu_threads
        return min(max(get_thread_count(), 2), _MAX_UPLOAD_THREADS)

    def _compute_batch_size(
        self, source_device: Device, device: Device, dtype: DTypeLike, cost: RowCost
    ) -> int:
        row_bytes = cost.scratch_bytes
        copy_bytes = self.n_columns * np.dtype(dtype).itemsize
        if device is not source_device and device is not CPU:
            row_bytes = max(row_bytes + copy_bytes, _UPLOADS_PER_BUDGET * copy_bytes)
        elif not (device is source_device and device.can_skip_cast(self.rows, dtype)):
            row_bytes += copy_bytes
        budget_bytes = device.memory_budget
        if device is source_device and isinstance(device, CudaDevice):
            budget_bytes *= _RESIDENT_BUDGET_FACTOR
        batch_size = budget_bytes // row_bytes if row_bytes else self.rows.shape[0]
        if device is CPU:
            batch_size = min(batch_size, int(_TARGET_BATCH_NS / max(cost.cpu_ns, 1)))
        return max(batch_size, cost.min_rows, _MIN_BATCH_ROWS)

    def _get_host_rows(self, start: int, stop: int) -> np.ndarray:
        return to_host(self.rows[start:stop, ...])

    def _build_non_finite_error(self, start: int, stop: int) -> ValueError:
        """Return an error that locates the first non-finite value in rows `start` to `stop`."""
        step = max(1, CPU.memory_budget // self.n_columns)
        for offset in range(start, stop, step):
            with np.errstate(over="ignore"):
                values = self._get_host_rows(offset, min(offset + step, stop)).astype(np.float64)
            if (invalid := ~np.isfinite(values)).any():
                row, column = divmod(int(invalid.argmax()), self.n_columns)
                value = "NaN (a missing value)" if np.isnan(values[row, column]) else "infinity"
                block = "" if self.index is None else f"block {self.index}, "
                return ValueError(
                    f"X has {value} at {block}row {offset + row}, "
                    f"{describe_column(column, self.names)}. Drop or impute such values first."
                )
        return ValueError("X contained NaN or infinity, and was modified while it was being read.")

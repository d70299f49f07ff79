"""Open a frame, an array or a list of mappings as a dataset of raw batches."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.cluster import require_device
from gpu_anomaly.execution.dask import DaskDataset, compute_dask_values, map_frame_partitions
from gpu_anomaly.execution.dataset import InMemoryDataset, PartitionedDataset
from gpu_anomaly.execution.streaming import StreamingDataset
from gpu_anomaly.preprocessing.arrow_types import is_string_type, to_canonical_array
from gpu_anomaly.preprocessing.batch_adapters import ArrayBatch, MappingBatch, as_records
from gpu_anomaly.preprocessing.cudf_batch import CudfBatch
from gpu_anomaly.preprocessing.encoded import MAX_SMALL_BATCH_ROWS
from gpu_anomaly.preprocessing.frames import (
    ARROW_CONVERSION_ERRORS,
    ArrowBatch,
    RawBatch,
    TableHeader,
    convert_values_to_arrow,
    deduplicate_names,
    generate_column_names,
    get_header,
    make_row_error,
)
from gpu_anomaly.utils import validation
from gpu_anomaly.utils.cudf_frames import convert_to_arrow, is_cudf_frame
from gpu_anomaly.utils.devices import get_gpu
from gpu_anomaly.utils.typing import (
    Array,
    CudfSeries,
    DaskArray,
    LabelsLike,
    NativeFrame,
    Record,
    TableLike,
)
from gpu_anomaly.utils.validation import (
    check_shape,
    collect_frame,
    compute_normal_mask,
    get_column_names,
    is_dask,
    is_pandas_like,
    to_narwhals_frame,
    to_numeric_matrix,
)

MAX_FIT_PARTITION_CELLS = 2**21
"""The rows times columns of a partition during fitting, which may widen it many times."""
_MIN_PARTITION_ROWS = 1024


class InputTable:
    """Wraps the user's `X`. Its `header` is available before any value is read."""

    header: TableHeader

    def __init__(self, X: TableLike) -> None:
        self.data: NativeFrame | Array = X
        self.records = as_records(X)
        self.record_keys: dict[str, Any] = {}
        if isinstance(X, PartitionedDataset):
            self.header = get_header(X)
        elif self.records is not None:
            keys = tuple(X) if len(self.records) == 1 and X is not self.records else None
            keys = keys or tuple(dict.fromkeys(chain(*self.records)))
            self.header, self.record_keys = _build_named_header(keys)
        elif is_pandas_like(X):
            self.header = _build_named_header(tuple(X.columns.tolist()))[0]
        elif (names := get_column_names(X)) is not None:
            self.header = _build_named_header(names)[0]
        else:
            self.data = array = _validate_array(X)
            self.header = _build_unnamed_header(array.shape[1], validation.is_float32(array))

    def to_dataset(
        self,
        y: LabelsLike = None,
        device: str = "auto",
        requested: Collection[str] | None = None,
        max_partition_cells: float | None = None,
    ) -> PartitionedDataset[Any]:
        """Open the table as a dataset of `RawBatch` partitions.

        Parameters
        ----------
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. A file supplies its own labels.
        device : str, default="auto"
            The requested device.
        requested : collection of str, optional
            The columns that will be read. The batches may omit the others. By default, all.
        max_partition_cells : float, optional
            The rows times columns of a partition of a host frame. By default, the size for fitting.

        Returns
        -------
        PartitionedDataset
        """
        X, header = self.data, self.header
        if isinstance(X, PartitionedDataset):
            if y is not None:
                raise ValueError(
                    "y must be None when X is a file, whose labels are one of its columns. "
                    "Pass label= to read_table."
                )
            return X
        if is_dask(X):
            require_device(device)
            open_partition = partial(_open_dask_partition, header.names, requested)
            return DaskDataset.from_array(to_partition_array(X), y, open_partition, header, device)
        batch: RawBatch
        if not header.has_names:
            n_rows = X.shape[0]
            column_indices = _index_column_names(header.names)
            anomaly_mask = _to_anomaly_mask(y, n_rows)
            batch = ArrayBatch(X, column_indices, np.arange(n_rows), anomaly_mask=anomaly_mask)
        elif is_cudf_frame(X):
            columns = _select_cudf_columns(X, header.names, requested)
            batch = CudfBatch(columns, get_gpu(), np.arange(len(X)), _to_anomaly_mask(y, len(X)))
        elif requested is not None and (small_table := self._to_records_if_small()):
            records, record_keys = small_table
            batch = MappingBatch(records, record_keys, _to_anomaly_mask(y, len(records)))
        else:
            table = self._to_arrow_table(requested)
            max_rows = (max_partition_cells or MAX_FIT_PARTITION_CELLS) / max(table.num_columns, 1)
            partition_rows = int(max(min(max_rows, len(table)), _MIN_PARTITION_ROWS))
            iter_batches = partial(
                _iter_arrow_batches,
                table,
                _to_anomaly_mask(y, len(table)),
                partition_rows,
                requested is not None,
            )
            if partition_rows < len(table) or requested is None:
                return StreamingDataset(iter_partitions=iter_batches, columns=header, device=device)
            batch = next(iter_batches())
        return InMemoryDataset(partition=batch, columns=header, device=device)

    def _to_records_if_small(self) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """Return the rows as mappings, and each column's key in them. None for a larger table."""
        X, names = self.data, self.header.names
        if self.records is not None:
            is_small = len(self.records) <= MAX_SMALL_BATCH_ROWS
            return (self.records, self.record_keys) if is_small else None
        if _is_host_pandas(X) and 0 < len(X) <= MAX_SMALL_BATCH_ROWS:
            return [dict(enumerate(row)) for row in _get_pandas_rows(X)], _index_column_names(names)
        if hasattr(X, "to_dicts") and 0 < len(X) <= MAX_SMALL_BATCH_ROWS:
            return X.to_dicts(), _build_named_header(names)[1]
        return None

    def _to_arrow_table(self, requested: Collection[str] | None) -> pa.Table:
        if self.records is None:
            return _convert_frame_to_arrow(self.data, self.header.names, requested)
        batch = MappingBatch(self.records, self.record_keys)
        names = [name for name in self.record_keys if requested is None or name in requested]
        return pa.table({name: batch.get_column(name) for name in names})


def _validate_array(X: TableLike) -> Array:
    """Return `X` as a 2-D array. A Dask array stays lazy."""
    if not is_dask(X):
        return to_numeric_matrix(X)
    check_shape(X.shape, X._meta)
    return X


def extract_single_record(X: TableLike) -> Record | None:
    """Return `X` if it is a dict, or the row of a one-row pandas frame as a dict.

    The result is None for any other input, and for a frame with duplicate column names.
    """
    if isinstance(X, dict):
        return X
    if not _is_host_pandas(X) or len(X) != 1:
        return None
    names = _get_pandas_column_names(X)
    record = dict(zip(names, X.to_numpy(object)[0].tolist(), strict=True))
    return record if len(record) == len(names) else None


def _get_pandas_column_names(frame: NativeFrame) -> list[Any]:
    # An Arrow-backed index is several times faster to read through Arrow.
    names = frame.columns.values
    if hasattr(names, "__arrow_array__"):
        return names.__arrow_array__().to_pylist()
    return frame.columns.tolist()


def _is_host_pandas(X: TableLike) -> TypeGuard[NativeFrame]:
    return is_pandas_like(X) and not is_cudf_frame(X)


def _get_pandas_rows(frame: NativeFrame) -> list[list[object]]:
    # One row is fastest to read as a series, but a numeric series would cast integers to floats.
    if len(frame) == 1 and (row := frame.iloc[0].values).dtype == object:
        return [row.tolist()]
    return frame.to_numpy(object).tolist()


def open_input_table(
    X: TableLike, y: LabelsLike = None, device: str = "auto"
) -> PartitionedDataset[Any]:
    """Open every column of `X` as a dataset of `RawBatch` partitions, for fitting."""
    return InputTable(X).to_dataset(y, device)


def to_partition_array(X: TableLike) -> DaskArray:
    """Return a Dask array whose blocks are the partitions of a Dask frame, or else `X` itself."""
    return map_frame_partitions(X, _identity, np.empty((0, X.shape[1]))) if is_pandas_like(X) else X


def _identity(value: NativeFrame) -> NativeFrame:
    return value


@lru_cache(32, typed=True)
def _build_named_header(keys: tuple[Any, ...]) -> tuple[TableHeader, dict[str, Any]]:
    """Return a header with a unique string name for each of `keys`, and each name's key."""
    names = tuple(deduplicate_names(list(map(str, keys))))
    return TableHeader(count=len(names), names=names), dict(zip(names, keys, strict=True))


@lru_cache(32)
def _build_unnamed_header(n_columns: int, is_float32: bool) -> TableHeader:
    names = tuple(generate_column_names(n_columns))
    return TableHeader(count=n_columns, names=names, has_names=False, is_float32=is_float32)


@lru_cache(32)
def _index_column_names(names: tuple[str, ...]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _to_anomaly_mask(y: LabelsLike, n_rows: int) -> np.ndarray | None:
    """Convert labels to a boolean host array, with True for an anomaly. None without labels."""
    normal_mask = None if y is None else compute_normal_mask(compute_dask_values(y)[0], n_rows)
    return None if normal_mask is None else ~normal_mask


def _iter_arrow_batches(
    table: pa.Table, anomaly_mask: np.ndarray | None, partition_rows: int, keep_dictionaries: bool
) -> Iterator[ArrowBatch]:
    """Yield `table` in slices of `partition_rows` rows. An empty table yields one empty batch."""
    for index, start in enumerate(range(0, max(len(table), 1), partition_rows)):
        record_batch = _to_record_batch(table.slice(start, partition_rows), keep_dictionaries)
        positions = np.arange(start, start + len(record_batch))
        batch_mask = None if anomaly_mask is None else anomaly_mask[start : start + partition_rows]
        partition_index = index if partition_rows < len(table) else None
        yield ArrowBatch(
            record_batch, positions, make_row_error, batch_mask, partition_index, start
        )


def _open_dask_partition(
    names: tuple[str, ...],
    requested: Collection[str] | None,
    block: Array,
    labels: LabelsLike,
    index: int,
    start: int | None,
) -> RawBatch:
    """Wrap Dask block number `index`. `start` is its first row's position, if that is known."""
    n_rows = block.shape[0]
    positions = np.arange(n_rows) + (start or 0)
    error_factory = make_row_error if start is not None else partial(_make_block_error, index)
    shares_cores = True
    metadata = (
        positions,
        error_factory,
        _to_anomaly_mask(labels, n_rows),
        index,
        start,
        shares_cores,
    )
    if is_pandas_like(block):
        table = _convert_frame_to_arrow(block, names, requested)
        return ArrowBatch(_to_record_batch(table, requested is not None), *metadata)
    return ArrayBatch(to_numeric_matrix(block), _index_column_names(names), *metadata)


def _make_block_error(index: int, position: int, column: str, problem: str) -> ValueError:
    return ValueError(f"X, block {index}, row {position}, column {column!r}: {problem}")


def _to_record_batch(table: pa.Table, keep_dictionaries: bool) -> pa.RecordBatch:
    """Combine the chunks of `table`, and convert its columns to canonical types.

    With `keep_dictionaries`, dictionary-encoded strings stay encoded, so that scoring parses only
    their distinct values.
    """

    def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
        values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        is_encoded = pa.types.is_dictionary(values.type) and is_string_type(values.type.value_type)
        if keep_dictionaries and is_encoded and len(values.dictionary) < len(values):
            return values
        return to_canonical_array(values)

    return pa.record_batch(list(map(combine_chunks, table.columns)), names=table.column_names)


def _select_cudf_columns(
    frame: NativeFrame, names: tuple[str, ...], requested: Collection[str] | None
) -> dict[str, CudfSeries]:
    """Return the `requested` columns of `frame`, or all of them, keyed by their header `names`."""
    pairs = zip(names, frame.items(), strict=True)
    return {name: series for name, (_, series) in pairs if requested is None or name in requested}


def _convert_frame_to_arrow(
    X: TableLike, names: tuple[str, ...], requested: Collection[str] | None
) -> pa.Table:
    """Convert the `requested` columns of `X`, or all of them, and give them the header `names`."""
    if is_cudf_frame(X):  # a Dask partition, whose results are declared as NumPy blocks
        columns = _select_cudf_columns(X, names, requested)
        return pa.table({name: convert_to_arrow(series) for name, series in columns.items()})
    selected = [name for name in names if requested is None or name in requested]
    frame = to_narwhals_frame(X.set_axis(names, axis=1) if is_pandas_like(X) else X)
    frame = collect_frame(frame if len(selected) == len(names) else frame.select(selected))
    return pa.table({name: _convert_series_to_arrow(frame.get_column(name)) for name in selected})


def _convert_series_to_arrow(series: NativeFrame) -> pa.Array:
    native = series.to_native()
    is_float = getattr(getattr(native, "dtype", None), "kind", "") == "f"
    if is_float and isinstance(native.values, np.ndarray):
        return pa.array(native.values)  # NaN already means missing, so no null mask is computed
    try:
        return series.to_arrow()
    except ARROW_CONVERSION_ERRORS:
        return convert_values_to_arrow(series.to_list())

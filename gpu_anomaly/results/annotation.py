"""Compute the result columns of each row, and add them to the user's kind of frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from gpu_anomaly.calibration.thresholds import compute_p_values
from gpu_anomaly.execution.batching import OutputSpec
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema, match_model_to_table
from gpu_anomaly.preprocessing.batch_adapters import as_records
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import (
    RESULT_COLUMNS,
    deduplicate_names,
    generate_column_names,
)
from gpu_anomaly.preprocessing.inputs import to_partition_array
from gpu_anomaly.results.strategy import select_result_strategy
from gpu_anomaly.utils.cudf_frames import is_cudf_frame
from gpu_anomaly.utils.devices import CudaDevice, get_device, to_host
from gpu_anomaly.utils.typing import Array, NativeFrame, Record, TableLike
from gpu_anomaly.utils.validation import (
    collect_frame,
    get_column_names,
    is_dask,
    is_pandas_like,
    to_narwhals_frame,
    to_numeric_matrix,
)

ROW_STATUSES = ("ok", "partial", "missing", "new_group")
STATUS_OK, STATUS_PARTIAL, STATUS_MISSING, STATUS_NEW_GROUP = range(len(ROW_STATUSES))
ROW_RESULT_DTYPE = np.dtype([("score", "f8"), ("status", "i1"), ("top_feature", "i4")])
"""A row's score, its index into `ROW_STATUSES`, and its top feature's column index. That index is
-1 unless the row is flagged."""


@dataclass(frozen=True)
class Ranking:
    """The result of `rank`, which flags the top-scoring fraction of one table or log."""

    model_: Model
    """Named as on a detector, so that a function that takes a fitted detector takes a ranking."""

    def annotate(self, X: TableLike, device: str = "auto") -> NativeFrame:
        """Score `X` and append the result columns.

        Parameters
        ----------
        X : frame, array, mapping or list of mappings
            The rows to score.
        device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
            The device that scores the rows.

        Returns
        -------
        frame
            The same type of frame as `X`, or a pandas frame for an array. Lazy for Dask input.
        """
        return annotate_frame(self.model_, X, device)


def _append_columns(
    X: TableLike,
    results: Array,
    build_columns: Callable[[np.ndarray], pa.RecordBatch],
    reserved: Sequence[str],
) -> NativeFrame:
    """Return `X` with the columns that `build_columns` derives from `results`.

    Parameters
    ----------
    X : frame, array, mapping or list of mappings
    results : array of shape (n_rows,)
        The output of `PartitionedDataset.map` for `X`.
    build_columns : callable
        Converts a NumPy block of `results` to Arrow columns.
    reserved : sequence of str
        Columns of `X` with one of these names are renamed with a numeric suffix.

    Returns
    -------
    frame, dict or list of dict
        The same type of frame as `X`. An array gives a pandas frame, and a mapping gives a dict.
    """
    if (records := as_records(X)) is not None:
        result_rows = build_columns(results).to_pylist()
        rows = [
            _rename_reserved_keys(record, reserved) | result_row
            for record, result_row in zip(records, result_rows, strict=True)
        ]
        return rows if records is X else rows[0]
    if not is_dask(X):
        return _append_to_partition(build_columns, reserved, X, results)
    import dask
    import dask.dataframe as dd

    append = partial(_append_to_partition, build_columns, reserved)
    partitions = to_partition_array(X if is_pandas_like(X) else X.rechunk({1: -1}))
    # If the two graphs were optimized separately, each would read its own copy of the source.
    blocks = (array.to_delayed(optimize_graph=False).ravel() for array in (partitions, results))
    delayed_append = dask.delayed(append, traverse=False)
    meta = X._meta
    if not is_pandas_like(X):
        meta = get_device(meta).xp.reshape(meta, (0, X.shape[1]))
    return dd.from_delayed(
        [delayed_append(*pair) for pair in zip(*blocks, strict=True)],
        meta=append(meta, np.empty(0, results.dtype)),
        divisions=X.divisions if getattr(X, "known_divisions", False) else None,
        verify_meta=False,
    )


def _append_to_partition(
    build_columns: Callable[[np.ndarray], pa.RecordBatch],
    reserved: Sequence[str],
    X: TableLike,
    results: np.ndarray,
) -> NativeFrame:
    """Implement `_append_columns` for an in-memory frame or array."""
    import narwhals as nw

    result_table = pa.table(build_columns(results))
    if get_column_names(X) is None:
        X = _convert_array_to_pandas(to_numeric_matrix(X))
    names = get_column_names(X) or ()
    renames = {
        old: new
        for old, new in zip(names, deduplicate_names(names, reserved), strict=True)
        if old in reserved
    }
    if is_cudf_frame(X):  # cuDF uploads Arrow arrays with their nulls, and does not align them
        arrays = {name: result_table[name].combine_chunks() for name in result_table.column_names}
        return (X.rename(columns=renames) if renames else X).assign(**arrays)
    if is_pandas_like(X):  # Narwhals would reject duplicate names, and cast null labels to float
        columns = {name: _to_pandas_array(result_table[name]) for name in result_table.column_names}
        return X.rename(columns=renames).assign(**columns)
    input_frame = to_narwhals_frame(X)
    frame = collect_frame(input_frame).rename(renames)
    result_frame = nw.from_arrow(result_table, backend=frame.implementation)
    frame = frame.with_columns(*result_frame.iter_columns())
    return (frame.lazy() if isinstance(input_frame, nw.LazyFrame) else frame).to_native()


def _convert_array_to_pandas(rows: Array) -> NativeFrame:
    """Wrap `rows` in a pandas frame. A GPU array is not copied, so its frame has no columns."""
    import pandas as pd

    if isinstance(get_device(rows), CudaDevice):
        return pd.DataFrame(index=pd.RangeIndex(rows.shape[0]))
    return pd.DataFrame(to_host(rows), columns=generate_column_names(rows.shape[1]))


def _to_pandas_array(values: pa.ChunkedArray) -> Array:
    import pandas as pd

    # Converting through a table gives strings the same dtype even if every value is null.
    frame = pa.table([values], ["values"]).to_pandas(types_mapper={pa.int8(): pd.Int8Dtype()}.get)
    return frame["values"].array


def _rename_reserved_keys(record: Record, reserved: Sequence[str]) -> dict[str, object]:
    return dict(
        zip(deduplicate_names(list(map(str, record)), reserved), record.values(), strict=True)
    )


def compute_row_results(
    batch: EncodedBatch, model: Model, scores: np.ndarray | None = None
) -> np.ndarray:
    """Return a host array of `ROW_RESULT_DTYPE` with shape (n_rows,).

    `scores` are the host scores of `batch`, if they are already computed.
    """
    scores, flagged_rows, top_features = select_result_strategy(model).score_rows(batch, scores)
    row_results = np.zeros(len(batch), ROW_RESULT_DTYPE)
    row_results["score"] = scores
    row_results["top_feature"] = -1
    row_results["top_feature"][flagged_rows] = top_features
    if batch.missing_counts is not None:
        row_results["status"] = np.where(
            to_host(batch.missing_counts) > 0, STATUS_PARTIAL, STATUS_OK
        )
    if batch.group_indices is not None:
        row_results["status"][to_host(batch.group_indices) < 0] = STATUS_NEW_GROUP
    row_results["status"][np.isnan(scores)] = STATUS_MISSING
    return row_results


def build_result_columns(model: Model, row_results: np.ndarray) -> pa.RecordBatch:
    """Convert `row_results` to the `RESULT_COLUMNS`. Only a calibrated model gives p-values."""
    scores = np.ascontiguousarray(row_results["score"])
    top_features = np.ascontiguousarray(row_results["top_feature"])
    is_unscored = np.isnan(scores)
    columns = [
        pa.array(scores, mask=is_unscored),
        pa.array((top_features >= 0).astype(np.int8), mask=is_unscored),
        pa.array(ROW_STATUSES).take(pa.array(row_results["status"])),
        pa.array(model.schema.names).take(pa.array(top_features, mask=top_features < 0)),
    ]
    if model.calibration.has_p_values:
        columns.append(
            pa.array(compute_p_values(scores, model.calibration.held_out_scores), mask=is_unscored)
        )
    return pa.record_batch(columns, names=RESULT_COLUMNS[: len(columns)])


def annotate_frame(model: Model, X: TableLike, device: str) -> NativeFrame:
    """Score `X`, and return the same type of frame with the result columns. Lazy for Dask input."""
    model, raw_dataset = match_model_to_table(model, X, None, device)
    dataset = get_schema(model).encode_dataset(raw_dataset)
    row_results = dataset.map(
        compute_row_results, OutputSpec(ROW_RESULT_DTYPE), model.prepare_scoring(dataset, lazy=True)
    )
    return append_row_results(model, X, row_results)


def append_row_results(model: Model, X: TableLike, row_results: Array) -> NativeFrame:
    """Return `X` with the result columns that are built from its `row_results`."""
    return _append_columns(X, row_results, partial(build_result_columns, model), RESULT_COLUMNS)

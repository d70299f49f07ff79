"""Single-pass scoring of a file with streaming output, locally or on a cluster's workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.batching import OutputSpec
from gpu_anomaly.execution.threads import limit_blas_threads
from gpu_anomaly.execution.workers import WorkerPool
from gpu_anomaly.io.datasets import FileBatch, FileTable
from gpu_anomaly.io.output_paths import check_destinations, check_output_suffix, is_directory_output
from gpu_anomaly.io.writers import (
    BatchWriter,
    DirectoryOutput,
    ScoredBatch,
    StagedFile,
    StagingWriter,
    open_directory_output,
    open_output,
)
from gpu_anomaly.kernels.compile_budget import track_remaining_partitions
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema
from gpu_anomaly.preprocessing.frames import RESULT_COLUMNS, deduplicate_names, get_header
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.results.annotation import (
    ROW_RESULT_DTYPE,
    STATUS_MISSING,
    build_result_columns,
    compute_row_results,
)
from gpu_anomaly.results.context_columns import ContextColumns
from gpu_anomaly.results.strategy import select_result_strategy
from gpu_anomaly.results.summary import ScoringSummary, SummaryAggregate, get_context_columns
from gpu_anomaly.utils.filesystem import LocationLike, parse_location
from gpu_anomaly.utils.formatting import format_list
from gpu_anomaly.utils.warnings import warn

if TYPE_CHECKING:
    from gpu_anomaly.detectors.base import Detector

BatchResult = tuple[Any, tuple[SummaryAggregate, np.ndarray]]
"""An input batch, with its aggregate and its row results."""

# Up to this width, matrix products do not dominate the run time.
_MAX_FEATURES_FOR_SERIAL_BLAS = 256
_UNSCORED_ROW_RESULT = np.array((np.nan, STATUS_MISSING, -1), ROW_RESULT_DTYPE)
_MAX_UNMERGED_AGGREGATES = 8  # The first aggregate is the largest, and every merge copies it.
_MAX_RETURNED_BYTES = 512 << 20  # Limit on the rows that one task sends to the client.
_TOP_ROWS_BATCH_SIZE = 65536  # Rows per batch, so that a large `top` is written incrementally.


def score_table(
    model: "Detector | Model",
    table: FileTable,
    output: LocationLike | None = None,
    *,
    top: int | None = None,
    fdr: float | None = None,
    columns: Sequence[str] = (),
    finish: Callable[[ScoringSummary], object] | None = None,
) -> ScoringSummary:
    """Score a table and write it with the result columns appended.

    Parameters
    ----------
    model : Detector or Model
        Fitted model.
    table : FileTable
        Input, from `read_table`.
    output : str or path-like, optional
        CSV or Parquet file, or a directory of Parquet files if it ends in a slash. By default no
        rows are written.
    top : int, optional
        Write only this many of the highest-scoring rows, in descending order.
    fdr : float, optional
        False discovery rate. An additional first pass sets the threshold that controls it.
    columns : sequence of str, default=()
        Columns of `table`, in the order of the model's columns.
    finish : callable, optional
        Called with the summary before the output is committed. If it raises, the output is
        discarded.

    Returns
    -------
    ScoringSummary
    """
    if output is not None:
        check_output_suffix(output)
        check_destinations([output], [table.source.files])
    model, table = table.match_model(model, columns)
    job = _prepare_scoring_job(model, table, output is not None, top, fdr)
    table_schema = get_schema(job.model)
    source = table.source
    accumulator = _AggregateAccumulator()
    with _open_scoring_output(output, job.schema, table_schema) as sink:
        if _can_workers_write(table, job, sink):
            assert isinstance(sink, DirectoryOutput)
            run_task = partial(_score_and_write_task, job, sink.writer)
            for aggregate, staged_files in table.map_tasks(run_task):
                accumulator.add(aggregate)
                sink.staged_files += staged_files
        else:
            sink.write(job.select_rows(_iter_scored_on_client(table, job, accumulator)))
        aggregate = accumulator.merge_all()
        notes = (
            *source.notes,
            *_build_parsing_notes(
                table_schema, aggregate.missing_counts, source.expected_decimal_mark
            ),
        )
        summary = ScoringSummary(
            job.model, get_header(table), aggregate, notes, source.format_position, table
        )
        if finish is not None:
            finish(summary)
    return summary


class _AggregateAccumulator:
    """Accumulates per-batch aggregates, merging them in small groups."""

    def __init__(self) -> None:
        self.unmerged: list[SummaryAggregate] = []

    def add(self, aggregate: SummaryAggregate) -> None:
        self.unmerged.append(aggregate)
        if len(self.unmerged) > _MAX_UNMERGED_AGGREGATES:
            self.unmerged = [self.merge_all()]

    def merge_all(self) -> SummaryAggregate:
        first, *rest = self.unmerged
        return first.merge(reduce(SummaryAggregate.merge, rest)) if rest else first


@dataclass(frozen=True)
class _ScoringJob:
    """The picklable configuration for scoring each batch, on the client or on a worker."""

    model: Model
    device: str
    schema: pa.Schema
    """Schema of the output."""
    has_output: bool
    top: int | None
    peak_indices: np.ndarray | None
    """Indices of the rows of a log that are eligible for the output. None if all are."""
    n_rows: int
    """Total number of rows in the input files whose row count is known."""
    context_columns: ContextColumns

    def score_batch(self, batch: FileBatch) -> tuple[SummaryAggregate, np.ndarray]:
        encoded = get_schema(self.model).encode(batch, self.device)
        with track_remaining_partitions((self.n_rows - (batch.start or 0)) / max(len(encoded), 1)):
            row_results = compute_row_results(encoded, self.model)
        if batch.is_truncated:
            row_results[list(ROW_RESULT_DTYPE.names or ())][-1] = _UNSCORED_ROW_RESULT
        return SummaryAggregate.from_partition(
            self.model, batch, encoded, row_results, self.context_columns
        ), row_results

    def iter_output_batches(
        self, batch_results: Iterable[BatchResult], accumulator: _AggregateAccumulator
    ) -> Iterator[ScoredBatch]:
        """Yield the output batches, and add the aggregate of each batch to `accumulator`."""
        with ExitStack() as stack:
            for batch_index, (batch, (aggregate, row_results)) in enumerate(batch_results):
                if (
                    batch_index == 1
                    and get_schema(self.model).n_features <= _MAX_FEATURES_FOR_SERIAL_BLAS
                ):
                    # Leave the other cores for reading and writing.
                    stack.enter_context(limit_blas_threads())
                accumulator.add(aggregate)
                if self.has_output and len(row_results):
                    yield self._build_output_batch(batch, row_results)

    def _build_output_batch(self, batch: FileBatch, row_results: np.ndarray) -> ScoredBatch:
        results = build_result_columns(self.model, row_results).columns
        rows = pa.record_batch([*batch.raw_cells.columns, *results], self.schema.names)
        start = batch.start or 0
        if self.peak_indices is not None:
            rows = rows.filter(np.isin(np.arange(len(rows)) + start, self.peak_indices))
        return ScoredBatch(rows, start, batch.file_index, batch.hive_keys)

    def select_rows(self, scored_batches: Iterable[ScoredBatch]) -> Iterable[ScoredBatch]:
        if self.top is None:
            return scored_batches
        return _select_top_rows(scored_batches, self.schema, self.top)


def _prepare_scoring_job(
    model: Model, table: FileTable, has_output: bool, top: int | None, fdr: float | None
) -> _ScoringJob:
    """Create the job, after running the preliminary passes that a log or `fdr` requires."""
    dataset = get_schema(model).encode_dataset(table)
    model = model.prepare_scoring(dataset)
    if fdr is not None:
        model.calibration.require_p_values(fdr)
        scores = dataset.map(
            Model.apply_method, OutputSpec(np.float64), model, Model.compute_scores.__name__
        )
        model = replace(model, calibration=model.calibration.with_fdr_threshold(scores, fdr))
    peak_indices = None
    if top is not None:
        peak_indices = select_result_strategy(model).find_top_candidates(table)
    source = table.source
    inputs = zip(deduplicate_names(source.names, RESULT_COLUMNS), source.schema.types, strict=True)
    schema = pa.schema(
        [*inputs, *build_result_columns(model, np.empty(0, ROW_RESULT_DTYPE)).schema]
    )
    context_columns = get_context_columns(model, get_header(table))
    n_rows = sum(file.n_rows or 0 for file in source.file_sources)
    return _ScoringJob(
        model, table.device, schema, has_output, top, peak_indices, n_rows, context_columns
    )


@dataclass(frozen=True)
class _FileOutput:
    write_rows: BatchWriter

    def write(self, scored_batches: Iterable[ScoredBatch]) -> None:
        for scored_batch in scored_batches:
            self.write_rows(scored_batch.rows)


@contextmanager
def _open_scoring_output(
    output: LocationLike | None, schema: pa.Schema, table_schema: TableSchema
) -> Iterator[_FileOutput | DirectoryOutput]:
    if output is None:
        yield _FileOutput(len)
    elif is_directory_output(output):
        with open_directory_output(parse_location(output), schema) as directory_output:
            yield directory_output
    else:
        numeric_columns = {
            column.name for column in table_schema.used_columns if column.role == "number"
        }
        with open_output(parse_location(output), schema, numeric_columns) as write:
            yield _FileOutput(write)


def _can_workers_write(
    table: FileTable, job: _ScoringJob, sink: _FileOutput | DirectoryOutput
) -> bool:
    """Return whether workers can write the output: all rows, to a directory they can access."""
    if table.tasks is None or job.top is not None or not isinstance(sink, DirectoryOutput):
        return False
    if not (is_accessible := WorkerPool(table.client).check_all_workers(sink.writer.is_accessible)):
        warn(
            f"The workers cannot access {sink.writer.directory.parent.name}, so the client writes "
            "the rows, which is slow. Choose a directory that they share, or an object store."
        )
    return is_accessible


def _score_and_write_task(
    job: _ScoringJob, writer: StagingWriter, batches: Iterable[Any]
) -> tuple[SummaryAggregate, list[StagedFile]]:
    """Score the batches of one task on a worker, and write them to the staging directory."""
    accumulator = _AggregateAccumulator()
    batch_results = ((batch, job.score_batch(batch)) for batch in batches)
    staged_files = writer.write(job.iter_output_batches(batch_results, accumulator))
    return accumulator.merge_all(), staged_files


def _score_and_return_task(
    job: _ScoringJob, batches: Iterable[Any]
) -> tuple[SummaryAggregate, list[ScoredBatch]]:
    """Score the batches of one task on a worker, and return the selected rows."""
    accumulator = _AggregateAccumulator()
    batch_results = ((batch, job.score_batch(batch)) for batch in batches)
    scored_batches = list(job.select_rows(job.iter_output_batches(batch_results, accumulator)))
    return accumulator.merge_all(), scored_batches


def _iter_scored_on_client(
    table: FileTable, job: _ScoringJob, accumulator: _AggregateAccumulator
) -> Iterator[ScoredBatch]:
    """Yield the output rows in this process. Workers read the input if results are bounded."""
    is_output_small = job.top is not None or not job.has_output
    if table.tasks and (
        is_output_small or max(task.n_bytes for task in table.tasks()) <= _MAX_RETURNED_BYTES
    ):
        for aggregate, scored_batches in table.map_tasks(partial(_score_and_return_task, job)):
            accumulator.add(aggregate)
            yield from scored_batches
    else:
        results = table.iter_partition_results(job.score_batch)  # type: ignore[arg-type]
        yield from job.iter_output_batches(results, accumulator)


def _select_top_rows(
    scored_batches: Iterable[ScoredBatch], schema: pa.Schema, count: int
) -> Iterator[ScoredBatch]:
    """Yield the `count` highest-scoring rows in descending order. Ties keep their input order."""

    def keep_top_rows(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
        table = pa.Table.from_batches(batches, schema)
        order = np.argsort(-table["anomaly_score"].to_numpy(), kind="stable")[:count]
        return table.take(order).to_batches(_TOP_ROWS_BATCH_SIZE) if len(table) else []

    candidates: list[pa.RecordBatch] = []
    for scored_batch in scored_batches:
        has_score = scored_batch.rows["anomaly_score"].is_valid()
        candidates.append(scored_batch.rows.filter(has_score).cast(schema))
        if sum(map(len, candidates)) > 2 * count:
            candidates = keep_top_rows(candidates)
    start = 0
    for rows in keep_top_rows(candidates):
        yield ScoredBatch(rows, start)
        start += len(rows)


def _build_parsing_notes(
    table_schema: TableSchema, missing_counts: np.ndarray, expected_decimal_mark: str
) -> list[str]:
    """Return notes on missing numeric values, and on decimal points where commas were expected."""
    notes = []
    if missing_counts.any():
        order = np.argsort(-missing_counts, kind="stable")
        columns = [
            f"{table_schema.names[index]} ({missing_counts[index]:,})"
            for index in order
            if missing_counts[index]
        ]
        notes.append(
            f"Read {missing_counts.sum():,} cell(s) as missing, in {format_list(columns, 8)}."
        )
    if expected_decimal_mark == "," and table_schema.ambiguous_columns:
        notes.append(
            f"Read the points in {format_list(table_schema.ambiguous_columns, 8)} as decimal "
            "marks. If they are "
            "thousands separators, pass --decimal=,"
        )
    return notes

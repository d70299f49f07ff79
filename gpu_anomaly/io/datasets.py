"""A file as a partitioned dataset, with its labels, that any detector can fit or score."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.streaming import (
    ReadObservations,
    ReadPlan,
    SplittableSource,
    StreamingDataset,
)
from gpu_anomaly.execution.workers import WorkerPool, get_current_client
from gpu_anomaly.inference.profiling import profile_table
from gpu_anomaly.io.formats import open_source
from gpu_anomaly.io.input_paths import InputPaths
from gpu_anomaly.io.labels import LabelReader
from gpu_anomaly.io.partitioning import ReadTask, create_read_tasks, require_unchanged_file
from gpu_anomaly.io.source import HiveKeys, RowPositionFormatter, SourceBatch, TableSource
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema, impute_batch_features, to_table_model
from gpu_anomaly.preprocessing.arrow_types import is_string_type
from gpu_anomaly.preprocessing.frames import ArrowBatch, TableHeader, get_header
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.utils.progress import report_progress
from gpu_anomaly.utils.warnings import warn

if TYPE_CHECKING:
    from distributed import Client

    from gpu_anomaly.detectors.base import Detector

_PREFETCH_BATCHES = 2  # Enough that the caller does not wait for the disk.


@dataclass(frozen=True, kw_only=True)
class FileBatch(ArrowBatch):
    """An `ArrowBatch` with the file information that the output writer needs."""

    raw_cells: pa.RecordBatch
    """Values as stored in the file. In `cells`, a truncated row has only its complete values."""
    is_truncated: bool = False
    """Whether the last row is truncated."""
    file_index: int = 0
    hive_keys: HiveKeys = field(default_factory=dict)

    def format_location(self, offset: int) -> str:
        assert isinstance(self.error_factory, RowPositionFormatter)
        return self.error_factory.format_position_with_file_name(int(self.positions[offset]))


@dataclass(frozen=True)
class FilePartitions(SplittableSource[ArrowBatch]):
    """The partitions of a file-backed table, with their labels."""

    source: TableSource
    label: str | None
    anomaly_labels: Sequence[str]
    tasks: Callable[[], Sequence[ReadTask]] | None
    """Returns the read tasks. None if no cluster worker can read the source."""
    blank_label: bool | None = None
    """Value of a blank label. See `LabelReader`."""

    def __call__(self) -> Iterator[ArrowBatch]:
        reader = self._make_reader()
        label_reader = reader.make_label_reader()
        yield from reader.iter_file_batches(
            self._iter_with_progress(), label_reader, start=0, shares_cores=False
        )
        if label_reader is not None:
            label_reader.check_anomaly_labels()

    def read_first_partition(self) -> ArrowBatch:
        reader = self._make_reader()
        return next(
            reader.iter_file_batches(
                self.source.iter_batches(), reader.make_label_reader(), 0, shares_cores=False
            )
        )

    def build_read_plan(self) -> ReadPlan[ArrowBatch] | None:
        if self.tasks is None:
            return None
        tasks = self.tasks()
        reader = self._make_reader()
        return ReadPlan(tasks, reader.read_task, reader.check_labels)

    def needs_metadata_scan(self) -> bool:
        sources = self.source.file_sources
        needs_measuring = self.tasks is not None and any(
            source.n_rows is None for source in sources
        )
        return self.source.was_scanned or needs_measuring

    def _make_reader(self) -> "_PartitionReader":
        source = self.source
        return _PartitionReader(
            source.schema,
            source.position_formatter,
            self.label,
            self.anomaly_labels,
            self.blank_label,
        )

    def _iter_with_progress(self) -> Iterator[SourceBatch]:
        for batch in _prefetch_batches(self.source.iter_batches()):
            yield batch
            report_progress(f"Reading {self.source.path.name}", batch.progress)


@dataclass(frozen=True)
class _PartitionReader:
    """Reader state that all tasks of a table share."""

    schema: pa.Schema
    position_formatter: RowPositionFormatter
    label: str | None
    anomaly_labels: Sequence[str]
    blank_label: bool | None

    def make_label_reader(self) -> LabelReader | None:
        if self.label is None:
            return None
        return LabelReader(
            self.position_formatter, self.label, self.anomaly_labels, self.blank_label
        )

    def read_task(self, task: ReadTask, observations: ReadObservations) -> Iterator[ArrowBatch]:
        label_reader = self.make_label_reader()
        yield from self.iter_file_batches(
            self._iter_task_batches(task), label_reader, task.start, shares_cores=True
        )
        if label_reader is not None:
            observations.append((label_reader.seen_labels, label_reader.first_blank_position))

    def check_labels(self, observations: ReadObservations) -> None:
        if (label_reader := self.make_label_reader()) is not None:
            for seen_labels, first_blank_position in observations:
                label_reader.merge_state(seen_labels, first_blank_position)
            label_reader.check_anomaly_labels()

    def _iter_task_batches(self, task: ReadTask) -> Iterator[SourceBatch]:
        for split in task.splits:
            require_unchanged_file(split.source.file)
            yield from split.iter_batches(self.schema)

    def iter_file_batches(
        self,
        batches: Iterable[SourceBatch],
        label_reader: LabelReader | None,
        start: int,
        shares_cores: bool,
    ) -> Iterator[ArrowBatch]:
        """Yield at least one batch. Its `index` is its start row, whichever process reads it."""
        initial_start = start
        for batch in batches:
            yield self._make_file_batch(batch, label_reader, start, shares_cores)
            start += len(batch.cells)
        if start == initial_start:
            empty_batch = SourceBatch(
                pa.RecordBatch.from_pylist([], self.schema), np.empty(0, int), 1
            )
            yield self._make_file_batch(empty_batch, label_reader, start, shares_cores)

    def _make_file_batch(
        self, batch: SourceBatch, label_reader: LabelReader | None, start: int, shares_cores: bool
    ) -> FileBatch:
        cells = batch.cells
        complete_rows = batch[: len(cells) - batch.is_truncated]
        anomalous = None
        if label_reader is not None:
            labels = label_reader.read_labels(complete_rows)
            anomalous = np.append(labels, [False] * batch.is_truncated).astype(bool)
        if batch.is_truncated:
            row = {} if label_reader else _get_complete_cells(cells[-1:].to_pylist()[0])
            last_row = pa.RecordBatch.from_pylist([row], cells.schema)
            cells = pa.concat_batches([complete_rows.cells, last_row])
        return FileBatch(
            cells,
            batch.positions,
            self.position_formatter,
            anomalous,
            index=start,
            start=start,
            shares_cores=shares_cores,
            raw_cells=batch.cells,
            is_truncated=batch.is_truncated,
            file_index=batch.file_index,
            hive_keys=batch.hive_keys,
        )


def _get_complete_cells(row: dict[str, object]) -> dict[str, object]:
    """Return the cells of a truncated row that can be assumed complete.

    A final 12 may be a prefix of 1250, whereas a final 12.5 is at worst slightly rounded.
    """
    filled = [(name, cell) for name, cell in row.items() if cell]
    is_last_complete = filled and re.fullmatch(r"\s*-?[0-9]+[.][0-9]{1,2}", str(filled[-1][1]))
    return dict(filled if is_last_complete else filled[:-1])


def _prefetch_batches(batches: Iterator[SourceBatch]) -> Iterator[SourceBatch]:
    """Read batches on a thread while the caller processes the previous one."""
    with ThreadPoolExecutor(1) as executor:
        pending = deque(executor.submit(next, batches, None) for _ in range(_PREFETCH_BATCHES))
        while (batch := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, batches, None))
            yield batch


@dataclass(frozen=True, kw_only=True)
class FileTable(StreamingDataset[ArrowBatch]):
    """A table that is streamed from files, as returned by `read_table`.

    Any detector for tables accepts it as `X`.

    Attributes
    ----------
    source : TableSource
        The reader. `source.names` has the column names, and `source.notes` has messages about how
        the files were read.
    """

    source: TableSource
    tasks: Callable[[], Sequence[ReadTask]] | None = None
    """Returns the read tasks, computed on first use. None if no worker can read the source."""

    @property
    def header(self) -> TableHeader:
        return get_header(self)

    def with_labels(self, label: str | None, anomaly_label: Sequence[str] = ()) -> "FileTable":
        """Return a copy of the table that reads labels from a column.

        Parameters
        ----------
        label : str or None
            Name or 1-based number of the label column. None removes the labels.
        anomaly_label : sequence of str, default=()
            Values that mark anomalies. Required unless the labels are 0/1 or true/false.

        Returns
        -------
        FileTable
        """
        if label is None and anomaly_label:
            raise ValueError("--anomaly-label needs --label, to specify the label column.")
        label = label and self.source.resolve_column(label)
        anomaly_labels = tuple(anomaly_label)
        header = replace(get_header(self), label=label, anomaly_label=anomaly_labels)
        partitions = FilePartitions(self.source, label, anomaly_labels, self.tasks)
        return replace(self, columns=header, iter_partitions=partitions)

    def split_reviews(self) -> tuple["FileTable", "FileTable | None"]:
        """Return the table with blank labels read as normal, and with them read as anomalous.

        A blank label means that the row was not reviewed, so the normal rows of the second table
        are those reviewed as normal. The second is None if there is no label column.
        """
        if self.header.label is None or not isinstance(self.iter_partitions, FilePartitions):
            return self, None
        table = replace(self, iter_partitions=replace(self.iter_partitions, blank_label=False))
        return table, replace(self, iter_partitions=replace(self.iter_partitions, blank_label=True))

    def sample_rows(self, size: int) -> tuple[Callable[[np.ndarray], "FileTable"], np.ndarray, int]:
        """Draw a random sample of rows, in file order.

        Parameters
        ----------
        size : int
            Maximum number of rows.

        Returns
        -------
        select_rows : callable
            Maps indices into the sample to a `FileTable` of those rows.
        labels : ndarray of bool, shape (n_sampled,)
            Anomaly labels. All False if the table has no label column.
        n_rows : int
            Number of rows in the whole table.
        """
        profile = profile_table(self, self.source.names, sample_size=size)
        sampled = profile.sample.take(np.sort(np.argsort(profile.priorities)[:size]))
        labels = sampled.anomaly_mask
        if labels is None:
            labels = np.zeros(len(sampled.positions), bool)

        def select_rows(indices: np.ndarray) -> FileTable:
            return replace(self, iter_partitions=lambda: [sampled.take(indices)], tasks=None)

        return select_rows, labels, profile.n_rows

    def match_model(
        self, model: "Detector | Model", columns: Sequence[str] = ()
    ) -> tuple[Model, "FileTable"]:
        """Adapt the schema of a model to this table.

        Parameters
        ----------
        model : Detector or Model
            Fitted model.
        columns : sequence of str, default=()
            Columns of this table, in the order of the model's columns.

        Returns
        -------
        model : Model
            The model with a schema that reads this table.
        table : FileTable
            This table, with the model's `anomaly_label` if it has none for the same label column.
        """
        model = to_table_model(model)
        schema = get_schema(model)
        label = self.header.label
        table = self
        if label == schema.label and schema.anomaly_label and not self.header.anomaly_label:
            table = self.with_labels(label, schema.anomaly_label)
        schema = schema.match_file(table, self.source.resolve_columns(columns))
        return replace(model, schema=schema), table

    def encode_for_model(
        self, model: "Detector", columns: Sequence[str] = ()
    ) -> PartitionedDataset[Any]:
        """Encode the table as input for any fitted detector, including one for matrices.

        Parameters
        ----------
        model : Detector
            Fitted detector.
        columns : sequence of str, default=()
            Columns of this table, in the order of the model's columns.

        Returns
        -------
        PartitionedDataset
        """
        matched, table = self.match_model(model, columns)
        schema = get_schema(matched)
        dataset = schema.encode_dataset(table)
        if isinstance(model.model_.schema, TableSchema):
            return dataset
        return dataset.convert_partitions(partial(impute_batch_features, matched), schema.features)


def read_table(
    path: InputPaths,
    *,
    label: str | None = None,
    anomaly_label: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: str | None = None,
    device: str = "auto",
    client: "Client | Literal[False] | None" = None,
    header: bool | None = None,
    encoding: str | None = None,
    skip_lines: str | None = None,
    sheet: str | None = None,
    optional: Collection[str] = (),
) -> FileTable:
    """Open a local or remote table. Each pass streams it in bounded memory.

    Parameters
    ----------
    path : str, path-like or a sequence of them
        Files, directories, glob patterns or URLs, read as one table. "-" is the standard input.
    label : str, optional
        Name or 1-based number of the label column. Only some of the files need to have it.
    anomaly_label : sequence of str, default=()
        Label values that mark anomalies. Required unless the labels are 0/1 or true/false.
    missing : sequence of str, default=()
        Additional values to read as missing.
    decimal : {".", ","}, optional
        Decimal mark. Inferred by default.
    device : str, default="auto"
        Device to compute on, such as "cpu" or "cuda".
    client : distributed.Client or False, optional
        Dask client whose workers read the table. The default is the current client, if any. False
        reads the table in this process.
    header : bool, optional
        Whether delimited text or a sheet has a header row. Inferred by default.
    encoding : str, optional
        Text encoding. Detected by default.
    skip_lines : str, optional
        1-based line numbers and ranges to skip, such as "1-3,502".
    sheet : str, optional
        Name or 1-based number of a workbook's sheet. The default is the first with numeric data.
    optional : collection of str, default=()
        Columns that only some of the files need to have.

    Returns
    -------
    FileTable
    """
    client = get_current_client() if client is None else client or None
    workers = None if client is None else WorkerPool(client)
    source = open_source(
        path,
        header=header,
        encoding=encoding,
        skip_lines=skip_lines,
        sheet=sheet,
        optional=[*optional, label or ""],
        workers=workers,
    )
    tasks = (
        cache(partial(create_read_tasks, source, workers)) if workers and source.is_shared else None
    )
    if client is not None and tasks is None:
        warn(
            f"The workers cannot access {source.path}, so the client reads it and sends it "
            "to them, which is slow. Put it at a shared path or in an object store."
        )
    columns = TableHeader(
        count=len(source.names),
        names=tuple(source.names),
        has_names=source.has_header,
        source_name=str(source.path),
        position_unit=source.unit,
        key_columns=source.key_columns,
        missing=tuple(missing),
        decimal=decimal,
        text_columns={field.name for field in source.schema if is_string_type(field.type)},
    )
    table = FileTable(
        source=source,
        tasks=tasks,
        iter_partitions=list,
        columns=columns,
        device=device,
        client=client,
    )
    return table.with_labels(label, anomaly_label)

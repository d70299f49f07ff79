"""Write scored rows as CSV or Parquet, or as a directory of Parquet files from many workers.

Files are first written to a staging directory, which readers ignore. When all are present, the
client removes the _SUCCESS marker, replaces the previous result files with the staged ones, and
restores the marker. A task that runs twice, or outlives its client, therefore adds no rows.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from gpu_anomaly.io.multifile import format_hive_directories
from gpu_anomaly.io.source import HiveKeys
from gpu_anomaly.preprocessing.arrow_types import is_string_type
from gpu_anomaly.preprocessing.number_parsing import ANY_NUMBER_PATTERN, may_contain_characters
from gpu_anomaly.utils.filesystem import (
    Location,
    create_new_file,
    list_files,
    make_directory,
    open_for_writing,
    remove_directory,
)
from gpu_anomaly.utils.formatting import format_list

BatchWriter = Callable[[pa.RecordBatch], object]

STDIO_PATH = Path("-")
"""The path that denotes the standard input or output."""
PARQUET_SUFFIXES = (".parquet", ".pq")
_CSV_SPECIAL_CHARACTERS = ',"\n\r;\t'  # Some spreadsheets also split on semicolons and tabs.
_MAX_PENDING_BATCHES = 2  # Enough to keep the writer thread busy.
_IS_FORMULA_START_BYTE = np.isin(np.arange(256), list(b"=+-@ \t\r\n\f"))

_SUCCESS_MARKER = "_SUCCESS"
MAX_OUTPUT_FILE_BYTES = 256 << 20
"""In-memory size of the rows after which a new output file is started."""
_STAGING_PREFIX = "_gpu-anomaly-drafts-"
_STARTED_MARKER = "begun"
_RESULT_FILE_PATTERN = re.compile(r"anomaly-[0-9]{15}-[0-9a-f]{8}\.parquet")
_MOVE_THREADS = 16  # A move in an object store takes several requests and is latency-bound.


@contextmanager
def open_output(
    path: Location, schema: pa.Schema, numeric_columns: Collection[str]
) -> Iterator[BatchWriter]:
    """Yield a function that writes batches to `path`. `numeric_columns` contain only numbers."""
    with ExitStack() as stack:
        file = (
            sys.stdout.buffer if path == STDIO_PATH else stack.enter_context(open_for_writing(path))
        )
        if path.suffix.lower() in PARQUET_SUFFIXES:
            yield stack.enter_context(_open_parquet_writer(file, schema))
            return
        _write_csv(file, (), pa.record_batch([[name] for name in schema.names], schema.names))
        yield stack.enter_context(
            _write_in_background(file, partial(_write_csv, file, numeric_columns))
        )


@contextmanager
def _open_parquet_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[BatchWriter]:
    # Floats and timestamps rarely repeat, so dictionary encoding them only costs time.
    predicates = (is_string_type, pa.types.is_integer, pa.types.is_dictionary)
    dictionary_columns = [
        field.name for field in schema if any(predicate(field.type) for predicate in predicates)
    ]
    with (
        pa.OSFile(file.name, "wb") as sink,  # Writes without holding the GIL.
        pq.ParquetWriter(sink, schema, use_dictionary=dictionary_columns) as writer,
        _write_in_background(file, writer.write) as write,
    ):
        yield write


@contextmanager
def _write_in_background(file: BinaryIO, encode: BatchWriter) -> Iterator[BatchWriter]:
    """Yield a function that writes each batch on a thread while the caller computes the next."""
    pending: deque[Future[object]] = deque()

    def write(batch: pa.RecordBatch) -> None:
        encode(batch)
        # Start writeback now, which shortens the final fsync and frees the page cache.
        with suppress(AttributeError, OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def submit(batch: pa.RecordBatch) -> None:
        pending.append(executor.submit(write, batch))
        if len(pending) > _MAX_PENDING_BATCHES:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as executor:
        yield submit
        for future in pending:
            future.result()


def _write_csv(file: BinaryIO, numeric_columns: Collection[str], batch: pa.RecordBatch) -> None:
    """Write `batch` as CSV, quoting only the fields that require it.

    Arrow's writer quotes all strings or none, and other readers parse a quoted "1.5" as text.
    """
    columns = []
    is_unquoted = True
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
        array = _cast_to_csv_text(array)
        if not is_number:
            needs_quotes = may_contain_characters(array, _CSV_SPECIAL_CHARACTERS)
            # For example ="12".
            if name not in numeric_columns or (needs_quotes and may_contain_characters(array, "=")):
                array = _escape_formulas(array)
            if needs_quotes:
                array = _quote_csv_fields(array)
                is_unquoted = False
        columns.append(array)
    if is_unquoted:
        options = arrow_csv.WriteOptions(include_header=False, quoting_style="none")
        arrow_csv.write_csv(pa.record_batch(columns, batch.schema.names), file, options)
    elif len(batch):
        columns[-1] = pc.binary_join_element_wise(columns[-1], "\n", "")
        _, offsets, text = pc.binary_join_element_wise(*columns, ",").buffers()
        file.write(text[: np.frombuffer(offsets, np.int32)[len(batch)]])
    file.flush()


def _cast_to_csv_text(array: pa.Array) -> pa.Array:
    if not pa.types.is_duration(array.type):  # Casting a duration drops its unit.
        # Lists, structs and raw bytes.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            array = array.cast(pa.string())
            return array.fill_null("") if array.null_count else array
    return pa.array(
        ["" if value is None else str(value) for value in array.to_pylist()], pa.string()
    )


def _escape_formulas(array: pa.Array) -> pa.Array:
    """Prefix formula-like values with an apostrophe, so that spreadsheets do not evaluate them."""
    _, offsets, text = array.buffers()
    starts = np.frombuffer(offsets, np.int32)[array.offset :][: len(array)]
    if (
        not text
        or not _IS_FORMULA_START_BYTE[np.frombuffer(text, np.uint8).take(starts, mode="clip")].any()
    ):
        return array
    signed = pc.match_substring_regex(array, r"(?s)^\s*[-+].")
    if signed.true_count:
        signed = pc.and_not(
            signed, pc.match_substring_regex(pc.utf8_trim(array, " "), ANY_NUMBER_PATTERN)
        )
    is_formula = pc.or_(signed, pc.match_substring_regex(array, r"^(?:[\t\r]|\s*[=@])"))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", array, ""), array)


def _quote_csv_fields(array: pa.Array) -> pa.Array:
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(array, '"', '""'), '"', "")
    return pc.if_else(
        pc.match_substring_regex(array, f"[{_CSV_SPECIAL_CHARACTERS}]"), quoted, array
    )


class ScoredBatch(NamedTuple):
    """A batch of output rows and its origin in the input table."""

    rows: pa.RecordBatch
    start: int = 0
    """Index of the batch's first row in the table."""
    file_index: int = 0
    hive_keys: HiveKeys | None = None


class StagedFile(NamedTuple):
    """An output file that is written but not yet committed."""

    name: str
    final_path: str
    """Path after the commit, relative to the output directory."""


@dataclass(frozen=True)
class StagingWriter:
    """Writes the output files of one run to its staging directory, from any process."""

    directory: Location
    run_id: str
    schema: pa.Schema

    def is_accessible(self) -> bool:
        return (self.directory / _STARTED_MARKER).is_file()

    def write(self, scored_batches: Iterable[ScoredBatch]) -> list[StagedFile]:
        """Write one file per input file, or several if it exceeds `MAX_OUTPUT_FILE_BYTES`."""
        staged_files = []
        batches = iter(scored_batches)
        batch = next(batches, None)
        while batch is not None:
            file_index = batch.file_index
            remaining_bytes = MAX_OUTPUT_FILE_BYTES
            file_name = f"anomaly-{batch.start:015}-{self.run_id}.parquet"
            staged_file = StagedFile(
                os.urandom(8).hex(),
                "/".join([*format_hive_directories(batch.hive_keys or {}), file_name]),
            )
            # Readers reject a Hive key that is both in the directory name and in the file.
            schema = pa.schema([f for f in self.schema if f.name not in (batch.hive_keys or ())])
            with (
                create_new_file(self.directory / staged_file.name) as stream,
                _open_parquet_writer(stream, schema) as write,
            ):
                while batch is not None and batch.file_index == file_index and remaining_bytes > 0:
                    write(batch.rows.select(schema.names))
                    remaining_bytes -= batch.rows.nbytes
                    batch = next(batches, None)
            staged_files.append(staged_file)
        return staged_files


@dataclass
class DirectoryOutput:
    """The client's list of the staged files of a run. Only listed files are committed."""

    writer: StagingWriter
    staged_files: list[StagedFile] = field(default_factory=list)

    def write(self, scored_batches: Iterable[ScoredBatch]) -> None:
        self.staged_files += self.writer.write(scored_batches)


@contextmanager
def open_directory_output(directory: Location, schema: pa.Schema) -> Iterator[DirectoryOutput]:
    """Yield an output that replaces the previous result files in `directory` on success."""
    is_new = not directory.exists()
    run_id = os.urandom(4).hex()
    writer = StagingWriter(directory.resolve() / f"{_STAGING_PREFIX}{run_id}", run_id, schema)
    output = DirectoryOutput(writer)
    try:
        make_directory(writer.directory)
        _write_empty_file(writer.directory / _STARTED_MARKER)
        staging_names = _find_staging_directories(directory, list_files(directory))
        for name in staging_names - {writer.directory.name}:
            remove_directory(directory / name)
        yield output
        if not output.staged_files:
            output.write([ScoredBatch(pa.RecordBatch.from_pylist([], schema))])
        _require_staged_files(directory, output)
    except BaseException:
        with suppress(OSError):
            remove_directory(writer.directory)
            # A killed run left uncommitted files, so keep the directory marked as incomplete.
            if _list_result_files(directory) and not (directory / _SUCCESS_MARKER).exists():
                make_directory(writer.directory)
                _write_empty_file(writer.directory / _STARTED_MARKER)
            if is_new and isinstance(directory, Path):
                directory.rmdir()
        raise
    _commit_staged_files(directory, output)


def _require_staged_files(directory: Location, output: DirectoryOutput) -> None:
    present = {file.name for file in list_files(output.writer.directory)}
    if not present >= {_STARTED_MARKER, *(staged_file.name for staged_file in output.staged_files)}:
        raise OSError(
            f"Some staged files for {directory} are missing. "
            "Check whether another run is writing to that directory."
        )


def _commit_staged_files(directory: Location, output: DirectoryOutput) -> None:
    """Replace the previous result files with the staged ones while the success marker is absent."""

    def move_file(staged_file: StagedFile) -> None:
        make_directory((directory / staged_file.final_path).parent)
        (output.writer.directory / staged_file.name).replace(directory / staged_file.final_path)  # type: ignore[arg-type]

    (directory / _SUCCESS_MARKER).unlink(missing_ok=True)
    previous_files = _list_result_files(directory)
    _run_in_threads(lambda result_file: result_file.unlink(missing_ok=True), previous_files)
    _run_in_threads(move_file, output.staged_files)
    expected_files = {directory / staged_file.final_path for staged_file in output.staged_files}
    if _list_result_files(directory) != expected_files:
        raise OSError(f"Another run wrote to {directory} at the same time. Run one of them again.")
    _write_empty_file(directory / _SUCCESS_MARKER)
    remove_directory(output.writer.directory)
    for parent in {result_file.parent for result_file in previous_files}:
        with suppress(OSError):
            while isinstance(parent, Path) and parent != directory:
                parent.rmdir()
                parent = parent.parent


def _run_in_threads[T](action: Callable[[T], None], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_MOVE_THREADS) as executor:
        list(executor.map(action, items))


def _write_empty_file(file: Location) -> None:
    with open_for_writing(file):
        pass


def is_result_file(file: Location) -> bool:
    return _RESULT_FILE_PATTERN.fullmatch(file.name) is not None


def _list_result_files(directory: Location) -> set[Location]:
    return set(filter(is_result_file, list_files(directory)))


def _find_staging_directories(directory: Location, files: Collection[Location]) -> set[str]:
    names = {file.parts[len(directory.parts)] for file in files}
    return {name for name in names if re.fullmatch(f"{_STAGING_PREFIX}[0-9a-f]{{8}}", name)}


def require_committed(directory: Location, files: Collection[Location]) -> None:
    """Raise ValueError if `directory` has a staging directory and no success marker."""
    if _find_staging_directories(directory, files) and directory / _SUCCESS_MARKER not in files:
        raise ValueError(
            f"{directory} is incomplete: the run that writes it is in progress or was killed. "
            "Wait for it, or run it again."
        )


def require_no_unrelated_tables(directory: Location) -> None:
    """Raise ValueError if `directory` has tables or results that would be read with the output."""
    depth = len(directory.parts)
    unrelated_paths = [
        "/".join(file.parts[depth:])
        for file in list_files(directory)
        if (len(file.parts) > depth + 1 and file.name == _SUCCESS_MARKER)
        or (
            file.suffix.lower() in PARQUET_SUFFIXES and not _is_partitioned_result_file(file, depth)
        )
    ]
    if unrelated_paths:
        raise ValueError(
            f"{directory} contains other tables ({format_list(sorted(unrelated_paths), 3)}), "
            "whose rows would mix with the results. "
            "Choose an empty directory, or one that an earlier run wrote."
        )


def _is_partitioned_result_file(file: Location, depth: int) -> bool:
    return is_result_file(file) and all("=" in name for name in file.parts[depth:-1])

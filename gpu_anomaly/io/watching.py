"""Read a log line by line as it arrives, and write incidents."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import Empty, Queue
from threading import Thread
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.io.output_paths import check_destinations, check_output_suffix
from gpu_anomaly.io.readers import flatten_record
from gpu_anomaly.io.writers import PARQUET_SUFFIXES, open_output
from gpu_anomaly.monitoring.incidents import get_incident_column_names
from gpu_anomaly.monitoring.schema import LogSchema
from gpu_anomaly.monitoring.watcher import Watcher
from gpu_anomaly.preprocessing.columns import ScalarColumn
from gpu_anomaly.preprocessing.number_parsing import find_decimal_marks
from gpu_anomaly.utils.filesystem import LocationLike, parse_location

_MAX_STREAM_LINE_BYTES = 1 << 20

_STREAM_READ_BYTES = 1 << 18
_MAX_QUEUED_CHUNKS = 4
_POLL_TIMEOUT_SECONDS = 0.2

_SWAP_DECIMAL_MARKS = str.maketrans(".,", ",.")


def _iter_line_batches(stream: BinaryIO, is_stopped: Callable[[], bool]) -> Iterator[list[bytes]]:
    """Yield the lines received since the previous yield, or [] if the poll times out.

    An unterminated line is truncated to `_MAX_STREAM_LINE_BYTES` + 1 bytes. Once `is_stopped`
    returns True, only the chunks that are already queued are processed.
    """
    chunks: Queue[bytes | Exception] = Queue(_MAX_QUEUED_CHUNKS)
    Thread(target=_enqueue_stream_chunks, args=(stream, chunks, is_stopped), daemon=True).start()
    partial_line = b""
    while not (is_stopped() and chunks.empty()):
        try:
            chunk = chunks.get(timeout=_POLL_TIMEOUT_SECONDS)
        except Empty:
            yield []
            continue
        if isinstance(chunk, Exception):
            raise chunk
        if not chunk:
            yield [partial_line]
            return
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        partial_line = partial_line[: _MAX_STREAM_LINE_BYTES + 1]
        yield lines


def _enqueue_stream_chunks(
    stream: BinaryIO, chunks: Queue[bytes | Exception], is_stopped: Callable[[], bool]
) -> None:
    read_chunk = getattr(stream, "read1", stream.read)
    try:
        while not is_stopped():
            chunks.put(chunk := read_chunk(_STREAM_READ_BYTES))
            if not chunk:
                return
    except Exception as error:  # Re-raised in the consumer thread.
        chunks.put(error)


def write_incidents(output: LocationLike, incidents: pa.Table) -> None:
    """Write an incident table as CSV or Parquet.

    Parameters
    ----------
    output : str or path-like
        Output path or URL. Its suffix selects the format.
    incidents : pyarrow.Table
        Incidents. Each list in the "columns" column is joined into one string.
    """
    check_output_suffix(output, allow_directory=False)
    check_destinations([], [], incidents=output)
    path = parse_location(output)
    index = incidents.column_names.index("columns")
    table = incidents.set_column(index, "columns", pc.binary_join(incidents["columns"], ", "))
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        for index, name in enumerate(table.column_names):
            if pa.types.is_temporal(table[name].type):
                table = table.set_column(
                    index, name, pa.array(map(str, table[name].to_pylist()), pa.string())
                )
    with open_output(path, table.schema, ("start", "end", "rows", "peak_score", "opened")) as write:
        for batch in table.to_batches():
            write(batch)


def watch_lines(
    model: Any,
    stream: BinaryIO,
    on_error: Callable[[str], object],
    encoding: str = "utf-8-sig",
    state: str | os.PathLike[str] | None = None,
    is_stopped: Callable[[], bool] = bool,
) -> Iterator[str]:
    """Monitor a stream of CSV or JSON Lines, and yield an event when an incident opens or closes.

    Parameters
    ----------
    model : Monitor or Model
        Fitted monitor.
    stream : binary file
        Input lines.
    on_error : callable
        Called with a message for each line that cannot be read. The line is skipped.
    encoding : str, default="utf-8-sig"
        Text encoding of `stream`.
    state : str or path-like, optional
        Checkpoint file. With it, an event counts as delivered when the next one is requested, and
        open incidents persist after the stream ends.
    is_stopped : callable, optional
        Polled between reads. When it returns True, the generator shuts down cleanly.

    Yields
    ------
    str
        One event as a line of JSON.
    """
    model = getattr(model, "model_", model)
    watcher = Watcher(model, state)
    parse_line = _StreamLineParser(model.schema, encoding)
    yield from _iter_event_lines(watcher, model.schema)
    line_count = 0
    for lines in _iter_line_batches(stream, is_stopped):
        rows: dict[int, dict[str, Any]] = {}
        errors: dict[int, Exception] = {}
        for line_number, line in enumerate(lines, line_count + 1):
            try:
                if (row := parse_line(line)) is not None:
                    rows[line_number] = row
            except (ValueError, csv.Error, RecursionError) as error:
                errors[line_number] = error
        line_count += len(lines)
        errors |= _submit_rows(watcher, list(rows.items()))
        for line_number, line_error in sorted(errors.items()):
            on_error(f"Skipped line {line_number}. {line_error}")
        if len(errors) >= len(lines):
            watcher.check_timeout()
        yield from _iter_event_lines(watcher, model.schema)
    watcher.end_stream()
    yield from _iter_event_lines(watcher, model.schema)


def _submit_rows(watcher: Watcher, rows: list[tuple[int, dict[str, Any]]]) -> dict[int, Exception]:
    """Submit `rows` in one call, bisecting on failure. Return the errors by line number."""
    if not rows:
        return {}
    try:
        watcher.process_rows([row for _, row in rows], strict=True)
    except ValueError as error:
        if len(rows) == 1:
            return {rows[0][0]: error}
        half = len(rows) // 2
        return _submit_rows(watcher, rows[:half]) | _submit_rows(watcher, rows[half:])
    return {}


def _iter_event_lines(watcher: Watcher, schema: LogSchema) -> Iterator[str]:
    for event, is_possible_duplicate, set_delivered in watcher.prepare_deliveries():
        record = (
            {"event": "repeat", "repeat_of": event.kind}
            if is_possible_duplicate
            else {"event": event.kind}
        )
        values: Iterable[Any] = event.incident.to_row(schema)
        record |= dict(zip(get_incident_column_names(schema), values, strict=True))
        line = json.dumps(record, default=lambda timestamp: timestamp.isoformat())
        set_delivered(False)
        yield line
        set_delivered(True)


class _DecimalMarkConverter:
    """Converts the decimal mark of a stream to that of the training data.

    Like a file, a stream has its own mark. The first row that is unambiguous determines it.
    """

    def __init__(self, schema: LogSchema) -> None:
        self.training_marks = {
            column.name: column.number_format.decimal_mark
            for column in schema.get_columns_of_type(ScalarColumn).values()
        }
        self.are_swapped: bool | None = None

    def convert_row(self, row: dict[str, str]) -> dict[str, str]:
        numbers = {name: cell for name, cell in row.items() if name in self.training_marks}
        if self.are_swapped is None:
            row_marks = {name: find_decimal_marks(cell) for name, cell in numbers.items()}
            mismatches = [
                mark != self.training_marks[n] for n, mark in row_marks.items() if len(mark) == 1
            ]
            if mismatches:
                self.are_swapped = all(mismatches)
        if not self.are_swapped:
            return row
        return row | {name: cell.translate(_SWAP_DECIMAL_MARKS) for name, cell in numbers.items()}


class _StreamLineParser:
    """Parses one line into a row, or into None for a blank line, a comment or a header.

    Until a header arrives, which never happens after ``tail -f``, the training column order
    applies.
    """

    def __init__(self, schema: LogSchema, encoding: str) -> None:
        self.encoding = encoding
        self.used_names = set(schema.names)
        unlabelled = [name for name in schema.header if name != schema.label]
        self.column_orders: list[Sequence[str]] = [schema.header, unlabelled]
        self.delimiters = list(",;\t| ")
        self.mark_converter = _DecimalMarkConverter(schema)

    def __call__(self, raw_line: bytes) -> dict[str, Any] | None:
        if len(raw_line) > _MAX_STREAM_LINE_BYTES:
            raise ValueError("The line exceeds the limit of 1 MB.")
        line = raw_line.decode(self.encoding).strip("\r")
        if not line.strip(",;\t| "):
            return None
        if line.lstrip().startswith("{"):
            return flatten_record(json.loads(line))
        for delimiter in self.delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            if re.fullmatch(r"#\w*:?", names[0]) and names[0] not in self.used_names:
                names = names[1:]  # Drop a marker such as #fields.
            if 2 * len(self.used_names.intersection(names)) > len(self.used_names):
                self.column_orders = [names]
                self.delimiters = [delimiter]
                return None
            if len(names) < len(cells):
                continue
            for column_order in self.column_orders:
                if (
                    len(cells) >= len(column_order)
                    and not "".join(cells[len(column_order) :]).strip()
                ):
                    return self.mark_converter.convert_row(
                        dict(zip(column_order, cells, strict=False))
                    )
        if re.match("#(?![0-9])", line):
            return None
        raise ValueError(f"Expected a JSON object or a row of {len(self.column_orders[0])} cells.")

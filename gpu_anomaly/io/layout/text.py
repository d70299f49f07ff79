"""Reader for delimited text."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Self, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from gpu_anomaly.io.byte_streams import (
    MAX_LINE_LENGTH,
    EncodingRevisedError,
    InputFile,
    retry_on_encoding_change,
)
from gpu_anomaly.io.layout.detection import (
    MIN_SAMPLE_ROWS,
    NUMERIC_SHAPE,
    RowProfile,
    TableLayout,
    TextRecord,
    detect_table_layout,
    get_cell_shape,
    sample_leading_rows,
)
from gpu_anomaly.io.layout.grid import SUBTOTAL_SAMPLE_ROWS, GridSource
from gpu_anomaly.io.source import (
    CELL_BYTES,
    MIN_BATCH_COLUMNS,
    SourceBatch,
    check_column_limit,
    compute_batch_size,
)
from gpu_anomaly.preprocessing.number_parsing import is_number_text

_HEAD_BYTES = 1 << 18  # Prefix used to detect the delimiter and the layout.
_ARROW_BLOCK_BYTES = 1 << 20  # Small blocks stay in the CPU cache.
_ARROW_BLOCK_BYTES_PER_COLUMN = 4000  # So that a block of a wide table still has many rows.
_DELIMITER_SAMPLE_ROWS = 20  # Delimiters are compared on the last rows of the head.
_DELIMITER_SAMPLE_CELLS = 100  # Per sampled row.
_MIN_UNIFORM_ROWS = 9  # More rows of equal width than this are not a coincidence.
_MIN_UNIFORM_FRACTION = 1 / 20  # The equivalent threshold for a short file.
_NO_DELIMITER = "\x1f"
# The order breaks ties. A comma has low priority because it may be a decimal mark.
_DELIMITERS = ("\t", ";", "|", ",", " ", _NO_DELIMITER)
_QUOTED_FIELD_PATTERN = re.compile(r'(?<![^,;|\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^,;|\t\r\n])|\Z)')


def _parse_delimited_lines(
    lines: Iterable[str],
    delimiter: str,
    first_line: int = 1,
    *,
    is_padded: bool,
    strict: bool = False,
) -> Iterator[TextRecord]:
    """Parse `lines`, numbered from `first_line`. A space delimiter matches any whitespace."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    is_padded = is_padded or delimiter == " "
    start_line = first_line
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=strict)
    for cells in reader:
        yield TextRecord(start_line, first_line + reader.line_num - 1, cells)
        start_line = first_line + reader.line_num


class DelimitedTextSource(GridSource):
    """A delimited text file.

    Python's csv module defines the parsing. Arrow, which is much faster, parses the chunks in which
    every line is one complete row.
    """

    byte_range: tuple[int, int] | None = None
    """For a split, its byte offsets (start, stop)."""
    first_line = 1
    n_lines = 0
    """Number of lines. Valid after one pass."""

    def __init__(
        self, file: InputFile, header: bool | None, skipped_ranges: Sequence[range]
    ) -> None:
        csv.field_size_limit(MAX_LINE_LENGTH)
        self.file = file
        self.path = file.path
        self.skipped_ranges = skipped_ranges
        head = retry_on_encoding_change(self._read_text_head)
        self.mean_line_bytes = len(head) / max(head.count("\n"), 1)
        self.head_bytes = len(head)
        self.is_padded = re.search(r'[,;|] +"[^"\n]+"(?:[,;|] |\r?\n)', head) is not None
        self.delimiter, layout = self._detect_delimiter_and_layout(head, header)
        self.expected_decimal_mark = "," if self.delimiter == ";" else "."
        super().__init__(file, layout, skipped_ranges)

    def _read_text_head(self) -> str:
        with self.file.open_text() as text:
            head = self._read_chunk(text, _HEAD_BYTES, 1)
            while (n_lines := len(_split_lines(head))) < MIN_SAMPLE_ROWS and (
                next_line := self._read_chunk(text, 1, n_lines + 1)
            ):
                head += next_line
        return head

    def get_format_notes(self) -> list[str]:
        return self.file.get_notes()

    def create_splits(self, n_bytes: int) -> list[Self]:
        """Split the file into byte ranges. `count_rows` aligns each range to line boundaries."""
        size = self.file.size
        # The first split must contain the heading and the subtotal sample, with a margin.
        n_splits = size // max(
            n_bytes, 4 * self.head_bytes, int(2 * SUBTOTAL_SAMPLE_ROWS * self.mean_line_bytes)
        )
        has_ascii_newline = "\n".encode(self.file.encoding).lstrip(codecs.BOM_UTF8) == b"\n"
        if n_splits < 2 or self.skipped_ranges or self.file.decompressors or not has_ascii_newline:
            return [self]
        splits = [copy(self) for _ in range(n_splits)]
        for index, split in enumerate(splits):
            split.parent_source = self
            split.is_first_split = index == 0
            split.is_last_split = index == n_splits - 1
            split.byte_range = size * index // n_splits, size * (index + 1) // n_splits
            split.n_bytes = size // n_splits
        return splits

    def count_rows(self) -> Self:
        if self.byte_range is not None:
            self.file = self.file.slice_lines(*self.byte_range)
            self.ragged_row_widths = {}
        super().count_rows()
        if self.byte_range is not None and (self.n_rows or 0) < SUBTOTAL_SAMPLE_ROWS // 2:
            raise ValueError("The file cannot be split: its line lengths vary too much.")
        return self

    def merge_splits(self, splits: Sequence[Self]) -> None:
        non_utf_files = [split.file for split in splits if split.file.get_notes()]
        for file in [*non_utf_files, self.file] if non_utf_files else ():
            file.set_encoding(non_utf_files[0].encoding)
        line_offset = 0
        for split in splits:
            split.first_line += line_offset
            split.last_position += line_offset
            split.line_notes = [note.shift_lines(line_offset) for note in split.line_notes]
            split.ragged_row_widths = {}
            split.unterminated_line = 0
            line_offset += split.n_lines
        super().merge_splits(splits)

    def __setstate__(self, state: dict[str, object]) -> None:
        csv.field_size_limit(MAX_LINE_LENGTH)
        self.__dict__ |= state

    def _detect_delimiter_and_layout(
        self, head: str, header: bool | None
    ) -> tuple[str, TableLayout]:
        """Score each candidate delimiter on `head`, and detect the layout with the best one."""
        # Mask multi-line quoted fields, which may contain a table of their own.
        masked_head = _QUOTED_FIELD_PATTERN.sub(
            lambda cell: '"text"' if "\n" in cell[0] else cell[0], head
        )
        scores = {}
        profiles = {}

        def sample_rows(text: str, delimiter: str) -> list[TextRecord]:
            with suppress(csv.Error):
                if rows := sample_leading_rows(
                    _parse_delimited_lines(_split_lines(text), delimiter, is_padded=self.is_padded)
                ):
                    return rows
            raise ValueError(f"{self.path} is empty: it has no cells.")

        for delimiter in _DELIMITERS:
            if delimiter == _NO_DELIMITER or delimiter in masked_head:
                rows = sample_rows(masked_head, delimiter)
                if delimiter != " ":  # Long prose can exceed the column limit in words.
                    check_column_limit(self.path, min(len(row.cells) for row in rows[-2:]))
                profiles[delimiter] = profile = RowProfile(rows)
                if profile.width > 1 or delimiter == _NO_DELIMITER:
                    scores[delimiter] = _score_delimiter(profile, delimiter)
        delimiter = max(scores, key=scores.__getitem__)
        profile = (
            profiles[delimiter] if masked_head == head else RowProfile(sample_rows(head, delimiter))
        )
        layout = detect_table_layout(profile, header)
        if header is None and layout.header is None and layout.preamble and delimiter == ",":
            # Unquoted commas in numbers make the data rows wider than the header.
            _, last_line, names = layout.preamble[-1]
            are_words = names[1:] and all(re.match(r"[^\W\d]", name) for name in names)
            if (
                are_words
                and len(names) != profile.width
                and profile.rows[len(layout.preamble)].line == last_line + 1
            ):
                layout = replace(layout, header=names)
        return delimiter, layout

    def _read_chunk(self, file: TextIO, size: int, first_line: int) -> str:
        """Read whole lines of about `size` characters in total. Skipped lines are blanked."""
        text = file.read(size) + self.file.read_line(file)
        # DOS ends a file with Ctrl-Z, and a power failure can leave NUL bytes.
        text = text.rstrip("\x1a\0")
        if not any(
            first_line < line_range.stop and line_range.start < first_line + len(text)
            for line_range in self.skipped_ranges
        ):
            return text
        lines = enumerate(_split_lines(text), first_line)
        return "".join(
            " \n" if any(i in line_range for line_range in self.skipped_ranges) else line
            for i, line in lines
        )

    def iter_raw_batches(self) -> Iterator[SourceBatch]:
        last_preamble_line = (
            self.layout.preamble[-1].last_line
            if self.layout.preamble and self.is_first_split
            else 0
        )
        line = self.first_line + last_preamble_line
        with suppress(EncodingRevisedError):
            for batch, next_line in self._iter_batches_from_line(line):
                yield batch
                line = next_line
            return
        yield from (batch for batch, _ in self._iter_batches_from_line(line))

    def _iter_batches_from_line(self, line: int) -> Iterator[tuple[SourceBatch, int]]:
        """Yield (batch, number of the following line), starting at `line`."""
        size = (
            CELL_BYTES
            * max(self.profile.width, MIN_BATCH_COLUMNS)
            * compute_batch_size(self.profile.width)
        )
        with self.file.open_text() as file:
            for _ in islice(file, line - self.first_line):
                pass
            while text := self._read_chunk(file, size, line):
                if (cells := self._parse_with_arrow(text)) is None:
                    rows = list(self._parse_with_csv_module(text, file, line))
                    batch = self.build_batch(rows, self.file.progress)
                    line = rows[-1].last_line + 1
                else:
                    batch = SourceBatch(
                        cells, np.arange(line, line + len(cells)), self.file.progress
                    )
                    line += len(cells)
                if not text.endswith(("\n", "\r")):
                    self.unterminated_line = line - 1
                yield batch, line
        self.n_lines = line - self.first_line

    def _parse_with_arrow(self, text: str) -> pa.RecordBatch | None:
        """Parse a chunk with Arrow. Return None unless each line is one complete row."""
        has_quotes = '"' in text
        if self.delimiter == " " or (has_quotes and self.is_padded):
            return None
        if has_quotes and text[text.rfind("\n", 0, -1) + 1 :].count('"') % 2:
            return None
        block_size = max(_ARROW_BLOCK_BYTES, _ARROW_BLOCK_BYTES_PER_COLUMN * self.profile.width)
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(text.encode()),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=block_size, column_names=self.names
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                ),
                arrow_csv.ConvertOptions(column_types=self.schema, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        if has_quotes and len(table) != text.count("\n") + (not text.endswith("\n")):
            return None
        return table.combine_chunks().to_batches()[0]

    def _parse_with_csv_module(self, text: str, file: TextIO, line: int) -> Iterator[TextRecord]:
        """Parse a chunk, reading further from `file` if its last row continues past the chunk."""
        lines = _split_lines(text)
        parse_lines = partial(
            _parse_delimited_lines, delimiter=self.delimiter, is_padded=self.is_padded
        )
        last_line = line + len(lines) - 1
        try:
            for record in parse_lines(chain(lines, file), first_line=line, strict=True):
                self._check_unbalanced_quotes(record)
                yield record
                if (line := record.last_line + 1) > last_line:
                    return
        except csv.Error as error:
            if line < last_line or text.endswith(("\n", "\r")):
                problem = f"a quote is not closed properly ({error})"
                raise ValueError(f"{self.path}, line {line}: {problem}.") from None
            cells = next(parse_lines(lines[-1:])).cells
            # The file is truncated inside a quoted field.
            yield TextRecord(line, line, cells[: max(self.min_cell_count - 1, 1)])

    def _check_unbalanced_quotes(self, record: TextRecord) -> None:
        """Reject a multi-line field that looks like rows between two stray quotes."""
        # Ditto marks are a typical cause.
        if record.last_line == record.line:
            return
        rows = [
            line.split(self.delimiter) for line in self.delimiter.join(record.cells).splitlines()
        ]
        if all(
            len(row) == self.profile.width > 1 and any(map(is_number_text, row)) for row in rows
        ):
            raise ValueError(
                f"{self.path}, line {record.line}: a quote opens here and runs to line "
                f"{record.last_line}, over lines that look like rows. Remove it."
            )


def _score_delimiter(profile: RowProfile, delimiter: str) -> tuple[float, ...]:
    """Return a sort key for `delimiter`. Higher is better.

    The correct delimiter leaves no other delimiter in most rows, yields a header, and maximizes the
    fraction of numeric cells. A space or a comma needs more evidence, because dates and names
    contain spaces and 1,5 contains a comma.
    """
    layout = detect_table_layout(profile, None)
    rows = profile.body[-_DELIMITER_SAMPLE_ROWS:]
    other_delimiters = re.compile("[" + ",;|\t".replace(delimiter, "") + "]")

    def is_mixed(cell: str) -> bool:
        is_numeric = [is_number_text(word) for word in cell.split(maxsplit=9)]
        is_single_text_column = profile.width == 1 and get_cell_shape(cell) != NUMERIC_SHAPE
        has_several_numbers = sum(is_numeric) > 1 and (
            is_single_text_column or (delimiter == "," and all(is_numeric))
        )
        return has_several_numbers or other_delimiters.search(get_cell_shape(cell)) is not None

    n_mixed_rows = sum(any(map(is_mixed, row[:_DELIMITER_SAMPLE_CELLS])) for row in rows)
    is_uniform = len(profile.body) > min(
        _MIN_UNIFORM_FRACTION * len(profile.rows), _MIN_UNIFORM_ROWS
    )
    is_consistent = is_uniform and n_mixed_rows <= len(rows) / 2
    names = layout.header or []
    has_header = len(names) == profile.width and (
        delimiter in ",;|\t" or not other_delimiters.search("".join(names))
    )
    if has_header and profile.width == 2 and len(layout.preamble[-1].cells) == 1:
        # A single name above 1,5 and 2,7 indicates decimal commas, unless the first cells are R's
        # row numbers.
        has_header = all(row[0] == str(i) for i, row in enumerate(profile.body, 1))
    shapes = [get_cell_shape(cell) for row in rows for cell in row]
    return (
        is_consistent,
        is_consistent and delimiter == "\t",
        has_header,
        delimiter in ",;|\t",
        shapes.count(NUMERIC_SHAPE) / len(shapes),
    )


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()

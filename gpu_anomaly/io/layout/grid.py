"""Separate the data rows of a text or workbook export from the rest, and report what is skipped."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.io.byte_streams import InputFile
from gpu_anomaly.io.layout.detection import NUMERIC_SHAPE, TableLayout, TextRecord, get_cell_shape
from gpu_anomaly.io.layout.totals import count_trailing_totals, find_subtotals
from gpu_anomaly.io.source import (
    TRUNCATED_LINE_NOTE,
    RowPositionFormatter,
    SourceBatch,
    TableSource,
)

_MAX_RECORDED_LINES = 20
"""With this many rows labelled "Total" or more, the label is treated as an ordinary value."""
_MAX_DISPLAYED_LINES = 5
_KEPT_TOTALS_TEMPLATE = "Rows labelled as totals were kept. To drop them, pass --skip-lines {all}."

_KEPT_TOTAL_LABEL_COLUMNS = 2  # The leading text columns, which are searched for a "Total" label.
_TAIL_ROWS = 12  # Final rows that are searched for totals and footers.
SUBTOTAL_SAMPLE_ROWS = 5000  # Leading rows that are searched for a first subtotal.
_TOTAL_LABELS = [
    change_case(label)
    for label in ("Total", "Total:", "Totals", "Subtotal", "Grand total", "Sum")
    for change_case in (str, str.upper, str.lower, str.title)
]
_CELL_PADDING = '" \t\r\n\ufeff\0'
# The apostrophe that the CSV writer puts before a formula.
_ESCAPED_FORMULA_PATTERN = r"^'(\s*[-+=@])"


@dataclass(frozen=True)
class LineNote:
    """A message template and the lines that it applies to, mergeable across splits."""

    template: str
    lines: Sequence[int]
    """The first of the `count` line numbers."""
    count: int

    def shift_lines(self, n_lines: int) -> "LineNote":
        return LineNote(self.template, [line + n_lines for line in self.lines], self.count)

    def __str__(self) -> str:
        displayed = ", ".join(map(str, self.lines[:_MAX_DISPLAYED_LINES]))
        if self.count > _MAX_DISPLAYED_LINES:
            displayed += ", ..."
        return self.template.format(displayed, count=self.count, all=",".join(map(str, self.lines)))


def _make_skipped_lines_note(lines: Sequence[int], description: str, count: int = 0) -> LineNote:
    template = f"Skipped {{count:,}} line(s) {description}: {{}}."
    return LineNote(template, lines[:_MAX_RECORDED_LINES], count or len(lines))


def _make_kept_totals_note(lines: Sequence[int]) -> LineNote:
    return LineNote(_KEPT_TOTALS_TEMPLATE, sorted(set(lines)), len(lines))


def _make_truncation_note(line: int) -> LineNote:
    return LineNote(TRUNCATED_LINE_NOTE, [line], 1)


def _format_line_notes(notes: Iterable[LineNote]) -> list[str]:
    """Merge the notes that share a template, and format them in line order."""
    notes_by_template: dict[str, LineNote] = {}
    for note in notes:
        if earlier := notes_by_template.get(note.template):
            lines = [*earlier.lines, *note.lines][:_MAX_RECORDED_LINES]
            note = LineNote(note.template, lines, earlier.count + note.count)
        notes_by_template[note.template] = note
    if (
        _KEPT_TOTALS_TEMPLATE in notes_by_template
        and notes_by_template[_KEPT_TOTALS_TEMPLATE].count >= _MAX_RECORDED_LINES
    ):
        del notes_by_template[_KEPT_TOTALS_TEMPLATE]
    non_empty = [note for note in notes_by_template.values() if note.count]
    return list(map(str, sorted(non_empty, key=lambda note: note.lines[0])))


class GridSource(TableSource):
    """A source with a detected layout. Cells stay strings, so reading does not alter them."""

    unit = "line"
    has_detected_layout = True
    unterminated_line = 0
    """Number of the last line if it has no line terminator, otherwise 0."""
    parent_source: "GridSource | None" = None
    """For a split, the source of the whole file."""
    is_first_split = True
    """Whether this source includes the file's first line."""
    is_last_split = True
    """Whether this source includes the file's last line."""

    def __init__(
        self, file: InputFile, layout: TableLayout, skipped_ranges: Sequence[range]
    ) -> None:
        self.file = file
        self.layout = layout
        self.profile = layout.profile
        self.skipped_ranges = skipped_ranges
        path = file.path
        header = layout.header and [
            re.sub(_ESCAPED_FORMULA_PATTERN, r"\1", name) for name in layout.header
        ]
        if header and len(header) != self.profile.width:
            problem = (
                f"the header has {len(header)} names, but the rows have {self.profile.width} cells"
            )
            raise ValueError(
                f"{path}: {problem}. If numbers contain commas, put them in quotes. "
                "If that line is not a header, pass --skip-lines or --no-header."
            )
        super().__init__(path, header, [pa.string()] * self.profile.width)
        self.min_cell_count = (
            max(i for i in [0, *self.profile.used_columns, *np.flatnonzero(header or [])]) + 1
        )
        self.heading_keys = {
            _get_heading_key(row.cells) for row in layout.preamble if _get_heading_key(row.cells)
        }
        self.heading_keys -= {
            key for key in self.heading_keys if {*map(get_cell_shape, key)} <= {NUMERIC_SHAPE, ""}
        }
        # Match titles by shape, because each concatenated export has its own date.
        self.title_shapes = set(map(_get_row_shapes, self.heading_keys))
        self.ragged_row_widths: dict[int, int] = {}
        """Cell count by line number of the rows of wrong width, which only a footer may have."""
        self.line_notes: list[LineNote] = []
        self.notes = self._format_notes()
        self._n_trailing_totals: int | None = None
        self._subtotal_lines: np.ndarray | None = None

    def iter_raw_batches(self) -> Iterator[SourceBatch]:
        """Yield every row below the heading, unfiltered."""
        raise NotImplementedError

    def get_format_notes(self) -> list[str]:
        """Return format-specific messages about how the file was read."""
        raise NotImplementedError

    def _format_notes(self) -> list[str]:
        preamble_note = _make_skipped_lines_note(
            [row.line for row in self.layout.ignored_rows], "above the table"
        )
        return [*self.get_format_notes(), *_format_line_notes([preamble_note, *self.line_notes])]

    @property
    def position_formatter(self) -> RowPositionFormatter:
        rows = [] if self.has_header else self.profile.rows[len(self.layout.preamble) :]
        return RowPositionFormatter(str(self.path), self.unit, True, rows[0].line if rows else 0)

    def merge_splits(self, splits: Sequence[Self]) -> None:
        self.line_notes = [note for split in splits for note in split.line_notes]
        self.notes = self._format_notes()

    def build_batch(self, records: Iterable[TextRecord], progress: float) -> SourceBatch:
        """Build a batch of the table's width. Titles and comments become blank rows.

        Other rows of the wrong width are recorded in `ragged_row_widths`.
        """
        rows = []
        positions = []
        width = self.profile.width
        for line, _, cells in records:
            if len(cells) != width:
                is_title = _get_row_shapes(cells) in self.title_shapes
                if is_title or re.match(r"\s*($|#(?![0-9]))", "".join(cells)):
                    cells = []
                elif len(cells) < self.min_cell_count or "".join(cells[width:]).strip():
                    self.ragged_row_widths[line] = len(cells)
                cells = (cells + [""] * width)[:width]
            rows.append(cells)
            positions.append(line)
        columns = [
            pa.array(column, pa.string())
            for column in list(zip(*rows, strict=True)) or [()] * width
        ]
        return SourceBatch(
            pa.record_batch(columns, schema=self.schema), np.array(positions, int), progress
        )

    def iter_batches(self) -> Iterator[SourceBatch]:
        notes: list[LineNote] = []
        total_lines: list[int] = []
        label_columns = [
            i for i in range(self.profile.width) if i not in self.profile.numeric_columns
        ][:_KEPT_TOTAL_LABEL_COLUMNS]
        for batch in self._iter_without_footer(notes):
            yield self._validate_batch(batch)
            for cells in batch.cells.select(label_columns).columns:
                is_total_label = pc.is_in(cells, pa.array(_TOTAL_LABELS))
                lines = batch.positions[is_total_label.to_numpy(zero_copy_only=False)]
                total_lines += lines[: _MAX_RECORDED_LINES - len(total_lines)].tolist()
        self.line_notes = [*notes, _make_kept_totals_note(total_lines)]
        self.notes = self._format_notes()

    def _iter_without_footer(self, notes: list[LineNote]) -> Iterator[SourceBatch]:
        """Yield the batches, each delayed until it is known not to contain the end of the table."""
        pending = None
        is_whole_table = self.parent_source is None
        for batch in self._iter_without_subtotals(notes):
            if pending is not None and len(batch.cells) < _TAIL_ROWS:
                cells = pa.concat_batches([pending.cells, batch.cells])
                combined = SourceBatch(
                    cells, np.append(pending.positions, batch.positions), batch.progress
                )
                pending = combined[:-_TAIL_ROWS]
                batch = combined[-_TAIL_ROWS:]
            if pending is not None and len(pending.cells):
                is_whole_table = False
                yield pending
            pending = batch
        if pending is not None and self.is_last_split:
            pending = self._trim_last_batch(pending, is_whole_table, notes)
        if pending is not None and len(pending.cells):
            yield pending

    def _iter_without_subtotals(self, notes: list[LineNote]) -> Iterator[SourceBatch]:
        """Yield the batches without subtotal rows.

        The first pass searches a sample, and scans the whole table only if the sample has a
        subtotal.
        """
        batches = self._iter_content_batches(notes)
        head: list[SourceBatch] = []
        remaining_rows = SUBTOTAL_SAMPLE_ROWS
        if not self.is_first_split:
            self._subtotal_lines = np.empty(0, int)
        if self._subtotal_lines is None:
            while remaining_rows > 0 and (batch := next(batches, None)) is not None:
                head.append(batch)
                remaining_rows -= len(batch.cells)
            sample = [batch[:SUBTOTAL_SAMPLE_ROWS] for batch in head]
            is_whole_table = remaining_rows > 0
            lines = self.profile.numeric_columns and self._try_decimal_marks(
                partial(find_subtotals, sample, self.profile, is_whole_table)
            )
            if self.parent_source is not None and (lines or is_whole_table):
                raise ValueError("Subtotal detection requires the whole file, not a split.")
            if lines and not is_whole_table:
                lines = self._try_decimal_marks(
                    lambda decimal: find_subtotals(
                        self._iter_content_batches([]), self.profile, True, decimal
                    )
                )
            self._subtotal_lines = np.array(lines, int)
        notes.append(
            _make_skipped_lines_note(self._subtotal_lines.tolist(), "with the totals of other rows")
        )
        for batch in chain((head.pop(0) for _ in range(len(head))), batches):
            if len(self._subtotal_lines):
                batch = batch[~np.isin(batch.positions, self._subtotal_lines)]
            if len(batch.cells):
                yield batch

    def _try_decimal_marks[T](self, search: Callable[[str | None], T]) -> T:
        """Run `search` with an inferred decimal mark, or with each mark if inference fails."""
        try:
            return search(None)
        except ValueError:
            return search(".") or search(",")

    def _iter_content_batches(self, notes: list[LineNote]) -> Iterator[SourceBatch]:
        """Yield batches without blank rows, comments and the headings of concatenated exports."""
        n_skipped = 0
        first_skipped_lines: list[int] = []
        for batch in self.iter_raw_batches():
            skip_indices = np.arange(len(batch.cells))
            # Test numeric columns first. They eliminate nearly every row, so that the other columns
            # test only the remaining candidates.
            for i in dict.fromkeys([*self.profile.numeric_columns, *range(self.profile.width)]):
                cells = batch.cells.column(i)
                cells = cells if len(skip_indices) == len(cells) else cells.take(skip_indices)
                texts = pa.array({"", *(key[i] for key in self.heading_keys if i < len(key))})
                is_match = pc.is_in(pc.utf8_trim(cells, _CELL_PADDING), texts)
                if not len(skip_indices := skip_indices[is_match.to_numpy(zero_copy_only=False)]):
                    break
            else:
                keys = map(_get_heading_key, _to_row_lists(batch.cells.take(skip_indices)))
                skip_indices = skip_indices[[not key or key in self.heading_keys for key in keys]]
                lines = batch.positions[skip_indices].tolist()
                lines = [
                    line
                    for line in lines
                    if not any(line in line_range for line_range in self.skipped_ranges)
                ]
                n_skipped += len(lines)
                first_skipped_lines = (first_skipped_lines + lines)[:_MAX_DISPLAYED_LINES]
                batch = batch[~np.isin(np.arange(len(batch.cells)), skip_indices)]
            if len(batch.cells):
                yield batch
        notes.append(
            _make_skipped_lines_note(
                first_skipped_lines, "with no cells, a comment or a repeated heading", n_skipped
            )
        )

    def _validate_batch(self, batch: SourceBatch) -> SourceBatch:
        """Reject rows of the wrong width, and remove the CSV writer's formula escapes."""
        if (
            self.ragged_row_widths
            and (is_ragged := np.isin(batch.positions, list(self.ragged_row_widths))).any()
        ):
            line = batch.positions[is_ragged.argmax()]
            width = self.profile.width
            problem = (
                f"the row has {self.ragged_row_widths[line]} cell(s) where the others have {width}."
            )
            raise self.make_row_error(
                line, self.names[min(self.ragged_row_widths[line], width - 1)], problem
            )
        if "anomaly_score" not in self.names:
            return batch
        columns = [
            pc.replace_substring_regex(column, _ESCAPED_FORMULA_PATTERN, r"\1")
            for column in batch.cells.columns
        ]
        return replace(batch, cells=pa.record_batch(columns, schema=self.schema))

    def _trim_last_batch(
        self, batch: SourceBatch, is_whole_table: bool, notes: list[LineNote]
    ) -> SourceBatch:
        """Return the last batch without its totals and footers."""
        rows = _to_row_lists(batch.cells[-_TAIL_ROWS:])
        lines = batch.positions[-_TAIL_ROWS:].tolist()
        is_truncated = (
            lines[-1] == self.unterminated_line
            and self.ragged_row_widths.get(lines[-1], np.inf) < self.min_cell_count
        )
        if (
            is_truncated
            and 0 in self.profile.typical_shapes
            and re.search(r"[^\W\d]", first_cell := rows[-1][0])
        ):
            # A footer differs from every data row in its prefix.
            is_truncated = any(
                get_cell_shape(cells[0][: len(first_cell)]) == get_cell_shape(first_cell)
                for cells in self.profile.body
            )
        end = len(rows)
        while end and not is_truncated and self._is_footer(rows[end - 1], lines[end - 1]):
            end -= 1
        notes.append(_make_skipped_lines_note(lines[end:], "below the table"))
        batch = batch[: len(batch.cells) - len(rows) + end]
        rows = rows[:end]

        def iter_all_batches() -> Iterator[pa.RecordBatch]:
            batches = (self.parent_source or self)._iter_without_subtotals([])
            return _drop_last_rows((other_batch.cells for other_batch in batches), len(lines) - end)

        if self._n_trailing_totals is None and end:
            read_all = None if is_whole_table else iter_all_batches
            self._n_trailing_totals = self._try_decimal_marks(
                partial(count_trailing_totals, batch.cells, rows, read_all, self.profile)
            )
        if n_totals := self._n_trailing_totals:
            # A separator line above the totals.
            if end > n_totals and re.fullmatch(r"[-=_ ]+", "".join(rows[-n_totals - 1])):
                n_totals += 1
            notes.append(
                _make_skipped_lines_note(
                    lines[end - n_totals : end], "with the totals of the rows above"
                )
            )
            return batch[:-n_totals]
        if is_truncated:
            notes.append(_make_truncation_note(lines[-1]))
            del self.ragged_row_widths[lines[-1]]
        return replace(batch, is_truncated=bool(is_truncated))

    def _is_footer(self, cells: list[str], line: int) -> bool:
        is_single_cell_heading = (
            len(cells) > 1 and len(_get_heading_key(cells)) == 1 and self.profile.is_heading(cells)
        )
        return is_single_cell_heading or (
            line in self.ragged_row_widths and not self.profile.count_matches(cells)[0]
        )


def _get_heading_key(cells: Iterable[str]) -> tuple[str, ...]:
    """Normalize a heading row for comparison: strip padding and drop trailing empty cells."""
    key = [cell.strip(_CELL_PADDING) for cell in cells]
    while key and not key[-1]:
        key.pop()
    return tuple(key)


def _get_row_shapes(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(get_cell_shape, _get_heading_key(cells)))


def _to_row_lists(cells: pa.RecordBatch) -> list[list[str]]:
    return list(map(list, zip(*(column.to_pylist() for column in cells.columns), strict=True)))


def _drop_last_rows(batches: Iterable[pa.RecordBatch], n_rows: int) -> Iterator[pa.RecordBatch]:
    tail: list[pa.RecordBatch] = []
    for batch in batches:
        cells = pa.concat_batches([*tail, batch]) if n_rows else batch
        end = max(len(cells) - n_rows, 0)
        tail = [cells[end:]]
        yield cells[:end]

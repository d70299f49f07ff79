"""Header and preamble detection from the first rows of a file.

Most rows of a table have the same structure, from which each column's typical cell shapes are
inferred. The table starts at the first row that matches them. The column names come from the
non-matching rows directly above it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile, groupby, islice, pairwise, takewhile
from typing import NamedTuple

from gpu_anomaly.preprocessing.missing_tokens import MISSING_TOKENS
from gpu_anomaly.preprocessing.number_parsing import is_number_text

NUMERIC_SHAPE = "\0"
_MASK_DIGITS = str.maketrans("012345678", "9" * 9)
_TIME_OF_DAY_SHAPES = {"9:9", "9:9:9", "9:9:9.9"}
_HEADER_MARKER_PATTERN = re.compile(r"[#%!;/]+[^\W\d]\w*:?")
_NAMES_MARKER_PATTERN = re.compile("(?i)field|col|name|head")
_MIN_TABLE_ROWS = 10  # This many rows of numbers are a table rather than a preamble.
_TARGET_SAMPLE_CELLS = 10_000  # Enough to find the typical shapes, and few enough to be fast.
_MIN_COUNTED_ROW_WIDTH = 20  # Limits the sample of a narrow table to 500 rows.
_TARGET_SAMPLE_ROWS = 100  # So that data rows outnumber the heading of a wide table.
_MAX_SAMPLE_CELLS = 100_000  # Above this, a very wide table is sampled with fewer rows.
MIN_SAMPLE_ROWS = 8
"""Minimum number of sampled rows, regardless of the table's width."""
# If more rows than this contain numbers, the rows without any are prose.
_MIN_NUMERIC_ROW_FRACTION = 1 / 4
# A column has typical shapes if this fraction of its cells have a shape that recurs.
_MIN_RECURRING_SHAPE_FRACTION = 0.8
_UNITS_MISMATCH_RATIO = 3  # Minimum mismatching cells per matching cell in a row of units.
_HEADER_YEARS = range(1900, 2101)
_MAX_NUMERIC_NAME_DIGITS = 9


class TextRecord(NamedTuple):
    line: int
    """Line on which the record starts, numbered from 1."""
    last_line: int
    cells: list[str]


def get_cell_shape(cell: str) -> str:
    """Return the shape of a cell: its text with every run of digits replaced by "9".

    The shape of a missing value is "", and that of any number is `NUMERIC_SHAPE`.
    """
    return (
        ""
        if cell.strip() in MISSING_TOKENS
        else _compute_masked_shape(cell.translate(_MASK_DIGITS))
    )


@lru_cache(4096)
def _compute_masked_shape(cell: str) -> str:
    return NUMERIC_SHAPE if is_number_text(cell) else re.sub("9+", "9", cell.strip())


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0] == "#" or cells[0].startswith(("# ", "##"))


def sample_leading_rows(records: Iterable[TextRecord]) -> list[TextRecord]:
    """Return enough leading non-blank records for layout detection."""
    rows = []
    n_cells = 0
    for record in records:
        if "".join(record.cells).strip():
            rows.append(record)
            if not _is_comment(record.cells):
                n_cells += max(len(record.cells), _MIN_COUNTED_ROW_WIDTH)
            required_rows = MIN_SAMPLE_ROWS if n_cells > _MAX_SAMPLE_CELLS else _TARGET_SAMPLE_ROWS
            if n_cells > _TARGET_SAMPLE_CELLS and len(rows) >= required_rows:
                break
    return rows


def _are_shapes_recurring(shapes: Sequence[str], counts: Counter[str]) -> bool:
    n_recurring = sum(counts[shape] > 1 for shape in shapes)
    return n_recurring >= _MIN_RECURRING_SHAPE_FRACTION * len(shapes)


class RowProfile:
    """The most common row width in a sample, and the typical cell shapes of each column."""

    def __init__(self, rows: Sequence[TextRecord]) -> None:
        self.rows = rows
        numeric_rows = [
            row for row in rows if any(get_cell_shape(cell) == NUMERIC_SHAPE for cell in row.cells)
        ]
        counted_rows = (
            numeric_rows if len(numeric_rows) > _MIN_NUMERIC_ROW_FRACTION * len(rows) else rows
        )
        widths = Counter(
            len(row.cells) for row in reversed(counted_rows) if not _is_comment(row.cells)
        )
        self.width = max(widths, key=widths.__getitem__, default=len(rows[-1].cells))
        self.body = [row.cells for row in rows if len(row.cells) == self.width]
        self.body = [cells for cells in self.body if not _is_comment(cells)] or self.body
        self.typical_shapes: dict[int, set[str]] = {}
        """Shapes by column index, for the columns whose cells have consistent shapes."""
        self.used_columns: list[int] = []
        """Indices of the columns that are non-empty in the second half of the sample."""
        # Deduplicate, so that a repeated header does not become typical.
        distinct_rows = dict.fromkeys(map(tuple, self.body))
        for i, column in enumerate(zip(*distinct_rows, strict=True)):
            shapes = list(map(get_cell_shape, column))
            late_shapes = [shape for shape in shapes[len(shapes) // 2 :] if shape]
            counts = Counter(filter(None, shapes))
            if any(cell.strip() for cell in column[len(column) // 2 :]):
                self.used_columns.append(i)
            if late_shapes.count(NUMERIC_SHAPE) > len(late_shapes) / 2:
                self.typical_shapes[i] = {NUMERIC_SHAPE}
            elif late_shapes and _are_shapes_recurring(late_shapes, counts):
                self.typical_shapes[i] = {
                    shape
                    for shape, count in counts.items()
                    if count > 2 or (count == 2 and shape in late_shapes)
                }
        self.numeric_columns = [
            i for i, shapes in self.typical_shapes.items() if shapes == {NUMERIC_SHAPE}
        ]
        self.digit_columns = [
            i
            for i, shapes in self.typical_shapes.items()
            if all("9" in shape or shape == NUMERIC_SHAPE for shape in shapes)
        ]

    def count_matches(self, cells: Sequence[str]) -> tuple[int, int]:
        """Return how many non-missing cells match and mismatch their column's shapes."""
        comparisons = (
            (get_cell_shape(cells[i]), typical)
            for i, typical in self.typical_shapes.items()
            if i < len(cells)
        )
        matches = [shape in typical for shape, typical in comparisons if shape]
        return sum(matches), len(matches) - sum(matches)

    def has_compatible_width(self, cells: Sequence[str]) -> bool:
        """Return whether the row's width differs only by empty cells of unused columns."""
        return (
            len(cells) > max(self.used_columns, default=0)
            and not "".join(cells[self.width :]).strip()
        )

    def is_typical(self, cells: Sequence[str]) -> bool:
        n_matches, n_mismatches = self.count_matches(cells)
        return (
            self.has_compatible_width(cells)
            and n_matches > 0 == n_mismatches
            and not _is_comment(cells)
        )

    def find_unexpected_text(self, cells: Sequence[str]) -> set[str]:
        """Return the distinct non-matching texts in columns of numbers, dates or other digits."""
        comparisons = (
            (cells[i], self.typical_shapes[i]) for i in self.digit_columns if i < len(cells)
        )
        return {
            cell
            for cell, typical in comparisons
            if get_cell_shape(cell) not in {"", *typical}
            and (NUMERIC_SHAPE in typical or not cell[:1].isdigit())
        }

    def is_heading(self, cells: Sequence[str]) -> bool:
        """Return whether the row is a comment, or mismatches at least as often as it matches.

        If any columns contain digits, one of them must have text, so a rare category is not enough.
        """
        n_matches, n_mismatches = self.count_matches(cells)
        has_text = bool(self.find_unexpected_text(cells)) or not self.digit_columns
        return _is_comment(cells) or (n_mismatches >= max(n_matches, 1) and has_text)


@dataclass(frozen=True)
class TableLayout:
    """The start of a table's data and its column names."""

    profile: RowProfile
    header: list[str] | None
    preamble: list[TextRecord]
    """Rows above the first data row."""
    ignored_rows: list[TextRecord]
    """Rows of `preamble` that contributed no column names."""


def detect_table_layout(profile: RowProfile, header: bool | None) -> TableLayout:
    """Detect the layout. `header` says whether there is a header row, or is None to infer it."""
    rows = profile.rows
    first_data_index = _find_first_data_row(rows, profile)
    if header is not False and (
        marked_header := _find_marked_header(rows[:first_data_index], profile)
    ):
        preamble = list(rows[:first_data_index])
        marked_names = [cell.strip() for cell in marked_header.cells[1:]]
        return TableLayout(
            profile, marked_names, preamble, [row for row in preamble if row is not marked_header]
        )
    start, heading = (
        _find_heading(rows[:first_data_index], profile)
        if header is not False
        else (first_data_index, [])
    )
    if not heading:  # Drop titles, but keep malformed data rows.
        kept = takewhile(
            lambda row: not _is_title(row.cells, profile), reversed(rows[:first_data_index])
        )
        start = min(first_data_index - len(list(kept)), len(rows) - 1)
        if header or (header is None and _is_first_row_header(rows[start].cells, profile)):
            heading = [rows[start]]
            start += 1
    data_indices = [
        i
        for i, row in enumerate(rows[:start])
        if profile.count_matches(row.cells[:1])[0] and row.cells[1:]
    ]
    # The preamble contains another table. Keep its rows, so that they raise an error.
    if len(data_indices) >= _MIN_TABLE_ROWS:
        start = data_indices[0]
        heading = []
    names, header_rows = _select_column_names(heading, profile) if heading else (None, [])
    return TableLayout(
        profile, names, list(rows[:start]), [row for row in rows[:start] if row not in header_rows]
    )


def _find_marked_header(preamble: Sequence[TextRecord], profile: RowProfile) -> TextRecord | None:
    """Find a header prefixed by a marker such as #fields, in the marked lines above the data."""
    marked_rows = list(takewhile(lambda row: row.cells[0][:1] in "#%!;/", reversed(preamble)))
    candidates = [
        row
        for row in reversed(marked_rows)
        if len(row.cells) == profile.width + 1
        and _HEADER_MARKER_PATTERN.fullmatch(row.cells[0].strip())
        and all(cell.strip() and not is_number_text(cell) for cell in row.cells)
    ]
    return max(
        candidates, key=lambda row: bool(_NAMES_MARKER_PATTERN.search(row.cells[0])), default=None
    )


def _find_first_data_row(rows: Sequence[TextRecord], profile: RowProfile) -> int:
    """Return the index of the first data row.

    A few matching rows are skipped as a summary only if a new heading follows them, either after a
    blank line or as the file's first heading.
    """
    matches = (i for i, row in enumerate(rows) if profile.is_typical(row.cells))
    typical_indices = list(islice(matches, 2 * _MIN_TABLE_ROWS))
    for i, j in pairwise(typical_indices[: (len(typical_indices) + 1) // 2]):
        blank_separators = [
            following.line > previous.last_line + 1
            for previous, following in pairwise(rows[i : j + 2])
        ]
        earlier_rows = [row.cells for row in rows[:i]]
        new_heading = _find_heading(
            [row for row in rows[i + 1 : j] if row.cells not in earlier_rows], profile
        )[1]
        if new_heading and any(blank_separators[:-1]) and not blank_separators[-1]:
            return j
        if (
            new_heading
            and len(profile.find_unexpected_text(new_heading[0].cells)) > 1
            and not _find_heading(rows[:i], profile)[1]
        ):
            return j
    if typical_indices:
        return typical_indices[0]
    if profile.typical_shapes:
        return len(rows)
    return next((i for i, row in enumerate(rows) if profile.has_compatible_width(row.cells)), 0)


def _find_heading(
    preamble: Sequence[TextRecord], profile: RowProfile
) -> tuple[int, list[TextRecord]]:
    """Return the end index of the heading, and the candidate header rows of its last block."""
    indices: list[int] = []
    for i in reversed(range(len(preamble))):
        is_heading = profile.is_heading(preamble[i].cells)
        if indices and (not is_heading or preamble[i + 1].line > preamble[i].last_line + 1):
            break
        if is_heading and _could_be_header(preamble[i].cells, profile):
            indices.append(i)
    if not indices:
        return len(preamble), []
    end = (
        next((i for i in indices if _continues_heading(preamble[i].cells, profile)), indices[-1])
        + 1
    )
    end += len(list(takewhile(lambda row: _continues_heading(row.cells, profile), preamble[end:])))
    return end, [preamble[i] for i in reversed(indices) if i < end]


def _continues_heading(cells: list[str], profile: RowProfile) -> bool:
    """Return whether a row below the header belongs to it, as units do, rather than to the data."""
    n_matches, n_mismatches = profile.count_matches(cells)
    words = profile.find_unexpected_text(cells)
    is_single_stray_word = (
        n_mismatches == 1 and profile.has_compatible_width(cells) and not _looks_like_units(cells)
    )
    return _is_comment(cells) or (
        bool(words)
        and n_mismatches >= _UNITS_MISMATCH_RATIO * n_matches
        and not is_single_stray_word
    )


def _looks_like_units(cells: list[str]) -> bool:
    """Return whether the row starts with an empty cell or ends in a token that is not a word."""
    return not (cells[0] and re.fullmatch(r"[\w ]{4,}", cells[-1].strip()))


def _could_be_header(cells: list[str], profile: RowProfile) -> bool:
    """Return whether a heading row is as wide as the table, and is not a title or metadata."""
    if _is_comment(cells):  # NumPy writes the header as a comment, and # may itself be a name.
        is_metadata = any(re.search("[:=]$" if cells[0] == "#" else "[:=]", cell) for cell in cells)
        return not is_metadata and profile.width in (len(cells), len(cells) - (cells[0] == "#"))
    filled = [cell for cell in cells if cell.strip()]
    used_columns = profile.used_columns
    has_table_width = (
        len(cells) >= max(used_columns, default=0)
        and not "".join(cells[profile.width + 1 :]).strip()
    )
    has_enough_names = (
        len(filled) > 1
        or len(used_columns) < 2
        or (len(used_columns) == 2 and cells[-1:] == filled)
    )
    return (
        has_table_width
        and has_enough_names
        and not any(
            map(is_number_text, cells[:1] if profile.has_compatible_width(cells) else cells)
        )
    )


def _is_title(cells: list[str], profile: RowProfile) -> bool:
    is_sparse = sum(bool(cell.strip()) for cell in cells) <= profile.width / 2
    has_text = len(profile.find_unexpected_text(cells)) > 1 or (
        is_sparse and profile.count_matches(cells[:1])[1] > 0
    )
    return has_text or _is_comment(cells) or not profile.has_compatible_width(cells)


def _select_column_names(
    heading: list[TextRecord], profile: RowProfile
) -> tuple[list[str], list[TextRecord]]:
    """Return the column names and the rows that they come from.

    The first row that distinguishes the most columns is used. If it leaves a numeric column
    unnamed, each column takes its lowest non-empty name in `heading`.
    """

    def score_row(row: TextRecord) -> tuple[int, ...]:
        cells = [cell.strip() for cell in row.cells if cell.strip()]
        is_metadata = re.search("^#.|[:=]$", cells[0]) or (
            cells[0] == "#" and len(cells) > profile.width
        )
        n_distinct = min(len(list(groupby(cells))), len(profile.used_columns))
        # In a two-column table, metadata such as Device,PX-200 is as wide as the header, so prefer
        # the lowest row.
        line_preference = row.line * (profile.width == 2 and not _looks_like_units(row.cells))
        return not is_metadata, not any(map(is_number_text, cells)), n_distinct, line_preference

    best = max(heading, key=score_row)
    names = _align_names(best.cells, profile)
    if len(names) != profile.width or all(names[i] for i in profile.numeric_columns if i):
        return names, [best]
    columns = zip(*(_align_names(row.cells, profile) for row in reversed(heading)), strict=False)
    return [next(filter(None, column), "") for column in columns], heading


def _align_names(cells: list[str], profile: RowProfile) -> list[str]:
    """Return one name per column, or the names unaligned if their count cannot be reconciled."""
    names = [cell.strip().strip('"').strip() for cell in cells]
    width = profile.width
    if names[0] == "#" and len(names) > width:
        del names[0]
    else:
        names[0] = names[0].removeprefix("# ")
    last_used_index = max(profile.used_columns, default=0)
    # One name is missing: a date and a time share a name, or R's row names have none.
    if not any(names[last_used_index:]):
        time_columns = [
            i
            for i, typical in profile.typical_shapes.items()
            if i and typical <= _TIME_OF_DAY_SHAPES
        ]
        if time_columns and "time" not in map(str.lower, names):
            names.insert(time_columns[0], "")
        elif len(names) == last_used_index:
            if any(re.fullmatch(r"\s*-?[0-9]+[.][0-9]+\s*", row[0]) for row in profile.body):
                return names
            names.insert(0, "")
    return names if any(names[width:]) else (names + [""] * width)[:width]


def _is_first_row_header(cells: list[str], profile: RowProfile) -> bool:
    """Return whether a first row that was not detected as a heading is a header.

    It is if it has no numbers and no data to compare with, if it has a word above a column of dates
    followed by integers, or if it is an arithmetic progression. Data can form a progression too, so
    that case requires two of three further indicators.
    """
    names = _parse_arithmetic_progression(cells)
    body = [row for row in profile.body if row != cells]
    if not body or not profile.typical_shapes:
        return not any(map(is_number_text, cells))
    if not names:
        are_integers = all(cell.strip().isdecimal() for cell in cells[1:])
        return (
            are_integers
            and 0 not in profile.numeric_columns
            and bool(profile.find_unexpected_text(cells[:1]))
        )
    has_fractional_data = all(any(re.search("[.,]", row[-i]) for row in body) for i in (1, 2))
    is_index_or_years = names[1] - names[0] == 1 and (names[0] == 0 or names[0] in _HEADER_YEARS)
    is_only_progression = (
        len(names) > 2
        and len(body) >= _MIN_TABLE_ROWS
        and not any(map(_parse_arithmetic_progression, body))
    )
    return has_fractional_data + is_index_or_years + is_only_progression >= 2


def _parse_arithmetic_progression(cells: list[str]) -> list[int]:
    """Return the integers after any leading text if they increase in equal steps, otherwise []."""
    rest = [cell.strip() for cell in dropwhile(lambda cell: not is_number_text(cell), cells)]
    if not all(cell.isdecimal() and len(cell) <= _MAX_NUMERIC_NAME_DIGITS for cell in rest):
        return []
    numbers = list(map(int, rest))
    steps = {b - a for a, b in pairwise(numbers)}
    return numbers if len(steps) == 1 and min(steps) > 0 else []

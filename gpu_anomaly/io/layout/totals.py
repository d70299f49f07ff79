"""Detection of total rows by their arithmetic, so labels may be in any language or absent."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.io.layout.detection import NUMERIC_SHAPE, RowProfile, get_cell_shape
from gpu_anomaly.io.source import SourceBatch
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector

_TOTAL_LABEL_PATTERN = r"(?i)\b((sub)?totals?|sum)\b|summe\b"
_TOTAL_LABEL_COLUMNS = 3  # The leading text columns, which are searched for the label.
# The last numeric columns. Every row is tested, so more would slow reading.
_MAX_SUBTOTAL_COLUMNS = 8
_MAX_TOTAL_COLUMNS = 20  # Only the last rows are tested, so more columns are affordable.
_MAX_SUMMARY_ROWS = 4  # Below a table: a total, and rows such as mean, minimum and maximum.
_MIN_SUMMED_ROWS = 3
_CONCLUSIVE_SUMMED_ROWS = 6  # An exact sum of this many rows is conclusive even in a single column.
_MAX_SUBTOTAL_GROUPS = 200  # Subtotal groups that one higher-level total may span.
# With more "Total" rows that are not sums, the label is an ordinary value.
_MAX_MISMATCHED_TOTALS = 20
_MAX_COINCIDENTAL_SUM = 99  # An integer up to this value often equals a sum by chance.
_EXACT_SUM_RTOL = 1e-12  # Floating-point error of a sum.
# Error of a difference of running sums, relative to the summed magnitudes.
_RUNNING_SUM_RTOL = 1e-14
_ROUNDED_SUM_RTOL = 1e-3  # Error of a sum whose terms are displayed rounded.
_ROUNDED_MEAN_RTOL = 1e-2  # A mean is displayed with even fewer digits.
_MIN_SUM_FRACTION = 0.99  # A total reaches this fraction of the sum, however it was rounded.
# Mismatching columns tolerated per matching column in a labelled or atypical row.
_MISMATCHES_PER_MATCH = 3

_SUMS, _MAGNITUDES, _COUNTS = range(3)
"""Indices of the per-column accumulators: sum, sum of absolute values, and value count."""


class _TotalCandidate(NamedTuple):
    """A row that may be a total."""

    position: int
    values: np.ndarray
    terms: np.ndarray
    """Shape (3, n_columns). The row's contribution to the sums, magnitudes and counts."""
    is_labelled: bool
    is_undated: bool
    """Whether the row lacks the date that other rows have."""


class _SubtotalSearch:
    """Scans a table for subtotals, keeping running sums of the rows that are not totals."""

    def __init__(self, profile: RowProfile, decimal: str | None) -> None:
        self.decimal = decimal
        self.columns = profile.numeric_columns[-_MAX_SUBTOTAL_COLUMNS:]
        self.text_columns = [i for i in profile.used_columns if i not in profile.numeric_columns]
        self.date_columns = [i for i in self.text_columns if i in profile.digit_columns]
        self.running_sums = np.zeros((3, len(self.columns)))
        self.group_starts = deque([self.running_sums], _MAX_SUBTOTAL_GROUPS)
        """Snapshots of the running sums at each total."""
        self.recent_magnitudes = np.zeros((_CONCLUSIVE_SUMMED_ROWS, len(self.columns)))
        """Absolute values of the rows that precede the current batch."""
        self.first_row: _TotalCandidate | None = None
        self.total_positions: list[int] = []
        self.n_mismatched = 0

    @property
    def should_abort(self) -> bool:
        return self.n_mismatched > len(self.total_positions) + _MAX_MISMATCHED_TOTALS

    def process_batch(self, batch: SourceBatch) -> None:
        values = _parse_numeric_columns(batch.cells, self.columns, self.decimal)
        filled = np.nan_to_num(values)
        terms = np.stack([filled, np.abs(filled), ~np.isnan(values)], axis=1)
        is_labelled = _match_any_column(
            batch.cells, {0, *self.text_columns[:_TOTAL_LABEL_COLUMNS]}, _TOTAL_LABEL_PATTERN
        )
        has_date = _match_any_column(batch.cells, self.date_columns, "[0-9]")
        is_undated = ~has_date & bool(self.date_columns)

        def get_candidate(i: int) -> _TotalCandidate:
            return _TotalCandidate(
                int(batch.positions[i]), values[i], terms[i], is_labelled[i], is_undated[i]
            )

        self.first_row = self.first_row or get_candidate(0)
        next_index = 0
        for i in np.flatnonzero(is_labelled | self._find_large_rows(terms, is_undated)).tolist():
            self.running_sums = self.running_sums + terms[next_index:i].sum(axis=0)
            next_index = i + 1 if self._accept_if_total(get_candidate(i)) else i
            if self.should_abort:
                return
        self.running_sums = self.running_sums + terms[next_index:].sum(axis=0)

    def _find_large_rows(self, terms: np.ndarray, is_undated: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that are about as large as the sum of the preceding rows."""
        batch_magnitudes = terms[:, _MAGNITUDES]
        magnitudes = np.concatenate([self.recent_magnitudes, batch_magnitudes])
        self.recent_magnitudes = magnitudes[-_CONCLUSIVE_SUMMED_ROWS:]
        lagged = [
            magnitudes[_CONCLUSIVE_SUMMED_ROWS - lag : -lag]
            for lag in range(1, _CONCLUSIVE_SUMMED_ROWS + 1)
        ]

        def count_columns_reaching(n_rows: int) -> np.ndarray:
            return np.sum(batch_magnitudes > _MIN_SUM_FRACTION * sum(lagged[:n_rows]), axis=1)

        half_of_columns = np.maximum(terms[:, _COUNTS].sum(axis=1) / 2, 1)
        required_columns = np.where(is_undated, 1, np.maximum(half_of_columns, 2))
        may_sum_few = count_columns_reaching(_MIN_SUMMED_ROWS) >= required_columns
        may_sum_many = count_columns_reaching(_CONCLUSIVE_SUMMED_ROWS) >= half_of_columns
        return may_sum_few | may_sum_many

    def _accept_if_total(self, row: _TotalCandidate) -> bool:
        """Record `row` if it is a total, and return whether it is.

        An unlabelled row may sum only the rows since the start of the table or since the last
        total.
        """
        starts = self.group_starts if row.is_labelled else [self.group_starts[-1]]
        groups = self.running_sums - np.array([0 * self.running_sums, *starts])
        if self.matches_any_sum(row, groups):
            self.total_positions.append(row.position)
            self.group_starts.append(self.running_sums)
            return True
        if row.is_labelled:  # This row is not a sum, but it may start the next group.
            self.group_starts.append(self.running_sums + row.terms)
            self.n_mismatched += 1
        return False

    def matches_any_sum(self, row: _TotalCandidate, groups: np.ndarray) -> bool:
        """Return whether `row` sums any of `groups`, of shape (n_groups, 3, n_columns)."""
        sums, magnitudes, counts = groups.transpose(1, 0, 2)
        values = row.values
        tolerance = (_ROUNDED_SUM_RTOL if row.is_labelled else _EXACT_SUM_RTOL) * np.abs(values)
        is_equal = (
            np.abs(values - sums) <= tolerance + _RUNNING_SUM_RTOL * self.running_sums[_MAGNITUDES]
        )
        is_mean = np.abs(values * counts - sums) <= _ROUNDED_MEAN_RTOL * np.abs(sums)
        n_mismatches = np.sum(~(is_equal | is_mean | (values == counts) | np.isnan(values)), axis=1)
        is_distinctive = (np.abs(values) > _MAX_COINCIDENTAL_SUM) | (values % 1 > 0)
        if row.is_labelled:
            if self.date_columns and not row.is_undated:
                # The label may be part of a name, so a small integer outweighs no mismatch.
                is_equal &= is_distinctive | (n_mismatches == 0)[:, None]
            n_matches = np.sum(is_equal & (values != 0), axis=1)
            return bool(np.any(n_matches > n_mismatches / _MISMATCHES_PER_MATCH))
        # In a long table, some row equals by chance a sum of few rows or of values that cancel.
        is_significant = (counts >= _MIN_SUMMED_ROWS) & (np.abs(values) > magnitudes / 2)
        is_significant &= is_distinctive
        n_matches = np.sum(is_equal & is_significant, axis=1)
        # A row with a date is data, unless two columns match.
        is_one_match_enough = row.is_undated | (
            (counts.max(axis=1) >= _CONCLUSIVE_SUMMED_ROWS) & (not self.date_columns)
        )
        return bool(np.any(n_matches - 2 * n_mismatches >= np.where(is_one_match_enough, 1, 2)))


@np.errstate(all="ignore")
def find_subtotals(
    batches: Iterable[SourceBatch], profile: RowProfile, is_whole_table: bool, decimal: str | None
) -> list[int]:
    """Return the positions of subtotal rows, and of a first row that sums all the others.

    If `is_whole_table` is False, a first row is included if it is large enough to be that sum.
    """
    search = _SubtotalSearch(profile, decimal)
    last_positions: deque[int] = deque(maxlen=_MAX_SUMMARY_ROWS)
    for batch in batches:
        search.process_batch(batch)
        last_positions.extend(batch.positions[-_MAX_SUMMARY_ROWS:])
        if search.should_abort:
            return []
    positions = search.total_positions
    if search.n_mismatched > len(positions):  # "Total" is an ordinary value.
        positions = []
    if (first_row := search.first_row) is not None:
        remaining_sums = search.running_sums - first_row.terms
        may_sum_more = (
            not is_whole_table
            and (first_row.terms[_MAGNITUDES] > remaining_sums[_MAGNITUDES] / 2).any()
        )
        if may_sum_more or search.matches_any_sum(first_row, remaining_sums[None]):
            return [first_row.position, *positions]
    if positions and positions[0] in last_positions:  # Left to `count_trailing_totals`.
        return []
    return positions


@np.errstate(all="ignore")
def count_trailing_totals(
    last_batch: pa.RecordBatch,
    rows: list[list[str]],
    read_all: Callable[[], Iterable[pa.RecordBatch]] | None,
    profile: RowProfile,
    decimal: str | None,
) -> int:
    """Return how many of the final `rows` of `last_batch` are totals or accompany one.

    `read_all` reads all batches of the table again. It is None if `last_batch` is the only one.
    """
    atypical = _find_atypical_rows(rows[-_MAX_SUMMARY_ROWS:], profile)
    # A total can be followed by rows such as a mean.
    max_count = max(1, [*reversed(atypical), False].index(False))
    columns = [
        i
        for i in profile.numeric_columns
        if any(get_cell_shape(row[i]) == NUMERIC_SHAPE for row in rows[-max_count:])
    ]
    columns = columns[:_MAX_TOTAL_COLUMNS]
    if not columns:
        return 0
    values = _parse_numeric_columns(last_batch, columns, decimal)
    magnitudes = np.abs(np.nan_to_num(values))
    is_candidate = (
        atypical[-1] or (magnitudes[-1] > 2 * magnitudes[:-1].max(axis=0, initial=0)).any()
    )
    if read_all and not is_candidate:
        return 0  # A second pass is not justified.
    value_batches = (
        (_parse_numeric_columns(cells, columns, decimal) for cells in read_all())
        if read_all
        else [values]
    )
    total, n_values = np.sum(
        [
            (np.nansum(batch_values, axis=0), np.isfinite(batch_values).sum(axis=0))
            for batch_values in value_batches
        ],
        axis=0,
    )
    for count in range(1, min(max_count, len(values) - 2) + 1):
        tail = values[-count:]
        preceding = magnitudes[:-count]
        sums = total - np.nansum(tail, axis=0)
        means = sums / (n_values - np.isfinite(tail).sum(axis=0))
        tolerance = np.where((preceding % 1).any(axis=0), _ROUNDED_SUM_RTOL, _EXACT_SUM_RTOL)
        has_enough_rows = (np.count_nonzero(preceding, axis=0) >= _MIN_SUMMED_ROWS) | bool(read_all)
        for cells, row, is_atypical in zip(rows[-count:], tail, atypical[-count:], strict=True):
            is_equal = np.isclose(row, sums, tolerance, 0)
            is_significant = (
                np.abs(row) > np.minimum(preceding.max(axis=0), _MAX_COINCIDENTAL_SUM)
            ) | (row % 1 > 0)
            n_matches = np.sum(is_equal & has_enough_rows & is_significant)
            is_other_statistic = (
                np.isclose(row, means, _ROUNDED_MEAN_RTOL, 0)
                | (row == n_values - count)
                | np.isnan(row)
            )
            n_mismatches = np.sum(~(is_equal | is_other_statistic))
            has_typical_text = any(
                get_cell_shape(cells[i]) in shapes - {NUMERIC_SHAPE}
                for i, shapes in profile.typical_shapes.items()
            )
            if n_matches > (
                n_mismatches / _MISMATCHES_PER_MATCH
                if is_atypical
                else max(n_mismatches, has_typical_text)
            ):
                return count
    return 0


def _find_atypical_rows(rows: Sequence[list[str]], profile: RowProfile) -> list[bool]:
    """Return whether each row has text or a missing value where the data rows have none.

    A row with a date is never atypical: a payment that settles an account equals the sum of the
    earlier rows, but is data.
    """
    body = profile.body[1:-_MAX_SUMMARY_ROWS]
    complete_columns = [i for i in profile.used_columns if all(cells[i].strip() for cells in body)]
    date_columns = [i for i in profile.digit_columns if i not in profile.numeric_columns]

    def is_atypical(cells: list[str]) -> bool:
        if any(get_cell_shape(cells[i]) in profile.typical_shapes[i] for i in date_columns):
            return False
        _, n_mismatches = profile.count_matches(cells)
        return n_mismatches > 0 or not all(cells[i].strip() for i in complete_columns)

    return list(map(is_atypical, rows))


def _parse_numeric_columns(
    cells: pa.RecordBatch, columns: list[int], decimal: str | None
) -> np.ndarray:
    """Return an array of shape (n_rows, n_columns), with NaN for non-finite or text cells."""
    notations = NumberFormatDetector(cells.select(columns), ValueError, decimal=decimal)
    values = np.array([notations.parse(name).values for name in notations.batch.schema.names]).T
    return np.where(np.isinf(values), np.nan, values)


def _match_any_column(cells: pa.RecordBatch, columns: Iterable[int], pattern: str) -> np.ndarray:
    """Return a mask of the rows that match `pattern` in any of `columns`."""
    masks = [pc.match_substring_regex(cells.column(i), pattern) for i in columns]
    return np.any([np.zeros(len(cells), bool), *(mask.to_numpy(False) for mask in masks)], axis=0)

"""Profile a table in one mergeable pass, and derive the statistics of each column.

The result is independent of the partitioning.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.inference.column_names import is_category_code_name
from gpu_anomaly.inference.datetimes import infer_time_format
from gpu_anomaly.inference.sentinels import mask_sentinels
from gpu_anomaly.preprocessing.arrow_types import is_numeric_type, is_string_type
from gpu_anomaly.preprocessing.categories import (
    MISSING_LEVEL,
    count_level_occurrences,
    factorize_levels,
    is_missing_token,
)
from gpu_anomaly.preprocessing.frames import ArrowBatch, RawBatch, get_header
from gpu_anomaly.preprocessing.missing_tokens import MISSING_TOKENS
from gpu_anomaly.preprocessing.number_parsing import (
    NumberFormat,
    NumberFormatDetector,
    ParsedNumbers,
    is_number_text,
    parse_sentinels,
)
from gpu_anomaly.stats.sampling import compute_index_keys
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.formatting import format_list

MAX_GROUPS = 10_000

_PROFILE_SAMPLE_ROWS = 20_000
_PROFILE_SAMPLE_CELLS = 2**21
# Above this row count, the sample size grows with the square root of the row count.
_SAMPLE_GROWTH_MIN_ROWS = 2_000_000
_MAX_SAMPLE_GROWTH_FACTOR = 16
# Maximum number of distinct text values that are counted exactly. Beyond it, the sample is used.
_MAX_COUNTED_LEVELS = 2000
# The same limit for numbers: a few categories, plus missing values and sentinels.
_MAX_COUNTED_NUMBERS = 16

ValueCounts = Counter[str] | None

MAX_ENCODED_LEVELS = 32
"""Maximum number of levels of a category that get their own one-hot feature."""
LOW_CARDINALITY = 12
"""A numeric column with at most this many distinct values may be categorical."""
MIN_MISSING_LEVEL_FRACTION = 0.05
"""In a category, missing values at least this frequent are treated as a level."""

# A low-cardinality column with a larger fraction of non-numeric cells is categorical.
_MAX_NON_NUMERIC_FRACTION = 0.01
_MAX_ACRONYM_LENGTH = 5  # as in LATAM


@dataclass(frozen=True)
class TableProfile:
    """Row counts, value counts and a random sample of a table."""

    n_rows: int
    n_normal: int
    sample_size: int
    priorities: np.ndarray
    """The pseudo-random priority of each sample row, derived from its index in the table."""
    sample: ArrowBatch
    """The `sample_size` normal rows and anomalies with the lowest priorities, in row order.

    The sample of a very large table is larger, so that some key values still occur twice."""
    value_counts: dict[str, ValueCounts]
    """Value counts of each column over all normal rows. None for a high-cardinality column."""
    group_counts: Counter[tuple[str, ...]]
    """The normal row count of each group, keyed by its level in each column of `by`."""
    by: tuple[str, ...]

    def merge(self, other: "TableProfile") -> "TableProfile":
        left, right = self.sample, other.sample
        tables = map(pa.table, (left.record_batch, right.record_batch))
        table = pa.concat_tables(tables, promote_options="permissive")
        arrays = [column.combine_chunks() for column in table.columns]
        cells = pa.record_batch(arrays, schema=table.schema)
        anomalous = None
        if left.anomaly_mask is not None:
            anomalous = np.append(left.anomaly_mask, right.anomaly_mask)  # type: ignore[arg-type]
        combined = ArrowBatch(
            cells, np.append(left.positions, right.positions), left.error_factory, anomalous
        )
        n_rows = self.n_rows + other.n_rows
        priorities, sample = _sample_by_priority(
            np.append(self.priorities, other.priorities), combined, self.sample_size, n_rows
        )
        counts = {
            name: _limit_value_counts(
                left_counts + right_counts, _get_cardinality_limit(name, cells.column(name).type)
            )
            if left_counts is not None and (right_counts := other.value_counts[name]) is not None
            else None
            for name, left_counts in self.value_counts.items()
        }
        groups = _check_group_limit(self.group_counts + other.group_counts, self.by)
        n_normal = self.n_normal + other.n_normal
        return TableProfile(
            n_rows, n_normal, self.sample_size, priorities, sample, counts, groups, self.by
        )


def profile_table(
    dataset: PartitionedDataset[Any],
    names: Collection[str],
    missing: tuple[str, ...] = (),
    by: tuple[str, ...] = (),
    sample_size: int | None = None,
    all_normal: bool = False,
) -> TableProfile:
    """Profile the columns `names` of `dataset`.

    With `all_normal`, every row is counted as normal, but the sample keeps its labels.
    """
    sample_size = sample_size or min(
        _PROFILE_SAMPLE_ROWS, max(_PROFILE_SAMPLE_CELLS // max(len(names), 1), 1000)
    )
    profile_partition = partial(
        _profile_partition, list(names), missing, by, sample_size, all_normal
    )
    profile = dataset.with_row_offsets().reduce(profile_partition, TableProfile.merge)
    if not profile.n_rows:
        raise ValueError(f"Cannot fit: {get_header(dataset).source_name} has no rows.")
    return profile


def _profile_partition(
    names: list[str],
    missing: tuple[str, ...],
    by: tuple[str, ...],
    sample_size: int,
    all_normal: bool,
    batch: RawBatch,
) -> TableProfile:
    n_rows = len(batch.positions)
    priorities, sample = _sample_by_priority(
        compute_index_keys(batch.start or 0, n_rows), batch, sample_size, n_rows, names
    )
    normal_mask = None if all_normal or batch.anomaly_mask is None else ~batch.anomaly_mask
    normal_sample = sample.record_batch
    if normal_mask is not None:
        normal_sample = normal_sample.filter(~sample.anomaly_mask)  # type: ignore[operator]

    def count_values(name: str) -> ValueCounts:
        limit = _get_cardinality_limit(name, normal_sample.column(name).type)
        if name in by or _exceeds_cardinality_limit(normal_sample.column(name), limit):
            return None
        levels, indices = batch.factorize_column(name, missing)
        indices = indices if normal_mask is None else indices[batch.device.put(normal_mask)]
        return _limit_value_counts(count_level_occurrences(levels, indices), limit)

    with batch.device.activate():
        counts = dict(zip(names, batch.map_columns(count_values, names), strict=True))
        groups = _count_rows_by_group(batch, by, missing, normal_mask)
    n_normal = n_rows if normal_mask is None else int(normal_mask.sum())
    return TableProfile(n_rows, n_normal, sample_size, priorities, sample, counts, groups, by)


def _count_rows_by_group(
    batch: RawBatch, by: tuple[str, ...], missing: tuple[str, ...], normal_mask: np.ndarray | None
) -> Counter[tuple[str, ...]]:
    groups: Counter[tuple[str, ...]] = Counter()
    if by:
        column_levels, indices = zip(
            *(batch.factorize_column(name, missing) for name in by), strict=True
        )
        table = pa.table(list(map(to_host, indices)), names=list(map(str, range(len(by)))))
        table = table if normal_mask is None else table.filter(normal_mask)
        grouped = table.group_by(table.column_names, use_threads=False)
        for row in grouped.aggregate([([], "count_all")]).to_pylist():
            group = tuple(levels[row[str(index)]] for index, levels in enumerate(column_levels))
            if MISSING_LEVEL not in group:
                groups[group] += row["count_all"]
    return _check_group_limit(groups, by)


def _check_group_limit(
    groups: Counter[tuple[str, ...]], by: tuple[str, ...]
) -> Counter[tuple[str, ...]]:
    if len(groups) > MAX_GROUPS:
        raise ValueError(
            f"by= supports up to {MAX_GROUPS:,} groups, "
            f"got at least {len(groups):,} in {format_list(by)}."
        )
    return groups


def _get_cardinality_limit(name: str, data_type: pa.DataType) -> int:
    if (
        is_string_type(data_type)
        or pa.types.is_dictionary(data_type)
        or (is_numeric_type(data_type) and is_category_code_name(name))
    ):
        return _MAX_COUNTED_LEVELS
    return _MAX_COUNTED_NUMBERS if is_numeric_type(data_type) else 0


def _exceeds_cardinality_limit(cells: pa.Array, limit: int) -> bool:
    """Reject most high-cardinality columns from a few cells, before any conversion to levels."""
    if limit == _MAX_COUNTED_LEVELS and is_string_type(cells.type):
        # Numbers that are stored as text have the limit for numbers.
        first_values = set(cells[: 4 * _MAX_COUNTED_NUMBERS].to_pylist()) - {None}
        is_high_cardinality = len(first_values) > 2 * _MAX_COUNTED_NUMBERS
        if is_high_cardinality and all(map(is_number_text, first_values - MISSING_TOKENS)):
            return True
    return not limit or any(
        len(pc.unique(subset)) > 2 * limit for subset in (cells[: 4 * limit], cells)
    )


def _limit_value_counts(counts: Counter[str], limit: int) -> ValueCounts:
    return counts if len(counts) <= limit else None


def _sample_by_priority(
    priorities: np.ndarray,
    batch: RawBatch,
    sample_size: int,
    n_rows: int,
    names: Sequence[str] = (),
) -> tuple[np.ndarray, ArrowBatch]:
    """Return the priorities and rows of a bottom-k sample of each class.

    `n_rows` is the number of table rows that `batch` represents.
    """
    anomalous = (
        np.zeros(len(priorities), bool) if batch.anomaly_mask is None else batch.anomaly_mask
    )
    class_samples = [
        indices
        if len(indices) <= sample_size
        else indices[np.argpartition(priorities[indices], sample_size)[:sample_size]]
        for indices in (np.flatnonzero(anomalous), np.flatnonzero(~anomalous))
    ]
    # The rate only decreases as partitions merge, so no row of the final sample is dropped early.
    sampling_rate = sample_size * min(
        1 / np.sqrt(_SAMPLE_GROWTH_MIN_ROWS * max(n_rows, 1)),
        _MAX_SAMPLE_GROWTH_FACTOR / max(n_rows, 1),
    )
    is_selected = priorities < sampling_rate
    is_selected[np.concatenate(class_samples)] = True
    selected = np.flatnonzero(is_selected)
    return priorities[selected], batch.take(selected, *names)


@dataclass(frozen=True)
class ColumnProfile:
    """One column of a `TableProfile`. Arrays have one element per sample row, unless stated."""

    name: str
    sample: ArrowBatch
    number_formats: NumberFormatDetector
    normal_mask: np.ndarray
    """True for the sample rows that are used for fitting."""
    exact_counts: Counter[str] | None
    """Value counts over all normal rows of the table. None for a high-cardinality column."""

    @cached_property
    def cells(self) -> pa.Array:
        return self.sample.record_batch.column(self.name)

    @cached_property
    def counts(self) -> Counter[str]:
        """`exact_counts` if available, else the value counts of the sample's normal rows."""
        if self.exact_counts:
            return self.exact_counts
        levels, indices = factorize_levels(
            self.cells.filter(self.normal_mask), self.number_formats.missing
        )
        return _merge_missing_levels(count_level_occurrences(levels, indices))

    @cached_property
    def n_singletons(self) -> int:
        """Number of values that occur once: an estimate of the unseen values in as many rows."""
        return sum(count == 1 for count in self.counts.values())

    @property
    def n_distinct(self) -> float:
        """Number of distinct non-missing values, or infinity if there are too many to count."""
        return (
            np.inf if self.exact_counts is None else len(self.exact_counts.keys() - {MISSING_LEVEL})
        )

    @cached_property
    def time_format(self) -> str | None:
        """The result of `infer_time_format`: None unless the column holds dates or times."""
        return infer_time_format(self.name, self.cells)

    @cached_property
    def number_format(self) -> NumberFormat:
        return self.number_formats.infer_format(self.name)

    @cached_property
    def parsed(self) -> ParsedNumbers:
        missing = self.number_formats.missing
        values, invalid_offsets = self.number_format.parse(self.cells, missing)
        return ParsedNumbers(mask_sentinels(values, parse_sentinels(missing)), invalid_offsets)

    @cached_property
    def numbers(self) -> np.ndarray:
        """The values as float64, with NaN for missing, non-numeric and infinite cells."""
        values = self.parsed.values
        return np.where(np.isinf(values), np.nan, values)

    @cached_property
    def finite_values(self) -> np.ndarray:
        """`numbers` without NaN, in row order. Empty for a non-numeric column."""
        return self.numbers[~np.isnan(self.numbers)] if self.is_numeric else np.empty(0)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers.

        An isolated non-numeric cell does not make it categorical, but a recurring "4+" among a few
        distinct counts does.
        """
        if not is_string_type(self.cells.type):
            return is_numeric_type(self.cells.type)
        values, invalid_offsets = self.parsed
        n_invalid = len(invalid_offsets)
        max_invalid = max(1, _MAX_NON_NUMERIC_FRACTION * len(values))
        if self.n_distinct <= MAX_ENCODED_LEVELS and n_invalid > max_invalid:
            return False
        n_numbers = int(np.sum(~np.isnan(values)))
        if not n_numbers:  # a column of only dashes is treated as constant text
            return not (n_invalid or self.n_distinct)
        return n_invalid <= n_numbers

    @cached_property
    def is_integer(self) -> bool:
        """Whether the column has finite values and all of them are integers."""
        values = self.finite_values
        return len(values) > 0 and bool((values == np.rint(values)).all())

    @cached_property
    def value_codes(self) -> np.ndarray:
        """An integer code per distinct value, with -1 for missing values."""
        levels, indices = factorize_levels(self.cells, self.number_formats.missing)
        code_by_level: dict[str, int] = {MISSING_LEVEL: -1}
        codes = [code_by_level.setdefault(level, len(code_by_level) - 1) for level in levels]
        return np.array(codes)[indices]

    @property
    def has_contiguous_values(self) -> bool:
        """Whether the rows of each value are contiguous, as for a batch number or a month."""
        return int(np.count_nonzero(np.diff(self.value_codes))) < len(np.unique(self.value_codes))


def build_column_profiles(
    table_profile: TableProfile, number_formats: NumberFormatDetector, all_normal: bool
) -> list[ColumnProfile]:
    """Profile each column except the group columns.

    `number_formats` must have been built from the sample of `table_profile`.
    """
    sample = table_profile.sample
    normal_mask = np.ones(len(sample.positions), bool)
    if sample.anomaly_mask is not None and not all_normal:
        normal_mask = ~sample.anomaly_mask
    return [
        ColumnProfile(
            name, sample, number_formats, normal_mask, counts and _merge_missing_levels(counts)
        )
        for name, counts in table_profile.value_counts.items()
        if name not in table_profile.by
    ]


def _merge_missing_levels(counts: Counter[str]) -> Counter[str]:
    """Merge missing-value tokens such as "null" into `MISSING_LEVEL`.

    "NA" stays a level among acronyms (EU, APAC). "None" stays a level among title-case values
    (Low, High) if it is frequent.
    """
    values = [level for level in counts if not is_missing_token(level)]
    is_real_level = {
        "NA": all(value.isupper() and 1 < len(value) <= _MAX_ACRONYM_LENGTH for value in values),
        "None": all(map(str.istitle, values))
        and counts["None"] >= MIN_MISSING_LEVEL_FRACTION * counts.total(),
    }
    merged: Counter[str] = Counter()
    for level, count in counts.items():
        is_missing = is_missing_token(level) and not (values and is_real_level.get(level))
        merged[MISSING_LEVEL if is_missing else level] += count
    return merged

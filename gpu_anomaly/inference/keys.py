"""Find a table's keys and calendar features, and the columns that depend on each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_anomaly.inference.association import (
    MIN_INFORMATION_GAIN,
    CategoricalTarget,
    ContinuousTarget,
    PairTarget,
    RowPairs,
    sample_row_pairs,
    subsample_per_code,
)
from gpu_anomaly.inference.calendar_features import DatetimeSample
from gpu_anomaly.inference.column_names import is_entity_name, is_measure_name
from gpu_anomaly.inference.identifiers import has_id_hint, has_sparse_support, is_roughly_uniform
from gpu_anomaly.inference.profiling import LOW_CARDINALITY, MAX_ENCODED_LEVELS, ColumnProfile
from gpu_anomaly.inference.sentinels import mask_sentinels
from gpu_anomaly.preprocessing.arrow_types import is_string_type
from gpu_anomaly.preprocessing.columns import (
    CategoricalColumn,
    ColumnSpec,
    DatetimeColumn,
    KeyColumn,
    KeyTargetLink,
    NumericColumn,
    SkippedColumn,
    TemporalColumn,
)
from gpu_anomaly.preprocessing.hashing import NO_KEY, hash_values
from gpu_anomaly.utils.formatting import format_list

# A column with more distinct values is a key, unless its most frequent values fill most rows.
_MAX_CATEGORY_CARDINALITY = 64
# Minimum fraction of a key's rows outside its `MAX_ENCODED_LEVELS` most frequent values.
_MIN_KEY_TAIL_FRACTION = 0.2
# Minimum mean number of rows in the full table that have a given row's value.
_MIN_ROWS_PER_KEY = 1.5
# Sparse integers below this magnitude can be prices or sizes.
_MIN_SPARSE_KEY_MAGNITUDE = 10_000
# Maximum number of other columns that are used to test whether an integer column is a key.
_MAX_KEY_TEST_COLUMNS = 24
# Rows per value in that test, so that no frequent value dominates it.
_KEY_TEST_ROWS_PER_VALUE = 10
# In standard errors, where each distinct value, not each row, is one observation.
_ADJACENT_VALUE_Z_THRESHOLD = 3
# Rows closer than this fraction of the table can belong to one session.
_MAX_SESSION_FRACTION = 0.005
# Each link uses memory for every key value, and a share of the false alarm rate.
_MAX_KEY_LINKS = 24


class InferredKeys(NamedTuple):
    columns: dict[str, ColumnSpec]
    links: tuple[KeyTargetLink, ...]


def infer_keys(
    profiles: Sequence[ColumnProfile],
    columns: dict[str, ColumnSpec],
    n_rows: int,
    user_selected: bool,
) -> InferredKeys:
    """Return `columns` with the key and time roles assigned, and the links of the keys.

    `n_rows` is the number of normal rows in the full table. A key or datetime column that
    predicts nothing is not used, unless the columns are `user_selected`.
    """
    candidates = [_KeyCandidate(profile, columns[profile.name], n_rows) for profile in profiles]
    candidates = [candidate for candidate in candidates if candidate.is_relevant]
    keys = [candidate for candidate in candidates if candidate.is_key(candidates, user_selected)]
    for key in keys:
        key.convert_to_key()
    predictors = [
        candidate for candidate in candidates if candidate in keys or candidate.is_wide_category
    ]
    links = _select_key_links(predictors, candidates)
    columns = dict(columns)
    for candidate in candidates:
        columns[candidate.name] = candidate.build_column(links, candidates, user_selected)
    return InferredKeys(columns, tuple(links))


class _KeyCandidate:
    """A column's values in the normal rows of the sample, with its provisional role."""

    def __init__(self, profile: ColumnProfile, column: ColumnSpec, n_rows: int) -> None:
        self.name = column.name
        self.profile = profile
        self.column = column
        self.n_rows = n_rows
        self.datetimes = (
            DatetimeSample.from_profile(profile, column)
            if isinstance(column, TemporalColumn)
            else None
        )

    @property
    def is_relevant(self) -> bool:
        """Whether the column can be a key or the target of a key."""
        if isinstance(self.column, CategoricalColumn):
            return self.column.n_features > 0
        return self._is_id or isinstance(self.column, NumericColumn) or self.datetimes is not None

    @cached_property
    def targets(self) -> dict[str, PairTarget]:
        """The quantities that a key may predict, by name: "number", "value", "hour", "weekday"."""
        if self.datetimes:
            cycles = self.datetimes.cycles
            return {cycle.name: self.datetimes.build_target(cycle) for cycle in cycles}
        if isinstance(self.column, NumericColumn):
            numbers = mask_sentinels(self.profile.numbers, self.column.sentinels)
            return {"number": ContinuousTarget.from_numbers(numbers[self.profile.normal_mask])}
        if self.column.role == "skipped":
            return {}
        return {"value": CategoricalTarget(self.value_ranks)}

    @cached_property
    def value_ranks(self) -> np.ndarray:
        """The dense rank of each row's value, with -1 for missing values."""
        profile = self.profile
        if isinstance(self.column, NumericColumn):
            values = profile.numbers
            is_missing = np.isnan(values)
        else:
            values = hash_values(profile.cells, True, profile.number_formats.missing)
            is_missing = values == NO_KEY
        ranks = np.unique(values[profile.normal_mask], return_inverse=True)[1]
        return np.where(is_missing[profile.normal_mask], -1, ranks)

    @cached_property
    def pairs(self) -> RowPairs:
        """Pairs of rows with equal values; for a category, only values without their own feature.

        Rows of one session are similar regardless of the key, so nearby rows are not paired,
        unless most pairs are nearby, as in a table that is sorted by the key.
        """
        ranks = self.value_ranks
        if self.is_wide_category:
            is_infrequent = np.bincount(ranks + 1)[ranks + 1] <= self.counts[MAX_ENCODED_LEVELS]
            ranks = np.where(is_infrequent, ranks, -1)
        pairs = sample_row_pairs(ranks)
        is_distant = np.abs(pairs.first - pairs.second) > _MAX_SESSION_FRACTION * len(ranks)
        return pairs.select(is_distant) if 2 * is_distant.sum() > len(is_distant) else pairs

    @cached_property
    def counts(self) -> np.ndarray:
        """The value counts of the sample, in descending order."""
        counts = np.bincount(self.value_ranks[self.value_ranks >= 0])
        return np.sort(counts[counts > 0])[::-1]

    @property
    def has_repeated_values(self) -> bool:
        """Whether a row's value is expected to occur in other rows of the full table."""
        counts = self.counts
        if len(counts) > _MAX_CATEGORY_CARDINALITY:  # free text also has a few frequent phrases
            counts = counts[LOW_CARDINALITY:]
        mean_matches = counts @ (counts - 1) / max(counts.sum(), 1)
        return bool(1 + mean_matches * self.n_rows / len(self.value_ranks) >= _MIN_ROWS_PER_KEY)

    @property
    def tail_fraction(self) -> float:
        """The fraction of rows whose value would get no feature of its own."""
        return float(self.counts[MAX_ENCODED_LEVELS:].sum() / self.counts.sum())

    @property
    def is_wide_category(self) -> bool:
        """Whether the column is a category with more than `MAX_ENCODED_LEVELS` values."""
        return isinstance(self.column, CategoricalColumn) and len(self.counts) > MAX_ENCODED_LEVELS

    @property
    def _is_id(self) -> bool:
        content = self.column.content if isinstance(self.column, SkippedColumn) else None
        # In a table that is sorted by customer, the customer ID resembles a row counter.
        return content in ("id", "free_text") or (content == "row_counter" and self._has_key_hint)

    @property
    def _has_key_hint(self) -> bool:
        return has_id_hint(self.profile) or is_entity_name(self.name)

    def is_key(self, candidates: Sequence["_KeyCandidate"], user_selected: bool) -> bool:
        if isinstance(self.column, NumericColumn):
            return self._is_integer_key(candidates, user_selected)
        if self.is_wide_category:
            has_long_tail = (
                len(self.counts) > _MAX_CATEGORY_CARDINALITY
                and self.tail_fraction > _MIN_KEY_TAIL_FRACTION
            )
            return self.has_repeated_values and (has_long_tail or self._has_key_hint)
        return self._is_id and self.has_repeated_values and len(self.counts) > LOW_CARDINALITY

    def _is_integer_key(self, candidates: Sequence["_KeyCandidate"], user_selected: bool) -> bool:
        """Return whether an integer column that was classified as a measurement is a key."""
        profile = self.profile
        if not profile.is_integer or profile.n_distinct <= MAX_ENCODED_LEVELS:
            return False
        values = profile.finite_values
        has_hint = self._has_key_hint
        if is_measure_name(self.name) or (user_selected and not has_hint):
            return False
        if (
            not (has_hint or is_roughly_uniform(np.unique(values)))
            or len(self.counts) <= MAX_ENCODED_LEVELS
            or not self.has_repeated_values
        ):
            return False
        is_large = np.abs(values).min() >= _MIN_SPARSE_KEY_MAGNITUDE
        is_sparse = is_large and has_sparse_support(values)
        if (has_hint or is_sparse) and is_roughly_uniform(values):
            return True
        return self._has_group_effect(candidates)

    def _has_group_effect(self, candidates: Sequence["_KeyCandidate"]) -> bool:
        """Return whether rows with equal values are similar and rows with adjacent values are not.

        For a measurement, rows with adjacent values are about as similar as rows with equal values.
        """
        others = [other for other in candidates if other is not self][:_MAX_KEY_TEST_COLUMNS]
        targets = [target for other in others for target in other.targets.values()]
        if not targets:
            return False
        ranks = subsample_per_code(self.value_ranks, _KEY_TEST_ROWS_PER_VALUE)
        equal_pairs = sample_row_pairs(ranks)
        adjacent_pairs = sample_row_pairs(ranks, step=1)
        # Duplicate rows are similar whether or not this column is a key.
        fingerprints = np.nansum([np.real(target.values) for target in targets], axis=0)
        equal_pairs = equal_pairs.drop_equal(fingerprints)
        adjacent_similarities = [target.compute_similarity(adjacent_pairs) for target in targets]
        if not self._has_key_hint:
            # Reject a slowly varying measurement, whose rows are similar within each constant run.
            run_indices = np.cumsum(np.diff(self.value_ranks, prepend=0) != 0)
            equal_pairs = equal_pairs.drop_equal(run_indices)
            threshold = _ADJACENT_VALUE_Z_THRESHOLD / np.sqrt(len(self.counts))
            if any(
                adjacent.correlation > threshold and adjacent.gain >= MIN_INFORMATION_GAIN
                for adjacent in adjacent_similarities
            ):
                return False
        equal_similarities = (target.compute_similarity(equal_pairs) for target in targets)
        return any(
            equal.gain >= MIN_INFORMATION_GAIN and equal.exceeds_double(adjacent)
            for equal, adjacent in zip(equal_similarities, adjacent_similarities, strict=True)
        )

    def convert_to_key(self) -> None:
        cells = self.profile.cells
        case_sensitive = is_string_type(cells.type) and (
            len(pc.unique(pc.utf8_lower(cells))) < len(pc.unique(cells))
        )
        self.column = KeyColumn(name=self.name, case_sensitive=case_sensitive)
        vars(self).pop("targets", None)  # the cached value depends on the role

    def build_column(
        self, links: list[KeyTargetLink], candidates: Sequence["_KeyCandidate"], user_selected: bool
    ) -> ColumnSpec:
        """Return the final column specification, given the selected `links`."""
        column = self.column
        predicted = list(dict.fromkeys(link.target for link in links if link.key == self.name))
        is_linked = bool(predicted) or any(link.target == self.name for link in links)
        why = f"key for: {format_list(predicted)}" if predicted else "predicts no other column"
        if isinstance(column, KeyColumn):
            return replace(column, why=why, has_targets=is_linked or user_selected)
        if isinstance(column, CategoricalColumn) and self.is_wide_category and is_linked:
            return replace(column, why=f"{column.why}; {why}", hashed=True)
        if not self.datetimes:
            return column
        others = (
            other
            for other in candidates
            if isinstance(other.column, NumericColumn | CategoricalColumn)
        )
        targets = (target for other in others for target in other.targets.values())
        datetime_column = self.datetimes.build_column(targets)
        if datetime_column.calendar_features or is_linked or user_selected:
            return _describe_datetime_column(datetime_column, links)
        return column


def _select_key_links(
    keys: Sequence[_KeyCandidate], candidates: Sequence[_KeyCandidate]
) -> list[KeyTargetLink]:
    """Return the significant links with the highest information gain, in column order."""
    gains = {}
    for key in keys:
        for candidate in candidates:
            if candidate is key:
                continue
            for aspect, target in candidate.targets.items():
                similarity = target.compute_similarity(key.pairs)
                if similarity.is_significant and similarity.gain >= MIN_INFORMATION_GAIN:
                    gains[KeyTargetLink(key.name, candidate.name, aspect)] = similarity.gain
    # If two keys predict each other, keep only the direction with the higher gain.
    best_links: dict[tuple[frozenset[str], str], KeyTargetLink] = {}
    for link in sorted(gains, key=gains.__getitem__, reverse=True):
        best_links.setdefault((frozenset(link[:2]), link.aspect), link)
    selected = list(best_links.values())[:_MAX_KEY_LINKS]
    return [link for link in gains if link in selected]


def _describe_datetime_column(column: DatetimeColumn, links: list[KeyTargetLink]) -> DatetimeColumn:
    """Return `column` with a `why` text that lists the cycles in use."""
    cycles = [feature.cycle for feature in column.calendar_features]
    cycles += [link.aspect for link in links if link.target == column.name]
    why = f"calendar features: {', '.join(dict.fromkeys(cycles))} (the date is not used)"
    return replace(column, why=why if cycles else "neither hour nor weekday is informative")

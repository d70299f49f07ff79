"""Decide whether each column is skipped, or encoded as a number, a category or a vector.

An identifier or a date would cause every later row to be flagged, and a label would leak.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from gpu_anomaly.inference.column_names import (
    is_category_code_name,
    is_generated_name,
    is_label_name,
    is_measure_name,
    tokenize_name,
)
from gpu_anomaly.inference.date_parts import build_date_part_columns, find_date_parts_by_name
from gpu_anomaly.inference.datetimes import is_day_first, is_time_name
from gpu_anomaly.inference.identifiers import (
    has_id_hint,
    is_id_column,
    is_monotonic_sequence,
    is_roughly_uniform,
    is_row_counter,
)
from gpu_anomaly.inference.profiling import (
    LOW_CARDINALITY,
    MAX_ENCODED_LEVELS,
    MIN_MISSING_LEVEL_FRACTION,
    ColumnProfile,
    TableProfile,
)
from gpu_anomaly.inference.sentinels import find_sentinels, mask_sentinels
from gpu_anomaly.preprocessing.arrow_types import is_numeric_type, is_string_type
from gpu_anomaly.preprocessing.categories import MISSING_LEVEL
from gpu_anomaly.preprocessing.columns import (
    CategoricalColumn,
    ColumnSpec,
    ConstantColumn,
    GroupColumn,
    NumericColumn,
    SkippedColumn,
    TemporalColumn,
    VectorColumn,
    get_vector_length,
    is_vector_type,
    read_vectors,
)
from gpu_anomaly.utils.formatting import format_list

MAX_UNSEEN_LEVEL_RATE = 0.005
"""If a larger fraction of rows is expected to have an unseen level, those are not flagged."""

_GAUSSIAN_IQR = 1.349  # in standard deviations
# Ratio of the standard deviation to its IQR-based estimate above which a tail is heavy.
_HEAVY_TAIL_STD_RATIO = 3
# Deviations are clipped at this quantile, so that a few outliers do not count as a heavy tail.
_TAIL_CLIP_QUANTILE = 0.98
# In IQR-based standard deviations. The asinh transform is nearly linear within this range.
_ASINH_SCALE_FACTOR = 10
# Relative rounding error between sums that are mathematically equal.
_CONSTANT_DETECTION_RTOL = 1e-12
# Minimum fraction of the rows (and at least 10 rows) for each integer code of a category
# whose name gives no hint.
_MIN_INTEGER_CODE_FRACTION = 0.01
# Minimum ratio of the largest to the smallest step between such codes.
_MIN_INTEGER_CODE_STEP_RATIO = 5
# Number of cells that are checked for the literals true and false.
_BOOLEAN_LITERAL_SAMPLE_SIZE = 100

_AMBIGUOUS_LABEL_TOKENS = {"class", "target", "y"}
_NORMAL_CLASS_NAMES = {
    *("normal", "benign", "ok", "good", "no", "negative", "legit", "legitimate", "genuine"),
}
# Minimum fraction of the rows in the majority class of a binary text label.
_MIN_MAJORITY_CLASS_FRACTION = 0.85
# Minimum fraction of the anomalies that columns which leak the label mark jointly.
_MIN_LEAKAGE_RECALL = 0.9
# Fewer anomalies can all share a genuine symptom.
_MIN_LEAKAGE_ANOMALIES = 10
# Maximum fraction of the normal rows that a column which leaks the label marks.
_MAX_LEAKAGE_FALSE_POSITIVE_RATE = 0.005


def build_group_columns(table_profile: TableProfile) -> dict[str, ColumnSpec]:
    """Return a `GroupColumn` for each name in `table_profile.by`."""
    groups = sorted(table_profile.group_counts)
    why = f"{len(groups):,} groups; small groups shrink to the pooled model, unseen groups use it"
    return {
        name: GroupColumn(name=name, why=why, groups=tuple(group[index] for group in groups))
        for index, name in enumerate(table_profile.by)
    }


def infer_feature_columns(
    profiles: Sequence[ColumnProfile], user_selected: bool, raw: bool, ranking: bool
) -> dict[str, ColumnSpec]:
    """Return the specification of each column that is not skipped.

    With `raw`, numbers are not transformed and categories are not one-hot encoded. A binary column
    is then only checked for unseen values, unless the columns are `user_selected`. See
    `find_sentinels` for `ranking`.
    """
    numbers = {
        profile.name: profile.numbers[profile.normal_mask]
        for profile in profiles
        if profile.is_numeric
    }
    sentinels = find_sentinels(numbers, ranking)
    # Unseen levels cause false alarms, so the columns that are likely to have them share a budget.
    n_with_singletons = sum(
        bool(profile.exact_counts and not profile.is_numeric and profile.n_singletons)
        for profile in profiles
    )
    max_unseen_rate = MAX_UNSEEN_LEVEL_RATE / max(n_with_singletons, 1)
    return {
        profile.name: _infer_feature_column(
            profile, sentinels.get(profile.name, ()), user_selected, raw, max_unseen_rate
        )
        for profile in profiles
    }


def _infer_feature_column(
    profile: ColumnProfile,
    sentinels: tuple[float, ...],
    user_selected: bool,
    raw: bool,
    max_unseen_rate: float,
) -> ColumnSpec:
    data_type = profile.cells.type
    if is_vector_type(data_type) and (length := get_vector_length(profile.cells)):
        return _build_vector_column(profile, length)
    if pa.types.is_nested(data_type) or (
        pa.types.is_temporal(data_type) and not profile.is_numeric
    ):
        raise ValueError(
            f"Column {profile.name!r} must hold numbers or categories, got type {data_type}."
        )
    if not profile.is_numeric or not profile.n_distinct:
        return _build_categorical_column(profile, raw, max_unseen_rate)
    values = set(profile.exact_counts or ()) - {
        MISSING_LEVEL,
        *(f"{value:.7g}" for value in sentinels),
    }
    if values == {"0", "1"}:
        is_categorical = not (raw and user_selected)
    else:
        is_categorical = pa.types.is_boolean(data_type) or (
            not (raw or sentinels) and _is_integer_coded_category(profile)
        )
    if is_categorical:
        return _build_categorical_column(profile, raw, max_unseen_rate)
    return _build_numeric_column(profile, sentinels, raw)


def _is_integer_coded_category(profile: ColumnProfile) -> bool:
    """Return whether integers are nominal, as port numbers are.

    Either the name indicates it, or there are a few frequent values with irregular spacing.
    """
    counts = Counter(
        {
            level: count
            for level, count in (profile.exact_counts or {}).items()
            if level != MISSING_LEVEL
        }
    )
    if len(counts) < 3 or not all(level.isdecimal() for level in counts):
        return False
    if is_category_code_name(profile.name):
        return True
    if len(counts) > LOW_CARDINALITY or is_measure_name(profile.name):
        return False
    steps = np.diff(sorted(map(float, counts)))
    all_frequent = min(counts.values()) >= max(10, _MIN_INTEGER_CODE_FRACTION * counts.total())
    return has_id_hint(profile) or bool(
        all_frequent and steps.max() > _MIN_INTEGER_CODE_STEP_RATIO * steps.min()
    )


def _build_vector_column(profile: ColumnProfile, length: int) -> ColumnSpec:
    rows = read_vectors(profile.sample, profile.name, length)[profile.normal_mask]
    rows = rows[~np.isnan(rows).any(axis=1)]
    if not len(rows):
        return SkippedColumn(name=profile.name, why="always missing")
    scale = float(np.sqrt(rows.var(axis=0).mean())) or 1.0
    why = f"vectors of length {length}, with one shared scale"
    return VectorColumn(name=profile.name, why=why, length=length, scale=scale)


def _build_categorical_column(
    profile: ColumnProfile, raw: bool, max_unseen_rate: float
) -> ColumnSpec:
    name = profile.name
    if not profile.n_distinct:
        return CategoricalColumn(
            name=name, why="always missing, so any value is flagged", levels=()
        )
    counts = profile.counts.copy()
    n_rows = counts.total()
    if counts[MISSING_LEVEL] < MIN_MISSING_LEVEL_FRACTION * n_rows:
        del counts[MISSING_LEVEL]
    levels = sorted(counts, key=lambda level: (-counts[level], level))
    n_singletons = sum(count == 1 for count in counts.values())
    allow_unseen = profile.exact_counts is None or n_singletons > max(1, max_unseen_rate * n_rows)
    if raw and allow_unseen:
        return SkippedColumn(name=name, why="categorical, but the detector accepts only numbers")
    if raw or (len(levels) == 1 and not allow_unseen):
        why = f"{len(levels):,} value(s); only unseen values are flagged"
        return CategoricalColumn(name=name, why=why, levels=(), rare_levels=tuple(levels))
    n_encoded = min(len(levels) - n_singletons * allow_unseen, MAX_ENCODED_LEVELS)
    first_cells = profile.cells[:_BOOLEAN_LITERAL_SAMPLE_SIZE].to_pylist()
    literals = {str(cell).lower() for cell in first_cells}
    why = (
        "high cardinality; unseen values count as rare"
        if allow_unseen
        else f"{len(levels):,} values"
    )
    return CategoricalColumn(
        name=name,
        why=why,
        levels=tuple(levels[:n_encoded]),
        rare_levels=() if allow_unseen else tuple(levels[n_encoded:]),
        allow_unseen=allow_unseen,
        has_boolean_literals=bool(literals & {"true", "false"}),
    )


def _build_numeric_column(
    profile: ColumnProfile, sentinels: tuple[float, ...], raw: bool
) -> ColumnSpec:
    if len(invalid_offsets := profile.parsed.invalid_offsets):
        offset = invalid_offsets[0]
        message = profile.number_format.describe_parse_error(profile.cells[offset].as_py())
        raise profile.sample.make_cell_error(offset, profile.name, message)
    values = mask_sentinels(profile.numbers, sentinels)[profile.normal_mask]
    values = values[~np.isnan(values)]
    if not len(values):
        return SkippedColumn(name=profile.name, why="almost always missing")
    has_infinity = bool(np.isinf(profile.parsed.values[profile.normal_mask]).any())
    sorted_values = np.sort(values)
    min_value, low, q25, median, q75, high, max_value = _compute_sorted_quantiles(
        sorted_values, (0, 0.005, 0.25, 0.5, 0.75, 0.995, 1)
    )
    has_one_value = profile.n_distinct <= 1 + len(sentinels)
    if has_one_value and max_value - min_value <= _CONSTANT_DETECTION_RTOL * abs(median):
        return ConstantColumn(
            name=profile.name,
            number_format=profile.number_format,
            sentinels=sentinels,
            infinity_is_missing=has_infinity,
            why="; ".join([ConstantColumn.why, *describe_numeric_encoding(sentinels)]),
            constant=median,
        )
    robust_std = (q75 - q25) / _GAUSSIAN_IQR
    asinh_scale = 0.0 if raw else _estimate_asinh_scale(sorted_values, median, robust_std)
    notes = describe_numeric_encoding(sentinels, asinh_scale)
    if profile.n_distinct == 2:
        notes.append("only two values: if it is a label, pass it as the label or exclude it")
    return NumericColumn(
        name=profile.name,
        number_format=profile.number_format,
        sentinels=sentinels,
        infinity_is_missing=has_infinity,
        why="; ".join(notes),
        min_value=min_value,
        max_value=max_value,
        low=low,
        median=median,
        high=high,
        iqr=q75 - q25,
        asinh_scale=asinh_scale,
        is_integer=profile.is_integer,
    )


def describe_numeric_encoding(sentinels: tuple[float, ...], asinh_scale: float = 0.0) -> list[str]:
    """Return the clauses of a numeric column's `why` text."""
    notes = ["asinh transform (heavy tails)"] if asinh_scale else []
    if sentinels:
        notes.append(f"{format_list([f'{value:.12g}' for value in sentinels])} means missing")
    return notes


def _compute_sorted_quantiles(
    sorted_values: np.ndarray, probabilities: Sequence[float]
) -> list[float]:
    """Compute `np.quantile` without its overhead, which would dominate for a wide table."""
    indices = np.multiply(probabilities, len(sorted_values) - 1)
    return np.interp(indices, np.arange(len(sorted_values)), sorted_values).tolist()


def _estimate_asinh_scale(values: np.ndarray, median: float, robust_std: float) -> float:
    """Return the scale of the asinh transform, or 0 if the tails are not heavy.

    A few outliers do not count as a tail: compressing them would keep the fit from detecting them.
    """
    deviations = np.sort(np.abs(values[values != median] - median))
    if not len(deviations):
        return 0.0
    median_deviation, limit = _compute_sorted_quantiles(deviations, (0.5, _TAIL_CLIP_QUANTILE))
    scale = robust_std or median_deviation
    clipped = np.minimum(deviations, limit) / scale
    is_heavy_tailed = clipped @ clipped > _HEAVY_TAIL_STD_RATIO**2 * len(values)
    return _ASINH_SCALE_FACTOR * scale if is_heavy_tailed else 0.0


def find_skipped_columns(profiles: Sequence[ColumnProfile]) -> dict[str, SkippedColumn]:
    """Return the columns to skip, by name."""
    skipped = {
        profile.name: column for profile in profiles if (column := _infer_skipped_column(profile))
    }
    date_names = {name for name, column in skipped.items() if column.content == "datetime"}
    dates = [profile for profile in profiles if profile.name in date_names]
    remaining = [profile for profile in profiles if profile.name not in skipped]
    skipped |= build_date_part_columns(find_date_parts_by_name(remaining, dates))
    remaining = [profile for profile in remaining if profile.name not in skipped]
    for name in _find_label_leaks(remaining):
        skipped[name] = SkippedColumn(name=name, why="leaks the label")
    return skipped


def attach_time_format(profile: ColumnProfile, column: SkippedColumn) -> ColumnSpec:
    """Convert a skipped date to a `TemporalColumn`, unless the day/month order is ambiguous."""
    if column.content == "datetime" and (time_format := profile.time_format):
        with suppress(ValueError):
            day_first = time_format == "stamp" and is_day_first(profile.name, profile.cells)
            return TemporalColumn(
                name=column.name, why=column.why, time_format=time_format, day_first=day_first
            )
    return column


def _infer_skipped_column(profile: ColumnProfile) -> SkippedColumn | None:
    """Return None unless the column's own name, type or values are a reason to skip it."""
    build_column = partial(SkippedColumn, name=profile.name)
    data_type = profile.cells.type
    if is_vector_type(data_type):
        return (
            None if get_vector_length(profile.cells) else build_column(why="variable-length lists")
        )
    if not profile.n_distinct and is_generated_name(profile.name):
        return build_column(why="empty and unnamed")  # as produced by a trailing delimiter
    if _holds_datetimes(profile):
        return build_column(why="a date or time", content="datetime")
    if not (
        is_string_type(data_type)
        or is_numeric_type(data_type)
        or pa.types.is_dictionary(data_type)
        or data_type == pa.uuid()
    ):
        return build_column(why=f"unsupported type ({data_type})")
    if is_id_column(profile):
        return build_column(why="an id", content="id")
    if is_label_name(profile.name) and _has_label_values(profile):
        return build_column(why="named like a label")
    if profile.is_numeric and is_row_counter(profile):
        return build_column(why="a row counter", content="row_counter")
    if not profile.is_numeric and _is_free_text(profile):
        return build_column(why="free text or ids", content="free_text")
    return None


def _is_free_text(profile: ColumnProfile) -> bool:
    n_observed = profile.counts.total() - profile.counts[MISSING_LEVEL]
    # A mostly missing column, such as one of alarm messages, is not free text.
    is_mostly_missing = profile.counts[MISSING_LEVEL] > 0 and n_observed <= LOW_CARDINALITY
    return profile.n_singletons > n_observed / 2 and not is_mostly_missing


def _holds_datetimes(profile: ColumnProfile) -> bool:
    """Return whether the column has a time format, or a time's name and distribution."""
    if profile.time_format:
        return True
    values = profile.finite_values
    if pa.types.is_duration(profile.cells.type):
        return is_monotonic_sequence(values)
    if not (len(values) and is_time_name(profile.name)):
        return False
    has_exact_name = tokenize_name(profile.name) in (["time"], ["timestamp"], ["date"])
    return is_monotonic_sequence(values) or (has_exact_name and not _is_concentrated(values))


def _is_concentrated(values: np.ndarray) -> bool:
    """Return whether `values` cluster as durations do. Timestamps are roughly uniform."""
    return len(values) > LOW_CARDINALITY and not is_roughly_uniform(values)


def _has_label_values(profile: ColumnProfile) -> bool:
    """Return whether the values of a column that is named like a label can be labels.

    "class" can be a travel class and "y" a coordinate, so such names need stronger evidence.
    """
    if set(tokenize_name(profile.name)) <= _AMBIGUOUS_LABEL_TOKENS:
        counts = profile.counts
        majority_count = max(counts.values(), default=0)
        is_imbalanced = majority_count >= _MIN_MAJORITY_CLASS_FRACTION * counts.total()
        if profile.n_distinct <= 2 and (profile.is_numeric or is_imbalanced):
            return True
        levels = profile.exact_counts or ()
        return any(level.lower().strip(".") in _NORMAL_CLASS_NAMES for level in levels)
    if not (profile.is_numeric and len(profile.finite_values)):
        return True
    return profile.is_integer and profile.n_distinct <= LOW_CARDINALITY


def _find_label_leaks(profiles: Sequence[ColumnProfile]) -> list[str]:
    """Return the names of binary and categorical columns that leak the label.

    Each is almost constant in the normal rows, and nearly every anomaly deviates in one of them.
    A measurement counts only if it is missing in all normal rows, as a repair cost is.
    """
    anomalous = profiles[0].sample.anomaly_mask if profiles else None
    if anomalous is None or anomalous.all() or anomalous.sum() < _MIN_LEAKAGE_ANOMALIES:
        return []
    anomaly_masks = {}
    for profile in profiles:
        if profile.exact_counts is None or (
            profile.n_distinct and len(np.unique(profile.finite_values)) > 2
        ):
            continue
        mode = np.bincount(profile.value_codes[~anomalous] + 1).argmax() - 1
        deviates = profile.value_codes != mode
        false_positive_rate = deviates[~anomalous].mean()
        if false_positive_rate <= _MAX_LEAKAGE_FALSE_POSITIVE_RATE and deviates[anomalous].any():
            anomaly_masks[profile.name] = deviates[anomalous]
    leaks = [name for name, mask in anomaly_masks.items() if mask.mean() >= _MIN_LEAKAGE_RECALL]
    other_masks = [mask for name, mask in anomaly_masks.items() if name not in leaks]
    is_joint_leak = other_masks and np.any(other_masks, axis=0).mean() >= _MIN_LEAKAGE_RECALL
    return list(anomaly_masks) if is_joint_leak else leaks

"""Distinguish integer identifiers and row counters from measurements."""

import numpy as np
import pyarrow.compute as pc

from gpu_anomaly.inference.column_names import is_id_name, is_measure_name
from gpu_anomaly.inference.profiling import LOW_CARDINALITY, ColumnProfile
from gpu_anomaly.preprocessing.arrow_types import is_string_type

# Fraction of the cells with leading zeros above which a column is zero-padded.
_MIN_ZERO_PADDED_FRACTION = 0.05
# Interquartile range over the 1%-99% range: 0.51 for uniform and 0.29 for Gaussian values.
_MIN_UNIFORM_IQR_RATIO = 0.4
# Possible values per observed value.
_MIN_ID_SPARSITY = 10
# Maximum deviation of a counter from a straight line, as a fraction of its range.
_MAX_COUNTER_DEVIATION = 0.1
# Fraction of the integers in a counter's range that occur.
_MIN_COUNTER_DENSITY = 0.9
# Fewer values can increase by chance.
_MIN_COUNTER_VALUES = 20


def has_id_hint(profile: ColumnProfile) -> bool:
    """Return whether the name or leading zeros suggest an identifier."""
    if is_id_name(profile.name, high_cardinality=profile.n_distinct > LOW_CARDINALITY):
        return True
    if not (profile.is_integer and is_string_type(profile.cells.type)):
        return False
    n_padded = pc.match_substring_regex(profile.cells, '^(=")?0[0-9]{3,}"?$').true_count
    return n_padded > max(1, _MIN_ZERO_PADDED_FRACTION * len(profile.finite_values))


def is_id_column(profile: ColumnProfile) -> bool:
    """Return whether `has_id_hint` holds and the distribution of the values is consistent.

    A few values that are interleaved across the rows are a category, whatever the column's name.
    """
    if (profile.is_numeric and not profile.is_integer) or not has_id_hint(profile):
        return False
    if profile.n_distinct <= LOW_CARDINALITY:
        return profile.has_contiguous_values
    values = profile.finite_values
    return (
        not profile.is_numeric
        or is_roughly_uniform(values)
        or has_sparse_support(values)
        or is_monotonic_sequence(values)
    )


def is_roughly_uniform(values: np.ndarray) -> bool:
    """Return whether `values` are evenly spread. Measurements concentrate around a mode."""
    q01, q25, q75, q99 = np.quantile(values, [0.01, 0.25, 0.75, 0.99])
    return bool(q75 - q25 > _MIN_UNIFORM_IQR_RATIO * (q99 - q01))


def has_sparse_support(values: np.ndarray) -> bool:
    """Return whether values repeat while adjacent values never occur, unlike in a measurement."""
    distinct = np.unique(values)
    if not LOW_CARDINALITY < len(distinct) <= len(values) / 2:
        return False
    steps = np.minimum(np.diff(distinct), 2.0**62).astype(np.int64)
    return bool(np.median(steps) > _MIN_ID_SPARSITY * np.gcd.reduce(steps))


def is_monotonic_sequence(values: np.ndarray) -> bool:
    """Return whether `values` are monotonic over more than `LOW_CARDINALITY` steps."""
    steps = np.diff(values)
    return len(steps) > LOW_CARDINALITY and bool((steps >= 0).all() or (steps <= 0).all())


def is_row_counter(profile: ColumnProfile) -> bool:
    """Return whether the integers only enumerate the rows, or their hours or batches.

    A measurement by which the table is sorted also increases, but not linearly.
    """
    values = profile.finite_values
    if len(values) <= 2 or not profile.is_integer or is_measure_name(profile.name):
        return False
    row_indices = profile.sample.positions[~np.isnan(profile.numbers)]
    steps = np.diff(values)
    value_range = np.ptp(values)
    n_distinct = len(np.unique(values))
    line = np.interp(row_indices, row_indices[[0, -1]], values[[0, -1]])
    is_linear = bool(np.abs(values - line).max() < _MAX_COUNTER_DEVIATION * value_range)
    if n_distinct < len(values):
        is_enumeration = (
            (steps >= 0).all()
            and values[0] in (0, 1)
            and n_distinct > _MIN_COUNTER_DENSITY * value_range
        )
        return bool(is_enumeration and is_linear and n_distinct > _MIN_COUNTER_VALUES)
    if (steps > 0).all() or (steps < 0).all():
        steps = steps / np.diff(row_indices)
        if is_linear or np.mean(steps == np.median(steps)) > 0.5:
            return True
    # A shuffled counter has distinct values that fill their range.
    is_dense = _MIN_COUNTER_DENSITY * value_range < np.ptp(row_indices)
    return len(values) > _MIN_COUNTER_VALUES and is_dense

"""Match the columns of a table to those of a model, by name or by index."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from gpu_anomaly.preprocessing.frames import TableHeader, generate_column_names
from gpu_anomaly.preprocessing.schema import check_feature_count
from gpu_anomaly.utils.formatting import format_list


def match_columns_by_name(expected: Sequence[str], header: TableHeader) -> tuple[str | None, ...]:
    """Return the table's name for each `expected` column, or None if it has no match.

    "Air Temp" matches air_temp if the normalized name is unique on both sides.
    """
    available = set(header.names)
    expected_counts = Counter(map(_normalize_column_name, expected))
    actual_counts = Counter(map(_normalize_column_name, header.names))
    name_by_key = {
        key: name
        for name in header.names
        if expected_counts[key := _normalize_column_name(name)] == actual_counts[key] == 1
    }
    return tuple(
        name if name in available else name_by_key.get(_normalize_column_name(name))
        for name in expected
    )


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def match_columns(
    used_names: Sequence[str],
    n_columns_in_fit: int,
    fitted_with_names: bool,
    header: TableHeader,
    estimator_name: str,
) -> tuple[str, ...]:
    """Return the table's name for each of the model's `used_names`, or raise ValueError.

    If either side has no names, columns match by index. A table with as many columns as an unnamed
    training table (`n_columns_in_fit`) supplies only the used ones; any other table supplies all.
    """
    if fitted_with_names and (header.has_names or header.is_file):
        return _match_required_names(used_names, n_columns_in_fit, header)
    names = [name for name in header.names if name != header.label]
    if not fitted_with_names and len(names) == n_columns_in_fit:
        indices = {
            name: index for index, name in enumerate(generate_column_names(n_columns_in_fit))
        }
        names = [names[indices[name]] for name in used_names]
    if header.is_file:
        return match_listed_columns(used_names, names, header)
    check_feature_count(len(names), len(used_names), estimator_name)
    return tuple(names)


def match_listed_columns(
    used_names: Sequence[str], names: Sequence[str], header: TableHeader
) -> tuple[str, ...]:
    """Validate a file's column `names`, which are in the model's order.

    If they are a permutation of `used_names`, the columns match by name instead.
    """
    if len(names) != len(used_names):
        raise ValueError(
            f"The model has {len(used_names)} column(s), got {len(names)} ({format_list(names)}). "
            "List them with --columns, in the model's order."
        )
    return tuple(used_names if set(names) == set(used_names) and header.has_names else names)


def _match_required_names(
    used_names: Sequence[str], n_columns_in_fit: int, header: TableHeader
) -> tuple[str, ...]:
    matches = match_columns_by_name(used_names, header)
    if missing_names := [
        name for name, match in zip(used_names, matches, strict=True) if match is None
    ]:
        advice = " If only the names differ, list them with --columns." * header.is_file
        raise ValueError(
            f"{header.source_name} lacks the model's column(s) {format_list(missing_names)}. "
            f"It has {format_list(header.names)}.{advice}"
        )
    # Without names, only dropping trailing columns preserves the indices of the others.
    is_truncated = (
        header.count < n_columns_in_fit and tuple(used_names) == header.names[: len(used_names)]
    )
    if not header.has_names and header.count != n_columns_in_fit and not is_truncated:
        raise ValueError(
            f"{header.source_name} has no header and {header.count} columns, where the training "
            f"table had {n_columns_in_fit}. Select the columns with --columns."
        )
    return tuple(name for name in matches if name is not None)

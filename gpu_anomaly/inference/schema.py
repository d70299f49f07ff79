"""Infer the schema of a table in one pass over its rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.inference.keys import infer_keys
from gpu_anomaly.inference.profiling import TableProfile, build_column_profiles, profile_table
from gpu_anomaly.inference.roles import (
    attach_time_format,
    build_group_columns,
    find_skipped_columns,
    infer_feature_columns,
)
from gpu_anomaly.preprocessing.columns import (
    ColumnSpec,
    KeyTargetLink,
    SkippedColumn,
)
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.frames import RESULT_COLUMNS, RawBatch, TableHeader, get_header
from gpu_anomaly.preprocessing.number_parsing import NumberFormatDetector
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.utils.formatting import format_list


class ColumnOptions(NamedTuple):
    """The user's column parameters. Each is a single value, a sequence of values, or None."""

    columns: Any = None
    exclude: Any = None
    missing: Any = None
    by: Any = None


class InferredSchema(NamedTuple):
    """The result of `infer_table_schema`."""

    schema: TableSchema
    profile: TableProfile
    sample: EncodedBatch
    """The normal rows of the profile's sample, encoded with `schema`."""
    links: tuple[KeyTargetLink, ...]


def infer_table_schema[C: RawBatch](
    dataset: PartitionedDataset[C],
    options: ColumnOptions,
    raw: bool = False,
    all_normal: bool = False,
    detect_keys: bool = False,
    required_columns: Collection[str] = (),
) -> InferredSchema:
    """Profile a table and infer the role and encoding of each column.

    Parameters
    ----------
    dataset : PartitionedDataset
        The training table, as raw batches.
    options : ColumnOptions
        The user's column parameters.
    raw : bool, default=False
        See `infer_feature_columns`.
    all_normal : bool, default=False
        Whether rows that are labelled as anomalies are used too.
    detect_keys : bool, default=False
        Whether to infer key columns and calendar features.
    required_columns : collection of str, default=()
        Columns that inference never skips.

    Returns
    -------
    InferredSchema
    """
    header = get_header(dataset)
    selected = resolve_column_names(header, options.columns, "columns")
    excluded = resolve_column_names(header, options.exclude, "exclude")
    by = resolve_column_names(header, options.by, "by")
    if header.label is not None and header.label in (*selected, *by):
        raise ValueError(f"{header.label!r} cannot be both the label and a column to use.")
    missing = tuple(dict.fromkeys((*map(str, ensure_list(options.missing)), *header.missing)))
    requested = {*selected, *by} if selected else None
    skipped = _find_header_skip_reasons(header, requested, set(excluded), by)
    names = [
        name
        for name in dict.fromkeys((*by, *selected) if selected else header.names)
        if name not in skipped
    ]
    columns: dict[str, ColumnSpec] = {
        name: SkippedColumn(name=name, why=why) for name, why in skipped.items()
    }
    _check_any_column_usable(header, columns, names)

    table_profile = profile_table(
        dataset, names, missing, tuple(dict.fromkeys(by)), all_normal=all_normal
    )
    if not table_profile.n_normal:
        raise ValueError(f"Cannot fit: there are no normal rows in {header.source_name}.")
    raw_sample = table_profile.sample
    number_formats = NumberFormatDetector(
        raw_sample.record_batch, raw_sample.make_cell_error, missing, header.decimal
    )
    profiles = build_column_profiles(table_profile, number_formats, all_normal)

    inferred_skips = find_skipped_columns(
        [profile for profile in profiles if profile.name not in required_columns]
    )
    for profile in profiles:
        if (column := inferred_skips.get(profile.name)) is None:
            continue
        # Selected dates stay skipped here, so that `infer_keys` can assign their role.
        if not selected or (
            detect_keys and column.content == "datetime" and not profile.is_numeric
        ):
            columns[profile.name] = attach_time_format(profile, column)
    columns |= build_group_columns(table_profile)
    remaining = [profile for profile in profiles if profile.name not in columns]
    columns |= infer_feature_columns(remaining, bool(selected), raw, all_normal)
    links: tuple[KeyTargetLink, ...] = ()
    if detect_keys:
        columns, links = infer_keys(profiles, columns, table_profile.n_normal, bool(selected))
    scored_names = [name for name in names if _is_scored_column(columns[name])]
    _check_any_column_usable(header, columns, scored_names or list(links))

    requested_order = iter(names)  # the used columns are stored in the requested order
    schema = TableSchema(
        columns=tuple(
            columns[name if name in skipped else next(requested_order)] for name in header.names
        ),
        has_names=header.has_names or header.is_file,
        missing=missing,
        n_rows=table_profile.n_normal,
        label=header.label,
        anomaly_label=header.anomaly_label,
    )
    sample = schema.encode(raw_sample)
    is_normal = (
        np.ones(len(sample), bool)
        if all_normal or sample.normal_mask is None
        else sample.normal_mask
    )
    sample = replace(sample.take(np.flatnonzero(is_normal)), normal_mask=None)
    return InferredSchema(schema, table_profile, sample, links)


def _is_scored_column(column: ColumnSpec) -> bool:
    return column.role in ("number", "category") and not column.is_always_missing


def ensure_list(value: Any) -> list[Any]:
    """Convert None, a scalar or an iterable to a list. A string is a scalar."""
    if value is None:
        return []
    return [value] if isinstance(value, str) or not np.iterable(value) else list(value)


def resolve_column_names(header: TableHeader, value: Any, parameter_name: str) -> list[str]:
    """Resolve a column parameter to names in `header`, or raise ValueError.

    For an array, integers are zero-based column indices.
    """
    available = set(header.names)
    is_positional = not header.has_names and not header.is_file
    names = [
        f"column_{name + 1}" if is_positional and isinstance(name, int) else str(name)
        for name in ensure_list(value)
    ]
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"{parameter_name}= names {format_list(unknown)}, "
            f"but {header.source_name} has {format_list(header.names)}."
        )
    return names


def _find_header_skip_reasons(
    header: TableHeader, requested: set[str] | None, excluded: set[str], by: Sequence[str]
) -> dict[str, str]:
    """Return the `why` text of each column that is skipped without reading its values."""

    def get_reason(name: str) -> str | None:
        if name == header.label:
            return "the label"
        if name in by:
            return None
        if name in excluded:
            return "excluded"
        if requested is not None:
            return None if name in requested else "not among the selected columns"
        if name.startswith(RESULT_COLUMNS):
            return "an output column of a previous run"
        return "an index or a partition key" if name in header.key_columns else None

    return {name: reason for name in header.names if (reason := get_reason(name))}


def _check_any_column_usable(
    header: TableHeader, columns: dict[str, ColumnSpec], usable: Sequence[object]
) -> None:
    if not usable:
        reasons = format_list([f"{name} ({columns[name].why})" for name in header.names])
        raise ValueError(
            f"There is no usable column in {header.source_name}: {reasons}. "
            "Select columns with columns= or --columns."
        )

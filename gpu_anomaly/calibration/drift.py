"""Detect a flag rate far above the model's expected rate, and report the shifted columns."""

from collections.abc import Sequence
from math import log

import numpy as np

from gpu_anomaly.preprocessing.columns import NumericColumn
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.utils.formatting import format_percent

_MAX_SHIFTED_COLUMNS = 8


def is_flag_rate_excessive(n_flagged: int, n_rows: int, expected_rate: float) -> bool:
    """Return whether `n_flagged` of `n_rows` is far above `expected_rate`.

    The observed rate must exceed five times `expected_rate` (or the midpoint between it and 1, if
    that is lower), and its Chernoff bound must be below 0.001.
    """
    if n_flagged <= min(5 * expected_rate, (1 + expected_rate) / 2) * n_rows:
        return False
    rate = n_flagged / n_rows
    unflagged_term = (1 - rate) * log((1 - rate) / (1 - expected_rate)) if rate < 1 else 0
    return n_rows * (rate * log(rate / expected_rate) + unflagged_term) > log(1000)


def describe_shifted_columns(
    schema: TableSchema, features: np.ndarray, novel_columns: np.ndarray, flag_rate: float
) -> list[str]:
    """Describe the columns whose distribution differs from training, largest shift first.

    Parameters
    ----------
    schema : TableSchema
    features : ndarray of shape (n_rows, n_features)
        The numeric features of an `EncodedBatch`.
    novel_columns : ndarray of shape (n_rows,)
        For each row, the index of the used column that has an unseen value, or a negative code.
    flag_rate : float
        The observed fraction of flagged rows.
    """
    shifts = []
    for index, (column, feature_slice) in enumerate(
        zip(schema.used_columns, schema.input_slices, strict=True)
    ):
        fraction = float(np.mean(novel_columns == index))
        distance = np.inf
        text = f"at least {format_percent(fraction)} of rows have a value never seen"
        values = features[:, feature_slice][~np.isnan(features[:, feature_slice])]
        if isinstance(column, NumericColumn) and len(values):
            low, high = column.transform(np.array([column.low, column.high]))
            fraction = float(np.mean((values < low) | (values > high)))
            median = float(column.inverse_transform(np.median(values)))
            distance = abs(median - column.median) / max(column.high - column.low, 1e-100)
            text = (
                f"median {column.median:.5g} in training and {median:.5g} now; "
                f"{format_percent(fraction)} are outside {column.low:.5g} to {column.high:.5g}, "
                "the central 99% of training"
            )
        if fraction > max(0.03, flag_rate / 4):
            shifts.append((-round(fraction, 1), -distance, f"{column.name} ({text})"))
    return [text for *_, text in sorted(shifts)[:_MAX_SHIFTED_COLUMNS]]


def format_drift_message(
    flag_rate: float, expected_rate: float, shifts: Sequence[str], top_columns: Sequence[str]
) -> str:
    """Build the drift warning. It lists `top_columns` only if `shifts` is empty."""
    if shifts:
        details = f"Columns that shifted: {'; '.join(shifts)}."
    else:
        details = (
            "No single column shifted; the most frequent top contributors are "
            f"{', '.join(top_columns)}."
        )
    return (
        f"{format_percent(flag_rate)} of rows are flagged, far more than the model's rate of "
        f"{format_percent(expected_rate)}. The data may have drifted; if it is normal now, fit or "
        f"calibrate again. {details}"
    )

"""Split labelled rows for one-class evaluation, and compare predictions with labels."""

from functools import partial

import numpy as np
from sklearn.model_selection import train_test_split

from gpu_anomaly.calibration.metrics import Evaluation
from gpu_anomaly.execution.dask import compute_dask_values, reduce_label_pairs
from gpu_anomaly.utils import validation
from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.interop import wrap_result
from gpu_anomaly.utils.typing import Array, LabelsLike, NativeFrame
from gpu_anomaly.utils.validation import (
    check_same_length,
    collect_frame,
    get_column_names,
    is_dask,
    is_pandas_like,
    to_narwhals_frame,
    to_numeric_matrix,
)

OneClassSplit = tuple[NativeFrame, NativeFrame, np.ndarray, NativeFrame, np.ndarray]
"""(X_train, X_val, y_val, X_test, y_test)"""


def evaluate(y_true: LabelsLike, y_pred: LabelsLike) -> Evaluation:
    """Compare predictions with labels. Dask inputs are computed, in one pass.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_rows,)
        Booleans or 0/1, with 1 for an anomaly.

    Returns
    -------
    Evaluation
        With attributes `tp`, `fp`, `tn`, `fn`, `detection_rate`, `false_alarm_rate`,
        `precision`, `f1` and `accuracy`.

    Examples
    --------
    >>> evaluate([0, 0, 1, 1], [0, 0, 0, 1]).detection_rate
    0.5
    """
    return reduce_label_pairs(y_true, y_pred, Evaluation.from_labels, Evaluation.merge)


def split_one_class(
    X: NativeFrame | Array, y: LabelsLike, *, random_state: int | None = 0
) -> OneClassSplit:
    """Split normal rows 60/20/20 and anomalies 0/50/50 into training, validation and test rows.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_features)
        The rows to split. A Dask array must have known chunk sizes.
    y : array-like of shape (n_rows,)
        Booleans or 0/1, with 1 for an anomaly.
    random_state : int or None, default=0
        Seeds the shuffling.

    Returns
    -------
    X_train, X_val, y_val, X_test, y_test
        The rows have the same type as `X` and keep their order. The labels are NumPy int8 arrays.

    Raises
    ------
    ValueError
        If there are fewer than 3 normal rows or fewer than 2 anomalies.

    Examples
    --------
    >>> X, y = [[i] for i in range(14)], [0] * 10 + [1] * 4
    >>> [len(array) for array in split_one_class(X, y)]
    [6, 4, 4, 4, 4]
    """
    if is_dask(X) and (is_pandas_like(X) or np.isnan(X.shape[0])):
        raise TypeError(
            "X must have a known number of rows. Pass X.to_dask_array(lengths=True) for a "
            "Dask frame, or call X.compute_chunk_sizes() on a Dask array."
        )
    original_input = X
    if get_column_names(X) is None and not is_dask(X):
        X = to_numeric_matrix(X)
    elif not (is_pandas_like(X) or is_dask(X)):
        X = collect_frame(to_narwhals_frame(X)).to_native()
    labels = to_host(validation.to_boolean_labels(*compute_dask_values(y)))
    check_same_length(X.shape[0], len(labels))
    normal_indices = np.flatnonzero(~labels)
    anomaly_indices = np.flatnonzero(labels)
    if len(normal_indices) < 3 or len(anomaly_indices) < 2:
        raise ValueError(
            "y must have at least 3 normal rows and 2 anomalies, "
            f"got {len(normal_indices)} and {len(anomaly_indices)}."
        )
    split = partial(train_test_split, random_state=random_state)
    normal_train_val, normal_test = split(normal_indices, test_size=0.2)
    train_indices, normal_val = split(normal_train_val, test_size=0.25)
    anomaly_val, anomaly_test = split(anomaly_indices, test_size=0.5)
    val_indices = np.union1d(normal_val, anomaly_val)
    test_indices = np.union1d(normal_test, anomaly_test)
    int_labels = labels.astype(np.int8)
    X_train, X_val, X_test = (
        wrap_result(_take_rows(X, indices), original_input)
        for indices in (np.sort(train_indices), val_indices, test_indices)
    )
    return X_train, X_val, int_labels[val_indices], X_test, int_labels[test_indices]


def _take_rows(X: NativeFrame | Array, indices: np.ndarray) -> NativeFrame | Array:
    """Select rows by integer index, preserving the type of `X`."""
    if is_dask(X):
        return X[indices]
    if is_pandas_like(X):
        return X.iloc[indices]
    if (frame := to_narwhals_frame(X)) is not None:
        return frame[indices].to_native()
    return get_device(X).take(X, indices)

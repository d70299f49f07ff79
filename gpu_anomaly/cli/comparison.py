"""The compare command: evaluates every detector on one train/validation/test split."""

import time
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gpu_anomaly import split_one_class
from gpu_anomaly.cli import console
from gpu_anomaly.cli.commands import open_input_table
from gpu_anomaly.cli.estimators import build_detector
from gpu_anomaly.cli.options import CommandOptions, DetectorKind
from gpu_anomaly.metrics import format_metrics, measure
from gpu_anomaly.utils.typing import Array, TableLike
from gpu_anomaly.utils.warnings import TooFewRowsWarning

if TYPE_CHECKING:
    from gpu_anomaly import Monitor, TableDetector
    from gpu_anomaly.detectors.base import Detector

_MAX_COMPARISON_VALUES = 2**24  # in the sample, which is held in memory
_MAX_COMPARISON_ROWS = 500_000  # so that the slowest detector takes minutes at most


def run_compare(data_paths: list[str], as_json: bool, options: CommandOptions) -> None:
    with open_input_table(data_paths, options) as table, console.show_progress():
        detectors: dict[str, TableDetector | Monitor] = {
            kind: build_detector(kind, options, table)
            for kind in DetectorKind
            if kind != DetectorKind.monitor
        }
        sample_size = min(_MAX_COMPARISON_ROWS, _MAX_COMPARISON_VALUES // table.header.count)
        take_rows, labels, n_rows = table.sample_rows(sample_size)
    if len(labels) < n_rows:
        console.print_warning(
            f"Comparing on a random sample of {len(labels):,} of the {n_rows:,} rows."
        )
    indices = np.arange(len(labels))[:, None]
    train, val, y_val, test, y_test = split_one_class(
        indices, labels, random_state=options.random_state
    )
    default_split = take_rows(train[:, 0]), take_rows(val[:, 0]), y_val
    # The guided detector trains on half of the validation anomalies and is tuned on the remaining
    # validation rows, so it uses no more labels than the other detectors.
    confirmed = np.flatnonzero(y_val)[1::2]
    remaining = np.setdiff1d(np.arange(len(val)), confirmed)
    guided_split = (
        take_rows(np.union1d(train, val[confirmed])),
        take_rows(val[remaining, 0]),
        y_val[remaining],
    )
    results: dict[str, dict[str, float]] = {}
    errors: dict[str, ValueError] = {}
    for kind, model in detectors.items():
        try:
            split = guided_split if kind is DetectorKind.guided else default_split
            results[kind] = fit_and_evaluate(model, *split, take_rows(test[:, 0]), y_test)
        except ValueError as error:
            errors[kind] = error
    if not results:
        raise errors[DetectorKind.mixture]
    if as_json:
        skipped = {kind: {"skipped": str(reason)} for kind, reason in errors.items()}
        console.print_json(results | skipped)
        return
    console.print_lines(detectors[next(iter(results))].plan_.format_summary())
    console.print_line(
        f"Fitted on {len(train):,} normal rows, tuned for F1 on {len(val):,} rows, "
        f"and tested on {len(test):,} others."
    )
    if DetectorKind.guided in results:
        console.print_line(
            f"guided used {len(confirmed):,} of the validation anomalies for fitting, not tuning."
        )
    print_comparison(results)
    for kind, reason in errors.items():
        console.print_line(f"Skipped {kind}: {reason}")


def fit_and_evaluate(
    model: "Detector",
    X_train: TableLike,
    X_val: TableLike,
    y_val: Array,
    X_test: TableLike,
    y_test: Array,
) -> dict[str, float]:
    """Fit, tune and test `model`. Return the test metrics, and the total time as "seconds"."""
    start = time.perf_counter()
    # The warning is about the training threshold, which tuning replaces.
    with warnings.catch_warnings(action="ignore", category=TooFewRowsWarning):
        model.fit(X_train).tune_threshold(X_val, y_val)
    metrics = measure(y_test, model.decision_function(X_test), model.threshold_)
    return metrics | {"seconds": time.perf_counter() - start}


def print_comparison(results: Mapping[str, dict[str, float]]) -> None:
    """Print a table of the results of `fit_and_evaluate`, which are keyed by detector name."""
    rows = [
        {"detector": name, **format_metrics(metrics), "seconds": f"{metrics['seconds']:.2f}"}
        for name, metrics in results.items()
    ]
    console.print_table(list(rows[0]) if rows else [], (list(row.values()) for row in rows))

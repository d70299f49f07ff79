"""A section of `bench.speed`: potentially slow inputs, each timed against a baseline case."""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from bench.common import ROOT, format_markdown_table, measure_min_time, report_target
from bench.speed.cpu import assert_close, make_correlated_rows
from gpu_anomaly import GaussianDetector, NearestSelf, TableDetector, VorNSA


def time_pair(name, function, baseline_name, baseline, max_ratio=None, repeats=7):
    """Time `function` and `baseline`, and return a table row.

    The calls are interleaved, so that a transient system load affects both.
    """
    timings = [
        (measure_min_time(function, 1), measure_min_time(baseline, 1)) for _ in range(repeats)
    ]
    seconds, baseline_seconds = np.min(timings, axis=0)
    ratio_text = f"{seconds / baseline_seconds:.2f}x"
    if max_ratio:
        is_met = seconds <= max_ratio * baseline_seconds
        report_target(f"{name}, against {baseline_name}", ratio_text, f"{max_ratio}x", is_met)
    baseline_text = f"{baseline_name}, {baseline_seconds * 1e3:,.1f}"
    return [name, f"{seconds * 1e3:,.1f}", baseline_text, ratio_text]


def benchmark_data_frames(args):
    for n_rows, n_features, dtype in ((2_000_000, 32, np.float32), (2_000_000, 18, np.float64)):
        X = make_correlated_rows(25_000 if args.quick else n_rows, n_features, dtype)
        score_rows = GaussianDetector(device="cpu").fit(X[:20_000]).decision_function
        columns = {f"x{index}": column.copy() for index, column in enumerate(X.T)}
        # One memory block per column, which is the layout that `read_csv` produces.
        frames = {"pandas": pd.DataFrame(columns, copy=False), "Polars": pl.DataFrame(columns)}
        for library, frame in frames.items():
            assert_close(score_rows(frame), score_rows(X))
            yield time_pair(
                f"Gaussian scores of a {library} frame, {len(X):,} x {n_features}, {X.dtype}",
                partial(score_rows, frame),
                "the array",
                partial(score_rows, X),
                max_ratio=1.5,
                repeats=11,
            )


def prepare_predict_call(model, X):
    """Return a callable that runs `model.predict(X)`.

    A warm-up call builds the model's search structures, and its labels are checked against the
    scores.
    """
    labels = model.predict(X)[:2000]
    np.testing.assert_array_equal(labels, model.decision_function(X[:2000]) > model.threshold_)
    return partial(model.predict, X)


def benchmark_skewed_columns(args):
    n_train, n_test = (200, 10_000) if args.quick else (5000, 2_000_000)
    rng = np.random.default_rng(0)

    def prepare_vornsa_call(X):
        model = VorNSA(device="cpu").fit(X[n_test:])
        return prepare_predict_call(model, X[:n_test].astype(np.float32))

    for n_features in (3, 4):
        shape = (n_test + n_train, n_features)
        predict_uniform = prepare_vornsa_call(rng.random(shape))
        for sigma in (1, 2):
            predict_lognormal = prepare_vornsa_call(rng.lognormal(0, sigma, shape))
            name = f"VorNSA labels, {n_test:,} x {n_features} lognormal columns, sigma {sigma}"
            yield time_pair(
                name, predict_lognormal, "uniform columns", predict_uniform, max_ratio=2
            )


def benchmark_higher_dimensions(args):
    n_train, n_test = (14, 1000) if args.quick else (5000, 100_000)
    for n_features in (5, 6):
        X_train = make_correlated_rows(n_train, n_features, np.float32, seed=1)
        X_normal = make_correlated_rows(n_test, n_features, np.float32)
        vornsa = VorNSA(device="cpu").fit(X_train)
        nearest_self = NearestSelf(device="cpu").fit(X_train)
        unit_points = np.random.default_rng(0).random((n_test, n_features))
        X_uniform = vornsa.shift_ + vornsa.scale_ * unit_points
        for X, description, max_ratio in (
            (X_normal, "normal rows", 1),
            (X_uniform, "uniform rows in the bounding box", None),
        ):
            yield time_pair(
                f"VorNSA labels, {n_test:,} x {n_features} {description} "
                f"({len(vornsa.radii_):,} spheres)",
                prepare_predict_call(vornsa, X.astype(np.float32)),
                "`NearestSelf`",
                prepare_predict_call(nearest_self, X.astype(np.float32)),
                max_ratio,
                repeats=3,
            )


def benchmark_cli_startup(args):
    """Score a small file in subprocesses, with cached bytecode and an empty kernel cache."""
    frame = pd.DataFrame(make_correlated_rows(5000, 18, np.float64).round(5)).add_prefix("x")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model_path = directory / "model"
        input_path = directory / "rows.csv"
        output_path = directory / "scored.csv"
        kernel_cache = directory / "kernels"
        frame.to_csv(input_path, index=False)
        TableDetector(device="cpu").fit(frame).save(model_path)
        environment = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": directory_name,
            "NUMBA_CACHE_DIR": str(kernel_cache),
        }

        def build_python_call(*arguments):
            command = [sys.executable, *arguments]
            return partial(subprocess.check_output, command, env=environment, cwd=ROOT)

        arguments = ["score", model_path, input_path, "-o", output_path]
        yield time_pair(
            "`gpu-anomaly score`, 5,000 x 18",
            build_python_call("-m", "gpu_anomaly", *arguments),
            "`import pandas, sklearn.covariance`",
            build_python_call("-c", "import pandas, sklearn.covariance"),
            max_ratio=0.5,
            repeats=1 if args.quick else 6,
        )
        assert len(pd.read_csv(output_path)) == len(frame)
        assert not kernel_cache.exists()


def benchmark_pairs(args):
    benchmarks = (
        benchmark_cli_startup,
        benchmark_data_frames,
        benchmark_skewed_columns,
        benchmark_higher_dimensions,
    )
    with warnings.catch_warnings(action="ignore"):
        rows = [row for run_benchmark in benchmarks for row in run_benchmark(args)]
    return format_markdown_table(["job", "ms", "baseline, ms", "time ratio"], rows)

"""The CPU sections of `bench.speed`. Every job uses the public API, and is verified before timing.

The `cdist` baseline runs in threads on cache-sized blocks, and skips the square root for labels.
The hardware utilization of a fit counts only the FLOPs of one covariance matrix.
"""

import os
import subprocess
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn.covariance import EmpiricalCovariance
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from bench.common import (
    ROOT,
    describe_environment,
    format_markdown_table,
    load_skin,
    measure_min_time,
    report_target,
)
from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA
from gpu_anomaly.execution.threads import get_thread_count


@dataclass
class CpuJob:
    """A gpu_anomaly call on `X`, and the equivalent calls of other libraries."""

    name: str
    X: np.ndarray
    function: Callable
    baselines: dict[str, Callable]
    """Each maps `X` to the result of `function`, in the baseline's native representation."""
    check_result: Callable
    """Takes (result, baseline name, baseline result), and raises if the results differ."""
    min_speedup: float | None
    """Target speedup over the fastest baseline."""
    flops_per_row: float = 0
    """Lower bound on the floating-point operations for one row."""
    max_baseline_rows: int | None = None
    """Row limit for slow baselines, whose time is extrapolated linearly to all of `X`."""
    min_utilization: float | None = None
    """Target fraction of the hardware limit."""


def make_correlated_rows(n_rows, n_features, dtype, seed=0):
    """Return correlated Gaussian rows. The distribution does not depend on `seed`."""
    noise = np.random.default_rng(n_features).normal(size=(n_features, n_features))
    mixing = np.eye(n_features) + noise / (2 * np.sqrt(n_features))
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n_rows, n_features), dtype) @ mixing.astype(dtype)


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def build_full_gaussian_job(n_rows, n_features, dtype, min_speedup):
    X_train = make_correlated_rows(20_000, n_features, dtype, seed=1)
    model = GaussianDetector(device="cpu").fit(X_train)
    baseline = EmpiricalCovariance().fit(X_train)
    distribution = multivariate_normal(baseline.location_, baseline.covariance_)
    score_at_mean = -distribution.logpdf(baseline.location_)

    def check_scores(scores, baseline_name, baseline_result):
        if baseline_name == "SciPy":
            assert_close(scores, -baseline_result)
        else:
            assert_close(scores, score_at_mean + baseline_result / 2)

    return CpuJob(
        f"full Gaussian scores, {n_rows:,} x {n_features}",
        make_correlated_rows(n_rows, n_features, dtype),
        model.decision_function,
        {"scikit-learn": baseline.mahalanobis, "SciPy": distribution.logpdf},
        check_scores,
        min_speedup,
        flops_per_row=n_features * (n_features + 1),
    )


def build_diagonal_gaussian_job(n_rows, dtype, min_speedup):
    X_train = make_correlated_rows(20_000, 32, dtype, seed=1)
    model = GaussianDetector(covariance="diagonal", device="cpu").fit(X_train)
    baseline = GaussianMixture(covariance_type="diag").fit(X_train)
    return CpuJob(
        f"diagonal scores, {n_rows:,} x 32",
        make_correlated_rows(n_rows, 32, dtype),
        model.decision_function,
        {"scikit-learn": baseline.score_samples},
        lambda scores, _, log_densities: assert_close(scores, -log_densities),
        min_speedup,
    )


def build_gaussian_fit_job(n_rows, n_features, dtype, min_speedup, min_utilization=None):
    """Both fits invert the covariance for scoring. `GaussianDetector` also computes a threshold."""
    return CpuJob(
        f"full Gaussian `fit`, {n_rows:,} x {n_features}",
        make_correlated_rows(n_rows, n_features, dtype),
        lambda X: GaussianDetector(device="cpu").fit(X),
        {"scikit-learn": lambda X: EmpiricalCovariance().fit(X)},
        lambda model, _, baseline: assert_close(model.covariance_, baseline.covariance_),
        min_speedup,
        flops_per_row=n_features * (n_features + 1),
        min_utilization=min_utilization,
    )


def score_with_cdist(model, return_labels, X):
    """Compute a sphere model's labels or scores with `cdist`, in threads, on cache-sized blocks."""
    points = (X - model.shift_) / model.scale_
    centers, radii = model.centers_, model.radii_
    squared_radii = radii**2

    def score_block(block):
        if return_labels:
            return (cdist(block, centers, "sqeuclidean") < squared_radii).any(axis=1)
        distances = cdist(block, centers)
        return np.subtract(radii, distances, out=distances).max(axis=1)

    block_rows = max(8, 2**17 // len(radii))
    with ThreadPoolExecutor(get_thread_count()) as pool:
        blocks = (points[start : start + block_rows] for start in range(0, len(points), block_rows))
        return np.concatenate(list(pool.map(score_block, blocks)))


def build_vornsa_job(name, model, X, return_labels, min_speedup):
    n_spheres = len(model.radii_)
    n_baseline_rows = min(len(X), 200_000_000 // n_spheres)

    def check_result(result, _, expected):
        result = result[:n_baseline_rows]
        if return_labels:  # Labels may differ only within rounding error of a sphere's surface.
            mismatch_scores = model.decision_function(X[:n_baseline_rows][result != expected])
            assert_close(mismatch_scores, np.zeros(len(mismatch_scores)), 1e-5)
        else:
            assert_close(result, expected, 1e-5)

    return CpuJob(
        f"VorNSA {'labels' if return_labels else 'scores'}, {name} ({n_spheres:,} spheres)",
        X,
        model.predict if return_labels else model.decision_function,
        {"`cdist`": partial(score_with_cdist, model, return_labels)},
        check_result,
        min_speedup,
        max_baseline_rows=n_baseline_rows,
    )


def fit_skin_model(data_directory, n_sites, device="cpu"):
    """Return a VorNSA fitted to `n_sites` random skin pixels, and all pixels of the dataset."""
    X, y = load_skin(data_directory)
    X_train = np.random.default_rng(0).choice(X[y == 0], n_sites, replace=False)
    self_radius = 0.1 if n_sites <= 50 else 0.02
    model = VorNSA(self_radius=self_radius, min_radius=0.005, bounds=(0, 255), device=device)
    return model.fit(X_train), X


def build_skin_job(data_directory, n_rows, n_sites, return_labels, dtype, min_speedup):
    model, X = fit_skin_model(data_directory, n_sites)
    X = np.random.default_rng(1).choice(X.astype(dtype), n_rows)
    name = f"{n_rows:,} skin rows, {n_sites:,} sites"
    return build_vornsa_job(name, model, X, return_labels, min_speedup)


def build_annthyroid_job(data_directory, n_rows, n_train, dtype, min_speedup):
    with np.load(data_directory / "adbench/2_annthyroid.npz") as arrays:
        X, y = arrays["X"], arrays["y"]
    X_train = X[y == 0][::2][:n_train]
    with warnings.catch_warnings(action="ignore"):
        model = VorNSA(device="cpu").fit(X_train)
    # The cdist baseline ignores the bounding box, so only rows inside the box are compared.
    points = (X - model.shift_) / model.scale_
    is_inside = ((points >= 0) & (points <= 1)).all(axis=1)
    X = np.random.default_rng(1).choice(X[is_inside], n_rows).astype(dtype)
    name = f"{n_rows:,} annthyroid rows x 6"
    return build_vornsa_job(name, model, X, return_labels=False, min_speedup=min_speedup)


def build_nearest_self_job(n_rows, dtype, min_speedup):
    import faiss

    X_train = make_correlated_rows(n_rows, 32, dtype, seed=1)
    mean, std = X_train.mean(axis=0), X_train.std(axis=0)
    sites = (X_train - mean) / std
    neighbors = NearestNeighbors(n_neighbors=3, algorithm="brute", n_jobs=-1).fit(sites)
    baselines = {"scikit-learn": lambda X: neighbors.kneighbors((X - mean) / std)[0].mean(axis=1)}
    if dtype is np.float32:
        index = faiss.IndexFlatL2(32)
        index.add(sites)
        baselines["FAISS"] = lambda X: np.sqrt(index.search((X - mean) / std, 3)[0]).mean(axis=1)
    return CpuJob(
        f"`NearestSelf` scores, {n_rows:,} x {n_rows:,} x 32",
        make_correlated_rows(n_rows, 32, dtype),
        NearestSelf(device="cpu").fit(X_train).decision_function,
        baselines,
        lambda scores, _, expected: assert_close(scores, expected),
        min_speedup,
        flops_per_row=2 * 32 * n_rows,
    )


def iter_jobs(args, dtype):
    divisor = 200 if args.quick else 1
    for n_rows, n_features, min_speedup in (
        (10_000_000, 3, 5),
        (2_000_000, 32, 4),
        (500_000, 128, 3),
    ):
        yield build_full_gaussian_job(n_rows // divisor, n_features, dtype, min_speedup)
    yield build_diagonal_gaussian_job(2_000_000 // divisor, dtype, min_speedup=10)
    yield build_gaussian_fit_job(
        2_000_000 // divisor, 32, dtype, min_speedup=2, min_utilization=0.25
    )
    n_rows, n_features = (2000, 200) if args.quick else (50_000, 768)
    yield build_gaussian_fit_job(n_rows, n_features, dtype, min_speedup=1)
    n_rows = 5_000_000 // divisor
    for return_labels, min_speedups in ((True, (100, 500)), (False, (25, 100))):
        for n_sites, min_speedup in zip((50, 5000), min_speedups, strict=True):
            yield build_skin_job(args.data, n_rows, n_sites, return_labels, dtype, min_speedup)
    n_train = 100 if args.quick else None
    yield build_annthyroid_job(args.data, 50_000 // divisor, n_train, dtype, min_speedup=20)
    yield build_nearest_self_job(1000 if args.quick else 20_000, dtype, min_speedup=2)


def measure_hardware_limits(dtype, quick):
    """Return the memory read bandwidth of all cores in bytes/s, and the matmul rate in FLOP/s."""
    chunks = np.array_split(np.ones(2**22 if quick else 2**27, np.float32), get_thread_count())
    with ThreadPoolExecutor(get_thread_count()) as pool:
        read_seconds = measure_min_time(lambda: list(pool.map(np.max, chunks)), 10 if quick else 50)
    matrix = np.ones((256, 256) if quick else (3000, 3000), dtype)
    matmul_seconds = measure_min_time(lambda: matrix @ matrix, 7, 1.5)
    bandwidth = sum(chunk.nbytes for chunk in chunks) / read_seconds
    return bandwidth, 2 * len(matrix) ** 3 / matmul_seconds


def use_kernels(mode):
    """Return a context manager that sets GPU_ANOMALY_KERNELS to `mode`."""
    return mock.patch.dict(os.environ, GPU_ANOMALY_KERNELS=mode)


def run_job(job, bandwidth, flop_rate, report_targets):
    """Verify and time `job`, and return its table row."""
    result = job.function(job.X)
    X_baseline = job.X[: job.max_baseline_rows]
    baseline_seconds = {}
    for name, baseline in job.baselines.items():
        job.check_result(result, name, baseline(X_baseline))
        subset_seconds = measure_min_time(partial(baseline, X_baseline), 15, 1)
        baseline_seconds[name] = subset_seconds * len(job.X) / len(X_baseline)
    seconds = measure_min_time(partial(job.function, job.X), 15, 1.5)
    fastest = min(baseline_seconds, key=baseline_seconds.get)
    speedup = baseline_seconds[fastest] / seconds
    utilization, resource = max(
        (job.X.nbytes / bandwidth / seconds, "bandwidth"),
        (len(job.X) * job.flops_per_row / flop_rate / seconds, "matmul"),
    )
    speedup_text = f"{speedup:,.1f}x"
    utilization_text = f"{utilization:.0%} of {resource}" if utilization >= 0.01 else ""
    if report_targets:
        report_target(job.name, speedup_text, f"{job.min_speedup}x", speedup >= job.min_speedup)
        if job.min_utilization:
            is_met = utilization >= job.min_utilization
            report_target(job.name, utilization_text, f"{job.min_utilization:.0%}", is_met)
    baseline_text = f"{fastest}, {baseline_seconds[fastest] * 1e3:,.0f}"
    return [job.name, f"{seconds * 1e3:,.1f}", baseline_text, speedup_text, utilization_text]


def benchmark_throughput(dtype, args):
    # Steady state: by default, a process switches to fused kernels after about a second of work.
    with use_kernels("fused"):
        bandwidth, flop_rate = measure_hardware_limits(dtype, args.quick)
        rows = [
            run_job(job, bandwidth, flop_rate, report_targets=dtype is np.float32)
            for job in iter_jobs(args, dtype)
        ]
    header = ["job", "ours, ms", "fastest baseline, ms", "speedup", "hardware utilization"]
    return (
        f"{describe_environment('numba', 'scipy', 'scikit-learn', 'faiss-cpu')} Memory reads at "
        f"{bandwidth / 1e9:.0f} GB/s, and matrices multiply at {flop_rate / 1e9:.0f} GFLOP/s.\n\n"
        + format_markdown_table(header, rows)
    )


# name -> (constructor expression, training rows, features, rows of the memory measurement)
OVERHEAD_CASES = {
    "full Gaussian": ("GaussianDetector()", 20_000, 32, 20_000_000),
    "diagonal Gaussian": ("GaussianDetector(covariance='diagonal')", 20_000, 32, 20_000_000),
    "VorNSA": ("VorNSA()", 5_000, 3, 50_000_000),
    "`NearestSelf`": ("NearestSelf()", 20_000, 32, 200_000),
}
# Prints the seconds of the first fit and predict in a process.
FIRST_CALL_SCRIPT = """
import time, numpy as np
from gpu_anomaly import *
X = np.random.default_rng(0).standard_normal((1000, {n_features}), np.float32)
start = time.perf_counter()
{constructor}.set_params(device="cpu").fit(X).predict(X)
print(time.perf_counter() - start)
"""
# Prints the peak RSS in MB, excluding the input and output arrays.
EXTRA_MEMORY_SCRIPT = """
import re, numpy as np
from gpu_anomaly import *
def read_status_bytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
X = np.random.default_rng(0).standard_normal(({n_rows} // 50, {n_features}), np.float32)
X = np.tile(X, (50, 1))
model = {constructor}.set_params(device="cpu").fit(X[:{n_train}])
model.predict(X[:1])
initial_bytes = read_status_bytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
if isinstance(model, GaussianDetector):
    model.fit(X)
fit_bytes = read_status_bytes("VmHWM") - initial_bytes
scores = model.decision_function(X)
print(max(fit_bytes, read_status_bytes("VmHWM") - initial_bytes - scores.nbytes) / 1e6)
"""


def run_measurement_script(script, **environment):
    """Run the Python source `script` in a subprocess, and return the number that it prints."""
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | environment, cwd=ROOT))


def benchmark_overheads(args):
    """Measure latency, compile time, extra memory and the speedup of the fused kernels."""
    rows = []
    cases = list(OVERHEAD_CASES.items())[: 1 if args.quick else None]
    for name, (constructor, n_train, n_features, n_rows) in cases:
        X_train = make_correlated_rows(n_train, n_features, np.float32)
        model = eval(constructor).set_params(device="cpu").fit(X_train)
        score_row = partial(model.decision_function, X_train[:1] + 0.1)
        latency_us = min(timeit.repeat(score_row, number=200, repeat=25)) / 200 * 1e6
        X_batch = make_correlated_rows(min(n_rows // 100, 50_000), n_features, np.float32, seed=2)
        score_batch = partial(model.decision_function, X_batch)
        with use_kernels("fused"):
            score_batch()
            fused_seconds = measure_min_time(score_batch, 7, 1)
        with use_kernels("portable"):
            portable_seconds = measure_min_time(score_batch, 7, 1)
        speedup = portable_seconds / fused_seconds
        with tempfile.TemporaryDirectory() as kernel_cache:
            script = FIRST_CALL_SCRIPT.format(constructor=constructor, n_features=n_features)
            auto_seconds, cold_seconds, warm_seconds = (
                run_measurement_script(
                    script, NUMBA_CACHE_DIR=kernel_cache, GPU_ANOMALY_KERNELS=mode
                )
                for mode in ("auto", "fused", "fused")
            )
        if args.quick:
            n_rows = n_train
        script = EXTRA_MEMORY_SCRIPT.format(
            constructor=constructor, n_features=n_features, n_rows=n_rows, n_train=n_train
        )
        extra_mb = run_measurement_script(script, GPU_ANOMALY_KERNELS="fused")
        report_target(f"{name}, one row", f"{latency_us:.0f} µs", "100", latency_us < 100)
        report_target(f"{name}, extra memory", f"{extra_mb:.0f} MB", "256", extra_mb < 256)
        report_target(f"{name}, fused", f"{speedup:.0f}x", "2x", speedup >= 2)
        rows.append(
            [
                f"{name}, {n_train:,} x {n_features}",
                f"{latency_us:.0f} µs",
                f"{auto_seconds:.2f} s",
                f"{cold_seconds:.1f} s / {warm_seconds:.1f} s",
                f"{max(extra_mb, 0):.0f} MB on {n_rows:,} rows",
                f"{speedup:.0f}x",
            ]
        )
    header = ["model, training rows", "one row", "first call", "fused: compiling / cached"]
    return format_markdown_table([*header, "extra memory", "fused over portable"], rows)


SECTIONS = {
    "cpu-float32": partial(benchmark_throughput, np.float32),
    "cpu-float64": partial(benchmark_throughput, np.float64),
    "cpu-overheads": benchmark_overheads,
}

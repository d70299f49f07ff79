"""Dask benchmarks: out-of-core data, scaling to two workers, and overhead over a direct call."""

import re
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait

from bench.common import (
    describe_environment,
    format_markdown_table,
    measure_min_time,
    parse_args,
    publish_results,
    report_target,
    time_call,
)
from bench.speed.cpu import assert_close, make_correlated_rows
from gpu_anomaly import GaussianDetector, NearestSelf

WORKER_MEMORY_BYTES = 1_000_000_000


@contextmanager
def start_local_cluster(n_workers, memory_limit=None):
    """Yield the client of a loopback-only cluster of `n_workers` single-threaded workers."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    resources = {"n_workers": n_workers, "threads_per_worker": 1, "memory_limit": memory_limit}
    with LocalCluster(**resources, **addresses) as local_cluster, Client(local_cluster) as client:
        yield client


def get_peak_rss():
    """Return the peak RSS of the current process, in bytes."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def benchmark_out_of_core(args):
    rows_per_file = 1000 if args.quick else 250_000
    n_files = 10 if args.quick else 260
    n_unique_files = n_files // 10  # Each has 10 hard links.
    peak_bytes = []
    rows = []
    with tempfile.TemporaryDirectory(dir=args.out) as directory:
        paths = [f"{directory}/{index:03}.parquet" for index in range(n_files)]
        column_sums = 0
        for seed, path in enumerate(paths[:n_unique_files]):
            X = make_correlated_rows(rows_per_file, 32, np.float32, seed)
            column_sums = column_sums + 10 * X.sum(axis=0, dtype=float)
            pd.DataFrame(X).add_prefix("x").to_parquet(path, compression=None, use_dictionary=False)
        for index in range(n_unique_files, n_files):
            Path(paths[index]).hardlink_to(paths[index % n_unique_files])
        for input_paths in [paths] if args.quick else [paths[:n_unique_files], paths]:
            n_rows = len(input_paths) * rows_per_file
            with start_local_cluster(2, WORKER_MEMORY_BYTES) as client:
                frame = dd.read_parquet(input_paths)
                fit_seconds, model = time_call(partial(GaussianDetector(device="cpu").fit, frame))
                score_seconds, n_flagged = time_call(model.predict(frame).sum().compute)
                peak_bytes.append(sum(client.run(get_peak_rss).values()))
            assert abs(n_flagged / n_rows - 0.01) < 0.005
            input_bytes = sum(Path(path).stat().st_size for path in input_paths)
            size_ratio = input_bytes / (2 * WORKER_MEMORY_BYTES)
            rows.append(
                [
                    f"{n_rows:,}",
                    f"{input_bytes / 1e9:.1f} GB, {size_ratio:.1f}x",
                    f"{fit_seconds:.1f} s",
                    f"{score_seconds:.1f} s",
                    f"{peak_bytes[-1] / 1e6:,.0f} MB",
                ]
            )
    assert_close(model.mean_, column_sums / n_rows, 1e-9)
    memory_ratio = peak_bytes[-1] / peak_bytes[0]
    report_target(
        "data size relative to worker memory", f"{size_ratio:.1f}x", "4x", size_ratio >= 4
    )
    report_target(
        "memory for ten times the rows", f"{memory_ratio:.2f}x", "1.2x", memory_ratio < 1.2
    )
    header = [
        "rows x 32",
        "Parquet size, ratio to memory limit",
        "fit",
        "score",
        "peak worker memory",
    ]
    return (
        f"{format_markdown_table(header, rows)}\n\nTwo workers of {WORKER_MEMORY_BYTES / 1e6:.0f} "
        "MB each. "
        f"Ten times the rows take {memory_ratio:.2f}x the memory."
    )


def benchmark_parallel_speedup(args):
    n_train = 1000 if args.quick else 20_000
    model = NearestSelf(device="cpu").fit(make_correlated_rows(n_train, 32, "f4", seed=1))
    X = make_correlated_rows(32 * n_train, 32, "f4")
    chunk_shape = (2 * n_train, 32)
    expected = model.decision_function(X)

    def compute_scores(X_dask):
        return model.decision_function(X_dask).compute()

    seconds = []
    for n_workers in (1, 2):
        with start_local_cluster(n_workers) as client:
            chunks = client.scatter(np.split(X, 16))
            X_dask = da.concatenate([da.from_delayed(c, chunk_shape, X.dtype) for c in chunks])
            assert_close(compute_scores(X_dask), expected)
            seconds.append(measure_min_time(partial(compute_scores, X_dask), 3, 6))
    speedup = seconds[0] / seconds[1]
    lazy_scores = model.decision_function(da.from_array(X, chunks=chunk_shape, name=False))
    thread_seconds = [
        measure_min_time(partial(lazy_scores.compute, num_workers=n_threads), 3, 6)
        for n_threads in (1, 2)
    ]
    name = f"`NearestSelf`, {len(X):,} x {n_train:,} x 32: two workers against one"
    report_target(name, f"{speedup:.2f}x", "1.8x", speedup >= 1.8)
    yield [name, f"{seconds[1]:.2f} s / {seconds[0]:.2f} s", f"{speedup:.2f}x"]
    yield [
        "the same with no cluster: two threads against one",
        f"{thread_seconds[1]:.2f} s / {thread_seconds[0]:.2f} s",
        f"{thread_seconds[0] / thread_seconds[1]:.2f}x",
    ]


def benchmark_scheduler_overhead(args):
    chunk_rows = 1000 if args.quick else 1_000_000  # 128 MB
    chunk_shape = (chunk_rows, 32)
    repeats = 2 if args.quick else 7
    X = np.tile(make_correlated_rows(chunk_rows, 32, np.float32), (32, 1))
    model = GaussianDetector(device="cpu").fit(X[:20_000])
    score_directly = partial(model.decision_function, X)
    expected = score_directly()

    def concatenate_chunks(chunks):
        return da.concatenate([da.from_delayed(chunk, chunk_shape, X.dtype) for chunk in chunks])

    def measure_overhead(scheduler, score_with_dask):
        timings = [
            (measure_min_time(score_with_dask, 1), measure_min_time(score_directly, 1))
            for _ in range(repeats)
        ]
        dask_seconds, direct_seconds = np.min(timings, axis=0)
        overhead = dask_seconds / direct_seconds - 1
        name = f"Gaussian scores, 32 blocks of 128 MB: {scheduler} against a direct call"
        report_target(name, f"{overhead:+.0%}", "+15%", overhead <= 0.15)
        return [name, f"{dask_seconds:.2f} s / {direct_seconds:.2f} s", f"{overhead:+.0%}"]

    # da.from_array would copy each chunk, which is not the cost being measured.
    X_dask = concatenate_chunks(dask.delayed(chunk, traverse=False) for chunk in np.split(X, 32))
    assert_close(model.decision_function(X_dask).compute(), expected)
    yield measure_overhead("Dask's threads", lambda: model.decision_function(X_dask).compute())
    with start_local_cluster(2) as client:
        chunks = client.scatter(np.split(X, 32), hash=False)
        X_dask = concatenate_chunks(chunks).persist()
        assert_close(model.decision_function(X_dask).compute(), expected)
        yield measure_overhead(
            "two workers", lambda: wait(model.decision_function(X_dask).persist())
        )
        noop_seconds = measure_min_time(
            lambda: wait(X_dask.map_blocks(_make_empty_chunk, name=uuid4().hex).persist())
        )
        yield ["the same tasks on two workers, as no-ops", f"{noop_seconds:.2f} s", ""]


def _make_empty_chunk(chunk):
    return chunk[:0].copy()


def main():
    args = parse_args(__doc__)
    if args.only in "dask-memory":
        publish_results(
            args, "dask-memory", f"{describe_environment('dask')}\n\n{benchmark_out_of_core(args)}"
        )
    if args.only in "dask-speed":
        rows = [*benchmark_parallel_speedup(args), *benchmark_scheduler_overhead(args)]
        publish_results(args, "dask-speed", format_markdown_table(["job", "times", "result"], rows))


if __name__ == "__main__":
    main()

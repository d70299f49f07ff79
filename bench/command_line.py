"""Compare `gpu-anomaly score` on CSV and Parquet with a baseline script of Polars and NumPy.

The baseline reads with Polars, scores with NumPy and writes with Polars. Both use Snappy
compression for Parquet.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from bench.common import (
    describe_environment,
    format_markdown_table,
    make_mixed_table,
    parse_args,
    publish_results,
    report_target,
    time_call,
)

# Prints the subprocess's peak RSS in KiB at exit. getrusage would include the memory of the
# parent process that forked it.
PEAK_MEMORY_SCRIPT = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
CLI_SCRIPT = "from gpu_anomaly.cli.app import main; main()"
BASELINE_SCRIPT = """
import sys
import numpy as np
import polars as pl
file_format, model = sys.argv[1], np.load("baseline.npz")
frame = getattr(pl, f"read_{file_format}")(f"data.{file_format}")
whitened = (frame.select("^x.*$").to_numpy() - model["mean"]) @ model["whitening"]
scores = np.einsum("ij,ij->i", whitened, whitened) / 2
frame = frame.with_columns(anomaly_score=scores, is_anomaly=(scores > 16).astype(np.int8))
# gpu-anomaly writes Snappy too, which is faster than zstd.
write_options = {"compression": "snappy"} if file_format == "parquet" else {}
getattr(frame, f"write_{file_format}")(f"baseline.{file_format}", **write_options)
"""
BATCH_ROWS = 20_000
MIXING_MATRIX = np.eye(16) + np.random.default_rng(0).normal(size=(16, 16)) / 8


def run_script(directory, script, *arguments):
    """Run the Python source `script` in `directory`, and return (elapsed seconds, stdout).

    Bytecode caching is enabled, to match an installation by pip.
    """
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT + script, *arguments]
    return time_call(partial(subprocess.check_output, command, cwd=directory, env=environment))


def measure_script(directory, script, *arguments):
    """Run `script` in a subprocess, and return (elapsed seconds, peak RSS in bytes)."""
    seconds, stdout = run_script(directory, script, *arguments)
    return seconds, int(stdout.split()[-1]) * 1024


def make_batch(seed, n_rows=BATCH_ROWS):
    """Return a Polars frame of a timestamp, a string and 16 correlated numeric columns."""
    values = (np.random.default_rng(seed).normal(size=(n_rows, 16)) @ MIXING_MATRIX).round(6)
    times = np.datetime64("2024-01-01", "ms") + 1000 * (seed * n_rows + np.arange(n_rows))
    frame = pl.DataFrame(values, [f"x{index}" for index in range(16)])
    return frame.select(pl.Series("time", times), pl.lit("north-7").alias("site"), pl.all())


def write_input_file(path, min_bytes):
    """Write batches to `path` until it has at least `min_bytes`, and return the row count."""
    batch_count = 0
    batch_rows = min(5 * BATCH_ROWS, min_bytes)
    with path.open("wb") as file:
        if path.suffix == ".csv":
            while file.tell() < min_bytes:
                batch_count += 1
                make_batch(batch_count, batch_rows).write_csv(file, include_header=batch_count == 1)
        else:
            schema = make_batch(0, 1).to_arrow().schema
            with pq.ParquetWriter(file, schema, use_dictionary=["site"]) as writer:
                while file.tell() < min_bytes:
                    batch_count += 1
                    writer.write_table(make_batch(batch_count, batch_rows).to_arrow())
    return batch_count * batch_rows


def fit_baseline(directory, train):
    """Fit a Gaussian to the numeric columns of `train`, and save it as baseline.npz."""
    X = train.select("^x.*$").to_numpy()
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(X.T, bias=True))).T
    np.savez(directory / "baseline.npz", mean=X.mean(axis=0), whitening=whitening)


def fit_mixed_table_models(directory, n_rows):
    """Fit the default table model, saved as "mixed", and the baseline to a mixed-type table."""
    train = pl.from_arrow(make_mixed_table(n_rows, 0))
    train.write_parquet(directory / "train.parquet")
    measure_script(directory, CLI_SCRIPT, "fit", "train.parquet", "-o", "mixed")
    fit_baseline(directory, train)


def fit_gaussian_models(directory):
    """Fit a Gaussian detector, saved as "model", and the baseline to one batch."""
    train = make_batch(0)
    train.write_csv(directory / "train.csv")
    measure_script(
        directory, CLI_SCRIPT, "fit", "train.csv", "-o", "model", "--detector", "gaussian"
    )
    fit_baseline(directory, train)


def summarize_runs(name, n_rows, runs, max_ratio):
    """Report the targets, and return a table row for the fastest run of each program.

    `runs` holds (CLI, baseline) pairs of results of `measure_script`.
    """
    (seconds, peak_bytes), (baseline_seconds, baseline_bytes) = map(min, zip(*runs, strict=True))
    ratio = seconds / baseline_seconds
    report_target(
        f"{name}, time relative to Polars", f"{ratio:.2f}x", f"{max_ratio}x", ratio <= max_ratio
    )
    report_target(f"{name}, memory", f"{peak_bytes / 1e6:,.0f} MB", "under 1 GB", peak_bytes < 1e9)
    return [
        name,
        f"{n_rows:,}",
        f"{seconds:.2f} s, {peak_bytes / 1e6:,.0f} MB",
        f"{baseline_seconds:.2f} s, {baseline_bytes / 1e6:,.0f} MB",
        f"{ratio:.2f}x",
    ]


def benchmark_default_model(directory, n_rows, repeats):
    fit_mixed_table_models(directory, min(n_rows, 50_000))
    input_path = directory / "data.parquet"
    pl.from_arrow(make_mixed_table(n_rows, 1)).write_parquet(input_path, compression="snappy")
    arguments = ["score", "mixed", input_path.name, "-o", "scored.parquet"]
    run_cli = partial(measure_script, directory, CLI_SCRIPT, *arguments)
    run_baseline = partial(measure_script, directory, BASELINE_SCRIPT, "parquet")
    runs = [(run_cli(), run_baseline()) for _ in range(repeats)]
    labels = pl.read_parquet(directory / "scored.parquet")["is_anomaly"]
    assert len(labels) == n_rows and labels.mean() < 0.05
    return summarize_runs("Parquet, the default table model", n_rows, runs, max_ratio=2)


def benchmark_gaussian_model(directory, file_format, min_bytes, repeats):
    input_path = directory / f"data.{file_format}"
    output_paths = [directory / f"{stem}.{file_format}" for stem in ("scored", "baseline")]
    n_rows = write_input_file(input_path, min_bytes)
    arguments = ["score", "model", input_path.name, "-o", output_paths[0].name]
    run_cli = partial(measure_script, directory, CLI_SCRIPT, *arguments)
    run_baseline = partial(measure_script, directory, BASELINE_SCRIPT, file_format)
    runs = []
    for _ in range(repeats):
        for path in output_paths:
            path.unlink(missing_ok=True)
        runs.append((run_cli(), run_baseline()))
    scan_file = getattr(pl, f"scan_{file_format}")
    scores, expected = (
        scan_file(path).select("anomaly_score").collect().to_numpy() for path in output_paths
    )
    # The baseline omits the normalization constant of the log density.
    np.testing.assert_allclose(scores - scores[0], expected - expected[0], atol=1e-6)
    format_name = "CSV" if file_format == "csv" else "Parquet"
    name = f"{input_path.stat().st_size / 1e9:.2f} GB of {format_name}, a Gaussian"
    for path in (input_path, *output_paths):
        path.unlink()
    return summarize_runs(name, n_rows, runs, max_ratio=1.25)


def main():
    args = parse_args(__doc__)
    min_bytes, repeats = (2000, 1) if args.quick else (5 * 10**8, 2)
    with tempfile.TemporaryDirectory(dir=args.out) as directory_name:
        directory = Path(directory_name)
        fit_gaussian_models(directory)
        rows = [
            benchmark_gaussian_model(directory, file_format, min_bytes, repeats)
            for file_format in ("csv", "parquet")
            if args.only in file_format
        ]
        if args.only in "default":
            n_rows, repeats = (2000, 1) if args.quick else (10**6, 5)
            rows.append(benchmark_default_model(directory, n_rows, repeats))
    header = ["file", "rows", "`gpu-anomaly score`", "Polars and NumPy", "time ratio"]
    publish_results(
        args,
        "command-line",
        f"{describe_environment('polars', 'pyarrow')}\n\n{format_markdown_table(header, rows)}",
    )


if __name__ == "__main__":
    main()

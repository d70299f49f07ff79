"""Benchmark scoring a Parquet directory into a directory, in one process and on two workers."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import polars as pl

from bench.command_line import CLI_SCRIPT, fit_mixed_table_models, run_script
from bench.common import (
    describe_environment,
    format_markdown_table,
    make_mixed_table,
    parse_args,
    publish_results,
    report_target,
)
from bench.scale import get_peak_rss, start_local_cluster
from gpu_anomaly import load
from gpu_anomaly.io import read_table, score_table

PRINT_CPU_TIME_AT_EXIT = (
    "import atexit, time; atexit.register(lambda: print(time.process_time()))\n"
)
TRILLION = 10**12
N_MACHINES = 16
CORES_PER_MACHINE = 32
TASK_ROWS = 1_000_000


class ScoreMeasurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure_score_command(directory, data, output, *extra_arguments):
    arguments = ("score", "mixed", data, "-o", f"{output}/", *extra_arguments)
    seconds, stdout = run_script(directory, PRINT_CPU_TIME_AT_EXIT + CLI_SCRIPT, *arguments)
    cpu_seconds, peak_bytes = stdout.split()[-2:]
    return ScoreMeasurement(seconds, float(cpu_seconds), int(peak_bytes) * 1024)


def write_input_directories(directory, n_files, file_rows):
    """Write `n_files` files to few/, and ten hard links to each of them to many/."""
    for name in ("few", "many"):
        (directory / name).mkdir()
    for seed in range(n_files):
        pl.from_arrow(make_mixed_table(file_rows, seed + 1)).write_parquet(
            directory / f"few/{seed}.parquet", compression="snappy"
        )
    for index in range(10 * n_files):
        (directory / f"many/{index}.parquet").hardlink_to(
            directory / f"few/{index % n_files}.parquet"
        )


def have_same_rows_and_flags(first, second):
    first_frame, second_frame = (
        pl.scan_parquet(path / "*.parquet").select("x0", "is_anomaly").collect()
        for path in (first, second)
    )
    return first_frame.equals(second_frame)


def get_cpu_seconds():
    return time.process_time()


def measure_task_overhead(directory, n_tasks, n_rows):
    """Return the CPU seconds per task of the client and scheduler, which run in this process.

    It uses many small tasks, because with a few large ones the overhead is below the noise.
    """
    (directory / "small").mkdir()
    pl.from_arrow(make_mixed_table(n_rows, 1)).write_parquet(directory / "small/0.parquet")
    for index in range(1, n_tasks):
        (directory / f"small/{index}.parquet").hardlink_to(directory / "small/0.parquet")
    model = load(directory / "mixed")
    start = time.process_time()
    with mock.patch("gpu_anomaly.io.partitioning.MAX_TASK_BYTES", 1):
        score_table(model, read_table(directory / "small"), f"{directory}/small-scored/")
    return (time.process_time() - start) / n_tasks


def format_trillion_row_estimate(n_rows, n_bytes, worker_cpu, task_seconds, n_tasks):
    """Extrapolate the measured costs to a trillion rows, as a Markdown table."""
    n_cores = N_MACHINES * CORES_PER_MACHINE
    total_bytes = n_bytes / n_rows * TRILLION
    tasks = n_tasks / n_rows * TRILLION
    rows = [
        [
            "decoding, scoring and encoding",
            f"measured: {worker_cpu / n_rows * 1e9:,.0f} ns a row, on each of {n_cores} cores",
            worker_cpu / n_rows * TRILLION / n_cores,
        ],
        [
            f"reading and writing {total_bytes / 1e12:,.0f} TB",
            f"measured: {n_bytes / n_rows:.0f} bytes a row; assumed: 2 GB/s a machine",
            total_bytes / 2e9 / N_MACHINES,
        ],
        [
            f"the client's and the scheduler's share of {tasks:,.0f} tasks",
            f"measured: {task_seconds * 1e3:.0f} ms a task, on one core",
            task_seconds * tasks,
        ],
    ]
    return format_markdown_table(
        ["stage", "rate", "time"], [[*row[:2], f"{row[2] / 3600:.1f} h"] for row in rows]
    )


def main():
    args = parse_args(__doc__)
    n_files, file_rows = (1, 500) if args.quick else (2, TASK_ROWS)
    n_rows = 10 * n_files * file_rows
    with tempfile.TemporaryDirectory(dir=args.out) as name, start_local_cluster(2) as client:
        fit_mixed_table_models(directory := Path(name), 500 if args.quick else 50_000)
        write_input_directories(directory, n_files, file_rows)
        measure_score_command(directory, "few", "local")  # Warm-up, which compiles the kernels.
        cluster_options = ("--scheduler", client.scheduler.address)
        small_run = measure_score_command(directory, "few", "cluster", *cluster_options)
        small_worker_peak = sum(client.run(get_peak_rss).values())
        initial_worker_cpu = sum(client.run(get_cpu_seconds).values())
        large_run = measure_score_command(directory, "many", "cluster", *cluster_options)
        worker_cpu = sum(client.run(get_cpu_seconds).values()) - initial_worker_cpu
        large_worker_peak = sum(client.run(get_peak_rss).values())
        task_seconds = measure_task_overhead(directory, *((3, 100) if args.quick else (200, 2000)))
        local_run = measure_score_command(directory, "many", "local")
        assert have_same_rows_and_flags(directory / "cluster", directory / "local")
        output_files = list((directory / "cluster").glob("*.parquet"))
        n_bytes = sum(
            path.stat().st_size for path in (*output_files, *(directory / "many").iterdir())
        )
    ratios = {
        "the client's CPU time over a local run's": (
            large_run.cpu_seconds / local_run.cpu_seconds,
            1 / 3,
        ),
        "the job's time over a local run's": (large_run.seconds / local_run.seconds, 1.15),
        "the workers' memory for ten times the rows": (large_worker_peak / small_worker_peak, 1.2),
        "the client's memory for ten times the rows": (
            large_run.peak_bytes / small_run.peak_bytes,
            1.2,
        ),
    }
    for description, (ratio, target) in ratios.items():
        report_target(description, f"{ratio:.2f}x", f"{target:.2f}x", ratio <= target)
    rows = [
        [
            description,
            f"{count:,}",
            f"{run.seconds:.1f} s",
            f"{run.cpu_seconds:.1f} s",
            f"{run.peak_bytes / 1e6:.0f} MB",
            worker_memory,
        ]
        for description, count, run, worker_memory in (
            ("one process", n_rows, local_run, ""),
            ("two workers", n_rows, large_run, f"{large_worker_peak / 1e6:,.0f} MB"),
            (
                "two workers, just started",
                n_rows // 10,
                small_run,
                f"{small_worker_peak / 1e6:,.0f} MB",
            ),
        )
    ]
    header = ["run", "rows", "time", "the command's CPU", "its memory", "the workers' memory"]
    results = format_markdown_table(
        ["ratio", "result"],
        [[description, f"{ratio:.2f}x"] for description, (ratio, _) in ratios.items()],
    )
    publish_results(
        args,
        "storage",
        f"{describe_environment('dask', 'pyarrow')}\n\n"
        f"{format_markdown_table(header, rows)}\n\n{results}",
    )
    publish_results(
        args,
        "trillion",
        format_trillion_row_estimate(n_rows, n_bytes, worker_cpu, task_seconds, len(output_files)),
    )


if __name__ == "__main__":
    main()

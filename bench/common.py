"""Shared benchmark utilities: argument parsing, data, timing and result reporting."""

import argparse
import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_anomaly.execution.threads import get_thread_count

ROOT = Path(__file__).parents[1]
DATASET_SOURCES = {
    "logs": "logs with labelled faults; docs/monitoring.md lists them",
    "Skin_NonSkin.txt": "the UCI Machine Learning Repository's Skin Segmentation data set",
    "adbench": "the .npz files in adbench/datasets/Classical of github.com/Minqi824/ADBench",
    "mixed": "labelled tables with categorical columns as .csv.gz; docs/accuracy.md lists them",
    "transactions.parquet": "the Fraud Detection Handbook's simulated payments, as one file",
    "csv/creditcard_sample.csv": "a sample of the ULB credit-card fraud data",
}


def parse_args(description, required_datasets=()):
    """Parse the command line and create the output directory.

    Exits with a usage error if `--data` lacks one of `required_datasets`, which are keys of
    `DATASET_SOURCES`.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, as a smoke test")
    parser.add_argument("--write-docs", action="store_true", help="replace the results in docs/")
    parser.add_argument("--out", type=Path, default=ROOT / "bench/out", help="output directory")
    parser.add_argument("--only", default="", help="run only the sections whose name contains this")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("GPU_ANOMALY_DATA"),
        help="data directory (default: $GPU_ANOMALY_DATA). "
        + " ".join(f"{name} is {DATASET_SOURCES[name]}." for name in required_datasets),
    )
    args = parser.parse_args()
    if args.write_docs and (args.quick or args.only):
        parser.error("--write-docs cannot be combined with --quick or --only")
    for name in required_datasets:
        if args.data is None or not (args.data / name).exists():
            parser.error(
                f"--data must be a directory that contains {name} ({DATASET_SOURCES[name]}), "
                f"got {args.data}"
            )
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def load_skin(data_directory):
    """Return the pixels (float64, shape (n_rows, 3)) and their labels (int8, 1 for non-skin)."""
    rows = np.loadtxt(data_directory / "Skin_NonSkin.txt")
    return np.ascontiguousarray(rows[:, :3]), (rows[:, 3] == 2).astype(np.int8)


def make_mixed_table(n_rows, seed):
    """Return an Arrow table of 12 numeric and 4 categorical columns, drawn from 32 clusters.

    The categorical columns have 3, 8, 20 and 30 levels, and are correlated with the cluster.
    """
    centers = 3 * np.random.default_rng(0).normal(size=(32, 12))
    rng = np.random.default_rng([seed, 1])
    cluster_indices = rng.integers(32, size=n_rows)
    X = centers[cluster_indices] + rng.normal(size=(n_rows, 12))
    columns = {f"x{index}": column for index, column in enumerate(X.T)}
    for n_levels in (3, 8, 20, 30):
        is_correlated = rng.random(n_rows) < 0.7
        random_codes = rng.integers(n_levels, size=n_rows)
        codes = np.where(is_correlated, cluster_indices % n_levels, random_codes)
        levels = pa.array([f"value {code}" for code in range(n_levels)])
        columns[f"c{n_levels}"] = levels.take(codes)
    return pa.table(columns)


def time_call(function):
    """Call `function` once and return (elapsed seconds, result)."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_min_time(function, repeats=7, timeout=3.0):
    """Return the minimum seconds of `repeats` calls. No call starts after `timeout` seconds."""
    durations = []
    while len(durations) < repeats and sum(durations) < timeout:
        durations.append(time_call(function)[0])
    return min(durations)


def describe_environment(*libraries):
    """Return a sentence with the CPU model and the versions of Python, NumPy and `libraries`."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu_model = match[1] if match else platform.processor()
    if "avx512f" in cpuinfo:
        cpu_model += " with AVX-512"
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", *libraries))
    return (
        f"{cpu_model}, {get_thread_count()} cores; Python {platform.python_version()}, {versions}."
    )


def format_target_status(is_met):
    return "met" if is_met else "**missed**"


def report_target(name, measured, target, is_met):
    """Print a measurement with its target. Targets go to stdout only, not into docs/."""
    print(f"{name}: {measured} (target {target}): {format_target_status(is_met)}", flush=True)


def format_markdown_table(header, rows):
    """Format `header` and `rows` as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish_results(args, name, text):
    """Print `text` and save it as NAME.md in the output directory.

    With --write-docs, it also replaces the text between the markers for `name` in docs/.
    """
    print(f"\n{text}\n", flush=True)
    (args.out / f"{name}.md").write_text(text + "\n")
    if args.write_docs:
        start_marker = f"<!-- {name} -->"
        end_marker = f"<!-- /{name} -->"
        (page,) = (p for p in (ROOT / "docs").glob("*.md") if start_marker in p.read_text())
        prefix, remainder = page.read_text().split(start_marker)
        suffix = remainder.split(end_marker)[1]
        page.write_text(f"{prefix}{start_marker}\n{text}\n{end_marker}{suffix}")


def save_figure(args, figure, name):
    """Save `figure` as NAME.png in the output directory, or in docs/images with --write-docs."""
    output_directory = ROOT / "docs/images" if args.write_docs else args.out
    figure.savefig(output_directory / f"{name}.png", dpi=90)
    print(f"Saved {output_directory / name}.png")

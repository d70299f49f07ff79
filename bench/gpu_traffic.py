"""Launches, waits and allocated bytes of the default calls on GPU rows, counted without a GPU.

The calls run under the CUDA emulator of tests/emulator, which needs g++ and the test extra. Each
array operation counts as a launch. Bytes are those of every allocation, the result included.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from bench.common import format_markdown_table, parse_args, publish_results, report_target
from gpu_anomaly import GaussianDetector, GuidedDetector, MixtureDetector, TableDetector
from gpu_anomaly.utils import devices
from tests.emulator import install_emulator

ROW_COUNT = 256
BUDGET_COLUMNS = 12


class Traffic(NamedTuple):
    launches: float
    waits: float
    bytes_per_row: float

    def __str__(self):
        return f"{self.launches}, {self.waits}, {self.bytes_per_row:,.0f}"

    def is_within(self, budget):
        return all(count <= limit for count, limit in zip(self, budget, strict=True))


BUDGETS = {
    "`TableDetector.predict`": Traffic(20, 2, 60),
    "the same, 3% missing": Traffic(20, 2, 110),
    "`TableDetector.explain`": Traffic(20, 2, 200),
    "`explain`, 3% missing": Traffic(20, 2, 200),
    "`GuidedDetector.predict`": Traffic(20, 2, 200),
}
"""For float32 rows of `BUDGET_COLUMNS` numbers."""


def make_clusters(row_count, column_count, seed):
    centers = 3 * np.random.default_rng(0).normal(size=(32, column_count))
    random = np.random.default_rng([seed, 1])
    rows = random.choice(centers, row_count) + random.normal(size=(row_count, column_count))
    return rows.astype(np.float32)


def make_calls(column_count):
    """Return each call by name, with the host rows that it takes."""
    train = make_clusters(4000, column_count, seed=1)
    labels = np.isin(np.arange(len(train)), np.argsort(train[:, 0])[-20:])
    complete = make_clusters(2 * ROW_COUNT, column_count, seed=2)
    is_missing = np.random.default_rng(3).random(complete.shape) < 0.03
    incomplete = np.where(is_missing, np.nan, complete)

    def fit(detector, y=None):
        return detector(device="cpu").fit(train, y).set_params(device="auto")

    model = fit(TableDetector)
    return {
        "`GaussianDetector.predict`": (fit(GaussianDetector).predict, complete),
        "`MixtureDetector.predict`": (fit(MixtureDetector).predict, complete),
        "`TableDetector.predict`": (model.predict, complete),
        "the same, 3% missing": (model.predict, incomplete),
        "`TableDetector.explain`": (model.explain, complete),
        "`explain`, 3% missing": (model.explain, incomplete),
        "`GuidedDetector.predict`": (fit(GuidedDetector, labels).predict, complete),
    }


def measure_traffic(emulator, call, rows):
    """Count a warm call. Bytes per row are the growth from half the rows to all of them."""
    half, whole = (devices.get_gpu().put(each) for each in (rows[: len(rows) // 2], rows))
    call(whole)
    allocated = []
    for device_rows in (half, whole):
        counts_before, bytes_before = Counter(emulator.counts), emulator.allocated_bytes
        call(device_rows)
        allocated.append(emulator.allocated_bytes - bytes_before)
    counts = emulator.counts - counts_before
    bytes_per_row = (allocated[1] - allocated[0]) / (whole.shape[0] - half.shape[0])
    return Traffic(counts["launches"], counts["waits"], bytes_per_row)


def main():
    args = parse_args(__doc__)
    widths = [BUDGET_COLUMNS] if args.quick else [3, BUDGET_COLUMNS, 64, 256]
    measured = {}
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        emulator = install_emulator(patch, Path(directory))
        for width in widths:
            for name, (call, rows) in make_calls(width).items():
                measured.setdefault(name, {})[width] = measure_traffic(emulator, call, rows)
    is_met = {name: measured[name][BUDGET_COLUMNS].is_within(b) for name, b in BUDGETS.items()}
    for name, budget in BUDGETS.items():
        report_target(name, measured[name][BUDGET_COLUMNS], budget, is_met[name])
    header = ["call", *(f"{width} columns" for width in widths), f"budget at {BUDGET_COLUMNS}"]
    rows = [[name, *counts.values(), BUDGETS.get(name, "")] for name, counts in measured.items()]
    publish_results(args, "gpu-traffic", format_markdown_table(header, rows))
    return int(not all(is_met.values()))


if __name__ == "__main__":
    sys.exit(main())

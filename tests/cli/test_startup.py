"""Scoring a small file in a fresh process imports none of the slow libraries."""

import gc
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import TableDetector
from gpu_anomaly.cli import app
from tests.cli.helpers import run_cli
from tests.helpers import make_gaussian_rows

SCORE_SCRIPT = """
import atexit, sys
slow_modules = {"numba", "scipy", "sklearn", "dask", "matplotlib", "numpy.f2py"}
atexit.register(lambda: print("loaded:", *sorted(slow_modules & set(sys.modules))))
from gpu_anomaly.cli.app import main
main()
"""


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_small_score_imports_no_slow_library(tmp_path, name):
    frame = pd.DataFrame(make_gaussian_rows(2000), columns=list("abc")).assign(
        kind=["x", "y"] * 1000
    )
    frame["when"] = np.datetime64("2024-01-01", "ns") + np.arange(2000) * 1_000_000_007
    frame.loc[5, "a"], frame.loc[7, "b"] = np.nan, 30
    model = TableDetector().fit(frame[10:])
    model.save(tmp_path / "model")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    paths = [tmp_path / "model", tmp_path / name, "-o", tmp_path / "out.csv"]
    environment = os.environ | {"GPU_ANOMALY_KERNELS": "auto"}
    stdout = subprocess.check_output(
        [sys.executable, "-c", SCORE_SCRIPT, "score", *paths], env=environment
    )
    assert stdout.decode().splitlines()[-1] == "loaded:"
    actual, expected = pd.read_csv(tmp_path / "out.csv"), model.annotate(frame)
    np.testing.assert_allclose(actual["anomaly_score"], expected["anomaly_score"], rtol=1e-5)


def test_in_process_command_leaves_no_objects_frozen():
    app._import_command_module.cache_clear()
    run_cli("info")
    assert gc.get_freeze_count() == 0

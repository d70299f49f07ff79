"""A Hive-partitioned directory is the same table for every reader."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, TableDetector, load
from gpu_anomaly.io import read_table
from tests.cli.helpers import read_column, read_output, run_cli


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"x": rng.normal(size=600), "y": rng.normal(size=600)})
    frame["site"] = rng.choice(["north", "a b/c"], 600)
    frame["line"] = rng.choice([1, 2, 3], 600)
    frame["x"] += frame["line"]
    frame.to_parquet("hive", partition_cols=["site", "line"])
    return pd.read_parquet("hive")


def test_pandas_dask_and_cli_fit_the_same_model(frame):
    run_cli("fit", "hive", "-o", "model", "--detector", "gaussian")
    cli_model = load("model")
    assert cli_model.columns_ == ["x", "y", "site", "line"]
    for table in (frame, dd.read_parquet("hive"), read_table("hive/*/*/*.parquet")):
        model = TableDetector(GaussianDetector()).fit(table)
        assert_allclose(model.decision_function(frame), cli_model.decision_function(frame))


def test_patterns_and_single_files_keep_hive_keys(frame):
    model = TableDetector(GaussianDetector()).fit(frame)
    model.save("model")
    north = frame[frame["site"] == "north"]
    for paths, rows in (
        (["hive/**/*.parquet"], frame),
        (sorted(Path("hive").rglob("*.parquet")), frame),
        (["hive/site=north"], north),
        (Path("hive/site=north/line=2").iterdir(), north[north["line"] == 2]),
    ):
        run_cli("score", "model", *paths, "-o", "out.csv")
        assert [row["site"] for row in read_output("out.csv")] == list(rows["site"])
        assert_allclose(read_column("out.csv"), model.decision_function(rows))


def test_fixed_hive_key_is_not_a_feature(frame):
    assert TableDetector().fit(read_table("hive/site=north")).columns_ == ["x", "y", "line"]


def test_default_partition_is_read_as_null():
    frame = pd.DataFrame({"x": np.arange(4.0), "site": ["a", None] * 2})
    frame.to_parquet("hive", partition_cols=["site"])
    sites = [batch.cells["site"].to_pylist() for batch in read_table("hive").source.iter_batches()]
    assert sites == [[None, None], ["a", "a"]]

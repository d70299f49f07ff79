import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import GaussianDetector, TableDetector
from tests.cli.conftest import small_batches, temporary_working_directory  # noqa: F401


@pytest.fixture(scope="package")
def cluster():
    """Two in-process workers, which start quickly. test_cluster.py uses separate processes."""
    from distributed import LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, monkeypatch):
    """A client with the minimum task size reduced, so that a small file yields several tasks."""
    from distributed import Client

    monkeypatch.setattr("gpu_anomaly.io.partitioning.MIN_TASK_BYTES", 1)
    monkeypatch.setattr("gpu_anomaly.io.layout.text._HEAD_BYTES", 1500)
    for module in ("grid", "text"):
        monkeypatch.setattr(f"gpu_anomaly.io.layout.{module}.SUBTOTAL_SAMPLE_ROWS", 50)
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="package")
def frame_and_model():
    """A frame with a categorical column, missing values and a label, and a model fitted to it."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 2)).round(4), columns=["x", "y"])
    frame["site"] = np.sort(rng.choice(["east", "north", "west"], 2000))
    frame["fault"] = (np.arange(2000) % 97 == 5).astype(int)
    frame["x"] += 7 * frame["fault"]
    frame.loc[7::101, "y"] = np.nan
    model = TableDetector(GaussianDetector(), exclude=["fault"]).fit(frame, frame["fault"])
    return frame, model

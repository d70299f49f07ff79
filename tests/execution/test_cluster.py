"""A real scheduler and two worker processes, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, NearestSelf, TableDetector, VorNSA, evaluate
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import ColumnInfo
from gpu_anomaly.execution.streaming import StreamingDataset
from tests.helpers import make_gaussian_rows, make_labelled_rows

distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(180),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
]
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


@contextmanager
def start_dask_process(*arguments):
    command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK_OPTIONS]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    scheduler_file = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    worker = ("worker", "--scheduler-file", scheduler_file, "--no-nanny", "--nthreads", 1)
    with ExitStack() as stack:
        stack.enter_context(
            start_dask_process("scheduler", "--port", 0, "--scheduler-file", scheduler_file)
        )
        workers = [stack.enter_context(start_dask_process(*worker)) for _ in range(2)]
        client = stack.enter_context(
            distributed.Client(scheduler_file=str(scheduler_file), timeout=90, set_as_default=False)
        )
        client.wait_for_workers(2, timeout=90)
        yield client, workers, json.loads(scheduler_file.read_text())["address"]


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster[2]) as client:
        yield client


def pop_model_counts():
    """On a worker, return and reset the counts of unpickled models and prepared kernels."""
    from gpu_anomaly.algorithms.base import Scorer
    from gpu_anomaly.kernels import dispatch

    counts = vars(distributed).setdefault("model_counts", {})
    if not counts:
        for owner, name in ((Scorer, "__setstate__"), (dispatch, "_build_kernel")):

            def count_call(*arguments, name=name, original=getattr(owner, name)):  # noqa: B008
                counts[name] += 1
                return original(*arguments)

            setattr(owner, name, count_call)
    previous_counts = dict(counts)
    counts.update(__setstate__=0, _build_kernel=0)
    return previous_counts


def kill_after_write(name, dask_worker):
    """Make the worker `name` kill itself after it writes a partition, before it reports that."""
    from gpu_anomaly.io.writers import StagingWriter

    def write(self, scored, original=StagingWriter.write):
        original(self, scored)
        os.kill(os.getpid(), signal.SIGKILL)

    if dask_worker.name == name:
        StagingWriter.write = write


def delay_block(block):
    time.sleep(0.1)
    return block


@pytest.mark.parametrize("cls", [GaussianDetector, VorNSA, NearestSelf])
def test_results_match_numpy_in_row_order(client, cls):
    X, y = make_labelled_rows(6000)
    rows, labels = da.from_array(X, chunks=(500, 2)), da.from_array(y, chunks=700)
    model, expected = cls().fit(rows, labels).calibrate(rows), cls().fit(X, y).calibrate(X)
    for name in ("predict", "decision_function", "explain", "p_value"):
        assert_allclose(getattr(model, name)(rows).compute(), getattr(expected, name)(X), atol=1e-9)
    assert evaluate(labels, model.predict(rows)) == evaluate(y, expected.predict(X))


def test_model_is_sent_and_prepared_once_per_worker(client):
    model, rows = (
        NearestSelf().fit(make_gaussian_rows(1000)),
        da.from_array(make_gaussian_rows(4000), chunks=(100, 3)),
    )
    client.run(pop_model_counts)
    model.predict(rows.map_blocks(delay_block)).compute()
    assert (
        list(client.run(pop_model_counts).values()) == [{"__setstate__": 1, "_build_kernel": 1}] * 2
    )
    model.decision_function(rows).compute()
    assert [counts["_build_kernel"] for counts in client.run(pop_model_counts).values()] == [0, 0]


def test_cli_uses_cluster(cluster, client, tmp_path):
    from tests.cli.helpers import read_output, run_cli

    X = make_gaussian_rows(5000)
    np.save(tmp_path / "rows.npy", X)
    client.run(pop_model_counts)
    scheduler_options = ("--scheduler", cluster[2])
    run_cli("fit", tmp_path / "rows.npy", "-o", tmp_path / "model.npz", *scheduler_options)
    run_cli(
        "score",
        tmp_path / "model.npz",
        tmp_path / "rows.npy",
        "-o",
        tmp_path / "out.csv",
        *scheduler_options,
    )
    assert sum(counts["__setstate__"] for counts in client.run(pop_model_counts).values()) >= 1
    scores = [float(row["anomaly_score"]) for row in read_output(tmp_path / "out.csv")]
    assert_allclose(scores, TableDetector().fit(X).decision_function(X), rtol=1e-6)


def test_worker_loss_during_stream_upload_gives_same_model(cluster, client):
    X = make_gaussian_rows(5000)
    with start_dask_process("worker", cluster[2], "--no-nanny", "--nthreads", 1) as extra_worker:
        client.wait_for_workers(3, timeout=90)

        def generate_partitions():
            for index, rows in enumerate(np.split(X, 50)):
                if index == 25:
                    extra_worker.kill()
                yield MatrixPartition(rows, index=index, start=100 * index)

        stream = StreamingDataset(
            iter_partitions=generate_partitions,
            columns=ColumnInfo(3),
            device="cpu",
            client=client,
            is_converted=True,
        )
        model = GaussianDetector().fit(stream)
    assert extra_worker.returncode == -9
    assert_allclose(model.covariance_, np.cov(X.T, bias=True))


def test_worker_loss_during_directory_write_duplicates_no_row(cluster, client, tmp_path):
    import pandas as pd

    from gpu_anomaly.io import read_table, score_table

    X = make_gaussian_rows(6000)
    (tmp_path / "in").mkdir()
    for index, rows in enumerate(np.split(X, 12)):
        np.save(tmp_path / f"in/{index}.npy", rows)
    model = GaussianDetector().fit(X)
    with start_dask_process(
        "worker", cluster[2], "--no-nanny", "--nthreads", 1, "--name", "x"
    ) as extra_worker:
        client.wait_for_workers(3, timeout=90)
        client.run(kill_after_write, "x")
        with mock.patch("gpu_anomaly.io.partitioning.MIN_TASK_BYTES", 1):
            score_table(model, read_table(tmp_path / "in"), f"{tmp_path}/out/")
        assert extra_worker.wait(30) == -signal.SIGKILL
    assert len(list((tmp_path / "out").iterdir())) == 12 + 1
    assert_allclose(pd.read_parquet(tmp_path / "out")["anomaly_score"], model.decision_function(X))


def test_worker_loss_during_scoring_loses_and_duplicates_no_row(cluster, client):
    """This must run last, because it leaves the cluster with one worker."""
    X = make_gaussian_rows(6000)
    model, rows = VorNSA().fit(X[:500]), da.from_array(X, chunks=(100, 3)).map_blocks(delay_block)
    blocks = client.compute(model.decision_function(rows).to_delayed().tolist())
    while sum(block.done() for block in blocks) < 10:
        time.sleep(0.02)
    assert not all(block.done() for block in blocks)
    cluster[1][0].kill()
    assert_array_equal(np.concatenate(client.gather(blocks)), model.decision_function(X))
    assert len(client.nthreads()) == 1

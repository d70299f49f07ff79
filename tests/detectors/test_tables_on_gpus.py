"""Tests of the table pipeline on the emulator, and on a real GPU if there is one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import Monitor, TableDetector, detect
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.utils import devices
from tests.helpers import parametrize_gpu_backends

ALWAYS_GPU_COSTS = devices.GpuCosts(startup_ns=0, per_call_ns=-1e9, per_byte_ns=0)


def make_mixed_rows(n_rows, seed=0, missing_rate=0.03):
    """Return 3 clustered columns with missing values, a skewed amount, a boolean and a port."""
    random = np.random.default_rng(seed)
    cluster = random.integers(3, size=n_rows)
    numbers = random.normal(size=(n_rows, 3)) + 5 * cluster[:, None]
    numbers[random.random((n_rows, 3)) < missing_rate] = np.nan
    amount = random.lognormal(0, 2.5, n_rows)
    port = np.array([22, 80, 443])[cluster]
    return np.column_stack([numbers, amount, cluster == 1, port]).astype(np.float32)


@pytest.fixture(scope="module")
def reference():
    return TableDetector(device="cpu").fit(make_mixed_rows(900))


@pytest.fixture
def model(reference):
    return TableDetector()._set_model(reference.model_)


@pytest.fixture
def downloaded_shapes(monkeypatch):
    """A list that records the shape of each array copied from a GPU to the host."""
    shapes = []

    def wrap_download(method):
        def record_download(gpu, array, *out):
            shapes.append(array.shape)
            return method(gpu, array, *out)

        return record_download

    for name in ("get", "get_into"):
        monkeypatch.setattr(
            devices.CudaDevice, name, wrap_download(getattr(devices.CudaDevice, name))
        )
    return shapes


def get_max_matrix_rows(shapes):
    """Return the maximum row count among the `shapes` with more than one value per row."""
    return max((shape[0] for shape in shapes if np.prod(shape[1:]) > 1), default=0)


@parametrize_gpu_backends
def test_results_stay_on_input_device_in_float32(xp, model, reference, downloaded_shapes):
    X = make_mixed_rows(300, seed=1)
    methods = ("decision_function", "explain", "predict")
    results = [getattr(model, method)(xp.put(X)) for method in methods]
    assert max(map(np.prod, downloaded_shapes)) <= 4  # flags, and the distinct values of a category
    for method, result, dtype in zip(methods, results, ("f4", "f4", "i1"), strict=True):
        assert xp.get(result).dtype == dtype
        assert_allclose(xp.get(result), getattr(reference, method)(X), rtol=1e-4, atol=1e-4)


@parametrize_gpu_backends
def test_key_lookup_runs_on_input_device(xp, downloaded_shapes, rng):
    X = make_mixed_rows(2000, seed=1, missing_rate=0)[:, :3]
    customers = rng.integers(100, size=len(X))
    amounts = rng.lognormal(rng.normal(3, 1, 100)[customers], 0.1)
    X = np.column_stack([X, amounts, 1000 + 7 * customers]).astype("f4")
    model = TableDetector().fit(xp.put(X))
    assert model.plan_["column_5"].role == "key"
    downloaded_shapes.clear()
    scores = model.decision_function(xp.put(X))
    assert max(map(np.prod, downloaded_shapes), default=0) <= 1
    assert_allclose(xp.get(scores), model.decision_function(X), rtol=1e-4, atol=1e-4)


@parametrize_gpu_backends
def test_reasons_download_only_flagged_rows(xp, model, reference, downloaded_shapes):
    X = make_mixed_rows(300, seed=1)
    X[7, 0] = 99
    assert model.reasons(xp.put(X)) == reference.reasons(X)
    results = model.annotate(xp.put(X))
    assert 0 < get_max_matrix_rows(downloaded_shapes) < 30
    expected = reference.annotate(X).filter(like="anomaly")
    pd.testing.assert_frame_equal(results, expected, rtol=1e-4, atol=1e-4)


@parametrize_gpu_backends
@pytest.mark.parametrize("job", [detect, TableDetector().fit], ids=["detect", "fit"])
def test_fit_downloads_only_samples(xp, downloaded_shapes, job):
    n_rows = 70_001
    job(xp.put(make_mixed_rows(n_rows, missing_rate=0.001)))
    assert 0 < get_max_matrix_rows(downloaded_shapes) < n_rows


@parametrize_gpu_backends
def test_detect_matches_cpu(xp):
    X = make_mixed_rows(500)
    expected = detect(X, device="cpu").filter(like="anomaly")
    pd.testing.assert_frame_equal(detect(xp.put(X)), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_rows_on_second_gpu_are_scored_on_that_gpu(emulator, reference, device):
    gpu = devices.get_gpu(1)
    emulator.cuda.runtime.setDevice(0)
    X = make_mixed_rows(200, seed=1)
    model = TableDetector(device=device).fit(gpu.put(make_mixed_rows(900)))
    scores = model.decision_function(gpu.put(X))
    model.annotate(gpu.put(X))
    model.reasons(gpu.put(X))
    detect(gpu.put(X), device=device)
    assert {launch.device for launch in emulator.launches} == {1}
    assert_allclose(gpu.get(scores), reference.decision_function(X), rtol=1e-3, atol=1e-3)


def test_table_scoring_synchronizes_once_per_batch(emulator, model, monkeypatch):
    X = devices.get_gpu().put(make_mixed_rows(512, seed=1))
    model.predict(X)
    waits = []
    for size in (512, 128):
        monkeypatch.setattr(
            MatrixPartition, "_compute_batch_size", lambda *arguments, size=size: size
        )
        before = emulator.counts["waits"]
        model.predict(X)
        waits.append(emulator.counts["waits"] - before)
    assert waits[1] - waits[0] <= 3
    assert waits[0] <= 4 + 2 * 2  # and twice for each category, to read its distinct values


@parametrize_gpu_backends
@pytest.mark.filterwarnings("ignore:You are comparing")  # the emulator's dtypes are not NumPy's
def test_dask_result_meta_matches_block_type(xp, model, reference, monkeypatch):
    da = pytest.importorskip("dask.array")
    X = make_mixed_rows(200, seed=1)
    blocks = {("rows", index, 0): xp.put(block) for index, block in enumerate(np.split(X, 2))}
    lazy = da.Array(blocks, "rows", ((100, 100), (6,)), meta=xp.put(X[:0]))
    for method in ("predict", "decision_function", "explain"):
        result = getattr(model, method)(lazy)
        first_block = result.to_delayed().ravel()[0].compute(scheduler="sync")
        assert devices.get_device(result._meta) is xp.device
        assert_allclose(
            xp.get(first_block), getattr(reference, method)(X[:100]), rtol=1e-4, atol=1e-4
        )
    monkeypatch.setattr(da.Array, "rechunk", lambda array, chunks: array)  # requires NumPy dtypes
    frame = model.annotate(lazy)
    assert list(frame.columns) == list(frame.compute(scheduler="sync").columns)


def test_tables_and_logs_fall_back_to_cpu_when_out_of_memory(
    emulator, model, reference, monkeypatch
):
    X = pd.DataFrame(make_mixed_rows(900, seed=1, missing_rate=0)[:, :3])
    expected = Monitor(device="cpu").fit(X[:600]).decision_function(X[600:])
    devices.get_gpu()
    emulator.capacity = 0
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    assert_allclose(Monitor().fit(X[:600]).decision_function(X[600:]), expected)
    assert_array_equal(model.predict(make_mixed_rows(200)), reference.predict(make_mixed_rows(200)))
    assert emulator.counts["failed_allocations"]


def write_train_test_files(source, directory, row_slices):
    """Write two `row_slices` of `source`, with its header, as CSV files. Return their paths."""
    lines = pd.read_csv(source, sep="\0", header=None, dtype=str)[0].tolist()
    paths = directory / "train.csv", directory / "test.csv"
    for path, row_slice in zip(paths, row_slices, strict=True):
        path.write_text("\n".join([lines[0], *lines[1:][row_slice]]) + "\n")
    return paths


@parametrize_gpu_backends
@pytest.mark.parametrize("name", ["adult", "nsl_kdd"])
@pytest.mark.slow
def test_real_table_results_match_cpu(xp, data_directory, tmp_path, name):
    read_table = pytest.importorskip("gpu_anomaly.io.datasets").read_table
    is_emulated = xp.name == "emulator"
    row_slices = (
        [slice(800), slice(800, 1000)] if is_emulated else [slice(0, None, 2), slice(1, None, 2)]
    )
    paths = write_train_test_files(data_directory / f"mixed/{name}.csv.gz", tmp_path, row_slices)
    results = {}
    for device in ("cpu", "cuda"):
        train, test = (read_table(path, label="label", device=device) for path in paths)
        model = TableDetector(device=device).fit(train)
        results[device] = model.decision_function(test), model.predict(test), model.reasons(test)
    assert results["cpu"][1].any()
    assert_allclose(results["cuda"][0], results["cpu"][0], rtol=1e-6, atol=1e-6)
    assert_array_equal(results["cuda"][1], results["cpu"][1])
    assert results["cuda"][2] == results["cpu"][2]


@parametrize_gpu_backends
def test_skin_pixel_labels_match_cpu(xp, data_directory):
    table = np.loadtxt(data_directory / "Skin_NonSkin.txt", dtype=np.float32)
    table = table if xp.name == "cupy" else table[::100]
    pixels, is_skin = np.ascontiguousarray(table[:, :3]), table[:, 3] == 1
    model = TableDetector().fit(pixels[is_skin])
    labels = model.predict(pixels)
    assert labels[~is_skin].mean() > 0.9
    assert_array_equal(xp.get(model.predict(xp.put(pixels))), labels)


@parametrize_gpu_backends
def test_real_log_incidents_match_cpu(xp, data_directory, tmp_path):
    read_table = pytest.importorskip("gpu_anomaly.io.datasets").read_table
    paths = write_train_test_files(
        data_directory / "skab/valve1_0.csv", tmp_path, [slice(400), slice(400, 800)]
    )
    results = {}
    for device in ("cpu", "cuda"):
        train, test = (read_table(path, label="anomaly", device=device) for path in paths)
        model = Monitor(device=device).fit(train)
        results[device] = model.decision_function(test), model.incidents(test).to_pandas()
    assert len(results["cpu"][1])
    assert_allclose(results["cuda"][0], results["cpu"][0], rtol=1e-6, atol=1e-6)
    pd.testing.assert_frame_equal(results["cuda"][1], results["cpu"][1], rtol=1e-6)


@parametrize_gpu_backends
def test_monitor_scores_on_input_device(xp, downloaded_shapes):
    X = make_mixed_rows(900, missing_rate=0)[:, :3]
    model = Monitor(device="cpu").fit(X[:600])
    expected = model.decision_function(X[600:])
    scores = model.set_params(device="auto").decision_function(xp.put(X[600:]))
    assert get_max_matrix_rows(downloaded_shapes) == 0
    assert_allclose(xp.get(scores), expected, rtol=1e-4, atol=1e-4)

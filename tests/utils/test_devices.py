"""Tests of device selection, streaming and out-of-memory recovery, on two emulated GPUs."""

import pickle
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import GaussianDetector, MixtureDetector, NearestSelf, VorNSA, evaluate, load
from gpu_anomaly.algorithms.training import compute_partition_moments
from gpu_anomaly.baselines import RNSA
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.kernels.cuda import launch as cuda_launch
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.utils import devices
from tests import cudf_stub
from tests.helpers import make_gaussian_rows, make_labelled_rows

MAIN_DETECTORS = [GaussianDetector, VorNSA, NearestSelf, MixtureDetector]
ALWAYS_GPU_COSTS = devices.GpuCosts(startup_ns=0, per_call_ns=-1e9, per_byte_ns=0)


def test_cuda_without_gpu_error_names_cause(make, tmp_path):
    if devices.diagnose_gpu() is None:
        pytest.skip("there is a GPU")
    model = make().fit(make_gaussian_rows(300))
    model.save(tmp_path / "model")
    for call in (
        lambda: make(device="cuda").fit(make_gaussian_rows(300)),
        lambda: model.set_params(device="cuda:1").predict(make_gaussian_rows(3)),
        lambda: load(tmp_path / "model", device="cuda"),
    ):
        with pytest.raises(RuntimeError, match=r"CuPy is not installed|no NVIDIA driver"):
            call()


def set_batch_budget(monkeypatch, byte_count):
    """Limit a batch on a GPU to `byte_count`, for both host and device input."""
    monkeypatch.setattr(devices.CudaDevice, "memory_budget", byte_count)
    monkeypatch.setattr("gpu_anomaly.execution.batching._RESIDENT_BUDGET_FACTOR", 1)


@pytest.mark.parametrize("cls", MAIN_DETECTORS)
@pytest.mark.parametrize(
    ("input_location", "device", "expected_gpus"),
    [
        (1, "auto", {1}),
        (1, "cuda", {1}),
        (1, "cuda:0", {0}),
        (1, "cpu", set()),
        (None, "cuda:1", {1}),
    ],
)
def test_results_return_to_input_device(emulator, cls, input_location, device, expected_gpus):
    input_device = devices.CPU if input_location is None else devices.get_gpu(input_location)
    X, y = make_labelled_rows(200)
    model = (
        cls(device=device)
        .fit(input_device.put(make_gaussian_rows(300)))
        .calibrate(input_device.put(make_gaussian_rows(99, seed=2)))
    )
    reference = (
        cls(device="cpu").fit(make_gaussian_rows(300)).calibrate(make_gaussian_rows(99, seed=2))
    )
    for method in ("predict", "decision_function", "explain", "p_value"):
        result = getattr(model, method)(input_device.put(X))
        assert devices.get_device(result) is input_device
        assert_allclose(input_device.get(result), getattr(reference, method)(X), atol=1e-9)
    assert {launch.device for launch in emulator.launches} == expected_gpus
    assert evaluate(y, model.predict(input_device.put(X))) == evaluate(y, reference.predict(X))


def test_out_of_range_gpu_index_is_rejected(emulator):
    with pytest.raises(RuntimeError, match="only 2 GPU"):
        GaussianDetector(device="cuda:2").fit(make_gaussian_rows(300))


@pytest.mark.parametrize("cls", MAIN_DETECTORS)
def test_second_gpu_creates_no_context_on_first(emulator, monkeypatch, cls):
    set_batch_budget(monkeypatch, 4 * 24 * 150)  # several batches, on other threads
    emulator.unavailable_devices.add(0)
    X, reference = make_gaussian_rows(400, seed=1), cls(device="cpu").fit(make_gaussian_rows(300))
    model = cls(device="cuda:1").fit(make_gaussian_rows(300))
    for rows in (X, devices.get_gpu(1).put(X)):
        for method in ("predict", "decision_function", "explain"):
            result = devices.to_host(getattr(model, method)(rows))
            assert_allclose(result, getattr(reference, method)(X), atol=1e-9)
    assert emulator.contexts == {1}
    with pytest.raises(RuntimeError, match="on GPU 0: cudaErrorDevicesUnavailable"):
        model.set_params(device="cuda:0").predict(X)


def test_log_density_and_cudf_labels_stay_on_their_gpu(emulator):
    (X, y), put = make_labelled_rows(200), devices.get_gpu(1).put
    emulator.cuda.runtime.setDevice(0)
    series = cudf_stub.from_pandas(pd.Series(y))
    model, reference = GaussianDetector().fit(put(X), series), GaussianDetector().fit(X, y)
    assert_allclose(devices.to_host(model.log_density(put(X))), reference.log_density(X))
    assert evaluate(series, model.predict(put(X))) == evaluate(y, reference.predict(X))


def test_initialization_failure_is_not_cached(emulator, monkeypatch):
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    emulator.unavailable_devices.add(0)
    model = GaussianDetector().fit(make_gaussian_rows(300))
    assert not emulator.launches
    devices.get_gpu(1)
    emulator.unavailable_devices.clear()
    model.set_params(device="cuda:0").predict(make_gaussian_rows(5))
    assert [launch.device for launch in emulator.launches] == [0]


def test_current_device_is_restored(emulator):
    emulator.empty(1)
    GaussianDetector(device="cuda:1").fit(make_gaussian_rows(300)).predict(make_gaussian_rows(5))
    assert emulator.cuda.runtime.getDevice() == 0


def test_host_rows_stream_in_bounded_batches_and_model_is_uploaded_once(emulator, monkeypatch):
    set_batch_budget(monkeypatch, 4 * 24 * 500)
    monkeypatch.setattr("gpu_anomaly.execution.batching.get_thread_count", lambda: 2)
    model, X = GaussianDetector().fit(make_gaussian_rows(300)), make_gaussian_rows(5100, seed=1)
    expected = model.decision_function(X)
    for _ in range(2):
        assert_allclose(model.set_params(device="cuda").decision_function(X), expected)
    assert sorted(emulator.uploads) == [(3, 3)] * 2 + [(100, 3)] * 2 + [(500, 3)] * 20
    assert emulator.pinned_buffer_count in (1, 2)  # one per thread
    assert not emulator.counts["early_releases"]


@pytest.mark.parametrize(
    ("convert", "expected_upload"),
    [
        (lambda X: pd.DataFrame(dict(enumerate(X.T))), ((3, 200), "f8")),
        (lambda X: np.asfortranarray(X, "i2"), ((3, 200), "i2")),
        (lambda X: X.astype("u1")[::-1][::-1], ((200, 3), "u1")),
        (lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2], ((200, 3), "f8")),
        (lambda X: X.astype(">i4"), ((200, 3), "f8")),
        (lambda X: X.astype(np.longdouble), ((200, 3), "f8")),
    ],
)
def test_transpose_and_upcast_run_on_gpu(emulator, monkeypatch, rng, convert, expected_upload):
    X, uploads, upload = rng.integers(0, 99, (200, 3)).astype(float), [], emulator._upload
    model = GaussianDetector().fit(X)
    expected = model.decision_function(X)
    monkeypatch.setattr(emulator, "_upload", lambda a, b: (uploads.append(b), upload(a, b)))
    assert_allclose(model.set_params(device="cuda").decision_function(convert(X)), expected)
    assert [(array.shape, array.dtype) for array in uploads] == [expected_upload]


def test_strided_device_rows(emulator):
    model, X = GaussianDetector().fit(make_gaussian_rows(300)), make_gaussian_rows(400, 6)
    scores = model.decision_function(devices.get_gpu().put(X)[::2, ::2])
    assert_allclose(devices.to_host(scores), model.decision_function(X[::2, ::2]))


def test_auto_uses_gpu_only_if_savings_exceed_transfer_cost(emulator, monkeypatch):
    model = NearestSelf(device="cpu").fit(make_gaussian_rows(333, 45)).set_params(device="auto")
    monkeypatch.setattr(devices, "COSTS", devices.COSTS._replace(startup_ns=0, per_call_ns=1e3))
    monkeypatch.setattr("gpu_anomaly.execution.batching.get_thread_count", lambda: 2)
    model.predict(make_gaussian_rows(1, 45).astype("f4"))
    assert not emulator.launches
    model.predict(make_gaussian_rows(200, 45).astype("f4"))
    assert emulator.launches


def test_auto_initializes_gpu_once_savings_reach_startup_cost(emulator, monkeypatch):
    monkeypatch.setattr(
        devices, "COSTS", devices.GpuCosts(startup_ns=100, per_call_ns=10, per_byte_ns=1)
    )
    select_device = partial(devices.select_device, "auto", devices.CPU, n_bytes=10)
    assert [select_device(ns).name for ns in (60, 15, 60)] == ["cpu"] * 3
    assert not emulator.contexts
    assert [select_device(ns).name for ns in (60, 21, 19)] == ["cuda:0", "cuda:0", "cpu"]


@pytest.mark.parametrize("limit", ["max_allocation_bytes", "capacity"])
def test_out_of_memory_retries_with_smaller_batches(emulator, limit):
    X = make_gaussian_rows(4000)
    expected = GaussianDetector().fit(X)
    setattr(emulator, limit, 24 * 3900 if limit == "max_allocation_bytes" else 24 * 4500)
    model = GaussianDetector(device="cuda").fit(X)
    assert_allclose(model.covariance_, expected.covariance_)
    assert_allclose(model.decision_function(X), expected.decision_function(X))
    assert (500, 3) in emulator.uploads


@pytest.mark.parametrize("cls", MAIN_DETECTORS)
@pytest.mark.parametrize(
    "error",
    [
        MemoryError,
        partial(RuntimeError, "CUBLAS_STATUS_NOT_INITIALIZED"),
        partial(RuntimeError, "CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
    ],
)
def test_out_of_memory_raises_unless_device_is_auto(emulator, monkeypatch, cls, error):
    X = make_gaussian_rows(1000, seed=1)
    expected = cls(device="cpu").fit(make_gaussian_rows(300)).decision_function(X)
    devices.get_gpu()
    emulator.capacity, emulator.out_of_memory_error = 0, error
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    model = cls().fit(make_gaussian_rows(300))
    assert_allclose(model.decision_function(X), expected)
    assert emulator.counts["failed_allocations"]
    with pytest.raises(MemoryError):
        model.set_params(device="cuda").predict(X)


def test_other_gpu_errors_propagate(emulator, monkeypatch):
    model = GaussianDetector().fit(make_gaussian_rows(300))
    devices.get_gpu()
    emulator.capacity = 0
    emulator.out_of_memory_error = partial(RuntimeError, "cudaErrorIllegalAddress")
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        model.predict(make_gaussian_rows(5))


def test_oversized_model_upload_is_attempted_once_per_thread(emulator, monkeypatch):
    model = NearestSelf(device="cpu").fit(make_gaussian_rows(3000))
    X = make_gaussian_rows(20_000, seed=1)
    expected = model.decision_function(X)
    emulator.max_allocation_bytes = 24 * 1000
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    monkeypatch.setattr(devices.CudaDevice, "memory_budget", 100_000)
    monkeypatch.setattr("gpu_anomaly.execution.batching.get_thread_count", lambda: 2)
    assert_array_equal(model.set_params(device="auto").decision_function(X), expected)
    assert emulator.counts["failed_allocations"] in (1, 2)


@pytest.mark.parametrize("input_location", ["host", "gpu"])
def test_out_of_memory_during_fit_processes_each_row_once(emulator, monkeypatch, input_location):
    monkeypatch.setattr(devices, "COSTS", ALWAYS_GPU_COSTS)
    set_batch_budget(monkeypatch, 4 * 24 * 200)
    X, compute_moments = make_gaussian_rows(5000), Moments.from_batch_on_device
    rows = X if input_location == "host" else devices.get_gpu().put(X)
    device_names = []

    def compute_then_exhaust_memory(batch, full):
        moments = compute_moments(batch, full)
        device_names.append(devices.get_device(batch).name)
        if len(device_names) >= 3:
            emulator.capacity = 0
        return moments

    monkeypatch.setattr(Moments, "from_batch_on_device", compute_then_exhaust_memory)
    moments = compute_partition_moments(MatrixPartition(rows), full=True)
    assert (device_names[0], device_names[-1], moments.count) == ("cuda:0", "cpu", 5000)
    assert_allclose(moments.covariance, np.cov(X.T, bias=True))


COUNTED_DETECTORS = {
    "full": GaussianDetector,
    "diagonal": partial(GaussianDetector, covariance="diagonal"),
    "two components": partial(MixtureDetector, n_components=2),
    "nearest": NearestSelf,
    "40 nearest": partial(NearestSelf, n_neighbors=40),
    "spheres": partial(RNSA, max_spheres=40, self_radius=0.01),
}


def count_operations(emulator, call, rows):
    """Return the numbers of launches, waits and copies that `call(rows)` makes."""
    before = Counter(emulator.counts)
    call(rows)
    return np.array([(emulator.counts - before)[kind] for kind in ("launches", "waits", "copies")])


@pytest.fixture
def stub_kernels(emulator, monkeypatch):
    """Replace each kernel with a stub that only counts its launch."""
    launch = lambda *arguments: emulator.counts.update(["launches"])  # noqa: E731
    monkeypatch.setattr(cuda_launch, "_compile_kernel", lambda *arguments: launch)


@pytest.mark.filterwarnings("ignore:.*too few", "ignore:In 8 columns")
@pytest.mark.parametrize(
    ("name", "n_features"), [*product(COUNTED_DETECTORS, [8, 128, 768]), ("vornsa", 8)]
)
def test_scoring_launch_wait_and_copy_counts(emulator, stub_kernels, monkeypatch, name, n_features):
    """The counts per batch are bounded. GPU rows that need no scratch memory are one batch."""
    make, n_rows = (VorNSA, 14) if name == "vornsa" else (COUNTED_DETECTORS[name], 800)
    model = make(device="cpu").fit(make_gaussian_rows(n_rows, n_features)).set_params(device="cuda")
    X = make_gaussian_rows(2048, n_features, 1).astype("f4")
    model.predict(X[:1])
    # A wide mixture uses the portable kernel, for its matrix product.
    max_mixture_launches = 7 if n_features <= 256 else 24
    max_launches = {"nearest": 13, "40 nearest": 50, "two components": max_mixture_launches}.get(
        name, 4
    )
    resident_counts = count_operations(emulator, model.predict, devices.get_gpu().put(X))
    assert (resident_counts <= [max_launches, 1, 1]).all()
    assert_array_equal(
        count_operations(emulator, model.predict, X), resident_counts + np.array([0, 2, 2])
    )

    monkeypatch.setattr(MatrixPartition, "_compute_batch_size", lambda *arguments: 256)
    assert_array_equal(
        count_operations(emulator, model.predict, X), 8 * (resident_counts + np.array([0, 2, 2]))
    )


@pytest.mark.parametrize("n_features", [128, 768])
def test_matmul_tiles_add_launches_but_no_waits(emulator, stub_kernels, monkeypatch, n_features):
    model = GaussianDetector().fit(make_gaussian_rows(800, n_features))
    X = devices.get_gpu().put(make_gaussian_rows(1000, n_features), "f4")
    monkeypatch.setattr(devices.CudaDevice, "memory_budget", 100 * n_features * 4)
    model.predict(X)
    assert_array_equal(count_operations(emulator, model.predict, X), [1 + 3 * 10, 1, 1])


@pytest.mark.parametrize("n_features", [8, 128, 768])
def test_moments_accumulate_on_gpu(emulator, monkeypatch, n_features):
    X, results = make_gaussian_rows(1024, n_features), []
    monkeypatch.setattr(MatrixPartition, "_compute_batch_size", lambda *arguments: 128)
    counts = count_operations(
        emulator,
        lambda rows: results.append(compute_partition_moments(MatrixPartition(rows), True)),
        devices.get_gpu().put(X),
    )
    assert (counts <= [8 * 18, 8 * 3 + 1, 2]).all()
    assert_allclose(results[0].covariance, np.cov(X.T, bias=True), atol=1e-12)


@pytest.mark.parametrize("trim", [0, 0.1])
def test_fit_does_not_download_scatter_matrix_per_batch(emulator, monkeypatch, trim):
    X, downloaded_shapes, download = make_gaussian_rows(40_000, 40), [], emulator.asnumpy
    set_batch_budget(monkeypatch, 4 * 40 * 2000)
    monkeypatch.setattr(
        emulator, "asnumpy", lambda a: (downloaded_shapes.append(a.shape), download(a))[1]
    )
    model = GaussianDetector(trim=trim).fit(devices.get_gpu().put(X))
    assert 1 <= downloaded_shapes.count((40, 40)) <= 2
    assert_allclose(model.covariance_, GaussianDetector(trim=trim).fit(X).covariance_, atol=1e-9)


def test_portable_code_never_calls_vecdot():
    """CuPy has no `vecdot`, so array-api-compat would compute one matrix product per row."""
    sources = Path(devices.__file__).parents[1].rglob("*.py")
    assert not [
        path.name for path in sources if re.search(r"xp\.(linalg\.)?vecdot", path.read_text())
    ]


def test_each_dask_worker_uses_its_own_gpu(emulator):
    da = pytest.importorskip("dask.array")
    model, X = GaussianDetector().fit(make_gaussian_rows(300)), make_gaussian_rows(1000)
    expected = model.decision_function(X)
    lazy = model.set_params(device="cuda").decision_function(da.from_array(X, chunks=(250, 3)))
    assert not emulator.uploads
    with emulator.cuda.Device(1):  # as dask-cuda arranges for a worker
        assert_allclose(lazy.compute(scheduler="sync"), expected)
    assert [launch.device for launch in emulator.launches] == [1] * 4
    assert emulator.uploads.count((3, 3)) == 2  # the scaling and the matrix, once each


def test_model_fitted_on_gpu_loads_without_cupy(emulator, tmp_path):
    model = NearestSelf(device="cuda").fit(devices.get_gpu().put(make_gaussian_rows(300)))
    model.save(tmp_path / "model")
    assert b"array_api_strict" not in pickle.dumps(model)
    code = (
        "import sys; sys.modules['cupy'] = None; from gpu_anomaly import load;"
        "print(load(sys.argv[1]).decision_function([[1, 2, 3]])[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"])
    assert float(output) == pytest.approx(model.decision_function(np.array([[1, 2, 3]]))[0])


def test_cuda_array_interface_input_is_accepted(emulator):
    input_device, (X, y) = devices.get_gpu(1), make_labelled_rows(200)
    rows, labels = (
        SimpleNamespace(__cuda_array_interface__={"data": (input_device.put(a), False)})
        for a in (X, y)
    )
    scores = GaussianDetector().fit(rows, labels).decision_function(rows)
    assert_allclose(input_device.get(scores), GaussianDetector().fit(X, y).decision_function(X))

"""Tests that require a physical GPU. The `xp` fixture also runs the rest of the suite on one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, NearestSelf, VorNSA
from tests.helpers import make_gaussian_rows

pytestmark = pytest.mark.gpu
DETECTOR_CLASSES = [GaussianDetector, VorNSA, NearestSelf]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def score_on_cpu(model, X):
    original_device = model.device
    scores = model.set_params(device="cpu").decision_function(X)
    model.set_params(device=original_device)
    return scores


@pytest.mark.parametrize("detector_class", DETECTOR_CLASSES)
def test_large_host_input_matches_cpu_scores(detector_class):
    model = detector_class(device="cuda").fit(make_gaussian_rows(1000))
    X = make_gaussian_rows(10_000_000, seed=1)
    assert_allclose(model.decision_function(X), score_on_cpu(model, X), atol=1e-9)


@pytest.mark.parametrize("detector_class", [GaussianDetector, VorNSA])
def test_input_size_exceeds_int32_range(cupy, detector_class):
    if cupy.cuda.Device().mem_info[0] < 16e9:
        pytest.skip("requires 16 GB of free GPU memory")
    model = detector_class().fit(make_gaussian_rows(1000))
    last_rows = make_gaussian_rows(1000, seed=1).astype("f4")
    X = cupy.zeros((2**31 // 3 + 5000, 3), "f4")
    X[-1000:] = cupy.asarray(last_rows)
    scores = model.decision_function(X)[-1000:].get()
    assert_allclose(scores, score_on_cpu(model, last_rows), rtol=1e-5, atol=1e-5)


def test_scoring_on_non_default_stream(cupy):
    model = GaussianDetector().fit(make_gaussian_rows(1000))
    X = make_gaussian_rows(1_000_000, seed=1)
    with cupy.cuda.Stream(non_blocking=True):
        scores = model.decision_function(cupy.asarray(X) * 2).get()
    assert_allclose(scores, score_on_cpu(model, X * 2))


def test_recovery_from_out_of_memory(cupy):
    model = GaussianDetector(device="cuda").fit(make_gaussian_rows(1000))
    X = make_gaussian_rows(5_000_000, seed=1)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + (24 << 20))
    try:
        scores = model.decision_function(X)
    finally:
        pool.set_limit(size=0)
    assert_allclose(scores, score_on_cpu(model, X))


@pytest.mark.parametrize("detector_class", DETECTOR_CLASSES)
def test_two_devices(cupy, detector_class):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("requires two GPUs")
    model = detector_class().fit(make_gaussian_rows(1000))
    X = make_gaussian_rows(5000, seed=1)
    with cupy.cuda.Device(1):
        X_gpu = cupy.asarray(X)
    for device in ("auto", "cuda:0", "cuda:1"):
        scores = model.set_params(device=device).decision_function(X_gpu)
        assert scores.device.id == 1
        assert_allclose(scores.get(), score_on_cpu(model, X), atol=1e-9)


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("cluster_library", ["distributed", "dask_cuda"])
def test_dask_cluster_matches_cpu_scores(cupy, cluster_library):
    distributed = pytest.importorskip("distributed")
    da = pytest.importorskip("dask.array")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    if cluster_library == "dask_cuda":
        cluster = pytest.importorskip("dask_cuda").LocalCUDACluster(**addresses)
    else:
        cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **addresses)
    X = make_gaussian_rows(200_000)
    X_dask = da.from_array(X, chunks=(25_000, 3))
    with cluster, distributed.Client(cluster):
        for detector_class in DETECTOR_CLASSES:
            model = detector_class(device="cuda").fit(X_dask.map_blocks(cupy.asarray))
            expected = score_on_cpu(model, X)
            assert_allclose(model.decision_function(X_dask).compute(), expected, atol=1e-9)
            scores = model.decision_function(X_dask.map_blocks(cupy.asarray)).compute()
            assert isinstance(scores, cupy.ndarray)
            assert np.allclose(scores.get(), expected, atol=1e-9)

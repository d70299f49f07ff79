"""PyTorch tensors and JAX arrays are read without a copy, and results have the input's type."""

import os
import pickle
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpu_anomaly
from gpu_anomaly import GaussianDetector, GuidedDetector, evaluate, split_one_class
from gpu_anomaly.kernels import dispatch
from gpu_anomaly.utils import devices, interop
from tests.helpers import DETECTORS, make_gaussian_rows, make_labelled_rows

# JAX reads these when it starts. By default it would reserve 75% of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

ARRAY_METHODS = (
    "decision_function",
    "predict",
    "explain",
    "p_value",
    "discoveries",
    "left_out_scores",
    "log_density",
    "fit_predict",
)
DETECTOR_FACTORIES = {
    **{name: DETECTORS[name] for name in ("full", "mixture", "nearest", "vornsa")},
    "rnsa": partial(DETECTORS["rnsa"], max_spheres=100),
    "subsample": lambda: gpu_anomaly.detectors.SubsampleDetector(),
    "guided": lambda: GuidedDetector(GaussianDetector()),
    "table": lambda: gpu_anomaly.TableDetector(GaussianDetector()),
    "monitor": lambda: gpu_anomaly.Monitor(),
}
SLEEP_CYCLES = 200_000_000  # about 0.1 s on a GPU


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda_torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    return torch


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def make_torch_adapter(torch, device):
    """Return the functions that the tests use to handle PyTorch tensors on `device`."""

    def download(tensor):
        assert type(tensor) is torch.Tensor
        assert tensor.device == torch.device(device)
        assert not tensor.requires_grad
        return tensor.cpu().numpy()

    return SimpleNamespace(
        upload=lambda values: torch.tensor(values, device=device),
        download=download,
        cast=lambda tensor, name: tensor.to(getattr(torch, name)),
        get_pointer=lambda tensor: tensor.data_ptr(),
        has_float64=True,
    )


def make_jax_adapter(jax, platform):
    """Return the functions that the tests use to handle JAX arrays on `platform`."""
    try:
        device = jax.devices(platform)[-1 if platform == "cpu" else 0]
    except RuntimeError:
        pytest.skip(f"JAX has no {platform} device")

    def download(array):
        assert isinstance(array, jax.Array)
        assert array.devices() == {device}
        return np.asarray(array)

    return SimpleNamespace(
        upload=lambda values: jax.device_put(np.array(values), device),
        download=download,
        cast=lambda array, name: array.astype(getattr(jax.numpy, name)),
        get_pointer=lambda array: array.unsafe_buffer_pointer(),
        has_float64=False,
    )


@pytest.fixture(
    params=[
        "torch-cpu",
        "jax-cpu",
        pytest.param("torch-gpu", marks=pytest.mark.gpu),
        pytest.param("jax-gpu", marks=pytest.mark.gpu),
    ]
)
def library(request):
    """Return an adapter for each library and platform. Its `device` is where the work must run."""
    name, platform = request.param.split("-")
    if name == "jax":
        adapter = make_jax_adapter(request.getfixturevalue("jax"), platform)
    elif platform == "gpu":
        adapter = make_torch_adapter(request.getfixturevalue("cuda_torch"), "cuda:0")
    else:
        adapter = make_torch_adapter(request.getfixturevalue("torch"), "cpu")
    adapter.device = devices.get_gpu(0) if platform == "gpu" else devices.CPU
    return adapter


@pytest.fixture(autouse=True)
def select_kernels(request, monkeypatch):
    """Use the portable kernels on the CPU, which need no compilation. One test overrides this."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")


@pytest.fixture
def detector():
    return GaussianDetector().fit(make_gaussian_rows(300))


def assert_same_result(library, result, expected):
    """Assert that `result` has the type of `library`, and the dtype and values of `expected`."""
    actual, expected = library.download(result), devices.to_host(expected)
    if expected.dtype == np.float64 and not library.has_float64:
        expected = expected.astype(np.float32)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*calibration")
@pytest.mark.parametrize("name", DETECTOR_FACTORIES)
def test_every_array_method_returns_input_type(library, name):
    X, y = make_labelled_rows(400, 2)
    X = X.astype(np.float32)
    rows, labels = library.upload(X), library.upload(y)
    native_rows = library.device.put(X)
    make_detector = DETECTOR_FACTORIES[name]
    detector = make_detector().fit(rows, labels).tune_threshold(rows, labels)
    reference = make_detector().fit(native_rows, y).tune_threshold(native_rows, y)
    assert detector.threshold_ == pytest.approx(reference.threshold_, rel=1e-4, abs=1e-4)
    detector.calibrate(library.upload(X[y == 0]))
    reference._set_model(detector.model_, detector._training_state)
    for method in filter(partial(hasattr, detector), ARRAY_METHODS):
        expected = getattr(reference, method)(native_rows)
        assert_same_result(library, getattr(detector, method)(rows), expected)
    assert_array_equal(library.download(rows), X)


def test_input_is_not_copied(library):
    rows = library.upload(make_gaussian_rows(100).astype(np.float32))
    view = interop.unwrap_array(rows)
    assert devices.get_device(view) is library.device
    pointer = view.ctypes.data if library.device is devices.CPU else view.data.ptr
    assert pointer == library.get_pointer(rows)


@pytest.mark.parametrize("name", ["full", "mixture", "nearest", "vornsa"])
def test_rows_reach_fused_kernels(library, name, monkeypatch):
    X = make_gaussian_rows(400).astype(np.float32)
    with monkeypatch.context() as patch:
        patch.setenv("GPU_ANOMALY_KERNELS", "portable")
        detector = DETECTOR_FACTORIES[name]().fit(X)
        expected = detector.decision_function(X)
    monkeypatch.setenv("GPU_ANOMALY_KERNELS", "fused")
    families, get_family = [], dispatch.get_backend
    monkeypatch.setattr(
        dispatch, "get_backend", lambda d: families.append(get_family(d)) or families[-1]
    )
    restored = pickle.loads(pickle.dumps(detector))  # drops the cached portable kernels
    scores = library.download(restored.decision_function(library.upload(X)))
    assert ("numba" if library.device is devices.CPU else "cuda") in families
    assert "portable" not in families
    assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32", "uint8", "bool"])
def test_other_dtypes_match_numpy(library, detector, dtype):
    X = np.abs(4 * make_gaussian_rows(50)).round().astype(np.float32)  # exact in every dtype
    rows = library.cast(library.upload(X), dtype)
    expected = detector.decision_function(X if dtype == "bfloat16" else X.astype(dtype))
    assert_same_result(library, detector.decision_function(rows), expected)


@pytest.mark.parametrize("layout", ["strided", "transposed", "offset", "empty"])
def test_other_layouts_match_numpy(library, detector, layout):
    select = {
        "strided": lambda matrix: matrix[::2, ::2],
        "transposed": lambda matrix: matrix[:3].T,
        "offset": lambda matrix: matrix.reshape(-1)[1:298].reshape(-1, 3),
        "empty": lambda matrix: matrix[:0, :3],
    }[layout]
    X = make_gaussian_rows(50, 6).astype(np.float32)
    for method in (detector.decision_function, detector.explain):
        assert_same_result(library, method(select(library.upload(X))), method(select(X)))


def test_device_parameter_does_not_move_result(library, detector):
    X = make_gaussian_rows(50).astype(np.float32)
    expected = detector.decision_function(X)
    for device in ("cpu", library.device.name):
        scores = detector.set_params(device=device).decision_function(library.upload(X))
        assert_same_result(library, scores, expected)


def test_invalid_input_raises_same_errors_as_numpy(library, detector):
    X = make_gaussian_rows(50).astype(np.float32)
    X[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN .* at row 7, column 1"):
        detector.predict(library.upload(X))
    with pytest.raises(ValueError, match="must be 2-D"):
        detector.predict(library.upload(X[0]))
    with pytest.raises(ValueError, match="Complex data not supported"):
        detector.predict(library.upload(X.astype(np.complex64)))


def test_frames_and_reasons_match_native_array(library):
    pd = pytest.importorskip("pandas")
    X = make_gaussian_rows(400).astype(np.float32)
    X[7, 0], X[9, 1] = 50, np.nan
    rows, native_rows = library.upload(X), library.device.put(X)
    detector = DETECTOR_FACTORIES["table"]().fit(library.upload(X[10:]))
    assert detector.reasons(rows) == detector.reasons(native_rows)
    assert detector.reasons(rows)[7].startswith("column_1 = 50")
    monitor = gpu_anomaly.Monitor().fit(library.upload(X[10:]))
    for function in (detector.annotate, gpu_anomaly.detect, monitor.annotate, monitor.incidents):
        pd.testing.assert_frame_equal(function(rows), function(native_rows), rtol=1e-4)
    scores = monitor.watch().update(rows).scores
    assert_allclose(scores, monitor.watch().update(X).scores, rtol=1e-4, atol=1e-4)
    assert_array_equal(library.download(rows), X)


def test_evaluate_and_split_accept_foreign_arrays(library, detector):
    X, y = make_labelled_rows(100)
    X = X.astype(np.float32)
    rows, labels = library.upload(X), library.upload(y == 1)
    assert evaluate(labels, detector.predict(rows)) == evaluate(y, detector.predict(X))
    split, expected = split_one_class(rows, labels), split_one_class(X, y)
    for index in (0, 1, 3):
        assert_same_result(library, split[index], expected[index])


def test_result_outlives_later_calls(library, detector):
    X = make_gaussian_rows(5000).astype(np.float32)
    results = [detector.decision_function(library.upload(X + shift)) for shift in range(4)]
    for shift, result in enumerate(results):
        assert_same_result(library, result, detector.decision_function(X + shift))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_tensor_that_requires_grad_is_detached(request, detector, device):
    torch = request.getfixturevalue("torch" if device == "cpu" else "cuda_torch")
    library, X = make_torch_adapter(torch, device), make_gaussian_rows(50)
    leaf = library.upload(X).requires_grad_()
    for rows in (leaf, leaf * 1):
        assert_same_result(library, detector.decision_function(rows), detector.decision_function(X))
        assert rows.requires_grad


def test_sparse_and_meta_tensors_are_refused(torch, detector):
    with pytest.raises(TypeError, match=r"Sparse .* tensor\.to_dense"):
        detector.predict(torch.eye(3).to_sparse())
    with pytest.raises(ValueError, match='"meta" device has no values'):
        detector.predict(torch.empty((2, 3), device="meta"))


def test_mps_result_is_rounded_to_float32(torch, monkeypatch):
    source = SimpleNamespace(device=torch.device("mps"))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: (tensor.numpy(), device))
    values, device = interop._wrap_as_tensor(torch, np.array([0.1, 1e300]), source)
    assert device == source.device
    assert_array_equal(values, np.array([0.1, np.inf], np.float32), strict=True)


def test_jax_keeps_float64_with_x64(jax, detector):
    X = make_gaussian_rows(50)
    with jax.enable_x64(True):
        scores = detector.decision_function(jax.device_put(X, jax.devices("cpu")[0]))
    assert_array_equal(np.asarray(scores), detector.decision_function(X), strict=True)


def test_jax_rounding_does_not_affect_threshold(jax):
    X, y = make_labelled_rows(300)
    X = (1000 * X).astype(np.int32)  # scored in float64
    rows = jax.device_put(X, jax.devices("cpu")[0])
    expected = GaussianDetector().fit(X).tune_threshold(X, y).threshold_
    assert GaussianDetector().fit(rows).tune_threshold(rows, y).threshold_ == expected


def test_traced_jax_array_is_refused(jax, detector):
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(detector.predict)(np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("spec", [("rows",), (None, "rows"), ()], ids=str)
def test_sharded_jax_result_is_sharded_by_rows(jax, spec):
    if len(jax.devices("cpu")) < 2:
        pytest.skip("JAX started with one CPU device")
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    X, y = make_labelled_rows(202, 4)
    X = X.astype(np.float32)
    rows = jax.device_put(X, jax.NamedSharding(mesh, jax.P(*spec)))
    detector = GaussianDetector().fit(rows)
    for method in (detector.predict, detector.explain):
        result = method(rows)
        assert result.sharding.is_equivalent_to(
            jax.NamedSharding(mesh, jax.P(*spec[:1])), result.ndim
        )
        assert_array_equal(np.asarray(result), method(X))
    assert_array_equal(np.asarray(split_one_class(rows, y)[0]), split_one_class(X, y)[0])


def test_optional_libraries_are_not_imported():
    code = (
        "import sys, numpy as np, gpu_anomaly;"
        "X = np.random.default_rng(0).normal(size=(300, 2));"
        "gpu_anomaly.TableDetector(gpu_anomaly.GaussianDetector()).fit_predict(X.tolist());"
        "assert not {'torch', 'jax', 'cudf', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("cupy_stream", ["default", "non-blocking", "per-thread"])
@pytest.mark.parametrize("torch_stream", ["default", "side"])
def test_torch_stream_order(cuda_torch, detector, torch_stream, cupy_stream):
    torch, streams = cuda_torch, devices.get_gpu(0).cupy.cuda.Stream
    X = make_gaussian_rows(200_000).astype(np.float32)
    source = torch.tensor(X, device="cuda:0")
    expected = detector.decision_function(source).cpu().numpy()  # also compiles the kernel
    rows = torch.zeros_like(source)
    torch.cuda.synchronize()
    producer = torch.cuda.Stream() if torch_stream == "side" else torch.cuda.default_stream()
    consumer = {
        "default": streams.null,
        "non-blocking": streams(non_blocking=True),
        "per-thread": streams.ptds,
    }[cupy_stream]
    with torch.cuda.stream(producer), consumer:
        torch.cuda._sleep(SLEEP_CYCLES)  # without ordering, the kernel would read zeros
        rows.copy_(source)
        scores = detector.decision_function(rows)
        rows.zero_()
        torch.cuda._sleep(SLEEP_CYCLES)
        pending_copy = scores.clone()
        del scores  # if CuPy's pool owned this memory, the next array would overwrite it
        devices.get_gpu(0).cupy.zeros(len(X), np.float32)
        assert_allclose(pending_copy.cpu().numpy(), expected, rtol=1e-6)


@pytest.mark.gpu
def test_jax_stream_order(jax, detector):
    library = make_jax_adapter(jax, "gpu")
    X = make_gaussian_rows(200_000).astype(np.float32)
    expected = detector.decision_function(X)

    @jax.jit
    def delay(rows, square):
        """Return `rows` after 100 matrix products, each of which gives `square` again."""
        square = jax.lax.fori_loop(0, 100, lambda _, matrix: matrix @ matrix, square)
        return rows * square[0, 0]

    rows, identity = library.upload(X), library.upload(np.eye(4096, dtype=np.float32))
    detector.decision_function(delay(rows * 0, identity))  # compiles both sides
    with devices.get_gpu(0).cupy.cuda.Stream(non_blocking=True):
        scores = detector.decision_function(delay(rows, identity))
    assert_same_result(library, scores, expected)


@pytest.mark.gpu
def test_jax_gpu_result_does_not_alias_cupy_memory(jax):
    library, result = (
        make_jax_adapter(jax, "gpu"),
        devices.get_gpu(0).put(np.ones(1000, np.float32)),
    )
    wrapped = interop.wrap_result(result, library.upload(np.zeros((1000, 1), np.float32)))
    assert wrapped.unsafe_buffer_pointer() != result.data.ptr


@pytest.mark.gpu
def test_tensor_on_second_gpu_is_scored_there(cuda_torch, detector):
    if cuda_torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    library, X = make_torch_adapter(cuda_torch, "cuda:1"), make_gaussian_rows(50)
    rows = library.upload(X)
    assert devices.get_device(interop.unwrap_array(rows)) is devices.get_gpu(1)
    assert_same_result(library, detector.decision_function(rows), detector.decision_function(X))
    assert cuda_torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_cuda_tensor_without_cupy_is_copied_to_host(cuda_torch, detector, monkeypatch):
    monkeypatch.setattr(devices, "_diagnose_cupy", lambda: "CuPy is not installed")
    library, X = make_torch_adapter(cuda_torch, "cuda:0"), make_gaussian_rows(50)
    with pytest.warns(UserWarning, match="copied to the host, because CuPy is not installed"):
        scores = detector.decision_function(library.upload(X))
    assert_same_result(library, scores, detector.decision_function(X))

"""A cuDF frame gives the results of the equal pandas frame, and its numbers stay on the GPU."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_anomaly import (
    GaussianDetector,
    GuidedDetector,
    Monitor,
    TableDetector,
    detect,
    evaluate,
    split_one_class,
)
from gpu_anomaly.preprocessing.inputs import InputTable
from gpu_anomaly.utils import devices
from tests import cudf_stub
from tests.helpers import make_gaussian_rows, make_labelled_rows

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(
    params=[
        "stub-emulator",
        pytest.param("stub-cupy", marks=pytest.mark.gpu),
        pytest.param("cudf", marks=pytest.mark.gpu),
    ]
)
def cudf(request, monkeypatch):
    """Return the cuDF module or its stand-in."""
    if request.param == "cudf":
        return pytest.importorskip("cudf")
    if request.param == "stub-emulator":
        request.getfixturevalue("emulator")
        monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")  # g++ takes seconds for each kernel
    monkeypatch.setattr(cudf_stub, "downloads", [])
    return cudf_stub


def download(array):
    """Copy `array` to the host, and assert that it was on the GPU."""
    assert devices.get_device(array) is devices.get_gpu()
    return devices.to_host(array)


def make_table(row_count, seed=0):
    """Return a frame with a column of each supported dtype, and nulls in most of them."""
    random = np.random.default_rng(seed)
    cluster = random.integers(3, size=row_count)
    customer = random.integers(60, size=row_count)
    frame = pd.DataFrame(
        {
            "speed": random.normal(size=row_count) + 5 * cluster,
            "load": random.normal(size=row_count).astype(np.float32),
            "count": pd.array(random.poisson(200, row_count), "Int64"),
            "is_open": pd.array(cluster == 1, "boolean"),
            "crew": np.array(["day", "night", "Zoë"])[cluster],
            "site": pd.Categorical(random.choice(["north", "south"], row_count)),
            "price": [f"${price:,.2f}" for price in random.normal(2000, 100, row_count)],
            "customer": 1000 + 7 * customer,
            "amount": random.lognormal(np.random.default_rng(0).normal(3, 1, 60)[customer], 0.1),
        }
    )
    for name in ("speed", "load", "count", "is_open", "crew", "site", "price"):
        frame[name] = frame[name].mask(random.random(row_count) < 0.02)
    return frame


def make_log(row_count):
    """Return a log of two machines, with a datetime index and a shift in its last quarter."""
    frame = pd.DataFrame(make_gaussian_rows(row_count, 2), columns=["rpm", "heat"])
    frame["machine"] = ["a", "b"] * (row_count // 2)
    frame["state"] = np.where(np.arange(row_count) % 50 < 24, "run", "idle")
    frame.loc[17, "rpm"] = np.nan
    frame.loc[row_count - 150 : row_count - 80, "heat"] += 8
    minutes = pd.to_timedelta(np.arange(row_count) // 2, "min")
    return frame.set_axis(pd.Index(pd.Timestamp("2026-01-05") + minutes, name="time"))


def assert_same_annotations(cudf, annotated, expected):
    """Assert that a cuDF frame has the columns, index and result values of a pandas frame."""
    assert isinstance(annotated, cudf.DataFrame)
    actual = annotated.to_pandas()
    assert list(actual.columns) == list(expected.columns)
    assert actual.index.tolist() == expected.index.tolist()
    for name in ("anomaly_score", "is_anomaly"):
        values = (frame[name].to_numpy(float, na_value=np.nan) for frame in (actual, expected))
        assert_allclose(*values, **TOLERANCE)
    for name in ("anomaly_status", "anomaly_top_feature"):
        assert actual[name].fillna("").tolist() == expected[name].fillna("").tolist()


@pytest.fixture(scope="module")
def tables():
    """Return a training frame, a test frame with anomalies, and a detector fitted on the CPU."""
    train, test = make_table(1500), make_table(200, seed=1)
    test.loc[3, "speed"] = 99
    test.loc[4, "crew"] = "guest"
    test.loc[5, test.columns.drop(["customer", "amount"])] = None
    test.index = test.index[::-1] // 2  # descending, with duplicates
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_ANOMALY_KERNELS", "portable")
        detector = TableDetector(GaussianDetector(), device="cpu").fit(train)
    assert detector.plan_["customer"].role == "key"
    return SimpleNamespace(train=train, test=test, detector=detector)


def copy_to_auto_device(detector):
    """Return a detector with the same model and device="auto"."""
    return TableDetector(GaussianDetector())._set_model(detector.model_)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "Int64"])
def test_matrix_detector_matches_pandas(cudf, dtype):
    X, y = make_labelled_rows(300)
    frame = pd.DataFrame((20 * X).round(), columns=["a", "b", "c"]).astype(dtype)
    rows, labels = cudf.from_pandas(frame), cudf.from_pandas(pd.Series(y))
    reference = GaussianDetector(device="cpu").fit(frame, y)
    detector = GaussianDetector().fit(rows, labels)
    scores, expected = (
        download(detector.decision_function(rows)),
        reference.decision_function(frame),
    )
    assert scores.dtype == expected.dtype
    assert_allclose(scores, expected, rtol=1e-4)
    assert list(detector.feature_names_in_) == ["a", "b", "c"]
    assert evaluate(labels, detector.predict(rows)) == evaluate(y, reference.predict(frame))
    assert download(detector.predict(cudf.from_pandas(frame[:0]))).shape == (0,)


@pytest.mark.parametrize("dtype", ["float32", "Int64", "boolean"])
def test_matrix_detector_reports_row_and_column_of_null(cudf, dtype):
    frame = pd.DataFrame(
        {"a": make_gaussian_rows(200)[:, 0], "b": pd.Series([0, 1] * 100).astype(dtype)}
    )
    detector = GaussianDetector().fit(cudf.from_pandas(frame))
    frame.loc[7, "b"] = None
    with pytest.raises(ValueError, match=r"NaN .* at row 7, column 1 \('b'\)"):
        detector.predict(cudf.from_pandas(frame))


def test_matrix_detector_refuses_text_column(cudf):
    with pytest.raises(ValueError, match=r"not numeric: 'crew'.*'site'.*TableDetector"):
        GaussianDetector().fit(cudf.from_pandas(make_table(50)))


def test_labels_may_be_null_categorical_or_single_column_frame(cudf):
    X, y = make_labelled_rows(300)
    reviews = pd.Series(y, dtype="Int8").mask(np.arange(300) > 100)
    expected = GuidedDetector(GaussianDetector(), device="cpu").fit(X, reviews)
    detector = GuidedDetector(GaussianDetector(), device="cpu").fit(X, cudf.from_pandas(reviews))
    assert_array_equal(detector.decision_function(X), expected.decision_function(X))
    for labels in (pd.DataFrame({"y": y}), pd.Series(y, dtype="category"), pd.Series(y == 1)):
        assert evaluate(cudf.from_pandas(labels), y).f1 == 1
    with pytest.raises(ValueError, match=r"must hold booleans or 0/1 labels.*'bad'"):
        evaluate(cudf.from_pandas(pd.Series(["ok", "bad"])), [0, 1])


def test_table_results_match_pandas(cudf, tables):
    detector, rows = copy_to_auto_device(tables.detector), cudf.from_pandas(tables.test)
    for method in ("decision_function", "predict", "explain"):
        expected = getattr(tables.detector, method)(tables.test)
        actual = download(getattr(detector, method)(rows))
        assert actual.dtype == expected.dtype
        assert_allclose(actual, expected, **TOLERANCE)
    assert detector.reasons(rows) == tables.detector.reasons(tables.test)
    assert_same_annotations(cudf, detector.annotate(rows), tables.detector.annotate(tables.test))
    assert list(rows.columns) == list(tables.test.columns)


def test_table_fit_matches_pandas(cudf, tables):
    detector = TableDetector(GaussianDetector()).fit(cudf.from_pandas(tables.train))
    assert str(detector.plan_) == str(tables.detector.plan_)
    expected = tables.detector.decision_function(tables.test)
    assert_allclose(detector.decision_function(tables.test), expected, **TOLERANCE)


@pytest.mark.parametrize("rows", [slice(0), slice(5, 6)], ids=["empty", "null-columns"])
def test_degenerate_frame_matches_pandas(cudf, tables, rows):
    frame = tables.test.iloc[rows].assign(amount=1e9)
    detector = copy_to_auto_device(tables.detector)
    annotated = detector.annotate(cudf.from_pandas(frame))
    assert_same_annotations(cudf, annotated, tables.detector.annotate(frame))
    assert detector.reasons(cudf.from_pandas(frame)) == tables.detector.reasons(frame)


def test_encoding_downloads_only_distinct_values(cudf, tables, monkeypatch):
    if cudf is not cudf_stub:
        pytest.skip("only the stand-in records its downloads")
    sizes, get = [], devices.CudaDevice.get
    monkeypatch.setattr(
        devices.CudaDevice, "get", lambda gpu, a: sizes.append(a.size) or get(gpu, a)
    )
    frame = pd.concat([tables.test] * 5)
    encoded = (
        copy_to_auto_device(tables.detector)
        ._open_dataset(cudf.from_pandas(frame))
        .get_first_partition()
    )
    arrays = [encoded.numbers, *encoded.auxiliary_arrays.values()]
    assert {devices.get_device(array) for array in arrays} == {devices.get_gpu()}
    assert max(sizes, default=0) < len(tables.test)
    assert all(length <= len(tables.test) for _, length in cudf_stub.downloads)
    assert not any(pa.types.is_floating(dtype) for dtype, _ in cudf_stub.downloads)


def test_invalid_number_is_reported_with_its_row(cudf, tables):
    frame = make_table(50, seed=2)
    frame.loc[41, "price"] = "unknown price"
    with pytest.raises(ValueError, match="row 41, column 'price': 'unknown price'"):
        copy_to_auto_device(tables.detector).predict(cudf.from_pandas(frame))


@pytest.mark.parametrize(
    "values",
    [
        pd.array([2**55 + 1, None, -999, 0], "Int64"),
        pd.array([2**62, None, 7, 7], "Int64"),
        np.array([1, 2, 3, 200], np.uint8),
        [1.5, None, -999, 7],
        [np.inf, None, 1, 7],
        ["A1", None, " 007", "-999"],
        pd.Categorical([80, None, 443, 80]),
        pd.array([True, None, False, True], "boolean"),
        [Decimal("1.50"), None, Decimal("2.00"), Decimal("1.50")],
    ],
    ids=["int", "large-int", "uint8", "float", "infinity", "text", "category", "bool", "decimal"],
)
def test_hashes_and_levels_match_pandas(cudf, values):
    frame = pd.DataFrame({"key": values})
    actual, expected = (
        InputTable(X).to_dataset().get_first_partition() for X in (cudf.from_pandas(frame), frame)
    )
    missing = ("-999",)
    hashes = download(actual.hash_column("key", False, missing))
    assert_array_equal(hashes, expected.hash_column("key", False, missing))
    levels, indices = actual.factorize_column("key", missing)
    expected_levels, expected_indices = expected.factorize_column("key", missing)
    assert_array_equal(
        np.take(levels, download(indices)), np.take(expected_levels, expected_indices)
    )


def test_groups_lists_and_timestamps_match_pandas(cudf, rng):
    frame = make_table(600)[["speed", "load", "site"]]
    frame["embedding"] = rng.normal(size=(600, 3)).tolist()
    offsets = 24 * rng.integers(60, size=600) + rng.integers(9, 17, size=600)
    frame["created"] = pd.Timestamp("2026-01-05") + pd.to_timedelta(offsets, "h")
    reference = TableDetector(GaussianDetector(), by="site", device="cpu").fit(frame)
    detector = TableDetector(GaussianDetector(), by="site").fit(cudf.from_pandas(frame))
    assert {"embedding", "created"} <= set(detector.columns_)
    annotated = detector.annotate(cudf.from_pandas(frame))
    assert_same_annotations(cudf, annotated, reference.annotate(frame))


def test_detect_matches_pandas_and_renames_result_columns(cudf):
    frame = make_table(400)[["speed", "load", "count", "crew"]]
    frame = frame.rename(columns={"speed": "anomaly_score", "load": 7})
    assert_same_annotations(cudf, detect(cudf.from_pandas(frame)), detect(frame, device="cpu"))


def test_monitor_matches_pandas(cudf):
    log = make_log(1200)
    train, test = log[:800], log[800:]
    reference = Monitor(device="cpu").fit(train)
    monitor, rows = Monitor().fit(cudf.from_pandas(train)), cudf.from_pandas(test)
    assert str(monitor.plan_) == str(reference.plan_)
    expected = reference.decision_function(test)
    assert_allclose(download(monitor.decision_function(rows)), expected, **TOLERANCE)
    assert_same_annotations(cudf, monitor.annotate(rows), reference.annotate(test))
    incidents = reference.incidents(test)
    assert len(incidents)
    pd.testing.assert_frame_equal(monitor.incidents(rows), incidents, **TOLERANCE)
    scores = monitor.watch().update(rows).scores
    assert_allclose(scores, reference.watch().update(test).scores, **TOLERANCE)


def test_split_one_class_returns_cudf_frames(cudf):
    X, y = make_labelled_rows(100)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    train, *_ = split_one_class(cudf.from_pandas(frame), cudf.from_pandas(pd.Series(y)))
    pd.testing.assert_frame_equal(train.to_pandas(), split_one_class(frame, y)[0])


def test_dask_partition_is_read_on_host(cudf, tables):
    from gpu_anomaly.execution.inputs import _convert_frame_partition
    from gpu_anomaly.preprocessing.inputs import _open_dask_partition

    frame = tables.test[["speed", "crew"]]
    cells = _open_dask_partition(("speed", "crew"), None, cudf.from_pandas(frame), None, 0, 0)
    assert cells.device is devices.CPU
    assert (
        cells.get_column("crew").to_pylist()
        == pa.array(frame["crew"], from_pandas=True).to_pylist()
    )
    matrix = _convert_frame_partition(cudf.from_pandas(frame[["speed"]]), np.float64)
    assert isinstance(matrix, np.ndarray)
    assert_array_equal(matrix[:, 0], frame["speed"])

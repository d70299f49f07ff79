"""Fitting on contaminated or dependent data: outliers, autocorrelation, repeats and ties."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

from gpu_anomaly import GaussianDetector, MixtureDetector, NearestSelf, VorNSA, load
from tests.helpers import (
    ANY_DIMENSION_DETECTORS,
    ignore_small_sample_warnings,
    parametrize_detectors,
)

ignore_outlier_warning = pytest.mark.filterwarnings("ignore:.*extreme outliers")
parametrize_main_detectors = parametrize_detectors(
    ANY_DIMENSION_DETECTORS | {"vornsa": lambda: VorNSA(max_sites=300)}
)


def make_sensor_rows(n_rows, seed=0):
    return np.random.default_rng(seed).normal([70, 4, 1200], [2, 0.1, 30], (n_rows, 3))


def make_autocorrelated_rows(n_rows, n_features, seed=0):
    """Return independent AR(1) columns with coefficient 0.99."""
    noise = np.random.default_rng(seed).normal(size=(n_rows, n_features))
    return lfilter([1], [1, -0.99], noise, axis=0)


def fit_incrementally(X, batch_size):
    model = GaussianDetector()
    for start in range(0, len(X), batch_size):
        model.partial_fit(X[start : start + batch_size])
    return model


def to_dask_array(X, chunk_rows):
    return pytest.importorskip("dask.array").from_array(X, (chunk_rows, -1))


@pytest.mark.parametrize(("n_outliers", "sentinel"), [(1, 9999), (60, 999)])
def test_outliers_do_not_affect_fit(make, n_outliers, sentinel):
    X = make_sensor_rows(5000)[:, 1:]
    X_test = make_sensor_rows(2000, seed=1)[:, 1:]
    X[100 : 100 + n_outliers, 0] = sentinel
    with pytest.warns(UserWarning, match=f"^{n_outliers} of 5,000 .* extreme outliers in column 0"):
        model = make().fit(X)
    assert model.predict(X[100 : 100 + n_outliers]).all()
    assert model.predict(X_test).mean() < 0.02
    X_test[:, 0] = 5
    assert model.predict(X_test).all()


@pytest.mark.parametrize(
    ("make", "n_rows"),
    [*((make, 1000) for make in ANY_DIMENSION_DETECTORS.values()), (GaussianDetector, 50_000)],
)
def test_outliers_are_excluded_on_every_backend(make, xp, n_rows):
    X = make_sensor_rows(n_rows).astype("f4")
    is_outlier = np.isin(np.arange(n_rows), [0, 7, n_rows - 1])
    reference = make().fit(X[~is_outlier])
    X[is_outlier, 1] = [999, -3e38, 9999]
    with pytest.warns(UserWarning, match="^3 of"):
        model = make().fit(xp.put(X))
    assert model.threshold_ == pytest.approx(reference.threshold_, rel=1e-5)
    assert_allclose(model.decision_function(X[1:7]), reference.decision_function(X[1:7]), rtol=1e-5)


@pytest.mark.parametrize(
    ("n_rows", "outlier_slice", "batch_size"),
    [
        (3000, slice(60), 50),
        (150_000, slice(90_000, 90_001), 20_000),
        (150_000, slice(-900, None), 300_000),
    ],
)
def test_outlier_exclusion_is_independent_of_partitioning(n_rows, outlier_slice, batch_size):
    X = make_sensor_rows(n_rows)
    inliers = np.delete(X, outlier_slice, axis=0)
    expected = np.cov(inliers.T, bias=True)
    X[outlier_slice, 1] = 1e200
    for convert in (np.asarray, lambda X: to_dask_array(X, n_rows // 7)):
        with pytest.warns(UserWarning, match=f"^{n_rows - len(inliers)} of {n_rows:,}"):
            assert_allclose(GaussianDetector().fit(convert(X)).covariance_, expected, rtol=1e-7)
    X[outlier_slice, 1] = 999
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_allclose(fit_incrementally(X, batch_size).covariance_, expected, rtol=1e-7)
    assert sum("extreme outliers in column" in str(warning.message) for warning in caught) == 1


def test_skewed_data_without_outliers_is_read_once(rng):
    row_counts = []

    def record_read(chunk):
        row_counts.append(len(chunk))
        return chunk

    X = to_dask_array(rng.exponential(size=(300_000, 16)), 100_000)
    GaussianDetector().fit(X.map_blocks(record_read, meta=np.empty((0, 0))))
    assert sum(row_counts) == 300_000


@ignore_outlier_warning
def test_partial_fit_reclassifies_outliers():
    X = make_sensor_rows(60_000)
    X[50_000:, 1] += 995  # These are outliers at first, and later form a second cluster.
    assert_allclose(fit_incrementally(X, 1000).covariance_, np.cov(X.T, bias=True), rtol=1e-7)
    X = make_sensor_rows(200_000)
    X[:4000, 1] = 999  # These form a second cluster at first, and later become outliers.
    assert_allclose(np.diag(fit_incrementally(X, 40_000).covariance_), [4, 0.01, 900], rtol=0.03)


def test_partial_fit_excludes_outliers_after_load(tmp_path):
    X = make_sensor_rows(1001)
    GaussianDetector().fit(X[:1000]).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="^1 of 1,001"):
        model = load(tmp_path / "model").partial_fit([[70, 9999, 1200]])
    assert_allclose(model.partial_fit(X[1000:]).covariance_, np.cov(X.T, bias=True))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("n_rows", [10, 100, 40_000])
@ignore_outlier_warning
@ignore_small_sample_warnings
def test_more_extreme_outlier_scores_higher(rng, covariance, n_rows):
    for magnitude in (100, 1e3, 1e4, 1e6, 1e12, 1e200):
        for column_index in (0, 1):
            X = rng.normal(size=(n_rows, 3))
            X[0, 0] = magnitude
            X[1, column_index] = 25
            model = GaussianDetector(covariance=covariance, false_alarm_rate=1 / n_rows)
            assert_array_equal(np.flatnonzero(model.fit_predict(X)), [0])


@pytest.mark.parametrize(
    ("make", "value"),
    [(make, 50) for make in ANY_DIMENSION_DETECTORS.values()]
    + [(make, 6) for make in (GaussianDetector, NearestSelf, MixtureDetector)],
)
@ignore_outlier_warning
def test_identical_anomalous_rows_are_all_flagged(make, value):
    X = make_sensor_rows(1000)
    X[500:511] = [70, value, 1200]
    for X_input in (X, to_dask_array(X, 505)):
        labels = np.asarray(make().fit_predict(X_input))
        assert_array_equal(np.flatnonzero(labels), range(500, 511))


def test_frequent_tied_maximum_score_is_not_flagged(rng):
    assert not GaussianDetector().fit_predict(rng.random((1000, 1)) < 0.2).any()


@pytest.mark.parametrize(("cluster_size", "z_score"), [(4, 50), (4, 12), (10, 20)])
@ignore_outlier_warning
def test_small_anomaly_cluster_is_not_masked(xp, rng, cluster_size, z_score):
    X = rng.normal(size=(1000, 3))
    X[:cluster_size] = X[:cluster_size] / 100 + [0, z_score, 0]
    assert xp.get(NearestSelf().fit_predict(xp.put(X)))[:cluster_size].all()


@pytest.mark.parametrize(
    ("make", "n_features"),
    [(GaussianDetector, 6), (NearestSelf, 6), (lambda: VorNSA(max_sites=1000), 3)],
)
def test_false_alarm_rate_holds_on_autocorrelated_data(make, n_features):
    X = make_autocorrelated_rows(60_000, n_features)
    model = make().fit(X[:10_000])
    assert model.predict(X[10_000:]).mean() < 0.03
    shift = 60 * np.eye(n_features)[0]  # 8.5 standard deviations
    assert model.predict(X[10_000:11_000] + shift).all()


def test_threshold_on_autocorrelated_data_is_independent_of_backend(xp):
    X = make_autocorrelated_rows(1500, 4)
    for make in ANY_DIMENSION_DETECTORS.values():
        expected = pytest.approx(make().fit(X).threshold_)
        assert make().fit(xp.put(X)).threshold_ == expected
        assert make().fit(to_dask_array(X, 170)).threshold_ == expected
    expected = pytest.approx(GaussianDetector().fit(X).threshold_)
    assert fit_incrementally(X, 250).threshold_ == expected


@pytest.mark.parametrize("n_features", [100, 400])
@ignore_small_sample_warnings
def test_repeated_rows_with_more_features_than_rows(rng, n_features):
    model = GaussianDetector().fit(np.repeat(rng.normal(size=(20, n_features)), 4, axis=0))
    X_test = rng.normal(size=(200, n_features))
    assert model.predict(X_test).mean() < 0.15
    assert model.predict(3 * X_test).all()


def test_indicator_set_in_one_block_does_not_inflate_threshold():
    X = np.column_stack([make_autocorrelated_rows(5000, 3), np.arange(5000) // 200 == 7])
    for covariance in ("full", "diagonal"):
        assert GaussianDetector(covariance=covariance).fit(X).predict([[70, 0, 0, 0]]) == 1


def test_error_rates_on_tennessee_eastman(data_directory):
    with np.load(data_directory / "tennessee_eastman.npz") as arrays:
        for make, max_false_alarm_rate in ((GaussianDetector, 0.03), (NearestSelf, 0.08)):
            model = make().fit(arrays["train"])
            assert model.predict(arrays["healthy"]).mean() < max_false_alarm_rate
            assert model.predict(arrays["fault_2"][160:]).mean() > 0.95


@parametrize_main_detectors
@pytest.mark.parametrize(
    ("n_rows", "n_repeats", "jitter", "max_rate"), [(1000, 5, 1e-3, 0.03), (50, 20, 0, 0.06)]
)
def test_repeated_rows_do_not_inflate_false_alarm_rate(
    make, rng, n_rows, n_repeats, jitter, max_rate
):
    X = np.repeat(make_sensor_rows(n_rows, seed=2), n_repeats, axis=0)
    model = make().fit(X + jitter * rng.normal(0, [2, 0.1, 30], X.shape))
    assert model.predict(make_sensor_rows(5000, seed=1)).mean() < max_rate
    assert model.predict([[70, 5, 1200]]) == 1


@parametrize_main_detectors
def test_sorted_rows_are_not_treated_as_autocorrelated(make):
    X = make_sensor_rows(2000)
    models = make().fit(X), make().fit(X[np.argsort(X[:, 1])])
    unsorted_threshold, sorted_threshold = (
        getattr(model, "self_radius_", model.threshold_) for model in models
    )
    assert unsorted_threshold == pytest.approx(sorted_threshold)


@pytest.mark.parametrize("trim", [0, 0.25])
@pytest.mark.parametrize(("origin", "duration_std"), [(1.7e9, 10), (1.7e9, 0), (0, 10)])
def test_nearly_collinear_high_variance_columns(rng, trim, origin, duration_std):
    def make_intervals(mean_duration):
        start = origin + rng.uniform(0, 365 * 86400, 3000)
        return np.column_stack([start, start + rng.normal(mean_duration, duration_std, 3000)])

    model = GaussianDetector(trim=trim).fit(make_intervals(60))
    assert model.predict(make_intervals(60)).mean() < 0.02
    assert model.predict(make_intervals(360)).all()


@ignore_small_sample_warnings
def test_zero_column_tolerance_is_independent_of_other_columns(make, xp, rng):
    X = np.column_stack([rng.normal(8e9, 1e9, 400), np.zeros(400)])
    model = make().fit(xp.put(X))
    assert xp.get(model.predict(xp.put(X + np.array([0, 100])))).all()


@ignore_small_sample_warnings
def test_trim_keeps_zero_variance_of_zero_columns_in_sparse_data(rng):
    X = (rng.random((600, 150)) < rng.uniform(-0.005, 0.02, 150)).astype(float)
    # Duplicate columns create a null space, whose rounding errors must not affect the zero columns.
    X[:, 1::2] = X[:, ::2]
    model = GaussianDetector(trim=0.25).fit(X)
    assert_array_equal(np.diag(model.covariance_) == 0, ~X.any(axis=0))

"""The API contract that every detector satisfies, on every backend."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score, precision_recall_curve

from gpu_anomaly import GuidedDetector
from gpu_anomaly.utils.devices import to_host
from tests.helpers import (
    ANY_DIMENSION_DETECTORS,
    DETECTORS,
    assert_same_labels,
    make_gaussian_rows,
    make_labelled_rows,
    parametrize_detectors,
)


class AutoLabelledGuidedDetector(GuidedDetector):
    """A `GuidedDetector` that generates labels if `y` is None.

    Without labels, a `GuidedDetector` is equivalent to its base detector. Here the 3 rows with the
    largest first feature are labelled anomalous, and the 5 with the smallest are labelled normal.
    """

    def fit(self, X, y=None):
        if y is None:
            order = np.argsort(to_host(X)[:, 0])
            y = np.full(len(order), np.nan)
            y[order[:5]] = 0
            y[order[-3:]] = 1
        return super().fit(X, y)


GUIDED_DETECTORS = {"guided": AutoLabelledGuidedDetector}


@pytest.fixture(params=DETECTORS | GUIDED_DETECTORS)
def make(request):
    return (DETECTORS | GUIDED_DETECTORS)[request.param]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_stay_on_input_device_and_match_numpy(make, xp, dtype):
    X_train = make_gaussian_rows(300).astype(dtype)
    X = make_labelled_rows()[0].astype(dtype)
    model = make().fit(xp.put(X_train))
    reference = make().fit(X_train.astype(float))
    scores = xp.get(model.decision_function(xp.put(X)))
    labels = xp.get(model.predict(xp.put(X)))
    assert (scores.dtype, scores.shape, labels.dtype) == (dtype, (len(X),), np.int8)
    assert_allclose(scores, reference.decision_function(X.astype(float)), rtol=1e-5, atol=1e-5)
    assert_array_equal(labels, scores > model.threshold_)
    assert model.threshold_ == pytest.approx(reference.threshold_)
    assert model.threshold_source_ == "training"


@parametrize_detectors(DETECTORS)
def test_fit_uses_only_normal_rows(make, xp):
    X, y = make_labelled_rows()
    model = make().fit(xp.put(X), xp.put(y))
    reference = make().fit(X[y == 0])
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-9)
    assert model.threshold_ == pytest.approx(reference.threshold_)


def test_tune_threshold_maximizes_f1(make, xp):
    X, y = make_labelled_rows()
    model = make().fit(make_gaussian_rows(300))
    assert model.tune_threshold(xp.put(X), xp.put(y == 1)) is model
    precision, recall, _ = precision_recall_curve(y, model.decision_function(X))
    max_f1 = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-300))
    assert f1_score(y, xp.get(model.predict(xp.put(X)))) == pytest.approx(max_f1)
    assert model.threshold_source_ == "f1"


@pytest.mark.parametrize(("rate", "n_rows"), [(0.01, 99), (0.05, 500), (0.29, 99), (0.1, 1009)])
def test_calibration_gives_conformal_p_values(make, xp, rate, n_rows):
    X_calibration = make_gaussian_rows(n_rows, seed=2)
    X = np.vstack([make_labelled_rows()[0], X_calibration])
    model = make(false_alarm_rate=rate).fit(make_gaussian_rows(300))
    assert model.calibrate(xp.put(X_calibration)) is model
    calibration_scores = xp.get(model.decision_function(xp.put(X_calibration)))
    scores = xp.get(model.decision_function(xp.put(X)))
    p_values = xp.get(model.p_value(xp.put(X)))
    expected = (1 + (calibration_scores >= scores[:, None]).sum(axis=1)) / (n_rows + 1)
    assert_allclose(p_values, expected, atol=1.01 / (n_rows + 1))
    assert_allclose(p_values[:600], expected[:600])
    for rows in (xp.put(X), xp.put(X.astype(np.float32))):
        assert_array_equal(xp.get(model.predict(rows)), xp.get(model.p_value(rows)) <= rate)


def test_calibration_survives_tuning_and_is_reset_by_fit(make):
    X, y = make_labelled_rows()
    model = make().fit(make_gaussian_rows(300))
    training_threshold = model.threshold_
    with pytest.raises(ValueError, match="needs at least 99 normal rows, and there are 98"):
        model.calibrate(make_gaussian_rows(98))
    with pytest.raises(NotFittedError, match="calibrate"):
        model.p_value(X)
    p_values = model.calibrate(make_gaussian_rows(200, seed=2)).p_value(X)
    assert model.threshold_source_ == "calibration"
    assert_array_equal(model.tune_threshold(X, y).p_value(X), p_values)
    assert model.fit(make_gaussian_rows(300)).threshold_ == training_threshold
    assert model.threshold_source_ == "training"
    with pytest.raises(NotFittedError, match="calibrate"):
        model.p_value(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_explain_ranks_shifted_feature_first(make, xp, dtype):
    X = make_gaussian_rows(30, seed=3)
    shifted_features = np.arange(30) % 3
    X[np.arange(30), shifted_features] += np.where(np.arange(30) < 15, 30, 1e37)
    attributions = xp.get(make().fit(make_gaussian_rows(300)).explain(xp.put(X.astype(dtype))))
    assert (attributions.shape, attributions.dtype) == (X.shape, dtype)
    assert (attributions >= 0).all()
    assert_array_equal(attributions.argmax(axis=1), shifted_features)


@parametrize_detectors(ANY_DIMENSION_DETECTORS | GUIDED_DETECTORS)
def test_fit_predict_flags_the_top_share(make, xp):
    X = make_gaussian_rows(1000)
    X[:5] += 10 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0], [0, -1, 0]])
    labels = xp.get(make(false_alarm_rate=0.02).fit_predict(xp.put(X)))
    assert (labels.dtype, labels.sum(), labels[:5].sum()) == (np.int8, 20, 5)
    y = np.arange(1000) < 5
    labels = xp.get(make(false_alarm_rate=0.02).fit_predict(xp.put(X), y))
    assert (labels[5:].sum(), labels[:5].sum()) == (20, 5)


@pytest.mark.parametrize("method", ["predict", "decision_function", "explain", "p_value", "save"])
def test_unfitted_detector_raises_not_fitted_error(make, method):
    with pytest.raises(NotFittedError, match="not fitted"):
        getattr(make(), method)(make_gaussian_rows(3))


def test_invalid_shapes_raise_value_error(make, xp):
    model = make().fit(make_gaussian_rows(300))
    with pytest.raises(ValueError, match=r"has 2 features, but .* is expecting 3"):
        model.predict(xp.put(make_gaussian_rows(5, 2)))
    with pytest.raises(ValueError, match="must be 2-D"):
        model.predict(xp.put(np.zeros(3)))
    with pytest.raises(ValueError, match="300 rows but 2 labels"):
        model.fit(xp.put(make_gaussian_rows(300)), [0, 1])


def test_failed_fit_leaves_model_unchanged(make):
    model = make().fit(make_gaussian_rows(300)).calibrate(make_gaussian_rows(200, seed=2))
    X = make_labelled_rows()[0]
    snapshot = pickle.dumps(model)
    for X_invalid in (
        np.full((200, 2), np.nan),
        np.empty((0, 4)),
        make_gaussian_rows(200, 2) * 1e200,
    ):
        with pytest.raises(ValueError, match=r"NaN|no normal rows|too large|no usable|no rows"):
            model.fit(X_invalid)
    assert pickle.dumps(model) == snapshot
    assert_array_equal(pickle.loads(snapshot).p_value(X), model.p_value(X))


def test_model_does_not_alias_training_data(make):
    X_train = make_gaussian_rows(300)
    X = make_labelled_rows()[0]
    model = make().fit(X_train)
    X_train[:] = 0
    assert_array_equal(
        model.decision_function(X), make().fit(make_gaussian_rows(300)).decision_function(X)
    )


def test_scores_are_independent_of_memory_layout(make, tmp_path):
    model = make().fit(make_gaussian_rows(300))
    X = make_labelled_rows()[0]
    np.save(tmp_path / "x.npy", X)
    variants = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f8"),
        X.tolist(),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        np.ma.masked_array(X),
        X.astype(object),
    ]
    for variant in variants:
        assert_array_equal(model.decision_function(variant), model.decision_function(X))


def test_scoring_is_thread_safe(make, xp):
    X = make_labelled_rows(30_000 if xp.name in ("numpy", "cupy") else 300)[0]
    expected = make().fit(make_gaussian_rows(300)).decision_function(X)
    model = make().fit(
        make_gaussian_rows(300)
    )  # A new model, so that the threads race to populate its cache.
    X_device = xp.put(X)
    with ThreadPoolExecutor(8) as pool:
        for scores, labels in pool.map(
            lambda _: (model.decision_function(X_device), model.predict(X_device)), range(8)
        ):
            assert_allclose(xp.get(scores), expected, atol=1e-9)
            assert_same_labels(model, xp.get(labels), expected)

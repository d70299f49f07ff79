"""Guidance from reviewed rows, for matrices and tables and on every backend."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import gpu_anomaly
from gpu_anomaly import (
    GaussianDetector,
    GuidedDetector,
    MixtureDetector,
    NearestSelf,
    TableDetector,
    VorNSA,
)
from gpu_anomaly.samples import payments
from gpu_anomaly.stats.logistic import fit_logistic
from tests.helpers import parametrize_backends_with_emulator

COLUMNS = list("abcdef")


def make_normal_rows(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 6))


def make_known_anomalies(n, seed=1):
    """Return anomalies whose per-column shift is too small for an unguided detector."""
    return 0.6 * make_normal_rows(n, seed) + [1.8, 1.8, 1.8, 0, 0, 0]


def make_novel_anomalies(n, seed=2):
    return make_normal_rows(n, seed) - [0, 0, 0, 0, 0, 6]


def make_benign_outliers(n, seed=3):
    return 0.3 * make_normal_rows(n, seed) + [0, 0, 0, -6, 0, 0]


def stack_labelled_rows(rows, cases, cleared=()):
    """Return (X, y) with the unreviewed rows, then the confirmed cases, then the cleared rows."""
    y = np.repeat([np.nan, 1, 0], [len(rows), len(cases), len(cleared)])
    return np.vstack([rows, cases, np.reshape(cleared, (-1, 6))]), y


@pytest.fixture(scope="module")
def training_data():
    return stack_labelled_rows(
        make_normal_rows(2000),
        make_known_anomalies(10),
        np.vstack([make_benign_outliers(8), 4 * make_normal_rows(3, 4)]),
    )


@pytest.fixture(scope="module")
def model(training_data):
    return GuidedDetector().fit(*training_data)


@pytest.fixture(scope="module")
def query_rows():
    return np.vstack(
        [
            make_normal_rows(60, 7),
            make_known_anomalies(20, 7),
            make_novel_anomalies(10, 7),
            4 * make_normal_rows(3, 4),
        ]
    )


def test_logistic_regression_and_loo_match_scikit_learn(rng):
    features = rng.normal(size=(200, 4))
    positive = features[:, 0] + rng.normal(size=200) > 1
    weights = rng.uniform(0.5, 2, 200)
    fitted = fit_logistic(features, positive, weights)

    def fit_reference(rows):
        return LogisticRegression(tol=1e-10).fit(features[rows], positive[rows], weights[rows])

    full_fit = fit_reference(np.arange(200))
    assert_allclose(fitted.coefficients, full_fit.coef_[0], atol=2e-3)
    for row in np.argsort(np.abs(fitted.loo_log_odds - full_fit.decision_function(features)))[-3:]:
        refitted = fit_reference(np.arange(200) != row).decision_function(features[[row]])
        assert abs(refitted - full_fit.decision_function(features[[row]])) > 0.1
        assert fitted.loo_log_odds[row] == pytest.approx(refitted[0], abs=0.03)


def test_detects_known_and_novel_anomalies(model):
    unguided = MixtureDetector().fit(make_normal_rows(2000))
    assert unguided.predict(make_known_anomalies(500, 9)).mean() < 0.3
    assert model.predict(make_known_anomalies(500, 9)).mean() > 0.75
    assert model.predict(make_novel_anomalies(500, 9)).mean() > 0.93
    assert 0.005 < model.predict(make_normal_rows(20_000, 9)).mean() < 0.015
    assert_array_equal(model.confirmed_, np.arange(2000, 2010))


@pytest.mark.parametrize("n_cases", [1, 3000])
def test_recall_and_rate_for_few_and_many_cases(n_cases):
    X, y = stack_labelled_rows(make_normal_rows(1500), make_known_anomalies(n_cases))
    model = GuidedDetector(GaussianDetector()).fit(X, y)
    assert model.predict(make_known_anomalies(500, 9)).mean() > (0.45 if n_cases == 1 else 0.85)
    assert 0.004 < model.predict(make_normal_rows(10_000, 9)).mean() < 0.018
    assert len(model.confirmed_) == n_cases


@pytest.mark.parametrize("y", [None, np.zeros(500), np.full(500, np.nan), [None] * 500])
def test_uninformative_labels_match_inner_detector(y, query_rows):
    inner = NearestSelf(false_alarm_rate=0.05)
    model = GuidedDetector(inner).fit(make_normal_rows(500), y)
    assert_array_equal(
        model.decision_function(query_rows),
        inner.fit(make_normal_rows(500)).decision_function(query_rows),
    )
    assert model.threshold_ == inner.threshold_
    assert not len(model.confirmed_)


@pytest.mark.parametrize("n_cases", [0, 10])
def test_cleared_cluster_is_suppressed(n_cases):
    """The inner fit excludes the three extreme outliers, so only suppression can unflag them."""
    cleared = np.vstack([make_benign_outliers(8), 1e4 + make_normal_rows(3)])
    X, y = stack_labelled_rows(make_normal_rows(2000), make_known_anomalies(n_cases), cleared)
    with pytest.warns(UserWarning, match="extreme outliers"):
        model = GuidedDetector(GaussianDetector()).fit(X, y)
    assert not model.predict(cleared).any()
    assert model.predict(make_benign_outliers(200, 9)).mean() < 0.1
    assert model.predict(make_novel_anomalies(200, 9)).mean() > 0.9


@pytest.mark.parametrize("includes_source_table", [False, True])
def test_reviewed_alerts_preserve_false_alarm_rate(includes_source_table):
    """Treated as plain normal rows, the alerts from 10 times the data would mask the tail."""
    train = make_normal_rows(3000)
    later = np.vstack([make_normal_rows(30_000, 5), make_known_anomalies(100)])
    flagged = GaussianDetector().fit(train).predict(later) == 1
    y = np.where(flagged, np.arange(len(later)) >= 30_000, np.nan)
    is_included = flagged | includes_source_table
    X = np.vstack([train, later[is_included]])
    labels = np.append(np.full(3000, np.nan), y[is_included])
    model = GuidedDetector(GaussianDetector()).fit(X, labels)
    assert not model.predict(later[y == 0]).any()
    assert 0.006 < model.predict(make_normal_rows(30_000, 9)).mean() < 0.015


def test_reasons_report_similar_case_or_column(model, training_data):
    rows = np.vstack([training_data[0][2003] + 0.01, make_novel_anomalies(1), [0] * 6])
    case_reason, outlier_reason, inlier_reason = model.reasons(rows)
    assert case_reason.startswith("like the confirmed case at row 2003")
    assert outlier_reason.startswith("column_6 = ")
    assert inlier_reason == ""


@parametrize_backends_with_emulator
def test_scores_match_across_backends(xp, model, training_data, query_rows):
    device_model = model
    if xp.name != "emulator":
        device_model = GuidedDetector().fit(*map(xp.put, training_data))
    scores = xp.get(device_model.decision_function(xp.put(query_rows)))
    assert_allclose(scores, model.decision_function(query_rows), atol=1e-6)


def test_dask_fit_matches_in_memory_fit(model, training_data, query_rows):
    X, y = training_data
    dask_model = GuidedDetector().fit(da.from_array(X, (700, 6)), da.from_array(y, 900))
    scores = dask_model.decision_function(da.from_array(query_rows, (30, 6))).compute()
    assert_allclose(scores, model.decision_function(query_rows), atol=1e-6)
    assert_array_equal(dask_model.confirmed_, model.confirmed_)


def test_save_load_round_trip(model, query_rows, tmp_path):
    model.save(tmp_path / "guided.model")
    loaded = gpu_anomaly.load(tmp_path / "guided.model")
    assert_array_equal(loaded.decision_function(query_rows), model.decision_function(query_rows))
    assert loaded.reasons(query_rows) == model.reasons(query_rows)
    assert 10 + 3 + 64 <= loaded.model_.n_stored_rows <= 10 + 11 + 64


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(0, 12), st.integers(0, 12), st.sampled_from([1e-6, 1e6]))
def test_predictions_are_scale_invariant_and_cleared_rows_pass(seed, n_cases, n_cleared, unit):
    cleared = 2 * make_normal_rows(n_cleared, seed + 1)
    X, y = stack_labelled_rows(
        make_normal_rows(300, seed), make_known_anomalies(n_cases, seed + 2), cleared
    )
    model = GuidedDetector(GaussianDetector()).fit(X, y)
    assert not model.predict(X)[y == 0].any()
    scaled_model = GuidedDetector(GaussianDetector()).fit(X * unit, y)
    assert np.mean(scaled_model.predict(X * unit) != model.predict(X)) < 0.01


@pytest.mark.parametrize(
    ("detector", "y", "message"),
    [
        (VorNSA(), None, "left_out_scores, got VorNSA"),
        (GuidedDetector(), None, "must not be another GuidedDetector"),
        ("mixture", None, 'must be "auto" or a detector'),
        ("auto", [-1, 1] * 100, "0/1 labels"),
        ("auto", ["fraud", None] * 100, "0/1 labels"),
        ("auto", [1] * 200, "no normal rows"),
        ("auto", [1, np.nan], "200 rows but 2 labels"),
    ],
)
def test_invalid_detector_or_labels_raise(detector, y, message):
    with pytest.raises(ValueError, match=message):
        GuidedDetector(detector).fit(make_normal_rows(200), y)


def make_table(rows, seed=0):
    """Add a category, a group that shifts one column, and missing values to `rows`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rows, columns=COLUMNS)
    frame["channel"] = rng.choice(["web", "shop"], len(frame))
    frame["site"] = rng.choice(["north", "south"], len(frame))
    frame["e"] += 20 * (frame["site"] == "north")
    frame.loc[rng.random(len(frame)) < 0.05, "e"] = np.nan
    return frame


@pytest.mark.parametrize("by", [None, "site"])
def test_table_guidance_with_and_without_groups(by, training_data, tmp_path):
    frame, y = make_table(training_data[0]), pd.array(training_data[1], "Int8")
    model = TableDetector(GuidedDetector(), by=by).fit(frame, y)
    assert model.predict(make_table(make_known_anomalies(300, 9))).mean() > 0.7
    assert model.predict(make_table(make_novel_anomalies(300, 9))).mean() > 0.85
    assert 0.003 < model.predict(make_table(make_normal_rows(10_000, 9), 9)).mean() < 0.018
    assert not model.predict(frame[2010:]).any()
    model.save(tmp_path / "table.model")
    loaded = gpu_anomaly.load(tmp_path / "table.model")
    assert_array_equal(loaded.confirmed_, np.arange(2000, 2010))
    assert loaded.reasons(frame.iloc[2003].to_dict())[0].startswith(
        "like the confirmed case at row 2003"
    )


def test_dask_frame_with_label_column(training_data):
    frame = make_table(training_data[0]).assign(fraud=training_data[1])
    dask_frame = dd.from_pandas(frame, npartitions=3)
    model = TableDetector(GuidedDetector()).fit(
        dask_frame.drop(columns="fraud"), dask_frame["fraud"]
    )
    assert_array_equal(model.confirmed_, np.arange(2000, 2010))
    assert not model.predict(frame[2010:]).any()
    assert model.predict(make_table(make_known_anomalies(300, 9))).mean() > 0.7


def test_guidance_uses_key_surprisals(tmp_path):
    """Fraud doubles a customer's amount and uses the phone channel. Neither is rare alone."""
    table = payments(12_000, 100).drop(columns=["fraud", "kind"])
    train, later = table[:9000], table[9000:]
    fraud = later[:300].assign(amount=2 * later["amount"][:300], channel="phone")
    unguided = TableDetector().fit(train)
    alerts = later[unguided.predict(later) == 1]
    y = np.repeat([np.nan, 1, 0], [len(train), 15, len(alerts)])
    X = pd.concat([train, fraud[:15], alerts])
    TableDetector(GuidedDetector()).fit(X, y).save(tmp_path / "m")
    model = gpu_anomaly.load(tmp_path / "m")
    assert model.predict(fraud[15:]).mean() > unguided.predict(fraud[15:]).mean() + 0.15
    assert not model.predict(alerts).any()
    assert 0.002 < model.predict(later).mean() < 0.015
    anomaly = later[:1].assign(amount=30 * later["amount"][:1], channel="shop")
    assert "this customer_id: about" in model.reasons(anomaly)[0]


def test_fit_predict_accepts_partial_labels(training_data):
    flags = TableDetector(GuidedDetector(GaussianDetector())).fit_predict(*training_data)
    assert flags[:2000].sum() == 21  # the top 1% of all but the confirmed rows
    assert flags[2000:2010].mean() > 0.7

"""Scores, explanations and threshold of `NearestSelf`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from gpu_anomaly import NearestSelf
from tests.helpers import compute_reference_knn_scores, make_gaussian_rows


def test_duplicates_count_once_and_only_recurring_row_is_own_neighbor(xp):
    X = np.vstack([make_gaussian_rows(150), make_gaussian_rows(25), *[make_gaussian_rows(5)] * 6])
    model = NearestSelf(false_alarm_rate=0.05).fit(xp.put(X))
    assert_allclose(model.decision_function(X + 0.1), compute_reference_knn_scores(X, X + 0.1))
    points = (X - X.mean(axis=0)) / X.std(axis=0)
    distances = np.sort(cdist(points, points[:150]), axis=1)
    is_recurring = cdist(X, X[:5]).min(axis=1) == 0
    loo_scores = np.where(
        is_recurring, distances[:, :3].mean(axis=1), distances[:, 1:4].mean(axis=1)
    )
    assert_allclose(xp.get(model.left_out_scores(xp.put(X))), loo_scores, atol=1e-12)
    assert model.threshold_ == pytest.approx(sorted(loo_scores)[196 - 1], rel=2e-5)


def test_explain_is_squared_offset_from_nearest_row():
    train, X = make_gaussian_rows(300, 10), make_gaussian_rows(20, 10, seed=1)
    train_points, points = (rows / train.std(axis=0) for rows in (train, X))
    expected = (points - train_points[cdist(points, train_points).argmin(axis=1)]) ** 2
    assert_allclose(NearestSelf().fit(train).explain(X), expected)


def test_large_table_keeps_false_alarm_rate():
    model = NearestSelf().fit(make_gaussian_rows(200_000))
    assert model.predict(make_gaussian_rows(100_000, seed=1)).mean() == pytest.approx(
        0.01, abs=0.002
    )

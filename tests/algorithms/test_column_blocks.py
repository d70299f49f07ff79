"""Mixtures of wide tables: moments from codes, many categorical columns, and long lists."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_anomaly import TableDetector, load
from gpu_anomaly.algorithms.mixture.estimation import ComponentMoments
from gpu_anomaly.preprocessing.encoded import FeatureLayout, OrdinalMatrix


@given(st.integers(0, 3), st.lists(st.integers(2, 40), min_size=1, max_size=3), st.integers(0, 99))
def test_moments_from_codes_match_one_hot_moments(n_numeric, sizes, seed):
    rng = np.random.default_rng(seed)
    numbers = 1e3 + rng.normal(size=(90, n_numeric))
    codes = rng.integers(sizes, size=(90, len(sizes)))
    labels = np.arange(90) % 3
    owners = np.repeat(np.arange(-1, len(sizes)), [n_numeric, *sizes])
    layout = FeatureLayout(
        category_indices=owners,
        prescaled_mask=owners >= 0,
        missing_indicator_mask=np.zeros(len(owners), bool),
    )
    sums = ComponentMoments.from_rows(
        np.hstack([numbers, codes]), labels, 3, OrdinalMatrix.from_layout(layout)
    )
    features = np.hstack([numbers, *(np.eye(n)[c] for n, c in zip(sizes, codes.T, strict=True))])
    assert_allclose(sums.total.covariance, np.cov(features.T, bias=True), atol=1e-9)
    for component in range(3):
        assert_allclose(sums.means[component], features[labels == component].mean(axis=0))
        assert_allclose(
            sums.scatters[component], 29 * np.cov(features[labels == component].T), atol=1e-8
        )


def test_associated_categorical_columns_share_block(rng, tmp_path):
    codes = rng.integers(12, size=(2500, 30))
    codes[:, -1] = codes[:, 0] // 2
    frame = pd.DataFrame(np.char.add("v", codes.astype(str))).add_prefix("c")
    frame["x"] = 10 * codes[:, 28] + rng.normal(size=2500)
    TableDetector().fit(frame[:1500]).save(tmp_path / "model")
    model, test = load(tmp_path / "model"), frame[1500:]
    assert model.means_.shape[1] < 300  # the width of the first block only
    assert model.predict(test).mean() < 0.025
    assert model.predict(test.assign(c3=None, x=np.nan)).mean() < 0.025
    annotated = model.annotate(test[test["c29"] != "v0"][:50].assign(c29="v0"))
    assert annotated["anomaly_top_feature"].isin(["c0", "c29"]).all()
    assert model.predict(test.assign(x=test["x"] + 40)).mean() > 0.95


@pytest.mark.parametrize("width", [512, 128])  # more and fewer columns than rows
def test_long_list_column_does_not_dominate_other_columns(driver, rng, width):
    def make_image_table(n, amount_shift=0, image_scale=1):
        lists = rng.normal(size=(n, width)) * rng.lognormal(0, 0.3, (n, 1)) * image_scale
        return pd.DataFrame({"amount": rng.normal(100 + amount_shift, 10, n), "image": list(lists)})

    driver.fit(make_image_table(300))
    result = driver.score(
        pd.concat(
            [
                make_image_table(60, amount_shift=200),
                make_image_table(20, image_scale=6),
                make_image_table(200),
            ]
        )
    )
    top_features = result["anomaly_top_feature"].to_numpy()
    assert np.mean(top_features[:60] == "amount") > 0.95
    assert np.mean(top_features[60:80] == "image") > 0.9
    assert result["is_anomaly"][80:].mean() < 0.04


def test_many_long_tailed_categories_keep_false_alarm_rate(driver, rng):
    frequencies = np.arange(1, 61) ** -1.8
    codes = rng.choice(60, (6000, 10), p=frequencies / frequencies.sum())
    frame = pd.DataFrame(np.char.add("v", codes.astype(str))).add_prefix("c")
    driver.fit(frame[:3000])
    assert 0.001 < driver.score(frame[3000:])["is_anomaly"].mean() < 0.02


def test_numbered_columns_do_not_dominate_other_columns(driver, rng):
    vectors = rng.normal(size=(900, 128)) * rng.lognormal(0, 0.3, (900, 1))
    frame = pd.DataFrame(vectors).add_prefix("emb_").assign(amount=rng.normal(50, 5, 900))
    driver.fit(frame[:600])
    test = frame[600:]
    assert driver.score(test)["is_anomaly"].mean() < 0.03
    for name, value in (("amount", 100), ("emb_7", 60)):
        top_features = driver.score(test.assign(**{name: value}))["anomaly_top_feature"]
        assert (top_features == name).mean() > 0.95

"""Scoring rows conditionally on their group, for groups of any size."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, NearestSelf, TableDetector, VorNSA, detect, load


class ShopGenerator:
    """Generates rows for shops that each have a center, a scale and two of 30 suppliers."""

    def __init__(self, n_shops):
        self.rng = np.random.default_rng(n_shops)
        self.centers = 8 * self.rng.normal(size=(n_shops, 3))
        self.scales = self.rng.lognormal(0, 0.3, n_shops)

    def make_rows(self, rows_per_shop, shift=0, supplier_offset=0):
        shops = np.tile(np.arange(len(self.centers)), rows_per_shop)
        noise = self.rng.normal(size=(len(shops), 3)) + np.array([shift, 0, 0])
        frame = pd.DataFrame(self.centers[shops] + self.scales[shops, None] * noise)
        suppliers = (shops + self.rng.integers(2, size=len(shops)) + supplier_offset) % 30
        return frame.add_prefix("x").assign(
            supplier=[f"s{n}" for n in suppliers], shop=[f"shop {n}" for n in shops]
        )


@pytest.fixture(scope="module")
def shops():
    return ShopGenerator(60)


@pytest.fixture(scope="module")
def model(shops):
    return TableDetector(by="shop").fit(shops.make_rows(20))


def test_small_groups_get_profiles_with_high_cardinality_category(driver, shops):
    driver.fit(shops.make_rows(20), by="shop")
    assert 0.002 < driver.score(shops.make_rows(40))["is_anomaly"].mean() < 0.02
    for anomalies, column in (
        (shops.make_rows(2, shift=9), "x0"),
        (shops.make_rows(2, supplier_offset=9), "supplier"),
    ):
        assert (driver.score(anomalies)["anomaly_top_feature"] == column).mean() > 0.95


@pytest.mark.parametrize("inner", [GaussianDetector(), NearestSelf(), VorNSA()], ids=str)
def test_group_profiles_work_with_every_detector(shops, inner):
    model = TableDetector(inner, by="shop", columns=["x0", "x1"]).fit(shops.make_rows(20))
    assert model.predict(shops.make_rows(20)).mean() < 0.03
    assert model.predict(shops.make_rows(2, shift=9)).mean() > 0.95


def test_recall_increases_with_group_size():
    shops = ShopGenerator(200)
    recalls = []
    for size in (2, 5, 40):
        model = TableDetector(by="shop", exclude="supplier").fit(shops.make_rows(size))
        assert model.predict(shops.make_rows(10)).mean() < 0.025
        recalls.append(model.predict(shops.make_rows(5, shift=4.5)).mean())
    assert 0.05 < recalls[0] < recalls[1] < recalls[2]


def test_duplicated_rows_preserve_false_alarm_rate(driver):
    shops = ShopGenerator(20)
    driver.fit(pd.concat([shops.make_rows(15)] * 10), by="shop")
    assert driver.score(shops.make_rows(50))["is_anomaly"].mean() < 0.02
    assert driver.score(shops.make_rows(5, shift=9))["is_anomaly"].mean() > 0.9


def test_modes_and_correlations_are_fitted_per_group(rng):
    def make_rows(rows_per_group, mode_offset=1, sign=1):
        group = np.tile(np.arange(40), rows_per_group)
        a = rng.normal(size=len(group))
        b = sign * np.where(group % 2, a, -a) + 0.05 * rng.normal(size=len(group))
        modes = mode_offset * rng.choice([-10, 10], len(group))
        c = 10 * group + modes + rng.normal(size=len(a))
        return pd.DataFrame({"a": a, "b": b, "c": c, "machine": [f"m{n}" for n in group]})

    model = TableDetector(by="machine").fit(make_rows(80))
    assert model.predict(make_rows(50)).mean() < 0.02
    assert model.predict(make_rows(5, mode_offset=0)).mean() > 0.9
    assert model.predict(make_rows(5, sign=-1)).mean() > 0.5


@pytest.mark.parametrize("missing_fraction", [0, 0.04])
def test_category_effect_is_fitted_per_group(rng, missing_fraction, tmp_path):
    powers = 10 * rng.permuted(np.tile(np.arange(3), (40, 1)), axis=1)

    def make_rows(n, mode_shift=0):
        machine, mode = rng.integers([[40], [3]], size=(2, n))
        power = powers[machine, mode] + rng.normal(size=n)
        modes = np.array(["idle", "cut", "drill"])[(mode + mode_shift) % 3]
        frame = pd.DataFrame({"power": power, "mode": modes}).mask(
            rng.random((n, 2)) < missing_fraction
        )
        return frame.assign(machine=[f"m{number}" for number in machine])

    TableDetector(by="machine").fit(make_rows(2000)).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.predict(make_rows(2000)).mean() < 0.02
    assert (
        model.annotate(make_rows(200, mode_shift=1).dropna())["anomaly_top_feature"] == "power"
    ).all()


def test_missing_values_do_not_inflate_group_variance(shops, rng):
    train = shops.make_rows(20)
    train["x0"] = train["x0"].mask(rng.random(len(train)) < 0.3)
    model = TableDetector(by="shop").fit(train)
    assert model.predict(shops.make_rows(2, shift=9)).mean() > 0.95
    assert model.predict(shops.make_rows(20).assign(x1=np.nan)).mean() < 0.02


def test_sparse_column_does_not_mask_other_columns(shops, rng):
    def add_refunds(frame):
        n = len(frame)
        return frame.assign(refund=(rng.random(n) < 0.03) * rng.lognormal(2, 1, n))

    model = TableDetector(by="shop").fit(add_refunds(shops.make_rows(30)))
    assert model.predict(add_refunds(shops.make_rows(2, shift=9))).mean() > 0.95


def test_multi_column_group_with_only_categorical_features(rng):
    host, metric = rng.integers(8, size=(2, 2000))
    frame = pd.DataFrame({"host": [f"h{n}" for n in host], "metric": [f"m{n}" for n in metric]})
    states = (host + metric + rng.integers(2, size=2000)) % 9
    model = TableDetector(by=["host", "metric"]).fit(frame.assign(state=[f"s{n}" for n in states]))
    assert model.predict(frame.assign(state=[f"s{n}" for n in states])).mean() < 0.01
    assert model.predict(frame.assign(state=[f"s{n}" for n in (states + 4) % 9])).mean() > 0.95


def test_reasons_report_group_expected_values(model, shops):
    row = shops.make_rows(1)[:1]
    reason = model.reasons(row.assign(x0=shops.centers[0, 0] + 12))[0]
    assert reason.startswith("x0 = ")
    expected = float(reason.split("about ")[1].split(")")[0])
    assert expected == pytest.approx(shops.centers[0, 0], abs=1.5)
    assert model.reasons(row.assign(supplier="s9"))[0].endswith(("(expected s0)", "(expected s1)"))


def test_detect_ranks_within_small_groups(shops):
    result = detect(pd.concat([shops.make_rows(20), shops.make_rows(1, shift=9)[:12]]), by="shop")
    assert result["is_anomaly"][-12:].sum() >= 10


def test_save_load_round_trip(model, shops, tmp_path):
    model.save(tmp_path / "model")
    rows = pd.concat([shops.make_rows(1), shops.make_rows(1, shift=9).assign(shop="new")])
    pd.testing.assert_frame_equal(load(tmp_path / "model").annotate(rows), model.annotate(rows))


def test_small_groups_are_scored_on_input_device(xp, rng):
    group = np.tile(np.arange(30), 25)
    flag = (group % 2 == 0) ^ (rng.random(750) < 0.01)
    X = np.c_[rng.normal(size=(750, 2)) + 5 * group[:, None], flag, group].astype(np.float32)
    X[::40, 0] = np.nan
    model = TableDetector(by=3).fit(xp.put(X[:600]))
    X[601, 1] += 9
    X[602, 3] = 99
    for method in (model.decision_function, model.explain):
        result = xp.get(method(xp.put(X[600:])))
        assert result.dtype == np.float32
        assert_allclose(result, method(X[600:].astype(float)), rtol=1e-2, atol=1e-2)
    assert xp.get(model.predict(xp.put(X[600:])))[1:3].tolist() == [1, 0]

"""Schema inference must not hide anomalies, leak labels or cause false alarms."""

import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import TableDetector, detect

N_ROWS = 600


@pytest.fixture
def table(rng):
    return pd.DataFrame({"amount": rng.normal(50, 5, N_ROWS), "fee": rng.normal(3, 0.3, N_ROWS)})


def make_typical_row(**values):
    return pd.DataFrame([{"amount": 50.0, "fee": 3.0} | values])


def infer_roles(frame):
    return {name: entry.role for name, entry in TableDetector().fit(frame).plan_.items()}


def test_measurements_with_id_like_names_are_scored(driver, table, rng):
    names = ["NO2", "PT08.S4(NO2)", "V_pk", "flow_ref", "minutes_on_phone", "pipe_id", "index"]
    driver.fit(table.assign(**{name: rng.poisson(200, N_ROWS) for name in names}))
    typical_values = dict.fromkeys(names, 200)
    new = pd.concat(
        [
            make_typical_row(**typical_values),
            *(make_typical_row(**typical_values | {name: 9e6}) for name in names),
        ]
    )
    result = driver.score(new)
    assert result["is_anomaly"].tolist() == [0] + [1] * len(names)
    assert result["anomaly_top_feature"].tolist()[1:] == names


def test_id_columns_with_consistent_values_are_skipped(table, rng):
    roles = infer_roles(
        table.assign(
            order_no=np.cumsum(rng.geometric(0.1, N_ROWS)),
            account_id=rng.integers(10**8, 10**9, N_ROWS),
            padded=[f"{n:06}" for n in rng.choice(10**5, N_ROWS, replace=False)],
            batch_id=np.arange(N_ROWS) // 200,
            payment_type_id=rng.choice([1, 2, 3], N_ROWS),
        )
    )
    assert [*roles.values()][2:] == ["skipped"] * 4 + ["category"]


def test_single_zero_padded_cell_does_not_imply_id(driver, table):
    values = table["amount"].round().astype(int).astype(str)
    driver.fit(table.assign(amount=values.mask(table.index == 7, "0050")))
    assert driver.score(make_typical_row(amount=900))["is_anomaly"].tolist() == [1]


def test_mostly_missing_column_is_scored_where_present(driver, table, rng):
    driver.fit(table.assign(ph=np.where(table.index % 15, np.nan, rng.normal(7, 0.1, N_ROWS))))
    new = pd.concat([make_typical_row(ph=value) for value in (7, None, 700)])
    assert driver.score(new)["is_anomaly"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("value", ["OVERHEAT", 3.5])
def test_value_in_always_empty_column_is_flagged(driver, table, value):
    model = driver.fit(table.assign(alarm=None))
    new = pd.concat([make_typical_row(alarm=None), make_typical_row(alarm=value)])
    result = driver.score(new)
    assert result["is_anomaly"].tolist() == [0, 1]
    assert result["anomaly_status"].tolist() == ["ok", "ok"]
    assert model.reasons(new)[1] == f"alarm = {value} (always empty in training)"


def test_rare_sentinel_is_ranked_as_outlier(driver, rng):
    table = pd.DataFrame({"amount": rng.normal(50, 5, 3000), "level": rng.random(3000)})
    table.loc[:9, "amount"] = 999999
    table.loc[100:400, "level"] = 999999
    result = driver.detect(table)
    assert result["is_anomaly"][:10].sum() == 10
    assert set(result["anomaly_status"][100:400]) == {"partial"}


def test_sentinel_applies_only_to_columns_that_contained_it(driver, table, rng):
    with_sentinels = {
        name: np.where(rng.random(N_ROWS) < 0.05, 9999, rng.random(N_ROWS)) for name in "ab"
    }
    driver.fit(table.assign(**with_sentinels))
    new = pd.concat([make_typical_row(a=9999, b=0.5), make_typical_row(a=0.5, b=0.5, fee=9999)])
    assert driver.score(new)["is_anomaly"].tolist() == [0, 1]


def test_sentinel_in_binary_column_is_not_flagged(driver, table, rng):
    driver.fit(table.assign(door=rng.choice([0, 1, -999], N_ROWS, p=[0.45, 0.45, 0.1])))
    new = pd.concat([make_typical_row(door=value) for value in (1, -999, 7)])
    assert driver.score(new)["is_anomaly"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("in_training", [False, True])
def test_infinity_is_flagged_unless_seen_in_training(driver, table, in_training):
    driver.fit(table.assign(fee=table["fee"].mask((table.index < 9) & in_training, np.inf)))
    assert driver.score(make_typical_row(fee=np.inf))["is_anomaly"].tolist() == [
        int(not in_training)
    ]


def test_rows_as_sparse_as_training_rows_are_scored(driver, rng):
    sizes = np.where(np.arange(400) % 10, 15, rng.integers(1, 4, 400))
    is_present = rng.random((400, 80)).argsort(axis=1) < sizes[:, None]
    baskets = pd.DataFrame(np.where(is_present, "t", None)).add_prefix("item_")
    assert len(driver.fit(baskets).columns_) == 80
    assert np.isfinite(driver.score(baskets)["anomaly_score"]).all()


@pytest.mark.parametrize("shuffled", [False, True])
def test_date_part_columns_cause_no_false_alarms(driver, rng, shuffled):
    days = pd.date_range("2023-03-01", periods=900, freq="8h")
    date_parts = {"year": days.year, "month": days.month, "day": days.day}
    table = pd.DataFrame(date_parts | {"amount": rng.normal(50, 5, 900)})
    driver.fit(table[:500].sample(frac=1, random_state=0) if shuffled else table[:500])
    assert driver.score(table[500:])["is_anomaly"].mean() < 0.03


def test_single_date_part_is_numeric_unless_determined_by_date(table, rng):
    sold = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(200, size=N_ROWS), "D")
    roles = infer_roles(table.assign(sold=sold, year=rng.integers(2005, 2024, N_ROWS)))
    assert roles["year"] == "number"
    assert infer_roles(table.assign(sold=sold, month=sold.month))["month"] == "skipped"


def test_duration_named_time_is_numeric(table, rng):
    assert infer_roles(table.assign(time=rng.lognormal(0, 0.5, N_ROWS)))["time"] == "number"
    assert infer_roles(table.assign(time=rng.uniform(0, 1e5, N_ROWS)))["time"] == "skipped"


def test_binary_columns_that_jointly_leak_label_are_skipped(driver, table, rng):
    failed = (table.index < 100).astype(int)
    indicators = {f"kind_{k}": ((table.index < 97) & (table.index % 4 == k)) * 1 for k in range(4)}
    shift = rng.integers(2, size=N_ROWS)
    model = driver.fit(table.assign(**indicators, shift=shift, failed=failed), label="failed")
    assert model.columns_ == ["amount", "fee", "shift"]


def test_binary_column_marking_some_anomalies_is_kept(driver, table):
    labelled = table.assign(tripped=(table.index < 30) * 1, failed=(table.index < 100) * 1)
    assert "tripped" in driver.fit(labelled, label="failed").columns_


def test_na_is_a_group_level_and_variants_are_normalized(rng):
    sites = np.tile(["NA", "EU", "A1"], 100)
    table = pd.DataFrame({"site": sites, "load": rng.normal(10 * (sites == "NA"), 1)})
    model = TableDetector(by="site").fit(table)
    result = model.annotate(
        pd.DataFrame({"site": ["NA", "NA", " a1", "B2"], "load": [10, 0, 0, 0]})
    )
    assert result["is_anomaly"].tolist()[:3] == [0, 1, 0]
    assert result["anomaly_status"].tolist() == ["ok", "ok", "ok", "new_group"]


def test_outlying_amount_is_attributed_before_frequent_category(driver, pytestconfig):
    directory = pytestconfig.rootpath / "tests/fixtures/tables"
    model = driver.fit(pd.read_csv(directory / "blame_train.csv"))
    new = pd.read_csv(directory / "blame_new.csv")
    amounts = ("amount", "converted", "fee", "tax")
    assert driver.score(new)["anomaly_top_feature"][0] in amounts
    assert model.reasons(new)[0].startswith(amounts)


def test_detect_does_not_infer_keys_from_duplicate_rows(rng):
    unique_rows = pd.DataFrame({"size": rng.integers(1, 500, 200), "weight": rng.random(200)})
    table = pd.concat([unique_rows] * 5, ignore_index=True)
    table.loc[0, "size"] = 90_000
    assert detect(table)["is_anomaly"][0] == 1


@pytest.mark.filterwarnings("ignore:.*extreme outliers")
def test_rare_sentinel_does_not_mask_outliers(driver, table):
    driver.fit(table.assign(amount=table["amount"].mask(table.index < 4, -999)))
    new = pd.concat([make_typical_row(amount=value) for value in (50, 85, -999)])
    assert driver.score(new)["is_anomaly"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(("name", "template"), [("quarter", "2031Q{}"), ("year_month", "20310{}")])
def test_contiguous_period_column_is_skipped_in_any_format(rng, name, template):
    periods = [template.format(1 + row // 200) for row in range(600)]
    model = TableDetector().fit(pd.DataFrame({"x": rng.normal(size=600), name: periods}))
    assert model.predict({"x": 0.0, name: template.format(4)}).tolist() == [0]


def test_number_present_only_in_anomalies_leaks_label(table, rng):
    failed = np.arange(N_ROWS) % 20 == 0
    table["repair"] = np.where(failed, rng.lognormal(5, 1, N_ROWS), np.nan)
    assert TableDetector().fit(table, failed).plan_["repair"].why == "leaks the label"


def test_class_column_is_skipped_only_with_label_values(table, rng):
    for values, role in (
        (["economy", "business"], "category"),
        ([1, 2, 3], "number"),
        (["normal", "smurf", "neptune"], "skipped"),
        ([0, 1], "skipped"),
    ):
        assert infer_roles(table.assign(Class=rng.choice(values, N_ROWS)))["Class"] == role


def test_dash_is_missing_only_in_numeric_columns(table, rng):
    table["fee"] = table["fee"].round(2).astype(str).mask(table.index % 9 == 0, "-")
    model = TableDetector().fit(table.assign(sign=rng.choice(["+", "-"], N_ROWS), note="-"))
    rows = [
        make_typical_row(sign="-", note="-", fee="-"),
        make_typical_row(sign="-", note="-", fee="3.0"),
    ]
    rows.append(make_typical_row(sign="+", note="refund", fee="3.0"))
    result = model.annotate(pd.concat(rows))
    assert result["anomaly_status"].tolist() == ["partial", "ok", "ok"]
    assert result["is_anomaly"].tolist() == [0, 0, 1]


def test_fit_rejects_mapping_of_columns():
    with pytest.raises(ValueError, match="A mapping is one row"):
        TableDetector().fit({"a": [1.0, 2.0], "b": [3.0, 5.0]})

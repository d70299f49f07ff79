"""Scoring rows conditionally on their keys."""

from uuid import UUID

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from gpu_anomaly import GaussianDetector, TableDetector, VorNSA, detect, load
from gpu_anomaly.algorithms.conditional import key_fitting
from gpu_anomaly.algorithms.conditional.key_distributions import (
    HashAggregate,
    HashIndex,
    merge_pending_aggregates,
)
from gpu_anomaly.preprocessing.hashing import NO_KEY, hash_values
from gpu_anomaly.samples import payments
from tests.cli.helpers import read_column, run_cli

LABEL_COLUMNS = ["fraud", "kind"]


@pytest.fixture(scope="module")
def train_test():
    table = payments(12_000, 150, fraud=0.03)
    return table[:8000].query("fraud == 0").drop(columns=LABEL_COLUMNS), table[8000:]


@pytest.fixture(scope="module")
def model(train_test):
    return TableDetector().fit(train_test[0])


def compute_flag_rates(model, table):
    """Return the fraction of flagged rows per kind of fraud. Normal rows have the empty kind."""
    return pd.Series(model.predict(table)).groupby(table["kind"].to_numpy()).mean()


def test_detects_each_conditional_anomaly_at_requested_rate(model, train_test):
    assert model.plan_["customer_id"] == ("key", "key for: time, amount, country")
    flag_rates = compute_flag_rates(model, train_test[1])
    assert 0.004 < flag_rates[""] < 0.016
    assert flag_rates[["amount", "hour", "country"]].min() > 0.9


@pytest.mark.parametrize(
    "encode_id", [lambda n: n, lambda n: -n, lambda n: 10**7 + n * 7919 % 10**6]
)
def test_integer_column_is_inferred_as_key_regardless_of_name(train_test, encode_id):
    def replace_key_column(table):
        ids = table["customer_id"].str[2:].astype(int)
        return table.assign(x=encode_id(ids)).drop(columns="customer_id")

    model = TableDetector().fit(replace_key_column(train_test[0]))
    assert model.plan_["x"].role == "key"
    assert compute_flag_rates(model, replace_key_column(train_test[1]))["amount"] > 0.9


def test_correlated_integer_measurement_is_not_a_key(rng):
    speed = rng.integers(0, 300, 5000)
    table = pd.DataFrame({"x": speed, "drag": speed**2.0, "gear": speed // 60})
    assert TableDetector().fit(table).plan_["x"].role == "number"


def test_unseen_key_value_falls_back_to_table_model(model, train_test):
    normal = train_test[1].query("fraud == 0")
    for customer in ("C-new", None):
        assert model.predict(normal.assign(customer_id=customer)).mean() < 0.015
    assert model.predict(normal[:50].assign(customer_id="C-new", amount=1e6)).all()
    assert model.predict(normal[:50].assign(channel="pigeon")).all()


def test_scores_are_invariant_to_whole_week_shifts(model, train_test):
    later = train_test[1].assign(time=train_test[1]["time"] + pd.Timedelta(weeks=500))
    np.testing.assert_array_equal(
        model.decision_function(later), model.decision_function(train_test[1])
    )


def test_reasons_report_expected_value_for_key(model, train_test):
    customer_rows = train_test[0].query("customer_id == 'C10003'")
    row = customer_rows.iloc[0].to_dict() | {"amount": customer_rows["amount"].median()}
    (reason,) = model.reasons(row | {"amount": 9 * row["amount"]})
    expected = float(reason.split("(this customer_id: about ")[1].rstrip(")").replace(",", ""))
    assert expected == pytest.approx(row["amount"], rel=0.15)
    foreign_country = "SE" if row["country"] != "SE" else "DK"
    assert model.reasons(row | {"country": foreign_country}) == [
        f"country = {foreign_country} (never seen for this customer_id)"
    ]
    off_hours_row = row | {"time": row["time"] + pd.Timedelta(hours=12)}
    assert model.annotate(off_hours_row)["anomaly_top_feature"] == "time"


def test_saved_model_omits_key_values_and_preserves_scores(model, train_test, tmp_path):
    model.save(tmp_path / "m.npz")
    assert b"C100" not in (tmp_path / "m.npz").read_bytes()
    scores = load(tmp_path / "m.npz").decision_function(train_test[1])
    np.testing.assert_array_equal(scores, model.decision_function(train_test[1]))


def test_scores_match_across_input_formats(model, train_test, tmp_path):
    train, new = train_test
    expected = model.decision_function(new)
    dask_frame = dd.from_pandas(new, npartitions=3)
    for scores in (
        TableDetector().fit(dd.from_pandas(train, npartitions=4)).decision_function(new),
        model.decision_function(dask_frame).compute(),
        model.decision_function(pl.from_pandas(new.astype({"customer_id": "category"}))),
        model.decision_function(new.assign(customer_id=" " + new["customer_id"].str.lower())),
    ):
        np.testing.assert_allclose(scores, expected, rtol=1e-4)
    record_scores = [model.decision_function(row)[0] for row in new[:20].to_dict("records")]
    np.testing.assert_allclose(record_scores, expected[:20], rtol=1e-6)
    train.to_csv(tmp_path / "train.csv", index=False)
    new.to_csv(tmp_path / "new.csv", index=False)
    run_cli("fit", tmp_path / "train.csv", "-o", tmp_path / "m.npz")
    run_cli("score", tmp_path / "m.npz", tmp_path / "new.csv", "-o", tmp_path / "out.csv")
    np.testing.assert_allclose(read_column(tmp_path / "out.csv"), expected, rtol=1e-4)


def test_keys_are_scored_on_input_device(xp, rng):
    key = rng.integers(100, size=3000)
    X = np.column_stack([key, rng.normal(rng.normal(50, 10, 100)[key], 0.5)])
    new = X[:200] + np.where(np.arange(200) < 100, 0, 5)[:, None] * [0, 1]
    model = TableDetector(GaussianDetector()).fit(xp.put(X))
    labels = xp.get(model.predict(xp.put(new)))
    assert labels[:100].mean() < 0.05
    assert labels[100:].all()


def test_loo_deviation_scores_match_refit_without_row(model, train_test):
    (key,) = model.model_.scorer.scorer.keys
    rows = model._open_dataset(train_test[0]).get_first_partition().to_host()
    targets = tuple(map(key_fitting.KeyTargetSpec.from_distribution, key.distributions))
    spec = key_fitting.KeyFitSpec("", key.column_index, targets)
    (refitted_key,) = key_fitting.fit_key_distributions(
        model._open_dataset(train_test[0][1:]), [spec]
    )
    row = rows.take(np.array([0]))
    for distribution, refitted in zip(key.distributions, refitted_key.distributions, strict=True):
        expected = refitted.compute_deviation_scores(row, *refitted_key.look_up_rows(row), False)
        actual = distribution.compute_deviation_scores(row, *key.look_up_rows(row), True)
        assert actual == pytest.approx(expected, abs=0.01)


def test_unseen_pair_is_flagged_for_rare_key_values(rng):
    weights = np.arange(1, 56) ** -1.0
    country = rng.choice(55, 9000, p=weights / weights.sum())
    table = pd.DataFrame({"country": country, "currency": country % 40}).astype(str).radd("c")
    table["amount"] = rng.normal(50, 5, 9000)
    model = TableDetector().fit(table[:6000])
    assert model.predict(table[6000:]).mean() < 0.02
    rare = table[6000:][country[6000:] >= 45]
    assert model.predict(rare.assign(currency="c35")).mean() > 0.95
    assert model.predict(rare.assign(country="atlantis")).all()


def test_price_is_conditional_on_product(pytestconfig):
    directory = pytestconfig.rootpath / "tests/fixtures/tables"
    model = TableDetector().fit(pd.read_csv(directory / "products_train.csv"))
    assert model.predict(pd.read_csv(directory / "products_new.csv")).sum() >= 95


def test_hour_and_weekday_are_used_only_if_informative(rng):
    times = pd.Timestamp("2025-01-06") + pd.to_timedelta(rng.integers(10**7, size=8000), "s")
    table = pd.DataFrame({"at": times, "load": rng.normal(size=8000)})
    assert TableDetector().fit(table).plan_["at"].role == "skipped"
    office = table[(times.day_of_week < 5) & (times.hour >= 8) & (times.hour < 18)]
    new = pd.DataFrame({"at": ["2031-06-03 11:00", "2031-06-03 03:00", "2031-06-08 11:00"]})
    assert TableDetector().fit(office).predict(new.assign(load=0)).tolist() == [0, 1, 1]
    daily = TableDetector().fit(table.assign(load=table["load"] + 10 * (times.hour > 7)))
    assert daily.predict(new.assign(load=10)).tolist() == [0, 1, 0]


def test_batch_load_timestamps_are_skipped(rng):
    loaded = pd.Timestamp("2025-01-06") + pd.to_timedelta(rng.integers(10**7, size=9), "s")
    table = pd.DataFrame({"loaded": np.repeat(loaded, 100), "load": rng.normal(size=900)})
    assert TableDetector().fit(table).plan_["loaded"].role == "skipped"


def test_detect_uses_key_distributions():
    table = payments(8000, 100, fraud=0.01)
    result = detect(table.drop(columns=LABEL_COLUMNS))
    assert average_precision_score(table["fraud"], result["anomaly_score"]) > 0.8


def test_keys_work_with_groups_and_are_not_numeric_features(train_test):
    model = TableDetector(by="channel").fit(train_test[0])
    assert compute_flag_rates(model, train_test[1])["hour"] > 0.9
    train = train_test[0][:300].assign(fee=np.arange(300) % 17 / 7)
    assert "customer_id" not in TableDetector(VorNSA(), exclude="country").fit(train).columns_


def test_partial_fit_adds_new_key_values(train_test):
    train, new = train_test
    is_new_customer = train["customer_id"] >= "C10100"
    model = TableDetector(GaussianDetector()).fit(train[~is_new_customer])
    new_customer_rows = new[new["customer_id"] >= "C10100"]
    assert compute_flag_rates(model, new_customer_rows)["hour"] < 0.2
    flag_rates = compute_flag_rates(model.partial_fit(train[is_new_customer]), new)
    assert flag_rates[""] < 0.02
    assert flag_rates["hour"] > 0.9


def test_too_many_key_values_raise(train_test, monkeypatch):
    monkeypatch.setattr(key_fitting, "MAX_KEY_VALUES", 100)
    with pytest.raises(
        ValueError, match=r"up to 100 values.*'customer_id' has at least \d+ values"
    ):
        TableDetector().fit(train_test[0])


def test_accuracy_on_fraud_handbook_transactions(data_directory):
    table = pd.read_parquet(data_directory / "transactions.parquet")
    early = table["TX_DATETIME"] < "2018-05-16"
    train = table[early & (table["TX_FRAUD"] == 0)].drop(columns=["TX_FRAUD", "TX_FRAUD_SCENARIO"])
    test = table[~early & table["TX_FRAUD_SCENARIO"].isin([0, 3])]
    model = TableDetector().fit(train)
    assert average_precision_score(test["TX_FRAUD"], model.decision_function(test)) >= 0.85
    assert model.predict(test[test["TX_FRAUD"] == 0]).mean() < 0.02


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1), min_size=1, max_size=6))
def test_merged_aggregates_match_global_counts(partitions):
    pending = []
    for partition in partitions:
        partial_aggregate = HashAggregate.from_columns(
            np.array(partition), [np.ones(len(partition))]
        )
        pending = merge_pending_aggregates(pending, [partial_aggregate])
    aggregate = HashAggregate.from_aggregates(pending)
    values, counts = np.unique(np.concatenate(partitions), return_counts=True)
    assert aggregate.hashes.tolist() == values.tolist()
    assert aggregate.sums[0].tolist() == counts.tolist()
    slots = {value: slot for slot, value in enumerate(values.tolist(), 1)}
    for queries in (np.arange(-10, 11), np.arange(-600, 600)):
        actual = HashIndex(hashes=aggregate.hashes).find_slots(queries)
        assert actual.tolist() == [slots.get(value, 0) for value in queries.tolist()]


@given(st.sets(st.text("abcé-_", min_size=2, max_size=12), min_size=2))
def test_distinct_strings_have_distinct_hashes(texts):
    assert len(set(hash_values(pa.array(texts), True, ()))) == len(texts)


def test_equivalent_values_have_one_stable_hash():
    columns = ([7, None], [7.0, np.nan], [" 7", ""], ["007", "null"], ["7,0", "-1"])
    hashes = {tuple(hash_values(pa.array(values), False, ("-1",))) for values in columns}
    assert hashes == {(-5979912242209414314, NO_KEY)}
    texts = pa.array(["Zoë", "ZOE\u0308 ", "zoë"])
    assert hash_values(texts, False, ()).tolist() == [-4511221278342556866] * 3
    large_id = 1234567890123456789
    expected = hash_values(pa.array([str(large_id)]), False, ())
    assert hash_values(pa.array([large_id]), False, ()) == expected


def test_small_distant_cluster_does_not_raise_threshold(rng):
    table = payments(6000, 60).drop(columns=LABEL_COLUMNS)
    table["fee"] = rng.normal(size=6000) + 20 * (rng.random(6000) < 0.015)
    model = TableDetector().fit(table[:5000])
    assert 0.003 < model.predict(table[5000:]).mean() < 0.02
    assert model.predict(table[5000:].assign(fee=np.where(table["fee"][5000:] > 10, 30, -7))).all()


def test_random_walk_target_is_calibrated_on_temporal_holdout(rng):
    account = rng.integers(200, size=12_000)
    steps = pd.Series(rng.normal(0, 50, len(account)))
    balance = rng.normal(9000, 3000, 200)[account] + steps.groupby(account).cumsum()
    table = pd.DataFrame({"account": np.char.add("a", account.astype(str)), "balance": balance})
    model = TableDetector(GaussianDetector()).fit(table[:6000])
    later = table[6000:]
    assert model.predict(later).mean() < 0.04  # leave-one-out calibration would flag 25%
    assert model.predict(later.assign(balance=later["balance"] - 3000)).mean() > 0.9


def test_within_session_correlation_creates_no_link(rng):
    session = np.repeat(np.arange(1500), 4)
    table = pd.DataFrame(
        {
            "shop": np.char.add("s", rng.integers(300, size=1500).astype(str))[session],
            "browser": rng.choice(list("abcd"), 1500)[session],
            "size": rng.normal(size=len(session)),
        }
    )
    model = TableDetector(GaussianDetector()).fit(table)
    assert model.plan_["shop"].why == "predicts no other column"


def test_uuid_keys_match_their_strings(train_test):
    def convert_ids_to_uuids(table):
        return table.assign(customer_id=[UUID(int=int(c[1:]) << 70) for c in table["customer_id"]])

    model = TableDetector(GaussianDetector()).fit(convert_ids_to_uuids(train_test[0]))
    later = convert_ids_to_uuids(train_test[1])
    assert compute_flag_rates(model, later)["amount"] > 0.9
    as_text = later.astype({"customer_id": str})
    assert np.array_equal(model.decision_function(later), model.decision_function(as_text))


def test_unparsable_time_raises_unless_seen_in_training(model, train_test):
    def corrupt_timestamps(table):
        return table.assign(time=table["time"].astype(str).mask(table.index % 50 == 7, "unknown"))

    later = corrupt_timestamps(train_test[1])
    with pytest.raises(ValueError, match="row 7, column 'time': 'unknown' is not a time"):
        model.predict(later)
    with pytest.raises(ValueError, match="'1740040312' is not a time"):
        model.predict(later.iloc[0].to_dict() | {"time": 1740040312})
    lenient = TableDetector(GaussianDetector()).fit(corrupt_timestamps(train_test[0]))
    assert compute_flag_rates(lenient, later)["hour"] > 0.8

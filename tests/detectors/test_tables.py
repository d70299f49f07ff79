"""TableDetector with defaults: categories, missing values, sentinels, groups and frame types."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import false_discovery_control
from sklearn.base import clone

from gpu_anomaly import GaussianDetector, NearestSelf, TableDetector, VorNSA, detect, load, report
from tests.helpers import make_gaussian_rows

pd, pl, pa, dd = map(pytest.importorskip, ("pandas", "polars", "pyarrow", "dask.dataframe"))
WRAPPED_DETECTORS = {"auto": "auto", "gaussian": GaussianDetector(), "nearest": NearestSelf()}
parametrize_detectors = pytest.mark.parametrize(
    "detector", WRAPPED_DETECTORS.values(), ids=WRAPPED_DETECTORS
)


def make_pump_table(n_rows, seed=0, missing_rate=0.0):
    """Generate pump readings: `rpm` is lower for the night crew, and `draw` is linear in `rpm`."""
    random = np.random.default_rng(seed)
    night = random.random(n_rows) < 0.4
    rpm = np.where(night, 3000, 6000) + random.normal(0, 100, n_rows)
    table = pd.DataFrame(
        {
            "rpm": rpm.round(),
            "draw": (rpm / 1000 + random.normal(0, 0.03, n_rows)).round(3),
            "crew": np.where(night, "night", "day"),
            "cost": random.lognormal(3, 1.8, n_rows).round(2),
            "site": random.choice(["north", "south", "east"], n_rows),
            "boost": random.random(n_rows) < 0.3,
            "leaks": 0,
        }
    )
    for name in ("rpm", "draw", "crew", "cost", "site"):
        table[name] = table[name].mask(random.random(n_rows) < missing_rate)
    return table


def make_row(**changes):
    typical = {"rpm": 6000.0, "draw": 6.0, "crew": "day", "cost": 20.0, "site": "east"}
    return pd.DataFrame([typical | {"boost": False, "leaks": 0} | changes])


@pytest.fixture(scope="module")
def model():
    return TableDetector().fit(make_pump_table(3000))


def test_numeric_table_matches_wrapped_detector(make):
    train, X = make_gaussian_rows(300), make_gaussian_rows(100, seed=1) * 2
    expected = make().fit(train)
    for convert in (np.asarray, pd.DataFrame):
        table = TableDetector(make()).fit(convert(train))
        assert_allclose(
            table.decision_function(convert(X)), expected.decision_function(X), atol=1e-9
        )
        assert_allclose(table.explain(X), expected.explain(X), atol=1e-9)
        assert table.threshold_ == pytest.approx(expected.threshold_)


def test_array_results_stay_on_input_device(xp):
    table = TableDetector(GaussianDetector()).fit(xp.put(make_gaussian_rows(300)))
    assert_array_equal(xp.get(table.predict(xp.put(np.array([[0.0, 0, 0], [9, 0, 0]])))), [0, 1])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"crew": "guest"}, r"crew = guest \(never seen\)"),
        ({"crew": "night"}, r"crew = night \(expected day\)"),
        ({"rpm": 9100}, r"rpm = 9,100 \(expected about [56],[09]\d0\)$"),
        (
            {"rpm": 1e300, "draw": -1e300},
            r"(\w+ = -?1e\+300 \(expected about [56][,.\d]*\)(; |$)){2}",
        ),
        ({"crew": "none", "leaks": 1}, r"crew = none \(never seen\); leaks = 1 \(always 0"),
        ({"leaks": 3}, r"leaks = 3 \(always 0 in training\)"),
        ({"cost": 9e8}, r"cost = 900,000,000 \(expected about"),
        ({"cost": np.nan, "draw": 5}, r"(draw = 5|rpm = 6,000) \(expected about"),
    ],
)
def test_anomalous_value_is_flagged_and_named_in_reason(model, changes, reason):
    rows = pd.concat([make_row(), make_row(**changes)])
    assert_array_equal(model.predict(rows), [0, 1])
    assert pd.Series(model.reasons(rows)[1:]).str.match(reason).all(), model.reasons(rows)
    assert model.decision_function(rows)[1] < 1e6 or "e\\+300" in reason
    assert model.explain(rows).shape == (2, len(model.columns_))


def test_expected_values_stay_within_training_range(rng):
    size = rng.lognormal(0, 2, 2000)
    frame = pd.DataFrame({"size": size, "hits": np.zeros(2000), "twin": np.log(size)})
    frame.loc[:4, "hits"] = 1, 2, 3, 500, 900
    ranking = TableDetector(GaussianDetector()).fit(frame)
    expected_values = pd.Series(ranking.reasons(frame[:50].assign(twin=9))).str.extractall(
        r" (\S+)\)"
    )[0]
    assert expected_values.str.replace(",", "").astype(float).between(-8, size.max()).all()


@parametrize_detectors
@pytest.mark.parametrize("train_missing_rate", [0, 0.04])
def test_false_alarm_rate_holds_with_missing_values(detector, train_missing_rate):
    result = (
        TableDetector(detector)
        .fit(make_pump_table(3000, 1, train_missing_rate))
        .annotate(make_pump_table(8000, 2, 0.1))
    )
    rates = result.groupby("anomaly_status")["is_anomaly"].mean()
    assert list(rates.index) == ["ok", "partial"]
    assert rates.between(0.002, 0.02).all(), rates


def test_decomposed_unicode_matches_composed_level():
    table = TableDetector().fit(make_pump_table(500).replace({"east": "Z\u00fcrich"}))
    rows = pd.concat([make_row(site=name) for name in ("Z\u00fcrich", "Zu\u0308rich", "Zurich")])
    assert table.predict(rows).tolist() == [0, 0, 1]


def test_training_outlier_does_not_inflate_unseen_level_score():
    train = make_pump_table(500)
    train.loc[0, "draw"] = 9e6
    with pytest.warns(UserWarning, match="extreme outliers"):
        table = TableDetector().fit(train)
    assert table.threshold_ < table.decision_function(make_row(crew="guest"))[0] < 1000


def test_expected_boolean_is_formatted_as_literal():
    frame = make_pump_table(1000).assign(late=lambda table: table["crew"] == "night")[
        ["rpm", "draw", "late"]
    ]
    (reason,) = TableDetector().fit(frame).reasons(make_row(late=True))
    assert reason.startswith("late = True (expected false)")


def test_row_with_all_values_missing_is_not_scored(model):
    empty = make_row().astype(object).map(lambda _: None)
    result = model.annotate(pd.concat([make_row(), empty]))
    assert result["anomaly_status"].tolist() == ["ok", "missing"]
    assert result["is_anomaly"].isna().tolist() == result["anomaly_score"].isna().tolist()
    assert model.predict(empty) == 0
    assert len(model.annotate(make_row()[:0])) == 0


def test_unseen_levels_are_not_flagged_in_high_cardinality_column(rng):
    def make_orders(n_rows):
        return pd.DataFrame(
            {"x": rng.normal(size=n_rows), "shop": rng.zipf(1.4, n_rows).astype(str)}
        )

    train, new = (
        table.assign(shop="s" + table["shop"]) for table in (make_orders(3000), make_orders(3000))
    )
    unseen = ~new["shop"].isin(train["shop"])
    assert unseen.sum() > 100
    assert TableDetector().fit(train).predict(new[unseen]).mean() < 0.04


N_ROWS = 400
RNG = np.random.default_rng(1)
SKIPPED_COLUMNS = {
    "note": ([f"call back about case {i}" for i in range(N_ROWS)], "free text"),
    "TransactionID": (RNG.permutation(10**5)[:N_ROWS], "an id"),
    "Order No": (RNG.integers(10**6, 10**7, N_ROWS), "an id"),
    "step": (np.arange(N_ROWS) // 9, "counter"),
    "sensorid": (np.sort(RNG.integers(0, 9, N_ROWS)), "an id"),
    "customer_id_hash": (RNG.integers(0, 10**9, N_ROWS), "an id"),
    "__index_level_0__": (RNG.permutation(4 * N_ROWS)[:N_ROWS], "an id"),
    "elapsed": (pd.to_timedelta(np.arange(N_ROWS) / 10, unit="s"), "time"),
    "FraudFound": (RNG.choice(["Yes", "No"], N_ROWS), "label"),
    "line": (np.cumsum(RNG.integers(1, 9, N_ROWS)), "counter"),
    "position": (RNG.permutation(N_ROWS), "counter"),
    "when": (pd.date_range("2024", periods=N_ROWS, freq="h"), "date"),
    "booked": (pd.date_range("2024", periods=N_ROWS).strftime("%d.%m.%Y"), "date"),
    "date": (RNG.integers(45_000, 45_300, N_ROWS), "date"),
    "timestamp": (1.7e9 + RNG.integers(0, 10**7, N_ROWS), "date"),
    "Time": (RNG.integers(0, 172_800, N_ROWS), "time"),
    "t (s)": (np.arange(N_ROWS) / 10, "time"),
    "is_fraud": (RNG.random(N_ROWS) < 0.1, "label"),
    "Class": (RNG.integers(0, 2, N_ROWS), "label"),
}
USED_COLUMNS = {
    "amount": np.sort(RNG.choice(10**6, N_ROWS, replace=False)),
    "v": np.sort(RNG.lognormal(12, 1, N_ROWS)).round(),
    "time_ms": RNG.gamma(2, 50, N_ROWS),
    "age": np.sort(RNG.integers(18, 70, N_ROWS)),
    "phone_calls": RNG.poisson(5, N_ROWS),
    "id_verified": RNG.integers(0, 2, N_ROWS),
    "grade": RNG.choice([*map(str, range(1, 14)), "K"], N_ROWS),
    "paid": RNG.integers(0, 500, N_ROWS),
    "y": RNG.integers(0, 500, N_ROWS),
    "number of items": RNG.integers(0, 9, N_ROWS),
    "passenger class": RNG.choice(["first", "second"], N_ROWS),
    "doors": RNG.choice(["2", "3", "4", "5more"], N_ROWS),
    "price": [f"${value:,.2f}" for value in RNG.uniform(500, 2000, N_ROWS)],
}


def test_plan_reports_roles_and_skip_reasons():
    frame = pd.DataFrame(
        {name: values for name, (values, _) in SKIPPED_COLUMNS.items()} | USED_COLUMNS
    )
    table = TableDetector(GaussianDetector()).fit(frame)
    assert table.columns_ == list(USED_COLUMNS)
    for name, (_, why) in SKIPPED_COLUMNS.items():
        assert table.plan_[name].role == "skipped"
        assert why in table.plan_[name].why, name
    assert (table.plan_["doors"].role, table.plan_["price"].role) == ("category", "number")
    assert str(table.plan_).splitlines()[1].split()[:3] == ["note", "skipped", "free"]
    selected = TableDetector(GaussianDetector(), columns=["paid", "line"]).fit(frame)
    assert selected.columns_ == ["paid", "line"]
    assert_allclose(selected.mean_, frame[["paid", "line"]].mean())
    with pytest.raises(ValueError, match="exclude= names nope"):
        TableDetector(exclude="nope").fit(frame)


def test_columns_that_leak_label_are_skipped():
    frame, y = make_pump_table(1000), np.arange(1000) < 100
    frame = frame.assign(
        refunded=y,
        outcome=np.where(y, "bad", "fine"),
        jams=np.arange(1000) < 40,
        retries=y * np.arange(3, 1003) % 7 + y,
    )
    plan = TableDetector(GaussianDetector()).fit(frame, y).plan_
    assert [plan[name].role for name in ("refunded", "outcome")] == ["skipped"] * 2
    assert "skipped" not in (plan["jams"].role, plan["retries"].role)


@pytest.mark.parametrize(
    ("value", "is_sentinel"),
    [
        (-200, True),
        (-999, True),
        (9999, True),
        (-9999.9, True),
        (0, False),
        (250, False),
        (99, False),
    ],
)
def test_sentinels_are_missing_and_stuck_values_are_flagged(value, is_sentinel):
    X = make_gaussian_rows(2000) * [2, 0.1, 3] + [70, 4, 120]
    X[:15, 2] = value
    X[15:25, 2] = value if is_sentinel else 120
    result = detect(pd.DataFrame(X, columns=list("abc")))[:15]
    assert set(result["anomaly_status"]) == {"partial" if is_sentinel else "ok"}
    assert result["is_anomaly"].sum() <= 2 if is_sentinel else result["is_anomaly"].all()


@pytest.mark.parametrize(
    ("name", "value", "count"), [("amount", 9999, 25), ("amount", -5000, 25), ("x", 9999, 5)]
)
def test_repeated_large_amounts_are_not_sentinels(rng, name, value, count):
    frame = pd.DataFrame({name: rng.lognormal(3, 1, 3000), "z": rng.normal(size=3000)})
    frame.loc[: count - 1, name] = value
    assert detect(frame)["is_anomaly"][:count].all()


@pytest.mark.parametrize(
    ("name", "typical", "anomalous"),
    [
        ("x", [22, 53, 80, 443, 8080], 23),
        ("http_status", range(200, 260, 2), 203),
        ("wait", pd.to_timedelta(np.linspace(55, 65, 100), unit="s"), pd.Timedelta(hours=9)),
    ],
)
def test_integer_categories_and_durations(rng, name, typical, anomalous):
    frame = pd.DataFrame({name: rng.choice(typical, 2000), "z": rng.normal(size=2000)})
    new = pd.DataFrame({name: [typical[2], anomalous], "z": 0})
    assert TableDetector().fit(frame).predict(new).tolist() == [0, 1]


def test_numeric_categorical_is_parsed_as_numbers(model):
    new = make_pump_table(50, 1)
    expected = model.decision_function(new)
    assert_array_equal(model.decision_function(new.astype("category")), expected)


def test_price_of_999_in_heavy_tail_is_not_sentinel(rng):
    prices = np.append(np.minimum(rng.lognormal(4, 1, 2000), 900).round(), [999] * 20)
    plan = TableDetector(GaussianDetector()).fit(pd.DataFrame({"price": prices})).plan_
    assert "missing" not in plan["price"].why


@parametrize_detectors
def test_near_constant_vector_dimension_is_not_amplified(detector):
    def make_table(rows):
        return pa.table({"vector": pa.array(list(rows), pa.list_(pa.float32()))})

    scales = np.append(np.ones(7), 1e-6)
    fitted = TableDetector(detector).fit(make_table(make_gaussian_rows(1000, 8) * scales))
    assert fitted.predict(make_table(np.array([[0] * 7 + [1e-3], [9] + [0] * 7]))).tolist() == [
        0,
        1,
    ]
    with pytest.raises(ValueError, match="expected a list of length 8, got length 3"):
        fitted.predict(make_table(make_gaussian_rows(2)))


def make_machine_rows(sizes, seed):
    """Generate `sizes[i]` shuffled rows for machine i, with the mean 10 * i."""
    machine_indices = np.random.default_rng(seed).permutation(
        np.repeat(np.arange(len(sizes)), sizes)
    )
    frame = pd.DataFrame(
        make_gaussian_rows(len(machine_indices), 2, seed) + 10 * machine_indices[:, None],
        columns=["a", "b"],
    )
    return frame.assign(machine=[f"m{i}" for i in machine_indices])


@pytest.mark.parametrize(
    "detector", [*WRAPPED_DETECTORS.values(), VorNSA()], ids=[*WRAPPED_DETECTORS, "vornsa"]
)
def test_each_group_has_its_own_model(detector, tmp_path):
    TableDetector(detector, by="machine").fit(make_machine_rows([600] * 3 + [8], 0)).save(
        tmp_path / "m"
    )
    table = load(tmp_path / "m")
    assert table.plan_["machine"].role == "group"
    assert table.predict(make_machine_rows([2000] * 3, 1)).mean() < 0.025
    rows = pd.DataFrame({"a": 10.0, "b": 10.0, "machine": ["m1", "m0", "m3", "new", None]})
    assert table.predict(rows).tolist() == [0, 1, 1, 0, 0]
    assert table.predict(rows.assign(a=-50)).all()
    assert table.annotate(rows)["anomaly_top_feature"][1] in ("a", "b")


def test_small_groups_share_one_threshold():
    table = TableDetector(GaussianDetector(), by="machine").fit(make_machine_rows([40] * 150, 0))
    assert table.predict(make_machine_rows([200] * 150, 1)).mean() == pytest.approx(0.01, abs=0.005)
    with pytest.raises(ValueError, match="up to 10,000"):
        TableDetector(by="machine").fit(make_machine_rows([1] * 10_050, 0))


FRAME_CONVERTERS = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "categorical": lambda frame: frame.astype({"crew": "category"}).convert_dtypes(),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
}


def to_pandas(frame):
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    frame = frame.compute() if isinstance(frame, dd.DataFrame) else frame
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


@pytest.mark.parametrize("convert", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS)
def test_all_frame_types_give_equal_results(convert, monkeypatch):
    monkeypatch.setattr("gpu_anomaly.inference.profiling._PROFILE_SAMPLE_ROWS", 500)
    train, new = (
        make_pump_table(1200, 0, 0.02),
        make_pump_table(300, 1, 0.05)[::-1].reset_index(drop=True),
    )
    expected = TableDetector().fit(train).calibrate(make_pump_table(200, 3)).annotate(new)
    table = TableDetector().fit(convert(train)).calibrate(convert(make_pump_table(200, 3)))
    for source, result, reference in (
        (convert(new), table.annotate(convert(new[new.columns[::-1]])), expected),
        (convert(train), detect(convert(train), 0.05), detect(train, 0.05)),
    ):
        assert type(result) is type(source)
        result = to_pandas(result)
        assert_allclose(result["anomaly_score"], reference["anomaly_score"], rtol=1e-9)
        for name in ("is_anomaly", "anomaly_status", "anomaly_top_feature"):
            assert result[name].dropna().tolist() == reference[name].dropna().tolist()


def test_out_of_core_fit_matches_in_memory_fit(monkeypatch):
    train, new = make_pump_table(3000, 0, 0.02), make_pump_table(200, 1)
    expected = TableDetector().fit(train)
    monkeypatch.setattr("gpu_anomaly.execution.dataset.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("gpu_anomaly.preprocessing.inputs.MAX_FIT_PARTITION_CELLS", 0)
    for convert in (pd.DataFrame, FRAME_CONVERTERS["dask"]):
        table = TableDetector().fit(convert(train))
        assert_allclose(table.decision_function(new), expected.decision_function(new), rtol=1e-6)
        assert table.threshold_ == pytest.approx(expected.threshold_, rel=1e-6)


def test_saving_pickling_and_cloning(model, tmp_path):
    new = pd.concat([make_pump_table(200, 1, 0.1), make_row(crew="guest")])
    model.save(tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.annotate(new).equals(model.annotate(new))
        assert (str(copy.plan_), copy.get_params()) == (str(model.plan_), model.get_params())
    assert not hasattr(clone(model), "plan_")
    with pytest.raises(ValueError, match=r"lacks the model's column\(s\) crew"):
        model.predict(new.drop(columns="crew"))


def test_annotate_is_repeatable_and_does_not_mutate_input(model):
    new = make_pump_table(50, 1).set_axis([7] * 50)
    once = model.annotate(new)
    twice = model.annotate(once)
    assert list(new.columns) == list(make_pump_table(1).columns)
    assert twice["anomaly_score"].equals(once["anomaly_score"])
    assert_array_equal(twice["anomaly_score_2"], model.decision_function(new))


def test_partial_fit_keeps_the_plan():
    frame = pd.DataFrame(make_gaussian_rows(1000), columns=list("abc")).assign(id=range(1000))
    table = TableDetector(GaussianDetector(), missing=-5).partial_fit(frame[:400])
    table.partial_fit(frame[400:])
    assert_allclose(table.covariance_, np.cov(make_gaussian_rows(1000).T, bias=True))
    assert table.annotate(frame[:1].assign(a=-5))["anomaly_status"][0] == "partial"


def test_wrapped_detector_parameters_are_used():
    table = TableDetector(GaussianDetector(false_alarm_rate=0.2)).fit(make_gaussian_rows(2000))
    assert table.predict(make_gaussian_rows(5000, seed=1)).mean() == pytest.approx(0.2, abs=0.03)
    with pytest.raises(ValueError, match="detector must be"):
        TableDetector("forest").fit(make_gaussian_rows(200))


def test_discoveries_match_benjamini_hochberg(make):
    X = make_gaussian_rows(500, seed=2) * np.where(np.arange(500) < 60, 5, 1)[:, None]
    fitted = make().fit(make_gaussian_rows(300)).calibrate(make_gaussian_rows(1000, seed=1))
    expected = false_discovery_control(fitted.p_value(X)) <= 0.1
    assert expected.sum() > 30
    assert_array_equal(fitted.discoveries(X), expected.astype(np.int8), strict=True)
    with pytest.warns(UserWarning, match="99 calibration rows are too few"):
        assert not fitted.calibrate(make_gaussian_rows(99, seed=1)).discoveries(X[55:]).any()


def test_report_escapes_values_and_reports_drift(model, tmp_path):
    new = pd.concat([make_pump_table(300, 1, 0.05), make_row(crew="<b>guest</b>")])
    page = report(model, new)
    page.save(tmp_path / "report.html")
    assert "crew = &lt;b&gt;guest&lt;/b&gt; (never seen)" in (tmp_path / "report.html").read_text()
    assert page._repr_html_().startswith("<iframe sandbox")
    lazy = dd.from_pandas(pd.DataFrame(make_gaussian_rows(300) * 9), npartitions=2)
    assert "may have drifted" in report(GaussianDetector().fit(make_gaussian_rows(300)), lazy).html

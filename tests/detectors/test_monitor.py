"""Detection and false alarms of `Monitor`, and agreement between its execution modes."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from sklearn.base import clone

from gpu_anomaly import GaussianDetector, Monitor, TableDetector, load
from gpu_anomaly.kernels import compile_budget, dispatch
from gpu_anomaly.kernels.host_specs import ViewScoresSpec
from gpu_anomaly.monitoring import scorer as windows
from gpu_anomaly.results.summary import ScoringSummary
from gpu_anomaly.utils.devices import CPU

N_ROWS = 3000


def make_ar1_series(n_rows, n_columns, phi, seed=0):
    noise = np.random.default_rng(seed).normal(size=(n_rows + 500, n_columns))
    return lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise, axis=0)[500:]


def make_pump_log(n_rows=N_ROWS, seed=0, start="2024-03-01", step="1min"):
    load, a, b, c = make_ar1_series(n_rows, 4, 0.6, seed).T
    return pd.DataFrame(
        {
            "time": pd.date_range(start, periods=n_rows, freq=step),
            "flow": 100 + 5 * load,
            "power": 40 + 2 * load + 0.2 * a,
            "vibration": 1 + 0.1 * b,
            "temperature": 60 + np.cumsum(c) / 20,
        }
    )


def make_fleet_log(n_rows, seed):
    """Return three interleaved entities with missing values, an outage and a state column.

    A nonzero `seed` also injects two faults.
    """
    random = np.random.default_rng(seed)
    logs = []
    for k, name in enumerate("abc"):
        log = make_pump_log(n_rows, seed + 10 * k).assign(machine=name)
        log["mode"] = np.where(np.arange(n_rows) // 70 % 3, "on", "off")
        log["flow"] += 50 * k - 30 * (log["mode"] == "off")
        log["time"] += pd.Timedelta("3h") * (np.arange(n_rows) > n_rows // 2).astype(int)
        log.loc[random.random(n_rows) < 0.02, "power"] = np.nan
        logs.append(log)
    if seed:
        logs[0].loc[n_rows // 2 - 20 : n_rows // 2 + 20, "power"] += 5
        logs[2].loc[100:160, "vibration"] = 1.0
    return pd.concat(logs).sort_values("time", kind="stable").reset_index(drop=True)


@pytest.fixture(scope="module")
def model():
    return Monitor().fit(make_pump_log())


@pytest.fixture(scope="module")
def fleet_case():
    """Return a model of three entities, a new log, its scores and its incidents."""
    model = Monitor().fit(make_fleet_log(1500, 0))
    log = make_fleet_log(400, 1)
    return model, log, model.decision_function(log), model.incidents(log)


def get_incident_bounds(incidents, log):
    return [
        np.flatnonzero(log["time"].isin(pair)).tolist()
        for pair in zip(incidents["start"], incidents["end"], strict=True)
    ]


FAULTS = {
    "spike": ("vibration", 1, lambda x: x + 1.5),
    "small shift": ("vibration", 200, lambda x: x + 0.25),
    "broken relation": ("power", 200, lambda x: 80 - x),
    "frozen": ("vibration", 200, lambda x: 0 * x + 1),
    "frozen random walk": ("temperature", 200, lambda x: 0 * x + x.iloc[0]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_type_gives_one_incident(model, fault):
    (name, length, change) = FAULTS[fault]
    log = make_pump_log(1000, 1)
    log.loc[400 : 399 + length, name] = change(log.loc[400 : 399 + length, name])
    incidents = model.incidents(log)
    (bounds,) = get_incident_bounds(incidents, log)
    assert 370 <= bounds[0] <= 440
    assert 360 + length <= bounds[-1] <= 430 + length
    assert name in incidents["columns"][0][: 2 if "relation" in fault else 1]
    assert model.columns_ == ["flow", "power", "vibration", "temperature"]


def test_scores_match_rolling_means_and_mahalanobis_distances():
    X = make_ar1_series(N_ROWS + 300, 3, 0.5)
    model = Monitor().fit(X[:N_ROWS])
    series = model.model_.scorer.series[0]
    log = pd.DataFrame(X[N_ROWS:])
    residuals = (log - X[:N_ROWS].mean(axis=0)) / X[:N_ROWS].std(axis=0)
    change = residuals - residuals.rolling(8).mean().shift() - series.centers[0]
    row = residuals - series.centers[1]
    views = [change.fillna(0), row, *(row.rolling(w, min_periods=1).sum() for w in (4, 16))]
    distances = [
        cdist(view, np.zeros((1, 3)), "mahalanobis", VI=precision)[:, 0] ** 2 / threshold
        for view, precision, threshold in zip(
            views, series.precisions, series.thresholds, strict=True
        )
    ]
    assert_allclose(model.decision_function(X[N_ROWS:]), np.max(distances, axis=0))
    assert_allclose(np.linalg.inv(series.precisions[1]), np.corrcoef(X[:N_ROWS].T), atol=1e-6)


@pytest.mark.parametrize("phi", [0, 0.9, 0.99])
@pytest.mark.parametrize("n_columns", [1, 6])
def test_false_alarm_rate_is_near_default(phi, n_columns):
    X = make_ar1_series(40_000, n_columns, phi)
    assert 0.003 < Monitor().fit(X[:10_000]).predict(X[10_000:]).mean() < 0.02


@pytest.mark.parametrize("rate", [0.001, 0.1])
def test_custom_false_alarm_rate_and_calibration(rate):
    X = make_ar1_series(60_000, 3, 0.5)
    model = Monitor(false_alarm_rate=rate).fit(X[:20_000])
    assert rate / 2 < model.predict(X[20_000:]).mean() < rate * 2
    model.calibrate(X[20_000:40_000])
    assert_array_equal(model.predict(X[40_000:]), model.p_value(X[40_000:]) <= rate)


def test_random_walk_is_normal_within_range_limit():
    rates = []
    for seed in range(10):
        X = np.cumsum(make_ar1_series(2 * N_ROWS, 3, 0, seed), axis=0)
        model = Monitor().fit(X[:N_ROWS])
        rates.append(model.predict(X[N_ROWS:]).mean())
        X[N_ROWS:, 1] += np.linspace(0, 12, N_ROWS) * np.ptp(X[:N_ROWS, 1])
        assert model.predict(X[N_ROWS:])[-500:].all()
    assert max(rates) < 0.03


def test_divergence_of_cointegrated_sensors_is_flagged():
    noise = make_ar1_series(2 * N_ROWS, 3, 0)
    X = np.cumsum(noise[:, :1], axis=0) + noise[:, 1:] / 2
    model = Monitor().fit(X[:N_ROWS])
    assert model.predict(X[N_ROWS:]).mean() < 0.03
    X[N_ROWS:, 0] += np.linspace(0, 5, N_ROWS)
    assert model.predict(X[N_ROWS:])[-500:].mean() > 0.95


def test_counter_is_scored_by_rate():
    X = make_ar1_series(6 * N_ROWS, 2, 0.5)
    X[:, 0] = np.cumsum(5 + X[:, 0])
    model = Monitor().fit(X[:N_ROWS])
    assert model.predict(X[N_ROWS:]).mean() < 0.02
    X[-100:, 0] = X[-100, 0]
    assert model.predict(X[N_ROWS:])[-80:].all()


def make_office_log(weeks, start, zone=None):
    time = pd.date_range(start, periods=weeks * 7 * 48, freq="30min", tz=zone)
    busy = (time.hour >= 9) & (time.hour < 17) & (time.day_of_week < 5)
    noise = make_ar1_series(len(time), 2, 0.3, weeks)
    demand = 10 + busy * np.where(time.day_of_week == 0, 30, 15) + noise[:, 0]
    return pd.DataFrame({"time": time, "demand": demand, "other": noise[:, 1]})


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_weekly_peak_is_normal_and_its_absence_is_flagged(zone):
    model = Monitor().fit(make_office_log(6, "2024-02-05", zone))
    log = make_office_log(3, "2024-03-20", zone)
    assert model.predict(log).mean() < 0.03
    assert not any(
        component.means[1].any() for component in model.model_.scorer.series[0].seasonal_components
    )
    log.loc[log["time"].dt.strftime("%F") == "2024-04-03", "demand"] -= 15
    log["demand"] = log["demand"].where(log["demand"] > 3, log["demand"] + 15)
    (start,) = model.incidents(log)["start"]
    assert abs(start - pd.Timestamp("2024-04-03 09:00", tz=zone)) <= pd.Timedelta("1h")
    if zone:
        in_utc = log.assign(time=log["time"].dt.tz_convert("UTC"))
        assert_allclose(model.decision_function(in_utc), model.decision_function(log))
        watcher = model.watch()
        live = [watcher.update(row).scores[0] for row in in_utc[:50].to_dict("records")]
        assert_allclose(live, model.decision_function(log)[:50])


def test_changed_states_and_constants_are_flagged(fleet_case):
    model, log, scores, _ = fleet_case
    is_healthy = log["machine"] == "b"
    assert np.mean(scores[is_healthy] > model.threshold_) < 0.04
    for name, value in (("mode", "on"), ("mode", "fault")):
        changed = log.assign(**{name: np.where(is_healthy, value, log[name])})
        assert model.predict(changed)[is_healthy & (log["mode"] == "off")].all()
    model = Monitor().fit(make_pump_log().assign(limit=14.62))
    assert model.predict(make_pump_log(300, 1).assign(limit=np.float32(14.62))).mean() < 0.05
    incidents = model.incidents(make_pump_log(300, 1).assign(limit=15))
    assert incidents["columns"].tolist() == [["limit"]]


def test_missing_values_are_normal_and_training_outliers_mask_no_fault():
    train = make_pump_log()
    log = make_pump_log(N_ROWS, 1)
    train.loc[[5, 900], "vibration"] = [777.7, 555.5]
    with pytest.warns(UserWarning, match="2 extreme training value"):
        model = Monitor().fit(train)
    sensors = model.columns_
    log[sensors] = log[sensors].mask(np.random.default_rng(0).random((N_ROWS, 4)) < 0.1)
    log.loc[1000:1500, "flow"] = np.nan
    log.loc[2000, sensors] = np.nan
    result = model.annotate(log)
    assert result["is_anomaly"].mean() < 0.02
    assert result["anomaly_status"][[1200, 2000]].tolist() == ["partial", "missing"]
    assert not model.explain(log)[1000:1500, 0].any()
    assert Monitor().fit(log).predict(make_pump_log(N_ROWS, 2)).mean() < 0.025
    log.loc[2500:2600, "vibration"] += 0.5
    assert model.predict(log)[2510:2600].mean() > 0.8


def test_fit_excludes_rows_labeled_anomalous(model):
    train = make_pump_log()
    y = np.arange(N_ROWS) // 200 == 5
    train.loc[y, "vibration"] += 1
    scores = [m.decision_function(make_pump_log(500, 1)) for m in (Monitor().fit(train, y), model)]
    assert np.corrcoef(scores)[0, 1] > 0.95


@given(st.integers(1, 1199))
def test_scores_are_causal(fleet_case, n_rows):
    model, log, scores, _ = fleet_case
    assert_allclose(model.decision_function(log[:n_rows]), scores[:n_rows])


def test_windows_do_not_span_outages(fleet_case):
    model, log, scores, incidents = fleet_case
    after = log["time"] > log["time"][3 * 200]
    assert_allclose(model.decision_function(log[after]), scores[after])
    assert incidents["machine"].tolist() == ["c", "a", "a"]
    assert [names[0] for names in incidents["columns"]] == ["vibration", "power", "power"]
    assert incidents["status"][1] == "interrupted"


def test_each_entity_has_separate_model(fleet_case):
    model, log, scores, _ = fleet_case
    train = make_fleet_log(1500, 0)
    is_selected = log["machine"] == "b"
    single_model = Monitor(exclude="machine").fit(train[train["machine"] == "b"])
    assert_allclose(single_model.decision_function(log[is_selected]), scores[is_selected])
    with pytest.warns(UserWarning, match="no model for machine z"):
        result = model.annotate(log.replace({"machine": {"b": "z"}}))
    assert_array_equal(result["anomaly_status"] == "missing", is_selected)


@pytest.mark.parametrize("layout", ["interleaved", "blocks", "shuffled", "staggered"])
def test_entity_column_is_inferred(layout):
    log = (
        make_fleet_log(300, 0)
        .replace({"machine": {"a": 7, "b": 8, "c": 9}})
        .astype({"machine": int})
    )
    if layout == "blocks":
        log = log.sort_values(["machine", "time"])
    elif layout == "shuffled":
        log = log.sample(frac=1, random_state=0)
    elif layout == "staggered":
        log["time"] += pd.to_timedelta(log["machine"], "s")
    assert Monitor().suits(log)
    assert Monitor().fit(log).plan_["machine"].role == "group"


def test_independent_timestamped_rows_do_not_suit_monitor(rng):
    time = pd.Timestamp("2024") + pd.to_timedelta(np.sort(rng.integers(0, 10**7, N_ROWS)), "s")
    table = pd.DataFrame(
        {
            "time": time,
            "amount": rng.lognormal(size=N_ROWS),
            "hour": time.hour,
            "id": range(N_ROWS),
        }
    )
    assert not Monitor().suits(table.assign(shop=rng.integers(0, 20, N_ROWS)))
    assert not Monitor().suits(make_pump_log().drop(columns="time"))


@pytest.mark.parametrize("order", ["newest first", "shuffled", "by machine"])
def test_results_preserve_input_order(fleet_case, order):
    model, log, scores, incidents = fleet_case
    reordered = {
        "newest first": log[::-1],
        "shuffled": log.sample(frac=1, random_state=0),
        "by machine": log.sort_values(["machine", "time"]),
    }[order]
    assert_allclose(model.decision_function(reordered), scores[reordered.index])
    pd.testing.assert_frame_equal(model.incidents(reordered), incidents)


TIME_FORMATTERS = {
    "two columns": lambda t: {"Date": t.dt.strftime("%d/%m/%Y"), "Time": t.dt.strftime("%H.%M.%S")},
    "month first": lambda t: {"when": t.dt.strftime("%m/%d/%y %I:%M %p")},
    "epoch": lambda t: {"ts": (t - pd.Timestamp(0)) // pd.Timedelta("1ms")},
    "date and time objects": lambda t: {"day": t.dt.date, "clock": t.dt.time},
}


@pytest.mark.parametrize("time_format", TIME_FORMATTERS)
def test_time_formats_give_same_results(model, time_format):
    train = make_pump_log()
    log = make_pump_log(300, 1, "2024-03-12 22:00")
    log.loc[200:, "power"] += 5
    formatted = [
        x.drop(columns="time").assign(**TIME_FORMATTERS[time_format](x["time"]))
        for x in (train, log)
    ]
    other = Monitor().fit(formatted[0])
    assert_allclose(other.decision_function(formatted[1]), model.decision_function(log))
    pd.testing.assert_frame_equal(other.incidents(formatted[1]), model.incidents(log))


def test_ambiguous_missing_and_invalid_times(model):
    day = make_pump_log(500, start="2024-03-04")
    day["time"] = day["time"].dt.strftime("%d/%m/%Y %H:%M")
    with pytest.raises(ValueError, match="day or the month first"):
        Monitor().fit(day)
    model = Monitor(day_first=True).fit(day)
    day.loc[7, "time"] = ""
    assert model.annotate(day)["anomaly_status"][7] == "missing"
    day.loc[9, "time"] = "03/13/2024 00:09"
    with pytest.raises(ValueError, match=r"row 9, column 'time'.*day first"):
        model.predict(day)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("kind", ["end of DST", "duplicate timestamps", "uneven steps"])
def test_irregular_timestamps_preserve_event_order(model, rng, kind, descending):
    log = make_pump_log(400, 1, "2024-10-26 23:00")
    expected = model.decision_function(log)
    if kind == "end of DST":
        local = log["time"].dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
        log["time"] = local.dt.tz_localize(None)
    elif kind == "duplicate timestamps":
        log["time"] = log["time"].dt.floor("3min")
    else:
        log["time"] += pd.to_timedelta(rng.integers(0, 59, 400), "s")
    step = -1 if descending else 1
    assert_allclose(model.decision_function(log[::step]), expected[::step])


@settings(max_examples=8)
@given(st.lists(st.integers(0, 1200), max_size=6), st.booleans())
def test_dask_results_do_not_depend_on_partitioning(fleet_case, boundaries, descending):
    dask, dd = (pytest.importorskip(name) for name in ("dask", "dask.dataframe"))
    model, log, scores, incidents = fleet_case
    step, boundaries = -1 if descending else 1, [0, *sorted(boundaries), len(log)]
    lazy = dd.from_map(
        lambda start, stop: log[::step][start:stop], boundaries[:-1], boundaries[1:], meta=log[:0]
    )
    with dask.config.set(scheduler="sync"):
        assert_allclose(model.decision_function(lazy).compute(), scores[::step])
        pd.testing.assert_frame_equal(model.incidents(lazy), incidents)


def test_dask_is_lazy_matches_pandas_and_rejects_overlapping_partitions(fleet_case):
    dask, dd, da = (pytest.importorskip(f"dask{n}") for n in ("", ".dataframe", ".array"))
    model, log, scores, _ = fleet_case
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        result = model.annotate(dd.from_pandas(log, npartitions=3))
    assert_allclose(result.compute()["anomaly_score"], scores)
    other = Monitor().fit(dd.from_pandas(make_fleet_log(1500, 0), npartitions=5))
    assert_allclose(other.decision_function(log), scores)
    X = make_ar1_series(1000, 3, 0.5)
    array_model = Monitor().fit(da.from_array(X, chunks=300))
    assert_allclose(
        array_model.explain(da.from_array(X, chunks=70)).compute(), array_model.explain(X)
    )
    shuffled = make_fleet_log(1500, 1).sample(frac=1, random_state=0).reset_index(drop=True)
    lazy = dd.from_pandas(shuffled, npartitions=2)
    assert_allclose(model.decision_function(lazy).compute(), model.decision_function(shuffled))
    halves = [half.sort_values("time") for half in (shuffled[:2250], shuffled[2250:])]
    lazy = dd.from_pandas(pd.concat(halves, ignore_index=True), npartitions=2)
    with pytest.raises(ValueError, match="Sort it by time"):
        model.predict(lazy).compute()
    pd.testing.assert_frame_equal(model.incidents(lazy), model.incidents(shuffled))


def test_device_results_match_cpu(fleet_case, xp, monkeypatch):
    model, log, scores, _ = fleet_case
    attributions = model.explain(log)
    seasonal_log = make_office_log(3, "2024-02-05")
    seasonal_model = Monitor().fit(seasonal_log)
    expected = seasonal_model.decision_function(seasonal_log)
    monkeypatch.setattr(windows, "select_device", lambda *_: xp.device)
    assert_allclose(model.decision_function(log), scores)
    assert_allclose(model.explain(log), attributions, atol=1e-9)
    assert_allclose(seasonal_model.decision_function(seasonal_log), expected)
    X = make_ar1_series(500, 3, 0.5)
    array_model = Monitor().fit(xp.put(X))
    assert_allclose(
        xp.get(array_model.decision_function(xp.put(X))), array_model.decision_function(X)
    )


@given(st.integers(1, 9), st.sampled_from([200, 400, 900]), st.integers(0, 99))
def test_fused_kernel_matches_portable(monkeypatch, n_columns, n_rows, seed):
    random = np.random.default_rng(seed)
    X = make_ar1_series(n_rows + 700, n_columns, 0.5, seed)
    X[:, :2] += np.cumsum(random.normal(size=(n_rows + 700, 1)), axis=0)
    X[n_rows + random.integers(700, size=3), -1] += 1000
    log = pd.DataFrame(X).assign(t=np.cumsum(np.where(random.random(len(X)) < 0.005, 99, 1)))
    model = Monitor(time="t").fit(log[:n_rows])
    scores = []
    for kind in ("fused", "portable"):
        monkeypatch.setenv("GPU_ANOMALY_KERNELS", kind)
        scores.append(model.decision_function(log[n_rows:]))
    assert_allclose(*scores, rtol=1e-9)


def test_only_large_jobs_use_fused_kernel_by_default(monkeypatch):
    monkeypatch.delenv("GPU_ANOMALY_KERNELS", raising=False)
    monkeypatch.setattr(compile_budget, "_fused_keys", set())
    assert dispatch.get_kernel(ViewScoresSpec, CPU, portable_ns=1e6) is None
    assert dispatch.get_kernel(ViewScoresSpec, CPU, portable_ns=1e10) is not None


def test_datetime_index_is_used_as_time(model):
    log = make_pump_log(300, 1)
    log.loc[200:, "power"] += 5
    other = Monitor().fit(make_pump_log().set_index("time"))
    indexed = log.set_index("time")
    pd.testing.assert_frame_equal(other.incidents(indexed), model.incidents(log))
    pd.testing.assert_frame_equal(other.annotate(indexed), model.annotate(log).set_index("time"))
    assert other.watch().update(indexed.iloc[0]).scores == pytest.approx(
        model.decision_function(log)[0]
    )


def test_non_calendar_period_and_noisy_drift_are_normal():
    rows = np.arange(8000)
    noise = make_ar1_series(8000, 2, 0)
    time = pd.date_range("2024", periods=8000, freq="min")
    for values in (np.sin(rows / 37 * 2 * np.pi) + noise[:, 0] / 20, rows / 2500 + noise[:, 1]):
        log = pd.DataFrame({"time": time, "x": values})
        assert Monitor().fit(log[:4000]).predict(log[4000:]).mean() < 0.03


def test_scores_do_not_depend_on_batch_size(fleet_case, monkeypatch):
    model = fleet_case[0]
    log = make_fleet_log(1000, 1)
    scores = model.decision_function(log)
    monkeypatch.setattr(windows, "_CPU_BATCH_VALUES", 1)
    assert_allclose(model.decision_function(log), scores)


@pytest.mark.parametrize("kind", ["polars", "arrow"])
def test_polars_and_arrow_match_pandas(fleet_case, kind):
    model, log, scores, incidents = fleet_case
    frame = pa.table(log) if kind == "arrow" else pytest.importorskip("polars").from_pandas(log)
    annotated = model.annotate(frame)
    actual_incidents = model.incidents(frame)
    assert type(annotated) is type(actual_incidents) is type(frame)
    assert_allclose(annotated["anomaly_score"], scores)
    assert actual_incidents.to_pandas()["start"].tolist() == incidents["start"].tolist()
    assert len(model.incidents(frame[:0])) == len(model.predict(frame[:0])) == 0


@pytest.mark.parametrize("size", ["mappings", "text", 1, 5, 170])
def test_watch_matches_batch(fleet_case, size):
    model, log, scores, incidents = fleet_case
    if isinstance(size, int):
        batches = [log[start : start + size] for start in range(0, len(log), size)]
    else:
        batches = (log if size == "mappings" else log.astype(str)).to_dict("records")
    watcher = model.watch()
    updates = [watcher.update(batch) for batch in batches]
    assert_allclose(np.concatenate([update.scores for update in updates]), scores)
    opened = [incident for update in updates for incident in update.opened]
    closed = pd.DataFrame([incident for update in updates for incident in update.closed])
    closed = closed.sort_values("start", ignore_index=True)
    assert sorted(incident.start for incident in opened) == incidents["start"].tolist()
    pd.testing.assert_frame_equal(closed.rename(columns={"group": "machine"}), incidents)
    assert not watcher.close()


def test_watch_recovers_from_invalid_row_and_bounds_memory(model):
    log = make_pump_log(1500, 1)
    watcher = model.watch()
    log.loc[1000:, "power"] += 5
    rows = log.to_dict("records")
    for invalid in ({"flow": "pump"}, {"time": "noon"}):
        with pytest.raises(ValueError, match=next(iter(invalid))):
            watcher.update([rows[0], rows[1] | invalid])
    scores = [watcher.update(row).scores[0] for row in rows[:1200]]
    assert_allclose(scores, model.decision_function(log)[:1200])
    tracemalloc.start()
    for row in rows[1200:]:
        watcher.update(row)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 80_000
    assert watcher.open_incidents[0].rows >= 500
    assert [event.kind for event in watcher.close()] == ["close"]


def test_long_log_is_fitted_on_latest_rows(monkeypatch):
    monkeypatch.setattr("gpu_anomaly.preprocessing.inputs.MAX_FIT_PARTITION_CELLS", 1)
    monkeypatch.setattr("gpu_anomaly.monitoring.fitting._MAX_LOG_TRAINING_VALUES", 1)
    train = make_pump_log(12_000)
    log = make_pump_log(100, 1)
    with pytest.warns(UserWarning, match="latest 4,096 rows"):
        scores = [Monitor().fit(x).decision_function(log) for x in (train[::-1], train[-4097:])]
    assert_allclose(*scores)


def test_save_and_pickle_preserve_model(fleet_case, tmp_path):
    model, log, scores, _ = fleet_case
    model.save(tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.decision_function(log), scores)
        assert copy.get_params() == clone(model).get_params()
        assert copy.plan_ == model.plan_


def test_summary_counts_faults_false_incidents_and_delay(model):
    log = make_pump_log(1000, 1)
    y = np.zeros(1000, bool)
    log.loc[100:150, "power"] += 5
    log.loc[500:550, "power"] += 5
    y[93:150] = y[800:850] = True
    metrics = ScoringSummary.from_table(model, log, y).metrics
    names = ("faults", "faults_found", "false_incidents", "delay_rows")
    assert [metrics[name] for name in names] == [2, 1, 1, 7]


def test_group_flags_groups_flags_of_another_model():
    log = make_pump_log()
    log.loc[1000:1019, "vibration"] += 1
    incidents = Monitor().group_flags(
        log,
        TableDetector(GaussianDetector()).fit(make_pump_log(N_ROWS, 1).drop(columns="temperature")),
    )
    worst = incidents.loc[incidents["peak_score"].idxmax()]
    assert worst["start"] <= log["time"][1000] < log["time"][1019] <= worst["end"]
    assert (worst["columns"], worst["rows"] >= 20) == (["vibration"], True)


@pytest.mark.parametrize(
    ("options", "log", "message"),
    [
        ({}, make_pump_log(20), "at least 30 rows"),
        ({}, make_pump_log(0), "no rows"),
        ({}, make_ar1_series(30, 2001, 0), "up to 2,000 columns"),
        ({"time": "when"}, make_pump_log(100), "time= names when"),
        ({"time": ["time", "flow"]}, make_pump_log(100), "a date and a time of day"),
        ({"time": "crew"}, make_pump_log(100).assign(crew="day"), "neither dates nor numbers"),
        ({"day_first": "yes"}, make_pump_log(100), "day_first must be"),
    ],
)
def test_invalid_input_raises(options, log, message):
    with pytest.raises(ValueError, match=message):
        Monitor(**options).fit(log)


def test_huge_values_are_flagged_and_do_not_affect_later_scores(model):
    log = make_pump_log(300, 1)
    before = model.decision_function(log)
    log.loc[100, ["flow", "temperature"]] = [1e308, -1e308]
    scores = model.decision_function(log)
    assert scores[100] > 1e10 and np.isfinite(scores).all()
    assert_allclose(scores[130:], before[130:])


ROW_INDICES = np.arange(2 * N_ROWS)
RECURRING_COLUMNS = {
    "setpoint": np.array([60, 70, 65.5])[ROW_INDICES // 370 % 3],
    "tank": ROW_INDICES % 410 / 4 + make_ar1_series(2 * N_ROWS, 1, 0)[:, 0] / 5,
    "parts": ROW_INDICES % 530,
    "batch number": 4000 + ROW_INDICES // 370,
    "batch name": [f"B{step // 370}" for step in ROW_INDICES],
}


@pytest.mark.parametrize("column", RECURRING_COLUMNS)
def test_recurring_events_are_normal_and_mask_no_fault(column):
    log = make_pump_log(2 * N_ROWS).assign(extra=RECURRING_COLUMNS[column])
    model = Monitor().fit(log[:N_ROWS])
    log.loc[5000, "vibration"] += 1.5
    incidents = model.incidents(log[N_ROWS:])
    assert [names[0] for names in incidents["columns"]] == ["vibration"]


def test_single_training_spike_is_not_learned_as_recurring():
    train = make_pump_log()
    log = make_pump_log(500, 1)
    train.loc[1000, "vibration"] += 1
    log.loc[300, "vibration"] += 1
    assert Monitor().fit(train).decision_function(log)[300] > 2.5


def test_irregularly_sampled_entities_are_inferred(rng):
    log = make_fleet_log(600, 0)
    log["time"] += pd.to_timedelta(rng.uniform(0, 100, len(log)), "s")
    log = log.sort_values("time")
    assert Monitor().suits(log)
    assert Monitor().fit(log).plan_["machine"].role == "group"


def test_payments_with_running_balance_do_not_suit_monitor(rng):
    time = pd.Timestamp("2025") + pd.to_timedelta(rng.exponential(600, N_ROWS).cumsum(), "s")
    amount = rng.normal(0, 50, N_ROWS)
    table = {
        "time": time,
        "amount": amount,
        "balance": amount.cumsum(),
        "fee": rng.random(N_ROWS),
    }
    assert not Monitor().suits(pd.DataFrame(table))


@pytest.mark.parametrize(
    "formats",
    [
        ["%y-%m-%d %H:%M"],
        ["%d-%m-%y %H:%M"],
        ["%m/%d/%y %H:%M"],
        ["%y/%m/%d", "%H:%M"],
        ["%a %b %d %H:%M:%S %Y"],
        ["%H:%M:%S %d/%m/%Y"],
        ["%B %d, %Y at %I:%M%p"],
        ["%Y%m%d", "%H%M%S"],
        ["%d.%m.%Y", "%H%M"],
    ],
)
def test_additional_time_formats_are_parsed(formats):
    log = make_pump_log(900, step="10min")
    log.loc[800, "vibration"] += 2
    time = log.pop("time")
    for name, time_format in zip(("date", "time"), formats, strict=False):
        log[name] = time.dt.strftime(time_format)
    model = Monitor().fit(log[:700])
    assert time[800] in model.incidents(log[780:801])["end"].tolist()
    assert model.watch().update(log.iloc[800]).opened[0].start == time[800]


def test_day_of_month_column_does_not_order_rows():
    log = make_pump_log(N_ROWS, step="1h")
    time = log.pop("time").dt
    model = Monitor().fit(log.assign(month=time.month, day=time.day))
    assert model.columns_ == list(log)
    assert_allclose(model.decision_function(log), Monitor().fit(log).decision_function(log))


def test_epoch_unit_may_differ_from_training():
    def convert_to_epoch(log, unit):
        return log.assign(time=log["time"].astype(f"datetime64[{unit}]").astype(int))

    model = Monitor().fit(convert_to_epoch(make_pump_log(), "s"))
    log = make_pump_log(300, 1)
    log.loc[200, "vibration"] += 2
    assert model.incidents(convert_to_epoch(log, "ms"))["start"].tolist() == [log["time"][200]]


def test_longer_sampling_interval_warns(model):
    with pytest.warns(UserWarning, match="further apart than in training"):
        model.predict(make_pump_log(300, 1, step="1h"))


@pytest.mark.parametrize("size", [1, 600])
def test_watch_resets_history_when_log_is_replayed(model, size):
    log = make_pump_log(300, 1)
    watcher = model.watch()
    rows = 2 * log.to_dict("records")
    scores = [watcher.update(rows[start : start + size]).scores for start in range(0, 600, size)]
    assert_allclose(np.hstack(scores), np.tile(model.decision_function(log), 2))


def test_watch_requires_entity_column(fleet_case):
    model, log, _, _ = fleet_case
    with pytest.raises(ValueError, match=r"lacks the model's column.s. machine"):
        model.watch().update(log.drop(columns="machine").iloc[0])


def test_deviation_from_setpoint_is_flagged():
    setpoint = RECURRING_COLUMNS["setpoint"]
    log = make_pump_log(2 * N_ROWS).assign(
        setpoint=setpoint, heat=setpoint + make_ar1_series(2 * N_ROWS, 1, 0.5, 7)[:, 0] / 3
    )
    model = Monitor().fit(log[:N_ROWS])
    log.loc[4900:5000, "heat"] += 3
    top_columns = [names[0] for names in model.incidents(log[N_ROWS:])["columns"]]
    assert top_columns in (
        ["heat"],
        ["setpoint"],
    )


def test_bank_sort_codes_are_not_inferred_as_dates(rng):
    codes = ["-".join(map(str, row)) for row in rng.integers(40, 100, (300, 3))]
    log = make_pump_log(300).drop(columns="time").assign(bank=codes)
    assert Monitor().fit(log).plan_["bank"].role != "time"


@pytest.mark.parametrize("lead", [6, 25])
def test_isolated_flag_does_not_move_start_of_abrupt_incident(model, lead):
    dd = pytest.importorskip("dask.dataframe")
    log = make_pump_log(300, 1)
    log.loc[200 - lead, "vibration"] = 1.5
    log.loc[[200, 228], "vibration"] += 2
    assert 1 < model.decision_function(log)[200 - lead] < 2.5
    incidents = model.incidents(log)
    watcher = model.watch()
    assert incidents["start"].tolist() == [log["time"][200]]
    (closed,) = watcher.update(log).closed
    assert (closed.start, closed.rows) == (log["time"][200], incidents["rows"][0])
    pd.testing.assert_frame_equal(model.incidents(dd.from_pandas(log, npartitions=3)), incidents)


@pytest.mark.parametrize(
    "names", [["a", "b"], [0, 1], ["a", "a"], pd.MultiIndex.from_product([["a"], ["x", "y"]])]
)
def test_watch_accepts_single_row_frame_with_any_column_names(names):
    log = pd.DataFrame(np.random.default_rng(0).normal(size=(220, 2)), columns=names)
    model = Monitor().fit(log[:200])
    watcher = model.watch()
    live = [watcher.update(log[start : start + 1]).scores[0] for start in range(200, 220)]
    assert_allclose(live, model.decision_function(log[200:]))

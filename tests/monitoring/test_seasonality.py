"""Seasonal means and scales of any period, and daylight saving time shifts."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import Monitor, load
from gpu_anomaly.monitoring.seasonality import estimate_period
from tests.monitoring.series_helpers import (
    ROW_INDICES,
    assert_incidents_at,
    fit_and_split,
    get_incident_spans,
    load_example_logs,
    make_log,
    make_noise,
)


@pytest.mark.parametrize(("name", "row"), [("nightly", 104), ("night", 50), ("billing", 23)])
def test_single_fault_in_fixture_is_detected(name, row):
    train, new = load_example_logs(name)
    assert Monitor().suits(train)
    model = Monitor().fit(train)
    assert_incidents_at(model, new, row)
    assert model.predict(new)[row]


def test_dst_change_with_utc_timestamps():
    train, new = load_example_logs("dst")
    ((first, last),) = get_incident_spans(Monitor().fit(train), new)
    assert last - first < 24
    model = Monitor(time_zone="Europe/Berlin").fit(train)
    assert model.incidents(new).empty
    for convert in (lambda t: t.str[:19], lambda t: pd.to_datetime(t).dt.as_unit("s").astype(int)):
        before, after = (log.assign(time=convert(log["time"])) for log in (train, new))
        other = Monitor(time_zone="Europe/Berlin").fit(before)
        assert_allclose(other.decision_function(after), model.decision_function(new))


def test_one_missed_job_is_not_detected_as_dst_shift():
    cpu = 20 + make_noise() + 60 * (ROW_INDICES % 96 == 8)
    cpu[3848] -= 60
    assert_incidents_at(*fit_and_split(make_log("15min", cpu=cpu)), 3848)


@pytest.mark.parametrize(("step", "period", "duration"), [("5min", 50, 1), ("1min", 250, 5)])
def test_job_with_250_minute_period_is_learned(step, period, duration):
    cpu = (
        20
        + make_noise()
        + 40 * (ROW_INDICES % period < duration)
        + 5 * np.sin(ROW_INDICES / 288 * 2 * np.pi) * (period < 99)
    )
    cpu[3500 : 3500 + duration] -= 40
    cpu[4111] += 10
    assert_incidents_at(*fit_and_split(make_log(step, cpu=cpu)), 3500, 4111)


def test_missed_low_amplitude_job_is_detected():
    cpu = 20 + make_noise() + 9 * (ROW_INDICES % 288 == 30)
    cpu[3486] -= 9
    assert_incidents_at(*fit_and_split(make_log(cpu=cpu)), 3486)


def test_oscillation_with_phase_drift_is_not_seasonal():
    model, new = fit_and_split(
        make_log("1min", heat=np.sin(ROW_INDICES / 60.1 * 2 * np.pi) + make_noise() / 10)
    )
    later = new.assign(time=new["time"] + pd.Timedelta("17min"))
    assert_incidents_at(model, later)


def test_month_end_and_weekly_seasonality_combine():
    log = make_log("D", cost=100 + 3 * make_noise(n_rows=560))
    log["cost"] += 200 * log["time"].dt.is_month_end - 30 * (log["time"].dt.day_of_week > 4)
    log.loc[log["time"] == "2032-05-31", "cost"] -= 30
    assert_incidents_at(*fit_and_split(log, 450), 511)


@pytest.mark.parametrize("step", ["MS", "ME"])
def test_yearly_seasonality_in_monthly_data(step):
    log = make_log(step, sales=100 + 2 * make_noise(n_rows=180))
    log["sales"] += 30 * (log["time"].dt.month == 12) + log["time"].dt.month
    (december,) = log.index[log["time"].dt.strftime("%Y-%m") == "2043-12"]
    log.loc[december, "sales"] -= 30
    assert_incidents_at(*fit_and_split(log, 120), december)


def test_daily_seasonal_scale_is_learned():
    latency = 50 + make_noise() * np.where(ROW_INDICES % 288 < 144, 1, 8)
    latency[3794] += 12
    assert_incidents_at(*fit_and_split(make_log(latency=latency)), 3794)


def test_level_dependent_noise_uses_asinh_transform():
    level = np.where(np.sin(np.cumsum(0.02 + make_noise(1) / 10)) > 0, 20, 600)
    traffic = pd.Series(level).rolling(60, min_periods=1).mean() * (1 + make_noise() / 20)
    row = 3100 + int(traffic.rolling(40).max()[3100:].argmin())
    traffic[row] *= 4
    model, new = fit_and_split(make_log(None, traffic=traffic))
    assert model.model_.scorer.series[0].asinh_scales.all()
    assert model.predict(new)[row - 3000]


def test_shared_seasonal_scale_preserves_correlation():
    load = 100 + 80 * np.sin(ROW_INDICES / 288 * 2 * np.pi)
    load *= 1 + make_noise() / 10
    log = make_log(flow=load, power=load / 2 + make_noise(1) * load / 300)
    log.loc[3530:3550, "power"] += 5
    assert_incidents_at(*fit_and_split(log), 3530)


@pytest.mark.parametrize("period", [700, "58h20min", timedelta(minutes=3500)])
def test_explicit_period_works_when_log_is_too_short_to_estimate_it(period, tmp_path):
    cpu = 20 + make_noise() + 40 * (ROW_INDICES % 700 < 9)
    cpu[3500:3509] -= 40
    model, new = fit_and_split(make_log(cpu=cpu), 2200, period=period)
    model.save(tmp_path / "model")
    assert_incidents_at(load(tmp_path / "model"), new, 3500)


def test_period_none_disables_seasonality():
    train, _ = load_example_logs("night")
    assert not Monitor(period=None).fit(train).model_.scorer.series[0].seasonal_components


@pytest.mark.parametrize(
    ("options", "step", "message"),
    [
        ({"period": "soon"}, "1min", "period must be"),
        ({"period": 1}, "1min", "period must be"),
        ({"period": "30s"}, "1min", "at least 2 rows"),
        ({"period": 400}, "1min", "two whole periods"),
        ({"period": "1h"}, None, "no dates"),
        ({"time_zone": "Mars/Olympus"}, "1min", "time_zone must be"),
        ({"time_zone": "Europe/Berlin"}, None, "no dates"),
    ],
)
def test_invalid_options_raise(options, step, message):
    with pytest.raises(ValueError, match=message):
        Monitor(**options).fit(make_log(step, cpu=make_noise(n_rows=500)))


def test_white_noise_and_random_walks_have_no_period():
    columns = [make_noise(seed, 600) for seed in range(30)]
    assert not any(estimate_period(x) or estimate_period(x.cumsum()) for x in columns)

"""Faults in the training data mask neither their recurrence nor other faults."""

import numpy as np
import pytest
from scipy.signal import lfilter

from gpu_anomaly import Monitor, detect
from tests.monitoring.series_helpers import (
    ROW_INDICES,
    assert_incidents_at,
    fit_and_split,
    make_log,
    make_noise,
)


def make_ar1_log(phi=0.0):
    columns = {name: make_noise(seed) for seed, name in enumerate("abc")}
    return make_log(**{k: lfilter([np.sqrt(1 - phi**2)], [1, -phi], v) for k, v in columns.items()})


@pytest.mark.parametrize("phi", [0, 0.8])
@pytest.mark.parametrize(("size", "duration", "n_shifts"), [(5, 90, 1), (20, 150, 1), (5, 45, 3)])
def test_level_shift_in_training_is_excluded(phi, size, duration, n_shifts):
    log = make_ar1_log(phi)
    for start in range(400, 400 + 900 * n_shifts, 900):
        log.loc[start : start + duration - 1, "a"] += size
    log.loc[3500:3590, "a"] += 5
    log.loc[4000:4090, "b"] += 4
    assert_incidents_at(*fit_and_split(log), 3500, 4000)


def test_correlation_break_in_training_is_excluded():
    log = make_ar1_log()
    log["b"] = log["a"] + log["b"] / 10
    log.loc[(ROW_INDICES % 2500 >= 1000) & (ROW_INDICES % 2500 < 1100), "b"] += 0.6
    assert_incidents_at(*fit_and_split(log), 3500)


def test_frequent_unscheduled_job_is_normal():
    random = np.random.default_rng(0)
    log = random.normal(size=(16_000, 3))
    for half in (0, 8000):
        for start in half + random.choice(np.arange(100, 7900, 100), 12, replace=False):
            log[start : start + 30, 0] += 8
    assert Monitor().fit(log[:8000]).incidents(log[8000:]).empty


def test_frozen_sensor_in_training_is_excluded():
    log = make_ar1_log()
    log.loc[(ROW_INDICES % 2500 >= 1000) & (ROW_INDICES % 2500 < 1080), "b"] = 0.123
    assert_incidents_at(*fit_and_split(log), 3500)


def test_training_fault_does_not_bias_seasonality():
    load = 50 + 20 * np.sin(ROW_INDICES / 288 * 2 * np.pi) + make_noise()
    load[1000:1100] += 12
    assert_incidents_at(*fit_and_split(make_log(load=load)))


def test_unscheduled_outliers_are_excluded():
    log = make_ar1_log()
    log.loc[[100, 350, 1700, 2800], "a"] = 500
    log.loc[3500, "a"] = 12
    with pytest.warns(UserWarning, match="4 extreme"):
        model, new = fit_and_split(log)
    assert_incidents_at(model, new, 3500)


@pytest.mark.parametrize("order", [1, -1])
def test_detect_finds_burst_in_cumulative_meter(rng, order):
    usage = rng.gamma(9, 0.1, 2000)
    usage[1200:1240] *= 4
    flagged = detect(make_log("h", kwh=5000 + usage.cumsum())[::order]).query("is_anomaly == 1")
    assert len(flagged) == 20
    assert flagged.index.isin(range(1200, 1256)).all()


def test_detect_does_not_learn_recurring_spikes():
    log = make_ar1_log(0.8)
    spikes = [300, 1111, 1900, 2750, 3333, 4200]
    log.loc[spikes, "b"] += 12
    result = detect(log)
    assert sorted(result.nlargest(6, "anomaly_score").index) == spikes
    assert np.array_equal(Monitor().fit_predict(log), result["is_anomaly"])

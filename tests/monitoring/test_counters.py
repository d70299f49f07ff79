"""Cumulative columns are scored by their rate."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_anomaly import Monitor
from gpu_anomaly.monitoring import counters
from gpu_anomaly.monitoring.features import Segment
from tests.monitoring.series_helpers import (
    ROW_INDICES,
    assert_incidents_at,
    fit_and_split,
    load_example_logs,
    make_log,
    make_noise,
)


def test_cumulative_meter_suits_monitor_and_has_no_incidents():
    train, new = load_example_logs("meter")
    assert Monitor().suits(train)
    assert_incidents_at(Monitor().fit(train), new)


def test_reset_in_training_does_not_mask_burst():
    train, new = load_example_logs("restart")
    assert Monitor().suits(train)
    assert_incidents_at(Monitor().fit(train), new, 200)


@given(st.integers(0, 999))
def test_rates_match_pandas(seed):
    random = np.random.default_rng(seed)
    time = pd.Series(random.uniform(1, 9, 80).cumsum())
    total = pd.Series(random.uniform(0, 5, 80).cumsum() % 70).mask(random.random(80) < 0.4)
    increments = total - total.ffill(limit=7).shift()
    seconds = time - time.mask(total.isna()).ffill(limit=7).shift()
    log = Segment(total.to_numpy()[None], time.to_numpy())
    actual = counters.compute_counter_rates(log.values, 1, log, per_unit_time=True)
    assert_allclose(actual[0], (increments / seconds).mask(increments < 0))


def test_resets_missing_values_and_missing_rows_are_normal(rng):
    requests = rng.poisson(100 * (1.3 + np.sin(ROW_INDICES / 288 * 2 * np.pi)))
    requests[4000:4020] *= 3
    log = make_log(today=pd.Series(requests).groupby(ROW_INDICES // 288).cumsum().astype(float))
    log.loc[rng.random(len(log)) < 0.05, "today"] = np.nan
    log = log[rng.random(len(log)) > 0.03]
    assert_incidents_at(*fit_and_split(log), 4000)


@pytest.mark.parametrize("name", ["packets", "n"])
def test_single_increasing_integer_column_is_monitored(rng, name):
    packets = rng.poisson(100, len(ROW_INDICES))
    packets[4000:4020] = 0
    assert_incidents_at(*fit_and_split(make_log(**{name: packets.cumsum()})), 4000)


def test_row_number_column_is_skipped():
    assert Monitor().fit(make_log(n=ROW_INDICES, load=make_noise())).columns_ == ["load"]


def test_countdown_rate_is_constant_across_missing_values():
    log = make_log(hours_left=900 - ROW_INDICES / 12, load=make_noise())
    log.loc[3500:3502, "hours_left"] = np.nan
    log.loc[4000:, "hours_left"] -= 5
    assert_incidents_at(*fit_and_split(log), 4000)


@pytest.mark.parametrize(
    "gauge",
    [
        make_noise().cumsum(),
        ROW_INDICES % 400 + 600.0,
        np.array([60, 70, 65])[ROW_INDICES // 370 % 3] * 1.0,
    ],
    ids=["walk", "heap", "setpoint"],
)
def test_gauge_is_not_detected_as_counter(gauge):
    assert counters.infer_counter_direction(gauge) == 0

"""A change within a sensor's rounding error is not anomalous."""

import numpy as np
import pytest
from scipy.signal import lfilter

from gpu_anomaly import Monitor
from tests.monitoring.series_helpers import assert_incidents_at, fit_and_split, make_log, make_noise


def make_water_network_log():
    level = lfilter([0.3], [1, -0.95], make_noise())
    return make_log(
        tank=3 + level / 2,
        pressure=30 + 0.7 * level + make_noise(1) / 1e4,
        junction=2.96 + make_noise(2) / 500,
        flow=50 + 5 * make_noise(3),
        setting=0.4953,
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fewer_decimals_than_in_training_are_normal(dtype):
    model, new = fit_and_split(make_water_network_log())
    sensors = model.columns_
    new = new.assign(**new[sensors].round(2).astype(dtype))
    assert model.predict(new).mean() < 0.02
    assert_incidents_at(model, new)
    new.loc[3500:3550, "pressure"] += dtype(0.25)
    new.loc[4000:4050, "flow"] = 50
    assert_incidents_at(model, new, 3500, 4000)


def test_single_rounded_column_is_normal():
    model, new = fit_and_split(make_water_network_log())
    assert model.predict(new.round({"tank": 2}))[20:].mean() < 0.02


@pytest.mark.parametrize("value", [30.0, 0.0])
def test_sensor_frozen_at_round_value_is_flagged(value):
    model, new = fit_and_split(make_water_network_log())
    new = new.copy()
    new.loc[3500:3600, "pressure"] = value
    assert model.predict(new)[500:600].mean() > 0.95


@pytest.mark.parametrize("flip_probability", [0, 0.01])
def test_change_in_last_digit_is_normal(rng, flip_probability):
    valve = np.where(rng.random(4500) < flip_probability, 0.49, 0.5)
    valve[3300:3700] = 0.49
    valve[4000:4030] = 0.4
    assert_incidents_at(*fit_and_split(make_log(valve=valve, load=make_noise())), 4000)


@pytest.mark.parametrize(("normal", "changed"), [(0, 1), (3, 4), (200, 201), (0.5, 0.4)])
def test_counts_and_setpoints_are_compared_exactly(normal, changed):
    log = make_log(replicas=float(normal), load=make_noise())
    log.loc[4000:4020, "replicas"] = changed
    assert_incidents_at(*fit_and_split(log), 4000)


def test_minus_one_is_sentinel_only_far_from_other_values(rng):
    log = make_log(drive=rng.uniform(0, 1, 4500).round(2), latency=50 + 3 * make_noise())
    log.loc[np.arange(4500) % 97 < 3, ["drive", "latency"]] = -1
    plan = Monitor().fit(log).plan_
    assert "missing" not in plan["drive"].why
    assert "-1 means missing" in plan["latency"].why

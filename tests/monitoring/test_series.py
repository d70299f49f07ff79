"""Scores do not depend on batching, with every component of `SeriesModel` active."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_anomaly import Monitor, load
from gpu_anomaly.kernels.numba import windows as fused
from gpu_anomaly.monitoring.features import Segment
from tests.monitoring.series_helpers import (
    ROW_INDICES,
    assert_live_matches_batch,
    make_log,
    make_noise,
)


@pytest.fixture(scope="module")
def full_case():
    """Return a model, a new log and its scores.

    They cover a counter, a periodic waveform, a DST shift, rounding, missing values and an outage.
    """
    random = np.random.default_rng(0)
    hour = (ROW_INDICES + (ROW_INDICES > 3100)) % 24
    log = make_log(
        "h",
        kwh=random.gamma(9, 0.1, len(ROW_INDICES)).cumsum() % 700,
        load=(20 + 60 * ((hour > 7) & (hour < 17))) * (1 + make_noise() / 20),
        beat=np.sin(np.cumsum(0.3 + 0.02 * np.sin(ROW_INDICES / 50))) + make_noise(1) / 30,
        twin=make_noise(2),
    )
    log["other twin"] = log["twin"] + make_noise(3) / 1e4
    model = Monitor().fit(log[:3000])
    (series,) = model.model_.scorer.series
    assert series.dst_detector and series.subsequence_detectors and series.counter_directions.any()
    new = log[3000:3500].reset_index(drop=True)
    sensors = model.columns_
    new.loc[330:, sensors] = new.loc[330:, sensors].round(2)
    new[sensors] = new[sensors].mask(random.random((500, 5)) < 0.03)
    new.loc[420:, "time"] += pd.Timedelta("2D")
    return model, new, model.decision_function(new)


def test_live_scores_match_batch(full_case):
    model, log, _ = full_case
    assert_live_matches_batch(model, log[:430], 310)


@settings(max_examples=5)
@given(st.lists(st.integers(0, 500), max_size=4))
def test_dask_scores_match_batch(full_case, boundaries):
    dd = pytest.importorskip("dask.dataframe")
    model, log, scores = full_case
    boundaries = [0, *sorted(boundaries), len(log)]
    lazy = dd.from_map(
        lambda start, stop: log[start:stop], boundaries[:-1], boundaries[1:], meta=log[:0]
    )
    assert_allclose(model.decision_function(lazy).compute(scheduler="sync"), scores)


def make_segment(model, log):
    time = log["time"].to_numpy("M8[s]").astype(float)
    rows_since_outage = np.r_[np.arange(420), np.arange(80)]
    return Segment(log[model.columns_].to_numpy().T.copy(), time, rows_since_outage)


@given(st.integers(1, 500))
def test_score_depends_only_on_lookback_rows(full_case, stop):
    model, log, scores = full_case
    (series,) = model.model_.scorer.series
    history = Segment(*(array[..., :stop] for array in make_segment(model, log)[:3]))
    assert_allclose(
        series.compute_scores(history.get_tail(series.lookback + 1))[-1], scores[stop - 1]
    )


def test_device_results_match_cpu(full_case, xp):
    model, log, scores = full_case
    (series,) = model.model_.scorer.series
    segment = Segment(*map(xp.put, make_segment(model, log)[:3]))
    with np.errstate(all="ignore"):
        assert_allclose(xp.get(series.compute_scores(segment)), scores)
        assert_allclose(
            xp.get(series.compute_attributions(segment)).T, model.explain(log), atol=1e-9
        )


def test_save_and_load_preserve_scores(full_case, tmp_path):
    model, log, scores = full_case
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").decision_function(log), scores, rtol=1e-12)


def test_expected_values_are_in_original_units(full_case):
    model, log, _ = full_case
    segment = make_segment(model, log)
    with np.errstate(all="ignore"):
        values, stds = model.model_.scorer.series[0].compute_expected_values(segment)
    errors = np.nanmedian(np.abs(values[0] - segment.values)[:, :100], axis=1)
    assert_allclose(stds[0, [0, 3]], [0.3, 1], rtol=0.15)
    assert_allclose(errors[[0, 3]], 0.67 * stds[0, [0, 3]], rtol=0.3)


@given(st.integers(1, 9), st.sampled_from([0.01, 0.1, 0.6]), st.integers(0, 99))
def test_fused_kernel_imputation_matches_portable(n_sensors, missing_fraction, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(1100, n_sensors)) @ random.normal(size=(n_sensors, n_sensors))
    X[:, :2] += random.normal(size=(1100, 1)).cumsum(axis=0)
    (series,) = Monitor().fit(X[:400]).model_.scorer.series
    values = np.where(random.random((n_sensors, 700)) < missing_fraction, np.nan, X[400:].T)
    segment = Segment(values, np.zeros(700), np.arange(700) % 430)
    assert (
        fused.compute_view_scores(series.standardize(values), np.array([0, 700]), series)
        is not None
    )
    with np.errstate(all="ignore"):
        assert_allclose(
            series.compute_scores(segment, fused.compute_view_scores),
            series.compute_scores(segment),
            rtol=1e-6,
        )


def test_shift_is_detected_with_barely_more_rows_than_columns():
    log = np.random.default_rng(1).normal(size=(550, 80))
    log[500:, 3] += 8
    flags = Monitor().fit(log[:100]).predict(log[100:])
    assert flags[400:].mean() > 0.9
    assert flags[:400].mean() < 0.25


def test_missing_training_values_do_not_weaken_correlation():
    random = np.random.default_rng(0)
    log = random.normal(size=(3500, 1)) + random.normal(size=(3500, 3)) / 50
    log[:3000][random.random((3000, 3)) < 0.1] = np.nan
    log[3400:, 0] += 0.1
    flags = Monitor().fit(log[:3000]).predict(log[3000:])
    assert flags[400:].mean() > 0.9
    assert flags[:400].mean() < 0.05

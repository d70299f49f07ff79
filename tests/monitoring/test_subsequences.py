"""In a periodic signal, a subsequence unlike any in training is anomalous."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from gpu_anomaly import Monitor
from gpu_anomaly.monitoring.features import Segment
from tests.monitoring.series_helpers import (
    ROW_INDICES,
    assert_incidents_at,
    fit_and_split,
    make_log,
    make_noise,
)


def make_drifting_phase(period=50):
    """Return a phase whose frequency drifts, so that no seasonal component can predict it."""
    return np.cumsum(2 * np.pi / period * (1 + 0.04 * np.sin(ROW_INDICES / 90)))


@pytest.mark.parametrize("step", [None, "1s"])
def test_reversed_beat_is_detected(step):
    beat = np.sin(make_drifting_phase()) + np.sin(2 * make_drifting_phase()) / 2
    peak = 3500 + int(beat[3500:3560].argmax())
    beat[peak : peak + 50] = beat[peak : peak + 50][::-1]
    log = make_log(step, beat=beat + make_noise() / 30, other=make_noise(1))
    model, new = fit_and_split(log)
    assert_incidents_at(model, new, peak + 8)
    assert model.incidents(new)["columns"][0][0] == "beat"
    assert_incidents_at(fit_and_split(log, period=None)[0], new)


def test_reversed_beat_in_training_does_not_mask_recurrence():
    beat = np.sin(make_drifting_phase()) + np.sin(2 * make_drifting_phase()) / 2
    peaks = [start + int(beat[start : start + 60].argmax()) for start in (1000, 3500)]
    for peak in peaks:
        beat[peak : peak + 50] = beat[peak : peak + 50][::-1]
    assert_incidents_at(
        *fit_and_split(make_log(None, beat=beat + make_noise() / 30)), peaks[-1] + 8
    )


def test_missed_job_is_detected_without_time_column():
    cpu = 20 + make_noise() + 40 * (ROW_INDICES % 50 == 7)
    cpu[3507] -= 40
    model, new = fit_and_split(make_log(None, cpu=cpu), 3013)
    assert_incidents_at(model, new, 3507)


def test_scores_match_brute_force():
    signal = np.sin(make_drifting_phase(20)) + make_noise() / 20
    (series,) = Monitor().fit(signal[:1000, None]).model_.scorer.series
    (detector,) = series.subsequence_detectors
    segment = Segment(series.standardize(signal[None, 1000:1200]), np.zeros(200))
    windows = sliding_window_view(segment.values[0], 20)[:, ::-1]
    windows = windows - windows.mean(axis=1, keepdims=True)
    windows /= np.sqrt((windows**2).sum(axis=1, keepdims=True) + detector.regularization)
    expected = cdist(windows, detector.nearest.rows, "sqeuclidean").min(axis=1) / detector.threshold
    assert_allclose(
        detector.score_subsequences(segment.values, segment, 200),
        np.r_[np.zeros(19), expected],
        atol=1e-9,
    )


def test_missing_values_cause_no_subsequence_incidents(rng):
    model, new = fit_and_split(
        make_log(None, beat=np.sin(make_drifting_phase()) + make_noise() / 20)
    )
    assert_incidents_at(model, new.mask(rng.random(new.shape) < 0.03))


def test_ecg_accuracy(data_directory):
    record = np.load(data_directory / "logs/ecg.npz")
    model = Monitor().fit(record["train"])
    scores = model.decision_function(record["test"])
    assert average_precision_score(record["y"], scores) >= 0.8
    assert np.mean(scores[record["y"] == 0] > model.threshold_) <= 0.1

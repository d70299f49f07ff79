"""Deviation incidents: separation of faults, priority, and settling of level shifts."""

import numpy as np
import pytest

from gpu_anomaly import Monitor
from gpu_anomaly.results.summary import ScoringSummary
from tests.monitoring.helpers import get_row_time, make_log, summarize_incidents


def test_open_incident_does_not_mask_fault_in_another_column(single_entity_model):
    log = make_log(600)
    log.loc[100:, "flow"] += 30
    log.loc[300:319, "heat"] += 10
    incidents = single_entity_model.incidents(log)
    assert summarize_incidents(incidents, "priority", "status") == [
        (100, "flow", "high", "unresolved"),
        (300, "heat", "high", "recovered"),
    ]
    assert incidents["columns"].tolist() == [["flow"], ["heat"]]


def test_overlapping_incidents_close_independently(single_entity_model):
    log = make_log(600)
    log.loc[100:299, "flow"] += 10
    log.loc[200:, "heat"] += 10
    incidents = single_entity_model.incidents(log)
    assert incidents["status"].tolist() == ["recovered", "unresolved"]
    assert get_row_time(299) <= incidents["end"][0] <= get_row_time(320)


def test_escalation_opens_second_incident(single_entity_model):
    log = make_log(600)
    log.loc[100:, "flow"] += 6
    log.loc[300:, "flow"] += 30
    assert summarize_incidents(single_entity_model.incidents(log), "opened") == [
        (100, "flow", get_row_time(100)),
        (300, "flow", get_row_time(300)),
    ]


def test_stuck_sensor_never_settles_and_masks_no_other_fault(single_entity_model):
    log = make_log(2500)
    log.loc[100:, "level"] = 5.01
    log.loc[2000, "heat"] += 12
    assert [
        row[1:] for row in summarize_incidents(single_entity_model.incidents(log), "status")
    ] == [
        ("level", "unresolved"),
        ("heat", "recovered"),
    ]


def test_settled_shift_is_baseline_for_later_incidents(single_entity_model):
    log = make_log(2500)
    log.loc[100:, "flow"] += 30
    log.loc[1500, "flow"] -= 10
    log.loc[2000:2099, "heat"] += 3
    incidents = summarize_incidents(single_entity_model.incidents(log), "status")
    assert incidents[:2] == [(100, "flow", "settled"), (1500, "flow", "recovered")]
    assert [(row // 10, column) for row, column, _ in incidents[2:]] == [(200, "heat")]


def test_shifted_constant_column_settles():
    model = Monitor().fit(make_log(1000, 0).assign(limit=14.5))
    log = make_log(1500).assign(limit=np.repeat([14.5, 16, 18], [100, 1200, 200]))
    assert summarize_incidents(model.incidents(log), "status") == [
        (100, "limit", "settled"),
        (1300, "limit", "unresolved"),
    ]


def test_settled_fault_reopens_when_it_recurs(single_entity_model):
    log = make_log(2000)
    log.loc[[*range(100, 1200), *range(1500, 1700)], "flow"] += 10
    incidents = summarize_incidents(single_entity_model.incidents(log), "status")
    assert (incidents[0], incidents[-1]) == ((100, "flow", "settled"), (1500, "flow", "recovered"))


@pytest.mark.parametrize("slope", [0.001, 0.02])
def test_continuing_drift_is_never_absorbed(single_entity_model, slope):
    log = make_log(8000)
    log["heat"] += slope * np.arange(8000)
    incidents = single_entity_model.incidents(log)
    assert incidents["end"].max() > get_row_time(6500) and len(incidents) < 16
    assert "high" in incidents["priority"].tolist()


def test_priority_is_high_only_beyond_history(single_entity_model):
    log = make_log(1500)
    log.loc[[100, 300, 500, 700, 900], "flow"] = 20 + np.array([12, 12.5, 9, 25, -12])
    log.loc[1100, "heat"] += 9
    priorities = single_entity_model.incidents(log)["priority"].tolist()
    assert priorities == ["high", "low", "low", "high", "high", "high"]


def test_noise_opens_no_high_priority_incident():
    from bench.incidents import count_noise_incidents

    assert count_noise_incidents(24)[0] == 0


def test_long_incident_detects_only_fault_near_its_opening(single_entity_model):
    log = make_log(700)
    log.loc[100:, "flow"] += 10
    labels = np.isin(np.arange(700) // 10, [10, 30, 50])
    metrics = ScoringSummary.from_table(single_entity_model, log, labels).metrics
    assert (metrics["faults"], metrics["faults_found"], metrics["false_incidents"]) == (3, 1, 0)
    assert metrics["healthy_in_alarm"] == pytest.approx(570 / 670)


def test_nab_raw_score_follows_standard_profile():
    from bench.incidents import compute_nab_raw_score

    windows = [(100, 199), (1000, 1099)]
    assert compute_nab_raw_score([100, 150], windows) == pytest.approx(0)
    assert compute_nab_raw_score([5, 900], windows) == pytest.approx(-2.22)
    assert compute_nab_raw_score([199, 1000], windows) == pytest.approx(1.0253, abs=1e-4)


def test_nab_score_meets_target(data_directory):
    from bench.incidents import evaluate_nab

    assert evaluate_nab(data_directory)[0] >= 68

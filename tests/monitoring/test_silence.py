"""Silence incidents of a sensor, an entity or the whole log."""

import io
import json
import os

import numpy as np
import pandas as pd
import pytest

from gpu_anomaly import Monitor
from gpu_anomaly.io import watch_lines
from tests.monitoring.helpers import get_row_time, make_log, summarize_incidents
from tests.monitoring.series_helpers import load_example_logs


def test_six_hour_outage_is_one_silence():
    train, new = load_example_logs("silence")
    assert Monitor().suits(train)
    (incident,) = Monitor().fit(train).incidents(new).itertuples()
    assert (incident.kind, incident.priority, incident.status) == ("silence", "high", "recovered")
    assert round((incident.end - incident.start) / pd.Timedelta("1h")) == 6


def test_consecutive_missing_values_open_sensor_silence(single_entity_model):
    log = make_log(500)
    log.loc[100:199, ["flow", "level"]] = np.nan
    log.loc[300:304, "heat"] = np.nan
    log.loc[450:, "heat"] = np.nan
    incidents = single_entity_model.incidents(log)
    assert summarize_incidents(incidents, "kind", "rows", "opened", "status") == [
        (100, "flow", "silence", 100, get_row_time(109), "recovered"),
        (450, "heat", "silence", 50, get_row_time(459), "unresolved"),
    ]
    assert incidents["columns"][0] == ["flow", "level"]


def test_silence_timeouts_scale_with_training_pauses():
    def insert_pauses(log, n_rows):
        log.loc[200 : 200 + n_rows, "heat"] = np.nan
        return log.drop(range(600, 600 + n_rows))

    model = Monitor().fit(insert_pauses(make_log(2000, 0), 60))
    assert model.incidents(insert_pauses(make_log(900), 80)).empty
    assert model.incidents(insert_pauses(make_log(900), 140))["kind"].tolist() == ["silence"] * 2


def test_entity_silence_is_detected_from_other_entities_times(two_entity_model):
    log = make_log(300, 1, ["a", "b"])
    log = log[(log["host"] == "a") | (log["time"] < get_row_time(100))]
    watcher = two_entity_model.watch()
    opened = [
        (row["time"], incident)
        for row in log.to_dict("records")
        for incident in watcher.update(row).opened
    ]
    assert [(time, incident.group, incident.opened) for time, incident in opened] == [
        (get_row_time(107), "b", get_row_time(107))
    ]
    incidents = two_entity_model.incidents(log.sort_values("host"))
    assert summarize_incidents(incidents, "host", "opened", "end") == [
        (99, "flow", "b", get_row_time(107), get_row_time(299))
    ]


def test_outage_of_all_entities_is_one_incident(two_entity_model):
    log = make_log(300, 1, ["a", "b"]).drop(range(200, 400))
    (incident,) = two_entity_model.incidents(log).itertuples()
    assert (incident.start, incident.end, pd.isna(incident.host)) == (
        get_row_time(99),
        get_row_time(200),
        True,
    )


def test_clock_lag_and_outlier_timestamp_do_not_mask_silence(two_entity_model):
    log = make_log(300, 1, ["a", "b"])
    log.loc[log["host"] == "b", "time"] -= pd.Timedelta("20min")
    log.loc[100, "time"] += pd.Timedelta("400D")
    watcher = two_entity_model.watch()
    watcher.update(log[:200])
    assert not watcher.open_incidents
    update = watcher.update(log[200:].query("host == 'a'"))
    assert [incident.group for incident in update.opened] == ["b"]


def test_daylight_saving_skip_is_not_silence(single_entity_model):
    times = pd.date_range("2031-03-30", periods=200, freq="min", tz="Europe/Berlin")
    assert single_entity_model.incidents(make_log(200).assign(time=times.tz_localize(None))).empty


def test_idle_stream_opens_silence_in_real_time():
    def compress_time(log):
        return log.assign(time=get_row_time(0) + (log["time"] - get_row_time(0)) / 6000)

    model = Monitor().fit(compress_time(make_log(500, 0)))
    log = compress_time(make_log(200))
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb", 0) as stream, open(write_fd, "wb", 0) as writer:
        lines = map(json.loads, watch_lines(model, stream, pytest.fail))
        writer.write(log[:50].to_csv(index=False).encode())
        opened = next(lines)
        writer.write(log[150:].to_csv(index=False).encode())
        closed = next(lines)
    (expected_id,) = model.incidents(log.drop(range(50, 150)))["id"]
    assert (opened["event"], opened["kind"], closed["status"]) == ("open", "silence", "recovered")
    assert opened["id"] == closed["id"] == expected_id


def test_rows_with_missing_time_or_entity_are_reported(two_entity_model):
    log = make_log(20, 1, ["a", "b"])
    log.loc[3, "time"] = None
    log.loc[8, "host"] = None
    for process in (two_entity_model.incidents, two_entity_model.watch().update):
        with pytest.warns(UserWarning, match=r"2 row\(s\) have a missing time or entity"):
            process(log)
    messages = []
    assert not list(
        watch_lines(two_entity_model, io.BytesIO(log.to_csv(index=False).encode()), messages.append)
    )
    assert messages == [
        "Skipped line 5. The row's time is missing.",
        "Skipped line 10. The row's entity is missing.",
    ]

"""Equivalence of batch, Dask, live and restarted incident tracking; and `partial_fit`."""

import json
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from gpu_anomaly import Monitor, load
from gpu_anomaly.monitoring import replay
from gpu_anomaly.monitoring.watcher import Watcher
from tests.monitoring.helpers import get_row_time, make_incident_log, make_log, summarize_incidents

pytestmark = pytest.mark.filterwarnings("ignore:There is no model for host")


@pytest.fixture(scope="module")
def incident_case(two_entity_model):
    log = make_incident_log()
    with pytest.warns(UserWarning, match="no model for host new"):
        return log, two_entity_model.incidents(log)


def to_incident_frame(incidents):
    table = pd.DataFrame(incidents).rename(columns={"group": "host"})
    return table.sort_values("start", ignore_index=True)


def test_batch_incidents_match_injected_faults(incident_case):
    _, incidents = incident_case
    actual = summarize_incidents(
        incidents.fillna({"host": "all"}), "host", "kind", "priority", "status"
    )
    assert actual == [
        (60, "flow", "a", "deviation", "high", "settled"),
        (100, "level", "b", "silence", "high", "recovered"),
        (200, "heat", "a", "deviation", "high", "recovered"),
        (300, "heat", "b", "deviation", "high", "recovered"),
        (500, "heat", "b", "deviation", "low", "recovered"),
        (699, "flow", "b", "silence", "high", "recovered"),
        (900, "level", "new", "deviation", "high", "recovered"),
        (1300, "flow", "a", "deviation", "low", "recovered"),
        (1399, "flow", "all", "silence", "high", "recovered"),
    ]
    assert incidents["id"].is_unique


def test_row_by_row_updates_match_batch(two_entity_model, incident_case):
    log, expected = incident_case
    watcher = two_entity_model.watch()
    closed = []
    for row in log.to_dict("records"):
        update = watcher.update(row)
        assert all(incident.opened == row["time"] for incident in update.opened)
        closed += update.closed
    assert_frame_equal(to_incident_frame(closed), expected)


@settings(max_examples=4)
@given(restart_rows=st.lists(st.integers(0, 4300), max_size=8), overlap=st.sampled_from([0, 50]))
def test_restarts_at_any_row_match_batch(
    two_entity_model, incident_case, tmp_path_factory, restart_rows, overlap
):
    log, expected = incident_case
    state = tmp_path_factory.mktemp("state") / "state.json"
    restart_rows = [0, *sorted(restart_rows), len(log)]
    events = []
    for start, stop in pairwise(restart_rows):
        watcher = two_entity_model.watch(state=state)
        events += watcher.update(log[max(start - overlap, 0) : stop]).events
        assert not watcher.close()
    opened_ids = [incident.id for kind, incident in events if kind == "open"]
    closed = [incident for kind, incident in events if kind == "close"]
    assert sorted(opened_ids) == sorted(expected["id"])
    assert_frame_equal(to_incident_frame(closed), expected)


@pytest.mark.parametrize("order", ["newest first", "by host", "shuffled"])
def test_dask_incidents_are_independent_of_row_order(
    two_entity_model, incident_case, monkeypatch, order
):
    dd = pytest.importorskip("dask.dataframe")
    log, expected = incident_case
    orders = {
        "newest first": log[::-1],
        "by host": log.sort_values(["host", "time"]),
        "shuffled": log.sample(frac=1, random_state=0),
    }
    monkeypatch.setattr(replay, "_SORTED_PAGE_VALUES", 700)
    monkeypatch.setattr(replay, "_REPLAY_BATCH_VALUES", 2000)
    dask_frame = dd.from_pandas(orders[order].reset_index(drop=True), npartitions=4)
    assert_frame_equal(two_entity_model.incidents(dask_frame), expected)


def test_peak_memory_is_independent_of_partition_count(single_entity_model, monkeypatch):
    dask, dd = (pytest.importorskip(name) for name in ("dask", "dask.dataframe"))
    monkeypatch.setattr(replay, "_REPLAY_BATCH_VALUES", 2**15)

    def make_partition(index):
        return make_log(2000, index).assign(time=get_row_time(np.arange(2000) + 2000 * index))

    peak_bytes = []
    with dask.config.set(scheduler="sync"):
        single_entity_model.incidents(dd.from_map(make_partition, range(3)))
        for n_partitions in (16, 48):
            tracemalloc.start()
            single_entity_model.incidents(dd.from_map(make_partition, range(n_partitions)))
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 32 * 2000 * 8 * 3 / 2


def test_invalid_state_file_is_rejected_and_unchanged(
    single_entity_model, two_entity_model, tmp_path
):
    state = tmp_path / "state"
    single_entity_model.watch(state=state).update(make_log(50))
    with pytest.raises(ValueError, match="another model"):
        two_entity_model.watch(state=state)
    for text, message in ((state.read_text()[:300], "damaged"), ("a,b", "not a watcher's state")):
        state.write_text(text)
        with pytest.raises(ValueError, match=message):
            single_entity_model.watch(state=state)
        assert state.read_text() == text


def test_interrupted_delivery_is_repeated_and_later_events_are_kept(single_entity_model, tmp_path):
    log = make_log(200)
    log.loc[50, "flow"] += 20
    watcher: Watcher = single_entity_model.watch(state=tmp_path / "state")
    watcher.process_rows(log)
    watcher.prepare_deliveries()[0].set_delivered(False)
    resumed: Watcher = single_entity_model.watch(state=tmp_path / "state")
    deliveries = resumed.prepare_deliveries()
    assert [(delivery.event.kind, delivery.maybe_duplicate) for delivery in deliveries] == [
        ("open", True),
        ("close", False),
    ]


def test_killed_watch_command_loses_and_duplicates_no_event(
    two_entity_model, incident_case, tmp_path, rng
):
    log, expected = incident_case
    two_entity_model.save(tmp_path / "model")
    command = [sys.executable, "-m", "gpu_anomaly", "watch", "model", "--state", "state"]
    lines = [line + b"\n" for line in log.to_csv(index=False).encode().splitlines()]
    events = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    for stop_signal, stop in (
        (signal.SIGKILL, 1200),
        (signal.SIGTERM, 2400),
        (signal.SIGKILL, 3900),
    ):
        with subprocess.Popen(command, cwd=tmp_path, bufsize=0, **pipes) as process:
            process.stdin.writelines(lines[:stop])
            events.append(process.stdout.readline())
            time.sleep(rng.uniform(0, 0.02))
            process.send_signal(stop_signal)
            events += process.stdout.readlines()
    final_run = subprocess.run(command, cwd=tmp_path, input=b"".join(lines), capture_output=True)
    events = [json.loads(line) for line in filter(None, [*events, *final_run.stdout.splitlines()])]
    for kind in ("open", "close"):
        event_ids = [event["id"] for event in events if event["event"] == kind]
        repeated_ids = {event["id"] for event in events if event.get("repeat_of") == kind}
        assert len(event_ids) == len(set(event_ids))
        assert {*event_ids, *repeated_ids} == set(expected["id"])


@pytest.mark.parametrize("n_rows", [600, 2500])
def test_partial_fit_adapts_to_shift_and_adds_entity(two_entity_model, tmp_path, n_rows):
    def shift_flow(log):
        return log.assign(flow=log["flow"] + 10 * (log["host"] == "a"))

    two_entity_model.save(tmp_path / "model")
    model = load(tmp_path / "model").partial_fit(shift_flow(make_log(n_rows, 5, ["a", "another"])))
    model.save(tmp_path / "model")
    log = shift_flow(make_log(400, 1, ["a", "b", "another"]))
    scores = load(tmp_path / "model").decision_function(log)
    assert not np.isnan(scores).any() and np.mean(scores > model.threshold_) < 0.03
    assert_array_equal(scores[1::3], two_entity_model.decision_function(log[1::3]))
    log.loc[[300, 602], "flow"] -= 10
    assert summarize_incidents(model.incidents(log), "host") == [
        (100, "flow", "a"),
        (200, "flow", "another"),
    ]


def test_partial_fit_adds_state_level_and_still_flags_unseen_level():
    model = Monitor().fit(make_log(900, 0).assign(mode=np.repeat(["on", "off", "on"], 300)))
    model.partial_fit(make_log(600).assign(mode=np.repeat(["on", "eco", "on"], 200)))
    log = make_log(300, 2).assign(mode=np.repeat(["on", "eco", "broken"], 100))
    assert summarize_incidents(model.incidents(log)) == [(200, "mode")]
    before = model.model_
    with pytest.raises(ValueError, match="needs 30 normal rows"):
        model.partial_fit(log[:10])
    assert model.model_ is before


def test_entity_names_are_compared_as_strings():
    hosts = ["NA", "1.10", "1.1"]
    model = Monitor().fit(make_log(300, 0, hosts))
    log = make_log(100, 1, hosts)
    log.loc[[30, 121], "flow"] += 20
    assert summarize_incidents(model.incidents(log), "host") == [
        (10, "flow", "NA"),
        (40, "flow", "1.10"),
    ]


def test_date_part_columns_open_no_incident():
    def add_date_parts(log, days):
        time = log["time"] + pd.Timedelta(days=days)
        return log.assign(time=time, month=time.dt.month, year=time.dt.year)

    model = Monitor().fit(add_date_parts(make_log(500, 0), 0))
    assert model.incidents(add_date_parts(make_log(300), 400)).empty


def test_long_format_incidents_match_wide_format(incident_case):
    def to_long_format(log):
        rows = log.melt(["time", "host"], var_name="metric").dropna()
        return rows.sort_values("time", kind="stable")

    log, expected = incident_case
    train = to_long_format(make_log(2000, 0, ["a", "b"]))
    model = Monitor().fit(train)
    assert_frame_equal(model.incidents(to_long_format(log)), expected)
    watcher = model.watch()
    updates = [
        watcher.update(to_long_format(log)[start : start + 997]) for start in range(0, 13_000, 997)
    ]
    assert_frame_equal(
        to_incident_frame([incident for update in updates for incident in update.closed]), expected
    )
    per_metric_incidents = (
        Monitor(by=["host", "metric"]).fit(train).incidents(to_long_format(log[:300]))
    )
    assert summarize_incidents(per_metric_incidents, "host", "metric") == [
        (60, "value", "a", "flow")
    ]


@pytest.mark.parametrize("n_rows", [30, 400])
def test_entity_with_constant_sensors_detects_change(tmp_path, n_rows):
    def zero_sensors_of_b(log):
        log.loc[log["host"] == "b", ["flow", "heat", "level"]] = 0.0
        return log

    with warnings.catch_warnings(action="ignore"):  # 30 rows trigger a small-sample warning
        model = Monitor(by="host").fit(zero_sensors_of_b(make_log(n_rows, 0, ["a", "b"])))
    model.partial_fit(zero_sensors_of_b(make_log(n_rows, 2, ["a", "b"]))).save(tmp_path / "model")
    log = zero_sensors_of_b(make_log(1000, 1, ["a", "b"]))
    log.loc[(log["host"] == "b") & (log.index > 100), "heat"] = 3.0
    model = load(tmp_path / "model")
    assert summarize_incidents(model.incidents(log).query("host == 'b'"), "status") == [
        (50, "heat", "settled")
    ]
    watcher = model.watch(state=tmp_path / "state")
    watcher.update(log[:101])
    assert watcher.update(log.iloc[101]).opened[0].group == "b"

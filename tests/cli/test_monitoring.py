"""The commands, applied to time-ordered logs."""

import io
import json
import re
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import gpu_anomaly
from gpu_anomaly import Monitor, load
from gpu_anomaly.io import read_table, score_table, watch_lines, write_incidents
from gpu_anomaly.samples import pump_log
from tests.cli.helpers import read_column, read_output, run_cli, write_table


@pytest.fixture(scope="module")
def pump_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pumps")
    train_log, test_log = pump_log()
    train_log.to_csv(directory / "train.csv", index=False)
    test_log.to_csv(directory / "test.csv", index=False)
    stdout = run_cli("fit", directory / "train.csv", "-o", directory / "model").out
    assert "fitting a monitor" in stdout and "entity (3 in total)" in stdout
    return directory, test_log, load(directory / "model")


def test_score_prints_and_writes_incidents(pump_files, tmp_path):
    directory, test_log, model = pump_files
    output_path, incidents_path, report_path = (
        tmp_path / name for name in ("out.csv", "incidents.csv", "page.html")
    )
    arguments = ("score", directory / "model", directory / "test.csv", "-o", output_path)
    result = run_cli(*arguments, "--incidents", incidents_path, "--report", report_path)
    assert "4 incident(s)" in result.out and not result.err
    assert_allclose(
        read_column(output_path), Monitor().fit(pump_log()[0]).decision_function(test_log)
    )
    written = pd.read_csv(incidents_path, parse_dates=["start"])
    expected = model.incidents(test_log)
    assert written["start"].tolist() == expected["start"].tolist()
    assert written["pump"].tolist() == ["north", "east", "south", "east"]
    assert [names.split(", ")[0] for names in written["columns"]] == [
        "pressure",
        "power",
        "vibration",
        "pressure",
    ]
    assert re.findall("<h2>(Timeline|Incidents|Incident 2)", report_path.read_text()) == [
        "Timeline",
        "Incidents",
        "Incident 2",
    ]
    run_cli(*arguments, "--top", 4)
    assert_allclose(read_column(output_path), sorted(expected["peak_score"], reverse=True))


def test_evaluate_counts_faults(pump_files):
    directory = pump_files[0]
    metrics = json.loads(
        run_cli(
            "evaluate", directory / "model", directory / "test.csv", "--label", "fault", "--json"
        ).out
    )
    assert [metrics[name] for name in ("faults", "faults_found", "false_incidents")] == [4, 4, 0]
    assert metrics["delay_rows"] < 12


@pytest.mark.parametrize("order", ["newest first", "shuffled"])
def test_unordered_log_in_several_files_matches_python_api(pump_files, tmp_path, order):
    _, test_log, model = pump_files
    rows = test_log[::-1] if order == "newest first" else test_log.sample(frac=1, random_state=0)
    for index, start in enumerate(range(0, len(rows), 2300)):
        rows[start : start + 2300].to_csv(tmp_path / f"part{index}.csv", index=False)
    table = read_table(sorted(tmp_path.glob("part*")))
    assert len(list(table.iter_partitions())) > 1
    summary = score_table(model, table, tmp_path / "out.csv")
    assert_allclose(read_column(tmp_path / "out.csv"), model.decision_function(rows))
    assert summary.incidents["rows"].to_pylist() == model.incidents(test_log)["rows"].tolist()


@pytest.mark.parametrize("suffix", [".parquet", ".pq"])
def test_parquet_incidents_keep_timestamp_type(pump_files, tmp_path, suffix):
    _, test_log, model = pump_files
    incidents = model.incidents(test_log)
    path = tmp_path / f"incidents{suffix}"
    write_incidents(path, pa.Table.from_pandas(incidents))
    assert pd.read_parquet(path)["start"].tolist() == incidents["start"].tolist()


def test_detect_groups_flags_into_incidents(pump_files, tmp_path):
    output_path, incidents_path = tmp_path / "out.csv", tmp_path / "incidents.csv"
    result = run_cli(
        "detect",
        pump_files[0] / "test.csv",
        "-o",
        output_path,
        "--incidents",
        incidents_path,
        "--trim",
        0.1,
    )
    assert "incident(s)" in result.out
    assert (
        read_column(incidents_path, "rows").sum()
        == read_column(output_path, "is_anomaly").sum()
        > 3 * len(read_output(incidents_path))
    )


def test_independent_rows_get_monitor_only_on_request(tmp_path, rng):
    time = pd.date_range("2024", periods=500, freq="97s").astype(str)
    data = write_table(tmp_path / "sales.csv", time=time, amount=rng.lognormal(size=500))
    model, output_path = tmp_path / "model", tmp_path / "out.csv"
    for options in (("--time", "time"), ("--detector", "monitor"), ()):
        run_cli("fit", data, "-o", model, *options)
        assert isinstance(load(model), Monitor) == bool(options)
    for arguments in (
        ("score", model, data, "-o", output_path, "--incidents", tmp_path / "incidents.csv"),
        ("watch", model),
    ):
        assert "monitor" in run_cli(*arguments, fails=True).err


@pytest.mark.parametrize("input_format", ["csv", "no header", "semicolons", "json"])
def test_watch_parses_formats_and_reports_invalid_lines(pump_files, input_format):
    _, test_log, model = pump_files
    rows, messages = test_log[1100:1450], []
    if input_format == "json":
        lines = rows.to_json(orient="records", lines=True, date_format="iso").splitlines()
    elif input_format == "semicolons":
        lines = rows.iloc[:, ::-1].to_csv(index=False, sep=";", decimal=",").splitlines()
    else:
        lines = rows.to_csv(index=False, header=input_format == "csv").splitlines()
    lines[5:5] = ["oops", lines[5].replace("2025", "year"), '{"time": [', "x" * 2**21, ""]
    stream = io.BytesIO("\r\n".join(lines).encode())
    opened, closed = map(json.loads, watch_lines(model, stream, messages.append))
    assert [text[:15] for text in messages] == [
        f"Skipped line {number}." for number in (6, 7, 8, 9)
    ]
    (expected,) = model.incidents(rows).to_dict("records")
    assert (opened["event"], opened["start"]) == ("open", expected["start"].isoformat())
    assert [closed[name] for name in ("event", "rows", "pump")] == [
        "close",
        expected["rows"],
        "north",
    ]


def test_watch_emits_events_before_end_of_input(pump_files):
    directory, test_log, _ = pump_files
    command = [sys.executable, "-m", "gpu_anomaly", "watch", directory / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(test_log[1100:1350].to_csv(index=False).encode())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["event"] == "open"
        process.stdin.close()
        assert json.loads(process.stdout.readline())["event"] == "close"
    assert process.returncode == 0


def test_column_names_are_escaped_in_report_and_incidents(tmp_path, rng):
    name = "=1+<script>$x$"
    log = pd.DataFrame({name: rng.normal(size=900), "state": "on"})
    model = Monitor().fit(log[:600])
    log.loc[700:720, [name, "state"]] = [9, "<b>"]
    html = gpu_anomaly.report(model, log[600:]).html
    assert "Incident 1" in html and "<script>" not in html and "&lt;script&gt;" in html
    model.save(tmp_path / "model")
    log.to_csv(tmp_path / "log.csv", index=False)
    run_cli(
        "score",
        tmp_path / "model",
        tmp_path / "log.csv",
        "-o",
        tmp_path / "out.csv",
        "--incidents",
        tmp_path / "incidents.csv",
    )
    assert read_output(tmp_path / "incidents.csv")[0]["columns"].startswith("'=")


def test_accuracy_on_public_logs(data_directory):
    from bench import monitoring

    skab = monitoring.evaluate_skab(data_directory)
    assert skab["f1"] >= 0.81 and skab["false_alarms"] <= 0.17
    assert skab["faults_found"] >= 31 and skab["false_incidents"] <= 12
    assert monitoring.evaluate_anomaly_free_run(data_directory) <= 0.05
    detection, false_alarms = monitoring.evaluate_tennessee_eastman(data_directory)
    assert detection >= 0.96 and false_alarms <= 0.015
    assert len(monitoring.evaluate_taxi(data_directory)[1]) >= 4

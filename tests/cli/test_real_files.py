import json

import pytest
from sklearn.metrics import roc_auc_score

from tests.cli.helpers import read_column, read_output, run_cli


def test_detect_ranks_fraud_first_without_labels(data_directory):
    result = run_cli("detect", data_directory / "csv/creditcard_sample.csv", "-o", "out.csv")
    assert "Skipped Class" in result.out
    assert roc_auc_score(read_column("out.csv", "Class"), read_column("out.csv")) > 0.95


def test_air_quality_sentinels_are_treated_as_missing(data_directory):
    path = data_directory / "csv/AirQualityUCI.csv"
    assert "-200 means missing" in run_cli("detect", path, "-o", "out.csv").out
    rows = read_output("out.csv")
    is_complete = [not any(cell.startswith("-200") for cell in row.values()) for row in rows]
    assert [row["anomaly_status"] == "ok" for row in rows] == is_complete
    assert (len(rows), sum(is_complete)) == (9357, 827)
    flagged = [row for row in rows if row["is_anomaly"] == "1"]
    assert not any(row[row["anomaly_top_feature"]].startswith("-200") for row in flagged)


def test_pump_drift_is_reported(data_directory):
    run_cli("fit", data_directory / "csv/skab_anomaly-free.csv", "-o", "model")
    result = run_cli("score", "model", data_directory / "csv/skab_valve1_0.csv", "-o", "out.csv")
    assert "100.0% of rows are flagged" in result.err
    assert "Volume Flow RateRMS (median" in result.err


def test_vornsa_detects_non_skin_pixels(data_directory):
    path, label = (
        data_directory / "Skin_NonSkin.txt",
        ("--label", "column_4", "--anomaly-label", "2"),
    )
    assert "column_4: only two values" in run_cli("detect", path, "-o", "out.parquet").out
    run_cli("fit", path, "-o", "model", "--detector", "vornsa", *label)
    metrics = json.loads(run_cli("evaluate", "model", path, *label, "--json").out)
    assert (metrics["rows"], metrics["fp"]) == (245_057, 0)
    assert metrics["detection_rate"] == pytest.approx(1, abs=0.01)

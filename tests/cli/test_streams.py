"""The commands on multiple files, pipes, workbooks and previously scored output."""

import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly.cli.app import main
from gpu_anomaly.io import read_model, read_table, score_table
from tests.cli.helpers import read_column, read_output, run_cli, write_table
from tests.helpers import make_gaussian_rows
from tests.io.layout.test_detection import EXPORTS_DIRECTORY
from tests.io.test_formats import make_workbook

X = make_gaussian_rows(200).round(4)
COLUMNS = {"-dT": X[:, 0], "air_temp": X[:, 1], "side": ["-in", "+out"] * 100}
GAUSSIAN_OPTIONS = ("--detector", "gaussian")


@pytest.fixture
def expected_scores():
    run_cli("fit", write_table("in.csv", **COLUMNS), "-o", "model", *GAUSSIAN_OPTIONS)
    run_cli("score", "model", "in.csv", "-o", "first.CSV")
    return read_column("first.CSV")


def test_output_file_can_be_scored_again(expected_scores):
    run_cli("score", "model", "first.CSV", "-o", "out.csv")
    assert_allclose(read_column("out.csv"), expected_scores)
    assert read_output("out.csv")[0]["side"] == "'-in"
    assert Path("out.csv").read_text().startswith("'-dT,")


def test_stdout_contains_only_the_output_table(expected_scores, monkeypatch, capsysbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.csv").read_bytes())))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="0"):
        main(["score", "model", "-", "-o", "-"])
    stdout, stderr = capsysbinary.readouterr()
    assert stdout == Path("first.CSV").read_bytes()
    assert b"200 rows" in stderr


def test_multiple_files_with_variant_column_names(expected_scores):
    _, *lines = Path("in.csv").read_text().splitlines(keepends=True)
    for day, day_lines in ((9, lines[:120]), (10, lines[120:])):
        Path(f"day{day}.csv").write_text("".join(["-DT,Air Temp,Side\n", *day_lines]))
    top_index = int(expected_scores.argmax())
    location = f"day9.csv:{top_index + 2}" if top_index < 120 else f"day10.csv:{top_index - 118}"
    for files in (["day*.csv"], ["day9.csv", "day10.csv"]):
        assert location in run_cli("score", "model", *files, "-o", "out.csv").out
        assert_allclose(read_column("out.csv"), expected_scores)
    assert "overwrite" in run_cli("score", "model", "day*.csv", "-o", "day9.csv", fails=True).err
    with pytest.raises(ValueError, match="overwrite"):
        score_table(read_model("model").model, read_table("day*.csv"), "day9.csv")


def test_workbook_sheet_and_top_rows_of_string_views(expected_scores):
    rows = [list(COLUMNS), *map(list, zip(*COLUMNS.values(), strict=True))]
    Path("in.XLSX").write_bytes(make_workbook(Old=[["a"], [1]], New=rows))
    run_cli("score", "model", "in.XLSX", "--sheet", "New", "-o", "out.csv")
    assert_allclose(read_column("out.csv"), expected_scores)
    views = pa.table(COLUMNS | {"side": pa.array(COLUMNS["side"], pa.string_view())})
    pq.write_table(views, "in.parquet")
    run_cli("score", "model", "in.parquet", "--top", "3", "-o", "out.csv")
    assert_allclose(read_column("out.csv"), np.sort(expected_scores)[:-4:-1])


def test_truncated_line_is_written_but_not_scored():
    lines = (EXPORTS_DIRECTORY / "quoted_label.csv").read_text()
    Path("in.csv").write_text(lines + "18.04,?,12.63,'1'\n18.1,5")
    labels = ("--label", "kind", "--anomaly-label", "1")
    stdout = run_cli("detect", "in.csv", "-o", "out.csv", *labels, *GAUSSIAN_OPTIONS).out
    last = read_output("out.csv")[-1]
    assert (last["humid"], last["anomaly_status"], last["anomaly_score"]) == ("5", "missing", "")
    assert "Line 43 is truncated" in stdout
    assert "as missing, in humid (2)" in stdout


def test_truncated_line_changes_no_other_score():
    for name in ("cut_last_line", "cut_last_line.clean"):
        run_cli("detect", EXPORTS_DIRECTORY / f"{name}.csv", "-o", f"{name}.csv", *GAUSSIAN_OPTIONS)
    assert_allclose(
        read_column("cut_last_line.csv"), [*read_column("cut_last_line.clean.csv")[:-1], np.nan]
    )

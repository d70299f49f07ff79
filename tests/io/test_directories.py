"""An output directory contains every row exactly once, or is marked as incomplete."""

import shutil
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly.io import read_table, score_table, writers
from tests.cli.helpers import run_cli


@pytest.fixture
def scores(frame_and_model):
    frame, model = frame_and_model
    frame.to_parquet("hive", partition_cols=["site"])
    frame[:500].to_csv("few.csv", index=False)
    model.save("model")
    return model.decision_function(frame)


def snapshot_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_output_files_keep_hive_partitioning(scores, frame_and_model):
    run_cli("score", "model", "hive", "-o", "out/", "--report", "out/report.html")
    Path("out/report.html").unlink()
    assert sorted(path.parent.name for path in snapshot_files()) == [
        *("out", "site=east", "site=north", "site=west")
    ]
    assert Path("out/_SUCCESS").read_bytes() == b""
    for result in (
        pd.read_parquet("out"),
        dd.read_parquet("out").compute(),
        pl.read_parquet("out"),
    ):
        assert list(result["site"]) == list(frame_and_model[0]["site"])
        assert_allclose(result["anomaly_score"], scores)
    assert_allclose(frame_and_model[1].decision_function(read_table("out")), scores)


def test_large_input_is_written_as_several_files(
    scores, frame_and_model, small_batches, monkeypatch
):
    monkeypatch.setattr(writers, "MAX_OUTPUT_FILE_BYTES", 10_000)
    score_table(frame_and_model[1], read_table("few.csv"), "out/")
    assert len(snapshot_files()) > 3
    assert_allclose(pd.read_parquet("out")["anomaly_score"], scores[:500])


def test_top_rows_and_empty_input_are_written(scores, frame_and_model):
    run_cli("score", "model", "hive", "-o", "out/", "--top", 4)
    assert_allclose(pd.read_parquet("out")["anomaly_score"], sorted(scores)[:-5:-1])
    frame_and_model[0][:0].to_parquet("none.parquet")
    run_cli("score", "model", "none.parquet", "-o", "out")
    assert pd.read_parquet("out").shape == (0, 8)


def test_second_run_replaces_only_result_files(scores):
    run_cli("score", "model", "hive", "-o", "out/")
    user_files = Path("out/site=east/notes.md"), Path("out/_gpu-anomaly-drafts-mine/keep")
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    run_cli("score", "model", "few.csv", "-o", "out/")
    assert [path.read_text() for path in user_files] == ["mine"] * 2
    assert not Path("out/site=west").exists()
    assert read_table("out").count_normal_rows() == 500


@pytest.mark.parametrize(
    ("input_path", "output", "message"),
    [
        ("few.csv", "hive/", "contains other tables"),
        ("few.csv", "model/", "overwrite"),
        ("hive", "hive/scored/", "overwrite or alter hive"),
        ("out", "out/", "overwrite or alter out"),
        ("out/*/*.parquet", "out/", "overwrite or alter out"),
        ("few.csv", "no/such/", "parent does not exist"),
    ],
)
def test_invalid_output_directory_is_rejected(scores, input_path, output, message):
    run_cli("score", "model", "hive", "-o", "out/")
    before = snapshot_files(".")
    assert message in run_cli("score", "model", input_path, "-o", output, fails=True).err
    assert snapshot_files(".") == before


def test_interrupted_commit_is_never_read_as_complete(scores, frame_and_model, monkeypatch):
    """A snapshot before each file operation simulates a process killed at that point."""
    run_cli("score", "model", "few.csv", "-o", "out/")
    snapshots = []

    def with_snapshot(original):
        def wrapper(*arguments, **options):
            snapshots.append(shutil.copytree("out", f"state{len(snapshots)}"))
            return original(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(writers, "_MOVE_THREADS", 1)
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, with_snapshot(getattr(Path, name)))
        score_table(frame_and_model[1], read_table("hive"), "out/")
    outcomes = set()
    for snapshot in snapshots:
        if Path(snapshot, "_SUCCESS").exists():
            outcomes.add(len(pd.read_parquet(snapshot)))
        else:
            with pytest.raises(ZeroDivisionError):
                score_table(
                    frame_and_model[1], read_table("few.csv"), snapshot, finish=lambda _: 1 / 0
                )
            with pytest.raises(ValueError, match=r"incomplete|no table"):
                read_table(snapshot)
            outcomes.add("incomplete")
        score_table(frame_and_model[1], read_table("hive"), snapshot)
        assert len(snapshot_files(snapshot)) == 4
        assert_allclose(pd.read_parquet(snapshot)["anomaly_score"], scores)
    assert outcomes == {500, "incomplete", 2000}


def test_later_of_two_concurrent_runs_is_committed(scores, frame_and_model):
    def run_concurrently(summary):
        score_table(frame_and_model[1], read_table("few.csv"), "out/")

    with pytest.raises(OSError, match="another run"):
        score_table(frame_and_model[1], read_table("hive"), "out/", finish=run_concurrently)
    assert read_table("out").count_normal_rows() == 500

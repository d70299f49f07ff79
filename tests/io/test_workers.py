"""Cluster workers read and write files directly, with the same results as a local run."""

import gzip
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import GaussianDetector, Monitor, TableDetector, load
from gpu_anomaly.io import multifile, partitioning, read_table, score_table, writers
from gpu_anomaly.io.layout.text import DelimitedTextSource
from gpu_anomaly.io.readers import ParquetSource
from gpu_anomaly.samples import pump_log
from tests.cli.helpers import read_column, run_cli

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]
GAUSSIAN = ("--detector", "gaussian")


def write_in_format(frame, file_format):
    if file_format == "hive":
        frame.to_parquet(file_format, partition_cols=["site"], row_group_size=150)
    elif file_format == "parquet":
        frame.to_parquet(file_format, row_group_size=150)
    elif file_format == "feather":
        frame.to_feather(file_format)
    elif file_format == "xlsx":
        frame[:200].to_excel(file_format, index=False, engine="openpyxl")
    elif file_format == "npy":
        np.save("rows.npy", frame.to_records(index=False, column_dtypes={"site": "U5"}))
        Path("rows.npy").rename(file_format)
    elif file_format == "files":
        Path(file_format).mkdir()
        frame[:1200].to_csv(f"{file_format}/1.csv", index=False)
        Path(f"{file_format}/2.csv").write_text(",".join(frame) + "\n")
        frame[1200:].to_csv(f"{file_format}/3.csv.gz", index=False)
    elif file_format == "jsonl":
        frame.to_json(file_format, orient="records", lines=True)
    else:
        frame.to_csv(file_format, index=False)
    return file_format


def collect_rows(table):
    """Return every row with its index and position, as text, and the source's notes."""

    def list_rows(frame):
        row_indices = range(frame.start, frame.start + len(frame.positions))
        return list(
            zip(row_indices, frame.positions.tolist(), frame.raw_cells.to_pylist(), strict=True)
        )

    return str(table.reduce(list_rows, list.__add__)), list(table.source.notes)


@pytest.fixture
def read_passes(monkeypatch):
    """Record [ran on a worker, row count] for each pass over a file or a split.

    The main thread only peeks at the first batch, which does not count as a pass.
    """
    passes = []
    for source_class in (ParquetSource, DelimitedTextSource):

        def iter_batches(self, original=source_class.iter_batches):
            entry = ["Dask" in threading.current_thread().name, 0]
            is_peek = threading.current_thread() is threading.main_thread()
            passes.extend([] if is_peek else [entry])
            for batch_index, batch in enumerate(original(self)):
                assert not (is_peek and batch_index)
                entry[1] += len(batch.cells)
                yield batch

        monkeypatch.setattr(source_class, "iter_batches", iter_batches)
    return passes


@pytest.mark.parametrize(
    "file_format", ["hive", "parquet", "csv", "files", "jsonl", "feather", "npy", "xlsx"]
)
def test_workers_read_the_same_rows(client, frame_and_model, file_format):
    shared_table = read_table(write_in_format(frame_and_model[0], file_format), client=client)
    assert collect_rows(shared_table) == collect_rows(read_table(file_format))
    tasks = shared_table.read_plan.tasks
    assert (len(tasks) > 2) == (file_format not in ("jsonl", "feather", "xlsx"))
    assert len(pickle.dumps(tasks[-1])) < 30_000


IRREGULAR_LINES = {
    "blank": "",
    "comment": "# note",
    "heading": "x,y,note",
    "quoted lines": '1.5,2.5,"one\n' + "two, and more\n" * 40 + 'three"',
    "late non-ASCII text": "1.5,2.5,Größe und Länge der Straße",
    "labelled total": "1.5,2.5,Total",
}


FILE_ENDINGS = ["", "\n", "\n1.5", "\n{x:.2f},{y:.2f},\n", "\nPrinted on Monday\n"]


@pytest.mark.parametrize("seed", range(10))
def test_csv_splits_match_local_rows_lines_and_notes(client, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(50, 9, (1500, 2)).round(2)
    lines = ["A title", "", "x,y,note", *(f"{x},{y},ok" for x, y in X)]
    for name in rng.choice(list(IRREGULAR_LINES), 4):
        lines.insert(rng.integers(100, 1500), IRREGULAR_LINES[name])
    text = "\n".join(lines) + FILE_ENDINGS[seed % 5].format(x=X[:, 0].sum(), y=X[:, 1].sum())
    Path("in.csv").write_bytes(text.replace("\n", "\r\n" if seed % 2 else "\n").encode("cp1252"))
    assert collect_rows(read_table("in.csv", client=client)) == collect_rows(read_table("in.csv"))


@pytest.mark.parametrize("row", ["1,oops,west,0", "1,2", "1,2,west,"])
def test_error_names_file_and_line(client, frame_and_model, row):
    frame, model = frame_and_model
    path = Path(write_in_format(frame, "files"), "3.csv.gz")
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    path.unlink()
    path.with_suffix("").write_text("\n".join([*lines[:700], row, *lines[700:]]))
    with pytest.raises(ValueError, match=r"3\.csv, line 701, column"):
        score_table(model, read_table("files", label="fault", client=client), "out/")
    assert not Path("out").exists()


def test_labels_are_validated_across_tasks(client, frame_and_model):
    frame = frame_and_model[0].assign(fault=np.repeat(["good", "bad"], 1000))
    table = read_table(write_in_format(frame, "parquet"), client=client)
    assert table.with_labels("fault", ["bad"]).count_normal_rows() == 1000
    with pytest.raises(ValueError, match=r"No row .* has the label 'wrong'"):
        table.with_labels("fault", ["wrong"]).count_normal_rows()


@pytest.mark.parametrize("file_format", ["hive", "csv"])
def test_all_commands_read_on_workers(cluster, client, frame_and_model, read_passes, file_format):
    write_in_format(frame_and_model[0], file_format)
    outputs = {}
    for name, options in (("local", ()), ("remote", ("--scheduler", cluster.scheduler_address))):
        read_passes.clear()
        run_cli("fit", file_format, "-o", name, "--label", "fault", *GAUSSIAN, *options)
        assert sum(n for _, n in read_passes) <= 2 * 2000
        run_cli("calibrate", name, file_format, "-o", f"{name}2", *options)
        run_cli("score", f"{name}2", file_format, "-o", f"{name}-scored/", "--fdr", 0.1, *options)
        run_cli("score", name, file_format, "-o", f"{name}-top.csv", "--top", 9, *options)
        detect_result = run_cli(
            "detect", file_format, "-o", f"{name}.csv", "--label", "fault", *GAUSSIAN, *options
        )
        evaluation = run_cli("evaluate", name, file_format, "--label", "fault", "--json", *options)
        outputs[name] = detect_result.out.replace(f"{name}.csv", ""), json.loads(evaluation.out)
    assert all(on_worker for on_worker, _ in read_passes)
    assert outputs["remote"][0] == outputs["local"][0]
    assert outputs["remote"][1] == pytest.approx(outputs["local"][1])
    assert load("remote2").threshold_ == pytest.approx(load("local2").threshold_)
    for suffix in (".csv", "-top.csv"):
        assert_allclose(read_column(f"remote{suffix}"), read_column(f"local{suffix}"))
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{n}-scored") for n in ("remote", "local")))


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_default_fit_reads_the_table_at_most_twice(
    cluster, client, frame_and_model, read_passes, file_format
):
    write_in_format(frame_and_model[0][["x", "site"]], file_format)
    run_cli("fit", file_format, "-o", "model", "--scheduler", cluster.scheduler_address)
    assert all(on_worker for on_worker, _ in read_passes)
    assert 2000 <= sum(n for _, n in read_passes) <= 2 * 2000


def test_log_scores_are_continuous_across_tasks(cluster, client, read_passes):
    healthy, week = (log.assign(litres=log.groupby("pump")["flow"].cumsum()) for log in pump_log())
    cluster_options = ("--scheduler", cluster.scheduler_address)
    run_cli(
        "fit",
        write_in_format(healthy[-6000:], "parquet"),
        "-o",
        "model",
        "--exclude",
        "fault",
        *cluster_options,
    )
    assert sum(n for _, n in read_passes) <= 2 * 6000
    run_cli(
        "score",
        "model",
        write_in_format(week, "csv"),
        "-o",
        "out/",
        "--incidents",
        "incidents.csv",
        *cluster_options,
    )
    run_cli("detect", "csv", "-o", "remote/", "--exclude", "fault", *cluster_options)
    assert all(on_worker for on_worker, _ in read_passes)
    assert len(list(Path("out").glob("*.parquet"))) > 2
    local = Monitor(exclude=["fault"]).fit(healthy[-6000:])
    assert_allclose(pd.read_parquet("out")["anomaly_score"], local.decision_function(week))
    assert (
        read_column("incidents.csv", "rows").tolist()
        == local.incidents(week)["rows"].tolist()
        != []
    )
    run_cli("detect", "csv", "-o", "local.csv", "--exclude", "fault")
    assert_allclose(pd.read_parquet("remote")["anomaly_score"], read_column("local.csv"))


def test_current_client_is_used_unless_client_is_false(client, frame_and_model, read_passes):
    frame, model = frame_and_model
    write_in_format(frame, "parquet")
    with client.as_current():
        for options, expected in (({}, True), ({"client": False}, False)):
            read_passes.clear()
            scores = model.decision_function(read_table("parquet", **options))
            assert {on_worker for on_worker, _ in read_passes} == {expected}
            assert_allclose(scores, model.decision_function(frame))


def test_inaccessible_paths_fall_back_to_client_io(client, frame_and_model, monkeypatch):
    frame, model = frame_and_model
    expected = model.decision_function(frame)
    monkeypatch.setattr(writers.StagingWriter, "is_accessible", lambda self: False)
    monkeypatch.setattr(
        "gpu_anomaly.execution.workers.WorkerPool.check_all_workers",
        lambda self, predicate: predicate(),
    )
    with pytest.warns(UserWarning, match="cannot access first"):
        score_table(model, read_table(write_in_format(frame, "csv"), client=client), "first/")
    monkeypatch.setattr(partitioning, "_match_fingerprints", lambda files, fingerprints: False)
    with pytest.warns(UserWarning, match="cannot access csv"):
        table = read_table("csv", client=client)
    score_table(model, table, "second/")
    for directory in ("first", "second"):
        assert_allclose(pd.read_parquet(directory)["anomaly_score"], expected)
    assert TableDetector(GaussianDetector()).fit(table).model_.schema.n_rows == 2000


def test_file_modified_after_opening_is_rejected(client, frame_and_model):
    table = read_table(write_in_format(frame_and_model[0], "parquet"), client=client)
    write_in_format(frame_and_model[0][:900], "parquet")
    with pytest.raises(OSError, match="has changed since it was opened"):
        table.count_normal_rows()


def test_worker_warning_is_forwarded_to_client(client, frame_and_model, monkeypatch):
    from gpu_anomaly.utils.warnings import TooFewRowsWarning, warn

    def iter_batches(self, schema, original=multifile.FileSplit.iter_batches):
        warn(TooFewRowsWarning("Raised on a worker."))
        return original(self, schema)

    monkeypatch.setattr(multifile.FileSplit, "iter_batches", iter_batches)
    with pytest.warns(TooFewRowsWarning, match="Raised on a worker") as caught:
        read_table(
            write_in_format(frame_and_model[0], "parquet"), client=client
        ).count_normal_rows()
    assert len(caught) == 1

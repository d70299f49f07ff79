"""Outputs never overwrite an input or a file of another type, and results are not lost."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpu_anomaly
from gpu_anomaly import load
from gpu_anomaly.io import read_table, score_table
from tests.cli.helpers import run_cli, write_table
from tests.helpers import make_gaussian_rows

GAUSSIAN = ("--detector", "gaussian")


@pytest.fixture(autouse=True)
def existing_files(temporary_working_directory):
    X = make_gaussian_rows(300)
    for name in ("jan.csv", "feb.csv"):
        write_table(name, a=X[:, 0], b=X[:, 1])
    run_cli("fit", "jan.csv", "-o", "model", *GAUSSIAN)
    np.savez("arrays.npz", X=X)
    Path("model.csv").write_bytes(Path("model").read_bytes())
    Path("text.parquet").write_text("a,b\n1,2\n")


def snapshot_files():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "command",
    [
        "detect --report jan.csv feb.csv -o out.csv",
        "detect --incidents jan.csv feb.csv -o out.csv",
        "fit feb.csv -o jan.csv",
        "fit feb.csv -o arrays.npz",
        "fit feb.csv -o other --report model",
        "calibrate model feb.csv -o jan.csv",
        "score model feb.csv -o model.csv",
        "score model feb.csv -o text.parquet",
    ],
)
def test_cli_does_not_overwrite_another_file_type(command):
    before = snapshot_files()
    assert "would overwrite" in run_cli(*command.split(), fails=True).err
    assert snapshot_files() == before


def test_python_api_overwrites_only_the_same_file_type():
    model, table = load("model"), read_table("feb.csv")
    html_report = gpu_anomaly.report(model, table)
    before = snapshot_files()
    for write in (model.save, html_report.save):
        with pytest.raises(ValueError, match=r"jan\.csv would overwrite text"):
            write("jan.csv")
    with pytest.raises(ValueError, match="would overwrite a model"):
        score_table(model, table, "model.csv")
    assert snapshot_files() == before
    for name in ("empty", "page.html", "out.parquet"):
        Path(name).touch()
    for _ in range(2):
        model.save("empty")
        html_report.save("page.html")
        score_table(model, table, "out.parquet")
    assert read_table("out.parquet").header.names[:3] == ("a", "b", "anomaly_score")


def test_file_redirected_to_stdin_is_not_overwritten(monkeypatch):
    before = snapshot_files()
    with open("jan.csv") as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        stderr = run_cli("detect", "-", "-o", "jan.csv", "--top", "5", fails=True).err
        with pytest.raises(ValueError, match="overwrite or alter the standard input"):
            score_table(load("model"), read_table("-"), "jan.csv")
    assert "overwrite or alter the standard input" in stderr
    assert snapshot_files() == before


def test_model_is_saved_when_stdout_is_a_broken_pipe():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, "-m", "gpu_anomaly", "fit", "jan.csv", "-o", "new", *GAUSSIAN]
    subprocess.run(command, stdout=write_fd, stderr=write_fd, check=False)
    os.close(write_fd)
    assert load("new").threshold_ == load("model").threshold_

"""Drivers that run one test case through the Python API or the command line."""

import numpy as np
import pandas as pd

from gpu_anomaly import TableDetector, detect, load
from tests.cli.helpers import run_cli


class PythonApiDriver:
    def fit(self, frame, label=None, by=None):
        X = frame if label is None else frame.drop(columns=label)
        self.model = TableDetector(by=by).fit(X, None if label is None else frame[label])
        return self.model

    def score(self, frame):
        return self.model.annotate(frame)

    def detect(self, frame):
        return detect(frame)


class CliDriver:
    def __init__(self, directory):
        self.directory = directory

    def _write_input(self, frame):
        """Write `frame` as CSV, or as Parquet if a column holds arrays, and return the path."""
        if any(isinstance(cell, np.ndarray) for cell in frame.iloc[0]):
            frame.to_parquet(path := self.directory / "in.parquet", index=False)
        else:
            frame.to_csv(path := self.directory / "in.csv", index=False)
        return path

    def fit(self, frame, label=None, by=None):
        options = [f"--{name}={value}" for name, value in (("label", label), ("by", by)) if value]
        path = self.directory / "m.npz"
        run_cli("fit", self._write_input(frame), "-o", path, "--detector=mixture", *options)
        return load(path)

    def score(self, frame):
        input_path = self._write_input(frame)
        output_path = input_path.with_stem("out")
        run_cli("score", self.directory / "m.npz", input_path, "-o", output_path)
        return (
            pd.read_csv(output_path)
            if output_path.suffix == ".csv"
            else pd.read_parquet(output_path)
        )

    def detect(self, frame):
        run_cli("detect", self._write_input(frame), "-o", self.directory / "out.csv")
        return pd.read_csv(self.directory / "out.csv")

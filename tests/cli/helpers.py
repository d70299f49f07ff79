import csv
import io
import signal
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_anomaly.cli.app import main


def run_cli(*arguments, fails=False):
    """Run the CLI in this process, check its exit status, and return its stdout and stderr."""
    stdout, stderr = io.StringIO(), io.StringIO()
    previous_handler = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
    signal.signal(signal.SIGTERM, previous_handler)
    assert bool(exit_info.value.code) == fails, stderr.getvalue()
    assert "TRACEBACK" not in stderr.getvalue().upper()
    return SimpleNamespace(out=stdout.getvalue(), err=stderr.getvalue())


def read_output(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_column(path, name="anomaly_score"):
    return np.array([float(row[name] or "nan") for row in read_output(path)])


def write_table(path, **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
        csv.writer(file).writerows([columns, *rows])
    return path

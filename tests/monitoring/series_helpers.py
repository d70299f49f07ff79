"""Synthetic logs and assertions on the output of `Monitor`."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from gpu_anomaly import Monitor

LOG_FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/logs"
ROW_INDICES = np.arange(4500)


def make_noise(seed=0, n_rows=4500):
    return np.random.default_rng(seed).normal(size=n_rows)


def make_log(step="5min", **columns):
    frame = pd.DataFrame(columns)
    if step:
        frame.insert(0, "time", pd.date_range("2031-01-06", periods=len(frame), freq=step))
    return frame


def load_example_logs(name):
    """Return the training log and the new log of the fixture `name`."""
    return [
        pd.read_csv(LOG_FIXTURE_DIRECTORY / f"{name}_{split}.csv") for split in ("train", "new")
    ]


def get_incident_spans(model, log):
    """Return the first and last row of each incident, as index labels of `log`."""
    incidents = model.incidents(log)
    bounds = [incidents["start"], incidents["end"]]
    if names := [name for name, plan in model.plan_.items() if plan.role == "time"]:
        times = pd.Index(pd.to_datetime(log[names[0]]))
        bounds = [times.get_indexer(timestamps) for timestamps in bounds]
    return [(log.index[first], log.index[last]) for first, last in zip(*bounds, strict=True)]


def assert_incidents_at(model, log, *fault_rows):
    """Assert that there is one incident at each of `fault_rows`, and no other incident."""
    spans = get_incident_spans(model, log)
    assert len(spans) == len(fault_rows), spans
    for (first, last), row in zip(spans, fault_rows, strict=True):
        assert row - 45 <= first <= row + 10 and row <= last, spans


def fit_and_split(log, n_training_rows=3000, **options):
    """Return a monitor fitted on the first `n_training_rows` rows, and the remaining rows."""
    return Monitor(**options).fit(log[:n_training_rows]), log[n_training_rows:]


def assert_live_matches_batch(model, log, start):
    """Assert that row-by-row scores from `start` on, after one batch, equal the batch scores."""
    watcher = model.watch()
    watcher.update(log[:start])
    live = [watcher.update(row).scores[0] for row in log[start:].to_dict("records")]
    assert_allclose(live, model.decision_function(log)[start:], rtol=1e-7, atol=1e-9)

"""Compatibility with a watch state that release 0.3.0 wrote. Never regenerate the fixture."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import load
from gpu_anomaly.monitoring.checkpoint import WatchCheckpoint, compute_model_fingerprint

FIXTURE = Path(__file__).parents[1] / "fixtures/watch-state-1"


@pytest.fixture(params=["original", "resaved"])
def monitor(request, tmp_path_factory):
    """The model that release 0.3.0 saved, and its copy in the current format."""
    path = FIXTURE / "model.npz"
    if request.param == "resaved":
        load(path).save(path := tmp_path_factory.mktemp("resaved") / "model.npz")
    return load(path)


def test_fingerprint_is_unchanged(monitor):
    expected = json.loads((FIXTURE / "state.json").read_text())["model"]
    assert compute_model_fingerprint(monitor.model_) == expected


def test_rewritten_state_is_byte_identical(monitor, tmp_path):
    contents = WatchCheckpoint(FIXTURE / "state.json", monitor.model_).read()
    WatchCheckpoint(tmp_path / "state.json", monitor.model_).write(*contents)
    assert (tmp_path / "state.json").read_bytes() == (FIXTURE / "state.json").read_bytes()


@pytest.mark.filterwarnings("ignore:.*host new")
def test_watcher_resumes_with_open_incidents(monitor, tmp_path):
    """The state has a deviation, a silence, an undelivered event and an unseen entity."""
    expected = json.loads((FIXTURE / "expected.json").read_text())
    watcher = monitor.watch(state=shutil.copy(FIXTURE / "state.json", tmp_path))
    assert [incident.id for incident in watcher.open_incidents] == expected["open_incident_ids"]
    update = watcher.update(pd.DataFrame(expected["rows"]))
    assert_allclose(update.scores, expected["scores"], 1e-7, 1e-9)
    for event, expected_fields in zip(update.events, expected["events"], strict=True):
        assert event.kind == expected_fields.pop("event")
        assert event.incident.peak_score == pytest.approx(expected_fields.pop("peak_score"))
        for name, expected_value in expected_fields.items():
            value = getattr(event.incident, name)
            assert (str(value) if name in ("start", "end", "opened") else value) == expected_value

"""A detector's fitted state is pickled in the model format, and all else as usual."""

import copy
import io
import json
import pickle
from dataclasses import dataclass, fields, replace
from datetime import date
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from gpu_anomaly import GaussianDetector, Monitor, TableDetector, load
from gpu_anomaly.algorithms.gaussian.scorer import GaussianScorer
from tests.helpers import make_gaussian_rows
from tests.monitoring.helpers import make_log

FIXTURES = Path(__file__).parents[1] / "fixtures"


class ModuleRecordingUnpickler(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


def copy_with_pickle(detector):
    """Round-trip `detector`, and assert that the pickle names no internal module."""
    unpickler = ModuleRecordingUnpickler(pickle.dumps(detector))
    restored = unpickler.load()
    package_modules = {name for name in unpickler.modules if name.startswith("gpu_anomaly")}
    assert all(name.startswith("gpu_anomaly.detectors") for name in package_modules)
    return restored


def copy_with_joblib(detector):
    buffer = io.BytesIO()
    joblib.dump(detector, buffer)
    buffer.seek(0)
    return joblib.load(buffer)


class UserDetector(GaussianDetector):
    def __init__(self, callback=None):
        super().__init__()
        self.callback = callback


@dataclass(frozen=True, eq=False, kw_only=True)
class UserScorer(GaussianScorer):
    pass


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-[34]*/*.npz")), ids=lambda p: p.stem)
def test_pickle_preserves_every_saved_class(path):
    original, restored = io.BytesIO(), io.BytesIO()
    detector = load(path)
    detector.save(original)
    copy_with_pickle(detector).save(restored)
    assert restored.getvalue() == original.getvalue()


@pytest.mark.parametrize("make_copy", [copy_with_pickle, copy_with_joblib, copy.deepcopy])
def test_copy_preserves_subclass_attributes_and_non_json_metadata(make_copy):
    X = make_gaussian_rows(300)
    detector = UserDetector(callback=np.median).fit(X)
    detector.metadata_ = {"trained": date(2031, 1, 6), 3: {"a", "b"}}
    detector.owner = detector
    restored = make_copy(detector)
    assert type(restored) is UserDetector
    assert vars(restored).keys() == vars(detector).keys()
    assert (restored.callback, restored.metadata_) == (np.median, detector.metadata_)
    assert restored.owner is restored
    assert_array_equal(restored.decision_function(X), detector.decision_function(X))
    assert not hasattr(clone(restored), "threshold_")


def test_unfitted_detector_pickles_its_attributes():
    detector = GaussianDetector(trim="invalid")
    assert detector.__getstate__() == vars(detector)
    assert vars(copy_with_pickle(detector)) == vars(detector)


def test_shallow_copy_shares_the_model():
    detector = GaussianDetector().fit(make_gaussian_rows(300))
    duplicate = copy.copy(detector)
    assert duplicate.model_ is detector.model_
    duplicate.threshold_ = -1
    assert detector.threshold_ != -1


def test_pickle_accepts_state_that_a_model_file_rejects():
    detector = GaussianDetector().fit(make_gaussian_rows(300)).set_params(false_alarm_rate=7)
    detector.threshold_ = np.nan
    restored = copy_with_pickle(detector)
    assert np.isnan(restored.threshold_)
    assert restored.false_alarm_rate == 7


def test_unregistered_scorer_falls_back_to_default_pickling():
    X = make_gaussian_rows(300)
    detector = GaussianDetector().fit(X)
    scorer = detector.model_.scorer
    values = {field.name: getattr(scorer, field.name) for field in fields(scorer) if field.init}
    detector._set_model(replace(detector.model_, scorer=UserScorer(**values)))
    restored = pickle.loads(pickle.dumps(detector))
    assert type(restored.model_.scorer) is UserScorer
    assert_array_equal(restored.decision_function(X), detector.decision_function(X))


@pytest.mark.parametrize("detector", [TableDetector(GaussianDetector()), Monitor()])
def test_pickled_ranking_annotates_its_table(detector):
    frame = pd.DataFrame(make_gaussian_rows(300), columns=list("abc"))
    ranking = detector.rank(frame)
    result = pickle.loads(pickle.dumps(ranking)).annotate(frame)
    pd.testing.assert_frame_equal(result, ranking.annotate(frame))
    assert result["is_anomaly"].sum() == 3


def test_in_sample_model_keeps_leave_one_out_scores():
    frame = pd.DataFrame(make_gaussian_rows(300), columns=list("abc"))
    detector = TableDetector(GaussianDetector())
    detector._set_model(detector.rank(frame).model_)
    restored = copy_with_pickle(detector)
    assert restored.model_.in_sample
    assert_array_equal(restored.decision_function(frame), detector.decision_function(frame))


@pytest.mark.parametrize("in_table", [False, True])
def test_partial_fit_continues_exactly(in_table):
    detector = (TableDetector(GaussianDetector()) if in_table else GaussianDetector()).fit(
        make_gaussian_rows(300)
    )
    restored = copy_with_pickle(detector)
    X = make_gaussian_rows(400, seed=1) * 2
    assert restored.partial_fit(X).threshold_ == detector.partial_fit(X).threshold_
    assert_array_equal(restored.covariance_, detector.covariance_)


def test_unpickled_monitor_resumes_the_watch_state(tmp_path):
    monitor, log = Monitor().fit(make_log(600, 0)), make_log(100)
    log.loc[90:, "flow"] += 20
    watcher = monitor.watch(state=tmp_path / "state")
    watcher.update(log)
    resumed = copy_with_pickle(monitor).watch(state=tmp_path / "state")
    assert resumed.open_incidents == watcher.open_incidents != []


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("name", ["full", "wide"])
def test_pickled_state_fixture_continues_partial_fit(name):
    """Never regenerate these files: they represent the pickles that users have saved."""
    expected = json.loads((FIXTURES / "pickle-3/expected.json").read_text())[name]
    detector = GaussianDetector(false_alarm_rate=0.2)
    detector.__setstate__({"_fitted_state": (FIXTURES / f"pickle-3/{name}.npz").read_bytes()})
    detector.partial_fit(np.array(expected["rows"]))
    assert_allclose(detector.threshold_, expected["threshold"])
    assert_allclose(detector.decision_function(np.array(expected["rows"])), expected["scores"])

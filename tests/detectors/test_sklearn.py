"""Compatibility with scikit-learn's estimator checks, model selection and `clone`."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpu_anomaly import GuidedDetector
from gpu_anomaly.utils import validation
from tests.helpers import DETECTORS, make_labelled_rows, parametrize_detectors

PARTIAL_FIT_REASON = "calls partial_fit, which is unsupported when trim > 0"
EXPECTED_FAILURES = {
    "GaussianDetector(trim=0.25)": {
        "check_fit_score_takes_y": PARTIAL_FIT_REASON,
        "check_n_features_in_after_fitting": PARTIAL_FIT_REASON,
    },
    "VorNSA()": {"check_dtype_object": "uses 10 features, and VorNSA supports at most 8"},
}


@pytest.mark.filterwarnings("ignore")
@parametrize_detectors(DETECTORS | {"guided": GuidedDetector})
@pytest.mark.slow
def test_estimator_checks(make, monkeypatch):
    # The checks pass multiclass labels such as 0, 1, 2 as y. Detectors reject those, because the
    # anomaly class is ambiguous, so this patch labels every row as normal.
    monkeypatch.setattr(
        validation, "to_boolean_labels", lambda y: np.zeros(len(np.asarray(y)), bool)
    )
    results = check_estimator(make(), on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 30
    assert failures.keys() == EXPECTED_FAILURES.get(repr(make()), {}).keys(), failures


@pytest.mark.parametrize("scoring", ["f1", "roc_auc"])
@pytest.mark.slow
def test_grid_search_over_pipeline(make, scoring):
    X, y = make_labelled_rows(900, 2)
    pipeline = make_pipeline(StandardScaler(), make())
    param_grid = {f"{pipeline.steps[-1][0]}__false_alarm_rate": [0.01, 0.05]}
    search = GridSearchCV(
        pipeline, param_grid, scoring=scoring, cv=StratifiedKFold(3), error_score="raise"
    )
    assert search.fit(X, y).best_score_ > {"f1": 0.6, "roc_auc": 0.85}[scoring]


def test_clone_copies_params_without_fitted_state(make):
    model = make(false_alarm_rate=0.05).fit(make_labelled_rows()[0])
    cloned_model = clone(model)
    assert cloned_model.get_params() == model.get_params()
    assert not hasattr(cloned_model, "threshold_")
    assert np.isfinite(model.threshold_)

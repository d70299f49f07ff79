"""Runs the shared detector contract tests on `Monitor`."""

import pytest

from gpu_anomaly import Monitor
from tests.detectors import test_contract as contract

globals().update((name, test) for name, test in vars(contract).items() if name.startswith("test_"))
# This test has its own list of detectors, so it would only repeat test_contract.py.
del globals()["test_fit_uses_only_normal_rows"]


@pytest.fixture
def make():
    return Monitor


def test_fit_predict_flags_the_top_share(make, xp):
    """Overrides the contract test of this name, whose spikes all lie in one window."""
    X = contract.make_gaussian_rows(1000)
    X[::200] += 10
    labels = xp.get(make(false_alarm_rate=0.1).fit_predict(xp.put(X)))
    assert (labels.sum(), labels[::200].sum()) == (100, 5)

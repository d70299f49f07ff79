"""Runs the contract tests with GPU_ANOMALY_KERNELS unset, which selects a kernel for each job."""

import pytest

from gpu_anomaly import Monitor
from tests.detectors import test_contract as contract
from tests.detectors import test_contract_of_monitor as monitor_contract
from tests.helpers import DETECTORS

ALL_DETECTORS = DETECTORS | contract.GUIDED_DETECTORS | {"monitor": Monitor}

globals().update((name, test) for name, test in vars(contract).items() if name.startswith("test_"))


@pytest.fixture(autouse=True)
def unset_kernel_setting(monkeypatch):
    monkeypatch.delenv("GPU_ANOMALY_KERNELS")


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(xp):
    """Only the backends that have both fused and portable kernels."""
    return xp


@pytest.fixture(params=ALL_DETECTORS)
def make(request):
    return ALL_DETECTORS[request.param]


def test_monitor_fit_predict_flags_the_top_share(xp):
    monitor_contract.test_fit_predict_flags_the_top_share(Monitor, xp)

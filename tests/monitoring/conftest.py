import pytest

from gpu_anomaly import Monitor
from tests.monitoring.helpers import make_log


@pytest.fixture(scope="session", name="single_entity_model")
def fit_single_entity_model():
    return Monitor().fit(make_log(2000, 0))


@pytest.fixture(scope="session", name="two_entity_model")
def fit_two_entity_model():
    return Monitor().fit(make_log(2000, 0, ["a", "b"]))

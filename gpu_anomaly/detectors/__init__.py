"""The scikit-learn estimators. These are the only detector classes that a model file may name."""

from importlib import import_module
from typing import Any

_MODULE_BY_DETECTOR = {
    "BIORVNSA": "baselines",
    "GaussianDetector": "gaussian",
    "GuidedDetector": "guided",
    "MixtureDetector": "mixture",
    "Monitor": "monitor",
    "NearestSelf": "neighbors",
    "RNSA": "baselines",
    "SubsampleDetector": "subsample",
    "TableDetector": "table",
    "VDetector": "baselines",
    "VorNSA": "negative_selection",
}
__all__ = list(_MODULE_BY_DETECTOR)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_DETECTOR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_DETECTOR[name]}"), name)

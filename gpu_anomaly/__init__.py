"""Anomaly detection for matrices, tables and time series, on NumPy, CuPy and Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401
if TYPE_CHECKING:
    from gpu_anomaly.detectors.gaussian import GaussianDetector
    from gpu_anomaly.detectors.guided import GuidedDetector
    from gpu_anomaly.detectors.loading import load
    from gpu_anomaly.detectors.mixture import MixtureDetector
    from gpu_anomaly.detectors.monitor import Monitor
    from gpu_anomaly.detectors.negative_selection import VorNSA
    from gpu_anomaly.detectors.neighbors import NearestSelf
    from gpu_anomaly.detectors.table import TableDetector, detect
    from gpu_anomaly.evaluation import evaluate, split_one_class
    from gpu_anomaly.execution.cluster import connect, describe_devices
    from gpu_anomaly.reporting import report

__version__ = "0.3.0"

# Imported lazily, so that `gpu-anomaly --help` loads no numerical library.
_MODULE_BY_EXPORT = {
    "GaussianDetector": "detectors.gaussian",
    "GuidedDetector": "detectors.guided",
    "MixtureDetector": "detectors.mixture",
    "Monitor": "detectors.monitor",
    "NearestSelf": "detectors.neighbors",
    "TableDetector": "detectors.table",
    "VorNSA": "detectors.negative_selection",
    "connect": "execution.cluster",
    "describe_devices": "execution.cluster",
    "detect": "detectors.table",
    "evaluate": "evaluation",
    "load": "detectors.loading",
    "report": "reporting",
    "split_one_class": "evaluation",
}
__all__ = list(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

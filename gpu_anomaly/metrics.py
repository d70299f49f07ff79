"""Metrics of scores against labels. This module imports faster than `evaluation`."""

from gpu_anomaly.calibration.metrics import format_metrics, measure
from gpu_anomaly.monitoring.incidents import argsort_by_severity, format_incident_row

__all__ = ["argsort_by_severity", "format_incident_row", "format_metrics", "measure"]

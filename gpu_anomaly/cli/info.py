"""The info command."""

from typing import Any

import gpu_anomaly
from gpu_anomaly.cli import console

_THRESHOLD_SOURCE_DESCRIPTIONS = {
    "training": "set from the training rows",
    "f1": "tuned for F1",
    "calibration": "calibrated on held-out normal rows",
}


def run_info(model_path: str | None) -> None:
    if model_path is None:
        version = f"gpu-anomaly {gpu_anomaly.__version__}"
        console.print_lines([version, *gpu_anomaly.describe_devices()])
        return
    model: Any = gpu_anomaly.load(model_path)
    detector = getattr(model, "detector_", model)
    parameters = (
        f"{name}={value!r}" for name, value in detector.get_params().items() if name != "device"
    )
    console.print_line(f"{type(detector).__name__}({', '.join(parameters)})", "bold")
    threshold_source = _THRESHOLD_SOURCE_DESCRIPTIONS[model.threshold_source_]
    console.print_line(f"Threshold: {model.threshold_:.6g}, {threshold_source}")
    n_calibration_rows = len(getattr(model, "calibration_scores_", ()))
    if n_calibration_rows:
        console.print_line(f"Calibration rows: {n_calibration_rows:,}")
    else:
        console.print_line("Not calibrated: no p-values")
    if hasattr(model, "radii_"):
        console.print_line(
            f"Spheres: {len(model.radii_):,}, with a self radius of {model.self_radius_:.4g}"
        )
    n_stored_rows = model.model_.scorer.n_stored_rows
    stored_count = f"{n_stored_rows:,}" if n_stored_rows else "no"
    console.print_line(f"The file holds {stored_count} training rows.")
    if hasattr(model, "plan_"):
        console.print_lines(model.plan_.format_summary())
    elif hasattr(model, "feature_names_in_"):
        console.print_line(f"Columns: {', '.join(model.feature_names_in_)}")
    else:
        console.print_line(f"{model.n_features_in_} unnamed column(s), matched by position")

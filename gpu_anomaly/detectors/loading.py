"""Load a saved model."""

from typing import Any

from gpu_anomaly import detectors
from gpu_anomaly.detectors.base import Detector
from gpu_anomaly.execution.cluster import require_device
from gpu_anomaly.persistence.model_file import (
    ModelFileTarget,
    read_model_file,
    translate_model_file_errors,
)


def load(path: ModelFileTarget, device: str = "auto") -> Detector:
    """Load a detector that `save` wrote. Scores are identical, and no code in the file is run.

    Parameters
    ----------
    path : str, path-like or file object
        A path, an s3:// URL, or a file open in binary mode.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device for scoring. The training device is not saved.

    Returns
    -------
    Detector
        The fitted detector.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, or has a newer format version.
    """
    require_device(device)
    contents = read_model_file(path)
    with translate_model_file_errors(path):
        detector = _build_saved_detector(contents.detector, contents.parameters, device)
        detector._set_model(contents.model, contents.training_state)
        detector._check_loaded_model()
    detector.metadata_ = contents.metadata
    return detector


def _build_saved_detector(
    class_name: str, parameters: dict[str, Any], device: str = "auto"
) -> Detector:
    """Instantiate an unfitted detector, and recursively any detector among its parameters."""
    if class_name not in detectors.__all__:
        raise KeyError(class_name)
    values = dict(parameters)
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = _build_saved_detector(value["detector"], value["parameters"])
    if isinstance(bounds := values.get("bounds"), list):
        values["bounds"] = tuple(bounds)
    return getattr(detectors, class_name)(**values, device=device)

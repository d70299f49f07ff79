"""Binary classification metrics: the confusion matrix, its rates and the ROC AUC."""

from dataclasses import dataclass
from math import isnan, nan

import numpy as np

from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.formatting import format_percent
from gpu_anomaly.utils.typing import LabelsLike
from gpu_anomaly.utils.validation import to_boolean_labels


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A confusion matrix and its rates, with anomalies as the positive class.

    Attributes
    ----------
    tp, fp, tn, fn : int
        The numbers of true positives, false positives, true negatives and false negatives.
    detection_rate, false_alarm_rate, precision, f1, accuracy : float
        Fractions in [0, 1]. A rate with a zero denominator is NaN, except that precision and F1
        are 0, as in scikit-learn.
    """

    tp: int
    fp: int
    tn: int
    fn: int

    @classmethod
    def from_labels(cls, y_true: LabelsLike, y_pred: LabelsLike) -> "Evaluation":
        """Compute the confusion matrix of in-memory labels, on the device of `y_pred`."""
        is_anomaly = to_boolean_labels(y_true, "y_true")
        is_flagged = to_boolean_labels(y_pred, "y_pred")
        n_rows = is_anomaly.shape[0]
        if n_rows != is_flagged.shape[0]:
            raise ValueError(f"y_true has {n_rows} labels but y_pred has {is_flagged.shape[0]}.")
        device = get_device(is_flagged)
        with device.activate():
            if get_device(is_anomaly) is not device:
                is_anomaly = device.put(to_host(is_anomaly))
            tp = int(device.xp.count_nonzero(is_anomaly & is_flagged))
            fp = int(device.xp.count_nonzero(is_flagged)) - tp
            fn = int(device.xp.count_nonzero(is_anomaly)) - tp
        return cls(tp=tp, fp=fp, tn=n_rows - tp - fp - fn, fn=fn)

    def merge(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(
            self.tp + other.tp, self.fp + other.fp, self.tn + other.tn, self.fn + other.fn
        )

    @property
    def detection_rate(self) -> float:
        return _divide_or(self.tp, self.tp + self.fn, nan)

    @property
    def false_alarm_rate(self) -> float:
        return _divide_or(self.fp, self.fp + self.tn, nan)

    @property
    def precision(self) -> float:
        return _divide_or(self.tp, self.tp + self.fp, 0.0)

    @property
    def f1(self) -> float:
        return _divide_or(2 * self.tp, 2 * self.tp + self.fp + self.fn, 0.0)

    @property
    def accuracy(self) -> float:
        return _divide_or(self.tp + self.tn, self.tp + self.fp + self.tn + self.fn, nan)

    def as_dict(self) -> dict[str, float]:
        rates = ("detection_rate", "false_alarm_rate", "precision", "f1", "accuracy")
        return {name: getattr(self, name) for name in ("tp", "fp", "tn", "fn", *rates)}

    def __repr__(self) -> str:
        values = (f"{name}={round(value, 4)}" for name, value in self.as_dict().items())
        return f"Evaluation({', '.join(values)})"


def _divide_or(numerator: int, denominator: int, default: float) -> float:
    return numerator / denominator if denominator else default


def measure(labels: np.ndarray, scores: np.ndarray, threshold: float) -> dict[str, float]:
    """Compute the confusion matrix and its rates at a threshold, and the ROC AUC.

    Parameters
    ----------
    labels : ndarray of shape (n_rows,)
        True labels: 1 for an anomaly, 0 for a normal row.
    scores : ndarray of shape (n_rows,)
        Anomaly scores. Rows whose score is NaN are ignored.
    threshold : float
        A row is flagged if its score is strictly greater.

    Returns
    -------
    dict of str to float
        The counts and rates of `Evaluation`, and `roc_auc`.
    """
    is_scored = ~np.isnan(scores)
    labels = labels[is_scored].astype(bool)
    scores = scores[is_scored]
    metrics = Evaluation.from_labels(labels, scores > threshold).as_dict()
    return metrics | {"roc_auc": _compute_roc_auc(scores[~labels], scores[labels])}


def _compute_roc_auc(normal_scores: np.ndarray, anomaly_scores: np.ndarray) -> float:
    """Return the probability that an anomaly scores above a normal row. A tie counts as 0.5."""
    normal_scores = np.sort(normal_scores)
    n_lower = np.searchsorted(normal_scores, anomaly_scores, "left").sum()
    n_lower_or_equal = np.searchsorted(normal_scores, anomaly_scores, "right").sum()
    n_pairs = len(normal_scores) * len(anomaly_scores)
    return _divide_or(int(n_lower + n_lower_or_equal), 2 * n_pairs, nan)


def format_metrics(metrics: dict[str, float]) -> dict[str, str]:
    """Format the main results of `measure` for display, after any incident-level metrics."""
    texts = {}
    if "faults" in metrics:
        texts["faults found"] = f"{metrics['faults_found']:,} of {metrics['faults']:,}"
        texts["false incidents"] = f"{metrics['false_incidents']:,}"
        texts["healthy time in alarm"] = format_percent(metrics["healthy_in_alarm"])
        texts["median delay"] = _format_unless_nan(metrics["delay_rows"], "{:,g} row(s)")
    texts["detection rate"] = format_percent(metrics["detection_rate"])
    texts["false alarms"] = format_percent(metrics["false_alarm_rate"])
    texts["precision"] = format_percent(metrics["precision"])
    texts["F1"] = f"{metrics['f1']:.3f}"
    texts["ROC AUC"] = _format_unless_nan(metrics["roc_auc"], "{:.3f}")
    return texts


def _format_unless_nan(value: float, template: str) -> str:
    return "n/a" if isnan(value) else template.format(value)

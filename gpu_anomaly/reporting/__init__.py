"""The HTML report: a single self-contained page without scripts."""

from typing import TYPE_CHECKING

from gpu_anomaly.reporting.html import Report, render_report
from gpu_anomaly.results.summary import ScoringSummary
from gpu_anomaly.utils.typing import LabelsLike, TableLike

if TYPE_CHECKING:
    from gpu_anomaly.detectors.base import Detector

__all__ = ["Report", "render_report", "report"]


def report(model: "Detector", frame: TableLike, y: LabelsLike = None) -> Report:
    """Score a table, and summarise the results as an HTML page.

    Parameters
    ----------
    model : Detector
        Any fitted detector.
    frame : dataframe or array-like of shape (n_rows, n_columns)
        The rows to score.
    y : array-like of shape (n_rows,), optional
        Labels, with 1 for an anomaly. If given, the page includes evaluation metrics.

    Returns
    -------
    Report
        The page. It renders in a notebook, and `save(path)` writes it to a file.
    """
    return render_report(
        ScoringSummary.from_table(model, frame, y, getattr(model, "device", "auto"))
    )

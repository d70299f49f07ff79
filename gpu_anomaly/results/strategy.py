"""The steps in computing results that differ between a table of independent rows and a log."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.monitoring.result_strategy import LogResultStrategy
from gpu_anomaly.monitoring.scorer import LogScorer
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.results.explanation import compute_column_attributions
from gpu_anomaly.utils.devices import to_host


@dataclass(frozen=True)
class TableResultStrategy:
    """Computes the results of a model that scores each row independently."""

    LISTS_TOP_ROWS: ClassVar[bool] = True
    """Whether a summary lists the highest-scoring rows, with their context columns and reasons."""
    MIN_DRIFT_FLAG_RATE: ClassVar[float] = 0.0
    """A lower flag rate is never reported as drift."""

    model: Model

    def score_rows(
        self, batch: EncodedBatch, scores: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the scores, the indices of the flagged rows, and their top features' indices.

        `scores` are the host scores of `batch`, if they are already computed.
        """
        if scores is None:
            scores = to_host(self.model.compute_scores(batch))
        flagged_rows = np.flatnonzero(scores > np.float64(self.model.calibration.threshold))
        if not len(flagged_rows):
            return scores, flagged_rows, np.empty(0, int)
        attributions = compute_column_attributions(self.model, batch.take(flagged_rows))
        return scores, flagged_rows, attributions.argmax(axis=1)

    def find_incidents(self, dataset: PartitionedDataset[Any]) -> None:
        """Return the incidents in `dataset`, or None if the model does not produce incidents."""

    def find_top_candidates(self, dataset: PartitionedDataset[Any]) -> None:
        """Return the indices of the rows that a `top` output may include, or None for all rows."""


def select_result_strategy(model: Model) -> TableResultStrategy | LogResultStrategy:
    """Return the strategy for `model`. No other code in this package tests for a log."""
    if isinstance(model.scorer, LogScorer):
        return LogResultStrategy(model, model.scorer)
    return TableResultStrategy(model)

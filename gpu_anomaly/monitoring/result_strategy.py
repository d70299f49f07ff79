"""How the results of a log differ from those of a table of independent rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.monitoring.replay import ReplayResult, replay_log
from gpu_anomaly.monitoring.scorer import LogScorer
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema
from gpu_anomaly.preprocessing.encoded import EncodedBatch
from gpu_anomaly.preprocessing.log_conversion import build_wide_log_batch
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.warnings import capture_warnings


@dataclass(frozen=True)
class LogResultStrategy:
    """The counterpart of `results.strategy.TableResultStrategy`, which documents the members."""

    LISTS_TOP_ROWS: ClassVar[bool] = False  # a row of a log cannot be explained in isolation
    MIN_DRIFT_FLAG_RATE: ClassVar[float] = 0.5  # one fault flags many rows

    model: Model
    scorer: LogScorer

    def score_rows(
        self, batch: EncodedBatch, scores: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Score `batch` in time order, with its lookback rows. `scores` is ignored."""
        log = build_wide_log_batch(self.model.add_lookback_rows(batch))
        log_scores = to_host(self.scorer.score_log(log, batch)).astype(np.float64)
        scores = log_scores[log.own_rows]
        exceeds_threshold = scores > self.model.calibration.threshold
        scored_columns = np.array(get_schema(self.model).scored_indices)
        if batch.n_metrics:  # in long format, all rows of a time step are flagged together
            return scores, np.flatnonzero(exceeds_threshold), scored_columns[0]
        is_flagged = np.zeros(len(log_scores), bool)
        is_flagged[log.own_rows] = exceeds_threshold
        ranks = np.flatnonzero(log.order.apply(is_flagged))
        attributions = to_host(self.scorer.explain_log(log, ranks, batch))
        flagged_rows = log.order.indices[ranks] - (log.own_rows.start or 0)
        return scores, flagged_rows, scored_columns[attributions.argmax(axis=1)]

    def find_incidents(self, dataset: PartitionedDataset[Any]) -> ReplayResult:
        """Replay the log, which takes another pass over `dataset`."""
        return replay_log(self.model, dataset)

    def find_top_candidates(self, dataset: PartitionedDataset[Any]) -> np.ndarray:
        """Return only the peak row of each run of flags, or one incident would fill the list."""
        with capture_warnings():  # the summary reports these warnings
            return np.array(replay_log(self.model, dataset, with_peaks=True).peak_rows)

"""Unsupervised ranking of the rows of one unlabelled table."""

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.subsample.distances import SubsampleDistanceScorer
from gpu_anomaly.algorithms.subsample.fitting import fit_ranking
from gpu_anomaly.algorithms.subsample.scorer import RankingScorer
from gpu_anomaly.detectors.base import LeaveOneOutDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset


class SubsampleDetector(LeaveOneOutDetector):
    """Rank the rows of a table that is contaminated with anomalies. `detect` uses this detector.

    A row scores high if it is far from small random subsamples of the rows, or if one of its values
    is far from what the rest of the row predicts. The model stores up to 512 training rows.

    Parameters
    ----------
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of rows that `fit_predict` flags, and that `fit` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Seeds the subsamples.

    Attributes
    ----------
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(1000, 3))
    >>> X[:10] = [6, 6, 0]
    >>> SubsampleDetector().fit_predict(X).nonzero()[0]
    array([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    """

    SCORER_TYPES = (RankingScorer, SubsampleDistanceScorer)

    def __init__(
        self, *, false_alarm_rate: float = 0.01, device: str = "auto", random_state: int | None = 0
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        return fit_ranking(dataset, self.false_alarm_rate, self._resolve_seed())

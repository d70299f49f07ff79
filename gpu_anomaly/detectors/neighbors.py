"""Anomaly detection by distance to the nearest normal rows, in any number of dimensions."""

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.neighbors import NearestScorer, fit_nearest_neighbors
from gpu_anomaly.detectors.base import LeaveOneOutDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.utils.parameters import check_integer

_MAX_NEIGHBORS = 1000


class NearestSelf(LeaveOneOutDetector):
    """Flag rows that are far from their nearest training rows, in standardized units.

    This is the limit of `VorNSA` with a sphere at every point, where the margin becomes the
    distance to the nearest site. It needs no Voronoi diagram, so it works in any dimension. The
    neighbour search is exact. The model stores the distinct training rows, or a uniform sample of
    them for Dask input.

    Parameters
    ----------
    n_neighbors : int, default=3
        The score is the mean distance to this many distinct training rows.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows that `fit` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Seeds the subsampling of large tables.

    Attributes
    ----------
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> NearestSelf().fit(X).predict([[0] * 20, [3] * 20])
    array([0, 1], dtype=int8)
    """

    SCORER_TYPES = NearestScorer

    def __init__(
        self,
        *,
        n_neighbors: int = 3,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("n_neighbors", self.n_neighbors, 1, _MAX_NEIGHBORS)

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        return fit_nearest_neighbors(
            dataset, self.n_neighbors, self.false_alarm_rate, self._resolve_seed()
        )

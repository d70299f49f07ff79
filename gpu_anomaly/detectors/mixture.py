"""Anomaly detection with a Gaussian mixture density."""

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.column_blocks import SumScorer
from gpu_anomaly.algorithms.gaussian.fitting import GaussianFitState
from gpu_anomaly.algorithms.gaussian.scorer import GaussianScorer
from gpu_anomaly.algorithms.mixture.fitting import MAX_COMPONENTS, fit_mixture
from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.detectors.base import LeaveOneOutDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.utils.parameters import check_integer


class MixtureDetector(LeaveOneOutDetector):
    """Flag rows that have a low density under a Gaussian mixture fitted to normal rows.

    It models clusters, curved manifolds and skew about as well as nearest neighbours do. It stores
    no training rows, and the cost of scoring does not depend on the size of the training set.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The maximum number of components. There is at most one per 15 rows, and a component with
        fewer than 4 rows is dropped. "auto" is 32, or fewer above 128 columns. Above 4,096 columns,
        or above 512 with fewer rows than that, it is the single Gaussian of `GaussianDetector`.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows that `fit` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Seeds the initial centres, and the sample that sets the boundaries between components.

    Attributes
    ----------
    n_components_ : int
        The number of fitted components.
    weights_ : ndarray of shape (n_components_,)
        The mixing weights, which sum to 1.
    means_ : ndarray of shape (n_components_, n_features)
        The mean of each component.
    covariances_ : ndarray of shape (n_components_, n_features, n_features)
        The covariance matrix of each component.
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> X[:500] += 10
    >>> MixtureDetector().fit(X).predict([[0, 0], [5, 5], [10, 10]])
    array([0, 1, 0], dtype=int8)
    """

    SCORER_TYPES = (MixtureScorer, GaussianScorer, SumScorer)

    _training_state: GaussianFitState
    """Set only if the model is a single Gaussian."""

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.n_components = n_components
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("n_components", self.n_components, 1, MAX_COMPONENTS, allow_auto=True)

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        return self._fit_ordinal(dataset, OrdinalMatrix.from_numeric_columns(dataset.columns))

    def _fit_ordinal(
        self, dataset: PartitionedDataset[MatrixPartition], ordinal: OrdinalMatrix
    ) -> FitResult:
        max_components = None if isinstance(self.n_components, str) else int(self.n_components)
        return fit_mixture(
            dataset, ordinal, max_components, self.false_alarm_rate, self._resolve_seed()
        )

    @property
    def _density_scorer(self) -> MixtureScorer | GaussianScorer:
        """The density model, or that of the first block of columns if a wide table was split."""
        scorer = self._scorer
        if isinstance(scorer, SumScorer):
            scorer = scorer.scorers[0]
        return scorer

    @property
    def n_components_(self) -> int:
        """The number of fitted components."""
        return len(self.weights_)

    @property
    def weights_(self) -> np.ndarray:
        """The mixing weights, which sum to 1."""
        if isinstance(scorer := self._density_scorer, GaussianScorer):
            return np.ones(1)
        return scorer.counts / scorer.counts.sum()

    @property
    def means_(self) -> np.ndarray:
        """The mean of each component."""
        scorer = self._density_scorer
        return np.array([scorer.shift] if isinstance(scorer, GaussianScorer) else scorer.means)

    @property
    def covariances_(self) -> np.ndarray:
        """The covariance matrix of each component."""
        if isinstance(scorer := self._density_scorer, GaussianScorer):
            if self._training_state is None:
                raise AttributeError(
                    "covariances_ is not stored for a group or block with this many columns."
                )
            return self._training_state.compute_covariance(scorer)[None]
        factors = scorer.scale[:, None] * np.linalg.inv(scorer.whitenings)
        return factors @ factors.mT

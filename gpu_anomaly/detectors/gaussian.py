"""Anomaly detection with a Gaussian density."""

from typing import Self

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.gaussian.fitting import GaussianFitState, fit_gaussian, update_gaussian
from gpu_anomaly.algorithms.gaussian.scorer import GaussianScorer
from gpu_anomaly.detectors.base import LeaveOneOutDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.utils.parameters import check_number
from gpu_anomaly.utils.typing import Array, LabelsLike, TableLike


class GaussianDetector(LeaveOneOutDetector):
    """Flag rows that have a low density under a Gaussian fitted to normal rows.

    Parameters
    ----------
    covariance : {"full", "diagonal"}, default="full"
        "full" detects violated correlations between columns. "diagonal" treats them as independent.
    trim : float in [0, 0.5], default=0.0
        The fraction of training rows to exclude, the most anomalous first. Use 0.25 for
        contaminated training data.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows that `fit` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Seeds the sample of rows that sets the threshold for streams, Dask input and `trim`.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean of the training rows.
    covariance_ : ndarray of shape (n_features, n_features), or (n_features,) if diagonal
        The maximum-likelihood covariance, which is normalized by n and not by n - 1.
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.
    log_epsilon_ : float
        Rows with a log density below this are anomalies. It equals `-threshold_`.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> GaussianDetector().fit(X).predict([[0, 0], [5, 5]])
    array([0, 1], dtype=int8)
    """

    SCORER_TYPES = GaussianScorer

    _scorer: GaussianScorer
    _training_state: GaussianFitState

    def __init__(
        self,
        *,
        covariance: str = "full",
        trim: float = 0.0,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.covariance = covariance
        self.trim = trim
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.covariance, str) or self.covariance not in ("full", "diagonal"):
            raise ValueError(f'covariance must be "full" or "diagonal", got {self.covariance!r}.')
        check_number("trim", self.trim, 0, 0.5, "[]")

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        is_full = self.covariance == "full"
        return fit_gaussian(
            dataset, is_full, self.trim, self.false_alarm_rate, self._resolve_seed()
        )

    def partial_fit(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Update the fit with more rows. This requires `trim=0`.

        The mean and covariance equal those of one `fit` on all rows, except that extreme outliers
        are identified from the rows seen so far. The threshold is recomputed from a sample of all
        rows, and any tuning or calibration is discarded.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The additional training rows.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used for fitting.

        Returns
        -------
        self : GaussianDetector
            The updated detector.
        """
        self._check_parameters()
        if self.trim:
            raise ValueError(
                f"partial_fit requires trim=0, got trim={self.trim!r}: trimming needs another pass "
                "over all rows."
            )
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        dataset = self._open_dataset(X, y)
        scorer = self._scorer
        if scorer.is_full != (self.covariance == "full") or scorer.is_trimmed:
            raise ValueError("covariance or trim has changed since the last fit. Call fit instead.")
        seed = self._resolve_seed()
        if result := update_gaussian(
            dataset, scorer, self._training_state, self.false_alarm_rate, seed
        ):
            self._set_fit_result(self.model_.schema, result)
        return self

    def log_density(self, X: TableLike) -> Array:
        """Compute the natural logarithm of the density at each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to score.

        Returns
        -------
        log_density : array of shape (n_rows,)
            Equal to `-decision_function(X)`.
        """
        return self._map_rows(X, Model.compute_negated_scores)

    @property
    def mean_(self) -> np.ndarray:
        """The mean of the training rows."""
        return self._scorer.shift

    @property
    def covariance_(self) -> np.ndarray:
        """The maximum-likelihood covariance matrix, or its diagonal for a diagonal model."""
        scorer = self._scorer
        return self._training_state.compute_covariance(scorer)

    @property
    def log_epsilon_(self) -> float:
        """The log density below which a row is an anomaly."""
        return -self.threshold_

    def _check_loaded_model(self) -> None:
        super()._check_loaded_model()
        if not isinstance(self._training_state, GaussianFitState):
            raise ValueError(
                "the training state must hold the moments of a Gaussian fit, "
                f"got {type(self._training_state).__name__}"
            )
        self._training_state.get_moments(self._scorer)

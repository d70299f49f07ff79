"""Semi-supervised detection, from the rows that an analyst has reviewed."""

from functools import partial

import numpy as np

from gpu_anomaly.algorithms.base import FitResult, Scorer
from gpu_anomaly.algorithms.guided.fitting import fit_guidance
from gpu_anomaly.algorithms.guided.scorer import get_confirmed_indices, unwrap_guided_scorer
from gpu_anomaly.detectors.base import Detector, LeaveOneOutDetector, MetaDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.inputs import open_matrix_dataset, open_reviewed_dataset
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.preprocessing.schema import MatrixSchema
from gpu_anomaly.utils.typing import LabelsLike, TableLike


class GuidedDetector(MetaDetector, LeaveOneOutDetector):
    """Flag rows that are similar to a few confirmed anomalies, and anomalies of unlabelled types.

    In `fit(X, y)`, 1 marks a confirmed anomaly, 0 a row that was reviewed and found normal, and NaN
    an unreviewed row, which counts as normal. Reviewed false alarms are no longer flagged. If the
    labels add no information, the result equals that of `detector`. For a table, wrap this in a
    `TableDetector`.

    The model stores the confirmed cases, the false alarms and up to 256 other training rows.

    Parameters
    ----------
    detector : "auto" or Detector, default="auto"
        A detector of this package that has `left_out_scores`. A copy of it is fitted to the normal
        rows. "auto" is a `MixtureDetector`.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows to flag. If left at its default, it is taken from `detector`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on. If left at its default, it is taken from `detector`.
    random_state : int or None, default=0
        Seeds all sampling. If left at its default, it is taken from `detector`.

    Attributes
    ----------
    confirmed_ : ndarray of int64
        The zero-based row indices in `X` of the confirmed cases that the model stores.
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(2000, 6))
    >>> X[:3, :3] = 2
    >>> y = np.where(np.arange(2000) < 3, 1, np.nan)
    >>> new = [[0, 0, 0, 0, 0, 0], [2, 2, 2, 0, 0, 0], [0, 0, 0, 0, 0, -9]]
    >>> GuidedDetector().fit(X, y).predict(new)
    array([0, 1, 1], dtype=int8)
    """

    SCORER_TYPES = Scorer

    def __init__(
        self,
        detector: Detector | str = "auto",
        *,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.detector = detector
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if isinstance(self.detector, GuidedDetector):
            raise ValueError("detector must not be another GuidedDetector.")
        if not isinstance(inner := self._build_inner_detector(), LeaveOneOutDetector):
            raise ValueError(
                f"detector must implement left_out_scores, got {type(inner).__name__}. "
                "Use NearestSelf, or the default."
            )

    def _fit_ordinal(
        self, dataset: PartitionedDataset[MatrixPartition], ordinal: OrdinalMatrix
    ) -> FitResult:
        """Fit only the inner detector. For a table, guidance is fitted on the complete scorer."""
        return self._build_inner_detector()._fit_ordinal(dataset, ordinal)

    def _fit(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[MatrixPartition]:
        inner = self._build_inner_detector()
        reviews = open_reviewed_dataset(partial(open_matrix_dataset, device=inner.device), X, y)
        dataset = reviews.dataset
        result = inner._fit_matrix(dataset)
        if y is not None or isinstance(X, PartitionedDataset):
            seed = inner._resolve_seed()
            result = fit_guidance(reviews, result, inner.false_alarm_rate, seed) or result
        schema = MatrixSchema(n_columns=dataset.columns.count, names=dataset.columns.names)
        self._set_fit_result(schema, result)
        return dataset

    def reasons(self, X: TableLike) -> list[str]:
        """Describe each row's most similar confirmed case, and its anomalous values.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to explain.

        Returns
        -------
        reasons : list of str of length n_rows
            Up to three reasons per row, joined by "; ", or an empty string. For Dask input, a lazy
            array of these.
        """
        # Imported here because they load Arrow, which matrix detectors do not need.
        from gpu_anomaly.pipeline.table_model import to_table_model
        from gpu_anomaly.results.explanation import compute_reasons

        return compute_reasons(to_table_model(self), X, self._get_shared_parameter("device"))

    @property
    def confirmed_(self) -> np.ndarray:
        """The row indices of the confirmed cases that the model stores."""
        return get_confirmed_indices(self._scorer)

    def _check_loaded_model(self) -> None:
        self._check_parameters()
        self._build_inner_detector()._check_scorer_type(unwrap_guided_scorer(self._scorer))

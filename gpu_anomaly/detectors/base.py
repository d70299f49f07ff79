"""Base classes of the detectors: the shared contract, leave-one-out scores and meta-estimators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import isnan
from operator import add
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gpu_anomaly import detectors
from gpu_anomaly.algorithms.base import FitResult, Scorer
from gpu_anomaly.calibration.thresholds import Calibration, flag_top_fraction
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec
from gpu_anomaly.execution.cluster import require_device
from gpu_anomaly.execution.dask import compute_dask_values
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.inputs import open_matrix_dataset
from gpu_anomaly.persistence.model_file import (
    ModelFileContents,
    ModelFileTarget,
    decode_detector_state,
    encode_detector_state,
    write_model_file,
)
from gpu_anomaly.pipeline.model import Model, ScorerInput
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix
from gpu_anomaly.preprocessing.schema import MatrixSchema, Schema
from gpu_anomaly.utils import validation
from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.interop import wrap_result
from gpu_anomaly.utils.parameters import check_integer, check_number
from gpu_anomaly.utils.typing import Array, LabelsLike, TableLike
from gpu_anomaly.utils.validation import check_same_length, is_dask

type _ModelMethod = Callable[[Model, ScorerInput], Array]

_SHARED_PARAMETER_DEFAULTS = {"false_alarm_rate": 0.01, "device": "auto", "random_state": 0}


class Detector(BaseEstimator):
    """Base class of all detectors.

    A subclass fits a scorer. This class implements scoring, thresholds and saving on top of it.

    A call that fails leaves the detector unchanged, and scoring never modifies it. An array result
    has the array type and device of `X`: NumPy for a list or a host frame, CuPy for a cuDF frame,
    and a lazy Dask array for Dask input.

    Attributes
    ----------
    model_ : Model
        The immutable fitted state: the schema, the scorer and the calibration.
    threshold_ : float
        Rows that score above this are anomalies. It can be assigned.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.
    calibration_scores_ : ndarray of shape (n_calibration_rows,)
        The scores of the held-out rows, in ascending order. Set by `calibrate`.
    n_features_in_ : int
        The number of input columns that the model uses.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those columns, if the model has names.
    metadata_ : dict
        User-defined JSON values, which are saved with the model. Fitting empties it.
    """

    SCORER_TYPES: ClassVar[type[Scorer] | tuple[type[Scorer], ...]]
    """The scorer classes that a fit can produce. A model file with any other is rejected."""
    REQUIRES_RAW_NUMBERS: ClassVar[bool] = False
    """Whether a table must be encoded without indicators and without numeric transforms."""
    ALLOWS_MISSING_VALUES: ClassVar[bool] = False
    """Whether `X` may contain NaN."""

    false_alarm_rate: float
    device: str
    random_state: int | None
    metadata_: dict[str, Any]
    _training_state: FrozenState | None
    """The statistics of the training rows that `partial_fit` needs."""

    def _fit_matrix(self, dataset: PartitionedDataset[MatrixPartition]) -> FitResult:
        """Fit the algorithm to the normal rows of `dataset`."""
        raise NotImplementedError

    def _fit_ordinal(
        self, dataset: PartitionedDataset[MatrixPartition], ordinal: OrdinalMatrix
    ) -> FitResult:
        """Fit the algorithm to a table's ordinal matrix, which has no missing values.

        The resulting scorer takes one-hot encoded features.
        """
        return self._fit_matrix(ordinal.expand_dataset(dataset))

    def _get_shared_parameter(self, name: str) -> Any:
        """Return the effective `false_alarm_rate`, `device` or `random_state`."""
        return getattr(self, name)

    def _check_parameters(self) -> None:
        check_number("false_alarm_rate", self.false_alarm_rate, 0, 1)
        if self.random_state is not None:
            check_integer("random_state", self.random_state, 0, 2**63 - 1)

    def fit(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Fit the detector to normal rows, discarding any earlier fit, tuning and calibration.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The training rows.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used, except by a
            `GuidedDetector`. By default, every row is normal.

        Returns
        -------
        self : Detector
            The fitted detector.
        """
        self._check_before_fit()
        self._fit(X, y)
        return self

    def _check_before_fit(self) -> None:
        self._check_parameters()
        require_device(self._get_shared_parameter("device"))

    def _fit(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[Any]:
        """Fit the detector, and return the training dataset in the model's input format."""
        dataset = open_matrix_dataset(X, y, self.device)
        schema = MatrixSchema(n_columns=dataset.columns.count, names=dataset.columns.names)
        self._set_fit_result(schema, self._fit_matrix(dataset))
        return dataset

    def decision_function(self, X: TableLike) -> Array:
        """Compute the anomaly score of each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to score.

        Returns
        -------
        scores : array of shape (n_rows,)
            Higher is more anomalous. float32 if `X` is scored in float32, and otherwise float64.
            A row of a table that has too many missing values scores NaN.
        """
        return self._map_rows(X, Model.compute_scores)

    def predict(self, X: TableLike) -> Array:
        """Label each row as normal or anomalous.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to label.

        Returns
        -------
        labels : int8 array of shape (n_rows,)
            1 where the score is above `threshold_`, and otherwise 0.
        """
        if isnan(self.model_.calibration.threshold):
            raise ValueError("threshold_ must be a number, got NaN.")
        return self._map_rows(X, Model.compute_labels, np.int8)

    def explain(self, X: TableLike) -> Array:
        """Attribute each row's score to the input features.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to explain.

        Returns
        -------
        attributions : array of shape (n_rows, n_features)
            Non-negative weights that rank the features of each row. They do not sum to the score.
            For a table or a log, the columns are those of `columns_`.
        """
        return self._map_rows(X, Model.explain, per_column=True)

    def tune_threshold(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Set `threshold_` to the value that maximizes F1 on labelled rows, by exhaustive search.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The validation rows.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Omit it only if `X` is a file that
            `read_table` opened with a label column.

        Returns
        -------
        self : Detector
            The detector, with the new threshold.
        """
        scores, anomaly_mask = self._collect_scores_and_labels(X, y)
        return self._set_calibration(self.model_.calibration.tune_threshold(scores, anomaly_mask))

    def calibrate(self, X_normal: TableLike) -> Self:
        """Set the threshold for `false_alarm_rate` from held-out normal rows.

        This enables `p_value` and `discoveries`. Afterwards,
        `predict(X) == (p_value(X) <= false_alarm_rate)`.

        Parameters
        ----------
        X_normal : array-like of shape (n_rows, n_features)
            Normal rows that were not passed to `fit`.

        Returns
        -------
        self : Detector
            The calibrated detector.
        """
        self._check_parameters()
        scores, anomaly_mask = self._collect_scores_and_labels(X_normal)
        false_alarm_rate = self._get_shared_parameter("false_alarm_rate")
        calibration = Calibration.from_held_out_scores(scores[~anomaly_mask], false_alarm_rate)
        return self._set_calibration(calibration)

    def p_value(self, X: TableLike) -> Array:
        """Compute the split-conformal p-value of each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to score.

        Returns
        -------
        p_values : float64 array of shape (n_rows,)
            The estimated fraction of normal rows that score at least as high.

        Raises
        ------
        NotFittedError
            If `calibrate` has not been called.
        """
        self._require_calibration("p_value")
        return self._map_rows(X, Model.compute_p_values, np.float64)

    def discoveries(self, X: TableLike, fdr: float = 0.1) -> Array:
        """Label rows with the Benjamini-Hochberg procedure, to control the false discovery rate.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to label. They are tested jointly, so Dask input is computed.
        fdr : float in (0, 1), default=0.1
            The maximum expected fraction of normal rows among those labelled 1.

        Returns
        -------
        labels : int8 array of shape (n_rows,)
            1 for an anomaly. For Dask input, a NumPy array.

        Raises
        ------
        NotFittedError
            If `calibrate` has not been called.
        """
        self._require_calibration("discoveries")
        self.model_.calibration.require_p_values(fdr)
        scores = self._run_model(X, Model.compute_scores)
        host_scores = to_host(*compute_dask_values(scores)).astype(np.float64)
        labels = (
            host_scores > self.model_.calibration.with_fdr_threshold(host_scores, fdr).threshold
        )
        if is_dask(scores):
            return labels.astype(np.int8)
        return wrap_result(get_device(scores).put(labels, np.int8), X)

    def save(self, path: ModelFileTarget) -> None:
        """Write the fitted detector to a model file, which `load` reads. Nothing is pickled.

        Parameters
        ----------
        path : str, path-like or binary file object
            A local path or an s3:// URL is written atomically, and no suffix is added to it.
        """
        model = self.model_
        self._check_parameters()
        write_model_file(
            path,
            ModelFileContents(*self._to_spec(), self.metadata_, model, self._training_state),
        )

    def name_columns(self, names: Sequence[str]) -> Self:
        """Name the columns of a model that was fitted on an array, so that frames are validated.

        Parameters
        ----------
        names : sequence of str of length n_features_in_
            The column names, in order.

        Returns
        -------
        self : Detector
            The detector, with `feature_names_in_` set.
        """
        if len(names) != self.n_features_in_:
            raise ValueError(
                f"names must have one entry for each of the {self.n_features_in_} columns, "
                f"got {len(names)} names."
            )
        self._model = replace(
            self.model_, schema=self.model_.schema.rename_columns(tuple(map(str, names)))
        )
        return self

    @property
    def model_(self) -> Model:
        """The immutable fitted state: the schema, the scorer and the calibration."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    @property
    def threshold_(self) -> np.float64:
        """Rows that score above this are anomalies."""
        # A NumPy scalar, so that `float32_scores > threshold_` is exact and agrees with `predict`.
        return np.float64(self.model_.calibration.threshold)

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        self._set_calibration(replace(self.model_.calibration, threshold=float(threshold)))

    @property
    def threshold_source_(self) -> str:
        """How the threshold was set: "training", "f1" or "calibration"."""
        return self.model_.calibration.source

    @property
    def calibration_scores_(self) -> np.ndarray:
        """The scores of the rows that were passed to `calibrate`, in ascending order."""
        self._require_calibration("calibration_scores_")
        return self.model_.calibration.held_out_scores

    @property
    def n_features_in_(self) -> int:
        """The number of input columns that the model uses."""
        return self.model_.schema.n_columns

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the input columns that the model uses."""
        if self.model_.schema.names is None:
            raise AttributeError("feature_names_in_ is set only by a fit on a frame.")
        return np.array(self.model_.schema.names, dtype=object)

    @property
    def _scorer(self) -> Any:
        return self.model_.scorer

    def __getstate__(self) -> dict[str, Any]:
        return encode_detector_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(decode_detector_state(state))

    def __copy__(self) -> Self:
        """Share the immutable model, which the default would serialize."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.ALLOWS_MISSING_VALUES
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _require_calibration(self, attribute_name: str) -> None:
        if not self.model_.calibration.has_p_values:
            raise NotFittedError(
                f"This {type(self).__name__} is not calibrated. "
                f"Call calibrate with held-out normal rows before {attribute_name}."
            )

    def _to_spec(self) -> tuple[str, dict[str, object]]:
        """Return the class name and the parameters to save.

        A user-defined subclass is saved as the built-in detector that it extends.
        """
        builtin_classes = (
            cls for cls in type(self).__mro__ if cls.__module__.startswith("gpu_anomaly.")
        )
        parameters = self.get_params(deep=False)
        parameters.pop("device", None)
        for key, value in parameters.items():
            if isinstance(value, Detector):
                inner_name, inner_parameters = value._to_spec()
                parameters[key] = {"detector": inner_name, "parameters": inner_parameters}
        return next(builtin_classes).__name__, parameters

    def _check_loaded_model(self) -> None:
        """Raise ValueError if a loaded model is not one that this detector could have fitted."""
        self._check_parameters()
        self._check_scorer_type(self._scorer)

    def _check_scorer_type(self, scorer: Scorer) -> None:
        if not isinstance(scorer, self.SCORER_TYPES):
            raise ValueError(
                f"scorer must be of a type that {type(self).__name__} fits, "
                f"got {type(scorer).__name__}"
            )

    def _resolve_seed(self) -> int:
        """Return `random_state`, or a new random seed if it is None."""
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**63))
        return int(self.random_state)

    def _set_fit_result(self, schema: Schema, result: FitResult) -> None:
        calibration = Calibration.from_fit_result(
            result, self._get_shared_parameter("false_alarm_rate")
        )
        model = Model(schema=schema, scorer=result.scorer, calibration=calibration)
        self._set_model(model, result.training_state)

    def _set_model(self, model: Model, training_state: FrozenState | None = None) -> Self:
        """Store a finished model. No earlier step of a fit modifies the detector."""
        self._model = model
        self._training_state = training_state
        self.metadata_ = {}
        return self

    def _set_calibration(self, calibration: Calibration) -> Self:
        self._model = replace(self.model_, calibration=calibration)
        return self

    def _collect_scores_and_labels(
        self, X: TableLike, y: LabelsLike = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and a mask of the labelled anomalies as host arrays, in one pass.

        Without `y`, every row is normal unless `X` is a file with a label column.
        """
        if y is None:
            dataset = self._open_dataset(X)
            model = self.model_.prepare_scoring(dataset)
            pairs = dataset.reduce(partial(_score_labelled_partition, model), add)
            scores, anomaly_mask = map(np.concatenate, zip(*pairs, strict=True))
            return scores, anomaly_mask
        scores, labels = compute_dask_values(self._run_model(X, Model.compute_scores), y)
        anomaly_mask = to_host(validation.to_boolean_labels(labels))
        check_same_length(scores.shape[0], len(anomaly_mask))
        return to_host(scores), anomaly_mask

    def _open_dataset(self, X: TableLike, y: LabelsLike = None) -> PartitionedDataset[Any]:
        """Validate `X` against the fitted schema, and convert it to the model's input format."""
        device = self._get_shared_parameter("device")
        return self.model_.schema.open_dataset(X, y, device, type(self).__name__)

    def _map_rows(
        self,
        X: TableLike,
        method: _ModelMethod,
        dtype: type | None = None,
        per_column: bool = False,
    ) -> Array:
        """Return the result of `_run_model` as the array type of `X`."""
        return wrap_result(self._run_model(X, method, dtype, per_column), X)

    def _run_model(
        self,
        X: TableLike,
        method: _ModelMethod,
        dtype: type | None = None,
        per_column: bool = False,
    ) -> Array:
        """Apply `method` of the model to every partition of `X`.

        The result has shape (n_rows,), or (n_rows, n_columns) with `per_column`. Its `dtype`
        defaults to that of the scores.
        """
        model = self.model_
        dataset = self._open_dataset(X)
        if dtype is None:
            use_float32 = dataset.columns.is_float32 and model.scorer.supports_float32
            dtype = np.float32 if use_float32 else np.float64
        output = OutputSpec(dtype, (model.scorer.n_attributions,) if per_column else ())
        return dataset.map(
            Model.apply_method, output, model.prepare_scoring(dataset, lazy=True), method.__name__
        )


def _score_labelled_partition(
    model: Model, partition: ScorerInput
) -> list[tuple[np.ndarray, np.ndarray]]:
    scores = to_host(model.compute_scores(partition))
    anomaly_mask = (
        np.zeros(len(scores), bool) if partition.normal_mask is None else ~partition.normal_mask
    )
    return [(scores, anomaly_mask)]


class LeaveOneOutDetector(Detector):
    """A detector that can score its own training rows without bias, and so can rank one table."""

    def fit_predict(self, X: TableLike, y: LabelsLike = None) -> Array:
        """Fit `X`, and flag the top `false_alarm_rate` fraction of it by leave-one-out score.

        Including a row in the fit lowers its score, so `fit(X).predict(X)` flags fewer rows.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows to fit and label.
        y : array-like of shape (n_rows,), optional
            Labels, as for `fit`. The fraction then refers to the rows that are labelled normal.

        Returns
        -------
        labels : int8 array of shape (n_rows,)
            1 for an anomaly. For Dask input, the threshold is computed and the labels are lazy.
        """
        self._check_before_fit()
        dataset = self._fit_for_scoring(X, y)
        scores = self.model_.compute_out_of_sample_scores(dataset)
        fraction = self._get_shared_parameter("false_alarm_rate")
        return wrap_result(flag_top_fraction(scores, fraction), X)

    def _fit_for_scoring(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[Any]:
        """Fit the detector, and return the dataset that `fit_predict` labels."""
        return self._fit(X, y)

    def left_out_scores(self, X: TableLike) -> Array:
        """Compute the leave-one-out score of each training row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            Rows that the detector was fitted on.

        Returns
        -------
        scores : float64 array of shape (n_rows,)
            The score that each row would have if it had been excluded from the fit.
        """
        return self._map_rows(X, Model.compute_loo_scores, np.float64)


class MetaDetector(Detector):
    """Wraps `detector`. A shared parameter that is left at its default is taken from `detector`."""

    detector: Detector | str

    def _build_inner_detector(self) -> Detector:
        """Return an unfitted copy of `detector`, with the effective shared parameters."""
        if isinstance(self.detector, str) and self.detector == "auto":
            inner = detectors.MixtureDetector()
        elif isinstance(self.detector, Detector) and hasattr(self.detector, "SCORER_TYPES"):
            inner = clone(self.detector)
        else:
            raise ValueError(
                f'detector must be "auto" or a detector for matrices, got {self.detector!r}.'
            )
        for name in _SHARED_PARAMETER_DEFAULTS:
            setattr(inner, name, self._get_shared_parameter(name))
        return inner

    def _get_shared_parameter(self, name: str) -> Any:
        value = getattr(self, name)
        if value == _SHARED_PARAMETER_DEFAULTS[name] and isinstance(self.detector, Detector):
            return self.detector._get_shared_parameter(name)
        return value

    def _check_parameters(self) -> None:
        self._build_inner_detector()._check_parameters()

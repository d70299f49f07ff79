"""Apply any matrix detector to a raw table, and rank an unlabelled table with `detect`."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpu_anomaly import detectors
from gpu_anomaly.algorithms.base import find_scorer
from gpu_anomaly.algorithms.conditional.key_scorer import KeyedScorer
from gpu_anomaly.algorithms.guided.scorer import GuidedScorer, find_guidance, get_confirmed_indices
from gpu_anomaly.algorithms.table_scorers import GroupedScorer, TableScorer
from gpu_anomaly.calibration.thresholds import Calibration
from gpu_anomaly.detectors.base import Detector, LeaveOneOutDetector, MetaDetector
from gpu_anomaly.detectors.guided import GuidedDetector
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset, build_array_dataset
from gpu_anomaly.execution.inputs import ReviewedDataset, open_reviewed_dataset
from gpu_anomaly.inference.schema import ColumnOptions, infer_table_schema
from gpu_anomaly.pipeline.guided_fit import fit_table_guidance
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_fit import (
    TableFitConfig,
    TableFitResult,
    fit_table,
    update_keyed_scorer,
)
from gpu_anomaly.pipeline.table_model import get_schema, impute_batch_features
from gpu_anomaly.preprocessing.frames import TableHeader
from gpu_anomaly.preprocessing.inputs import open_input_table
from gpu_anomaly.preprocessing.schema import MatrixSchema
from gpu_anomaly.preprocessing.table_schema import ColumnPlan, TableSchema
from gpu_anomaly.results.annotation import (
    Ranking,
    annotate_frame,
    append_row_results,
    compute_row_results,
)
from gpu_anomaly.results.explanation import compute_reasons
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.parameters import check_number
from gpu_anomaly.utils.typing import Array, ColumnSelection, LabelsLike, NativeFrame, TableLike
from gpu_anomaly.utils.validation import get_column_names, is_dask
from gpu_anomaly.utils.warnings import TooFewRowsWarning


def _available_if_inner_has(method_name: str) -> Any:
    """Return a decorator that exposes a method only if the inner detector has `method_name`."""
    return available_if(lambda self: hasattr(self._build_inner_detector(), method_name))


class TableDetector(MetaDetector, LeaveOneOutDetector):
    """Detect anomalies in a table with categories, missing values, skewed numbers, ids and dates.

    The role of each column is inferred, so no configuration is required. Columns are matched by
    name, in any order. An array is accepted too, as a table of numeric columns. `fit_predict`
    and `left_out_scores` are available only if `detector` has `left_out_scores`.

    Parameters
    ----------
    detector : "auto" or Detector, default="auto"
        A matrix detector of this package, of which a copy is fitted. "auto" is a `MixtureDetector`.
    columns : list of column names, optional
        Use exactly these columns, and skip none of them. The columns of an array are given by
        their zero-based indices.
    exclude : list of column names, optional
        Skip these columns.
    missing : value or list of values, optional
        Additional values that mark missing data. A sentinel such as -999 is detected automatically
        if it recurs and is far from the other values.
    by : column name or list of column names, optional
        Score each row relative to its group. A small group is shrunk towards the pooled model of
        all rows, and an unseen group uses the pooled model.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows to flag. If left at its default, it is taken from `detector`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on. If left at its default, it is taken from `detector`.
    random_state : int or None, default=0
        Seeds all sampling. If left at its default, it is taken from `detector`.

    Attributes
    ----------
    plan_ : mapping
        The `role` of each column, and `why` it has that role. It prints as a table.
    columns_ : list of str
        The columns in use, which are the columns of `explain`.
    confirmed_ : ndarray of int64
        With a `GuidedDetector`, the row indices of the confirmed cases that the model stores.
    detector_ : Detector
        The fitted inner detector. Its fitted attributes, such as `mean_`, are also available on
        this object.
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rpm = np.random.default_rng(0).normal(6000, 50, 1000)
    >>> model = TableDetector().fit(pd.DataFrame({"rpm": rpm, "crew": ["day", "night"] * 500}))
    >>> model.reasons(pd.DataFrame({"rpm": [6000], "crew": ["guest"]}))
    ['crew = guest (never seen)']
    """

    ALLOWS_MISSING_VALUES = True

    def __init__(
        self,
        detector: Detector | str = "auto",
        *,
        columns: ColumnSelection = None,
        exclude: ColumnSelection = None,
        missing: object = None,
        by: ColumnSelection = None,
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.detector = detector
        self.columns = columns
        self.exclude = exclude
        self.missing = missing
        self.by = by
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _fit(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[Any]:
        return self._fit_table(X, y, all_normal=False).dataset

    def _fit_table(self, X: TableLike, y: LabelsLike, all_normal: bool) -> TableFitResult:
        if isinstance(X, Mapping):
            raise ValueError(
                f"X must be a table, got {type(X).__name__}. A mapping is one row. "
                "To fit a mapping of columns, pass pandas.DataFrame(X)."
            )
        inner = self._build_inner_detector()
        open_table = partial(open_input_table, device=inner.device)
        is_guided = isinstance(inner, GuidedDetector) and not all_normal
        reviews = (
            open_reviewed_dataset(open_table, X, y)
            if is_guided
            else ReviewedDataset(open_table(X, y), None)
        )
        dataset = reviews.dataset.prepare_for_fit()
        options = ColumnOptions(self.columns, self.exclude, self.missing, self.by)
        raw_numbers = inner.REQUIRES_RAW_NUMBERS
        inferred = infer_table_schema(
            dataset, options, raw_numbers, all_normal, detect_keys=not raw_numbers
        )
        config = TableFitConfig(inner._fit_ordinal, inner.false_alarm_rate, inner._resolve_seed())
        if is_guided:
            reviews = ReviewedDataset(dataset, reviews.labelled_normal)
            fit_guidance = partial(fit_table_guidance, reviews, inferred.schema, config.seed)
            config = config._replace(fit_guidance=fit_guidance)
        result = fit_table(dataset, inferred, config, all_normal)
        self._set_model(result.model, result.training_state)
        return result

    fit_predict = _available_if_inner_has("left_out_scores")(LeaveOneOutDetector.fit_predict)
    left_out_scores = _available_if_inner_has("left_out_scores")(
        LeaveOneOutDetector.left_out_scores
    )

    def _fit_for_scoring(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[Any]:
        self._fit(X, y)
        if isinstance(self.detector, GuidedDetector):
            return open_reviewed_dataset(self._open_dataset, X, y).dataset
        return self._open_dataset(X, y)

    def rank(self, X: TableLike) -> Ranking:
        """Fit every row of `X`, and return a model that flags its top-scoring rows.

        `detect` is `rank(X).annotate(X)`. This requires a `detector` that has `left_out_scores`.

        Parameters
        ----------
        X : frame, array or list of mappings
            The table to fit and rank.

        Returns
        -------
        ranking : Ranking
            Flags the top `false_alarm_rate` fraction of `X`. It uses leave-one-out scores, so it is
            valid only for this table.
        """
        model, _, dataset = self._fit_for_ranking(X)
        scores = model.compute_out_of_sample_scores(dataset)
        return Ranking(self._build_ranking_model(model, scores, dataset.count_normal_rows()))

    def _annotate_ranked(self, X: TableLike) -> NativeFrame:
        """Compute `rank(X).annotate(X)`, scoring an in-memory table only once."""
        device = self._get_shared_parameter("device")
        if is_dask(X) or isinstance(X, PartitionedDataset):
            return self.rank(X).annotate(X, device)
        model, _, dataset = self._fit_for_ranking(X)
        batches = dataset.reduce(lambda batch: [batch], add)
        batch_scores = [to_host(model.compute_loo_scores(batch)) for batch in batches]
        all_scores = np.concatenate(batch_scores)
        valid_scores = build_array_dataset(all_scores[~np.isnan(all_scores), None], ColumnInfo(1))
        model = self._build_ranking_model(model, valid_scores, len(all_scores))
        row_results = [
            compute_row_results(batch, model, scores)
            for batch, scores in zip(batches, batch_scores, strict=True)
        ]
        return append_row_results(model, X, np.concatenate(row_results))

    def _build_ranking_model(
        self, model: Model, scores: PartitionedDataset[MatrixPartition], n_rows: int
    ) -> Model:
        """Return an in-sample `model` that flags the top fraction of its training `scores`."""
        fraction = self._get_shared_parameter("false_alarm_rate")
        calibration = Calibration.from_top_fraction(scores, fraction, n_rows)
        return replace(model, calibration=calibration, in_sample=True)

    def _fit_for_ranking(self, X: TableLike) -> TableFitResult:
        self._check_before_fit()
        inner = self._build_inner_detector()
        if not hasattr(inner, "left_out_scores"):
            raise ValueError(
                f"detector must have left_out_scores, got {type(inner).__name__}: a detector "
                "cannot rank one table without leave-one-out scores of its training rows. "
                "Use another detector, or fit this one on normal rows and score other rows."
            )
        # The warning is about the training threshold, which ranking replaces.
        with warnings.catch_warnings(action="ignore", category=TooFewRowsWarning):
            return self._fit_table(X, None, all_normal=True)

    @_available_if_inner_has("log_density")
    def log_density(self, X: TableLike) -> Array:
        """Compute the natural logarithm of the density at each encoded row.

        Available only if `detector` has `log_density`.

        Parameters
        ----------
        X : frame, array, mapping or list of mappings
            The rows to score.

        Returns
        -------
        log_density : array of shape (n_rows,)
            Equal to `-decision_function(X)`.
        """
        return self._map_rows(X, Model.compute_negated_scores)

    @_available_if_inner_has("partial_fit")
    def partial_fit(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Update the fit with more rows, keeping the column plan and levels of the first fit.

        Available only if `detector` has `partial_fit`. It requires `by=None`.

        Parameters
        ----------
        X : frame, array or list of mappings
            The additional training rows.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used for fitting.

        Returns
        -------
        self : TableDetector
            The updated detector.
        """
        if self.by is not None:
            raise ValueError(
                f"partial_fit requires by=None, got by={self.by!r}. Call fit on all the rows."
            )
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        model = self.model_
        outer_scorer = self._scorer
        dataset = self._open_dataset(X, y)
        inner = self.detector_.partial_fit(
            dataset.convert_partitions(partial(impute_batch_features, model), self._schema.features)
        )
        scorer = replace(outer_scorer.feature_scorer, scorer=inner.model_.scorer)
        scorer, calibration = update_keyed_scorer(model, scorer, inner.model_.calibration, dataset)
        unseen_floor = (
            outer_scorer.unseen_floor + calibration.threshold - model.calibration.threshold
        )
        scorer = replace(outer_scorer, scorer=scorer, unseen_floor=unseen_floor)
        return self._set_model(
            replace(model, scorer=scorer, calibration=calibration), inner._training_state
        )

    def tune_threshold(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Set `threshold_` to the value that maximizes F1 on labelled rows, by exhaustive search.

        Parameters
        ----------
        X : frame, array or list of mappings
            The validation rows. If it is a file with a label column, the model records that column.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Omit it only if `X` is a file that
            `read_table` opened with a label column.

        Returns
        -------
        self : TableDetector
            The detector, with the new threshold.
        """
        super().tune_threshold(X, y)
        if (
            isinstance(X, PartitionedDataset)
            and isinstance(header := X.columns, TableHeader)
            and header.label
        ):
            schema = replace(self._schema, label=header.label, anomaly_label=header.anomaly_label)
            self._model = replace(self.model_, schema=schema)
        return self

    def annotate(self, X: TableLike) -> NativeFrame:
        """Score a table and append the result columns.

        Parameters
        ----------
        X : frame, array, mapping or list of mappings
            The rows to score.

        Returns
        -------
        frame
            `X` with the columns `anomaly_score`, `is_anomaly`, `anomaly_status`,
            `anomaly_top_feature` and, after `calibrate`, `anomaly_p_value`. It has the type of
            `X`, and is lazy for Dask input. An array gives a pandas frame, with only those
            columns if the array is on a GPU.
        """
        return annotate_frame(self.model_, X, self._get_shared_parameter("device"))

    def reasons(self, X: TableLike) -> list[str] | Array:
        """Describe each row's most anomalous values, with what the rest of the row predicts.

        Parameters
        ----------
        X : frame, array, mapping or list of mappings
            The rows to explain.

        Returns
        -------
        reasons : list of str of length n_rows
            Up to three reasons per row, joined by "; ", or an empty string. For Dask input, a lazy
            array of these.
        """
        return compute_reasons(self.model_, X, self._get_shared_parameter("device"))

    @property
    def _schema(self) -> TableSchema:
        return get_schema(self.model_)

    @property
    def plan_(self) -> ColumnPlan:
        """The `role` of each column, and `why` it has that role."""
        return self._schema.plan

    @property
    def columns_(self) -> list[str]:
        """The columns in use, which are the columns of `explain`."""
        return list(self._schema.names)

    @property
    def confirmed_(self) -> np.ndarray:
        """The row indices of the confirmed cases that the model stores."""
        return get_confirmed_indices(self._scorer)

    @property
    def detector_(self) -> Any:
        """The fitted inner detector, whose input is the matrix of encoded features."""
        feature_scorer = self._scorer.feature_scorer
        scorer = feature_scorer.members[0]
        calibration = self.model_.calibration
        guidance = find_guidance(self._scorer)
        if isinstance(feature_scorer, GroupedScorer):
            calibration = Calibration(
                threshold=float(feature_scorer.thresholds[0]), flag_rate=calibration.flag_rate
            )
        elif guidance is not None and self._scorer.n_evidence:
            # The guidance uses inputs that the feature matrix lacks, so it is omitted.
            keyed = find_scorer(self._scorer, KeyedScorer)
            assert keyed is not None
            threshold = keyed.thresholds[0]
            calibration = Calibration(threshold=threshold, flag_rate=calibration.flag_rate)
        elif guidance is not None:
            scorer = GuidedScorer(scorer=scorer, guidance=guidance)
        schema = MatrixSchema(n_columns=scorer.n_columns, names=None)
        model = Model(schema=schema, scorer=scorer, calibration=calibration)
        return self._build_inner_detector()._set_model(model, self._training_state)

    def __getattr__(self, name: str) -> Any:
        """Delegate fitted attributes, whose names end in "_", to the inner detector."""
        is_fitted_attribute = (
            name.endswith("_") and not name.startswith("_") and "_model" in vars(self)
        )
        if not is_fitted_attribute or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self.detector_, name)

    def _check_loaded_model(self) -> None:
        if not isinstance(self._scorer, TableScorer):
            raise ValueError(f"scorer must be a TableScorer, got {type(self._scorer).__name__}")
        inner = self.detector_
        if self._training_state is not None or not isinstance(
            self._scorer.feature_scorer, GroupedScorer
        ):
            inner._check_loaded_model()


def detect(
    frame: TableLike,
    share: float = 0.01,
    *,
    columns: ColumnSelection = None,
    exclude: ColumnSelection = None,
    missing: object = None,
    by: ColumnSelection = None,
    device: str = "auto",
    random_state: int | None = 0,
) -> NativeFrame:
    """Rank the rows of one unlabelled table, and flag the top `share` of them.

    A log is scored in time order, as by `Monitor.rank`. To score its rows independently, exclude
    its time column.

    Parameters
    ----------
    frame : frame, array or list of mappings
        The table to rank.
    share : float in (0, 1), default=0.01
        The fraction of rows to flag. It is a setting, not an estimate of the contamination.
    columns : list of column names, optional
        Use exactly these columns, and skip none of them. The columns of an array are given by
        their zero-based indices.
    exclude : list of column names, optional
        Skip these columns.
    missing : value or list of values, optional
        Additional values that mark missing data. A sentinel such as -999 is detected automatically
        if it recurs and is far from the other values.
    by : column name or list of column names, optional
        Score each row relative to its group. A small group is shrunk towards the pooled model of
        all rows, and an unseen group uses the pooled model.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Seeds all sampling.

    Returns
    -------
    frame
        The input with the columns `anomaly_score`, `is_anomaly`, `anomaly_status` and
        `anomaly_top_feature`. It has the type of the input, and is lazy for Dask input. An array
        gives a pandas frame.
    """
    check_number("share", share, 0, 1)
    options: dict[str, Any] = {"columns": columns, "exclude": exclude, "missing": missing, "by": by}
    monitor = detectors.Monitor(**options, false_alarm_rate=share, device=device)
    if get_column_names(frame) is not None and (ranking := monitor.rank_if_log(frame)):
        return ranking.annotate(frame, device)
    ranker = detectors.SubsampleDetector(
        false_alarm_rate=share, device=device, random_state=random_state
    )
    return TableDetector(ranker, **options)._annotate_ranked(frame)

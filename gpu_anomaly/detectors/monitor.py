"""Anomaly detection in time-ordered logs, with flagged rows grouped into incidents."""

import os
import warnings
from copy import copy
from dataclasses import replace
from datetime import timedelta
from typing import Self

import numpy as np
import pyarrow as pa

from gpu_anomaly.calibration.thresholds import Calibration
from gpu_anomaly.detectors.base import Detector
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset, build_array_dataset
from gpu_anomaly.inference.schema import ColumnOptions
from gpu_anomaly.monitoring.fitting import fit_log_model, update_log_model
from gpu_anomaly.monitoring.incident_table import build_incident_table, group_flagged_rows
from gpu_anomaly.monitoring.inference import infer_log_schema, is_time_series
from gpu_anomaly.monitoring.replay import replay_log
from gpu_anomaly.monitoring.schema import LogSchema, copy_time_index_to_column
from gpu_anomaly.monitoring.time_inference import TimeColumnInference
from gpu_anomaly.monitoring.watcher import Watcher
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import to_table_model
from gpu_anomaly.preprocessing.datetime_parsing import check_time_zone, parse_period
from gpu_anomaly.preprocessing.frames import ArrowBatch
from gpu_anomaly.preprocessing.inputs import open_input_table
from gpu_anomaly.preprocessing.table_schema import ColumnPlan
from gpu_anomaly.results.annotation import Ranking, annotate_frame, compute_row_results
from gpu_anomaly.utils.typing import Array, ColumnSelection, LabelsLike, NativeFrame, TableLike
from gpu_anomaly.utils.validation import get_column_names, is_pandas_like, to_narwhals_frame
from gpu_anomaly.utils.warnings import TooFewRowsWarning, warn


class Monitor(Detector):
    """Fit a healthy period of a log, and report the time, entity and sensors of each anomaly.

    It detects spikes, level shifts, violated correlations between sensors, frozen sensors and
    unseen states. A score depends only on its row and on earlier rows. Results are in the row
    order of the input.

    Parameters
    ----------
    time : "auto", column name, pair of column names or None, default="auto"
        The timestamp column, or a date column and a time-of-day column. "auto" also accepts a
        pandas datetime index. Without a time column, the rows are assumed to be in time order.
    columns, exclude, missing
        As for `TableDetector`.
    by : column name or list of column names, optional
        The columns that identify an entity, such as a machine. Each entity gets its own model. By
        default, the columns within whose groups time increases, if there are any. Exclude them to
        fit one model to all entities.
    day_first : bool, optional
        Whether 03/04/2024 is in April. It is needed only if the dates are ambiguous.
    time_zone : str, optional
        The zone whose local time the seasonal cycles follow, such as "Europe/Berlin". Timestamps
        without a UTC offset are then read as UTC.
    period : "auto", number of rows, duration or None, default="auto"
        The length of a cycle, such as 100 or "250min", for data that is too short or too noisy to
        estimate it. Calendar cycles are detected as well. None disables both seasonality and the
        detection of anomalous subsequences.
    false_alarm_rate : float in (0, 1), default=0.01
        The fraction of normal rows that `fit` and `calibrate` aim to flag.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device to compute on.
    random_state : int or None, default=0
        Has no effect, because the fit is deterministic.

    Attributes
    ----------
    plan_ : mapping
        The `role` of each column, and `why` it has that role. It prints as a table.
    columns_ : list of str
        The sensors and states in use, which are the columns of `explain`.
    threshold_ : float
        Rows that score above this are anomalies.
    threshold_source_ : {"training", "f1", "calibration"}
        Whether `fit`, `tune_threshold` or `calibrate` set the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> log = np.random.default_rng(0).normal(size=(3000, 4))
    >>> log[2500:2600, 2] += 3
    >>> Monitor().fit(log[:2000]).incidents(log[2000:])["columns"].tolist()
    [['column_3']]
    """

    ALLOWS_MISSING_VALUES = True

    def __init__(
        self,
        *,
        time: ColumnSelection = "auto",
        columns: ColumnSelection = None,
        exclude: ColumnSelection = None,
        missing: object = None,
        by: ColumnSelection = None,
        day_first: bool | None = None,
        time_zone: str | None = None,
        period: str | float | timedelta | None = "auto",
        false_alarm_rate: float = 0.01,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.time = time
        self.columns = columns
        self.exclude = exclude
        self.missing = missing
        self.by = by
        self.day_first = day_first
        self.time_zone = time_zone
        self.period = period
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.day_first not in (None, True, False):
            raise ValueError(f"day_first must be True, False or None, got {self.day_first!r}.")
        if self.time_zone is not None:
            check_time_zone(self.time_zone)
        parse_period(self.period)

    def _to_spec(self) -> tuple[str, dict[str, object]]:
        """Return the class name and parameters to save, with a duration `period` as a string."""
        name, parameters = super()._to_spec()
        period = parse_period(self.period)
        if period and period.seconds and not isinstance(self.period, str):
            parameters["period"] = f"{period.seconds:f}s"
        return name, parameters

    def _infer_time_columns(
        self, X: TableLike, y: LabelsLike = None, head_only: bool = False
    ) -> TimeColumnInference:
        """Open `X` for time inference. Unless `head_only`, cache it for several passes."""
        options = ColumnOptions(self.columns, self.exclude, self.missing, self.by)
        dataset = open_input_table(copy_time_index_to_column(X), y, self.device)
        if not head_only:
            dataset = dataset.prepare_for_fit(many_passes=True)
        return TimeColumnInference(dataset, options, self.time, self.day_first)

    def _fit(self, X: TableLike, y: LabelsLike) -> PartitionedDataset[ArrowBatch]:
        return self._fit_log(X, y, recurring_is_normal=True)

    def _fit_log(
        self, X: TableLike, y: LabelsLike, recurring_is_normal: bool
    ) -> PartitionedDataset[ArrowBatch]:
        """Fit `X`. With `recurring_is_normal`, brief events that recur in it count as normal."""
        inference = self._infer_time_columns(X, y)
        schema = infer_log_schema(inference, self.time_zone)
        period = parse_period(self.period)
        self._set_model(
            fit_log_model(
                inference.dataset, schema, self.false_alarm_rate, period, recurring_is_normal
            )
        )
        return inference.dataset

    def partial_fit(self, X: TableLike, y: LabelsLike = None) -> Self:
        """Update the model with a later healthy period, including its new entities and states.

        The columns do not change. If an entity's baseline has shifted, the new period becomes its
        baseline. An entity keeps its seasonal cycles, unless the new period is longer than all
        earlier ones or the cycles no longer fit. Any calibration is discarded.

        Parameters
        ----------
        X : frame, array or list of mappings
            The later period of the log.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used for fitting.

        Returns
        -------
        self : Monitor
            The updated monitor.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        self._check_parameters()
        self._model = update_log_model(self.model_, X, y, parse_period(self.period))
        return self

    def rank(self, X: TableLike, y: LabelsLike = None) -> Ranking:
        """Fit a log that may contain faults, and return a model that flags its top-scoring rows.

        An event is treated as normal only if it recurs on a schedule. `detect` annotates a log with
        this model.

        Parameters
        ----------
        X : frame, array or list of mappings
            The log to fit and rank.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used for fitting.

        Returns
        -------
        ranking : Ranking
            Its threshold flags the top `false_alarm_rate` fraction of the normal rows of `X`.
        """
        self._check_before_fit()
        # The warning is about the training threshold, which ranking replaces.
        with warnings.catch_warnings(action="ignore", category=TooFewRowsWarning):
            self._fit_log(X, y, recurring_is_normal=False)
        scores, anomaly_mask = self._collect_scores_and_labels(X, y)
        normal_scores = scores[~(np.isnan(scores) | anomaly_mask), None]
        calibration = Calibration.from_top_fraction(
            build_array_dataset(normal_scores, ColumnInfo(1)),
            self.false_alarm_rate,
            len(normal_scores),
        )
        return Ranking(replace(self.model_, calibration=calibration))

    def rank_if_log(self, X: TableLike) -> Ranking | None:
        """Call `rank` if `suits` accepts a table. This is how `detect` routes its input.

        Parameters
        ----------
        X : frame, array or list of mappings
            The table to test and rank.

        Returns
        -------
        ranking : Ranking or None
            None if the rows must be scored independently: either `X` is not a log, or it cannot be
            fitted as one, in which case a warning gives the reason.
        """
        if not self.suits(X):
            return None
        try:
            return self.rank(X)
        except ValueError as error:
            warn(f"The rows of this log are scored independently, not in time order. {error}")
            return None

    def fit_predict(self, X: TableLike, y: LabelsLike = None) -> Array:
        """Fit a log, and flag the top `false_alarm_rate` fraction of its rows, as `rank` does.

        Parameters
        ----------
        X : frame, array or list of mappings
            The log to fit and label.
        y : array-like of shape (n_rows,), optional
            Booleans or 0/1, with 1 for an anomaly. Only the normal rows are used for fitting.

        Returns
        -------
        labels : int8 array of shape (n_rows,)
            1 for an anomaly.
        """
        ranking_model = self.rank(X, y).model_
        return copy(self)._set_model(ranking_model).predict(X)

    def suits(self, X: TableLike) -> bool:
        """Test whether a table is a log. The monitor does not need to be fitted.

        Parameters
        ----------
        X : frame, array or list of mappings
            The table to test.

        Returns
        -------
        bool
            True if `X` has a time column and its rows depend on earlier rows.
        """
        return is_time_series(self._infer_time_columns(X, head_only=True))

    def annotate(self, X: TableLike) -> NativeFrame:
        """Score a log and append the result columns.

        Parameters
        ----------
        X : frame, array or list of mappings
            The log to score.

        Returns
        -------
        frame
            `X` with the columns `anomaly_score`, `is_anomaly`, `anomaly_status`,
            `anomaly_top_feature` and, after `calibrate`, `anomaly_p_value`. It has the type of
            `X`, and is lazy for Dask input. An array gives a pandas frame, with only those
            columns if the array is on a GPU.
        """
        return annotate_frame(self.model_, X, self.device)

    def incidents(self, X: TableLike) -> NativeFrame:
        """Score a log and group its flagged rows into incidents.

        Parameters
        ----------
        X : frame, array or list of mappings
            The log to score.

        Returns
        -------
        frame
            One row per incident, in order of start time. The columns are `start`, `end`, `rows`
            (the flagged row count), `peak_score`, `columns` (a list, the most anomalous first), the
            entity, `id`, `kind`, `priority`, `opened` and `status`. It has the type of `X`, but is
            a pandas frame for array, cuDF or Dask input.
        """
        schema, dataset = self._schema.open_raw_dataset(X, None, self.device, type(self).__name__)
        model = replace(self.model_, schema=schema)
        return _convert_incident_table(X, build_incident_table(replay_log(model, dataset)))

    def group_flags(self, X: TableLike, model: Detector | Model) -> NativeFrame:
        """Group the rows that another model flags into incidents.

        This monitor does not need to be fitted. Its parameters select the time and entity columns.

        Parameters
        ----------
        X : frame, array or list of mappings
            The log to score.
        model : Detector or Model
            The fitted model that flags the rows.

        Returns
        -------
        frame
            One row per run of flagged rows, as for `incidents`.
        """
        table = group_flagged_rows(
            self._infer_time_columns(X), to_table_model(model), compute_row_results
        )
        return _convert_incident_table(X, table)

    def watch(self, state: str | os.PathLike[str] | None = None) -> Watcher:
        """Create a watcher, which scores rows as they arrive and reports incidents.

        Parameters
        ----------
        state : str or path-like, optional
            A checkpoint file. The watcher resumes from it, and saves to it at each update.

        Returns
        -------
        watcher : Watcher
            Pass each new row, or batch of rows, to its `update` method.
        """
        return Watcher(self.model_, state)

    @property
    def _schema(self) -> LogSchema:
        if not isinstance(schema := self.model_.schema, LogSchema):
            raise ValueError(f"schema must be a LogSchema, got {type(schema).__name__}")
        return schema

    @property
    def plan_(self) -> ColumnPlan:
        """The `role` of each column, and `why` it has that role."""
        return self._schema.plan

    @property
    def columns_(self) -> list[str]:
        """The sensors and states in use, which are the columns of `explain`."""
        return [column.name for column in self._schema.sensors]

    def _check_loaded_model(self) -> None:
        self._check_parameters()
        self._schema.check_consistency()


def _convert_incident_table(X: TableLike, table: pa.Table) -> NativeFrame:
    """Convert an Arrow `table` of incidents to the frame type that corresponds to `X`."""
    import narwhals as nw

    if isinstance(X, PartitionedDataset):
        return table
    if is_pandas_like(X) or get_column_names(X) is None:
        return table.to_pandas().assign(columns=lambda frame: frame["columns"].map(list))
    return nw.from_arrow(table, backend=to_narwhals_frame(X).implementation).to_native()

"""Bounded-memory statistics of a scored table, for the printed summary and the HTML report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_anomaly.calibration.drift import (
    describe_shifted_columns,
    format_drift_message,
    is_flag_rate_excessive,
)
from gpu_anomaly.calibration.metrics import measure
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.monitoring.incident_table import build_incident_table, compute_incident_metrics
from gpu_anomaly.monitoring.replay import ReplayResult
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.pipeline.table_model import get_schema, match_model_to_table, to_table_model
from gpu_anomaly.preprocessing.columns import NumericColumn
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch
from gpu_anomaly.preprocessing.frames import ArrowBatch, RawBatch, TableHeader, get_header
from gpu_anomaly.preprocessing.inputs import InputTable
from gpu_anomaly.preprocessing.table_schema import TableSchema
from gpu_anomaly.results.annotation import (
    ROW_STATUSES,
    STATUS_MISSING,
    STATUS_PARTIAL,
    compute_row_results,
)
from gpu_anomaly.results.context_columns import ContextColumns, FlagDistribution
from gpu_anomaly.results.explanation import compute_batch_reasons
from gpu_anomaly.results.strategy import select_result_strategy
from gpu_anomaly.stats.sampling import ReservoirSample
from gpu_anomaly.utils.devices import to_host
from gpu_anomaly.utils.typing import LabelsLike, TableLike

if TYPE_CHECKING:
    from gpu_anomaly.detectors.base import Detector

_MAX_TOP_ROWS = 25
_PEAK_BIN_COUNT = 2000
_SUMMARY_SAMPLE_VALUES = 2**21
_SUMMARY_SAMPLE_ROW_BOUNDS = (200, 20_000)  # for any number of columns
POSITION_COLUMN, SCORE_COLUMN, TIME_COLUMN, NOVEL_COLUMN, FIRST_FEATURE_COLUMN = range(5)
"""Column indices in the arrays of a `SummaryAggregate`. The features start at the last."""


class TopRow(NamedTuple):
    """One of the highest-scoring rows, with its explanation."""

    position: int | str
    score: float
    flagged: bool
    reasons: list[str]


@dataclass(frozen=True)
class SummaryAggregate:
    """Mergeable statistics of one or more scored partitions.

    A row of `sample` or `top_rows` holds a position, a score, a time, the index of a column with
    an unseen value, and the numeric features.
    """

    status_counts: np.ndarray
    top_feature_counts: np.ndarray
    """For each used column, the number of flagged rows in which it is the top contributor."""
    missing_counts: np.ndarray
    """For each used numeric column, the number of missing values."""
    sample: ReservoirSample
    peaks: np.ndarray
    """Shape (n_bins, 3): the position, score and time of the top row in each bin of positions."""
    top_rows: list[tuple[np.ndarray, ArrowBatch, int]]
    """The highest-scoring rows, each with a batch that holds its raw values and its index there."""
    labelled_scores: list[tuple[np.ndarray, np.ndarray]]
    """The labels and scores of each labelled partition."""
    flag_distribution: FlagDistribution

    @classmethod
    def from_partition(
        cls,
        model: Model,
        batch: RawBatch,
        encoded: EncodedBatch,
        row_results: np.ndarray,
        context_columns: ContextColumns,
    ) -> "SummaryAggregate":
        """Summarise one partition, from its raw values, its encoding and its scoring results."""
        schema = get_schema(model)
        scores = np.ascontiguousarray(row_results["score"])
        scored_rows = np.flatnonzero(~np.isnan(scores))
        flagged_rows = np.flatnonzero(row_results["top_feature"] >= 0)

        def build_points(rows: np.ndarray) -> np.ndarray:
            seconds = context_columns.parse_seconds(batch, rows)
            return np.column_stack([batch.positions[rows], scores[rows], seconds])

        def build_rows(indices: np.ndarray | slice = slice(None)) -> np.ndarray:
            rows = scored_rows[indices]
            subset = encoded.take(rows).to_host()
            novel_columns = (
                np.full(len(rows), NO_CODE)
                if subset.unseen_column is None
                else subset.unseen_column
            )
            return np.column_stack([build_points(rows), novel_columns, subset.numbers])

        min_rows, max_rows = _SUMMARY_SAMPLE_ROW_BOUNDS
        row_width = FIRST_FEATURE_COLUMN + encoded.numbers.shape[1]
        sample_size = int(np.clip(_SUMMARY_SAMPLE_VALUES // row_width, min_rows, max_rows))
        # Few rows of a late partition survive the merges, so draw only those, with a wide margin.
        fraction = len(scores) / max((batch.start or 0) + len(scores), 1)
        n_drawn = min(sample_size, int(2 * fraction * sample_size) + min_rows)
        drawn = ReservoirSample.draw_rows(len(scored_rows), build_rows, n_drawn, [batch.index or 0])
        top_indices = _find_top_row_indices(scores[scored_rows])
        column_names = dict.fromkeys((*schema.names, *context_columns.names))
        top_batch = batch.take(scored_rows[top_indices], *column_names)
        peak_indices = _find_bin_peaks(batch.positions[scored_rows], scores[scored_rows])
        labels = batch.anomaly_mask
        return cls(
            np.bincount(row_results["status"], minlength=len(ROW_STATUSES)),
            np.bincount(row_results["top_feature"][flagged_rows], minlength=schema.n_columns),
            _count_missing_numbers(schema, encoded),
            ReservoirSample(sample_size, drawn.keys, drawn.rows),
            build_points(scored_rows[peak_indices]),
            [(row, top_batch, index) for index, row in enumerate(build_rows(top_indices))],
            [] if labels is None else [(labels[scored_rows], scores[scored_rows])],
            FlagDistribution.from_batch(context_columns, batch, flagged_rows, schema.missing),
        )

    def merge(self, other: "SummaryAggregate") -> "SummaryAggregate":
        peaks = np.vstack([self.peaks, other.peaks])
        return SummaryAggregate(
            self.status_counts + other.status_counts,
            self.top_feature_counts + other.top_feature_counts,
            self.missing_counts + other.missing_counts,
            self.sample.merge(other.sample),
            peaks[_find_bin_peaks(peaks[:, POSITION_COLUMN], peaks[:, SCORE_COLUMN])],
            sorted(self.top_rows + other.top_rows, key=lambda entry: -entry[0][SCORE_COLUMN])[
                :_MAX_TOP_ROWS
            ],
            self.labelled_scores + other.labelled_scores,
            self.flag_distribution.merge(other.flag_distribution),
        )


def _count_missing_numbers(schema: TableSchema, encoded: EncodedBatch) -> np.ndarray:
    counts = np.zeros(schema.n_columns, int)
    if encoded.missing_counts is not None:
        incomplete = encoded.take(np.flatnonzero(to_host(encoded.missing_counts)))
        device = incomplete.device
        with device.activate():
            is_missing = device.xp.isnan(incomplete.numbers)
            feature_counts = to_host(device.xp.count_nonzero(is_missing, axis=0))
        for column_index in schema.get_columns_of_type(NumericColumn):
            counts[column_index] = feature_counts[schema.input_slices[column_index].start]
    return counts


def _find_top_row_indices(scores: np.ndarray) -> np.ndarray:
    """Return the indices of the `_MAX_TOP_ROWS` highest scores, descending. Ties keep row order."""
    min_score = -np.inf
    if len(scores) > _MAX_TOP_ROWS:
        min_score = np.partition(scores, -_MAX_TOP_ROWS)[-_MAX_TOP_ROWS]
    indices = np.flatnonzero(scores >= min_score)
    return indices[np.argsort(-scores[indices], kind="stable")[:_MAX_TOP_ROWS]]


def _find_bin_peaks(positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the index of the top score in each of about `_PEAK_BIN_COUNT` bins of `positions`."""
    if len(positions) <= _PEAK_BIN_COUNT:
        return np.arange(len(positions))
    bins = positions.astype(np.int64) >> (int(positions[-1]) // _PEAK_BIN_COUNT).bit_length()
    starts = np.flatnonzero(np.diff(bins, prepend=-1))
    bin_maxima = np.repeat(np.maximum.reduceat(scores, starts), np.diff(starts, append=len(bins)))
    indices = np.flatnonzero(scores == bin_maxima)
    return indices[np.diff(bins[indices], prepend=-1) != 0]


def get_context_columns(model: Model, header: TableHeader) -> ContextColumns:
    """Return the id, key and time columns to show beside the highest-scoring rows."""
    if not select_result_strategy(model).LISTS_TOP_ROWS:
        return ContextColumns()
    return ContextColumns.from_schema(get_schema(model), set(header.names))


@dataclass(frozen=True)
class ScoringSummary:
    """The counts, top rows, incidents and metrics of a scored table."""

    model: Model
    header: TableHeader
    aggregate: SummaryAggregate
    notes: tuple[str, ...] = ()
    """Messages about input that the reader skipped, or treated as missing."""
    format_position: Callable[[int], int | str] = int
    """Formats a row position, with its file if the table has several files."""
    dataset: PartitionedDataset[Any] | None = None
    """The scored table, from which the incidents of a log are computed and plotted."""

    @classmethod
    def from_table(
        cls, model: "Detector | Model", X: TableLike, y: LabelsLike = None, device: str = "auto"
    ) -> "ScoringSummary":
        """Score `X` and summarise the results, with metrics if the labels `y` are given."""
        model, dataset = match_model_to_table(to_table_model(model), X, y, device)
        schema = get_schema(model)
        context_columns = get_context_columns(model, get_header(dataset))
        if context_columns.names:  # reopen, since scoring reads only the model's columns
            column_names = {*schema.names, *context_columns.names}
            dataset = InputTable(X).to_dataset(y, device, column_names, schema.MAX_PARTITION_CELLS)
        dataset = dataset.with_row_offsets()
        model = model.prepare_scoring(schema.encode_dataset(dataset))
        summarize = partial(_score_and_summarize, model, device, context_columns)
        aggregate = dataset.reduce(summarize, SummaryAggregate.merge)
        return cls(model, get_header(dataset), aggregate, dataset=dataset)

    @property
    def schema(self) -> TableSchema:
        return get_schema(self.model)

    @property
    def n_rows(self) -> int:
        return int(self.aggregate.status_counts.sum())

    @property
    def n_partial(self) -> int:
        return int(self.aggregate.status_counts[STATUS_PARTIAL])

    @property
    def n_scored(self) -> int:
        return self.n_rows - int(self.aggregate.status_counts[STATUS_MISSING])

    @property
    def n_flagged(self) -> int:
        return int(self.aggregate.top_feature_counts.sum())

    @property
    def threshold(self) -> float:
        return self.model.calibration.threshold

    @cached_property
    def replay_result(self) -> ReplayResult | None:
        """The replay of a monitor's log, which takes another pass. None for other models."""
        if self.dataset is None:
            return None
        return select_result_strategy(self.model).find_incidents(self.dataset)

    @cached_property
    def incidents(self) -> pa.Table | None:
        """The table that `Monitor.incidents` returns. None for other models."""
        return None if self.replay_result is None else build_incident_table(self.replay_result)

    def get_top_rows(self, count: int = _MAX_TOP_ROWS) -> list[TopRow]:
        """Return up to `count` of the highest-scoring rows, with their reasons."""
        if not select_result_strategy(self.model).LISTS_TOP_ROWS:
            return []
        return [
            TopRow(
                self.format_position(int(row[POSITION_COLUMN])),
                row[SCORE_COLUMN],
                row[SCORE_COLUMN] > self.threshold,
                texts,
            )
            for row, batch, index in self.aggregate.top_rows[:count]
            for texts in compute_batch_reasons(self.model, batch.take(np.array([index])))
        ]

    @property
    def context_columns(self) -> ContextColumns:
        return self.aggregate.flag_distribution.context_columns

    def format_top_row_context(self) -> list[list[str]]:
        """Return the formatted ids, keys and times of each of the highest-scoring rows."""
        return [
            self.context_columns.format_row(batch, index)
            for _, batch, index in self.aggregate.top_rows
        ]

    def count_flags_by_column(self) -> list[tuple[str, int]]:
        """Return (name, count) for each top contributor to flagged rows, by descending count."""
        counts = self.aggregate.top_feature_counts
        order = np.argsort(-counts, kind="stable")
        return [(self.schema.names[index], int(counts[index])) for index in order if counts[index]]

    @cached_property
    def labels_and_scores(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The labels and scores of the scored rows, or None if there are none."""
        if not self.aggregate.labelled_scores or not self.n_scored:
            return None
        labels, scores = map(np.concatenate, zip(*self.aggregate.labelled_scores, strict=True))
        return labels, scores

    @cached_property
    def metrics(self) -> dict[str, float] | None:
        """The result of `measure`, plus incident-level metrics for a log. None without labels."""
        if self.labels_and_scores is None:
            return None
        metrics = measure(*self.labels_and_scores, self.threshold)
        return (
            metrics
            if self.replay_result is None
            else metrics | compute_incident_metrics(self.replay_result)
        )

    @property
    def drift(self) -> str | None:
        """A warning message if the flag rate is far above the model's rate, and otherwise None."""
        n_flagged = self.n_flagged
        n_rows = self.n_scored
        expected_rate = self.model.calibration.flag_rate
        if self.metrics is not None:  # true anomalies do not indicate drift
            n_flagged = int(self.metrics["fp"])
            n_rows = int(self.metrics["fp"] + self.metrics["tn"])
        if n_flagged < select_result_strategy(self.model).MIN_DRIFT_FLAG_RATE * n_rows:
            return None
        if self.model.in_sample or not is_flag_rate_excessive(n_flagged, n_rows, expected_rate):
            return None
        sample = self.aggregate.sample.rows
        shifts = describe_shifted_columns(
            self.schema,
            sample[:, FIRST_FEATURE_COLUMN:],
            sample[:, NOVEL_COLUMN],
            n_flagged / n_rows,
        )
        top_columns = [name for name, _ in self.count_flags_by_column()[:3]]
        flag_rate = self.n_flagged / self.n_scored
        return format_drift_message(flag_rate, expected_rate, shifts, top_columns)


def _score_and_summarize(
    model: Model, device: str, context_columns: ContextColumns, batch: RawBatch
) -> SummaryAggregate:
    encoded = get_schema(model).encode(batch, device)
    return SummaryAggregate.from_partition(
        model, batch, encoded, compute_row_results(encoded, model), context_columns
    )

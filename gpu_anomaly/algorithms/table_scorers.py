"""Scorers of encoded tables. Each wraps another scorer, and the innermost scores matrices."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np

from gpu_anomaly.algorithms.base import MatrixScorer, Scorer, select_dtype
from gpu_anomaly.algorithms.column_blocks import build_stack
from gpu_anomaly.algorithms.scoring import score_partition
from gpu_anomaly.algorithms.stack import ScorerStack
from gpu_anomaly.execution.batching import RowCost
from gpu_anomaly.preprocessing.encoded import EncodedBatch, FeatureLayout
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array

UNSEEN_ATTRIBUTION = 100.0
"""An unseen value's attribution is this (ten sigma, squared) plus twice the row's maximum."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodedScorer(Scorer):
    """A scorer whose input is an `EncodedBatch`. `n_columns` counts the features of its layout."""

    @property
    @abstractmethod
    def n_attributions(self) -> int:
        """The number of columns that `explain` writes: by default `numbers`, and then `codes`."""

    @abstractmethod
    def compute_expected_inputs(self, rows: EncodedBatch) -> tuple[Array, Array]:
        """Return `numbers` and `codes`, with missing values imputed from the rest of each row."""

    @property
    def feature_scorer(self) -> "EncodedScorer":
        """The wrapped scorer that scores the `numbers` and `codes` of the whole table."""
        return self

    @property
    def n_evidence(self) -> int:
        return 0

    def compute_evidence(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        """Return float64 statistics of each row beyond its features, of shape (n_evidence, n_rows).

        `leave_one_out` selects the leave-one-out statistics of training rows.
        """
        return rows.device.empty((0, len(rows)), np.float64)

    def compute_labels(self, rows: EncodedBatch, out: Array, threshold: float) -> None:
        device = rows.device
        scores = device.empty(out.shape, select_dtype(self, rows.numbers))
        self.compute_scores(rows, scores)
        flags = scores > threshold
        out[...] = flags if device is CPU else device.xp.astype(flags, device.xp.int8)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScorerWrapper(EncodedScorer):
    """Base class of scorers that adjust the scores of `scorer`, and delegate the rest to it."""

    scorer: EncodedScorer

    @property
    def n_columns(self) -> int:
        return self.scorer.n_columns

    @property
    def supports_float32(self) -> bool:
        return self.scorer.supports_float32

    @property
    def feature_scorer(self) -> EncodedScorer:
        return self.scorer.feature_scorer

    @property
    def n_evidence(self) -> int:
        return self.scorer.n_evidence

    def compute_evidence(self, rows: EncodedBatch, leave_one_out: bool) -> Array:
        return self.scorer.compute_evidence(rows, leave_one_out)

    def compute_expected_inputs(self, rows: EncodedBatch) -> tuple[Array, Array]:
        return self.scorer.compute_expected_inputs(rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class _StackScorer(EncodedScorer):
    """Base class of scorers that apply one or more matrix scorers through a `ScorerStack`."""

    layout: FeatureLayout

    @property
    @abstractmethod
    def members(self) -> tuple[Scorer, ...]:
        """The matrix scorers. The first is fitted on all rows."""

    def get_member_indices(self, rows: EncodedBatch) -> Array | None:
        """Return each row's index in `members`, or None if all rows use the first."""
        return None

    def check_consistency(self) -> None:
        if not all(isinstance(member, MatrixScorer) for member in self.members):
            type_names = sorted({type(member).__name__ for member in self.members})
            raise ValueError(f"{type(self).__name__} must hold scorers, got {type_names}")
        column_counts = {member.n_columns for member in self.members}
        if column_counts != {self.n_columns}:
            raise ValueError(
                f"each scorer must have the layout's {self.n_columns} columns, "
                f"got {sorted(column_counts)}"
            )

    def check_schema(self, schema: Any) -> None:
        if not np.array_equal(schema.layout.category_indices, self.layout.category_indices):
            raise ValueError("the schema and the scorer assign features to different categories")

    @cached_property
    def stack(self) -> ScorerStack:
        return build_stack(cast(tuple[MatrixScorer, ...], self.members), self.layout)

    @property
    def n_columns(self) -> int:
        return len(self.layout.category_indices)

    @property
    def n_attributions(self) -> int:
        return self.layout.n_inputs

    @property
    def cost(self) -> RowCost:
        return self.stack.cost

    @cached_property
    def supports_float32(self) -> bool:
        return all(member.supports_float32 for member in self.members)

    @property
    def accepts_columnar(self) -> bool:
        return self.stack.accepts_columnar

    def compute_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.stack.compute_scores(rows, self.get_member_indices(rows), out)

    def compute_loo_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.stack.compute_loo_scores(rows, self.get_member_indices(rows), out)

    def explain(self, rows: EncodedBatch, out: Array) -> None:
        self.stack.explain(rows, self.get_member_indices(rows), out)

    def compute_expected_inputs(self, rows: EncodedBatch) -> tuple[Array, Array]:
        return self.stack.compute_expected_inputs(rows, self.get_member_indices(rows))


@dataclass(frozen=True, eq=False, kw_only=True)
class MissingValueScorer(_StackScorer):
    """Applies one matrix scorer to rows that may have missing values."""

    scorer: Scorer

    @property
    def members(self) -> tuple[Scorer, ...]:
        return (self.scorer,)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedScorer(_StackScorer):
    """Scores a row with its group's scorer, minus that scorer's threshold, so 0 is the boundary."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "scorer_indices": ("int64", ("g",)),
        "thresholds": ("float64", ("s",)),
    }

    scorers: tuple[Scorer, ...]
    scorer_indices: np.ndarray
    """Each group's index in `scorers`. The last entry is for unseen groups."""
    thresholds: np.ndarray

    def check_consistency(self) -> None:
        super().check_consistency()
        n_scorers = len(self.scorers)
        if not (
            len(self.scorer_indices)
            and 0 <= self.scorer_indices.min() <= self.scorer_indices.max() < n_scorers
        ):
            raise ValueError(
                f"scorer_indices must be non-empty and in [0, {n_scorers}), got "
                f"{self.scorer_indices}"
            )
        if len(self.thresholds) != n_scorers:
            raise ValueError(f"thresholds must have length {n_scorers}, got {len(self.thresholds)}")

    @property
    def members(self) -> tuple[Scorer, ...]:
        return self.scorers

    def get_member_indices(self, rows: EncodedBatch) -> Array:
        return self.look_up_by_group(rows, "scorer_indices", self.scorer_indices, np.int32)

    def compute_scores(self, rows: EncodedBatch, out: Array) -> None:
        super().compute_scores(rows, out)
        self._subtract_thresholds(rows, out)

    def compute_loo_scores(self, rows: EncodedBatch, out: Array) -> None:
        super().compute_loo_scores(rows, out)
        self._subtract_thresholds(rows, out)

    def _subtract_thresholds(self, rows: EncodedBatch, out: Array) -> None:
        xp = rows.device.xp
        thresholds = self.look_up_by_group(rows, "thresholds", self._group_thresholds, np.float64)
        out[...] = xp.astype(xp.astype(out, xp.float64) - thresholds, out.dtype)

    @cached_property
    def _group_thresholds(self) -> np.ndarray:
        return self.thresholds[self.scorer_indices]

    def look_up_by_group(
        self, rows: EncodedBatch, cache_key: str, values: np.ndarray, dtype: type
    ) -> Array:
        """Index per-group `values` by each row's group. The last value is for unseen groups."""
        device = rows.device
        assert rows.group_indices is not None
        table = self.get_cached(cache_key, device, lambda: device.put(np.roll(values, 1), dtype))
        return device.xp.take(table, device.xp.minimum(rows.group_indices + 1, len(values) - 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class TableScorer(ScorerWrapper):
    """The outermost scorer of a table.

    It raises the score of a row with an unseen value, gives NaN to a row with too many missing
    values, and maps attributions to the user's columns.
    """

    ARRAYS: ClassVar[ArraySpecs] = {"attribution_ranges": ("int64", ("columns", "two"))}

    attribution_ranges: np.ndarray
    """For each used column, its start and stop among the attributions of `scorer`."""
    max_missing: int
    """The maximum number of missing values in a row that is scored."""
    unseen_floor: float = 0.0
    unseen_offset: float = 0.0
    """A row with an unseen value scores max(score, unseen_floor) + unseen_offset."""

    def check_consistency(self) -> None:
        if not isinstance(self.scorer, EncodedScorer):
            raise ValueError(f"scorer must be an EncodedScorer, got {type(self.scorer).__name__}")
        if not (
            (self.attribution_ranges >= 0) & (self.attribution_ranges <= self.scorer.n_attributions)
        ).all():
            raise ValueError(
                f"attribution_ranges must be in [0, {self.scorer.n_attributions}], "
                f"got values from {self.attribution_ranges.min()} to "
                f"{self.attribution_ranges.max()}"
            )

    def check_schema(self, schema: Any) -> None:
        schema_ranges = [[span.start, span.stop] for span in schema.input_slices]
        if schema_ranges != self.attribution_ranges.tolist():
            raise ValueError("attribution_ranges must equal the input ranges of the schema")
        self.scorer.check_schema(schema)

    @property
    def n_attributions(self) -> int:
        return len(self.attribution_ranges)

    @property
    def cost(self) -> RowCost:
        return self.scorer.cost

    @property
    def accepts_columnar(self) -> bool:
        return self.scorer.accepts_columnar

    def compute_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.scorer.compute_scores(rows, out)
        self._adjust_scores(rows, out)

    def compute_loo_scores(self, rows: EncodedBatch, out: Array) -> None:
        self.scorer.compute_loo_scores(rows, out)
        self._adjust_scores(rows, out)

    def _adjust_scores(self, rows: EncodedBatch, out: Array) -> None:
        xp = get_device(out).xp
        if rows.unseen_column is not None:
            out[...] = xp.where(
                rows.unseen_column >= 0,
                xp.maximum(out, self.unseen_floor) + self.unseen_offset,
                out,
            )
        if (is_scorable := self._compute_scorable_mask(rows)) is not None:
            out[...] = xp.where(is_scorable, out, xp.nan)

    def _compute_scorable_mask(self, rows: EncodedBatch) -> Array | None:
        """Return a mask of the rows with enough values or an unseen one, or None for all rows."""
        if rows.missing_counts is None:
            return None
        has_enough = rows.missing_counts <= self.max_missing
        return has_enough if rows.unseen_column is None else has_enough | (rows.unseen_column >= 0)

    def explain(self, rows: EncodedBatch, out: Array) -> None:
        """Write one attribution per used column.

        A vector column gets the mean over its elements. An unseen value gets the row's maximum.
        """
        device = rows.device
        xp = device.xp
        if self._has_identity_ranges:
            self.scorer.explain(rows, out)
        else:
            self._explain_by_column(rows, out)
        if rows.unseen_column is not None:
            maxima = xp.max(out, axis=1, keepdims=True)
            maxima = xp.minimum(maxima, float(xp.finfo(out.dtype).max) / 4)
            columns = xp.arange(self.n_attributions, dtype=xp.int32, device=device.xp_device)
            is_unseen = rows.unseen_column[:, None] == columns
            out[...] = xp.where(is_unseen, 2 * maxima + UNSEEN_ATTRIBUTION, out)

    @cached_property
    def _has_identity_ranges(self) -> bool:
        """Whether the used columns correspond one to one, in order, to the inner attributions."""
        return self.attribution_ranges.tolist() == [
            [i, i + 1] for i in range(self.scorer.n_attributions)
        ]

    def _explain_by_column(self, rows: EncodedBatch, out: Array) -> None:
        device = rows.device
        xp = device.xp
        attributions = device.empty(
            (len(rows), self.scorer.n_attributions), select_dtype(self, rows.numbers)
        )
        self.scorer.explain(rows, attributions)
        starts, stops = self.attribution_ranges.T
        out[...] = xp.take(attributions, device.put(np.where(stops > starts, starts, 0)), axis=1)
        if (stops == starts).any():
            out[...] = xp.where(device.put(stops > starts), out, 0.0)
        for column in np.flatnonzero(stops - starts > 1).tolist():
            start, stop = self.attribution_ranges[column].tolist()
            out[:, column] = xp.sum(attributions[:, start:stop] / (stop - start), axis=1)

    def with_unseen_offset(self, sample: EncodedBatch, threshold: float) -> "TableScorer":
        """Return a copy that scores an unseen value above nearly all rows of the host `sample`."""
        scores = score_partition(self, sample)
        scores = np.append(scores[np.isfinite(scores)], threshold)
        min_score = float(scores.min())
        # The upper limit keeps extreme outliers in the sample from determining the offset.
        upper_limit = min_score + 10 * (threshold - min_score)
        high_score = float(np.clip(np.quantile(scores, 0.999), threshold, upper_limit))
        return replace(
            self, unseen_floor=min_score, unseen_offset=2 * (high_score - min_score) or 1.0
        )

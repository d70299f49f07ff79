"""Thresholds, p-values and discoveries. A row is flagged if its score exceeds the threshold."""

import sys
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, isnan
from numbers import Real
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.stats.order_statistics import (
    compute_min_rows_for_rate,
    compute_tail_size,
    compute_training_threshold,
    find_tie_group_ends,
    offset_tied_scores,
    select_largest,
)
from gpu_anomaly.stats.outliers import MAX_OUTLIER_FRACTION
from gpu_anomaly.utils.devices import get_device, to_host
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.warnings import warn

_BOUNDARY_TIE_TOLERANCE = 1e-9

_TopScores = tuple[np.ndarray, int]
"""The largest scores of some partitions, and their total row count."""

_DEFAULT_FALSE_ALARM_RATE = 0.01
_THRESHOLD_SOURCES = ("training", "f1", "calibration")


def _compute_top_count(n_rows: int, fraction: float) -> int:
    """Return `fraction * n_rows`, rounded up and limited to `n_rows - 1`."""
    return min(ceil(round(fraction * n_rows, 9)), n_rows - 1)


def _compute_top_fraction_threshold(scores: np.ndarray, n_rows: int, fraction: float) -> float:
    """Return the threshold that flags the top `fraction` of `n_rows` scores and splits no tie.

    The count is rounded up. `scores` need only contain the `fraction * n_rows + 3` largest scores.
    """
    top_count = _compute_top_count(n_rows, fraction)
    return float(offset_tied_scores(np.sort(select_largest(scores, top_count + 2)))[-top_count - 1])


def find_best_f1_threshold(scores: np.ndarray, anomalous: np.ndarray) -> float:
    """Return the threshold that maximises F1 for the boolean labels `anomalous`.

    It is the midpoint of two adjacent distinct scores. If several are optimal, it is the highest.
    """
    n_anomalies = int(anomalous.sum())
    if n_anomalies in (0, len(anomalous)):
        raise ValueError(
            "Threshold tuning requires labels of both classes, got "
            f"{len(anomalous) - n_anomalies} normal rows and {n_anomalies} anomalies."
        )
    order = np.argsort(scores)[::-1]
    descending = scores[order].astype(np.float64)
    tie_ends = find_tie_group_ends(descending)
    half_f1 = np.cumsum(anomalous[order])[tie_ends] / (tie_ends + 1 + n_anomalies)
    best_index = tie_ends[np.argmax(half_f1)]
    upper = min(float(descending[best_index]), float(np.finfo(scores.dtype).max))
    if best_index + 1 < len(descending):
        lower = float(descending[best_index + 1])
    else:
        lower = upper - 1e-3 * max(abs(upper), 1)
    midpoint = lower / 2 + upper / 2
    return midpoint if midpoint < descending[best_index] else lower


def compute_p_values(scores: Array, calibration_scores: Array) -> Array:
    """Return conformal p-values in float64, with NaN where `scores` is NaN.

    A p-value is (1 + the number of `calibration_scores` at least as large) / (n + 1).
    `calibration_scores` has shape (n,), is float64 and must be in ascending order.
    """
    xp = get_device(scores).xp
    n = calibration_scores.shape[0]
    n_lower = xp.searchsorted(calibration_scores, xp.astype(scores, xp.float64), side="left")
    return xp.where(xp.isnan(scores), xp.nan, xp.astype(n + 1 - n_lower, xp.float64) / (n + 1))


def round_threshold_down(threshold: float, dtype: DTypeLike) -> float:
    """Round `threshold` down to `dtype`, so that the same scores of that dtype exceed it."""
    if dtype is np.float64 or np.isinf(threshold):
        return float(threshold)
    with np.errstate(over="ignore"):
        rounded = np.float32(threshold)
    return float(
        np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded
    )


def _compute_dataset_threshold(
    scores: PartitionedDataset[MatrixPartition], fraction: float, max_rows: int | None = None
) -> float:
    """Return the threshold that the top `fraction` of the normal rows exceed.

    `max_rows` is an upper bound on their number. If it is None, the rows are counted.
    """
    n_kept = int(fraction * (scores.count_normal_rows() if max_rows is None else max_rows)) + 3
    top_scores, n_rows = scores.reduce(
        partial(_get_top_scores, n_kept), partial(_merge_top_scores, n_kept)
    )
    threshold = _compute_top_fraction_threshold(top_scores, n_rows, fraction)
    n_expected = _compute_top_count(n_rows, fraction)
    n_without_tie = int(np.count_nonzero(top_scores > threshold))
    if n_without_tie >= n_expected:
        return threshold
    # Tied scores span the boundary. They are all flagged or all unflagged, whichever is closer to
    # `n_expected` as a ratio. A tie that is large enough to be a normal mode is never flagged.
    tied_score = min(float(top_scores[top_scores <= threshold].max()), sys.float_info.max)
    tie_lower_bound = tied_score - _BOUNDARY_TIE_TOLERANCE * max(abs(tied_score), 1)
    n_with_tie, next_lower = scores.reduce(
        partial(_split_scores_at, tie_lower_bound), _merge_score_splits
    )
    max_flagged = min(max(MAX_OUTLIER_FRACTION * n_rows, 2 * n_expected), n_rows / 2)
    if n_without_tie * n_with_tie > n_expected**2 or n_with_tie > max_flagged:
        return threshold
    return float(offset_tied_scores(np.array([next_lower, next_lower, tie_lower_bound]))[0])


def flag_top_fraction(scores: PartitionedDataset[MatrixPartition], fraction: float) -> Array:
    """Return int8 labels of shape (n_rows,), which are 1 for the top `fraction` of `scores`."""
    threshold = _compute_dataset_threshold(scores, fraction)
    return scores.map(partial(_flag_partition, threshold), OutputSpec(np.int8))


def _get_top_scores(n_kept: int, partition: MatrixPartition) -> _TopScores:
    scores = partition.take_normal_rows()[:, 0]
    return select_largest(scores, n_kept), len(scores)


def _merge_top_scores(n_kept: int, left: _TopScores, right: _TopScores) -> _TopScores:
    return select_largest(np.append(left[0], right[0]), n_kept), left[1] + right[1]


def _split_scores_at(bound: float, partition: MatrixPartition) -> tuple[int, float]:
    """Return the number of scores of at least `bound`, and the largest score below it."""
    scores = partition.take_normal_rows()[:, 0]
    return int(np.sum(scores >= bound)), float(scores.max(where=scores < bound, initial=-np.inf))


def _merge_score_splits(left: tuple[int, float], right: tuple[int, float]) -> tuple[int, float]:
    return left[0] + right[0], max(left[1], right[1])


def _flag_partition(threshold: float, partition: MatrixPartition) -> Array:
    return get_device(partition.rows).put(to_host(partition.rows)[:, 0] > threshold, np.int8)


def compute_entity_threshold(scores: np.ndarray, rate: float) -> float:
    """Return the raw threshold of one entity of a log, from its held-out `scores`.

    Each entity's scores are divided by this value, so all entities share a threshold of 1. The
    held-out scores include a safety margin that puts the lower bound of the result at 1. Only a
    `rate` above the default false alarm rate lowers that bound.
    """
    quantile = float(np.quantile(scores, 1 - rate, method="weibull"))
    return max(quantile, min(_DEFAULT_FALSE_ALARM_RATE / rate, 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration(FrozenState):
    """The decision threshold of a model, and the reference scores for its p-values.

    A score of NaN marks a row that could not be scored. Every method ignores such rows.

    Attributes
    ----------
    threshold : float
        A row is flagged if its score is strictly greater.
    source : {"training", "f1", "calibration"}
        How the threshold was chosen.
    flag_rate : float
        The fraction of rows that the threshold is expected to flag.
    held_out_scores : ndarray of shape (n,), float64
        Ascending scores of normal rows that were not in the training data. Empty until
        `calibrate` is called.
    """

    ARRAYS: ClassVar[ArraySpecs] = {"held_out_scores": ("float64", ("n",))}
    FINITE = False

    threshold: float
    source: str = "training"
    flag_rate: float
    held_out_scores: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def from_fit_result(cls, fit_result: FitResult, rate: float) -> Self:
        """Set the threshold that flags the fraction `rate` of the training scores."""
        scores = fit_result.scores
        if scores is None:
            return cls(threshold=0.0, flag_rate=float(rate))
        threshold = compute_training_threshold(scores, fit_result.n_rows or len(scores), rate)
        return cls(threshold=max(threshold, fit_result.min_threshold), flag_rate=float(rate))

    @classmethod
    def from_held_out_scores(cls, scores: np.ndarray, rate: float) -> Self:
        """Set the threshold that flags p-values of at most `rate`, from held-out normal rows."""
        scores = scores[~np.isnan(scores)]
        tail_count = compute_tail_size(len(scores), rate)
        if tail_count == 0:
            raise ValueError(
                f"Too few rows to calibrate: false_alarm_rate={rate:g} needs at least "
                f"{compute_min_rows_for_rate(rate)} normal rows, and there are {len(scores)}."
            )
        sorted_scores = offset_tied_scores(np.sort(scores).astype(np.float64))
        return cls(
            threshold=float(sorted_scores[-tail_count]),
            source="calibration",
            flag_rate=float(rate),
            held_out_scores=sorted_scores,
        )

    @classmethod
    def from_top_fraction(
        cls, scores: PartitionedDataset[MatrixPartition], fraction: float, max_rows: int
    ) -> Self:
        """Set the threshold that flags the top `fraction` of a one-column dataset of scores.

        `max_rows` is an upper bound on the number of rows in `scores`.
        """
        return cls(
            threshold=_compute_dataset_threshold(scores, fraction, max_rows), flag_rate=fraction
        )

    def tune_threshold(self, scores: np.ndarray, anomalous: np.ndarray) -> Self:
        """Return a copy whose threshold maximises F1 for the boolean labels `anomalous`."""
        is_scored = ~np.isnan(scores)
        threshold = find_best_f1_threshold(scores[is_scored], anomalous[is_scored])
        normal_scores = scores[is_scored & ~anomalous]
        if (normal_scores > threshold).all():
            raise ValueError(
                f"F1 is maximised by flagging all {len(normal_scores):,} rows labelled normal, so "
                "the labels do not determine a threshold. This happens if the normal rows are "
                "few, or only the worst false alarms. Add a random sample of normal rows."
            )
        rate = max(self.flag_rate, float(np.mean(scores[is_scored] > threshold)))
        return replace(self, threshold=threshold, source="f1", flag_rate=rate)

    @property
    def has_p_values(self) -> bool:
        return len(self.held_out_scores) > 0

    def require_p_values(self, fdr: float) -> None:
        """Raise ValueError unless `fdr` is in (0, 1) and held-out scores are available."""
        if isinstance(fdr, bool) or not (isinstance(fdr, Real) and 0 < fdr < 1):
            raise ValueError(f"fdr must be a number in (0, 1), got {fdr!r}.")
        if not self.has_p_values:
            raise ValueError(f"fdr={fdr} requires p-values: calibrate the model first.")

    def with_fdr_threshold(self, scores: np.ndarray, fdr: float) -> Self:
        """Return a copy whose threshold flags the Benjamini-Hochberg discoveries in `scores`."""
        from scipy.stats import false_discovery_control

        p = compute_p_values(scores[~np.isnan(scores)], self.held_out_scores)
        n_held_out = len(self.held_out_scores)
        max_p_value = p[false_discovery_control(p) <= fdr].max(initial=0) if len(p) else 0
        if tail_count := round(max_p_value * (n_held_out + 1)):
            return replace(
                self, threshold=float(self.held_out_scores[-min(tail_count, n_held_out)])
            )
        min_discoveries = ceil(len(p) / (fdr * (n_held_out + 1)))
        if min_discoveries > 1:
            n_above_all = int(np.sum(p < 1.5 / (n_held_out + 1)))
            n_target = max(n_above_all, 1)
            warn(
                f"No discovery: {n_held_out:,} calibration rows are too few to find fewer than "
                f"{min_discoveries:,} anomalies among {len(p):,} rows at fdr={fdr:g}. "
                f"{n_above_all:,} row(s) score above every calibration row. Finding {n_target:,} "
                f"would take about {ceil(len(p) / (fdr * n_target)):,} calibration rows."
            )
        return replace(self, threshold=np.inf)

    def check_consistency(self) -> None:
        if isnan(self.threshold):
            raise ValueError("threshold must be a number, got NaN")
        if self.source not in _THRESHOLD_SOURCES:
            raise ValueError(
                f"the threshold's source must be one of {_THRESHOLD_SOURCES}, got {self.source!r}"
            )
        if not 0 < self.flag_rate <= 1:
            raise ValueError(f"the calibration's rate must be in (0, 1], got {self.flag_rate}")
        if not np.all(self.held_out_scores[:-1] <= self.held_out_scores[1:]):
            raise ValueError("the calibration scores must be in ascending order")

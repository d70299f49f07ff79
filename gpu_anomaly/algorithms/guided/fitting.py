"""Collect the reviewed rows and a normal sample, and fit guidance on top of a fitted scorer."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpu_anomaly.algorithms.base import FitResult, MatrixScorer, Scorer
from gpu_anomaly.algorithms.guided.corrections import (
    FalseAlarmSuppression,
    ScoredPoints,
    compute_suppression_radii,
    fit_case_model,
)
from gpu_anomaly.algorithms.guided.scorer import (
    BaseGuidedScorer,
    Guidance,
    GuidedScorer,
    GuidedTableScorer,
    compute_guidance_features,
)
from gpu_anomaly.algorithms.guided.similarity import SimilaritySpace, compute_lower_medians
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.algorithms.table_scorers import EncodedScorer
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.inputs import ReviewedDataset
from gpu_anomaly.execution.threads import limit_blas_threads
from gpu_anomaly.preprocessing.encoded import EncodedBatch, FeatureLayout
from gpu_anomaly.stats.order_statistics import compute_tail_size
from gpu_anomaly.stats.outliers import fit_outlier_fences
from gpu_anomaly.stats.sampling import compute_index_keys, compute_threshold_sample_size

_ReviewedPartition = MatrixPartition | EncodedBatch
_ReviewedDataset = PartitionedDataset[MatrixPartition] | PartitionedDataset[EncodedBatch]

_SEED_STRIDE = 2**40  # offset of the row indices per seed, so each seed gives other priorities
_SEED_MODULUS = 2**20

_MAX_REGRESSION_ROWS = 4096  # normal rows in the regression
_MAX_EXTRA_CLEARED_ROWS = 1024  # cleared rows added to those, from the rest of the sample
_SCORE_STEP_QUANTILE = 0.9  # quantile of the normal rows' unguided scores that defines one step
_SUPPRESSED_RATE_FACTOR = 5  # the suppressed score is the threshold for this many times the rate
_MIN_RELATIVE_SCORE_STEP = 1e-9  # a smaller step means that most normal rows have tied scores
# The cleared rows were not alerts if more of the other rows than this score above their median.
_MAX_FRACTION_ABOVE_ALERTS = 1 / 4


class _ReviewStatus(Enum):
    NORMAL = auto()
    CLEARED = auto()
    CASE = auto()


class ScoredSample(NamedTuple):
    """Host rows with one review status, in a random order that is independent of partitioning."""

    priorities: np.ndarray
    """Pseudorandom, in ascending order. Sampling keeps the rows with the smallest."""
    row_indices: np.ndarray
    """Indices in the training data."""
    features: np.ndarray
    """Float64, with NaN for a missing value."""
    scores: np.ndarray
    """Unguided scores, which are leave-one-out scores except for cases."""

    @property
    def n_rows(self) -> int:
        return len(self.priorities)

    def take(self, selection: np.ndarray | slice) -> "ScoredSample":
        return ScoredSample(*(array[selection] for array in self))


class ScoredRowSampler(NamedTuple):
    """Samples at most `sample_size` rows of each review status, in one pass per call."""

    scorer: Scorer
    layout: FeatureLayout | None
    """Required for encoded partitions."""
    sample_size: int
    seed: int
    max_missing: int

    @property
    def n_evidence(self) -> int:
        return self.scorer.n_evidence if isinstance(self.scorer, EncodedScorer) else 0

    def sample_normal_and_cases(
        self, dataset: _ReviewedDataset
    ) -> tuple[ScoredSample, ScoredSample]:
        normal, cases = dataset.with_row_offsets().reduce(
            self._sample_both_classes, self._merge_pairwise
        )
        return normal, cases

    def sample_cleared(self, dataset: _ReviewedDataset) -> ScoredSample:
        """Sample the normal rows of `dataset`, with the features that they get when rescored."""
        sample_partition = partial(self._sample_partition, _ReviewStatus.CLEARED)
        return dataset.with_row_offsets().reduce(sample_partition, self._merge_samples)

    def _sample_both_classes(self, partition: _ReviewedPartition) -> list[ScoredSample]:
        return [
            self._sample_partition(_ReviewStatus.NORMAL, partition),
            self._sample_partition(_ReviewStatus.CASE, partition),
        ]

    def _merge_pairwise(
        self, first: list[ScoredSample], second: list[ScoredSample]
    ) -> list[ScoredSample]:
        return list(map(self._merge_samples, first, second))

    def _merge_samples(self, first: ScoredSample, second: ScoredSample) -> ScoredSample:
        merged = ScoredSample(*map(np.concatenate, zip(first, second, strict=True)))
        return merged.take(np.argsort(merged.priorities, kind="stable")[: self.sample_size])

    def _sample_partition(
        self, status: _ReviewStatus, partition: _ReviewedPartition
    ) -> ScoredSample:
        n_rows = len(partition) if isinstance(partition, EncodedBatch) else partition.rows.shape[0]
        start = partition.start or 0
        is_normal = (
            np.ones(n_rows, bool) if partition.normal_mask is None else partition.normal_mask
        )
        is_eligible = ~is_normal if status is _ReviewStatus.CASE else is_normal
        if isinstance(partition, EncodedBatch) and partition.missing_counts is not None:
            is_eligible = is_eligible & (
                partition.device.get(partition.missing_counts) <= self.max_missing
            )
        indices = np.flatnonzero(is_eligible)
        if not len(indices):
            no_features = np.empty((0, self.scorer.n_columns + self.n_evidence))
            return ScoredSample(np.empty(0), indices, no_features, np.empty(0))
        seed_offset = self.seed % _SEED_MODULUS * _SEED_STRIDE
        priorities = compute_index_keys(start + seed_offset, n_rows)[indices]
        n_sampled = min(self.sample_size, len(priorities))
        order = np.argpartition(priorities, n_sampled - 1)[:n_sampled]
        order = order[np.argsort(priorities[order])]
        rows, features = self._copy_to_host(status, partition, indices[order])
        if status is _ReviewStatus.CASE:
            scores = score_partition(self.scorer, rows)
        else:
            scores = score_partition_loo(self.scorer, rows)
        return ScoredSample(priorities[order], start + indices[order], features, scores)

    def _copy_to_host(
        self, status: _ReviewStatus, partition: _ReviewedPartition, indices: np.ndarray
    ) -> tuple[_ReviewedPartition, np.ndarray]:
        """Return the rows at `indices` in float64, as input for the scorer and as features."""
        if isinstance(partition, MatrixPartition):
            features = replace(partition, normal_mask=None).take_normal_rows(indices)
            return MatrixPartition(
                features, requested_device="cpu", shares_cores=partition.shares_cores
            ), features
        assert self.layout is not None and isinstance(self.scorer, EncodedScorer)
        rows = partition.take(indices).to_host()
        rows = replace(rows, numbers=rows.numbers.astype(np.float64), requested_device="cpu")
        leave_one_out = status is _ReviewStatus.NORMAL
        return rows, compute_guidance_features(self.scorer, self.layout, rows, leave_one_out)


def fit_guidance(
    reviews: ReviewedDataset[MatrixPartition] | ReviewedDataset[EncodedBatch],
    unguided_fit: FitResult,
    rate: float,
    seed: int,
    *,
    threshold: float = 0.0,
    layout: FeatureLayout | None = None,
    max_missing: int = 0,
) -> FitResult | None:
    """Add guidance from reviewed rows to a fitted scorer.

    Parameters
    ----------
    reviews : Reviews
        The training rows and their labels.
    unguided_fit : FitResult
        The fit to the normal rows of `reviews`.
    rate : float
        Target false alarm rate.
    seed : int
    threshold : float, default=0.0
        Threshold of `unguided_fit`. Used only if that fit has no leave-one-out scores.
    layout : FeatureLayout, optional
        Required for encoded rows, and None for matrices.
    max_missing : int, default=0
        Encoded rows with more missing values than this are ignored.

    Returns
    -------
    FitResult or None
        None if the labels would change no score.
    """
    inner = unguided_fit.scorer
    sample_size = compute_threshold_sample_size(rate, inner.n_columns)
    sampler = ScoredRowSampler(inner, layout, sample_size, seed, max_missing)
    normal, cases = sampler.sample_normal_and_cases(reviews.dataset)
    cleared = normal
    if reviews.labelled_normal is not None or sampler.n_evidence:
        cleared = sampler.sample_cleared(reviews.labelled_normal or reviews.dataset)
    is_partly_cleared = (
        cleared.n_rows and not np.isin(normal.row_indices, cleared.row_indices).all()
    )
    if not (cases.n_rows or is_partly_cleared):
        return None

    normal = _drop_sample_outliers(normal, inner.n_columns, layout)
    normal = _match_fit_score_distribution(normal, unguided_fit, rate, threshold)
    fitter = _GuidanceFitter(normal, cleared, cases, rate, seed)
    with limit_blas_threads(), np.errstate(over="ignore"):
        guidance, scores = fitter.fit()
    if guidance.case_model is None and guidance.suppression is None:
        return None

    min_threshold = unguided_fit.min_threshold
    if guidance.case_model is not None and np.isfinite(min_threshold):
        deviation_scores = guidance.compute_deviation_scores(np.array([min_threshold]))
        min_threshold = guidance.case_model.score_deviations(deviation_scores).item()
    scorer: BaseGuidedScorer
    if layout is None:
        assert isinstance(inner, MatrixScorer)
        scorer = GuidedScorer(scorer=inner, guidance=guidance)
    else:
        assert isinstance(inner, EncodedScorer)
        scorer = GuidedTableScorer(scorer=inner, guidance=guidance, layout=layout)
    return FitResult(scorer, scores, min_threshold=min_threshold)


@dataclass(frozen=True)
class _GuidanceFitter:
    """Fits a `Guidance` to samples of the normal rows, the cleared rows and the cases."""

    normal: ScoredSample
    """Uniform sample of all the normal rows, whether reviewed or not."""
    cleared: ScoredSample
    cases: ScoredSample
    rate: float
    seed: int

    def fit(self) -> tuple[Guidance, np.ndarray]:
        """Return the guidance, and the leave-one-out scores of the rows in `calibration_mask`."""
        guidance = self.base_guidance
        scores = self.normal.scores
        if self.cases.n_rows:
            case_model, scores = fit_case_model(
                self.normal_points,
                self.regression_indices,
                self.calibration_mask,
                self.to_scored_points(self.cases),
                self.cases.row_indices,
                self.rate,
                cases_were_alerts=self.is_selective_review and self.cleared.n_rows > 0,
            )
            guidance = replace(guidance, case_model=case_model)
        if self.cleared.n_rows:
            suppression, scores = self.fit_suppression(guidance, scores)
            guidance = replace(guidance, suppression=suppression)
        return guidance, scores[self.calibration_mask]

    @cached_property
    def base_guidance(self) -> Guidance:
        """Guidance with only the scaling fitted, which changes no score."""
        median, upper = np.quantile(self.normal.scores, [0.5, _SCORE_STEP_QUANTILE], method="lower")
        step = upper - median
        if not step > _MIN_RELATIVE_SCORE_STEP * max(abs(median), 1):
            step = 1.0
        space = SimilaritySpace.from_rows(
            self.normal.features[:_MAX_REGRESSION_ROWS], self.cases.features
        )
        return Guidance(space=space, score_median=median, score_step=step)

    def to_scored_points(self, sample: ScoredSample) -> ScoredPoints:
        return ScoredPoints(
            self.base_guidance.space.to_points(sample.features),
            self.base_guidance.compute_deviation_scores(sample.scores),
        )

    @cached_property
    def normal_points(self) -> ScoredPoints:
        return self.to_scored_points(self.normal)

    @cached_property
    def is_cleared(self) -> np.ndarray:
        return np.isin(self.normal.row_indices, self.cleared.row_indices)

    @property
    def is_selective_review(self) -> bool:
        """Whether the cleared rows are a minority selected for review, not plain normal data."""
        return bool(self.is_cleared.mean() < 0.5)

    @cached_property
    def calibration_mask(self) -> np.ndarray:
        """Mask of the rows in `normal` that are representative of new normal rows."""
        if not (self.is_selective_review and self.is_cleared.any()):
            return np.ones(self.normal.n_rows, bool)
        fraction = _estimate_representative_fraction(self.normal.scores, self.is_cleared, self.rate)
        is_sampled = np.random.default_rng(self.seed).random(self.normal.n_rows) < fraction
        return is_sampled | ~self.is_cleared

    @cached_property
    def regression_indices(self) -> np.ndarray:
        """Indices of the rows in `normal` that the regression is fitted to."""
        indices = np.arange(min(self.normal.n_rows, _MAX_REGRESSION_ROWS))
        if not self.is_selective_review:
            return indices
        extra = _MAX_REGRESSION_ROWS + np.flatnonzero(self.is_cleared[_MAX_REGRESSION_ROWS:])
        return np.append(indices, extra[:_MAX_EXTRA_CLEARED_ROWS])

    def fit_suppression(
        self, guidance: Guidance, scores: np.ndarray
    ) -> tuple[FalseAlarmSuppression | None, np.ndarray]:
        """Fit the suppression that keeps every cleared row below the threshold.

        `scores` are the leave-one-out scores of `normal`. Returns the suppression, or None if no
        row needs it, and those scores after suppression.
        """
        cleared = self.to_scored_points(self.cleared)
        # Both the in-sample score and the leave-one-out score must end up below the threshold.
        max_scores = guidance.compute_scores(cleared.points, self.cleared.scores)
        _, in_cleared, in_normal = np.intersect1d(
            self.cleared.row_indices, self.normal.row_indices, return_indices=True
        )
        max_scores[in_cleared] = np.maximum(max_scores[in_cleared], scores[in_normal])

        suppressed_rate = min(_SUPPRESSED_RATE_FACTOR * self.rate, (1 + self.rate) / 2)
        suppressed_score = _estimate_threshold(scores[self.calibration_mask], suppressed_rate)
        case_neighbors = None if guidance.case_model is None else guidance.case_model.case_neighbors
        radii = np.zeros(self.cleared.n_rows)

        def build_suppression(mask: np.ndarray) -> FalseAlarmSuppression:
            return FalseAlarmSuppression.from_false_alarms(
                cleared.take(mask), radii[mask], case_neighbors, suppressed_score
            )

        # Selected rows are former alerts, so they define clusters even if no longer flagged.
        if self.is_selective_review:
            is_flagged = max_scores > suppressed_score
        else:
            is_flagged = max_scores > _estimate_threshold(scores[self.calibration_mask], self.rate)
        if is_flagged.any():
            is_inlier = self.normal.scores <= guidance.score_median + guidance.score_step
            inliers = self.normal_points.points[is_inlier][:_MAX_REGRESSION_ROWS]
            radii[is_flagged] = compute_suppression_radii(cleared.points[is_flagged], inliers)
            is_false_alarm = np.isin(self.normal.row_indices, self.cleared.row_indices[is_flagged])
            suppression = build_suppression(is_flagged)
            scores = suppression.suppress_loo_scores(scores, self.normal_points, is_false_alarm)

        # Suppressing a whole cluster can lower the threshold below more of the cleared rows.
        threshold = _estimate_threshold(scores[self.calibration_mask], self.rate)
        is_flagged = (radii > 0) | (max_scores >= threshold)
        if not is_flagged.any():
            return None, scores
        return build_suppression(is_flagged), scores


def _drop_sample_outliers(
    normal: ScoredSample, n_columns: int, layout: FeatureLayout | None
) -> ScoredSample:
    """Drop the extreme outliers. The unguided fit has already warned about them."""
    rows = normal.features[:, :n_columns]
    if (is_missing := np.isnan(rows)).any():
        rows = np.where(is_missing, compute_lower_medians(rows), rows)
    outlier_fences = fit_outlier_fences(
        rows, 0, None if layout is None else layout.to_column_info().prescaled_mask
    )
    return (
        normal.take(~outlier_fences.flag_rows(rows))
        if outlier_fences.has_outliers.any()
        else normal
    )


def _match_fit_score_distribution(
    normal: ScoredSample, unguided_fit: FitResult, rate: float, threshold: float
) -> ScoredSample:
    """Map the sample's scores monotonically onto the distribution that new rows will have.

    A scorer's own leave-one-out scores may be approximate, and ignore serial correlation. The
    scores in `unguided_fit` account for it, but cannot be traced to individual rows.
    """
    scores = normal.scores
    if unguided_fit.scores is None:
        return normal._replace(scores=scores - _estimate_threshold(scores, rate) + threshold)
    # A fit keeps only its largest scores when the scorer's leave-one-out scores are exact.
    if unguided_fit.n_rows > len(unguided_fit.scores):
        return normal
    sorted_scores = np.sort(scores)
    lower_ranks = np.searchsorted(sorted_scores, scores)
    upper_ranks = np.searchsorted(sorted_scores, scores, side="right")
    indices = (lower_ranks + upper_ranks) * len(unguided_fit.scores) // (2 * len(scores))
    return normal._replace(scores=np.sort(unguided_fit.scores)[indices])


def _estimate_threshold(scores: np.ndarray, rate: float) -> float:
    """Return the approximate threshold for `rate`, without warning if `scores` is too short."""
    rank = max(compute_tail_size(len(scores), rate), 1)
    return float(np.partition(scores, -rank)[-rank])


def _estimate_representative_fraction(
    scores: np.ndarray, is_cleared: np.ndarray, rate: float
) -> float:
    """Estimate the fraction of the cleared rows that makes the normal sample unbiased.

    Cleared rows are mostly alerts. If the table that they came from is also in the training data,
    the other rows are missing their upper tail, and the fraction is 1. If it is not, the fraction
    is 0. Half of all alerts score above the median alert, so the deficit of other rows above that
    median distinguishes the two situations.
    """
    n_above = int(np.sum(scores[~is_cleared] > np.median(scores[is_cleared])))
    if n_above > _MAX_FRACTION_ABOVE_ALERTS * np.sum(~is_cleared):
        return 1.0
    deficit = rate * len(scores) - 2 * n_above
    fraction_to_reach_rate = deficit / is_cleared.sum()
    # If more rows were reviewed than flagged, almost no other row remains in the tail.
    tail_depletion = 2 * deficit / (rate * len(scores)) - 1
    return float(np.clip(max(fraction_to_reach_rate, tail_depletion), 0, 1))

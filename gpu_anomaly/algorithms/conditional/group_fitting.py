"""Fit a model for each large group, and shared profiles for all the small groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, log
from operator import add
from typing import Self

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.conditional.group_mixtures import fit_group_mixtures
from gpu_anomaly.algorithms.conditional.group_scorer import (
    GroupLevelFrequencies,
    GroupNumericBlock,
    GroupProfiles,
    ShrinkageScorer,
    compute_stratum_indices,
)
from gpu_anomaly.algorithms.imputation.regression import impute_by_stochastic_em
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.algorithms.table_scorers import GroupedScorer, MissingValueScorer
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset, build_array_dataset
from gpu_anomaly.execution.threads import limit_blas_threads
from gpu_anomaly.preprocessing.encoded import NO_CODE, EncodedBatch, OrdinalMatrix
from gpu_anomaly.stats.autocorrelation import N_FOLDS, estimate_block_length
from gpu_anomaly.stats.covariance import build_observed_scaling, compute_min_sample_size
from gpu_anomaly.stats.order_statistics import compute_min_rows_for_rate
from gpu_anomaly.stats.sampling import compute_index_keys
from gpu_anomaly.stats.segments import RowSegments
from gpu_anomaly.stats.site_selection import flag_non_duplicate_rows
from gpu_anomaly.utils.progress import track_progress
from gpu_anomaly.utils.warnings import capture_warnings

_MAX_COVARIANCE_VALUES = 2**22  # total over all components, which bounds the model file's size
_MAX_BLOCK_COLUMNS = 32
_MIN_OBSERVED_FRACTION = 0.5  # a column with fewer values is scored only by the pooled model
_SPARSITY_TEST_ROWS = 2000  # rows used to test whether a column is mostly one value
# To stratify a column, a category must reduce its within-group variance to below this fraction.
_MAX_STRATIFIED_VARIANCE_RATIO = 0.7
_MAX_STRATIFICATION_TEST_ROWS = 8192  # rows used to measure that ratio
_MIN_STRATIFICATION_TEST_ROWS = 100  # with fewer, the reduction may be due to chance
_MIN_MEAN_STRATUM_ROWS = 5
_STRATUM_OUTLIER_FACTOR = 10.0  # times the stratum's median of each row's largest offset
_MAX_STRATUM_OUTLIER_FRACTION = 0.005  # if there are more outliers, they are kept as normal rows
_MIN_MONOTONIC_FRACTION = 0.99  # of consecutive differences with one sign, in a sorted column
_HOLDOUT_TAIL_ROWS = 30  # held-out rows above the threshold that suffice to estimate it
_MIN_HOLDOUT_GROUPS = 300  # groups that those rows are drawn from

_MAX_LARGE_GROUPS = 32  # a large group has at least 1 / this of the rows
_MIN_LARGE_GROUP_ROWS = 200
_LARGE_GROUP_SAMPLE_VALUES = 2**24  # total over all large groups
_SMALL_GROUP_SAMPLE_ROWS = 2**18  # total over all small groups
_MIN_SAMPLE_ROWS_PER_GROUP = 64  # takes precedence over those totals
_LARGE_GROUP_PRIOR_ROWS = 512  # rows that a large group contributes to the small groups' prior
_MIN_SURPRISAL_THRESHOLD = 3.0  # a probability of 1 in 20, for normal rows that barely vary
_BASELINE_SCORE_QUANTILE = 0.05  # robust estimate of the minimum score
# A group's threshold is raised if its median score exceeds the baseline by more than this many
# times the overall median does.
_ATYPICAL_GROUP_FACTOR = 1.5
_IGNORED_GROUP_ROWS = 2  # the median score of a group this small gets a weight of 0
_HALF_WEIGHT_GROUP_ROWS = 5  # with this many more rows, it gets a weight of 1/2
_MAX_GROUP_THRESHOLD = float(np.finfo(float).max) / 4  # keeps sums of thresholds finite

GroupFitFunction = Callable[[PartitionedDataset[MatrixPartition], np.ndarray], FitResult]
"""Fits rows that may hold category codes and missing values, given a host sample of them."""
GroupThresholdFunction = Callable[[FitResult, float], float]
"""Returns the threshold of a fit for a false alarm rate."""


@dataclass(frozen=True)
class GroupSample:
    """Host rows of many groups, with categories as ordinal codes."""

    rows: np.ndarray
    groups: np.ndarray
    """Group index of each row."""
    n_groups: int
    ordinal: OrdinalMatrix

    def take(self, selection: np.ndarray) -> "GroupSample":
        return replace(self, rows=self.rows[selection], groups=self.groups[selection])

    @property
    def encoded_batch(self) -> EncodedBatch:
        return replace(
            self.ordinal.unpack_rows(self.rows), group_indices=self.groups.astype(np.int32)
        )

    @property
    def segments(self) -> RowSegments:
        return RowSegments(self.groups, self.n_groups)


@dataclass(frozen=True)
class _BlockTrainingData:
    """Training data for one `GroupNumericBlock`, with one row per row of the sample."""

    columns: np.ndarray
    category_index: int | None
    n_levels: int
    strata: np.ndarray
    """Stratum index of each row."""
    values: np.ndarray
    """The block's columns, with missing values imputed within each stratum."""

    @classmethod
    def from_sample(
        cls,
        sample: GroupSample,
        columns: np.ndarray,
        category_index: int | None,
        rng: np.random.Generator,
    ) -> Self:
        n_levels = 1 if category_index is None else int(sample.ordinal.level_counts[category_index])
        strata = compute_stratum_indices(sample.encoded_batch, category_index, n_levels)
        strata = strata.astype(np.int64)
        values = sample.rows[:, columns]
        if np.isnan(values).any():
            segments = RowSegments(strata - NO_CODE, sample.n_groups * n_levels + 1)
            ordinal = OrdinalMatrix.from_numeric_columns(ColumnInfo(len(columns)))
            values = impute_by_stochastic_em(
                values, ordinal, build_observed_scaling(values).scale, segments, rng
            )[0]
        return cls(columns, category_index, n_levels, strata, values)

    def fit_block(
        self, training_mask: np.ndarray, n_groups: int, max_components: int, rate: float
    ) -> GroupNumericBlock:
        """Fit a mixture per stratum to the rows in `training_mask`."""
        has_stratum = self.strata != NO_CODE
        is_usable = training_mask & has_stratum
        # The category may be missing in all the training rows.
        indices = np.flatnonzero(is_usable if is_usable.any() else has_stratum)
        n_strata = n_groups * self.n_levels
        segments = RowSegments(self.strata[indices], n_strata)
        indices = indices[~_flag_stratum_outliers(self.values[indices], segments)]
        segments = RowSegments(self.strata[indices], n_strata)
        return GroupNumericBlock(
            columns=self.columns,
            category_index=self.category_index,
            n_levels=self.n_levels,
            scorer=fit_group_mixtures(self.values[indices], segments, max_components, rate),
            has_mixture=np.append(segments.sizes > 0, False),
        )


def _fit_group_profiles(
    sample: GroupSample, rate: float, seed: int
) -> tuple[GroupProfiles, np.ndarray]:
    """Fit the profiles of all groups in `sample`, whose rows must be in table order per group.

    Returns the profiles, and the largest cross-validated surprisal of each of a subset of the rows.
    """
    rng = np.random.default_rng(seed)
    blocks = [
        _BlockTrainingData.from_sample(sample, columns, None, rng)
        for columns in _split_numeric_columns(sample)
    ]
    folds = _assign_group_folds(sample.segments, blocks, rng)
    blocks += [
        _BlockTrainingData.from_sample(sample, columns, category_index, rng)
        for block in blocks
        for category_index, columns in _find_stratifying_categories(sample, block)
    ]
    profiles = _fit_profiles_to_subset(sample, np.ones(len(folds), bool), blocks, rate)

    fold_surprisals = [np.empty((0, len(blocks) + 1))]
    required_folds = N_FOLDS * _HOLDOUT_TAIL_ROWS / rate / len(folds)  # may be a fraction of one
    group_fraction = max(required_folds, _MIN_HOLDOUT_GROUPS / sample.n_groups)
    is_group_sampled = rng.random(sample.n_groups) < group_fraction
    for fold in range(min(ceil(required_folds), N_FOLDS)):
        is_training = (folds != fold) & is_group_sampled[sample.groups]
        has_training_rows = np.bincount(sample.groups[is_training], minlength=sample.n_groups) > 0
        is_holdout = (folds == fold) & has_training_rows[sample.groups]
        if is_holdout.any():
            fold_profiles = _fit_profiles_to_subset(sample, is_training, blocks, rate)
            fold_surprisals.append(_score_group_holdout(fold_profiles, sample.take(is_holdout)))
    surprisals = np.concatenate(fold_surprisals)

    dampings = np.ones(len(blocks) + 1)
    if len(surprisals):
        quantiles = np.quantile(surprisals[:, :-1], 1 - rate, axis=0, method="lower")
        dampings[:-1] = -log(rate) / np.maximum(quantiles, -log(rate))
    damped_blocks = tuple(
        replace(block, damping=float(dampings[index]))
        for index, block in enumerate(profiles.numeric_blocks)
    )
    return replace(profiles, numeric_blocks=damped_blocks), np.max(surprisals * dampings, axis=1)


def _score_group_holdout(profiles: GroupProfiles, holdout: GroupSample) -> np.ndarray:
    def write_surprisals(rows: EncodedBatch, out: np.ndarray) -> None:
        out[...] = profiles.compute_surprisals(rows, leave_one_out=False)

    output = OutputSpec(np.float64, (len(profiles.numeric_blocks) + 1,))
    return holdout.encoded_batch.map_batches(write_surprisals, np.float64, output, profiles.cost)


def _split_numeric_columns(sample: GroupSample) -> list[np.ndarray]:
    """Split the numeric columns into blocks of adjacent columns, each of which is modeled jointly.

    Blocks are narrower if there are many columns or groups. A Gaussian fits a column badly if it is
    mostly one value, so such sparse columns get separate blocks.
    """
    values = sample.rows[:, : sample.ordinal.n_numeric]
    columns = np.flatnonzero(np.mean(~np.isnan(values), axis=0) >= _MIN_OBSERVED_FRACTION)
    sorted_values = np.sort(values[:: ceil(len(values) / _SPARSITY_TEST_ROWS), columns], axis=0)
    counts = np.sum(~np.isnan(sorted_values), axis=0)
    medians = sorted_values[counts // 2, np.arange(len(columns))]
    is_sparse = 2 * np.sum(sorted_values == medians, axis=0) > counts
    max_width = _MAX_COVARIANCE_VALUES // max(sample.n_groups * len(columns), 1)
    width = np.clip(max_width, 1, _MAX_BLOCK_COLUMNS)
    subsets = [subset for subset in (columns[~is_sparse], columns[is_sparse]) if len(subset)]
    return [
        block for subset in subsets for block in np.array_split(subset, ceil(len(subset) / width))
    ]


def _find_stratifying_categories(
    sample: GroupSample, block: _BlockTrainingData
) -> list[tuple[int, np.ndarray]]:
    """Find the categories that explain much of the within-group variance of the block's columns.

    Returns pairs of a category index and the columns that this category explains best.
    """
    # Limit the number of rows, but keep each group whole.
    is_used = sample.segments.starts[sample.groups] < _MAX_STRATIFICATION_TEST_ROWS
    values = block.values[is_used]
    groups = sample.groups[is_used]
    codes = sample.ordinal.unpack_rows(sample.rows).codes[is_used]
    variances = [_MAX_STRATIFIED_VARIANCE_RATIO * _compute_within_variances(values, groups)]
    for category_index, n_levels in enumerate(sample.ordinal.level_counts.tolist()):
        levels = codes[:, category_index]
        strata = np.where(levels < 0, NO_CODE, groups * n_levels + levels)
        has_stratum = strata != NO_CODE
        variances.append(_compute_within_variances(values[has_stratum], strata[has_stratum]))
    best_categories = np.argmin(variances, axis=0) - 1
    return [
        (category_index, block.columns[best_categories == category_index])
        for category_index in sorted({*best_categories.tolist()} - {-1})
    ]


def _compute_within_variances(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return each column's within-stratum variance, or infinity if the strata are too small."""
    unique_strata, labels = np.unique(strata, return_inverse=True)
    n_strata = len(unique_strata)
    if len(labels) < max(_MIN_MEAN_STRATUM_ROWS * n_strata, _MIN_STRATIFICATION_TEST_ROWS):
        return np.full(values.shape[1], np.inf)
    offsets = values - values[0]  # makes a constant column exactly 0
    offsets -= RowSegments(labels, n_strata).compute_means(offsets)[labels]
    return np.sum(offsets**2, axis=0) / (len(labels) - n_strata)


def _assign_group_folds(
    groups: RowSegments, blocks: list[_BlockTrainingData], rng: np.random.Generator
) -> np.ndarray:
    """Return each row's fold. A fold holds a random fifth of every group.

    Serially correlated rows are split into two contiguous halves instead, because a shorter range
    would be predicted by the training rows on both of its sides.
    """
    if blocks and _is_serial_within_groups(np.hstack([block.values for block in blocks]), groups):
        return (2 * groups.ranks // groups.sizes[groups.labels] + groups.labels) % 2
    permutation = rng.permutation(len(groups.labels))
    ranks = np.empty_like(permutation)
    ranks[permutation] = RowSegments(groups.labels[permutation], groups.count).ranks
    return (ranks + groups.labels) % N_FOLDS


def _is_serial_within_groups(values: np.ndarray, groups: RowSegments) -> bool:
    """Return whether the rows of a group are serially correlated, ignoring sorted columns."""
    offsets = (values - groups.compute_means(values)[groups.labels])[groups.order]
    differences = np.diff(offsets, axis=0)[groups.ranks[groups.order[1:]] > 0]
    n_increases = np.sum(differences > 0, axis=0)
    n_decreases = np.sum(differences < 0, axis=0)
    n_changes = n_increases + n_decreases
    is_unsorted = np.maximum(n_increases, n_decreases) < _MIN_MONOTONIC_FRACTION * n_changes
    return bool(is_unsorted.any()) and estimate_block_length(offsets[:, is_unsorted]) > 1


def _fit_profiles_to_subset(
    sample: GroupSample, training_mask: np.ndarray, blocks: list[_BlockTrainingData], rate: float
) -> GroupProfiles:
    codes = sample.ordinal.unpack_rows(sample.rows).codes[training_mask]
    level_frequencies = GroupLevelFrequencies.from_codes(
        codes, sample.ordinal.level_counts, sample.groups[training_mask], sample.n_groups
    )
    values_per_component = sum(len(block.columns) ** 2 for block in blocks)
    max_components = _MAX_COVARIANCE_VALUES // max(values_per_component, 1)
    numeric_blocks = tuple(
        block.fit_block(training_mask, sample.n_groups, max_components, rate) for block in blocks
    )
    return GroupProfiles(numeric_blocks=numeric_blocks, level_frequencies=level_frequencies)


def _flag_stratum_outliers(values: np.ndarray, strata: RowSegments) -> np.ndarray:
    """Flag the few extreme outliers, which would otherwise dominate their stratum's variance."""
    offsets = np.abs(values - strata.compute_means(values)[strata.labels])
    mean_offsets = offsets.mean(axis=0)
    max_offsets = np.max(offsets / np.where(mean_offsets > 0, mean_offsets, 1), axis=1)
    stratum_medians = strata.compute_medians(max_offsets)[strata.labels]
    limits = np.maximum(_STRATUM_OUTLIER_FACTOR * stratum_medians, np.median(max_offsets))
    is_outlier = max_offsets > limits
    return is_outlier & (is_outlier.mean() <= _MAX_STRATUM_OUTLIER_FRACTION)


def fit_grouped_scorer(
    dataset: PartitionedDataset[EncodedBatch],
    ordinal: OrdinalMatrix,
    group_sizes: np.ndarray,
    pooled_fit: FitResult,
    fit_rows: GroupFitFunction,
    compute_threshold: GroupThresholdFunction,
    rate: float,
    seed: int,
) -> GroupedScorer:
    """Fit a scorer for all groups, to a uniform sample of each that is drawn in one pass.

    Parameters
    ----------
    dataset : PartitionedDataset of EncodedBatch
    ordinal : OrdinalMatrix
        Converts encoded batches to the rows that `fit_rows` takes.
    group_sizes : ndarray of shape (n_groups,)
        Number of rows in each group.
    pooled_fit : FitResult
        The result of `fit_rows` on all the rows.
    fit_rows : GroupFitFunction
    compute_threshold : GroupThresholdFunction
    rate : float
        Target false alarm rate.
    seed : int

    Returns
    -------
    GroupedScorer
        A `ShrinkageScorer` if any small group has a profile. Its threshold is 0.
    """
    is_large = group_sizes * _MAX_LARGE_GROUPS >= group_sizes.sum()
    sample = _sample_groups(dataset, ordinal, group_sizes, is_large)
    rows_with_group = np.column_stack([sample.rows, sample.groups])
    distinct = sample.take(flag_non_duplicate_rows(rows_with_group, ordinal.n_numeric))
    distinct_counts = distinct.segments.sizes
    min_rows = max(
        _MIN_LARGE_GROUP_ROWS,
        compute_min_sample_size(ordinal.features.count),
        compute_min_rows_for_rate(rate),
    )
    is_large &= distinct_counts >= min_rows
    fits = [pooled_fit]
    thresholds = [compute_threshold(pooled_fit, rate)]
    scorer_indices = np.zeros(len(group_sizes) + 1, np.int64)
    with capture_warnings():  # the pooled fit has already emitted them
        for group in track_progress(np.flatnonzero(is_large).tolist(), "Fitting groups"):
            rows = sample.rows[sample.groups == group]
            scorer_indices[group] = len(fits)
            fits.append(fit_rows(build_array_dataset(rows, ordinal.columns), rows))
            thresholds.append(compute_threshold(fits[-1], rate))
        scorer = GroupedScorer(
            layout=ordinal.layout,
            scorers=tuple(group_fit.scorer for group_fit in fits),
            scorer_indices=scorer_indices,
            thresholds=np.minimum(thresholds, _MAX_GROUP_THRESHOLD),
        )
        if not distinct_counts[~is_large].any():
            return scorer
        fractions = np.where(is_large, _LARGE_GROUP_PRIOR_ROWS / np.maximum(distinct_counts, 1), 1)
        priorities = compute_index_keys(0, distinct_counts.sum())
        profile_sample = distinct.take(priorities < fractions[distinct.groups])
        with limit_blas_threads():
            return _add_group_profiles(
                scorer, pooled_fit, profile_sample, compute_threshold, rate, seed
            )


def _sample_groups(
    dataset: PartitionedDataset[EncodedBatch],
    ordinal: OrdinalMatrix,
    group_sizes: np.ndarray,
    is_large: np.ndarray,
) -> GroupSample:
    large_size = _LARGE_GROUP_SAMPLE_VALUES // (ordinal.columns.count * max(is_large.sum(), 1))
    small_size = _SMALL_GROUP_SAMPLE_ROWS // max(np.sum(~is_large), 1)
    sample_sizes = np.where(is_large, large_size, small_size)
    sample_sizes = np.maximum(sample_sizes, _MIN_SAMPLE_ROWS_PER_GROUP)
    fractions = np.append(sample_sizes / np.maximum(group_sizes, 1), 0)
    samples = dataset.reduce(partial(_sample_partition_by_group, ordinal, fractions), add)
    rows, groups = map(np.concatenate, zip(*samples, strict=True))
    return GroupSample(rows, groups, len(group_sizes), ordinal)


def _sample_partition_by_group(
    ordinal: OrdinalMatrix, fractions: np.ndarray, partition: EncodedBatch
) -> list[tuple[np.ndarray, np.ndarray]]:
    groups = partition.device.get(partition.group_indices).astype(np.int64)
    is_sampled = compute_index_keys(partition.start or 0, len(partition)) < fractions[groups]
    if partition.normal_mask is not None:
        is_sampled &= partition.normal_mask
    return [
        (
            replace(ordinal.pack_batch(partition), normal_mask=is_sampled).take_normal_rows(),
            groups[is_sampled],
        )
    ]


def _add_group_profiles(
    scorer: GroupedScorer,
    pooled_fit: FitResult,
    sample: GroupSample,
    compute_threshold: GroupThresholdFunction,
    rate: float,
    seed: int,
) -> GroupedScorer:
    """Add profiles for the groups without a separate fit. The profiles get half of `rate`."""
    profiles, surprisals = _fit_group_profiles(sample, rate / 2, seed)
    if profiles.is_empty or not len(surprisals):  # the groups do not differ, or have one row each
        return scorer
    pooled_scorer = MissingValueScorer(layout=scorer.layout, scorer=pooled_fit.scorer)
    if pooled_fit.scores is None:
        scores = score_partition(pooled_scorer, sample.encoded_batch)
    else:
        scores = score_partition_loo(pooled_scorer, sample.encoded_batch)
    median_score = float(np.quantile(scores, 0.5, method="lower"))
    pooled_threshold = min(compute_threshold(pooled_fit, rate / 2), _MAX_GROUP_THRESHOLD)
    profile_fit = FitResult(scorer, surprisals, min_threshold=_MIN_SURPRISAL_THRESHOLD)
    surprisal_threshold = compute_threshold(profile_fit, rate / 2)
    increases = _compute_threshold_increases(
        scores, sample.segments, median_score, pooled_threshold
    )
    offsets = pooled_threshold - scorer.thresholds[0] + np.append(increases, 0)
    has_profile = np.append(sample.segments.sizes > 0, False) & (scorer.scorer_indices == 0)
    # The median row gets the same distance to the threshold under both kinds of score.
    score_distance = abs(pooled_threshold - median_score) or 1
    surprisal_distance = max(surprisal_threshold - float(np.median(surprisals)), 1)
    return ShrinkageScorer(
        layout=scorer.layout,
        scorers=scorer.scorers,
        scorer_indices=scorer.scorer_indices,
        thresholds=scorer.thresholds,
        profiles=profiles,
        has_profile=has_profile,
        threshold_offsets=np.where(has_profile, offsets, 0),
        surprisal_threshold=surprisal_threshold,
        surprisal_scale=score_distance / surprisal_distance,
    )


def _compute_threshold_increases(
    scores: np.ndarray, groups: RowSegments, median_score: float, threshold: float
) -> np.ndarray:
    """Return the amount by which to raise the pooled threshold for each group.

    A group whose rows all score high under the pooled model is not anomalous for that reason. Its
    threshold is raised to be as far above its scores, in proportion, as for any other group.
    """
    baseline = float(np.quantile(scores, _BASELINE_SCORE_QUANTILE, method="lower"))
    effective_sizes = np.maximum(groups.sizes - _IGNORED_GROUP_ROWS, 0)
    weights = effective_sizes / (effective_sizes + _HALF_WEIGHT_GROUP_ROWS)
    excesses = (groups.compute_medians(scores) - baseline) * weights
    allowed_excess = _ATYPICAL_GROUP_FACTOR * (median_score - baseline)
    slope = max((threshold - baseline) / allowed_excess, 2) if allowed_excess > 0 else 2
    return np.minimum(np.maximum(excesses - allowed_excess, 0) * slope, _MAX_GROUP_THRESHOLD)

"""Fit a Gaussian mixture: assign rows to components, accumulate moments and cross-validate."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from math import ceil

import numpy as np

from gpu_anomaly.algorithms.base import FitResult, MatrixScorer
from gpu_anomaly.algorithms.column_blocks import (
    NO_FLOOR,
    InputBlock,
    SumScorer,
    build_stack,
    is_single_block,
    split_into_blocks,
)
from gpu_anomaly.algorithms.gaussian.fitting import fit_gaussian
from gpu_anomaly.algorithms.mixture.estimation import (
    ComponentMoments,
    CovarianceShrinkage,
    FeatureScales,
)
from gpu_anomaly.algorithms.mixture.scorer import MixtureScorer
from gpu_anomaly.algorithms.mixture.stack import MixtureStack
from gpu_anomaly.algorithms.scoring import score_partition_loo
from gpu_anomaly.algorithms.training import (
    drop_outlier_rows,
    estimate_moments_cost,
    mask_outlier_rows,
)
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.execution.sampling import NormalRowIndex
from gpu_anomaly.execution.threads import limit_blas_if_small
from gpu_anomaly.preprocessing.encoded import OrdinalMatrix, take_columns
from gpu_anomaly.stats.autocorrelation import N_FOLDS, assign_block_folds, estimate_block_length
from gpu_anomaly.stats.kmeans import compute_kmeans_labels
from gpu_anomaly.stats.outliers import OutlierFences
from gpu_anomaly.stats.sampling import compute_threshold_sample_size
from gpu_anomaly.stats.site_selection import find_unique_rows, flag_recurring_rows
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.typing import Array

_MIN_BATCH_ROWS_PER_COMPONENT = 1024  # Amortizes the fixed cost of summing one component.

_CLUSTERING_ROWS_PER_COMPONENT = 256  # Upper limit on the rows used for clustering.
_RECLUSTER_ROWS_PER_FEATURE = 3  # Per component. With at most this many, each fold reclusters.
_OVERFIT_ROWS_PER_LEVEL = 2  # Per component.
_BIAS_CORRECTION_MIN_FEATURES = 8  # With fewer features, the bias of held-out scores is negligible.
# The score increase from holding out one fold, divided by twice that from holding out a second.
_BIAS_CORRECTION_FACTOR = 0.3

FoldMoments = dict[int, ComponentMoments]
"""The per-component moments of each fold, by fold index."""

_MAX_MIXTURE_FEATURES = 4096
MAX_COMPONENTS = 1024

_MAX_AUTO_COMPONENTS = 32
_MAX_AUTO_COVARIANCE_ENTRIES = 2**19
_SAMPLE_ROWS_PER_COMPONENT = 15
_TAIL_QUANTILES = (0.5, 0.99)  # A block's tail range is the difference of these score quantiles.
_MIN_TAIL_RANGE = 3.0  # The tail range of a univariate Gaussian.


@dataclass(frozen=True)
class ComponentAssigner:
    """Assigns each row to its most likely component of `mixture`, or to component 0 if None."""

    ordinal: OrdinalMatrix
    mixture: MixtureScorer | None = None

    @property
    def n_components(self) -> int:
        return 1 if self.mixture is None else len(self.mixture.counts)

    @cached_property
    def _stack(self) -> MixtureStack:
        assert self.mixture is not None
        return MixtureStack([self.mixture], self.ordinal.layout)

    def __getstate__(self) -> dict[str, object]:
        return {"ordinal": self.ordinal, "mixture": self.mixture}

    def predict_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the component index of each ordinal-encoded host row."""
        if self.mixture is None:
            return np.zeros(len(rows), np.int64)

        def write_labels(batch: np.ndarray, out: np.ndarray) -> None:
            out[...] = self._stack.predict_components(self.ordinal.unpack_rows(batch))

        cost = self._stack.cost._replace(scratch_bytes=16 * (self.n_components + rows.shape[1]))
        return MatrixPartition(rows, requested_device="cpu").map_batches(
            write_labels, np.float64, OutputSpec(np.int64), cost
        )

    def compute_moments(self, rows: Array) -> ComponentMoments:
        """Return the per-component moments of one batch, computed on its own device."""
        labels = np.zeros(rows.shape[0], np.int64)
        if self.mixture is not None:
            labels = get_device(rows).get(
                self._stack.predict_components(self.ordinal.unpack_rows(rows))
            )
        return ComponentMoments.from_rows(rows, labels, self.n_components, self.ordinal)

    @property
    def cost(self) -> RowCost:
        """The cost of `compute_moments`."""
        cost = estimate_moments_cost(self.ordinal.features.count, full=True)
        scratch = 16 * (self.n_components + self.ordinal.columns.count)
        ns = cost.cpu_ns + (0 if self.mixture is None else self._stack.cost.cpu_ns)
        min_rows = _MIN_BATCH_ROWS_PER_COMPONENT * min(self.n_components, 32)
        return RowCost(ns, scratch, max(cost.min_rows, min_rows))


def _compute_initial_labels(rows: np.ndarray, points: np.ndarray, n_components: int) -> np.ndarray:
    """Return k-means labels for shuffled host `rows`, given their standardized `points`."""
    # Random initial centers favor dense regions, whereas k-means++ favors anomalies.
    center_indices = np.sort(find_unique_rows(rows)[0])[:n_components]
    return compute_kmeans_labels(points, points[center_indices])


def _standardize_varying_features(
    rows: np.ndarray, ordinal: OrdinalMatrix, scales: FeatureScales
) -> np.ndarray:
    """Expand ordinal-encoded `rows`, standardize them, and drop the constant features."""
    points = scales.scaling.apply(ordinal.expand_codes(rows))
    return points[:, ~scales.scaling.constant] if scales.scaling.constant.any() else points


def _fit_component_assigner(
    rows: np.ndarray, n_components: int, ordinal: OrdinalMatrix
) -> ComponentAssigner:
    """Cluster shuffled host `rows` by k-means, then reassign each to its most likely component."""
    with limit_blas_if_small(ordinal.features.count):
        moments = ComponentAssigner(ordinal).compute_moments(rows)
        scales = FeatureScales.from_moments(moments.total, rows, ordinal)
        shrinkage = CovarianceShrinkage(moments.total, scales)
        if n_components > 1:
            points = _standardize_varying_features(rows, ordinal, scales)
            labels = _compute_initial_labels(rows, points, n_components)
            moments = ComponentMoments.from_rows(rows, labels, n_components, ordinal)
            initial = ComponentAssigner(ordinal, shrinkage.build_mixture(moments))
            moments = ComponentMoments.from_rows(
                rows, initial.predict_labels(rows), initial.n_components, ordinal
            )
        return ComponentAssigner(ordinal, shrinkage.build_mixture(moments))


def fit_approximate_mixture(
    rows: np.ndarray, n_components: int, columns: ColumnInfo
) -> MixtureScorer:
    """Fit an approximate mixture to shuffled host features, without computing a threshold."""
    mixture = _fit_component_assigner(
        rows, n_components, OrdinalMatrix.from_numeric_columns(columns)
    ).mixture
    assert mixture is not None
    return mixture


def _merge_fold_moments(first: FoldMoments, second: FoldMoments) -> FoldMoments:
    shared = {fold: first[fold].merge(second[fold]) for fold in first if fold in second}
    return first | second | shared


@dataclass(frozen=True)
class MixtureCrossValidator:
    """Fits one block's mixture and computes the held-out scores of its sample."""

    ordinal: OrdinalMatrix
    sample: np.ndarray
    """Ordinal-encoded rows in random order."""
    folds: np.ndarray
    """The fold index of each row of `sample`."""
    n_components: int
    is_full_dataset: bool
    """Whether `sample` contains every row of the dataset."""

    @cached_property
    def assigner(self) -> ComponentAssigner:
        if self.n_components == 1:
            return ComponentAssigner(self.ordinal)
        rows = self.sample[: self.n_components * _CLUSTERING_ROWS_PER_COMPONENT]
        return _fit_component_assigner(rows, self.n_components, self.ordinal)

    def fit(self, unsampled: FoldMoments, is_independent: bool) -> tuple[MixtureScorer, np.ndarray]:
        """Return the mixture of the sample and `unsampled`, and the sample's held-out scores."""
        n_features = self.ordinal.features.count
        row_limit = min(_RECLUSTER_ROWS_PER_FEATURE * n_features, _CLUSTERING_ROWS_PER_COMPONENT)
        is_small_sample = len(self.sample) <= self.n_components * row_limit
        estimator: _FixedAssignmentEstimator | _ReclusteringEstimator
        with limit_blas_if_small(n_features):
            if self.n_components > 1 and is_small_sample and self.is_full_dataset:
                estimator = _ReclusteringEstimator(self)
            else:
                estimator = _FixedAssignmentEstimator(self, unsampled)
            return estimator(), self._compute_held_out_scores(estimator, is_independent)

    def _compute_held_out_scores(
        self, estimator: "_FixedAssignmentEstimator | _ReclusteringEstimator", is_independent: bool
    ) -> np.ndarray:
        folds = self.folds
        fold_ids = np.unique(folds).tolist()
        if len(fold_ids) == 1:
            return self._score_rows(estimator(), self.sample)
        scores = np.empty(len(folds))
        for fold in fold_ids:
            scores[folds == fold] = self._score_rows(estimator(fold), self.sample[folds == fold])
        is_wide = self.ordinal.features.count >= _BIAS_CORRECTION_MIN_FEATURES
        if is_independent and len(fold_ids) == N_FOLDS and is_wide:
            # A mixture fitted to fewer rows gives higher scores. Holding out a second fold
            # estimates this bias. If it is c / n, the first fold adds 0.6 of what the second adds,
            # and less for small n.
            is_held_out = folds < 2
            two_fold_scores = self._score_rows(estimator(0, 1), self.sample[is_held_out])
            increases = two_fold_scores - scores[is_held_out]
            scores -= _BIAS_CORRECTION_FACTOR * max(np.median(increases), 0)
        return scores

    def _score_rows(self, mixture: MixtureScorer, rows: np.ndarray) -> np.ndarray:
        stack = build_stack([mixture], self.ordinal.layout)

        def write_scores(batch: np.ndarray, out: np.ndarray) -> None:
            stack.compute_scores(self.ordinal.unpack_rows(batch), None, out)

        return MatrixPartition(rows, requested_device="cpu").map_batches(
            write_scores, np.float64, OutputSpec(np.float64), stack.cost
        )


class _FixedAssignmentEstimator:
    """Builds the mixture without the given folds, keeping the component assignment fixed."""

    def __init__(self, validator: MixtureCrossValidator, unsampled: FoldMoments) -> None:
        sample, folds, assigner = validator.sample, validator.folds, validator.assigner
        labels = assigner.predict_labels(sample)
        sampled = {
            fold: ComponentMoments.from_rows(
                sample[folds == fold],
                labels[folds == fold],
                assigner.n_components,
                validator.ordinal,
            )
            for fold in np.unique(folds).tolist()
        }
        self.fold_moments = _merge_fold_moments(sampled, unsampled)
        total = self._merge_training_folds(()).total
        self.scales = FeatureScales.from_moments(total, sample, validator.ordinal)

    def __call__(self, *held_out: int) -> MixtureScorer:
        return _estimate_mixture(self._merge_training_folds(held_out), self.scales)

    def _merge_training_folds(self, held_out: tuple[int, ...]) -> ComponentMoments:
        return reduce(
            ComponentMoments.merge,
            (moments for fold, moments in self.fold_moments.items() if fold not in held_out),
        )


class _ReclusteringEstimator:
    """Builds the mixture without the given folds, clustering the remaining rows again.

    Used for small samples, where each row noticeably influences its own component assignment.
    """

    def __init__(self, validator: MixtureCrossValidator) -> None:
        self.validator = validator
        sample, ordinal = validator.sample, validator.ordinal
        total = ComponentAssigner(ordinal).compute_moments(sample).total
        self.scales = FeatureScales.from_moments(total, sample, ordinal)
        # A component with about as many rows as levels overfits them, so reassignment would move no
        # row. In that case, use the k-means labels directly.
        max_overfit_rows = (
            _OVERFIT_ROWS_PER_LEVEL * validator.n_components * ordinal.level_counts.sum()
        )
        self.points: np.ndarray | None = None
        if len(sample) <= max_overfit_rows:
            self.points = _standardize_varying_features(sample, ordinal, self.scales)

    def __call__(self, *held_out: int) -> MixtureScorer:
        ordinal, n_components = self.validator.ordinal, self.validator.n_components
        is_training = ~np.isin(self.validator.folds, held_out)
        rows = self.validator.sample[is_training]
        if self.points is None:
            labels = _fit_component_assigner(rows, n_components, ordinal).predict_labels(rows)
        else:
            labels = _compute_initial_labels(rows, self.points[is_training], n_components)
        return _estimate_mixture(
            ComponentMoments.from_rows(rows, labels, n_components, ordinal), self.scales
        )


def _estimate_mixture(moments: ComponentMoments, scales: FeatureScales) -> MixtureScorer:
    return CovarianceShrinkage(moments.total, scales).build_mixture(moments)


def fit_mixture(
    dataset: PartitionedDataset[MatrixPartition],
    ordinal: OrdinalMatrix,
    n_components: int | None,
    rate: float,
    seed: int,
) -> FitResult:
    """Fit a Gaussian mixture to each input block.

    Makes at most three passes: to count rows, to sample, and to accumulate the unsampled rows.

    Parameters
    ----------
    dataset : PartitionedDataset
        Ordinal-encoded rows without missing values.
    ordinal : OrdinalMatrix
        Describes the columns of `dataset`.
    n_components : int or None
        Maximum number of components, or None to choose it from the feature count.
    rate : float
        False alarm rate, which determines the sample size.
    seed : int
        Seed for sampling and fold assignment.

    Returns
    -------
    FitResult
        The scorer and the held-out scores of the sample.
    """
    n_features = ordinal.features.count
    if is_single_block(ordinal):
        _check_n_components(n_components, n_features)
    positions = NormalRowIndex.from_dataset(dataset)
    if is_single_block(ordinal) and _is_too_wide(n_components, n_features, positions.n_rows):
        return fit_gaussian(ordinal.expand_dataset(dataset), True, 0, rate, seed)
    sample_indices = positions.sample_indices(
        compute_threshold_sample_size(rate, dataset.columns.count), seed
    )
    sample = positions.take_rows(dataset, sample_indices)
    inliers, fences = drop_outlier_rows(sample, dataset.columns, positions.n_rows)
    run_length = estimate_block_length(inliers)
    if run_length > 1:
        run_length = ceil(run_length * positions.n_rows / len(inliers))
    sample, folds = _shuffle_and_assign_folds(
        inliers, sample_indices[~fences.flag_rows(sample)], run_length, seed
    )
    blocks = split_into_blocks(sample, ordinal)
    validators = {}
    for index, block in enumerate(blocks):
        block_ordinal = ordinal.select_inputs(block.inputs)
        _check_n_components(n_components, block_ordinal.features.count)
        if not _is_too_wide(n_components, block_ordinal.features.count, positions.n_rows):
            # Categories that did not fit in the first block get one Gaussian per block.
            block_components = 1
            if block.is_list or index == 0:
                block_components = n_components or compute_max_auto_components(
                    block_ordinal.features.count
                )
            max_components = len(sample) // _SAMPLE_ROWS_PER_COMPONENT
            block_components = max(min(block_components, max_components), 1)
            rows = take_columns(sample, block.inputs)
            is_full_dataset = positions.n_rows == len(sample_indices)
            validators[index] = MixtureCrossValidator(
                block_ordinal, rows, folds, block_components, is_full_dataset
            )
    unsampled: list[FoldMoments] = [{} for _ in validators]
    if validators and positions.n_rows > len(sample_indices):
        assigners = [
            (blocks[index].inputs, validator.assigner) for index, validator in validators.items()
        ]
        accumulate = _UnsampledRowAccumulator(
            assigners, fences, positions, sample_indices, run_length
        )
        unsampled = dataset.reduce(accumulate, _merge_block_fold_moments)
    block_fits: dict[int, tuple[MatrixScorer, np.ndarray]] = {
        index: validator.fit(moments, run_length == 1)
        for (index, validator), moments in zip(validators.items(), unsampled, strict=True)
    }
    for index, block in enumerate(blocks):
        if index not in block_fits:
            block_fits[index] = _fit_block_gaussian(
                mask_outlier_rows(dataset, fences), sample, ordinal, block, rate, seed
            )
    return _combine_block_fits([block_fits[index] for index in range(len(blocks))], blocks, ordinal)


def compute_max_auto_components(n_features: int) -> int:
    """Return the default limit on components. Each costs n_features^2 in memory and per row."""
    return min(_MAX_AUTO_COMPONENTS, _MAX_AUTO_COVARIANCE_ENTRIES // n_features**2)


def _check_n_components(n_components: int | None, n_features: int) -> None:
    if n_components is None:
        return
    max_components = _MAX_MIXTURE_FEATURES**2 // n_features**2
    if n_components > max_components:
        alternative = f" or at most {max_components:,}" * bool(max_components)
        raise ValueError(
            f'n_components must be "auto"{alternative} for {n_features:,} columns, '
            f"got {n_components}."
        )


def _is_too_wide(n_components: int | None, n_features: int, n_rows: int) -> bool:
    """Return whether to fit a single Gaussian, which needs no full covariance for wide data."""
    return n_components is None and (
        n_features > _MAX_MIXTURE_FEATURES
        or (compute_max_auto_components(n_features) <= 1 and n_rows <= n_features)
    )


def _fit_block_gaussian(
    dataset: PartitionedDataset[MatrixPartition],
    sample: np.ndarray,
    ordinal: OrdinalMatrix,
    block: InputBlock,
    rate: float,
    seed: int,
) -> tuple[MatrixScorer, np.ndarray]:
    """Fit a single Gaussian to `block`. Return it and the sample's leave-one-out scores."""
    block_ordinal = ordinal.select_inputs(block.inputs)
    rows = block_ordinal.expand_dataset(
        dataset.convert_partitions(
            partial(_select_partition_columns, block.inputs), block_ordinal.columns
        )
    )
    scorer = fit_gaussian(rows, True, 0, rate, seed).scorer
    features = MatrixPartition(
        block_ordinal.expand_codes(take_columns(sample, block.inputs)), requested_device="cpu"
    )
    assert isinstance(scorer, MatrixScorer)
    return scorer, score_partition_loo(scorer, features)


def _select_partition_columns(inputs: np.ndarray, partition: MatrixPartition) -> MatrixPartition:
    return replace(partition, rows=take_columns(partition.rows, inputs), names=None)


def _combine_block_fits(
    block_fits: list[tuple[MatrixScorer, np.ndarray]],
    blocks: list[InputBlock],
    ordinal: OrdinalMatrix,
) -> FitResult:
    """Combine the block scorers into a weighted sum.

    A vector column is down-weighted until the tail range of its scores is at most that of the other
    blocks combined.
    """
    scorers = tuple(scorer for scorer, _ in block_fits)
    scores = np.array([held_out for _, held_out in block_fits])
    if len(block_fits) == 1:
        # If every column is constant, all scores are equal. Raise the threshold floor so that a
        # deviation within a column's tolerance is not flagged.
        all_constant = np.all(getattr(scorers[0], "constant", False))
        return FitResult(
            scorers[0], scores[0], min_threshold=scores.min() + 0.5 if all_constant else -np.inf
        )
    is_vector = np.array([block.is_list for block in blocks])
    medians, upper = np.quantile(scores, _TAIL_QUANTILES, axis=1, method="lower")
    other_quantiles = np.quantile(scores[~is_vector].sum(axis=0), _TAIL_QUANTILES, method="lower")
    tail_range = max(np.ptp(other_quantiles), _MIN_TAIL_RANGE)
    weights = np.where(is_vector, tail_range / np.maximum(upper - medians, tail_range), 1)
    floors = np.where(is_vector, medians, NO_FLOOR)
    block_indices = np.empty(ordinal.columns.count, int)
    for index, block in enumerate(blocks):
        block_indices[block.inputs] = index
    scorer = SumScorer(
        scorers=scorers,
        block_indices=block_indices[ordinal.input_indices],
        weights=weights,
        floors=floors,
    )
    return FitResult(scorer, weights @ np.maximum(scores, floors[:, None]))


def _shuffle_and_assign_folds(
    sample: np.ndarray, positions: np.ndarray, run_length: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shuffled sample and the fold index of each row.

    Serially correlated rows are held out in contiguous runs of `run_length`. Otherwise the result
    does not depend on the input order, and the duplicates of a row share a fold unless that row is
    expected to recur in new data.
    """
    rng = np.random.default_rng(seed)
    if run_length > 1:
        order = rng.permutation(len(sample))
        return sample[order], assign_block_folds(positions[order], run_length)
    indices, counts = find_unique_rows(sample)
    unique_ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    is_recurring = flag_recurring_rows(sample[indices], counts)[unique_ids]
    folds = np.where(
        is_recurring, np.arange(len(unique_ids)), rng.permutation(len(counts))[unique_ids]
    )
    return sample[indices[unique_ids]], folds % N_FOLDS


@dataclass(frozen=True)
class _UnsampledRowAccumulator:
    """Computes each block's fold moments over a partition's inliers that are not in the sample."""

    blocks: list[tuple[np.ndarray, ComponentAssigner]]
    fences: OutlierFences
    positions: NormalRowIndex
    sample_indices: np.ndarray
    run_length: int

    def __call__(self, partition: MatrixPartition) -> list[FoldMoments]:
        # Only the sample is scored, so independent unsampled rows go in an extra fold that is never
        # held out.
        masks: dict[int, np.ndarray | bool] = {N_FOLDS: True}
        if self.run_length > 1:
            folds = assign_block_folds(
                self.positions.get_partition_indices(partition), self.run_length
            )
            masks = {fold: folds == fold for fold in np.flatnonzero(np.bincount(folds)).tolist()}
        moments = {
            fold: self._reduce_partition(
                self.positions.select_rows(partition, mask, self.sample_indices)
            )
            for fold, mask in masks.items()
        }
        return [
            {fold: moments[fold][block] for fold in moments} for block in range(len(self.blocks))
        ]

    def _reduce_partition(self, partition: MatrixPartition) -> list[ComponentMoments]:
        ns, scratch, min_rows = np.array([assigner.cost for _, assigner in self.blocks]).T
        cost = RowCost(
            float(ns.sum()), int(scratch.max()) + 24 * partition.n_columns, int(min_rows.max())
        )
        zeros = [
            ComponentMoments.zeros(assigner.n_components, assigner.ordinal.features.count)
            for _, assigner in self.blocks
        ]
        return partition.reduce_batches(
            partial(self._compute_batch_moments, zeros), _merge_block_moments, zeros, cost
        )

    def _compute_batch_moments(
        self, zeros: list[ComponentMoments], rows: Array
    ) -> list[ComponentMoments]:
        rows = rows[~self.fences.flag_rows(rows)]
        if not rows.shape[0]:
            return zeros
        return [
            assigner.compute_moments(take_columns(rows, inputs)) for inputs, assigner in self.blocks
        ]


def _merge_block_moments(
    first: list[ComponentMoments], second: list[ComponentMoments]
) -> list[ComponentMoments]:
    return list(map(ComponentMoments.merge, first, second))


def _merge_block_fold_moments(
    first: list[FoldMoments], second: list[FoldMoments]
) -> list[FoldMoments]:
    return list(map(_merge_fold_moments, first, second))

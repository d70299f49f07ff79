"""Fit a Gaussian from mergeable moments, at once or incrementally.

The outlier fences come from a sample, and are widened for the rows outside it. Among millions of
rows, an outlier that adds less than about 4% to its column's variance may therefore be kept.

`partial_fit` equals `fit` while the sample holds every row. After that, it filters each batch by
the fences of all rows so far, and restores the excluded rows once none of them is an outlier any
longer. A model file does not record excluded rows. After `load`, until the new rows outnumber the
old ones, the fences are at 10 times the largest distance in the file.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import FitResult, select_dtype
from gpu_anomaly.algorithms.gaussian.scorer import (
    GaussianMoments,
    GaussianScorer,
    LowRankMoments,
    WideGaussianScorer,
    build_gaussian_scorer,
    compute_gaussian_moments,
    get_column_variances,
    merge_gaussian_moments,
    to_dense_moments,
)
from gpu_anomaly.algorithms.gaussian.trimming import fit_trimmed_gaussian
from gpu_anomaly.algorithms.scoring import score_partition, score_partition_loo
from gpu_anomaly.algorithms.training import mask_outlier_rows, warn_about_outliers
from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import ColumnInfo, PartitionedDataset
from gpu_anomaly.execution.sampling import require_normal_rows, sample_partition
from gpu_anomaly.stats.autocorrelation import assign_block_folds, estimate_block_length
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.stats.order_statistics import compute_tail_size, select_largest
from gpu_anomaly.stats.outliers import (
    MAX_OUTLIER_FRACTION,
    MIN_OUTLIER_RATIO,
    OutlierFences,
    fit_outlier_fences,
)
from gpu_anomaly.stats.sampling import ReservoirSample, compute_threshold_sample_size
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import TRANSIENT, ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.warnings import warn

_MIN_FOLD_VARIANCE_RATIO = 1e-6  # of a direction's variance in the training folds to its total

_VARIANCE_Z_THRESHOLD = 5  # standard errors by which a table's variance may exceed its sample's
_CONTAMINATED_VARIANCE_RATIO = 4  # to the variance of the sampled inliers

MAX_FULL_COLUMNS = 10_000


def _compute_blocked_cv_distances(
    scorer: GaussianScorer, rows: np.ndarray, block_length: int, columns: ColumnInfo
) -> np.ndarray | None:
    """Compute each row's squared Mahalanobis distance under a Gaussian fitted to the other folds.

    A direction that varies in only one fold, such as a rare flag, keeps its in-sample variance.
    Otherwise it would give infinite distances, and therefore a threshold that flags nothing.

    Parameters
    ----------
    scorer : GaussianScorer
        Gaussian fitted to all rows.
    rows : ndarray of shape (n_rows, n_columns)
        Training rows, in time order.
    block_length : int
        Number of consecutive rows that share a fold.
    columns : ColumnInfo
        Description of the columns.

    Returns
    -------
    ndarray of shape (n_rows,) or None
        None if the other folds have too few rows to fit.
    """
    folds = assign_block_folds(np.arange(len(rows)), block_length)
    squared_distances = np.empty(len(rows))
    is_fitted = scorer.compute_squared_distances(rows) <= scorer.cutoff
    if scorer.is_full and scorer.shrinkage:
        for fold in np.unique(folds):
            train = rows[is_fitted & (folds != fold)]
            if not len(train):
                return None
            moments = compute_gaussian_moments(
                MatrixPartition(train, requested_device="cpu"), full=True
            )
            fold_scorer = build_gaussian_scorer(moments, train, columns, scorer.inflation)
            test = np.where(fold_scorer.constant, fold_scorer.shift, rows[folds == fold])
            squared_distances[folds == fold] = fold_scorer.compute_squared_distances(test)
        return squared_distances
    points = (
        scorer.scale_rows(rows) @ scorer.whitening.T if scorer.is_full else scorer.scale_rows(rows)
    )
    n_dims = len(scorer.whitening) or 1
    n_fitted = int(is_fitted.sum())
    mean, covariance = _compute_mean_and_covariance(points[is_fitted], scorer.is_full)
    for fold in np.unique(folds):
        train = points[is_fitted & (folds != fold)]
        if (n_train := len(train)) <= n_dims + 2:
            return None
        train_mean, train_covariance = _compute_mean_and_covariance(train, scorer.is_full)
        test = points[folds == fold] - (train_mean - mean)
        if scorer.is_full:
            train_variances, axes = np.linalg.eigh(train_covariance)
            test = test @ axes
            variances = np.sum(axes * (covariance @ axes), axis=0)
        else:
            train_variances, variances = train_covariance, covariance
        # Variance ratios preserve the regularization of the fit, and its use of unsampled rows.
        min_variances = _MIN_FOLD_VARIANCE_RATIO * np.maximum(variances, _MIN_FOLD_VARIANCE_RATIO)
        varies = train_variances > min_variances
        ratios = np.divide(variances, train_variances, out=np.ones(len(variances)), where=varies)
        # A smaller training set gives larger distances even if the rows are independent.
        size_correction = (
            (n_train - n_dims - 2) / (n_train + 1) * (n_fitted + 1) / (n_fitted - n_dims - 2)
        )
        squared_distances[folds == fold] = test**2 @ ratios * size_correction
    return squared_distances


def _compute_mean_and_covariance(points: np.ndarray, full: bool) -> tuple[np.ndarray, np.ndarray]:
    mean = points.mean(axis=0)
    offsets = points - mean
    return mean, (offsets.T @ offsets if full else np.sum(offsets**2, axis=0)) / len(points)


@dataclass(frozen=True)
class LoadedGaussianState:
    """Statistics that replace the earlier rows after `load`, since a model file stores no rows."""

    scorer: GaussianScorer
    moments: GaussianMoments
    distances: ReservoirSample
    outlier_fences: OutlierFences


@dataclass(frozen=True)
class GaussianSummary:
    """Mergeable summary of the training rows.

    Attributes
    ----------
    moments : Moments or LowRankMoments
        Moments of all rows. Current outliers may later prove to be a second normal mode.
    inlier_moments : Moments or LowRankMoments
        Moments without the outlier rows.
    sample : ReservoirSample
        Sample of all rows since `load`, in their original order.
    loaded : LoadedGaussianState or None
        Statistics of the rows before `load`.
    """

    moments: GaussianMoments
    inlier_moments: GaussianMoments
    sample: ReservoirSample
    loaded: LoadedGaussianState | None = None

    @classmethod
    def from_partition(
        cls, partition: MatrixPartition, full: bool, sample_size: int, seed: list[int]
    ) -> "GaussianSummary":
        moments = compute_gaussian_moments(partition, full)
        return cls(moments, moments, sample_partition(partition, sample_size, seed))

    def merge(self, other: "GaussianSummary") -> "GaussianSummary":
        """Merge two summaries. All rows count as inliers until `_filter_summary_outliers`."""
        moments = merge_gaussian_moments(self.moments, other.moments)
        return GaussianSummary(moments, moments, self.sample.merge(other.sample), self.loaded)

    @property
    def n_new_rows(self) -> int:
        """Number of rows added since `load`, or of all rows if the model was not loaded."""
        return self.moments.count - (self.loaded.moments.count if self.loaded else 0)

    def compute_fences(self, columns: ColumnInfo) -> OutlierFences:
        """Return the loaded fences while they still apply, or else fit fences to the sample."""
        rows = self.sample.rows
        if self.loaded and 2 * self.n_new_rows < self.moments.count:
            loaded_fences = self.loaded.outlier_fences
            if (
                loaded_fences.flag_rows(rows).mean() * self.n_new_rows
                <= MAX_OUTLIER_FRACTION * self.moments.count
            ):
                return replace(
                    loaded_fences, has_outliers=loaded_fences.flag_values(rows).any(axis=0)
                )
        return fit_outlier_fences(rows, self.n_new_rows, columns.prescaled_mask)


@dataclass(frozen=True)
class OutlierFilterResult:
    """The result of `_filter_summary_outliers`.

    Attributes
    ----------
    summary : GaussianSummary
        Summary whose `inlier_moments` exclude the outlier rows.
    sample : ReservoirSample
        Sample of the inlier rows.
    dataset : PartitionedDataset
        Dataset in which only inlier rows are marked as normal.
    outlier_fences : OutlierFences or None
        None if no row is an outlier.
    """

    summary: GaussianSummary
    sample: ReservoirSample
    dataset: PartitionedDataset[MatrixPartition]
    outlier_fences: OutlierFences | None = None


def _filter_summary_outliers(
    dataset: PartitionedDataset[MatrixPartition],
    summary: GaussianSummary,
    previous: GaussianSummary | None,
    full: bool,
) -> OutlierFilterResult:
    """Exclude the outlier rows from a summary, with a warning if there are new ones.

    The dataset is read again only if the sample contains an outlier, or has less variance than the
    dataset. An outlier that is too rare to inflate its column's variance is therefore kept.

    Parameters
    ----------
    dataset : PartitionedDataset
        Rows of the current call.
    summary : GaussianSummary
        Summary of the previous rows and `dataset` together.
    previous : GaussianSummary or None
        Summary of the previous rows, for `partial_fit`.
    full : bool
        True for a full covariance, and False for a diagonal one.

    Returns
    -------
    OutlierFilterResult
    """
    sample = summary.sample
    outlier_fences = summary.compute_fences(dataset.columns)
    outlier_columns = outlier_fences.has_outliers.copy()
    sample_is_complete = len(sample.rows) == summary.n_new_rows
    n_rows = summary.moments.count
    if outlier_columns.any():
        is_inlier = ~outlier_fences.flag_rows(sample.rows)
        sample = ReservoirSample(sample.size, sample.keys[is_inlier], sample.rows[is_inlier])
    inliers = MatrixPartition(sample.rows, requested_device="cpu")
    if not sample_is_complete and len(sample.rows):
        outlier_columns |= _flag_inflated_variances(summary.moments, sample.rows, outlier_fences)
    if not outlier_columns.any():
        return OutlierFilterResult(summary, sample, dataset)
    if sample_is_complete:
        moments = compute_gaussian_moments(inliers, full)
        previous_moments = summary.loaded.moments if summary.loaded else None
    else:
        dataset = mask_outlier_rows(dataset, outlier_fences)
        if dataset.is_in_memory and not previous and dataset.count_normal_rows() == n_rows:
            # Among many columns, some variances appear inflated by chance.
            return OutlierFilterResult(summary, sample, dataset)
        summarize = partial(compute_gaussian_moments, full=full)
        moments = dataset.reduce(summarize, merge_gaussian_moments)
        previous_moments = previous.inlier_moments if previous else None
    moments = merge_gaussian_moments(previous_moments, moments) if previous_moments else moments
    if previous and not (sample_is_complete or summary.loaded):
        is_contaminated = _flag_inflated_variances(
            moments, sample.rows, outlier_fences, _CONTAMINATED_VARIANCE_RATIO
        )
        if (is_contaminated & outlier_fences.has_outliers).any():
            # These outliers were too frequent to be excluded when their batch arrived. They are in
            # the accumulated moments, so estimate the moments from the sample instead.
            n_inliers = round(n_rows * is_inlier.mean())
            estimate = to_dense_moments(compute_gaussian_moments(inliers, full))
            moments = Moments(n_inliers, estimate.mean, estimate.covariance * n_inliers)
    n_outliers = n_rows - moments.count
    if not n_outliers:
        return OutlierFilterResult(summary, sample, dataset)
    if n_outliers > (previous.moments.count - previous.inlier_moments.count if previous else 0):
        warn_about_outliers(n_outliers, f"{n_rows:,}", outlier_columns, dataset.columns)
    radius = np.where(outlier_columns, outlier_fences.radius, np.inf)
    return OutlierFilterResult(
        replace(summary, inlier_moments=moments),
        sample,
        dataset,
        replace(outlier_fences, radius=radius),
    )


def _flag_inflated_variances(
    moments: GaussianMoments, inliers: np.ndarray, outlier_fences: OutlierFences, factor: float = 1
) -> np.ndarray:
    """Return a mask of the columns whose variance exceeds `factor` times that of `inliers`.

    The excess must be significant, and large enough to come from a value beyond the fences.
    """
    reference = compute_gaussian_moments(
        MatrixPartition(inliers, requested_device="cpu"), full=False
    )
    reference_variances = get_column_variances(reference)
    gaussian_error = reference_variances * np.sqrt(2 / len(inliers))
    with np.errstate(over="ignore", invalid="ignore"):
        variances = np.nan_to_num(get_column_variances(moments), nan=np.inf)
        excess = variances - factor * reference_variances
        is_significant = excess > _VARIANCE_Z_THRESHOLD * gaussian_error
        is_inflated = is_significant & (excess * moments.count > outlier_fences.radius**2 / 2)
        # Heavy tails have a larger standard error, so retest with the empirical one.
        squares = (inliers[:, is_inflated] - reference.mean[is_inflated]) ** 2
        max_excess = _VARIANCE_Z_THRESHOLD * squares.std(axis=0) / np.sqrt(len(inliers))
        is_inflated[is_inflated] = ~(excess[is_inflated] <= max_excess)
    return is_inflated


@dataclass(frozen=True, eq=False, kw_only=True)
class GaussianFitState(FrozenState):
    """The state that `update_gaussian` needs in addition to the scorer.

    Attributes
    ----------
    scatter : ndarray of shape (n_columns, n_columns), (n_columns, 1) or (n_columns, 0)
        Scatter matrix. It has one column for a diagonal model, and none for a wide model, whose
        scorer stores the moments.
    sample_keys : ndarray of shape (n_sampled,)
        Random keys of a sample of the training rows.
    sample_scores : ndarray of shape (n_sampled,)
        Leave-one-out scores of that sample, minus the scorer's offset. After `load`, `partial_fit`
        uses them instead of the rows to compute the new threshold.
    summary : GaussianSummary or None
        In-memory summary of the training rows. It is not saved.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        "scatter": ("float64", ("d", "columns")),
        "sample_keys": ("float64", ("s",)),
        "sample_scores": ("float64", ("s",)),
    }

    scatter: np.ndarray
    sample_keys: np.ndarray
    sample_scores: np.ndarray
    summary: GaussianSummary | None = field(default=None, metadata=TRANSIENT)

    def get_moments(self, scorer: GaussianScorer) -> GaussianMoments:
        """Return the moments of the rows to which `scorer` was fitted."""
        if isinstance(scorer, WideGaussianScorer):
            return scorer.moments
        expected_shape = (scorer.n_columns, scorer.n_columns if scorer.is_full else 1)
        if self.scatter.shape != expected_shape:
            raise ValueError(f"scatter must have shape {expected_shape}, got {self.scatter.shape}")
        scatter = self.scatter if scorer.is_full else self.scatter[:, 0]
        return Moments(scorer.count, scorer.shift, scatter)

    def compute_covariance(self, scorer: GaussianScorer) -> np.ndarray:
        """Return the covariance that `scorer` uses, including its inflation and shrinkage."""
        covariance = to_dense_moments(self.get_moments(scorer)).covariance * scorer.inflation
        if scorer.is_full and scorer.shrinkage:
            covariance *= 1 - scorer.shrinkage
            np.fill_diagonal(covariance, np.where(scorer.constant, 0, scorer.scale**2))
        return covariance

    def restore_summary(self, scorer: GaussianScorer, rate: float) -> GaussianSummary:
        """Return the in-memory summary, or reconstruct one from the saved fields."""
        if self.summary:
            return self.summary
        n_columns = scorer.n_columns
        moments = self.get_moments(scorer)
        sample_size = compute_threshold_sample_size(rate, n_columns)
        empty_sample = ReservoirSample(sample_size, np.empty(0), np.empty((0, n_columns)))
        # The Mahalanobis distance of a row bounds the z-score of each of its columns.
        radius = MIN_OUTLIER_RATIO * np.sqrt(2 * self.sample_scores.max(initial=0)) * scorer.scale
        is_reliable = ~scorer.constant & (radius > 0) & _has_stable_distances(scorer.count, scorer)
        radius = np.where(is_reliable, radius, np.inf)
        outlier_fences = OutlierFences(scorer.shift, radius, np.zeros(n_columns, bool))
        distances = ReservoirSample(sample_size, self.sample_keys, self.sample_scores)
        loaded = LoadedGaussianState(scorer, moments, distances, outlier_fences)
        return GaussianSummary(moments, moments, empty_sample, loaded)


def fit_gaussian(
    dataset: PartitionedDataset[MatrixPartition], full: bool, trim: float, rate: float, seed: int
) -> FitResult:
    """Fit a Gaussian to the normal rows of `dataset`.

    Parameters
    ----------
    dataset : PartitionedDataset
        Training rows.
    full : bool
        True for a full covariance, and False for a diagonal one.
    trim : float
        Fraction of the rows with the largest distances to exclude from the fit.
    rate : float
        Target false alarm rate.
    seed : int
        Random seed.

    Returns
    -------
    FitResult
    """
    summary = _summarize_dataset(dataset, full, trim, rate, [seed, 0])
    require_normal_rows(summary.moments.count)
    filtered = _filter_summary_outliers(dataset, summary, None, full)
    return _finalize_gaussian_fit(filtered, trim, rate, exact_threshold=dataset.is_in_memory)


def update_gaussian(
    dataset: PartitionedDataset[MatrixPartition],
    scorer: GaussianScorer,
    state: GaussianFitState,
    rate: float,
    seed: int,
) -> FitResult | None:
    """Add the normal rows of `dataset` to an earlier fit.

    Parameters
    ----------
    dataset : PartitionedDataset
        New training rows.
    scorer : GaussianScorer
        Scorer of the earlier fit.
    state : GaussianFitState
        State of the earlier fit.
    rate : float
        Target false alarm rate.
    seed : int
        Random seed.

    Returns
    -------
    FitResult or None
        The fit to the earlier and the new rows. None if `dataset` has no normal rows.
    """
    previous = state.restore_summary(scorer, rate)
    summary = _summarize_dataset(dataset, scorer.is_full, 0, rate, [seed, previous.moments.count])
    if not summary.moments.count:
        return None
    filtered = _filter_summary_outliers(dataset, previous.merge(summary), previous, scorer.is_full)
    return _finalize_gaussian_fit(filtered, 0, rate, exact_threshold=False)


def _summarize_dataset(
    dataset: PartitionedDataset[MatrixPartition],
    full: bool,
    trim: float,
    rate: float,
    seed: list[int],
) -> GaussianSummary:
    n_columns = dataset.columns.count
    if full and n_columns > MAX_FULL_COLUMNS:
        raise ValueError(
            f'covariance="full" is limited to {MAX_FULL_COLUMNS:,} columns, and X has '
            f'{n_columns:,}. Use covariance="diagonal" or NearestSelf.'
        )
    sample_size = max(
        compute_threshold_sample_size(rate, n_columns), 4 * n_columns if trim and full else 0
    )
    summarize = partial(
        GaussianSummary.from_partition, full=full, sample_size=sample_size, seed=seed
    )
    return dataset.reduce(summarize, GaussianSummary.merge)


def _finalize_gaussian_fit(
    filtered: OutlierFilterResult, trim: float, rate: float, exact_threshold: bool
) -> FitResult:
    """Build the scorer and the scores for its threshold.

    With `exact_threshold`, a further pass scores every row instead of only the sample.
    """
    dataset = filtered.dataset
    moments = filtered.summary.inlier_moments
    sample = filtered.sample
    n_columns = dataset.columns.count
    n_rows = moments.count
    scorer = build_gaussian_scorer(moments, sample.rows, dataset.columns)
    if trim:
        scorer, moments = fit_trimmed_gaussian(dataset, moments, sample.rows, trim)
    elif filtered.outlier_fences:
        cutoff = _compute_outlier_cutoff(scorer, filtered.outlier_fences, sample.rows)
        scorer = replace(scorer, cutoff=cutoff)
    if scorer.is_full and scorer.shrinkage:
        warn(
            f"{moments.count} row(s) are too few for a full covariance of {n_columns} columns, so "
            f"correlations were shrunk by {scorer.shrinkage:.0%} (Ledoit-Wolf)."
        )
    block_length = estimate_block_length(sample.rows)
    distances = _cross_validate_sample(
        scorer, sample, block_length, filtered.summary.loaded, dataset.columns
    )
    scores = distances.rows + scorer.offset
    if exact_threshold and len(scores) < n_rows and block_length == 1:
        # The sample gives a likely lower bound on the threshold. Only rows above it are rescored.
        n_required = compute_tail_size(n_rows, rate) + 2
        for min_score in (np.quantile(scores, max(1 - 2 * rate, 0)), scorer.offset):
            collect = partial(_collect_top_loo_scores, scorer, n_required, min_score)
            scores = dataset.reduce(collect, np.append)
            if np.count_nonzero(scores >= min_score) >= n_required:
                break
    else:
        n_rows = len(scores)
    order = np.argsort(distances.keys)  # so that the model file does not reveal the row order
    if isinstance(moments, LowRankMoments):
        scatter = np.empty((n_columns, 0))
    else:
        scatter = moments.scatter.reshape(n_columns, -1)
    state = GaussianFitState(
        scatter=scatter,
        sample_keys=distances.keys[order],
        sample_scores=distances.rows[order],
        summary=None if trim else filtered.summary,
    )
    # If all columns are constant, all scores are equal. The floor allows for their tolerance.
    min_threshold = scorer.offset + 0.5 if scorer.constant.all() else -np.inf
    return FitResult(scorer, scores, n_rows, min_threshold, state)


def _compute_outlier_cutoff(
    scorer: GaussianScorer, outlier_fences: OutlierFences, inliers: np.ndarray
) -> float:
    """Return a squared distance that separates the fitted rows from the excluded outliers."""
    fence_distances = outlier_fences.radius - np.abs(outlier_fences.center - scorer.shift)
    nearest_fence = np.min(fence_distances / scorer.scale)
    scores = score_partition(scorer, MatrixPartition(inliers, requested_device="cpu"))
    max_inlier_distance = 2 * (scores.max(initial=scorer.offset) - scorer.offset)
    return float(max(min(nearest_fence, 1e100) ** 2, max_inlier_distance * (1 + 1e-9)))


def _has_stable_distances(n_rows: int, scorer: GaussianScorer) -> bool:
    """Return whether leave-one-out distances from `n_rows` rows are precise enough to reuse."""
    return n_rows >= 2 * (scorer.n_columns if scorer.is_full else 1) + 10


def _cross_validate_sample(
    scorer: GaussianScorer,
    sample: ReservoirSample,
    block_length: int,
    loaded: LoadedGaussianState | None,
    columns: ColumnInfo,
) -> ReservoirSample:
    """Return a sample of out-of-sample scores, minus the score at the mean."""
    # After `load` the sample has only new rows, so blocking is used only once they are a majority.
    use_blocks = block_length > 1 and not (loaded and 2 * loaded.moments.count > scorer.count)
    squared_distances = None
    if use_blocks:
        squared_distances = _compute_blocked_cv_distances(
            scorer, sample.rows, block_length, columns
        )
    if squared_distances is None:
        scores = score_partition_loo(scorer, MatrixPartition(sample.rows, requested_device="cpu"))
        squared_distances = 2 * (scores - scorer.offset)
    new_distances = replace(sample, rows=squared_distances / 2)
    if loaded is None or not _has_stable_distances(n_old := loaded.moments.count, scorer):
        return new_distances
    # With n rows and p columns, squared leave-one-out distances are (n + 1) / (n - p - 2) times
    # those under the true parameters.
    n_dims = len(scorer.whitening) or 1
    n_rows = scorer.count
    factor = (n_rows + 1) / (n_rows - n_dims - 2) * (n_old - n_dims - 2) / (n_old + 1)
    old_distances = _transfer_distances(2 * factor * loaded.distances.rows, loaded.scorer, scorer)
    return new_distances.merge(replace(loaded.distances, rows=old_distances / 2))


def _transfer_distances(
    squared_distances: np.ndarray, old_scorer: GaussianScorer, new_scorer: GaussianScorer
) -> np.ndarray:
    """Convert squared distances under `old_scorer` to squared distances under `new_scorer`.

    The directions of the rows are not stored, so random directions are used.
    """
    shape = (len(squared_distances), old_scorer.n_columns)
    points = np.random.default_rng(0).normal(size=shape) * ~old_scorer.constant
    points *= np.sqrt(squared_distances.clip(0) / np.sum(points**2, axis=1).clip(1e-300))[:, None]
    if old_scorer.is_full:
        points = np.linalg.solve(old_scorer.whitening, points.T).T
    rows = MatrixPartition(old_scorer.shift + points * old_scorer.scale, requested_device="cpu")
    return 2 * (score_partition(new_scorer, rows) - new_scorer.offset)


def _collect_top_loo_scores(
    scorer: GaussianScorer, count: int, min_score: float, partition: MatrixPartition
) -> np.ndarray:
    """Return a superset of the `count` largest leave-one-out scores that reach `min_score`.

    Memory use does not grow with the size of `partition`.
    """
    dtype = select_dtype(scorer, partition.rows)
    min_in_sample_score = scorer.compute_in_sample_lower_bound(min_score)

    def score_batch(rows: Array) -> list[np.ndarray]:
        device = get_device(rows)
        xp = device.xp
        in_sample_scores = device.empty((rows.shape[0],), dtype)
        scorer.compute_scores(rows, in_sample_scores)
        candidates = xp.nonzero(in_sample_scores >= min_in_sample_score)[0]
        rows = device.cast(xp.take(rows, candidates, axis=0), np.float64)
        scores = device.empty((rows.shape[0],), np.float64)
        scorer.compute_loo_scores(rows, scores)
        return [device.get(scores)]

    def merge_scores(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
        chunks = left + right
        exceeds_limit = sum(map(len, chunks)) > 4 * count + 2**18
        return [select_largest(np.concatenate(chunks), count)] if exceeds_limit else chunks

    cost = scorer.cost._replace(scratch_bytes=4 * partition.n_columns + 16)
    initial: list[np.ndarray] = []
    chunks = partition.reduce_batches(
        score_batch, merge_scores, initial, cost, dtype, function_checks_finite=True
    )
    return np.concatenate(chunks)

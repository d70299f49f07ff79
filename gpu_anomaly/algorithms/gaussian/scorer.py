"""Gaussian scorers, dense and low-rank. The score is the negative log density.

It never forms a matrix of shape (n_columns, n_columns).
"""

from dataclasses import dataclass
from functools import cached_property
from math import log, pi, sqrt
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import KernelScorer, Scorer, select_dtype, write_squares
from gpu_anomaly.algorithms.training import compute_partition_moments
from gpu_anomaly.execution.batching import MatrixPartition, RowCost
from gpu_anomaly.execution.dataset import ColumnInfo
from gpu_anomaly.execution.threads import limit_blas_if_small
from gpu_anomaly.kernels.array_api.mixtures import gather_rows, impute_by_pattern
from gpu_anomaly.kernels.dispatch import ScoreKernel, get_kernel
from gpu_anomaly.kernels.specs import (
    ImputationSpec,
    MixtureBatch,
    MixtureSpec,
    Scaling,
    WhiteningSpec,
)
from gpu_anomaly.stats.covariance import (
    build_column_scaling,
    compute_correlation,
    compute_ledoit_wolf_shrinkage,
    compute_whitening_matrix,
    estimate_rounding_noise,
)
from gpu_anomaly.stats.moments import Moments
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import require_finite

UNIT_RIDGE = 0.02  # bounds the score of an indicator that is always 0 in the training rows
_NO_CUTOFF = float(np.finfo(np.float64).max)

_ALWAYS_DENSE_COLUMNS = 256  # up to this width a dense covariance is small and has a fused kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class GaussianScorer(KernelScorer):
    """Scores a scaled row z as ``offset + |whitening @ z|^2 / 2``.

    Attributes
    ----------
    whitening : ndarray of shape (n_columns, n_columns) or (0, 0)
        Upper triangular whitening matrix of the scaled rows. Empty for a diagonal model.
    offset : float
        Score at the mean.
    count : int
        Number of rows in the fit.
    shrinkage : float
        Weight of the identity in the correlation matrix. It is 1 for a diagonal model.
    inflation : float
        Consistency factor that multiplies the covariance to compensate for trimming.
    cutoff : float
        Squared distance above which a training row was excluded, by trimming or as an outlier.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **KernelScorer.ARRAYS,
        "whitening": ("float64", ("w", "w")),
        "offset": ("float64", ()),
        "count": ("int64", ()),
        "shrinkage": ("float64", ()),
        "inflation": ("float64", ()),
        "cutoff": ("float64", ()),
    }

    whitening: np.ndarray
    offset: float
    count: int
    shrinkage: float
    inflation: float = 1.0
    cutoff: float = _NO_CUTOFF

    @classmethod
    def from_moments(
        cls,
        moments: Moments,
        rows: np.ndarray,
        columns: ColumnInfo,
        inflation: float = 1.0,
    ) -> "GaussianScorer":
        """Build the scorer from `moments`. `rows` is a sample of the rows that they summarize."""
        covariance = moments.covariance * inflation
        n_columns = len(moments.mean)
        full = covariance.ndim == 2
        if columns.prescaled_mask is not None:
            ridge = UNIT_RIDGE * columns.prescaled_mask
            covariance = covariance + (np.diag(ridge) if full else ridge)
        std = np.sqrt(np.diagonal(covariance) if full else covariance)
        scaling = build_column_scaling(moments.mean, std, columns.names)
        whitening = np.empty((0, 0))
        log_determinant = 0.0
        shrinkage = float(not full)
        if full:
            correlation = compute_correlation(covariance, scaling)
            if moments.count <= n_columns + 1:
                off_diagonal = float(np.sum(correlation**2)) - n_columns
                shrinkage = compute_ledoit_wolf_shrinkage(
                    off_diagonal, scaling, rows, moments.count
                )
                correlation = (1 - shrinkage) * correlation + shrinkage * np.eye(n_columns)
            with limit_blas_if_small(n_columns):
                noise = estimate_rounding_noise(scaling)
                training_noise = estimate_rounding_noise(scaling, rows)
                whitening, log_determinant = compute_whitening_matrix(
                    correlation, noise, training_noise
                )
        log_scale = float(np.log(scaling.scale).sum())
        return cls(
            shift=scaling.shift,
            scale=scaling.scale,
            constant=scaling.constant,
            whitening=whitening,
            offset=(n_columns * log(2 * pi) + log_determinant) / 2 + log_scale,
            count=moments.count,
            shrinkage=shrinkage,
            inflation=inflation,
        )

    @property
    def is_full(self) -> bool:
        return self.whitening.size > 0

    @property
    def is_trimmed(self) -> bool:
        return self.inflation != 1

    def check_consistency(self) -> None:
        super().check_consistency()
        if len(self.whitening) not in (0, len(self.shift)):
            raise ValueError(
                f"whitening must have 0 or {len(self.shift)} rows, got {len(self.whitening)}"
            )
        if self.count < 1:
            raise ValueError(f"count must be at least 1, got {self.count}")

    @cached_property
    def cost(self) -> RowCost:
        n_columns = len(self.shift)
        return RowCost(1 + n_columns * (0.3 + n_columns / 150 * self.is_full))

    def get_kernel(self, rows: Array) -> ScoreKernel:
        device, dtype = get_device(rows), select_dtype(self, rows)
        return get_kernel(WhiteningSpec, device, dtype, self._build_spec, self.device_cache)

    def _build_spec(self) -> WhiteningSpec:
        return WhiteningSpec(self.scaling, self.whitening if self.is_full else None, self.offset)

    def explain(self, rows: Array, out: Array) -> None:
        """Write (P delta)_i^2 / P_ii, each value's squared z-score given the other columns."""
        require_finite(rows)
        device = get_device(rows)
        residuals = self.scale_rows(rows)
        if self.is_full:
            matrix = self.get_cached("explain", device, lambda: self._build_residual_matrix(device))
            residuals = residuals @ matrix
        write_squares(residuals, out)

    def _build_residual_matrix(self, device: Device) -> Array:
        return device.put(self._precision / np.sqrt(np.diagonal(self._precision)))

    @cached_property
    def _precision(self) -> np.ndarray:
        return self.whitening.T @ self.whitening

    def impute(self, rows: Array) -> tuple[Array, Array]:
        device = get_device(rows)
        rows = device.cast(rows, np.float64)
        if self.is_full:
            kernel = get_kernel(
                ImputationSpec, device, np.float64, lambda: self._imputation_spec, self.device_cache
            )
            return kernel.impute(MixtureBatch(rows))[0], self.compute_missing_costs(rows)
        means = self.get_cached("means", device, lambda: device.put(self.shift))
        return device.xp.where(device.xp.isnan(rows), means, rows), self.compute_missing_costs(rows)

    @cached_property
    def _imputation_spec(self) -> ImputationSpec:
        """Specification of the imputation kernel, as a mixture with one component."""
        scaling = Scaling(self.shift[None], self.scale[None], self.constant[None])
        zeros = np.zeros((1, self.n_columns))
        category_indices = np.full(self.n_columns, -1)
        mixture = MixtureSpec(
            scaling, [zeros], [self.whitening[None]], np.zeros(1), category_indices
        )
        return ImputationSpec(mixture, zeros)

    def compute_squared_distances(self, rows: Array) -> Array:
        """Return the squared Mahalanobis distance of each row, in float64."""
        scores = get_device(rows).empty((rows.shape[0],), np.float64)
        self.compute_scores(rows, scores)
        return 2 * (scores - self.offset)

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Write leave-one-out scores in closed form.

        For a full model of n rows this is exact: the squared distance D becomes n D / (n - 1 - D).
        A diagonal model applies the formula to each column, and a shrunk model blends the two.
        """
        xp = get_device(rows).xp
        in_sample = self.compute_squared_distances(rows)
        held_out = in_sample * self._compute_loo_factor(in_sample * (1 - self.shrinkage), xp)
        if self.shrinkage:
            squares = self.scale_rows(rows) ** 2
            corrected = xp.sum(squares * self._compute_loo_factor(squares, xp), axis=1)
            held_out = held_out * (corrected / xp.maximum(xp.sum(squares, axis=1), 1e-300))
        held_out = held_out * (self.count / max(self.count - 1, 1))
        out[...] = self.offset + xp.where(in_sample <= self.cutoff, held_out, in_sample) / 2

    def compute_in_sample_lower_bound(self, loo_score: float) -> float:
        """Return a lower bound on the score of any row whose leave-one-out score is `loo_score`.

        The bound allows for float32 rounding.
        """
        held_out = 2 * max(loo_score - self.offset, 0)
        in_sample = held_out * (self.count - 1) / (self.count + self.inflation * held_out)
        return float(self.offset + 0.95 * in_sample / 2 - 0.05)

    def _compute_loo_factor(self, squared_distances: Array, xp: Array) -> Array:
        """Return (n - 1) / (n - 1 - D) for each squared distance D.

        The factor is 1 for a row that alone spans a direction. The formula would give infinity,
        and therefore a threshold that flags nothing.
        """
        denominator = 1 - squared_distances * (self.inflation / max(self.count - 1, 1))
        return 1 / xp.where(denominator > 1e-6, denominator, xp.ones_like(denominator))


@dataclass(frozen=True)
class LowRankMoments:
    """Moments of a few rows, whose scatter matrix is ``root.T @ root``."""

    count: int
    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "LowRankMoments":
        if not len(rows):
            return cls(0, np.zeros(rows.shape[1]), rows)
        with np.errstate(
            over="ignore", invalid="ignore"
        ):  # `build_column_scaling` reports overflow
            offsets = rows - rows[0]  # exact for a constant column
            mean_offset = offsets.mean(axis=0)
            offsets -= mean_offset
            return cls(len(rows), rows[0] + mean_offset, offsets)

    def to_dense(self) -> Moments:
        with np.errstate(over="ignore", invalid="ignore"):
            return Moments(self.count, self.mean, self.root.T @ self.root)


GaussianMoments = Moments | LowRankMoments


def compute_gaussian_moments(partition: MatrixPartition, full: bool) -> GaussianMoments:
    """Compute the moments of the normal rows, in low-rank form if the partition is wide."""
    if full and partition.n_columns > max(_ALWAYS_DENSE_COLUMNS, partition.n_normal - 2):
        partition.check_finite()
        return LowRankMoments.from_rows(partition.take_normal_rows())
    return compute_partition_moments(partition, full)


def merge_gaussian_moments(left: GaussianMoments, right: GaussianMoments) -> GaussianMoments:
    """Merge moments. The result is low-rank if both inputs are and the rows are still few."""
    if not (left.count and right.count):
        return left if left.count else right
    count = left.count + right.count
    if isinstance(left, Moments) or isinstance(right, Moments) or count > len(left.mean) + 1:
        return to_dense_moments(left).merge(to_dense_moments(right))
    with np.errstate(over="ignore", invalid="ignore"):
        delta = right.mean - left.mean
        root = np.vstack([left.root, right.root, delta * sqrt(left.count * right.count / count)])
        return LowRankMoments(count, left.mean + delta * (right.count / count), root)


def to_dense_moments(moments: GaussianMoments) -> Moments:
    return moments.to_dense() if isinstance(moments, LowRankMoments) else moments


def get_column_variances(moments: GaussianMoments) -> np.ndarray:
    if isinstance(moments, LowRankMoments):
        return np.einsum("ij,ij->j", moments.root, moments.root) / moments.count
    scatter = moments.scatter
    return (np.diagonal(scatter) if scatter.ndim == 2 else scatter) / moments.count


def build_gaussian_scorer(
    moments: GaussianMoments,
    rows: np.ndarray,
    columns: ColumnInfo,
    inflation: float = 1.0,
    min_variances: np.ndarray | float = 0,
) -> GaussianScorer:
    """Build the scorer for dense or low-rank moments.

    Parameters
    ----------
    moments : Moments or LowRankMoments
        Moments of the training rows.
    rows : ndarray of shape (n_sampled, n_columns)
        Sample of those rows.
    columns : ColumnInfo
        Description of the columns.
    inflation : float, default=1.0
        Factor that multiplies the covariance.
    min_variances : ndarray of shape (n_columns,) or float, default=0
        Lower bounds on the variances. They apply only to `LowRankMoments`.

    Returns
    -------
    GaussianScorer
        A `WideGaussianScorer` for `LowRankMoments`.
    """
    if isinstance(moments, Moments):
        return GaussianScorer.from_moments(moments, rows, columns, inflation)
    ridge = 0 if columns.prescaled_mask is None else UNIT_RIDGE * columns.prescaled_mask
    std = np.sqrt(np.maximum(get_column_variances(moments) * inflation, min_variances) + ridge)
    scaling = build_column_scaling(moments.mean, std, columns.names)
    factors = np.where(scaling.constant, 0, sqrt(inflation / moments.count) / scaling.scale)
    root = moments.root * factors
    eigenvalues, eigenvectors = np.linalg.eigh(root @ root.T)
    # Rotating onto the principal axes also keeps the training rows out of the model file.
    root = eigenvectors[:, eigenvalues > 1e-12 * max(eigenvalues[-1], 1)].T @ root
    communalities = np.einsum("ij,ij->j", root, root)
    off_diagonal = float(eigenvalues @ eigenvalues - communalities @ communalities)
    shrinkage = compute_ledoit_wolf_shrinkage(off_diagonal, scaling, rows, moments.count)
    noise_variances = np.maximum(1 - (1 - shrinkage) * communalities, shrinkage)
    loadings = root * np.sqrt((1 - shrinkage) / noise_variances)
    signal_variances = np.maximum(np.linalg.eigvalsh(loadings @ loadings.T), 0)
    log_determinant = float(
        np.log(noise_variances * scaling.scale**2).sum() + np.log1p(signal_variances).sum()
    )
    return WideGaussianScorer(
        shift=scaling.shift,
        scale=scaling.scale,
        constant=scaling.constant,
        whitening=np.empty((0, 0)),
        offset=(len(std) * log(2 * pi) + log_determinant) / 2,
        count=moments.count,
        shrinkage=shrinkage,
        inflation=inflation,
        root=root,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class WideGaussianScorer(GaussianScorer):
    """A Gaussian whose correlation matrix is low-rank plus diagonal.

    Attributes
    ----------
    root : ndarray of shape (rank, n_columns)
        The off-diagonal correlations are those of ``(1 - shrinkage) * root.T @ root``.
    """

    ARRAYS: ClassVar[ArraySpecs] = {**GaussianScorer.ARRAYS, "root": ("float64", ("r", "d"))}

    root: np.ndarray

    @property
    def is_full(self) -> bool:
        return True

    def check_consistency(self) -> None:
        super().check_consistency()
        if not 0 < self.shrinkage <= 1:
            raise ValueError(f"shrinkage must be in (0, 1], got {self.shrinkage}")
        if len(self.root) > self.n_columns:
            raise ValueError(f"root must have at most {self.n_columns} rows, got {len(self.root)}")

    @property
    def moments(self) -> LowRankMoments:
        """Moments of the training rows."""
        return LowRankMoments(
            self.count, self.shift, self.root * self.scale * sqrt(self.count / self.inflation)
        )

    @cached_property
    def cost(self) -> RowCost:
        rank, n_columns = self.root.shape
        return RowCost(n_columns * (5 + rank / 10), 40 * n_columns)

    @cached_property
    def _whitening_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Column weights, an orthonormal basis, and one factor per basis vector.

        A scaled row is whitened by multiplying it by the weights, and then multiplying its
        component along each basis vector by that vector's factor.
        """
        retained = 1 - self.shrinkage
        weights = np.maximum(1 - retained * np.sum(self.root**2, axis=0), self.shrinkage) ** -0.5
        loadings = self.root * weights
        eigenvalues, eigenvectors = np.linalg.eigh(loadings @ loadings.T)
        is_positive = eigenvalues > 1e-9
        eigenvalues = eigenvalues[is_positive]
        basis = (eigenvectors[:, is_positive] / np.sqrt(eigenvalues)).T @ loadings
        return weights, basis, (1 + retained * eigenvalues) ** -0.5

    def _whiten_points(self, points: Array, power: int) -> Array:
        """Apply the weights once, and the factors `power` times."""
        device = get_device(points)
        weights, basis, factors = self.get_cached(
            "whitening_terms", device, lambda: [*map(device.put, self._whitening_terms)]
        )
        points = points * weights
        return points - ((points @ basis.T) * (1 - factors**power)) @ basis

    def compute_scores(self, rows: Array, out: Array) -> None:
        require_finite(rows)
        xp = get_device(rows).xp
        points = self._whiten_points(self.scale_rows(rows), 1)
        out[...] = xp.astype(self.offset + xp.sum(points * points, axis=1) / 2, out.dtype)

    def compute_labels(self, rows: Array, out: Array, threshold: float) -> None:
        Scorer.compute_labels(self, rows, out, threshold)

    def explain(self, rows: Array, out: Array) -> None:
        require_finite(rows)
        device = get_device(rows)
        _, basis, factors = self._whitening_terms
        residual_std = self.get_cached(
            "residual_std", device, lambda: device.put(np.sqrt(1 - (1 - factors**2) @ basis**2))
        )
        write_squares(self._whiten_points(self.scale_rows(rows), 2) / residual_std, out)

    def impute(self, rows: Array) -> tuple[Array, Array]:
        """Impute conditional means, with one (rank, rank) solve per row for any missing count."""
        device = get_device(rows)
        xp = device.xp
        weights, basis, factors = self._whitening_terms
        missing = xp.isnan(rows)
        diagonal = np.diag(1 / np.maximum(1 - factors**2, 1e-12))
        arrays = (weights, basis.T, diagonal, self.shift, self.scale / weights)
        weights, axes, diagonal, shift, scale = self.get_cached(
            "impute", device, lambda: [*map(device.put, arrays)]
        )
        points = xp.where(missing, 0.0, self.scale_rows(rows) * weights)
        projections = points @ axes

        def solve_missing(row_indices: Array, column_indices: Array) -> Array:
            missing_axes = gather_rows(axes, column_indices)
            observed = gather_rows(projections, row_indices)
            capacitance = diagonal - missing_axes.mT @ missing_axes
            if column_indices.shape[0] == 1:
                return (missing_axes[0, ...] @ xp.linalg.solve(capacitance[0, ...], observed.T)).T
            return (missing_axes @ xp.linalg.solve(capacitance, observed[..., None]))[..., 0]

        row_cost = len(factors) ** 2 + self.n_columns
        points = impute_by_pattern(points, missing, solve_missing, 1, row_cost)
        imputed = xp.where(missing, shift + points * scale, device.cast(rows, np.float64))
        return imputed, self.compute_missing_costs(rows)

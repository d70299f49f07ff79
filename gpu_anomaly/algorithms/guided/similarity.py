"""The space in which rows are compared, and their similarity to confirmed anomalies."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gpu_anomaly.algorithms.base import ScaledState
from gpu_anomaly.algorithms.neighbors import NearestScorer
from gpu_anomaly.algorithms.transforms import AsinhTransform
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.kernels.array_api.primitives import iter_slices
from gpu_anomaly.kernels.dispatch import get_kernel
from gpu_anomaly.kernels.host_specs import RbfSumSpec
from gpu_anomaly.stats.covariance import build_column_scaling
from gpu_anomaly.stats.logistic import fit_logistic
from gpu_anomaly.stats.site_selection import iter_farthest_first
from gpu_anomaly.utils.devices import Device, get_device
from gpu_anomaly.utils.frozen import ArraySpecs, FrozenState
from gpu_anomaly.utils.typing import Array

_ASINH_LINEAR_RANGE = 2  # median absolute offsets within which the transform is nearly linear
_MIN_STANDARD_DEVIATION = 0.3  # keeps a nearly constant column from dominating the distances
_MAX_CASE_SPREAD = 1e100  # for a column that varies only among the cases

_MIN_NORMAL_CENTERS = 64  # more do not improve accuracy while there are few cases
_MAX_CENTERS_PER_CLASS = 256
_MAX_REGRESSION_CASES = 2048
_RBF_WIDTH_FACTOR = 0.7  # times the median squared distance between centers
_RBF_PRIOR_VARIANCE = 9.0  # of the RBF term of the log odds at a point
_SLOPE_PRIOR_VARIANCE = 0.09  # of each column's slope
# Each case adds this to the sample weight of a normal row, so more cases weaken the prior.
_SAMPLE_WEIGHT_PER_CASE = 0.01
_SAMPLE_WEIGHT_BOUNDS = (0.05, 0.5)
# Smaller eigenvalues of the kernel matrix, and squared distances between centers, count as 0.
_KERNEL_ZERO_TOLERANCE = 1e-4
MIN_RBF_EXPONENT = -60.0  # exp is slow where it underflows


@dataclass(frozen=True, eq=False, kw_only=True)
class SimilaritySpace(ScaledState):
    """Maps each column to asinh((x - median) / scale), divided by its standard deviation."""

    ARRAYS: ClassVar[ArraySpecs] = {
        **ScaledState.ARRAYS,
        "standard_deviations": ("float64", ("d",)),
    }

    standard_deviations: np.ndarray

    @classmethod
    def from_rows(cls, normal: np.ndarray, cases: np.ndarray) -> Self:
        """Fit the scaling to host rows, which may contain NaN.

        A column that is constant in `normal` takes its scale from `cases`.
        """
        medians = compute_lower_medians(normal)
        normal_spreads = _compute_median_offsets(normal, medians)
        case_spreads = _compute_median_offsets(cases, medians).clip(0, _MAX_CASE_SPREAD)
        spreads = np.where(normal_spreads > 0, normal_spreads, case_spreads)
        scaling = build_column_scaling(medians, _ASINH_LINEAR_RANGE * spreads)
        unstandardized = cls(
            shift=scaling.shift,
            scale=scaling.scale,
            constant=scaling.constant,
            standard_deviations=np.ones(len(medians)),
        )
        deviations = unstandardized.to_points(normal).std(axis=0)
        return replace(
            unstandardized, standard_deviations=np.maximum(deviations, _MIN_STANDARD_DEVIATION)
        )

    def check_consistency(self) -> None:
        super().check_consistency()
        if not (self.standard_deviations > 0).all():
            raise ValueError(
                "standard_deviations must be positive, got a minimum of "
                f"{self.standard_deviations.min()}"
            )

    def to_points(self, rows: Array) -> Array:
        """Transform `rows` to float64 points on their device. NaN maps to the median."""
        device = get_device(rows)
        factors = 1 / self.standard_deviations
        transform = self.get_cached(
            "asinh_transform", device, lambda: AsinhTransform(self, factors, 0 * factors, device)
        )
        return transform(rows)


def compute_lower_medians(rows: np.ndarray) -> np.ndarray:
    """Return each column's lower median, ignoring NaN. An all-NaN column gives 0."""
    sorted_columns = np.sort(np.vstack([rows, np.full(rows.shape[1], np.nan)]).T)
    ranks = (np.sum(~np.isnan(sorted_columns), axis=1) - 1) // 2
    return np.nan_to_num(sorted_columns[np.arange(len(sorted_columns)), ranks])


def _compute_median_offsets(rows: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Return each column's median absolute offset from `medians`, ignoring offsets of 0."""
    with np.errstate(over="ignore"):
        offsets = np.abs(rows - medians)
    return compute_lower_medians(np.where(offsets > 0, offsets, np.nan))


def query_neighbors_on_host(
    points: np.ndarray, index: NearestScorer, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances to, and the indices of, each point's `k` nearest rows in `index`.

    Both arrays have shape (n_points, k), or fewer columns if `index` has fewer than `k` rows.
    """
    k = min(k, len(index.rows))

    def write_neighbors(batch: np.ndarray, out: np.ndarray) -> None:
        out[:, :k], out[:, k:] = index.query(batch, k)

    output = OutputSpec(np.float64, (2 * k,))
    results = MatrixPartition(points, requested_device="cpu").map_batches(
        write_neighbors, np.float64, output, index.cost
    )
    return results[:, :k], results[:, k:].astype(np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class CaseSimilarity(FrozenState):
    """Maps a point x to intercept + slopes . x + sum(weights * exp(-|x - centers|^2 / width))."""

    ARRAYS: ClassVar[ArraySpecs] = {
        "centers": ("float64", ("m", "d")),
        "weights": ("float64", ("m",)),
        "slopes": ("float64", ("d",)),
        "intercept": ("float64", ()),
        "width": ("float64", ()),
    }

    centers: np.ndarray
    weights: np.ndarray
    slopes: np.ndarray
    intercept: float
    width: float
    n_normal_centers: int
    """Number of trailing centers that are normal rows. The leading ones are cases."""

    def check_consistency(self) -> None:
        if not self.width > 0:
            raise ValueError(f"the RBF width must be positive, got {self.width}")
        if not len(self.centers):
            raise ValueError(f"centers must not be empty, got shape {self.centers.shape}")

    @property
    def n_columns(self) -> int:
        return len(self.slopes)

    @property
    def n_stored_rows(self) -> int:
        return self.n_normal_centers

    @cached_property
    def cost(self) -> RowCost:
        n_centers, n_features = self.centers.shape
        return RowCost(n_centers * (3 + n_features / 20), 16 * n_features)

    def __call__(self, points: Array) -> Array:
        device = get_device(points)
        centers, weights, slopes = self.get_cached(
            "arrays", device, lambda: self._upload_coefficients(device)
        )
        values = points @ slopes + self.intercept
        n_points = points.shape[0]
        portable_ns = n_points * self.cost.cpu_ns
        if kernel := get_kernel(
            RbfSumSpec,
            device,
            np.float64,
            self._build_spec,
            self.device_cache,
            portable_ns=portable_ns,
            n_rows=n_points,
        ):
            return values + kernel(points)
        for span in iter_slices(n_points, device.memory_budget // (32 * len(self.weights))):
            values[span] += _compute_rbf_kernel(points[span, :], centers, self.width) @ weights
        return values

    def _build_spec(self) -> RbfSumSpec:
        return RbfSumSpec(self.centers, self.weights, self.width, MIN_RBF_EXPONENT)

    def _upload_coefficients(self, device: Device) -> list[Array]:
        return [device.put(array) for array in (self.centers, self.weights, self.slopes)]


def _compute_rbf_kernel(points: Array, centers: Array, width: float) -> Array:
    """Return the RBF kernel matrix, of shape (n_points, n_centers)."""
    xp = get_device(points).xp
    exponents = points @ (centers.T * (2 / width))
    exponents -= xp.sum(centers * centers, axis=1) / width
    exponents -= xp.sum(points * points, axis=1, keepdims=True) / width
    return xp.exp(xp.maximum(exponents, MIN_RBF_EXPONENT))


class CaseSimilarityFit(NamedTuple):
    """Result of `fit_case_similarity`."""

    similarity: CaseSimilarity
    deviation_slope: float
    """A point's log odds are its similarity plus this times its deviation score."""
    normal_loo_similarities: np.ndarray
    """Leave-one-out similarity of each normal point."""
    case_indices: np.ndarray
    """Indices of the cases that the regression was fitted to."""
    case_loo_similarities: np.ndarray
    """Leave-one-out similarity of each of those cases."""


def fit_case_similarity(
    normal_points: np.ndarray,
    normal_deviations: np.ndarray,
    case_points: np.ndarray,
    case_deviations: np.ndarray,
) -> CaseSimilarityFit:
    """Fit the regression to host points, which must be in random order, and their deviation scores.

    The two classes have equal total weight. The kernel is approximated on a subset of the points
    (Nystrom method), so the number of regressors does not depend on the number of columns.
    """
    case_indices = _select_regression_cases(case_points)
    case_points = case_points[case_indices]
    n_normal, n_cases = len(normal_points), len(case_points)
    n_case_centers = min(n_cases, _MAX_CENTERS_PER_CLASS)
    centers = np.vstack(
        [case_points[:n_case_centers], normal_points[: max(n_case_centers, _MIN_NORMAL_CENTERS)]]
    )
    width = _estimate_rbf_width(centers)

    def compute_kernel(points: np.ndarray) -> np.ndarray:
        rbf_term = _RBF_PRIOR_VARIANCE * _compute_rbf_kernel(points, centers, width)
        return rbf_term + _SLOPE_PRIOR_VARIANCE * points @ centers.T

    eigenvalues, eigenvectors = np.linalg.eigh(compute_kernel(centers))
    is_retained = eigenvalues > _KERNEL_ZERO_TOLERANCE
    whitening = eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])
    features = compute_kernel(np.vstack([normal_points, case_points])) @ whitening
    deviations = np.append(normal_deviations, case_deviations[case_indices])
    is_case = np.arange(len(deviations)) >= n_normal
    normal_weight = np.clip(_SAMPLE_WEIGHT_PER_CASE * n_cases, *_SAMPLE_WEIGHT_BOUNDS)
    sample_weights = normal_weight * np.where(is_case, n_normal / n_cases, 1)
    logistic = fit_logistic(np.column_stack([features, deviations]), is_case, sample_weights)
    dual_coefficients = whitening @ logistic.coefficients[:-1]
    similarity = CaseSimilarity(
        centers=centers,
        weights=_RBF_PRIOR_VARIANCE * dual_coefficients,
        slopes=_SLOPE_PRIOR_VARIANCE * dual_coefficients @ centers,
        intercept=logistic.intercept,
        width=width,
        n_normal_centers=len(centers) - n_case_centers,
    )
    slope = float(logistic.coefficients[-1])
    loo_similarities = logistic.loo_log_odds - slope * deviations
    return CaseSimilarityFit(
        similarity, slope, loo_similarities[~is_case], case_indices, loo_similarities[is_case]
    )


def _select_regression_cases(case_points: np.ndarray) -> np.ndarray:
    """Return the indices of the cases to fit, starting with those that become centers.

    With more cases than centers, farthest-first traversal selects half of the centers, so that
    rare clusters are represented.
    """
    indices = np.arange(len(case_points))
    if len(case_points) <= _MAX_CENTERS_PER_CLASS:
        return indices
    traversal = islice(iter_farthest_first(case_points), _MAX_CENTERS_PER_CLASS // 2)
    diverse = np.fromiter(traversal, np.int64)
    return np.append(diverse, np.setdiff1d(indices, diverse))[:_MAX_REGRESSION_CASES]


def _estimate_rbf_width(centers: np.ndarray) -> float:
    squared_norms = np.sum(centers**2, axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * centers @ centers.T
    nonzero = squared_distances[squared_distances > _KERNEL_ZERO_TOLERANCE]
    return _RBF_WIDTH_FACTOR * float(np.median(nonzero)) if len(nonzero) else 1.0

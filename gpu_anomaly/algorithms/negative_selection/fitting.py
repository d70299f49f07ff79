"""The self set, and the steps of a fit that VorNSA and its baselines share.

Voronoi vertices are far from the rows, where general k-d trees prune poorly. For a million rows in
8 dimensions scikit-learn's tree takes minutes, and on skewed data SciPy's is even slower.

The fitting steps that VorNSA and its baselines share. A rule generates the spheres.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpu_anomaly.algorithms.base import FitResult
from gpu_anomaly.algorithms.negative_selection.scorer import (
    Bounds,
    SphereScorer,
    check_extent_within_bounds,
    compute_box_bounds,
    compute_extent,
    compute_min_max_scaling,
    count_varying_columns,
    parse_bounds,
)
from gpu_anomaly.algorithms.training import drop_outlier_rows
from gpu_anomaly.execution.batching import MatrixPartition, RowCost
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.sampling import collect_training_rows
from gpu_anomaly.execution.threads import get_thread_count, thread_map
from gpu_anomaly.kernels import dispatch
from gpu_anomaly.kernels.compile_budget import NUMBA_LOAD_NS
from gpu_anomaly.kernels.specs import Scaling
from gpu_anomaly.stats.order_statistics import compute_training_threshold
from gpu_anomaly.stats.sampling import compute_threshold_sample_size
from gpu_anomaly.stats.site_selection import UniqueRows, downsample_by_voxel
from gpu_anomaly.utils.devices import CPU, get_device
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import ColumnNames
from gpu_anomaly.utils.warnings import warn

if TYPE_CHECKING:
    from scipy.spatial import KDTree

    from gpu_anomaly.kernels.numba.neighbors import SphereSearchIndex

_QUERY_BATCH_SIZE = 1024

_MIN_AUTO_SELF_RADIUS = 1e-4
_MIN_CLEARANCE = 2e-6  # keeps training rows outside the spheres under float32 rounding

DEFAULT_POOL_SIZE = 20_000

GeneratedSpheres = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Centers, radii, and the indices of the self points that were used as sites."""


class NearestPointSearch:
    """Nearest-neighbor search that selects its backend from its own estimated run time.

    The backends may order tied points differently. The selection therefore does not depend on which
    kernels the process has loaded, so that a seed always gives the same spheres.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_dims)
        Points to search.
    """

    def __init__(self, points: np.ndarray) -> None:
        n_points, n_dims = points.shape
        self._points = points
        self._total_ns = 300.0 * n_points
        brute_force_ns = 500 + n_points * (n_dims + 4) * 0.6
        tree_ns = max(300, n_points / 30) * 1.7 ** min(n_dims, 50)
        self._query_ns = min(brute_force_ns, tree_ns)

    def query(self, points: np.ndarray, k: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and the indices of the `k` nearest points.

        Both arrays have shape (n_queries, k), and are sorted by ascending distance.
        """
        self._total_ns += len(points) * self._query_ns
        backend = dispatch.get_backend(CPU)
        if backend == "numba" or (backend == "portable+numba" and self._total_ns >= NUMBA_LOAD_NS):
            search = partial(self._index.find_smallest, k=k)
        else:
            search = partial(self._tree.query, k=range(1, k + 1))
        boundaries = range(_QUERY_BATCH_SIZE, len(points), _QUERY_BATCH_SIZE)
        batches = np.split(np.ascontiguousarray(points), boundaries)
        distances, indices = zip(*thread_map(search, batches, get_thread_count()), strict=True)
        return np.concatenate(distances), np.concatenate(indices)

    @cached_property
    def _index(self) -> "SphereSearchIndex":
        from gpu_anomaly.kernels.numba.neighbors import SphereSearchIndex

        return SphereSearchIndex(
            self._points, np.zeros(len(self._points)), self._points, 2, np.float64
        )

    @cached_property
    def _tree(self) -> "KDTree":
        from scipy.spatial import KDTree

        return KDTree(self._points, leafsize=32)


@dataclass(frozen=True)
class SelfSet:
    """The normal region, which detector spheres must not overlap.

    Attributes
    ----------
    rows : ndarray of shape (n_unique, n_columns)
        Unique training rows.
    points : ndarray of shape (n_unique, n_varying_columns)
        The same rows, scaled and without the constant columns.
    scaling : Scaling
        Min-max scaling to the unit cube.
    box_bounds : ndarray of shape (2, n_columns)
        Lower and upper bounds of the bounding box, unscaled.
    padding : float
        The scaled bounding box is ``[-padding, 1 + padding]`` in each varying column.
    radius : float
        Scaled self radius.
    search : NearestPointSearch or None
        Search over `points`. None if all columns are constant.
    """

    rows: np.ndarray
    points: np.ndarray
    scaling: Scaling
    box_bounds: np.ndarray
    padding: float
    radius: float
    search: NearestPointSearch | None

    @classmethod
    def from_rows(
        cls,
        rows: np.ndarray,
        names: ColumnNames,
        bounds: np.ndarray | None,
        radius: float | None,
        rate: float,
        sample_size: int,
        rng: np.random.Generator,
    ) -> "SelfSet":
        """Build the self set from training rows in the table's order.

        If `radius` is None, it is estimated for the false alarm `rate` from at most `sample_size`
        rows.
        """
        unique = UniqueRows.from_rows(rows)
        rows = unique.rows
        extent = compute_extent(rows)
        scaling = compute_min_max_scaling(extent if bounds is None else bounds, names)
        if bounds is not None:
            extent = compute_extent(np.vstack([extent, bounds]))
        points = np.ascontiguousarray(scaling.apply(rows)[:, ~scaling.constant])
        search = NearestPointSearch(points) if points.shape[1] else None
        if radius is None:
            radius = _estimate_self_radius(unique, points, search, scaling, rate, sample_size, rng)
        padding = radius if bounds is None else 0.0
        box_bounds = compute_box_bounds(extent, scaling, padding)
        return cls(rows, points, scaling, box_bounds, padding, radius, search)

    def compute_max_radii(self, centers: np.ndarray) -> np.ndarray:
        """Return the largest sphere radius at each center that does not overlap the self region."""
        assert self.search is not None
        return self.search.query(centers)[0][:, 0] - max(self.radius, _MIN_CLEARANCE)

    def sample_box(self, n_points: int, rng: np.random.Generator) -> np.ndarray:
        """Draw uniform random points from the scaled bounding box."""
        return rng.uniform(-self.padding, 1 + self.padding, (n_points, self.points.shape[1]))


def _estimate_self_radius(
    unique: UniqueRows,
    points: np.ndarray,
    search: NearestPointSearch | None,
    scaling: Scaling,
    rate: float,
    sample_size: int,
    rng: np.random.Generator,
) -> float:
    """Return the ``1 - rate`` quantile of the out-of-sample nearest-neighbor distances."""
    max_distances = [0.0]

    def score_leave_one_out(indices: np.ndarray) -> np.ndarray:
        if search is None or len(points) == 1:
            return np.zeros(len(indices))
        distances = search.query(points[indices], k=2)[0][:, 1]
        max_distances.append(distances.max())
        return np.where(unique.is_recurring[indices], 0, distances)

    def score_held_out(indices: np.ndarray, train_mask: np.ndarray) -> np.ndarray:
        distances = score_leave_one_out(indices)  # also updates `max_distances`
        if search is None:
            return distances
        return NearestPointSearch(points[train_mask]).query(points[indices])[0][:, 0]

    distances = unique.cross_validate(sample_size, rng, score_leave_one_out, score_held_out)
    rounding_error = _compute_float32_displacement(unique.rows, scaling, max(max_distances))
    quantile = compute_training_threshold(distances, len(distances), rate)
    return max(quantile, rounding_error, _MIN_AUTO_SELF_RADIUS)


def _compute_float32_displacement(rows: np.ndarray, scaling: Scaling, max_spacing: float) -> float:
    """Bound the scaled distance by which a cast to float32 moves a row.

    Return 0 if the bound exceeds `max_spacing`, because float32 then cannot resolve the rows.
    """
    with np.errstate(over="ignore"):
        column_errors = np.abs(rows.astype(np.float32) - rows).max(axis=0) / scaling.scale
        error = float(np.linalg.norm(column_errors[~scaling.constant]))
    return 1.01 * error if error <= max_spacing else 0.0


class SphereGenerationRule(NamedTuple):
    """The sphere generation rule of one detector.

    Attributes
    ----------
    name : str
        Name of the detector, for error messages.
    generate_spheres : callable
        Maps the self set, the pool of point indices that may be sites, and a random generator to
        `GeneratedSpheres`.
    max_columns : int
        Maximum number of varying columns.
    pool_size : int
        Maximum size of the pool. The scorer stores the rows of the pool.
    """

    name: str
    generate_spheres: Callable[[SelfSet, np.ndarray, np.random.Generator], GeneratedSpheres]
    max_columns: int = 1000
    pool_size: int = DEFAULT_POOL_SIZE


def fit_spheres(
    dataset: PartitionedDataset[MatrixPartition],
    rule: SphereGenerationRule,
    bounds: Bounds | None,
    self_radius: float | None,
    rate: float,
    seed: int,
) -> FitResult:
    """Fit a negative selection detector.

    Parameters
    ----------
    dataset : PartitionedDataset
        Training rows.
    rule : SphereGenerationRule
        Rule that generates the spheres.
    bounds : (low, high) or None
        Bounding box. If None, it is the padded range of the training rows.
    self_radius : float or None
        Self radius in scaled units. If None, it is estimated from `rate`.
    rate : float
        Target false alarm rate.
    seed : int
        Random seed.

    Returns
    -------
    FitResult
        It has no scores, because the threshold is always 0.
    """
    columns = dataset.columns
    rng = np.random.default_rng(seed)
    parsed_bounds = None if bounds is None else parse_bounds(bounds, columns.count)
    check_width = partial(_check_varying_column_count, rule.name, rule.max_columns)
    if parsed_bounds is not None:
        check_width(parsed_bounds)
    check_partition = partial(_check_partition_extent, check_width, parsed_bounds)
    rows, n_total = collect_training_rows(dataset, seed, check_partition)
    if parsed_bounds is None:  # values within explicit bounds are never outliers
        rows = drop_outlier_rows(rows, columns, n_total)[0]
    check_width(compute_extent(rows))
    sample_size = compute_threshold_sample_size(rate, columns.count)
    self_set = SelfSet.from_rows(
        rows, columns.names, parsed_bounds, self_radius, rate, sample_size, rng
    )
    pool = downsample_by_voxel(self_set.points, rule.pool_size)
    centers = np.empty((0, 0))
    radii = np.empty(0)
    sites = pool
    if self_set.points.shape[1]:
        centers, radii, sites = rule.generate_spheres(self_set, pool, rng)
    if not len(radii):
        if self_set.search:
            cause = f"at self_radius={self_set.radius:g}"
        else:
            cause = "because all columns are constant"
        warn(f"No sphere survives {cause}, so only rows outside the bounding box will be flagged.")
    scorer = SphereScorer(
        shift=self_set.scaling.shift,
        scale=self_set.scaling.scale,
        constant=self_set.scaling.constant,
        box_bounds=self_set.box_bounds,
        padding=self_set.padding,
        centers=centers,
        radii=radii,
        self_radius=self_set.radius,
        rows=self_set.rows[np.concatenate([sites, np.setdiff1d(pool, sites)])],
        n_sites=len(sites),
    )
    return FitResult(scorer, None)


def _check_varying_column_count(detector_name: str, max_columns: int, extent: np.ndarray) -> None:
    n_varying = count_varying_columns(extent)
    if n_varying > max_columns:
        raise ValueError(
            f"{detector_name} is limited to {max_columns} varying columns, and X has at least "
            f"{n_varying}. Use NearestSelf, which applies the same principle without this limit."
        )


def _check_partition_extent(
    check_width: Callable[[np.ndarray], None], bounds: np.ndarray | None, partition: MatrixPartition
) -> None:
    """Raise ValueError if `partition` has too many varying columns, or exceeds `bounds`."""
    if not partition.n_normal:
        return
    if bounds is None:  # a few rows are enough to reject most wide tables early
        check_width(
            compute_extent(partition.take_normal_rows(np.arange(min(partition.n_normal, 256))))
        )
        return
    empty_extent = np.array([[np.inf], [-np.inf]])
    extent = partition.reduce_batches(
        _compute_batch_extent, _merge_extents, empty_extent, RowCost(0)
    )
    check_extent_within_bounds(extent, bounds, partition.names)


def _compute_batch_extent(rows: Array) -> np.ndarray:
    device = get_device(rows)
    xp = device.xp
    return device.get(xp.stack([xp.min(rows, axis=0), xp.max(rows, axis=0)]))


def _merge_extents(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.array([np.minimum(left[0], right[0]), np.maximum(left[1], right[1])])

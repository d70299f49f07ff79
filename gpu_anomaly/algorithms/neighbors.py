"""k-nearest-neighbor scoring: the mean scaled distance to the nearest stored training rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from gpu_anomaly.algorithms.base import (
    FitResult,
    ScaledScorer,
    select_dtype,
    write_squares,
)
from gpu_anomaly.algorithms.imputation.donors import DonorScorer
from gpu_anomaly.algorithms.scoring import score_partition
from gpu_anomaly.algorithms.training import compute_partition_moments, load_inlier_rows
from gpu_anomaly.execution.batching import MatrixPartition, OutputSpec, RowCost
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.kernels.dispatch import QueryKernel, get_kernel
from gpu_anomaly.kernels.specs import NeighborsSpec
from gpu_anomaly.stats.covariance import build_column_scaling
from gpu_anomaly.stats.sampling import compute_threshold_sample_size
from gpu_anomaly.stats.site_selection import UniqueRows
from gpu_anomaly.utils.devices import get_device
from gpu_anomaly.utils.frozen import ArraySpecs
from gpu_anomaly.utils.typing import Array
from gpu_anomaly.utils.validation import require_finite
from gpu_anomaly.utils.warnings import warn

# In a smaller cluster, each row's neighbors already include rows outside the cluster.
_ISOLATED_CLUSTER_SIZES = range(4, 17)
# Minimum distance to other rows, in cluster widths. It must also exceed one standard deviation.
_ISOLATED_CLUSTER_SEPARATION = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class NearestScorer(DonorScorer):
    """Scores a row by its mean scaled distance to the `k` nearest stored rows, which are unique.

    Attributes
    ----------
    repeated : ndarray of shape (n_stored,), dtype bool
        True for the rows that recur so often that they are their own leave-one-out neighbor.
    k : int
        Number of neighbors.
    """

    ARRAYS: ClassVar[ArraySpecs] = {
        **ScaledScorer.ARRAYS,
        "rows": ("float64", ("n", "d")),
        "repeated": ("bool", ("n",)),
        "k": ("int64", ()),
    }

    repeated: np.ndarray
    k: int

    def check_consistency(self) -> None:
        super().check_consistency()
        if not 1 <= self.k <= len(self.rows):
            raise ValueError(
                f"k must be between 1 and the number of stored rows ({len(self.rows)}), "
                f"got {self.k}"
            )

    @cached_property
    def cost(self) -> RowCost:
        n_stored, n_columns = self.rows.shape
        n_visited = min(n_stored, 64 * 2 ** min(n_columns, 30))  # a tree prunes in low dimensions
        return RowCost(100 + n_visited * (n_columns + 4) / 50, 16 * n_columns + 32 * (self.k + 1))

    def query(self, rows: Array, k: int) -> tuple[Array, Array]:
        """Return the scaled distances and the indices of the `k` nearest stored rows.

        Both arrays have shape (n_rows, k), and are sorted by ascending distance.
        """
        return self.get_kernel(rows).query(self._snap_constant_columns(rows), k)

    def get_kernel(self, rows: Array) -> QueryKernel:
        device, dtype = get_device(rows), select_dtype(self, rows)
        return get_kernel(NeighborsSpec, device, dtype, self._build_spec, self.device_cache)

    def _build_spec(self) -> NeighborsSpec:
        return NeighborsSpec(
            self.scaling, np.where(self.constant, 0, self.scaling.apply(self.rows))
        )

    def _snap_constant_columns(self, rows: Array) -> Array:
        """Replace each value within the tolerance of a constant column with that constant.

        Neighbor distances can be very small, so such a value must contribute exactly 0.
        """
        if not self.constant.any():
            return rows
        device = get_device(rows)
        dtype = select_dtype(self, rows)
        value, tolerance = self.get_cached(
            ("snap", dtype),
            device,
            lambda: [device.put(self.shift, dtype), device.put(self.scale * self.constant, dtype)],
        )
        is_close = device.xp.abs(rows - value) <= tolerance
        return device.cast(device.xp.where(is_close, value, rows), dtype)

    def compute_scores(self, rows: Array, out: Array) -> None:
        out[...] = _average_distances(self.query(rows, self.k)[0])

    def _get_stored_rows(self, indices: Array) -> tuple[Array, Array]:
        """Return the stored rows at `indices`, and their `repeated` flags."""
        device = get_device(indices)
        rows, repeated = self.get_cached(
            "rows", device, lambda: [device.put(self.rows), device.put(self.repeated)]
        )
        return device.xp.take(rows, indices, axis=0), device.xp.take(repeated, indices, axis=0)

    def explain(self, rows: Array, out: Array) -> None:
        """Write the squared scaled offsets from the nearest stored row.

        A non-recurring stored row is compared with its second neighbor, so that the rows that
        `fit_predict` flags have a nonzero explanation.
        """
        require_finite(rows)
        xp = get_device(rows).xp
        _, indices, is_self_match = self._query_with_self_match(rows, 1)
        nearest, _ = self._get_stored_rows(xp.where(is_self_match, indices[:, -1], indices[:, 0]))
        write_squares(
            self.scale_rows(self._snap_constant_columns(rows)) - self.scale_rows(nearest), out
        )

    def compute_loo_scores(self, rows: Array, out: Array) -> None:
        """Write leave-one-out scores, holding out each small isolated cluster as a whole.

        Otherwise the rows of such a cluster would mask each other.
        """
        xp = get_device(rows).xp
        n_neighbors = self.k + _ISOLATED_CLUSTER_SIZES[-1] - 1
        distances, _, is_self_match = self._query_with_self_match(rows, n_neighbors)
        scores = self._average_excluding_self(distances, is_self_match)
        for size in _ISOLATED_CLUSTER_SIZES:
            if size + self.k <= distances.shape[1] and 2 * size < len(self.rows):
                separation = distances[:, size]
                min_separation = _ISOLATED_CLUSTER_SEPARATION * distances[:, size - 1]
                is_isolated = is_self_match & (separation > 1) & (separation > min_separation)
                outside_mean = _average_distances(distances[:, size : size + self.k])
                scores = xp.where(is_isolated, outside_mean, scores)
        out[...] = scores

    def compute_single_row_loo_scores(self, rows: Array, out: Array) -> None:
        """Write leave-one-out scores that hold out single rows only.

        They estimate the scores of new rows, so the threshold is computed from them.
        """
        distances, _, is_self_match = self._query_with_self_match(rows, self.k)
        out[...] = self._average_excluding_self(distances, is_self_match)

    def _average_excluding_self(self, distances: Array, is_self_match: Array) -> Array:
        """Average `k` distances per row, skipping the first where `is_self_match` is true."""
        stop = min(self.k + 1, len(self.rows))
        without_first = distances[:, 1:stop] if stop > 1 else distances
        return get_device(is_self_match).xp.where(
            is_self_match,
            _average_distances(without_first),
            _average_distances(distances[:, : self.k]),
        )

    def _query_with_self_match(self, rows: Array, k: int) -> tuple[Array, Array, Array]:
        """Return the distances and indices of up to ``k + 1`` neighbors, and a self-match mask.

        The mask is true where the first neighbor equals the row and is not recurring.
        """
        xp = get_device(rows).xp
        distances, indices = self.query(rows, min(k + 1, len(self.rows)))
        nearest, repeated = self._get_stored_rows(indices[:, 0])
        is_equal = xp.all(xp.astype(nearest, rows.dtype) == rows, axis=1)
        return distances, indices, is_equal & ~repeated


def fit_nearest_neighbors(
    dataset: PartitionedDataset[MatrixPartition], n_neighbors: int, rate: float, seed: int
) -> FitResult:
    """Store the unique training rows, and cross-validate a sample of them for the threshold.

    Parameters
    ----------
    dataset : PartitionedDataset
        Training rows.
    n_neighbors : int
        Number of neighbors. It is reduced, with a warning, if there are fewer unique rows.
    rate : float
        Target false alarm rate.
    seed : int
        Random seed.

    Returns
    -------
    FitResult
    """
    rows = load_inlier_rows(dataset, seed)
    columns = dataset.columns
    moments = compute_partition_moments(MatrixPartition(rows, requested_device="cpu"), full=False)
    std = np.sqrt(moments.covariance)
    if columns.prescaled_mask is not None:
        std[columns.prescaled_mask] = 1
    scaling = build_column_scaling(moments.mean, std, columns.names)
    unique = UniqueRows.from_rows(rows)
    rows = unique.rows
    if len(rows) < n_neighbors:
        warn(f"n_neighbors={n_neighbors}, but X has only {len(rows)} distinct row(s).")
    scorer = NearestScorer(
        shift=scaling.shift,
        scale=scaling.scale,
        constant=scaling.constant,
        rows=rows,
        repeated=unique.is_recurring,
        k=min(n_neighbors, len(rows)),
    )

    def score_leave_one_out(indices: np.ndarray) -> np.ndarray:
        queries = MatrixPartition(rows[indices], requested_device=dataset.local_device)
        return queries.map_batches(
            scorer.compute_single_row_loo_scores, np.float64, OutputSpec(np.float64), scorer.cost
        )

    def score_held_out(indices: np.ndarray, train_mask: np.ndarray) -> np.ndarray:
        fold_scorer = replace(
            scorer,
            rows=rows[train_mask],
            repeated=unique.is_recurring[train_mask],
            k=min(n_neighbors, int(train_mask.sum())),
        )
        return score_partition(
            fold_scorer, MatrixPartition(rows[indices], requested_device=dataset.local_device)
        )

    sample_size = compute_threshold_sample_size(rate, columns.count)
    rng = np.random.default_rng(seed)
    return FitResult(
        scorer, unique.cross_validate(sample_size, rng, score_leave_one_out, score_held_out)
    )


def _average_distances(distances: Array) -> Array:
    """Return the mean of each row, summed column by column.

    That is faster than a reduction along short rows, and does not depend on the batch size.
    """
    k = distances.shape[1]
    return sum((distances[:, i] for i in range(1, k)), distances[:, 0]) / k


def build_neighbor_index(points: np.ndarray) -> NearestScorer:
    """Build an unscaled scorer whose `query` searches `points`, of shape (n_points, n_dims)."""
    n_points, n_dims = points.shape
    return NearestScorer(
        shift=np.zeros(n_dims),
        scale=np.ones(n_dims),
        constant=np.zeros(n_dims, bool),
        rows=points,
        repeated=np.zeros(n_points, bool),
        k=1,
    )

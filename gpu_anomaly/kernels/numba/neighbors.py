"""Exact search for the smallest distance - radius, by k-d tree or by brute force."""

import numpy as np

from gpu_anomaly.kernels.numba import scan, tree
from gpu_anomaly.kernels.numba.simd import kernel
from gpu_anomaly.kernels.numba.tiles import as_read_only
from gpu_anomaly.kernels.specs import NeighborsSpec
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType
from gpu_anomaly.utils.validation import NonFiniteError

_TREE_MAX_COLUMNS = 32
_TREE_MIN_POINTS = 1024
_TREE_MAX_VISITED_FRACTION = 0.12  # If the tree visits more points, brute force is faster.
_N_PROBE_QUERIES = 64


class SphereSearchIndex:
    """Finds the k spheres with the smallest distance - radius for each query.

    Both search methods give bitwise equal values. The faster one depends on the data, so it is
    chosen by running the tree on a few of `typical_queries`.
    """

    def __init__(
        self,
        points: np.ndarray,
        radii: np.ndarray,
        typical_queries: np.ndarray,
        k: int,
        dtype: FloatType,
    ) -> None:
        n_points, n_dims = points.shape
        self._search_data: tuple[np.ndarray | float, ...]
        if n_dims <= _TREE_MAX_COLUMNS and n_points >= _TREE_MIN_POINTS:
            self._search = tree.search_tree
            self._search_data = tuple(tree.build_search_data(points, radii, dtype))
            stride = -(-len(typical_queries) // _N_PROBE_QUERIES)
            probes = np.array(typical_queries[::stride], dtype, order="C")
            n_visited = self._run_search(probes, k, np.inf)[2]
            if n_visited < _TREE_MAX_VISITED_FRACTION * n_points * len(probes):
                return
        self._search = scan.scan_points
        self._search_data = tuple(scan.build_search_data(points, radii, dtype))

    def find_smallest(
        self, points: np.ndarray, k: int, max_value: float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's `k` smallest values, capped at `max_value`, and their indices."""
        return self._run_search(points, k, max_value)[:2]

    def _run_search(
        self, points: np.ndarray, k: int, max_value: float
    ) -> tuple[np.ndarray, np.ndarray, int]:
        values = np.full((len(points), k), max_value, points.dtype)
        indices = np.zeros((len(points), k), np.int64)
        stop_below = [points.dtype.type(-np.inf)] * (self._search is tree.search_tree)
        n_visited = self._search(points, self._search_data, values, indices, *stop_below)
        return values, indices, n_visited


class NumbaNeighborsKernel:
    """Answers k-nearest-neighbor queries for a `NeighborsSpec` spec."""

    def __init__(self, spec: NeighborsSpec, device: Device, dtype: FloatType) -> None:
        self.terms = spec.scaling.build_terms(dtype)
        self.index = SphereSearchIndex(spec.sites, np.zeros(len(spec.sites)), spec.sites, 4, dtype)

    def query(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        points = np.empty(rows.shape, rows.dtype)
        if not _scale_queries(as_read_only(rows), self.terms, points):
            raise NonFiniteError
        return self.index.find_smallest(points, k)


@kernel
def _scale_queries(rows: np.ndarray, terms: np.ndarray, points: np.ndarray) -> bool:
    """Scale `rows` into `points`, and return whether `rows` is finite."""
    all_finite = True
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            x = rows[row, column]
            all_finite &= abs(x) < np.inf
            points[row, column] = (x - terms[0, column]) * terms[1, column] + terms[2, column]
    return all_finite

"""Sphere labels in too many dimensions for a grid, from two small searches with early exit.

The margin is 1-Lipschitz, so a row near a probe point with a low margin is normal. Most other rows
lie in one of the few spheres that have the largest margin at some probe. Only the remaining rows,
near the decision boundary, need a search over all spheres.
"""

import numpy as np

from gpu_anomaly.kernels.numba import tree
from gpu_anomaly.kernels.numba.neighbors import SphereSearchIndex
from gpu_anomaly.kernels.specs import SpheresSpec
from gpu_anomaly.utils.typing import FloatType

_SPHERES_PER_PROBE = 8


class SphereCover:
    """Two small trees that are searched before `index`.

    `normal_tree` holds the probes outside all spheres, and `sphere_tree` holds the best sphere of
    each covered probe.
    """

    def __init__(self, spec: SpheresSpec, dtype: FloatType, index: SphereSearchIndex) -> None:
        n_spheres, n_dims = spec.centers.shape
        rng = np.random.default_rng(0)
        # Probe the typical points, and points between them and uniform samples of the box.
        origins = rng.choice(spec.sample_points, min(n_spheres // _SPHERES_PER_PROBE + 1, 2**14))
        targets = rng.uniform(-spec.padding, 1 + spec.padding, origins.shape)
        interpolated = origins + (targets - origins) * rng.uniform(0.5, 1, (len(origins), 1))
        probes = np.ascontiguousarray(np.concatenate([spec.sample_points, interpolated]), dtype)
        clearances, best_spheres = (result[:, 0] for result in index.find_smallest(probes, 1))
        is_uncovered = clearances >= min(clearances.max(), 0)
        selected = np.unique(best_spheres[clearances <= max(clearances.min(), 0)])
        self.index = index
        self.normal_tree = tuple(
            tree.build_search_data(probes[is_uncovered], clearances[is_uncovered], dtype)
        )
        self.sphere_tree = tuple(
            tree.build_search_data(spec.centers[selected], spec.radii[selected], dtype)
        )
        # Three distances have rounding error: row to probe, probe to sphere, and row to sphere.
        max_length = np.sqrt(n_dims) * (1 + 2 * spec.padding) + np.abs(spec.radii).max()
        self.tolerance = float((2 * n_dims + 12) * np.finfo(dtype).eps * max_length)

    def predict_labels(self, points: np.ndarray, threshold: float) -> np.ndarray:
        """Return whether each point's largest margin exceeds `threshold`. Points lie in the box."""
        labels = ~_has_value_below(points, self.normal_tree, threshold - self.tolerance)
        undecided = np.flatnonzero(labels)
        undecided = undecided[~_has_value_below(points[undecided], self.sphere_tree, -threshold)]
        if len(undecided):
            values = self.index.find_smallest(points[undecided], 1, -threshold)[0]
            labels[undecided] = values[:, 0] < -threshold
        return labels


def _has_value_below(
    points: np.ndarray, tree_arrays: tuple[np.ndarray, ...], threshold: float
) -> np.ndarray:
    """Return whether each point has distance - radius < `threshold` for any sphere in the tree."""
    threshold = points.dtype.type(threshold)
    values = np.full((len(points), 1), threshold)
    tree.search_tree(points, tree_arrays, values, np.empty(values.shape, np.int64), threshold)
    return values[:, 0] < threshold

"""The score grid: for each cell, bounds on the largest margin and the candidate spheres.

Construction starts from one cell that lists every sphere. Each step halves the cells along one axis
and filters their lists, so the cost is proportional to the total list length instead of n_cells *
n_spheres.
"""

import numpy as np

from gpu_anomaly.kernels.numba.simd import kernel

_MAX_CELLS = 2**18
# One refinement at most doubles the member count. In 4 dimensions, lists become short only near
# this limit.
_MAX_MEMBERS = 2**23
_RELATIVE_TOLERANCE = 1e-5  # Relative to the box width; far above float32 rounding error.


def build_score_grid(
    centers: np.ndarray, radii: np.ndarray, padding: float
) -> tuple[np.ndarray, ...]:
    """Build a grid over [-padding, 1 + padding], with a resolution that grows with `len(radii)`."""
    n_spheres, n_dims = centers.shape
    table = np.column_stack([centers, radii])
    shape = np.ones(n_dims, np.int64)
    bounds = np.array([[-np.inf, np.inf]], np.float32)
    starts = np.array([0, n_spheres], np.int32)
    members = np.arange(n_spheres, dtype=np.int32)
    while (
        n_dims and len(bounds) < min(_MAX_CELLS, 512 * n_spheres) and len(members) <= _MAX_MEMBERS
    ):
        axis = int(shape.argmin())
        shape[axis] *= 2
        bounds, starts, members = _refine_score_grid(table, padding, shape, axis, starts, members)
    return shape, bounds, starts, members


@kernel
def _refine_score_grid(
    table: np.ndarray,
    padding: float,
    shape: np.ndarray,
    axis: int,
    starts: np.ndarray,
    members: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the new `bounds`, `starts` and `members` after halving the cells along `axis`."""
    n_dims = len(shape)
    n_cells = 2 * (len(starts) - 1)
    width = 1 + 2 * padding
    tolerance = _RELATIVE_TOLERANCE * width
    bounds = np.empty((n_cells, 2), np.float32)
    new_starts = np.zeros(n_cells + 1, np.int32)
    new_members = np.empty(2 * len(members), np.int32)
    distances = np.empty(len(table))
    center = np.empty(n_dims)
    half_widths = np.empty(n_dims)
    gradient = np.empty(n_dims)
    half_diagonal = 0.0
    axis_stride = 1
    for dim in range(n_dims):
        half_widths[dim] = width / shape[dim] / 2 + tolerance
        half_diagonal += half_widths[dim] ** 2
        axis_stride *= shape[dim] if dim > axis else 1
    half_diagonal = np.sqrt(half_diagonal)
    n_members = 0
    for cell in range(n_cells):
        remainder = cell
        for dim in range(n_dims - 1, -1, -1):
            center[dim] = (remainder % shape[dim] + 0.5) * width / shape[dim] - padding
            remainder //= shape[dim]
        parent = cell // axis_stride // 2 * axis_stride + cell % axis_stride
        start = starts[parent]
        count = starts[parent + 1] - starts[parent]
        best_margin = -np.inf
        best_sphere = 0
        best_distance = 0.0
        for i in range(count):
            sphere = members[start + i]
            squared_distance = 0.0
            for dim in range(n_dims):
                squared_distance += (center[dim] - table[sphere, dim]) ** 2
            distances[i] = max(np.sqrt(squared_distance), 1e-30)
            if table[sphere, n_dims] - distances[i] > best_margin:
                best_margin = table[sphere, n_dims] - distances[i]
                best_sphere = sphere
                best_distance = distances[i]
        # The margin is 1-Lipschitz.
        bounds[cell, 0] = best_margin - half_diagonal - tolerance
        bounds[cell, 1] = best_margin + half_diagonal + tolerance
        for dim in range(n_dims):
            gradient[dim] = (center[dim] - table[best_sphere, dim]) / best_distance
        new_members[n_members] = best_sphere
        n_members += 1
        for i in range(count):
            sphere = members[start + i]
            deficit = best_margin - (table[sphere, n_dims] - distances[i]) - tolerance
            if sphere == best_sphere or deficit > 2 * half_diagonal:
                continue
            # Distance is convex, with curvature at most 1 / distance. Within the cell, `deficit`
            # can therefore shrink by at most the gradient difference plus the curvature term of the
            # best sphere.
            max_gain = half_diagonal**2 / (2 * best_distance)
            inverse_distance = 1 / distances[i]
            for dim in range(n_dims):
                direction = (center[dim] - table[sphere, dim]) * inverse_distance
                max_gain += abs(direction - gradient[dim]) * half_widths[dim]
            if deficit <= max_gain:
                new_members[n_members] = sphere
                n_members += 1
        new_starts[cell + 1] = n_members
    return bounds, new_starts, new_members[:n_members].copy()

"""Labels at a fixed threshold, from a nonuniform grid with narrow cells in dense regions.

Most cells lie inside one sphere or intersect none, which determines the label. Each other cell
lists the spheres that intersect it. Like the score grid, it is built by halving cells and filtering
their lists.
"""

from typing import NamedTuple

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    splat,
    sub,
)
from gpu_anomaly.kernels.specs import SpheresSpec

CELL_UNCOVERED = 0
CELL_COVERED = 1
CELL_UNDECIDED = 2

_MAX_CELLS = (2**18, 2**20)  # For up to 3 dimensions, and for 4.
_MAX_MEMBERS = 2**22  # One refinement at most doubles the member count.
_RELATIVE_TOLERANCE = 1e-5  # Relative to the box width; far above float32 rounding error.
_INDEX_TOLERANCE = 2e-6  # Relative to an axis's cell count; far above float32 rounding error.
_WARP_SCALE = 8  # The warp of an axis, in mean absolute deviations of the typical points.
_UNIFORM_SPREAD = 0.15  # Relative to the box width. Axes with this spread get uniform cells.


class LabelGrid(NamedTuple):
    """The cells of a label grid, in C order."""

    axes: np.ndarray
    """Shape (n_dims, 5): `origin`, `warp`, `low`, `cells_per_unit` and the cell count.

    With v = x - origin and u = v / (|v| + warp), the cell index of x is
    (u - low) * cells_per_unit.
    """
    states: np.ndarray
    """`CELL_UNCOVERED`, `CELL_COVERED` or `CELL_UNDECIDED` for each cell (int8)."""
    starts: np.ndarray
    members: np.ndarray
    """`members[starts[c]:starts[c + 1]]` are the spheres that intersect the undecided cell c."""


def build_label_grid(spec: SpheresSpec, threshold: float) -> LabelGrid:
    """Build the grid for `threshold`, with a resolution that grows with the sphere count."""
    n_spheres, n_dims = spec.centers.shape
    width = 1 + 2 * spec.padding
    box_bounds = np.array([[-spec.padding], [1 + spec.padding]])
    origin = np.median(spec.sample_points, axis=0).clip(*box_bounds)
    spread = np.maximum(np.abs(spec.sample_points - origin).mean(axis=0) / width, 1e-3)
    warp = width * _WARP_SCALE * spread / np.maximum(1 - spread / _UNIFORM_SPREAD, 0.01)
    low, high = (box_bounds - origin) / (np.abs(box_bounds - origin) + warp)

    def compute_edges(count: int, axis: int) -> np.ndarray:
        """Return each cell's two edges, widened by the maximum rounding error of a row."""
        fractions = (np.arange(count)[:, None] + [0, 1]) / count
        fractions += [-_INDEX_TOLERANCE, _INDEX_TOLERANCE]
        u = low[axis] + fractions.clip(0, 1) * (high - low)[axis]
        tolerance = _RELATIVE_TOLERANCE * width
        return origin[axis] + warp[axis] * u / (1 - np.abs(u)) + [-tolerance, tolerance]

    tolerances = _RELATIVE_TOLERANCE * (width + np.abs(spec.radii))
    label_radii = spec.radii - threshold
    table = np.column_stack([spec.centers, label_radii - tolerances, label_radii + tolerances])
    shape = np.ones(n_dims, np.int64)
    states = np.array([CELL_UNDECIDED], np.int8)
    starts = np.array([0, n_spheres], np.int32)
    members = np.arange(n_spheres, dtype=np.int32)
    max_cells = min(_MAX_CELLS[n_dims > 3], 512 * n_spheres)
    while len(states) < max_cells and len(members) <= _MAX_MEMBERS:
        axis = int(shape.argmin())
        shape[axis] *= 2
        edges = np.zeros((n_dims, shape.max(), 2))
        for dim, count in enumerate(shape.tolist()):
            edges[dim, :count] = compute_edges(count, dim)
        states, starts, members = _refine_label_grid(
            table, edges, shape, axis, states, starts, members
        )
    axes = np.column_stack([origin, warp, low, shape / (high - low), shape])
    return LabelGrid(axes, states, starts, members)


def find_label_cells(grid: LabelGrid, points: np.ndarray) -> np.ndarray:
    """Return the flat cell index of each scaled point."""
    origin, warp, low, cells_per_unit, shape = grid.axes.T
    indices = ((points - origin) / (np.abs(points - origin) + warp) - low) * cells_per_unit
    return np.ravel_multi_index(tuple(indices.astype(int).T), tuple(shape.astype(int)), mode="clip")


@inline_kernel
def find_label_cells_in_tile(
    tile: np.ndarray, half: int, columns: np.ndarray, axes: np.ndarray
) -> SimdVector:
    """Return the flat cell indices of one vector of scaled rows, as floats."""
    cell = zero = splat(tile, 0)
    for axis in range(len(columns)):
        origin = splat(tile, load_scalar(axes, 5 * axis))
        warp = splat(tile, load_scalar(axes, 5 * axis + 1))
        low = splat(tile, load_scalar(axes, 5 * axis + 2))
        cells_per_unit = splat(tile, load_scalar(axes, 5 * axis + 3))
        count = splat(tile, load_scalar(axes, 5 * axis + 4))
        v = sub(load(tile, (2 * load_scalar(columns, axis) + half) * count_lanes(tile)), origin)
        u = simd.divide(v, simd.add(simd.absolute(v), warp))
        index = simd.maximum(simd.floor(fma(sub(u, low), cells_per_unit, zero)), zero)
        cell = fma(cell, count, simd.minimum(index, sub(count, splat(tile, 1))))
    return cell


@kernel
def _refine_label_grid(
    table: np.ndarray,
    edges: np.ndarray,
    shape: np.ndarray,
    axis: int,
    states: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the new `states`, `starts` and `members` after halving the cells along `axis`.

    Each row of `table` holds a center, an inner radius within which a point is certainly flagged,
    and an outer radius beyond which it certainly is not.
    """
    n_dims = len(shape)
    n_cells = 2 * len(states)
    new_states = np.empty(n_cells, np.int8)
    new_starts = np.zeros(n_cells + 1, np.int32)
    new_members = np.empty(2 * len(members), np.int32)
    center = np.empty(n_dims)
    half_widths = np.empty(n_dims)
    axis_stride = 1
    n_members = 0
    for dim in range(axis + 1, n_dims):
        axis_stride *= shape[dim]
    for cell in range(n_cells):
        # Every entry of `shape` is a power of two.
        parent = (cell >> 1 & -axis_stride) | (cell & axis_stride - 1)
        state = states[parent]
        start = n_members
        if state == CELL_UNDECIDED:
            remainder = cell
            for dim in range(n_dims - 1, -1, -1):
                i = remainder & shape[dim] - 1
                center[dim] = (edges[dim, i, 1] + edges[dim, i, 0]) / 2
                half_widths[dim] = (edges[dim, i, 1] - edges[dim, i, 0]) / 2
                remainder >>= simd.find_lowest_bit(shape[dim])
            for member in range(starts[parent], starts[parent + 1]):
                sphere = load_scalar(members, member)
                min_squared = 0.0
                max_squared = 0.0
                row = sphere * (n_dims + 2)
                for dim in range(n_dims):
                    offset = abs(load_scalar(center, dim) - load_scalar(table, row + dim))
                    min_squared += simd.maximum(offset - load_scalar(half_widths, dim), 0.0) ** 2
                    max_squared += (offset + load_scalar(half_widths, dim)) ** 2
                inner_radius = load_scalar(table, row + n_dims)
                outer_radius = load_scalar(table, row + n_dims + 1)
                if max_squared < inner_radius * abs(inner_radius):
                    state = CELL_COVERED
                    n_members = start
                    break
                new_members[np.uint64(n_members)] = sphere
                n_members += min_squared <= outer_radius * abs(outer_radius)
            if state == CELL_UNDECIDED and n_members == start:
                state = CELL_UNCOVERED
        new_states[cell] = state
        new_starts[cell + 1] = n_members
    return new_states, new_starts, new_members[:n_members].copy()

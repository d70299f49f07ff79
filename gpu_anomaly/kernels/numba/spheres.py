"""Sphere scores and labels, by grid lookup once the grid's cost is amortized, else by search.

Every code path computes margins with the operations of the portable kernel, so the results are
bitwise equal.

The score grid, the label grid and `SphereCover` rely on the margin being 1-Lipschitz. Each is
exact, is never saved, and is built after enough rows to amortize its cost:

- Up to 3 dimensions: a label grid after 65,536 rows, and a score grid after 262,144.
- 4 dimensions: the cover, then a label grid after 262,144 rows, and a score grid after 1,048,576.
- 5 to 8 dimensions: the cover after as many rows as the model stores. Scores always use search.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_anomaly.kernels.compile_budget import is_bulk_job
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.label_grid import (
    CELL_UNDECIDED,
    build_label_grid,
    find_label_cells,
    find_label_cells_in_tile,
)
from gpu_anomaly.kernels.numba.neighbors import SphereSearchIndex
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    maximum,
    splat,
    sub,
    unfused_mul_add,
)
from gpu_anomaly.kernels.numba.sphere_cover import SphereCover
from gpu_anomaly.kernels.numba.tiles import is_finite_row, read_tile, scale_column, to_kernel_input
from gpu_anomaly.kernels.specs import SpheresSpec
from gpu_anomaly.utils import forks
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType
from gpu_anomaly.utils.validation import NonFiniteError

GRID_MIN_ROWS = 2**18  # Rows that must be scored to amortize building the score grid.
_LABEL_GRID_COST_RATIO = 4  # The label grid is this many times cheaper to build.
_MAX_MEAN_CELL_MEMBERS = 1000  # Above both this and n_spheres / 8, the index is faster.
_GRID_MAX_COLUMNS = 4
_COVER_MAX_COLUMNS = 8
_MAX_SCALAR_MEMBERS = 2  # Cells with more members are evaluated with vector operations.

CellLists = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""A grid's `starts` and `members`, then the spheres as two tables of shape (n_spheres, 4)."""
GridArguments = tuple[np.ndarray | CellLists, ...]
"""The arguments that pass a grid to its kernel."""
PaddedPoint = tuple[float, float, float, float]


class NumbaSpheresKernel:
    """Scores a `SpheresSpec` spec, and builds each acceleration structure once it is amortized."""

    def __init__(self, spec: SpheresSpec, device: Device, dtype: FloatType) -> None:
        self.spec = spec
        self.dtype = dtype
        self.n_rows_scored = 0
        self.box_arguments = (spec.build_terms(dtype), spec.columns, spec.padding)
        self.label_state = _LabelGridState(np.nan)
        self.lock = forks.create_fork_safe_lock()

    @property
    def is_ready(self) -> bool:
        """Whether a small call needs no compilation.

        Only bulk calls count toward building an acceleration structure.
        """
        return "_index" in vars(self) and (not self._should_use_cover or "_cover" in vars(self))

    def compute_scores(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.n_rows_scored += len(rows) * is_bulk_job(len(rows))
        if not self._should_build_grid(self.n_rows_scored) or self._lookup is None:
            out[:] = self._score_points(*self._clip_to_box(rows))
        elif not _compute_grid_scores(
            *to_kernel_input(rows), *self.box_arguments, *self._lookup, out
        ):
            raise NonFiniteError

    def compute_labels(self, rows: np.ndarray, out: np.ndarray, threshold: float) -> None:
        lookup = self._get_label_lookup(threshold, len(rows))
        if lookup is None:
            out[:] = self._search_labels(rows, threshold)
        elif not _compute_grid_labels(
            *to_kernel_input(rows), *self.box_arguments, *lookup, self.dtype(threshold), out
        ):
            undecided = np.flatnonzero(out == CELL_UNDECIDED)
            out[undecided] = self._search_labels(np.ascontiguousarray(rows[undecided]), threshold)

    def _should_build_grid(self, n_rows: int) -> bool:
        n_dims = len(self.spec.columns)
        has_enough_rows = n_rows >= GRID_MIN_ROWS * (4 if n_dims == _GRID_MAX_COLUMNS else 1)
        return has_enough_rows and 0 < n_dims <= _GRID_MAX_COLUMNS

    @cached_property
    def _lookup(self) -> GridArguments | None:
        """The score grid, or None if searching the index is faster."""
        spec = self.spec
        grid = self.spec.get_grid()
        cells_per_unit = grid.shape / (1 + 2 * spec.padding)
        indices = ((spec.sample_points + spec.padding) * cells_per_unit).astype(int)
        cells = np.ravel_multi_index(tuple(indices.T), tuple(grid.shape), mode="clip")
        cell_lists = self._pack_cell_lists(grid.starts, grid.sphere_indices, cells)
        if cell_lists is None:
            return None
        return np.array([grid.shape, cells_per_unit], self.dtype), cell_lists

    def _get_label_lookup(self, threshold: float, n_rows: int) -> GridArguments | None:
        """Count `n_rows` toward `threshold`, and return its label grid if one has been built.

        A change of `threshold` discards the grid and resets the count.
        """
        with self.lock:
            if self.label_state.threshold != threshold:
                self.label_state = _LabelGridState(threshold)
            state = self.label_state
            state.n_rows += n_rows * is_bulk_job(n_rows)
            if not state.is_built and self._should_build_grid(
                state.n_rows * _LABEL_GRID_COST_RATIO
            ):
                grid = build_label_grid(self.spec, threshold)
                cell_lists = self._pack_cell_lists(
                    grid.starts, grid.members, find_label_cells(grid, self.spec.sample_points)
                )
                if cell_lists is not None:
                    state.lookup = (grid.axes.astype(self.dtype), grid.states, cell_lists)
                state.is_built = True
            return state.lookup

    def _pack_cell_lists(
        self, starts: np.ndarray, members: np.ndarray, typical_cells: np.ndarray
    ) -> CellLists | None:
        """Return a grid's lists, with the spheres in four-column tables for `gather_columns`.

        Returns None if the cells of typical rows list too many spheres.
        """
        spec = self.spec
        n_dims = len(self.spec.columns)
        if np.diff(starts)[typical_cells].mean() > max(_MAX_MEAN_CELL_MEMBERS, len(spec.radii) / 8):
            return None
        table = np.zeros((len(spec.radii), 8), self.dtype)
        table[:, :n_dims] = spec.centers
        table[:, max(n_dims, 3)] = spec.radii
        # A vector load may overrun its list. Extra spheres cannot change the maximum margin.
        members = np.pad(members, (0, simd.count_dtype_lanes(self.dtype)))
        return starts, members, table[:, :4].copy(), table[:, 4:].copy()

    @cached_property
    def _index(self) -> SphereSearchIndex:
        return SphereSearchIndex(
            self.spec.centers, self.spec.radii, self.spec.sample_points, 1, self.dtype
        )

    @cached_property
    def _cover(self) -> SphereCover:
        return SphereCover(self.spec, self.dtype, self._index)

    def _search_margins(self, points: np.ndarray, max_value: float = np.inf) -> np.ndarray:
        """Return each point's largest margin, clipped below at `-max_value` to prune the search."""
        return 0 - self._index.find_smallest(points, 1, max_value)[0][:, 0]

    def _clip_to_box(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled rows clipped to the box, and each row's scaled L1 distance from it."""
        points = np.empty((len(rows), len(self.spec.columns)), self.dtype)
        excess = np.empty(len(rows), self.dtype)
        if not _clip_rows_to_box(*to_kernel_input(rows), *self.box_arguments, points, excess):
            raise NonFiniteError
        return points, excess

    def _score_points(self, points: np.ndarray, excess: np.ndarray) -> np.ndarray:
        margins = self._search_margins(points)
        if not excess.any():
            return margins
        return np.where(excess > 0, np.maximum(margins, 0) + excess, margins)

    def _search_labels(self, rows: np.ndarray, threshold: float) -> np.ndarray:
        points, excess = self._clip_to_box(rows)
        if not excess.any():
            return self._label_points(points, threshold)
        labels = excess > threshold
        is_inside = excess == 0
        labels[is_inside] = self._label_points(points[is_inside], threshold)
        if (is_near := ~(labels | is_inside)).any():
            labels[is_near] = self._score_points(points[is_near], excess[is_near]) > threshold
        return labels

    @property
    def _should_use_cover(self) -> bool:
        """Whether the cost of building the cover, one search per typical point, is amortized."""
        n_typical, n_dims = self.spec.sample_points.shape
        n_spheres = len(self.spec.radii)
        is_supported = _GRID_MAX_COLUMNS <= n_dims <= _COVER_MAX_COLUMNS
        return is_supported and n_typical <= min(2 * n_spheres, self.label_state.n_rows)

    def _label_points(self, points: np.ndarray, threshold: float) -> np.ndarray:
        if self._should_use_cover:
            return self._cover.predict_labels(points, threshold)
        return self._search_margins(points, -threshold) > threshold


@dataclass
class _LabelGridState:
    """The number of rows labeled at one threshold, and its label grid once built."""

    threshold: float
    n_rows: int = 0
    is_built: bool = False
    lookup: GridArguments | None = None


@inline_kernel
def _clip_tile_to_box(tile: np.ndarray, half: int, terms: np.ndarray, padding: float) -> SimdVector:
    """Clip one vector of rows to the box and scale it in place.

    Returns each row's scaled L1 distance from the box.
    """
    n_dims = terms.shape[1]
    n_lanes = count_lanes(tile)
    excess = splat(tile, 0)
    for column in range(n_dims):
        offset = (2 * column + half) * n_lanes
        x = load(tile, offset)
        low = splat(tile, load_scalar(terms, 3 * n_dims + column))
        high = splat(tile, load_scalar(terms, 4 * n_dims + column))
        clipped = simd.minimum(maximum(x, low), high)
        excess = unfused_mul_add(
            simd.absolute(sub(x, clipped)), splat(tile, load_scalar(terms, n_dims + column)), excess
        )
        point = maximum(scale_column(clipped, terms, column), splat(tile, -padding))
        simd.store(tile, offset, simd.minimum(point, splat(tile, 1 + padding)))
    return excess


@kernel
def _clip_rows_to_box(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    padding: float,
    points: np.ndarray,
    excess: np.ndarray,
) -> bool:
    n_rows = len(rows)
    n_dims = terms.shape[1]
    n_lanes = count_lanes(rows)
    tile = np.zeros((n_dims + 3) * 2 * n_lanes, rows.dtype)
    scratch = np.empty(2 * n_lanes, rows.dtype)
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(rows, column_offsets, first_row, tile)
        for half in range(2):
            simd.store(scratch, half * n_lanes, _clip_tile_to_box(tile, half, terms, padding))
        for lane in range(min(2 * n_lanes, n_rows - first_row)):
            if scratch[lane] != 0 and not is_finite_row(rows, column_offsets, first_row + lane):
                return False
            excess[first_row + lane] = scratch[lane]
            for axis in range(len(columns)):
                points[first_row + lane, axis] = load_scalar(
                    tile, load_scalar(columns, axis) * 2 * n_lanes + lane
                )
    return True


@inline_kernel
def _find_score_cells_in_tile(
    tile: np.ndarray, half: int, columns: np.ndarray, axes: np.ndarray, padding: float
) -> SimdVector:
    """Return the flat score grid cell indices of one vector of scaled rows, as floats."""
    cell = zero = splat(tile, 0)
    for axis in range(len(columns)):
        count = splat(tile, load_scalar(axes, axis))
        cells_per_unit = splat(tile, load_scalar(axes, len(columns) + axis))
        x = sub(
            load(tile, (2 * load_scalar(columns, axis) + half) * count_lanes(tile)),
            splat(tile, -padding),
        )
        index = simd.minimum(simd.floor(fma(x, cells_per_unit, zero)), sub(count, splat(tile, 1)))
        cell = fma(cell, count, index)
    return cell


@inline_kernel
def _compute_squared_distance[Operand: (float, SimdVector)](
    x: Operand, y: Operand, z: Operand, a: Operand, b: Operand, c: Operand, zero: Operand
) -> Operand:
    u = sub(x, a)
    v = sub(y, b)
    w = sub(z, c)
    return unfused_mul_add(w, w, unfused_mul_add(v, v, unfused_mul_add(u, u, zero)))


@inline_kernel
def _find_max_margin_in_cell(
    point: PaddedPoint, n_dims: int, cell: int, cell_lists: CellLists
) -> float:
    """Return the largest margin of `point` over the spheres listed for `cell`.

    `point` has four coordinates, of which those from `n_dims` on are zero.
    """
    starts, members, head, tail = cell_lists
    x, y, z, w = point
    start = np.int64(load_scalar(starts, cell))
    stop = np.int64(load_scalar(starts, cell + 1))
    if stop - start <= _MAX_SCALAR_MEMBERS and n_dims < 4:
        best = head.dtype.type(-np.inf)
        for member in (start, stop - 1):
            i = 4 * load_scalar(members, member)
            a = load_scalar(head, i)
            b = load_scalar(head, i + 1)
            c = load_scalar(head, i + 2)
            squared = _compute_squared_distance(x, y, z, a, b, c, head.dtype.type(0))
            best = maximum(load_scalar(head, i + 3) - simd.sqrt(squared), best)
        return best
    margins = splat(head, -np.inf)
    zero = splat(head, 0)
    for position in range(start, stop, count_lanes(head)):
        va, vb, vc, last = simd.gather_columns(head, members, position)
        squares = _compute_squared_distance(
            splat(head, x), splat(head, y), splat(head, z), va, vb, vc, zero
        )
        if n_dims == 4:
            delta = sub(splat(head, w), last)
            squares = unfused_mul_add(delta, delta, squares)
            last = simd.gather_columns(tail, members, position)[0]
        margins = maximum(sub(last, simd.sqrt(squares)), margins)
    return simd.reduce_max(margins)


@inline_kernel
def _load_coordinate(tile: np.ndarray, columns: np.ndarray, axis: int, lane: int) -> float:
    if axis < len(columns):
        return load_scalar(tile, load_scalar(columns, axis) * 2 * count_lanes(tile) + lane)
    return tile.dtype.type(0)


@inline_kernel
def _load_point(tile: np.ndarray, columns: np.ndarray, lane: int) -> PaddedPoint:
    return (
        _load_coordinate(tile, columns, 0, lane),
        _load_coordinate(tile, columns, 1, lane),
        _load_coordinate(tile, columns, 2, lane),
        _load_coordinate(tile, columns, 3, lane),
    )


@kernel
def _compute_grid_scores(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    padding: float,
    axes: np.ndarray,
    cell_lists: CellLists,
    out: np.ndarray,
) -> bool:
    """Fill `out` with scores from the score grid, and return whether `rows` is finite."""
    n_rows = len(rows)
    n_lanes = count_lanes(rows)
    zero = rows.dtype.type(0)
    tile = np.zeros((terms.shape[1] + 3) * 2 * n_lanes, rows.dtype)
    excess = np.empty(2 * n_lanes, rows.dtype)
    cells = np.empty(2 * n_lanes, rows.dtype)
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(rows, column_offsets, first_row, tile)
        for half in range(2):
            simd.store(excess, half * n_lanes, _clip_tile_to_box(tile, half, terms, padding))
            simd.store(
                cells, half * n_lanes, _find_score_cells_in_tile(tile, half, columns, axes, padding)
            )
        for lane in range(min(2 * n_lanes, n_rows - first_row)):
            point = _load_point(tile, columns, lane)
            score = _find_max_margin_in_cell(
                point, len(columns), int(load_scalar(cells, lane)), cell_lists
            )
            if load_scalar(excess, lane) != 0:
                if not is_finite_row(rows, column_offsets, first_row + lane):
                    return False
                score = maximum(score, zero) + load_scalar(excess, lane)
            out[first_row + lane] = score
    return True


@kernel
def _compute_grid_labels(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    padding: float,
    axes: np.ndarray,
    states: np.ndarray,
    cell_lists: CellLists,
    threshold: float,
    out: np.ndarray,
) -> bool:
    """Fill `out` with labels from the label grid, and return whether all rows were decided.

    A row is left `CELL_UNDECIDED` if it is not finite, or if it is outside the box by at most
    `threshold`.
    """
    n_rows = len(rows)
    n_lanes = count_lanes(rows)
    all_decided = True
    tile = np.zeros((terms.shape[1] + 3) * 2 * n_lanes, rows.dtype)
    excess = np.empty(2 * n_lanes, rows.dtype)
    cells = np.empty(2 * n_lanes, rows.dtype)
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(rows, column_offsets, first_row, tile)
        count = min(2 * n_lanes, n_rows - first_row)
        inside_mask = 0
        undecided_mask = 0
        for half in range(2):
            distances = _clip_tile_to_box(tile, half, terms, padding)
            simd.store(excess, half * n_lanes, distances)
            simd.store(cells, half * n_lanes, find_label_cells_in_tile(tile, half, columns, axes))
            inside_mask |= simd.equal(distances, splat(rows, 0)) << half * n_lanes
        for lane in range(count):
            state = load_scalar(states, int(load_scalar(cells, lane)))
            out[np.uint64(first_row + lane)] = state
            undecided_mask |= (state >> 1) << lane
        pending_mask = (undecided_mask | ~inside_mask) & (1 << count) - 1
        while pending_mask:
            lane = simd.find_lowest_bit(pending_mask)
            pending_mask &= pending_mask - 1
            if load_scalar(excess, lane) == 0:
                point = _load_point(tile, columns, lane)
                margin = _find_max_margin_in_cell(
                    point, len(columns), int(load_scalar(cells, lane)), cell_lists
                )
                out[first_row + lane] = margin > threshold
            elif threshold < load_scalar(excess, lane) < np.inf:
                out[first_row + lane] = 1
            else:
                out[first_row + lane] = CELL_UNDECIDED
                all_decided = False
    return all_decided

"""Mean and scatter of a batch, read once in its own dtype and accumulated in float64."""

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    add,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    splat,
    store,
)
from gpu_anomaly.kernels.numba.tiles import as_read_only

_TILE_ROWS = 96
_ORIGIN_SAMPLE_ROWS = 64  # Sample size for the initial estimate of the mean.


def compute_moments(rows: np.ndarray, full: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scatter matrix, or only its diagonal if `full` is False.

    Accumulates about an estimate of the mean. If the estimate is poor enough to cause cancellation,
    a second pass uses the corrected mean.
    """
    sample = rows[:: -(-len(rows) // _ORIGIN_SAMPLE_ROWS)].astype(np.float64)
    origin = sample[0] + (sample - sample[0]).mean(axis=0)  # Exact for a constant column.
    shift, scatter = _compute_moments_about(rows, origin, full)
    if (len(rows) * shift**2 > (scatter.diagonal() if full else scatter)).any():
        origin += shift
        shift, scatter = _compute_moments_about(rows, origin, full)
    return origin + shift, scatter


def _compute_moments_about(
    rows: np.ndarray, origin: np.ndarray, full: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `rows` minus `origin`, and the scatter about the mean."""
    n_rows, n_dims = rows.shape
    panel_width = 2 * simd.count_dtype_lanes(np.float64)
    width = n_dims + -n_dims % panel_width
    statistics = np.zeros((3, width))
    products = np.zeros((width // panel_width, width * full, panel_width))
    statistics[0, :n_dims] = origin
    tile = simd.allocate_aligned(_TILE_ROWS * (width if full else panel_width), np.float64)
    _accumulate_moments(as_read_only(rows), statistics, products, tile)
    shift = statistics[1, :n_dims] / n_rows
    if not full:
        return shift, np.maximum(statistics[2, :n_dims] - n_rows * shift**2, 0)
    scatter = np.empty((n_dims, n_dims))
    _unpack_scatter(products, shift, n_rows, scatter)
    return shift, scatter


@kernel
def _unpack_scatter(
    products: np.ndarray, shift: np.ndarray, n_rows: int, scatter: np.ndarray
) -> None:
    """Convert panels of products about the origin to the symmetric scatter about the mean."""
    panel_width = products.shape[2]
    for start in range(0, len(shift), panel_width):
        for i in range(min(start + panel_width, len(shift))):
            for j in range(max(i, start), min(start + panel_width, len(shift))):
                value = products[start // panel_width, i, j - start] - n_rows * shift[i] * shift[j]
                scatter[i, j] = scatter[j, i] = 0 if i == j and value < 0 else value


@inline_kernel
def _read_panel(
    rows: np.ndarray,
    first_row: int,
    column: int,
    statistics: np.ndarray,
    tile: np.ndarray,
    target: int,
) -> None:
    """Copy two vectors of columns to `tile`, minus the origin, and accumulate sums and squares.

    Lanes past the last column hold arbitrary values, which affect only padding columns.
    """
    n_rows, n_dims = rows.shape
    width = statistics.shape[1]
    n_lanes = count_lanes(tile)
    origins = load(statistics, column), load(statistics, column + n_lanes)
    left_sum = right_sum = left_squares = right_squares = splat(tile, 0)
    for source in range(
        first_row * n_dims + column, min(first_row + _TILE_ROWS, n_rows) * n_dims, n_dims
    ):
        simd.prefetch(rows, source + _TILE_ROWS * n_dims)
        simd.prefetch(rows, source + _TILE_ROWS * n_dims + n_lanes)
        if source + 2 * n_lanes <= n_rows * n_dims:
            left = simd.load_float64(rows, source)
            right = simd.load_float64(rows, source + n_lanes)
        else:
            for lane in range(2 * n_lanes):
                tile[target + lane] = load_scalar(rows, min(source + lane, n_rows * n_dims - 1))
            left = load(tile, target)
            right = load(tile, target + n_lanes)
        left = simd.sub(left, origins[0])
        right = simd.sub(right, origins[1])
        store(tile, target, left)
        store(tile, target + n_lanes, right)
        left_sum = add(left_sum, left)
        right_sum = add(right_sum, right)
        left_squares = fma(left, left, left_squares)
        right_squares = fma(right, right, right_squares)
        target += 2 * n_lanes
    _add_vector_pair(statistics, width + column, left_sum, right_sum)
    _add_vector_pair(statistics, 2 * width + column, left_squares, right_squares)


@inline_kernel
def _add_vector_pair(
    totals: np.ndarray, position: int, left: SimdVector, right: SimdVector
) -> None:
    store(totals, position, add(load(totals, position), left))
    store(
        totals,
        position + count_lanes(totals),
        add(load(totals, position + count_lanes(totals)), right),
    )


@inline_kernel
def _multiply_panel(
    tile: np.ndarray, extents: tuple[int, int, int, int], products: np.ndarray, both_vectors: bool
) -> None:
    """Accumulate the products of four columns with a panel.

    If `both_vectors` is False, skips the panel's first vector, which lies below the diagonal.
    """
    columns_start, panel_start, count, target = extents
    n_lanes = count_lanes(tile)
    l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = splat(tile, 0)
    for base in range(0, count * 2 * n_lanes, 2 * n_lanes):
        a = splat(tile, load_scalar(tile, columns_start + base))
        b = splat(tile, load_scalar(tile, columns_start + base + 1))
        c = splat(tile, load_scalar(tile, columns_start + base + 2))
        e = splat(tile, load_scalar(tile, columns_start + base + 3))
        if both_vectors:
            x = load(tile, panel_start + base)
            l0 = fma(a, x, l0)
            l1 = fma(b, x, l1)
            l2 = fma(c, x, l2)
            l3 = fma(e, x, l3)
        x = load(tile, panel_start + base + n_lanes)
        r0 = fma(a, x, r0)
        r1 = fma(b, x, r1)
        r2 = fma(c, x, r2)
        r3 = fma(e, x, r3)
    _add_vector_pair(products, target, l0, r0)
    _add_vector_pair(products, target + 2 * n_lanes, l1, r1)
    _add_vector_pair(products, target + 4 * n_lanes, l2, r2)
    _add_vector_pair(products, target + 6 * n_lanes, l3, r3)


@kernel
def _accumulate_moments(
    rows: np.ndarray, statistics: np.ndarray, products: np.ndarray, tile: np.ndarray
) -> None:
    """Accumulate the sums, sums of squares and cross products of `rows` about an origin.

    `statistics` has three rows: the origin, the sums and the sums of squares. `products[p, i]`
    holds the upper triangular products of column i with panel p. It is empty if only the diagonal
    is requested.
    """
    n_rows, n_dims = rows.shape
    width = products.shape[1]
    n_lanes = count_lanes(tile)
    panel_width = 2 * n_lanes
    for first_row in range(0, n_rows, _TILE_ROWS):
        count = min(_TILE_ROWS, n_rows - first_row)
        for j in range(0, n_dims, panel_width):
            right_start = j * _TILE_ROWS if width else 0
            _read_panel(rows, first_row, j, statistics, tile, right_start)
            for i in range(0, min(j + panel_width, n_dims, width), 4):
                left_start = (i & -panel_width) * _TILE_ROWS + (i & panel_width - 1)
                extents = (left_start, right_start, count, j * width + i * panel_width)
                if i < j + n_lanes:  # A literal argument specializes each inlined call.
                    _multiply_panel(tile, extents, products, True)
                else:
                    _multiply_panel(tile, extents, products, False)

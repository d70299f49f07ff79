"""Column-major tiles with one row in each SIMD lane, and their register-blocked products."""

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    count_lanes,
    fma,
    inline_kernel,
    load,
    load_columns,
    load_scalar,
    prefetch,
    splat,
    store,
    sub,
    unfused_mul_add,
)
from gpu_anomaly.utils.columnar import ColumnarArray

_NO_COLUMN_OFFSETS = np.empty(0, np.int64)

STRIP_SIZE = 4
VectorQuad = tuple[SimdVector, SimdVector, SimdVector, SimdVector]


def as_read_only(rows: np.ndarray) -> np.ndarray:
    """Return a read-only view. Passing every input as one avoids a second Numba specialization."""
    view = rows.view()
    view.flags.writeable = False
    return view


def to_kernel_input(rows: np.ndarray | ColumnarArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `rows` and `column_offsets` arguments of a kernel.

    For an ndarray, `column_offsets` is empty. For a `ColumnarArray`, `rows` is the first column and
    `column_offsets` holds each column's offset from it in elements. The caller must keep the input
    alive while the kernel runs.
    """
    if isinstance(rows, np.ndarray):
        return as_read_only(rows), _NO_COLUMN_OFFSETS
    addresses = np.array([column.ctypes.data for column in rows.columns], np.int64)
    return as_read_only(rows.columns[0].reshape(-1, 1)), (addresses - addresses[0]) // rows.itemsize


@inline_kernel
def load_input_value(rows: np.ndarray, column_offsets: np.ndarray, row: int, column: int) -> float:
    """Load one element of an input returned by `to_kernel_input`."""
    return load_scalar(
        rows,
        load_scalar(column_offsets, column) + row
        if len(column_offsets)
        else row * rows.shape[1] + column,
    )


@inline_kernel
def read_tile(
    rows: np.ndarray, column_offsets: np.ndarray, first_row: int, tile: np.ndarray
) -> None:
    """Fill `tile` with the rows from `first_row` on. `tile` needs three columns of padding."""
    n_rows = len(rows)
    n_dims = max(rows.shape[1], len(column_offsets))
    n_lanes = count_lanes(rows)
    # Vector loads would read out of bounds.
    if (first_row + 2 * n_lanes) * n_dims + 3 > n_rows * n_dims:
        for row in range(min(2 * n_lanes, n_rows - first_row)):
            for column in range(n_dims):
                tile[column * 2 * n_lanes + row] = load_input_value(
                    rows, column_offsets, first_row + row, column
                )
        return
    if len(column_offsets):
        for column in range(n_dims):
            for half in range(2):
                position = load_scalar(column_offsets, column) + first_row + half * n_lanes
                prefetch(rows, position + 4 * n_lanes)
                store(tile, (2 * column + half) * n_lanes, load(rows, position))
        return
    for half in range(2):
        for column in range(0, n_dims, 4):
            a, b, c, e = load_columns(rows, (first_row + half * n_lanes) * n_dims + column, n_dims)
            target = (2 * column + half) * n_lanes
            for line in range(4):  # Prefetch the rows two tiles ahead.
                prefetch(
                    rows, (first_row + (4 + half) * n_lanes) * n_dims + (column + line) * n_lanes
                )
            store(tile, target, a)
            store(tile, target + 2 * n_lanes, b)
            store(tile, target + 4 * n_lanes, c)
            store(tile, target + 6 * n_lanes, e)


@inline_kernel
def scale_column(values: SimdVector, terms: np.ndarray, column: int) -> SimdVector:
    """Scale a vector of values of `column` with `terms`, from `Scaling.build_terms`."""
    n_dims = terms.shape[1]
    centered = sub(values, splat(terms, load_scalar(terms, column)))
    factor = load_scalar(terms, n_dims + column)
    correction = load_scalar(terms, 2 * n_dims + column)
    return unfused_mul_add(centered, splat(terms, factor), splat(terms, correction))


@inline_kernel
def is_finite_row(rows: np.ndarray, column_offsets: np.ndarray, row: int) -> bool:
    all_finite = True
    for column in range(max(rows.shape[1], len(column_offsets))):
        all_finite &= abs(load_input_value(rows, column_offsets, row, column)) < np.inf
    return all_finite


def pack_strips(references: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """Pack `references` and `constants` for `compute_strip_products`.

    The number of references must be a multiple of `STRIP_SIZE`. The result has shape (n_strips,
    n_dims + 1, STRIP_SIZE), with the constants after the coordinates.
    """
    terms = np.column_stack([references, constants])
    return np.ascontiguousarray(terms.reshape(-1, STRIP_SIZE, terms.shape[1]).mT)


@inline_kernel
def drop_zero_columns(
    tile: np.ndarray, column_indices: np.ndarray
) -> tuple[int, SimdVector, SimdVector]:
    """Remove the all-zero columns of `tile` in place. Most indicator columns are all zero.

    Writes the indices of the remaining columns to `column_indices`. Returns their number and the
    squared norms of the top and bottom halves of the tile.
    """
    n_lanes = count_lanes(tile)
    zero = top_norm = bottom_norm = splat(tile, 0)
    n_nonzero = 0
    for column in range(len(column_indices)):
        top = load(tile, 2 * column * n_lanes)
        bottom = load(tile, (2 * column + 1) * n_lanes)
        store(tile, 2 * n_nonzero * n_lanes, top)
        store(tile, (2 * n_nonzero + 1) * n_lanes, bottom)
        column_indices[n_nonzero] = column
        n_nonzero += simd.equal(top, zero) & simd.equal(bottom, zero) != (1 << n_lanes) - 1
        top_norm = fma(top, top, top_norm)
        bottom_norm = fma(bottom, bottom, bottom_norm)
    return n_nonzero, top_norm, bottom_norm


@inline_kernel
def compute_strip_products(
    tile: np.ndarray, column_indices: np.ndarray, n_nonzero: int, table: np.ndarray, strip: int
) -> tuple[VectorQuad, VectorQuad]:
    """Return constant + reference . point for one strip, for each half of a tile.

    The tile must have been compacted by `drop_zero_columns`.
    """
    n_lanes = count_lanes(tile)
    start = strip * (len(column_indices) + 1) * STRIP_SIZE
    constants_start = start + len(column_indices) * STRIP_SIZE
    t0 = b0 = splat(tile, load_scalar(table, constants_start))
    t1 = b1 = splat(tile, load_scalar(table, constants_start + 1))
    t2 = b2 = splat(tile, load_scalar(table, constants_start + 2))
    t3 = b3 = splat(tile, load_scalar(table, constants_start + 3))
    for slot in range(n_nonzero):
        position = start + load_scalar(column_indices, slot) * STRIP_SIZE
        top = load(tile, 2 * slot * n_lanes)
        bottom = load(tile, (2 * slot + 1) * n_lanes)
        weight = splat(tile, load_scalar(table, position))
        t0 = fma(top, weight, t0)
        b0 = fma(bottom, weight, b0)
        weight = splat(tile, load_scalar(table, position + 1))
        t1 = fma(top, weight, t1)
        b1 = fma(bottom, weight, b1)
        weight = splat(tile, load_scalar(table, position + 2))
        t2 = fma(top, weight, t2)
        b2 = fma(bottom, weight, b2)
        weight = splat(tile, load_scalar(table, position + 3))
        t3 = fma(top, weight, t3)
        b3 = fma(bottom, weight, b3)
    return (t0, t1, t2, t3), (b0, b1, b2, b3)


@inline_kernel
def write_tile(
    top: SimdVector, bottom: SimdVector, scratch: np.ndarray, first_row: int, out: np.ndarray
) -> None:
    """Write one value per tile row to `out`, skipping rows past its end."""
    n_lanes = count_lanes(scratch)
    store(scratch, 0, top)
    store(scratch, n_lanes, bottom)
    for row in range(first_row, min(first_row + 2 * n_lanes, len(out))):
        simd.store_scalar(out, row, load_scalar(scratch, row - first_row))

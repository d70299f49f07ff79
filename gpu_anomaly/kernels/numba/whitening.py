"""Fused Gaussian scores: scale, whiten and sum the squares in one pass over the rows."""

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    less,
    load,
    load_scalar,
    splat,
    store,
)
from gpu_anomaly.kernels.numba.tiles import is_finite_row, read_tile, scale_column, to_kernel_input
from gpu_anomaly.kernels.specs import WhiteningSpec
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType
from gpu_anomaly.utils.validation import NonFiniteError


class NumbaWhiteningKernel:
    """Scores a `WhiteningSpec` spec in tiles, or row by row if it is diagonal and a vector wide."""

    def __init__(self, spec: WhiteningSpec, device: Device, dtype: FloatType) -> None:
        terms = spec.scaling.build_terms(dtype)
        self.offset = terms.dtype.type(spec.offset)
        matrix = np.empty(0, dtype) if spec.matrix is None else pack_triangular(spec.matrix, dtype)
        self.parameters = (terms, matrix)
        self.wide_terms = None
        if spec.matrix is None and terms.shape[1] >= simd.count_dtype_lanes(dtype):
            self.wide_terms = _pack_diagonal_terms(terms)

    def compute_scores(self, rows: np.ndarray, out: np.ndarray) -> None:
        if self.wide_terms is not None and isinstance(rows, np.ndarray):
            all_finite = _compute_wide_diagonal_scores(
                *to_kernel_input(rows), self.wide_terms, self.offset, out
            )
        else:
            all_finite = _compute_gaussian_scores(
                *to_kernel_input(rows), *self.parameters, self.offset, out
            )
        if not all_finite:
            raise NonFiniteError

    def compute_labels(self, rows: np.ndarray, out: np.ndarray, threshold: float) -> None:
        scores = np.empty(len(rows), rows.dtype)
        self.compute_scores(rows, scores)
        np.greater(scores, threshold, out=out.view(bool))


def pack_triangular(matrix: np.ndarray, dtype: FloatType) -> np.ndarray:
    """Pack upper triangular matrices, four rows at a time, for `compute_whitened_norms`."""
    *batch_shape, n_dims, _ = matrix.shape
    padded = np.zeros((*batch_shape, n_dims + -n_dims % 4, n_dims), dtype)
    padded[..., :n_dims, :] = matrix
    strips = [padded[..., i : i + 4, i:].mT.reshape(*batch_shape, -1) for i in range(0, n_dims, 4)]
    return np.concatenate(strips, axis=-1)


def _pack_diagonal_terms(terms: np.ndarray) -> np.ndarray:
    """Split the scaling terms into one group per vector of a row.

    The last vector ends at the last column. Its lanes that overlap the previous vector get zero
    terms.
    """
    n_dims = terms.shape[1]
    n_lanes = simd.count_dtype_lanes(terms.dtype)
    starts = [min(column, n_dims - n_lanes) for column in range(0, n_dims, n_lanes)]
    vectors = np.array([terms[:, start : start + n_lanes] for start in starts])
    vectors[-1, 1:, : -n_dims % n_lanes] = 0
    return simd.copy_aligned(vectors, terms.dtype)


@kernel
def _compute_wide_diagonal_scores(
    rows: np.ndarray, column_offsets: np.ndarray, terms: np.ndarray, offset: float, out: np.ndarray
) -> bool:
    """Score row by row with contiguous loads, which is limited only by memory bandwidth."""
    n_rows, n_dims = rows.shape
    n_lanes = count_lanes(rows)
    scalar_type = rows.dtype.type
    for row in range(n_rows):
        squares = splat(rows, 0)
        for column in range(0, n_dims, n_lanes):
            x = simd.sub(
                load(rows, row * n_dims + min(column, n_dims - n_lanes)), load(terms, 3 * column)
            )
            x = fma(x, load(terms, 3 * column + n_lanes), load(terms, 3 * column + 2 * n_lanes))
            squares = fma(x, x, squares)
        score = fma(simd.reduce_sum(squares), scalar_type(0.5), offset)
        if not score < np.inf:
            if not is_finite_row(rows, column_offsets, row):
                return False
            score = scalar_type(np.inf)
        out[np.uint64(row)] = score
    return True


@inline_kernel
def compute_whitened_norms(
    tile: np.ndarray, matrix: np.ndarray, start: int, n_dims: int
) -> tuple[SimdVector, SimdVector]:
    """Return |matrix @ row|^2 for the top and bottom halves of `tile`.

    `start` is the offset in `matrix` of a triangle packed by `pack_triangular`.
    """
    n_lanes = count_lanes(tile)
    zero = splat(tile, 0)
    top = bottom = zero
    for matrix_row in range(0, n_dims, 4):
        t0 = t1 = t2 = t3 = b0 = b1 = b2 = b3 = zero
        for column in range(matrix_row, n_dims):
            t = load(tile, 2 * column * n_lanes)
            b = load(tile, (2 * column + 1) * n_lanes)
            weight = splat(tile, load_scalar(matrix, start))
            t0 = fma(t, weight, t0)
            b0 = fma(b, weight, b0)
            weight = splat(tile, load_scalar(matrix, start + 1))
            t1 = fma(t, weight, t1)
            b1 = fma(b, weight, b1)
            weight = splat(tile, load_scalar(matrix, start + 2))
            t2 = fma(t, weight, t2)
            b2 = fma(b, weight, b2)
            weight = splat(tile, load_scalar(matrix, start + 3))
            t3 = fma(t, weight, t3)
            b3 = fma(b, weight, b3)
            start += 4
        top = fma(t3, t3, fma(t2, t2, fma(t1, t1, fma(t0, t0, top))))
        bottom = fma(b3, b3, fma(b2, b2, fma(b1, b1, fma(b0, b0, bottom))))
    return top, bottom


@kernel
def _compute_gaussian_scores(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    terms: np.ndarray,
    matrix: np.ndarray,
    offset: float,
    out: np.ndarray,
) -> bool:
    """Fill `out` and return whether `rows` is finite. An empty `matrix` means the identity."""
    n_rows = len(rows)
    n_dims = terms.shape[1]
    n_lanes = count_lanes(rows)
    tile = np.zeros((n_dims + 3) * 2 * n_lanes, rows.dtype)
    half = splat(rows, 0.5)
    base = splat(rows, offset)
    infinity = splat(rows, np.inf)
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(rows, column_offsets, first_row, tile)
        top = bottom = splat(rows, 0)
        for column in range(n_dims):
            top_values = scale_column(load(tile, 2 * column * n_lanes), terms, column)
            bottom_values = scale_column(load(tile, (2 * column + 1) * n_lanes), terms, column)
            if len(matrix):
                store(tile, 2 * column * n_lanes, top_values)
                store(tile, (2 * column + 1) * n_lanes, bottom_values)
            else:
                top = fma(top_values, top_values, top)
                bottom = fma(bottom_values, bottom_values, bottom)
        if len(matrix):
            top, bottom = compute_whitened_norms(tile, matrix, np.intp(0), n_dims)
        top = fma(top, half, base)
        bottom = fma(bottom, half, base)
        if (
            first_row + 2 * n_lanes <= n_rows
            and less(simd.add(top, bottom), infinity) == (1 << n_lanes) - 1
        ):
            store(out, first_row, top)
            store(out, first_row + n_lanes, bottom)
            continue
        # The minimum turns a NaN from overflow into infinity.
        store(tile, 0, simd.minimum(top, infinity))
        store(tile, n_lanes, simd.minimum(bottom, infinity))
        for row in range(first_row, min(first_row + 2 * n_lanes, n_rows)):
            if not is_finite_row(rows, column_offsets, row):
                return False
            out[row] = tile[row - first_row]
    return True

"""Sum each point's distance to its nearest neighbor in each of many small subsamples."""

import numpy as np

from gpu_anomaly.kernels.host_specs import SubsampleDistancesSpec
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    allocate_vectors,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    splat,
    store,
)
from gpu_anomaly.kernels.numba.tiles import (
    STRIP_SIZE,
    VectorQuad,
    compute_strip_products,
    drop_zero_columns,
    pack_strips,
    read_tile,
    to_kernel_input,
    write_tile,
)
from gpu_anomaly.utils.devices import Device


class NumbaSubsampleDistancesKernel:
    """Implements `SubsampleDistancesSpec`."""

    def __init__(self, spec: SubsampleDistancesSpec, device: Device, dtype: type) -> None:
        n_subsamples, size, n_dims = spec.references.shape
        padded_indices = np.arange(size + -size % STRIP_SIZE) % size
        references = spec.references[:, padded_indices].reshape(-1, n_dims)
        table = pack_strips(-2 * references, np.sum(references**2, axis=1))
        self.table = table.reshape(n_subsamples, -1, n_dims + 1, STRIP_SIZE)
        """A point's strip products are its squared distances minus its own squared norm."""
        self.zero_rtol = spec.zero_rtol

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = np.empty(len(points))
        zero_counts = np.zeros(len(points))
        inputs = to_kernel_input(np.ascontiguousarray(points))
        _sum_subsample_distances(*inputs, self.table, self.zero_rtol, sums, zero_counts)
        return sums, zero_counts


@inline_kernel
def _reduce_quad_min(values: VectorQuad, other: SimdVector) -> SimdVector:
    halves = simd.minimum(values[0], values[1]), simd.minimum(values[2], values[3])
    return simd.minimum(simd.minimum(halves[0], halves[1]), other)


@inline_kernel
def _sqrt_and_count_zeros(
    squares: SimdVector,
    tolerance: SimdVector,
    scratch: np.ndarray,
    zero_counts: np.ndarray,
    first_row: int,
) -> SimdVector:
    """Return the square roots, with zero in the lanes where `squares` is below `tolerance`.

    Increments `zero_counts[first_row + lane]` for each such lane.
    """
    zero_mask = simd.less(squares, tolerance)
    if zero_mask:
        store(scratch, 0, squares)
        while zero_mask:
            lane = simd.find_lowest_bit(zero_mask)
            zero_mask &= zero_mask - 1
            scratch[lane] = 0
            if first_row + lane < len(zero_counts):
                zero_counts[first_row + lane] += 1
        squares = load(scratch, 0)
    return simd.sqrt(squares)


@kernel
def _sum_subsample_distances(
    points: np.ndarray,
    column_offsets: np.ndarray,
    table: np.ndarray,
    zero_rtol: float,
    sums: np.ndarray,
    zero_counts: np.ndarray,
) -> None:
    n_rows, n_dims = points.shape
    n_subsamples, n_strips = table.shape[:2]
    n_lanes = count_lanes(points)
    tile = allocate_vectors(2 * n_dims + 6, points)
    scratch = allocate_vectors(2, points)
    column_indices = np.empty(n_dims, np.int64)
    rtol = splat(points, zero_rtol)
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(points, column_offsets, first_row, tile)
        n_nonzero, top_norm, bottom_norm = drop_zero_columns(tile, column_indices)
        top_tol = fma(top_norm, rtol, rtol)
        bottom_tol = fma(bottom_norm, rtol, rtol)
        top_sum = bottom_sum = splat(points, 0)
        for subsample in range(n_subsamples):
            top = bottom = splat(points, np.inf)
            for strip in range(subsample * n_strips, (subsample + 1) * n_strips):
                top_quad, bottom_quad = compute_strip_products(
                    tile, column_indices, n_nonzero, table, strip
                )
                top = _reduce_quad_min(top_quad, top)
                bottom = _reduce_quad_min(bottom_quad, bottom)
            top = _sqrt_and_count_zeros(
                simd.add(top, top_norm), top_tol, scratch, zero_counts, first_row
            )
            bottom = _sqrt_and_count_zeros(
                simd.add(bottom, bottom_norm), bottom_tol, scratch, zero_counts, first_row + n_lanes
            )
            top_sum = simd.add(top_sum, top)
            bottom_sum = simd.add(bottom_sum, bottom)
        write_tile(top_sum, bottom_sum, scratch, first_row, sums)

"""Weighted sums of Gaussian RBFs, without materializing the points-by-centers matrix."""

import numpy as np

from gpu_anomaly.kernels.host_specs import RbfSumSpec
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    allocate_vectors,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load_scalar,
    splat,
)
from gpu_anomaly.kernels.numba.simd_math import vector_exp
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


class NumbaRbfSumKernel:
    """Implements `RbfSumSpec`."""

    def __init__(self, spec: RbfSumSpec, device: Device, dtype: type) -> None:
        n_padding = -len(spec.centers) % STRIP_SIZE
        centers = np.pad(spec.centers, [(0, n_padding), (0, 0)])
        self.spec = spec
        self.table = pack_strips(2 * centers / spec.width, -np.sum(centers**2, axis=1) / spec.width)
        """A point's strip products are the RBF exponents without the term -|point|^2 / width."""
        self.weights = np.pad(spec.weights, (0, n_padding))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        spec = self.spec
        out = np.empty(len(points))
        inputs = to_kernel_input(np.ascontiguousarray(points))
        _compute_rbf_sums(
            *inputs, self.table, self.weights, -1 / spec.width, spec.min_exponent, out
        )
        return out


@inline_kernel
def _evaluate_rbf(product: SimdVector, offset: SimdVector, floor: SimdVector) -> SimdVector:
    return vector_exp(simd.maximum(simd.add(product, offset), floor))


@inline_kernel
def _accumulate_rbf_strip(
    total: SimdVector,
    products: VectorQuad,
    offset: SimdVector,
    floor: SimdVector,
    weights: np.ndarray,
    start: int,
) -> SimdVector:
    weight = splat(weights, load_scalar(weights, start))
    total = fma(_evaluate_rbf(products[0], offset, floor), weight, total)
    weight = splat(weights, load_scalar(weights, start + 1))
    total = fma(_evaluate_rbf(products[1], offset, floor), weight, total)
    weight = splat(weights, load_scalar(weights, start + 2))
    total = fma(_evaluate_rbf(products[2], offset, floor), weight, total)
    weight = splat(weights, load_scalar(weights, start + 3))
    return fma(_evaluate_rbf(products[3], offset, floor), weight, total)


@kernel
def _compute_rbf_sums(
    points: np.ndarray,
    column_offsets: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    norm_factor: float,
    min_exponent: float,
    out: np.ndarray,
) -> None:
    n_rows, n_dims = points.shape
    tile = allocate_vectors(2 * n_dims + 6, points)
    scratch = allocate_vectors(2, points)
    column_indices = np.empty(n_dims, np.int64)
    factor = splat(points, norm_factor)
    floor = splat(points, min_exponent)
    for first_row in range(0, n_rows, 2 * count_lanes(points)):
        read_tile(points, column_offsets, first_row, tile)
        n_nonzero, top_norm, bottom_norm = drop_zero_columns(tile, column_indices)
        top_offset = simd.multiply(top_norm, factor)
        bottom_offset = simd.multiply(bottom_norm, factor)
        top_sum = bottom_sum = splat(points, 0)
        for strip in range(len(table)):
            top, bottom = compute_strip_products(tile, column_indices, n_nonzero, table, strip)
            top_sum = _accumulate_rbf_strip(
                top_sum, top, top_offset, floor, weights, strip * STRIP_SIZE
            )
            bottom_sum = _accumulate_rbf_strip(
                bottom_sum, bottom, bottom_offset, floor, weights, strip * STRIP_SIZE
            )
        write_tile(top_sum, bottom_sum, scratch, first_row, out)

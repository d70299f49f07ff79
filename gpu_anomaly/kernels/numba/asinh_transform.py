"""Fused scaling and asinh transform, in one contiguous pass over the rows."""

import numpy as np

from gpu_anomaly.kernels.host_specs import AsinhSpec
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    add,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    maximum,
    minimum,
    multiply,
    splat,
    store,
    sub,
)
from gpu_anomaly.kernels.numba.simd_math import vector_log
from gpu_anomaly.kernels.numba.tiles import as_read_only
from gpu_anomaly.utils.devices import Device


class NumbaAsinhKernel:
    """Implements `AsinhSpec`."""

    def __init__(self, spec: AsinhSpec, device: Device, dtype: type) -> None:
        scaling = spec.scaling
        terms = np.array(
            [scaling.shift, 1 / scaling.scale, spec.asinh_weights, spec.linear_weights]
        )
        n_dims = terms.shape[1]
        self.n_lanes = simd.count_dtype_lanes(np.float64)
        self.terms = np.take(terms, np.arange(n_dims + self.n_lanes) % n_dims, axis=1)
        self.max_scaled = spec.max_scaled

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = as_read_only(np.ascontiguousarray(rows, np.float64).ravel())
        points = np.empty(len(values) + self.n_lanes)
        _transform_flat_values(values, self.terms, self.max_scaled, points)
        return points[: len(values)].reshape(rows.shape)


@inline_kernel
def _transform_vector(
    values: SimdVector, terms: np.ndarray, column: int, max_abs: float
) -> SimdVector:
    stride = terms.shape[1]
    zero = splat(terms, 0)
    scaled = multiply(sub(values, load(terms, column)), load(terms, stride + column))
    # Both `positive` and `negative` are 0 for NaN.
    positive = minimum(maximum(scaled, zero), splat(terms, max_abs))
    negative = maximum(minimum(scaled, zero), splat(terms, -max_abs))
    magnitude = sub(positive, negative)
    asinh_magnitude = vector_log(
        add(magnitude, simd.sqrt(fma(magnitude, magnitude, splat(terms, 1))))
    )
    # Restore the sign, using asinh(z) <= z for z >= 0.
    asinh = sub(minimum(asinh_magnitude, positive), minimum(asinh_magnitude, sub(zero, negative)))
    linear = multiply(add(positive, negative), load(terms, 3 * stride + column))
    return fma(asinh, load(terms, 2 * stride + column), linear)


@kernel
def _transform_flat_values(
    values: np.ndarray, terms: np.ndarray, max_abs: float, points: np.ndarray
) -> None:
    """`terms` is extended cyclically by one vector, and `points` has one vector of padding."""
    n_lanes = count_lanes(points)
    n_dims = terms.shape[1] - n_lanes
    advance = n_lanes % n_dims
    tail_start = len(values) - len(values) % n_lanes
    column = 0
    for offset in range(0, tail_start, n_lanes):
        store(points, offset, _transform_vector(load(values, offset), terms, column, max_abs))
        column += advance
        column -= n_dims * (column >= n_dims)
    for offset in range(tail_start, len(values)):
        points[offset] = values[offset]
    store(points, tail_start, _transform_vector(load(points, tail_start), terms, column, max_abs))

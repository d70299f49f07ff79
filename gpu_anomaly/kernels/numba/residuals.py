"""Each row's most extreme residual under its mixture component, with one lane per column."""

import numpy as np

from gpu_anomaly.kernels.host_specs import ResidualTailsSpec
from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    count_lanes,
    fma,
    kernel,
    load,
    load_scalar,
    maximum,
    multiply,
    splat,
    store_scalar,
)
from gpu_anomaly.kernels.numba.simd_math import vector_log
from gpu_anomaly.kernels.numba.tiles import as_read_only
from gpu_anomaly.utils.devices import Device


class NumbaResidualTailsKernel:
    """Implements `ResidualTailsSpec`. Residuals repeat cyclically to fill the last vector."""

    def __init__(self, spec: ResidualTailsSpec, device: Device, dtype: type) -> None:
        n_components, n_dims = spec.centers.shape
        n_residuals = len(spec.exponents)
        n_lanes = simd.count_dtype_lanes(np.float64)
        columns = np.arange(n_residuals + -n_residuals % n_lanes) % n_residuals
        coefficients = spec.coefficients.reshape(n_dims, n_components, -1)[..., columns]
        coefficients = coefficients.reshape(n_dims, n_components, -1, n_lanes)
        self.arguments = (
            np.array([spec.scaling.shift, 1 / spec.scaling.scale]),
            np.array(spec.centers),
            simd.copy_aligned(coefficients.transpose(1, 2, 0, 3), np.float64),
            np.array([spec.log_quantiles[columns], spec.exponents[columns]], order="C"),
            spec.min_square,
            spec.max_scaled,
        )

    def __call__(self, rows: np.ndarray, components: np.ndarray) -> np.ndarray:
        out = np.empty(len(rows))
        _compute_max_log_ratios(as_read_only(rows), components, *self.arguments, out)
        return out


@kernel
def _compute_max_log_ratios(
    rows: np.ndarray,
    components: np.ndarray,
    terms: np.ndarray,
    centers: np.ndarray,
    coefficients: np.ndarray,
    tail_terms: np.ndarray,
    min_square: float,
    max_abs: float,
    out: np.ndarray,
) -> None:
    n_rows, n_dims = rows.shape
    n_lanes = count_lanes(out)
    width = tail_terms.shape[1]
    deltas = np.empty(n_dims)
    lower = splat(out, min_square)
    upper = splat(out, 1 / min_square)
    for row in range(n_rows):
        component = load_scalar(components, row)
        for column in range(n_dims):
            scaled = (
                load_scalar(rows, row * n_dims + column) - load_scalar(terms, column)
            ) * load_scalar(terms, n_dims + column)
            clipped = simd.minimum(maximum(scaled, -max_abs), max_abs)
            store_scalar(
                deltas, column, clipped - load_scalar(centers, component * n_dims + column)
            )
        max_ratios = splat(out, -np.inf)
        for first_column in range(0, width, n_lanes):
            start = (component * width + first_column) * n_dims
            residuals = splat(out, 0)
            for column in range(n_dims):
                weights = load(coefficients, start + column * n_lanes)
                residuals = fma(splat(out, load_scalar(deltas, column)), weights, residuals)
            squares = simd.minimum(maximum(multiply(residuals, residuals), lower), upper)
            excess = simd.sub(vector_log(squares), load(tail_terms, first_column))
            max_ratios = maximum(
                multiply(excess, load(tail_terms, width + first_column)), max_ratios
            )
        store_scalar(out, row, simd.reduce_max(max_ratios))

"""Exact brute-force search for the k smallest values of distance - radius.

Dot products are twice as fast as differences but suffer from cancellation, so they are used only to
exclude points, with a tolerance for rounding error. The remaining points go through
`tree.update_nearest`, as in the tree search.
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
    less,
    load,
    load_scalar,
    splat,
)
from gpu_anomaly.kernels.numba.tree import update_nearest
from gpu_anomaly.utils.typing import FloatType

_QUERY_BLOCK_SIZE = 128


class ScanPanels(NamedTuple):
    """Reference points packed for `scan_points`."""

    groups: np.ndarray
    """For each group of `n_lanes` points: one vector per axis, then a vector of radii."""
    offsets: np.ndarray
    """For each point, (radius^2 - |point|^2) / 2, increased by the relative `tolerance`."""
    indices: np.ndarray
    tolerance: float


def build_search_data(points: np.ndarray, radii: np.ndarray, dtype: FloatType) -> ScanPanels:
    """Pack `points` and `radii` for `scan_points`."""
    n_lanes = simd.count_dtype_lanes(dtype)
    n_points, n_dims = points.shape
    # In random order, few points improve on the best values found so far.
    order = np.resize(
        np.random.default_rng(0).permutation(n_points), n_points + -n_points % (2 * n_lanes)
    )
    table = np.column_stack([points, radii]).astype(dtype, copy=False)[order]
    tolerance = (2 * n_dims + 12) * float(np.finfo(dtype).eps)
    norms = np.einsum("ij,ij->i", table[:, :n_dims], table[:, :n_dims], dtype=np.float64)
    offsets = (
        (1 + tolerance) * table[:, n_dims].astype(np.float64) ** 2 - (1 - tolerance) * norms
    ) / 2
    table[n_points:, n_dims] = -np.inf
    offsets[n_points:] = -np.inf
    groups = table.reshape(-1, n_lanes, n_dims + 1).transpose(0, 2, 1)
    return ScanPanels(
        simd.copy_aligned(groups, dtype), simd.copy_aligned(offsets, dtype), order, tolerance
    )


@inline_kernel
def _update_query_bound(queries: np.ndarray, row: int, kth_value: float, tolerance: float) -> None:
    """Store `kth_value` and the corresponding exclusion bound in `queries[row]`.

    A row of `queries` holds x, `kth_value`, the bound and |x|^2. A point p with radius r can
    improve on `kth_value` only if offset + p . x + r * kth_value >= bound.
    """
    n_dims = queries.shape[1] - 3
    queries[row, n_dims] = kth_value
    queries[row, n_dims + 1] = (
        (1 - tolerance) * queries[row, n_dims + 2] - (1 + tolerance) * kth_value * kth_value
    ) / 2


@inline_kernel
def _get_candidate_bit(top: SimdVector, bottom: SimdVector, queries: np.ndarray, row: int) -> int:
    """Return `1 << row % 4`, or 0 if every lane is below the row's bound. NaN is never below."""
    bound = splat(queries, load_scalar(queries, (row + 1) * queries.shape[1] - 2))
    return int(less(top, bound) & less(bottom, bound) != (1 << count_lanes(queries)) - 1) << row % 4


@kernel
def scan_points(
    points: np.ndarray, panels: ScanPanels, values: np.ndarray, indices: np.ndarray
) -> None:
    """Update each row's ascending `values` and the matching `indices` in place."""
    groups, offsets, order, tolerance = panels
    n_rows, n_dims = points.shape
    n_lanes = count_lanes(points)
    k = values.shape[1]
    scratch = np.empty(n_lanes, points.dtype)
    queries = np.zeros((_QUERY_BLOCK_SIZE, n_dims + 3), points.dtype)
    stride = n_dims + 3
    for first_row in range(0, n_rows, _QUERY_BLOCK_SIZE):
        count = min(_QUERY_BLOCK_SIZE, n_rows - first_row)
        for row in range(count):
            squared_norm = 0.0
            for axis in range(n_dims):
                queries[row, axis] = points[first_row + row, axis]
                squared_norm += float(points[first_row + row, axis]) ** 2
            queries[row, n_dims + 2] = squared_norm
            _update_query_bound(queries, row, values[first_row + row, k - 1], tolerance)
        for slot in range(0, len(order), 2 * n_lanes):
            base = slot * (n_dims + 1)
            for row in range(0, count, 4):
                t0 = t1 = t2 = t3 = load(offsets, slot)
                b0 = b1 = b2 = b3 = load(offsets, slot + n_lanes)
                for axis in range(n_dims + 1):
                    top = load(groups, base + axis * n_lanes)
                    bottom = load(groups, base + (n_dims + 1 + axis) * n_lanes)
                    x = splat(points, load_scalar(queries, row * stride + axis))
                    t0 = fma(x, top, t0)
                    b0 = fma(x, bottom, b0)
                    x = splat(points, load_scalar(queries, (row + 1) * stride + axis))
                    t1 = fma(x, top, t1)
                    b1 = fma(x, bottom, b1)
                    x = splat(points, load_scalar(queries, (row + 2) * stride + axis))
                    t2 = fma(x, top, t2)
                    b2 = fma(x, bottom, b2)
                    x = splat(points, load_scalar(queries, (row + 3) * stride + axis))
                    t3 = fma(x, top, t3)
                    b3 = fma(x, bottom, b3)
                candidate_mask = _get_candidate_bit(t0, b0, queries, row)
                candidate_mask |= _get_candidate_bit(t1, b1, queries, row + 1)
                candidate_mask |= _get_candidate_bit(t2, b2, queries, row + 2)
                candidate_mask |= _get_candidate_bit(t3, b3, queries, row + 3)
                while candidate_mask:
                    query = row + simd.find_lowest_bit(candidate_mask)
                    candidate_mask &= candidate_mask - 1
                    if query < count:
                        state = (points, first_row + query, values, indices)
                        update_nearest(state, groups, order, slot, slot + 2 * n_lanes, scratch)
                        _update_query_bound(
                            queries,
                            query,
                            load_scalar(values, (first_row + query + 1) * k - 1),
                            tolerance,
                        )

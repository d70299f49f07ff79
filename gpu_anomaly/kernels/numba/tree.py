"""Exact search for the k smallest values of distance - radius, in a tree with a child per lane.

It serves both nearest neighbors (all radii 0) and sphere margins (k = 1). A node's bound is
computed with the same floating-point operations as the values of its points, so pruning never
changes a result.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    count_lanes,
    inline_kernel,
    kernel,
    less,
    load,
    load_scalar,
    maximum,
    splat,
    sub,
    unfused_mul_add,
)
from gpu_anomaly.utils.typing import FloatType

_STACK_SIZE = 256  # Each tree level pushes at most `n_lanes` entries.

SearchState = tuple[np.ndarray, int, np.ndarray, np.ndarray]
"""The queries, the current query's row index, and the values and indices of all queries."""


class WideKDTree(NamedTuple):
    """A k-d tree with up to `n_lanes` children per node."""

    nodes: np.ndarray
    """Per node, vectors over its children: each axis's minimum and maximum, then the max radius."""
    children: np.ndarray
    """Index of each node's first child. Indices from `len(children)` up denote leaves."""
    leaves: np.ndarray
    """Per leaf, for each group of `n_lanes` points: one vector per axis, then the radii."""
    indices: np.ndarray
    """Shape (n_leaves, leaf_size): the original index of the point in each slot."""


def _compute_kd_order(table: np.ndarray, leaf_size: int) -> np.ndarray:
    """Return the row indices of each leaf by median splits. Indices >= `len(table)` are padding."""
    n_points = len(table)
    n_leaves = 1 << (-(-n_points // leaf_size) - 1).bit_length()
    order = np.arange(-(-n_points // n_leaves) * n_leaves)[None, :]
    columns = np.ascontiguousarray(table[order[0] % n_points].T)
    while len(order) < n_leaves:
        size = order.shape[1]
        sample = columns[:, order[:, :: -(-size // 128) if size > 1024 else size // 8]]
        split_axes = sample.var(axis=2, dtype=np.float64).argmax(axis=0)
        keys = np.take(columns, order + split_axes[:, None] * columns.shape[1])
        partition = np.argpartition(keys, size // 2, axis=1)
        order = np.take_along_axis(order, partition, axis=1).reshape(-1, size // 2)
    return order


def build_search_data(points: np.ndarray, radii: np.ndarray, dtype: FloatType) -> WideKDTree:
    """Build a balanced binary k-d tree, and merge its levels into nodes of `n_lanes` children."""
    n_lanes = simd.count_dtype_lanes(dtype)
    n_points, n_dims = points.shape
    table = np.column_stack([points, radii]).astype(dtype)
    order = _compute_kd_order(table, 2 * max(n_lanes, 8))
    order = np.hstack([order, order[:, :1].repeat(-order.shape[1] % n_lanes, axis=1) + n_points])
    indices = order % n_points
    leaves = table[indices]
    by_slot = leaves.transpose(1, 0, 2)
    low = reduce(np.minimum, by_slot)
    high = reduce(np.maximum, by_slot)
    leaves[order >= n_points, n_dims] = -np.inf

    levels: list[np.ndarray] = []
    while not levels or len(low) > 1:
        fan_out = min(n_lanes, len(low))
        low = low.reshape(-1, fan_out, n_dims + 1)
        high = high.reshape(-1, fan_out, n_dims + 1)
        level = np.full((len(low), 2 * n_dims + 1, n_lanes), -np.inf, dtype)
        level[:, 0 : 2 * n_dims : 2, :fan_out] = low[:, :, :n_dims].transpose(0, 2, 1)
        level[:, 1 : 2 * n_dims : 2, :fan_out] = high[:, :, :n_dims].transpose(0, 2, 1)
        level[:, 2 * n_dims, :fan_out] = high[:, :, n_dims]
        levels.insert(0, level)
        low = low.min(axis=1)
        high = high.max(axis=1)
    ends = np.cumsum([len(level) for level in levels])
    children = [
        end + n_lanes * np.arange(len(level)) for end, level in zip(ends, levels, strict=True)
    ]
    return WideKDTree(
        simd.copy_aligned(np.concatenate(levels), dtype),
        np.concatenate(children),
        simd.copy_aligned(leaves.reshape(-1, n_lanes, n_dims + 1).transpose(0, 2, 1), dtype),
        np.ascontiguousarray(indices, np.int64),
    )


@inline_kernel
def update_nearest(
    state: SearchState,
    groups: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    scratch: np.ndarray,
) -> None:
    """Evaluate slots `start` to `stop` for one query, and insert any smaller values in order.

    `scratch` must hold one vector.
    """
    points, row, values, indices = state
    n_dims = points.shape[1]
    k = values.shape[1]
    n_lanes = count_lanes(points)
    for slot in range(start, stop, n_lanes):
        base = slot * (n_dims + 1)
        squares = splat(points, 0)
        for axis in range(n_dims):
            x = splat(points, load_scalar(points, row * n_dims + axis))
            delta = sub(x, load(groups, base + axis * n_lanes))
            squares = unfused_mul_add(delta, delta, squares)
        slot_values = sub(simd.sqrt(squares), load(groups, base + n_dims * n_lanes))
        hit_mask = less(slot_values, splat(points, load_scalar(values, row * k + k - 1)))
        simd.store(scratch, 0, slot_values)
        while hit_mask:
            lane = simd.find_lowest_bit(hit_mask)
            hit_mask &= hit_mask - 1
            value = load_scalar(scratch, lane)
            rank = k - 1
            if value < values[row, rank]:
                while rank and value < values[row, rank - 1]:
                    values[row, rank] = values[row, rank - 1]
                    indices[row, rank] = indices[row, rank - 1]
                    rank -= 1
                values[row, rank] = value
                indices[row, rank] = load_scalar(order, slot + lane)


@kernel
def search_tree(
    points: np.ndarray, tree: WideKDTree, values: np.ndarray, indices: np.ndarray, stop_below: float
) -> int:
    """Update each row's ascending `values` and the matching `indices` in place.

    A row's search stops early once all its values are below `stop_below`. Returns the number of
    points visited.
    """
    nodes, children, leaves, order = tree
    n_rows, n_dims = points.shape
    k = values.shape[1]
    n_lanes = count_lanes(points)
    zero = splat(points, 0)
    bounds = np.empty(_STACK_SIZE, points.dtype)
    stack = np.empty(_STACK_SIZE, np.int64)
    scratch = np.empty(n_lanes, points.dtype)
    leaf_size = order.shape[1]
    n_visited = 0
    for row in range(n_rows):
        stack[0] = 0
        bounds[0] = -np.inf
        n_pending = 1
        while n_pending and load_scalar(values, row * k + k - 1) >= stop_below:
            n_pending -= 1
            node = load_scalar(stack, n_pending)
            kth_value = load_scalar(values, row * k + k - 1)
            if not load_scalar(bounds, n_pending) < kth_value:
                continue
            if node >= len(children):
                first_slot = (node - len(children)) * leaf_size
                state = (points, row, values, indices)
                update_nearest(state, leaves, order, first_slot, first_slot + leaf_size, scratch)
                n_visited += leaf_size
                continue
            base = node * (2 * n_dims + 1) * n_lanes
            squares = zero
            for axis in range(n_dims):
                x = splat(points, load_scalar(points, row * n_dims + axis))
                below = sub(load(nodes, base + 2 * axis * n_lanes), x)
                above = sub(x, load(nodes, base + (2 * axis + 1) * n_lanes))
                delta = maximum(maximum(below, above), zero)
                squares = unfused_mul_add(delta, delta, squares)
            child_bounds = sub(simd.sqrt(squares), load(nodes, base + 2 * n_dims * n_lanes))
            hit_mask = less(child_bounds, splat(points, kth_value))
            simd.store(scratch, 0, child_bounds)
            start = closest = n_pending
            while hit_mask:
                lane = simd.find_lowest_bit(hit_mask)
                hit_mask &= hit_mask - 1
                bounds[n_pending] = load_scalar(scratch, lane)
                stack[n_pending] = load_scalar(children, node) + lane
                closest = (
                    n_pending
                    if load_scalar(bounds, n_pending) < load_scalar(bounds, closest)
                    else closest
                )
                n_pending += 1
            if n_pending > start:  # Visit the child with the lowest bound first.
                top = n_pending - 1
                bounds[top], bounds[closest] = (
                    load_scalar(bounds, closest),
                    load_scalar(bounds, top),
                )
                stack[top], stack[closest] = load_scalar(stack, closest), load_scalar(stack, top)
    return n_visited

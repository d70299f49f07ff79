"""Mixture attributions in float64: the score reduction from optimizing one column at a time."""

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.mixture_tables import (
    TILE_ROWS,
    UNROLL_ROWS,
    BlockLayout,
    ComponentPacker,
    argsort_by_mixture,
    get_codes_and_mixture_ids,
    read_levels,
    select_tile_rows,
    write_block_sums,
)
from gpu_anomaly.kernels.numba.simd import (
    allocate_vectors,
    count_lanes,
    fma,
    kernel,
    load,
    load_scalar,
    splat,
    store_scalar,
)
from gpu_anomaly.kernels.specs import MixtureBatch, ScoreDecreaseSpec
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType

_MAX_TILE_SUMS_BYTES = 1 << 18  # The term sums of one tile must fit in the L2 cache.


class NumbaScoreDecreaseKernel:
    """Computes the per-column score reductions that explain a mixture's scores."""

    def __init__(self, spec: ScoreDecreaseSpec, device: Device, dtype: FloatType) -> None:
        mixtures = spec.mixtures
        packer = ComponentPacker(mixtures, len(spec.column_indices), False, np.float64)
        row_bytes = packer.layout.n_strips * 2 * simd.VECTOR_BYTES
        self.n_mixtures = len(mixtures.component_counts)
        self.parameters = (
            packer.layout,
            packer.block_starts,
            mixtures.level_starts,
            packer.pack_columns(spec.table),
            spec.column_sizes,
            min(max(_MAX_TILE_SUMS_BYTES // (row_bytes * UNROLL_ROWS), 4) * UNROLL_ROWS, TILE_ROWS),
        )

    def compute_decreases(self, batch: MixtureBatch, excess: np.ndarray, out: np.ndarray) -> None:
        """Write the score reductions to `out`, of shape (n_rows, n_columns).

        The numeric columns of `batch` must be scaled. `excess`, of shape (n_rows, n_components), is
        each component's score minus the row's lowest component score.
        """
        codes, mixture_ids = get_codes_and_mixture_ids(batch)
        order = argsort_by_mixture(mixture_ids, self.n_mixtures)
        points = np.ascontiguousarray(batch.numbers)
        excess = np.ascontiguousarray(excess)
        out[...] = 0
        _compute_score_reductions(points, codes, mixture_ids, order, excess, *self.parameters, out)


@kernel
def _compute_score_reductions(
    rows: np.ndarray,
    codes: np.ndarray,
    mixture_ids: np.ndarray,
    order: np.ndarray,
    excess: np.ndarray,
    layout: BlockLayout,
    block_starts: np.ndarray,
    level_starts: np.ndarray,
    table: np.ndarray,
    sizes: np.ndarray,
    tile_rows: int,
    out: np.ndarray,
) -> None:
    """Update `out` with the maximum score reduction over all component blocks.

    `table` does not fit in the L2 cache, so the outer loop is over blocks and the inner loop is
    over rows.
    """
    n_rows, n_columns = out.shape
    n_dims = layout.n_numeric
    n_lanes = count_lanes(table)
    width = layout.width
    row_size = layout.n_strips * 2 * n_lanes
    n_components = excess.shape[1]
    sums = allocate_vectors(tile_rows * layout.n_strips * 2 + 1, table)
    negative_excess = np.full(tile_rows * n_lanes, -np.inf)
    points = np.zeros(tile_rows * n_dims)
    row_indices = np.zeros(TILE_ROWS, np.int64)
    levels = np.zeros(layout.n_categories * TILE_ROWS, np.int64)
    for first_component in range(0, n_components, width):
        n_done = 0
        while n_done < n_rows:
            count, mixture = select_tile_rows(
                order, mixture_ids, n_done, n_rows, tile_rows, row_indices
            )
            n_done += count
            block = load_scalar(block_starts, mixture) + first_component // width
            if block >= load_scalar(block_starts, mixture + 1):
                continue
            read_levels(codes, level_starts, row_indices, count, levels)
            for i in range(count):
                for column in range(n_dims):
                    value = load_scalar(rows, load_scalar(row_indices, i) * n_dims + column)
                    store_scalar(points, i * n_dims + column, value)
                for lane in range(width):
                    # The last block is padded by repeating the last component.
                    component = min(first_component + lane, n_components - 1)
                    excess_offset = load_scalar(row_indices, i) * n_components + component
                    store_scalar(
                        negative_excess, i * n_lanes + lane, -load_scalar(excess, excess_offset)
                    )
            write_block_sums(points, n_dims, levels, count, table, block, layout, sums)
            column_start = 0
            for column in range(n_columns):
                size = load_scalar(sizes, column) * width
                for i in range(count):
                    squares = splat(table, 0)
                    start = i * row_size + column_start
                    for offset in range(start, start + size, width):
                        squares = fma(load(sums, offset), load(sums, offset), squares)
                    reductions = fma(squares, splat(table, 0.5), load(negative_excess, i * n_lanes))
                    reduction = simd.reduce_max(simd.maximum(reductions, splat(table, 0)))
                    out_offset = load_scalar(row_indices, i) * n_columns + column
                    store_scalar(
                        out, out_offset, simd.maximum(reduction, load_scalar(out, out_offset))
                    )
                column_start += size

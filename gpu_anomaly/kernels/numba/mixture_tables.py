"""SIMD layout of a mixture's tables, and the per-tile sums that the mixture kernels share.

Components are grouped into blocks of `width`. The lane index runs first over the components of a
block and then over the coordinates of the whitened row. A level lookup is therefore a contiguous
load, and a mixture with few components still fills its vectors. A strip is two consecutive vectors
in this order, and is applied to four rows at a time.
"""

from typing import NamedTuple

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    add,
    count_lanes,
    fma,
    inline_kernel,
    load,
    load_scalar,
    splat,
    store,
    store_scalar,
)
from gpu_anomaly.kernels.numba.tiles import as_read_only
from gpu_anomaly.kernels.specs import MixtureBatch, MixtureSpec, count_pairs
from gpu_anomaly.utils.typing import FloatType

UNROLL_ROWS = 4
"""Rows that `sum_strip_terms` processes together."""
TILE_ROWS = 64
"""Rows per tile, over which one strip of the tables stays in the L1 cache."""

_BLOCK_OVERHEAD_OPS = 12  # Vector operations per block and row.
_NO_ORDER = np.empty(0, np.int64)
_NO_MIXTURE_IDS = as_read_only(np.empty(0, np.int32))
_NO_CODES = as_read_only(np.empty((0, 0), np.int32))


class BlockLayout(NamedTuple):
    """Dimensions of a table packed by `ComponentPacker`."""

    width: int
    """Components per block: a power of two, at most the lane count."""
    n_strips: int
    n_terms: int
    n_numeric: int
    n_categories: int
    skip_per_strip: int
    """Strip s of a triangular table is zero in its first `s * skip_per_strip` numeric terms."""


class ComponentPacker:
    """Groups the components of all mixtures into blocks, and packs their tables.

    Chooses the block width that minimizes the estimated operation count for a table with
    `n_outputs` output coordinates.
    """

    def __init__(
        self, spec: MixtureSpec, n_outputs: int, triangular: bool, dtype: FloatType
    ) -> None:
        self.dtype = dtype
        self.n_lanes = simd.count_dtype_lanes(dtype)
        n_numeric = len(spec.numeric_features)
        n_categories = len(spec.level_starts)

        def build_layout(width: int) -> BlockLayout:
            span = 2 * self.n_lanes // width
            n_strips = max(-(-n_outputs // span), 1)
            return BlockLayout(
                width,
                n_strips,
                len(spec.category_indices) + 1,
                n_numeric,
                n_categories,
                span * triangular,
            )

        def estimate_ops(layout: BlockLayout) -> int:
            skipped_ops = layout.skip_per_strip * count_pairs(layout.n_strips - 1)
            strip_ops = layout.n_strips * (n_numeric + n_categories + 2) - skipped_ops
            reduction_ops = 2 * (self.n_lanes // layout.width - 1).bit_length()
            block_ops = (
                2 * strip_ops + count_pairs(n_categories) + reduction_ops + _BLOCK_OVERHEAD_OPS
            )
            return block_ops * int(np.sum(-(-spec.component_counts // layout.width)))

        widths = [2**exponent for exponent in range(self.n_lanes.bit_length())]
        self.layout = min(map(build_layout, widths), key=estimate_ops)
        width = self.layout.width
        block_counts = -(-spec.component_counts // width)
        self.block_starts = np.concatenate([[0], np.cumsum(block_counts)])
        """The first block of each mixture, followed by the total block count."""
        self.max_blocks = int(block_counts.max())
        mixture_ids = np.repeat(np.arange(len(block_counts)), block_counts * width)
        local_indices = np.arange(len(mixture_ids)) - self.block_starts[mixture_ids] * width
        self.is_real = local_indices < spec.component_counts[mixture_ids]
        # Pad each mixture's last block by repeating its last component.
        local_indices = np.minimum(local_indices, spec.component_counts[mixture_ids] - 1)
        self.components = (spec.component_starts[mixture_ids] + local_indices).reshape(-1, width)

    def pack_columns(self, table: np.ndarray) -> np.ndarray:
        """Pack a table of shape (n_terms, n_components, n_outputs).

        The result is flat, in the order (n_blocks, n_strips, n_terms, 2 * n_lanes).
        """
        width, n_strips, n_terms = self.layout[:3]
        span = 2 * self.n_lanes // width
        size = len(self.components) * n_strips * n_terms * 2 * self.n_lanes
        flat = simd.allocate_aligned(size, self.dtype)
        packed = flat.reshape(len(self.components), n_strips, n_terms, span, width)
        packed[:, -1] = 0
        for strip in range(n_strips):
            outputs = table[:, self.components, strip * span : (strip + 1) * span]
            packed[:, strip, :, : outputs.shape[3]] = outputs.transpose(1, 0, 3, 2)
        return flat

    def pack_entries(self, values: np.ndarray) -> np.ndarray:
        """Pack values of shape (n_entries, n_components).

        The result is flat, in the order (n_blocks, n_entries, width), and is padded so that a whole
        vector can be loaded at any entry.
        """
        size = len(values) * self.components.size
        flat = simd.allocate_aligned(size + self.n_lanes, self.dtype)
        packed = flat[:size].reshape(len(self.components), len(values), self.layout.width)
        packed[...] = values[:, self.components].transpose(1, 0, 2)
        flat[size:] = 0
        return flat

    def pack_offsets(self, spec: MixtureSpec) -> np.ndarray:
        """Return one vector of score offsets per block, with infinity in the padding lanes."""
        offsets = np.full((len(self.components), self.n_lanes), np.inf)
        is_real = self.is_real.reshape(self.components.shape)
        offsets[:, : self.layout.width] = np.where(is_real, spec.offsets[self.components], np.inf)
        return simd.copy_aligned(offsets, self.dtype)


def get_codes_and_mixture_ids(batch: MixtureBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the batch's codes and mixture IDs as read-only int32 arrays, empty where absent."""
    codes = _NO_CODES if batch.codes is None else np.ascontiguousarray(batch.codes, np.int32)
    mixture_ids = (
        _NO_MIXTURE_IDS
        if batch.mixture_indices is None
        else np.ascontiguousarray(batch.mixture_indices, np.int32)
    )
    return as_read_only(codes), as_read_only(mixture_ids)


def argsort_by_mixture(mixture_ids: np.ndarray, n_mixtures: int) -> np.ndarray:
    """Return the row order that groups rows by mixture. It is empty if `mixture_ids` is empty."""
    if not len(mixture_ids):
        return _NO_ORDER
    return np.argsort(mixture_ids.astype(np.min_scalar_type(n_mixtures)), kind="stable")


@inline_kernel
def select_tile_rows(
    order: np.ndarray,
    mixture_ids: np.ndarray,
    start: int,
    n_rows: int,
    max_rows: int,
    row_indices: np.ndarray,
) -> tuple[int, int | np.intp]:
    """Fill `row_indices` with the consecutive rows of `order[start:]` that share a mixture.

    Returns the row count, which is at most `max_rows`, and the mixture ID. An empty `order` is the
    identity.
    """
    count = min(max_rows, n_rows - start)
    for i in range(count):
        store_scalar(row_indices, i, load_scalar(order, start + i) if len(order) else start + i)
    if not len(mixture_ids):
        return count, 0
    mixture = np.intp(load_scalar(mixture_ids, load_scalar(row_indices, 0)))
    run_length = 1
    while (
        run_length < count
        and load_scalar(mixture_ids, load_scalar(row_indices, run_length)) == mixture
    ):
        run_length += 1
    return run_length, mixture


@inline_kernel
def read_levels(
    codes: np.ndarray,
    level_starts: np.ndarray,
    row_indices: np.ndarray,
    count: int,
    levels: np.ndarray,
) -> None:
    """Fill `levels`, of shape (n_categories, TILE_ROWS), with each row's level indices.

    Entries past `count` keep their previous values, which are also valid indices.
    """
    n_categories = len(level_starts)
    for category in range(n_categories):
        level_start = load_scalar(level_starts, category)
        for i in range(count):
            code = max(load_scalar(codes, load_scalar(row_indices, i) * n_categories + category), 0)
            store_scalar(levels, category * TILE_ROWS + i, level_start + code)


@inline_kernel
def sum_strip_terms(
    points: np.ndarray,
    stride: int,
    levels: np.ndarray,
    row: int,
    table: np.ndarray,
    base: int,
    first_column: int,
    layout: BlockLayout,
) -> tuple[SimdVector, ...]:
    """Sum the terms of one strip for `UNROLL_ROWS` rows.

    Returns the first vector of every row, followed by the second vector of every row.
    """
    n_lanes = count_lanes(table)
    a0 = a1 = a2 = a3 = load(table, base + (layout.n_terms - 1) * 2 * n_lanes)
    b0 = b1 = b2 = b3 = load(table, base + (layout.n_terms - 1) * 2 * n_lanes + n_lanes)
    levels_base = base + layout.n_numeric * 2 * n_lanes
    for category in range(layout.n_categories):
        offset = levels_base + load_scalar(levels, category * TILE_ROWS + row) * 2 * n_lanes
        a0 = add(a0, load(table, offset))
        b0 = add(b0, load(table, offset + n_lanes))
        offset = levels_base + load_scalar(levels, category * TILE_ROWS + row + 1) * 2 * n_lanes
        a1 = add(a1, load(table, offset))
        b1 = add(b1, load(table, offset + n_lanes))
        offset = levels_base + load_scalar(levels, category * TILE_ROWS + row + 2) * 2 * n_lanes
        a2 = add(a2, load(table, offset))
        b2 = add(b2, load(table, offset + n_lanes))
        offset = levels_base + load_scalar(levels, category * TILE_ROWS + row + 3) * 2 * n_lanes
        a3 = add(a3, load(table, offset))
        b3 = add(b3, load(table, offset + n_lanes))
    for column in range(first_column, layout.n_numeric):
        a = load(table, base + column * 2 * n_lanes)
        b = load(table, base + column * 2 * n_lanes + n_lanes)
        x = splat(table, load_scalar(points, row * stride + column))
        a0 = fma(a, x, a0)
        b0 = fma(b, x, b0)
        x = splat(table, load_scalar(points, (row + 1) * stride + column))
        a1 = fma(a, x, a1)
        b1 = fma(b, x, b1)
        x = splat(table, load_scalar(points, (row + 2) * stride + column))
        a2 = fma(a, x, a2)
        b2 = fma(b, x, b2)
        x = splat(table, load_scalar(points, (row + 3) * stride + column))
        a3 = fma(a, x, a3)
        b3 = fma(b, x, b3)
    return a0, a1, a2, a3, b0, b1, b2, b3


@inline_kernel
def get_strip_offset(table: np.ndarray, block: int, strip: int, layout: BlockLayout) -> int:
    """Return the offset of a block's strip in a table from `ComponentPacker.pack_columns`."""
    return (block * layout.n_strips + strip) * layout.n_terms * 2 * count_lanes(table)


@inline_kernel
def write_block_sums(
    points: np.ndarray,
    stride: int,
    levels: np.ndarray,
    count: int,
    table: np.ndarray,
    block: int,
    layout: BlockLayout,
    out: np.ndarray,
) -> None:
    """Write the term sums of one block to `out`, in the order (count, n_strips, 2 * n_lanes)."""
    n_lanes = count_lanes(table)
    row_size = layout.n_strips * 2 * count_lanes(table)
    for strip in range(layout.n_strips):
        base = get_strip_offset(table, block, strip, layout)
        first_column = strip * layout.skip_per_strip
        for row in range(0, count, UNROLL_ROWS):
            sums = sum_strip_terms(points, stride, levels, row, table, base, first_column, layout)
            offset = row * row_size + strip * 2 * n_lanes
            store(out, offset, sums[0])
            store(out, offset + n_lanes, sums[4])
            store(out, offset + row_size, sums[1])
            store(out, offset + row_size + n_lanes, sums[5])
            store(out, offset + 2 * row_size, sums[2])
            store(out, offset + 2 * row_size + n_lanes, sums[6])
            store(out, offset + 3 * row_size, sums[3])
            store(out, offset + 3 * row_size + n_lanes, sums[7])


@inline_kernel
def sum_level_pairs(
    levels: np.ndarray,
    row: int,
    pairs: np.ndarray,
    block: int,
    initial: SimdVector,
    layout: BlockLayout,
) -> tuple[SimdVector, ...]:
    """Return `initial` plus the level-pair score terms, for each of `UNROLL_ROWS` rows.

    The first `width` lanes of each result correspond to the components of `block`.
    """
    n_levels = layout.n_terms - layout.n_numeric - 1
    width = layout.width
    base = block * (n_levels * (n_levels + 1) >> 1)
    s0 = s1 = s2 = s3 = initial
    for category in range(layout.n_categories):
        l0 = load_scalar(levels, category * TILE_ROWS + row)
        l1 = load_scalar(levels, category * TILE_ROWS + row + 1)
        l2 = load_scalar(levels, category * TILE_ROWS + row + 2)
        l3 = load_scalar(levels, category * TILE_ROWS + row + 3)
        l0 = base + (l0 * (l0 + 1) >> 1)
        l1 = base + (l1 * (l1 + 1) >> 1)
        l2 = base + (l2 * (l2 + 1) >> 1)
        l3 = base + (l3 * (l3 + 1) >> 1)
        for offset in range(row, category * TILE_ROWS + row + 1, TILE_ROWS):
            s0 = add(s0, load(pairs, (l0 + load_scalar(levels, offset)) * width))
            s1 = add(s1, load(pairs, (l1 + load_scalar(levels, offset + 1)) * width))
            s2 = add(s2, load(pairs, (l2 + load_scalar(levels, offset + 2)) * width))
            s3 = add(s3, load(pairs, (l3 + load_scalar(levels, offset + 3)) * width))
    return s0, s1, s2, s3

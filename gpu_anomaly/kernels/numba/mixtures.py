"""Fused mixture scores: scale, whiten, look up category terms and reduce, in one pass.

Scores of a single mixture of numeric features. It needs no lookups, so each lane is a row.
"""

import numpy as np

from gpu_anomaly.kernels.numba import simd
from gpu_anomaly.kernels.numba.mixture_tables import (
    TILE_ROWS,
    UNROLL_ROWS,
    BlockLayout,
    ComponentPacker,
    argsort_by_mixture,
    get_codes_and_mixture_ids,
    get_strip_offset,
    read_levels,
    select_tile_rows,
    sum_level_pairs,
    sum_strip_terms,
)
from gpu_anomaly.kernels.numba.simd import (
    SimdVector,
    allocate_vectors,
    count_lanes,
    fma,
    inline_kernel,
    kernel,
    load,
    load_scalar,
    minimum,
    splat,
    store,
    store_scalar,
    sub,
    sum_strided_lanes,
)
from gpu_anomaly.kernels.numba.simd_math import vector_exp, vector_log
from gpu_anomaly.kernels.numba.tiles import is_finite_row, read_tile, scale_column, to_kernel_input
from gpu_anomaly.kernels.numba.whitening import compute_whitened_norms, pack_triangular
from gpu_anomaly.kernels.specs import MIN_RELATIVE_LOG_DENSITY, MixtureBatch, MixtureSpec
from gpu_anomaly.utils.devices import Device
from gpu_anomaly.utils.typing import FloatType
from gpu_anomaly.utils.validation import NonFiniteError


class NumericMixtureKernel:
    """Scores a `MixtureSpec` spec that has one mixture and no categorical features."""

    def __init__(self, spec: MixtureSpec, device: Device, dtype: FloatType) -> None:
        terms = np.ascontiguousarray(spec.scaling.build_terms(dtype)[:, 0])
        centers = np.array(spec.centers[0], dtype)
        offsets = spec.offsets.astype(dtype)
        self.parameters = (terms, centers, pack_triangular(spec.whitenings[0], dtype), offsets)
        self.empty_output = np.empty((0, 0), dtype)

    def compute_scores(self, batch: MixtureBatch, out: np.ndarray) -> None:
        self._run_kernel(batch, out, self.empty_output)

    def compute_component_scores(self, batch: MixtureBatch, out: np.ndarray) -> None:
        self._run_kernel(batch, self.empty_output.ravel(), out)

    def _run_kernel(self, batch: MixtureBatch, out: np.ndarray, component_out: np.ndarray) -> None:
        inputs = to_kernel_input(batch.numbers)
        all_finite = _compute_numeric_mixture_scores(*inputs, *self.parameters, out, component_out)
        if not (all_finite or batch.skip_finite_check):
            raise NonFiniteError


@inline_kernel
def _combine_component_vectors(scores: np.ndarray, start: int, n_components: int) -> SimdVector:
    """Return -log(sum(exp(-score))) over every second vector of `scores`, from `start` on."""
    stride = 2 * count_lanes(scores)
    best = load(scores, start)
    if n_components == 1:
        return best
    for offset in range(start + stride, n_components * stride, stride):
        best = minimum(load(scores, offset), best)
    total = splat(scores, 0)
    floor = splat(scores, MIN_RELATIVE_LOG_DENSITY)
    for offset in range(start, n_components * stride, stride):
        total = simd.add(total, vector_exp(simd.maximum(sub(best, load(scores, offset)), floor)))
    return sub(best, vector_log(simd.maximum(total, splat(scores, 1))))


@kernel
def _compute_numeric_mixture_scores(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    terms: np.ndarray,
    centers: np.ndarray,
    matrices: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    component_out: np.ndarray,
) -> bool:
    """Fill whichever of `out` and `component_out` is nonempty. Return whether `rows` is finite."""
    n_rows = len(rows)
    n_components, n_dims = centers.shape
    n_lanes = count_lanes(rows)
    tile = allocate_vectors(2 * n_dims + 6, rows)
    centered = allocate_vectors(2 * n_dims, rows)
    scores = allocate_vectors(2 * n_components, rows)
    half = splat(rows, 0.5)
    infinity = splat(rows, np.inf)
    all_finite = True
    for first_row in range(0, n_rows, 2 * n_lanes):
        read_tile(rows, column_offsets, first_row, tile)
        for offset in range(2 * n_dims):
            scaled = scale_column(load(tile, offset * n_lanes), terms, offset >> 1)
            store(tile, offset * n_lanes, scaled)
        for component in range(n_components):
            for column in range(n_dims):
                center = splat(rows, load_scalar(centers, component * n_dims + column))
                offset = 2 * column * n_lanes
                store(centered, offset, sub(load(tile, offset), center))
                store(centered, offset + n_lanes, sub(load(tile, offset + n_lanes), center))
            top, bottom = compute_whitened_norms(
                centered, matrices, component * matrices.shape[1], n_dims
            )
            score_offset = splat(rows, load_scalar(offsets, component))
            # The minimum turns a NaN from overflow into infinity.
            top = minimum(fma(top, half, score_offset), infinity)
            bottom = minimum(fma(bottom, half, score_offset), infinity)
            store(scores, 2 * component * n_lanes, top)
            store(scores, (2 * component + 1) * n_lanes, bottom)
        count = min(2 * n_lanes, n_rows - first_row)
        finite_mask = simd.less(simd.add(load(scores, 0), load(scores, n_lanes)), infinity)
        if finite_mask != (1 << n_lanes) - 1:
            for row in range(first_row, first_row + count):
                all_finite &= is_finite_row(rows, column_offsets, row)
        if len(out):
            for start in range(0, 2 * n_lanes, n_lanes):
                store(tile, start, _combine_component_vectors(scores, start, n_components))
            for i in range(count):
                simd.store_scalar(out, first_row + i, load_scalar(tile, i))
            continue
        for i in range(count):
            for component in range(n_components):
                score = load_scalar(scores, 2 * component * n_lanes + i)
                simd.store_scalar(component_out, (first_row + i) * n_components + component, score)
    return all_finite


def build_numba_mixture_kernel(
    spec: MixtureSpec, device: Device, dtype: FloatType
) -> "NumbaMixtureKernel | NumericMixtureKernel":
    """Return the faster of the two mixture kernels that supports `spec`."""
    if len(spec.component_counts) == 1 and not len(spec.indicator_features):
        return NumericMixtureKernel(spec, device, dtype)
    return NumbaMixtureKernel(spec, device, dtype)


class NumbaMixtureKernel:
    """Scores any `MixtureSpec` spec, including categorical codes and a different mixture per
    row."""

    def __init__(self, spec: MixtureSpec, device: Device, dtype: FloatType) -> None:
        packer = ComponentPacker(spec, len(spec.numeric_features), True, dtype)
        terms = spec.numeric_scaling.build_terms(dtype).swapaxes(0, 1)
        terms = np.pad(terms, ((0, 0), (0, 0), (0, -terms.shape[2] % packer.n_lanes)))
        self.n_mixtures = len(spec.component_counts)
        self.empty_output = np.empty((0, 0), dtype)
        self.parameters = (
            packer.layout,
            packer.block_starts,
            packer.max_blocks,
            spec.level_starts,
            simd.copy_aligned(terms, dtype),
            packer.pack_columns(spec.tables.columns),
            packer.pack_entries(spec.tables.pairs),
            packer.pack_offsets(spec),
        )

    def compute_scores(self, batch: MixtureBatch, out: np.ndarray) -> None:
        self._run_kernel(batch, out, self.empty_output)

    def compute_component_scores(self, batch: MixtureBatch, out: np.ndarray) -> None:
        self._run_kernel(batch, self.empty_output.ravel(), out)

    def _run_kernel(self, batch: MixtureBatch, out: np.ndarray, component_out: np.ndarray) -> None:
        codes, mixture_ids = get_codes_and_mixture_ids(batch)
        order = argsort_by_mixture(mixture_ids, self.n_mixtures)
        inputs = (*to_kernel_input(batch.numbers), codes, mixture_ids, order)
        all_finite = _compute_mixture_scores(*inputs, *self.parameters, out, component_out)
        if not (all_finite or batch.skip_finite_check):
            raise NonFiniteError


@inline_kernel
def _read_tile_rows(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    row_indices: np.ndarray,
    count: int,
    n_dims: int,
    stride: int,
    points: np.ndarray,
) -> None:
    """Copy the rows at `row_indices` into `points`, `stride` elements apart.

    Only the first `n_dims` elements of each output row are defined.
    """
    if len(column_offsets):
        for column in range(n_dims):
            start = load_scalar(column_offsets, column)
            simd.prefetch(rows, start + load_scalar(row_indices, 0) + 2 * TILE_ROWS)
            for i in range(count):
                store_scalar(
                    points,
                    i * stride + column,
                    load_scalar(rows, start + load_scalar(row_indices, i)),
                )
        return
    for i in range(count):
        start = load_scalar(row_indices, i) * n_dims
        if start + stride <= len(rows) * n_dims:
            for column in range(0, n_dims, count_lanes(rows)):
                store(points, i * stride + column, load(rows, start + column))
        else:  # Vector loads would read out of bounds.
            for column in range(n_dims):
                store_scalar(points, i * stride + column, load_scalar(rows, start + column))


@inline_kernel
def _scale_tile_rows(
    points: np.ndarray, count: int, stride: int, terms: np.ndarray, mixture: int
) -> None:
    for column in range(0, stride, count_lanes(points)):
        shift = load(terms, 3 * mixture * stride + column)
        factor = load(terms, (3 * mixture + 1) * stride + column)
        correction = load(terms, (3 * mixture + 2) * stride + column)
        for offset in range(column, count * stride, stride):
            store(points, offset, fma(sub(load(points, offset), shift), factor, correction))


@inline_kernel
def _add_squares(totals: np.ndarray, offset: int, a: SimdVector, b: SimdVector) -> None:
    store(totals, offset, fma(a, a, fma(b, b, load(totals, offset))))


@inline_kernel
def _write_block_scores(
    totals: np.ndarray,
    row: int,
    base_score: SimdVector,
    width: int,
    scores: np.ndarray,
    offset: int,
) -> None:
    """Store one row's scores for a block, and reset its entry of `totals` for the next block.

    A NaN, which overflow can produce, becomes infinity.
    """
    squares = sum_strided_lanes(load(totals, row * count_lanes(totals)), width)
    store(totals, row * count_lanes(totals), splat(totals, 0))
    score = fma(squares, splat(totals, 0.5), base_score)
    store(scores, offset, minimum(score, splat(totals, np.inf)))


@inline_kernel
def _combine_tile_scores(
    scores: np.ndarray,
    count: int,
    score_stride: int,
    n_components: int,
    row_scores: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write -log(sum(exp(-score))) over each row's components to `row_scores`."""
    n_lanes = count_lanes(scores)
    floor = splat(scores, MIN_RELATIVE_LOG_DENSITY)
    if n_components == 1:
        for i in range(count):
            store_scalar(row_scores, i, load_scalar(scores, i * score_stride))
        return
    for i in range(count):
        lowest = load(scores, i * score_stride)
        for offset in range(i * score_stride + n_lanes, i * score_stride + n_components, n_lanes):
            lowest = minimum(load(scores, offset), lowest)
        store_scalar(row_scores, i, simd.reduce_min(lowest))
    for i in range(count):
        best = splat(scores, load_scalar(row_scores, i))
        total = splat(scores, 0)
        for offset in range(i * score_stride, i * score_stride + n_components, n_lanes):
            total = simd.add(
                total, vector_exp(simd.maximum(sub(best, load(scores, offset)), floor))
            )
        store_scalar(sums, i, simd.reduce_sum(total))
    for i in range(0, count, n_lanes):
        total = simd.maximum(load(sums, i), splat(scores, 1))
        store(row_scores, i, sub(load(row_scores, i), vector_log(total)))


@kernel
def _compute_mixture_scores(
    rows: np.ndarray,
    column_offsets: np.ndarray,
    codes: np.ndarray,
    mixture_ids: np.ndarray,
    order: np.ndarray,
    layout: BlockLayout,
    block_starts: np.ndarray,
    max_blocks: int,
    level_starts: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    component_out: np.ndarray,
) -> bool:
    """Fill whichever of `out` and `component_out` is nonempty. Return whether `rows` is finite."""
    n_rows = len(out) + len(component_out)
    n_dims = layout.n_numeric
    n_lanes = count_lanes(rows)
    width = layout.width
    stride = -(-n_dims // n_lanes) * n_lanes
    score_stride = (-(-max_blocks * width // n_lanes) + 1) * n_lanes
    tile_rows = min(TILE_ROWS, -(-n_rows // UNROLL_ROWS) * UNROLL_ROWS)
    points = allocate_vectors(tile_rows * stride // n_lanes, rows)
    scores = allocate_vectors(tile_rows * score_stride // n_lanes, rows)
    totals = allocate_vectors(tile_rows, rows)
    row_scores = allocate_vectors(tile_rows, rows)
    sums = allocate_vectors(tile_rows, rows)
    row_indices = np.zeros(TILE_ROWS, np.int64)
    levels = np.zeros(layout.n_categories * TILE_ROWS, np.int64)
    n_done = 0
    all_finite = True
    while n_done < n_rows:
        count, mixture = select_tile_rows(
            order, mixture_ids, n_done, n_rows, TILE_ROWS, row_indices
        )
        n_done += count
        _read_tile_rows(rows, column_offsets, row_indices, count, n_dims, stride, points)
        _scale_tile_rows(points, count, stride, terms, mixture)
        read_levels(codes, level_starts, row_indices, count, levels)
        n_scored = 0
        for block in range(
            load_scalar(block_starts, mixture), load_scalar(block_starts, mixture + 1)
        ):
            for strip in range(layout.n_strips):
                base = get_strip_offset(columns, block, strip, layout)
                first_column = strip * layout.skip_per_strip
                for i in range(0, count, UNROLL_ROWS):
                    whitened = sum_strip_terms(
                        points, stride, levels, i, columns, base, first_column, layout
                    )
                    _add_squares(totals, i * n_lanes, whitened[0], whitened[4])
                    _add_squares(totals, (i + 1) * n_lanes, whitened[1], whitened[5])
                    _add_squares(totals, (i + 2) * n_lanes, whitened[2], whitened[6])
                    _add_squares(totals, (i + 3) * n_lanes, whitened[3], whitened[7])
            for i in range(0, count, UNROLL_ROWS):
                initial = load(offsets, block * n_lanes)
                pair_sums = sum_level_pairs(levels, i, pairs, block, initial, layout)
                start = i * score_stride + n_scored
                _write_block_scores(totals, i, pair_sums[0], width, scores, start)
                _write_block_scores(
                    totals, i + 1, pair_sums[1], width, scores, start + score_stride
                )
                _write_block_scores(
                    totals, i + 2, pair_sums[2], width, scores, start + 2 * score_stride
                )
                _write_block_scores(
                    totals, i + 3, pair_sums[3], width, scores, start + 3 * score_stride
                )
            n_scored += width
        if len(out):
            _combine_tile_scores(scores, count, score_stride, n_scored, row_scores, sums)
        for i in range(count):
            row = load_scalar(row_indices, i)
            if not load_scalar(scores, i * score_stride) < np.inf:
                all_finite &= is_finite_row(rows, column_offsets, row)
            if len(out):
                store_scalar(out, row, load_scalar(row_scores, i))
                continue
            for component in range(component_out.shape[1]):
                score = (
                    load_scalar(scores, i * score_stride + component)
                    if component < n_scored
                    else np.inf
                )
                store_scalar(component_out, row * component_out.shape[1] + component, score)
    return all_finite
